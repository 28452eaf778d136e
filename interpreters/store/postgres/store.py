"""One session in a database. Its owner's writes wait in memory for the next commit."""

import errno
import json
import secrets
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from conjure.interpreters.store.postgres.database import IS_FREE, MICROSECONDS, Database
from conjure.interpreters.store.postgres.leases import Lease
from conjure.interpreters.store.protocol import Extent, merged
from conjure.interpreters.system.clock import now, seconds
from conjure.support.errors import ConfigError, JournalError

FIRST_PAGE, LARGEST_PAGE = 64, 4096  # lines
RELEASE_S = 5.0
MOST_NOTICES = 1000  # of one commit

_TAKE = f"""
WITH taken AS (
    UPDATE conjure_sessions s
    SET epoch = s.epoch + 1, renewed = clock_timestamp(), due = now(),
        lease = make_interval(secs => %(lease_s)s)
    FROM (
        SELECT id, CASE WHEN lease IS NULL THEN due ELSE renewed END AS since FROM conjure_sessions s
        WHERE name = %(name)s AND {IS_FREE} FOR NO KEY UPDATE SKIP LOCKED
    ) was WHERE s.id = was.id
    RETURNING s.id, epoch, head, size, manifest, {MICROSECONDS.format("now() - since")}
), made AS (
    INSERT INTO conjure_sessions (id, name, renewed, lease, due)
    SELECT %(id)s, %(name)s, clock_timestamp(), make_interval(secs => %(lease_s)s), now()
    WHERE %(creates)s AND NOT EXISTS (SELECT FROM conjure_sessions WHERE name = %(name)s)
    ON CONFLICT DO NOTHING RETURNING id, epoch, head, size, manifest, NULL::bigint
)
SELECT * FROM taken UNION ALL SELECT * FROM made
"""
_RELEASE = """
UPDATE conjure_sessions
SET epoch = epoch + 1, lease = NULL, due = now() + %(due_in)s::bigint * interval '1 microsecond'
WHERE id = %(id)s AND epoch = %(epoch)s
"""
_TRUNCATE = """
WITH held AS (
    UPDATE conjure_sessions SET head = %(count)s, size = size - (
        SELECT coalesce(sum(length(line)), 0) FROM conjure_lines WHERE session = %(id)s AND seq >= %(count)s)
    WHERE id = %(id)s AND epoch = %(epoch)s RETURNING id, size
), cut AS (DELETE FROM conjure_lines WHERE session IN (SELECT id FROM held) AND seq >= %(count)s)
SELECT size FROM held
"""
_RENAME = """
UPDATE conjure_sessions SET name = %(name)s
WHERE id = %(id)s AND NOT EXISTS (SELECT FROM conjure_sessions WHERE name = %(name)s AND id <> %(id)s)
RETURNING id
"""
# In a block, the second statement also sees the lines of a commit that the first had to wait for.
_ERASE = """
DO $$ BEGIN
DELETE FROM conjure_sessions WHERE id = {0:d};
DELETE FROM conjure_lines WHERE session = {0:d};
END $$
"""


