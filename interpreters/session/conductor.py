"""The loop: decide, append, publish, then start or cancel work to match what is pending.

It has no thread, clock or network of its own, so the simulator runs this very code.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from conjure.effects.planner import PURE, Planner, abandon
from conjure.interpreters.store.writer import Journal
from conjure.kernel import events as ev
from conjure.kernel.commands import Command
from conjure.kernel.decision import transact
from conjure.kernel.draft import Draft
from conjure.kernel.state import Work

Then = Callable[[ev.Outcome], None]


class Host(Protocol):
    def start(self, key: str, work: Work) -> None:
        """Begins outside work. For a `step`, calls `perform` once the model's endpoint has room."""

    def cancel(self, key: str) -> None: ...

    def publish(self, events: Sequence[ev.Event]) -> None: ...


class Conductor:
    def __init__(
        self,
        draft: Draft,
        journal: Journal,
        clock: Callable[[], int],
        host: Host,
        planner: Planner | None = None,
    ) -> None:
        self.d, self.journal, self.clock, self.host = draft, journal, clock, host
        self.planner = planner or Planner()
        self.waiting: dict[str, Then] = {}
        self._begun: dict[str, Work] = {}
        self._changed = deque(draft.work.ids())

    def commit(self, command: Command, then: Then | None = None) -> ev.Outcome:
        """Decides and records one command. `then` gets its final outcome, now or when its wait ends."""
        savepoint = self.d.savepoint()
        try:
            events, outcome = transact(self.d, command, self.clock())
            if events:
                self.journal.append(events, command)
        except BaseException:
            self.d.rollback(savepoint)  # what is not in the log did not happen
            raise
        self._changed.extend(self.d.commit())
        if then and "pending" in outcome:
            self.waiting[outcome["pending"]] = then
        elif then:
            then(outcome)
        if events:
            self.host.publish(events)
            if self.waiting:
                self._answer_waiters(events)
        return outcome

    def _answer_waiters(self, events: Sequence[ev.Event]) -> None:
        for event in events:
            if type(event) is ev.WaitEnded and event.wait in self.waiting:
                self.waiting.pop(event.wait)(event.outcome)
            elif type(event) is ev.ToolFinished and event.call in self.waiting:
                self.waiting.pop(event.call)(event.outcome)

    def drain(self) -> None:
        """Does all the pure work that is owed, and hands the rest to the host."""
        d, begun, changed = self.d, self._begun, self._changed
        while changed:
            key = changed.popleft()
            work = d.work.get(key)
            if key in begun:
                if begun[key] == work:
                    continue
                del begun[key]
                self.host.cancel(key)
            if work is None:
                continue
            if work.kind in PURE and not self.planner.model_due(d, work):
                self.perform(key, work)
            else:
                begun[key] = work
                self.host.start(key, work)

    def perform(self, key: str, work: Work, planned: Command | None = None) -> None:
        if self.d.work.get(key) == work:
            outcome = self.commit(planned or self.planner.command(self.d, work))
            if not outcome["ok"] and self.d.work.get(key) == work:
                self.commit(abandon(self.d, work, outcome))
