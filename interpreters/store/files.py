"""A store in a session's folder. Its log is a file of JSON lines."""

import errno
import fcntl
import glob
import json
import os
import re
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from conjure.interpreters.store.protocol import LONGEST_LINE, Extent, merged
from conjure.interpreters.system.clock import now
from conjure.support.errors import JournalError

JOURNAL = "journal.jsonl"
MANIFEST = "manifest.json"
BLOBS, SNAPSHOTS = "blobs", "snapshots"
DUE = "due"  # below the store's root: SERVICE/SESSION, an empty file whose time is when to open that session
_SEQ = re.compile(rb'\{"seq":(\d{1,18}),')


class FileStore:
    is_owned = True  # a lock lasts for as long as its process

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path / JOURNAL)
        self._fd, self._count = -1, -1
        self._unsynced: list[Path] = []

    def own(self) -> None:
        try:
            fd = os.open(self.path / JOURNAL, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        except OSError as error:
            advice = "Make it writable, or continue a copy with: conjure fork"
            raise JournalError(f"{self.name} cannot be written: {error.strerror}. {advice}") from None
        try:
            _lock_for_writing(fd)
        except BlockingIOError:
            os.close(fd)
            raise JournalError(
                f"The session {self.path.name} is open in another runtime. Stop that one first, "
                f"or follow it with: conjure watch {self.path.name}",
                code="locked",
            ) from None
        self._fd = fd
        self._unsynced += [self.path, self.path.parent]  # a new file is not safe until its folders are

    def when_lost(self, callback: Callable[[JournalError], object]) -> None:
        """It never is."""

    def is_being_written(self) -> bool:
        try:
            with open(self.path / JOURNAL, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                fcntl.flock(file, fcntl.LOCK_UN)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def _due_mark(self) -> Path | None:
        service = self.manifest().get("service")
        return self.path.parents[1] / DUE / service / self.path.name if service else None

    def is_due(self) -> bool:
        return any(self.path.parent.parent.glob(f"{DUE}/*/{glob.escape(self.path.name)}"))

    def overdue(self) -> int:
        with suppress(FileNotFoundError):
            return max(now() - mark.stat().st_mtime_ns // 1000, 0) if (mark := self._due_mark()) else 0
        return 0

    def set_due(self, when: int | None) -> None:
        if (mark := self._due_mark()) is None:
            return None
        if when is None:
            return mark.unlink(missing_ok=True)
        mark.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        mark.touch()
        os.utime(mark, ns=(when * 1000, when * 1000))
        self._unsynced += [mark, *mark.parents[:3]]
        return None

    def for_reading(self) -> "FileStore":
        return FileStore(self.path)

    def extent(self) -> Extent | None:
        with suppress(OSError):
            found = (self.path / JOURNAL).stat()
            return Extent(found.st_size, found.st_mtime_ns // 1000)
        return None

    def read(self, after: int = 0) -> Generator[bytes, None, None]:
        with open(self.path / JOURNAL, "rb") as file:
            file.seek(_offset_of(file, after))
            while line := file.readline(LONGEST_LINE):
                yield line

    def truncate(self, count: int) -> None:
        with open(self.path / JOURNAL, "rb") as file:
            os.ftruncate(self._fd, _offset_of(file, count))
        self._count = count

    def append(self, expected: int, lines: Sequence[bytes]) -> None:
        if expected != self._count:
            raise JournalError(f"{self.name} does not end at line {expected}.", code="conflict")
        data, written = memoryview(b"".join(lines)), 0
        while written < len(data):
            written += os.write(self._fd, data[written:])
        self._count += len(lines)

    def blob_names(self) -> list[str]:
        return [path.name for path in self.path.glob(f"{BLOBS}/*") if not path.suffix]

    def blob(self, key: str) -> bytes:
        return (self.path / BLOBS / key).read_bytes()

    def put_blob(self, key: str, data: bytes) -> None:
        path = self.path / BLOBS / key
        if not (path.is_file() and path.read_bytes() == data):
            path.parent.mkdir(mode=0o700, exist_ok=True)
            replace_file(path, data, sync=True)
        sync_folder(path.parent)

    def snapshot_names(self) -> list[str]:
        return [path.name for path in self.path.glob(f"{SNAPSHOTS}/*")]

    def snapshot(self, name: str) -> bytes:
        return (self.path / SNAPSHOTS / name).read_bytes()

    def put_snapshot(self, name: str, data: bytes | None) -> None:
        path = self.path / SNAPSHOTS / name
        if data is None:
            return path.unlink(missing_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        return replace_file(path, data, sync=False)

    def manifest(self) -> dict[str, Any]:
        """A log that was copied without its manifest has an empty one."""
        path, advice = self.path / MANIFEST, "Restore it, or remove it and give the config again."
        try:
            manifest = json.loads(path.read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise JournalError(f"{path} cannot be read: {error}. {advice}") from None
        if not isinstance(manifest, dict):
            raise JournalError(f"{path} is not a manifest. {advice}")
        return manifest

    def update_manifest(self, **entries: Any) -> None:
        if (manifest := merged(old := self.manifest(), entries)) == old:
            return
        try:
            replace_file(self.path / MANIFEST, json.dumps(manifest, indent=2).encode(), sync=True)
        except OSError as error:
            advice = "Make room and try again."
            raise JournalError(
                f"{self.path / MANIFEST} could not be written: {error.strerror}. {advice}", code="disk"
            ) from None

    def sync(self) -> None:
        sync_file(self._fd, data_only=True)
        while self._unsynced:
            with suppress(FileNotFoundError):
                sync_folder(self._unsynced.pop())

    def close(self) -> None:
        if self._fd >= 0:
            fcntl.flock(self._fd, fcntl.LOCK_UN)  # a child that is being forked may share the descriptor
            os.close(self._fd)
            self._fd = -1


def _offset_of(file: BinaryIO, seq: int) -> int:
    """Where the line with this number begins, or would. Each begins with its number, so it is bisected."""
    if not seq:
        return 0
    low, high = 0, os.fstat(file.fileno()).st_size
    while high - low > 2 * LONGEST_LINE:
        file.seek(middle := (low + high) // 2)
        file.readline(LONGEST_LINE)
        found = _SEQ.match(file.read(30))
        low, high = (middle, high) if found and int(found[1]) < seq else (low, middle)
    file.seek(low)
    window = (b"" if low else b"\n") + file.read(4 * LONGEST_LINE)
    # The line before is sought, since this one may be torn or missing. No value holds a raw line break.
    before = window.find(b'\n{"seq":%d,' % (seq - 1))
    if before < 0 or (end := window.find(b"\n", before + 1)) < 0:
        raise OSError(errno.ESPIPE, f"It has no line {seq}")
    return low + end + bool(low)


def replace_file(path: Path, data: bytes, *, sync: bool) -> None:
    """A crash leaves the old file or the new."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with open(partial, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(data)
            file.flush()
            if sync:
                sync_file(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def due_sessions(root: Path, service: str, most: int) -> list[str]:
    """Those whose time has come and that have no owner, the longest overdue first."""
    times, limit = {}, now() * 1000
    for mark in os.scandir(root / DUE / service):
        with suppress(FileNotFoundError):
            times[mark.name] = mark.stat().st_mtime_ns
    late = sorted((name for name in times if times[name] <= limit), key=times.__getitem__)
    return list(islice((n for n in late if not FileStore(root / "sessions" / n).is_being_written()), most))


def _lock_for_writing(fd: int) -> None:
    """Another writer is refused at once. `is_being_written` shares the lock briefly, and is waited out."""
    for _ in range(500):
        try:
            return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(fd, fcntl.LOCK_UN)
            time.sleep(0.01)
    raise BlockingIOError


def sync_file(fd: int, *, data_only: bool = False) -> None:
    """On macOS, fsync stops at the drive's cache."""
    if full := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(fd, full)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):  # as on a network share
                raise
    (getattr(os, "fdatasync", os.fsync) if data_only else os.fsync)(fd)


def sync_folder(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        sync_file(fd)
    finally:
        os.close(fd)
