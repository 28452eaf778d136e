"""Looking at a folder that an agent may be changing, without being led elsewhere or made to wait."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MAX_LINKS = 40  # as Linux allows in one path
MAX_SMALL_BYTES = 4 * 1024 * 1024
# O_PATH passes through a folder that we may enter but not list.
_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


@contextmanager
def open_folder(path: Path, *, create: bool = False) -> Iterator[int]:
    """A descriptor of a real path, reached one step at a time without following any link."""
    current = os.open("/", _FOLDER)
    try:
        for part in path.parts[1:]:
            try:
                below = os.open(part, _FOLDER, dir_fd=current)
            except FileNotFoundError:
                if not create:
                    raise
                with suppress(FileExistsError):
                    os.mkdir(part, dir_fd=current)
                below = os.open(part, _FOLDER, dir_fd=current)
            os.close(current)
            current = below
        yield current
    finally:
        os.close(current)


def read_small(path: str | Path) -> bytes | None:
    """None unless it is a regular file of modest size that we may read."""
    with suppress(OSError):
        if stat.S_ISREG(os.stat(path).st_mode):
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                data = file.read(MAX_SMALL_BYTES + 1) or b""
            return data if len(data) <= MAX_SMALL_BYTES else None
    return None


def follow(path: Path) -> tuple[Path, dict[Path, str]]:
    """The real path, which may be absent, and each link on the way to it with what the link says."""
    real, links = Path("/"), dict[Path, str]()
    parts, followed = list(reversed(path.parts[1:])), 0
    while parts:
        part = parts.pop()
        real = real.parent if part == ".." else real / part
        if followed < MAX_LINKS and (target := link_target(real)) is not None:
            links[real], followed = target, followed + 1
            real = real.parent
            parts += reversed(Path(target).parts)
    return real, links


def link_target(path: Path) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None


def status(path: str | Path) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def is_real_folder(path: str | Path) -> bool:
    return (found := status(path)) is not None and stat.S_ISDIR(found.st_mode)


def children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def holds_anything(path: Path) -> bool:
    """An empty folder counts as absent: Codex makes and removes some around each of its commands."""
    try:
        return bool(os.listdir(path)) if is_real_folder(path) else os.path.lexists(path)
    except OSError:
        return os.path.lexists(path)
