"""How a process reaches a session's owner: commands wait in a table, and notifications only make it quicker.

The owner commits a command's receipt with the events that it caused. So whoever owns the session next knows
whether it was carried out, and none is carried out twice.
"""

import secrets
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import orjson
import psycopg
from psycopg import sql

from conjure.interpreters.store.command_codec import decode_command, encode_command
from conjure.interpreters.store.postgres.connections import PATIENCE_S, RETRY_S
from conjure.interpreters.store.postgres.database import Database
from conjure.interpreters.store.postgres.leases import Lease
from conjure.interpreters.store.postgres.notice_kinds import POSTED, WANTED
from conjure.interpreters.store.postgres.store import PostgresStore
from conjure.interpreters.system.clock import seconds
from conjure.kernel.commands import Command
from conjure.support.errors import JournalError

MOST_AT_ONCE = 256
HANDOVER_S = 10.0


class Posted(NamedTuple):
    lease: Lease
    id: int
    command: bytes

    def decoded(self) -> Command:
        return decode_command(orjson.loads(self.command))


def post(store: PostgresStore, command: Command, patience_s: float) -> int:
    """Returns its id. Once its sender has given up, no owner takes it."""
    number = secrets.randbits(63)
    store.database.run(
        "WITH posted AS (INSERT INTO conjure_commands (session, id, expires, command) "
        "SELECT id, %(number)s, now() + make_interval(secs => %(patience_s)s), %(command)b "
        "FROM conjure_sessions WHERE id = %(id)s ON CONFLICT DO NOTHING) "
        "SELECT pg_notify(%(channel)s, %(notice)s)::text",
        {
            "id": store.id,
            "number": number,
            "notice": f"{POSTED} {store.id}",
            "patience_s": patience_s,
            "command": orjson.dumps(encode_command(command)),
            "channel": store.database.writer.channel,
        },
    )
    return number


def receipt(store: PostgresStore, number: int) -> dict[str, Any] | None:
    statement = "SELECT receipt FROM conjure_commands WHERE session = %(id)s AND id = %(number)s"
    rows = store.database.run(statement, {"id": store.id, "number": number})
    return dict(orjson.loads(rows[0][0])) if rows and rows[0][0] else None


def pass_on(store: PostgresStore, command: Command) -> dict[str, Any]:
    """Posts it, and blocks until it has a receipt. If its owner lets go meanwhile, it is made due."""
    number, give_up = post(store, command, PATIENCE_S), seconds() + PATIENCE_S
    while (found := receipt(store, number)) is None:
        if seconds() > give_up:
            raise JournalError(
                f"The owner of {store.session} did not answer in {PATIENCE_S:g} s. Check that its service "
                f"runs, and see whether this took effect with: conjure log {store.session}",
                code="unconfirmed",
            )
        unowned = "id = %(id)s AND lease IS NULL"
        store.database.run(
            f"UPDATE conjure_sessions SET due = least(due, now()) WHERE {unowned}", {"id": store.id}
        )
        time.sleep(RETRY_S)
    return found


def ask_for(store: PostgresStore) -> bool:
    """Whether its owner has let it go."""
    give_up = seconds() + HANDOVER_S
    while store.is_being_written():
        if seconds() > give_up:
            return False
        notify(store.database, [f"{WANTED} {store.id}"])
        time.sleep(RETRY_S)
    return True


def waiting(database: Database, leases: Iterable[Lease]) -> list[Posted]:
    """Oldest first."""
    by_id = {lease.id: lease for lease in leases}
    rows = database.run(
        "SELECT session, id, command FROM conjure_commands WHERE session = ANY(%(ids)b::bigint[]) "
        "AND receipt IS NULL AND expires > now() ORDER BY posted LIMIT %(most)s",
        {"ids": list(by_id), "most": MOST_AT_ONCE},
    )
    return [Posted(by_id[session], number, command) for session, number, command in rows]


def clear_expired(database: Database) -> None:
    database.run("DELETE FROM conjure_commands WHERE expires < now() - interval '10 seconds'")


def notify(database: Database, notices: list[str]) -> None:
    database.run(
        "SELECT pg_notify(%(channel)s, notice)::text FROM unnest(%(notices)s::text[]) notice",
        {"channel": database.writer.channel, "notices": notices},
    )


class Listener:
    """Calls back, on a thread of its own, with each notice's kind, session and the rest of it."""

    def __init__(self, database: Database, callback: Callable[[str, int, str], object]) -> None:
        self._database, self._callback, self._stopped = database, callback, threading.Event()
        threading.Thread(target=self._run, name="conjure-listener", daemon=True).start()

    def close(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.is_set():
            with suppress(psycopg.Error, JournalError), self._database.connections.connect() as connection:
                connection.execute(sql.SQL("LISTEN {}").format(sql.Identifier(self._database.writer.channel)))
                while not self._stopped.is_set():
                    for notice in connection.notifies(timeout=0.5):
                        self._pass_on(notice.payload)
            self._stopped.wait(RETRY_S)

    def _pass_on(self, payload: str) -> None:
        try:
            kind, session, *rest = payload.split(" ", 2)
            self._callback(kind, int(session), "".join(rest))
        except (ValueError, RuntimeError):  # it is not conjure's own, or the callback's loop has closed
            return
