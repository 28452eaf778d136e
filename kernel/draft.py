"""A working copy of a State.

Rebuilding persistent maps for each event costs more than everything else in a fold. So rules read and write
a Draft, which can be rolled back, and which gives an immutable State whenever one is wanted.
"""

from collections import deque
from operator import attrgetter
from typing import Any, Generic, TypeVar

import attrs
from pyrsistent import PMap, pmap

from conjure.kernel import events as ev
from conjure.kernel import state as st
from conjure.kernel.models import ModelInfo
from conjure.kernel.spec import Settings

V = TypeVar("V")
Undo = deque[tuple["Table[Any]", str, Any]]

_SCALARS = ("seq", "now", "rules", "epoch", "alive", "settings")
_TABLES = tuple(field.name for field in attrs.fields(st.State) if field.name not in _SCALARS)
_read_scalars = attrgetter(*_SCALARS)


class Table(dict[str, V], Generic[V]):
    """One of a State's maps, held whole. Change it only with `put`."""

    __slots__ = ("base", "dirty", "tracks", "undo")

    def __init__(self, base: PMap[str, V], undo: Undo) -> None:
        self.base, self.undo = base, undo
        self.dirty: set[str] = set()
        self.tracks = bool(base)  # with an empty base, everything is a change

    def put(self, key: str, value: V | None) -> None:
        """Sets a key, or with None removes it."""
        self.undo.append((self, key, self.get(key)))
        if value is None:
            self.pop(key, None)
        else:
            self[key] = value
        if self.tracks:
            self.dirty.add(key)

    def ids(self) -> list[str]:
        return sorted(self)

    def frozen(self) -> PMap[str, V]:
        if not self.base:
            self.base = pmap(dict(self.items()))
        elif self.dirty:
            changed = self.base.evolver()
            for key in self.dirty:
                if (value := self.get(key)) is not None:
                    changed[key] = value
                elif key in self.base:
                    changed.remove(key)
            self.base, self.dirty = changed.persistent(), set()
        self.tracks = bool(self.base)
        return self.base


class Overlay(Table[V]):
    """A Table that holds only its changes, so that opening one costs nothing."""

    __slots__ = ()

    def __missing__(self, key: str) -> V:
        if key in self.dirty:
            raise KeyError(key)
        return self.base[key]

    def get(self, key: str, default: Any = None) -> Any:
        if dict.__contains__(self, key) or key in self.dirty:
            return dict.get(self, key, default)
        return self.base[key] if key in self.base else default  # noqa: SIM401 (PMap.get raises inside)

    def __contains__(self, key: Any) -> bool:
        return self.get(key) is not None

    def __bool__(self) -> bool:
        return bool(self.frozen())

    def __iter__(self) -> Any:
        return iter(self.frozen() if self.base else dict.keys(self))


class Draft:
    """The fields of a State, open for change. `whole` copies every table now, for faster reads later."""

    seq: int
    now: int
    rules: int
    epoch: int
    alive: int
    settings: Settings
    agents: Table[st.Agent]
    labels: Table[str]
    mailboxes: Table[st.Mailbox]
    messages: Table[st.Envelope]
    requests: Table[st.Request]
    rights: Table[int]
    waits: Table[ev.WaitOpened]
    watchers: Table[tuple[str, ...]]
    timers: Table[ev.TimerSet]
    conversations: Table[st.Conversation]
    calls: Table[ev.CallStarted]
    accounts: Table[st.Account]
    pauses: Table[ev.PauseBegan]
    tools: Table[st.ToolCall]
    approvals: Table[int]
    standing: Table[str]
    toolkits: Table[ev.ToolkitListed]
    folders: Table[ev.FolderListed]
    programs: Table[st.Program]
    work: Table[st.Work]

    def __init__(self, state: st.State | None = None, *, whole: bool = False) -> None:
        state = state or st.State()
        self.undo: Undo = deque()
        self._restore(_read_scalars(state))
        for name in _TABLES:
            base = getattr(state, name)
            table = Table(base, self.undo) if whole or not base else Overlay(base, self.undo)
            if whole:
                table.update(base.items())
            setattr(self, name, table)
        self._catalog: tuple[Settings | None, dict[str, ModelInfo]] = None, {}

    @property
    def models(self) -> dict[str, ModelInfo]:
        if self._catalog[0] is not self.settings:
            self._catalog = self.settings, {model.id: model for model in self.settings.models}
        return self._catalog[1]

    def savepoint(self) -> tuple[int, tuple[Any, ...]]:
        return len(self.undo), _read_scalars(self)

    def rollback(self, savepoint: tuple[int, tuple[Any, ...]]) -> None:
        depth, scalars = savepoint
        while len(self.undo) > depth:
            table, key, before = self.undo.pop()
            table.put(key, before)
            self.undo.pop()
        self._restore(scalars)

    def commit(self) -> list[str]:
        """Forgets how to roll back, and returns the ids of the work that changed, in order."""
        work = self.work
        changed = [key for table, key, _ in self.undo if table is work]
        self.undo.clear()
        return changed

    def freeze(self) -> st.State:
        return st.State(*_read_scalars(self), *(getattr(self, name).frozen() for name in _TABLES))

    def _restore(self, scalars: tuple[Any, ...]) -> None:
        self.seq, self.now, self.rules, self.epoch, self.alive, self.settings = scalars
