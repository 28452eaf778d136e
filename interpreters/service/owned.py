"""A session while this process owns it: its commands, its durable functions, and putting it away."""

import asyncio
import logging
from collections.abc import Callable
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
from conjure.interpreters.trees.objects import Why
from conjure.kernel import commands as cmd
from conjure.kernel.events import Outcome, failed
from conjure.kernel.state import State
from conjure.kernel.status import is_at_rest, next_deadline
from conjure.projections.summary import stopped_functions
from conjure.support.errors import ConjureError, JournalError, Paused, SessionClosed

RETRY_S = 60  # for what cannot be done here, and may be possible on another replica or after a repair
Receipt = dict[str, Any]  # `outcome`, the `seq` that the log was at, and for a `Call` its `request`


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
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        if error is None or isinstance(error, Paused | SessionClosed) or not self.is_open:
            return
        logging.getLogger("conjure").warning("%s failed in %s: %r", name, self.rt.session_id, error)
        # Were its program left open, it would be taken up again at once.
        with suppress(ConjureError), self.host.reading() as d:
            if run in stopped_functions(d) and (program := requests.open_program(d, {"run": run})):
                self.host.submit(cmd.EndProgram(program, failed("failed", f"{name} raised {error!r:.2000}")))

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
            if not is_at_rest(d) or is_starting or running < len(self._functions):
                return False
        return not (self._functions and self.rt._functions.any_has_own_timer())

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

    async def record_files(self) -> dict[str, Why]:
        """Whatever the application or a tool has left in the workspace. Returns what is newly left out."""
        with self.host.reading() as d:
            is_recorded = bool(d.files)
        workspace = self.host.setup.workspace
        if not (workspace.is_dir() and (is_recorded or any(workspace.iterdir()))):
            return {}
        return await cast(Executors, self.host.executor).checkpoint()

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
