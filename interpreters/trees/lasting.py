"""Lets a session in a database go on on another machine. For one in a folder, none of this does anything.

The database holds the record of its files, and a workspace is made again from the tree that the log names.
"""

import json
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

from conjure.effects.programs.org.chart import ARTIFACTS
from conjure.interpreters.store import locations, org_records, snapshots
from conjure.interpreters.store.protocol import Store, SyncsByItself
from conjure.interpreters.tools.protection.disk import children, is_real_folder
from conjure.interpreters.trees import copying, git, reading
from conjure.interpreters.trees.objects import TREES, Trees, Why
from conjure.interpreters.trees.plain_copies import remove
from conjure.kernel.ids import USER
from conjure.kernel.state import State

if TYPE_CHECKING:
    from conjure.interpreters.store.postgres.store import PostgresStore

OWN = "workspaces/root"  # below the session's folder
HOLDS = "holds.json"  # which session the folder is of, and which trees it has
_EARLIER = "earlier"  # in its place: the last tree that the workspace was known to have
PLACES = (
    f"{TREES}/salt",
    f"{TREES}/objects/pack/pack-*.pack",
    f"{TREES}/objects/pack/pack-*.idx",
    f"{ARTIFACTS}/**/*",
    f"{org_records.FOLDER}/*.sqlite",
)
_locks = [threading.RLock() for _ in range(64)]  # each for many folders


def send_files(store: Store, folder: Path) -> None:
    """For the owner, before it logs anything that names them."""
    if isinstance(store, SyncsByItself):
        from conjure.interpreters.store.postgres import files

        files.send(cast("PostgresStore", store), folder, PLACES)


def note_tree(folder: Path, copy: str, tree: str) -> None:
    """Once it is logged."""
    if locations.in_database(folder):
        session, trees = _held(folder)
        _note(folder, session, {**trees, copy: tree})


def note_held(folder: Path, session: int | None, d: State) -> None:
    _note(folder, session, _trees_of(d))


def fetch_record(folder: Path) -> None:
    """For a reader."""
    with _lock_of(folder):
        if store := _owned_elsewhere(folder):
            if _held(folder)[0] != store.id:
                _start_afresh(folder, store.id)
            _fetch(folder, TREES)


def fetch_workspace(folder: Path) -> None:
    """For a reader."""
    with _lock_of(folder):
        if store := _owned_elsewhere(folder):
            restore(folder, snapshots.live(store)[0].view, is_own="workspace" not in store.manifest())


def _owned_elsewhere(folder: Path) -> "PostgresStore | None":
    """An owner's folder is ahead of the database, so a reader in its process leaves that alone."""
    store = locations.in_database(folder)
    return store if store and store.session not in store.database.writer.leases else None


def _lock_of(folder: Path) -> threading.RLock:
    return _locks[hash(folder) % len(_locks)]


def restore(folder: Path, d: State, *, is_own: bool) -> list[str]:
    """Makes the folder as the log has it, unless it is so already. Returns what the record lacks.

    Without `is_own` the session works in a folder of the user's, which is left alone.
    """
    if (store := locations.in_database(folder)) is None:
        return []
    with _lock_of(folder):
        return _restore(store, folder, d, is_own)


def _restore(store: "PostgresStore", folder: Path, d: State, is_own: bool) -> list[str]:
    (session, held), wanted = _held(folder), _trees_of(d)
    if session == store.id and wanted.items() <= held.items():
        _fetch(folder, "")
        return []
    lacking, earlier = [], held.get(USER) or held.get(_EARLIER)
    if session == store.id and earlier and is_own:
        distrust(folder)
        _clear(folder / "workspaces", {folder / OWN}, set())  # isolated copies
        for note in (folder / TREES).glob("*.*"):  # of calls that ran here before
            note.unlink()
    else:
        _start_afresh(folder, store.id)
        earlier = None
    if USER in wanted and is_own:
        _fetch(folder, TREES)
        lacking = _check_out(folder, wanted[USER], earlier, Path(store.manifest().get("home", folder)) / OWN)
    if d.seq:  # artifacts come last, so that they replace what the tree has of them
        _fetch(folder, "")
    note_held(folder, store.id, d)  # an isolated copy is made from its tree when it is needed
    return lacking


