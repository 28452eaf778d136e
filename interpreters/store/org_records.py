"""What outlives a run: roles' notes and certificates. SQLite makes it safe for several runs at once."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from conjure.interpreters.system.clock import now
from conjure.support.errors import ConjureError

FOLDER = "orgs"
MAX_NOTES = 50  # of one role; the oldest give way
_TABLES = """
CREATE TABLE IF NOT EXISTS notes (
    id INTEGER PRIMARY KEY AUTOINCREMENT, org TEXT, role TEXT, note TEXT, session TEXT, ts INTEGER,
    UNIQUE (org, role, note));
CREATE TABLE IF NOT EXISTS certificates (
    id TEXT PRIMARY KEY, org TEXT, role TEXT, body TEXT, checked INTEGER, revoked TEXT, UNIQUE (org, role));
"""
Row = dict[str, Any]


class Records:
    def __init__(self, store: Path) -> None:
        self.store, self.path = store, store / FOLDER / "records.sqlite"

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            if not self.path.exists():
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                (self.path.parent / ".gitignore").write_text("*\n")
            with closing(sqlite3.connect(self.path, timeout=60, isolation_level="IMMEDIATE")) as db, db:
                db.row_factory = sqlite3.Row
                db.executescript(_TABLES)
                yield db
        except (sqlite3.Error, OSError) as error:
            advice = "If it is damaged, move it away: the orgs then start with no notes or certificates."
            raise ConjureError(f"{self.path} cannot be used: {error}. {advice}") from None

    def _rows(self, query: str, *values: object) -> list[Row]:
        """Looking creates nothing."""
        if not self.path.exists():
            return []
        with self._transaction() as db:
            return [dict(row) for row in db.execute(query, values)]

    def notes(self, org: str | None = None) -> list[Row]:
        return self._rows("SELECT * FROM notes WHERE org = coalesce(?, org) ORDER BY org, role, id", org)

    def remember(self, org: str, role: str, note: str, session: str) -> None:
        """The same note again only becomes the newest, so a retry after a crash is harmless."""
        with self._transaction() as db:
            db.execute("REPLACE INTO notes VALUES (NULL, ?, ?, ?, ?, ?)", (org, role, note, session, now()))
            db.execute(
                "DELETE FROM notes WHERE id IN "
                "(SELECT id FROM notes WHERE org = ? AND role = ? ORDER BY id DESC LIMIT -1 OFFSET ?)",
                (org, role, MAX_NOTES),
            )

    def forget(self, ids: list[int]) -> None:
        with self._transaction() as db:
            db.execute("PRAGMA secure_delete = ON")
            db.executemany("DELETE FROM notes WHERE id = ?", [(key,) for key in ids])

    def certificates(self, org: str | None = None) -> list[Row]:
        rows = self._rows("SELECT * FROM certificates WHERE org = coalesce(?, org) ORDER BY org, role", org)
        return [json.loads(row.pop("body")) | row for row in rows]

    def certify(self, certificate: Row) -> None:
        """It replaces the role's last one."""
        keys = (certificate[key] for key in ("id", "org", "role"))
        with self._transaction() as db:
            db.execute(
                "REPLACE INTO certificates VALUES (?, ?, ?, ?, ?, NULL)",
                (*keys, json.dumps(certificate), now()),
            )

    def review(self, certificate: str, checked: int, revoked: str | None) -> None:
        self._rows(
            "UPDATE certificates SET checked = ?, revoked = coalesce(revoked, ?) WHERE id = ?",
            *(checked, revoked, certificate),
        )
