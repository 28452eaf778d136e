"""The session as code on a worker sees it. The ordinary primitives and combinators run on this."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from itertools import count
from pathlib import Path
from typing import Any, NoReturn, cast

from conjure.interpreters.executors.behaviors import TurnToken
from conjure.interpreters.executors.ray.wire import Message, pack, unpack
from conjure.interpreters.runtime.base import Session
from conjure.interpreters.session.blocking_calls import Flow, Until
from conjure.interpreters.session.host import Core
from conjure.interpreters.session.setup import Setup
from conjure.kernel import commands as cmd
from conjure.kernel.errors import ConjureError
from conjure.kernel.events import Outcome


class DistantCore:
    """Stands in for `Core`. It decides nothing: every command goes to the writer."""

    def __init__(self, post: Callable[[Message], object], loop_thread: threading.Thread) -> None:
        self._post, self._loop_thread = post, loop_thread
        self._numbers = count()
        self._asked: dict[int, Future[bytes]] = {}

    def relay(self, command: cmd.Command, token: TurnToken | None, tool: str) -> Flow[Outcome]:
        future = self._ask("act", (command, token and (token.agent, token.turn), tool))
        # What does not wait may be called from an async behaviour without `await`, here as at the writer.
        waits = isinstance(command, cmd.Call | cmd.WaitFor | cmd.RequestTool | cmd.RequestToolkits)
        return cast(Outcome, unpack((yield Until(cast(Core, self), future)) if waits else future.result()))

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

    def runtime(self, face: type[Session], name: str, folder: Path | None) -> Session:
        rt = face.__new__(face)
        rt._core, rt._setup = cast(Core, self), Setup(name, folder)
        return rt

    def _ask(self, kind: str, value: Any) -> Future[bytes]:
        payload, number = pack(value, "What it sent"), next(self._numbers)
        future = self._asked[number] = Future()
        future.set_running_or_notify_cancel()
        self._post((kind, number, payload))
        return future

    def __getattr__(self, name: str) -> NoReturn:
        raise ConjureError(
            "On a Ray worker the runtime can spawn, send, ask and run combinators, but only the process that "
            "opened it can read, watch or stop it. Use peek_impl or list_inbox_impl.",
            code="remote",
        )
