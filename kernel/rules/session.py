"""Settings, and what becomes of work that was in flight when a process stopped."""

import attrs

from conjure.kernel import commands as cmd
from conjure.kernel import events as ev
from conjure.kernel.ids import ROOT
from conjure.kernel.models import Fault
from conjure.kernel.rules import (
    addresses,
    authority,
    endings,
    pauses,
    results,
    tools,
    turns,
    waits,
)
from conjure.kernel.rules.transaction import Transaction, failure, refuse, rule
from conjure.kernel.state import State
from conjure.kernel.status import PAUSED_BY_A_STOP, session_status
from conjure.support.wording import say

STOPPED = say("interrupted.stopped")
MAX_TOOL_ATTEMPTS = 3


@rule(cmd.Configure)
def configure(tx: Transaction, c: cmd.Configure) -> None:
    for name, value in attrs.asdict(c.settings.limits).items():
        if type(value) is not int or not (0 if name == "max_depth" else 1) <= value < 2**63:
            refuse("bad_limit", name=name, value=value)
    if not tx.d.seq:
        tx.emit(ev.SessionStarted(ev.FORMAT_VERSION, ev.RULES_VERSION))
    if tx.d.settings != c.settings:
        tx.emit(ev.Configured(c.settings))
        tools.release_cleared(tx, say("approval.by_settings"))


@rule(cmd.Reject)
def reject(tx: Transaction, c: cmd.Reject) -> ev.Outcome:
    tx.emit(ev.Refused(c.by, c.action, c.code, c.message))
    return ev.failed(c.code, c.message)


@rule(cmd.Prune)
def prune(tx: Transaction, c: cmd.Prune) -> None:
    tx.emit(ev.Pruned())


@rule(cmd.Halt)
def halt(tx: Transaction, c: cmd.Halt) -> None:
    if session_status(tx.d)[0] in ("waiting", "paused"):
        _park_outside_turns(tx)
    _recover(tx, halting=True)


def _park_outside_turns(tx: Transaction) -> None:
    """Each is blocked in a call to us. One that this would set going is paused instead."""
    d = tx.d
    paused = [d.pauses[key] for key in sorted(d.pauses)]
    for key in sorted(d.calls):
        if (call := d.calls.get(key)) and call.outside:
            _, turn = turns.turn_of(d, call.agent)
            asking = next(
                (d.tools[k].name for k in turn.tools if k in d.approvals and d.tools[k].foreign), None
            )
            _park(tx, call)
            # Settling its slice lifted the pauses for money, but freed none.
            while lifted := next(
                (p for p in paused if p.agent not in d.pauses and d.agents[p.agent].turn), None
            ):
                pauses.pause(tx, lifted.agent, lifted.reason, lifted.message, lifted.ceiling, lifted.needed)
            if call.agent in d.work:
                message = say("approval.parked" if asking else "halt", agent=call.agent, tool=asking)
                pauses.pause(tx, call.agent, "approval" if asking else "halt", message, ROOT)


def _park(tx: Transaction, call: ev.CallStarted) -> None:
    """The engine ends with this process. Its next step tells it what became of the calls that it awaited."""
    going_on = endings.detach_engine(tx, call.agent, STOPPED)
    endings.write_off(tx, call, Fault("interrupted", STOPPED, billable=True))
    if going_on:
        tx.emit(ev.Corrected(call.agent, say("correct.checkpoint"), calls=going_on))


def _awaits_us(d: State, address: str) -> bool:
    return any(not d.tools[key].foreign for key in turns.turn_of(d, address)[1].tools)


@rule(cmd.Resume)
def resume(tx: Transaction, c: cmd.Resume) -> None:
    d = tx.d
    downtime = tx.now - d.now if c.unattended_for is None else min(max(c.unattended_for, 0), tx.now - d.now)
    tx.emit(ev.Resumed(downtime, ev.RULES_VERSION))
    for key in sorted(
        d.calls, key=lambda key: (not d.calls[key].within, key)
    ):  # before the turns they are in
        if (call := d.calls.get(key)) and call.seq < c.inherited:
            endings.write_off(tx, call, Fault("interrupted", say("interrupted.forked")))
            if call.outside:
                _fail_interrupted(tx, call.agent)
    _recover(tx)
    for key in sorted(d.work):
        if d.work[key].kind == "tool":
            tx.emit(ev.ToolStarted(key, d.tools[key].attempt + 1))
    for key in sorted(d.programs):
        if d.programs[key].profile.runs_again:
            workers = [d.agents[worker] for worker in d.programs[key].workers]
            live = (a for worker in workers if not worker.ended for a in addresses.subtree(d, worker))
            if asleep := tuple(dict.fromkeys(live)):
                tx.emit(ev.Suspended(asleep))
    if c.unattended_for is None:
        pauses.unpause(tx, cmd.Unpause())
    else:
        pauses.lift(tx, [key for key in sorted(d.pauses) if d.pauses[key].reason in PAUSED_BY_A_STOP])


def _recover(tx: Transaction, *, halting: bool = False) -> None:
    """Model calls and idempotent tools will run again. Anything else may have taken effect, so will not."""
    d = tx.d
    for key in sorted(d.work):
        work = d.work.get(key)
        if work is None:
            continue
        if work.kind == "call" and d.calls[work.subject].outside and _awaits_us(d, key):
            _park(tx, d.calls[work.subject])
        elif work.kind == "behavior" or (work.kind == "call" and d.calls[work.subject].outside):
            _fail_interrupted(tx, key)
        elif work.kind == "call":
            endings.write_off(tx, d.calls[work.subject], Fault("interrupted", STOPPED, billable=True))
        elif work.kind == "tool" and d.tools[key].awaits:
            tx.emit(ev.ToolParked(key))
        elif work.kind == "tool" and not _is_idempotent(d, d.tools[key].name):
            results.cancel(tx, [key], STOPPED)
    for key in sorted(d.programs):
        if (program := d.programs.get(key)) and program.profile.kind == "hosted":
            endings.end_program(tx, key, failure("interrupted.hosted", program=program.profile.name))
    for key in sorted(d.waits):
        if (wait := d.waits.get(key)) and wait.slot is None:  # whoever waited went with the process
            if halting and wait.mailbox in d.programs:
                continue  # a script that waits on a pause or an approval still reads as doing so
            waits.end(tx, key, ev.failed("interrupted", STOPPED))


def _fail_interrupted(tx: Transaction, address: str) -> None:
    endings.fail_turn(tx, address, "interrupted", say("interrupted.turn", agent=address))


@rule(cmd.LoseTool)
def lose_tool(tx: Transaction, c: cmd.LoseTool) -> None:
    """As after a crash, but with a limit, since the tool itself may be what kills its worker."""
    call = results.running(tx.d, c.call)
    if _is_idempotent(tx.d, call.name) and call.attempt < MAX_TOOL_ATTEMPTS:
        tx.emit(ev.ToolStarted(c.call, call.attempt + 1))
    else:
        results.cancel(tx, [c.call], c.why)


def _is_idempotent(d: State, name: str) -> bool:
    return (schema := authority.schema_of(d, name)) is not None and schema.idempotent
