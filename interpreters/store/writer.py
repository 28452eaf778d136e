"""The one writer of a log."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256

import orjson

from conjure.interpreters.store.disk import Disk
from conjure.kernel.codec import Json, encode_command, encode_event
from conjure.kernel.commands import Command
from conjure.kernel.errors import JournalError
from conjure.kernel.events import Event

BLOB_FROM = 64 * 1024  # bytes; a longer line is kept in a file of its own
SEAL = len(b',"hash":""}\n') + 32


def link(head: bytes, unsealed: bytes) -> bytes:
    """A line's hash covers the hash before it and its own exact bytes."""
    return sha256(head + unsealed).hexdigest()[:32].encode()


class Journal:
    """Appends after the first `size` bytes, whose last hash is `head`. Anything beyond them is cut off."""

    def __init__(self, disk: Disk, *, size: int = 0, head: str = "", fsync: bool = True) -> None:
        self.disk, self.size, self.fsync = disk, size, fsync
        self._head, self._synced = head.encode(), 0
        self._sync_lock = threading.Lock()
        self._broken: JournalError | None = None
        disk.truncate(size)

    @property
    def head(self) -> str:
        return self._head.decode()

    @property
    def is_synced(self) -> bool:
        return not self.fsync or self._synced >= self.size

    def append(self, events: Sequence[Event], command: Command) -> None:
        lines = [encode_event(event) for event in events]
        lines[0]["cmd"] = encode_command(command, events)
        for line in lines[:-1]:
            line["more"] = True
        self.append_lines(lines)

    def append_lines(self, lines: Sequence[Json]) -> None:
        """Writes all of them or, as far as any reader can tell, none. They have no `hash` yet."""
        if self._broken:
            raise self._broken
        head, sealed = self._head, []
        try:
            for line in lines:
                data = orjson.dumps(line)
                if len(data) > BLOB_FROM:
                    self.disk.put_blob(key := sha256(data).hexdigest(), data)
                    kept = {name: line[name] for name in ("seq", "ts", "type", "more") if name in line}
                    data = orjson.dumps({**kept, "blob": key})
                head = link(head, data := data[:-1])
                sealed.append(b'%b,"hash":"%b"}\n' % (data, head))
            self.disk.append(batch := b"".join(sealed))
        except OSError as error:
            with suppress(OSError):  # if this fails too, the next reader drops the torn batch
                self.disk.truncate(self.size)
            raise self._break(error) from None
        except (KeyboardInterrupt, SystemExit):  # from a signal's handler; the caller rolls the batch back
            self.disk.truncate(self.size)
            raise
        self._head = head
        self.size += len(batch)

    def sync(self, size: int | None = None) -> None:
        """Returns once the first `size` bytes are safe. Threads that wait together share one sync."""
        size = self.size if size is None else size
        if not self.fsync or self._synced >= size:
            return
        with self._sync_lock:
            if self._synced >= size:
                return
            if self._broken and self._broken.code != "disk":
                raise self._broken
            written = self.size
            try:
                self.disk.sync()
            except OSError as error:
                raise self._break(error, "sync") from None
            self._synced = written

    def close(self) -> None:
        with suppress(JournalError):
            self.sync()
        with self._sync_lock:
            self._broken = JournalError(f"{self.disk.name} is closed.", code="closed")
            self.disk.close()

    def _break(self, error: OSError, code: str = "disk") -> JournalError:
        self._broken = JournalError(
            f"{self.disk.name} could not be written: {error.strerror or error}. The session has stopped, and "
            "all that was acknowledged is in the log. Make room, then resume it.",
            code=code,
        )
        return self._broken
