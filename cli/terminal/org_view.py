"""What `run` adds for an org or a routed agent: who said what to whom, the artifacts and the trail."""

from collections.abc import Iterator
from pathlib import Path

from conjure.cli.common.output import warn
from conjure.cli.common.sessions import as_argument
from conjure.cli.terminal.run_view import View
from conjure.cli.terminal.view_model import ViewModel
from conjure.effects.programs.org.chart import PREFIX
from conjure.kernel import events as ev
from conjure.kernel.ids import ROOT, USER
from conjure.kernel.state import State
from conjure.projections.org import trail_line
from conjure.projections.text import one_line
from conjure.projections.trail import trail_markdown

TRAIL = "trail.md"


class OrgRunView(View):
    """For any other run it is the plain view."""

    _is_org = False

    def opening(self, state: State, name: str) -> str:
        root = state.agents.get(ROOT)
        self._is_org = bool(root and root.profile.engine == "program" and "Submit" in root.authority.tools)
        modes = [p.profile.name for p in state.programs.values() if p.profile.name.startswith(PREFIX)]
        return " · ".join([super().opening(state, name), *(mode.removeprefix(PREFIX) for mode in modes)])

    def line(self, session: ViewModel, event: ev.Event, *, live: bool) -> str | None:
        match event:
            case _ if not self._is_org:
                return super().line(session, event, live=live)
            case ev.Sent() if session.org.started:
                return trail_line(session.org_trail[-1])
            case ev.Routed():
                return f"[{session.name_of(event.agent, 100)}] on {event.model}, {one_line(event.reason)}"
            case ev.Noted(kind="warning") if event.by == USER:
                first, _, rest = str(event.data).partition("\n")  # the rest is there to be copied
                return f"Warning: {first}\n{rest}".rstrip()
            case ev.CallFailed() if event.fault.kind == "interrupted":
                return f"[{session.name_of(event.agent, 100)}] stopped"
            case ev.Noted() | ev.ToolkitListed() | ev.CallFailed() | ev.PauseBegan() | ev.Refused():
                return super().line(session, event, live=live)
        return None

    def closing(self, session: ViewModel, folder: Path) -> Iterator[str]:
        org = session.org
        if org.artifacts:
            yield "Artifacts:"
        for artifact in org.artifacts.values():
            yield f"  {_short(folder / artifact['path'])}  ({one_line(artifact['role'])})"
        if org.started:
            try:
                (folder / TRAIL).write_text("\n".join([*trail_markdown(session.org_trail), ""]), "utf-8")
                yield f"Decision Trail: {_short(folder / TRAIL)}, or: conjure trail {as_argument(folder)}"
            except OSError as error:
                warn(f"The trail could not be written: {error}")
        if savings := org.routing.summary():
            yield savings


def _short(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
