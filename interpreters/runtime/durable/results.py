"""What a step returned or raised, as JSON that gives the same value back. Anything less exact is an error."""

import base64
import math
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any

from conjure.interpreters.session import classes
from conjure.interpreters.session.output_types import shape_of
from conjure.kernel.events import Outcome, failed
from conjure.support.errors import ConjureError, StepFailed
from conjure.support.values import UsualBounds, admit, repair

TAG = "$type"
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


def encoded(value: Any) -> Any:
    """Raises ValueError, which says what could not be kept."""
    kind: Any = type(value)
    if value is None or kind is bool or (kind is int and abs(value) < 2**63):
        return value
    if (kind is str and repair(value) == value) or (kind is float and math.isfinite(value)):
        return value
    if kind is list:
        return [encoded(item) for item in value]
    if kind is dict and TAG not in value and all(type(key) is str and key.isascii() for key in value):
        return {key: encoded(item) for key, item in value.items()}
    if kind is dict:
        return {TAG: "dict", "value": [[encoded(key), encoded(item)] for key, item in value.items()]}
    if kind in _COLLECTIONS.values():
        return {TAG: kind.__name__, "value": [encoded(item) for item in value]}
    if kind in (bytes, str):
        data = value if kind is bytes else value.encode(errors="surrogatepass")
        return {TAG: kind.__name__, "value": base64.b64encode(data).decode()}
    if kind in (int, float):
        return {TAG: kind.__name__, "value": hex(value) if kind is int else repr(value)}
    kind = datetime if isinstance(value, datetime) else kind
    with suppress(Exception):
        data = _dumped(value, kind)
        if shape_of(kind)[1](data) == value:
            return {TAG: classes.name_of(kind), "value": data}
    raise ValueError(f"a {kind.__name__} cannot be stored and read back as the same value")


def _dumped(value: Any, kind: type) -> Any:
    if hasattr(kind, "__attrs_attrs__"):
        return admit(value, UsualBounds(), records=True)
    return _adapter(kind).dump_python(value, mode="json", by_alias=True, round_trip=True, warnings="error")


@lru_cache(maxsize=256)
def _adapter(kind: type) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def decoded(data: Any) -> Any:
    if isinstance(data, list):
        return [decoded(item) for item in data]
    if not isinstance(data, dict):
        return data
    if TAG not in data:
        return {key: decoded(item) for key, item in data.items()}
    kind, value = data[TAG], data["value"]
    if kind == "dict":
        return {decoded(key): decoded(item) for key, item in value}
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](map(decoded, value))
    if kind in ("bytes", "str"):
        return (
            base64.b64decode(value)
            if kind == "bytes"
            else base64.b64decode(value).decode(errors="surrogatepass")
        )
    if kind in ("int", "float"):
        return int(value, 16) if kind == "int" else float(value)
    return shape_of(classes.find(kind))[1](value)


def returned(name: str, value: Any) -> Outcome:
    try:
        return {"ok": True, "value": encoded(value)}
    except (ValueError, RecursionError) as error:
        why = "it contains itself" if isinstance(error, RecursionError) else error
        advice = "Return JSON values, dataclasses or pydantic models."
        return failed("bad_result", f"The step {name} ran, but its result cannot be kept: {why}. {advice}")


def raised(error: BaseException) -> Outcome:
    def kept(value: Any) -> Any:
        with suppress(ValueError, RecursionError):
            return encoded(value)
        return repair(repr(value))

    args = error.__reduce__()[1] if isinstance(error, OSError) else error.args  # with its file's name
    made = {"class": classes.name_of(type(error)), "args": [*map(kept, args)]}
    made["fields"] = {name: kept(value) for name, value in vars(error).items()}
    return failed("raised", repair(f"{type(error).__name__}: {error}"), **made)


def error_again(name: str, outcome: Outcome) -> BaseException:
    """Of the same class, so that the same `except` takes it."""
    if outcome["code"] != "raised":
        return StepFailed(outcome["error"], code=outcome["code"])
    try:
        kind, args, fields = (
            classes.find(outcome["class"]),
            decoded(outcome["args"]),
            decoded(outcome["fields"]),
        )
        if not issubclass(kind, Exception):
            raise LookupError(kind)
    except (LookupError, ConjureError):
        return StepFailed(f"The step {name} had raised {outcome['error']}")
    error: Exception = kind.__new__(kind, *args)
    with suppress(Exception):  # its own __init__ may take other arguments than it keeps
        next(base for base in kind.__mro__ if base.__module__ == "builtins").__init__(error, *args)
    vars(error).update(fields)
    return error
