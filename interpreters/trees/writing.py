"""Takes a folder from one tree to another, wholly or not at all.

Every new file is written before the first is put in place, and what it replaces is moved aside rather than
overwritten. So going back takes only renames, which a full disk allows, and can be done after a kill.
"""

import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from conjure.interpreters.store.files import sync_file, sync_folder
from conjure.interpreters.system.staging import PREFIX
from conjure.interpreters.tools.protection import git as protected
from conjure.interpreters.tools.protection.disk import open_folder, status
from conjure.interpreters.tools.protection.names import fold, is_listed
from conjure.interpreters.tools.protection.rules import Rules
from conjure.interpreters.trees import reading
from conjure.interpreters.trees.git import FilesError
from conjure.interpreters.trees.objects import LINK, Entry, Trees, Why, name_of
from conjure.interpreters.trees.reading import Change
from conjure.interpreters.trees.scanning import read_entry

READY = "ready"  # in the stage, from when the folder may have been touched


class ChangedMeanwhile(FilesError):
    """The folder no longer holds the tree that the change began from."""


def refusal(rules: Rules, change: Change) -> str | None:
    """`rules` are those of a survey."""
    path = rules.top / change.path
    # By its name alone, a folder that is not there yet would be taken for a file.
    places = (path / "any" if side.is_folder else path for side in (change.old, change.new) if side)
    if any(map(rules.rule, places)) or ".git" in fold(change.path).split("/"):
        return "is protected"
    if change.new and change.new.mode == LINK and any(path in other.parents for other in rules.paths):
        return "would be a link on the way to a protected file"
    return None


