"""A map's items beside their outcomes, in a scratch database, so that memory does not grow with them.

The items are copied in before anything is spent, so damage is found first and a later edit changes nothing.
"""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from attrs import field, frozen

from conjure.effects.programs.keys import digest
from conjure.interpreters.runtime.maps.items import FILE, ITEM, FileContent, Source, read_content
from conjure.interpreters.runtime.maps.job import ANSWER_TOKENS, Job
from conjure.interpreters.runtime.maps.prompt import Prompt, as_text
from conjure.interpreters.system.files import File
from conjure.support.errors import ConfigError, ConjureError, RefusedError
from conjure.support.values import repair

MAX_COLUMNS = 2000
FILES_SAMPLED = 16  # for the estimate, since it takes a while to read a PDF
_TABLES = """
    CREATE TABLE items (number INTEGER PRIMARY KEY, cells, path);
    CREATE TABLE asked (number INTEGER PRIMARY KEY, key, tokens, is_attached, problem);
    CREATE INDEX by_key ON asked (key);
    CREATE TABLE seen (stem PRIMARY KEY, times) WITHOUT ROWID;
    CREATE TABLE outcomes (key PRIMARY KEY, answer, error);
"""
_JOINED = "FROM items JOIN asked USING (number) LEFT JOIN outcomes USING (key)"
_TO_DO = "answer IS NULL AND problem IS NULL"


@frozen
class Row:
    number: int  # from 1
    key: str | None  # a digest of all that decides its answer, and how many such rows came before it
    cells: dict[str, Any] = field(eq=False)
    path: Path | None
    answer: str | None  # as JSON
    error: str | None


@frozen
class Counts:
    total: int
    done: int
    failed: int
    to_do: int  # those that have failed too, unless the fault is in the item itself

    @property
    def not_run(self) -> int:
        return self.total - self.done - self.failed


@contextmanager
def scratch_database() -> Iterator[sqlite3.Connection]:
    """SQLite keeps it in a small cache and a file with no name, which even a kill does not leave behind."""
    with closing(sqlite3.connect("")) as db:
        try:
            db.executescript(_TABLES)
            yield db
        except sqlite3.OperationalError as error:
            advice = "Make room, or set TMPDIR to another folder."
            raise ConjureError(f"The temporary copy of the items failed: {error}. {advice}") from None


