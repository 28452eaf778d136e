"""Opens a record of files for reading, be it a session's or an export's.

An export has `files.jsonl` in place of a repository, whose settings git would obey. A line is one of:

    {"version": 0, "path": "a.txt", "text": "..."}      or "base64"; they count from 0
    {"tree": NAME, "from": NAME or null, "set": {PATH: LEAF or null}}

A NAME is the log's, and says nothing of the scrubbed content. A LEAF is [mode, version], [] for an empty
folder, or the reason why the path is left out.
"""

import base64
import json
import os
import stat
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from conjure.interpreters.store.folders import read_manifest
from conjure.interpreters.trees.git import FilesError
from conjure.interpreters.trees.lasting import fetch_record
from conjure.interpreters.trees.objects import EMPTY, FOLDER, LEFT_OUT, LINK, TREES, Entry, Folder, Trees, Why
from conjure.interpreters.trees.scanning import MAX_DEPTH

FILES = "files.jsonl"
MAX_BYTES = 500 * 1024 * 1024
MAX_ENTRIES = 10_000_000  # in all the versions of all folders, which a short file could make vast
Edits = Mapping[str, Entry | None]


class TooManyEntries(ValueError):
    pass


class Folders:
    """Trees in memory, each made from another by setting its files, empty folders and what is left out."""

    def __init__(self) -> None:
        self.by_name: dict[str, Folder] = {EMPTY: {}}
        self._entries = 0

    def add(self, name: str, base: str | None, edits: Edits) -> None:
        top = self._edited(base or EMPTY, edits)
        self.by_name.setdefault(name, self.by_name[top])

    def _edited(self, oid: str, edits: Edits) -> str:
        held, inner = dict(self.by_name[oid]), defaultdict[str, dict[str, Entry | None]](dict)
        self._entries += len(held) + len(edits) + 10
        if self._entries > MAX_ENTRIES:
            raise TooManyEntries(f"its folders have over {MAX_ENTRIES:,} entries")
        for path, entry in edits.items():
            name, _, rest = path.partition("/")
            inner[name][rest] = entry
        for name, below in inner.items():
            old = held.pop(name, None)
            if leaf := below.pop("", None):
                held[name] = leaf
            elif below and (new := self._edited(old.oid if old and old.is_folder else EMPTY, below)) != EMPTY:
                held[name] = Entry(FOLDER, new)
        if held:
            self.by_name[oid := f"{len(self.by_name):040x}"] = held
        return oid if held else EMPTY


class _Exported(Trees):
    """Git holds only the files' bytes, in a repository that we made."""

    def __init__(self, scratch: Path) -> None:
        super().__init__(scratch, fsync=False)
        self._read = Folders()

    def folder(self, oid: str) -> Folder:
        return self._read.by_name[oid] if oid in self._read.by_name else super().folder(oid)

    def load(self, file: IO[bytes]) -> None:
        versions: list[str] = []
        with self.adding() as pack:
            for number, line in enumerate(file, 1):
                try:
                    row = json.loads(line)
                    if "tree" in row:
                        edits = {_checked(path): _entry(leaf, versions) for path, leaf in row["set"].items()}
                        self._read.add(row["tree"], row["from"], edits)
                    else:
                        data = row["text"].encode() if "text" in row else base64.b64decode(row["base64"])
                        versions.append(pack.blob(data, ""))
                except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                    raise _damaged(f"line {number}: {error!r:.100}") from None


def _checked(path: str) -> str:
    parts = os.fsencode(path).split(b"/")
    if "\0" in path or len(parts) > MAX_DEPTH + 2 or not {b"", b".", b".."}.isdisjoint(parts):
        raise ValueError(f"the path {path}")
    return os.fsdecode(b"/".join(parts))


def _entry(leaf: Any, versions: list[str]) -> Entry | None:
    if isinstance(leaf, str):
        return LEFT_OUT[Why(leaf)]
    if not leaf:
        return None if leaf is None else Entry(FOLDER, EMPTY)
    mode, version = leaf
    return Entry(LINK if mode == LINK else stat.S_IFREG | mode & 0o777, versions[version])


def _damaged(why: str) -> FilesError:
    return FilesError(f"The export's {FILES} is damaged ({why}). Ask for a new copy.")


def has_trees(folder: Path) -> bool:
    fetch_record(folder)
    return os.path.lexists(folder / (FILES if "archive" in read_manifest(folder) else TREES))


@contextmanager
def open_trees(folder: Path) -> Iterator[Trees]:
    """Git runs in a repository of our own, and what is added to it does not last."""
    if "archive" not in read_manifest(folder):
        fetch_record(folder)
        with Trees(folder) as stored, stored.scratch() as trees:
            yield trees
        return
    found = (folder / FILES).lstat()
    if not stat.S_ISREG(found.st_mode) or found.st_size > MAX_BYTES:
        raise _damaged(f"it is not a plain file of at most {MAX_BYTES >> 20} MB")
    with tempfile.TemporaryDirectory(prefix="conjure-git-") as scratch, _Exported(Path(scratch)) as trees:
        with (folder / FILES).open("rb") as file:
            trees.load(file)
        yield trees
