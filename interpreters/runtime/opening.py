"""Starting a session."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_origin

from attrs import evolve

from conjure.effects.outcomes import error_of
from conjure.effects.planner import Planner
from conjure.effects.tools.catalog import BUILT_IN
from conjure.effects.turns.prompts import PROMPTS
from conjure.interpreters.config.masking import Secrets
from conjure.interpreters.config.model import Config
from conjure.interpreters.config.skills import Library
from conjure.interpreters.executors.dispatch import Executors
from conjure.interpreters.session.host import SessionHost
from conjure.interpreters.session.output_types import shape_of
from conjure.interpreters.session.setup import Setup
from conjure.interpreters.store import folders
from conjure.interpreters.store.locations import in_database, store_at
from conjure.interpreters.store.memory import MemoryStore
from conjure.interpreters.store.places import Places, file_digest
from conjure.interpreters.store.protocol import Store
from conjure.interpreters.store.recorder import Recorder
from conjure.kernel import commands as cmd
from conjure.kernel.ids import USER
from conjure.kernel.models import ToolSchema
from conjure.kernel.spec import Limits, Settings
from conjure.kernel.state import State
from conjure.projections.text import some
from conjure.support.errors import ConfigError

PathLike = str | os.PathLike[str]
ConfigSource = PathLike | Mapping[str, Any] | Config


def loaded(source: ConfigSource, toolkits: Iterable[str] = ()) -> Config:
    from conjure.interpreters.config.load import load_config

    if kind := root_class(source):
        assert isinstance(source, Mapping)
        source = {**source, "root": {**source["root"], "output_schema": shape_of(kind)[0]}}
    return source if isinstance(source, Config) else load_config(source, toolkits=toolkits)


def root_class(source: ConfigSource | None) -> Any:
    """The class that a mapping gives as its root's `output_schema`, if any."""
    root = source.get("root") if isinstance(source, Mapping) else None
    schema = root.get("output_schema") if isinstance(root, Mapping) else None
    return schema if isinstance(schema, type) or get_origin(schema) else None


def store_of(source: ConfigSource, config: Config) -> Path | None:
    """A mapping that names no store keeps its log in memory."""
    is_named = config is source or config.path or ("runtime", "store_dir") in config.lines
    return config.store_dir if is_named else None


def use_config(setup: Setup, config: Config) -> None:
    """It also loads the code that the config names, before any agent could have changed it."""
    from conjure.interpreters.runtime import own_code
    from conjure.interpreters.runtime.overrides import for_dry_run

    use_secrets(setup, config)
    setup.config = for_dry_run(config, setup.env) if setup.dry_run else config
    setup.programs.update(own_code.programs(config, setup.importer))
    if not (setup.dry_run or setup.shared):  # a service has checked them once for all
        own_code.check_names(config, own_code.toolkits(config, setup.importer, setup.functions))


def check_has_model(setup: Setup) -> None:
    config = setup.config
    if not (config and config.root) or config.llms or setup.engine_factory is not None:
        return
    from conjure.interpreters.config.detect import NO_MODEL
    from conjure.interpreters.engines.catalog import named_engines

    if config.root.engine in (None, "auto", "api") and not named_engines(config):
        raise ConfigError(NO_MODEL)


def use_secrets(setup: Setup, config: Config) -> None:
    from conjure.interpreters.config.secrets import load_env, secret_values

    if setup.shared:
        setup.env, setup.secrets = setup.shared.env, setup.shared.secrets.for_a_session()
        return
    setup.env = load_env()
    setup.secrets = Secrets(secret_values(config, setup.env))


def is_fsync(durability: str) -> bool:
    if durability not in ("fsync", "os"):
        raise ConfigError(f"durability must be 'fsync' or 'os', not {durability!r}.")
    return durability == "fsync"


def recorded_config(config: Config, dry_run: bool) -> dict[str, Any]:
    from conjure.interpreters.config.load import freeze

    return {
        "config": freeze(config),
        "config_digest": file_digest(config.path),
        "dry_run": dry_run,
        "config_written": config.written,
    }


def record_config(setup: Setup, **more: Any) -> None:
    if setup.session_dir is None:
        return
    config = setup.config
    if shared := setup.shared:
        more |= shared.recorded_config | {"service": shared.service}
    elif config:
        more |= recorded_config(config, setup.dry_run)
    places = Places(config.folder.resolve() if config else None, setup.root_folder)
    (setup.owned or store_at(setup.session_dir)).update_manifest(**more, **places.entries(setup.session_dir))


