"""All that a session's log holds, with nothing pruned. It is folded only once someone asks."""

import threading

from conjure.interpreters.store.protocol import Store
from conjure.interpreters.store.reader import JournalReader
from conjure.kernel.machine import Fold
from conjure.kernel.state import State


class Past:
    def __init__(self, store: Store) -> None:
        self.store, self._reader, self._fold = store, JournalReader(store), Fold(keeps_past=True)
        self._lock, self._follows, self._is_whole = threading.Lock(), True, True

    def fix(self, until: int | None) -> str | None:
        """Reads up to event number `until`, and never further. Returns a notice if the log's end is torn."""
        self._reader.fold(self._fold, until=until)
        self._follows = False
        return self._reader.notice

    def state(self, count: int | None = None) -> State:
        """After at least `count` events, or after all."""
        with self._lock:
            if not self._is_whole:  # Ctrl-C stopped the last reading in the middle of a batch
                self._reader, self._fold = JournalReader(self.store), Fold(keeps_past=True)
            if self._follows and (count is None or self._reader.count < count):
                self._is_whole = False
                for event in self._reader.feed(self._fold):
                    if event.seq + 1 == self._reader.count == count:
                        break
            state, self._is_whole = self._fold.state, True
            return state
