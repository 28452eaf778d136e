"""One run of a durable function: it gets one answer at a time, and goes as far as it can before the next."""

import asyncio
import logging
import threading
import traceback
from collections.abc import Callable, Container, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from conjure.effects.outcomes import error_of
from conjure.effects.programs.earlier import TIMER, for_function
from conjure.effects.programs.history import History
from conjure.effects.programs.keys import digest
from conjure.effects.programs.workflow_calls import Caller
from conjure.interpreters.config.model import Config
from conjure.interpreters.config.workflow_root import is_workflow, workflow_folder
from conjure.interpreters.executors.dispatch import Executors
from conjure.interpreters.executors.programs.execution import Execution
from conjure.interpreters.executors.programs.requests import Asked
from conjure.interpreters.executors.programs.script import allowed_by, failure_count
from conjure.interpreters.runtime import opening
from conjure.interpreters.runtime.durable import requests, timers
from conjure.interpreters.runtime.durable.calls import Calls
from conjure.interpreters.runtime.durable.context import Context
from conjure.interpreters.runtime.durable.identity import Surroundings
from conjure.interpreters.runtime.durable.steps import Stepper
from conjure.interpreters.session.host import SessionHost
from conjure.interpreters.store.reader import JournalReader
from conjure.kernel import commands as cmd
from conjure.kernel.events import Outcome, failed
from conjure.kernel.ids import ROOT, USER
from conjure.kernel.state import Question, State
from conjure.kernel.status import open_questions, session_status
from conjure.support.errors import ConjureError, Paused, SessionClosed
from conjure.support.values import admit, clip, repair

T = TypeVar("T")
Function = Callable[..., Coroutine[Any, Any, T]]
Asker = Callable[[Question], Coroutine[Any, Any, None]]
MOST_TICKS = 64  # of the event loop, for one answer to reach all who wait on it
CANCEL_GRACE_S = 5
POLL_S = 0.05
UNANSWERED = (
    "%s is waiting: %s\nUse rt.answer or rt.approve from another thread. "
    "Or stop it, use `conjure send` or `conjure approve`, and run it again."
)


class DurableFunctions:
    """The durable functions of one runtime."""

    def __init__(self, host: SessionHost) -> None:
        self._host, self._history, self._reader = host, History(), JournalReader(host.store)
        self._lock, self._runs = threading.Lock(), set[_Run]()

    async def run(
        self,
        function: Function[T],
        args: Any,
        kwargs: Any,
        ask: Asker | None = None,
        on_begun: Callable[[], None] = lambda: None,
        request: requests.Request | None = None,
    ) -> T:
        """`ask` puts a question to the user, where there is a way to."""
        request = request or requests.request_for(self._host.setup, function, args, kwargs)
        around, name = Surroundings(function, self._host.setup.deps), function.__name__
        self._host.setup.durable_functions.add(function)
        await asyncio.to_thread(self._catch_up)
        with self._lock, self._host.reading() as d:
            program, earlier = (
                self._program(d, function, request),
                for_function(self._history, request["run"]),
            )
            allowed = allowed_by(
                self._host, d, program, tuple(self._host.setup.functions) if is_workflow(d) else ()
            )
            execution = Execution(self._host, d, program, earlier, allowed, _changed_file(self._host))
            calls = Calls(
                self._host, execution, Caller(self._host.logged_state() or d, program, allowed), earlier
            )
        self._runs.add(running := _Run(self._host, name, execution, calls, Stepper(calls, around), ask))
        on_begun()
        try:
            return await running.drive(function, args, kwargs)
        finally:
            self._runs.remove(running)
            running.has_ended.set()

    def any_has_own_timer(self) -> bool:
        """In a service."""
        return any(running.timers.any_pending() for running in self._runs)

    def stop(self) -> None:
        """Before a shutdown, so that the steps that are running can record their results."""
        for running in (runs := list(self._runs)):
            running.close()
        for running in runs:
            running.has_ended.wait(2 * CANCEL_GRACE_S + 1)

    def _catch_up(self) -> None:
        self._host.flush()
        with self._lock:
            self._history.feed(self._reader.events())

    def _program(self, d: State, function: Function[Any], request: requests.Request) -> str:
        host, setup = self._host, self._host.setup
        if ROOT not in d.agents:
            root = requests.root_for(config := setup.config or Config(), setup.functions)
            opening.use_workspace(setup, workflow_folder(config))
            opening.must(host, cmd.Spawn(USER, root))
        if program := requests.open_program(d, request):
            return program
        if not (started := host.submit(requests.command_for(function, request)))["ok"]:
            raise error_of(started)
        return str(started["pending"])


