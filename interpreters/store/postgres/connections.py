"""Statements against a database that may be away for a while.

Each is one statement that commits by itself, so a process that freezes holds no lock. Each may be run twice,
since a connection that breaks does not say whether it took effect.
"""

import asyncio
import logging
import time
from collections.abc import Mapping
from typing import Any

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool, PoolClosed

from conjure.interpreters.store.postgres.url import DatabaseUrl
from conjure.support.errors import ConfigError, JournalError

POOL_SIZE = 6
PATIENCE_S = 30.0
ON_A_LOOP_S = 1.0  # whoever waits there stops the whole application
RETRY_S = 0.1
Row = tuple[Any, ...]
Connection = psycopg.Connection[Row]
PASSING = (psycopg.OperationalError, errors.ReadOnlySqlTransaction)  # the second, during a failover
_UNLESS_GIVEN = {
    "application_name": "conjure",
    "connect_timeout": 10,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 15_000,
}
# A plan that was made while the tables were small is kept, so it must use their indexes even then.
_SETTINGS = """
SELECT set_config('enable_seqscan', 'off', false), set_config('jit', 'off', false),
    set_config('search_path', coalesce(quote_ident(current_schema()), ''), false),
    set_config('plan_cache_mode', 'force_generic_plan', false),
    set_config('default_transaction_isolation', 'read committed', false),
    set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), false)
"""

# We say once that the database is away. Without a handler, the pool would print each try too.
logging.getLogger("psycopg.pool").addHandler(logging.NullHandler())


class Connections:
    def __init__(self, url: DatabaseUrl) -> None:
        """Raises at once if the database cannot be reached."""
        self.url, self.patience_s = url, PATIENCE_S
        self._trouble = "", float("-inf")
        try:
            self._options: dict[str, Any] = _UNLESS_GIVEN | conninfo_to_dict(url.text) | {"autocommit": True}
        except psycopg.Error as error:
            raise ConfigError(f"{url.shown} is not a database's URL: {self.explain(error)}.") from None
        try:
            self.connect().close()
        except psycopg.Error as error:
            raise self.unavailable(error) from None
        self._pool: ConnectionPool[Connection] = ConnectionPool(
            kwargs=self._options,
            configure=_configure,
            min_size=0,
            max_size=POOL_SIZE,
            open=True,
            num_workers=1,
            reconnect_timeout=0,  # its own retries back off for minutes, and ours do not
        )

    def connect(self) -> Connection:
        """One that is the caller's alone."""
        _configure(connection := psycopg.connect(**self._options))
        return connection

    def run(self, statement: str, values: Mapping[str, Any] | None = None) -> list[Row]:
        """Where conjure has never written, it finds nothing."""
        began = time.monotonic()
        while True:
            try:
                with self._pool.connection(ON_A_LOOP_S) as connection:
                    cursor = connection.execute(statement, values, binary=True)
                    return cursor.fetchall() if cursor.pgresult and cursor.pgresult.nfields else []
            except errors.UndefinedTable:
                return []
            except psycopg.Error as error:
                self.note_trouble(error)
                is_late = time.monotonic() - began > self.patience()
                if is_late or isinstance(error, PoolClosed) or not isinstance(error, PASSING):
                    raise self.unavailable(error) from None
            time.sleep(RETRY_S)

    def note_trouble(self, error: Exception) -> None:
        self._trouble = self.explain(error), time.monotonic()

    @property
    def trouble(self) -> str | None:
        """What went wrong a moment ago, if anything did."""
        return self._trouble[0] if time.monotonic() - self._trouble[1] < 2 * ON_A_LOOP_S else None

    def patience(self) -> float:
        """For how long this thread may wait for the database."""
        return min(self.patience_s, ON_A_LOOP_S) if asyncio._get_running_loop() else self.patience_s

    def explain(self, error: Exception) -> str:
        first = str(error).strip().partition("\n")[0].removeprefix("connection failed: ")
        return self.url.mask(" ".join(first.split())).rstrip(".")

    def unavailable(self, error: Exception) -> JournalError:
        advice = "Check that it runs, and the URL's host, name, user and password."
        if isinstance(error, errors.InsufficientPrivilege | errors.InvalidSchemaName):
            advice = "Its user must be able to make tables in its schema, and to use conjure's."
        cause = self.explain(error)
        return JournalError(f"{self.url.shown} cannot be used: {cause}. {advice}", code="unavailable")

    def close(self) -> None:
        self._pool.close(timeout=1)


def _configure(connection: Connection) -> None:
    connection.execute(_SETTINGS)
