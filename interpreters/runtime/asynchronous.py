"""The asyncio face. It works from any event loop, on which async tools then run."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from conjure.interpreters.runtime.base import BaseRuntime
from conjure.interpreters.session import blocking_calls
from conjure.interpreters.session.blocking_calls import Flow, run_async
from conjure.interpreters.session.subscriptions import Delta
from conjure.kernel import commands as cmd
from conjure.kernel.events import Event, Verdict
from conjure.kernel.ids import ROOT, USER
from conjure.kernel.spec import AgentSpec
from conjure.kernel.state import Approval, Question
from conjure.kernel.status import SessionStatus

if TYPE_CHECKING:
    from conjure.interpreters.runtime.durable.context import Context
    from conjure.interpreters.tools.previews import Preview

P = ParamSpec("P")
T = TypeVar("T")

READ_AHEAD = 256


class Runtime(BaseRuntime):
    """`conjure.Runtime`, with every method that writes or waits as a coroutine."""

    async def root(self, spec: AgentSpec) -> str:
        return await self._run(self._root(spec))

    async def spawn(self, parent: str, spec: AgentSpec) -> str:
        return str(await self._do(cmd.Spawn(parent, spec), "address"))

    async def send(self, to: str, body: Any, *, context: Any = None, queue: bool = False) -> str:
        """Returns the message's id. The reply arrives in the inbox of `USER`."""
        return str(await self._do(cmd.Send(USER, to, body, context=context, queue=queue), "msg_id"))

    async def ask(self, to: str, body: Any, *, timeout_s: float | None = None, context: Any = None) -> Any:
        """Returns the body of the reply. `context` is JSON for the tools that serve this request."""
        return await self._run(blocking_calls.ask(self.connection, to, body, timeout_s, context))

    async def run(
        self,
        function: "Callable[Concatenate[Context[Any], P], Coroutine[Any, Any, T]]",
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Runs a `@durable` function, or goes on with it, and returns its result."""
        self.use_callers_loop()
        return await self._functions.run(function, args, kwargs)

    async def answer(self, question: Question | str, text: str) -> None:
        """Answers one of `questions()`."""
        await self._do(self._answering(question, text))

    async def terminate(self, address: str) -> None:
        await self._do(cmd.Terminate(USER, address))

    async def interrupt(self, address: str) -> None:
        await self._do(cmd.Interrupt(USER, address))

    async def pause(self) -> None:
        await self._do(cmd.Pause())

    async def unpause(self) -> None:
        await self._do(cmd.Unpause())

    async def approve(
        self,
        call: Approval | str,
        verdict: Verdict = "once",
        reason: str = "",
        *,
        seen: "Preview | str | None" = None,
    ) -> None:
        await self._do(self._approving(call, verdict, reason, seen))

    async def set_budget(self, usd: float | None, address: str = ROOT, *, add: bool = False) -> None:
        await self._do(cmd.SetBudget(USER, address, usd, add))

    async def wait_quiet(self, *, timeout_s: float | None = None) -> bool:
        return await self._run(self._quiet(timeout_s))

    async def wait_settled(self, *, timeout_s: float | None = None) -> SessionStatus:
        return await self._run(self._settle(timeout_s))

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
            await asyncio.to_thread(self._shut_down)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.shutdown()

    async def _do(self, command: cmd.Command, key: str | None = None) -> Any:
        return await self._run(blocking_calls.do(self.connection, command, key))

    async def _run(self, flow: Flow[T]) -> T:
        self.use_callers_loop()
        return await run_async(flow)

    def use_callers_loop(self) -> None:
        with suppress(RuntimeError):  # it was opened outside any loop
            if not (self._connection and self._connection.on_loop()):
                self._setup.app_loop = asyncio.get_running_loop()
