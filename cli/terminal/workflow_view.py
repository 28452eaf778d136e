"""What `workflow run` shows: the script's own phases, findings and log, not a line for each of its agents."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from conjure.cli.terminal.run_view import View
from conjure.cli.terminal.view_model import ViewModel
from conjure.effects.programs.workflow import STEP
from conjure.kernel import events as ev
from conjure.projections.text import one_line
from conjure.projections.workflow import finding_text, tally

if TYPE_CHECKING:
    from rich.console import RenderableType


class WorkflowView(View):
    def line(self, session: ViewModel, event: ev.Event, *, live: bool) -> str | None:
        if isinstance(event, ev.Noted) and event.kind == STEP:
            return "\n".join(_step_lines(event.data))
        if isinstance(event, ev.Noted | ev.ToolkitListed | ev.CallFailed | ev.ApprovalRequested):
            return super().line(session, event, live=live)
        return None

    def picture(self, session: ViewModel, max_lines: int) -> "RenderableType":
        from rich.console import Group
        from rich.text import Text

        phases = [Text(line, no_wrap=True) for line in _tallies(session)[-max(1, max_lines // 3) :]]
        return Group(*phases, super().picture(session, max(2, max_lines - len(phases))))

    def closing(self, session: ViewModel, folder: Path) -> list[str]:
        return _tallies(session)[-1:]


def _tallies(session: ViewModel) -> list[str]:
    return [
        one_line(f"{title}: {tally(counts)}", 200)
        for view in session.workflows()[-1:]
        for title, counts in (*((p["title"], p) for p in view["phases"]), (view["name"], view["counts"]))
        if title
    ]


def _step_lines(step: dict[str, Any]) -> list[str]:
    lines = [f"An agent gave nothing: {step['failure']}"] if "failure" in step else []
    for entry in step["requests"]:
        if entry["op"] == "phase":
            lines.append(f"Phase: {entry['title']}")
        elif entry["op"] == "finding":
            lines.append(f"Finding: {finding_text(entry['fields'])}")
        elif entry["op"] == "log":
            lines.append(f"Log: {entry['text']}")
    return [one_line(line, 400) for line in lines]
