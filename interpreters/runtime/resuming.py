"""Taking a session up again, under its config as that is today."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from attrs import evolve, frozen

from conjure.interpreters.config.model import Config
from conjure.interpreters.config.skills import Library
from conjure.interpreters.config.workflow_root import is_workflow, workflow_folder
from conjure.interpreters.executors.dispatch import Executors
from conjure.interpreters.runtime import opening
from conjure.interpreters.runtime.opening import ConfigSource
from conjure.interpreters.session.host import SessionHost
from conjure.interpreters.session.setup import Setup
from conjure.interpreters.store import folders
from conjure.interpreters.store.locations import store_at
from conjure.interpreters.store.places import (
    Places,
    file_digest,
    has_own_workspace,
    known_places,
    locate,
    original_of,
)
from conjure.kernel import commands as cmd
from conjure.kernel.events import RULES_VERSION
from conjure.kernel.ids import ROOT, USER
from conjure.kernel.spec import Limits, Settings
from conjure.kernel.state import State
from conjure.kernel.status import needs_recovery
from conjure.support.errors import ConfigError, JournalError

Confirm = Callable[[Sequence[str]], bool]
CONFIG_CHANGED = "config_changed"  # the kind of note that lists the changes
_SET_BY_FLAGS = ("budget", "default", "llms")


@frozen(kw_only=True)
class Resumption:
    """The keywords of `Runtime.resume`."""

    config: ConfigSource | None
    model: str | None = None
    limits: Limits | None = None
    durability: str | None = None
    auto_approve: bool = False
    confirm: Confirm | None = None
    first: Sequence[cmd.Command] = ()


@frozen
class Configs:
    old: Config
    new: Config
    changes: Sequence[str] = ()


def reopen(setup: Setup, asked: Resumption) -> tuple[SessionHost, str | None]:
    """Returns the session, with a notice if an unfinished write was dropped."""
    folder = setup.session_dir
    assert folder is not None
    manifest = folders.continuable(folder)
    recorder, host = opening.recorder_of(store := setup.owned or store_at(folder), setup), None
    try:
        if not (d := recorder.machine.view).seq:
            raise JournalError(f"{store.name} is empty: the session stopped before it began. Start it again.")
        setup.dry_run = manifest.get("dry_run", False)
        places = (locate if asked.config is None else known_places)(folder, manifest)
        was, notes, is_served = d.settings, list[cmd.Command](), setup.shared is not None
        setup.root_folder = None if is_served else places.workspace
        origin = manifest.get("forked_from", {})
        # A fork's log may stop short of edits that its source, and so its manifest, has taken in.
        is_whole = bool(origin.get("predates_config") and origin["at"] == d.seq - 1)
        # A service opens a session again and again, which must not take back a top-up or a revocation.
        is_whole |= asked.config is not None and not is_served
        limits, durability = was.limits, "fsync"
        setup.has_workspace = has_own_workspace(manifest) or is_served
        setup.copied_from = None if is_served else original_of(folder, manifest)
        if configs := _choose(setup, d, manifest, places, asked):
            opening.use_config(setup, configs.new)
            setup.secrets.has_unnamed = manifest.get("versions", {}).get("format") == 1
            notes += [cmd.Note(USER, CONFIG_CHANGED, list(configs.changes))] if configs.changes else []
            if (path := configs.new.path) and not path.is_file():
                gone = f"{path.name} is gone, so the session keeps its config. --config names another."
                notes.append(cmd.Note(USER, "warning", gone))
            if not is_served:
                notes += [cmd.Note(USER, "warning", text) for text in Library(configs.new).warnings]
                notes += _move_workspace(setup, d, manifest, configs)
            durability = configs.new.runtime.durability
            if is_whole or configs.old.runtime.limits != configs.new.runtime.limits:
                limits = configs.new.runtime.limits
        fsync = opening.is_fsync(asked.durability or durability)
        recorder.journal.fsync = fsync or recorder.journal.syncs_by_itself
        notes += opening.restore_files(setup, d)
        settings = opening.settings_of(setup, asked.limits or limits, asked.auto_approve)
        opening.join_cluster(setup)
        host = SessionHost(recorder, setup, Executors)
        if not is_served or needs_recovery(d) or d.rules != RULES_VERSION:
            opening.must(host, cmd.Resume(origin.get("at", -1) + 1, store.overdue() if is_served else None))
        for command in notes:
            opening.must(host, command)
        if configs or not was.models:
            opening.configure(host, settings)
        for command in _amendments(d, setup, was, configs, asked, is_whole=is_whole):
            opening.must(host, command)
        opening.record_config(setup)
        store.set_due(host.clock())
        host.sync()
        host.start_work()
    except BaseException:
        host.shutdown() if host else store.close()
        setup.close()
        raise
    return host, recorder.notice


def _choose(
    setup: Setup, d: State, manifest: Mapping[str, Any], places: Places, asked: Resumption
) -> Configs | None:
    """Nothing of a wider config is loaded or logged until the user has agreed to it."""
    if asked.config is None and "config" not in manifest:
        return None
    from conjure.interpreters.config.load import freeze, thaw
    from conjure.interpreters.config.secrets import load_env
    from conjure.interpreters.runtime import changes, overrides

    if asked.config is None:
        configs = _as_edited(manifest, places, setup.functions, is_script=is_workflow(d))
        wider = changes.widenings(configs.old, configs.new) if configs.changes else []
        if wider and not (asked.confirm and asked.confirm(wider)):
            raise ConfigError(
                "\n  ".join([f"{configs.new.path} now allows more than this session did:", *wider])
                + f"\nIf that is your change, pass --config {configs.new.path}, or config= in Python.",
                code="wider_config",
            )
    else:
        new = opening.loaded(asked.config, setup.functions)
        new = evolve(new, root=None, org=None) if is_workflow(d) else new
        if setup.shared and manifest.get("config") == setup.shared.recorded_config["config"]:
            return Configs(new, new)
        old = thaw(manifest.get("config", {}), places.project or new.folder)
        before = manifest.get("config_written") or freeze(old)
        is_loaded = not isinstance(asked.config, Config)  # a Config may have been altered since it was read
        edits = changes.differences(before, new.written if is_loaded else freeze(new))
        configs = Configs(old, new, [str(edit) for edit in edits])
    if ROOT in d.agents and bool(configs.old.org) != bool(configs.new.org) and "config" in manifest:
        kind = "an org" if configs.old.org else "no org"
        raise configs.new.error((), f"this session began with {kind}. Resume it with such a config.")
    if asked.model and setup.dry_run:
        raise ConfigError(f"{setup.name} is a dry run, and stays one. Start a new run with that model.")
    return (
        evolve(configs, new=overrides.with_model(configs.new, asked.model, load_env()))
        if asked.model
        else configs
    )


def _as_edited(
    manifest: Mapping[str, Any], places: Places, toolkits: Iterable[str], *, is_script: bool = False
) -> Configs:
    from conjure.interpreters.config.load import freeze, thaw
    from conjure.interpreters.runtime import changes

    old = thaw(manifest["config"], places.project or Path.cwd())
    written = manifest.get("config_written")
    if old.path is None or not old.path.is_file():
        return Configs(old, evolve(old, written=written))
    today = opening.loaded(old.path, toolkits)
    edits = list(changes.differences(written or freeze(old), today.written))
    if written is None:  # format 1 kept the config only with its flags applied, which are no edits
        is_edited = file_digest(old.path) != manifest.get("config_digest")
        edits = [edit for edit in edits if edit.new is not None or edit.where[-1] not in _SET_BY_FLAGS]
        edits = [edit for edit in edits if is_edited or edit.where[0] == "mcp_servers"]
    edits = [edit for edit in edits if not (is_script and edit.where[0] in ("root", "org"))]
    new = thaw(changes.patched(manifest["config"], edits), old.folder) if edits else old
    new = evolve(new, llms=new.llms or today.llms, lines=today.lines, written=today.written)
    return Configs(old, new, [str(edit) for edit in edits])


def stored_config(folder: Path, manifest: Mapping[str, Any]) -> Config | None:
    """The config that the session ran with, and the edits to its file since."""
    return _as_edited(manifest, locate(folder, manifest), ()).new if "config" in manifest else None


def config_for_secrets(folder: Path, manifest: Mapping[str, Any]) -> Config:
    """A mistake in the file must not keep anyone from reading or steering a stopped session."""
    from conjure.interpreters.config.load import thaw

    with suppress(ConfigError):
        return stored_config(folder, manifest) or Config()
    return thaw(manifest["config"], known_places(folder, manifest).project or Path.cwd())


def _move_workspace(
    setup: Setup, d: State, manifest: Mapping[str, Any], configs: Configs
) -> list[cmd.Command]:
    old, new = (
        config.workflow if is_workflow(d) else config.org or config.root
        for config in (configs.old, configs.new)
    )
    is_lost = bool(manifest.get("workspace")) and setup.root_folder is None
    if new is None and is_lost:
        raise configs.new.error(
            (), "the session has moved, and this config has no root to name its workspace."
        )
    was = configs.old.resolve(old.sandbox_dir) if old and old.sandbox_dir else None
    wanted = configs.new.resolve(new.sandbox_dir) if new and new.sandbox_dir else None
    is_same_text = old and new and old.sandbox_dir == new.sandbox_dir
    # A mapping's relative path would follow the current folder around, as would a workflow's default.
    is_same = wanted == was or (is_same_text and (configs.new.path is None or is_workflow(d)))
    if new is None or (is_same and not is_lost and ROOT in d.agents):
        return []
    if has_own_workspace(manifest):
        kept = "A fork keeps its own copy of the workspace."
        return [] if is_same or "forked_from" not in manifest else [cmd.Note(USER, "warning", kept)]
    setup.root_folder = workflow_folder(configs.new) if is_lost and is_workflow(d) else wanted
    where = setup.root_folder.name if setup.root_folder else "the session's own folder"
    moved = cmd.Note(USER, "warning", f"The workspace is now {where}.")
    return [moved, cmd.ForgetApprovals()] if ROOT in d.agents else []


def _amendments(
    d: State, setup: Setup, was: Settings, configs: Configs | None, asked: Resumption, *, is_whole: bool
) -> list[cmd.Command]:
    commands = list(asked.first)
    if configs:
        from conjure.interpreters.runtime.amendments import Amendments
        from conjure.interpreters.runtime.overrides import for_dry_run

        assert setup.config is not None
        old = for_dry_run(configs.old, setup.env) if setup.dry_run else configs.old
        ours = Amendments(d, was, old, setup.config, is_whole, list(setup.functions)).commands()
        given = {command.address for command in commands if isinstance(command, cmd.SetBudget)}
        commands[:0] = [c for c in ours if not (isinstance(c, cmd.SetBudget) and c.address in given)]
    # A move to an unpriced model needs the ceiling lifted first; a new ceiling needs the priced model.
    return sorted(commands, key=lambda c: _stage(c) if ROOT in d.agents else 0)


def _stage(command: cmd.Command) -> int:
    if isinstance(command, cmd.SetBudget) and command.usd is None:
        return 0
    return 1 if isinstance(command, cmd.Reauthorize | cmd.Amend) else 2
