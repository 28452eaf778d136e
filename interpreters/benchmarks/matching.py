"""The checks that need nothing but the result."""

import re
import unicodedata
from collections import deque
from contextlib import suppress
from decimal import Decimal
from itertools import groupby
from typing import Any

from conjure.interpreters.benchmarks.tasks import Task
from conjure.support.json_text import conform, exact_json
from conjure.support.values import as_text, clip

_INTEGER = r"-?(?:0|[1-9]\d{0,2}(?:,\d{3}){1,99}|[1-9]\d{0,999})"  # 007 is a name, not a number
_NUMBER = re.compile(rf"{_INTEGER}(\.\d+)?(e[+-]?\d{{1,3}})?")
_DECORATION = " *`\"'«»「」"
_PLAIN_MARKS = str.maketrans("\u2212\u2018\u2019\u201c\u201d\u201e\u3002", '-\'\'""".')


def answer_in(task: Task, result: Any) -> Any:
    """The part of a result that is checked. None if `extract` finds nothing."""
    if task.extract is None:
        return result
    last = deque(re.finditer(task.extract, as_text(result).replace("\u2212", "-")), maxlen=1)
    return next((part for part in last[0].groups() if part is not None), last[0][0]) if last else None


def mismatch_of(task: Task, answer: Any) -> str | None:
    if task.expect is not None and not holds(answer, task.expect):
        return f"It does not hold {clip(task.expect, 80)!r}."
    if task.equals is not None and not is_equal(answer, task.equals):
        return f"It is {clip(as_text(answer), 80)!r}, not {clip(as_text(task.equals), 80)!r}."
    if task.schema is not None and (fault := conform(answer, task.schema)[1]):
        return f"It does not fit the schema: {fault}"
    return None


def holds(result: Any, expected: str) -> bool:
    """Whole words and numbers, so that none of 142, 42.5, -42 and 1/42 passes for 42."""
    text, expected = _normal(as_text(result)), _normal(expected).strip()
    if not isinstance(result, str):
        text = re.sub(r"\\(.)", lambda escape: " " if escape[1] in "nrt" else escape[0], text)
    words = r"\s+".join(map(re.escape, expected.split()))
    if whole := re.fullmatch(rf"({_INTEGER})(\.0+)?", expected):
        number = int(whole[1].replace(",", ""))
        words = rf"(?:{number}|{number:,})(?:\.0+)?"
    before = r"(?<![-.])(?<!-[$€£])(?<!\d[,/])" * expected[:1].isdigit()
    matches = re.finditer(rf"{before}(?=({words})(?!(?<=\d)[.,/]\d))", text, re.IGNORECASE)
    return any(
        not any(map(_joins, text[m.start() - 1 : m.start()] + text[m.end(1) : m.end(1) + 1])) for m in matches
    )


def _joins(neighbour: str) -> bool:
    """Only digits and letters that have a case do, since most other scripts put no spaces between words."""
    return neighbour.isdigit() or neighbour.lower() != neighbour.upper()


def is_equal(answer: Any, expected: Any) -> bool:
    if isinstance(expected, str) and expected.lstrip().startswith(("[", "{")):  # as in a CSV cell
        with suppress(ValueError):
            expected = exact_json(expected)
    if isinstance(expected, dict | list):
        shape = {"type": "object" if isinstance(expected, dict) else "array", "const": expected}
        return conform(answer, shape)[1] is None
    return _bare(as_text(answer)) == _bare(expected)


def _bare(text: str) -> str | Decimal:
    """Without its case, its spacing, the marks around it and a last full stop. A number is its value."""
    text = " ".join(_normal(text).casefold().split())
    text = text.strip(_DECORATION).removesuffix(".").strip(_DECORATION) or text
    return Decimal(text.replace(",", "")) if _NUMBER.fullmatch(text) else text


def _normal(text: str) -> str:
    """But not the likes of ² and ½, which would turn into other numbers."""
    runs = groupby(text, lambda char: unicodedata.category(char) == "No")
    parts = (
        "".join(run) if is_kept else unicodedata.normalize("NFKC", "".join(run)) for is_kept, run in runs
    )
    return "".join(parts).translate(_PLAIN_MARKS)
