"""The tree of agents as the terminal shows it, live or after the fact."""

from typing import TYPE_CHECKING, Any

from conjure.kernel.draft import Draft
from conjure.kernel.ids import ROOT
from conjure.kernel.models import dollars, to_nano
from conjure.kernel.state import State
from conjure.projections.text import one_line
from conjure.projections.tree import outline

if TYPE_CHECKING:
    from rich.text import Text

STATUS_STYLES = {
    "working": "cyan",
    "waiting": "blue",
    "asking": "bold yellow",
    "paused": "yellow",
    "suspended": "yellow",
    "failed": "red",
    "idle": "green",
    "ended": "dim",
}


def render_tree(state: State | Draft, *, max_lines: int | None = 30, top: str = ROOT) -> "Text":
    """One line an agent, cut to the console's width. Those that do not fit are counted by status."""
    from rich.cells import cell_len, set_cell_size
    from rich.text import Text

    lines = outline(state, max_lines, top)
    rows = [line for line in lines if "hidden" not in line]
    names = max((cell_len(row["guide"] + _name(row)) for row in rows), default=0)
    statuses = max((len(row["status"]) for row in rows), default=0)
    costs = max((len(_cost(row)) for row in rows), default=0)
    models = max((cell_len(_model(row)) for row in rows), default=0)
    drawn = []
    for line in lines:
        text = Text.assemble((line["guide"], "dim"))
        if counts := line.get("hidden"):
            parts = ", ".join(f"{number:,} {status}" for status, number in counts.items())
            text.append(f"{sum(counts.values()):,} more: {parts}", "dim")
        else:
            text.append(_name(line), "dim" if line["status"] == "ended" else "bold")
            text.append(" " * (names - text.cell_len + 2))
            text.append(line["status"].ljust(statuses + 2), STATUS_STYLES[line["status"]])
            text.append(_cost(line).ljust(costs + 2) if costs else "")
            text.append(set_cell_size(_model(line), models + 2), "dim")
            text.append(line["activity"] or one_line(line["role"], 60), "" if line["activity"] else "dim")
        drawn.append(text)
    return Text("\n", no_wrap=True, overflow="ellipsis").join(drawn)


def _name(row: dict[str, Any]) -> str:
    return f"{row['address']} {one_line(row['label'], 30)}" if row["label"] else str(row["address"])


def _model(row: dict[str, Any]) -> str:
    return one_line(row["model"] or row["engine"], 40)


def _cost(row: dict[str, Any]) -> str:
    if row["budget_usd"] is not None:
        return f"{row['cost']} of {dollars(to_nano(row['budget_usd']))}"
    return "" if row["cost_usd"] == 0 and not row["model"] else str(row["cost"])
