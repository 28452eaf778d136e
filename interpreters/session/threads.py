"""Threads for blocking behaviours.

A bounded pool deadlocks: parents that wait can starve the child that they wait for. A thread for each turn
is slow. So this pool is small while jobs move, and grows when none has begun for a moment.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextvars import Context

STALL_S = 0.004
BURST_S = 0.04  # a thread that waits for the GIL costs the busy one a wake-up at every write
LINGER_S = 1.0
_here = threading.local()


class GrowingPool:
    def __init__(self) -> None:
        self._jobs: deque[Callable[[], None]] = deque()
        self._held: list[Callable[[], None]] = []
        self._changed = threading.Condition(threading.Lock())
        self._threads = self._idle = self._begun = 0
        self._watching = self._closed = self._more_coming = False

    def submit(self, job: Callable[[], None], *, more_coming: bool = False) -> None:
        """Jobs of a burst start together, and so share one sync: at `flush`, or within BURST_S.

        One job's own follow-up is held back too, as its thread will usually be free for it in a moment.
        """
        with self._changed:
            if more_coming or getattr(_here, "pool", None) is self:
                self._held.append(job)
                self._more_coming = more_coming
            else:
                self._jobs.append(job)
                self._rouse()
            if self._held or len(self._jobs) > 1 or not self._idle:
                self._keep_watch()

    def flush(self) -> None:
        with self._changed:
            self._release_held()

    def close(self) -> None:
        """Jobs that have begun are left to end by themselves, as a thread cannot be stopped."""
        with self._changed:
            self._closed = True
            self._jobs.clear()
            self._held.clear()
            self._changed.notify_all()

    def _release_held(self) -> None:
        if self._held:
            self._jobs.extend(self._held)
            self._held.clear()
            self._rouse()

    def _rouse(self) -> None:
        if self._idle:
            self._changed.notify()
        elif self._threads < 2:
            self._grow(1)

    def _keep_watch(self) -> None:
        if not self._watching:
            self._watching = True
            threading.Thread(target=self._watch, name="conjure-pool", daemon=True).start()

    def _grow(self, count: int) -> None:
        for _ in range(count):
            threading.Thread(target=self._work, name="conjure-behavior", daemon=True).start()
            self._threads += 1

    def _work(self) -> None:
        _here.pool = self
        while True:
            with self._changed:
                if not self._jobs and not self._more_coming:
                    self._jobs.extend(self._held)
                    self._held.clear()
                while not self._jobs:
                    self._idle += 1
                    woken = not self._closed and self._changed.wait(LINGER_S)
                    self._idle -= 1
                    if not woken and not self._jobs:
                        self._threads -= 1
                        return
                job = self._jobs.popleft()
                self._begun += 1
            Context().run(job)  # what one job sets must not reach the next on this thread
            del job

    def _watch(self) -> None:
        in_burst = is_busy = False
        while True:
            begun, wall, cpu = self._begun, time.monotonic(), time.process_time()
            time.sleep(BURST_S if in_burst or is_busy else STALL_S)
            with self._changed:
                if not self._jobs and not self._held and self._begun == begun:
                    self._watching = False
                    return
                # Threads that mostly sleep call for more at once; a busy process gains nothing from many.
                resting = time.process_time() - cpu < (time.monotonic() - wall) / 4
                is_busy = not resting and self._begun > begun  # and so it should seldom be disturbed
                if self._jobs and self._begun - begun <= (self._threads if resting else 0):
                    self._reinforce(min(len(self._jobs), max(self._threads if resting else 1, 1)))
                overdue, in_burst = in_burst, bool(self._held) and not resting
                if overdue or not in_burst:
                    self._release_held()

    def _reinforce(self, count: int) -> None:
        self._changed.notify(count)
        try:
            self._grow(count - self._idle)
        except RuntimeError:  # the system has no thread to give, so jobs wait for one to come free
            return
