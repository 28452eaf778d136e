"""A run's own source and output. They often lie in the workspace, yet are no part of the work."""

import fcntl
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from conjure.kernel import commands as cmd
from conjure.kernel.ids import USER

OWN_FILES = "own_files"  # the kind of the note that names them


def notes(workspace: Path, names: Iterable[str | None]) -> list[cmd.Command]:
    """They are logged, since the next run may have others."""
    paths = (Path(name).resolve() for name in names if name)
    inside = {str(path.relative_to(workspace)) for path in paths if path.is_relative_to(workspace)}
    return [cmd.Note(USER, OWN_FILES, sorted(inside))] if inside else []


def sources(functions: Iterable[Callable[..., Any]]) -> Iterator[str]:
    for function in functions:
        with suppress(TypeError):  # not every callable has a file
            yield inspect.getfile(inspect.unwrap(function))


def outputs() -> Iterator[str]:
    """The files that this process's output is redirected to."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if sys.platform == "darwin":
                name = os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024))).rstrip("\0")
            else:
                name = os.readlink(f"/proc/self/fd/{descriptor}")
            if os.path.isfile(name):
                yield name


def with_editors_copies(name: str) -> set[str]:
    forms = ("{}", "{}~", ".{}.swp", ".#{}", "#{}#")
    return {str(Path(name).with_name(form.format(Path(name).name))) for form in forms}
