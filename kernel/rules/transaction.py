"""One command's decision in the making."""

from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

from conjure.kernel.commands import Command
from conjure.kernel.draft import Draft
from conjure.kernel.events import Event, Outcome, Refused, failed
from conjure.kernel.folding import apply
from conjure.kernel.ids import USER
from conjure.kernel.state import State
from conjure.support.errors import RefusedError
from conjure.support.wording import say

C = TypeVar("C", bound=Command)
Rule = Callable[["Transaction", C], Outcome | None]
RULES: dict[type[Command], Rule[Any]] = {}
_stamp = object.__setattr__


def rule(kind: type[C]) -> Callable[[Rule[C]], Rule[C]]:
    def register(decide: Rule[C]) -> Rule[C]:
        RULES[kind] = decide
        return decide

    return register


class Signal:
    """Lets a module set off a consequence that a later module defines."""

    consequence: Callable[..., None]

    def handler(self, consequence: Callable[..., None]) -> Callable[..., None]:
        self.consequence = consequence
        return consequence


def refuse(key: str, /, **parameters: Any) -> NoReturn:
    raise RefusedError(say(key, **parameters), code=key.partition(".")[0])


def failure(key: str, /, **parameters: Any) -> Outcome:
    return failed(key.partition(".")[0], say(key, **parameters))


def stale(what: str) -> NoReturn:
    """A report about work that was cancelled meanwhile. It is nobody's mistake, so it is not recorded."""
    refuse("stale", what=what)


def pending(key: str) -> Outcome:
    """The real outcome comes when the wait, program or tool call `key` ends."""
    return {"ok": True, "pending": key}


class Transaction:
    __slots__ = ("_agenda", "_draft", "d", "events", "in_turn", "now", "slot")

    def __init__(self, draft: Draft, now: int) -> None:
        self._draft, self.d = draft, cast(State, draft)  # a rule changes it only by emitting
        self.now = max(now, draft.now)
        self.events: list[Event] = []
        self._agenda: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self.slot: str | None = None  # the tool call or program on whose behalf an action runs
        self.in_turn = False

    def run(self, command: Command) -> Outcome:
        outcome = self.attempt(command, getattr(command, "by", None) or getattr(command, "agent", USER))
        while self._agenda:
            consequence, args = self._agenda.popleft()
            consequence(self, *args)
        return outcome

    def emit(self, event: Event) -> None:
        _stamp(event, "seq", self.d.seq)  # nobody else has seen this event yet
        _stamp(event, "ts", self.now)
        apply(self._draft, event)
        self.events.append(event)

    def later(self, consequence: Callable[..., None], *args: Any) -> None:
        """Runs after the command's own rule, in the same batch, so that no rule finds its subject gone."""
        self._agenda.append((consequence, args))

    def attempt(self, command: Command, by: str) -> Outcome:
        """Runs one command's rule. A refusal undoes it, is recorded, and becomes its outcome."""
        savepoint, emitted, planned = self._draft.savepoint(), len(self.events), len(self._agenda)
        try:
            return RULES[type(command)](self, command) or {"ok": True}
        except RefusedError as refusal:
            self._draft.rollback(savepoint)
            del self.events[emitted:]
            while len(self._agenda) > planned:
                self._agenda.pop()
            if refusal.code != "stale" and self.d.seq:
                self.emit(Refused(by, command.wire, refusal.code, str(refusal)))
            return failed(refusal.code, str(refusal))
