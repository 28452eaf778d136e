"""`conjure benchmark`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from conjure.cli.common import options as o
from conjure.cli.common.launch import Flags, runnable_config, with_flags
from conjure.cli.common.output import note, say, say_json, say_table
from conjure.cli.common.sessions import records_in
from conjure.interpreters.config.secrets import load_env
from conjure.interpreters.orgs.benchmark import Benchmark, read_tasks
from conjure.kernel.models import to_nano
from conjure.projections.costs import cost_text
from conjure.projections.text import count


def benchmark(
    tasks: Annotated[
        Path,
        typer.Argument(metavar="TASKS", help="A list of {task, expect, judge}: YAML, JSON or JSON Lines."),
    ],
    path: o.ConfigArg = None,
    budget: o.BudgetOption = None,
    auto_approve: o.AutoApproveFlag = False,
    store: o.StoreOption = None,
    as_json: o.JsonFlag = False,
) -> None:
    """Each task runs three times, and its tools fire each time. The budget covers all the runs together."""
    todo = read_tasks(tasks)
    config = with_flags(runnable_config(path), Flags(budget=budget))
    bench = Benchmark(config, load_env(), records_in(store) if store else config.store_dir, auto_approve)
    note(f"{count(len(todo), 'task')} on three arms" + (f", within ${bench.left:g}." if bench.left else "."))
    report = bench.run(
        todo, lambda run: note(f"Task {run['task']}, {run['arm']}: {run['status']}, {_cost(run)}")
    )
    if as_json:
        return say_json(report)
    rows = (
        (arm, f"{r['passed']}/{r['tasks']}", _cost(r), f"{r['tokens']:,}")
        for arm, r in report["arms"].items()
    )
    say_table(("Arm", "Passed", "Cost", "Tokens"), rows)
    if report["stand_in"]:
        say("An offline stand-in answered, so these figures say nothing about any model.")
    elif (saved := report["saved_usd"]) is not None:
        amount = _cost({"cost_usd": abs(saved)})
        say(f"On these tasks, routed cost {amount} {'less' if saved >= 0 else 'more'} than strong alone.")
    return note(f"Judging cost {_cost({'cost_usd': report['judging_usd']})}. Logs: --store {report['store']}")


def _cost(row: dict[str, Any]) -> str:
    usd = row["cost_usd"]
    return cost_text(to_nano(usd or 0), to_nano(row.get("estimated_usd", 0)), usd is None)
