"""A program acts through a collector mailbox, with its owner's authority. Whatever it spawns ends with it."""

from conjure.kernel import commands as cmd
from conjure.kernel import events as ev
from conjure.kernel.ids import ROOT, USER
from conjure.kernel.rules import addresses, endings, mail, pauses, results, tools, waits
from conjure.kernel.rules.transaction import Transaction, failure, pending, refuse, rule, stale
from conjure.kernel.spec import PASSIVE
from conjure.kernel.state import State
from conjure.support.records import span


@rule(cmd.StartProgram)
def start_program(tx: Transaction, c: cmd.StartProgram) -> ev.Outcome:
    owner = addresses.actor(tx.d, c.by)
    if owner is None or owner.id != c.by:
        refuse("bad_call.owner")
    if c.report and (owner.id != ROOT or tx.slot):
        refuse("no_capability.report")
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
        results.deliver(tx, c.program, outcome, key=c.key)
    elif c.key:
        tx.emit(ev.ProgramAsked(c.program, c.key))


@rule(cmd.EndProgram)
def end_program(tx: Transaction, c: cmd.EndProgram) -> None:
    if c.program not in tx.d.programs:
        stale(f"The program {c.program}")
    endings.end_program(tx, c.program, c.outcome)


@rule(cmd.Note)
def note(tx: Transaction, c: cmd.Note) -> None:
    if c.by not in tx.d.agents:  # what an agent's tool did is worth a note even if the agent ended meanwhile
        addresses.actor(tx.d, c.by)
    tx.emit(ev.Noted(c.by, c.kind, c.data))


# A script can start any number of workers, so it has limits of its own.


def at_work(d: State, script: str) -> int:
    """Its workers that owe it a reply and are not suspended."""
    program = d.programs[script]
    earlier = (d.agents[worker] for worker in span(program.workers, 0, program.floor))
    asleep = (agent.id for agent in earlier if agent.suspended and not agent.ended)
    return program.asking - sum(
        d.requests[key].asker == script for a in asleep for key in mail.requests_to(d, a)
    )


def check_calls(d: State, script: str) -> None:
    if d.programs[script].calls >= (most := d.settings.limits.max_workflow_calls):
        refuse("max_workflow_calls", most=most)


def check_concurrency(d: State, script: str) -> None:
    if at_work(d, script) >= (most := d.settings.limits.max_workflow_concurrency):
        refuse("max_workflow_concurrency", most=most)


def pause_if_spent(tx: Transaction, by: str) -> ev.Outcome | None:
    """The user's own script pauses at its cap, once its agents are done. An agent's is refused, and fails."""
    d, most = tx.d, tx.d.settings.limits.max_workflow_calls
    script = d.programs.get(by)
    if not (script and script.profile.runs_again and script.profile.slot == USER):
        return None
    if script.calls < most or at_work(d, by):
        return None
    outcome = failure("paused.script", most=most)
    if ROOT not in d.pauses:
        pauses.pause(tx, ROOT, "max_workflow_calls", outcome["error"])
    return outcome


def is_ceiling(d: State, address: str) -> bool:
    """A passive agent of a script's, which is there to hold a budget for the workers under it."""
    profile = d.agents[address].profile
    scope = d.programs.get(profile.scope or "")
    return profile.engine == PASSIVE and scope is not None and scope.profile.runs_again


@rule(cmd.Wake)
def wake(tx: Transaction, c: cmd.Wake) -> None:
    agent = addresses.descendant(tx.d, c.by, c.address, "wake")
    if agent.suspended and agent.profile.engine == PASSIVE:  # its workers are claimed one by one
        tx.emit(ev.Suspended((agent.id,), on=False))
    elif agent.suspended:
        if c.by in tx.d.programs:
            check_concurrency(tx.d, c.by)
        tx.emit(ev.Suspended(addresses.subtree(tx.d, agent), on=False))
