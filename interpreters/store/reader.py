"""Reads a log in bounded memory, checking the chain as it goes."""

import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Protocol

import orjson
from attrs import frozen

from conjure.interpreters.store import content
from conjure.interpreters.store.command_codec import decode_command
from conjure.interpreters.store.journal import SEAL, link
from conjure.interpreters.store.locations import store_at
from conjure.interpreters.store.protocol import LONGEST_LINE, Store
from conjure.interpreters.store.upgrade import from_format_1
from conjure.kernel.codec import Json, decode_event
from conjure.kernel.commands import Command
from conjure.kernel.events import FORMAT_VERSION, Event
from conjure.kernel.machine import Fold
from conjure.support.errors import JournalError


class Follower(Protocol):
    def add(self, event: Event, /) -> None: ...


@frozen
class RecordedBatch:
    events: tuple[Event, ...]
    command: Command
    trusted: str | None = None  # only an export's batches have it; see `verify.TRUST`


class JournalReader:
    """Each method yields what follows the last batch that was read, so calling again follows a live log."""

    def __init__(self, source: str | os.PathLike[str] | Store) -> None:
        self.store: Store = store_at(Path(source)) if isinstance(source, str | os.PathLike) else source
        self.size = 0  # bytes of whole batches that it has read
        self.count = 0
        self.head = ""
        self.rules = 0  # under which the last line was written
        self.notice: str | None = None

    @classmethod
    def after(cls, store: Store, count: int) -> "JournalReader":
        """One that takes the first `count` lines on trust. Raises OSError if there are fewer."""
        reader = cls(store)
        with closing(store.read(count - 1)) as lines:
            if not (last := next(lines, b"")).endswith(b"\n"):
                raise OSError(f"It has no line {count}")
        reader.count, reader.head = count, last[-35:-3].decode("ascii", "replace")
        return reader

    @classmethod
    def near(cls, store: Store, count: int) -> "JournalReader":
        """One that has passed over the first `count` lines if it can, and otherwise over none."""
        with suppress(JournalError, OSError):  # reading from the start will report it
            first = cls(store)
            # Whether a line is in format 1 shows only in those before it.
            if count > 0 and next(first.lines(), None) and first.rules != 1:
                return cls.after(store, count)
        return cls(store)

    def lines(self) -> Iterator[Json]:
        for lines in self.raw_batches():
            yield from lines

    def events(self) -> Iterator[Event]:
        for lines in self.raw_batches():
            for line in lines:
                yield self.decode(line)

    def batches(self) -> Iterator[RecordedBatch]:
        for lines in self.raw_batches():
            events = tuple([self.decode(line) for line in lines])
            try:
                command = decode_command(lines[0]["cmd"], lines)
            except Exception as error:
                raise self.damage(lines[0]["seq"], f"its command cannot be read ({error!r:.200})") from None
            yield RecordedBatch(events, command, lines[0].get("trusted"))

    def feed(self, fold: Follower, until: int | None = None) -> Iterator[Event]:
        """Folds each event up to number `until`, and then yields it."""
        for event in self.events():
            if until is not None and event.seq > until:
                return
            try:
                fold.add(event)
            except Exception as error:
                raise self.does_not_follow(event.seq, error) from None
            yield event

    def fold(self, fold: Fold | None = None, *, until: int | None = None) -> Fold:
        """All that has happened up to event number `until`, with nothing pruned."""
        deque(self.feed(fold := fold or Fold(keeps_past=True), until), maxlen=0)
        return fold

    def raw_batches(self) -> Iterator[list[Json]]:
        head, size, seq, raw = self.head.encode(), self.size, self.count, b""
        lines: list[Json] = []
        for raw in self._read():
            if not raw.endswith(b"\n"):
                break
            head = link(head, raw[:-SEAL])
            if raw[-SEAL:] != b',"hash":"%b"}\n' % head:
                if not seq:
                    self._check_format(raw)
                raise self.damage(
                    seq, "it does not match its hash, so it was changed or a line before it was removed"
                )
            lines.append(line := self._parse(raw, seq))
            size, seq, raw = size + len(raw), seq + 1, b""
            if "more" not in line:
                self.size, self.count, self.head = size, seq, head.decode()
                yield lines
                lines = []
        if len(raw) == LONGEST_LINE and raw.strip(b"\0"):
            raise self.damage(seq, "it is longer than any line that conjure writes")
        self.notice = None
        if raw or lines:
            torn = f"{self.store.name} ends in an unfinished write, from line {self.count + 1}"
            self.notice = f"{torn}. It was never acknowledged, and is left out."

    def _read(self) -> Iterator[bytes]:
        try:
            yield from self.store.read(self.count)
        except OSError as error:
            raise JournalError(
                f"{self.store.name} cannot be read: {error.strerror}. Is it a session?"
            ) from None

    def damage(self, seq: int, problem: str) -> JournalError:
        remedy = f"Restore the file, or keep the part before it with: conjure fork SESSION --at {seq - 1}"
        return JournalError(
            f"{self.store.name}, line {seq + 1}: {problem}. {remedy if seq else ''}".strip(), code="damaged"
        )

    def does_not_follow(self, seq: int, error: Exception) -> JournalError:
        return self.damage(seq, f"it does not follow from the lines before it ({error!r:.200})")

    def _parse(self, raw: bytes, seq: int) -> Json:
        try:
            line: Json = orjson.loads(raw)
            if "blob" in line:  # format 1 kept a long line whole
                line = orjson.loads(self._blob(line["blob"], seq))
            elif "refs" in line:
                content.restore(line, lambda key: self._blob(key, seq))
            line.pop("hash", None)
            in_order, self.rules = line["seq"] == seq, line.get("rules", self.rules)
            if self.rules == 1:
                from_format_1(line)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise self.damage(seq, f"it cannot be read ({error!r:.200})") from None
        if not in_order:
            raise self.damage(seq, f"it should be event {seq}")
        if not seq:
            self._check_format(raw)
        return line

    def _blob(self, key: str, seq: int) -> bytes:
        if (data := content.intact_blob(key, self.store.blob)) is None:
            raise self.damage(seq, f"its content, blobs/{key:.64}, was changed")
        return data

    def _check_format(self, raw: bytes) -> None:
        found = re.search(rb'"format":\s*(\d{1,9})', raw)
        if found is None:
            raise self.damage(0, "it is not the first line of a conjure log")
        if int(found[1]) > FORMAT_VERSION:
            versions = f"format {int(found[1])}, and this conjure reads up to format {FORMAT_VERSION}"
            raise JournalError(f"{self.store.name} is in {versions}. Upgrade conjure.", code="newer_format")

    def decode(self, line: Json) -> Event:
        try:
            return decode_event(line)
        except Exception as error:
            raise self.damage(
                line["seq"], f"it is no event that this conjure knows ({error!r:.200})"
            ) from None
