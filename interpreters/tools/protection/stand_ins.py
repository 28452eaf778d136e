"""What a command sees in place of a hidden file, made so that programs and git carry on.

A stand-in can be read, because `load_dotenv()` and its like fail on a file that cannot. It has the size and
time of the real file, so git takes a tracked one for unchanged. Where git reads it all the same, a filter
answers with what the index holds, so a stand-in is never committed.
"""

import os
import re
import stat
from collections import deque
from collections.abc import Collection
from pathlib import Path

from conjure.interpreters.tools.protection import git
from conjure.interpreters.tools.protection.disk import children, link_target, status
from conjure.interpreters.tools.protection.names import Rule
from conjure.interpreters.tools.protection.rules import Rules

NOTICE = b"# Hidden by conjure, since it may hold credentials. See sandbox.unprotect.\n"
MAX_FILLED_BYTES = 64 * 1024  # the rest is a hole
MAX_MIRRORED = 500


def make(path: Path, rule: Rule, stand_in: Path, rules: Rules) -> None:
    """A folder's stand-in has the same names in it, or git would take those that it tracks for deleted."""
    waiting = deque([(path, stand_in)])
    for _ in range(MAX_MIRRORED):
        if not waiting:
            return
        real, copy = waiting.popleft()
        if (target := link_target(real)) is not None and real != path:
            copy.symlink_to(target)
        elif (found := status(real)) is None or not stat.S_ISDIR(found.st_mode):
            _write(copy, git.without_credentials(real) if Rule.GIT_CONFIG in rule else None, found)
        else:
            copy.mkdir()
            if Rule.STORE not in rules.rule(real):
                waiting += ((child, copy / child.name) for child in children(real))


def _write(copy: Path, content: bytes | None, real: os.stat_result | None) -> None:
    size = real.st_size if real else 0
    with copy.open("wb") as file:
        file.write((NOTICE[:size] if content is None else content).ljust(min(size, MAX_FILLED_BYTES), b"\n"))
        if content is None:
            file.truncate(size)
    if real:
        copy.chmod(0o644 | real.st_mode & 0o111)
        os.utime(copy, ns=(real.st_atime_ns, real.st_mtime_ns))


def write_git_settings(hidden: Collection[Path], folder: Path, seen_at: str) -> None:
    """Writes `config`, for GIT_CONFIG_SYSTEM, and the files that it names."""
    patterns = sorted(set(filter(None, map(_pattern, hidden))))
    attributes = [f"{pattern}{below} filter=conjure-hidden" for pattern in patterns for below in ("", "/**")]
    for name, lines in (("ignore", patterns), ("attributes", attributes)):
        (folder / name).write_text("".join(f"{line}\n" for line in lines))
    settings = {
        "core.excludesFile": f"{seen_at}/ignore",
        "core.attributesFile": f"{seen_at}/attributes",
        "core.checkStat": "minimal",
        "core.trustCtime": "false",
        "filter.conjure-hidden.clean": "git cat-file blob :0:%f",
        "filter.conjure-hidden.smudge": "cat",
        "filter.conjure-hidden.required": "true",
    }
    (folder / "config").write_bytes(git.config_text(settings.items() if patterns else ()))


def _pattern(path: Path) -> str | None:
    """From the top of its worktree. A wildcard stands for each byte that would need quoting."""
    worktree = next((folder for folder in path.parents if os.path.lexists(folder / ".git")), None)
    if worktree is None or ".git" in path.relative_to(worktree).parts:
        return None
    return "/" + re.sub(rb"[^\w./-]", b"?", os.fsencode(path.relative_to(worktree))).decode()