class Rows:
    def __init__(self, db: sqlite3.Connection, source: Source, prompt: str, job: Job) -> None:
        self._db, self._job, self._stem = db, job, job.stem
        self.columns = self._copy(source)
        self.delimiter = source.delimiter
        self._prompt = Prompt(prompt, self.columns)
        for number, cells, path in db.execute("SELECT * FROM items"):
            asked = self._asked(json.loads(cells), path and Path(os.fsdecode(path)))
            db.execute("INSERT INTO asked VALUES (?, ?, ?, ?, ?)", (number, *asked))

    def _copy(self, source: Source) -> list[str]:
        columns, number = dict[str, None](), 0
        for number, item in enumerate(source, 1):
            columns |= dict.fromkeys(item.cells)
            if len(columns) > MAX_COLUMNS:
                raise ConfigError(f"{source.written} has over {MAX_COLUMNS:,} columns. Remove some.")
            path = item.path and os.fsencode(item.path)
            self._db.execute("INSERT INTO items VALUES (?, ?, ?)", (number, json.dumps(item.cells), path))
        if not number:
            lacks = "has no rows" if source.is_table else "gives no file that can be used"
            raise ConfigError(f"{source.written} {lacks}, so there is nothing to do.")
        return list(columns)

    def _asked(self, cells: dict[str, Any], path: Path | None) -> tuple[str | None, int, bool, str | None]:
        try:
            text, attached = self._request(cells, path)
        except RefusedError as refusal:
            return None, 0, False, str(refusal)
        stem = digest([self._stem, text, attached])
        counting = "INSERT INTO seen VALUES (?, 1) ON CONFLICT (stem) DO UPDATE SET times = times + 1"
        self._db.execute(counting, (stem,))
        (times,) = self._db.execute("SELECT times FROM seen WHERE stem = ?", (stem,)).fetchone()
        return f"{stem}.{times}", self._job.tokens(text), bool(attached), None

    def _request(self, cells: dict[str, Any], path: Path | None) -> tuple[str, str | None]:
        """The item's prompt, and the digest of the file that goes with it."""
        if path:
            return self._file_request(cells[FILE], read_content(path))
        values = {ITEM: cells} | cells
        if lacking := [name for name in self._prompt.names if name not in values]:
            raise RefusedError(f"It has no {lacking[0]!r}, which the prompt names.", code="bad_args")
        text = self._prompt.fill(values)
        if not self._prompt.names:
            text += "\n\n" + as_text(cells[ITEM] if cells.keys() == {ITEM} else cells)
        if not text.strip():
            raise RefusedError("Its cells are empty, and so its prompt is.", code="bad_args")
        return text, None

    def _file_request(self, name: str, content: FileContent) -> tuple[str, str | None]:
        if content.problem:
            raise RefusedError(content.problem, code="bad_args")
        text = self._prompt.fill({FILE: name, ITEM: content.text or "(the attached file)"})
        if content.text is None:
            return text, content.digest
        return text if ITEM in self._prompt.names else f"{text}\n\n{content.text}", None

    def body(self, row: Row) -> Any:
        """What the row's agent is sent. A file is read again, and must be as it was."""
        text, attached = self._request(row.cells, row.path)
        try:
            if file := File(row.path) if attached else None:
                self._job.file_tokens(file.content)
        except ConfigError as error:
            raise RefusedError(repair(str(error)), code="bad_args") from None
        if (
            digest([self._stem, text, file.content.hash if file else None])
            != (row.key or "").partition(".")[0]
        ):
            raise RefusedError("The file changed while the map was running.", code="bad_args")
        return [text, file] if file else text

    def where(self, condition: str = "1", *values: Any, order: str = "number") -> Iterator[Row]:
        fields = "number, key, cells, path, answer, coalesce(problem, error)"
        query = f"SELECT {fields} {_JOINED} WHERE {condition} ORDER BY {order}"
        for number, key, cells, path, answer, error in self._db.execute(query, values):
            yield Row(number, key, json.loads(cells), path and Path(os.fsdecode(path)), answer, error)

    def unanswered(self, key: str) -> Row | None:
        return next(self.where(f"key = ? AND {_TO_DO}", key), None)

    def to_do(self) -> Iterator[Row]:
        """Those that failed come last, and the latest last of all, so that stops by failures starve none."""
        yield from self.where(f"{_TO_DO} AND error IS NULL")
        yield from self.where(f"{_TO_DO} AND error IS NOT NULL", order="outcomes.rowid")

    def failures(self) -> Iterator[Row]:
        return self.where("coalesce(problem, error) IS NOT NULL")

    def counts(self) -> Counts:
        sums = f"count(*), count(answer), count(coalesce(problem, error)), sum({_TO_DO})"
        return Counts(*self._db.execute(f"SELECT {sums} {_JOINED}").fetchone())

    def estimate(self) -> list[int]:
        """Nano-dollars for what is left to do, with short answers and with long ones."""
        query = f"SELECT tokens + ? * is_attached AS size, count(*) {_JOINED} WHERE {_TO_DO} GROUP BY size"
        sizes = self._db.execute(query, (self._usual_file_tokens(),))
        totals = [0] * len(ANSWER_TOKENS)
        for tokens, rows in sizes:
            for end, answer in enumerate(ANSWER_TOKENS):
                totals[end] += rows * self._job.cost(tokens, answer)
        return totals

    def _usual_file_tokens(self) -> int:
        sizes = []
        for row in islice(self.where(f"is_attached AND {_TO_DO}", order="key"), FILES_SAMPLED):
            with suppress(ConfigError):  # its row will say so
                sizes.append(self._job.file_tokens(File(row.path).content))
        return sum(sizes) // max(len(sizes), 1)
