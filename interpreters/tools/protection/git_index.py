"""Has git leave tracked protected files alone while a command runs, by their skip-worktree bits.

Otherwise a checkout, merge or stash that must change one stops halfway, and the next commit records the
damage. With the bits set, git refuses such a step before it begins, and commits keep what the index holds.
"""

import os
import subprocess
import tempfile
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from attrs import Factory, define

from conjure.interpreters.tools.protection import git
from conjure.interpreters.tools.protection.disk import status

MAX_REPOSITORIES = 100
LOCK_TRIES, LOCK_PAUSE_S = 20, 0.1
_EMPTY_BLOBS = (b"e69de29bb2d1", b"473a0f4c3be8")  # also what `git add -N` records, which must stay as it is


@define
class Marks:
    """The bits that we have set, by worktree, and when we first looked at it."""

    paths: dict[Path, set[bytes]] = Factory(dict)
    since_ns: dict[Path, int] = Factory(dict)

    def set(self, worktrees: Iterable[Path], protected: Collection[Path]) -> None:
        for worktree in sorted(worktrees)[:MAX_REPOSITORIES]:
            self.since_ns.setdefault(worktree, time.time_ns())
            inside = [str(path.relative_to(worktree)) for path in protected if worktree in path.parents]
            listed = inside and _git(worktree, ["ls-files", "-z", "-v", "--stage", "--", *inside])
            entries = [entry[2:] for entry in (listed or b"").split(b"\0") if entry.startswith(b"H ")]
            if names := [entry.partition(b"\t")[2] for entry in entries]:
                self.paths.setdefault(worktree, set()).update(names)
                # Entered afresh, they lose their file times. Git would try to replace one that looks current.
                afresh = [entry for entry in entries if not entry[7:].startswith(_EMPTY_BLOBS)]
                _update(worktree, ["-z", "--index-info"], afresh)
                _update(worktree, ["--skip-worktree", "-z", "--stdin"], names)

    def clear(self, *, was_killed: bool) -> list[str]:
        """Returns what the user must know. Bits that cannot be cleared now are tried again next time."""
        for worktree, since_ns in self.since_ns.items() if was_killed else ():
            lock = git.pointed_at(worktree / ".git") / "index.lock"
            if (found := status(lock)) and found.st_mtime_ns >= since_ns:  # a killed git cannot tidy up
                with suppress(OSError):
                    lock.unlink()
        self.since_ns.clear()
        for worktree, names in list(self.paths.items()):
            skipped = (_git(worktree, ["ls-files", "-z", "-t"]) or b"").split(b"\0")
            ours = [entry[2:] for entry in skipped if entry.startswith(b"S ") and entry[2:] in names]
            if _update(worktree, ["--no-skip-worktree", "-z", "--stdin"], ours):
                del self.paths[worktree]
        remedy = "Undo it there with git update-index --no-skip-worktree."
        return [
            f"Git's index in {path.name} is locked, so it still skips protected files. {remedy}"
            for path in self.paths
        ]


def _update(worktree: Path, options: list[str], entries: list[bytes]) -> bool:
    for _ in range(LOCK_TRIES):
        if not entries or _git(worktree, ["update-index", *options], b"\0".join([*entries, b""])) is not None:
            return True
        time.sleep(LOCK_PAUSE_S)
    return False


def _git(worktree: Path, words: list[str], data: bytes = b"") -> bytes | None:
    """Runs on the index alone, in an empty repository, so that no hook or filter of the real one can run."""
    git_dir, program = git.pointed_at(worktree / ".git"), git.program()
    index = Path(os.path.normpath(git_dir / "index"))
    if program is None or os.path.realpath(index) != str(index) or not index.is_file():
        return None
    formats = [
        one for one in git.settings_in(git_dir / "config") or () if one[0] == "extensions.objectformat"
    ]
    with (
        tempfile.TemporaryDirectory(prefix="conjure-git-") as empty,
        suppress(OSError, subprocess.TimeoutExpired),
    ):
        for name in ("objects", "refs"):
            Path(empty, name).mkdir()
        Path(empty, "HEAD").write_text("ref: refs/heads/main\n")
        Path(empty, "config").write_bytes(git.config_text([("core.repositoryformatversion", "1"), *formats]))
        env = {"GIT_DIR": empty, "GIT_INDEX_FILE": str(index), "GIT_WORK_TREE": str(worktree)}
        env |= {"GIT_CONFIG_NOSYSTEM": "1", "GIT_LITERAL_PATHSPECS": "1"}
        done = subprocess.run(
            [program, *words], input=data, capture_output=True, env=env, cwd=worktree, timeout=git.TIMEOUT_S
        )
        return None if done.returncode else done.stdout
    return None
