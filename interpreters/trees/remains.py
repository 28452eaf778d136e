"""Files that may be all that is left of one that the record never held.

After `gzip big.csv`, an undo cannot bring `big.csv` back. So it must not remove `big.csv.gz`.
"""

from collections.abc import Sequence
from pathlib import PurePosixPath

from conjure.interpreters.trees import reading
from conjure.interpreters.trees.objects import Trees, Why
from conjure.projections.files import Step

_IRREPLACEABLE = (Why.LARGE, Why.UNREADABLE, Why.IGNORED)


def among_removed(trees: Trees, steps: Sequence[Step], current: str, undone: str) -> dict[str, str]:
    """Of the files that undoing these steps would remove, those to keep, each with the one that was lost.

    They came in the step in which it went, or have its name, and their content is found nowhere else.
    """
    lost, suspects = list[str](), dict[str, str]()  # the second by path and by content
    for event, before in steps:
        changes = reading.unrecorded(trees, before, event.tree) if before and event.calls else {}
        gone = [
            path
            for path, why in changes.items()
            if why in _IRREPLACEABLE
            and reading.entry_at(trees, steps[0].before or event.tree, path)
            and not any(reading.entry_at(trees, tree, path) for tree in (event.tree, current))
        ]
        lost += gone
        for path, old, new in reading.changed_files(trees, before, event.tree) if before and gone else ():
            suspects |= dict.fromkeys((path, new.oid), gone[0]) if new and not old else {}
    if not lost:
        return {}
    names = {PurePosixPath(path).name: path for path in lost}
    elsewhere, kept = {entry.oid for entry in reading.files(trees, undone).values()}, {}
    for path, old, new in reading.changed_files(trees, current, undone):
        if old and not new and old.oid not in elsewhere:
            parts = (name for part in path.split("/") for name in (part, PurePosixPath(part).stem))
            namesake = next((names[name] for name in parts if name in names), None)
            if origin := namesake or suspects.get(path) or suspects.get(old.oid):
                kept[path] = origin
    return kept
