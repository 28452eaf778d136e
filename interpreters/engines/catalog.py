"""The outside engines' entries in the model catalog, and what `conjure check` finds wrong with them."""

import subprocess
from collections.abc import Mapping

from conjure.interpreters.config.engines import OUTSIDE_ENGINES
from conjure.interpreters.config.model import Config
from conjure.interpreters.engines.options import (
    KEY_VARIABLE,
    Options,
    api_key,
    base_url,
    find_program,
    options_of,
    program_env,
)
from conjure.interpreters.system.processes import guarded
from conjure.kernel.models import ModelInfo, Rates, to_nano
from conjure.support.errors import ConfigError

_CLAUDE = ("claude-sonnet-5-5", "claude-opus-5-5", "claude-haiku-5-5")
DEFAULT_MODELS = {
    "claude_agent": _CLAUDE,
    "codex": ("gpt-6.2-sol", "gpt-6.3-astra", "gpt-6-luna"),
    "managed": _CLAUDE,
}
_NOTES = {
    "claude_agent": "Claude Code, with its own file tools and shell",
    "codex": "Codex, with a shell in its own sandbox; needs Bash",
    "managed": "Anthropic Managed Agents; its files and shell are in Anthropic's container",
}
_LOGIN = {"claude_agent": ("auth", "claude auth login"), "codex": ("login", "codex login")}


def named_engines(config: Config) -> dict[str, list[str]]:
    """Each outside engine that the config mentions, with the models that it asks of it by name."""
    named: dict[str, list[str]] = {engine: [] for engine in config.engines if engine in OUTSIDE_ENGINES}
    choices = [(config.root.engine, config.root.model)] if config.root else []
    choices += [(role.engine, role.model) for role in (config.org.agents if config.org else ())]
    for engine, model in (*choices, (None, config.models.default)):
        prefix, slash, rest = (model or "").partition("/")
        if slash and prefix in OUTSIDE_ENGINES and prefix not in config.llms:
            engine, model = prefix, rest
        if engine in OUTSIDE_ENGINES:
            named.setdefault(engine, []).extend([model] if model else [])
    return named


def engine_models(config: Config, env: Mapping[str, str]) -> tuple[ModelInfo, ...]:
    """An engine's first model is its default. Raises ConfigError if its options are wrong."""
    entries: list[ModelInfo] = []
    for engine, asked in named_engines(config).items():
        options = options_of(config, engine)
        models = dict.fromkeys((*(options.models or DEFAULT_MODELS[engine]), *asked))
        if stray := sorted(set(options.pricing) - set(models), key=str):
            raise ConfigError(f"engines.{engine}.pricing names '{stray[0]}', which is not among its models.")
        entries += [_entry(engine, model, options) for model in models]
    return tuple(entries)


def _entry(engine: str, model: str, options: Options) -> ModelInfo:
    from conjure.interpreters.models.catalog import known_rates

    provider = "openai" if engine == "codex" else "anthropic"
    rates, window = known_rates(provider, model)
    if engine == "codex":
        rates = rates[:1]  # it reports the sum of a turn's prompts, which would pass for one long prompt
    if usd := options.pricing.get(model):
        cached = (usd.get(kind, usd["input"]) for kind in ("cached_input", "cache_write"))
        rates = (Rates(*map(to_nano, (usd["input"], usd["output"], *cached))),)
    return ModelInfo(
        id=f"{engine}/{model}",
        llm=engine,
        model=model,
        provider=provider,
        engine=engine,
        outside=True,
        needs_shell=engine == "codex",
        keeps_children=engine == "codex",
        rates=rates,
        context_window=window,
        max_retries=0,  # the engine retries its own requests; a whole turn is not safe to repeat
        note=_NOTES[engine],
    )


def problems(config: Config, env: Mapping[str, str]) -> list[str]:
    """Calls no model and reads no login: each CLI is asked whether it has one."""
    found = []
    for engine in named_engines(config):
        try:
            options = options_of(config, engine)
            api_key(engine, options, env)
            base_url(options, env)
            if engine != "managed":
                _check_login(engine, find_program(engine, options, config, env), options, env)
        except ConfigError as error:
            found.append(str(error))
    return found


def _check_login(engine: str, program: str, options: Options, env: Mapping[str, str]) -> None:
    given = program_env(engine, options, env)
    if KEY_VARIABLE[engine] in given or (engine == "codex" and options.base_url):
        return
    subcommand, advice = _LOGIN[engine]
    try:
        status = subprocess.run(
            guarded([program, subcommand, "status"]), env=given, input=b"", capture_output=True, timeout=60
        )
    except subprocess.TimeoutExpired:
        raise ConfigError(
            f"The {engine} engine's program did not say in a minute if it is logged in."
        ) from None
    if status.returncode:
        raise ConfigError(
            f"The {engine} engine is not logged in. Run: {advice}, or set {KEY_VARIABLE[engine]}."
        )
