"""Derives an export's log from a session's: scrubbed, checked again, and chained anew."""

from collections.abc import Callable, Iterator
from pathlib import Path

from conjure.interpreters.archive.scrub import Scrubber
from conjure.interpreters.records.verify import TRUST, Checker, Verification
from conjure.interpreters.store.command_codec import decode_command
from conjure.interpreters.store.files import FileStore
from conjure.interpreters.store.journal import Journal
from conjure.interpreters.store.reader import JournalReader, RecordedBatch
from conjure.kernel.codec import Json, decode_event
from conjure.kernel.events import Event
from conjure.support.errors import ConjureError


class Relog:
    """Scrubbing changes lengths and digests, so some batches no longer follow from their inputs.

    Each is marked with the least that a verify must trust. Only batches that verified in the source can be
    marked, so an export never makes a bad log look good.
    """

    def __init__(self, source: Path, verified: Verification, scrubber: Scrubber | None) -> None:
        self.reader, self.verified, self.scrubber = JournalReader(source), verified, scrubber
        self.checker = Checker(archive=True)
        self.trusted = dict.fromkeys(TRUST, 0)
        self.head = ""

    def write(self, target: Path, progress: Callable[[int], None]) -> Iterator[Event]:
        """Yields each event as it is written."""
        store = FileStore(target)
        store.own()
        journal = Journal(store, fsync=False)
        try:
            for lines in self.reader.raw_batches():
                lines = self.scrubber.value(lines) if self.scrubber else lines
                yield from self._mark(lines)
                journal.append_lines(lines)
                progress(self.reader.size)
                if not self.verified.divergence and self.reader.count >= self.verified.events:
                    break  # a live session has gone on since it was verified
            self.head = journal.head
        finally:
            journal.close()

    def _mark(self, lines: list[Json]) -> tuple[Event, ...]:
        divergence, seq = self.verified.divergence, lines[0]["seq"]
        lines[0].pop("trusted", None)
        try:
            events, command = tuple(map(decode_event, lines)), decode_command(lines[0]["cmd"], lines)
            if divergence and events[-1].seq >= divergence.seq:
                self.checker.take(events)
                return events
            for trust in (None, *TRUST):
                if self.checker.check(RecordedBatch(events, command, trust)) is None:
                    break
        except Exception as error:
            if divergence and seq >= divergence.seq:
                raise self.reader.does_not_follow(seq, error) from None
            raise ConjureError(
                f"Scrubbing broke line {seq + 1} ({error!r:.200}). A secret may be a word that logs use. "
                "Change that secret, or export with --no-scrub."
            ) from None
        if trust:
            lines[0]["trusted"] = trust
            self.trusted[trust] += 1
        return events
