"""A function's own timers, as in `asyncio.sleep` and `timeout`. On a replay its answers all come at once.

So a timer that is due takes its turn among the answers, and the log notes that it fired. A replay fires it at
that same place, without waiting. One that never fires costs the log nothing, and starts anew in each run.
"""

import asyncio
import inspect
import linecache
import sys
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from functools import partial
from types import FrameType
from typing import Any

from attrs import define

from conjure.effects.programs.earlier import TIMER
from conjure.interpreters.executors.programs.execution import Execution
from conjure.interpreters.runtime.durable.calls import Calls, in_step

SWEEP_EVERY = 2000
SLACK_S = 0.05  # a deadline becomes a delay by a second look at the clock, so that varies a little
LONGER = "A timer that had fired is now set for longer, so it starts anew"

owner: ContextVar["Timers | None"] = ContextVar("conjure_timers", default=None)
Schedule = Callable[[Callable[[], None]], Any]


@define
class _Timer:
    handle: Any  # the loop's own, which the function may cancel
    callback: Callable[[], Any]
    context: Context
    delay_s: float
    deadline: float  # if its owner may look at the clock when it fires, as anyio does
    fired_at: int | None = None  # in an earlier execution
    is_due: bool = False

    def run(self) -> None:
        if not self.handle.cancelled():
            self.handle.cancel()
            self.callback()


class Timers:
    def __init__(self, calls: Calls, execution: Execution) -> None:
        self.calls, self._execution, self._loop = calls, execution, asyncio.get_running_loop()
        self._fired = {step.answer: step.firing for step in calls.earlier.path if step.firing}
        self._pending: dict[str, _Timer] = {}
        self._sweep_at = SWEEP_EVERY

    def start(
        self,
        schedule: Schedule,
        callback: Callable[[], Any],
        context: Context | None,
        delay_s: float,
        deadline: float,
    ) -> Any:
        caller = sys._getframe(2)
        key = self.calls.key([TIMER, line := _line_of(caller)])
        # In an empty context, since one of `call_at` and `call_later` calls the other.
        handle = Context().run(schedule, partial(self._come_due, key))
        context = copy_context() if context is None else context
        timer = _Timer(handle, callback, context, delay_s, 0 if _is_asyncios(caller) else deadline)
        self._pending[key] = timer
        if (firing := self._fired.get(key)) and delay_s > firing["delay_s"] * 1.01 + SLACK_S:
            self._execution.warn(f"{LONGER}: {line}" if line else f"{LONGER}.")
        elif firing:
            timer.fired_at = firing["at"]
            self._execution.offer_timer(key, firing["at"], has_fired=True)
        if len(self._pending) >= self._sweep_at:
            self.any_pending()
        return handle

    def any_pending(self) -> bool:
        """The log knows nothing of these, so nothing would wake a session for one."""
        self._pending = {key: one for key, one in self._pending.items() if not one.handle.cancelled()}
        self._sweep_at = 2 * len(self._pending) + SWEEP_EVERY
        return bool(self._pending)

    def _come_due(self, key: str) -> None:
        if not (timer := self._pending.get(key)):  # its earlier firing has just been repeated
            return
        timer.is_due = True
        if self.calls.is_over:
            self._run(key)
        else:
            self._execution.offer_timer(key, self.calls.host.clock(), has_fired=False)

    def wait_s(self, key: str) -> float:
        """How long it must still be kept from firing."""
        timer = self._pending.get(key)
        return max(timer.deadline - self._loop.time(), 0) if timer and not timer.handle.cancelled() else 0

    def fire(self, key: str, *, stands: bool) -> None:
        """Its turn has come. If its earlier firing no longer `stands`, it waits for its real time."""
        if (timer := self._pending.get(key)) and not timer.handle.cancelled():
            timer.fired_at = timer.fired_at if stands else None
            if timer.fired_at or timer.is_due:
                at = timer.fired_at or self.calls.host.clock()
                self.calls.note_timer(key, {"at": at, "delay_s": round(timer.delay_s, 3)})
                self._run(key)

    def release(self) -> None:
        """Once the run is over, for the tasks that it left behind."""
        for key in [key for key, timer in self._pending.items() if timer.is_due]:
            self._run(key)

    def _run(self, key: str) -> None:
        timer = self._pending.pop(key)
        self._loop.call_soon(timer.run, context=timer.context)


def _line_of(frame: FrameType | None) -> str:
    """The text of the line that asked asyncio for a timer. A task that is asyncio's own has none."""
    while frame and _is_asyncios(frame):
        if _is_coroutine(frame) and not (frame.f_back and _is_coroutine(frame.f_back)):
            return ""
        frame = frame.f_back
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip() if frame else ""


def _is_asyncios(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("asyncio.")


def _is_coroutine(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR))


def watch(loop: asyncio.AbstractEventLoop) -> None:
    """Has the loop hand each function the timers that it sets. No kind of loop offers a way to ask."""
    if "call_at" in vars(loop):
        return
    real_at: Callable[..., Any] = loop.call_at
    real_later: Callable[..., Any] = loop.call_later

    def call_at(when: float, callback: Callable[..., Any], *args: Any, context: Context | None = None) -> Any:
        if timers := _taker():
            return timers.start(
                partial(real_at, when), partial(callback, *args), context, when - loop.time(), when
            )
        return real_at(when, callback, *args, context=context)

    def call_later(
        delay: float, callback: Callable[..., Any], *args: Any, context: Context | None = None
    ) -> Any:
        if timers := _taker():
            return timers.start(partial(real_later, delay), partial(callback, *args), context, delay, 0)
        return real_later(delay, callback, *args, context=context)

    vars(loop).update(call_at=call_at, call_later=call_later)


def _taker() -> Timers | None:
    return timers if (timers := owner.get()) and not timers.calls.is_over and not in_step.get() else None
