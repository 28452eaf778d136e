"""A store in memory."""

import errno
from collections.abc import Callable, Generator, Sequence
from typing import Any

from conjure.interpreters.store.protocol import Extent, merged
from conjure.support.errors import JournalError


class MemoryStore:
    name = "the log in memory"
    is_owned = True

    def __init__(self) -> None:
        self.lines: list[bytes] = []
        self.blobs: dict[str, bytes] = {}
        self.snapshots: dict[str, bytes] = {}
        self._manifest: dict[str, Any] = {}
        self._has_owner = False

    def own(self) -> None:
        if self._has_owner:
            raise JournalError("The session is open in another runtime.", code="locked")
        self._has_owner = True

    def when_lost(self, callback: Callable[[JournalError], object]) -> None:
        """No other process can reach it."""

    def is_being_written(self) -> bool:
        return self._has_owner

    def is_due(self) -> bool:
        return False

    def overdue(self) -> int:
        return 0

    def set_due(self, when: int | None) -> None:
        """It ends with its process, so nothing could wake it."""

    def for_reading(self) -> "MemoryStore":
        return self

    def extent(self) -> Extent | None:
        return Extent(sum(map(len, self.lines)), 0)

    def read(self, after: int = 0) -> Generator[bytes, None, None]:
        yield from self.lines[after:]

    def truncate(self, count: int) -> None:
        del self.lines[count:]

    def append(self, expected: int, lines: Sequence[bytes]) -> None:
        if len(self.lines) != expected:
            raise JournalError(f"{self.name} does not end at line {expected}.", code="conflict")
        self.lines += lines

    def sync(self) -> None:
        """Memory has nowhere safer to put it."""

    def blob_names(self) -> list[str]:
        return list(self.blobs)

    def blob(self, key: str) -> bytes:
        return _found(self.blobs, key)

    def put_blob(self, key: str, data: bytes) -> None:
        self.blobs[key] = data

    def snapshot_names(self) -> list[str]:
        return list(self.snapshots)

    def snapshot(self, name: str) -> bytes:
        return _found(self.snapshots, name)

    def put_snapshot(self, name: str, data: bytes | None) -> None:
        self.snapshots.pop(name, None)
        if data is not None:
            self.snapshots[name] = data

    def manifest(self) -> dict[str, Any]:
        return dict(self._manifest)

    def update_manifest(self, **entries: Any) -> None:
        self._manifest = merged(self._manifest, entries)

    def close(self) -> None:
        self._has_owner = False


def _found(held: dict[str, bytes], name: str) -> bytes:
    if name not in held:
        raise FileNotFoundError(errno.ENOENT, "It is missing", name)
    return held[name]
