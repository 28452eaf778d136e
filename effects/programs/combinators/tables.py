"""`items_from` and `save_to`: a combinator's items and results as files, which its caller never has to see.

The program uses its owner's Read, Glob and Write, so their permissions, approvals and record all apply.
"""

import io
import posixpath
from collections.abc import Callable, Sequence
from typing import Any

from conjure.effects.declarations import Args, Schema, for_holders_of, text
from conjure.effects.outcomes import error_of
from conjure.effects.programs.scope import Scope, Steps
from conjure.kernel import commands as cmd
from conjure.kernel.content import TEXT, Content, content_of, with_each_content
from conjure.kernel.ids import owner_of
from conjure.kernel.rules import authority
from conjure.kernel.state import State
from conjure.support.errors import AgentFailed, ConjureError, RefusedError
from conjure.support.tables import WORKBOOKS, Table, format_of, free_name, is_table, result_lines
from conjure.support.values import clip

MAX_ITEMS = 10_000  # every answer stays in the state until the program ends
FIELDS: dict[str, Schema] = {
    "items_from": for_holders_of("Read", text("Or a .csv, .json or glob")),
    "save_to": for_holders_of("Write", text("A .csv or .json to write")),
}
Row = tuple[Any, Any, str | None]  # an item, its result and its error
ToRows = Callable[[list[Any], Any], Sequence[Row]]
NO_RESULT = object()


def check(d: State, by: str, args: Args) -> None:
    """Before anything is spent."""
    source, target = args.get("items_from"), args.get("save_to")
    if (source is None) == (args.get("items") in (None, *([[]] if source else []))):
        advice = " You gave both. Call it again without items_from, unless that file holds the items."
        raise RefusedError(f"Give either items or items_from.{advice if source else ''}", code="bad_args")
    if target is None:
        return
    try:
        format_of(target)
    except ConjureError as error:
        raise RefusedError(str(error), code="bad_args") from None
    if source and posixpath.normpath(source) == posixpath.normpath(target):
        raise RefusedError("save_to would replace the items. Name another file.", code="bad_args")
    if authority.clearance(d, d.agents[owner_of(by)], "Write") == "deny":
        raise RefusedError(f"save_to needs Write, which {owner_of(by)} may not use.", code="denied")


def load(scope: Scope, source: str) -> Steps[tuple[list[Any], str]]:
    """The rows of a table, or else each file that a glob matches; and the delimiter for their results."""
    if not any(mark in source for mark in "*?[{"):
        if source.lower().endswith(WORKBOOKS) or not is_table(source):
            advice = "Name a .csv, .tsv, .json or .jsonl file, or a glob such as docs/*.md."
            raise RefusedError(f"items_from cannot be {clip(source, 200)}. {advice}", code="bad_args")
        read = yield from scope.do(cmd.RequestTool(scope.collector, "Read", {"path": source}))
        table = Table(io.BytesIO(read.get("value", "").encode()), source)
        items, delimiter = list(table), table.results_delimiter
    else:
        items, delimiter = (yield from _files(scope, source)), ","
    if not 0 < len(items) <= MAX_ITEMS:
        advice = f" The most is {MAX_ITEMS:,}; the user can run more with conjure map." if items else ""
        raise RefusedError(f"{source} gives {len(items):,} items.{advice}", code="bad_args")
    return items, delimiter


def _files(scope: Scope, pattern: str) -> Steps[list[Any]]:
    items: list[Any] = []
    for path in (yield from scope.do(cmd.RequestTool(scope.collector, "Glob", {"pattern": pattern})))[
        "value"
    ]:
        read = yield from scope.do(cmd.RequestTool(scope.collector, "Read", {"path": path}))
        words = read.get("value", "")
        items += read.get("files") or [Content(path, TEXT, len(words.encode()), text=words).reference]
    return items


def named(result: Any, items: list[Any]) -> Any:
    """With each item that is a file as its name, or it would be shown to the caller."""
    ours = set(filter(None, map(content_of, items)))
    return (
        with_each_content(result, lambda one: one.name if one in ours else one.reference) if ours else result
    )


def save(
    scope: Scope, path: str, items: list[Any], rows: Sequence[Row], delimiter: str
) -> Steps[dict[str, Any]]:
    """If the file cannot be written, the error carries the rows."""
    records, columns = _table(rows) if rows else ([], _table([(item, NO_RESULT, None) for item in items])[1])
    content = "".join(result_lines(records, path, columns, delimiter))
    outcome = yield cmd.RequestTool(scope.collector, "Write", {"path": path, "content": content})
    if not outcome["ok"]:
        why = f"The results were not saved, so they are under partial. {error_of(outcome)}"
        raise AgentFailed(why, code=outcome["code"], partial=records)
    summary = {"saved": path, "rows": len(rows), "columns": columns}
    if errors := [error for _, _, error in rows if error]:
        first = f"The first: {clip(errors[0], 300)}"
        raise AgentFailed(f"{len(errors):,} of {len(rows):,} items failed. {first}", partial=summary)
    return summary


def _table(rows: Sequence[Row]) -> tuple[list[dict[str, Any]], list[str]]:
    """The items' columns, then the results', then the error. A name that is taken gets a number."""
    items = [_cells(item, "file" if content_of(item) else "item") for item, _, _ in rows]
    results = [_cells(result, "result") for _, result, _ in rows]
    columns = list(dict.fromkeys(name for cells in items for name in cells))
    names: dict[str | None, str] = {}
    has_errors = any(result is not NO_RESULT or error for _, result, error in rows)
    for field in (*dict.fromkeys(name for cells in results for name in cells), *[None] * has_errors):
        columns.append(names.setdefault(field, free_name("error" if field is None else field, columns)))
    records = [
        item
        | {names[field]: value for field, value in result.items()}
        | ({names[None]: row[2]} if has_errors else {})
        for item, result, row in zip(items, results, rows, strict=True)
    ]
    return records, columns


def _cells(value: Any, name: str) -> dict[str, Any]:
    if value is NO_RESULT:
        return {}
    value = with_each_content(value, lambda one: one.name)
    return value if isinstance(value, dict) and value else {name: value}
