"""The one writer of a log."""

import threading
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from hashlib import sha256
from typing import cast

import orjson

from conjure.interpreters.store import content
from conjure.interpreters.store.command_codec import encode_command
from conjure.interpreters.store.protocol import Store, SyncsByItself
from conjure.kernel.codec import Json, encode_event
from conjure.kernel.machine import Batch
from conjure.support.errors import JournalError

SEAL = len(b',"hash":""}\n') + 32


def link(head: bytes, unsealed: bytes) -> bytes:
    """A line's hash covers the hash before it and its own exact bytes."""
    return sha256(head + unsealed).hexdigest()[:32].encode()


class Journal:
    """Appends after the first `count` lines, whose last hash is `head`. Anything beyond them is cut off."""

    def __init__(self, store: Store, *, count: int = 0, head: str = "", fsync: bool = True) -> None:
        self.store, self.count, self.fsync = store, count, fsync
        self._head, self._synced = head.encode(), 0
        self._sync_lock = threading.Lock()
        self._broken: JournalError | None = None
        self._has_clean_end = False
        self.syncs_by_itself = isinstance(store, SyncsByItself)

    @property
    def head(self) -> str:
        return self._head.decode()

    def is_safe(self, count: int) -> bool:
        """Whether so many lines would survive, and nobody else can be acting on them."""
        return (self._synced if self.fsync else self.count) >= count and self.store.is_owned

    def append(self, batches: Iterable[Batch]) -> None:
        lines: list[Json] = []
        for command, events in batches:
            batch = [encode_event(event) for event in events]
            batch[0]["cmd"] = encode_command(command, events)
            for line in batch[:-1]:
                line["more"] = True
            lines += batch
        self.append_lines(lines)

    def append_lines(self, lines: Iterable[Json]) -> None:
        """Whole batches, which have no `hash` yet. As far as any reader can tell, none is written in part."""
        if self._broken:
            raise self._broken
        head, sealed = self._head, []
        try:
            if not self._has_clean_end:
                self.store.truncate(self.count)
            for line in lines:
                if len(data := orjson.dumps(line)) > content.SPILL_FROM:
                    data = orjson.dumps(content.spilled(line, self.store.put_blob))
                head = link(head, data := data[:-1])
                sealed.append(b'%b,"hash":"%b"}\n' % (data, head))
            self._has_clean_end = False  # a signal's handler may raise, and the caller then tries again
            self.store.append(self.count, sealed)
        except OSError as error:
            with suppress(OSError):  # if this fails too, the next reader drops the torn batch
                self.store.truncate(self.count)
            raise self._break(error) from None
        self._head, self.count, self._has_clean_end = head, self.count + len(sealed), True

    def sync(self, count: int | None = None) -> None:
        """Returns once the first `count` lines are safe. Threads that wait together share one sync."""
        count = self.count if count is None else count
        while not self.is_safe(count):
            with self._sync_lock:
                if self.is_safe(count):
                    return
                if self._broken and self._broken.code != "disk":
                    raise self._broken
                written = self.count
                try:
                    self.store.sync()
                except OSError as error:
                    raise self._break(error, "sync") from None
                self._synced = written
            if self.store.is_owned:  # unless this process was held up for longer than its lease
                return

    def begin_sync(self) -> Future[None]:
        """Of all that has been appended, if it `syncs_by_itself`."""
        written, begun = self.count, cast(SyncsByItself, self.store).begin_sync()

        def note(done: Future[None]) -> None:
            if done.exception() is None:
                self._synced = max(self._synced, written)

        begun.add_done_callback(note)
        return begun

    def close(self) -> None:
        with suppress(JournalError):
            if not self.syncs_by_itself:  # which it does as it closes, without waiting out an outage
                self.sync()
        with self._sync_lock:
            self._broken = JournalError(f"{self.store.name} is closed.", code="closed")
            self.store.close()

    def _break(self, error: OSError, code: str = "disk") -> JournalError:
        self._broken = JournalError(
            f"{self.store.name} could not be written: {error.strerror or error}. The session has stopped, "
            "and all that was acknowledged is in the log. Make room, then resume it.",
            code=code,
        )
        return self._broken