class _Run:
    def __init__(
        self,
        host: SessionHost,
        name: str,
        execution: Execution,
        calls: Calls,
        stepper: Stepper,
        ask: Asker | None,
    ) -> None:
        self._host, self._name, self._execution, self._calls = host, name, execution, calls
        self._stepper, self._ask, self._program = stepper, ask, calls.caller.program
        self._loop, self.has_ended, self.is_closing = asyncio.get_running_loop(), threading.Event(), False
        self.timers = timers.Timers(calls, execution)

    def close(self) -> None:
        """From any thread."""
        self.is_closing = True
        with suppress(RuntimeError):  # its loop has closed
            self._loop.call_soon_threadsafe(self._execution.interrupt)

    async def drive(self, function: Function[T], args: Any, kwargs: Any) -> T:
        timers.watch(self._loop)

        async def call() -> T:
            timers.owner.set(self.timers)
            return await function(Context(self._calls, self._stepper), *args, **kwargs)

        task, watch = asyncio.create_task(call()), asyncio.create_task(self._watch())
        for one in (task, watch):
            one.add_done_callback(lambda _: self._execution.interrupt())
        try:
            await _settle()
            while not task.done():
                self._calls.record()
                if self.is_closing:
                    raise SessionClosed("The runtime was shut down. Run the function again to go on with it.")
                if watch.done():
                    watch.result()
                if answer := await self._execution.next_answer():
                    await self._deliver(*answer)
                await _settle()
            await self._end(task)
        except BaseException:
            await self._stop(task)
            raise
        finally:
            watch.cancel()
            watch.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._calls.abandon()
        return task.result()

    async def _deliver(self, asked: Asked, outcome: Outcome) -> None:
        if asked.request.op != TIMER:
            return self._calls.deliver(asked, outcome)
        while outcome["ok"] and (left_s := self.timers.wait_s(asked.key)):
            if self.is_closing:
                return None
            await asyncio.sleep(min(left_s, POLL_S))
        return self.timers.fire(asked.key, stands=outcome["ok"])

    async def _end(self, task: "asyncio.Task[Any]") -> None:
        if (error := task.exception()) and not isinstance(error, Exception):
            raise error  # such as Ctrl-C, after which it can go on
        outcome = self._failure(error) if error else self._success(task.result())
        self._calls.is_over = True
        await self._execution.finish_steps()
        await self._wind_down()
        if not self._host.submit(cmd.EndProgram(self._program, outcome))["ok"]:
            self._host.submit(cmd.EndProgram(self._program, outcome | {"result": None}))
        await self._host.durable()

    def _success(self, result: Any) -> Outcome:
        try:
            shown = admit(result, self._calls.caller.d.settings.limits, records=True)
        except ConjureError:  # the caller gets the value itself
            shown = clip(repair(repr(result)), 100_000)
        self._calls.record(result=digest(shown))
        failures = len(self._execution.failures)
        caveat = {"caveat": failure_count(self._execution)} if failures else {}
        return {"ok": True, "result": shown, "failures": failures, **caveat}

    def _failure(self, error: BaseException) -> Outcome:
        problem = clip(repair(f"{self._name} raised {type(error).__name__}{_place_of(error)}: {error}"), 4000)
        steps = [
            self._stepper.raised[id(one)][1] for one in _causes(error) if id(one) in self._stepper.raised
        ]
        self._calls.record(error={"problem": problem, "steps": steps})
        code = error.code if isinstance(error, ConjureError) else "failed"
        return failed(code, problem, failures=len(self._execution.failures))

    async def _stop(self, task: "asyncio.Task[Any]") -> None:
        """As a kill would: nothing that it does from here on is recorded, and its program stays open."""
        self._calls.is_over = True
        task.cancel()
        try:
            await self._wind_down()
            await asyncio.wait([task], timeout=CANCEL_GRACE_S)
        finally:
            with suppress(ConjureError):
                self._host.submit(cmd.StopExecution(self._program))
        if task.done() and not task.cancelled():
            task.exception()

    async def _wind_down(self) -> None:
        """A step that is cut off cannot be run again, so each gets a moment to finish."""
        self.timers.release()
        steps = self._execution.steps
        for request in list(steps.running):
            steps.withdraw(request)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(steps.all_ended(), CANCEL_GRACE_S)
        finally:
            await steps.cancel()

    async def _watch(self) -> None:
        """Raises once a limit has paused the work. It waits for the user, but not silently."""
        told = None
        while True:
            with self._host.reading() as d:
                status, reason = session_status(d, counts_sleeps=False)
                is_paused = bool(d.pauses) and status in ("paused", "failed")
                questions, changed = open_questions(d), self._host.needs_user()
            if is_paused:
                raise Paused(reason or "The tree is paused.")
            if questions and self._ask:
                await self._ask(questions[0])
            elif status == "waiting" and not self._host.setup.shared and told != (told := reason):
                logging.getLogger("conjure").warning(UNANSWERED, self._name, reason)
            await asyncio.wrap_future(changed)


async def _settle() -> None:
    """Were two answers to come at once, a race between them could go otherwise than it first did."""
    ready = getattr(asyncio.get_running_loop(), "_ready", True)  # another kind of loop gets all the ticks
    for _ in range(MOST_TICKS):
        await asyncio.sleep(0)
        if not ready:
            return


def _place_of(error: BaseException) -> str:
    """The last line of the function's own file that it passed."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    return f" at {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""


def _causes(error: BaseException) -> Iterator[BaseException]:
    seen, waiting = set[int](), list[BaseException | None]([error])
    while waiting:
        if (one := waiting.pop()) is not None and id(one) not in seen:
            seen.add(id(one))
            waiting += [one.__cause__, one.__context__, *getattr(one, "exceptions", ())]
            yield one


def _changed_file(host: SessionHost) -> Callable[[str, Container[str]], Coroutine[Any, Any, str | None]]:
    """The session's tools belong to its own loop."""
    on_its_loop = cast(Executors, host.executor).changed_file()

    async def find(future: "Future[str | None]", agent: str, preceding: Container[str]) -> None:
        try:
            future.set_result(await on_its_loop(agent, preceding))
        finally:
            future.cancel()

    async def changed_file(agent: str, preceding: Container[str]) -> str | None:
        future: Future[str | None] = Future()
        host.loop.launch(find, future, agent, preceding, if_dropped=partial(future.cancel))
        return await asyncio.wrap_future(future)

    return changed_file
