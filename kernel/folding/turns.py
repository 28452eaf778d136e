"""Folds turns, model calls, conversations and money."""

from typing import Any, cast

from conjure.kernel import events as ev
from conjure.kernel.draft import Draft
from conjure.kernel.folding.index import change_turn, folds, reindex, store
from conjure.kernel.folding.mail import mark_read
from conjure.kernel.folding.tools import PARALLEL_TOOLS, stop_awaiting
from conjure.kernel.ids import ROOT, USER, lineage
from conjure.kernel.models import BYTES_PER_TOKEN, Reply, Usage
from conjure.kernel.state import (
    LOGIN,
    NO_ACCOUNT,
    Aside,
    Conversation,
    Correction,
    MailItem,
    Measured,
    ModelReply,
    State,
    ToolCall,
    Turn,
    Work,
    open_calls,
)
from conjure.support.records import appended, replace

GISTS_KEPT = 6


def _turn(d: Draft, agent: str) -> Turn:
    turn = d.agents[agent].turn
    assert turn is not None
    return turn


def _change_talk(
    d: Draft, agent: str, item: MailItem | Correction | ModelReply | None = None, **changes: Any
) -> None:
    talk = d.conversations[agent]
    items = appended(talk.items, item) if item else talk.items
    d.conversations.put(agent, replace(talk, items=items, **changes))


@folds(ev.TurnStarted)
def _turn_started(d: Draft, e: ev.TurnStarted) -> None:
    agent = d.agents[e.agent]
    serving = agent.serving + mark_read(d, e.agent, e.mail)
    number = agent.turns + 1
    store(
        d,
        replace(
            agent,
            turn=Turn(number, e.mail, e.caller),
            turns=number,
            serving=serving,
            failure=None,
            interrupted=False,
        ),
    )
    if agent.profile.model:
        talk = d.conversations.get(e.agent) or Conversation()
        talk = replace(
            talk,
            items=appended(talk.items, MailItem(e.mail)),
            epoch=d.epoch,
            turns=talk.turns + 1 if talk.epoch == d.epoch else 1,
            gists=(*talk.gists, e.gist)[-GISTS_KEPT:] if e.gist else (),
            repeats=talk.repeats + 1 if e.repeats else 0,
        )
        d.conversations.put(e.agent, talk)


@folds(ev.TurnEnded)
def _turn_ended(d: Draft, e: ev.TurnEnded) -> None:
    agent = d.agents[e.agent]
    store(
        d, replace(agent, turn=None, answer=agent.answer if e.answer is None else e.answer, failure=e.error)
    )


@folds(ev.MailJoined)
def _mail_joined(d: Draft, e: ev.MailJoined) -> None:
    agent, turn, requests = d.agents[e.agent], _turn(d, e.agent), mark_read(d, e.agent, e.mail)
    for key in requests:
        d.requests.put(key, replace(d.requests[key], joined=turn.caller))
    _change_talk(d, e.agent, MailItem(e.mail, joined=True))
    asides = tuple(aside for aside in turn.asides if aside.purpose != "check")  # of an answer that is void
    turn = replace(turn, final=False, repairs=0, asides=asides)
    store(d, replace(agent, turn=turn, serving=agent.serving + requests))


@folds(ev.Interrupted)
def _interrupted(d: Draft, e: ev.Interrupted) -> None:
    agent = d.agents[e.agent]
    d.agents.put(e.agent, replace(agent, failure=None, interrupted=True))
    if e.agent in d.conversations:
        if e.text.strip():
            _change_talk(d, e.agent, ModelReply("", agent.profile.model or "", Reply(e.text)))
        _change_talk(d, e.agent, Correction(e.notice))


@folds(ev.CallStarted)
def _call_started(d: Draft, e: ev.CallStarted) -> None:
    d.calls.put(e.call, e)
    for address in lineage(e.agent):
        account = d.accounts.get(address, NO_ACCOUNT)
        sliced = account.sliced + e.hold * e.outside
        d.accounts.put(address, replace(account, held=account.held + e.hold, sliced=sliced))
    if not d.conversations[e.agent].folder and (folder := d.folders.get(d.agents[e.agent].authority.folder)):
        _change_talk(d, e.agent, folder=folder)
    if e.within:
        change_turn(d, e.agent, inner=e.call, step=_turn(d, e.agent).step + 1, progress=None)
    else:
        change_turn(d, e.agent, call=e.call, attempt=e.attempt, progress=None)


@folds(ev.PromptCounted)
def _prompt_counted(d: Draft, e: ev.PromptCounted) -> None:
    _change_talk(d, e.agent, counted=e)


