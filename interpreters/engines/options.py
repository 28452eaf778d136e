"""What users may write under `engines:`, and where each engine's program and key are found."""

import importlib.util
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from attrs import Factory, frozen

from conjure.interpreters.config.model import Config
from conjure.interpreters.config.secrets import expand
from conjure.interpreters.config.spelling import suggest
from conjure.interpreters.tools.base import INHERITED
from conjure.kernel.rules.money import MOST_USD
from conjure.support.errors import ConfigError, missing_extra

KEY_VARIABLE = {"claude_agent": "ANTHROPIC_API_KEY", "codex": "CODEX_API_KEY", "managed": "ANTHROPIC_API_KEY"}
PRICE_KEYS = ("input", "output", "cached_input", "cache_write")
_PASSED_ON = (
    *INHERITED,
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS"),
    *("XDG_CONFIG_HOME", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"),  # a login may be in the keyring
)
_CLAUDE_QUIET = (
    *("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_AUTOUPDATER"),
    *("DISABLE_ERROR_REPORTING", "DISABLE_TELEMETRY"),
)
_OWN_VARIABLES = {
    "claude_agent": (
        "CLAUDE_CONFIG_DIR",
        "CLAUDE_CODE_OAUTH_TOKEN",
        "ANTHROPIC_BASE_URL",
        "ANTHROPIC_AUTH_TOKEN",
    ),
    "codex": ("CODEX_HOME",),
}


@frozen
class Options:
    models: tuple[str, ...] = ()
    pricing: Mapping[str, Mapping[str, float]] = Factory(dict)  # by model
    base_url: str | None = None
    api_key_env: str | None = None
    max_retries: int = 4
    timeout_s: float = 900.0  # of silence, not counting waits for our own tools and approvals
    command: str | None = None
    env: Mapping[str, str] = Factory(dict)
    environment_id: str | None = None


def _text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < MOST_USD


def _prices(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and {"input", "output"} <= set(value) <= set(PRICE_KEYS)
        and all(map(_amount, value.values()))
    )


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "models": (
        lambda v: isinstance(v, list | tuple) and bool(v) and all(map(_text, v)),
        "a list of model names",
    ),
    "pricing": (
        lambda v: isinstance(v, Mapping) and all(map(_prices, v.values())),
        "USD per million tokens for each model, such as {my-model: {input: 3, output: 15}}",
    ),
    "base_url": (lambda v: _text(v) and v.startswith(("http://", "https://", "${")), "an http(s) address"),
    "api_key_env": (lambda v: _text(v) and v.isidentifier(), "the name of an environment variable"),
    "max_retries": (lambda v: type(v) is int and 0 <= v <= 100, "a whole number from 0 to 100"),
    "timeout_s": (lambda v: _amount(v) and v > 0, "a number of seconds above 0"),
    "command": (_text, "a program's name or path"),
    "env": (
        lambda v: isinstance(v, Mapping) and all(_text(k) and isinstance(x, str) for k, x in v.items()),
        "a mapping of variable names to quoted text",
    ),
    "environment_id": (_text, "the id of a Managed Agents environment"),
}
_NOT_FOR = {"claude_agent": ("environment_id",), "codex": ("environment_id",), "managed": ("command", "env")}


def options_of(config: Config, engine: str) -> Options:
    written = dict(config.engines.get(engine) or {})
    known = [key for key in _RULES if key not in _NOT_FOR[engine]]
    for key, value in written.items():
        if key not in known:
            raise config.error(("engines", engine, key), f"there is no such option. {suggest(key, known)}")
        accepts, expected = _RULES[key]
        if not accepts(value):
            raise config.error(("engines", engine, key), f"this must be {expected}.")
    return Options(**{**written, "models": tuple(written.get("models", ()))})


def api_key(engine: str, options: Options, env: Mapping[str, str]) -> str | None:
    """None means that the CLI's own login is used."""
    variable = options.api_key_env or KEY_VARIABLE[engine]
    if not env.get(variable) and (options.api_key_env or engine == "managed"):
        raise ConfigError(
            f"The {engine} engine needs a key in {variable}. Run: conjure config set {variable}"
        )
    return env.get(variable) or None


def find_program(engine: str, options: Options, config: Config, env: Mapping[str, str]) -> str:
    name = options.command or "codex"
    if engine == "claude_agent":
        package = importlib.util.find_spec("claude_agent_sdk")
        if package is None or package.origin is None:
            raise missing_extra("claude_agent", "The claude_agent engine")
        bundled = Path(package.origin).with_name("_bundled") / "claude"
        name = options.command or (str(bundled) if bundled.exists() else "claude")
    found = shutil.which(config.resolve(name) if "/" in name else name, path=env.get("PATH", ""))
    if found is None:
        package_name = "@openai/codex" if engine == "codex" else "@anthropic-ai/claude-code"
        raise ConfigError(
            f"The {engine} engine cannot find the program '{name}'. "
            f"Run: npm install -g {package_name}, or set engines.{engine}.command."
        )
    return str(Path(found).absolute())


def base_url(options: Options, env: Mapping[str, str]) -> str | None:
    return expand(options.base_url, env) if options.base_url else None


def program_env(engine: str, options: Options, env: Mapping[str, str]) -> dict[str, str]:
    """All that a CLI is given: enough to run and to find its own login, and no other provider's key."""
    kept = {name: env[name] for name in (*_PASSED_ON, *_OWN_VARIABLES[engine]) if name in env}
    if key := api_key(engine, options, env):
        kept[KEY_VARIABLE[engine]] = key
    if engine == "claude_agent":
        kept |= dict.fromkeys(_CLAUDE_QUIET, "1")
        if url := base_url(options, env):
            kept["ANTHROPIC_BASE_URL"] = url
    kept |= {name: expand(value, env) for name, value in options.env.items()}
    return {name: value for name, value in kept.items() if value}
