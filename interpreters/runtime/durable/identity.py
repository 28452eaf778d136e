"""What makes a step the same step: its function, and the data that it is given, has captured or belongs to.

Services do not count as data, or a counter or a new token would have every step run again.
"""

import dataclasses
import dis
import hashlib
import inspect
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import lru_cache, partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any
from uuid import UUID

import attrs
import orjson

from conjure.effects.programs.keys import digest
from conjure.support.values import repair

_BY_TEXT = (timedelta, Decimal, Fraction, UUID, PurePath, complex, range)
_SCALARS = (type(None), bool, int, float, str, bytes, Enum, date, time, re.Pattern, *_BY_TEXT)
DEEPEST = 12  # plain objects within each other
# A record that outlives its runs counts as it was first seen, whatever steps have done to it since.
_FIRST_SEEN: dict[int, tuple[Any, Any]] = {}


class _Service(Exception):
    """A plain object holds something that is no data."""


class Surroundings:
    """What was there before the run began: globals, what the function has captured, and its dependencies."""

    def __init__(self, durable: Callable[..., Any], deps: Any) -> None:
        self._held: dict[int, Any] = {}
        self.at_work: dict[int, tuple[Any, Any]] = {}  # objects that steps change, as they were before
        names = getattr(durable, "__globals__", {})
        level = [
            *names.values(),
            *_cells(durable),
            deps,
            *(deps.values() if isinstance(deps, Mapping) else ()),
        ]
        for depth in range(3):
            level = [
                value for value in level if not isinstance(value, _SCALARS) and id(value) not in self._held
            ]
            self._held |= {id(value): value for value in level}
            level = [inner for value in level for inner in _parts(value, with_modules=not depth)]

    def holds(self, value: Any) -> bool:
        is_global = isinstance(value, FunctionType) and value.__globals__.get(value.__name__) is value
        return is_global or id(value) in self._held


class Description:
    """Values as JSON that differs whenever they do."""

    def __init__(self, around: Surroundings) -> None:
        self._around, self._depth = around, 0
        self.services: list[Any] = []  # which it names only by their class
        self.objects: list[tuple[Any, Any]] = []  # plain ones, each with its description
        self.has_mutable = False

    def of(self, value: Any) -> Any:
        if value is None or type(value) is bool or (type(value) is int and abs(value) < 2**63):
            return value
        if isinstance(value, _SCALARS):
            return _scalar(value)
        if isinstance(value, type | ModuleType):
            return ["class", value.__name__]
        if isinstance(value, partial) or inspect.isroutine(value):
            return self.function(value)
        self.has_mutable |= not isinstance(value, tuple | frozenset)
        if isinstance(value, list | tuple | deque | bytearray):
            return [type(value).__name__, *map(self.of, value)]
        if isinstance(value, set | frozenset | Mapping):
            members = value.items() if isinstance(value, Mapping) else value
            return [type(value).__name__, *sorted(map(self.of, members), key=orjson.dumps)]
        if (fields := _fields(value)) is not None:
            return [type(value).__name__, self.of(fields)]
        return self.object(value)

    def object(self, value: Any) -> Any:
        """A plain one is data if the run has made it, and it holds nothing else."""
        if id(value) in self._around.at_work:
            self.objects.append(self._around.at_work[id(value)])
            return self.objects[-1][1]
        if (
            (own := getattr(value, "__dict__", None))
            and not self._around.holds(value)
            and self._depth < DEEPEST
        ):
            inner = Description(self._around)
            inner._depth = self._depth + 1
            with suppress(_Service):
                self.objects.append((value, described := [type(value).__name__, inner.of(own)]))
                return described
        return self._by_class(value)

    def function(self, function: Any) -> Any:
        if isinstance(function, partial):
            return [self.function(function.func), self.of(function.args), self.of(function.keywords)]
        if type(function) is not FunctionType:
            if not inspect.isroutine(function):
                return self._state(function)
            if (owner := getattr(function, "__self__", None)) is not None:
                return [function.__name__, self._state(owner)]
            return (
                self.function(function.__wrapped__)
                if hasattr(function, "__wrapped__")
                else [function.__name__]
            )
        is_lambda, is_lasting = function.__name__ == "<lambda>", self._around.holds(function)
        name = code_digest(function) if is_lambda else name_of(function)
        self.services += [function if is_lasting else function.__code__] * (not is_lambda)
        if not is_lasting:
            given = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
            return [name, *map(self._state, (*given, *_cells(function)))]
        if hasattr(function, "__wrapped__"):  # such as with another number of retries
            return [name]
        return [name, *(self.of(value) for value in _cells(function) if isinstance(value, _SCALARS))]

    def _state(self, value: Any) -> Any:
        """What a function has captured, or is a method of."""
        if isinstance(value, (*_SCALARS, type, ModuleType, tuple, FunctionType)) or not self._around.holds(
            value
        ):
            return self.of(value)
        if _fields(value) is None:
            return self._by_class(value)
        return _FIRST_SEEN.setdefault(id(value), (value, Description(self._around).of(value)))[1]

    def _by_class(self, value: Any) -> Any:
        if self._depth:
            raise _Service
        self.services.append(value)
        return ["object", type(value).__name__]


