"""A benchmark's report in words and cells, for the terminal and the page alike."""

from typing import Any

from conjure.kernel.models import to_nano
from conjure.projections.costs import cost_text
from conjure.projections.text import count

Row = dict[str, Any]
COLUMNS = ("Arm", "Passed", "Rate", "95% interval", "Cost a trial", "Tokens a trial", "Median time")


def money(usd: float | None, estimated: float = 0) -> str:
    return cost_text(to_nano(usd or 0), to_nano(estimated), usd is None)


def arm_cells(name: str, arm: Row) -> tuple[str, ...]:
    (low, high), cost, trials = arm["interval"], arm["cost_usd"], arm["trials"]
    return (
        name,
        f"{arm['passed']}/{trials}",
        f"{arm['pass_rate']:.0%}",
        f"{low:.0%} to {high:.0%}",
        money(cost and cost / trials, arm["estimated_usd"]),
        f"{arm['tokens'] / trials:,.0f}",
        f"{arm['median_seconds']:,.1f} s",
    )


def findings(report: Row) -> list[str]:
    """One for each pair of arms."""
    if report["stand_in"]:
        return ["An offline stand-in answered, so these figures say nothing about any model."]
    return [f"{_accuracy(one)} {_price(one, report['arms'])}" for one in report["differences"]]


def _accuracy(difference: Row) -> str:
    arm, against, rate = difference["arm"], difference["against"], difference["pass_rate"]
    verdict = f"{difference['better']} is better" if difference["better"] else "no clear difference"
    mean, low, high = (f"{round(100 * one):+}" for one in (rate["mean"], *rate["interval"]))
    return f"{arm} against {against}: {verdict} ({mean} points, from {low} to {high})."


def _price(difference: Row, arms: Row) -> str:
    arm, against = difference["arm"], difference["against"]
    key = "cost_usd" if difference["cost_usd"] and arms[against]["cost_usd"] else "tokens"
    if idle := [name for name in (arm, against) if not arms[name]["tokens"]]:
        return f"{' and '.join(idle)} used no model."
    low, high = difference[key]["interval"] or (0, 0)
    ratio = f"{arms[arm][key] / arms[against][key]:.2f} times"
    said = f"{arm} cost {ratio} as much" if key == "cost_usd" else f"{arm} used {ratio} as many tokens"
    return said + (", which is no clear difference." if low <= 0 <= high else ".")


def caveats(report: Row) -> list[str]:
    """What could make the figures mean less than they seem to."""
    arms, runs, found = report["arms"], report["runs"], list[str]()
    if arms and report["status"] != "done":
        counted, planned = next(iter(arms.values()))["trials"], len(report["tasks"]) * report["repeats"]
        found.append(
            f"It is unfinished. The figures are for the {counted:,} of {planned:,} tries that all arms had."
        )
    for name, arm in arms.items():
        if arm["no_result"]:
            why = next(run["why"] for run in runs if run["arm"] == name and run["status"] != "done")
            found.append(
                f"{name} gave no result in {count(arm['no_result'], 'trial')}, counted as failed: {why}"
            )
        if hedged := [
            run["reason"] for run in runs if run["arm"] == name and run["status"] == "done" and run["reason"]
        ]:
            found.append(f"{name} ended {count(len(hedged), 'trial')} with a caveat: {hedged[0]}")
    if lacking := [run["why"] for run in runs if "[Exit code 127.]" in (run["why"] or "")]:
        found.append(f"In {count(len(lacking), 'trial')}, the check did not find a program. {lacking[0]}")
    if copies := len(report["tasks"]) - len({task["key"] for task in report["tasks"]}):
        found.append(f"{count(copies, 'task')} repeated an earlier one, and counted as further tries of it.")
    return found