@folds(ev.CallProgressed)
def _call_progressed(d: Draft, e: ev.CallProgressed) -> None:
    change_turn(d, d.calls[e.call].agent, progress=e.usage)


def _settle(d: Draft, e: ev.CallFinished | ev.CallFailed, usage: Usage | None) -> ev.CallStarted:
    call = d.calls[e.call]
    d.calls.put(e.call, None)
    tokens = usage.prompt - usage.cache_read + usage.output if usage else call.size // BYTES_PER_TOKEN
    tokens += 0 if usage else call.file_tokens
    usage = usage or Usage()
    for address in lineage(e.agent):
        account = d.accounts[address]
        if address == e.agent:
            account = replace(account, own=account.own + e.charge, own_usage=account.own_usage + usage)
        account = replace(
            account,
            total=account.total + e.charge,
            usage=account.usage + usage,
            estimated=account.estimated + e.charge * e.estimated,
            unpriced=account.unpriced + e.unpriced,
            unpriced_tokens=account.unpriced_tokens + tokens * (e.unpriced and not call.outside),
            longest_reply=max(account.longest_reply, 0 if call.outside else usage.output),
            held=account.held - call.hold,
            sliced=account.sliced - call.hold * call.outside,
        )
        d.accounts.put(address, account)
    return call


@folds(ev.CallFinished)
def _call_finished(d: Draft, e: ev.CallFinished) -> None:
    call, turn, reply = _settle(d, e, e.reply.usage), _turn(d, e.agent), e.reply
    outgrown = call.max_tokens if e.discarded and e.flaw == "budget" else 0
    if call.within:
        _change_talk(d, e.agent, measured=_measured(call, reply.usage))
        return change_turn(d, e.agent, inner=None, outgrown=outgrown)
    changes: dict[str, Any] = {"call": None, "step": turn.step + 1, "attempt": 0, "faults": 0}
    changes["flaws"] = turn.flaws + (e.flaw != "budget") if e.flaw else 0
    changes["outgrown"] = turn.outgrown if call.metering else outgrown
    if e.discarded:
        pass
    elif call.purpose != "step":
        changes["asides"] = (*turn.asides, Aside(call.purpose, reply.text))
    else:
        _record_reply(d, call, said := ModelReply(e.call, call.model, reply, call.digest))
        tools = said.tool_calls
        for key, use in zip(tools, reply.tool_uses, strict=True):
            d.tools.put(key, ToolCall(key, e.agent, use.name, use.args, problem=use.problem))
        for key in tools[:PARALLEL_TOOLS]:
            d.work.put(key, Work("use", key))
        changes |= {"tools": turn.tools + tools, "final": not tools and reply.stop != "pause", "overflows": 0}
    return change_turn(d, e.agent, **changes)


def _measured(call: ev.CallStarted, usage: Usage | None) -> Measured | None:
    return Measured(call.digest, call.size, usage, call.ts, call.file_tokens) if usage else None


def _record_reply(d: Draft, call: ev.CallStarted, said: ModelReply) -> None:
    talk, usage = d.conversations[call.agent], said.reply.usage
    if call.outside:
        return _change_talk(d, call.agent, said, first=call.upto)
    # It goes straight after its request, before any news of grants that came while it was being written.
    items = appended(talk.items, said)
    for index in range(len(items) - 1, call.upto - talk.dropped, -1):
        items = items.set(index, items[index - 1]).set(index - 1, said)
    measured = _measured(call, usage) or talk.measured
    return d.conversations.put(call.agent, replace(talk, items=items, measured=measured))


@folds(ev.CallFailed)
def _call_failed(d: Draft, e: ev.CallFailed) -> None:
    call, turn, kind = _settle(d, e, e.usage), _turn(d, e.agent), e.fault.kind
    if call.within:  # its number was taken, but a fault is no step
        return change_turn(d, e.agent, inner=None, step_floor=turn.step_floor + 1)
    if call.metering:  # a retry takes a new id, since the calls within it have used the next ones
        change_turn(d, e.agent, step=turn.step + 1, step_floor=turn.step_floor + 1, attempt=0)
    if call.outside and e.fault.billable:
        _change_talk(d, e.agent, first=call.upto)
    if kind == "stale_thinking":
        _change_talk(d, e.agent, thinking_from=call.upto)
    if kind == "overflow" and turn.overflows:  # the first is met by compaction alone
        _change_talk(d, e.agent, squeeze=d.conversations[e.agent].squeeze + 1)
    if e.fault.window:
        _change_talk(d, e.agent, windows={**d.conversations[e.agent].windows, call.model: e.fault.window})
    faults = turn.faults + (kind in ("transient", "rate_limit"))
    return change_turn(d, e.agent, call=None, faults=faults, overflows=turn.overflows + (kind == "overflow"))


