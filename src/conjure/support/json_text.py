"""The JSON in a model's text, read exactly or not at all."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

from conjure.support.errors import RefusedError
from conjure.support.values import TOO_COSTLY, UsualBounds, admit, clip, mismatch, repair

_OPENING = re.compile(r"""\{\s*(?:["'}]|\w+\s*:|\Z)|\[\s*(?:[\[\]{"\d-]|true|false|null)|```\w*\s""")
_PIECE = re.compile(r'"(?:[^"\\]|\\.)*+"?|[{}\[\]]', re.DOTALL)
# A string with stray quotes counts too, so that a draft before it is not taken. It ends at the next fence.
_FENCED_SCALAR = re.compile(
    r'\s*+("(?:[^"\\\n]|\\.)*+"|"(?:(?!```).)*"|-?\d[\d.eE+-]*|true|false|null)\s*+```'
)
_LAST_LINE = re.compile(r"^ *(-?\d[\d.eE+-]*|true|false|null)\s*\Z", re.MULTILINE)
_ALSO_PROSE = re.compile(r"\[\d*\]|\{\}")  # such as a footnote's mark
_OPENERS = {"object": "{", "array": "["}


class Inexact(ValueError):
    """It is JSON, but to hold it would change it."""


def exact_float(written: str) -> float:
    value = float(written)
    with suppress(InvalidOperation):  # an exponent too large even for Decimal
        if len(written) <= 400 and Decimal(written) in (Decimal(repr(value)), Decimal(f"{value:.17g}")):
            return value
    raise Inexact(f"the number {clip(written, 40)} cannot be held exactly. Round it, or send it as text")


def _members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if members.setdefault(key, value) != value:
            raise Inexact(f"the key {clip(ascii(key), 40)} has two values")
    return members


def _whole(text: str) -> str:
    if repair(text) != text:
        raise Inexact("a text holds half of a surrogate pair, which no file can store")
    return text


def exact_json(text: str, *, strict: bool = True) -> Any:
    """Raises ValueError if it is not JSON, and Inexact if a part would be rounded, dropped or replaced.

    Unless it is `strict`, a string may hold a bare line break. Models write them, and the meaning is plain.
    """
    try:
        value = json.loads(text, parse_float=exact_float, object_pairs_hook=_members, strict=strict)
        return admit(value, UsualBounds(), _whole, "it")
    except RefusedError as refusal:
        raise Inexact(str(refusal).rstrip(".")) from None
    except RecursionError:
        raise Inexact("it is nested too deeply") from None


def json_spans(text: str) -> Iterator[tuple[int, int]]:
    """Each outermost object, array or fenced scalar. One that is never closed runs to the end."""
    position = 0
    while opening := _OPENING.search(text, position):
        start, position = opening.span()
        if text[start] == "`":
            if scalar := _FENCED_SCALAR.match(text, position):
                yield scalar.span(1)
                position = scalar.end()
            continue
        depth, position = 0, len(text)
        for piece in _PIECE.finditer(text, start):
            depth += (piece[0] in ("{", "[")) - (piece[0] in ("}", "]"))
            if not depth:
                position = piece.end()
                break
        yield start, position


def final_value(text: str, kind: Any = None) -> Any:
    """The whole text as JSON, or else the last value in it of this JSON Schema `type`, or ValueError.

    An earlier value is a draft, and is never taken, even when the last is broken or may be only a remark.
    """
    try:
        return exact_json(text)
    except json.JSONDecodeError as error:
        spans = list(json_spans(text))
        if spans and (bare := _LAST_LINE.search(text, spans[-1][1])):
            spans.append(bare.span(1))
        opener = _OPENERS.get(kind, "") if isinstance(kind, str) else ""
        if not (spans := [span for span in spans if text.startswith(opener, span[0])] or spans):
            raise error
    start, end = spans[-1]
    value, has_rival = exact_json(text[start:end], strict=False), len({text[a:b] for a, b in spans}) > 1
    if not _is_meant(text[:start], text[start:end], text[end:], has_rival=has_rival):
        raise ValueError("the text around it leaves unclear which value is meant")
    return value


def _is_meant(before: str, value: str, after: str, *, has_rival: bool) -> bool:
    lead, rest = before.rpartition("\n")[2].strip(" *"), after.partition("\n")[0]
    begins_line = not lead or lead.startswith("```")
    if _ALSO_PROSE.fullmatch(value):
        return begins_line and not rest.strip(" `*.\r")
    if not value.startswith(("{", "[")):  # a word of the prose that follows could be its correction
        return not after.strip(" `\r\n")
    ends_reply = value.startswith("{") and not after.strip(" `*.\r\n")
    return not has_rival or begins_line or lead.rstrip("` ").endswith(":") or ends_reply


def object_in(answer: Any) -> Any:
    """The final JSON object in a text, or the answer as it is."""
    try:
        return final_value(answer, "object") if isinstance(answer, str) else answer
    except ValueError:
        return answer


def conform(answer: Any, schema: dict[str, Any] | None) -> tuple[Any, str | None]:
    """The value that an answer stands for under a schema, or what is wrong with it."""
    if schema is None:
        return answer, None
    problem = None
    if isinstance(answer, str):
        try:
            value = final_value(answer, schema.get("type"))
            if (problem := mismatch(value, schema)) is None and _stands_alone(value, answer):
                return value, None
        except ValueError as error:
            problem = str(error) if isinstance(error, Inexact) else f"it is not valid JSON ({error})"
    as_it_is = mismatch(answer, schema)
    if as_it_is is None:
        return answer, None
    return None, as_it_is if as_it_is.startswith(TOO_COSTLY) else problem or as_it_is


def _stands_alone(value: Any, text: str) -> bool:
    """A quoted string in the midst of prose is part of that prose."""
    return not isinstance(value, str) or text.lstrip().startswith(('"', "`"))
