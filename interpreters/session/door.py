"""The session's lock. A thread that needs no answer can leave its work for whoever holds it.

Otherwise a busy program and its workers hand the lock and the GIL back and forth at every write, and that
costs more than the work.
"""

import threading
from collections import deque
from collections.abc import Callable

from conjure.interpreters.session.ctrl_c import CtrlCDelay


class Door:
    """Re-entrant, like the RLock inside it."""

    __slots__ = ("_ctrl_c", "_depth", "_left", "_lock", "helping")

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._depth = 0
        self._left: deque[Callable[[], None]] = deque()
        self._ctrl_c = CtrlCDelay()
        self.helping = False  # its holder is doing work that another left

    def __enter__(self) -> None:
        self._ctrl_c.begin()
        self._lock.acquire()
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        outermost = not self._depth
        self._lock.release()
        try:
            if outermost and self._left:
                self._clear()
        finally:
            self._ctrl_c.end()

    def leave(self, work: Callable[[], None]) -> None:
        """Runs `work` under the lock: now if it is free, or when its holder is done. It must not raise."""
        self._left.append(work)
        self._clear()

    def _clear(self) -> None:
        # Looking again after each release catches work that was left while we held the lock.
        while self._left and self._lock.acquire(blocking=False):
            self._depth += 1
            try:
                if self._depth > 1:
                    return  # this thread is in the middle of something, and will come here afterwards
                self.helping = True
                while self._left:
                    self._left.popleft()()
            finally:
                self._depth -= 1
                self.helping = self.helping and self._depth > 0
                self._lock.release()
