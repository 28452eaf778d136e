"""Events and token deltas for listeners. A slow one falls behind; it never holds the run up."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable

from attrs import frozen

from conjure.interpreters.store.protocol import Store
from conjure.interpreters.store.reader import JournalReader
from conjure.kernel.codec import decode_event, encode_event
from conjure.kernel.events import Event
from conjure.support.values import copy_of

BACKLOG = 10_000


@frozen
class Delta:
    """Text as a model writes it. Deltas are not logged, and a listener that falls behind misses some."""

    agent: str
    call: str
    text: str


class Subscription:
    """Calls back on a thread of its own, in order. Events that overflow the backlog are read from the log."""

    def __init__(
        self,
        callback: Callable[[Event | Delta], object],
        store: Store,
        seq: int,
        on_end: Callable[[], None] | None = None,
    ) -> None:
        self._callback, self._on_end, self._reader = callback, on_end, JournalReader(store)
        self._next = self._latest = seq
        self._queue: deque[Event | Delta] = deque(maxlen=BACKLOG)
        self._changed = threading.Condition(threading.Lock())
        self._ending = self.closed = False
        self._thread = threading.Thread(target=self._run, name="conjure-subscriber", daemon=True)
        self._thread.start()

    def offer(self, items: Iterable[Event | Delta], seq: int) -> None:
        with self._changed:
            self._queue.extend(items)
            self._latest = max(self._latest, seq)
            self._changed.notify()

    def close(self) -> None:
        """Stops the callbacks."""
        self.closed = True
        self.finish(0)

    __call__ = close

    def finish(self, timeout_s: float) -> None:
        """Nothing more will come. Gives the listener a while to catch up."""
        with self._changed:
            self._ending = True
            self._changed.notify()
        if timeout_s and threading.current_thread() is not self._thread:
            self._thread.join(timeout_s)

    def _run(self) -> None:
        while not self.closed:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._ending or self._next < self._latest)
                item, latest = self._queue.popleft() if self._queue else None, self._latest
            if item is None and self._next >= latest:
                break
            if not isinstance(item, Delta) and self._next < (item.seq if item else latest):
                for missed in self._reader.events():
                    self._deliver(missed)
            if item:
                self._deliver(item if isinstance(item, Delta) else _private(item))
        if self._on_end:
            self._on_end()

    def _deliver(self, item: Event | Delta) -> None:
        if isinstance(item, Event):
            if item.seq < self._next:
                return
            self._next = item.seq + 1
        try:
            if not self.closed:
                self._callback(item)
        except Exception:
            logging.getLogger("conjure").exception("A subscriber raised; the run goes on.")


def _private(event: Event) -> Event:
    """The state holds a live event's bodies, so a listener that changed one would change the run."""
    return decode_event(copy_of(encode_event(event)))
