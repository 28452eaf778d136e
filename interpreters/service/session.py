"""A session that this process owns or follows. Whoever uses it need not know which, and it can change."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import Context
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

from conjure.interpreters.service import notices
from conjure.interpreters.service.opener import no_session
from conjure.interpreters.service.owned import Owned
from conjure.interpreters.service.replica import TICK_S, Bell, Replica, rung
from conjure.interpreters.session.setup import Setup
from conjure.interpreters.session.subscriptions import BACKLOG, Delta
from conjure.interpreters.store import snapshots
from conjure.interpreters.store.locations import store_at
from conjure.interpreters.store.postgres import notice_kinds
from conjure.interpreters.store.reader import JournalReader
from conjure.interpreters.system.clock import seconds
from conjure.kernel.events import CallFailed, CallFinished, CallStarted, Event
from conjure.kernel.machine import Fold
from conjure.kernel.state import State
from conjure.support.errors import ConjureError, JournalError, SessionClosed

if TYPE_CHECKING:
    from conjure.interpreters.store.postgres.store import PostgresStore

T = TypeVar("T")
AT_ONCE = 500  # events, rounded up to a whole batch


class Session:
    """It belongs to the service's loop."""

    closed = False  # as a listener of its host

    def __init__(self, replica: Replica, name: str) -> None:
        self.replica, self.name, self.folder = replica, name, replica.opener.root / "sessions" / name
        self.store = store_at(self.folder)  # for reading
        self.here: Owned | None = None
        self.users = 0
        self.pins = 0  # of those, the ones that need it to stay here
        self.used_at = seconds()
        self.wanted_until = 0.0  # another process has asked for it
        self.streamed_until = 0.0  # another process shows its text
        self.is_deleted = False
        self.changed = Bell()
        self.moving: asyncio.Task[None] | None = None
        self.streams: list[deque[tuple[int, Delta]]] = []
        self._fold = Fold()
        self._reader: JournalReader | None = None  # None unless `_fold` follows the log
        self._refreshing = asyncio.Lock()

    @cached_property
    def setup(self) -> Setup:
        return self.replica.opener.setup_of(self.name)

    @property
    def owned_store(self) -> "PostgresStore | None":
        return cast("PostgresStore", self.here.host.store) if self.here and self.replica.database else None

    # Where it is

    async def locate(self, *, creates: bool = False) -> Owned | None:
        """Takes it over unless another process has it. In that case it is followed, and this gives None."""
        has_tried = False
        while True:
            self.check_exists()
            if self.moving:
                await asyncio.wait([self.moving])
            elif self.here and self.here.is_open:
                return self.here
            elif self.here:
                self.put_away()
            elif has_tried:
                return None
            else:
                await asyncio.shield(self._begin_move(self._take(creates)))
                has_tried = self.here is None

    def check_exists(self) -> None:
        self.replica.check_is_open()
        if self.is_deleted:
            raise no_session(self.name)

    def mark_deleted(self) -> None:
        self.is_deleted = True
        self.changed.ring()

    def _begin_move(self, move: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """In a task of its own, since a caller that gives up must not leave it half owned."""

        def ended(task: "asyncio.Task[None]") -> None:
            self.moving = None
            self.changed.ring()
            if not task.cancelled():
                task.exception()  # its caller may have left

        self.moving = asyncio.create_task(move, context=Context())
        self.moving.add_done_callback(ended)
        return self.moving

    async def _take(self, creates: bool) -> None:
        replica, give_up = self.replica, seconds() + self.replica.patience_s
        while True:
            is_worth_asking = self._reader or not replica.has_room or replica.lent_folders[self.name]
            if not (is_worth_asking and await replica.read(self.store.is_being_written)):
                async with replica.patiently(self.name):
                    while replica.lent_folders[self.name]:  # to a block from before it was lost or deleted
                        await asyncio.sleep(TICK_S / 4)
                await self._open(creates)
            if self.here:
                return
            await self.refresh()
            if self._fold.view.seq:
                return await replica.read(replica.opener.check_is_ours, self.store)
            self.store, self._reader = store_at(self.folder), None  # another process is only now making it
            if seconds() > give_up or not (creates or await replica.read(self.store.is_being_written)):
                raise no_session(self.name)
            await asyncio.sleep(TICK_S / 4)

    async def _open(self, creates: bool) -> None:
        if (replica := self.replica).is_closing:
            raise SessionClosed("The service is closing. Its sessions go on when it starts again.")
        await replica.take_room()
        try:
            rt = await replica.move(partial(replica.opener.open, self.name, creates=creates))
        except BaseException:
            replica.give_room_back()
            raise
        if rt is None:
            return replica.give_room_back()
        self.here, self._fold, self._reader, self.used_at = Owned(rt), Fold(), None, seconds()
        self.store, self.wanted_until = rt.host.store, 0
        rt.host.listen(self)
        return self.here.take_up_functions()

    @property
    def can_be_put_away(self) -> bool:
        return bool(self.here and not self.moving and not self.pins and self.here.is_at_rest())

    def put_away(self) -> None:
        assert self.here and not self.moving
        self.here.stop()
        self._begin_move(self._let_go(self.here))

    async def _let_go(self, here: Owned) -> None:
        if fault := here.host.closed:
            logging.getLogger("conjure").warning("%s", fault)
        try:
            await here.wind_down()
            await self.replica.move(here.close)
        finally:
            if self.users:  # the best that there is until the log has been read
                self._fold = Fold(here.host.machine_state())
            self.here, self.store = None, self.store.for_reading()
            self.replica.give_room_back()

    @asynccontextmanager
    async def pinned(self) -> AsyncIterator[Owned]:
        """It is here for the block. Another owner gives it up once it is at rest, however long that takes."""
        self.pins += 1
        try:
            while True:
                async with self.replica.patiently(self.name):
                    if here := await self.locate():
                        break
                    await self.tell_owner(notice_kinds.WANTED)
                await asyncio.sleep(TICK_S / 4)
            yield here
        finally:
            self.pins -= 1

    @asynccontextmanager
    async def with_folder(self) -> AsyncIterator[Owned]:
        """If the session is lost or deleted meanwhile, nothing that the block wrote reaches another."""
        async with self.pinned() as here:
            self.replica.lent_folders[self.name] += 1
            try:
                yield here
            finally:
                try:
                    if not (here.is_open or self.replica.is_closed):
                        await self.replica.move(partial(self.replica.opener.clear_folder, self.folder))
                finally:
                    self.replica.lent_folders -= Counter([self.name])

    @asynccontextmanager
    async def kept_away(self) -> AsyncIterator[None]:
        """It is put away, whatever it is doing, and this process does not open it during the block."""
        while self.moving or self.here:
            if not self.moving:
                self.put_away()
            await asyncio.wait([task for task in [self.moving] if task])
        ended = asyncio.Event()

        async def wait() -> None:
            await ended.wait()

        self._begin_move(wait())
        try:
            yield
        finally:
            ended.set()

    async def tell_owner(self, kind: str) -> None:
        if (database := self.replica.database) is None:
            raise JournalError(
                f"The session {self.name} is open in another process, and a store in a folder cannot pass "
                "anything on to it. Run one process, or give them all a postgresql:// store.",
                code="locked",
            )
        await self.replica.read(notices.send, database, [(kind, self.id)])

    @property
    def id(self) -> int:
        """In a database."""
        return getattr(self.store, "known_id", None) or 0

    # Reading

    @contextmanager
    def reading(self) -> Iterator[State]:
        if self.here:
            with self.here.host.reading() as d:
                yield d
        else:
            yield self._fold.view

    @property
    def live_state(self) -> State:
        return self.here.host.machine_state() if self.here else self._fold.state

    @property
    def followed_to(self) -> int | None:
        return self._reader.count if self._reader else None

    async def _read(self, work: Callable[..., T], *args: Any) -> T:
        try:
            return await self.replica.read(work, *args)
        except JournalError as error:
            if error.code == "journal" and await self.replica.read(self.store.extent) is None:
                raise no_session(self.name) from None
            raise

    async def refresh(self) -> None:
        """Brings what is followed up to date."""
        async with self._refreshing:
            if self.here:
                return
            if (reader := self._reader) is None:
                fold, reader = await self._read(snapshots.live, self.store)
                if self.here is None:
                    self._fold, self._reader = fold, reader
                return self.changed.ring()
            self._reader, fold = None, self._fold  # if this is cancelled, the reader may be ahead of the fold
            while events := await self._read(_next_events, reader):
                fold.extend(events)
                self.changed.ring()
                if len(events) < AT_ONCE:
                    break
            if self._fold is fold and self.here is None:
                self._reader = reader

    async def events(self, after: int, *, deltas: bool = False) -> AsyncGenerator[Event | Delta, None]:
        """Those that are safe, from whichever process. It ends only if the session or the service does."""
        text, ended = deque[tuple[int, Delta]](maxlen=BACKLOG), deque[str](maxlen=64)
        self.streams += [text] if deltas else []
        text.extend(self.here.text_so_far() if self.here and deltas else ())
        number = self.id
        try:
            if deltas and self.replica.database and not self.here:
                await self.tell_owner(notice_kinds.STREAMED)
            reader = await self.replica.read(JournalReader.near, self.store.for_reading(), after)
            while not (self.is_deleted or self.replica.is_closed):
                if self.id != number:  # it was deleted, and another has been given its name
                    raise no_session(self.name)
                changed = self.changed.next
                is_behind = reader.count < await self._safe_count()
                events = await self._read(_next_events, reader) if is_behind else []
                for event in (*events, None):
                    while text and text[0][0] <= (event.seq if event else reader.count):
                        if (delta := text.popleft()[1]).call not in ended:
                            yield delta
                    if isinstance(event, CallFinished | CallFailed):
                        ended.append(event.call)
                    elif isinstance(event, CallStarted) and event.call in ended:  # it is tried again
                        ended.remove(event.call)
                    if event and event.seq >= after:
                        yield event
                if not events:
                    await rung(changed, None)
        finally:
            self.streams = [other for other in self.streams if other is not text]

    async def _safe_count(self) -> int:
        if here := self.here:
            count = here.host.seq
            with suppress(ConjureError):  # it is being lost, and then it is followed
                await here.host.durable()
                return count
            return 0
        return self._fold.view.seq

    # As a listener of its host, on any thread

    def offer(self, items: Sequence[Event | Delta], seq: int, /) -> None:
        here, first = self.here, items[0] if items else None
        if here and isinstance(first, Delta):
            if (store := self.owned_store) and self.streamed_until > seconds():
                notices.send_text(store, here.host.seq, first)
            if self.streams and here.host.on_loop():  # at once, or a stream that begins would get it twice
                self.add_text(here.host.seq, first)
            elif self.streams:
                self.replica.shared.loop.call_soon_threadsafe(self.add_text, here.host.seq, first)
        elif self.users:
            self.replica.shared.loop.call_soon_threadsafe(self.changed.ring)

    def add_text(self, position: int, delta: Delta) -> None:
        for text in self.streams:
            text.append((position, delta))
        self.changed.ring()

    def finish(self, timeout_s: float, /) -> None:
        """Its streams go on, from the store."""


def _next_events(reader: JournalReader) -> list[Event]:
    events: list[Event] = []
    for lines in reader.raw_batches():
        events += map(reader.decode, lines)
        if len(events) >= AT_ONCE:
            break
    return events
