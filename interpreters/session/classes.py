"""Names for the user's classes in the log. A name finds only a loaded class: a log imports nothing."""

import operator
import sys
from contextlib import suppress
from functools import reduce
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin


def name_of(hint: Any) -> Any:
    """A class as text, and a type such as `list[Score]` as a list."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return name_of(args[0])
    if origin is Literal:
        return ["=", *(getattr(arg, "value", arg) for arg in args)]
    if origin is not None:
        return ["|" if origin in (Union, UnionType) else name_of(origin), *map(name_of, args)]
    return "..." if hint is ... else f"{hint.__module__}:{getattr(hint, '__qualname__', hint)}"


def find(name: Any) -> Any:
    """Raises LookupError."""
    if isinstance(name, str):
        return ... if name == "..." else _find_class(*name.split(":", 1))
    head, *args = name
    if head == "=":
        return Literal[tuple(args)]
    return reduce(operator.or_, map(find, args)) if head == "|" else find(head)[tuple(map(find, args))]


def _find_class(module: str, qualified: str) -> Any:
    """A class may be local to a function, and its module may have been `__main__` then or be so now."""
    with suppress(KeyError, AttributeError):
        if isinstance(found := reduce(getattr, qualified.split("."), sys.modules[module]), type):
            return found
    seen, waiting = dict[int, type](), list[type]([object])
    while waiting:
        below: list[type] = type.__subclasses__(waiting.pop())
        fresh = [kind for kind in below if id(kind) not in seen]  # a class need not be hashable
        seen |= {id(kind): kind for kind in fresh}
        waiting += fresh
    named = [kind for kind in seen.values() if kind.__qualname__ == qualified]
    named = [kind for kind in named if kind.__module__ == module] or [
        kind for kind in named if "__main__" in (module, kind.__module__)
    ]
    if not named:
        raise LookupError(f"{module}.{qualified}")
    return named[-1]
