"""Copying a session to another store, and deleting one. Each happens whole or not at all."""

import os
from collections import deque
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from conjure.interpreters.records.files import Stopped
from conjure.interpreters.runtime.steering import ask_service_to_let_go, is_served
from conjure.interpreters.store import folders, snapshots
from conjure.interpreters.store.files import BLOBS, JOURNAL, MANIFEST, SNAPSHOTS, FileStore, sync_folder
from conjure.interpreters.store.locations import in_database, store_at
from conjure.interpreters.store.places import known_places
from conjure.interpreters.store.protocol import Store
from conjure.interpreters.store.reader import JournalReader
from conjure.interpreters.system.staging import staging
from conjure.interpreters.trees import lasting, reading
from conjure.interpreters.trees.objects import Why
from conjure.interpreters.trees.plain_copies import remove
from conjure.interpreters.trees.whole_copies import copy_files
from conjure.kernel.ids import USER
from conjure.support.errors import JournalError

LINES_AT_ONCE = 2000
_NOT_COPIED = (JOURNAL, MANIFEST, BLOBS, SNAPSHOTS, lasting.HOLDS, "control.json", "daemon.log", "engines")


def copy_session(source: Path, target: Path, manifest: dict[str, Any] | None = None) -> list[str]:
    """The log is the same, byte for byte. Returns the files that a database cannot hold, as no tree does."""
    theirs, manifest = store_at(source), manifest or _manifest_for(source, target)
    ask_service_to_let_go(source)
    before = theirs.extent()
    if theirs.is_being_written():
        raise _running(source)
    lasting.fetch_workspace(source)
    with staging(target.parent, target.parent) as scratch:
        copy_files(source, made := scratch / "copy", {source / name for name in _NOT_COPIED}.__contains__)
        folders.make_parts(made)
        row = in_database(target.with_name(f".{os.urandom(8).hex()}"))  # no session can have such a name
        ours: Store = row or FileStore(made)
        ours.own()
        try:
            _copy_store(theirs, ours, manifest)
            if theirs.is_being_written() or theirs.extent() != before:
                raise _running(source)
            if row:
                lasting.send_files(row, made)
                lasting.note_held(made, row.id, snapshots.live(ours)[0].view)
                row.set_due(None)  # until its files are recorded
                row.take_name(target.name)
        except BaseException:
            with suppress(JournalError):
                row.erase() if row else None
            raise
        finally:
            ours.close()
        if row or folders.free_folder(target.parents[1], target.name).exists():  # a session that never began
            remove(target)
        made.rename(target)
    sync_folder(target.parent)
    with Stopped(target) as session:  # which also tells its service when it is due
        if not row or session.setup.root_folder or not any((target / lasting.OWN).glob("*")):
            return []
        left_out = reading.left_out(session.trees, session.tracker(USER).look())
    return [path for path, why in left_out.items() if why != Why.CACHE]


def _running(folder: Path) -> JournalError:
    return JournalError(f"The session {folder.name} is running. Stop it first, or wait.", code="locked")


def _manifest_for(source: Path, target: Path) -> dict[str, Any]:
    """Its paths are relative to the session's folder."""
    manifest = folders.continuable(source)
    links = (key for key in ("source", "original") if key in manifest)
    moved = {key: os.path.relpath((source / manifest[key]).resolve(), target) for key in links}
    return manifest | moved | known_places(source, manifest).entries(target) | {"session": target.name}


def _copy_store(theirs: Store, ours: Store, manifest: dict[str, Any]) -> None:
    reader = JournalReader(theirs)
    deque(reader.raw_batches(), maxlen=0)  # it checks each line, and finds the last whole batch
    for key in theirs.blob_names():
        ours.put_blob(key, theirs.blob(key))
        ours.sync()
    ours.truncate(count := 0)
    with closing(theirs.read()) as lines:
        while some := list(islice(lines, min(LINES_AT_ONCE, reader.count - count))):
            ours.append(count, some)
            ours.sync()
            count += len(some)
    for name in theirs.snapshot_names():
        with suppress(OSError):  # it is only a cache
            ours.put_snapshot(name, theirs.snapshot(name))
        ours.sync()
    ours.update_manifest(**manifest)
    ours.sync()


def delete_session(folder: Path) -> None:
    """A service that has it open in a database loses it, as to a takeover. Other owners must stop first."""
    if row := in_database(folder):
        if row.is_being_written() and not is_served(folder):
            raise _running(folder)
        row.erase()
        return remove(folder)
    with closing(FileStore(folder)) as store, staging(folder.parent, folder.parent) as scratch:
        store.own()
        with suppress(JournalError):  # a service removes a mark that has no session
            store.set_due(None)
        folder.rename(scratch / "deleted")
        sync_folder(folder.parent)
        return remove(scratch / "deleted")
