"""How a model is asked to answer. An `llms` entry sets these, and an agent's `settings` override them."""

from collections.abc import Mapping
from typing import Any

from attrs import Factory, frozen

from conjure.support.spelling import did_you_mean
from conjure.support.values import clip, mismatch


@frozen
class Setting:
    """`fields` names the request's field in each wire format that takes the value as it is.

    A format that it leaves out refuses the setting. With no `fields`, the setting needs code to write it.
    """

    schema: dict[str, Any]
    fields: dict[str, str] = Factory(dict)


SETTINGS = {
    "temperature": Setting(
        {"type": "number", "minimum": 0, "maximum": 2, "description": "Randomness, from 0."},
        {"messages": "temperature", "responses": "temperature", "chat": "temperature"},
    ),
    "top_p": Setting(
        {"type": "number", "minimum": 0, "maximum": 1, "description": "Nucleus sampling."},
        {"messages": "top_p", "responses": "top_p", "chat": "top_p"},
    ),
    "effort": Setting(
        {
            "enum": ["none", "minimal", "low", "medium", "high", "xhigh", "max"],
            "description": "How hard a reasoning model works.",
        }
    ),
    "thinking": Setting(
        {
            "anyOf": [
                {"type": "boolean"},
                {"type": "integer", "minimum": 1, "maximum": 10**7},
                {"type": "object", "properties": {"budget_tokens": {"type": "integer", "minimum": 1}}},
                {"enum": ["adaptive", "between_tools", "disabled"]},
            ],
            "description": "true, false, a budget in tokens, or the vendor's own value.",
        }
    ),
    "extra_body": Setting(
        {"type": "object", "description": "More fields for each request, in the vendor's terms."}
    ),
    "max_tokens": Setting(
        {"type": "integer", "minimum": 1, "maximum": 10**12, "description": "The most tokens in one reply."}
    ),
}
MODEL_SETTINGS = {name: setting.schema for name, setting in SETTINGS.items()}
LEAST_THINKING = 1024  # Anthropic's smallest budget
# Through these, a request could cost more than was held for it, or differ from what the log says.
OUR_FIELDS = frozenset(
    (
        *("model", "models", "messages", "input", "system", "instructions", "tools", "stream", "n"),
        *("max_tokens", "max_completion_tokens", "max_output_tokens", "previous_response_id"),
    )
)


def settings_problem(settings: Mapping[str, Any]) -> str | None:
    for name, value in settings.items():
        if name not in MODEL_SETTINGS:
            hint = did_you_mean(name, MODEL_SETTINGS) or f" There are: {', '.join(MODEL_SETTINGS)}."
            return f"there is no model setting {clip(name, 80)}.{hint}"
        if problem := mismatch(value, MODEL_SETTINGS[name]):
            return f"{name} is wrong: {problem.removeprefix('$: ')}."
    if ours := sorted(OUR_FIELDS.intersection(settings.get("extra_body", ()))):
        return f"extra_body cannot set {ours[0]}, which conjure writes itself. Remove it."
    return None


def merged(base: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    nested = [key for key in more if isinstance(more[key], dict) and isinstance(base.get(key), dict)]
    return {**base, **more, **{key: merged(base[key], more[key]) for key in nested}}


def overridden(entry: Mapping[str, Any], agent: Mapping[str, Any] | None) -> dict[str, Any]:
    """An agent's `extra_body` adds to the entry's, which may say where data is allowed to go."""
    settings = {**entry, **(agent or {})}
    if "extra_body" in entry:
        settings["extra_body"] = merged(entry["extra_body"], settings["extra_body"])
    return settings


def thinking_tokens(settings: Mapping[str, Any]) -> int:
    """How much of the output cap these settings set aside for thinking."""
    thinking = settings.get("thinking")
    budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else thinking
    return LEAST_THINKING if budget is True else budget if isinstance(budget, int) else 0
