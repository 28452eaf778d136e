"""The repository that a workspace belongs to, when git keeps it somewhere else, and the user's settings."""

import os
import re
import subprocess
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from attrs import frozen

from conjure.interpreters.tools.protection import git
from conjure.interpreters.tools.protection.disk import (
    children,
    follow,
    holds_anything,
    is_real_folder,
    read_small,
)

_CONFIG_VARIABLES = (
    "HOME",
    "XDG_CONFIG_HOME",
    "GIT_CONFIG_GLOBAL",
    "GIT_CONFIG_SYSTEM",
    "GIT_CONFIG_NOSYSTEM",
)
_PASSED_ON = rf"user\.(name|email)|core\.(autocrlf|eol|excludesfile|attributesfile)|{git.FILTERS}"
IDENTITY_VARIABLES = tuple(
    f"GIT_{who}_{what}" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")
)


@frozen
class Repository:
    """Every path is real."""

    worktree: Path  # the workspace, or a folder above it
    git_dir: Path
    common: Path  # holds the objects; in a linked worktree it is not `git_dir`

    def inner_worktrees(self) -> list[Path]:
        """Those that lie in the git directory itself, as some keep them in a bare clone."""
        named = (git.pointed_at(one / "gitdir").parent for one in children(self.common / "worktrees"))
        real = (Path(os.path.realpath(path)) for path in (self.worktree, *named))
        return [path for path in real if self.common in path.parents and os.path.isfile(path / ".git")]


def repository_of(top: Path, env: Mapping[str, str]) -> Repository | None:
    """An agent may have written a `.git` file, so a repository counts only if its own files say so too."""
    worktree = next((folder for folder in (top, *top.parents) if holds_anything(folder / ".git")), None)
    if worktree is None:
        return None
    git_dir = common = _real(git.pointed_at(worktree / ".git"))
    if not (is_real_folder(git_dir) and git.is_git_dir(git_dir)):
        return None
    if git_dir.parent.name == "worktrees" and git.is_git_dir(git_dir.parents[1]):
        common, back = git_dir.parents[1], git.pointed_at(git_dir / "gitdir").parent
    else:
        back = git_dir / dict(git.settings_in(git_dir / "config") or ()).get("core.worktree", ".")
    if _real(back) != worktree and not common.is_relative_to(worktree):
        return None
    # A repository of the whole home folder has the user's settings in its history.
    is_home = _real(Path(env.get("HOME") or Path.home())).is_relative_to(worktree)
    if worktree != top and (is_home or not _git(top, env, "ls-tree", "--name-only", "HEAD")):
        return None
    return Repository(worktree, git_dir, common)


@frozen
class GitSettings:
    """Those of the user's that decide what a commit holds."""

    values: Mapping[str, str]
    ignored: bytes
    attributes: bytes


def users_settings(top: Path, env: Mapping[str, str]) -> GitSettings:
    """Asked in the workspace, since they may depend on the folder."""
    said = _git(top, env, "config", "--null", "--show-scope", "--get-regexp", f"^({_PASSED_ON})$")
    words, values = os.fsdecode(said).split("\0"), {}
    for scope, entry in zip(words[::2], words[1::2], strict=False):
        key, has_value, value = entry.partition("\n")
        if scope in ("system", "global") or key.startswith("user."):  # git reads the repository's own itself
            values[key] = value if has_value else "true"
    home = env.get("HOME") or str(Path.home())

    def content(key: str, default: str) -> bytes:
        named = values.pop(key, f"{env.get('XDG_CONFIG_HOME') or '~/.config'}/git/{default}")
        real, links = follow(top / (f"{home}{named[1:]}" if named.startswith("~/") else named))
        is_an_agents = any(path.is_relative_to(top) for path in (real, *links))
        return b"" if is_an_agents else read_small(real) or b""

    return GitSettings(
        values, content("core.excludesfile", "ignore"), content("core.attributesfile", "attributes")
    )


def make_frame(repository: Repository, top: Path, frame: Path, needed: Collection[Path]) -> None:
    """What stands in for the rest of a repository of which the workspace is a subfolder.

    Each other name is a folder that cannot be entered. Git refuses a checkout that would change what is in
    one, where it would try to write a missing file and stop halfway.
    """
    kept = {folder for path in (top, repository.common, *needed) for folder in (path, *path.parents)}
    for level in (folder for folder in reversed(top.parents) if folder.is_relative_to(repository.worktree)):
        (place := frame / level.relative_to(repository.worktree)).mkdir()
        for path in children(level):
            if path not in kept and path.name not in (".git", ".gitignore", ".gitattributes"):
                (place / path.name).mkdir(0o444)
        for name in (".gitignore", ".gitattributes"):
            data = None if (level / name).is_symlink() else read_small(level / name)
            (place / name).write_bytes(data or b"")
        below = re.sub(rb"[^\w.-]", b"?", os.fsencode(top.relative_to(level).parts[0]))
        with (place / ".gitignore").open("ab") as file:  # what else is shown here is not the agent's to add
            file.write(b"\n/*\n!/%s\n" % below)
    if repository.git_dir != repository.worktree / ".git":
        (frame / ".git").write_bytes(b"gitdir: " + os.fsencode(repository.git_dir))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _git(folder: Path, env: Mapping[str, str], *words: str) -> bytes:
    """For commands that only read, and run no program that a repository names."""
    if (program := git.program()) is None:
        return b""
    ours = {name: env[name] for name in _CONFIG_VARIABLES if env.get(name)} | {"GIT_NO_LAZY_FETCH": "1"}
    with suppress(OSError, subprocess.TimeoutExpired):
        argv = [program, "-c", "protocol.allow=never", *words]
        return subprocess.run(
            argv, input=b"", capture_output=True, env=ours, cwd=folder, timeout=git.TIMEOUT_S
        ).stdout
    return b""
