"""Which step of the files' history each line of a file comes from."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from conjure.interpreters.trees import git, reading
from conjure.interpreters.trees.objects import Entry, Trees
from conjure.projections.files import Step

EARLIER_VERSIONS = 50  # in which the lines that an undo brings back are sought
_HUNK = re.compile(rb"^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", re.MULTILINE)


class Version(NamedTuple):
    oid: str
    origins: list[Step]  # by line


def lines_of(data: bytes) -> list[bytes]:
    return data.removesuffix(b"\n").split(b"\n") if data else []


def blame(trees: Trees, steps: Sequence[Step], copy: str, path: str) -> list[Step]:
    """For the file as the last of these steps leaves it in `copy`. It follows merges, copies and renames."""
    names, moves = _earlier_names(trees, steps, path)
    versions: dict[tuple[str, str], Version] = {}  # by tree and name
    latest: dict[tuple[str, str], Version | None] = {}  # by copy and name
    past: list[Version] = []
    for step in steps:
        event, held = step.event, dict[tuple[str, str], Version | None]()
        for name in names:
            if (entry := _file(trees, event.tree, name)) is None:
                held[event.copy, name] = None
                continue
            own = latest.get((event.copy, name)) or latest.get((event.copy, moves.get((event.seq, name), "")))
            known = [own, *(versions.get((event.source_tree or "", one)) for one in (name, *names))]
            if event.cause in ("copied", "undone"):
                same = next((one for one in reversed(past) if one.oid == entry.oid), None)
                known = [same, *known, *past[: -EARLIER_VERSIONS - 1 : -1]]
            version = own if own and own.oid == entry.oid else _traced(trees, entry.oid, step, known)
            past += [] if version is own else [version]
            held[event.copy, name] = versions[event.tree, name] = version
        latest |= held
    return final.origins if (final := latest.get((copy, path))) else []


def _file(trees: Trees, tree: str | None, path: str) -> Entry | None:
    return entry if tree and (entry := reading.entry_at(trees, tree, path)) and entry.is_file else None


def _earlier_names(
    trees: Trees, steps: Sequence[Step], path: str
) -> tuple[list[str], dict[tuple[int, str], str]]:
    """All the names that the file has had, and by event and new name the one before."""
    names, moves = [path], {}
    for event, before in reversed(steps):
        new = [name for name in names if _file(trees, event.tree, name) and not _file(trees, before, name)]
        for old, name in reading.renames(trees, before, event.tree).items() if before and new else ():
            if name in new:
                moves[event.seq, name] = old
                names += [] if old in names else [old]
    return names, moves


def _traced(trees: Trees, oid: str, step: Step, known: Sequence[Version | None]) -> Version:
    """Each line is from the first of these versions that has it, or else new in this step."""
    origins: list[Step | None] = [None] * len(lines_of(trees.read(oid)))
    for version in filter(None, known):
        for old, new in _common(trees, version.oid, oid, len(origins)) if None in origins else ():
            origins[new] = origins[new] or version.origins[old]
    return Version(oid, [origin or step for origin in origins])


def _common(trees: Trees, old: str, new: str, length: int) -> Iterator[tuple[int, int]]:
    """The numbers, from 0, of the lines that both have."""
    output = git.run(trees.path, "diff", "--text", "-U0", old, new)[0] if old != new else b""
    at_old = at_new = 0
    for hunk in _HUNK.finditer(output):
        removed, start, added = int(hunk[2] or 1), int(hunk[3]), int(hunk[4] or 1)
        same = start - bool(added) - at_new
        yield from ((at_old + n, at_new + n) for n in range(same))
        at_old, at_new = at_old + same + removed, at_new + same + added
    yield from ((at_old + n, at_new + n) for n in range(length - at_new))
