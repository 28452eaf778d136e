"""A session's log as the views read it: followed on disk, and open at any point."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol, TypeVar

from conjure.interpreters.store import snapshots
from conjure.interpreters.store.locations import store_at
from conjure.interpreters.store.reader import JournalReader
from conjure.interpreters.trees.exported import has_trees, open_trees
from conjure.interpreters.trees.git import FilesError
from conjure.interpreters.trees.lasting import fetch_record
from conjure.interpreters.trees.objects import Trees
from conjure.kernel.events import Event, FilesRecorded, Pruned
from conjure.projections.history import History
from conjure.support.errors import ConjureError, JournalError, SessionClosed


class Projection(Protocol):
    def add(self, event: Event) -> Any: ...


T = TypeVar("T")
P = TypeVar("P", bound=Projection)


class Present:
    """A session as of now, read from its latest snapshot on. One thread at a time may use it."""

    def __init__(self, folder: Path) -> None:
        self.outline, self._reader = snapshots.outline(store_at(folder))
        state = self.outline.view
        self.event: Event = Pruned(seq=state.seq - 1, ts=state.now)  # a snapshot follows a pruning
        # Without a snapshot the whole log must be read, and the history may as well be the one to do it.
        self._is_usable = state.seq > 0

    def catch_up(self) -> bool:
        """Whether it can answer. Damage is left for the history to find and to name."""
        if self._is_usable:
            try:
                for event in self._reader.feed(self.outline):
                    self.event = event
            except ConjureError:
                self._is_usable = False
        return self._is_usable


class Record:
    """The whole history. One thread at a time may use it, but any may `remember` and use the `trees`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.is_closed = False  # the server is stopping, and should not wait for a long read
        self.history = History()
        self.damage: str | None = None  # what precedes the damage can still be shown
        self.last_export: dict[str, Any] = {}  # what its manifest says of it
        self._reader = JournalReader(folder)
        self._projections: dict[Callable[[], Any], tuple[Any, int]] = {}
        self._answers: dict[str, tuple[object, Any]] = {}
        self._trees: Trees | None = None
        self._lacks_trees = False  # which its owner may have put in a database since
        self._opened, self._opening = ExitStack(), threading.Lock()

    def trees(self) -> Trees:
        """The record of files."""
        with self._opening:
            if self._lacks_trees:
                self._lacks_trees = False
                fetch_record(self.folder)
            if self._trees is None:
                if not has_trees(self.folder):
                    raise FilesError("This session has no record of files.")
                self._trees = self._opened.enter_context(open_trees(self.folder))
            return self._trees

    def close(self) -> None:
        with self._opening:
            self._opened.close()

    def catch_up(self) -> None:
        """A batch is written before it is acknowledged, so a client always sees its own commands."""
        if self.damage:
            return
        try:
            for lines in self._reader.raw_batches():
                self._lacks_trees |= any(line["type"] == FilesRecorded.wire for line in lines)
                self.history.extend(map(self._reader.decode, lines))
                if self.is_closed:
                    raise SessionClosed("The server stopped before it had read the whole log.")
        except (ConjureError, OSError) as error:
            if self.is_closed:
                raise
            if getattr(error, "code", None) != "unavailable":  # a database may come back
                self.damage = str(error)
        except (LookupError, AssertionError, AttributeError, TypeError):
            self.damage = f"Line {len(self.history) + 1} of the log does not follow from those before it."

    def require_events(self) -> None:
        if not len(self.history):
            raise JournalError(self.damage or "The log is empty.")

    def remember(self, name: str, key: object, compute: Callable[[], T]) -> T:
        """The last answer under each name is kept, since a page asks the same thing again at every change."""
        kept: tuple[object, T] | None = self._answers.get(name)
        if kept is None or kept[0] != key:
            kept = self._answers[name] = key, compute()
        return kept[1]

    def projection(self, kind: Callable[[], P], at: int | None = None) -> P:
        """One that has been given the first `at` events. It is kept, so going forward costs only the rest."""
        at = self.history.clamp(at)
        kept: tuple[P, int] | None = self._projections.pop(kind, None)
        projection, given = kept if kept and kept[1] <= at else (kind(), 0)
        for event in self.history.events[given:at]:
            projection.add(event)
        self._projections[kind] = projection, at
        return projection
