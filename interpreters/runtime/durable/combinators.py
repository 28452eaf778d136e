"""Runs a combinator's generator in a durable function, where each worker's request is a call of its own."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from attrs import evolve

from conjure.effects.programs.scope import Scope, Steps
from conjure.interpreters.executors.programs.execution import REFUSED
from conjure.interpreters.runtime.durable.calls import Calls, Conversation
from conjure.kernel import commands as cmd
from conjure.kernel.events import Outcome, failed
from conjure.kernel.state import Envelope
from conjure.support.errors import ConjureError
from conjure.support.wording import say

T = TypeVar("T")
_STAND_IN = re.compile(r"<worker \d+>")  # for an address, which a worker has only once it has begun


class Combination:
    def __init__(
        self, calls: Calls, sleep: Callable[[float], Awaitable[None]], timeout_s: float | None
    ) -> None:
        self._calls, self._sleep, self._program = calls, sleep, calls.caller.program
        self._deadline = None if timeout_s is None else asyncio.get_running_loop().time() + timeout_s
        self._talks: dict[str, Conversation] = {}
        self._tasks: dict[str, list[asyncio.Task[None]]] = {}
        self._arrivals: asyncio.Queue[Outcome] = asyncio.Queue()

    async def run(self, program: Callable[[Scope], Steps[T]], name: str) -> T:
        steps, outcome = program(Scope(self._program)), None
        try:
            while True:
                try:
                    command = steps.send(outcome)  # type: ignore[arg-type]
                except StopIteration as stop:
                    return stop.value  # type: ignore[no-any-return]
                try:
                    outcome = await self._do(command)
                except TimeoutError:
                    outcome = failed("timeout", say("timeout.program", program=name))
                except ConjureError as error:
                    outcome = failed(error.code, str(error))
        except ConjureError as error:
            error.args = (self._with_addresses(str(error)),)
            raise
        finally:
            for worker in self._talks:
                self._end(worker)

    async def _do(self, command: cmd.Command) -> Outcome:
        match command:
            case cmd.Spawn(spec=spec):
                worker = f"<worker {len(self._talks) + 1}>"
                talk = self._talks[worker] = self._calls.conversation(evolve(spec, initial_message=None))
                if spec.initial_message is not None:
                    self._ask(worker, spec.initial_message)
                return {"ok": True, "address": worker, "isolated": talk.is_isolated}
            case cmd.Send(ask=True) if command.to in self._talks:
                self._ask(command.to, command.body)
            case cmd.WaitFor(count=0):
                await self._sleep(command.timeout_s or 0)
            case cmd.WaitFor():
                async with asyncio.timeout_at(self._deadline):
                    return await self._arrivals.get()
            case cmd.Terminate() if command.address in self._talks:
                self._end(command.address)
            case cmd.RequestTool(name="Changes" | "Merge"):
                return await self._calls.use(
                    self._talks[command.args["address"]], command.name.lower(), command.name, {}
                )
            case cmd.RequestTool():
                talk = self._talks[command.within] if command.within else self._latest
                return await self._calls.use(talk, "tool", command.name, command.args)
            case cmd.Note():
                self._calls.host.submit(evolve(command, data=self._with_addresses(command.data)))
            case _:
                return failed(
                    "bad_call", f"A combinator in a durable function cannot use {type(command).__name__}."
                )
        return {"ok": True}

    def _ask(self, worker: str, body: Any) -> None:
        async def ask() -> None:
            try:
                outcome = await self._calls.say(self._talks[worker], body)
            except ConjureError as error:
                outcome = failed(error.code, str(error), **{REFUSED: True})
            kind: Any = "reply" if outcome["ok"] else "paused" if outcome["code"] == "paused" else "failure"
            mail = Envelope("", worker, self._program, "", worker, outcome.get("value", outcome), 0, kind)
            self._latest = self._talks[worker]
            self._arrivals.put_nowait(outcome if outcome.get(REFUSED) else {"ok": True, "messages": [mail]})

        self._tasks.setdefault(worker, []).append(asyncio.create_task(ask()))

    def _end(self, worker: str) -> None:
        for task in self._tasks.pop(worker, ()):
            task.cancel()
        spec = self._talks[worker].worker.spec
        if spec and not spec.oneshot:
            self._calls.end(self._talks[worker])

    def _with_addresses(self, value: Any) -> Any:
        def address(found: re.Match[str]) -> str:
            return (talk := self._talks.get(found[0])) and talk.worker.agent or found[0]

        return _STAND_IN.sub(address, value) if isinstance(value, str) else value
