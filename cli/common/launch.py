"""From a config and the flags of `run` to a live session."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from attrs import evolve, frozen

from conjure import Runtime
from conjure.cli.common.output import note, warn
from conjure.cli.common.sessions import config_above, find_config
from conjure.interpreters.config.detect import NO_MODEL, llms_from_keys
from conjure.interpreters.config.model import Config
from conjure.interpreters.config.roles import Staff
from conjure.interpreters.config.secrets import load_env
from conjure.interpreters.engines.declaration import configured
from conjure.interpreters.models import local
from conjure.interpreters.orgs.launch import start_org
from conjure.interpreters.runtime import overrides
from conjure.interpreters.runtime.settings import build_settings, first_model, rejected_settings
from conjure.interpreters.system.files import File
from conjure.interpreters.system.text import decode
from conjure.kernel.ids import ROOT
from conjure.kernel.models import ModelInfo, is_allowed
from conjure.kernel.spec import NO_LIMIT, AgentSpec, Limits
from conjure.projections.engines import engine_bounds
from conjure.support.errors import ConfigError

DEFAULT_ROOT = AgentSpec(
    "Do a small task yourself. Split a large one among helpers, and give one clear answer."
)


@frozen(kw_only=True)
class Flags:
    session: str | None = None
    budget: str | None = None
    model: str | None = None
    deliberation: str | None = None
    dry_run: bool = False
    auto_approve: bool = False
    store: Path | None = None


def config_to_run(path: Path | None) -> Config:
    config = find_config(path)
    if config.path is None and (above := config_above()):
        warn(f"There is no conjure.yaml here, so the defaults apply. To use {above}, name it.")
    return config


def runnable_config(path: Path | None) -> Config:
    """A config with a root or an org. With no file at all, the root is a plain one that can delegate."""
    if path and " " in str(path) and not path.exists():
        raise ConfigError(f"There is no file {path}. If that is the task, put --task before it.")
    config = config_to_run(path)
    if config.path is None:
        return evolve(config, root=DEFAULT_ROOT)
    if config.root is None and config.org is None:
        raise config.error((), "there is no root or org to run. Add `root: {role_prompt: ...}`.")
    return config


def read_task(task: str, limits: Limits) -> str:
    most = limits.max_body_bytes
    data = sys.stdin.buffer.read(most + 1) if task == "-" else task.encode("utf-8", "replace")
    if len(data) > most:
        raise ConfigError(
            f"The task is over max_body_bytes ({most:,}). Put it in a file for the agents to read."
        )
    text = decode(data, "The task").strip()
    if not text:
        raise ConfigError("The task is empty. Say what to do, as in: --task 'Summarise README.md'")
    return text


def read_files(paths: Sequence[Path] | None, task: str | None) -> list[File]:
    if paths and task is None:
        raise ConfigError("--file goes with a task. Say what to do with it, as in: --task 'Summarise this'")
    return [File(path) for path in paths or ()]


def message(text: Any, files: Sequence[File]) -> Any:
    return [text, *files] if files else text


def with_flags(config: Config, flags: Flags) -> Config:
    """The config that the session runs under, with a budget even if the user gave none."""
    env = load_env()
    if flags.model:
        config = overrides.with_model(config, flags.model, env)
    if flags.deliberation:
        config = overrides.with_deliberation(config, flags.deliberation)
    if flags.budget is not None:
        config = overrides.with_budget(config, overrides.parse_budget(flags.budget))
    if flags.dry_run:
        return config
    settings = build_settings(config, env)
    model = first_model(config, settings)
    if model is None:
        raise ConfigError("models.allow covers none of the config's models." if settings.models else NO_MODEL)
    _check_installed(model, config, env)
    if rejected := next(rejected_settings(config, settings), None):
        raise ConfigError(rejected)
    if model.provider == "offline" and not flags.model and llms_from_keys(env):
        note("You have a key. To use it, remove the offline entry under llms.")
    usable = [info for info in settings.models if is_allowed(info.id, settings.allow)]
    config = overrides.with_default_budget(config, settings)
    if config.budget_lifted and ("runtime", "max_unpriced_tokens") not in config.lines:
        limits = evolve(config.runtime.limits, max_unpriced_tokens=NO_LIMIT)
        config = evolve(config, runtime=evolve(config.runtime, limits=limits))
    if overrides.budget_of(config) is not None:
        if not model.rates:
            section = "engines" if model.outside else "llms"
            advice = f"Set {section}.{model.llm}.pricing, or run with --budget none."
            raise ConfigError(f"{model.id} has no known price, so a budget could not be kept. {advice}")
        if unpriced := [info.id for info in usable if not info.rates]:
            warn(f"Under a budget, no agent can use a model that has no price: {', '.join(unpriced[:3])}.")
    return config


def _check_installed(model: ModelInfo, config: Config, env: Mapping[str, str]) -> None:
    """A run that cannot make its first call should leave no session behind."""
    if model.provider == "local":
        local.check_extra()
    elif model.outside:
        configured(model.engine, config, env).check_installed()


def say_how_engines_are_bounded(runtime: Runtime) -> None:
    for engine, bound in engine_bounds(runtime.live_state.settings.models).items():
        note(f"{engine}: {bound}.", "dim")


def ready_to_start(config: Config, flags: Flags) -> Config:
    """As `with_flags`, and a mistake in a role is found before there is a session to leave behind."""
    config = with_flags(config, flags)
    if config.org:
        env = load_env()
        checked = overrides.for_dry_run(config, env) if flags.dry_run else config
        Staff(checked, build_settings(checked, env, dry_run=flags.dry_run))
    return config


def start(config: Config, flags: Flags) -> Runtime:
    """A new session, with the config's root spawned if it has one."""
    return Runtime.from_config(
        ready_to_start(config, flags),
        store_dir=flags.store,
        session_id=flags.session,
        auto_approve=flags.auto_approve,
        dry_run=flags.dry_run,
    )


def give_task(rt: Runtime, task: str, files: Sequence[File] = ()) -> None:
    if (config := rt.host.setup.config) and config.org:
        start_org(rt, task, files=files)
    else:
        rt.send(ROOT, message(task, files))
