"""Python classes as output schemas. The log holds only the JSON Schema; instances are made on the way out."""

import dataclasses
import operator
from collections.abc import Callable
from functools import cache, reduce
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import attrs

from conjure.kernel.commands import Command
from conjure.kernel.events import Outcome, failed
from conjure.kernel.spec import AgentSpec
from conjure.kernel.state import Envelope
from conjure.support.errors import AgentFailed, ConjureError, RefusedError
from conjure.support.records import replace

Parse = Callable[[Any], Any]


class OutputTypes:
    """How each agent's replies become instances. A reply may be read after its sender has ended."""

    def __init__(self) -> None:
        self._parsers: dict[str, Parse] = {}

    def with_schema(self, command: Command) -> tuple[Command, Parse | None]:
        spec = getattr(command, "spec", None)
        if not isinstance(spec, AgentSpec) or isinstance(spec.output_schema, dict | None):
            return command, None
        schema, parse = shape_of(spec.output_schema)
        return replace(command, spec=replace(spec, output_schema=schema)), parse

    def typed(self, outcome: Outcome, parse: Parse | None) -> Outcome:
        """`parse` is for the agent that this outcome's command started."""
        if parse and "address" in outcome:
            self._parsers[outcome["address"]] = parse
        if self._parsers and "messages" in outcome:
            return outcome | {"messages": [self._instance(message) for message in outcome["messages"]]}
        if "result" in outcome and (parse := self._parsers.get(outcome["address"])):
            try:
                return outcome | {"result": parse(outcome["result"])}
            except ConjureError as error:
                return failed(error.code, str(error), address=outcome["address"])
        return outcome

    def _instance(self, m: Envelope) -> Envelope:
        if m.kind != "reply" or m.from_ not in self._parsers:
            return m
        try:
            return replace(m, body=self._parsers[m.from_](m.body))
        except ConjureError as error:
            return replace(m, kind="failure", body=failed(error.code, str(error)))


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