def use_workspace(setup: Setup, folder: PathLike) -> None:
    """The root's folder is the host's business. The log knows only paths below it."""
    if setup.has_workspace:
        return
    setup.root_folder = (
        setup.config.resolve(os.fspath(folder)) if setup.config else Path(folder).expanduser().resolve()
    )
    record_config(setup)


def join_cluster(setup: Setup) -> None:
    """Only for a session that will start work, and before anything is written."""
    if setup.config and setup.config.runtime.executor == "ray" and not setup.dry_run:
        from conjure.interpreters.executors.ray.connect import connect

        connect(setup.config)
        setup.on_ray = True


def settings_of(setup: Setup, limits: Limits, auto_approve: bool) -> Settings:
    """A session without a config has no model, so it logs no prompts, and of tools only their traits."""
    if setup.shared and setup.shared.settings:
        return evolve(setup.shared.settings, limits=limits)
    if (config := setup.config) is None:
        tools = tuple(
            ToolSchema(tool.name, "", {}, group=tool.group, traits=tool.traits) for tool in BUILT_IN
        )
        return Settings(limits, auto_approve=auto_approve, tools=tools)
    from conjure.interpreters.runtime.settings import build_settings
    from conjure.interpreters.tools.toolbox import Toolbox

    settings = build_settings(config, setup.env, dry_run=setup.dry_run)
    is_confined = config.runtime.unconfined_shell or Toolbox(None, setup.env, store_dir=None).shell_confined()
    return evolve(
        settings,
        limits=limits,
        behaviors=tuple(sorted(getattr(setup.engine_factory, "prefixes", ()))),
        toolkits=(*settings.toolkits, *setup.functions),
        auto_approve=auto_approve,
        shell_confined=is_confined,
        prompts=PROMPTS,
    )


def recorder_of(store: Store, setup: Setup) -> Recorder:
    return Recorder(store, Planner(setup.programs, prepares_calls=True), is_owned=store is setup.owned)


def restore_files(setup: Setup, d: State) -> list[cmd.Command]:
    """For a session in a database, whose last owner may have been on another machine. Returns any warning."""
    if setup.session_dir is None or not in_database(setup.session_dir):
        return []
    from conjure.interpreters.trees import lasting

    if not (lacking := lasting.restore(setup.session_dir, d, is_own=setup.root_folder is None)):
        return []
    warning = f"The workspace was made again from its record, which lacks {some(lacking, 20)}."
    logging.getLogger("conjure").warning("%s: %s", setup.name, warning)
    return [cmd.Note(USER, "warning", warning)]


def must(host: SessionHost, command: cmd.Command) -> None:
    if not (outcome := host.submit(command))["ok"]:
        raise ConfigError(str(error_of(outcome)), code=outcome["code"])


def configure(host: SessionHost, settings: Settings) -> None:
    """A service has admitted its settings once for all, which is a third of the cost of opening a session."""
    shared, command = host.setup.shared, cmd.Configure(settings)
    if not (shared and shared.settings and host.decide(command)["ok"]):
        must(host, command)


def begin(
    setup: Setup, store_dir: PathLike | None, limits: Limits, durability: str, auto_approve: bool
) -> SessionHost:
    fsync = is_fsync(durability) and store_dir is not None
    (skills := Library(setup.config or Config())).check()
    settings = settings_of(setup, limits, auto_approve)
    join_cluster(setup)
    if store_dir is not None and setup.owned is None:
        setup.session_dir = folders.create_session(store_dir, setup.name)
    store = setup.owned or (store_at(setup.session_dir) if setup.session_dir else MemoryStore())
    recorder = recorder_of(store, setup)
    recorder.journal.fsync = fsync or recorder.journal.syncs_by_itself
    host = SessionHost(recorder, setup, Executors)
    try:
        restore_files(setup, recorder.machine.view)
        record_config(setup, **folders.new_manifest(setup.name))
        store.set_due(host.clock())
        configure(host, settings)
        for warning in skills.warnings:
            must(host, cmd.Note(USER, "warning", warning))
        for name, server in setup.config.mcp_servers.items() if setup.config else ():
            if server.skipped:
                must(host, cmd.Note(USER, "warning", f"The MCP server {name} is skipped. {server.skipped}"))
        host.start_work()
    except BaseException:
        host.shutdown()
        raise
    return host
