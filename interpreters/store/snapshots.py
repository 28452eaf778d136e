"""Caches of a log up to a pruning: the state there, and an index of what left it since the one before.

Each names the log's hash at its point and the code that made it. One that is missing, damaged or from other
code is passed over, and the log is folded in its place.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any, get_args

import orjson
from cattrs import Converter
from pyrsistent import PMap, PSet, PVector, pmap, pset, pvector

from conjure import kernel, projections
from conjure.interpreters.store.protocol import Store
from conjure.interpreters.store.reader import JournalReader
from conjure.kernel.codec import Json, new_converter
from conjure.kernel.events import Authority
from conjure.kernel.machine import Fold
from conjure.kernel.state import Item, State
from conjure.projections.index import Index, Outline

STATES_KEPT = 2
_ITEMS = {kind.__name__: kind for kind in get_args(Item)}


def save(store: Store, fold: Fold, index: Index, head: str) -> None:
    """Straight after a pruning. A session goes on without its caches if they cannot be written."""
    seq, part = fold.view.seq, index.take(fold)
    with suppress(OSError):
        _put(store, f"index-{seq:012}", head, part)
        _put(store, f"state-{seq:012}", head, _converter().unstructure(fold.view, State))
        for at, name in list(_named(store, "state")):
            if at > seq:  # of a part of the log that a power cut took
                store.put_snapshot(name, None)
        for _, name in list(_named(store, "state"))[STATES_KEPT:]:
            store.put_snapshot(name, None)


def latest(store: Store) -> tuple[State, JournalReader]:
    """The latest state that can be had without folding, and a reader for what follows it."""
    for seq, name in _named(store, "state"):
        if (found := _get(store, name, seq)) is not None:
            data, reader = found
            state = _converter().structure(data, State)
            reader.rules = state.rules
            return state, reader
    return State(), JournalReader(store)


def live(store: Store) -> tuple[Fold, JournalReader]:
    """What is live at the log's end, and a reader for whatever is added to it."""
    state, reader = latest(store)
    return reader.fold(Fold(state)), reader


def outline(store: Store) -> tuple[Outline, JournalReader]:
    """Every agent and charge up to the latest snapshot, or else none, and a reader for the rest."""
    state, reader = latest(store)
    if any(
        model.real_rates is not None for model in state.settings.models
    ):  # a dry run is priced by its steps
        return Outline(State(), []), JournalReader(store)
    parts, seq = list[Json](), state.seq
    while seq:
        if (found := _get(store, f"index-{seq:012}", seq)) is None:
            return Outline(State(), []), JournalReader(store)
        parts.insert(0, found[0])
        seq = found[0]["since"]
    return Outline(state, parts), reader


def _named(store: Store, kind: str) -> Iterator[tuple[int, str]]:
    """The latest first."""
    with suppress(OSError):
        for name in sorted(store.snapshot_names(), reverse=True):
            if name.startswith(f"{kind}-") and (seq := name.removeprefix(f"{kind}-")).isdecimal():
                yield int(seq), name


def _seal(name: str, head: str, data: bytes) -> bytes:
    return sha256(_code_version() + f"{name} {head}".encode() + data).hexdigest().encode()


def _put(store: Store, name: str, head: str, value: Json) -> None:
    data = orjson.dumps(value)
    store.put_snapshot(name, b"%b\n%b" % (_seal(name, head, data), data))


def _get(store: Store, name: str, seq: int) -> tuple[Json, JournalReader] | None:
    try:
        seal, _, data = store.snapshot(name).partition(b"\n")
        reader = JournalReader.after(store, seq)
    except OSError:
        return None
    return (orjson.loads(data), reader) if seal == _seal(name, reader.head, data) else None


@cache
def _code_version() -> bytes:
    folders = (Path(package.__path__[0]) for package in (kernel, projections))
    sources = [*sorted(path for folder in folders for path in folder.rglob("*.py")), Path(__file__)]
    return sha256(b"".join(path.read_bytes() for path in sources)).digest()


@cache
def _converter() -> Converter:
    made = new_converter()
    # Most agents have their parent's authority, and after a resume they should still share one.
    write, read = made.get_unstructure_hook(Authority), made.get_structure_hook(Authority)
    as_text = _for_the_latest(lambda authority: orjson.dumps(write(authority)).decode())
    from_text = lru_cache(64)(lambda text, kind: read(orjson.loads(text), kind))
    made.register_unstructure_hook(Authority, as_text)
    made.register_structure_hook_func(lambda kind: kind is Authority, from_text)
    made.register_unstructure_hook_func(
        lambda kind: kind == Item, lambda i: [type(i).__name__, made.unstructure(i)]
    )
    made.register_structure_hook_func(
        lambda kind: kind == Item, lambda i, _: made.structure(i[1], _ITEMS[i[0]])
    )
    for persistent, plain, make in ((PMap, dict, pmap), (PVector, list, pvector), (PSet, list, pset)):
        _register(made, persistent, plain, make)
    made.register_unstructure_hook_factory(
        lambda kind: getattr(kind, "__origin__", None) is Mapping,
        lambda kind: made.get_unstructure_hook(dict[get_args(kind)]),  # type: ignore[misc]
    )
    return made


def _for_the_latest(function: Callable[[Any], str]) -> Callable[[Any], str]:
    """A cache of one, for values that have no hash."""
    latest: list[tuple[Any, str]] = [(None, "")]

    def cached(value: Any) -> str:
        if (found := latest[0])[0] is not value:
            found = latest[0] = value, function(value)
        return found[1]

    return cached


def _register(made: Converter, persistent: type, plain: Any, make: Any) -> None:
    """A persistent collection is stored as the plain one with the same members."""

    def writer(kind: Any) -> Any:
        return made.get_unstructure_hook(plain[get_args(kind)])

    def reader(kind: Any) -> Any:
        read = made.get_structure_hook(as_plain := plain[get_args(kind)])
        return lambda data, _: make(read(data, as_plain))

    made.register_unstructure_hook_factory(
        lambda kind: getattr(kind, "__origin__", None) is persistent, writer
    )
    made.register_structure_hook_factory(lambda kind: getattr(kind, "__origin__", None) is persistent, reader)
