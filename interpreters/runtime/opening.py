"""Starting a session, and taking one up again."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from conjure.effects.outcomes import error_of
from conjure.interpreters.config.model import Config
from conjure.interpreters.journal.disk import Folder, Memory
from conjure.interpreters.journal.reader import JournalReader
from conjure.interpreters.journal.writer import Journal
from conjure.interpreters.runtime import store
from conjure.interpreters.runtime.core import Core
from conjure.interpreters.runtime.setup import Setup
from conjure.kernel import commands as cmd
from conjure.kernel.draft import Draft
from conjure.kernel.errors import ConfigError, JournalError
from conjure.kernel.events import Outcome
from conjure.kernel.ids import ROOT
from conjure.kernel.spec import Limits
from conjure.kernel.values import digest

PathLike = str | os.PathLike[str]
ConfigSource = PathLike | Mapping[str, Any] | Config


def loaded(source: ConfigSource, toolkits: Iterable[str] = ()) -> Config:
    from conjure.interpreters.config.load import load_config

    return source if isinstance(source, Config) else load_config(source, toolkits=toolkits)


def use_config(setup: Setup, config: Config) -> None:
    from conjure.interpreters.config.overrides import for_dry_run
    from conjure.interpreters.config.secrets import load_env, secret_values

    setup.env = load_env()
    setup.mask(secret_values(config, setup.env))
    setup.config = for_dry_run(config, setup.env) if setup.dry_run else config
    if config.org:
        from conjure.interpreters.orgs.modes import register_deliberation

        register_deliberation(config)


def _fsync(durability: str) -> bool:
    if durability not in ("fsync", "os"):
        raise ConfigError(f"durability must be 'fsync' or 'os', not {durability!r}.")
    return durability == "fsync"


def _stamp(config: Config) -> str | None:
    return digest(config.path.read_bytes()) if config.path and config.path.is_file() else None


def _record_config(setup: Setup, **more: Any) -> None:
    if setup.session_dir is None:
        return
    if config := setup.config:
        from conjure.interpreters.config.load import freeze

        folder = os.path.relpath(config.folder.resolve(), setup.session_dir)
        more |= {
            "config": freeze(config),
            "config_dir": folder,
            "config_digest": _stamp(config),
            "dry_run": setup.dry_run,
        }
    if more:
        store.update_manifest(setup.session_dir, **more)


def use_workspace(setup: Setup, folder: PathLike) -> None:
    """The root's folder is the host's business. The log knows only paths below it."""
    setup.root_folder = (
        setup.config.resolve(os.fspath(folder)) if setup.config else Path(folder).expanduser().resolve()
    )
    if setup.session_dir:
        store.update_manifest(
            setup.session_dir, workspace=os.path.relpath(setup.root_folder, setup.session_dir)
        )


def _must(core: Core, command: cmd.Command) -> None:
    if not (outcome := core.submit(command, drain=False))["ok"]:
        raise ConfigError(str(error_of(outcome)), code=outcome["code"])


def begin(
    setup: Setup, store_dir: PathLike | None, limits: Limits, durability: str, auto_approve: bool
) -> Core:
    fsync = _fsync(durability) and store_dir is not None
    settings = setup.settings(limits, auto_approve)
    setup.join_cluster()
    disk: Folder | Memory = Memory()
    if store_dir is not None:
        setup.session_dir = store.create_session(store_dir, setup.name)
        disk = Folder(setup.session_dir)
        disk.lock()
    core = Core(Draft(), Journal(disk, fsync=fsync), setup)
    try:
        _record_config(setup, **store.new_manifest(setup.name))
        _must(core, cmd.Configure(settings))
    except BaseException:
        core.shutdown()
        raise
    return core


def stored_config(folder: Path, manifest: Mapping[str, Any], toolkits: Iterable[str] = ()) -> Config | None:
    """The config that the session ran with, or its file if that has been edited since."""
    if "config" not in manifest:
        return None
    from conjure.interpreters.config.load import thaw

    config = thaw(manifest["config"], (folder / manifest.get("config_dir", ".")).resolve())
    edited = _stamp(config) not in (None, manifest.get("config_digest"))
    return loaded(config.path, toolkits) if edited and config.path else config


def reopen(
    setup: Setup,
    config: ConfigSource | None,
    limits: Limits | None,
    durability: str | None,
    auto_approve: bool,
    first: Sequence[cmd.Command],
) -> tuple[Core, str | None]:
    """Returns the session, with a notice if an unfinished write was dropped."""
    folder = setup.session_dir
    assert folder is not None
    manifest = store.continuable(folder)
    disk = Folder(folder)
    disk.lock()
    core = None
    try:
        draft = (reader := JournalReader(disk)).fold()
        if not draft.seq:
            raise JournalError(f"{disk.name} is empty: the session stopped before it began. Start it again.")
        setup.dry_run = manifest.get("dry_run", False)
        setup.root_folder = (folder / manifest["workspace"]).resolve() if "workspace" in manifest else None
        given = setup.functions
        if chosen := stored_config(folder, manifest, given) if config is None else loaded(config, given):
            use_config(setup, chosen)
        changed = chosen is not None and (
            config is not None or _stamp(chosen) != manifest.get("config_digest")
        )
        limits = limits or (chosen.runtime.limits if chosen and changed else draft.settings.limits)
        fsync = _fsync(durability or (chosen.runtime.durability if chosen else "fsync"))
        settings = setup.settings(limits, auto_approve)
        setup.join_cluster()
        core = Core(draft, Journal(disk, size=reader.size, head=reader.head, fsync=fsync), setup)
        was = draft.models
        _must(core, cmd.Resume(manifest.get("forked_from", {}).get("at", -1) + 1))
        if chosen or not was:
            _must(core, cmd.Configure(settings))
        moves = _replacements(draft, {model.id: model.llm for model in was.values()})
        for command in (*moves, *(_new_settings(draft, chosen) if chosen and changed else ()), *first):
            _must(core, command)
        _record_config(setup)
        core.proceed()
    except BaseException:
        core.shutdown() if core else disk.close()
        raise
    return core, reader.notice


def steer(session_dir: Path, commands: Sequence[cmd.Command]) -> list[Outcome]:
    """Records the user's commands in a stopped session and starts no work. A refusal is raised."""
    setup = Setup(session_dir.name, session_dir.resolve())
    manifest = store.continuable(session_dir)
    if config := stored_config(session_dir.resolve(), manifest):
        use_config(setup, config)  # for its secrets
    disk = Folder(session_dir)
    disk.lock()
    try:
        draft = (reader := JournalReader(disk)).fold()
        core = Core(draft, Journal(disk, size=reader.size, head=reader.head), setup)
        core.conductor.clock = lambda: draft.now  # the session's time stands still until it resumes
        outcomes = [core.submit(command, drain=False) for command in commands]
        core.sync()
    finally:
        disk.close()
    if refused := next((outcome for outcome in outcomes if not outcome["ok"]), None):
        raise error_of(refused)
    return outcomes


def _replacements(d: Draft, llms: Mapping[str, str]) -> list[cmd.Command]:
    """An agent whose model has left the config moves to the model that its llm names now."""
    now = {model.llm: model.id for model in reversed(d.settings.models)}
    gone = {model: now[llm] for model, llm in llms.items() if model not in d.models and llm in now}
    agents = (d.agents[address] for address in (d.agents.ids() if gone else ()))
    return [cmd.Amend(a.id, gone[a.profile.model]) for a in agents if not a.ended and a.profile.model in gone]


def _new_settings(d: Draft, config: Config) -> list[cmd.Command]:
    """A model setting that a server rejected is mended in the file, like a wrong key."""
    wanted = {
        d.labels.get(f"{ROOT} {role.role}"): role.settings
        for role in (config.org.agents if config.org else ())
    }
    wanted |= {ROOT: config.root.settings} if config.root else {}
    agents = (d.agents[address] for address in wanted if address and address in d.agents)
    return [
        cmd.Amend(agent.id, settings=dict(wanted[agent.id] or {}))
        for agent in agents
        if not agent.ended and (agent.profile.settings or {}) != (wanted[agent.id] or {})
    ]
