"""From the declared keys to pydantic's schema, which checks a file and gives the JSON Schema for editors.

It is built on pydantic's core, which loads in a fraction of the time that its models take.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from attrs import NOTHING, fields, has
from pydantic_core import SchemaValidator, to_jsonable_python
from pydantic_core import core_schema as core

from conjure.interpreters.config import reading
from conjure.interpreters.config.forms import Form, Inline
from conjure.interpreters.config.model import Config
from conjure.interpreters.config.source import Node


@cache
def validator(kind: Any) -> SchemaValidator:
    return SchemaValidator(_schema(kind))


def json_schema(kind: Any) -> dict[str, Any]:
    from pydantic.json_schema import GenerateJsonSchema

    class Untitled(GenerateJsonSchema):
        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

    return Untitled().generate(_schema(kind))


def published() -> dict[str, Any]:
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, "title": "conjure.yaml", **json_schema(Config)}


def _unwrapped(kind: Any) -> tuple[Any, dict[str, Any]]:
    """The type as it is written in a file, and its keywords. The outermost annotation wins."""
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType) and args[1:] == (NoneType,):
        return _unwrapped(args[0])
    if origin is not Annotated:
        return kind, {}
    kind, keywords = _unwrapped(args[0])
    for note in args[1:]:
        form = Form(description=note) if isinstance(note, str) else note
        kind, keywords = form.written or kind, keywords | form.keywords
    return kind, keywords


def _keys(section: type) -> Iterator[tuple[str, core.TypedDictField]]:
    for key in fields(section):
        kind, keywords = _unwrapped(key.type)
        if any(isinstance(note, Inline) for note in get_args(key.type)):
            yield from _keys(kind)
        elif "description" in keywords:
            schema = _schema(key.type, key.default)
            yield key.name, core.typed_dict_field(schema, required=key.default is NOTHING)


def _schema(declared: Any, default: Any = None) -> core.CoreSchema:
    kind, keywords = _unwrapped(declared)
    if isinstance(default, str | int | float | tuple):
        keywords["default"] = default
    read, schema = _steps(kind, keywords)
    shown = {"pydantic_js_updates": to_jsonable_python(keywords)}
    return core.no_info_before_validator_function(read, schema, metadata=shown)


def _steps(kind: Any, keywords: Mapping[str, Any]) -> tuple[Callable[[Node], Any], core.CoreSchema]:
    """How a value is read from its node, and what it must then pass."""
    origin, args, rule = get_origin(kind), get_args(kind), keywords.get
    if origin in (Union, UnionType):
        options = [(_schema(option), str(n)) for n, option in enumerate(args)]
        return (lambda node: node), core.union_schema([*options], mode="left_to_right")
    if has(kind):
        keys = dict(_keys(kind))
        return partial(reading.section, keys), core.typed_dict_schema(keys, extra_behavior="forbid")
    if origin in (dict, Mapping):
        # A bare pattern would be published as patternProperties, which lets other names pass.
        names = core.chain_schema([core.str_schema(), _text(rule("propertyNames", {}))])
        return reading.mapping, core.dict_schema(names, _schema(args[1]))
    if origin is tuple:
        items = core.list_schema(_schema(args[0]), min_length=rule("minItems"))
        return reading.names if rule("format") == "names" else reading.items, items
    if "enum" in keywords:
        return partial(reading.choice, keywords["enum"]), core.literal_schema(list(keywords["enum"]))
    if kind is bool:
        return reading.flag, core.bool_schema(strict=True)
    if kind in (int, float):
        number = core.int_schema if kind is int else core.float_schema
        bounded = number(ge=rule("minimum"), le=rule("maximum"))
        return reading.usd if rule("format") == "usd" else reading.number, bounded
    if rule("format") == "quoted":
        return reading.quoted_text, _text(keywords)
    if kind is str:
        return reading.word if rule("pattern") or rule("minLength") else reading.text, _text(keywords)
    return Node.plain, core.any_schema()


def _text(keywords: Mapping[str, Any]) -> core.CoreSchema:
    rule = keywords.get
    return core.str_schema(pattern=rule("pattern"), min_length=rule("minLength"), regex_engine="python-re")
