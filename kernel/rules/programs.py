"""A program acts through a collector mailbox, with its owner's authority. Whatever it spawns ends with it."""

from conjure.kernel import commands as cmd
from conjure.kernel import events as ev
from conjure.kernel.draft import Draft
from conjure.kernel.ids import ROOT, USER, owner_of
from conjure.kernel.records import span
from conjure.kernel.rules import agents, authority, mail, tools, waits
from conjure.kernel.rules.transaction import Transaction, pending, refuse, rule, stale


@rule(cmd.StartProgram)
def start_program(tx: Transaction, c: cmd.StartProgram) -> ev.Outcome:
    owner = authority.actor(tx.d, c.by)
    if owner is None or owner.id != c.by:
        refuse("bad_call", "A program runs under an agent. Give one as its parent.")
    if c.report and (owner.id != ROOT or tx.slot):
        refuse("no_capability", "Only a program that the user starts under the root reports to the user.")
    key = f"{owner.id}#{owner.programs_started + 1}"
    tx.emit(ev.ProgramStarted(key, c.name, c.kind, c.args, USER if c.report else tx.slot, tx.in_turn))
    waits.set_timer(tx, key, key, c.timeout_s)
    return pending(key)


@rule(cmd.Step)
def step(tx: Transaction, c: cmd.Step) -> None:
    if (work := tx.d.work.get(c.program)) is None or work.kind != "program":
        stale(f"The program {c.program}")
    tools.check_action(c.action, c.program)
    tx.slot = c.program
    if "pending" not in (outcome := tx.attempt(c.action, c.program)):
        tools.deliver(tx, c.program, outcome)


@rule(cmd.EndProgram)
def end_program(tx: Transaction, c: cmd.EndProgram) -> None:
    if c.program not in tx.d.programs:
        stale(f"The program {c.program}")
    end(tx, c.program, c.outcome)


def end(tx: Transaction, key: str, outcome: ev.Outcome) -> None:
    d, program = tx.d, tx.d.programs[key]
    code, error = outcome.get("code"), outcome.get("error")
    why = error or f"{program.profile.name} has ended."
    for wait in d.mailboxes[key].waits:
        tx.emit(ev.WaitEnded(wait, {"ok": False, "code": code or "ended", "error": why}))
    tools.cancel(tx, program.tools, why)
    for worker in program.workers if program.live else ():
        agents.end(tx, worker, key)
    tx.emit(ev.ProgramEnded(key, code, error, outcome.get("failures")))
    if program.profile.slot != USER:
        tools.deliver(tx, program.profile.slot, outcome)
    elif outcome["ok"]:
        mail.post(tx, owner_of(key), USER, "reply", outcome.get("result"), reasoning=outcome.get("caveat"))
    else:
        mail.post(tx, owner_of(key), USER, "failure", {k: v for k, v in outcome.items() if k != "ok"})


def at_work(d: Draft, key: str) -> int:
    """A script's workers that owe it a reply and are not suspended."""
    program = d.programs[key]
    earlier = (d.agents[worker] for worker in span(program.workers, 0, program.floor))
    return program.asking - sum(
        agent.suspended and not agent.ended and agent.profile.engine != "program" for agent in earlier
    )


@rule(cmd.Note)
def note(tx: Transaction, c: cmd.Note) -> None:
    if c.by not in tx.d.agents:  # what an agent's tool did is worth a note even if the agent ended meanwhile
        authority.actor(tx.d, c.by)
    tx.emit(ev.Noted(c.by, c.kind, c.data))
