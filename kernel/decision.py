"""The one door. Every command, whoever sends it, is decided here."""

from collections.abc import Mapping

from attrs import frozen

from conjure.kernel.commands import Command
from conjure.kernel.draft import Draft
from conjure.kernel.events import Event, Outcome, Refused
from conjure.kernel.ids import USER
from conjure.kernel.rules import reauthorization, session  # noqa: F401 (they import all the rules, which fill the table)
from conjure.kernel.rules.transaction import Transaction
from conjure.kernel.state import State, Work


@frozen
class Refusal:
    """Why a command was not permitted. A host that keeps a log appends `events`, which only record this."""

    code: str
    message: str
    events: tuple[Event, ...] = ()


def transact(draft: Draft, command: Command, now: int) -> tuple[list[Event], Outcome]:
    """Decides a command and folds its events into the draft. Returns them, with what its sender is told."""
    tx = Transaction(draft, now)
    outcome = tx.attempt(command, getattr(command, "by", None) or getattr(command, "agent", USER))
    while tx.agenda:
        consequence, args = tx.agenda.popleft()
        consequence(tx, *args)
    return tx.events, outcome


def decide(state: State, command: Command, now: int) -> tuple[Event, ...] | Refusal:
    """The events that a command causes at `now`, in microseconds. They are one atomic batch."""
    events, outcome = transact(Draft(state), command, now)
    if not outcome["ok"] and all(isinstance(event, Refused) for event in events):
        return Refusal(outcome["code"], outcome["error"], tuple(events))
    return tuple(events)


def pending(state: State) -> Mapping[str, Work]:
    """The work that a host owes, by id."""
    return state.work
