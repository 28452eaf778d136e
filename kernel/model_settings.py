"""How a model is asked to answer. An `llms` entry sets these, and an agent's `settings` override them."""

from collections.abc import Mapping
from typing import Any

from conjure.kernel.spelling import did_you_mean
from conjure.kernel.values import clip, mismatch

MODEL_SETTINGS: dict[str, dict[str, Any]] = {
    "temperature": {"type": "number", "minimum": 0, "maximum": 2, "description": "Randomness, from 0."},
    "top_p": {"type": "number", "minimum": 0, "maximum": 1, "description": "Nucleus sampling."},
    "effort": {
        "enum": ["none", "minimal", "low", "medium", "high", "xhigh", "max"],
        "description": "How hard a reasoning model works.",
    },
    "thinking": {
        "anyOf": [
            {"type": "boolean"},
            {"type": "integer", "minimum": 1, "maximum": 10**7},
            {"type": "object"},
            {"enum": ["adaptive", "between_tools", "disabled"]},
        ],
        "description": "true, false, a budget in tokens, or the vendor's own value.",
    },
    "extra_body": {"type": "object", "description": "More fields for each request, in the vendor's terms."},
    "max_tokens": {
        "type": "integer",
        "minimum": 1,
        "maximum": 10**12,
        "description": "The most tokens in one reply.",
    },
}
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
