"""bubblewrap's arguments for a workspace, with what is protected in it covered."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from conjure.interpreters.tools.base import ToolError
from conjure.interpreters.tools.protection import git, stand_ins
from conjure.interpreters.tools.protection.disk import is_real_folder
from conjure.interpreters.tools.protection.guard import Guard
from conjure.interpreters.tools.protection.names import Rule

MAX_MOUNTS = 2500  # bubblewrap takes 9,000 arguments


def workspace_mounts(
    guard: Guard, place: Path, descriptors: Sequence[int] = (), layers: Sequence[str] = ()
) -> list[str]:
    """The guarded folder at `place`, then `layers`, then the covers.

    Given two descriptors of the folder, it cannot be swapped for a link after we checked it.
    """
    root, rules = guard.baseline.root, guard.baseline.rules
    covered = dict(_outermost(guard))
    pinned = _pinned(root, [*covered, *guard.baseline.links])
    if len(covered) + len(pinned) > MAX_MOUNTS:
        raise ToolError(
            f"No command can run: the workspace holds {len(covered):,} protected files, too many to cover. "
            "The user can name those that need no protection in sandbox.unprotect."
        )
    (empty := guard.scratch / "empty").mkdir()

    def bind(kind: str, layer: int) -> list[str]:
        return (
            [f"{kind}-fd", str(descriptors[layer]), str(place)]
            if descriptors
            else [kind, str(root), str(place)]
        )

    # A folder that is a mount point cannot be renamed, even when another mount lies over it. Hidden
    # that way, the pins do not split the workspace into file systems between which `rename` fails.
    words = bind("--bind", 0)
    for folder in pinned:
        words += ["--ro-bind", str(empty), str(place / folder.relative_to(root))]
    words += bind("--ro-bind" if rules.rule(root) and not rules.is_split(root) else "--bind", 1)
    words += layers
    for path, rule in covered.items():
        words += cover(path, rule, place / path.relative_to(root), guard)
    return words


def cover(path: Path, rule: Rule, place: Path, guard: Guard) -> list[str]:
    """Shows a path read-only at `place`, or its stand-in if it is hidden."""
    source = path
    if Rule.HIDDEN in rule:
        source = guard.scratch / os.urandom(8).hex()
        stand_ins.make(path, rule, source, guard.baseline.rules)
    return ["--ro-bind", str(source), str(place)]


def _outermost(guard: Guard) -> Iterator[tuple[Path, Rule]]:
    """Parents first, and nothing that the cover of a folder has dealt with already."""
    for path, rule in sorted(guard.covered.items()):
        above = [guard.covered[folder] for folder in path.parents if folder in guard.covered]
        is_dealt_with = any(Rule.HIDDEN in outer or Rule.HIDDEN not in rule for outer in above)
        if guard.baseline.root in path.parents and not is_dealt_with:
            yield path, rule


def _pinned(root: Path, paths: list[Path]) -> list[Path]:
    """The folders that must keep their names, deepest first."""
    folders = {folder for path in paths for folder in path.parents if folder.is_relative_to(root)}
    # Without these, a bare repository would no longer be known for one.
    marks = {folder / name for folder in folders if git.is_git_dir(folder) for name in ("objects", "refs")}
    return sorted(filter(is_real_folder, (folders | marks) - {root}), reverse=True)
