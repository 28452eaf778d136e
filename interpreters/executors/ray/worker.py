"""A long-lived async actor, which runs many jobs of one session at once.

Ray's event loop only carries messages. Jobs run on a loop of their own, or on threads, so that one that
blocks for the writer's answer cannot keep that answer from arriving.
"""

import asyncio
import inspect
import threading
import traceback
from concurrent.futures import Future
from copy import copy
from typing import Any

from conjure.interpreters.executors.ray.calls import Caller
from conjure.interpreters.executors.ray.relay import Relay
from conjure.interpreters.executors.ray.wire import Message, Outbox, Raised, pack, pack_error, relays, unpack
from conjure.interpreters.models.remote import Lessons
from conjure.interpreters.session.blocking_calls import TurnToken, current_token
from conjure.interpreters.session.jobs import Job
from conjure.interpreters.session.scripted import ScriptedEngine
from conjure.interpreters.session.threads import GrowingPool
from conjure.interpreters.tools.functions import FunctionToolkit, current_call
from conjure.support.errors import ConjureError

TIDYING_S = 2.0


class Worker:
    def __init__(self) -> None:
        self._outbox, self._threads = Outbox(), GrowingPool()
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, name="conjure-loop", daemon=True)
        thread.start()
        self._relay = Relay(self._post, thread)
        relays.append(self._relay)
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._packed: dict[str, bytes] = {}  # engines and toolkits come once, with their first job here
        self._loaded: dict[str, Any] = {}
        self._callers: dict[str, Caller] = {}

    # What the writer calls

    async def hello(self) -> None:
        """The first call, and afterwards a sign of life."""
        self._ray_loop = asyncio.get_running_loop()

    async def deliver(self, batch: list[Message]) -> None:
        for kind, number, payload in batch:
            if kind == "result":
                self._relay.answer(number, payload)
            else:
                self._loop.call_soon_threadsafe(self._obey, kind, number, payload)

    async def collect(self) -> list[Message]:
        return await self._outbox.take()

    async def close(self) -> None:
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._cancel_all(), self._loop))

    # On the jobs' loop

    def _post(self, message: Message) -> None:
        self._ray_loop.call_soon_threadsafe(self._outbox.put, message)

    def _obey(self, kind: str, number: int, payload: bytes) -> None:
        if kind == "keep":
            self._packed.update(unpack(payload))
        elif kind == "forget":
            self._packed.pop(key := unpack(payload), None)
            self._loaded.pop(key, None)
        elif kind != "cancel":
            self._tasks[number] = self._loop.create_task(self._run(kind, number, payload))
            self._tasks[number].add_done_callback(lambda task: self._tasks.pop(number))
        elif task := self._tasks.get(number):
            task.cancel()

    async def _cancel_all(self) -> None:
        for task in (tasks := list(self._tasks.values())):
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=TIDYING_S)

    async def _run(self, kind: str, number: int, payload: bytes) -> None:
        jobs: dict[str, Any] = {"turn": self._turn, "tool": self._tool, "model": self._model}
        try:
            result = pack(await jobs[kind](number, *unpack(payload)), "Its answer")
        except BaseException as error:  # the writer ignores the result of a job that it cancelled
            result = pack_error(error)
        self._post(("result", number, result))

    def _kept(self, key: str) -> Any:
        if key not in self._loaded:
            self._loaded[key] = unpack(self._packed[key])
            del self._packed[key]
        return self._loaded[key]

    async def _model(self, number: int, name: str, llm: Any, env: Any, lessons: Lessons, request: Any) -> Any:
        if name not in self._callers:
            self._callers[name] = Caller(name, llm, env)

        def tell(news: object) -> None:
            self._post(("delta", number, pack(news)))

        return await self._callers[name].attempt(request, lessons, tell, tell)

    async def _tool(self, number: int, key: str, name: str, args: dict[str, Any], caller: Any) -> Any:
        current_call.set((caller, None))
        toolkit: FunctionToolkit = self._kept(key)
        return await toolkit.call(name, args)

    async def _turn(self, number: int, agent: str, turn: int, prompt: str, envelopes: list[Any]) -> Any:
        engine: ScriptedEngine = self._kept(agent)
        if hasattr(engine, "token") and engine.token.cancelled:  # that turn may run on, and keeps its token
            engine = self._loaded[agent] = copy(engine)
        token = TurnToken(self._relay, agent, turn, Job())
        engine.token, engine.addr = token, agent
        current_token.set(token)
        try:
            answer = await asyncio.wrap_future(self._on_thread(engine, token, prompt, envelopes))
            if inspect.isawaitable(answer):
                answer = await answer
        except BaseException as error:
            answer = _failure(error)
        task = asyncio.current_task()
        if isinstance(answer, Raised) or (task and task.cancelling()):
            token.job.cancelled = True
        else:
            token.turn = 0
        return answer

    def _on_thread(self, engine: ScriptedEngine, token: TurnToken, *mail: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                current_token.set(token)
                try:
                    future.set_result(engine.behavior(engine, *mail))
                except BaseException as error:
                    future.set_result(_failure(error))
                finally:
                    current_token.set(None)

        self._threads.submit(run)
        return future


def _failure(error: BaseException) -> Raised:
    """Worded as a local behaviour's would be. The exception itself may not survive pickling."""
    failure = ConjureError(str(error) if type(error) is ConjureError else f"{type(error).__name__}: {error}")
    failure.add_note("".join(traceback.format_exception(error))[-8000:])
    return Raised(failure)
