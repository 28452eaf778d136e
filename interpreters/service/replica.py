"""What one process of a service gives each of its sessions: threads, room and patience."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from conjure.interpreters.service.opener import Opener
from conjure.support.errors import JournalError, SessionClosed

T = TypeVar("T")
TICK_S = 0.25
NOT_DONE = "Nothing was done. Try again."


class Bell:
    """Take `next` before looking at whatever it rings for, so that no change falls between."""

    def __init__(self) -> None:
        self.next = asyncio.Event()

    def ring(self) -> None:
        rung, self.next = self.next, asyncio.Event()
        rung.set()


async def rung(event: asyncio.Event, timeout_s: float | None = TICK_S) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()


class Replica:
    def __init__(
        self, opener: Opener, max_open: int, patience_s: float, free_room: Callable[[], object]
    ) -> None:
        self.opener, self.shared, self.database = opener, opener.shared, opener.database
        self.max_open, self.patience_s, self._free_room = max_open, patience_s, free_room
        self.owned = 0  # with those that are being opened or put away
        self.queued = 0  # for room
        self.lent_folders = Counter[str]()  # by session, the blocks of `rt.files()` that are open
        self.is_closing = self.is_closed = False
        self._room = asyncio.Semaphore(max_open)
        # Apart, since putting a session away waits for the loop, and the loop may wait for a read.
        self._reading = ThreadPoolExecutor(8, "conjure-read")
        self._moving = ThreadPoolExecutor(6, "conjure-open")

    def read(self, work: Callable[..., T], *args: Any) -> Awaitable[T]:
        self.check_is_open()
        return self.shared.loop.run_in_executor(self._reading, work, *args)

    def move(self, work: Callable[[], T]) -> Awaitable[T]:
        return self.shared.loop.run_in_executor(self._moving, work)

    def check_is_open(self) -> None:
        if self.is_closed:
            raise SessionClosed("The service has been closed. Its sessions go on when it starts again.")

    @property
    def has_room(self) -> bool:
        return not self._room.locked()

    async def take_room(self) -> None:
        self.queued += 1
        try:
            if not self.has_room:
                self._free_room()
            await asyncio.wait_for(self._room.acquire(), self.patience_s)
        except TimeoutError:
            raise self._no_room() from None
        finally:
            self.queued -= 1
        self.owned += 1

    def give_room_back(self) -> None:
        self.owned -= 1
        self._room.release()

    def _no_room(self) -> JournalError:
        busy = f"All of the {self.max_open} sessions that may be open here are at work."
        return JournalError(f"{busy} {NOT_DONE} Or raise max_open, or add replicas.", code="no_room")

    @property
    def is_away(self) -> bool:
        return bool(self.database and self.database.is_away)

    @asynccontextmanager
    async def patiently(self, name: str, *, is_sent: bool = False) -> AsyncIterator[None]:
        """Bounds a wait for the store. Nothing is begun while the database is known to be away."""
        try:
            async with asyncio.timeout(self.patience_s) as limit:
                while self.is_away and not is_sent:
                    await asyncio.sleep(TICK_S / 4)
                yield
        except (TimeoutError, JournalError) as error:
            if isinstance(error, TimeoutError) and not limit.expired():
                raise
            passed_on = ("unavailable", "taken_over") if is_sent else ("taken_over",)
            if isinstance(error, JournalError) and error.code not in passed_on:
                raise
            late = f"The session {name} could not be reached in {self.patience_s:g} s."
            trouble = self.database.connections.trouble if self.database else None
            cause = str(error) or (f"{late} Its database is away ({trouble})." if trouble else late)
            if is_sent:
                unsure = "This may or may not take effect. Look at the session before you repeat it."
                raise JournalError(f"{cause} {unsure}", code="unconfirmed") from error
            if self.queued and not (self.is_away or str(error)):
                raise self._no_room() from None
            raise JournalError(f"{cause} {NOT_DONE}", code="unavailable") from None

    def close(self) -> None:
        self.is_closed = True
        for threads in (self._reading, self._moving):
            threads.shutdown(wait=False)
