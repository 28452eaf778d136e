"""The writer's end of one worker. It lives on the session's event loop."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

import ray

from conjure.interpreters.executors.ray.wire import Outbox, pack, pack_error, unpack
from conjure.interpreters.session import blocking_calls
from conjure.interpreters.session.blocking_calls import TurnToken
from conjure.interpreters.session.host import SessionHost
from conjure.interpreters.session.jobs import Job
from conjure.kernel import commands as cmd
from conjure.kernel.events import failed
from conjure.support.errors import ConjureError

LOST = "Its Ray worker was lost."
CLOSING_S = 5.0
OnDelta = Callable[[Any], None]  # text, or a model call's usage so far


class WorkerLost(ConjureError):
    """The job was sent, and nobody knows how far it got."""

    code = "interrupted"


class Link:
    def __init__(self, host: SessionHost, actor: Any, node: str) -> None:
        self.host, self.actor, self.node = host, actor, node
        self.jobs: dict[int, tuple[asyncio.Future[bytes | None], OnDelta | None]] = {}
        self.kept: set[str] = set()
        self._numbers, self._outbox = count(), Outbox()
        self._programs: set[str] = set()  # combinators whose Python runs over there

    async def run(self, kind: str, args: tuple[Any, ...], on_delta: OnDelta | None = None) -> Any:
        payload, number = pack(args), next(self._numbers)
        future: asyncio.Future[bytes | None] = asyncio.get_running_loop().create_future()
        self.jobs[number] = future, on_delta
        self._outbox.put((kind, number, payload))
        try:
            result = await future
        except asyncio.CancelledError:
            self._outbox.put(("cancel", number, b""))
            raise
        finally:
            del self.jobs[number]
        if result is None:
            raise WorkerLost(LOST)
        return unpack(result)

    def keep(self, key: str, code: Any, what: str) -> None:
        if key not in self.kept:
            self._outbox.put(("keep", 0, pack({key: pack(code, what)})))
            self.kept.add(key)

    def forget(self, key: str) -> None:
        if key in self.kept:
            self.kept.remove(key)
            self._outbox.put(("forget", 0, pack(key)))

    async def carry(self) -> None:
        """Carries messages both ways, and returns once the worker cannot be reached."""
        # Not a TaskGroup: on Python 3.11 one that fails leaves its caller marked as cancelling.
        both = [asyncio.create_task(self._send()), asyncio.create_task(self._receive())]
        try:
            await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in both:
                task.cancel()
            await asyncio.gather(*both, return_exceptions=True)

    def abandon(self) -> None:
        """Nothing that it says is read from now on, even if it was only cut off and still runs."""
        with suppress(Exception):  # the whole cluster may be gone
            ray.kill(self.actor)
        for future, _ in self.jobs.values():
            if not future.done():
                future.set_result(None)
        if self._programs:
            self.host.loop.launch(self._end_programs)

    async def aclose(self) -> None:
        with suppress(Exception):
            await asyncio.wait_for(self.actor.close.remote(), CLOSING_S)
        self.abandon()

    async def _send(self) -> None:
        while True:  # one batch at a time, since an async actor may reorder calls
            await self.actor.deliver.remote(await self._outbox.take())

    async def _receive(self) -> None:
        while True:
            for kind, number, payload in await self.actor.collect.remote():
                if kind not in ("result", "delta"):
                    self.host.loop.launch(self._serve, kind, number, payload)
                elif (job := self.jobs.get(number)) and not job[0].done():
                    if kind == "result":
                        job[0].set_result(payload)
                    elif job[1]:
                        job[1](unpack(payload))

    async def _serve(self, kind: str, number: int, payload: bytes) -> None:
        try:
            result = pack(await self._answer(kind, unpack(payload)))
        except Exception as error:
            result = pack_error(error)
        self._outbox.put(("result", number, result))

    async def _answer(self, kind: str, request: Any) -> Any:
        host = self.host
        if kind == "sync":
            return await host.durable()
        command, holder, tool = request if kind == "act" else (request, None, "")
        token = holder and TurnToken(host, holder[0], holder[1], Job())
        outcome = await blocking_calls.run_async(host.act(command, token, tool))
        if isinstance(command, cmd.StartProgram) and command.kind == "hosted" and outcome["ok"]:
            self._programs.add(outcome["pending"])
        elif isinstance(command, cmd.EndProgram):
            self._programs.discard(command.program)
        return outcome

    async def _end_programs(self) -> None:
        """Those under the lost turns have ended with them. This finds any under another agent."""
        with self.host.reading() as d:
            for key in sorted(self._programs):
                if key in d.programs:
                    self.host.submit(cmd.EndProgram(key, failed("interrupted", LOST)))
