"""Python classes as output schemas. The log holds only the JSON Schema; instances are made on the way out."""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from functools import cache, reduce
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import attrs
import orjson

from conjure.interpreters.session import classes
from conjure.kernel.commands import Command
from conjure.kernel.events import Outcome, failed
from conjure.kernel.spec import AgentSpec
from conjure.kernel.state import Agent, Envelope
from conjure.support.errors import AgentFailed, ConjureError, RefusedError
from conjure.support.records import replace
from conjure.support.values import clip, copy_of, repair

Parse = Callable[[Any], Any]


class OutputTypes:
    """How each agent's replies become instances. The log names its class, so that a resume finds it again."""

    def __init__(self, kinds: dict[str, Any] | None = None) -> None:
        self._kinds = {} if kinds is None else kinds  # by name, as text
        self._parsers: dict[str, Parse] = {}  # by agent, since a reply may be read after its sender has gone

    def described(self, kind: Any) -> tuple[dict[str, Any], Any]:
        """A class's schema, and its name for the log."""
        schema, name = shape_of(kind)[0], {"class": classes.name_of(kind), "number": 0}
        while self._kinds.setdefault(str(name), kind) != kind:  # two classes may have one name
            name["number"] += 1
        return schema, name

    def with_schema(self, command: Command) -> tuple[Command, Parse | None]:
        spec = getattr(command, "spec", None)
        if not isinstance(spec, AgentSpec) or isinstance(spec.output_schema, dict | None):
            return command, None
        schema, name = self.described(spec.output_schema)
        described = replace(command, spec=replace(spec, output_schema=schema), output_type=name)
        return described, shape_of(spec.output_schema)[1]

    def problem(self, name: Any, value: Any) -> str | None:
        """Why its class rejects a value. It runs the user's validators."""
        try:
            (self._parser(name) or copy_of)(value)
        except ConjureError as error:
            return clip(repair(str(error.__cause__ or error)), 2000)
        return None

    def instance(self, agent: Agent, value: Any) -> Any:
        return (self._parser(agent.profile.output_type) or copy_of)(copy_of(value))

    def typed(self, outcome: Outcome, parse: Parse | None, agents: Mapping[str, Agent]) -> Outcome:
        """`parse` is for the agent that this outcome's command started."""
        if parse and "address" in outcome:
            self._parsers[outcome["address"]] = parse
        if "messages" in outcome:
            return outcome | {"messages": [self._instance(m, agents) for m in outcome["messages"]]}
        if "result" in outcome and (parse := self._parser_of(outcome["address"], agents)):
            try:
                return outcome | {"result": parse(outcome["result"])}
            except ConjureError as error:
                return failed(error.code, str(error), address=outcome["address"])
        return outcome

    def _instance(self, m: Envelope, agents: Mapping[str, Agent]) -> Envelope:
        if m.kind != "reply" or (parse := self._parser_of(m.from_, agents)) is None:
            return m
        try:
            return replace(m, body=parse(m.body))
        except ConjureError as error:
            return replace(m, kind="failure", body=failed(error.code, str(error)))

    def _parser_of(self, address: str, agents: Mapping[str, Agent]) -> Parse | None:
        agent = agents.get(address)
        return self._parser(agent.profile.output_type) if agent else self._parsers.get(address)

    def _parser(self, name: Any) -> Parse | None:
        """None where the class is not loaded, as under the command line."""
        if name is None:
            return None
        try:
            return shape_of(
                self._kinds.get(str(name)) or self._kinds.setdefault(str(name), classes.find(name["class"]))
            )[1]
        except (LookupError, RefusedError):
            return None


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
            return (
                adapter.validate_json(orjson.dumps(value))
                if mirror == kind
                else cattrs.structure(value, kind)
            )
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
