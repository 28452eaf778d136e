"""Runs a durable function's steps. Each is in the log before it begins, and its result before it is used."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any

from conjure.interpreters.executors.programs.requests import Asked
from conjure.interpreters.session.host import SessionHost
from conjure.kernel import commands as cmd
from conjure.kernel.events import Outcome, failed
from conjure.support.errors import ConjureError

AT_ONCE = 64
CUT_OFF = "interrupted"


class Steps:
    def __init__(self, host: SessionHost, program: str, on_result: Callable[[Asked, Outcome], None]) -> None:
        self._host, self._program, self._on_result = host, program, on_result
        self._loop = asyncio.get_running_loop()
        self.queue: deque[Asked] = deque()
        self.running: dict[int, Asked] = {}  # those whose results are awaited
        self._unfinished: dict[
            int, asyncio.Task[None] | None
        ] = {}  # withdrawn ones too. A thread has no task
        self._ended = asyncio.Event()

    def start_queued(self) -> None:
        starting = [self.queue.popleft() for _ in range(min(len(self.queue), AT_ONCE - len(self.running)))]
        for asked in starting:
            self._host.decide(cmd.Serve(self._program, asked.id, step=asked.key))
        if starting:
            self.launch(starting)

    def launch(self, starting: Sequence[Asked]) -> None:
        """Once their start is in the log."""
        self._host.flush()  # here, or each thread would contend for the host
        for asked in starting:
            assert asked.step is not None
            self.running[asked.id] = asked
            if asked.step.is_async:
                self._unfinished[asked.id] = asyncio.create_task(self._await(asked, asked.step.run))
            else:
                self._unfinished[asked.id] = None
                self._host.threads.submit(partial(copy_context().run, self._call, asked, self._host.seq))

    def withdraw(self, request: int) -> None:
        """One that could not be run again goes on, and its result is recorded all the same."""
        self.queue = deque(asked for asked in self.queue if asked.id != request)
        asked, task = self.running.pop(request, None), self._unfinished.get(request)
        if asked and asked.step and asked.step.is_idempotent:
            self._unfinished.pop(request, None)
            if task:
                task.cancel()

    async def all_ended(self) -> None:
        while self._unfinished and not self._host.closed:
            self._ended.clear()
            await self._ended.wait()

    async def cancel(self) -> None:
        if tasks := [task for task in self._unfinished.values() if task and task.cancel()]:
            await asyncio.wait(tasks, timeout=1)
        self._unfinished.clear()

    def _call(self, asked: Asked, written: int) -> None:
        assert asked.step is not None
        with suppress(ConjureError, RuntimeError):  # the session or the function's loop has closed
            self._host.sync(written)
            if isinstance(result := asked.step.run(), dict):
                self._loop.call_soon_threadsafe(self._done, asked, self._finish(asked, result))
            else:
                self._loop.call_soon_threadsafe(self._go_on, asked, result)

    def _go_on(self, asked: Asked, rest: Coroutine[Any, Any, Outcome]) -> None:
        if asked.id in self._unfinished:
            self._unfinished[asked.id] = asyncio.create_task(self._await(asked, lambda: rest))
        else:
            rest.close()

    async def _await(self, asked: Asked, run: Callable[[], Awaitable[Outcome]]) -> None:
        with suppress(ConjureError):
            try:
                await self._host.durable()
                outcome = await run()
            except asyncio.CancelledError:
                with suppress(ConjureError):
                    self._done(asked, self._finish(asked, failed(CUT_OFF, "It was cancelled.")))
                raise
            self._done(asked, self._finish(asked, outcome))

    def _finish(self, asked: Asked, outcome: Outcome) -> Outcome:
        if not (stored := self._host.submit(cmd.FinishStep(self._program, asked.key, outcome)))["ok"]:
            outcome = failed(
                stored["code"], f"The step ran, but its result cannot be kept: {stored['error']}"
            )
            self._host.submit(cmd.FinishStep(self._program, asked.key, outcome))
        self._host.flush()
        return outcome

    def _done(self, asked: Asked, outcome: Outcome) -> None:
        self._unfinished.pop(asked.id, None)
        self._ended.set()
        if self.running.pop(asked.id, None):
            self._on_result(asked, outcome)
