"""What a place that keeps one session must do. `tests/runtime/test_stores.py` is the contract."""

from collections.abc import Generator, Sequence
from typing import Any, Protocol

LONGEST_LINE = 65 * 1024  # bytes


class Store(Protocol):
    """A log is numbered lines, which the store does not interpret. Failures are OSErrors."""

    name: str  # for messages

    def own(self) -> None:
        """Makes this the only writer until `close`, or raises JournalError. Readers need nothing."""

    def read(self, after: int = 0) -> Generator[bytes, None, None]:
        """The lines that follow the first `after`. The last may be torn."""

    def truncate(self, count: int) -> None:
        """Drops whatever follows the first `count` lines. An owner does this before it first appends."""

    def append(self, expected: int, lines: Sequence[bytes]) -> None:
        """Raises JournalError unless the log has `expected` lines."""

    def sync(self) -> None:
        """Returns once all that was appended would survive a power cut."""

    def blob(self, key: str) -> bytes: ...

    def put_blob(self, key: str, data: bytes) -> None:
        """It is safe on return, since a line that names it may be at any time."""

    def snapshot_names(self) -> list[str]: ...

    def snapshot(self, name: str) -> bytes: ...

    def put_snapshot(self, name: str, data: bytes | None) -> None:
        """With None it is removed. A snapshot is a cache, and may be lost or damaged."""

    def manifest(self) -> dict[str, Any]: ...

    def update_manifest(self, **entries: Any) -> None:
        """All of them or none. None removes an entry."""

    def close(self) -> None:
        """It stays readable."""
