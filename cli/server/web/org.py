"""The Org view, and the trail, which every session has."""

from bisect import bisect_left
from typing import Any

from conjure.cli.server.web import markup
from conjure.cli.server.web.query import Query, view
from conjure.kernel.events import Event, Sent
from conjure.projections.chat import readable
from conjure.projections.org import OrgView
from conjure.projections.text import body_text
from conjure.projections.trail import Row, Trail


@view
def org(q: Query) -> dict[str, Any] | None:
    report = q.record.projection(OrgView, q.count).report()
    if report is None:
        return None
    decisions = report["routing"]["decisions"]
    return {
        **{key: value for key, value in report.items() if key != "trail"},
        "routing": report["routing"] | {"decisions": decisions[-100:], "count": len(decisions)},
    }


class _Rows:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._trail = Trail()

    def add(self, event: Event) -> None:
        if (row := self._trail.add(event)) and isinstance(event, Sent):
            self.rows.append(row | {"content": readable(event)})


@view
def trail(q: Query) -> dict[str, Any]:
    """The last rows that pass the filters `type`, `role` and `text`."""
    rows = q.record.projection(_Rows).rows
    rows = rows[: bisect_left(rows, q.count, key=lambda row: row["seq"])]
    kind, role, words = q.text("type", ""), q.text("role", ""), q.text("text", "").casefold()
    passing = [
        row
        for row in rows
        if kind in ("", row["type"])
        and role in ("", row["from"], row["to"])
        and (not words or words in f"{body_text(row['content'])} {row['reasoning'] or ''}".casefold())
    ]
    shown = passing[-q.number("last", 100, low=1, high=10_000) :]
    return {
        "rows": [{**row, "html": markup.body(row["content"])} for row in shown],
        "total": len(passing),
        "types": sorted({row["type"] for row in rows}),
        "roles": list(dict.fromkeys(row[side] for row in rows for side in ("from", "to")))[:200],
    }
