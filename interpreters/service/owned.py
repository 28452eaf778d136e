"""A session while this process owns it: its commands, its durable functions, and putting it away."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, cast

from conjure.interpreters.executors.dispatch import Executors
from conjure.interpreters.runtime.asynchronous import Runtime
from conjure.interpreters.runtime.durable import requests
from conjure.interpreters.session.subscriptions import Delta
from conjure.interpreters.store.locations import in_database
from conjure.interpreters.system.clock import now, seconds
from conjure.kernel import commands as cmd
from conjure.kernel.events import Outcome
from conjure.kernel.state import State
from conjure.kernel.status import SessionStatus, is_at_rest, next_deadline, session_status
from conjure.support.errors import ConjureError, JournalError, Paused, SessionClosed

RETRY_S = 60  # for what cannot be done here, and may be possible on another replica or after a repair
Receipt = dict[str, Any]  # `outcome`, the `seq` that the log was at, and for a `Call` its `request`


def stopped_functions(d: State) -> dict[str, Mapping[str, Any]]:
    """By run, the requests of those that the service is to go on with. Only the user may lift a pause."""
    stopped = (program.profile for key, program in d.programs.items() if key not in d.work and not d.pauses)
    return {p.args["run"]: p.args for p in stopped if p.kind == "function" and "function" in p.args}


def served_status(d: State) -> tuple[SessionStatus, str | None]:
    return ("running", None) if stopped_functions(d) and not d.is_paused else session_status(d)


class Owned:
    """It belongs to the service's loop, but for `close`."""

    def __init__(self, rt: Runtime) -> None:
        self.rt, self.host = rt, rt.host
        self.is_leaving = False
        self._functions: dict[str, asyncio.Task[Any]] = {}  # by run
        self._unknown: set[str] = set()  # runs that cannot be taken up here
        self._seq, self._changed_at = rt.host.seq, seconds()
        self._due: int | None = None

    @property
    def is_open(self) -> bool:
        return not (self.is_leaving or self.host.closed)

    def carry_out(self, command: cmd.Command, future: Future[Outcome] | None = None) -> Receipt:
        """For one that has been admitted."""
        with self.host.reading() as d:
            receipt: Receipt = {"seq": d.seq}
            if type(command) is cmd.StartProgram and requests.open_program(d, command.args):
                return receipt | {"outcome": {"ok": True}}
            receipt["outcome"] = outcome = self.host.decide(command, future)
            if type(command) is cmd.Call and (wait := d.waits.get(outcome.get("pending", ""))):
                receipt["request"] = wait.request
            elif type(command) is cmd.Call and "pending" in outcome:  # it was answered in this same round
                receipt["request"] = f"{command.by}:{d.mailboxes[command.by].sent}"
        self.take_up_functions()
        return receipt

    def text_so_far(self) -> list[tuple[int, Delta]]:
        """Of the model calls in flight, each with its place in the log. For a stream that begins late."""
        with self.host.reading() as d:
            streams = ((call, self.host.streams.get(call.call)) for call in d.calls.values())
            texts = ((call, stream.so_far()) for call, stream in streams if stream)
            return [(d.seq, Delta(call.agent, call.call, text)) for call, text in texts if text]

    # Durable functions

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any, request: Any) -> "asyncio.Task[Any]":
        """It goes on whether or not anyone waits for it."""
        if (run := request["run"]) not in self._functions:
            running = self.rt._functions.run(function, args, kwargs, request=request)
            self._functions[run] = task = asyncio.create_task(running, context=Context())
            task.add_done_callback(partial(self._ended, run, function.__name__))
        return self._functions[run]

    def _ended(self, run: str, name: str, task: "asyncio.Task[Any]") -> None:
        del self._functions[run]
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, Paused | SessionClosed) and self.is_open:
            with self.host.reading() as d:
                self._unknown |= {run} & stopped_functions(d).keys()  # it would fail alike at once
            logging.getLogger("conjure").warning("%s failed in %s: %r", name, self.rt.session_id, error)

    def take_up_functions(self) -> None:
        with self.host.reading() as d:
            stopped = stopped_functions(d) if d.programs and self.is_open else {}
        self._unknown &= stopped.keys()
        for run in stopped.keys() - self._functions.keys() - self._unknown:
            try:
                self.run(*requests.call_in(stopped[run], self.host.setup.secrets), stopped[run])
            except ConjureError as error:
                self._unknown.add(run)
                logging.getLogger("conjure").warning("%s waits: %s", self.rt.session_id, error)

    # Putting it away

    def idle_for(self) -> float:
        """Seconds since its log last grew. It is as exact as it is often asked."""
        if self._seq != self.host.seq:
            self._seq, self._changed_at = self.host.seq, seconds()
        return seconds() - self._changed_at

    def is_at_rest(self) -> bool:
        with self.host.reading() as d:
            is_starting = bool(stopped_functions(d).keys() - self._unknown)
            running = sum(
                work.kind == "script" and d.programs[key].profile.kind == "function"
                for key, work in d.work.items()
            )
            return is_at_rest(d) and not is_starting and running >= len(self._functions)

    def stop(self) -> None:
        """Nothing begins from now on. Its deadline is noted first, as stopping a function ends its sleep."""
        with self.host.reading() as d:
            retry = now() + RETRY_S * 10**6 if self._unknown else None
            self._due = _earliest(next_deadline(d), retry) if self.is_at_rest() else now()
            self.is_leaving = True
            self.host.stop_work()
        for task in self._functions.values():
            task.cancel()

    async def wind_down(self) -> None:
        if self._functions:
            await asyncio.wait(self._functions.values())
        if not self.host.closed and in_database(self.host.setup.scratch):
            with suppress(ConjureError, OSError):
                await self.record_files()

    async def record_files(self) -> None:
        """Whatever the application or a tool has left in the workspace."""
        with self.host.reading() as d:
            is_recorded = bool(d.files)
        workspace = self.host.setup.workspace
        if workspace.is_dir() and (is_recorded or any(workspace.iterdir())):
            await cast(Executors, self.host.executor).checkpoint()

    def close(self) -> None:
        """It blocks."""
        from conjure.interpreters.trees import lasting

        def set_due(d: State) -> None:
            due = _earliest(self._due, next_deadline(d) if is_at_rest(d) else now())
            if not isinstance(fault := self.host.closed, SessionClosed):
                is_lasting = fault is not None and fault.code in ("internal", "disk", "sync")
                due = now() + RETRY_S * 10**6 * is_lasting
            with suppress(OSError, ConjureError):  # then a database keeps it due
                self.host.sync()
            with suppress(OSError, JournalError):
                self.host.store.set_due(due)
            lasting.tidy(self.host.setup.scratch)

        self.host.shutdown(set_due)


def _earliest(*times: int | None) -> int | None:
    return min((time for time in times if time is not None), default=None)