def name_of(function: Any) -> str:
    """The same whether its file is run or imported."""
    module = function.__module__ or ""
    if module == "__main__":
        module = Path(getattr(inspect.unwrap(function), "__globals__", {}).get("__file__", "")).stem
    return f"{module.rpartition('.')[2]}:{function.__qualname__.rpartition('<locals>.')[2]}"


def _cells(function: Any) -> Iterator[Any]:
    """Without itself, and what it assigns to."""
    code = getattr(function, "__code__", None)
    for name, cell in zip(
        code.co_freevars if code else (), getattr(function, "__closure__", None) or (), strict=True
    ):
        with suppress(ValueError):  # it has no value yet
            if cell.cell_contents is not function and name not in _assigned(code):
                yield cell.cell_contents


def _parts(value: Any, *, with_modules: bool) -> Iterator[Any]:
    if isinstance(value, FunctionType):
        yield from _cells(value)
    elif not isinstance(value, type) and (with_modules or not isinstance(value, ModuleType)):
        with suppress(Exception):  # a proxy may raise anything
            yield from list(vars(value).values())


def _scalar(value: Any) -> Any:
    if isinstance(value, Enum):
        return [type(value).__name__, value.name]
    if isinstance(value, str):
        return value if repair(value) == value else ["text", ascii(value)]
    if isinstance(value, bytes):
        return ["bytes", hashlib.sha256(value).hexdigest()]
    if isinstance(value, date | time):
        return ["time", value.isoformat()]
    if isinstance(value, re.Pattern):
        return ["pattern", ascii(value.pattern), value.flags]
    return [type(value).__name__, hex(value) if isinstance(value, int) else str(value)]


def _fields(value: Any) -> Any:
    """Those of a record, an error, an array or a table."""
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if attrs.has(kind):
        return attrs.asdict(value, recurse=False)
    if hasattr(kind, "model_fields"):
        return dict(value)
    if hasattr(kind, "__array__") and (convert := getattr(value, "to_dict", getattr(value, "tolist", None))):
        return convert()
    return str(value) if isinstance(value, BaseException) else None


@lru_cache(maxsize=4096)
def _assigned(code: CodeType) -> frozenset[str]:
    return frozenset(one.argval for one in dis.get_instructions(code) if one.opname == "STORE_DEREF")


def code_digest(function: Any) -> str | None:
    """It changes with what the function does, and not with its place in the file."""
    while isinstance(function, partial):
        function = function.func
    code = getattr(inspect.unwrap(function), "__code__", None)
    return _digest_of(code) if isinstance(code, CodeType) else None


@lru_cache(maxsize=1024)
def _digest_of(code: CodeType) -> str:
    def constant(value: Any) -> Any:
        if isinstance(value, frozenset):
            return sorted(map(ascii, value))
        return _digest_of(value) if isinstance(value, CodeType) else ascii(value)

    return digest([code.co_code.hex(), code.co_names, code.co_freevars, [*map(constant, code.co_consts)]])[
        :12
    ]
