"""One rule for the arguments of every tool: models' usual slips are put right, and the rest is refused."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from conjure.kernel.rules.authority import schema_of
from conjure.kernel.state import State, ToolCall
from conjure.support.errors import RefusedError
from conjure.support.json_text import Inexact, exact_json
from conjure.support.spelling import did_you_mean
from conjure.support.values import clip, copy_of, departures, mismatch

MAX_ROUNDS = 4  # what was decoded may hold more to decode


def arguments(d: State, call: ToolCall) -> dict[str, Any]:
    """A call's arguments, checked against the logged schema."""
    if call.problem:
        raise RefusedError(f"Not run: {call.problem}", code="bad_args")
    if call.foreign:
        return call.args
    if (schema := schema_of(d, call.name)) is None or "not_called" in schema.traits:
        raise RefusedError(f"There is no tool called {clip(call.name, 80)} to run.", code="unknown_tool")
    return checked_args(call.args, schema.parameters, call.name, closed="__" not in call.name)


def accepted_arguments(d: State, call: ToolCall) -> dict[str, Any]:
    """Those of a call that was let through, under a schema that a resume may since have changed."""
    try:
        return arguments(d, call)
    except RefusedError:
        return call.args


def checked_args(
    args: dict[str, Any], schema: dict[str, Any], what: str, *, closed: bool = True
) -> dict[str, Any]:
    """Arguments that fit the schema. A `closed` one takes only those that it names."""
    known = schema.get("properties", {})
    for name in args if closed else ():
        if name not in known:
            hint = did_you_mean(name, known) or f" It takes: {', '.join(known) or 'nothing'}."
            raise RefusedError(f"{what} has no argument {clip(name, 80)}.{hint}", code="bad_args")
    for _ in range(MAX_ROUNDS):
        if (problem := mismatch(args, schema)) is None:
            return {name: _whole(value, known.get(name)) for name, value in args.items()}
        try:
            if (mended := _mended(args, schema)) == args:
                break
        except Inexact as error:
            problem = str(error)
            break
        args = mended
    raise RefusedError(f"The arguments of {what} are wrong: {problem}", code="bad_args")


def _whole(value: Any, schema: Any) -> Any:
    """JSON Schema takes 2.0 for an integer, and Python does not."""
    is_count = isinstance(schema, dict) and schema.get("type") == "integer"
    return int(value) if is_count and isinstance(value, float) else value


def _mended(args: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    """Only a value that the schema rejects is touched: JSON sent as text is decoded, and null is left out."""
    mended: dict[str, Any] = copy_of(args)
    errors = []
    with suppress(Exception):  # `mismatch` has said that the schema cannot be applied
        errors = list(_leaves(departures(args, schema)))
    for *parents, last in dict.fromkeys(tuple(e.absolute_path) for e in errors if e.absolute_path):
        holder: Any = mended
        with suppress(LookupError):  # it was left out just now
            for key in parents:
                holder = holder[key]
            if holder[last] is None and isinstance(holder, dict):
                del holder[last]
            elif isinstance(holder[last], str):
                holder[last] = _decoded(holder[last])
    return mended


def _decoded(text: str) -> Any:
    try:
        value = exact_json(text)
    except Inexact:
        raise
    except ValueError:
        return text
    return text if isinstance(value, str) else value


def _leaves(errors: Iterable[Any]) -> Iterator[Any]:
    """The values whose type is wrong. In a choice, only a branch of the right type counts, if any."""
    for error in errors:
        if error.context:
            branches: dict[Any, list[Any]] = {}
            for inner in error.context:
                branches.setdefault(inner.relative_schema_path[0], []).append(inner)
            fitting = [
                b for b in branches.values() if all(e.relative_path or e.validator != "type" for e in b)
            ]
            yield from _leaves(fitting[0]) if fitting else [error]
        elif error.validator == "type" or (
            error.validator in ("enum", "const") and isinstance(error.instance, str | None)
        ):
            yield error
