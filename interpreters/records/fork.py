"""A new session that begins as a copy of another's first events, which are not paid for again."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from conjure.effects.programs.org.chart import ARTIFACTS
from conjure.interpreters.records.transfer import copy_session
from conjure.interpreters.runtime.resuming import CONFIG_CHANGED, config_for_secrets
from conjure.interpreters.session.setup import COPIES
from conjure.interpreters.store import folders
from conjure.interpreters.store.attachments import StoredFiles, stored_in
from conjure.interpreters.store.files import FileStore
from conjure.interpreters.store.journal import Journal
from conjure.interpreters.store.locations import in_database, store_at
from conjure.interpreters.store.places import DEMO, Places, locate, original_of
from conjure.interpreters.store.reader import JournalReader
from conjure.interpreters.system.files import File
from conjure.interpreters.system.staging import staging
from conjure.interpreters.tools.protection.disk import is_real_folder
from conjure.interpreters.tools.protection.policy import Protection
from conjure.interpreters.tools.workspace import Workspace
from conjure.interpreters.trees import copying, private_git, reading
from conjure.interpreters.trees.git import FilesError
from conjure.interpreters.trees.lasting import OWN, fetch_workspace
from conjure.interpreters.trees.objects import TREES, Trees
from conjure.interpreters.trees.scanning import Scanner
from conjure.interpreters.trees.whole_copies import copy_files, copy_workspace
from conjure.kernel.events import Noted
from conjure.kernel.ids import USER
from conjure.kernel.state import State
from conjure.projections.files import FileHistory
from conjure.support.errors import ConfigError, JournalError


def fork(source: Path, at: int, *, name: str | None = None, store_dir: Path | None = None) -> Path:
    """Copies events 0 to `at`, less any batch that `at` would split, and returns the folder to resume.

    The fork gets its own copy of the files as they were then, or as they are now if none were recorded. It
    appears whole or not at all.
    """
    source = source.resolve()
    manifest = folders.continuable(source)
    places = locate(source, manifest)
    name = name or f"{source.name[:60]}-fork-{folders.fresh_name()[-4:]}"
    target = folders.free_folder(store_dir or source.parents[1], name)
    fetch_workspace(source)
    with staging(target.parent, target.parent) as scratch:
        folders.make_parts(made := scratch / "fork")
        kept, head = _copy_prefix(source, made, at)
        _copy_stored_files(source, made)
        predates_config, past = _read_on(source, kept)
        origin = {"session": source.name, "at": kept - 1, "head": head, "predates_config": predates_config}
        original = places.workspace or original_of(source, manifest)
        protection = Protection.of(config_for_secrets(source, manifest), source.parents[1])
        with Trees(made) as trees:
            tree = _inherit_trees(trees, source, past.tree_at(USER, kept - 1))
            _copy_folders(trees, tree, source, places.workspace, protection, target.parent)
            if (top := made / OWN).is_dir():
                with suppress(FilesError):  # what `apply` counts the fork's changes from
                    origin["tree"] = Scanner(trees, protection, top, original or top).scan(tree)
        origin["has_old_files"] = tree is not None
        links = {"source": source, "original": original}
        entries = manifest | folders.new_manifest(name) | Places(places.project).entries(target)
        entries |= {key: path and os.path.relpath(path, target) for key, path in links.items()}
        entries |= {"forked_from": origin, "service": None}
        FileStore(made).update_manifest(**entries)
        if in_database(target):
            copy_session(made, target, entries)
            return target
        if folders.free_folder(target.parents[1], name).exists():  # a session that never began
            shutil.rmtree(target)
        made.rename(target)
    return target


def why_not_forked(source: Path, then: State) -> str | None:
    """What `conjure fork` alone could not do from this state."""
    manifest = folders.read_manifest(source)
    if "archive" in manifest:
        return "This is an export, which cannot be forked. Run it where the original is."
    if any(program.profile.kind == "function" for program in then.programs.values()):
        return "This only makes the copy. To go on, run the durable function again, in the new session."
    is_python = any(agent.profile.engine == "scripted" and not agent.ended for agent in then.agents.values())
    if is_python and DEMO not in manifest:
        return "Its agents are Python functions, which the log does not hold, so the command cannot run them."
    if not (then.messages or then.programs or DEMO in manifest):
        return "The session had no task yet. Unless its config has one, add --task."
    return None


def _copy_stored_files(source: Path, made: Path) -> None:
    theirs, ours = StoredFiles(store_at(source)), StoredFiles(FileStore(made))
    needed = {one.hash: one for event in JournalReader(made).events() for one in stored_in(event)}
    for content in needed.values():
        with suppress(JournalError):  # a fork is also how a damaged session is rescued
            ours.keep(File.known(content, theirs.data(content)))


def _read_on(source: Path, kept: int) -> tuple[bool, FileHistory]:
    """Whether the config changed after the events that are kept, and the history of the files."""
    is_reconfigured, past = False, FileHistory()
    try:
        for event in JournalReader(source).events():
            past.add(event)
            is_reconfigured |= event.seq >= kept and isinstance(event, Noted) and event.kind == CONFIG_CHANGED
    except JournalError:  # a fork is also how a damaged log is rescued
        return True, past
    return is_reconfigured, past


def _inherit_trees(trees: Trees, source: Path, tree: str | None) -> str | None:
    """The tree to start from. A log that came here without its store of trees has none."""
    if not (source / TREES / "salt").exists():
        return None
    trees.adopt(Trees(source))
    return tree


def _copy_folders(
    trees: Trees,
    tree: str | None,
    source: Path,
    workspace: Path | None,
    protection: Protection,
    sessions: Path,
) -> None:
    """What the tree leaves out is copied as it is now. Isolated copies are made when they are needed."""
    made, top = trees.path.parent, workspace or source / OWN
    left_out = {top / name for name in reading.left_out(trees, tree)} if tree else {top}
    above = {folder for path in left_out for folder in path.parents}

    def is_recorded(path: Path) -> bool:
        return not (path in above and is_real_folder(path)) and left_out.isdisjoint((path, *path.parents))

    if workspace is None:
        copy_files(top, made / OWN, is_recorded)
    elif workspace.is_dir():
        copy_workspace(Workspace(workspace, protection), made / OWN, sessions, is_recorded)
    if tree:
        copying.check_out(trees, tree, made / OWN, top)
    if workspace and (made / OWN).is_dir():
        private_git.fence(made / OWN)
    copy_files(source / "workspaces", made / "workspaces", {source / OWN, source / COPIES}.__contains__)
    if not (made / ARTIFACTS).is_symlink() and (workspace or tree):  # last, so that they keep their names
        copy_files(source / ARTIFACTS, made / ARTIFACTS)
    copy_files(source / "engines", made / "engines")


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
