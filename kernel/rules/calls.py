"""A model call from its start to its reply or fault. `money` prices it, and `answers` judges the reply."""

from conjure.kernel import commands as cmd
from conjure.kernel import events as ev
from conjure.kernel.ids import ROOT, USER
from conjure.kernel.models import Fault, ModelInfo, Reply
from conjure.kernel.rules import (
    answers,
    authority,
    charges,
    endings,
    money,
    pauses,
    placement,
    turns,
    withholding,
)
from conjure.kernel.rules.transaction import Transaction, rule, stale
from conjure.kernel.state import State, Turn
from conjure.support.errors import RefusedError
from conjure.support.wording import say

MAX_OVERFLOWS = 3


@rule(cmd.CallModel)
def call_model(tx: Transaction, c: cmd.CallModel) -> None:
    d = tx.d
    agent, turn = turns.between_steps(d, c.agent)
    if is_out_of_steps(d, turn):
        return pause_for_steps(tx, c.agent)
    try:
        model = placement.find_model(d, c.model) if c.model not in d.models else d.models[c.model]
        placement.check_model(d, c.agent, agent.authority, model)
    except RefusedError as refusal:
        return _give_up(tx, c.agent, Fault("setup", str(refusal)))
    if agent.held and (how := authority.missing_login(d, agent)):
        return pauses.for_login(tx, c.agent, how)
    if agent.held and (slip := authority.misnamed(d, agent)):
        return _give_up(tx, c.agent, Fault("setup", slip))
    if hold := money.reserve(tx, agent, c, model):
        tx.emit(started(c, turn, model, hold))
    return None


def is_out_of_steps(d: State, turn: Turn) -> bool:
    return turn.step - turn.step_floor >= d.settings.limits.max_steps


def pause_for_steps(tx: Transaction, address: str) -> None:
    message = say("max_steps", agent=address, most=tx.d.settings.limits.max_steps)
    pauses.pause(tx, address, "max_steps", message)


def started(c: cmd.CallModel, turn: Turn, model: ModelInfo, hold: money.Hold) -> ev.CallStarted:
    """While the turn has a call in flight, that is an outside engine's, and this one is within it."""
    step, attempt = (turn.step + 1, 1) if turn.call else (turn.step, turn.attempt + 1)
    return ev.CallStarted(
        f"{c.agent}@{turn.number}.{step}",
        *(c.agent, model.id, attempt, c.upto, c.digest, c.size, hold.max_tokens, hold.amount),
        first=c.first,
        purpose=c.purpose,
        extends=c.extends,
        lowered=hold.max_tokens < c.max_tokens,
        shared=hold.shared,
        outside=model.outside and not turn.call,
        capped=hold.capped,
        file_tokens=c.file_tokens,
        metering=None if turn.call else model.metering,
        within=turn.call,
    )


@rule(cmd.CountPrompt)
def count_prompt(tx: Transaction, c: cmd.CountPrompt) -> None:
    _, turn = turns.turn_of(tx.d, c.agent)
    if not (turn.call and tx.d.calls[turn.call].metering):
        turns.between_steps(tx.d, c.agent)
    tx.emit(ev.PromptCounted(c.agent, c.digest, max(c.tokens, 0)))


@rule(cmd.ReportProgress)
def report_progress(tx: Transaction, c: cmd.ReportProgress) -> ev.Outcome:
    """The outcome says after how many output tokens to report again."""
    call = _in_flight(tx.d, c.call, c.attempt)
    if (ahead := charges.ahead_of(tx.d, call, c.usage)) is None:
        return {"ok": True, "until": None}
    tx.emit(ev.CallProgressed(c.call, ahead))
    return {"ok": True, "until": ahead.output}


def _in_flight(d: State, key: str, attempt: int) -> ev.CallStarted:
    if (call := d.calls.get(key)) is None or call.attempt != attempt:
        stale(f"Attempt {attempt} of {key}")
    return call


