"""The Run view: totals, cost over time, the manifest, the audit, export and the store's other sessions."""

import io
import shlex
import tempfile
from bisect import bisect_left
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote

from starlette.responses import Response, StreamingResponse

from conjure.cli.server.address import read_address
from conjure.cli.server.web import markup
from conjure.cli.server.web.paging import ROWS, paged
from conjure.cli.server.web.query import Query, quick_view, view
from conjure.cli.server.web.views import costs, summary
from conjure.interpreters.archive.opening import about_export
from conjure.interpreters.store.folders import read_manifest
from conjure.interpreters.store.locations import extents, shown
from conjure.kernel import events as ev
from conjure.kernel.models import NANO
from conjure.projections import audit as audits
from conjure.projections.costs import heaviest
from conjure.projections.readme import omissions
from conjure.support.errors import ConfigError, ConjureError

Json = dict[str, Any]

CURVE_POINTS = 300


class _Spending:
    def __init__(self) -> None:
        self.seqs: list[int] = []
        self.totals = [0]

    def add(self, event: ev.Event) -> None:
        if isinstance(event, ev.CallFinished | ev.CallFailed) and event.charge:
            self.seqs.append(event.seq)
            self.totals.append(self.totals[-1] + event.charge)


@view
def run(q: Query) -> Json:
    report, spending, totals = costs(q), q.record.projection(_Spending), summary(q)
    charges = bisect_left(spending.seqs, q.count)
    sample = range(charges - 1, -1, -(charges // CURVE_POINTS + 1))[::-1]
    return {
        "total": report["total"],
        "by_model": report["by_model"],
        "by_phase": report["by_phase"][:ROWS],
        "by_agent": heaviest(report["by_agent"])[:10],
        "curve": [[q.history.active[spending.seqs[n]], spending.totals[n + 1] / NANO] for n in sample],
        "result": None if totals["result"] is None else markup.body(totals["result"]),
        "began": q.history.events[0].ts,
    }


@view
def spending(q: Query) -> Json:
    """Costs `by` agent, model or phase, the heaviest first."""
    if (by := q.text("by")) not in ("agent", "model", "phase"):
        raise ConfigError("'by' must be agent, model or phase.")
    rows = heaviest(q.record.remember("costs", q.count, lambda: costs(q))[f"by_{by}"])
    return paged(q, rows, lambda row: f"{row[by] or ''} {row.get('label') or ''}")


@quick_view
def left_out(q: Query) -> Json:
    """What this export lacks, or with `saved`, the last one that this server made."""
    about = q.record.last_export if q.flag("saved") else about_export(q.server.session_dir)
    return paged(q, omissions(about), lambda row: f"{row['path']} {row['reason']}")


@quick_view
def manifest(q: Query) -> Json:
    try:
        found = read_manifest(q.server.session_dir)
    except ConjureError as error:
        return {"versions": {}, "config": markup.code(str(error))}
    versions, config = found.get("versions"), found.get("config")
    return {
        "versions": versions if isinstance(versions, dict) else {},
        "config": config and q.record.remember("config", config, lambda: markup.code(_yaml(config), "yaml")),
    }


@quick_view
def sessions(q: Query) -> Json:
    found = extents(q.store) if q.store else {}
    others, is_usual = (
        [path for path in found if path.name != q.server.name],
        q.reference == shlex.quote(q.server.name),
    )
    where = f" --store {shlex.quote(shown(q.store))}" if q.store and not is_usual else ""

    def row(folder: Path) -> Json:
        live = read_address(folder) is not None
        command = (
            f"conjure web {'--attach --session' if live else '--replay'} {shlex.quote(folder.name)}{where}"
        )
        return {"name": folder.name, "live": live, "written": found[folder].written, "command": command}

    return paged(q, others, lambda folder: folder.name, row)


@view
def audit(q: Query) -> Callable[[], Json]:
    events, damage = q.history.events[: q.count], q.record.damage

    def check() -> Json:
        report = audits.audit(events)
        sections = [
            {"title": title, "count": report["counts"][name], "entries": report[name]}
            for name, title in audits.SECTIONS.items()
        ]
        return {
            "ok": report["ok"] and not damage,
            "damage": damage,
            "at": len(events) - 1,
            "sections": sections,
        }

    return check


@quick_view
def export(q: Query) -> Callable[[], Response]:
    def pack() -> Response:
        from conjure.interpreters.archive.export import export_session

        with tempfile.TemporaryDirectory(prefix="conjure-export-") as folder:
            archive = Path(folder) / f"{q.server.name}.tar.gz"
            q.record.last_export = export_session(q.server.session_dir, archive, archive=True)["archive"]
            headers = {
                "Content-Disposition": f"attachment; filename*=utf-8''{quote(archive.name)}",
                "Content-Length": str(archive.stat().st_size),
            }
            # The open file outlives its folder, so nothing is left behind however the download ends.
            return StreamingResponse(_chunks(archive.open("rb")), 200, headers, "application/gzip")

    return pack


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while chunk := file.read(1 << 18):
            yield chunk


def _yaml(value: Any) -> str:
    from ruamel.yaml import YAML

    yaml, text = YAML(), io.StringIO()
    yaml.dump({key: part for key, part in value.items() if part} if isinstance(value, dict) else value, text)
    return text.getvalue()
