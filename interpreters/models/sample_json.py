"""A small value that fits a JSON Schema, for the offline stand-in. It makes no attempt at `pattern`."""

import math
from typing import Any

from conjure.support.steps import Steps, TooCostly

MAX_DEPTH = 12
MAX_LENGTH = 10_000
MAX_STEPS = 500_000
FULL_DEPTH = 4  # below this only what is required, so that a recursive schema ends
FORMATS = {
    "date-time": "2000-01-01T00:00:00Z",
    "date": "2000-01-01",
    "time": "00:00:00Z",
    "email": "offline@example.com",
    "uri": "https://example.com/",
    "uuid": "00000000-0000-4000-8000-000000000000",
}


def instance(root: dict[str, Any], text: str) -> Any:
    """If the smallest such value is vast, it is just `text`, which the schema's check then refuses."""
    steps = Steps(MAX_STEPS)

    def build(schema: Any, depth: int, nth: int = 0) -> Any:
        value = fitting(schema, depth, nth)
        steps.spend(2 + len(repr(value)) // 20)
        return value

    def fitting(schema: Any, depth: int, nth: int) -> Any:
        if not isinstance(schema, dict) or depth > MAX_DEPTH:
            return text
        schema = _flattened(schema, root, steps, last=depth > FULL_DEPTH)
        if "const" in schema:
            return schema["const"]
        if choices := schema.get("enum"):
            return choices[nth % len(choices)]
        kind = schema.get("type") or (
            "object" if "properties" in schema else "array" if "items" in schema else "string"
        )
        match kind[0] if isinstance(kind, list) else kind:
            case "object":
                fields = schema.get("properties", {})
                names = [*(fields if depth < FULL_DEPTH else ()), *schema.get("required", ())]
                return {
                    name: build(fields.get(name, schema.get("additionalProperties")), depth + 1, nth)
                    for name in names
                }
            case "array":
                fixed = schema.get("prefixItems", [])
                wanted = max(schema.get("minItems", 0), len(fixed), int(depth < FULL_DEPTH))
                size = min(wanted, schema.get("maxItems", wanted), MAX_LENGTH)
                return [
                    build(fixed[n] if n < len(fixed) else schema.get("items"), depth + 1, n)
                    for n in range(size)
                ]
            case "integer" | "number":
                return _number(schema, nth)
            case "boolean":
                return nth % 2 == 0
            case "null":
                return None
        words = FORMATS.get(schema.get("format", "")) or (f"{nth + 1} {text}" if nth else text)
        return words.ljust(min(schema.get("minLength", 0), MAX_LENGTH), ".")[: schema.get("maxLength")]

    try:
        return build(root, 0)
    except TooCostly:
        return text


def _flattened(
    schema: dict[str, Any], root: dict[str, Any], steps: Steps, *, last: bool, depth: int = 0
) -> dict[str, Any]:
    """Folds in `$ref`, `allOf` and one alternative: when deep the last, which tends to be a leaf."""
    parts = list(schema.get("allOf", ()))
    if alternatives := schema.get("anyOf") or schema.get("oneOf"):
        parts.append(alternatives[-1 if last else 0])
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for step in reference.split("/")[1:]:
            target = target.get(step, {}) if isinstance(target, dict) else {}
        parts.append(target)
    steps.spend(2 + len(parts) + len(str(reference)) // 10)
    for part in parts:
        if isinstance(part, dict) and depth < MAX_DEPTH:
            part = _flattened(part, root, steps, last=last, depth=depth + 1)
            joined = {
                "properties": part.get("properties", {}) | schema.get("properties", {}),
                "required": [*part.get("required", ()), *schema.get("required", ())],
            }
            schema = part | schema | {key: value for key, value in joined.items() if value}
            steps.spend(sum(map(len, (schema, *joined.values()))) // 10)
    return schema


def _number(schema: dict[str, Any], nth: int) -> float:
    low, above = schema.get("minimum", -math.inf), schema.get("exclusiveMinimum", -math.inf)
    high, below = schema.get("maximum", math.inf), schema.get("exclusiveMaximum", math.inf)
    floor, ceiling, step = max(low, above), min(high, below), schema.get("multipleOf", 1)
    start = math.floor(min(max(1, floor), ceiling) / step)
    for steps in (start + nth, start, start + 1, start - 1):
        if low <= (value := steps * step) <= high and above < value < below:
            return value  # type: ignore[no-any-return]
    return (floor + ceiling) / 2  # type: ignore[no-any-return]
