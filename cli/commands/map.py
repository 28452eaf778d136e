"""`conjure map`."""

import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from conjure import Runtime
from conjure.cli.common import options as o
from conjure.cli.common.launch import Flags, config_to_run, read_task, with_flags
from conjure.cli.common.output import note, say_json, warn
from conjure.cli.common.sessions import short_path
from conjure.cli.terminal import map_view
from conjure.cli.terminal.follow import stop_signals
from conjure.cli.terminal.map_follow import Ending, see_through, spent_since
from conjure.interpreters.runtime.maps.driver import Driver
from conjure.interpreters.runtime.maps.items import Source
from conjure.interpreters.runtime.maps.job import Job, job_of, read_schema, session_name, with_one_budget
from conjure.interpreters.runtime.maps.outcomes import Outcomes
from conjure.interpreters.runtime.maps.results import ResultFile
from conjure.interpreters.runtime.maps.rows import Rows, scratch_database
from conjure.interpreters.store import folders
from conjure.kernel.ids import ROOT
from conjure.kernel.models import NANO
from conjure.kernel.state import NO_ACCOUNT
from conjure.projections.summary import EXIT_CODES, summary
from conjure.projections.text import count
from conjure.support.errors import ConfigError


def map_(
    items: Annotated[
        list[str],
        typer.Argument(
            metavar="ITEMS", help="A .csv, .tsv, .json or .jsonl table, a folder, or a pattern in quotes."
        ),
    ],
    prompt: Annotated[
        str,
        typer.Option(
            "--prompt", metavar="TEXT", help="What to do, with {item} or {column}. - reads it from stdin."
        ),
    ],
    out: Annotated[
        Path, typer.Option("--out", metavar="FILE", help="The results: .csv, .tsv, .json or .jsonl.")
    ],
    schema: Annotated[
        Path | None,
        typer.Option("--schema", metavar="FILE", help="A JSON Schema. Each of its properties gets a column."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace --out even if this map did not write it.")
    ] = False,
    concurrency: Annotated[
        int | None,
        typer.Option("--concurrency", metavar="N", min=1, max=10_000, help="Rows at once. By default, 16."),
    ] = None,
    config: o.ConfigOption = None,
    session: o.NameOption = None,
    budget: o.BudgetOption = None,
    model: o.ModelOption = None,
    dry_run: o.DryRunFlag = False,
    auto_approve: o.AutoApproveFlag = False,
    store: o.StoreOption = None,
    as_json: o.JsonFlag = False,
) -> None:
    """The results come in the order of the items, with the error in each row that failed.

    Run it again, and it does only the rows that are missing or have changed. It exits with 0 only when every
    row has its answer.
    """
    if len(items) > 1:
        raise ConfigError(
            f"ITEMS is one table, folder or pattern, but there are {len(items):,}. Put quotes around a "
            "pattern, as in 'notes/*.txt'. A config goes after --config."
        )
    if not prompt.strip():
        raise ConfigError("The prompt is empty. Say what to do, as in: --prompt 'Translate: {item}'")
    flags = Flags(session=session, budget=budget, model=model, dry_run=dry_run, auto_approve=auto_approve)
    results, shape = ResultFile(out, overwrite=overwrite), read_schema(schema) if schema else None
    chosen = with_flags(with_one_budget(config_to_run(config)), flags)
    job = job_of(chosen, shape, concurrency, dry_run=dry_run)
    home = (store or chosen.store_dir).expanduser().resolve()
    name = flags.session or session_name(results.path, home)
    with scratch_database() as db:
        outcomes = Outcomes(db, home / "sessions" / name)
        if folders.existing(home, name):
            outcomes.catch_up()
        source = Source(items[0], results.path, chosen, home, outcomes.written)
        try:
            rows = Rows(db, source, read_task(prompt, chosen.runtime.limits), job)
        finally:
            for line in map_view.skipped_lines(source):
                note(line, "yellow")
        report = _run(db, rows, job, results, home / "sessions" / name, outcomes, flags)
    if as_json:
        say_json(report | {"skipped": {reason: one.count for reason, one in source.skipped.items()}})
    raise typer.Exit(EXIT_CODES[report["status"]])


def _run(
    db: sqlite3.Connection,
    rows: Rows,
    job: Job,
    results: ResultFile,
    earlier: Path,
    outcomes: Outcomes,
    flags: Flags,
) -> dict[str, Any]:
    store, name = earlier.parents[1], earlier.name
    is_known = folders.existing(store, name)
    if not flags.dry_run:
        results.check(outcomes.written)
    elif not flags.session or (is_known and not folders.read_manifest(earlier).get("dry_run")):
        name = folders.fresh_name()  # it takes what the real session has done, and leaves that alone
        outcomes = Outcomes(db, store / "sessions" / name)
    outcomes.warnings.clear()
    before, estimate = rows.counts(), rows.estimate()
    for line in map_view.plan_lines(job, before, estimate):
        note(line)
    folder = store / "sessions" / name
    with stop_signals() as stop:
        with Runtime.open(
            name, job.config, store_dir=store, dry_run=flags.dry_run, auto_approve=flags.auto_approve
        ) as rt:
            ending = see_through(rt, Driver(rt.host, job, rows, outcomes), stop)
        outcomes.catch_up()
        if flags.dry_run:  # a stand-in's answers must never pass for the results
            results = ResultFile(Path(short_path(folder / f"dry-run{Path(results.name).suffix}")))
        results.write(rows, job.spec.output_schema, folder, outcomes.written)
    report = _report(ending, name, rows, job, results)
    report["rows"]["reused"] = before.done
    report["guarded_cells"] = results.guarded_cells
    report["estimate_usd"] = [nano / NANO for nano in estimate] if job.rates else None
    with suppress(OSError):  # the terminal may have gone
        for warning in outcomes.warnings:
            warn(warning)
        if results.guarded_cells:
            cells = count(results.guarded_cells, "cell")
            advice = "For the exact text, run it again with an --out that ends in .jsonl."
            note(f"{results.name} has a ' before {cells} that a spreadsheet would run as a formula. {advice}")
        spent = spent_since(ending.state, ending.before)
        map_view.show_closing(report, rows, ending.state, folder, spent)
        if flags.dry_run:
            note("This was a dry run: the new answers are a stand-in's, and --out was not written.")
    return report


def _report(ending: Ending, name: str, rows: Rows, job: Job, results: ResultFile) -> dict[str, Any]:
    """As `run --json` has it, but the log's answers decide whether it is done."""
    counts, state = rows.counts(), ending.state
    status, reason = ending.status, ending.reason
    if counts.done == counts.total:
        status, reason = "done", None
    elif status == "done":
        status, reason = "failed", f"{counts.total - counts.done:,} of {counts.total:,} rows are missing."
    report = summary(state, name)
    report.pop("would_cost_usd", None)  # it needs every conversation, and the estimate says the same
    account = state.accounts.get(ROOT, NO_ACCOUNT)
    is_priced = account.unpriced == ending.before.unpriced
    return report | {
        "status": status,
        "reason": reason,
        "result": None,
        "agents": state.agents[ROOT].children + 1,
        "failed": counts.failed,
        "out": results.name,
        "rows": {
            "total": counts.total,
            "done": counts.done,
            "failed": counts.failed,
            "not_run": counts.not_run,
        },
        "added_cost_usd": (account.total - ending.before.total) / NANO if is_priced else None,
        "budget_usd": job.config.workflow.budget,
    }
