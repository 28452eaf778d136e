"""Python classes as output schemas. The log holds only the JSON Schema; instances are made on the way out."""

import dataclasses
import operator
from collections.abc import Callable
from functools import cache, reduce
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import attrs

from conjure.kernel.errors import AgentFailed, RefusedError

Parse = Callable[[Any], Any]


@cache
def shape_of(kind: Any) -> tuple[dict[str, Any], Parse]:
    """The schema for an attrs class, dataclass, pydantic model or plain type, and how to make an instance."""
    import pydantic

    try:
        mirror = _mirror(kind, 0)
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(mirror)
        schema = adapter.json_schema()
    except Exception as error:
        raise RefusedError(f"output_schema {kind!r} has no JSON Schema: {error}", code="bad_spec") from None

    def parse(value: Any) -> Any:
        import cattrs

        try:
            return adapter.validate_python(value) if mirror == kind else cattrs.structure(value, kind)
        except Exception as error:
            raise AgentFailed(
                f"The reply fits the schema, but {kind!r} rejects it: {error}", code="schema"
            ) from error

    return schema, parse


def _mirror(hint: Any, depth: int) -> Any:
    """The same type with each attrs class as a dataclass, which pydantic can describe."""
    if depth > 20:
        raise TypeError("an attrs class may not contain itself")
    if isinstance(hint, type) and attrs.has(hint):
        hints = get_type_hints(hint)
        fields = [
            (f.name, _mirror(hints.get(f.name, Any), depth + 1), _default(f.default))
            for f in attrs.fields(hint)
        ]
        return dataclasses.make_dataclass(
            hint.__name__, fields, kw_only=True, namespace={"__doc__": hint.__doc__ or " "}
        )
    origin, args = get_origin(hint), get_args(hint)
    if (
        origin is None
        or origin is Literal
        or (inner := tuple(_mirror(arg, depth + 1) for arg in args)) == args
    ):
        return hint
    return reduce(operator.or_, inner) if origin in (Union, UnionType) else origin[inner]


def _default(default: Any) -> Any:
    return (
        dataclasses.field() if default is attrs.NOTHING else dataclasses.field(default_factory=lambda: None)
    )
