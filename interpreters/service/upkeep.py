"""What a service does unasked: it wakes sessions, puts them away, and hears from the other processes."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from typing import TYPE_CHECKING, Any

import orjson

from conjure.interpreters.service import notices
from conjure.interpreters.service.owned import RETRY_S
from conjure.interpreters.service.replica import TICK_S, Bell, Replica, rung
from conjure.interpreters.service.session import Session
from conjure.interpreters.store import locations
from conjure.interpreters.store.postgres import notice_kinds
from conjure.interpreters.system.clock import seconds
from conjure.support.errors import ConjureError, JournalError, SessionClosed

if TYPE_CHECKING:
    from conjure.interpreters.store.postgres.database import Database

WAKES_AT_ONCE = 16
MOST_FAILURES = 10_000  # that are remembered
SWEEP_S = 30.0


class Upkeep:
    def __init__(self, replica: Replica, idle_s: float) -> None:
        self._replica, self._idle_s = replica, idle_s
        self.sessions: dict[str, Session] = {}
        self._failed: dict[str, float] = {}  # when each may be woken again
        self._waking: set[str] = set()
        self._posted, self._woke = Bell(), Bell()
        self._tasks: set[asyncio.Task[None]] = set()
        self._refreshing: dict[Session, bool] = {}  # whether to do it again
        self._repeat(self._tend)
        self._repeat(self._wake_due, self._woke)
        self._repeat(self._follow)
        if database := replica.database:
            from conjure.interpreters.store.postgres.forwarding import Listener

            loop = replica.shared.loop
            self._listener = Listener(
                database, lambda *notice: loop.call_soon_threadsafe(self._hear, *notice)
            )
            self._repeat(lambda: self._carry_out_posted(database), self._posted)
            self._repeat(lambda: self._sweep(database), every_s=SWEEP_S)

    def session(self, name: str) -> Session:
        """Whoever still holds one that was deleted keeps it, and never sees a new one of the same name."""
        if (found := self.sessions.get(name)) is None or found.is_deleted:
            found = self.sessions[name] = Session(self._replica, name)
        return found

    def forget_if_unused(self, session: Session) -> None:
        if (
            not (session.users or session.here or session.moving)
            and self.sessions.get(session.name) is session
        ):
            del self.sessions[session.name]

    def _launch(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work, context=Context()))
        task.add_done_callback(self._tasks.discard)

    def _repeat(
        self, work: Callable[[], Coroutine[Any, Any, None]], bell: Bell | None = None, every_s: float = TICK_S
    ) -> None:
        """Each in its own task, since one may wait long for a database that is away."""

        async def repeating() -> None:
            while True:
                next_time = (bell or Bell()).next
                try:
                    await work()
                except (JournalError, SessionClosed) as error:
                    logging.getLogger("conjure").info("%s", error)
                except Exception:
                    logging.getLogger("conjure").exception("The upkeep of sessions failed, and goes on.")
                await rung(next_time, every_s)

        self._launch(repeating())

    async def close(self) -> None:
        if self._replica.database:
            self._listener.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    # Putting away

    async def _tend(self) -> None:
        now = seconds()
        for session in list(self.sessions.values()):
            if (here := session.here) and not session.moving:
                here.take_up_functions()
                is_idle = min(here.idle_for(), now - session.used_at) >= self._idle_s and not session.users
                if here.host.closed or ((is_idle or session.wanted_until > now) and session.can_be_put_away):
                    session.put_away()
            self.forget_if_unused(session)
        self.free_room()

    def free_room(self, more: int = 0) -> None:
        """Puts away as many as wait for room. Those that nobody uses go first, and of them the oldest."""
        replica = self._replica
        if replica.owned + replica.queued + more <= replica.max_open:
            return
        owned = [session for session in self.sessions.values() if session.here]
        leaving = sum(session.moving is not None for session in owned)
        wanted = replica.owned + replica.queued + more - replica.max_open - leaving
        for session in (
            sorted(owned, key=lambda session: (session.users > 0, session.used_at)) if wanted > 0 else ()
        ):
            is_new = session.users and seconds() - session.used_at < TICK_S  # its first command is on its way
            if wanted > 0 and not is_new and session.can_be_put_away:
                session.put_away()
                wanted -= 1

    # Waking

    async def _wake_due(self) -> None:
        replica, now = self._replica, seconds()
        self._failed = {name: until for name, until in self._failed.items() if until > now}
        if replica.is_closing or len(self._waking) > WAKES_AT_ONCE // 2:
            return
        most = WAKES_AT_ONCE + len(self._failed)
        due = await replica.read(locations.due_sessions, replica.opener.root, replica.shared.service, most)
        names = [name for name in due if name not in self._failed and name not in self._waking][
            :WAKES_AT_ONCE
        ]
        self.free_room(len(names))
        # The rest are left for a replica that has room.
        leaving = (
            sum(bool(session.here and session.moving) for session in self.sessions.values()) if names else 0
        )
        for name in names[: max(replica.max_open - replica.owned - replica.queued + leaving, 0)]:
            self._waking.add(name)
            self._launch(self._wake(name))

    async def _wake(self, name: str) -> None:
        session = self.session(name)
        try:
            if await session.locate():
                self._woke.ring()
                self._posted.ring()
        except Exception as error:
            code = error.code if isinstance(error, ConjureError) else None
            if code not in ("no_session", "unavailable", "no_room", "taken_over", "closed"):
                logging.getLogger("conjure").error("%s is due, but cannot be opened: %s", name, error)
                if len(self._failed) < MOST_FAILURES:
                    self._failed[name] = seconds() + RETRY_S
        finally:
            self._waking.discard(name)
            self.forget_if_unused(session)

    # The other processes

    async def _follow(self) -> None:
        """Notices make this quicker, and this makes up for any that were lost."""
        replica = self._replica
        followed = [one for one in self.sessions.values() if one.users and not (one.here or one.moving)]
        if not followed:
            return
        if (database := replica.database) is None:
            for session in followed:
                if await replica.read(session.store.extent) is None:
                    session.mark_deleted()
                else:
                    self._refresh_soon(session)
            return
        followed = [session for session in followed if session.id]
        told = [(notice_kinds.STREAMED if one.streams else notice_kinds.WATCHED, one.id) for one in followed]
        await replica.read(notices.send, database, told)
        heads = await replica.read(database.heads, [session.id for session in followed])
        for session in followed:
            if session.id not in heads:
                session.mark_deleted()
            elif heads[session.id] != session.followed_to:
                self._refresh_soon(session)

    def _refresh_soon(self, session: Session) -> None:
        async def refresh() -> None:
            try:
                with suppress(ConjureError):  # whoever uses the session meets the same error
                    while self._refreshing[session]:
                        self._refreshing[session] = False
                        await session.refresh()
                        session.changed.ring()  # a receipt may have come with no event
            finally:
                del self._refreshing[session]

        is_under_way, self._refreshing[session] = session in self._refreshing, True
        if not is_under_way:
            self._launch(refresh())

    def _hear(self, kind: str, number: int, rest: str) -> None:
        session = next((one for one in self.sessions.values() if one.id == number), None)
        if session is None or self._replica.is_closed:
            return
        until = seconds() + notices.HOLDS_S
        if store := session.owned_store:
            if kind in (notice_kinds.POSTED, notice_kinds.WATCHED, notice_kinds.STREAMED):
                store.lease.watched_until = until
            if kind == notice_kinds.POSTED:
                self._posted.ring()
            elif kind == notice_kinds.STREAMED:
                is_new, session.streamed_until = session.streamed_until < seconds(), until
                for position, delta in session.here.text_so_far() if is_new and session.here else ():
                    notices.send_text(store, position, delta)
            elif kind == notice_kinds.WANTED:
                session.wanted_until = until
                if session.can_be_put_away:
                    session.put_away()
        elif kind == notice_kinds.WROTE and session.users:
            self._refresh_soon(session)
        elif kind == notice_kinds.TEXT:
            session.add_text(*notices.text_in(rest))

    async def _carry_out_posted(self, database: "Database") -> None:
        """One round at a time, each ending in a commit, so that no command is fetched twice."""
        from conjure.interpreters.store.postgres import forwarding

        owners = {
            store.lease: (session, session.here, store)
            for session in self.sessions.values()
            if session.here and (store := session.owned_store)
        }
        served = set()
        for posted in await self._replica.read(forwarding.waiting, database, list(owners)) if owners else ():
            session, here, store = owners[posted.lease]
            with suppress(ConjureError), here.host.reading(), store.one_commit:
                if here.is_open:
                    receipt = here.carry_out(posted.decoded())
                    here.host.flush()
                    store.put_receipt(posted.id, orjson.dumps(receipt))
                    session.used_at = seconds()
                    served.add(store)
        for store in served:
            with suppress(JournalError):
                await asyncio.wrap_future(store.begin_sync())
        if served:
            self._posted.ring()

    async def _sweep(self, database: "Database") -> None:
        from conjure.interpreters.store.postgres import forwarding
        from conjure.interpreters.trees import lasting

        await self._replica.read(forwarding.clear_expired, database)
        await self._replica.read(lasting.clear_deleted, database.root)
