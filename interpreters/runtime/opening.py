"""Starting a session."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from conjure.effects.outcomes import error_of
from conjure.interpreters.config.masking import Secrets
from conjure.interpreters.config.model import Config
from conjure.interpreters.session.host import Core
from conjure.interpreters.session.setup import Setup
from conjure.interpreters.store import folders
from conjure.interpreters.store.disk import Folder, Memory
from conjure.interpreters.store.places import Places, file_digest
from conjure.interpreters.store.writer import Journal
from conjure.kernel import commands as cmd
from conjure.kernel.draft import Draft
from conjure.kernel.errors import ConfigError
from conjure.kernel.spec import Limits

PathLike = str | os.PathLike[str]
ConfigSource = PathLike | Mapping[str, Any] | Config


def loaded(source: ConfigSource, toolkits: Iterable[str] = ()) -> Config:
    from conjure.interpreters.config.load import load_config

    return source if isinstance(source, Config) else load_config(source, toolkits=toolkits)


def use_config(setup: Setup, config: Config) -> None:
    """It also loads the code that the config names, before any agent could have changed it."""
    from conjure.interpreters.runtime import own_code
    from conjure.interpreters.runtime.overrides import for_dry_run

    use_secrets(setup, config)
    setup.config = for_dry_run(config, setup.env) if setup.dry_run else config
    setup.programs = own_code.programs(config, setup.importer)
    if not setup.dry_run:
        own_code.check_names(config, own_code.toolkits(config, setup.importer, setup.functions))


def use_secrets(setup: Setup, config: Config) -> None:
    from conjure.interpreters.config.secrets import load_env, secret_values

    setup.env = load_env()
    setup.secrets = Secrets(secret_values(config, setup.env))


def is_fsync(durability: str) -> bool:
    if durability not in ("fsync", "os"):
        raise ConfigError(f"durability must be 'fsync' or 'os', not {durability!r}.")
    return durability == "fsync"


def record_config(setup: Setup, **more: Any) -> None:
    if setup.session_dir is None:
        return
    config = setup.config
    if config:
        from conjure.interpreters.config.load import freeze

        more |= {
            "config": freeze(config),
            "config_digest": file_digest(config.path),
            "dry_run": setup.dry_run,
            "config_written": config.written,
        }
    places = Places(config.folder.resolve() if config else None, setup.root_folder)
    folders.update_manifest(setup.session_dir, **more, **places.entries(setup.session_dir))


def use_workspace(setup: Setup, folder: PathLike) -> None:
    """The root's folder is the host's business. The log knows only paths below it."""
    if setup.has_workspace:
        return
    setup.root_folder = (
        setup.config.resolve(os.fspath(folder)) if setup.config else Path(folder).expanduser().resolve()
    )
    record_config(setup)


def must(core: Core, command: cmd.Command) -> None:
    if not (outcome := core.submit(command, drain=False))["ok"]:
        raise ConfigError(str(error_of(outcome)), code=outcome["code"])


def begin(
    setup: Setup, store_dir: PathLike | None, limits: Limits, durability: str, auto_approve: bool
) -> Core:
    fsync = is_fsync(durability) and store_dir is not None
    settings = setup.settings(limits, auto_approve)
    setup.join_cluster()
    disk: Folder | Memory = Memory()
    if store_dir is not None:
        setup.session_dir = folders.create_session(store_dir, setup.name)
        disk = Folder(setup.session_dir)
        disk.lock()
    core = Core(Draft(), Journal(disk, fsync=fsync), setup)
    try:
        record_config(setup, **folders.new_manifest(setup.name))
        must(core, cmd.Configure(settings))
    except BaseException:
        core.shutdown()
        raise
    return core
