"""Copies a folder as it is now, whole or with an error, for a session that is to have its own."""

import os
import shutil
from pathlib import Path

from conjure.interpreters.tools.protection import git, stand_ins
from conjure.interpreters.tools.protection.disk import read_small
from conjure.interpreters.tools.protection.names import Rule
from conjure.interpreters.tools.workspace import Workspace
from conjure.interpreters.trees import private_git
from conjure.interpreters.trees.plain_copies import Skip
from conjure.support.errors import ConfigError

MAX_ENTRIES = 1_000_000


def copy_workspace(workspace: Workspace, target: Path, sessions: Path, skips: Skip) -> None:
    """With stand-ins for its credentials, which a second name might no longer protect in the copy."""
    if workspace.survey.gap:
        raise ConfigError(f"The workspace cannot be copied: {workspace.survey.gap}.")
    rules, hidden, worktrees = workspace.survey.rules, list[Path](), list[Path]()

    def is_left_out(path: Path) -> bool:
        if skips(path) or path == sessions or path.name == ".conjure" or Rule.STORE in rules.rule(path):
            return True
        if path.name == ".git" and path.is_file():  # a worktree's would lead commits to the source's branch
            is_absolute = (read_small(path) or b"").startswith(b"gitdir: /")
            if is_outside := is_absolute or not rules.holds(git.pointed_at(path).resolve()):
                worktrees.append(path.parent)
            return is_outside
        if is_hidden := workspace.hides(path) and not path.is_symlink():
            hidden.append(path)
        return is_hidden

    copy_files(workspace.root, target, is_left_out)
    for path in worktrees:
        private_git.make(path, target / path.relative_to(workspace.root), workspace.root)
    for path in hidden:  # git would take one that is missing for deleted
        stand_ins.make(path, rules.rule(path), target / path.relative_to(workspace.root), rules)


def copy_files(source: Path, target: Path, is_left_out: Skip = lambda path: False) -> None:
    """Sockets and pipes cannot be copied. A link into the source would let the copy's user change it."""
    links, seen = list[Path](), 0

    def ignored(folder: str, names: list[str]) -> list[str]:
        nonlocal seen
        paths = [Path(folder, name) for name in names]
        if (seen := seen + len(paths)) > MAX_ENTRIES:
            raise ConfigError(f"{source} has over {MAX_ENTRIES:,} files, which is too many to copy.")
        kept = {p for p in paths if not is_left_out(p) and (p.is_symlink() or p.is_dir() or p.is_file())}
        links.extend(path for path in kept if path.is_symlink() and path.readlink().is_absolute())
        return [path.name for path in paths if path not in kept]

    if not source.is_dir():
        return
    try:
        shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True, ignore=ignored)
    except shutil.Error as error:
        raise ConfigError(f"The workspace cannot be copied: {error.args[0][0][2]}") from None
    for link in links:
        if (leads := link.readlink()).is_relative_to(source):
            (copy := target / link.relative_to(source)).unlink()
            copy.symlink_to(os.path.relpath(leads, link.parent))