class PostgresStore:
    def __init__(self, database: Database, session: str) -> None:
        self.database, self.session = database, session
        self.name = f"{database.url.shown}, session {session}"
        self._overdue = 0
        self._writer, self._run = database.writer, database.run
        self._lease: Lease | None = None
        self.known_id: int | None = None  # it keeps to one session, even if another is later given the name
        self._due: int | None = None
        self._snapshots: set[str] | None = None

    # Owning

    def own(self, *, creates: bool = True) -> None:
        self.database.make_tables()
        began, lease_s = seconds(), self._writer.lease_s
        values = {"name": self.session, "id": secrets.randbits(63), "creates": creates, "lease_s": lease_s}
        if not (rows := self._run(_TAKE, values | {"may_take_over": self.database.may_take_over})):
            raise JournalError(
                f"The session {self.session} is open in another process. Stop that one first. If it was "
                "killed, its lease ends within seconds.",
                code="locked",
            )
        session, epoch, head, size, manifest, unattended = rows[0]
        self.known_id, self._due, self._overdue = session, now(), max(unattended or 0, 0)
        self._lease = Lease(self.session, session, epoch, head, size, manifest, began + lease_s, head)
        self._writer.add(self._lease)

    @property
    def lease(self) -> Lease:
        assert self._lease, "Only an owner writes."
        return self._lease

    @property
    def is_owned(self) -> bool:
        return self._lease is not None and self._lease.until > seconds()

    def when_lost(self, callback: Callable[[JournalError], object]) -> None:
        self.lease.on_lost = callback

    def is_being_written(self) -> bool:
        statement = "SELECT 1 FROM conjure_sessions WHERE name = %(name)s AND renewed + lease > now()"
        return bool(self._run(statement, {"name": self.session}))

    def is_due(self) -> bool:
        statement = "SELECT 1 FROM conjure_sessions WHERE name = %(name)s AND (service, due) IS NOT NULL"
        return bool(self._run(statement, {"name": self.session}))

    def overdue(self) -> int:
        return self._overdue

    def set_due(self, when: int | None) -> None:
        self._due = when  # while it has an owner, the end of the lease stands for it

    def close(self) -> None:
        if (lease := self._lease) is None or lease.lost:
            return
        lease.on_lost, is_whole = None, False
        with suppress(JournalError, TimeoutError):
            self.begin_sync().result(RELEASE_S)
            is_whole = True
        self._writer.drop(lease, f"{self.name} is closed.", "closed")
        if is_whole:  # or else its lease runs out
            with suppress(JournalError):
                due_in = None if self._due is None else self._due - now()
                self._run(_RELEASE, {"id": lease.id, "epoch": lease.epoch, "due_in": due_in})

    def for_reading(self) -> "PostgresStore":
        (other := PostgresStore(self.database, self.session)).known_id = self.known_id
        return other

    def take_name(self, name: str) -> None:
        """For a copy, which is made under a name that no session can have. What kills left is erased."""
        left = "SELECT id FROM conjure_sessions WHERE name LIKE '.%%' AND renewed < now() - interval '1 hour'"
        for (session,) in self._run(left, {}):
            self._run(_ERASE.format(session))
        self._run(
            "DELETE FROM conjure_sessions WHERE (name, head) = (%(name)s, 0) AND lease IS NULL",
            {"name": name},
        )
        if not self._run(_RENAME, {"id": self.lease.id, "name": name}):
            raise ConfigError(f"A session called {name} exists. Choose another name.", code="exists")

    def erase(self) -> None:
        if (session := self.id) is not None:
            self._run(_ERASE.format(session))

    # The log

    @property
    def id(self) -> int | None:
        if self.known_id is None:
            rows = self._run("SELECT id FROM conjure_sessions WHERE name = %(name)s", {"name": self.session})
            self.known_id = rows[0][0] if rows else None
        return self.known_id

    def _select(self, statement: str, **values: Any) -> list[tuple[Any, ...]]:
        """It sees all that an owner in this process has written."""
        self._catch_up()
        return self._run(statement, values | {"id": self.id})

    def _catch_up(self) -> None:
        if (lease := self._writer.leases.get(self.session)) and (write := lease.next or lease.under_way):
            with suppress(JournalError, TimeoutError):  # then what follows says that the database is away
                write.done.result(self.database.connections.patience())

    def extent(self) -> Extent | None:
        self._catch_up()
        return self.database.extents(self.session).get(self.session)

    def read(self, after: int = 0) -> Generator[bytes, None, None]:
        page = FIRST_PAGE
        while True:
            rows = self._select(
                "SELECT line FROM conjure_lines WHERE session = %(id)s::bigint "
                "AND seq >= %(after)s::bigint AND seq < %(end)s::bigint ORDER BY seq",
                after=after,
                end=after + page,
            )
            yield from (line for (line,) in rows)
            if len(rows) < page:
                return
            after, page = after + page, min(8 * page, LARGEST_PAGE)

    def truncate(self, count: int) -> None:
        if count < (lease := self.lease).head:
            self.sync()
            for (size,) in self._run(_TRUNCATE, {"id": lease.id, "epoch": lease.epoch, "count": count}):
                with self._writer.lock:
                    lease.head, lease.size, lease.sent = count, size, count
                    if lease.next:
                        lease.next.first = count

    def append(self, expected: int, lines: Sequence[bytes]) -> None:
        with self._writer.lock:
            if expected != (lease := self.lease).head:
                raise JournalError(f"{self.name} does not end at line {expected}.", code="conflict")
            write, size = self._writer.next_write(lease), sum(map(len, lines))
            write.lines += lines
            write.bulk += size
            lease.head, lease.size = lease.head + len(lines), lease.size + size

    def begin_sync(self) -> Future[None]:
        return self._writer.committed(self.lease)

    def sync(self) -> None:
        self.begin_sync().result()

    @property
    def one_commit(self) -> threading.RLock:
        """What is written while this is held is committed together."""
        return self._writer.lock

    def put_receipt(self, command: int, receipt: bytes) -> None:
        with self._writer.lock:
            self._writer.next_write(self.lease).receipts[command] = receipt

    def put_notice(self, kind: str, text: str) -> None:
        """Each is numbered, since of those that are equal in one commit only the first is sent."""
        with self._writer.lock:
            notices = self._writer.next_write(self.lease).notices
            if len(notices) < MOST_NOTICES:
                notices.append(f"{kind} {self.lease.id} {len(notices)} {text}")

    # Blobs, snapshots and the manifest

    def _part(self, kind: str, name: str) -> bytes:
        rows = self._select(
            "SELECT data FROM conjure_parts WHERE (session, kind, name) = (%(id)s, %(kind)s, %(name)s)",
            kind=kind,
            name=name,
        )
        if not rows:
            raise FileNotFoundError(errno.ENOENT, "It is missing", name)
        return bytes(rows[0][0])

    def part_names(self, kind: str) -> list[str]:
        statement = "SELECT name FROM conjure_parts WHERE (session, kind, piece) = (%(id)s, %(kind)s, 0)"
        return [name for (name,) in self._select(statement, kind=kind)]

    def _put_part(self, kind: str, name: str, data: bytes | None) -> None:
        with self._writer.lock:
            write = self._writer.next_write(self.lease)
            write.parts[kind, name] = data
            write.bulk += len(data or b"")

    def blob_names(self) -> list[str]:
        return self.part_names("blob")

    def blob(self, key: str) -> bytes:
        return self._part("blob", key)

    def put_blob(self, key: str, data: bytes) -> None:
        if self._lease:
            return self._put_part("blob", key, data)
        self._run(  # for a command that is about to be passed to the owner
            "INSERT INTO conjure_parts SELECT id, 'blob', %(key)s, 0, %(data)b FROM conjure_sessions "
            "WHERE id = %(id)s ON CONFLICT DO NOTHING",
            {"id": self.id, "key": key, "data": data},
        )
        return None

    def snapshot_names(self) -> list[str]:
        if self._lease is None:
            return self.part_names("snapshot")
        if self._snapshots is None:  # an owner asks again in the middle of a round, where it must not wait
            self._snapshots = set(self.part_names("snapshot"))
        return list(self._snapshots)

    def snapshot(self, name: str) -> bytes:
        return self._part("snapshot", name)

    def put_snapshot(self, name: str, data: bytes | None) -> None:
        self._put_part("snapshot", name, data)
        if self._snapshots is not None:
            self._snapshots = self._snapshots - {name} if data is None else self._snapshots | {name}

    def manifest(self) -> dict[str, Any]:
        if lease := self._writer.leases.get(self.session):
            return dict(json.loads(lease.manifest))
        rows = self._select("SELECT manifest FROM conjure_sessions WHERE id = %(id)s")
        return dict(json.loads(rows[0][0])) if rows else {}

    def update_manifest(self, **entries: Any) -> None:
        if (lease := self._lease or self._writer.leases.get(self.session)) is None:
            raise JournalError(f"{self.name} is not open here.", code="closed")
        with self._writer.lock:
            manifest = merged(json.loads(lease.manifest), entries)
            if (text := json.dumps(manifest)) != lease.manifest:
                write = self._writer.next_write(lease)
                lease.manifest, write.manifest, write.service = text, text, manifest.get("service")
