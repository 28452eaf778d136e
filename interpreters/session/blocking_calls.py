"""Everything that a caller can wait for, written once. The blocking and async faces only drive these."""

import asyncio
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from attrs import define, frozen

from conjure.effects.outcomes import error_of
from conjure.effects.programs.scope import Scope, Steps
from conjure.interpreters.session.jobs import Job
from conjure.interpreters.session.setup import Setup
from conjure.kernel import commands as cmd
from conjure.kernel.events import Outcome, failed
from conjure.kernel.ids import USER
from conjure.kernel.rules.tools import check_action
from conjure.support.errors import ConjureError

T = TypeVar("T")
WAITING = (cmd.Call, cmd.WaitFor, cmd.RequestTool, cmd.RequestToolkits)  # their outcomes may come later


class Connection(Protocol):
    """A session as the user's Python reaches it: its host, or on a Ray worker a relay to its host."""

    def act(
        self, command: cmd.Command, token: "TurnToken | None" = None, tool: str = ""
    ) -> "Flow[Outcome]": ...

    def submit(self, command: cmd.Command) -> Outcome: ...

    def sync(self) -> None: ...

    async def durable(self) -> None: ...

    def on_loop(self) -> bool: ...


class Face:
    """The part of a runtime that can be sent to a worker."""

    _connection: Connection | None = None
    _setup: Setup

    @classmethod
    def relayed(cls, connection: Connection, name: str, folder: Path | None) -> Self:
        rt = cls.__new__(cls)
        rt._connection, rt._setup = connection, Setup(name, folder)
        return rt

    @property
    def session_id(self) -> str:
        return self._setup.name

    @property
    def session_dir(self) -> Path | None:
        return self._setup.session_dir


@define(repr=False, eq=False)
class TurnToken:
    connection: Connection
    agent: str
    turn: int  # zero once the turn has ended well; an interrupted turn's token stays dead
    job: Job

    @property
    def cancelled(self) -> bool:
        return self.turn > 0 and self.job.cancelled

    def __repr__(self) -> str:
        return f"<token of {self.agent}>"


current_token: ContextVar[TurnToken | None] = ContextVar("conjure_token", default=None)


@frozen
class Until:
    """A flow waits for a future, or with none for the log to be safe on disk."""

    connection: Connection
    future: Future[Any] | None = None
    timeout_s: float | None = None


Flow = Generator[Until, Any, T]


def run_blocking(flow: Flow[T]) -> T:
    try:
        until = next(flow)
        while True:
            try:
                value = _block(until)
            except BaseException as error:  # Ctrl-C too: the flow cleans up and raises it again
                until = flow.throw(error)
            else:
                until = flow.send(value)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]


def _block(until: Until) -> Any:
    if until.future is None:
        return until.connection.sync()
    if until.connection.on_loop() and not until.future.done():
        raise ConjureError(
            "A blocking call was made in an async behaviour, where it would stop every agent. "
            "Await the same function from conjure.aio, or make the behaviour a plain def.",
            code="blocking_on_loop",
        )
    return until.future.result(
        None if until.timeout_s is None else min(until.timeout_s, threading.TIMEOUT_MAX)
    )


async def run_async(flow: Flow[T]) -> T:
    try:
        until = next(flow)
        while True:
            try:
                value = await (
                    until.connection.durable()
                    if until.future is None
                    else asyncio.wait_for(asyncio.wrap_future(until.future), until.timeout_s)
                )
            except BaseException as error:
                until = flow.throw(error)
            else:
                until = flow.send(value)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]


def do(connection: Connection, command: cmd.Command, key: str | None = None) -> Flow[Any]:
    """For the user: a refusal is raised, and nothing is acknowledged before it is safe on disk."""
    outcome = yield from connection.act(command)
    yield Until(connection)
    if not outcome["ok"]:
        raise error_of(outcome)
    return outcome[key] if key else None


def ask(connection: Connection, to: str, body: Any, timeout_s: float | None, context: Any) -> Flow[Any]:
    return do(connection, cmd.Call(USER, body, to, None, timeout_s, context=context), "result")


def hosted(
    connection: Connection,
    parent: str,
    name: str,
    program: Callable[[Scope], Steps[T]],
    timeout_s: float | None,
) -> Flow[T]:
    """Runs a program in the caller's own thread or task, since its closures are the caller's code."""
    token = current_token.get()
    own = token if token and token.connection is connection and token.agent == parent else None
    started = yield from connection.act(cmd.StartProgram(parent, name, None, "hosted", timeout_s), own)
    if not started["ok"]:
        raise error_of(started)
    key, ending = started["pending"], {"ok": True}
    try:
        steps = program(Scope(key))
        outcome: Any = None
        while True:
            try:
                command = steps.send(outcome)
            except StopIteration as stop:
                result: T = stop.value
                break
            check_action(command, key)
            outcome = yield from connection.act(command)
    except BaseException as error:
        ending = failed(
            getattr(error, "code", "interrupted") if isinstance(error, ConjureError) else "interrupted",
            str(error) or type(error).__name__,
        )
        raise
    finally:
        with suppress(ConjureError):
            connection.submit(cmd.EndProgram(key, ending))
    if token is None:
        yield Until(connection)
    return result
