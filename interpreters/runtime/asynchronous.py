"""The asyncio face. It works from any event loop; the session keeps its own."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, Self

from conjure.interpreters.runtime.base import BaseRuntime
from conjure.interpreters.session import blocking_calls
from conjure.interpreters.session.blocking_calls import run_async
from conjure.interpreters.session.subscriptions import Delta
from conjure.kernel import commands as cmd
from conjure.kernel.events import Event, Verdict
from conjure.kernel.ids import ROOT, USER
from conjure.kernel.spec import AgentSpec
from conjure.kernel.status import SessionStatus

READ_AHEAD = 256


class Runtime(BaseRuntime):
    """`conjure.Runtime`, with every method that writes or waits as a coroutine."""

    async def root(self, spec: AgentSpec) -> str:
        return await run_async(self._root(spec))

    async def spawn(self, parent: str, spec: AgentSpec) -> str:
        return str(await self._do(cmd.Spawn(parent, spec), "address"))

    async def send(self, to: str, body: Any) -> str:
        return str(await self._do(cmd.Send(USER, to, body), "msg_id"))

    async def ask(self, to: str, body: Any, *, timeout_s: float | None = None) -> Any:
        return await run_async(blocking_calls.ask(self.connection, to, body, timeout_s))

    async def terminate(self, address: str) -> None:
        await self._do(cmd.Terminate(USER, address))

    async def interrupt(self, address: str) -> None:
        await self._do(cmd.Interrupt(USER, address))

    async def approve(self, call: str, verdict: Verdict = "once", reason: str = "") -> None:
        await self._do(cmd.Answer(call, verdict, reason))

    async def set_budget(self, usd: float | None, address: str = ROOT) -> None:
        await self._do(cmd.SetBudget(USER, address, usd))

    async def wait_quiet(self, *, timeout_s: float | None = None) -> bool:
        return await run_async(self._quiet(timeout_s))

    async def wait_settled(self, *, timeout_s: float | None = None) -> SessionStatus:
        return await run_async(self._settle(timeout_s))

    async def stream(self, *, after: int = 0) -> AsyncIterator[Event | Delta]:
        """The log from `after` events in, then new events and token deltas until the session closes."""
        loop, room = asyncio.get_running_loop(), threading.Semaphore(READ_AHEAD)
        queue: asyncio.Queue[Event | Delta | None] = asyncio.Queue()

        def hand_over(item: Event | Delta | None = None) -> None:
            if item:
                room.acquire()
            with suppress(RuntimeError):  # the reader's loop has closed
                loop.call_soon_threadsafe(queue.put_nowait, item)

        subscription = self.host.subscribe(hand_over, after, hand_over)
        try:
            while item := await queue.get():
                room.release()
                yield item
        finally:
            subscription.close()
            room.release()

    async def shutdown(self) -> None:
        if self._connection:
            await asyncio.to_thread(self.host.shutdown)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.shutdown()

    async def _do(self, command: cmd.Command, key: str | None = None) -> Any:
        return await run_async(blocking_calls.do(self.connection, command, key))
