"""Where a log's bytes are kept: in a session's folder, or in memory."""

import errno
import fcntl
import io
import os
import time
from pathlib import Path
from typing import BinaryIO, Protocol

from conjure.kernel.errors import JournalError

JOURNAL = "journal.jsonl"
BLOBS = "blobs"


class Disk(Protocol):
    name: str

    def reader(self) -> BinaryIO: ...

    def blob(self, key: str) -> bytes: ...

    def put_blob(self, key: str, data: bytes) -> None: ...

    def append(self, data: bytes) -> None: ...

    def truncate(self, size: int) -> None: ...

    def sync(self) -> None: ...

    def close(self) -> None: ...


class Folder:
    """Reading needs no lock. Call `lock` before writing."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path / JOURNAL)
        self._fd = -1
        self._unsynced: list[Path] = []

    def lock(self) -> None:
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

    def reader(self) -> BinaryIO:
        return open(self.path / JOURNAL, "rb", buffering=1 << 18)

    def blob(self, key: str) -> bytes:
        return (self.path / BLOBS / key).read_bytes()

    def put_blob(self, key: str, data: bytes) -> None:
        folder = self.path / BLOBS
        folder.mkdir(mode=0o700, exist_ok=True)
        partial = folder / f"{key}.partial"
        try:
            with open(partial, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(data)
                file.flush()
                sync_file(file.fileno())  # the line that names it may reach the disk at any time
            partial.replace(folder / key)
        finally:
            partial.unlink(missing_ok=True)
        _sync_folder(folder)

    def append(self, data: bytes) -> None:
        written = os.write(self._fd, data)
        while written < len(data):
            written += os.write(self._fd, data[written:])

    def truncate(self, size: int) -> None:
        os.ftruncate(self._fd, size)

    def sync(self) -> None:
        sync_file(self._fd, data_only=True)
        while self._unsynced:
            _sync_folder(self._unsynced.pop())

    def close(self) -> None:
        if self._fd >= 0:
            fcntl.flock(self._fd, fcntl.LOCK_UN)  # a child that is being forked may share the descriptor
            os.close(self._fd)
            self._fd = -1


def is_being_written(folder: Path) -> bool:
    try:
        with open(folder / JOURNAL, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(file, fcntl.LOCK_UN)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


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


def _sync_folder(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        sync_file(fd)
    finally:
        os.close(fd)


class Memory:
    name = "the log in memory"

    def __init__(self) -> None:
        self.data = bytearray()
        self.blobs: dict[str, bytes] = {}

    def reader(self) -> BinaryIO:
        return io.BytesIO(bytes(self.data))

    def blob(self, key: str) -> bytes:
        return self.blobs[key]

    def put_blob(self, key: str, data: bytes) -> None:
        self.blobs[key] = data

    def append(self, data: bytes) -> None:
        self.data += data

    def truncate(self, size: int) -> None:
        del self.data[size:]

    def sync(self) -> None:
        """Memory has nowhere safer to put it."""

    def close(self) -> None:
        """It stays readable."""
