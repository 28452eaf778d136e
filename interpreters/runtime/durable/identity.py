"""What makes a step the same step: its function, and the data that it is given or has captured."""

import dataclasses
import dis
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import lru_cache, partial
from pathlib import PurePath
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any
from uuid import UUID

import attrs
import orjson

from conjure.effects.programs.keys import digest
from conjure.support.values import repair

_BY_TEXT = (timedelta, Decimal, Fraction, UUID, PurePath, complex, range)
_SCALARS = (type(None), bool, int, float, str, bytes, Enum, date, time, *_BY_TEXT)


class Description:
    """Values as JSON that differs whenever they do. Objects such as connections go by their class alone."""

    def __init__(self, durable: Callable[..., Any], callers: frozenset[CodeType] = frozenset()) -> None:
        self._durable, self._callers = durable, callers
        self.opaque: list[Any] = []  # those objects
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
        if isinstance(value, list | tuple):
            return [type(value).__name__, *map(self.of, value)]
        if isinstance(value, set | frozenset | Mapping):
            members = value.items() if isinstance(value, Mapping) else value
            return [type(value).__name__, *sorted(map(self.of, members), key=orjson.dumps)]
        if (fields := _fields(value)) is not None:
            return [type(value).__name__, self.of(fields)]
        return self._by_class(value)

    def function(self, function: Any) -> Any:
        if isinstance(function, partial):
            return [self.function(function.func), self.of(function.args), self.of(function.keywords)]
        if type(function) is not FunctionType and not inspect.isroutine(function):
            return (
                self.of(function)
                if _is_fixed(function) or isinstance(function, type)
                else self._by_class(function)
            )
        if (owner := getattr(function, "__self__", None)) is not None:  # a service keeps counts and tokens
            fixed = _is_fixed(owner) or isinstance(owner, type | ModuleType)
            return [function.__name__, self.of(owner) if fixed else self._by_class(owner)]
        if not isinstance(plain := _unwrapped(function), FunctionType):
            return [function.__name__]
        is_lambda = plain.__name__ == "<lambda>"
        module = "" if plain.__module__ in ("__main__", self._durable.__module__) else plain.__module__
        name = (
            code_digest(plain) if is_lambda else f"{module}:{plain.__qualname__.rpartition('<locals>.')[2]}"
        )
        if not is_lambda:
            self.opaque.append(plain.__code__)
        if not (plain.__closure__ or plain.__defaults__ or plain.__kwdefaults__):
            return [name]
        is_inner = is_lambda or any(plain.__code__ in code.co_consts for code in self._callers)
        return [name, *map(self.of, self._captured(plain, is_inner=is_inner))]

    def _captured(self, function: FunctionType, *, is_inner: bool) -> Iterator[Any]:
        """One that the run itself has made holds the run's data. Any other may hold the program's state."""
        if is_inner:
            yield function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
        shared = [id(cell) for cell in getattr(self._durable, "__closure__", None) or ()]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                value = cell.cell_contents
                is_state = id(cell) in shared or name in _assigned(function.__code__) or value is function
                if not is_state and (is_inner or _is_fixed(value)):
                    yield value

    def _by_class(self, value: Any) -> Any:
        self.opaque.append(value)
        return ["object", type(value).__name__]


def _unwrapped(function: Any) -> Any:
    return inspect.unwrap(function) if hasattr(function, "__wrapped__") else function


def _scalar(value: Any) -> Any:
    if isinstance(value, Enum):
        return [type(value).__name__, value.name]
    if isinstance(value, str):
        return value if repair(value) == value else ["text", ascii(value)]
    if isinstance(value, bytes):
        return ["bytes", hashlib.sha256(value).hexdigest()]
    if isinstance(value, date | time):
        return ["time", value.isoformat()]
    return [type(value).__name__, hex(value) if isinstance(value, int) else str(value)]


def _fields(value: Any) -> Any:
    """Those of a record, an array or a table."""
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if attrs.has(kind):
        return attrs.asdict(value, recurse=False)
    if hasattr(kind, "model_fields"):
        return dict(value)
    if hasattr(kind, "__array__") and (convert := getattr(value, "to_dict", getattr(value, "tolist", None))):
        return convert()
    own = getattr(value, "__dict__", None)
    return own if own and all(map(_is_fixed, own.values())) else None


def _is_fixed(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_fixed, value))
    hashing: object = type(value).__hash__
    if hashing in (None, object.__hash__) or isinstance(value, _SCALARS):
        return isinstance(value, _SCALARS)
    return isinstance(fields := _fields(value), dict) and all(map(_is_fixed, fields.values()))


@lru_cache(maxsize=1024)
def _assigned(code: CodeType) -> frozenset[str]:
    return frozenset(one.argval for one in dis.get_instructions(code) if one.opname == "STORE_DEREF")


def code_digest(function: Any) -> str | None:
    """It changes with what the function does, and not with its place in the file."""
    while isinstance(function, partial):
        function = function.func
    code = getattr(_unwrapped(function), "__code__", None)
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


def calling_code(depth: int) -> frozenset[CodeType]:
    """That of the task's frames, from `depth` above the caller."""
    found, frame = set[CodeType](), sys._getframe(depth + 1)
    current: FrameType | None = frame
    while current and not current.f_globals.get("__name__", "").startswith("asyncio."):
        found.add(current.f_code)
        current = current.f_back
    return frozenset(found)
