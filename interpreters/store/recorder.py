"""A machine with its log and snapshots. It has no thread or clock, so the simulator runs this very code."""

from conjure.interpreters.store import snapshots
from conjure.interpreters.store.journal import Journal
from conjure.interpreters.store.protocol import Store
from conjure.kernel import events as ev
from conjure.kernel.commands import Prune
from conjure.kernel.machine import Batch, Machine, Planner, Ready
from conjure.projections.index import Index


class Recorder:
    def __init__(self, store: Store, planner: Planner, *, is_owned: bool = False) -> None:
        """Takes the store over, and folds what follows its latest snapshot. Nothing is logged yet."""
        if not is_owned:
            store.own()
        try:
            state, reader = snapshots.latest(store)
            self.machine, self._index = Machine(planner, state), Index(state)
            for event in reader.feed(self.machine):
                self._index.charges.add(event)
                if type(event) is ev.Pruned:
                    snapshots.save(store, self.machine, self._index, reader.head)
        except BaseException:
            store.close()
            raise
        self.store, self.notice = store, reader.notice
        self.journal = Journal(store, count=reader.count, head=reader.head)
        self._unwritten: list[Batch] = []

    def ready(self, now: int | None) -> Ready:
        """The machine's, whose batches wait for `flush`, so that many commands share one write."""
        ready = self.machine.ready(now)
        self._unwritten += ready.batches
        return ready

    @property
    def is_flushed(self) -> bool:
        return not self._unwritten

    def flush(self) -> list[ev.Event]:
        """Returns what it wrote."""
        if not (batches := self._unwritten):
            return []
        self.journal.append(batches)
        self._unwritten = []
        events = [event for batch in batches for event in batch.events]
        for event in events:
            self._index.charges.add(event)
        return events

    def prune(self, now: int) -> list[ev.Event]:
        """Prunes, flushes and takes a snapshot. Whatever `ready` gave must have been dealt with."""
        self.machine.submit(Prune(), now)
        self.ready(None)
        events = self.flush()
        snapshots.save(self.store, self.machine, self._index, self.journal.head)
        return events
