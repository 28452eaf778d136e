"""Checks a file against its declared keys, and words the first mistake with its line and what to do."""

from collections.abc import Iterator, Mapping
from typing import Any

from conjure.interpreters.config.model import Where, located
from conjure.interpreters.config.source import Node
from conjure.interpreters.config.spelling import fold, quoted, spelt, suggest
from conjure.support.errors import ConfigError

Schema = Mapping[str, Any]

_WRONG_FORM = "this has the wrong form. {description} Write it like {example}"
# By pydantic's type of error. A text of the wrong form is not repeated, as it is often a misplaced key.
_MESSAGES = {
    "value_error": "{error}",
    "string_pattern_mismatch": _WRONG_FORM,
    "string_too_short": "this cannot be empty.",
    "too_short": "this list cannot be empty.",
    "list_type": "this takes a list: [a, b], or one item per line after '- '.",
    "dict_type": "this takes keys and values, such as `{first_key}: ...`, with that space.",
    "bool_type": "{value} is not known. Write true or false.",
    "literal_error": "{value} is not known. {suggestion}",
    "int_from_float": "{value} is not a whole number.",
    **dict.fromkeys(
        ("greater_than_equal", "less_than_equal", "finite_number", "int_parsing_size"),
        "{value} is out of range. Give a number from {minimum:,} to {maximum:,}.",
    ),
}


class Document:
    """One file's values in canonical form, with the line of each for the checks that come later."""

    def __init__(
        self,
        file: str,
        node: Node,
        kind: Any,
        *,
        skip_unknown: bool = False,
        lines: Mapping[Where, int | None] | None = None,
    ) -> None:
        """`lines` are for values that were read from the file earlier."""
        from pydantic_core import ValidationError

        from conjure.interpreters.config.schema import json_schema, validator

        self.file = file
        mistakes = []
        try:
            self.data = validator(kind).validate_python(node, extra="ignore" if skip_unknown else None)
        except ValidationError as failure:
            mistakes = failure.errors()
        self._nodes = dict(node.walk())
        self.lines = {where: (lines or {}).get(where, found.line) for where, found in self._nodes.items()}
        if mistakes:
            self._schema = json_schema(kind)
            # Of a union's options, the last explains best.
            raise self._explain(min(reversed(mistakes), key=self._rank))

    def error(self, where: Where, message: str) -> ConfigError:
        return located(self.file, self.lines, where, message)

    def _rank(self, mistake: Mapping[str, Any]) -> tuple[int, int]:
        """A key is missing if it is misspelt, and a list is too short if its items are wrong."""
        lateness = {"missing": 1, "too_short": 2}.get(mistake["type"], 0)
        return lateness, self.lines.get(self._find(mistake["loc"])[0]) or 0

    def _find(self, location: Where) -> tuple[Where, Schema]:
        """The keys in one of pydantic's locations, and the schema that applies there."""
        where: Where = ()
        schema: Schema = self._schema
        for part in location:
            if "anyOf" in schema:
                schema = schema["anyOf"][int(part)]
            else:
                others = schema.get("items") or schema.get("additionalProperties") or {}
                where, schema = (*where, part), schema.get("properties", {}).get(part, others)
        return where, schema

    def _explain(self, mistake: Mapping[str, Any]) -> ConfigError:
        kind, (where, schema) = mistake["type"], self._find(mistake["loc"])
        description = schema.get("description", "")
        if kind == "missing":
            return self.error(where[:-1], f"add {where[-1]!r}: {description[0].lower()}{description[1:]}")
        if kind == "extra_forbidden":
            return located(self.file, {(): self.lines[where]}, where[:-1], self._unknown(where))
        if kind == "string_pattern_mismatch" and where[-1] == "[key]":
            return self.error(where[:-1], "a name holds only letters, digits, '.', '-' and single '_'.")
        text = self._nodes.get(where, Node(None)).text or ""
        facts = {"minimum": float("-inf"), "maximum": float("inf"), **schema, **mistake.get("ctx", {})}
        facts |= {
            "value": quoted(text),
            "suggestion": suggest(text, schema.get("enum", ())),
            "example": schema.get("examples", [schema.get("pattern")])[0],
            "first_key": next(iter(schema.get("required", schema.get("properties", ()))), "name"),
        }
        message = _WRONG_FORM if kind == "dict_type" and "examples" in schema else _MESSAGES.get(kind)
        return self.error(where, message.format_map(facts) if message else mistake["msg"])

    def _unknown(self, where: Where) -> str:
        key, known = str(where[-1]), self._find(where[:-1])[1]["properties"]
        if twin := spelt(key, known):
            line = self.lines[*where[:-1], twin]
            return f"{twin!r} is already set{f' on line {line}' if line else ''}. Keep one."
        if ":" in key:
            advice = "Put a space after the ':'."
        elif self._nodes[where].value is None and " " in key:
            advice = "Inside { }, a comma ends a value. Put a text that has commas in quotes."
        elif key.isdigit():
            advice = "Inside { }, a comma ends a value. Write numbers without commas."
        elif homes := [home for home, name in _homes(self._schema, "") if name == fold(key)]:
            advice = f"It belongs {' or '.join(homes[:3])}. Check its indent."
        elif fold(key) == "apikey":
            advice = "Keep keys out of here: name a variable in api_key_env, and run `conjure config set`."
        elif fold(key) in ("prompt", "systemprompt", "instructions") and "role_prompt" in known:
            advice = "Did you mean 'role_prompt'?"
        else:
            advice = suggest(key, known)
        return f"unknown key {quoted(key)}. {advice}"


def _homes(schema: Schema, path: str) -> Iterator[tuple[str, str]]:
    for key, child in schema.get("properties", {}).items():
        yield (f"under {path[1:]}" if path else "at the top level"), fold(key)
        yield from _homes(child, f"{path}.{key}")
    if isinstance(values := schema.get("additionalProperties"), dict):
        yield from _homes(values, f"{path}.NAME")
    if "items" in schema:
        yield from _homes(schema["items"], path)
