"""An object's fields, gathered from its schema's references and unions, as vendors want them at the root."""

import json
from typing import Any

from conjure.support.steps import Steps

MAX_DEPTH = 8
Fields = tuple[dict[str, Any], list[str]]  # the properties, and which are required


def referenced(reference: Any, root: dict[str, Any]) -> Any:
    """The part of `root` that a pointer leads to, if that is a schema. Nothing is fetched."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    from referencing import Registry, Specification  # slow to import, and most schemas have no reference
    from referencing.exceptions import Unresolvable

    resolver = Registry[Any]().resolver_with_root(Specification.OPAQUE.create_resource(root))
    try:
        target = resolver.lookup(reference).contents
    except (Unresolvable, TypeError, ValueError):  # the last two from a pointer into a number or a list
        return None
    return target if isinstance(target, dict | bool) else None


def own_fields(schema: dict[str, Any]) -> Fields:
    properties = dict(schema["properties"]) if isinstance(schema.get("properties"), dict) else {}
    required = (name for name in _items(schema, "required") if isinstance(name, str))
    return properties, list(dict.fromkeys(required))


def all_fields(schema: dict[str, Any]) -> Fields:
    """Raises `TooCostly`, since a few references can stand for billions of branches."""
    return _gather(schema, schema, MAX_DEPTH, Steps(20_000 + 2 * len(json.dumps(schema))))


def _gather(part: Any, root: dict[str, Any], depth: int, steps: Steps) -> Fields:
    steps.spend(2)
    if not isinstance(part, dict) or depth == 0:
        return {}, []
    properties, required = own_fields(part)
    steps.spend(len(properties) + len(_items(part, "required")) + len(str(part.get("$ref", ""))))
    for member in [referenced(part.get("$ref"), root), *_items(part, "allOf")]:
        more, also = _gather(member, root, depth - 1, steps)
        properties, required = more | properties, required + also
        steps.spend((len(properties) + len(required)) // 10)
    for union in ("anyOf", "oneOf"):
        if branches := [_gather(member, root, depth - 1, steps) for member in _items(part, union)]:
            more, also = _either(branches, steps)
            properties |= {name: form for name, form in more.items() if name not in properties}
            required += also
    return properties, list(dict.fromkeys(required))


def _either(branches: list[Fields], steps: Steps) -> Fields:
    """A property takes any form that a branch gives it, and is required only if all require it."""
    forms: dict[str, dict[str, Any]] = {}
    for properties, _ in branches:
        for name, form in properties.items():
            written = json.dumps(form)
            steps.spend(3 + len(written) // 10)
            forms.setdefault(name, {})[written] = form
    merged = {}
    for name, known in forms.items():
        first, *others = known.values()
        merged[name] = {"anyOf": [first, *others]} if others else first
    common = set(branches[0][1]).intersection(*(required for _, required in branches))
    return merged, [name for name in branches[0][1] if name in common]


def _items(part: dict[str, Any], key: str) -> list[Any]:
    value = part.get(key)
    return value if isinstance(value, list) else []
