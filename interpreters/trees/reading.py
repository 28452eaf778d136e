"""What a tree holds, and how two differ. Paths count from the top of the workspace."""

import stat
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from conjure.interpreters.trees import git
from conjure.interpreters.trees.objects import EMPTY, FOLDER, LINK, Entry, Pack, Trees, Why


class Change(NamedTuple):
    """A folder's entry here has no `oid`, since what it holds has changes of its own."""

    path: str
    old: Entry | None
    new: Entry | None

    @property
    def is_known(self) -> bool:
        """Of what is left out on either side, we cannot say whether it changed."""
        return not ((self.old and self.old.why) or (self.new and self.new.why))

    @property
    def kind(self) -> str:
        return "modified" if self.old and self.new else "deleted" if self.old else "added"

    def of_files(self) -> "Change":
        """With a folder as nothing."""
        return Change(self.path, *(side if side and side.is_file else None for side in (self.old, self.new)))


def below(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def upward(path: str) -> Iterator[str]:
    """The path, then each folder above it."""
    while path:
        yield path
        path = path.rpartition("/")[0]


def is_within(path: str, folder: str) -> bool:
    return folder in ("", ".") or path == folder or path.startswith(f"{folder}/")


def entries(trees: Trees, tree: str, folder: str = "") -> Iterator[tuple[str, Entry]]:
    """All of them, each folder before what it holds."""
    for name, entry in sorted(trees.folder(tree).items()):
        yield (path := below(folder, name)), entry
        if entry.is_folder:
            yield from entries(trees, entry.oid, path)


def files(trees: Trees, tree: str) -> dict[str, Entry]:
    return {path: entry for path, entry in entries(trees, tree) if entry.is_file}


def left_out(trees: Trees, tree: str) -> dict[str, Why]:
    return {path: why for path, entry in entries(trees, tree) if (why := entry.why)}


def entry_at(trees: Trees, tree: str, path: str) -> Entry | None:
    """Below a folder that is left out, it is that folder's."""
    entry: Entry | None = Entry(FOLDER, tree)
    for name in path.split("/"):
        entry = entry if entry and entry.why else trees.inside(entry).get(name)
    return entry


def read_file(trees: Trees, tree: str, path: str) -> bytes | None:
    """A file's bytes, or what a link says. None if the tree holds neither there."""
    entry = entry_at(trees, tree, path)
    return trees.read(entry.oid) if entry and entry.is_file else None


def differences(trees: Trees, old: str, new: str, folder: str = "") -> Iterator[Change]:
    """Every one, also of folders and of what is left out. A folder comes before what it holds."""
    before, after = (trees.folder(old), trees.folder(new)) if old != new else ({}, {})
    for name in sorted({name for name, _ in before.items() ^ after.items()}):
        sides = before.get(name), after.get(name)
        hollow = (Entry(side.mode, "") if side and side.is_folder else side for side in sides)
        change = Change(below(folder, name), *hollow)
        if change.old != change.new:
            yield change
        if change.is_known:
            was, now = (side.oid if side and side.is_folder else EMPTY for side in sides)
            yield from differences(trees, was, now, change.path)


def changed_files(trees: Trees, old: str, new: str, within: str = "") -> list[Change]:
    """The files and links that were added, removed or altered."""
    known = (one.of_files() for one in differences(trees, old, new) if one.is_known)
    return [one for one in known if one.old != one.new and is_within(one.path, within)]


def unrecorded(trees: Trees, old: str, new: str) -> dict[str, Why]:
    """What came, went or changed while it was left out, or crossed that line. Caches are of no interest."""
    sides = ((one.path, side) for one in differences(trees, old, new) for side in (one.old, one.new))
    return {path: side.why for path, side in sides if side and side.why and side.why != Why.CACHE}


def edited(trees: Trees, tree: str, edits: Mapping[str, Entry | None]) -> str:
    """A tree like this one, but with these entries. A folder with no `oid` keeps what it holds."""
    with trees.adding() as pack:
        return _edited(trees, pack, "", Entry(FOLDER, tree), edits)


def _edited(trees: Trees, pack: Pack, path: str, was: Entry | None, edits: Mapping[str, Entry | None]) -> str:
    held, grouped = dict(trees.inside(was)), defaultdict[str, dict[str, Entry | None]](dict)
    for edit, entry in edits.items():
        name, _, rest = edit.partition("/")
        grouped[name][rest] = entry
    for name, inner in grouped.items():
        old = held.pop(name, None)
        own = inner.pop("", Entry(old.mode if old and old.is_folder else FOLDER, ""))
        if own and own.oid:
            held[name] = own
        elif own or any(inner.values()):
            held[name] = Entry(
                own.mode if own else FOLDER, _edited(trees, pack, below(path, name), old, inner)
            )
    return pack.folder(held, path, was)


def patch(trees: Trees, changes: Iterable[Change], *, binary: bool = True, limit: int = -1) -> bytes:
    """Of changes to files, as `git diff` prints it. With `binary`, `git apply` takes it."""
    with tempfile.TemporaryFile() as output:
        _compare(trees, list(changes), "-p", *["--binary"] * binary, stdout=output)
        output.seek(0)
        return output.read(limit)


def renames(trees: Trees, old: str, new: str) -> dict[str, str]:
    """New paths by old, as git would guess them."""
    changes = [one for one in changed_files(trees, old, new) if not (one.old and one.new)]
    if not (any(one.old for one in changes) and any(one.new for one in changes)):
        return {}
    words = git.split(_compare(trees, changes, "-z", "--name-status", "--diff-filter=R"))
    return dict(zip(words[1::3], words[2::3], strict=True))


def _compare(trees: Trees, changes: list[Change], *options: str, **more: Any) -> bytes:
    """Git is shown only these files, in trees of its own kind."""
    if not changes:
        return b""
    with trees.scratch() as scratch:
        old = edited(scratch, EMPTY, {one.path: plain(one.old) for one in changes if one.old})
        new = edited(scratch, EMPTY, {one.path: plain(one.new) for one in changes if one.new})
        return git.run(scratch.path, "diff-tree", "-r", "-M", *options, old, new, **more)[0]


def plain(entry: Entry) -> Entry:
    """With the mode that git would give it."""
    mode = stat.S_IFREG | (0o755 if entry.mode & 0o100 else 0o644)
    return Entry(LINK if entry.mode == LINK else mode, entry.oid)
