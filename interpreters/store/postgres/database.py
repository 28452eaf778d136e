"""One process's use of a database: its connections, its leases, and its folder on this machine."""

import fcntl
import os
from contextlib import suppress
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import IO

from conjure.interpreters.store.postgres import tables
from conjure.interpreters.store.postgres.connections import Connections
from conjure.interpreters.store.postgres.leases import LEASE_S, Writer
from conjure.interpreters.store.postgres.url import DatabaseUrl
from conjure.interpreters.store.protocol import Extent
from conjure.interpreters.system.clock import seconds
from conjure.support.errors import ConfigError, JournalError

# While the database was away no owner could renew its lease, so each gets the time to do that afterwards.
IS_FREE = """(s.lease IS NULL OR (
    %(may_take_over)s AND greatest(s.renewed, pg_postmaster_start_time()) + s.lease < clock_timestamp()))"""
MICROSECONDS = "(extract(epoch FROM {}) * 1e6)::bigint"


class Database:
    def __init__(self, url: DatabaseUrl, lease_s: float = LEASE_S) -> None:
        self.url, self.connections = url, Connections(url)
        self.run, self.writer = self.connections.run, Writer(self.connections, lease_s)
        try:
            self._read_version()
            self.root, self._root_lock = _claim_folder(url)
        except BaseException:
            self.connections.close()
            raise

    def _read_version(self) -> None:
        for version, channel in self.run("SELECT version, channel FROM conjure_store"):
            if version > tables.VERSION:
                newer = f"The tables in {self.url.shown} are of a newer conjure. Upgrade this one."
                raise JournalError(newer, code="newer_format")
            self.writer.channel = channel

    def make_tables(self) -> None:
        """Only a writer does, so that looking creates nothing."""
        if not self.writer.channel:
            self.run(tables.CREATE)
            self._read_version()

    @property
    def is_away(self) -> bool:
        """As far as is known. Only an owner keeps asking."""
        return self.writer.away_since is not None and bool(self.writer.leases)

    @property
    def may_take_over(self) -> bool:
        return not self.is_away and seconds() - self.writer.back_since > self.writer.lease_s

    def extents(self, name: str | None = None) -> dict[str, Extent]:
        """Of the session of this name, or of all. One that has not begun has none."""
        one = "AND name = %(name)s" if name else "AND left(name, 1) <> '.'"
        written = MICROSECONDS.format("written")
        rows = self.run(
            f"SELECT name, size, {written} FROM conjure_sessions WHERE head > 0 {one}", {"name": name}
        )
        return {name: Extent(size, written) for name, size, written in rows}

    def due(self, service: str, most: int) -> list[str]:
        """Those whose time has come or whose owner has gone, the longest overdue first."""
        rows = self.run(
            "SELECT name FROM conjure_sessions s "
            f"WHERE service = %(service)s AND due <= now() AND left(name, 1) <> '.' "
            f"AND {IS_FREE} ORDER BY due LIMIT %(most)s",
            {"service": service, "most": most, "may_take_over": self.may_take_over},
        )
        return [name for (name,) in rows]

    def heads(self, ids: list[int]) -> dict[int, int]:
        rows = self.run(
            "SELECT id, head FROM conjure_sessions WHERE id = ANY(%(ids)s::bigint[])", {"ids": ids}
        )
        return dict(rows)

    def close(self) -> None:
        for lease in list(self.writer.leases.values()):
            self.writer.drop(lease, f"The connection to {self.url.shown} was closed.", "closed")
        self.connections.close()
        self._root_lock.close()


def _claim_folder(url: DatabaseUrl) -> tuple[Path, IO[bytes]]:
    """No two processes share one, so a stale owner's tools cannot touch the new owner's files.

    The first that is free is taken, so a process that restarts finds its workspaces where they were.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    parent = cache / "conjure/databases" / sha256(url.shown.encode()).hexdigest()[:16]
    try:
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for number in count():
            lock = (parent / f"{number}.lock").open("ab")
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            lock.close()
        (root := parent.resolve() / str(number)).joinpath("sessions").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"A database's sessions need a folder to work in, and {parent} cannot be written: "
            f"{error.strerror}. Set XDG_CACHE_HOME to a folder that can."
        ) from None
    return root, lock
