"""Everything that a caller can wait for, written once. The blocking and async faces only drive these."""

import asyncio
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from attrs import evolve, frozen

from conjure.effects.outcomes import error_of, with_mail
from conjure.effects.programs.scope import Scope, Steps
from conjure.interpreters.executors.behaviors import TurnToken, current_token
from conjure.interpreters.session.host import Core
from conjure.interpreters.session.output_types import shape_of
from conjure.kernel import commands as cmd
from conjure.kernel.errors import ConjureError, Paused, RefusedError, WaitTimeout
from conjure.kernel.events import Outcome
from conjure.kernel.ids import USER, is_collector
from conjure.kernel.records import replace
from conjure.kernel.rules.tools import check_action
from conjure.kernel.rules.transaction import failed
from conjure.kernel.spec import AgentSpec
from conjure.kernel.state import Envelope
from conjure.kernel.status import SessionStatus, session_status

T = TypeVar("T")


@frozen
class Until:
    """A flow waits for a future, or with none for the log to be safe on disk."""

    core: Core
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
        return until.core.sync()
    if until.core.on_loop() and not until.future.done():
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
                    until.core.durable()
                    if until.future is None
                    else asyncio.wait_for(asyncio.wrap_future(until.future), until.timeout_s)
                )
            except BaseException as error:
                until = flow.throw(error)
            else:
                until = flow.send(value)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]


def act(core: Core, command: cmd.Command, token: TurnToken | None = None, tool: str = "") -> Flow[Outcome]:
    """Submits a command, waits out any wait that it opens, and returns the outcome with its mail."""
    if core.relay:
        relayed: Outcome = yield from core.relay(command, token, tool)
        return relayed
    spec, parse = getattr(command, "spec", None), None
    if isinstance(spec, AgentSpec) and not isinstance(spec.output_schema, dict | None):
        try:
            schema, parse = shape_of(spec.output_schema)
        except (RefusedError, TypeError) as refusal:
            return failed("bad_spec", str(refusal))
        command = evolve(command, spec=evolve(spec, output_schema=schema))  # type: ignore[call-arg]
    whole = cmd.Act(token.agent, token.turn, tool, command) if token else command
    if isinstance(command, cmd.Call | cmd.WaitFor | cmd.RequestTool | cmd.RequestToolkits):
        future = core.request(whole)
        core.workers.pool.flush()
        outcome: Outcome = future.result() if future.done() else (yield Until(core, future))
    else:
        outcome = core.decide(core.admit(whole), bursting=is_collector(str(getattr(command, "by", ""))))
    if "mail" in outcome or "reply" in outcome:
        with core.lock:
            outcome = with_mail(core.d, outcome)
    shapes = core.workers.shapes
    if parse and "address" in outcome:
        shapes[outcome["address"]] = parse
    return _typed(shapes, outcome) if shapes else outcome


def _typed(shapes: dict[str, Callable[[Any], Any]], outcome: Outcome) -> Outcome:
    def instance(m: Envelope) -> Envelope:
        try:
            return replace(m, body=shapes[m.from_](m.body)) if m.kind == "reply" and m.from_ in shapes else m
        except ConjureError as error:
            return replace(m, kind="failure", body=failed(error.code, str(error)))

    if "messages" in outcome:
        return outcome | {"messages": [instance(message) for message in outcome["messages"]]}
    if "result" in outcome and (parse := shapes.get(outcome["address"])):
        try:
            return outcome | {"result": parse(outcome["result"])}
        except ConjureError as error:
            return failed(error.code, str(error), address=outcome["address"])
    return outcome


def do(core: Core, command: cmd.Command, key: str | None = None) -> Flow[Any]:
    """For the user: a refusal is raised, and nothing is acknowledged before it is safe on disk."""
    outcome = yield from act(core, command)
    yield Until(core)
    if not outcome["ok"]:
        raise error_of(outcome)
    return outcome[key] if key else None


def ask(core: Core, to: str, body: Any, timeout_s: float | None) -> Flow[Any]:
    return do(core, cmd.Call(USER, body, to, None, timeout_s), "result")


def settle(core: Core, timeout_s: float | None) -> Flow[SessionStatus]:
    try:
        status: SessionStatus = yield Until(core, core.settled(), timeout_s)
    except TimeoutError:
        with core.lock:
            busy = ", ".join([key for key in core.d.work if not key.startswith("timer ")][:5])
        raise WaitTimeout(f"The tree was still at work after {timeout_s:g} s ({busy}).") from None
    yield Until(core)
    return status


def quiet(core: Core, timeout_s: float | None) -> Flow[bool]:
    yield from settle(core, timeout_s)
    with core.lock:
        if core.d.pauses or core.d.approvals:
            status, reason = session_status(core.d)
            raise Paused(reason or "The tree is paused.", code="approval" if status == "waiting" else None)
    return True


def hosted(
    core: Core, parent: str, name: str, program: Callable[[Scope], Steps[T]], timeout_s: float | None
) -> Flow[T]:
    """Runs a program in the caller's own thread or task, since its closures are the caller's code."""
    token = current_token.get()
    own = token if token and token.core is core and token.agent == parent else None
    started = yield from act(core, cmd.StartProgram(parent, name, None, "hosted", timeout_s), own)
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
            outcome = yield from act(core, command)
    except BaseException as error:
        ending = failed(
            getattr(error, "code", "interrupted") if isinstance(error, ConjureError) else "interrupted",
            str(error) or type(error).__name__,
        )
        raise
    finally:
        with suppress(ConjureError):
            core.submit(cmd.EndProgram(key, ending))
    if token is None:
        yield Until(core)
    return result
