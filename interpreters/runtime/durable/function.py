"""`@durable`."""

import inspect
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, overload
from weakref import WeakValueDictionary

from conjure.support.errors import ConfigError

F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])
MARK = "__conjure_durable__"
DEFINED = WeakValueDictionary[tuple[str, str], Callable[..., Any]]()  # for a service, by `place_of`


@overload
def durable(function: F, /) -> F: ...


@overload
def durable(*, name: str) -> Callable[[F], F]: ...


def durable(function: Any = None, /, *, name: str | None = None) -> Any:
    """Marks an async function, whose first parameter is a `Context`, for `rt.run`. It stays a plain function.

    The log knows it by `name`, which is `module:function` by default. Give that when you rename or move it.
    """

    def mark(target: F) -> F:
        if not inspect.iscoroutinefunction(target):
            given = getattr(target, "__name__", target)
            raise ConfigError(
                f"@durable is for an async function, and {given!r} is not one. Write `async def`."
            )
        setattr(target, MARK, name or "")
        if place := place_of(target):
            DEFINED[place] = target
        return target

    return mark if function is None else mark(function)


def place_of(function: Callable[..., Any]) -> tuple[str, str] | None:
    """Its file and name, if it is at the top of a module. A closure or method has data that no log holds."""
    inner = inspect.unwrap(function)
    is_at_top = inspect.isfunction(function) and inspect.isfunction(inner) and "." not in inner.__qualname__
    return (inner.__code__.co_filename, inner.__qualname__) if is_at_top else None


def name_of(function: object) -> str:
    from conjure.interpreters.runtime.durable import identity

    if not isinstance(name := getattr(function, MARK, None), str):
        if inspect.iscoroutine(function):
            function.close()
            raise ConfigError(
                "Give run() the function and then its arguments, as in rt.run(triage, tickets)."
            )
        raise ConfigError(
            f"{getattr(function, '__name__', function)!r} is not durable. Put @durable above it."
        )
    return name or identity.name_of(function)
