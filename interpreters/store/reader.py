"""Reads a log in bounded memory, checking the chain as it goes."""

import os
import re
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

import orjson
from attrs import frozen

from conjure.interpreters.store.disk import Disk, Folder
from conjure.interpreters.store.writer import BLOB_FROM, SEAL, link
from conjure.kernel.codec import Json, decode_command, decode_event
from conjure.kernel.commands import Command
from conjure.kernel.draft import Draft
from conjure.kernel.errors import JournalError
from conjure.kernel.events import FORMAT_VERSION, Event
from conjure.kernel.folding import apply

_BLOB_KEY = re.compile(r"[0-9a-f]{64}")
_LONGEST_LINE = BLOB_FROM + SEAL


@frozen
class Batch:
    events: tuple[Event, ...]
    command: Command
    trusted: str | None = None  # only an export's batches have it; see `verify.TRUST`


class JournalReader:
    """Each method yields what follows the last batch that was read, so calling again follows a live log."""

    def __init__(self, source: str | os.PathLike[str] | Disk) -> None:
        self.disk: Disk = Folder(Path(source)) if isinstance(source, str | os.PathLike) else source
        self.size = 0  # bytes, to the end of the last whole batch
        self.count = 0
        self.head = ""
        self.notice: str | None = None

    def lines(self) -> Iterator[Json]:
        for lines in self.raw_batches():
            yield from lines

    def events(self) -> Iterator[Event]:
        for lines in self.raw_batches():
            for line in lines:
                yield self.decode(line)

    def batches(self) -> Iterator[Batch]:
        for lines in self.raw_batches():
            events = tuple([self.decode(line) for line in lines])
            try:
                command = decode_command(lines[0]["cmd"], lines)
            except Exception as error:
                raise self.damage(lines[0]["seq"], f"its command cannot be read ({error!r:.200})") from None
            yield Batch(events, command, lines[0].get("trusted"))

    def fold(self, draft: Draft | None = None, *, until: int | None = None) -> Draft:
        """The state after event number `until`, or after all."""
        draft = draft or Draft()
        for event in self.events():
            if until is not None and event.seq > until:
                break
            try:
                apply(draft, event)
            except Exception as error:
                raise self.damage(
                    event.seq, f"it does not follow from the lines before it ({error!r:.200})"
                ) from None
            draft.undo.clear()
        return draft

    def raw_batches(self) -> Iterator[list[Json]]:
        try:
            file = self.disk.reader()
        except OSError as error:
            raise JournalError(
                f"{self.disk.name} cannot be read: {error.strerror}. Is it a session?"
            ) from None
        with file:
            file.seek(self.size)
            head, size, seq, readline = self.head.encode(), self.size, self.count, file.readline
            lines: list[Json] = []
            while (raw := readline(_LONGEST_LINE)).endswith(b"\n"):
                head = link(head, raw[:-SEAL])
                if raw[-SEAL:] != b',"hash":"%b"}\n' % head:
                    if not seq:
                        self._check_format(raw)
                    raise self.damage(
                        seq, "it does not match its hash, so it was changed or a line before it was removed"
                    )
                lines.append(line := self._parse(raw, seq))
                size, seq = size + len(raw), seq + 1
                if "more" not in line:
                    self.size, self.count, self.head = size, seq, head.decode()
                    yield lines
                    lines = []
            if len(raw) == _LONGEST_LINE and raw.strip(b"\0"):
                raise self.damage(seq, "it is longer than any line that conjure writes")
            self.notice = None
            if raw or lines:
                torn = f"{self.disk.name} ends in an unfinished write, from line {self.count + 1}"
                self.notice = f"{torn}. It was never acknowledged, and is left out."

    def damage(self, seq: int, problem: str) -> JournalError:
        remedy = f"Restore the file, or keep the part before it with: conjure fork SESSION --at {seq - 1}"
        return JournalError(
            f"{self.disk.name}, line {seq + 1}: {problem}. {remedy if seq else ''}".strip(), code="damaged"
        )

    def _parse(self, raw: bytes, seq: int) -> Json:
        try:
            line: Json = orjson.loads(raw)
            if "blob" in line:
                key = line["blob"]
                if not _BLOB_KEY.fullmatch(key) or sha256(data := self.disk.blob(key)).hexdigest() != key:
                    raise self.damage(seq, f"its content, blobs/{key:.64}, was changed")
                line = orjson.loads(data)
            line.pop("hash", None)
            in_order = line["seq"] == seq
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise self.damage(seq, f"it cannot be read ({error!r:.200})") from None
        if not in_order:
            raise self.damage(seq, f"it should be event {seq}")
        if not seq:
            self._check_format(raw)
        return line

    def _check_format(self, raw: bytes) -> None:
        found = re.search(rb'"format":\s*(\d{1,9})', raw)
        if found is None:
            raise self.damage(0, "it is not the first line of a conjure log")
        if int(found[1]) > FORMAT_VERSION:
            versions = f"format {int(found[1])}, and this conjure reads up to format {FORMAT_VERSION}"
            raise JournalError(f"{self.disk.name} is in {versions}. Upgrade conjure.", code="newer_format")

    def decode(self, line: Json) -> Event:
        try:
            return decode_event(line)
        except Exception as error:
            raise self.damage(
                line["seq"], f"it is no event that this conjure knows ({error!r:.200})"
            ) from None
