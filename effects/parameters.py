"""The parts of a built-in tool's schema. Each argument says what it is, so that no model has to guess."""

from typing import Any

from conjure.kernel.models import Effect, ToolSchema

Schema = dict[str, Any]


def tool(
    name: str,
    description: str,
    required: str = "",
    /,
    *,
    idempotent: bool = False,
    effect: Effect = "sends",
    subject: str | None = None,
    **properties: Schema,
) -> ToolSchema:
    parameters = {"type": "object", "properties": properties} | (
        {"required": required.split()} if required else {}
    )
    return ToolSchema(name, description, parameters, idempotent, effect=effect, subject=subject)


def text(description: str) -> Schema:
    return {"type": "string", "description": description}


def texts(description: str) -> Schema:
    return {"type": "array", "items": {"type": "string"}, "description": description}


def flag(description: str) -> Schema:
    return {"type": "boolean", "description": description}


def count(description: str, minimum: int = 1) -> Schema:
    return {"type": "integer", "minimum": minimum, "description": description}


def amount(description: str) -> Schema:
    return {"type": "number", "minimum": 0, "description": description}


def mapping(description: str, **more: Any) -> Schema:
    return {"type": "object", **more, "description": description}


def value(description: str) -> Schema:
    """Any JSON is taken. Vendors are told that it is text, since some reject an argument with no type."""
    return {"description": description}
