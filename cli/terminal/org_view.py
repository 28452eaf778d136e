"""What `run` adds for an org or a routed agent: who said what to whom, the artifacts and the trail."""

from pathlib import Path
from typing import Any

from conjure.cli.common.output import note, warn
from conjure.cli.common.sessions import as_argument
from conjure.cli.terminal.run_view import View
from conjure.effects.programs.org.chart import PREFIX
from conjure.interpreters.store.reader import JournalReader
from conjure.kernel import events as ev
from conjure.kernel.errors import JournalError
from conjure.kernel.ids import ROOT
from conjure.kernel.state import State
from conjure.projections.org import OrgView, trail_line
from conjure.projections.text import one_line
from conjure.projections.trail import Trail, trail_markdown

TRAIL = "trail.md"


def _is_org(state: State) -> bool:
    root = state.agents.get(ROOT)
    return root is not None and root.profile.engine == "program" and "Submit" in root.authority.tools


class OrgRunView(View):
    """For any other run it is the plain view."""

    def __init__(self) -> None:
        self._org, self._trail, self._names = False, Trail(), dict[str, str]()

    def opening(self, state: State, name: str) -> str:
        self._org = _is_org(state)
        for agent in state.agents.values():
            self._learn(agent.profile)
        modes = [p.profile.name for p in state.programs.values() if p.profile.name.startswith(PREFIX)]
        return " · ".join([super().opening(state, name), *(mode.removeprefix(PREFIX) for mode in modes)])

    def _learn(self, born: ev.Spawned) -> None:
        self._trail.add(born)
        self._names[born.agent] = one_line(born.label or born.agent)

    def line(self, event: ev.Event, *, live: bool) -> str | None:
        if not self._org:
            return super().line(event, live=live)
        if isinstance(event, ev.Spawned):
            self._learn(event)
        elif row := self._trail.add(event):
            return trail_line(row)
        elif isinstance(event, ev.Routed):
            return f"[{self._names[event.agent]}] on {event.model}, {one_line(event.reason)}"
        elif isinstance(event, ev.Noted) and event.kind == "warning" and event.by == "@user":
            first, _, rest = str(event.data).partition("\n")  # the rest is there to be copied
            return f"Warning: {first}\n{rest}".rstrip()
        elif isinstance(event, ev.CallFailed) and event.fault.kind == "interrupted":
            return f"[{self._names[event.agent]}] stopped"
        elif isinstance(event, ev.Noted | ev.ToolkitListed | ev.CallFailed | ev.PauseBegan | ev.Refused):
            return super().line(event, live=live)
        return None

    def closing(self, state: State, report: dict[str, Any], folder: Path) -> None:
        if _is_org(state) or any(agent.profile.routing for agent in state.agents.values()):
            try:
                _show_ending(folder)
            except (OSError, JournalError) as error:
                warn(f"The trail could not be written: {error}")
        super().closing(state, report, folder)


def _short(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _show_ending(folder: Path) -> None:
    view = OrgView()
    rows = [row for event in JournalReader(folder).events() if (row := view.add(event))]
    if view.artifacts:
        note("Artifacts:")
    for artifact in view.artifacts.values():
        note(f"  {_short(folder / artifact['path'])}  ({one_line(artifact['role'])})")
    if view.started:
        (folder / TRAIL).write_text("\n".join([*trail_markdown(rows), ""]), "utf-8")
        note(f"Decision Trail: {_short(folder / TRAIL)}, or: conjure trail {as_argument(folder)}")
    if savings := view.routing.summary():
        note(savings)
