"""Three-way merges of trees. Nothing here touches a workspace.

`git merge-tree` has no way to settle one file's conflicts, and knows nothing of what is left out.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from conjure.interpreters.trees import git, reading
from conjure.interpreters.trees.objects import EMPTY, FOLDER, LINK, Entry, Pack, Trees, Why
from conjure.interpreters.trees.reading import Change, below

Side = Literal["mine", "theirs"]
Choice = Callable[[str], Side | None]  # by path, who wins a conflict
CONTEXT_LINES = 2


class Conflict(NamedTuple):
    path: str
    why: str
    lines: str = ""  # both sides, between git's markers
    is_forced: bool = False  # only `mine` can win


class Merged(NamedTuple):
    tree: str  # of use only if there are no conflicts
    conflicts: list[Conflict]


def merge(
    trees: Trees,
    base: str,
    mine: str,
    theirs: str,
    choice: Choice = lambda path: None,
    labels: tuple[str, str] = ("mine", "theirs"),
) -> Merged:
    """`mine`, with what changed from `base` to `theirs`."""
    for follows_renames in (True, False):
        with trees.adding() as pack:
            run = _Merge(trees, pack, choice, labels)
            result = run.entry("", *(Entry(FOLDER, tree) for tree in (base, mine, theirs)))
        if not (follows_renames and run.deleted):
            break
        base, mine, theirs = _renamed(trees, run.deleted, base, mine, theirs)
    return Merged(result.oid if result else mine, run.conflicts)


def _renamed(trees: Trees, paths: set[str], *sides: str) -> list[str]:
    """With each of these files moved, on every side, to where one side has moved it."""
    mine, theirs = (reading.renames(trees, sides[0], side) for side in sides[1:])
    edits: list[dict[str, Entry | None]] = [{}, {}, {}]
    for old in paths & (mine.keys() ^ theirs.keys()):
        new = mine.get(old) or theirs[old]
        held = [[reading.entry_at(trees, side, path) for path in (old, new)] for side in sides]
        if not any((at_old and at_new) or (at_old and not at_old.is_file) for at_old, at_new in held):
            for edit, (at_old, _) in zip(edits, held, strict=True):
                edit |= {old: None, new: at_old} if at_old else {}
    return [
        reading.edited(trees, side, edit) if edit else side for side, edit in zip(sides, edits, strict=True)
    ]


def without_refused(
    trees: Trees, mine: str, merged: Merged, refusal: Callable[[Change], str | None], choice: Choice
) -> Merged:
    """A change that may not be made is a conflict too."""
    kept, conflicts = dict[str, Entry | None](), list(merged.conflicts)
    for change in reading.differences(trees, mine, merged.tree):
        why = change.is_known and refusal(change)
        if why and not any(reading.is_within(change.path, path) for path in kept):
            kept[change.path] = reading.entry_at(trees, mine, change.path)
            conflicts += [] if choice(change.path) == "mine" else [Conflict(change.path, why, "", True)]
    return Merged(reading.edited(trees, merged.tree, kept) if kept else merged.tree, conflicts)


class _Merge:
    def __init__(self, trees: Trees, pack: Pack, choice: Choice, labels: tuple[str, str]) -> None:
        self.trees, self.pack, self.choice, self.labels = trees, pack, choice, labels
        self.conflicts: list[Conflict] = []
        self.deleted: set[str] = set()  # on one side, and changed on the other

    def entry(self, path: str, base: Entry | None, mine: Entry | None, theirs: Entry | None) -> Entry | None:
        if theirs in (base, mine):
            return mine
        if base and base.why == Why.CACHE and base == mine and theirs is None:
            return None
        if (base and base.why) or (theirs and theirs.why):
            return mine
        if mine and mine.why:
            if any(self._holds_files(side) for side in (base, theirs)):
                self._settle(path, f"is left out of the record here ({mine.why.value})", is_forced=True)
            return mine
        file = self._file(path, *(side if side and side.is_file else None for side in (base, mine, theirs)))
        folder = self._folder(path, *(one if one and one.is_folder else None for one in (base, mine, theirs)))
        if not (file and folder):
            return file or folder
        is_forced = bool(mine and mine.is_folder) and any(
            why != Why.CACHE for why in reading.left_out(self.trees, mine.oid if mine else EMPTY).values()
        )
        if self._settle(path, "is a file on one side and a folder on the other", is_forced=is_forced):
            return file if theirs and theirs.is_file else folder
        return mine

    def _holds_files(self, entry: Entry | None) -> bool:
        return entry is not None and (entry.is_file or bool(reading.files(self.trees, entry.oid)))

    def _settle(self, path: str, why: str, lines: str = "", *, is_forced: bool = False) -> bool:
        """Whether theirs wins."""
        side = self.choice(path)
        if side is None or (is_forced and side == "theirs"):
            self.conflicts.append(Conflict(path, why, lines, is_forced))
        return side == "theirs" and not is_forced

    def _folder(
        self, path: str, base: Entry | None, mine: Entry | None, theirs: Entry | None
    ) -> Entry | None:
        if theirs in (base, mine):
            return mine
        was, held, now = (self.trees.inside(side) for side in (base, mine, theirs))
        entries = dict(held)
        for name in sorted({name for name, _ in was.items() ^ now.items()}):
            entry = self.entry(below(path, name), was.get(name), entries.pop(name, None), now.get(name))
            entries |= {name: entry} if entry else {}
        stays = theirs if bool(mine) == bool(base) else mine
        if not stays and all(entry.why == Why.CACHE for entry in entries.values()):
            return None
        oid = mine.oid if mine and entries == held else self.pack.folder(entries, path, mine)
        return Entry(_mode(base, mine, theirs), oid)

    def _file(self, path: str, base: Entry | None, mine: Entry | None, theirs: Entry | None) -> Entry | None:
        if theirs in (base, mine) or mine == base:
            return theirs if mine == base else mine
        if mine is None or theirs is None:
            self.deleted.add(path)
            deleter, changer = self.labels if mine is None else reversed(self.labels)
            why = f"is deleted in {deleter} and changed in {changer}"
        elif LINK in (mine.mode, theirs.mode):
            why = "is a link, and differs on the two sides"
        else:
            base = base if base and base.mode != LINK else None
            oids = {mine.oid, theirs.oid} - {base.oid if base else ""}
            if oid := oids.pop() if len(oids) == 1 else self._text(path, base, mine, theirs):
                return Entry(_mode(base, mine, theirs), oid)
            why = "is binary, and changed on both sides"
        return theirs if self._settle(path, why) else mine

    def _text(self, path: str, base: Entry | None, mine: Entry, theirs: Entry) -> str | None:
        texts = [self.trees.read(side.oid) if side else b"" for side in (mine, base, theirs)]
        if any(b"\0" in text[:8000] for text in texts):
            return None
        words = {"mine": ["--ours"], "theirs": ["--theirs"], None: []}[self.choice(path)]
        words += [word for label in (self.labels[0], "before", self.labels[1]) for word in ("-L", label)]
        with git.temporary() as folder:
            for name, text in zip("abc", texts, strict=True):
                (folder / name).write_bytes(text)
            merged, count = git.run(folder, "merge-file", "-p", *words, *"abc", codes=range(128))
        if count:
            self.conflicts.append(Conflict(path, "is changed on both sides", _marked(merged)))
        return mine.oid if count else self.pack.blob(merged, path)


def _mode(base: Entry | None, mine: Entry | None, theirs: Entry | None) -> int:
    """Bit by bit."""
    if base and mine and theirs:
        return base.mode ^ ((base.mode ^ mine.mode) | (base.mode ^ theirs.mode))
    if mine and theirs:
        return mine.mode | (theirs.mode & 0o111 if mine.is_file else 0)
    return side.mode if (side := mine or theirs) else FOLDER


def _marked(merged: bytes) -> str:
    """The conflicts of a file, each with the lines around it."""
    lines, shown, start = merged.decode(errors="replace").split("\n"), set[int](), 0
    for number, line in enumerate(lines):
        if line.startswith("<<<<<<< "):
            start = number
        elif line.startswith(">>>>>>> "):
            shown.update(range(max(start - CONTEXT_LINES, 0), min(number + CONTEXT_LINES + 1, len(lines))))
    return "\n".join(("...\n" if n and n - 1 not in shown else "") + lines[n] for n in sorted(shown)).rstrip()
