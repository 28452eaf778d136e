"""Tool names and schemas in forms that every vendor accepts."""

import hashlib
import json
import re
from typing import Any

from conjure.interpreters.config.families import is_gemini
from conjure.kernel.models import ModelInfo, ToolSchema
from conjure.kernel.steps import Steps, TooCostly

LEGAL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
BANNED_AT_ROOT = ("allOf", "anyOf", "oneOf", "not", "enum", "const", "if", "then", "else", "$ref", "$schema")
STRICT_KEYWORDS = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "items",
    "enum",
    "description",
    "title",
}
MAX_NESTING = 8
MAX_STEPS = 200_000  # a few references can stand for billions of branches
BOUNDS = ("minimum", "exclusiveMinimum", "minItems")
MAX_TYPED_DEPTH = 32
TYPES = {bool: "boolean", int: "integer", float: "number"}


def alias(name: str) -> str:
    """Depends on the name alone, so it stays the same as other tools come and go."""
    if LEGAL_NAME.fullmatch(name):
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return f"{re.sub(r'[^a-zA-Z0-9_-]', '_', name)[:55]}_{digest}"


def parameters(tool: ToolSchema, model: ModelInfo) -> dict[str, Any]:
    """Our own tools are typed throughout, for every vendor. A toolkit's are changed only for Gemini."""
    schema, for_gemini = _plain_object(tool.parameters), is_gemini(model.model)
    if "__" in tool.name and not for_gemini:
        return schema
    return schema | {"properties": {name: _typed(p, for_gemini) for name, p in schema["properties"].items()}}


def _typed(schema: Any, for_gemini: bool, depth: int = 0) -> Any:
    """A value of any type is asked for as text. So, of Gemini, is an object that names no properties."""
    schema = dict(schema) if isinstance(schema, dict) else {}
    if depth > MAX_TYPED_DEPTH or "$ref" in schema:
        return schema
    if not for_gemini:  # only our own come here, whose bounds are obvious and are checked all the same
        schema = {key: value for key, value in schema.items() if key not in BOUNDS}
    if isinstance(kinds := schema.get("type"), list):
        schema["type"] = next((kind for kind in kinds if kind != "null"), "string")
    if choices := [key for key in ("anyOf", "oneOf", "allOf") if key in schema]:
        return schema | {key: [_typed(one, for_gemini, depth + 1) for one in schema[key]] for key in choices}
    sample = next(iter(schema.get("enum") or [schema.get("const", "")]))
    implied = (
        "object" if "properties" in schema else "array" if "items" in schema else TYPES.get(type(sample))
    )
    kind = schema.setdefault("type", implied or "string")
    if kind == "array":
        schema["items"] = _typed(schema.get("items"), for_gemini, depth + 1)
    elif kind == "object" and schema.get("properties"):
        schema["properties"] = {k: _typed(v, for_gemini, depth + 1) for k, v in schema["properties"].items()}
    elif kind == "object" and for_gemini:
        return {"type": "string", "description": f"{schema.get('description', 'An object')} (as JSON text)"}
    return schema


def _plain_object(schema: dict[str, Any]) -> dict[str, Any]:
    """A plain object at the root. It may accept more than the original, which the tool still checks."""
    if schema.get("type") == "object" and "properties" in schema and schema.keys().isdisjoint(BANNED_AT_ROOT):
        return schema
    try:
        properties, required = _fields(schema, schema, MAX_NESTING, Steps(MAX_STEPS))
    except TooCostly:
        properties, required = schema.get("properties") or {}, schema.get("required") or []
    dropped = {*BANNED_AT_ROOT, "required"}
    kept = {key: value for key, value in schema.items() if key not in dropped}
    return kept | {"type": "object", "properties": properties} | ({"required": required} if required else {})


def _fields(schema: Any, root: dict[str, Any], depth: int, steps: Steps) -> tuple[dict[str, Any], list[str]]:
    steps.spend(2)
    if not isinstance(schema, dict) or depth == 0:
        return {}, []
    properties, required = dict(schema.get("properties") or {}), list(schema.get("required") or ())
    steps.spend((len(json.dumps(properties)) + len(str(schema.get("$ref")))) // 50 + len(required))
    for part in [_referenced(schema, root), *schema.get("allOf", ())]:
        more, needed = _fields(part, root, depth - 1, steps)
        steps.spend((len(properties) + len(required)) // 10)
        properties, required = more | properties, required + needed
    branches = [
        _fields(part, root, depth - 1, steps) for part in [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    ]
    for name in dict.fromkeys(name for more, _ in branches for name in more):
        steps.spend(1 + len(branches) // 10)
        shapes = [more[name] for more, _ in branches if name in more]
        properties.setdefault(name, shapes[0] if all(s == shapes[0] for s in shapes) else {"anyOf": shapes})
    if branches:
        common = set(branches[0][1]).intersection(*(needed for _, needed in branches))
        required += [name for name in branches[0][1] if name in common]
    return properties, list(dict.fromkeys(required))


def _referenced(schema: dict[str, Any], root: dict[str, Any]) -> Any:
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    target: Any = root
    for step in reference[2:].split("/"):
        target = target.get(step) if isinstance(target, dict) else None
    return target


def is_strict(schema: Any) -> bool:
    """Whether the vendors' constrained decoding takes this schema as it is."""
    if not isinstance(schema, dict) or "type" not in schema or not schema.keys() <= STRICT_KEYWORDS:
        return False
    if schema["type"] == "array":
        return is_strict(schema.get("items"))
    if schema["type"] == "object":
        properties = schema.get("properties", {})
        closed = schema.get("additionalProperties") is False
        complete = set(schema.get("required", ())) == set(properties)
        return closed and complete and all(map(is_strict, properties.values()))
    return isinstance(schema["type"], str)
