"""CSV and TSV, as spreadsheets save and open them."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, dropwhile, islice
from typing import Any

from conjure.support.errors import ConfigError

DELIMITERS = ",;\t|"
SAMPLE_LINES = 20

_DECLARED = re.compile(r'"?sep=([^\n"])"?[,;\t]*\s*', re.IGNORECASE)
_TITLE = "The first row must name the columns, so remove any title above it"
_FORMULA = re.compile(r"[\t\r]|[\s\0]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[0-9.,]*[0-9](?:[eE][+-]?[0-9]+)?%?")
# Any delimiter, since a spreadsheet splits at the one of its user's country.
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


def sampled(lines: Iterator[str], name: str, usual: str) -> tuple[str, list[str]]:
    """The delimiter, and the lines that were taken to find it."""
    sample = list(islice(lines, SAMPLE_LINES))
    if sample and (declared := _DECLARED.fullmatch(sample[0])):
        return declared[1], ["\n", *sample[1:]]
    return _delimiter(sample, name, usual), sample


def csv_rows(
    sample: list[str], lines: Iterator[str], name: str, delimiter: str, most: int
) -> Iterator[dict[str, str]]:
    csv.field_size_limit(max(csv.field_size_limit(), most))
    first = next((line for line in sample if line.strip()), "")
    spaced = first.count(delimiter) == first.count(delimiter + " ") > 0
    records = _records(chain(sample, lines), name, delimiter, spaced, most)
    if not (top := next(records, None)):
        return
    header = _header(top[1], f"{name}, line {top[0]}")
    for line, cells in records:
        if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
            advice = f"Put quotes around a cell that holds {delimiter!r} or a line break"
            raise ConfigError(
                f"{name}, line {line}: this row has {_count(len(cells), 'cell')}, but line {top[0]} names "
                f"{_count(len(header), 'column')}. {advice}. {_TITLE}."
            )
        yield dict(zip(header, cells, strict=False))


def _delimiter(sample: list[str], name: str, usual: str) -> str:
    """The one that splits the first row, and best of all splits the next rows alike."""
    widths = {each: _widths(sample, each) for each in dict.fromkeys(usual + DELIMITERS)}
    if splitting := {each: found for each, found in widths.items() if found and found[0] > 1}:
        return max(splitting, key=lambda each: _fit(each, splitting[each]))
    for each, found in widths.items():
        below = list(dropwhile(lambda width: width == 1, found))
        if len(below) > 1 and len(set(below)) == 1:
            raise ConfigError(
                f"{name}: the first row has one cell, but {each!r} splits the rows below it into "
                f"{below[0]}. {_TITLE}. If there is only one column, put quotes around its cells."
            )
    return usual


def _fit(delimiter: str, widths: list[int]) -> tuple[int, ...]:
    """Text seldom holds a tab. Where semicolons do as well as commas, those are decimal commas."""
    return widths.count(widths[0]), delimiter == "\t", widths[0], delimiter == ";"


def _widths(sample: list[str], delimiter: str) -> list[int]:
    widths: list[int] = []
    with suppress(csv.Error):  # the sample may end inside a cell
        for cells in csv.reader(sample, delimiter=delimiter, strict=True):
            if any(cell.strip(DELIMITERS + " ") for cell in cells):
                widths.append(len(cells))
    return widths


def _records(
    lines: Iterable[str], name: str, delimiter: str, spaced: bool, most: int
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the line on which it starts."""
    start, size = 1, 0

    def bounded() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            if size > most:
                raise ConfigError(
                    f"{name}, line {start}: this row is over {most:,} characters. "
                    "Split it, or close the quote that it opens."
                )
            yield line

    reader = csv.reader(bounded(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield start, cells
            start, size = reader.line_num + 1, 0
    except csv.Error:
        raise ConfigError(
            f"{name}, line {start}: a cell opens with a quote, but does not end with one. "
            'Put quotes around the whole cell, and write each quote inside it as "".'
        ) from None


def _header(cells: list[str], where: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    if len(names) > 1 and not names[0]:
        names[0] = "column 1"  # pandas and R leave their row labels unnamed
    if "" in names:
        raise ConfigError(f"{where}: column {names.index('') + 1} has no name. {_TITLE}.")
    for repeated, times in Counter(names).items():
        if times > 1:
            raise ConfigError(f"{where}: {times} columns are named {repeated!r}. Give each its own name.")
    return names


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def csv_line(values: Sequence[Any], delimiter: str) -> str:
    return (delimiter.join(map(_cell, values)) or '""') + "\n"


def is_formula(value: Any) -> bool:
    return isinstance(value, str) and bool(_FORMULA.match(value)) and not _NUMBER.fullmatch(value)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if is_formula(value):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
