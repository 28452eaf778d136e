"""The event loop on which a session's effects run. Unless it is given one, it has a thread once needed."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from typing import Any

CLOSING_S = 30.0


class Job:
    """An effect that has begun. It may be cancelled before its task exists."""

    __slots__ = ("cancelled", "task")

    def __init__(self) -> None:
        self.task: asyncio.Task[None] | None = None
        self.cancelled = False


class JobLoop:
    def __init__(
        self, on_error: Callable[[Exception], object], borrowed: asyncio.AbstractEventLoop | None = None
    ) -> None:
        self._on_error = on_error
        self._lock = threading.Lock()
        self._loop = borrowed
        self._thread: threading.Thread | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self.accepts_work = True

    def is_current(self) -> bool:
        return self._loop is not None and asyncio._get_running_loop() is self._loop

    def launch(
        self,
        run: Callable[..., Coroutine[Any, Any, None]],
        *args: Any,
        job: Job | None = None,
        if_dropped: Callable[[], object] = lambda: None,
    ) -> None:
        """If the coroutine raises, the session stops."""

        async def guarded() -> None:
            if job:
                job.task = asyncio.current_task()  # before the check, as `cancel` has them the other way
            if not self.accepts_work or (job and job.cancelled):
                if_dropped()
                return
            try:
                await run(*args)
            except Exception as error:
                self._on_error(error)

        def begin() -> None:
            self._tasks.add(task := asyncio.create_task(guarded()))
            task.add_done_callback(self._tasks.discard)

        with self._lock:
            if not self.accepts_work:
                if_dropped()
                return
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._thread = threading.Thread(
                    target=self._loop.run_forever, name="conjure-loop", daemon=True
                )
                self._thread.start()
            # Whoever submitted last starts this work, and their context variables may be another request's.
            soon = self._loop.call_soon if self.is_current() else self._loop.call_soon_threadsafe
            soon(begin, context=Context())

    def cancel(self, job: Job) -> None:
        if job.task and self.is_current() and job.task is asyncio.current_task():
            return  # it has just reported its own result
        job.cancelled = True
        if job.task:
            job.task.get_loop().call_soon_threadsafe(job.task.cancel)

    def close(self, tidy: Callable[[], Awaitable[None]], last: Callable[[], None]) -> None:
        """Cancels what is left, and runs `tidy` on the loop. `last` runs just before the loop stops."""
        with self._lock:
            self.accepts_work, loop, thread = False, self._loop, self._thread
        if loop is None or loop.is_closed():
            return last()
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(self._wind_down(tidy), loop).result(CLOSING_S)
        last()
        if thread is None:
            return None
        loop.call_soon_threadsafe(loop.stop)
        thread.join(CLOSING_S)
        return None if loop.is_running() else loop.close()

    async def _wind_down(self, tidy: Callable[[], Awaitable[None]]) -> None:
        await asyncio.sleep(0)  # cancellations that were already sent arrive first
        for task in self._tasks:
            if not task.cancelling():
                task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=CLOSING_S / 2)
        await tidy()
        if self._thread:
            await asyncio.get_running_loop().shutdown_asyncgens()
