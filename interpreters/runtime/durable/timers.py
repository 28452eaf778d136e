"""A function's own timeouts, when it runs again. Its answers then come at once, and would all be in time.

So each recorded answer keeps how long it took, and a timer that would have fired first is waited for.
"""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from conjure.interpreters.runtime.durable.calls import in_step

MOST_TIMERS = 2000
MOST_WAITS = 3  # for one answer. More are a heartbeat's, which would make a replay as long as the first run
SETTLE_S = 0.005

owner: ContextVar["Timers | None"] = ContextVar("conjure_timers", default=None)


class Timers:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: dict[int, tuple[asyncio.TimerHandle, float]] = {}  # by the first run's clock
        self._waits, self._waiting_for = 0, ""
        self._set: dict[Any, float] = {}  # with when each is due, if the loop is `watched`

    def add(self, handle: Any, when: float) -> None:
        self._set[handle] = when
        if len(self._set) % MOST_TIMERS == 0:
            self.any_pending()

    def any_pending(self) -> bool:
        """The log knows nothing of these, so nothing would wake a session for one."""
        past = self._loop.time() - 1  # one that is just due may not have fired yet
        self._set = {one: when for one, when in self._set.items() if when > past and not one.cancelled()}
        return bool(self._set)

    def wait_s(self, key: str, now: float, answer_due: float) -> tuple[float, float]:
        """How long to hold an answer back, and the time by the first run's clock after that."""
        scheduled = getattr(self._loop, "_scheduled", ())  # only asyncio's own loops show theirs
        if not scheduled or len(scheduled) > MOST_TIMERS or self._waits > MOST_WAITS:
            return 0, now
        real = self._loop.time()
        own = [
            h
            for h in scheduled
            if not h.cancelled() and h._context.get(owner) is self and not h._context.get(in_step)
        ]
        self._due = {id(h): self._due.get(id(h)) or (h, now + h.when() - real) for h in own}
        handle, due = min(self._due.values(), key=lambda pair: pair[1], default=(None, 0))
        if handle is None or due >= answer_due:
            return 0, now
        self._waits, self._waiting_for = self._waits * (key == self._waiting_for) + 1, key
        return max(handle.when() - real, 0) + SETTLE_S, max(now, due)


def watch(loop: asyncio.AbstractEventLoop) -> None:
    """Has the loop tell each function of the timers that it sets. No kind of loop offers a way to ask."""

    def telling(schedule: Callable[..., Any], origin: Callable[[], float]) -> Callable[..., Any]:
        def call(time: float, *args: Any, **options: Any) -> Any:
            handle = schedule(time, *args, **options)
            if (timers := owner.get()) and not in_step.get(None):
                timers.add(handle, origin() + time)
            return handle

        return call

    if "call_at" not in vars(loop):
        vars(loop).update(
            call_at=telling(loop.call_at, float), call_later=telling(loop.call_later, loop.time)
        )
