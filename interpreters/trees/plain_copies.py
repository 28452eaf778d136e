"""Copying and removing folders in which an agent may be at work, without being led through a link."""

import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from conjure.interpreters.tools.protection.disk import children, open_folder, status
from conjure.interpreters.trees.git import FilesError
from conjure.interpreters.trees.listing import MAX_ENTRIES

Skip = Callable[[Path], bool]


def walk(path: Path, skips: Skip) -> Iterator[tuple[Path, os.stat_result]]:
    """It and all below it, each folder first."""
    waiting = [path]
    for _ in range(MAX_ENTRIES):
        if not waiting:
            return
        if (found := status(place := waiting.pop())) and not skips(place):
            yield place, found
            waiting += children(place) if stat.S_ISDIR(found.st_mode) else ()
    raise FilesError(f"{path.name} holds over {MAX_ENTRIES:,} files, which is too many to copy.")


def copy_plainly(
    source: Path, target: Path, skips: Skip = lambda path: False, *, with_links: bool = True
) -> None:
    """What cannot be read, or has gone meanwhile, is passed over. Files keep their times, for make's sake."""
    for path, found in walk(source, skips):
        copy = target / path.relative_to(source)
        with (
            suppress(FileNotFoundError, NotADirectoryError, PermissionError),
            open_folder(path.parent) as folder,
        ):
            if stat.S_ISDIR(found.st_mode):
                copy.mkdir(stat.S_IMODE(found.st_mode) | 0o700)
            elif stat.S_ISLNK(found.st_mode) and with_links:
                copy.symlink_to(os.readlink(path.name, dir_fd=folder))
            elif stat.S_ISREG(found.st_mode):
                descriptor = os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
                with open(descriptor, "rb") as old, copy.open("xb") as new:
                    shutil.copyfileobj(old, new)
                copy.chmod(found.st_mode & 0o777)
                os.utime(copy, ns=(found.st_atime_ns, found.st_mtime_ns))


def remove(folder: Path) -> None:
    """Also what a command has made read-only."""
    shutil.rmtree(folder, ignore_errors=True)
    if status(folder):
        with suppress(OSError, FilesError):
            for path, found in walk(folder, lambda path: False):
                if stat.S_ISDIR(found.st_mode):
                    path.chmod(0o700)
        shutil.rmtree(folder, ignore_errors=True)
