"""From a benchmark's trials to each arm's figures and the differences between them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from statistics import fmean, median
from typing import Any

from conjure.projections.benchmarks import intervals

Row = dict[str, Any]
ByTask = Mapping[str, Sequence[Row]]  # one arm's trials


def report_of(facts: Row) -> Row:
    """A task's try counts only once every arm has had it, so that all are measured on the same."""
    names, runs = facts["arms"], facts["runs"]
    finished = Counter((run["task"], run["repeat"]) for run in runs)
    by_arm: dict[str, dict[str, list[Row]]] = {name: defaultdict(list) for name in names}
    for run in runs:
        if finished[run["task"], run["repeat"]] == len(names):
            by_arm[run["arm"]][facts["tasks"][run["task"] - 1]["key"]].append(run)
    arms = {name: _arm(by_task) for name, by_task in by_arm.items() if by_task}
    pairs = list(combinations(arms, 2))
    stand_in = facts["dry_run"] or any(run["stand_in"] for run in runs)
    costs: list[Any] = [arms.get(name, {}).get("cost_usd") for name in ("strong", "routed")]
    return facts | {
        "arms": arms,
        "differences": [_difference(by_arm, later, earlier, len(pairs)) for earlier, later in pairs],
        "stand_in": stand_in,
        "saved_usd": None if stand_in or None in costs else round(costs[0] - costs[1], 9),
    }


def _means(by_task: ByTask, value: Callable[[Row], float]) -> list[float]:
    return [fmean(map(value, by_task[key])) for key in sorted(by_task)]


def _total(runs: Sequence[Row], key: str) -> float | None:
    amounts = [run.get(key) for run in runs]
    return None if None in amounts else round(sum(filter(None, amounts)), 9)


def _arm(by_task: ByTask) -> Row:
    runs, rates = (
        [run for some in by_task.values() for run in some],
        _means(by_task, lambda run: run["passed"]),
    )
    return {
        "passed": sum(run["passed"] for run in runs),
        "trials": len(runs),
        "tasks": len(by_task),
        "pass_rate": fmean(rates),
        "interval": intervals.pass_rate_interval(rates, len(runs)),
        "no_result": sum(run["status"] != "done" for run in runs),
        "cost_usd": _total(runs, "cost_usd"),
        "estimated_usd": _total(runs, "estimated_usd"),
        "would_cost_usd": _total(runs, "would_cost_usd"),
        "tokens": sum(run["tokens"]["total"] for run in runs),
        "median_seconds": median(run["seconds"] for run in runs),
    }


def _difference(by_arm: Mapping[str, ByTask], arm: str, against: str, comparisons: int) -> Row:
    """Task by task, so that what makes a task hard cancels out."""

    def gaps(value: Callable[[Row], float]) -> list[float]:
        return [
            a - b for a, b in zip(_means(by_arm[arm], value), _means(by_arm[against], value), strict=True)
        ]

    def spent(value: Callable[[Row], float]) -> Row:
        return {"mean": fmean(found := gaps(value)), "interval": intervals.mean_interval(found, comparisons)}

    rates = gaps(lambda run: run["passed"])
    low, high = intervals.rate_difference_interval(rates, comparisons)
    runs = (run for name in (arm, against) for some in by_arm[name].values() for run in some)
    return {
        "arm": arm,
        "against": against,
        "pass_rate": {"mean": fmean(rates), "interval": (low, high)},
        "better": arm if low > 0 else against if high < 0 else None,
        "wins": sum(gap > 0 for gap in rates),
        "losses": sum(gap < 0 for gap in rates),
        "cost_usd": None
        if any(run["cost_usd"] is None for run in runs)
        else spent(lambda run: run["cost_usd"]),
        "tokens": spent(lambda run: run["tokens"]["total"]),
        "seconds": spent(lambda run: run["seconds"]),
    }


def below(report: Row, threshold: float) -> list[str]:
    return [name for name, arm in report["arms"].items() if round(arm["pass_rate"], 12) < threshold]
