"""The calls that a durable function has made and awaits. `Context` is their public face."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from itertools import count
from typing import Any

import orjson
from attrs import Factory, define, evolve

from conjure.effects.admission import admitted
from conjure.effects.outcomes import error_of
from conjure.effects.programs.earlier import TIMER, Earlier
from conjure.effects.programs.keys import Keys, digest
from conjure.effects.programs.workflow_calls import Caller
from conjure.interpreters.executors.programs.execution import Execution
from conjure.interpreters.executors.programs.requests import Asked, Worker
from conjure.interpreters.session.host import SessionHost
from conjure.interpreters.session.output_types import Parse
from conjure.kernel import commands as cmd
from conjure.kernel.codec import to_json
from conjure.kernel.events import ExecutionStep, Outcome, ProgramRequest, failed
from conjure.kernel.ids import ROOT
from conjure.kernel.rules import inheritance, placement
from conjure.kernel.spec import AgentSpec
from conjure.support.errors import ConjureError, RefusedError
from conjure.support.values import admit, copy_of

FIRINGS_AT_ONCE = 256
in_step: ContextVar[str | None] = ContextVar("conjure_step", default=None)


@define(eq=False)
class Conversation:
    worker: Worker
    stem: str  # a digest of its spec and of all that has been said, which decide its next reply
    parse: Parse | None = None
    is_isolated: bool = False
    turn: asyncio.Lock = Factory(asyncio.Lock)


class Calls:
    def __init__(self, host: SessionHost, execution: Execution, caller: Caller, earlier: Earlier) -> None:
        self.host, self.caller, self.earlier, self._execution = host, caller, earlier, execution
        self.phase: str | None = None
        self.is_over = False
        self._loop, self._keys, self._ids = asyncio.get_running_loop(), Keys(), count()
        self._futures: dict[int, asyncio.Future[Outcome]] = {}
        self._requests: list[ProgramRequest] = []
        self._asked: list[Asked] = []
        self._withdrawn: list[int] = []
        self._fired: list[ProgramRequest] = []  # timers, which wait for something else to record
        self._has_answer = False

    # For the driver

    def record(self, **ending: Any) -> None:
        has_news = self._requests or self._withdrawn or self._has_answer or ending
        if has_news or len(self._fired) >= FIRINGS_AT_ONCE:
            step = ExecutionStep((*self._fired, *self._requests), withdrawn=tuple(self._withdrawn), **ending)
            asked, self._has_answer = self._asked, False
            self._requests, self._asked, self._withdrawn, self._fired = [], [], [], []
            self._execution.record(step, asked)

    def deliver(self, asked: Asked, outcome: Outcome) -> None:
        if self._futures[asked.id].cancelled():  # just now, so it is about to be withdrawn
            self._execution.take_back(asked)
        else:
            self._futures.pop(asked.id).set_result(outcome)
            self._has_answer = True

    def note_timer(self, key: str, firing: dict[str, Any]) -> None:
        self._fired.append(ProgramRequest(TIMER, None, key, data=firing))

    def abandon(self) -> None:
        """Tasks that the function left behind must not wait for ever."""
        self.is_over = True
        for future in self._futures.values():
            future.cancel()

    # For the context

    def key(self, content: Any) -> str:
        if self.is_over:
            raise asyncio.CancelledError("The durable function's run is over.")
        if step := in_step.get():
            why = "A finished step is not run again, so its calls would be missed. Make them in the function."
            raise RefusedError(f"The step {step} used ctx. {why}", code="bad_call")
        secrets = self.host.setup.secrets  # a digest must give no way to test guesses at a password
        text = orjson.dumps(content).decode()
        masked = secrets.mask(text, even_guessed=True)
        return self._keys.next(content if masked == text else masked)  # whatever other secrets there are

    def note(self, op: str, data: dict[str, Any], key: str | None = None) -> None:
        if not self.is_over:
            self._requests.append(ProgramRequest(op, None, key, phase=self.phase, data=self.json(data, op)))
            self._loop.call_soon_threadsafe(self._execution.interrupt)

    async def request(
        self, op: str, key: str, data: dict[str, Any], phase: str | None = None, **more: Any
    ) -> Outcome:
        number = next(self._ids)
        request = ProgramRequest(op, number, key, phase=phase or self.phase, data=data)
        future: asyncio.Future[Outcome] = self._loop.create_future()
        self._futures[number] = future
        self._requests.append(request)
        self._asked.append(Asked(request, **more))
        self._execution.interrupt()
        try:
            return await future
        except asyncio.CancelledError:
            if self._futures.pop(number, None) and not self.is_over:
                self._withdrawn.append(number)
                self._execution.interrupt()
            raise

    def json(self, value: Any, name: str) -> Any:
        return admit(value, self.caller.d.settings.limits, name=name, records=True, keep=self.host.files.keep)

    def conversation(self, spec: AgentSpec, peers: tuple[Conversation, ...] = ()) -> Conversation:
        if not isinstance(spec, AgentSpec):
            raise RefusedError(f"An agent needs an AgentSpec, not {type(spec).__name__}.", code="bad_spec")
        d = self.caller.d
        if not d.settings.models and self.host.setup.engine_factory is None:
            from conjure.interpreters.config.detect import NO_MODEL

            raise RefusedError(NO_MODEL, code="config")
        spawn: Any
        spawn, parse = self.host.output_types.with_schema(cmd.Spawn(ROOT, spec))
        spec = admitted(spawn.spec, d.settings.limits, keep=self.host.files.keep)
        model = placement.place(d, d.agents[ROOT], spec)[1]
        unnamed = evolve(spec, label=None, phase=None, budget=None, model=model and model.id, llm=None)
        stem = digest(
            self.host.setup.clean(orjson.dumps([to_json(unnamed), [peer.stem for peer in peers]]).decode())
        )
        worker = Worker(spec, output_type=spawn.output_type, peers=tuple(peer.worker for peer in peers))
        is_isolated = spec.workspace == "isolated"
        if model and spec.workspace == "isolated_if_writing":
            held = inheritance.narrow(d, d.agents[ROOT], spec, model_worker=True)
            is_isolated = inheritance.with_copy(d, held, "", spec.workspace) is not held
        return Conversation(worker, stem, parse, is_isolated)

    async def say(self, talk: Conversation, body: Any) -> Outcome:
        """The reply is the outcome's `value`."""
        body, spec = self.json(body, "body"), talk.worker.spec
        is_for_us = isinstance(body, dict) and body.get("reply_to") == self.caller.program
        content = body | {"reply_to": None} if is_for_us else body
        async with talk.turn:
            key, data = self.key([talk.stem, content]), {"label": spec.label if spec else talk.worker.agent}
            more = {
                "worker": talk.worker,
                "body": "" if body is None else body,
                "accepts": _accepting(talk.parse),
            }
            outcome = await self.request(
                "agent" if spec else "ask", key, data, spec.phase if spec else None, **more
            )
            reply = outcome.get("value", outcome.get("code"))
            talk.stem = digest([key.partition(".")[0], reply])
            talk.worker.said.append((body, reply))
        try:
            return (
                outcome | {"value": (talk.parse or self.host.files.as_files)(copy_of(reply))}
                if outcome["ok"]
                else outcome
            )
        except ConjureError as error:
            return failed(error.code, str(error))

    async def use(self, talk: Conversation, op: str, tool: str, args: dict[str, Any]) -> Outcome:
        """A tool on the files of this conversation's agent, as its latest reply left them."""
        async with talk.turn:
            key = self.key([op, talk.worker.last_key, tool, args := self.json(args, tool)])
            return await self.request(op, key, {}, worker=talk.worker, body=(tool, args))

    def end(self, talk: Conversation) -> None:
        if not self.is_over:
            with self.host.reading():
                self._execution.workers.end(talk.worker)


def value_of(outcome: Outcome) -> Any:
    if not outcome["ok"]:
        raise error_of(outcome)
    return outcome.get("value")


def _same(value: Any) -> Any:
    return value


def _accepting(parse: Parse | None) -> Callable[[Outcome], bool] | None:
    """A validator may have been edited since."""

    def accepts(outcome: Outcome) -> bool:
        try:
            (parse or _same)(copy_of(outcome["value"]))
        except ConjureError:
            return False
        return True

    return accepts if parse else None
