"""Programs as calls that a Python caller waits for. `blocking` and `awaitable` put a face on one."""

import inspect
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from conjure.effects.programs.scope import Scope, Steps
from conjure.interpreters.runtime.base import BaseRuntime
from conjure.interpreters.session.blocking_calls import Flow, hosted, run_async, run_blocking

P = ParamSpec("P")
T = TypeVar("T")


def blocking(flow: Callable[P, Flow[T]]) -> Callable[P, T]:
    @wraps(flow)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return run_blocking(flow(*args, **kwargs))

    return call


def awaitable(flow: Callable[P, Flow[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    @wraps(flow)
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return await run_async(flow(*args, **kwargs))

    return call


def run_program(
    rt: BaseRuntime, parent: str, program: Callable[[Scope], Steps[T]], *, timeout_s: float | None = None
) -> Flow[T]:
    """Runs a combinator of your own under `parent`. Its workers end with it, however it ends."""
    return hosted(rt.connection, parent, getattr(program, "__name__", "program"), program, timeout_s)


def for_python(
    combinator: Callable[Concatenate[Scope, P], Steps[T]],
) -> Callable[Concatenate[BaseRuntime, str, P], Flow[T]]:
    """It takes `rt` and `parent` in place of a scope, and its `timeout_s` is the scope's deadline."""

    def call(rt: BaseRuntime, parent: str, *args: Any, **kwargs: Any) -> Flow[T]:
        signature.bind(rt, parent, *args, **kwargs)  # a mistaken call starts nothing
        name, timeout_s = combinator.__name__, kwargs.get("timeout_s")
        return hosted(
            rt.connection, parent, name, lambda scope: combinator(scope, *args, **kwargs), timeout_s
        )

    own = [*inspect.signature(call).parameters.values()][:2]
    signature = inspect.Signature([*own, *[*inspect.signature(combinator).parameters.values()][1:]])
    wraps(combinator)(call).__signature__ = signature  # type: ignore[attr-defined]
    return call  # type: ignore[return-value]
