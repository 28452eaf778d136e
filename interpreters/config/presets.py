"""What each provider name stands for, and where an `llms:` entry finds its address and key."""

import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from attrs import frozen

from conjure.interpreters.config.families import is_gemini
from conjure.interpreters.config.model import LlmConfig
from conjure.interpreters.config.secrets import expand
from conjure.support.urls import is_loopback


@frozen
class Preset:
    base_url: str | None = None
    key_env: str | None = None
    default_model: str | None = None
    url_env: str | None = None  # the variable that the vendor's own SDK reads
    more_env: tuple[str, ...] = ()  # others that an entry may depend on


AZURE_TOKEN = "AZURE_OPENAI_AD_TOKEN"
REGION_VARIABLES = {
    "bedrock": ("AWS_REGION", "AWS_DEFAULT_REGION"),
    "vertex": ("CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION"),
}
PROJECT_VARIABLES = ("ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT")
_AWS_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE")

# In order of preference, when several keys are found. Each hosted default has a known price.
PRESETS: dict[str, Preset] = {
    "anthropic": Preset(
        "https://api.anthropic.com", "ANTHROPIC_API_KEY", "claude-sonnet-5-5", "ANTHROPIC_BASE_URL"
    ),
    "openai": Preset("https://api.openai.com/v1", "OPENAI_API_KEY", "gpt-6.2-sol", "OPENAI_BASE_URL"),
    "google": Preset(
        "https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY", "gemini-3.8-flash"
    ),
    "openrouter": Preset("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY", "anthropic/claude-sonnet-5.5"),
    "deepseek": Preset("https://api.deepseek.com/v1", "DEEPSEEK_API_KEY", "deepseek-v4-flash"),
    "groq": Preset("https://api.groq.com/openai/v1", "GROQ_API_KEY", "openai/gpt-oss-120b"),
    "fireworks": Preset(
        "https://api.fireworks.ai/inference/v1", "FIREWORKS_API_KEY", "accounts/fireworks/models/gpt-oss-120b"
    ),
    "azure": Preset(None, "AZURE_OPENAI_API_KEY", None, "AZURE_OPENAI_ENDPOINT", (AZURE_TOKEN,)),
    "bedrock": Preset(
        key_env="AWS_BEARER_TOKEN_BEDROCK", more_env=(*REGION_VARIABLES["bedrock"], *_AWS_VARIABLES)
    ),
    "vertex": Preset(more_env=(*REGION_VARIABLES["vertex"], *PROJECT_VARIABLES)),
    "ollama": Preset("http://127.0.0.1:11434/v1", None, "qwen3"),
    "openai_compatible": Preset(),
    "local": Preset(default_model="Qwen/Qwen3-4B-GGUF:Q4_K_M"),
    "offline": Preset(default_model="not-a-model"),
}
CLOUDS = ("bedrock", "vertex")  # they sign in by their own libraries, unless given a key
MAY_DROP_INPUT = ("ollama", "openai_compatible", "openrouter")
LOCAL_WINDOW = 16_384
OLLAMA_WINDOW = 4096


def wire_of(provider: str, model: str) -> str:
    if provider in ("anthropic", "bedrock") or (provider == "vertex" and not is_gemini(model)):
        return "messages"
    return "responses" if provider in ("openai", "azure") else "chat"


def region(llm: LlmConfig, env: Mapping[str, str]) -> str:
    found = llm.region or next(filter(None, map(env.get, REGION_VARIABLES[llm.provider])), "")
    return found or ("global" if llm.provider == "vertex" else "")


def project(llm: LlmConfig, env: Mapping[str, str]) -> str:
    return llm.project or next(filter(None, map(env.get, PROJECT_VARIABLES)), "")


def base_url(llm: LlmConfig, env: Mapping[str, str]) -> str:
    preset = PRESETS[llm.provider]
    url = (expand(llm.base_url or "", env) or env.get(preset.url_env or "") or preset.base_url or "").rstrip(
        "/"
    )
    if llm.provider == "anthropic":
        return url.removesuffix("/v1")
    if llm.provider == "azure":  # its portal shows the address in several lengths
        return re.sub(r"/openai(/.*|\?.*)?$", "", url)
    url = url.removesuffix("/chat/completions")
    return f"{url}/v1" if llm.provider == "ollama" and not urlsplit(url).path else url


def key_variable(llm: LlmConfig) -> str | None:
    return llm.api_key_env or PRESETS[llm.provider].key_env


def api_key(llm: LlmConfig, env: Mapping[str, str]) -> str:
    return env.get(key_variable(llm) or "", "").strip()


def missing_key(name: str, llm: LlmConfig, env: Mapping[str, str]) -> str | None:
    """What to do about a key that is needed and absent. A server of one's own may need none."""
    variable = key_variable(llm)
    if llm.provider == "azure":
        needs_none = bool(env.get(AZURE_TOKEN)) or is_loopback(base_url(llm, env))
    else:
        needs_none = bool(llm.base_url) or llm.provider in CLOUDS
    if (
        variable is None
        or (needs_none and not llm.api_key_env)
        or api_key(llm, env)
        or llm.provider in ("local", "offline")
    ):
        return None
    return (
        f"llms.{name} has no key: {variable} is not set. Run `conjure config set {variable}`, "
        f"or name another variable in llms.{name}.api_key_env."
    )


def headers(llm: LlmConfig, env: Mapping[str, str]) -> dict[str, str]:
    # The SDKs override their own Authorization only when the name is spelt as they spell it.
    return {name.title(): expand(value, env) for name, value in llm.headers.items()}