def distrust(folder: Path) -> None:
    """Has the next owner here make the recorded files again."""
    session, held = _held(folder)
    if earlier := held.get(USER):
        _note(folder, session, {_EARLIER: earlier})
    elif _EARLIER not in held:
        (folder / HOLDS).unlink(missing_ok=True)


def _check_out(folder: Path, tree: str, earlier: str | None, was_at: Path) -> list[str]:
    """What the `earlier` tree left out is nowhere else, so it stays, if it still has a place."""
    with Trees(folder) as trees:
        if not trees.has(tree):  # the log came here without its record of files
            return ["all of its files"]

        def has_place(path: str) -> bool:
            entry, parent = reading.entry_at(trees, tree, path), path.rpartition("/")[0]
            above = reading.entry_at(trees, tree, parent) if parent else None
            return not (entry and entry.why is None) and (not parent or bool(above and above.is_folder))

        old = reading.left_out(trees, earlier) if earlier and trees.has(earlier) else {}
        kept = {folder / OWN / path for path in old if has_place(path)}
        _clear(folder / OWN, kept, {parent for path in kept for parent in path.parents})
        copying.check_out(trees, tree, folder / OWN, was_at)

        def is_here(path: str) -> bool:
            return path in old and reading.entry_at(trees, earlier or "", path) == reading.entry_at(
                trees, tree, path
            )

        return [p for p, why in reading.left_out(trees, tree).items() if why != Why.CACHE and not is_here(p)]


def _clear(folder: Path, kept: set[Path], above: set[Path]) -> None:
    for path in set(children(folder)) - kept:
        if not is_real_folder(path):
            path.unlink()
        elif path in above:
            path.chmod(0o700)
            _clear(path, kept, above)
        else:
            remove(path)


def tidy(folder: Path) -> None:
    """A folder with nothing in it is not worth keeping for the session's return."""
    if locations.in_database(folder):
        paths = (path for path in folder.rglob("*") if path != folder / HOLDS)
        if all(
            path.is_dir() and not path.is_relative_to(folder / OWN) or path == folder / OWN for path in paths
        ):
            remove(folder)


def clear_deleted(root: Path) -> None:
    """Removes what this machine has of sessions that another has deleted."""
    if database := locations.database_at(root):
        held = {folder: session for folder in children(root / "sessions") if (session := _held(folder)[0])}
        alive = database.heads(list(held.values())) if held else {}
        for folder, session in held.items():
            if session not in alive and _held(folder)[0] == session:
                remove(folder)


def _trees_of(d: State) -> dict[str, str]:
    return {copy: files.tree for copy, files in d.files.items() if files.tree}


def _fetch(folder: Path, below: str) -> None:
    from conjure.interpreters.store.postgres import files

    store = locations.in_database(folder)
    assert store
    files.fetch(store, folder, below)
    if (folder / TREES / "salt").exists() and not (folder / TREES / "HEAD").exists():
        git.initialise(folder / TREES)


def _start_afresh(folder: Path, session: int | None) -> None:
    remove(folder)
    (folder / "workspaces").mkdir(parents=True)
    _note(folder, session, {})


def _held(folder: Path) -> tuple[int | None, dict[str, str]]:
    with suppress(OSError, ValueError):
        session, trees = json.loads((folder / HOLDS).read_bytes())
        return session, trees
    return None, {}


def _note(folder: Path, session: int | None, trees: Mapping[str, str]) -> None:
    (folder / HOLDS).write_text(json.dumps([session, trees]))
