"""The items of a map: the rows of a table, or the files of a folder or pattern."""

import glob
import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from attrs import Factory, define, frozen

from conjure.interpreters.config.model import Config
from conjure.interpreters.system.files import MAX_BYTES, hash_of, is_image_or_pdf
from conjure.interpreters.system.staging import is_unfinished
from conjure.interpreters.tools import text as text_files
from conjure.interpreters.tools.protection.names import Rule
from conjure.interpreters.tools.protection.policy import Protection
from conjure.support.errors import ConfigError
from conjure.support.tables import MAX_ITEM_CHARS, Table
from conjure.support.values import repair

ITEM, FILE = "item", "file"  # the column of an item that is no object, and that of a file's path
ATTACHED = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf")  # even a damaged one is not sent as text
NAMES_SHOWN = 5


@frozen
class Item:
    cells: dict[str, Any]
    path: Path | None = None


@frozen
class FileContent:
    """An image or a PDF has no `text`, and is examined only if its row is to be done."""

    digest: str = ""
    text: str | None = None
    problem: str | None = None


@define
class Skipped:
    count: int = 0
    first: list[str] = Factory(list)


class Source:
    def __init__(
        self, written: str, out: Path, config: Config, store: Path, results: Mapping[str, str]
    ) -> None:
        """`results` are the files that the map's session has written: their names, by their hashes."""
        self._results, self._result_names = results, set(results.values())
        self.written, self._path, self._out = written, Path(os.path.expanduser(written)), out
        self.is_table = os.path.exists(self._path) and not os.path.isdir(self._path)
        self.delimiter = ","  # for the results, once the rows have been read
        self.skipped: dict[str, Skipped] = {}  # by the reason
        protection = Protection.of(config, store)
        self._near, self._far = protection.rules(Path.cwd()), protection.rules(Path("/"))
        if not written or not (os.path.exists(self._path) or glob.escape(written) != written):
            raise ConfigError(f"There is no file or folder {written!r}. Give a table, a folder or a pattern.")
        if os.path.exists(out) and self.is_table and self._path.samefile(out):
            raise ConfigError(f"--out is {written}, which holds the items. Give the results another name.")

    def __iter__(self) -> Iterator[Item]:
        return self._rows() if self.is_table else self._files()

    def _rows(self) -> Iterator[Item]:
        if self._is_protected(self._path):
            raise ConfigError(f"{self.written} is a protected file. To use it, add it to sandbox.unprotect.")
        try:
            with self._path.open("rb") as stream:
                for value in (table := Table(stream, self.written)):
                    yield Item(value if isinstance(value, dict) else {ITEM: value})
                self.delimiter = table.results_delimiter
        except OSError as error:
            raise ConfigError(f"Cannot read {self.written}: {error.strerror}.") from None

    def _files(self) -> Iterator[Item]:
        if os.path.isdir(self._path):
            paths = self._below(self._path)
        else:
            names = sorted(set(glob.iglob(str(self._path), recursive=True)))
            paths = (Path(name) for name in names if not os.path.isdir(name))
        for path in paths:
            if (real := Path(os.path.realpath(path))) == self._out or any(map(is_unfinished, path.parts)):
                continue
            if self._is_protected(path):
                self._skip(path, "protected")
            elif self._is_result(real):
                self._skip(path, "a result of this map")
            else:
                yield Item({FILE: repair(str(path))}, path)

    def _is_result(self, path: Path) -> bool:
        """Beside `--out` and under its stem, even an edited one is."""
        if repair(path.name) not in self._result_names or not path.is_file():
            return False
        with suppress(OSError):  # its row will say so
            return path.with_suffix("") == self._out.with_suffix("") or hash_of(path) in self._results
        return False

    def _below(self, top: Path) -> Iterator[Path]:
        def refuse(error: OSError) -> None:
            raise ConfigError(f"Cannot list {error.filename}: {error.strerror}.")

        for folder, inner, names in os.walk(top, onerror=refuse):
            inner[:] = [name for name in sorted(inner) if self._is_wanted(Path(folder, name))]
            paths = (Path(folder, name) for name in sorted(names))
            yield from filter(self._is_wanted, paths)

    def _is_wanted(self, path: Path) -> bool:
        if is_unfinished(path.name):
            return False
        if path.name.startswith("."):
            self._skip(path, "protected" if self._is_protected(path) else "hidden")
        elif path.is_symlink() and os.path.isdir(path):
            self._skip(path, "a link to a folder")
        else:
            return True
        return False

    def _is_protected(self, path: Path) -> bool:
        """Under its own name, or under that of what it links to."""
        spellings = {Path(os.path.abspath(path)), Path(os.path.realpath(path))}
        return any(
            Rule.HIDDEN in (self._near if self._near.holds(one) else self._far).rule(one) for one in spellings
        )

    def _skip(self, path: Path, reason: str) -> None:
        skipped = self.skipped.setdefault(reason, Skipped())
        skipped.count += 1
        if len(skipped.first) < NAMES_SHOWN:
            skipped.first.append(repair(str(path)))


def read_content(path: Path) -> FileContent:
    try:
        if path.exists() and not path.is_file():  # a pipe could block for ever
            return FileContent(problem="It is not a regular file.")
        with path.open("rb") as file:
            data = file.read(MAX_ITEM_CHARS + 1)
            if path.suffix.lower() in ATTACHED or is_image_or_pdf(data):
                return FileContent(hashlib.sha256(data + file.read(MAX_BYTES)).hexdigest())
    except OSError as error:
        return FileContent(problem=f"It cannot be read: {error.strerror}.")
    if (decoded := text_files.decode(data)) is None:
        return FileContent(problem="It is not text, an image or a PDF. Convert it to one of those.")
    if len(data) > MAX_ITEM_CHARS:
        return FileContent(problem=f"It is over {MAX_ITEM_CHARS:,} bytes. Split it.")
    if decoded.encoding == text_files.UNKNOWN:
        return FileContent(problem="Its encoding is not known. Save it as UTF-8.")
    if not decoded.text.strip():
        return FileContent(problem="It is empty.")
    return FileContent(hashlib.sha256(data).hexdigest(), text_files.with_lf(decoded.text))
