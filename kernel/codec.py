"""The kernel's values as JSON. Decoding is strict: nothing is coerced."""

from collections.abc import Callable
from functools import cache
from types import NoneType, UnionType
from typing import Any

import attrs
from cattrs import Converter
from cattrs.fns import identity
from cattrs.gen import make_dict_structure_fn

from conjure.kernel.commands import COMMANDS, Command
from conjure.kernel.events import EVENTS, Event

Json = dict[str, Any]


def _exactly(*kinds: type) -> Callable[[Any, Any], Any]:
    def check(value: Any, _: Any) -> Any:
        if type(value) not in kinds:
            raise TypeError(f"expected {kinds[0].__name__}, found {type(value).__name__}")
        return value

    return check


def _is_json(kind: Any) -> bool:
    """Values of this type need no converting."""
    plain = (Any, str, int, bool, NoneType)
    return kind is Any or (isinstance(kind, UnionType) and all(arg in plain for arg in kind.__args__))


def new_converter() -> Converter:
    made = Converter(omit_if_default=True, detailed_validation=False)
    for kinds in ((str,), (bool,), (int,), (float, int)):
        made.register_structure_hook(kinds[0], _exactly(*kinds))
    made.register_unstructure_hook_func(_is_json, identity)
    made.register_structure_hook_func(
        lambda kind: kind is Command, lambda data, _: from_json(data, COMMANDS[data["do"]])
    )
    made.register_structure_hook_factory(
        lambda kind: attrs.has(kind) and kind is not Command,
        lambda kind: make_dict_structure_fn(kind, made),
    )
    return made


converter = cache(new_converter)


@cache
def _reader(kind: type) -> Callable[[Any, Any], Any]:
    return converter().get_structure_hook(kind)


@cache
def _writer(kind: type) -> Callable[[Any], Json]:
    return converter().get_unstructure_hook(kind)


def to_json(record: Any) -> Json:
    """Any of the kernel's attrs values, with fields at their defaults left out. Bodies are not copied."""
    return _writer(type(record))(record)  # type: ignore[arg-type]


def from_json(data: Json, kind: type) -> Any:
    return _reader(kind)(data, kind)


def encode_event(event: Event) -> Json:
    return {"seq": event.seq, "ts": event.ts, "type": event.wire, **to_json(event)}


def decode_event(line: Json) -> Event:
    kind: Any = EVENTS[line["type"]]
    event: Event = _reader(kind)(line, kind)
    return event
