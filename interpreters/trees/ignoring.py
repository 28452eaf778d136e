"""What git would ignore, and what it tracks all the same. Git itself judges, on a copy of the patterns."""

import os
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from conjure.interpreters.tools.protection import git as protected
from conjure.interpreters.tools.protection.disk import link_target, read_small, status
from conjure.interpreters.trees import git
from conjure.interpreters.trees.git import FilesError


class Ignores(NamedTuple):
    """What applies in one folder. Paths count from the top of its repository, and a folder's ends in `/`."""

    top: str = ""  # of the repository
    folder: str = ""
    patterns: tuple[tuple[str, bytes], ...] = ()  # by folder
    tracked: Sequence[bytes] = ()  # in order

    def into(self, name: str) -> "Ignores":
        return Ignores(self.top, f"{self.folder}{name}/", self.patterns, self.tracked)

    def with_file(self, folder: str | Path) -> "Ignores":
        """With the folder's own .gitignore."""
        path = Path(folder, ".gitignore")
        if link_target(path) is None and (data := read_small(path)):
            return self._replace(patterns=(*self.patterns, (self.folder, data.removeprefix(b"\xef\xbb\xbf"))))
        return self

    def tracks(self, name: str) -> bool:
        """It, or anything in it."""
        path, tracked = os.fsencode(self.folder + name), self.tracked
        exact, inner = (tracked[(at := bisect_left(tracked, one)) : at + 1] for one in (path, path + b"/"))
        return path in exact or any(one.startswith(path + b"/") for one in inner)


def common_dir(git_dir: Path) -> Path:
    """Where a worktree's repository keeps what its worktrees share."""
    link = git_dir / "commondir"
    return protected.pointed_at(link) if os.path.lexists(link) else git_dir


def of_repository(top: Path) -> Ignores:
    git_dir = protected.pointed_at(top / ".git")
    common, index = common_dir(git_dir), status(git_dir / "index")
    excluded = read_small(common / "info/exclude")
    is_file = index and os.path.isfile(git_dir / "index")
    tracked = _tracked(git_dir, common, (index.st_ino, index.st_ctime_ns)) if index and is_file else ()
    return Ignores(str(top), "", (("", excluded),) if excluded else (), tracked)


def from_above(top: Path) -> Ignores | None:
    """What a repository further up applies in `top`. Nothing, if it ignores `top` whole."""
    if (root := next((up for up in (top, *top.parents) if os.path.lexists(up / ".git")), top)) == top:
        return None
    ignores = outer = of_repository(root)
    for name in top.relative_to(root).parts:
        outer = ignores.with_file(root)
        ignores, root = outer.into(name), root / name
    return None if _is_ignored(outer._replace(tracked=()), top.name) else ignores


@lru_cache(maxsize=64)
def _is_ignored(ignores: Ignores, folder: str) -> bool:
    return ignored([(ignores, folder, True)])[0]


@lru_cache(maxsize=16)
def _tracked(git_dir: Path, common: Path, version: object) -> tuple[bytes, ...]:
    """The index is read from a repository of ours, so that nothing of the real one's config applies."""
    settings = dict(protected.settings_in(common / "config") or ())
    with git.temporary(settings.get("extensions.objectformat", "sha1")) as empty, suppress(FilesError):
        for part in (git_dir / "index", *git_dir.glob("sharedindex.*")):
            (empty / part.name).write_bytes(part.read_bytes() if part.is_file() else b"")
        return tuple(git.run(empty, "ls-files", "-z", timeout_s=protected.TIMEOUT_S)[0].split(b"\0")[:-1])
    return ()


def ignored(questions: Sequence[tuple[Ignores, str, bool]]) -> list[bool]:
    """Whether each name is ignored, given whether it is a folder's."""
    tops = {top: n for n, top in enumerate({ignores.top for ignores, _, _ in questions if ignores.patterns})}
    if not tops:
        return [False] * len(questions)
    paths = [f"{tops[at.top]}/{at.folder}{name}" if at.patterns else "" for at, name, _ in questions]
    with git.temporary() as empty:
        (work := empty / "work").mkdir()
        texts: dict[str, bytes] = {}
        for top, patterns in {(ignores.top, ignores.patterns) for ignores, _, _ in questions}:
            for folder in dict(patterns):  # a .gitignore overrides info/exclude, as a later line does
                texts[f"{tops[top]}/{folder}"] = b"\n".join(data for at, data in patterns if at == folder)
        folders = (
            path for path, (_, _, is_folder) in zip(paths, questions, strict=True) if path and is_folder
        )
        for folder in (*texts, *folders):
            os.makedirs(work / folder, exist_ok=True)
        for folder, text in texts.items():
            (work / folder / ".gitignore").write_bytes(text)
        output, _ = git.run(
            empty,
            *("check-ignore", "--no-index", "-z", "--stdin"),
            data=os.fsencode("".join(f"{path}\0" for path in paths if path)),
            codes=(0, 1),
            timeout_s=protected.TIMEOUT_S,
            env={"GIT_WORK_TREE": str(work), "GIT_FLUSH": "0"},
            cwd=work,
        )
    found = set(git.split(output))
    return [path in found for path in paths]
