"""The lock under which a session's machine runs."""

# `signal` wraps these same functions in enums, at nine times the cost, and they run for every command.
from _signal import SIGINT, default_int_handler, getsignal, signal  # type: ignore[import-not-found]
from threading import RLock, get_ident, main_thread
from time import sleep

POLLS, POLL_S = 40, 0.0005


class SessionLock:
    """Re-entrant. It keeps a first Ctrl-C back until it is released, unless the program has its own handler.

    Ctrl-C raises between any two instructions of the main thread, which could part the log from the state.
    """

    __slots__ = ("_depth", "_lock", "_main", "_pressed")

    def __init__(self) -> None:
        self._lock, self._main, self._depth, self._pressed = RLock(), main_thread().ident, 0, False

    def __enter__(self) -> None:
        if get_ident() == self._main:
            if self._depth:
                self._depth += 1
            elif getsignal(SIGINT) is default_int_handler:
                signal(SIGINT, self._press)
                self._depth = 1
        if not self._lock.acquire(blocking=False):
            self._wait()

    @property
    def is_taken(self) -> bool:
        """By another thread. It may have changed by the time that this returns."""
        if is_free := self._lock.acquire(blocking=False):
            self._lock.release()
        return not is_free

    def _wait(self) -> None:
        """A thread that blocks gets the lock before it gets the GIL. The other then blocks in its turn, and
        they change places at every command from then on, which triples its cost. So it polls at first."""
        for _ in range(POLLS):
            sleep(POLL_S)
            if self._lock.acquire(blocking=False):
                return
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
        if not self._depth or get_ident() != self._main:
            return
        self._depth -= 1
        if not self._depth:
            signal(SIGINT, default_int_handler)
            if self._pressed:
                self._pressed = False
                raise KeyboardInterrupt

    def _press(self, *_: object) -> None:
        if self._pressed:  # the user will not wait
            signal(SIGINT, default_int_handler)
            self._depth, self._pressed = 0, False
            raise KeyboardInterrupt
        self._pressed = True
