"""Tables of items in, and tables of results out: CSV, TSV, JSON and JSON Lines, a row at a time."""

import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from posixpath import splitext
from typing import Any, BinaryIO, TextIO, cast

from conjure.support.errors import ConfigError
from conjure.support.tables.csv_text import csv_line, csv_rows, is_formula, sampled
from conjure.support.tables.json_items import array_items, line_items

MAX_ITEM_CHARS = 1_000_000
FORMATS = {".csv": "csv", ".tsv": "tsv", ".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl"}
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")

_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


def is_table(name: str) -> bool:
    return splitext(name)[1].lower() in FORMATS


def format_of(name: str) -> str:
    suffix = splitext(name)[1].lower()
    if suffix in WORKBOOKS:
        raise ConfigError(f"{name}: conjure does not read or write workbooks. Use CSV UTF-8, as a .csv file.")
    if suffix not in FORMATS:
        raise ConfigError(f"{name}: the name of a table must end in .csv, .tsv, .json or .jsonl.")
    return FORMATS[suffix]


class Table:
    """Its items, which can be read once. A CSV or TSV row is a dict of text.

    Damage is found when it is reached, so read to the end first.
    """

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self._stream, self._name = stream, name
        # For a CSV that is made from it. A spreadsheet that saves with semicolons opens no other kind.
        self.results_delimiter = ","

    def __iter__(self) -> Iterator[Any]:
        name, kind = self._name, format_of(self._name)
        with _decoded(self._stream, name) as file:
            if kind == "json":
                yield from array_items(_pieces(file, name), name, MAX_ITEM_CHARS)
            elif kind == "jsonl":
                yield from line_items(_lines(file, name), name)
            else:
                lines = _lines(file, name)
                delimiter, sample = sampled(lines, name, "\t" if kind == "tsv" else ",")
                self.results_delimiter = ";" if delimiter == ";" else ","
                yield from csv_rows(sample, lines, name, delimiter, MAX_ITEM_CHARS)


@contextmanager
def _decoded(stream: BinaryIO, name: str) -> Iterator[TextIO]:
    buffered = io.BufferedReader(cast(io.RawIOBase, stream))
    start = buffered.peek(4)[:4]
    file = io.TextIOWrapper(buffered, json.detect_encoding(start), "surrogateescape")
    try:
        if start in _WORKBOOK_STARTS:
            raise ConfigError(f"{name} is a workbook or an archive, despite its name. Save it as CSV UTF-8.")
        yield file
    finally:
        if not stream.closed:
            file.detach().detach()  # or the wrappers would close the caller's stream


def _pieces(file: TextIO, name: str) -> Iterator[str]:
    """Lines, of which a long one comes in several pieces."""
    line = 1
    while True:
        try:
            piece = file.readline(MAX_ITEM_CHARS + 1)
        except UnicodeError:
            raise ConfigError(f"{name}: its text is damaged or cut short. Save the file as UTF-8.") from None
        if not piece:
            return
        if "\0" in piece:
            raise ConfigError(f"{name}, line {line}: it holds a NUL byte, so it is damaged or is not text.")
        if _NOT_UTF8.search(piece):
            raise ConfigError(
                f"{name}, line {line}: this is not UTF-8 text. Save the file as UTF-8 (in Excel, CSV UTF-8)."
            )
        line += piece.endswith("\n")
        yield piece


def _lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(_pieces(file, name), 1):
        if len(line) > MAX_ITEM_CHARS:
            raise ConfigError(f"{name}, line {number}: it is over {MAX_ITEM_CHARS:,} characters. Split it.")
        yield line


def result_lines(
    rows: Iterable[Mapping[str, Any]], name: str, columns: Sequence[str], delimiter: str = ","
) -> Iterator[str]:
    """The file's text, with its line ends, to be written as UTF-8. What a row lacks is empty, or null."""
    kind = format_of(name)
    if kind in ("csv", "tsv"):
        delimiter = "\t" if kind == "tsv" else delimiter
        yield "\ufeff" + csv_line(columns, delimiter)  # without the mark, Excel garbles all but ASCII
        yield from (csv_line([row.get(column) for column in columns], delimiter) for row in rows)
        return
    texts = (json.dumps({column: row.get(column) for column in columns}, ensure_ascii=False) for row in rows)
    if kind == "jsonl":
        yield from (text + "\n" for text in texts)
        return
    yield "["
    yield from ((",\n" if n else "\n") + text for n, text in enumerate(texts))
    yield "\n]\n"


def guarded_cells(row: Mapping[str, Any], name: str) -> int:
    """How many of them `result_lines` alters, so that no spreadsheet runs them."""
    return sum(map(is_formula, row.values())) if format_of(name) in ("csv", "tsv") else 0


def free_name(name: str, taken: Sequence[str]) -> str:
    """For a new column. Those that are there keep their names."""
    names = (name if number == 1 else f"{name}_{number}" for number in range(1, len(taken) + 2))
    return next(one for one in names if one not in taken)
