"""A new session that begins as a copy of another's first events, which are not paid for again."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from conjure.interpreters.runtime.resuming import CONFIG_CHANGED, config_for_secrets
from conjure.interpreters.store import folders
from conjure.interpreters.store.files import FileStore
from conjure.interpreters.store.journal import Journal
from conjure.interpreters.store.places import Places, locate
from conjure.interpreters.store.reader import JournalReader
from conjure.interpreters.system.staging import staging
from conjure.interpreters.tools.protection import git, stand_ins
from conjure.interpreters.tools.protection.disk import read_small
from conjure.interpreters.tools.protection.names import Rule
from conjure.interpreters.tools.protection.policy import Protection
from conjure.interpreters.tools.workspace import Workspace
from conjure.kernel.events import Noted
from conjure.support.errors import ConfigError, JournalError

MAX_ENTRIES = 1_000_000


def fork(source: Path, at: int, *, name: str | None = None, store_dir: Path | None = None) -> Path:
    """Copies events 0 to `at`, less any batch that `at` would split, and returns the folder to resume.

    The log does not hold files. The fork gets its own copy of the workspace as it is now, not as it was at
    `at`. It appears whole or not at all.
    """
    source = source.resolve()
    manifest = folders.continuable(source)
    places = locate(source, manifest)
    name = name or f"{source.name[:60]}-fork-{folders.fresh_name()[-4:]}"
    target = folders.free_folder(store_dir or source.parents[1], name)
    with staging(target.parent, target.parent) as scratch:
        folders.make_parts(made := scratch / "fork")
        kept, head = _copy_prefix(source, made, at)
        if places.workspace and places.workspace.is_dir():
            protection = Protection.of(config_for_secrets(source, manifest), source.parents[1])
            _copy_workspace(Workspace(places.workspace, protection), made / "workspaces/root", target.parent)
        for part in ("workspaces", "engines"):  # last, so that an org's artifacts keep their names
            _copy_files(source / part, made / part, lambda path: False)
        origin = {"forked_from": {"session": source.name, "at": kept - 1, "head": head}}
        origin["forked_from"]["predates_config"] = _is_reconfigured_after(source, kept)
        entries = manifest | folders.new_manifest(name) | origin | Places(places.project).entries(target)
        FileStore(made).update_manifest(**entries)
        if folders.free_folder(target.parents[1], name).exists():  # a session that never began
            shutil.rmtree(target)
        made.rename(target)
    return target


def _is_reconfigured_after(source: Path, kept: int) -> bool:
    with suppress(JournalError):  # a fork is also how a damaged log is rescued
        later = islice(JournalReader(source).events(), kept, None)
        return any(isinstance(event, Noted) and event.kind == CONFIG_CHANGED for event in later)
    return True


def _copy_workspace(workspace: Workspace, target: Path, sessions: Path) -> None:
    """With stand-ins for its credentials, which a second name might no longer protect in the copy."""
    if workspace.survey.gap:
        raise ConfigError(f"The workspace cannot be copied for the fork: {workspace.survey.gap}.")
    rules, hidden = workspace.survey.rules, list[Path]()

    def is_left_out(path: Path) -> bool:
        if path == sessions or path.name == ".conjure" or Rule.STORE in rules.rule(path):
            return True
        if path.name == ".git" and path.is_file():  # a worktree's would lead commits to the source's branch
            return (read_small(path) or b"").startswith(b"gitdir: /") or not rules.holds(
                git.pointed_at(path).resolve()
            )
        if is_hidden := workspace.hides(path) and not path.is_symlink():
            hidden.append(path)
        return is_hidden

    _copy_files(workspace.root, target, is_left_out)
    for path in hidden:  # git would take one that is missing for deleted
        stand_ins.make(path, rules.rule(path), target / path.relative_to(workspace.root), rules)


def _copy_files(source: Path, target: Path, is_left_out: Callable[[Path], bool]) -> None:
    """Sockets and pipes cannot be copied. A link into the source would let the fork change it."""
    links, seen = list[Path](), 0

    def ignored(folder: str, names: list[str]) -> list[str]:
        nonlocal seen
        paths = [Path(folder, name) for name in names]
        if (seen := seen + len(paths)) > MAX_ENTRIES:
            raise ConfigError(
                f"{source} has over {MAX_ENTRIES:,} files, which is too many to copy for a fork."
            )
        links.extend(path for path in paths if path.is_symlink() and path.readlink().is_absolute())
        return [p.name for p in paths if is_left_out(p) or not (p.is_symlink() or p.is_dir() or p.is_file())]

    if not source.is_dir():
        return
    try:
        shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True, ignore=ignored)
    except shutil.Error as error:
        raise ConfigError(f"The workspace cannot be copied for the fork: {error.args[0][0][2]}") from None
    for link in links:
        if (leads := link.readlink()).is_relative_to(source) and (
            copy := target / link.relative_to(source)
        ).is_symlink():
            copy.unlink()
            copy.symlink_to(os.path.relpath(leads, link.parent))


def _copy_prefix(source: Path, target: Path, at: int) -> tuple[int, str]:
    store, reader, kept = FileStore(target), JournalReader(source), 0
    store.own()
    journal = Journal(store)
    try:
        for lines in reader.raw_batches():
            if kept + len(lines) > at + 1:
                break
            journal.append_lines(lines)
            if (kept := kept + len(lines)) == at + 1:
                break  # without reading on, since what follows may be damaged
        else:
            raise ConfigError(f"{source.name} has events 0 to {kept - 1}, so it cannot be forked at {at}.")
        if not kept:
            raise ConfigError(
                f"Event {at} is before the session's start is complete. `conjure log` shows the numbers."
            )
        journal.sync()
    finally:
        journal.close()
    return kept, journal.head
