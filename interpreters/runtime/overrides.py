"""What command-line flags change in a configuration. The result is what the manifest freezes."""

from collections.abc import Mapping
from typing import TypeVar

from attrs import evolve

from conjure.interpreters.config.conform import Document
from conjure.interpreters.config.engines import OUTSIDE_ENGINES
from conjure.interpreters.config.forms import Budget
from conjure.interpreters.config.model import (
    OUTSIDE_ROOT_TOOLS,
    Config,
    Deliberation,
    LlmConfig,
    ModelsPolicy,
    RoleConfig,
)
from conjure.interpreters.config.presets import PRESETS
from conjure.interpreters.config.source import Node
from conjure.interpreters.models.catalog import api_models
from conjure.interpreters.runtime.settings import build_settings, choose_model, first_model
from conjure.kernel.models import is_allowed
from conjure.kernel.spec import AgentSpec, Settings
from conjure.support.errors import ConfigError

DEFAULT_BUDGET_USD = 10.0
Placed = TypeVar("Placed", AgentSpec, RoleConfig)


def parse_budget(text: str) -> float | None:
    """USD, read as in a file. None means no ceiling."""
    value = Document("--budget", Node(text, None, text), Budget).data
    return None if value == "none" else float(value)


def budget_of(config: Config) -> float | None:
    return (config.org or config.root or config.workflow).budget


def with_budget(config: Config, usd: float | None) -> Config:
    return evolve(
        config,
        root=config.root and evolve(config.root, budget=usd),
        org=config.org and evolve(config.org, budget=usd),
        workflow=evolve(config.workflow, budget=usd),
        budget_lifted=usd is None,
    )


def with_default_budget(config: Config, settings: Settings) -> Config:
    """A ceiling where the user has set none, if there is anything to pay and its price is known."""
    model = first_model(config, settings)
    usable = (info for info in settings.models if is_allowed(info.id, settings.allow))
    costs_money = any(rates.input or rates.output for info in usable for rates in info.rates)
    is_needed = (
        budget_of(config) is None and not config.budget_lifted and model and model.rates and costs_money
    )
    return with_budget(config, DEFAULT_BUDGET_USD) if is_needed else config


def with_deliberation(config: Config, mode: str) -> Config:
    if config.org is None:
        raise ConfigError("--deliberation is for a config with an org. This one has none.")
    mode = Document("--deliberation", Node(mode, None, mode), Deliberation).data
    return evolve(config, org=evolve(config.org, deliberation=mode))


def with_model(config: Config, name: str, env: Mapping[str, str]) -> Config:
    """Makes `name` the model of the root and of every agent that names none. It may be `provider/model`."""
    prefix, _, model = name.partition("/")
    if prefix in OUTSIDE_ENGINES:
        config = evolve(config, engines={prefix: {}, **config.engines})
    elif prefix in PRESETS and prefix not in config.llms and prefix != "openai_compatible":
        same = next((key for key, llm in config.llms.items() if llm.provider == prefix), None)
        if same is None:
            config = evolve(config, llms={**config.llms, prefix: LlmConfig(prefix, model or None)})
        name = f"{same or prefix}/{model}".rstrip("/")
    root = config.root and evolve(config.root, engine=None, llm=None, model=None)
    config = evolve(config, root=root, models=evolve(config.models, default=None))
    chosen = choose_model(config, env, build_settings(config, env).models, None, name)
    if isinstance(chosen, str):
        raise ConfigError(f"--model: {chosen}")
    if root and root.tools is None and chosen.engine in OUTSIDE_ENGINES:
        root = evolve(root, tools=OUTSIDE_ROOT_TOOLS)
    return evolve(config, root=root, models=evolve(config.models, default=chosen.id))


def for_dry_run(config: Config, env: Mapping[str, str]) -> Config:
    """It keeps every model id that it can, needs no key, and leaves no agent on an outside engine."""
    llms = {name: _listable(name, llm, env) for name, llm in config.llms.items()}
    roles = config.org.agents if config.org else ()
    names = [
        *(() if llms else ["default"]),
        *(spec.llm for spec in (config.root, *roles) if spec and spec.llm),
    ]
    routes = [
        name for routed in (config.root, config.org) if routed for name in (routed.routing or {}).values()
    ]
    for llm, _, model in (name.partition("/") for name in (*names, *routes)):
        llms.setdefault(llm, LlmConfig("offline", model or None))
    has_catalog = bool(config.llms) and not any(
        llm.discover and not llms[n].discover for n, llm in config.llms.items()
    )

    def placed(spec: Placed) -> Placed:
        return evolve(
            spec,
            engine=None,
            model=spec.model if has_catalog and spec.engine not in OUTSIDE_ENGINES else None,
        )

    return evolve(
        config,
        llms=llms,
        models=config.models if has_catalog else ModelsPolicy(),
        root=config.root and evolve(placed(config.root), models=config.root.models if has_catalog else None),
        org=config.org and evolve(config.org, agents=tuple(map(placed, roles))),
    )


def _listable(name: str, llm: LlmConfig, env: Mapping[str, str]) -> LlmConfig:
    """The entry as it is, unless its models cannot be listed here, for want of a variable or a server."""
    try:
        api_models({name: evolve(llm, fallback=None)}, env)
    except ConfigError:
        return LlmConfig("offline", llm.model)
    return llm