@folds(ev.Corrected)
def _corrected(d: Draft, e: ev.Corrected) -> None:
    _change_talk(d, e.agent, Correction(e.text, e.flaw is None, e.by_check, e.calls))
    change_turn(d, e.agent, final=False, repairs=_turn(d, e.agent).repairs + e.repair)


@folds(ev.Routed)
def _routed(d: Draft, e: ev.Routed) -> None:
    change_turn(d, e.agent, routes=(*_turn(d, e.agent).routes, e), faults=0)


@folds(ev.Compacted)
def _compacted(d: Draft, e: ev.Compacted) -> None:
    box, serving = d.mailboxes[e.agent], d.agents[e.agent].serving
    rest = d.conversations[e.agent].between(e.upto)
    shown = {key for item in rest if isinstance(item, MailItem) for key in item.mail}
    read = [key for index, key in enumerate(box.inbox) if index < box.cursor or key in box.taken]
    # Later requests, such as a critic's notes, build on the first.
    tasks = {next((key for key in read if d.messages[key].kind == "request"), None), *serving}
    kept = tuple(key for key in read if key not in shown and (d.messages[key].from_ == USER or key in tasks))
    turn = _turn(d, e.agent)
    squeeze = max(turn.overflows - 1, 0)
    _change_talk(d, e.agent, first=e.upto, summary=turn.asides[-1].text, kept=kept, squeeze=squeeze)


@folds(ev.Withheld)
def _withheld(d: Draft, e: ev.Withheld) -> None:
    _change_talk(d, e.agent, withheld=e.keys)


@folds(ev.MemoSaved)
def _memo_saved(d: Draft, e: ev.MemoSaved) -> None:
    _change_talk(d, e.agent, memo=e.memo)


@folds(ev.BudgetSet)
def _budget_set(d: Draft, e: ev.BudgetSet) -> None:
    d.accounts.put(e.agent, replace(d.accounts.get(e.agent, NO_ACCOUNT), budget=e.budget))


@folds(ev.Queued)
def _queued(d: Draft, e: ev.Queued) -> None:
    account = d.accounts[e.ceiling]
    d.accounts.put(e.ceiling, replace(account, queue=(*account.queue, e.agent)))
    change_turn(d, e.agent, queued=True)


@folds(ev.Dequeued)
def _dequeued(d: Draft, e: ev.Dequeued) -> None:
    account = d.accounts[e.ceiling]
    d.accounts.put(e.ceiling, replace(account, queue=account.queue[e.count :]))
    for address in account.queue[: e.count]:
        change_turn(d, address, queued=False)


@folds(ev.PauseBegan)
def _pause_began(d: Draft, e: ev.PauseBegan) -> None:
    d.pauses.put(e.agent, e)
    reindex(d, d.agents[e.agent])


@folds(ev.PauseEnded)
def _pause_ended(d: Draft, e: ev.PauseEnded) -> None:
    reason = d.pauses[e.agent].reason
    d.pauses.put(e.agent, None)
    for key in open_calls(cast(State, d), d.agents[e.agent]):
        if d.tools[key].awaits == LOGIN:
            stop_awaiting(d, d.tools[key])
    for address in lineage(e.agent):
        for key in d.agents[address].serving:
            if d.requests[key].told:
                d.requests.put(key, replace(d.requests[key], blocks=True, told=False))
    if reason == "max_unpriced_tokens":
        d.accounts.put(ROOT, replace(d.accounts[ROOT], unpriced_tokens=0))
    elif reason in ("max_turns", "loop"):
        _change_talk(d, e.agent, turns=0, repeats=0, gists=())
    elif reason != "budget" and (turn := d.agents[e.agent].turn):
        change_turn(d, e.agent, step_floor=turn.step, faults=0)
    reindex(d, d.agents[e.agent])


@folds(ev.TreePaused)
def _tree_paused(d: Draft, e: ev.TreePaused) -> None:
    d.is_paused = e.on
    for key in sorted(d.agents):
        reindex(d, d.agents[key])
    for key in () if e.on else sorted(d.tools):
        if (call := d.tools[key]).behind == USER and call.status != "done":
            d.tools.put(key, replace(call, behind=None))
            d.work.put(key, Work("use", key))
