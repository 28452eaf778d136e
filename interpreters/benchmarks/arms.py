"""What is compared: a config's root or org, a script, or a durable function, each under a config."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attrs import evolve, frozen

from conjure.effects.programs.keys import digest
from conjure.effects.programs.workflow_requests import Script
from conjure.effects.turns.router import model_name
from conjure.interpreters.benchmarks.tasks import Task
from conjure.interpreters.config import personas
from conjure.interpreters.config.code import module_paths, read_code
from conjure.interpreters.config.load import freeze
from conjure.interpreters.config.model import Config
from conjure.interpreters.config.workflow_root import workflow_folder
from conjure.interpreters.orgs.launch import start_org
from conjure.interpreters.runtime import overrides
from conjure.interpreters.runtime.blocking import Runtime
from conjure.interpreters.runtime.settings import build_settings, first_model
from conjure.interpreters.runtime.workflows import begin_function, begin_script
from conjure.interpreters.store.places import file_digest
from conjure.interpreters.tools.protection.policy import Protection
from conjure.interpreters.tools.skills import versions
from conjure.kernel.ids import ROOT
from conjure.kernel.models import ModelInfo
from conjure.kernel.status import stopped_function
from conjure.projections.summary import first_task

if TYPE_CHECKING:
    from conjure.interpreters.runtime.durable.driver import Function

# What one changes to get past a provider's fault, and which changes no answer.
_TRANSPORT = ("api_key_env", "max_concurrency", "max_retries", "timeout_s")


@frozen
class Arm:
    name: str
    config: Config
    script: Script | None = None
    function: "Function[Any] | None" = None

    @classmethod
    def of(cls, name: str, config: Config, script: Script | None = None, function: Any = None) -> "Arm":
        """Memory is off, so that no trial learns from another. A trial's files are a copy already."""
        root, org = (None, None) if script or function else (config.root, config.org)
        org = org and evolve(org, agents=tuple(evolve(role, memory="none") for role in org.agents))
        root = root and evolve(root, workspace=None)
        return cls(name, evolve(config, root=root, org=org), script, function)

    @property
    def folder(self) -> Path | None:
        """The user's folder that it would work in, outside a benchmark."""
        config = self.config
        if section := config.org or config.root:
            return config.resolve(section.sandbox_dir) if section.sandbox_dir else None
        is_used = config.workflow.tools or ("workflow", "sandbox_dir") in config.lines
        return workflow_folder(config) if is_used else None

    def key(self, env: Mapping[str, str]) -> str:
        """It changes with whatever could change an answer, so that no trial of an earlier version counts."""
        config = overrides.with_budget(self.config, None)
        written = freeze(evolve(config, runtime=evolve(config.runtime, store_dir="")))
        llms = written.get("llms", {}).items()
        written["llms"] = {name: {k: v for k, v in llm.items() if k not in _TRANSPORT} for name, llm in llms}
        code = {*read_code(config).paths, *(module_paths(self.function.__module__) if self.function else ())}
        parts = [
            written,
            (model := own_model(config, env)) and model.id,
            self.script and (self.script.source, self.script.saved),
            self.function and self.function.__qualname__,
            sorted(filter(None, (file_digest(path) for path in code if path.suffix == ".py"))),
            config.org and _personas_of(config),
            versions(Protection.of(config, None)),
        ]
        return digest(json.dumps(parts, sort_keys=True))

    def begin(self, rt: Runtime, task: Task, records: Path) -> None:
        """Gives a session its task, unless it has that already."""
        config, is_new = rt.host.setup.config or self.config, first_task(rt.events()) is None
        if self.function and (is_new or stopped_function(rt.live_state)):
            begin_function(rt, self.function, (task.argument,), may_exit=False)
        elif is_new and self.script:
            begin_script(rt, config, evolve(self.script, args=task.argument))
        elif is_new and config.org:
            start_org(rt, task.task, records=records)
        elif is_new:
            rt.send(ROOT, task.task)


def _personas_of(config: Config) -> list[tuple[str, str]]:
    return sorted((name, persona.text) for name, persona in personas.library(config.folder).items())


def own_model(config: Config, env: Mapping[str, str]) -> ModelInfo | None:
    return first_model(config, build_settings(config, env, dry_run=False))


def routing_of(config: Config) -> Mapping[str, str]:
    return (section.routing if (section := config.org or config.root) else None) or {}


def strong_model(config: Config, env: Mapping[str, str]) -> str | None:
    own = own_model(config, env)
    return model_name(routing_of(config), "strong", own.id) if own else None


def routing_arms(config: Config, env: Mapping[str, str]) -> list[Arm]:
    """The cheap model alone, the strong one alone, and the router."""
    models = {"cheap": routing_of(config)["cheap"], "strong": strong_model(config, env)}
    alone = [Arm.of(name, on_model(config, model, env)) for name, model in models.items() if model]
    return [*alone, Arm.of("routed", config)]


def on_model(config: Config, model: str, env: Mapping[str, str]) -> Config:
    """With no router, which would pass the model by."""
    root, org = config.root, config.org
    config = evolve(config, root=root and evolve(root, routing=None), org=org and evolve(org, routing={}))
    return overrides.with_model(config, model, env)
