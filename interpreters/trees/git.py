"""Runs git on a repository of our own, so that no config, hook or filter of the user's can apply."""

import os
import subprocess
import tempfile
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from conjure.interpreters.tools.protection import git as protected
from conjure.support.errors import ConjureError

_ENV = {
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_ATTR_NOSYSTEM": "1",
    "LC_ALL": "C",
}
_SETTINGS = {
    "core.repositoryformatversion": "1",
    "core.fsync": "all",
    "core.fsyncMethod": "fsync",
    "core.protectNTFS": "false",  # every name came from this very disk
    "core.protectHFS": "false",
    "pack.writeReverseIndex": "false",
    "pack.threads": "1",
    "diff.default.xfuncname": "x^",  # else a hunk quotes part of a line, and half a secret is not masked
}


class FilesError(ConjureError):
    """Files could not be recorded, copied or put back."""

    code = "files"


def initialise(folder: Path, object_format: str = "sha1") -> None:
    for name in ("objects/pack", "objects/info", "refs", "info"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    settings = {**_SETTINGS, "extensions.objectformat": object_format}
    (folder / "config").write_bytes(protected.config_text(settings.items()))
    (folder / "info/attributes").write_text("* -text -eol -filter -ident -working-tree-encoding\n")
    (folder / "HEAD").write_text("ref: refs/heads/main\n")


@contextmanager
def temporary(object_format: str = "sha1") -> Iterator[Path]:
    """An empty repository, which also serves for scratch files."""
    with tempfile.TemporaryDirectory(prefix="conjure-git-") as folder:
        initialise(Path(folder), object_format)
        yield Path(folder)


def program() -> str:
    if (found := protected.program()) is None:
        raise FilesError("git is not installed, and conjure keeps its record of files with it. Install git.")
    return found


def start(git_dir: Path, *words: str, env: dict[str, str] | None = None, **options: Any) -> Any:
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": git_dir, **options}
    return subprocess.Popen(
        [program(), *words],
        env=_ENV | {"GIT_DIR": str(git_dir)} | (env or {}),
        start_new_session=True,  # Ctrl-C is for us, who then take a last checkpoint
        **options,
    )


def run(
    git_dir: Path,
    *words: str,
    data: bytes | IO[bytes] = b"",
    codes: Container[int] = (0,),
    timeout_s: float = 600,
    **options: Any,
) -> tuple[bytes, int]:
    """Its output and exit code."""
    given = data if isinstance(data, bytes) else None
    stdin = data if given is None else subprocess.PIPE
    with start(git_dir, *words, stdin=stdin, stderr=subprocess.PIPE, **options) as process:
        try:
            output, problem = process.communicate(given, timeout_s)
        except subprocess.TimeoutExpired:
            raise FilesError(f"git did not finish in {timeout_s} s.") from None
        finally:
            process.kill()
    if process.returncode not in codes:
        last = problem.decode(errors="replace").strip().rpartition("\n")[2][:300].rstrip(".")
        said = (
            last.removeprefix("fatal: ").removeprefix("error: ") or f"its exit code was {process.returncode}"
        )
        raise FilesError(f"git failed: {said}." + " Is the disk full?" * said.startswith("unable to write"))
    return output or b"", process.returncode


def split(output: bytes) -> list[str]:
    """What git printed with `-z`."""
    return os.fsdecode(output).split("\0")[:-1]


def explained(error: FilesError | OSError) -> str:
    return str(error) if isinstance(error, FilesError) else f"{error.strerror or error}."
