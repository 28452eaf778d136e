"""What a command sees in place of a hidden file, made so that programs and git carry on.

A stand-in can be read, because `load_dotenv()` and its like fail on a file that cannot. A git that is started
by its path, and so without `sandbox/git_shim.py`, reads it through a filter that answers from the index.
"""

import os
import re
import stat
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from conjure.interpreters.tools.protection import git
from conjure.interpreters.tools.protection.disk import children, link_target, read_small, status
from conjure.interpreters.tools.protection.names import BLOCKED, Rule, rule_by_name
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
    size = real.st_size if real else 0  # at another size, git would not even ask the filter
    with copy.open("wb") as file:
        file.write((NOTICE if content is None else content).ljust(min(size, MAX_FILLED_BYTES), b"\n"))
        if content is None:
            file.truncate(max(size, len(NOTICE)))
    if real:
        copy.chmod(0o644 | real.st_mode & 0o111)
        os.utime(copy, ns=(real.st_atime_ns, real.st_mtime_ns))


def is_stand_in(path: Path) -> bool:
    return link_target(path) is None and (read_small(path) or b"").rstrip(b"\n\0") == NOTICE.rstrip()


def write_git_settings(
    covered: Mapping[Path, Rule],
    folder: Path,
    seen_at: str,
    more: Mapping[str, str],
    own: tuple[bytes, bytes],
) -> None:
    """Writes `config`, for GIT_CONFIG_SYSTEM, and the files that it names.

    `own` are the user's ignore patterns and attributes. Ours follow them, and so win.
    """
    hidden = [path for path, rule in covered.items() if Rule.HIDDEN in rule]
    patterns = sorted(set(filter(None, map(_pattern, hidden))))
    # By name as well, for a copy of a stand-in; and what `git stash -u` or `git clean` could not remove.
    names = {_quoted(Path(path.name)) for path in hidden if rule_by_name(f"/{path.name}") == Rule.HIDDEN}
    ignored = sorted({*names, *filter(None, map(_pattern, covered)), f"*{BLOCKED}"})
    attributes = [f"{pattern}{below} filter=conjure-hidden" for pattern in patterns for below in ("", "/**")]
    for name, first, lines in (("ignore", own[0], ignored), ("attributes", own[1], attributes)):
        (folder / name).write_bytes(first + "".join(f"\n{line}" for line in lines).encode() + b"\n")
    settings = {
        "core.excludesFile": f"{seen_at}/ignore",
        "core.attributesFile": f"{seen_at}/attributes",
        "filter.conjure-hidden.clean": "git cat-file blob :0:%f",
        "filter.conjure-hidden.smudge": "cat",
        "filter.conjure-hidden.required": "true",
        "gc.worktreePruneExpire": "never",  # those outside the sandbox only seem to have gone
        **more,
    }
    (folder / "config").write_bytes(git.config_text(settings.items()))


def _pattern(path: Path) -> str | None:
    """From the top of its worktree."""
    worktree = next((folder for folder in path.parents if os.path.lexists(folder / ".git")), None)
    if worktree is None or ".git" in path.relative_to(worktree).parts:
        return None
    return f"/{_quoted(path.relative_to(worktree))}"


def _quoted(path: Path) -> str:
    """A wildcard stands for each byte that would need quoting."""
    return re.sub(rb"[^\w./-]", b"?", os.fsencode(path)).decode()
