"""A session's log as the views read it: followed on disk, and open at any point."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TypeVar

from conjure.interpreters.store.reader import JournalReader
from conjure.kernel.events import Event
from conjure.projections.history import History
from conjure.support.errors import ConjureError, JournalError


class Projection(Protocol):
    def add(self, event: Event) -> Any: ...


T = TypeVar("T")
P = TypeVar("P", bound=Projection)


class Record:
    """Hold `lock` while using it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.lock = threading.Lock()
        self.history = History()
        self.damage: str | None = None  # what precedes the damage can still be shown
        self._reader = JournalReader(folder)
        self._projections: dict[Callable[[], Any], tuple[Any, int]] = {}
        self._answers: dict[str, tuple[object, Any]] = {}

    def catch_up(self) -> None:
        """A batch is written before it is acknowledged, so a client always sees its own commands."""
        if self.damage:
            return
        try:
            self.history.extend(self._reader.events())
        except (ConjureError, OSError) as error:
            self.damage = str(error)
        except (LookupError, AssertionError, AttributeError, TypeError):
            self.damage = f"Line {len(self.history) + 1} of the log does not follow from those before it."

    def require_events(self) -> None:
        if not len(self.history):
            raise JournalError(self.damage or "The log is empty.")

    def remember(self, name: str, key: object, compute: Callable[[], T]) -> T:
        """The last answer under each name is kept, since a page asks the same thing again at every change."""
        if name not in self._answers or self._answers[name][0] != key:
            self._answers[name] = key, compute()
        answer: T = self._answers[name][1]
        return answer

    def projection(self, kind: Callable[[], P], at: int | None = None) -> P:
        """One that has been given the first `at` events. It is kept, so going forward costs only the rest."""
        at = self.history.clamp(at)
        kept: tuple[P, int] | None = self._projections.pop(kind, None)
        projection, given = kept if kept and kept[1] <= at else (kind(), 0)
        for event in self.history.events[given:at]:
            projection.add(event)
        self._projections[kind] = projection, at
        return projection
