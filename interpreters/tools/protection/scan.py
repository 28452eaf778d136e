"""Finds every listed name in a workspace. It skips nothing that an agent could move a file into."""

import os
import stat
import time
from array import array
from collections import deque
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from pathlib import Path

from attrs import Factory, define, frozen

from conjure.interpreters.tools.protection.disk import children, status
from conjure.interpreters.tools.protection.names import GIT_NAMES, fold, is_listed

MAX_FOLDERS = 250_000
MAX_PATH_CHARS = 1000
SETTLED_NS = 2 * 10**9  # a second change within a file system's tick leaves the same ctime
# Published code is full of test keys and editors' settings, so only git's files count in these.
PACKAGE_FOLDERS = frozenset({"node_modules", "site-packages"})
ENVIRONMENT_MARKS = frozenset({"pyvenv.cfg", "conda-meta"})


@frozen
class _Listing:
    folders: tuple[str, ...]
    listed: tuple[str, ...]
    inodes: "array[int]"
    is_environment: bool = False


@define
class Scan:
    listed: list[Path] = Factory(list)
    unlisted: list[Path] = Factory(list)  # folders that we may not look into
    environments: list[Path] = Factory(list)  # virtualenvs, conda's and node_modules
    gap: str | None = None  # why the scan is incomplete
    _inodes: list[tuple[str, "array[int]"]] = Factory(list)

    def names_of(self, inodes: set[int]) -> Iterator[tuple[Path, os.stat_result]]:
        for folder, held in self._inodes if inodes else ():
            for path in () if inodes.isdisjoint(held) else children(Path(folder)):
                if (found := status(path)) and found.st_ino in inodes:
                    yield path, found


def scan(
    top: Path,
    skipped: Collection[Path],
    *,
    with_packages: bool,
    reopen: Callable[[Path], None] | None = None,
) -> Scan:
    """Shallowest first. `reopen` may make a folder listable."""
    result, skip, settled = Scan(), set(map(str, skipped)), time.time_ns() - SETTLED_NS
    folders = deque([(str(top), False)])
    for _ in range(MAX_FOLDERS):
        if not folders:
            break
        folder, in_package = folders.popleft()
        if len(folder) > MAX_PATH_CHARS:
            result.gap = f"a path in it is longer than {MAX_PATH_CHARS:,} characters"
            continue
        if (listing := _listing(folder, settled)) is None and reopen:
            reopen(Path(folder))
            listing = _listing(folder, settled)
        if listing is None:
            result.unlisted.append(Path(folder))
            continue
        result._inodes.append((folder, listing.inodes))
        if not in_package:
            result.environments += [Path(folder)] if listing.is_environment and folder != str(top) else []
            result.environments += [Path(folder, "node_modules")] if "node_modules" in listing.folders else []
        for name in listing.listed:
            if not in_package or fold(name) in GIT_NAMES:
                result.listed.append(Path(folder, name))
        for name in listing.folders:
            path, is_package = f"{folder.rstrip('/')}/{name}", name in PACKAGE_FOLDERS
            if path not in skip and (with_packages or not is_package):
                folders.append((path, in_package or is_package))
    if folders:
        result.gap = f"it holds over {MAX_FOLDERS:,} folders"
    if top in result.unlisted:
        result.gap = "it cannot be listed"
    return result


def listed_in(folder: Path) -> list[Path]:
    """The listed names directly in one folder."""
    listing = _listing(str(folder), time.time_ns() - SETTLED_NS)
    return [folder / name for name in listing.listed] if listing else []


def _listing(folder: str, settled: int) -> _Listing | None:
    try:
        found = os.lstat(folder)
        if stat.S_ISDIR(found.st_mode):
            is_settled = found.st_ctime_ns < settled
            return _remembered(folder, found.st_ino, found.st_ctime_ns) if is_settled else _read(folder)
    except (FileNotFoundError, NotADirectoryError):
        pass  # it has just gone
    except OSError:
        return None
    return _Listing((), (), array("Q"))


@lru_cache(maxsize=MAX_FOLDERS)
def _remembered(folder: str, inode: int, ctime_ns: int) -> _Listing:
    """A folder's ctime moves whenever an entry comes or goes, and no command can set it back."""
    return _read(folder)


def _read(folder: str) -> _Listing:
    folders, listed, inodes, is_environment = [], [], array("Q"), False
    with os.scandir(f"{folder}/.") as entries:  # the dot fails where we may list but not enter
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                folders.append(entry.name)
            else:
                inodes.append(entry.inode())
            if is_listed(fold(entry.name)):
                listed.append(entry.name)
            is_environment |= entry.name in ENVIRONMENT_MARKS
    return _Listing(tuple(folders), tuple(listed), inodes, is_environment)
