"""What the reading commands share: the log as a stream, and printing without holding it all."""

import json
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from conjure.cli.common.output import note, say
from conjure.interpreters.store import snapshots
from conjure.interpreters.store.locations import is_live
from conjure.interpreters.store.reader import JournalReader
from conjure.kernel.events import Event
from conjure.kernel.machine import Fold
from conjure.kernel.state import State
from conjure.projections.index import Outline

POLL_S = 0.2

UntilOption = Annotated[
    int | None, typer.Option("--until", metavar="N", min=0, help="Stop after event N, as `log` numbers them.")
]
FollowFlag = Annotated[bool, typer.Option("--follow", "-f", help="Go on until the session stops.")]


class Log:
    def __init__(self, folder: Path, until: int | None = None) -> None:
        self.folder, self.until = folder, until
        self.reader = JournalReader(folder)
        self.live = is_live(folder)
        self._seq = 0

    def state(self) -> State:
        state = self.reader.fold(until=self.until).view
        self._give_notice()
        return state

    def live_fold(self) -> Fold:
        """What is live, from the latest snapshot on."""
        fold, self.reader = snapshots.live(self.reader.store)
        return fold

    def outline(self) -> Outline:
        """Every agent and charge. It reads the log only from the latest snapshot on, if it can."""
        found = Outline(State(), [])
        if self.until is None:
            found, self.reader = snapshots.outline(self.reader.store)
        deque(self.reader.feed(found, self.until), maxlen=0)
        self._give_notice()
        return found

    def events(self) -> Iterator[Event]:
        """Those that have not been given yet."""
        return map(self.reader.decode, self.lines())

    def lines(self) -> Iterator[dict[str, Any]]:
        for line in self.reader.lines():
            if self.until is not None and line["seq"] > self.until:
                return
            self._seq = line["seq"]
            yield line
        self._give_notice()

    def rounds(self, follow: bool) -> Iterator[Iterator[Event]]:
        """What there is, and with `follow` each later part, until the writer has gone."""
        yield self.events()
        while follow and self.live and (self.until is None or self.reader.count <= self.until):
            time.sleep(POLL_S)
            self.live = is_live(self.folder)  # before reading, so that the last lines are not missed
            yield self.events()

    @contextmanager
    def naming_damage(self) -> Iterator[None]:
        """A log that was edited and chained again can name what it never made."""
        try:
            yield
        except LookupError as error:
            raise self.reader.does_not_follow(self._seq, error) from None

    def _give_notice(self) -> None:
        if self.reader.notice and not self.live:
            note(self.reader.notice, "yellow")


def say_lines(lines: Iterable[str]) -> None:
    """In bunches, since a flush for each line would take most of the time."""
    lines = iter(lines)
    bunch: list[str] = []
    try:
        while True:
            bunch.extend(islice(lines, 100))
            if not bunch:
                return
            text, bunch = "\n".join(bunch), []
            say(text)
    finally:
        if bunch:  # what came before a damaged line
            say("\n".join(bunch))


def say_json_lines(rows: Iterable[Any]) -> None:
    say_lines(map(json.dumps, rows))
