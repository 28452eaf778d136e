"""`conjure benchmark`."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from math import isfinite
from pathlib import Path
from typing import Annotated, Any

import typer
from attrs import evolve

from conjure.cli.commands.benchmark_arms import home_config, read_arms, under_one_budget
from conjure.cli.common import options as o
from conjure.cli.common.launch import Flags
from conjure.cli.common.output import fail, note, say, say_json, say_table, warn
from conjure.cli.common.sessions import records_in, short_path
from conjure.cli.terminal.follow import stop_signals
from conjure.interpreters.benchmarks import folder, planning
from conjure.interpreters.benchmarks.arms import Arm, on_model, strong_model
from conjure.interpreters.benchmarks.planning import Design
from conjure.interpreters.benchmarks.running import Benchmark
from conjure.interpreters.benchmarks.tasks import Task, read_tasks
from conjure.interpreters.config.detect import NO_MODEL
from conjure.interpreters.config.model import Config
from conjure.interpreters.config.secrets import load_env
from conjure.interpreters.runtime.overrides import parse_budget
from conjure.interpreters.tools.toolbox import Toolbox
from conjure.kernel.models import dollars, to_nano
from conjure.projections.benchmarks import wording
from conjure.projections.benchmarks.page import page
from conjure.projections.benchmarks.report import below, report_of
from conjure.projections.summary import EXIT_CODES
from conjure.projections.text import count, one_line
from conjure.support.errors import ConfigError

Row = dict[str, Any]


def benchmark(
    tasks: Annotated[
        Path, typer.Argument(metavar="TASKS", help="Tasks and their checks: YAML, JSON, JSON Lines or CSV.")
    ],
    path: Annotated[
        list[Path] | None,
        typer.Argument(metavar="ARMS", help="Configs, scripts or module:function. By default, conjure.yaml."),
    ] = None,
    repeats: Annotated[int, typer.Option(metavar="N", min=1, max=1000, help="Trials of each task.")] = 1,
    models: Annotated[
        list[str] | None, typer.Option("--model", metavar="ID", help="Repeat it to run each arm on each.")
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(
            "--config", metavar="CONFIG", help="For scripts and checks. By default, the first arm's."
        ),
    ] = None,
    judge: Annotated[
        str | None, typer.Option(metavar="ID", help="By default, that config's strong model.")
    ] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="USD", help="The most for all trials and judging together, or none.")
    ] = None,
    trial_budget: Annotated[
        str | None, typer.Option(metavar="USD", help="A trial that cannot finish within this has failed.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", min=0.001, help="A trial that takes longer has failed.")
    ] = None,
    concurrency: Annotated[int, typer.Option(metavar="N", min=1, max=64, help="Trials at once.")] = 1,
    threshold: Annotated[
        float | None,
        typer.Option(metavar="RATE", min=0, max=1, help="Exit with 1 if an arm's pass rate is below this."),
    ] = None,
    score: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Check a benchmark's recorded trials against TASKS, and run none."),
    ] = None,
    session: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A name for the benchmark. An existing one is continued."),
    ] = None,
    dry_run: o.DryRunFlag = False,
    auto_approve: o.AutoApproveFlag = False,
    store: o.StoreOption = None,
    as_json: o.JsonFlag = False,
) -> None:
    """Every arm gets every task, and its tools fire each time. One config with `routing` gives three arms:
    cheap, strong and routed.

    After a stop, the same command goes on where it was.
    """
    if any(number is not None and not isfinite(number) for number in (threshold, timeout)):
        raise ConfigError("--threshold and --timeout each take a number.")
    todo, env, home = read_tasks(tasks), load_env(), home_config(path or (), config)
    root = records_in(store) if store else home.store_dir
    if recorded := score and folder.find(score, root):
        if path or models or session or dry_run or trial_budget or timeout or repeats > 1:
            raise ConfigError(
                "--score takes the arms and their trials as they were recorded. Give only TASKS."
            )
        plan = folder.read_plan(recorded)
        if not config and plan.config and (recorded / plan.config).is_file():
            home = home_config((), (recorded / plan.config).resolve())
        dry_run = plan.dry_run
    arms = [] if recorded else read_arms(path or (), home, models or (), env)
    flags, each = Flags(budget=budget, dry_run=dry_run), parse_budget(trial_budget or "none")
    if each is not None:  # it fails for a model with no price
        under_one_budget([arm.config for arm in arms], evolve(flags, budget=trial_budget), env)
    judging = [_judge_config(home, judge, arms, env, dry_run)] if any(task.criteria for task in todo) else []
    configs, total = under_one_budget([*(arm.config for arm in arms), *judging], flags, env)
    _check_shell(todo, home, env, dry_run)
    design = Design(
        tasks_file=tasks,
        tasks=todo,
        arms=[evolve(arm, config=ready) for arm, ready in zip(arms, configs, strict=False)],
        config=configs[-1] if judging else home,
        store=root,
        repeats=repeats,
        budget=None if total is None else to_nano(total),
        trial_budget=None if each is None else to_nano(each),
        timeout_s=timeout,
        concurrency=concurrency,
        dry_run=dry_run,
        auto_approve=auto_approve,
    )
    with planning.recorded(recorded) if recorded else planning.prepared(design, session, env) as place:
        report = _run(design, place)
    advice = (
        "To run them, give the arms, and in place of --score:" if recorded else "To go on, repeat it, or add"
    )
    raise typer.Exit(_conclude(report, place.folder, None if dry_run else threshold, advice, as_json=as_json))


def _judge_config(
    home: Config, name: str | None, arms: Sequence[Arm], env: Mapping[str, str], dry_run: bool
) -> Config:
    own = (strong_model(config, env) for config in (home, *(arm.config for arm in arms)))
    if (name := name or next(filter(None, own), None)) is None:
        if dry_run:
            return home
        raise ConfigError(f"Some tasks need a judge. {NO_MODEL}")
    try:
        return on_model(home, name, env)
    except ConfigError as error:
        raise ConfigError(str(error).replace("--model", "--judge")) from None


def _check_shell(tasks: Sequence[Task], config: Config, env: Mapping[str, str], dry_run: bool) -> None:
    is_needed = any(task.command for task in tasks) and not (dry_run or config.runtime.unconfined_shell)
    if is_needed and not Toolbox(None, env, store_dir=None).shell_confined():
        raise ConfigError(
            "A task's command would run what agents wrote, and cannot be confined here. Install bubblewrap, "
            "or in a container that you can throw away, set `runtime: {unconfined_shell: true}`."
        )


def _run(design: Design, place: planning.Place) -> Row:
    def progress(run: Row, over: int) -> None:
        which = f"Task {run['task']}" + f", try {run['repeat']}" * (plan.repeats > 1)
        how = "passed" if run["passed"] else "failed"
        spent = f"{wording.money(run['cost_usd'], run['estimated_usd'])}, {run['seconds']:,.1f} s"
        line = f"[{over}/{len(bench.trials)}] {which}, {run['arm']}: {how} ({spent})."
        with suppress(OSError):  # the terminal may have gone
            note(f"{line} {one_line(run['why'])}" if run["why"] else line)

    with stop_signals() as stop:
        bench, plan = Benchmark(design, place, lambda: stop.asked), place.plan
        within = "" if design.budget is None else f", within {dollars(design.budget)}"
        size = f"{count(len(design.tasks), 'task')} on {', '.join(plan.arms)}"
        note(f"Benchmark {place.folder.name}: {size}, in {count(len(bench.trials), 'trial')}{within}.")
        for notice in place.notices:
            warn(notice)
        report = report_of(bench.run(progress))
    style = (files("conjure.cli.assets") / "static/benchmark.css").read_text("utf-8")
    hint = f"To open each trial's replay from here: {_web_command(place.folder)}"
    folder.write_report(place.folder, report, page(report, f"<style>{style}</style>", None, hint))
    return report


def _web_command(path: Path) -> str:
    return f"conjure web --replay {shlex.quote(short_path(path))}"


def _conclude(report: Row, path: Path, threshold: float | None, advice: str, *, as_json: bool) -> int:
    """Returns the exit code."""
    missed = [] if threshold is None else below(report, threshold)
    if as_json:
        say_json(report | {"threshold": threshold, "below_threshold": missed})
    elif report["arms"]:
        say_table(wording.COLUMNS, (wording.arm_cells(*one) for one in report["arms"].items()))
        say("\n".join(["", *wording.findings(report)]))
    for caveat in wording.caveats(report):
        warn(one_line(caveat, 400))
    if report["dry_run"]:
        for name, arm in report["arms"].items():
            cost = wording.money(arm["would_cost_usd"])
            note(f"With the stand-in's short answers, {name} would cost {cost}.")
    elif report["judging_usd"] != 0:
        note(f"Judging cost {wording.money(report['judging_usd'])}, which is charged to no arm.")
    note(f"The plot, and each trial's replay: {_web_command(path)}")
    if report["status"] != "done":
        fail(f"{report['reason']}\n{advice} --session {shlex.quote(path.name)}")
        return EXIT_CODES[report["status"]]
    if missed:
        fail(f"Below the threshold of {threshold:g}: {', '.join(missed)}.")
    return 1 if missed else 0
