"""The sessions that this process owns, and the one thread that writes for all of them.

One statement commits what each has appended and renews its lease, but only while its row still has the
owner's epoch. Whoever takes a session over raises that epoch, so the last owner's next statement writes
nothing.
"""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import psycopg
from attrs import Factory, define

from conjure.interpreters.store.postgres.connections import PASSING, RETRY_S, Connection, Connections
from conjure.interpreters.store.postgres.notice_kinds import WROTE
from conjure.interpreters.system.clock import seconds
from conjure.interpreters.system.futures import promise
from conjure.support.errors import JournalError

LEASE_S = 5.0
RENEWALS = 5  # in the length of a lease
OUTAGE_S = 300.0  # what waits to be written is kept for this long, and then its session stops
MOST_BYTES = 32 << 20  # of one statement, unless one session alone has more

_COMMIT = """
WITH held AS (
    UPDATE conjure_sessions s SET
        head = g.last, size = g.size, renewed = clock_timestamp(),
        written = CASE WHEN g.last > s.head THEN now() ELSE s.written END,
        manifest = coalesce(g.manifest, s.manifest), service = coalesce(g.service, s.service)
    FROM unnest(
        %(id)b::bigint[], %(epoch)b::bigint[], %(first)b::bigint[], %(last)b::bigint[], %(size)b::bigint[],
        %(manifest)b::text[], %(service)b::text[]
    ) g (id, epoch, first, last, size, manifest, service)
    -- The head is past `first` only if this same write has been committed, and its reply was lost.
    WHERE s.id = g.id AND s.epoch = g.epoch AND s.head BETWEEN g.first AND g.last
    RETURNING s.id
), lines AS (
    INSERT INTO conjure_lines
    SELECT * FROM unnest(%(line_of)b::bigint[], %(seq)b::bigint[], %(line)b::bytea[]) l (id, seq, line)
    WHERE l.id IN (SELECT id FROM held) ON CONFLICT DO NOTHING
), parts AS (
    SELECT * FROM unnest(%(part_of)b::bigint[], %(kind)b::text[], %(name)b::text[], %(data)b::bytea[])
    p (id, kind, name, data) WHERE p.id IN (SELECT id FROM held)
), added AS (
    INSERT INTO conjure_parts SELECT id, kind, name, 0, data FROM parts WHERE data IS NOT NULL
    ON CONFLICT (session, kind, name, piece) DO UPDATE SET data = excluded.data
), removed AS (
    DELETE FROM conjure_parts old USING parts p
    WHERE p.data IS NULL AND (old.session, old.kind, old.name) = (p.id, p.kind, p.name)
), receipts AS (
    UPDATE conjure_commands c SET receipt = r.receipt
    FROM unnest(%(receipt_of)b::bigint[], %(command)b::bigint[], %(receipt)b::bytea[])
    r (id, command, receipt)
    WHERE (c.session, c.id) = (r.id, r.command) AND r.id IN (SELECT id FROM held)
)
SELECT id, (
    SELECT count(pg_notify(%(channel)s, notice)::text)
    FROM unnest(%(notice_of)b::bigint[], %(notice)b::text[]) n (id, notice)
    WHERE n.id IN (SELECT id FROM held)
) FROM held
"""
_COLUMNS = "id epoch first last size manifest service line_of seq line part_of kind name data"
_COLUMNS += " receipt_of command receipt notice_of notice"


@define
class Write:
    """What one session commits at once."""

    first: int
    lines: list[bytes] = Factory(list)
    parts: dict[tuple[str, str], bytes | None] = Factory(dict)
    receipts: dict[int, bytes] = Factory(dict)
    notices: list[str] = Factory(list)
    manifest: str | None = None
    service: str | None = None
    size: int = 0  # of the log, after it
    bulk: int = 0  # of this write
    done: Future[None] = Factory(promise)


@define(eq=False)
class Lease:
    name: str
    id: int
    epoch: int
    head: int  # with what is yet to be committed, as is `size`
    size: int
    manifest: str
    until: float  # by this process's clock, counted from before the database began to count
    sent: int  # no line from here on can be in the database
    next: Write | None = None
    under_way: Write | None = None
    lost: JournalError | None = None
    on_lost: Callable[[JournalError], object] | None = None
    watched_until: float = 0  # while another process follows it


