"""A batch's command as the log holds it, beside the events that it caused."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import attrs

from conjure.kernel.codec import Json, converter, from_json
from conjure.kernel.commands import COMMANDS, Command
from conjure.kernel.events import EVENTS, Event

SHARED_FROM = 24  # characters; a shorter text is cheaper to repeat than to refer to


@cache
def _fields(kind: type) -> tuple[tuple[str, Any], ...]:
    return tuple((f.name, f.default) for f in attrs.fields(kind) if f.name not in ("seq", "ts"))


@cache
def _in_common(command: type, event: type) -> tuple[str, ...]:
    required = [
        {name for name, default in _fields(kind) if default is attrs.NOTHING} for kind in (command, event)
    ]
    return tuple(sorted(required[0] & required[1]))


def _is_bulky(value: Any) -> bool:
    kind = type(value)
    return len(value) >= SHARED_FROM if kind is str else value is not None and kind not in (int, float, bool)


def encode_command(command: Command, events: Sequence[Event] = ()) -> Json:
    """What its events hold is not stored again.

    A required field that equals the first event's field of the same name is left out. Any other bulky value
    that an event holds is named under `same`.
    """
    same: dict[str, str] = {}
    data = _encode(command, events, same, "")
    for name in _in_common(type(command), type(events[0])) if events else ():  # type: ignore[arg-type]
        if getattr(command, name) == getattr(events[0], name):
            data.pop(name, None)
            same.pop(name, None)
    if same:
        data["same"] = same
    return data


def _encode(record: Any, events: Sequence[Event], same: dict[str, str], path: str) -> Json:
    data: Json = {"do": record.wire} if isinstance(record, Command) else {}
    for name, default in _fields(type(record)):  # type: ignore[arg-type]
        value = getattr(record, name)
        if value is default or (type(value) is str and value == default):
            continue
        if not _is_bulky(value):
            data[name] = value
        elif name in ("action", "spec") and attrs.has(type(value)):
            data[name] = _encode(value, events, same, f"{path}{name}.")
        elif value and (place := _find(value, events)):
            same[path + name] = place
        else:
            data[name] = dict(value) if isinstance(value, Mapping) else converter().unstructure(value)
    return data


def _find(value: Any, events: Sequence[Event]) -> str | None:
    for index, event in enumerate(events):
        for name, default in _fields(type(event)):  # type: ignore[arg-type]
            held = getattr(event, name)
            if held is value and held != default:
                return f"{index}.{name}"
            if name == "outcome" and type(value) is str:
                for key in ("text", "error"):
                    if held.get(key) is value:
                        return f"{index}.outcome.{key}"
    return None


def decode_command(data: Json, lines: Sequence[Json] = ()) -> Command:
    """`lines` are the encoded events of its batch."""
    if lines:
        shared = _in_common(COMMANDS[data["do"]], EVENTS[lines[0]["type"]])  # type: ignore[arg-type]
        data = {name: lines[0][name] for name in shared} | data
    for path, place in data.get("same", {}).items():
        index, *names = place.split(".")
        value: Any = lines[int(index)]
        for name in names:
            value = value[name]
        data = _with(data, path.split("."), value)
    command: Command = from_json(data, COMMANDS[data["do"]])
    return command


def _with(data: Json, path: list[str], value: Any) -> Json:
    return {**data, path[0]: _with(data[path[0]], path[1:], value) if path[1:] else value}
