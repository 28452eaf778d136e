"""Tool names and schemas in forms that every vendor accepts."""

import hashlib
import re
from typing import Any

from conjure.effects.tools.flat_schema import all_fields, own_fields
from conjure.interpreters.config.families import is_gemini
from conjure.kernel.models import ModelInfo, ToolSchema
from conjure.support.steps import TooCostly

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
        properties, required = all_fields(schema)
    except TooCostly:
        properties, required = own_fields(schema)
    dropped = {*BANNED_AT_ROOT, "required"}
    kept = {key: value for key, value in schema.items() if key not in dropped}
    return kept | {"type": "object", "properties": properties} | ({"required": required} if required else {})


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
