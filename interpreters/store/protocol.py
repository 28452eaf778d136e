"""What a place that keeps one session must do. `tests/runtime/test_stores.py` is the contract."""

from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol, runtime_checkable

from conjure.support.errors import JournalError

LONGEST_LINE = 65 * 1024  # bytes


class Extent(NamedTuple):
    size: int  # of the log, in bytes
    written: int  # when it last grew, in microseconds


class Store(Protocol):
    """A log is numbered lines, which the store does not interpret. It raises OSError or JournalError."""

    name: str  # for messages

    def own(self) -> None:
        """Makes this the only writer until `close`, or raises JournalError. Readers need nothing."""

    @property
    def is_owned(self) -> bool:
        """False if another process may have taken it over. A `sync` then finds out."""

    def when_lost(self, callback: Callable[[JournalError], object]) -> None:
        """Where it can be taken from an owner that is still alive, that owner is told."""

    def is_being_written(self) -> bool:
        """Whether any process owns it."""

    def is_due(self) -> bool:
        """Whether a service is to open it, now or later."""

    def overdue(self) -> int:
        """For a new owner: for how many microseconds the session had been due, with nobody to run it."""

    def set_due(self, when: int | None) -> None:
        """When the service that its manifest names must open it, once this owner has gone."""

    def for_reading(self) -> "Store":
        """A handle on the same session that owns nothing."""

    def extent(self) -> Extent | None:
        """None if there is no such session."""

    def read(self, after: int = 0) -> Generator[bytes, None, None]:
        """The lines that follow the first `after`. The last may be torn."""

    def truncate(self, count: int) -> None:
        """Drops whatever follows the first `count` lines. An owner does this before it first appends."""

    def append(self, expected: int, lines: Sequence[bytes]) -> None:
        """Raises JournalError unless the log has `expected` lines."""

    def sync(self) -> None:
        """Returns once all that was appended would survive a power cut."""

    def blob_names(self) -> list[str]: ...

    def blob(self, key: str) -> bytes: ...

    def put_blob(self, key: str, data: bytes) -> None:
        """It is safe no later than any line that is appended after it."""

    def snapshot_names(self) -> list[str]: ...

    def snapshot(self, name: str) -> bytes: ...

    def put_snapshot(self, name: str, data: bytes | None) -> None:
        """With None it is removed. A snapshot is a cache, and may be lost or damaged."""

    def manifest(self) -> dict[str, Any]: ...

    def update_manifest(self, **entries: Any) -> None:
        """All of them or none. None removes an entry."""

    def close(self) -> None:
        """It stays readable."""


@runtime_checkable
class SyncsByItself(Protocol):
    """A store that holds appended lines in memory until a thread of its own has committed them."""

    def begin_sync(self) -> Future[None]:
        """As `sync`, without blocking."""


def merged(manifest: Mapping[str, Any], entries: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in {**manifest, **entries}.items() if value is not None}
