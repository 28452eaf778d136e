"""Makes a folder from a tree, with as much of what the tree leaves out as the project's tests may need."""

import os
import stat
from itertools import islice
from pathlib import Path

from conjure.interpreters.tools.protection import stand_ins
from conjure.interpreters.tools.protection.disk import is_real_folder, link_target, status
from conjure.interpreters.tools.protection.names import Rule
from conjure.interpreters.tools.protection.rules import Rules
from conjure.interpreters.tools.protection.scan import ENVIRONMENT_MARKS
from conjure.interpreters.trees import git, ignoring, private_git, reading
from conjure.interpreters.trees.objects import LINK, Entry, Trees, Why
from conjure.interpreters.trees.plain_copies import copy_plainly, walk
from conjure.interpreters.trees.scanning import CACHES, PACKAGES

# Files and bytes: of one folder, which is copied whole or not at all, and of all those of a kind.
LIMITS = {
    Why.READ_ONLY: ((2000, 64 << 20), (10_000, 256 << 20)),
    Why.IGNORED: ((1000, 64 << 20), (5000, 128 << 20)),
    Why.GIT: ((1000, 64 << 20), (5000, 128 << 20)),
    Why.LARGE: ((1, 1 << 30), (1000, 1 << 30)),
}


def check_out(trees: Trees, tree: str, folder: Path, source: Path) -> None:
    """Into a folder that nobody else is using yet. A link into `source` would let the copy change it."""
    held = dict(reading.entries(trees, tree))
    files = {path: entry for path, entry in held.items() if entry.is_file}
    folders = {folder / path: entry for path, entry in held.items() if entry.is_folder}
    for path in (folder, *folders):
        path.mkdir(parents=True, exist_ok=True)
        path.chmod(0o755 if path == folder else 0o700)
    with git.temporary() as empty:
        env = {"GIT_OBJECT_DIRECTORY": str(trees.path / "objects"), "GIT_WORK_TREE": str(folder)}
        git.run(
            empty, "-c", "core.fsync=none", "update-index", "-z", "--index-info", data=_index(files), env=env
        )
        git.run(empty, "checkout-index", "--all", env=env, cwd=folder, umask=0o022)
    for name, entry in files.items():
        if entry.mode == LINK:
            retarget(folder, name, source)
        elif entry != reading.plain(entry):
            (folder / name).chmod(stat.S_IMODE(entry.mode))
    for path, entry in reversed(folders.items()):
        path.chmod(stat.S_IMODE(entry.mode))


def _index(files: dict[str, Entry]) -> bytes:
    lines = (f"{reading.plain(entry).mode:o} {entry.oid}\t{path}\0" for path, entry in files.items())
    return os.fsencode("".join(lines))


def retarget(top: Path, name: str, source: Path) -> None:
    link = top / name
    if (leads := Path(link_target(link) or "")).is_absolute() and leads.is_relative_to(source):
        link.unlink()
        link.symlink_to(os.path.relpath(leads, (source / name).parent))


def bring_left_out(trees: Trees, tree: str, folder: Path, rules: Rules, *, is_from_copy: bool) -> None:
    """From the folder that these rules of a survey are for, as it is now. No secret comes along."""
    source, room = rules.top, {why: total for why, (_, total) in LIMITS.items()}

    def skips(path: Path) -> bool:
        is_environment = any(status(path / mark) for mark in ENVIRONMENT_MARKS)
        is_hidden = Rule.HIDDEN in rules.rule(path) and link_target(path) is None
        return path.name in (*CACHES, *PACKAGES, ".git") or is_environment or is_hidden

    left_out = reading.left_out(trees, tree)
    for name in sorted(left_out, key=lambda name: is_real_folder(source / name)):  # single files first
        path, copy, why = source / name, folder / name, left_out[name]
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.name == ".git":
            private_git.make(path.parent, copy.parent, source, borrows=not is_from_copy)
        elif why == Why.HIDDEN:
            if status(path) and _is_tracked(path, source):  # git would take one that is missing for deleted
                if link_target(path) is None:
                    stand_ins.make(path, rules.rule(path), copy, rules)
                else:
                    copy_plainly(path, copy)
        elif why in LIMITS:
            count, size = map(min, LIMITS[why][0], room[why])
            sizes = [found.st_size for _, found in islice(walk(path, skips), count + 1)]
            if len(sizes) <= count and sum(sizes) <= size:
                copy_plainly(path, copy, skips)
                room[why] = room[why][0] - len(sizes), room[why][1] - sum(sizes)
        retarget(folder, name, source)


def _is_tracked(path: Path, top: Path) -> bool:
    roots = (up for up in path.parents if up.is_relative_to(top) and os.path.lexists(up / ".git"))
    root = next(roots, None)
    return root is not None and ignoring.of_repository(root).tracks(str(path.relative_to(root)))
