"""Settings, and what becomes of work that was in flight when a process stopped."""

import attrs

from conjure.kernel import commands as cmd
from conjure.kernel import events as ev
from conjure.kernel.draft import Draft
from conjure.kernel.ids import ROOT
from conjure.kernel.rules import agents, calls, pauses, programs, tools, turns, waits
from conjure.kernel.rules.transaction import Transaction, failed, refuse, rule, stale
from conjure.kernel.status import session_status

STOPPED = "The session stopped while it ran."
MAX_TOOL_ATTEMPTS = 3


@rule(cmd.Configure)
def configure(tx: Transaction, c: cmd.Configure) -> None:
    for name, value in attrs.asdict(c.settings.limits).items():
        if type(value) is not int or not (0 if name == "max_depth" else 1) <= value < 2**63:
            refuse("bad_limit", f"The limit {name} must be a whole number above zero, not {value!r}.")
    if not tx.d.seq:
        tx.emit(ev.SessionStarted(ev.FORMAT_VERSION, ev.RULES_VERSION))
    if tx.d.settings != c.settings:
        tx.emit(ev.Configured(c.settings))
        tools.release_cleared(tx, "the new settings allow it")


@rule(cmd.Reject)
def reject(tx: Transaction, c: cmd.Reject) -> ev.Outcome:
    tx.emit(ev.Refused(c.by, c.action, c.code, c.message))
    return failed(c.code, c.message)


@rule(cmd.Halt)
def halt(tx: Transaction, c: cmd.Halt) -> None:
    if session_status(tx.d)[0] in ("waiting", "paused"):
        _park_outside_turns(tx)
    _recover(tx, halting=True)


def _park_outside_turns(tx: Transaction) -> None:
    """Each is blocked in a call to us, and its engine ends with this process. A resume tells it to go on."""
    d = tx.d
    paused = [d.pauses[key] for key in d.pauses.ids()]
    for key in d.calls.ids():
        if (call := d.calls.get(key)) and call.outside:
            _, turn = turns.turn_of(d, call.agent)
            asking = next((d.tools[tool].name for tool in turn.tools if tool in d.approvals), None)
            turns.abort(tx, call.agent, "interrupted", STOPPED)
            # Settling its slice lifted the pauses for money, but freed none.
            while lifted := next(
                (p for p in paused if p.agent not in d.pauses and d.agents[p.agent].turn), None
            ):
                pauses.pause(tx, lifted.agent, lifted.reason, lifted.message, lifted.ceiling)
            if asking:
                need = f"{call.agent} needs approval to use {asking}; it will ask again on resume."
                pauses.pause(tx, call.agent, "approval", need, ROOT)
            else:
                pauses.pause(
                    tx, call.agent, "halt", f"{call.agent} was waiting when the session stopped.", ROOT
                )


@rule(cmd.Resume)
def resume(tx: Transaction, c: cmd.Resume) -> None:
    d = tx.d
    tx.emit(ev.Resumed(tx.now - d.now, ev.RULES_VERSION))
    for key in d.calls.ids():
        if (call := d.calls.get(key)) and call.seq < c.inherited:
            calls.cut(tx, call, "It was begun by the session that this was forked from.", billable=False)
            if call.outside:
                _fail_interrupted(tx, call.agent)
    _recover(tx)
    for key in d.work.ids():
        if d.work[key].kind == "tool":
            tx.emit(ev.ToolStarted(key, d.tools[key].attempt + 1))
    for key in d.programs.ids():
        if d.programs[key].profile.kind == "script":
            workers = [d.agents[worker] for worker in d.programs[key].workers]
            live = (a for worker in workers if not worker.ended for a in agents.subtree(d, worker))
            if asleep := tuple(dict.fromkeys(live)):
                tx.emit(ev.Suspended(asleep))
    pauses.lift_limits(tx)


def _recover(tx: Transaction, *, halting: bool = False) -> None:
    """Model calls and idempotent tools will run again. Anything else may have taken effect, so will not."""
    d = tx.d
    for key in d.work.ids():
        work = d.work.get(key)
        if work is None:
            continue
        if work.kind == "behavior" or (work.kind == "call" and d.calls[work.subject].outside):
            _fail_interrupted(tx, key)
        elif work.kind == "call":
            calls.cut(tx, d.calls[work.subject], STOPPED)
        elif work.kind == "tool" and not _is_idempotent(d, d.tools[key].name):
            tools.cancel(tx, [key], STOPPED)
    for key in d.programs.ids():
        if (program := d.programs.get(key)) and program.profile.kind == "hosted":
            programs.end(
                tx,
                key,
                failed("interrupted", f"{program.profile.name} is Python, which cannot resume. {STOPPED}"),
            )
    for key in d.waits.ids():
        if (wait := d.waits.get(key)) and wait.slot is None:  # whoever waited went with the process
            if halting and wait.mailbox in d.programs:
                continue  # a script that waits on a pause or an approval still reads as doing so
            waits.end(tx, key, failed("interrupted", STOPPED))


def _fail_interrupted(tx: Transaction, address: str) -> None:
    why = f"The turn of {address} was interrupted; it may have taken effect. {STOPPED}"
    turns.fail(tx, address, "interrupted", why)


@rule(cmd.LoseTool)
def lose_tool(tx: Transaction, c: cmd.LoseTool) -> None:
    """As after a crash, but with a limit, since the tool itself may be what kills its worker."""
    if (call := tx.d.tools.get(c.call)) is None or call.status != "running":
        stale(f"The tool call {c.call}")
    if _is_idempotent(tx.d, call.name) and call.attempt < MAX_TOOL_ATTEMPTS:
        tx.emit(ev.ToolStarted(c.call, call.attempt + 1))
    else:
        tools.cancel(tx, [c.call], c.why)


def _is_idempotent(d: Draft, name: str) -> bool:
    return (schema := tools.schema_of(d, name)) is not None and schema.idempotent
