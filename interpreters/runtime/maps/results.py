"""A map's result file. It appears whole, and replaces only a file that the same session wrote."""

import json
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from conjure.interpreters.runtime import steering
from conjure.interpreters.runtime.maps.outcomes import WROTE
from conjure.interpreters.runtime.maps.rows import Rows
from conjure.interpreters.store.files import sync_file, sync_folder
from conjure.interpreters.system.files import hash_of
from conjure.interpreters.system.staging import staging
from conjure.kernel import commands as cmd
from conjure.kernel.ids import USER
from conjure.support.errors import ConfigError, ConjureError
from conjure.support.tables import format_of, free_name, guarded_cells, result_lines
from conjure.support.values import repair

RESULT, ERROR = "result", "error"
NOT_RUN = "Not done yet. Run the same command again."


class ResultFile:
    def __init__(self, written: Path, *, overwrite: bool = False) -> None:
        self.name, self.path = str(written), Path(os.path.realpath(os.path.expanduser(written)))
        self._overwrite, self.guarded_cells = overwrite, 0
        if os.path.exists(self.path) and not self.path.is_file():
            raise ConfigError(f"--out is {written}, which is not a file. Name one, such as results.csv.")
        format_of(self.name)
        if not (os.path.isdir(self.path.parent) and os.access(self.path.parent, os.W_OK | os.X_OK)):
            raise ConfigError(f"{written} cannot be written: its folder is missing or read-only.")

    def check(self, ours: Collection[str]) -> None:
        """`ours` holds the hashes of the files that the session has written."""
        if self._overwrite or not self.path.exists() or not self.path.stat().st_size:
            return
        if hash_of(self.path) not in ours:
            why = "is not as this map wrote it" if ours else "exists, and this map did not write it"
            raise ConfigError(
                f"{self.name} {why}. Move it away, or add --overwrite, and run the command again."
                + (" The answers are in the log, and are not paid for again." if ours else "")
            )

    def write(self, rows: Rows, schema: Any, session: Path, ours: Collection[str]) -> None:
        """The hash is logged before the file appears, so that no kill leaves one that is not known."""
        fields = _fields(schema)
        is_whole = fields and not any(None in _split(r.answer, fields) for r in rows.where() if r.answer)
        names = _names([*fields, *([] if is_whole else [None])], rows.columns)
        error = free_name(ERROR, [*rows.columns, *names.values()])

        def records() -> Iterator[dict[str, Any]]:
            for row in rows.where():
                parts = _split(row.answer, fields) if row.answer else {}
                problem = None if row.answer else row.error or NOT_RUN
                record = row.cells | {names[field]: parts[field] for field in parts} | {error: problem}
                self.guarded_cells += guarded_cells(record, self.name)
                yield record

        try:
            with staging(self.path.parent, session) as scratch:
                with (partial := scratch / "results").open("w", encoding="utf-8", newline="") as file:
                    columns = [*rows.columns, *names.values(), error]
                    file.writelines(result_lines(records(), self.name, columns, rows.delimiter))
                    file.flush()
                    sync_file(file.fileno())
                if (sha256 := hash_of(partial)) not in ours:
                    note = {"file": repair(self.path.name), "sha256": sha256}
                    steering.steer(session, [cmd.Note(USER, WROTE, note)])
                self.check(ours)  # someone may have edited it while the map ran
                if self.path.exists():
                    shutil.copymode(self.path, partial)
                partial.replace(self.path)
                sync_folder(self.path.parent)
        except OSError as fault:
            advice = "The answers are in the log. Mend that, and run the command again."
            raise ConjureError(f"{self.name} could not be written: {fault.strerror}. {advice}") from None


def _fields(schema: Any) -> list[str]:
    return list(schema.get("properties", ())) if schema else []


def _split(answer: str, fields: list[str]) -> dict[str | None, Any]:
    """An answer by its fields. Whatever the schema gives no column is under None, so that nothing is lost."""
    value = json.loads(answer)
    if not (fields and isinstance(value, dict)):
        return {None: value}
    parts: dict[str | None, Any] = {field: value.pop(field) for field in fields if field in value}
    return parts | {None: value} if value else parts


def _names(fields: list[str | None], taken: list[str]) -> dict[str | None, str]:
    names: dict[str | None, str] = {}
    for field in fields:
        names[field] = free_name(RESULT if field is None else field, [*taken, *names.values()])
    return names
