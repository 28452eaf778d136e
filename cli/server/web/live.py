"""Pushes what happens to clients, as server-sent events.

Events are read from the journal, so a slow or returning client costs no queue and misses nothing.
"""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import orjson
from attrs import define

from conjure.cli.server.web.guard import error_fields
from conjure.interpreters.session.subscriptions import Delta
from conjure.interpreters.store.locations import store_at
from conjure.interpreters.store.reader import JournalReader
from conjure.kernel import events as ev
from conjure.support.errors import ConjureError

DELTAS_KEPT = 10_000  # a client further behind than this gets the text when its call finishes
LINES_AT_ONCE = 500
POLL_S = 0.5  # for a journal that another process writes
QUIET_ROUNDS = 20  # between signs of life

Piece = tuple[int, dict[str, Any]]  # a delta, after how many events it came


@define
class _Writing:
    call: str
    text: str = ""


class Live:
    """`position` is how many events the runtime has published, or None if it is not ours."""

    def __init__(self, session_dir: Path) -> None:
        self.position: int | None = None
        self._store, self._loop = store_at(session_dir), asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._writing: dict[str, _Writing] = {}
        self._pieces: deque[Piece] = deque(maxlen=DELTAS_KEPT)
        self._piece_count = 0
        self._bell, self._rung, self._over = asyncio.Event(), False, False

    def reach(self, position: int) -> None:
        with self._lock:
            self.position = max(position, self.position or 0)

    def publish(self, item: ev.Event | Delta) -> None:
        """Called on the runtime's thread for subscribers."""
        with self._lock:
            if isinstance(item, Delta):
                writing = self._writing.setdefault(item.agent, _Writing(item.call))
                self._pieces.append(self._piece(item.agent, item.call, item.text, len(writing.text)))
                self._piece_count += 1
                writing.text += item.text
            else:
                self.position = max(item.seq + 1, self.position or 0)
                if (
                    isinstance(item, ev.CallStarted | ev.CallFinished | ev.CallFailed)
                    and item.nesting != "inner"
                ):
                    self._writing.pop(item.agent, None)
        if not self._rung:
            self._rung = True
            with suppress(RuntimeError):  # the server has stopped
                self._loop.call_soon_threadsafe(self._ring)

    def text_of(self, call: str, agent: str) -> str:
        """What a call in flight has written so far."""
        writing = self._writing.get(agent)
        return writing.text if writing and writing.call == call else ""

    def end(self) -> None:
        self._over = True
        self._ring()

    async def ticks(self) -> AsyncIterator[bytes]:
        """Tells a page that the log or some unfinished text has grown. The page then asks for its views."""
        told, quiet = None, 0
        while not self._over:
            bell, size = self._bell, 0
            with suppress(ConjureError):
                size = extent.size if (extent := await asyncio.to_thread(self._store.extent)) else 0
            tick = {"log": size, "text": self._piece_count}
            quiet += 1
            if tick != told or quiet > QUIET_ROUNDS:
                told, quiet = tick, 0
                yield _frame("tick", tick)
                await asyncio.sleep(0.04)
            await _wait(bell)
        yield _frame("end", {})

    async def stream(self, after: int, *, deltas: bool, follow: bool) -> AsyncIterator[bytes]:
        """Every event but the first `after`, with each delta in its place among them."""
        with self._lock:
            taken = self._piece_count
            pieces = deque(self._piece(agent, w.call, w.text, 0) for agent, w in self._writing.items())
        reader = await asyncio.to_thread(JournalReader.near, self._store, after)
        lines, read, quiet = _tail(reader), reader.count, 0
        while True:
            bell, last_round = self._bell, self._over or not follow
            with self._lock:
                pieces += reversed(list(islice(reversed(self._pieces), self._piece_count - taken)))
                taken, limit = self._piece_count, None if last_round else self.position
            if not deltas:
                pieces.clear()
            while wanted := LINES_AT_ONCE if limit is None else max(0, min(LINES_AT_ONCE, limit - read)):
                try:
                    batch = await asyncio.to_thread(list, islice(iter(lines.__next__, None), wanted))
                except ConjureError as error:
                    yield _frame("error", error_fields(error))
                    return
                frames: list[bytes] = []
                for line in batch:
                    frames += _due(pieces, read)
                    read += 1
                    if read > after:
                        frames.append(b"id: %d\n" % read + _frame("event", line))
                yield b"".join(frames)
                if len(batch) < wanted:
                    break
            yield b"".join(_due(pieces, read))
            if last_round:
                break
            if (quiet := quiet + 1) % QUIET_ROUNDS == 0:
                yield _frame("alive", {})
            await _wait(bell)
        yield _frame("end", {})

    def _piece(self, agent: str, call: str, text: str, offset: int) -> Piece:
        text = text.encode(errors="replace").decode()  # a chunk may end in half a surrogate pair
        return self.position or 0, {"agent": agent, "call": call, "offset": offset, "text": text}

    def _ring(self) -> None:
        self._rung = False
        bell, self._bell = self._bell, asyncio.Event()
        bell.set()


def _tail(reader: JournalReader) -> Iterator[dict[str, Any] | None]:
    """The journal's lines, with None each time its end is reached."""
    while True:
        for line in reader.lines():
            yield {key: value for key, value in line.items() if key not in ("cmd", "more")}
        yield None


def _due(pieces: deque[Piece], position: int) -> Iterator[bytes]:
    while pieces and pieces[0][0] <= position:
        yield _frame("delta", pieces.popleft()[1])


def _frame(kind: str, data: Any) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (kind.encode(), orjson.dumps(data))


async def _wait(bell: asyncio.Event) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(POLL_S):
            await bell.wait()
