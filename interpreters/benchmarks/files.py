"""The files that trials start with. They are copied once, so that an edit meanwhile favours no arm."""

import os
import re
import stat
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from conjure.interpreters.system.files import hash_of
from conjure.interpreters.tools.protection.disk import is_real_folder, link_target
from conjure.interpreters.tools.protection.policy import Protection
from conjure.interpreters.tools.workspace import Workspace
from conjure.interpreters.trees import private_git
from conjure.interpreters.trees.plain_copies import walk
from conjure.interpreters.trees.scanning import CACHES
from conjure.interpreters.trees.whole_copies import copy_files, copy_workspace
from conjure.support.errors import ConfigError

MAX_FILES, MAX_BYTES = 100_000, 1 << 30  # of one trial
EMPTY = "empty"
_REPORT = re.compile(
    rb'\A\s*\{\s*"benchmark": "|^Benchmark \S+: [\d,]+ tasks? on |'
    rb"\AArm +Passed +Rate |<title>Benchmark \S+</title>",
    re.MULTILINE,
)


def take(source: Path, target: Path, protection: Protection, withheld: Collection[Path]) -> None:
    """`withheld` would give the answers away. Installed packages and git's objects are borrowed."""
    workspace, repositories = Workspace(source, protection, makes_root=False), list[Path]()
    skipped, files, size = {*withheld, *workspace.survey.environments}, 0, 0

    def skips(path: Path) -> bool:
        nonlocal files, size
        if path == source / ".git" and is_real_folder(path):
            repositories.append(source)
            return True
        if path in skipped or path.name in CACHES or _is_report(path):
            return True
        files, size = files + 1, size + path.lstat().st_size
        if files > MAX_FILES or size > MAX_BYTES:
            raise ConfigError(
                f"{source} holds over {MAX_FILES:,} files or {MAX_BYTES >> 30} GiB, and each trial would get "
                "a copy. Give the tasks a smaller `folder`. If no script needs files, write "
                "`workflow: {tools: []}` in the config."
            )
        return False

    copy_workspace(workspace, target, target.parent, skips)
    for repository in repositories:
        private_git.make(repository, target, source)


def _is_report(path: Path) -> bool:
    """What an earlier benchmark printed, which has right answers in it."""
    if path.is_symlink() or not path.is_file():
        return False
    with suppress(OSError), path.open("rb") as file:
        return _REPORT.search(file.read(2000)) is not None
    return False


def listing(folder: Path) -> dict[str, str]:
    """A digest of each entry, but not of git's own files or caches, which change when they are only read."""
    found = {}
    for path, about in walk(folder, lambda path: path.name in (".git", *CACHES)):
        content = link_target(path) or "folder"
        if stat.S_ISREG(about.st_mode):
            content = f"{hash_of(path)} {about.st_mode & 0o100}"
        found[str(path.relative_to(folder))] = content if about.st_size or content == "folder" else EMPTY
    return found


def changes(old: Path, new: Path) -> list[str]:
    """An empty file that came or went does not count: the shell makes one for the output."""
    was, now = listing(old), listing(new)
    return sorted(name for name in {*was, *now} if was.get(name, EMPTY) != now.get(name, EMPTY))


def lay_out(target: Path, *layers: Path | None) -> None:
    """An earlier layer wins, so that no link which an agent made leads a later file elsewhere."""
    target.mkdir(parents=True)
    for layer in (path.resolve() for path in layers if path):

        def is_covered(path: Path, top: Path = layer) -> bool:
            there = target / path.relative_to(top)
            is_shared = is_real_folder(there) and is_real_folder(path)
            return path.name == "__pycache__" or (os.path.lexists(there) and not is_shared)

        copy_files(layer, target, is_covered)
    private_git.fence(target)