@rule(cmd.FinishCall)
def finish_call(tx: Transaction, c: cmd.FinishCall) -> None:
    d, reply = tx.d, c.reply
    call = _in_flight(d, c.call, c.attempt)
    if call.within:
        return finish_inner_call(tx, call, reply)
    going_on: tuple[str, ...] = ()
    if call.outside and c.capped and reply.stop == "end":
        going_on = endings.detach_engine(tx, call.agent, say("interrupted.engine_ended"))
    elif call.outside:
        endings.abort_tools(tx, call.agent, say("interrupted.engine_ended"))
    endings.end_inner_call(tx, call)
    agent, turn = turns.turn_of(d, call.agent)
    so_far = answers.cut_text(d.conversations[agent.id]) if call.purpose == "step" else ""
    reply = answers.with_search_checked(agent, d.conversations[agent.id], call, reply)
    flaw = answers.flaw_of(call, reply, so_far)
    last_try = answers.is_last_try(turn, flaw)
    kept = not flaw or (not last_try and answers.is_kept(agent, call, reply, so_far))
    bill = charges.bill(d, call, reply.usage, reply.billed if c.cost is None else c.cost, reply)
    tx.emit(ev.CallFinished(c.call, agent.id, reply, *bill, not kept, flaw, call.nesting))
    money.release(tx, call)
    if flaw is None:
        if call.purpose == "compact":
            tx.emit(ev.Compacted(agent.id, call.upto))
        elif c.capped:
            tx.emit(
                ev.Corrected(
                    agent.id, say("correct.checkpoint" + ".cut" * bool(turn.outgrown)), calls=going_on
                )
            )
    elif last_try:
        why = answers.failure(flaw, call, reply)
        goes_on = reply.stop == "declined" and _fall_back(tx, call, why)
        if flaw == "refusal" and not (goes_on or call.outside):
            goes_on = withholding.try_without_refused(tx, agent.id)
        if not goes_on:
            endings.fail_turn(tx, agent.id, flaw, say("failed", agent=agent.id, why=why))
    elif call.purpose == "step" and (text := answers.correction(flaw, reply, so_far, kept=kept)):
        tx.emit(ev.Corrected(agent.id, text, flaw=flaw))
    return None


def finish_inner_call(tx: Transaction, call: ev.CallStarted, reply: Reply) -> None:
    """The engine judges its own replies, but cannot know that it was the budget that cut one short."""
    is_cut = reply.stop == "length" and call.lowered
    bill = charges.bill(tx.d, call, reply.usage, reply.billed, reply)
    tx.emit(
        ev.CallFinished(call.call, call.agent, reply, *bill, is_cut, "budget" if is_cut else None, "inner")
    )
    money.release(tx, call)


@rule(cmd.FailCall)
def fail_call(tx: Transaction, c: cmd.FailCall) -> None:
    d, fault = tx.d, c.fault
    call = _in_flight(d, c.call, c.attempt)
    if call.outside:
        endings.abort_tools(tx, call.agent, say("interrupted.engine_failed"))
    stripped_already = d.conversations[call.agent].thinking_from == call.upto
    endings.write_off(tx, call, fault, c.usage or fault.usage, c.cost)
    if call.within:  # the engine gets the error, and decides
        return None
    agent, turn = turns.turn_of(d, call.agent)
    model = d.models.get(call.model)
    if call.outside or model is None:  # an outside turn may have acted, so it is never run twice
        return _give_up(tx, agent.id, fault)
    if fault.kind == "overflow" and turn.overflows <= MAX_OVERFLOWS:
        return None
    if fault.kind == "stale_thinking" and not stripped_already:
        return None
    if fault.kind == "rejected" and withholding.try_without_refused(tx, agent.id):
        return None
    if fault.kind in ("transient", "rate_limit") and (
        turn.faults <= model.max_retries or _fall_back(tx, call, fault.message)
    ):
        return None
    return _give_up(tx, agent.id, fault)


def _fall_back(tx: Transaction, call: ev.CallStarted, why: str) -> bool:
    _, turn = turns.turn_of(tx.d, call.agent)
    spare = model.fallback if (model := tx.d.models.get(call.model)) else None
    if spare is None or any(route.model == spare for route in turn.routes):
        return False
    turns.switch_model(tx, cmd.Route(call.agent, spare, f"fallback: {why}"))
    return True


def _give_up(tx: Transaction, address: str, fault: Fault) -> None:
    # No parent could mend these, and every other agent is about to meet them too.
    if fault.kind == "quota" or fault.kind == "unreported":
        return pauses.pause(tx, address, fault.kind, say("quota", agent=address, why=fault.message), ROOT)
    error = say("failed", agent=address, why=fault.message)
    # The root has no parent to decide what to do. It keeps its turn, so that a resume tries again.
    # Nor has a worker of the pure program that the user started.
    program = tx.d.programs.get(tx.d.agents[address].profile.scope or "")
    users_program = program.profile.kind if program and program.profile.slot == USER else None
    if (
        users_program in ("script", "function") and fault.kind == "setup"
    ):  # the script could only go on without it
        return pauses.pause(tx, address, "provider", error, ROOT)
    if (address == ROOT or users_program == "pure") and fault.kind in ("setup", "transient", "rate_limit"):
        return pauses.pause(tx, address, "provider", error)
    code = "interrupted" if fault.kind == "interrupted" else "provider"
    return endings.fail_turn(tx, address, code, error)
