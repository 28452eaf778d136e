"""A benchmark's report as one page, with no script in it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from html import escape
from math import floor, log10
from typing import Any

from conjure.projections.benchmarks import wording
from conjure.projections.text import count, one_line, plain

Row = dict[str, Any]
Link = Callable[[str], str] | None  # from a trial's session to the address of its replay
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 720, 360, 56, 130, 16, 48
LINE = 14
MOST_TASKS = 2000


def page(report: Row, head: str, link: Link, hint: str = "") -> str:
    """`head` is the markup that gives it its style."""
    arms, title = report["arms"], f"Benchmark {report['benchmark']}"
    about = f"{count(len(report['tasks']), 'task')}, {count(report['repeats'], 'trial')} of each for an arm."
    remarks = [*filter(None, [report["reason"]]), *wording.caveats(report)]
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{_text(title)}</title>',
        f'<meta name="viewport" content="width=device-width">{head}<h1>{_text(title)}</h1><p>{about}</p>',
        *(f'<p class="finding">{_text(line)}</p>' for line in wording.findings(report)),
        *(f'<p class="caveat">{_text(one_line(line, 400))}</p>' for line in remarks),
        _plot(arms) if arms else "",
        _table(wording.COLUMNS, (map(_text, wording.arm_cells(*one)) for one in arms.items())),
        f"<h2>Trials</h2><p>{_text(hint)}</p>",
        _trials(report, link),
    ]
    return "\n".join(parts)


def _text(text: str) -> str:
    return escape(plain(text))


def _table(header: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    """The cells are markup."""
    body = "\n".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><tr>{''.join(f'<th>{_text(name)}</th>' for name in header)}</tr>\n{body}</table>"


def _trials(report: Row, link: Link) -> str:
    cells: dict[tuple[int, str], list[str]] = {}
    for run in report["runs"]:
        cells.setdefault((run["task"], run["arm"]), []).append(_trial(run, link))
    names = list(dict.fromkeys([*report["arms"], *(run["arm"] for run in report["runs"])]))
    rows = (
        [
            f"{number}. {_text(one_line(task['text'], 200))}",
            *("".join(cells.get((number, n), ())) for n in names),
        ]
        for number, task in enumerate(report["tasks"][:MOST_TASKS], 1)
    )
    more = f"<p>These are the first {MOST_TASKS:,} tasks.</p>" * (len(report["tasks"]) > MOST_TASKS)
    return _table(["Task", *names], rows).replace("<table>", '<table class="trials">', 1) + more


def _trial(run: Row, link: Link) -> str:
    word, name = "passed" if run["passed"] else "failed", run["session"]
    label = f'<a href="{escape(link(name))}" target="_blank">{word}</a>' if link else word
    cost = wording.money(run["cost_usd"], run["estimated_usd"])
    details = (
        one_line(run["why"] or "", 1000),
        f"Result: {one_line(run['result'], 1000)}",
        f"{cost}, {run['tokens']['total']:,} tokens, {run['seconds']:,.1f} s",
        f"Session: {name}",
    )
    body = "".join(f"<p>{_text(line)}</p>" for line in details if line)
    return f'<details><summary class="{word}">{label}</summary>{body}</details>'


def _plot(arms: Row) -> str:
    """Against tokens, where a price is unknown or nothing cost anything."""
    costs = [arm["cost_usd"] for arm in arms.values()]
    key = "cost_usd" if None not in costs and any(costs) else "tokens"
    spent = {name: arm[key] / arm["trials"] for name, arm in arms.items()}
    step = _tick_step(max(spent.values()) or 1)
    ticks = [n * step for n in range(int(max(spent.values()) / step) + 2)]

    def x(value: float) -> float:
        return round(LEFT + value / ticks[-1] * (WIDTH - LEFT - RIGHT), 1)

    def y(rate: float) -> float:
        return round(HEIGHT - BOTTOM - rate * (HEIGHT - BOTTOM - TOP), 1)

    def marks() -> Iterator[str]:
        for rate in (0, 0.25, 0.5, 0.75, 1):
            yield f'<path class="grid" d="M{LEFT} {y(rate)}H{x(ticks[-1])}"/>'
            yield f'<text x="{LEFT - 8}" y="{y(rate) + 4}" text-anchor="end">{rate:.0%}</text>'
        for tick in ticks:
            said = wording.money(tick) if key == "cost_usd" else f"{tick:,.0f}"
            yield f'<text x="{x(tick)}" y="{y(0) + 18}" text-anchor="middle">{_text(said)}</text>'
        yield f'<text x="{x(ticks[-1] / 2)}" y="{HEIGHT - 6}" text-anchor="middle">{axis}</text>'
        labels: list[tuple[float, float]] = []
        for name, arm in sorted(arms.items(), key=lambda pair: -pair[1]["pass_rate"]):
            across, up, (low, high) = x(spent[name]), y(arm["pass_rate"]), arm["interval"]
            level = max([up + 4, *(at + LINE for left, at in labels if abs(left - across) < RIGHT)])
            labels.append((across, level))
            yield f'<g class="arm"><path d="M{across} {y(low)}V{y(high)}"/>'
            yield f'<circle cx="{across}" cy="{up}" r="5"/>'
            yield f'<text x="{across + 9}" y="{level}">{_text(one_line(name, 24))}</text></g>'

    axis = f"{'Cost' if key == 'cost_usd' else 'Tokens'} a trial"
    label = f"Pass rate, with its 95% interval, against {axis.lower()}"
    frame = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{label}">'
    return f"<h2>{label}</h2>{frame}{''.join(marks())}</svg>"


def _tick_step(most: float) -> float:
    unit = 10.0 ** floor(log10(most / 5))
    return next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 5 >= most)
