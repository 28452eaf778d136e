"""What running calls can have done to the files, by the notes of what they asked for.

Asking is not doing: a call may fail, or find nothing to do. So each kind of request explains only its own
kind of change. A removal explains no new file, a `chmod` no new content, and a move only what it carried.
"""

import os
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from conjure.interpreters.system import write_watch as kinds
from conjure.interpreters.tools.protection.disk import status
from conjure.interpreters.tools.protection.names import BLOCKED
from conjure.interpreters.trees.objects import Entry
from conjure.interpreters.trees.reading import Change, upward

MAX_NAMES = 100  # a file that may have had more is taken for the command's
Shares = dict[tuple[str, ...], dict[str, Entry | None]]  # by the calls that made them, entries by path
Versions = Callable[[str], list[Entry | None]]  # of a path, at the last checkpoint and those before it


def note_one(note: Path, path: str) -> None:
    """For a call that is known to write only this file, and make the folders on the way to it."""
    with suppress(OSError):
        kinds.begin(note, *upward(path))


def shares_of(notes: Mapping[str, Path], top: Path, before: Versions, changes: Iterable[Change]) -> Shares:
    """Call it after the scan: a path is noted before it changes, so the notes have all that the scan saw."""
    asked, shares = {call: _Asked(note) for call, note in notes.items()}, Shares()
    written = set[str]().union(*(one.paths[kinds.WRITTEN] for one in asked.values()))
    for change in changes:
        made = {call: one.outcome(change, top, before, written) for call, one in asked.items()}
        if made := {call: entry for call, entry in made.items() if entry != change.old}:
            entry = change.new if change.new in made.values() else next(iter(made.values()))
            shares.setdefault(tuple(made), {})[change.path] = entry
    return shares


class _Asked:
    def __init__(self, note: Path) -> None:
        records = []
        with suppress(OSError):
            records = note.read_bytes().split(b"\0")[:-1]
        self._is_known = kinds.BEGUN in records[:1]
        self.paths = defaultdict[bytes, set[str]](set)
        self._moves = defaultdict[str, list[tuple[int, str]]](list)  # by target: when, and from where
        for number, record in enumerate(records):
            self.paths[record[:1]].add(path := os.fsdecode(record[1:]))
            if record[:1] == kinds.MOVED_TO:
                self._moves[path].append((number, os.fsdecode(records[number - 1][1:])))

    def outcome(self, change: Change, top: Path, before: Versions, written: set[str]) -> Entry | None:
        """What the call alone would have left at that path. `written` is by any call that is running."""
        path, old, new = change
        if not self._is_known or any(up.endswith(BLOCKED) for up in upward(path)):
            return new
        if new is None:
            is_removed = path in self.paths[kinds.REMOVED] or self._is_below(path, kinds.MOVED_FROM)
            is_replaced = self._is_below(path, kinds.MOVED_TO) or self._is_below(path, kinds.BROUGHT_IN)
            return None if is_removed or is_replaced else old
        earlier = self._earlier_names(path)
        if len(earlier) >= MAX_NAMES:
            return new
        versions = list(map(before, earlier))
        # A scan that overlaps a move can miss the file under both names, so older checkpoints count too.
        moved = (entry for entries in versions for entry in entries if entry)
        if (
            path in self.paths[kinds.WRITTEN]
            or not written.isdisjoint(earlier)
            or any(self._is_below(name, kinds.BROUGHT_IN) for name in (path, *earlier))
            or any(entry.oid == new.oid or not (entry.is_file and new.is_file) for entry in moved)
            or (not change.is_known and path in self._folders)
            or self._is_by_another_name(kinds.WRITTEN, top / path)
        ):
            return new
        carried = next((entries[0] for entries in reversed(versions) if entries[0]), old)
        base = old if old and old.oid == new.oid else carried
        is_named = not self.paths[kinds.MODE].isdisjoint((path, *earlier))
        if base and (is_named or self._is_by_another_name(kinds.MODE, top / path)):
            return base._replace(mode=new.mode) if stat.S_IFMT(base.mode) == stat.S_IFMT(new.mode) else new
        return base

    def _is_below(self, path: str, kind: bytes) -> bool:
        return not self.paths[kind].isdisjoint(upward(path))

    def _earlier_names(self, path: str) -> list[str]:
        """The latest first. Any move may be the one: a later one may have failed, or come after the scan."""
        names = [(kinds.MAX_NOTE_BYTES, path)]
        for until, name in names:  # which grows
            for up in upward(name):
                moves = self._moves.get(up, ())
                names += ((when, source + name[len(up) :]) for when, source in moves if when < until)
            if len(names) > MAX_NAMES:
                break
        return [name for _, name in sorted(names[1:], reverse=True)]

    @cached_property
    def _folders(self) -> set[str]:
        parents = {path.rpartition("/")[0] for paths in self.paths.values() for path in paths}
        return {up for folder in parents for up in upward(folder)}

    def _is_by_another_name(self, kind: bytes, file: Path) -> bool:
        found = self.paths[kinds.LINKED] and status(file)
        return bool(found and f"{kind.decode()}{found.st_dev} {found.st_ino}" in self.paths[kinds.LINKED])
