"""What the processes on one database tell each other about a session. Any of it may be lost."""

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

import orjson

from conjure.interpreters.session.subscriptions import Delta
from conjure.interpreters.store.postgres.notice_kinds import TEXT
from conjure.support.errors import JournalError
from conjure.support.values import repair

if TYPE_CHECKING:
    from conjure.interpreters.store.postgres.database import Database
    from conjure.interpreters.store.postgres.store import PostgresStore

HOLDS_S = 2.0  # what an owner is told
MOST_CHARS = 1200  # a notification has at most 8,000 bytes, and JSON may take six for a character


def send(database: "Database", notices: Iterable[tuple[str, int]]) -> None:
    from conjure.interpreters.store.postgres import forwarding

    forwarding.notify(database, [f"{kind} {session}" for kind, session in notices])


def send_text(store: "PostgresStore", position: int, delta: Delta) -> None:
    """With the session's next commit, so that it keeps its place among the events."""
    with suppress(JournalError):
        for start in range(0, len(text := repair(delta.text)), MOST_CHARS):
            piece = [position, delta.agent, delta.call, text[start : start + MOST_CHARS]]
            store.put_notice(TEXT, orjson.dumps(piece).decode())


def text_in(notice: str) -> tuple[int, Delta]:
    position, *delta = orjson.loads(notice.partition(" ")[2])
    return position, Delta(*delta)
