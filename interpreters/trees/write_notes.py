"""Which changes a running call can have made, by the note of the paths that it asked to change."""

import os
import stat
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from conjure.interpreters.system.write_watch import BEGUN, PATH, SUBTREE
from conjure.interpreters.tools.protection.disk import status
from conjure.interpreters.tools.protection.names import BLOCKED, fold
from conjure.interpreters.trees.reading import Change


def note_one(note: Path, path: str) -> None:
    """For a call that is known to change only this file, and the folders on the way to it."""
    with suppress(OSError):
        note.write_bytes(b"".join([BEGUN + b"\0", *(PATH + os.fsencode(up) + b"\0" for up in _upward(path))]))


class Asked:
    """Read after the scan: a path is noted before it changes, so the note then has all that the scan saw."""

    def __init__(self, note: Path, top: Path) -> None:
        self._top, records = top, []
        with suppress(OSError):
            records = note.read_bytes().split(b"\0")[:-1]
        self._is_known = BEGUN in records[:1]
        self._paths = {fold(os.fsdecode(record[1:])) for record in records[1:]}
        self._subtrees = {fold(os.fsdecode(record[1:])) for record in records if record.startswith(SUBTREE)}

    def may_have_made(self, change: Change) -> bool:
        path = fold(change.path)
        return (
            not self._is_known
            or path in self._paths
            or any(up in self._subtrees or up.endswith(BLOCKED) for up in _upward(path))
            or (not change.is_known and path in self._folders)
            or self._has_other_name(change.path)
        )

    @cached_property
    def _folders(self) -> set[str]:
        return {up for folder in {path.rpartition("/")[0] for path in self._paths} for up in _upward(folder)}

    def _has_other_name(self, path: str) -> bool:
        """A file with hard links may have been written under any of them."""
        found = status(self._top / path)
        return bool(self._paths and found and stat.S_ISREG(found.st_mode) and found.st_nlink > 1)


def _upward(path: str) -> list[str]:
    names = path.split("/")
    return ["/".join(names[:length]) for length in range(len(names), 0, -1)]
