"""The session as code on a worker sees it. The ordinary primitives and combinators run on this."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from itertools import count
from typing import Any, cast

from conjure.interpreters.executors.ray.wire import Message, pack, unpack
from conjure.interpreters.session.blocking_calls import WAITING, Flow, TurnToken, Until
from conjure.kernel import commands as cmd
from conjure.kernel.events import Outcome


class Relay:
    """A `Connection` that decides nothing: every command goes to the session's host."""

    def __init__(self, post: Callable[[Message], object], loop_thread: threading.Thread) -> None:
        self._post, self._loop_thread = post, loop_thread
        self._numbers = count()
        self._asked: dict[int, Future[bytes]] = {}

    def act(self, command: cmd.Command, token: TurnToken | None = None, tool: str = "") -> Flow[Outcome]:
        future = self._ask("act", (command, token and (token.agent, token.turn), tool))
        # What does not wait may be called from an async behaviour without `await`, here as at the writer.
        waits = isinstance(command, WAITING)
        return cast(Outcome, unpack((yield Until(self, future)) if waits else future.result()))

    def submit(self, command: cmd.Command) -> Outcome:
        return cast(Outcome, unpack(self._ask("submit", command).result()))

    def sync(self) -> None:
        unpack(self._ask("sync", None).result())

    async def durable(self) -> None:
        unpack(await asyncio.wrap_future(self._ask("sync", None)))

    def on_loop(self) -> bool:
        return threading.current_thread() is self._loop_thread

    def answer(self, number: int, payload: bytes) -> None:
        self._asked.pop(number).set_result(payload)

    def _ask(self, kind: str, value: Any) -> Future[bytes]:
        payload, number = pack(value, "What it sent"), next(self._numbers)
        future = self._asked[number] = Future()
        future.set_running_or_notify_cancel()
        self._post((kind, number, payload))
        return future
