"""Names and schemas that every provider accepts, out of whatever a toolkit declares."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from conjure.effects.tools.flat_schema import all_fields, own_fields, referenced
from conjure.support.steps import TooCostly
from conjure.support.values import schema_problem

MAX_NAME = 64
MAX_NESTING = 100  # of a schema as JSON; the log holds little more
TOO_COMPLEX = "Its schema is too complex to show in full. The tool checks its arguments itself."
KEPT_AT_ROOT = ("$defs", "definitions", "additionalProperties", "patternProperties")


def aliases(toolkit: str, names: Iterable[str]) -> dict[str, str]:
    """`toolkit__tool` to the tool's own name. An alias does not depend on the order of the list."""
    plain = {name: f"{toolkit}__{re.sub(r'[^A-Za-z0-9_-]', '_', name)}" for name in names}
    uses = Counter(plain.values())
    result = {}
    for name, alias in plain.items():
        if len(alias) > MAX_NAME or (uses[alias] > 1 and alias != f"{toolkit}__{name}"):
            digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
            alias = f"{alias[: MAX_NAME - 9]}_{digest}"
        result[alias] = name
    return result


def adapt(schema: Any) -> dict[str, Any]:
    """A plain object schema that accepts at least what `schema` does. The tool checks the rest itself."""
    root = schema if isinstance(schema, dict) else {}
    if _is_deeper(root, MAX_NESTING):
        return {"type": "object", "properties": {}, "description": TOO_COMPLEX}
    note = {}
    try:
        properties, required = all_fields(root)
    except TooCostly:
        (properties, required), note = own_fields(root), {"description": TOO_COMPLEX}
    adapted: dict[str, Any] = {"type": "object", "properties": properties, **note}
    adapted |= {key: root[key] for key in KEPT_AT_ROOT if key in root}
    if required:
        adapted["required"] = required
    adapted = dict(_without_dangling(adapted, adapted))
    adapted["properties"] = {
        name: part
        if isinstance(part, dict) and _valid(part)
        else {"description": f"Follows this schema: {json.dumps(part)}"}
        for name, part in adapted["properties"].items()
    }
    if not _valid(adapted):
        adapted = {key: value for key, value in adapted.items() if key not in KEPT_AT_ROOT}
        adapted = dict(_without_dangling(adapted, adapted))
    return adapted


def _is_deeper(value: Any, room: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    members = value.values() if isinstance(value, dict) else value
    return room == 0 or any(_is_deeper(member, room - 1) for member in members)


def _without_dangling(value: Any, root: dict[str, Any]) -> Any:
    """Drops references that lead nowhere, or to a URL, which a validator would try to fetch."""
    if isinstance(value, list):
        return [_without_dangling(item, root) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_dangling(item, root)
        for key, item in value.items()
        if not (key in ("$ref", "$dynamicRef", "$id") and isinstance(item, str))
        or (key == "$ref" and referenced(item, root) is not None)
    }


def _valid(schema: Any) -> bool:
    """By the newest draft, whichever one its own `$schema` names."""
    return schema_problem({"not": schema}) is None
