"""A function's own timeouts, when it runs again. Its answers then come at once, and would all be in time.

So each recorded answer keeps how long it took, and a timer that would have fired first is waited for.
"""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from conjure.interpreters.runtime.durable.calls import in_step

MOST_TIMERS = 2000
MOST_WAITS = 3  # for one answer. More are a heartbeat's, which would make a replay as long as the first run
SETTLE_S = 0.005

owner: ContextVar["Timers | None"] = ContextVar("conjure_timers", default=None)


class Timers:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._pending: dict[Any, float] = {}  # handles that have not fired, with when each is due
        self._due: dict[Any, float] = {}  # the same, by the first run's clock
        self._waits, self._waiting_for = 0, ""

    def start(
        self, schedule: Callable[[Callable[[], None]], Any], callback: Callable[[], None], when: float
    ) -> Any:
        def fire() -> None:
            self._pending.pop(handle, None)
            callback()

        self._pending[handle := schedule(fire)] = when
        if len(self._pending) % MOST_TIMERS == 0:
            self._forget_cancelled()
        return handle

    def _forget_cancelled(self) -> None:
        self._pending = {handle: when for handle, when in self._pending.items() if not handle.cancelled()}

    def any_pending(self) -> bool:
        """The log knows nothing of these, so nothing would wake a session for one."""
        self._forget_cancelled()
        return bool(self._pending)

    def wait_s(self, key: str, now: float, answer_due: float) -> tuple[float, float]:
        """How long to hold an answer back, and the time by the first run's clock after that."""
        if len(self._pending) > MOST_TIMERS or self._waits > MOST_WAITS or not self.any_pending():
            return 0, now
        real = self._loop.time()
        self._due = {one: self._due.get(one, now + when - real) for one, when in self._pending.items()}
        first, due = min(self._due.items(), key=lambda pair: pair[1])
        if due >= answer_due:
            return 0, now
        self._waits, self._waiting_for = self._waits * (key == self._waiting_for) + 1, key
        return max(self._pending[first] - real, 0) + SETTLE_S, max(now, due)


def watch(loop: asyncio.AbstractEventLoop) -> None:
    """Has the loop tell each function of the timers that it sets. No kind of loop offers a way to ask."""

    def telling(schedule: Callable[..., Any], origin: Callable[[], float]) -> Callable[..., Any]:
        def call(time: float, callback: Callable[..., Any], *args: Any, **options: Any) -> Any:
            if (timers := owner.get()) and not in_step.get(None):
                return timers.start(
                    partial(schedule, time, **options), partial(callback, *args), origin() + time
                )
            return schedule(time, callback, *args, **options)

        return call

    if "call_at" not in vars(loop):
        vars(loop).update(
            call_at=telling(loop.call_at, float), call_later=telling(loop.call_later, loop.time)
        )