class Rewrite:
    """`name` makes the stage, a folder in `top`, this writer's own."""

    def __init__(self, trees: Trees, top: Path, before: str, after: str, name: str) -> None:
        self.trees, self.top, self.stage = trees, top, top / f"{PREFIX}{name}"
        self.steps = [
            (str(number), change)
            for number, change in enumerate(reading.differences(trees, before, after))
            if change.is_known or (change.old and change.old.why == Why.CACHE and not change.new)
        ]

    def run(self) -> None:
        """The caller then logs the change or calls `roll_back`, and either way calls `discard`."""
        self.top.mkdir(parents=True, exist_ok=True)
        self.stage.mkdir(mode=0o700)
        with open_folder(self.stage) as stage:
            for number, (_, _, new) in self.steps:
                if new and new.is_file:
                    self._prepare(stage, f"{number}.new", new)
            os.mkdir(READY, dir_fd=stage)
            self._sync(self.stage, self.top)
            self._set_modes(lambda change: change.old, 0o700)
            for number, change in reversed(self.steps):
                if change.old and not (change.new and change.new.is_folder == change.old.is_folder):
                    self._remove(stage, number, change)
            for number, change in self.steps:
                self._add(stage, number, change)
            for number, (path, old, _) in self.steps:  # only now can nobody open the old one any more
                if old and old.is_file and not _holds(stage, f"{number}.old", old):
                    raise ChangedMeanwhile(f"{path} was changed meanwhile.")
        self._sync(*{(self.top / change.path).parent for _, change in self.steps})
        self._set_modes(lambda change: change.new)

    def _prepare(self, stage: int, name: str, entry: Entry) -> None:
        data = self.trees.read(entry.oid)
        if entry.mode == LINK:
            return os.symlink(data, name, dir_fd=stage)
        with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=stage), "wb") as file:
            file.write(data)
            file.flush()
            os.fchmod(file.fileno(), stat.S_IMODE(entry.mode))
            return sync_file(file.fileno()) if self.trees.fsync else None

    @contextmanager
    def _at(self, path: str) -> Iterator[tuple[int, str]]:
        place = self.top / path
        try:
            with open_folder(place.parent) as folder:
                yield folder, place.name
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EEXIST, errno.ENOTEMPTY):
                raise ChangedMeanwhile(f"{path} was changed meanwhile.") from None
            raise FilesError(f"{path} cannot be written: {error.strerror}.") from None

    def _remove(self, stage: int, number: str, change: Change) -> None:
        assert change.old
        if change.old.why and not _is_only_a_cache(self.top / change.path):
            return
        with self._at(change.path) as (folder, name):
            if not change.old.is_folder:
                return os.rename(name, f"{number}.old", src_dir_fd=folder, dst_dir_fd=stage)
            try:
                os.rmdir(name, dir_fd=folder)
            except OSError as error:
                if change.new or error.errno != errno.ENOTEMPTY:
                    raise

    def _add(self, stage: int, number: str, change: Change) -> None:
        path, old, new = change
        if new is None or (old and old.is_folder and new.is_folder):
            return
        # Files that are each harmless could make a git directory together with those that are here.
        for part in (Path(path), *Path(path).parents[:-1]):
            if protected.is_git_dir(self.top / part.parent, adding=fold(part.name)):
                raise FilesError(f"{path} would be part of a git directory.")
        with self._at(path) as (folder, name):
            if new.is_folder:
                return os.mkdir(name, 0o700, dir_fd=folder)
            if old and old.is_file:
                was = os.lstat(name, dir_fd=folder)
                with suppress(PermissionError):
                    os.chown(f"{number}.new", was.st_uid, was.st_gid, dir_fd=stage, follow_symlinks=False)
                os.rename(name, f"{number}.old", src_dir_fd=folder, dst_dir_fd=stage)
            _move(stage, f"{number}.new", folder, name)

    def _set_modes(self, side: Callable[[Change], Entry | None], extra: int = 0) -> None:
        for _, change in reversed(self.steps):
            if (entry := side(change)) and entry.is_folder:
                with suppress(FilesError), self._at(change.path) as (folder, name):
                    descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                    try:
                        os.fchmod(descriptor, stat.S_IMODE(entry.mode) | extra)
                    finally:
                        os.close(descriptor)

    def _sync(self, *folders: Path) -> None:
        for folder in folders if self.trees.fsync else ():
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                sync_folder(folder)

    def roll_back(self) -> None:
        """It can be cut short and run again. What someone has written in place of a new file stays."""
        if status(self.stage / READY) is None:
            return
        with open_folder(self.stage) as stage:
            self._set_modes(lambda change: change.new, 0o700)
            for number, (path, old, new) in reversed(self.steps):
                with suppress(FilesError), self._at(path) as (folder, name):
                    if new and new.is_folder and not (old and old.is_folder):
                        os.rmdir(name, dir_fd=folder)
                    elif new and not _exists(stage, f"{number}.new") and _holds(folder, name, new):
                        os.rename(name, f"{number}.new", src_dir_fd=folder, dst_dir_fd=stage)
            for number, (path, old, _) in self.steps:
                if old and old.is_folder:
                    with suppress(FilesError), self._at(path) as (folder, name):
                        os.mkdir(name, 0o700, dir_fd=folder)
                elif old and _exists(stage, f"{number}.old"):
                    self._put_back(stage, f"{number}.old", path, old)
        self._set_modes(lambda change: change.old)
        self._sync(*{(self.top / change.path).parent for _, change in self.steps})

    def _put_back(self, stage: int, kept: str, path: str, old: Entry) -> None:
        try:
            with self._at(path) as (folder, name):
                _move(stage, kept, folder, name)
        except ChangedMeanwhile:
            if old.is_file and not _holds(stage, kept, old):  # the record does not have it either
                name = f"{Path(path).name}.{os.urandom(4).hex()}.kept"
                os.rename(kept, self.top / name, src_dir_fd=stage)

    def discard(self) -> None:
        if status(self.stage):
            with suppress(FileNotFoundError), open_folder(self.stage) as stage:
                os.rmdir(READY, dir_fd=stage)
            shutil.rmtree(self.stage, ignore_errors=True)


def _exists(folder: int, name: str) -> bool:
    with suppress(FileNotFoundError):
        return bool(os.lstat(name, dir_fd=folder))
    return False


def _move(source: int, name: str, target: int, new_name: str) -> None:
    """Never over another file."""
    if _exists(target, new_name):
        raise FileExistsError(errno.EEXIST, new_name)
    os.rename(name, new_name, src_dir_fd=source, dst_dir_fd=target)


def _holds(folder: int, name: str, entry: Entry) -> bool:
    return isinstance(found := read_entry(folder, name), tuple) and (found[0], name_of(found[1])) == entry


def _is_only_a_cache(folder: Path) -> bool:
    """An agent may have moved anything to such a name."""
    names = [name for _, _, held in os.walk(folder) for name in held]
    if folder.name == "__pycache__":
        return bool(status(folder)) and all(".pyc" in name for name in names)
    return "CACHEDIR.TAG" in names and not any(is_listed(fold(name)) for name in names)
