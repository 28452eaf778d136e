"""Which providers this machine has keys for. Only the names of variables leave this module."""

from collections.abc import Mapping

from conjure.interpreters.config.model import LlmConfig
from conjure.interpreters.config.presets import PRESETS

NO_MODEL = (
    "No model is set up. Save a key with `conjure config set ANTHROPIC_API_KEY` (or OPENAI_API_KEY), "
    "or name a model under llms in conjure.yaml. To try conjure with no model, add --dry-run."
)


def llms_from_keys(env: Mapping[str, str]) -> dict[str, LlmConfig]:
    """One entry for each key found. The preferred one is `default`; the rest take their provider's name."""
    found = [
        name for name, preset in PRESETS.items() if preset.default_model and env.get(preset.key_env or "")
    ]
    return {
        name if n else "default": LlmConfig(name, PRESETS[name].default_model) for n, name in enumerate(found)
    }
