"""The reasoning and tool calls that are left in a reply's text when its server does not take them out."""

import json
import re
from collections.abc import Collection
from itertools import pairwise

from conjure.support.json_text import exact_float, json_spans

HOW_TO_CALL = (
    "It held a tool call written as text, which runs nothing. Make a real call to the tool, with valid JSON "
    "arguments and no other text. JSON that you only mean to show goes in a block fenced as ```example."
)
_CALL_NAME = re.compile(r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"(?:name|tool)"\s*:\s*"([^"]+)"')
_WRAPPING = re.compile(r"</?tool_calls?>|```\w*|\[TOOL_CALLS\]|<\|python_tag\|>|[\s,;]+")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_THEN_ARGUMENTS = re.compile(rf'\s*,\s*"(?:{"|".join(_ARGUMENTS)})"')
_NAME_LAST = re.compile(
    rf'\[?\s*\{{\s*"(?:{"|".join(_ARGUMENTS)})"\s*:.*"name"\s*:\s*"([^"]+)"\s*\}}\s*\]?\Z', re.DOTALL
)
# How chat templates begin a call that is not plain JSON.
_MARKUP = re.compile(
    r"<[\w:]*tool_calls?>|<function[= ]|<invoke |\[TOOL_CALLS\]|<[|｜](?:tool|python_tag)|to=functions\."
)
_QUOTED = re.compile(r"```example\n.*?(?:```|\Z)|(?<!`)`[^`\n]+`(?!`)", re.DOTALL)
_SHOWN = "```example\n"
Written = tuple[str, str]  # a tool's name, and its arguments as JSON


def without_reasoning(text: str) -> str:
    """Some chat templates write the opening tag themselves, so only the closing one comes."""
    before, tag, after = text.partition("</think>")
    if text.lstrip().startswith("<think>"):
        return after.lstrip()
    if not tag or "<think>" in before or before.count("`") % 2 or _is_json(text):
        return text
    is_mentioned = before[-1:] in (*" \"'(",) and not after.startswith("\n")
    return text if is_mentioned else after.lstrip()


def _is_json(text: str) -> bool:
    return list(json_spans(text.strip())) == [(0, len(text.strip()))]


def written_calls(text: str, tools: Collection[str]) -> tuple[str, list[Written]] | None:
    """The text that is left, and the calls that it ended in. None if it tried to make one and failed.

    JSON amid prose may be an example, so without a <tool_call> tag it is never run. Nor is it an answer.
    """
    end, pieces = len(text), list[str]()
    spans = [span for span in json_spans(text) if not text.endswith(_SHOWN, 0, span[0])]
    for (_, after), (start, stop) in reversed(list(pairwise([(0, 0), *spans]))):
        name = _name_in(piece := text[start:stop])
        is_tagged = text[after:start].rstrip().endswith("<tool_call>")
        if _WRAPPING.sub("", text[stop:end]) or not name or not (is_tagged or name in tools):
            break
        end = start
        pieces.append(piece)
    try:
        entries = [
            one for piece in pieces[::-1] for one in _listed(json.loads(piece, parse_float=exact_float))
        ]
        if not entries:
            tried = _has_markup(text, tools) or any(_is_call(text[a:b], tools) for a, b in spans)
            return None if tried else (text, [])
        if any(len(one.keys() - {"type", "id", *_ARGUMENTS}) > 1 for one in entries):
            return text, []  # data that happens to have a tool's name
        calls = [(str(one.get("name", one.get("tool"))), _arguments(one)) for one in entries]
    except (ValueError, AttributeError, RecursionError):
        return None
    prose, tag, _ = text[:end].rpartition("<tool_call>")
    if tag:
        return prose.rstrip(), calls
    return None if _WRAPPING.sub("", text[:end]) else ("", calls)


def _name_in(piece: str) -> str | None:
    found = _CALL_NAME.match(piece, piece.startswith("[")) or _NAME_LAST.match(piece)
    return found and found[1]


def _is_call(piece: str, tools: Collection[str]) -> bool:
    name = _CALL_NAME.match(piece, piece.startswith("["))
    has_arguments = _THEN_ARGUMENTS.match(piece, name.end()) if name else _NAME_LAST.match(piece)
    return bool(has_arguments) and _name_in(piece) in tools


def _has_markup(text: str, tools: Collection[str]) -> bool:
    """Whether a tool's name follows such markup, before any prose does."""
    plain = _QUOTED.sub("", text)
    for mark in _MARKUP.finditer(plain):
        following = re.split(r"[a-z] [a-z]", plain[mark.end() : mark.end() + 160])[0]
        if any(word in tools for word in re.findall(r"[\w-]+", following)):
            return True
    return False


def _listed(value: object) -> list[dict[str, object]]:
    return value if isinstance(value, list) else [value]  # type: ignore[list-item]


def _arguments(entry: dict[str, object]) -> str:
    given = next((entry[key] for key in _ARGUMENTS if key in entry), {})
    return given if isinstance(given, str) else json.dumps(given)
