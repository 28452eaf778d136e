"""Agent specs as models write them."""

from typing import Any

import attrs

from conjure.effects.arguments import checked_args
from conjure.effects.tools.schemas import SPEC_FIELDS
from conjure.kernel.errors import RefusedError
from conjure.kernel.spec import AgentSpec
from conjure.kernel.values import as_text, clip

_SCHEMA = {"type": "object", "properties": SPEC_FIELDS, "required": ["role_prompt"]}


def spec_from_json(data: dict[str, Any]) -> AgentSpec:
    spec = AgentSpec(**checked_args(data, _SCHEMA, "a spec"))
    if "extra_body" in (spec.settings or ()):  # through it, a model could buy what no budget covers
        raise RefusedError("Only the user can set extra_body. Leave it out.", code="bad_args")
    return spec


def for_item(spec: AgentSpec, item: Any) -> AgentSpec:
    """Puts the item where `{item}` stands. Other braces are left alone."""
    fields = ("role_prompt", "label", "sandbox_dir", "initial_message")
    marked = {
        name: text for name in fields if isinstance(text := getattr(spec, name), str) and "{item}" in text
    }
    filled: dict[str, Any] = {name: text.replace("{item}", as_text(item)) for name, text in marked.items()}
    if "label" in filled:
        filled["label"] = clip(filled["label"], 200)
    return attrs.evolve(spec, **filled) if filled else spec