class Writer:
    def __init__(self, connections: Connections, lease_s: float) -> None:
        self._connections, self.lease_s, self.channel = connections, lease_s, ""
        self.leases: dict[str, Lease] = {}
        self.lock = threading.RLock()
        self.outage_s = OUTAGE_S
        self.away_since: float | None = None
        self.back_since = float("-inf")
        self._changed = threading.Condition(self.lock)
        self._waiting: dict[Lease, None] = {}
        self._connection: Connection | None = None
        self._is_running = False

    def add(self, lease: Lease) -> None:
        with self.lock:
            self.leases[lease.name] = lease
            if not self._is_running:
                self._is_running, self.away_since = True, None
                threading.Thread(target=self._run, name="conjure-database", daemon=True).start()

    def next_write(self, lease: Lease) -> Write:
        """To be filled in under `lock`."""
        if lease.lost:
            raise lease.lost
        if lease.next is None:
            lease.next, self._waiting[lease] = Write(lease.head), None
            self._changed.notify()
        return lease.next

    def committed(self, lease: Lease) -> Future[None]:
        """Comes true once all that it has been given is safe, and it is known to be the owner."""
        with self.lock:
            if lease.next or lease.lost or lease.until <= seconds():
                return self.next_write(lease).done
            if lease.under_way:
                return lease.under_way.done
        (done := promise()).set_result(None)
        return done

    def drop(self, lease: Lease, why: str, code: str) -> None:
        """The error's `partial` says how many lines the log can have at most."""
        with self.lock:
            if lease.lost:
                return
            lease.until, lease.lost = 0, JournalError(why, code=code, partial=lease.sent)
            writes, lease.next, lease.under_way = (lease.under_way, lease.next), None, None
            self._waiting.pop(lease, None)
            if self.leases.get(lease.name) is lease:
                del self.leases[lease.name]
        for write in filter(None, writes):
            write.done.set_exception(lease.lost)
        if lease.on_lost:  # it takes the session's lock, which this thread must never wait for
            threading.Thread(target=lease.on_lost, args=[lease.lost], daemon=True).start()

    def _run(self) -> None:
        renew_at = seconds() + self.lease_s / RENEWALS
        while True:
            with self.lock:
                self._changed.wait_for(lambda: self._waiting, max(renew_at - seconds(), 0))
                if not self.leases:
                    self._is_running = False
                    return self._disconnect()
                if renew_at <= (now := seconds()):
                    renew_at = now + self.lease_s / RENEWALS
                    for lease in self.leases.values():
                        self.next_write(lease)
                writes = self._take()
            try:
                self._commit(writes)
            except Exception as error:
                for lease in writes:
                    self._stop(lease, error)

    def _take(self) -> dict[Lease, Write]:
        writes, room = dict[Lease, Write](), MOST_BYTES
        for lease in list(self._waiting):
            assert lease.next
            if (room := room - lease.next.bulk) < 0 and writes:
                break
            del self._waiting[lease]
            lease.next.size = lease.size
            writes[lease] = lease.under_way = lease.next
            lease.next = None
        return writes

    def _commit(self, writes: dict[Lease, Write]) -> None:
        while writes := {lease: write for lease, write in writes.items() if not lease.lost}:
            began, sent = seconds(), {lease: lease.sent for lease in writes}
            try:
                self._connection = self._connection or self._connections.connect()
                for lease, write in writes.items():
                    lease.sent = write.first + len(write.lines)
                rows = self._connection.execute(_COMMIT, self._values(writes), prepare=True).fetchall()
            except PASSING as error:
                self._wait_out(error)
                continue
            except psycopg.Error:
                if len(writes) == 1:
                    raise
                return self._commit_apart(writes)
            if self.away_since is not None:
                self.away_since, self.back_since = None, seconds()
                logging.getLogger("conjure").warning("%s is back.", self._connections.url.shown)
            held = {row[0] for row in rows}
            for lease, write in writes.items():
                if lease.id in held:
                    self._acknowledge(lease, write, began)
                else:
                    lease.sent = sent[lease]
                    why = "was taken over by another process, or deleted. It has stopped here."
                    self.drop(lease, f"The session {lease.name} {why}", "taken_over")
            break
        return None

    def _commit_apart(self, writes: dict[Lease, Write]) -> None:
        """So that what the database refuses of one session stops no other."""
        for lease, write in writes.items():
            try:
                self._commit({lease: write})
            except psycopg.Error as error:
                self._stop(lease, error)

    def _acknowledge(self, lease: Lease, write: Write, began: float) -> None:
        with self.lock:
            if lease.lost:
                return
            lease.until, lease.under_way = began + self.lease_s, None
        write.done.set_result(None)

    def _wait_out(self, error: Exception) -> None:
        self._disconnect()
        self._connections.note_trouble(error)
        if self.away_since is None:
            self.away_since, shown = seconds(), self._connections.url.shown
            cause = self._connections.explain(error)
            logging.getLogger("conjure").warning("%s is away (%s). Its sessions wait.", shown, cause)
        elif seconds() - self.away_since > self.outage_s:
            for lease in list(self.leases.values()):
                self._stop(lease, error)
        time.sleep(RETRY_S)

    def _stop(self, lease: Lease, error: Exception) -> None:
        stopped = f"The session {lease.name} has stopped, and all that was acknowledged is in its log."
        self.drop(lease, f"{self._connections.unavailable(error)} {stopped}", "unavailable")

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _values(self, writes: dict[Lease, Write]) -> dict[str, Any]:
        columns: dict[str, list[Any]] = {name: [] for name in _COLUMNS.split()}
        now = seconds()

        def add(**row: Any) -> None:
            for name, value in row.items():
                columns[name].append(value)

        for lease, write in writes.items():
            last, is_news = write.first + len(write.lines), bool(write.lines or write.receipts)
            add(id=lease.id, epoch=lease.epoch, first=write.first, last=last, size=write.size)
            add(manifest=write.manifest, service=write.service)
            for notice in (
                *write.notices,
                *[f"{WROTE} {lease.id}"] * (is_news and lease.watched_until > now),
            ):
                add(notice_of=lease.id, notice=notice)
            columns["line_of"] += [lease.id] * len(write.lines)
            columns["seq"] += range(write.first, last)
            columns["line"] += write.lines
            for (kind, name), data in write.parts.items():
                add(part_of=lease.id, kind=kind, name=name, data=data)
            for command, receipt in write.receipts.items():
                add(receipt_of=lease.id, command=command, receipt=receipt)
        return {**columns, "channel": self.channel}
