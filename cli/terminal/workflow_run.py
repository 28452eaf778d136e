"""A workflow in the foreground: the session that it runs in, and what the user sees."""

import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from attrs import evolve

from conjure.cli.common.launch import DEFAULT_BUDGET_USD, Flags, config_to_run, with_flags
from conjure.cli.common.output import note
from conjure.cli.common.sessions import find_config
from conjure.cli.terminal.confirmation import confirm_wider
from conjure.cli.terminal.follow import follow
from conjure.cli.terminal.run_view import View
from conjure.effects.programs.workflow import STEP
from conjure.effects.programs.workflow_requests import Script
from conjure.interpreters.config.model import Config
from conjure.interpreters.runtime import overrides
from conjure.interpreters.runtime.workflows import resume_workflow, start_workflow
from conjure.interpreters.store.disk import JOURNAL
from conjure.interpreters.store.folders import read_manifest
from conjure.interpreters.store.reader import JournalReader
from conjure.kernel import commands as cmd
from conjure.kernel import events as ev
from conjure.kernel.draft import Draft
from conjure.kernel.errors import ConfigError
from conjure.kernel.ids import ROOT, USER
from conjure.kernel.state import State
from conjure.projections.text import one_line
from conjure.projections.workflow import Workflows, finding_text, tally

if TYPE_CHECKING:
    from rich.console import RenderableType


def run_workflow(script: Script, path: Path | None, flags: Flags, *, as_json: bool) -> NoReturn:
    config = evolve(config_to_run(path), root=None, org=None)
    journal = (flags.store or config.store_dir).expanduser() / "sessions" / (flags.session or "") / JOURNAL
    if flags.session and journal.is_file() and (d := JournalReader(journal.parent).fold()).seq:
        _again(journal.parent.resolve(), d, script, config if path else None, flags, as_json=as_json)
    if config.llms or config.engines or flags.model or flags.dry_run:
        config = with_flags(config, flags)
    # With no model, a script runs until it asks for an agent. It gets a budget, as a key may follow.
    elif flags.budget is not None:
        config = overrides.with_budget(config, overrides.parse_budget(flags.budget))
    elif config.workflow.budget is None and not config.budget_lifted:
        config = overrides.with_budget(config, DEFAULT_BUDGET_USD)
    options = {"store_dir": flags.store, "session_id": flags.session, "dry_run": flags.dry_run}
    follow(
        lambda: start_workflow(config, script, auto_approve=flags.auto_approve, **options),
        as_json=as_json,
        view=WorkflowView(),
    )


def _again(
    folder: Path, d: Draft, script: Script, config: Config | None, flags: Flags, *, as_json: bool
) -> NoReturn:
    """Without flags the session keeps its own models, since another model would change every call's key."""
    manifest = read_manifest(folder)
    if manifest.get("dry_run", False) != flags.dry_run:
        kind = "a real run" if flags.dry_run else "a dry run"
        raise ConfigError(f"{folder.name} is {kind}, and stays one. Give --session another name.")
    if not (config or d.settings.models):  # it began before there was a key
        config = find_config(None)
    options = {"config": config, "model": None if flags.dry_run else flags.model, "confirm": confirm_wider}
    first = [] if flags.budget is None else [cmd.SetBudget(USER, ROOT, overrides.parse_budget(flags.budget))]
    follow(
        lambda: resume_workflow(folder, script, first=first, auto_approve=flags.auto_approve, **options),
        as_json=as_json,
        view=WorkflowView(folder),
        after=d.seq,
    )


class WorkflowView(View):
    """The script's own phases, findings and log, in place of a line for each of its many agents."""

    def __init__(self, earlier: Path | None = None) -> None:
        self._workflows = Workflows(JournalReader(earlier).events() if earlier else ())
        self._lock = threading.Lock()

    def line(self, event: ev.Event, *, live: bool) -> str | None:
        with self._lock:
            self._workflows.feed((event,))
        if isinstance(event, ev.Noted) and event.kind == STEP:
            return "\n".join(_step_lines(event.data))
        if isinstance(event, ev.Noted | ev.ToolkitListed | ev.CallFailed | ev.ApprovalRequested):
            return super().line(event, live=live)
        return None

    def picture(self, state: State, max_lines: int) -> "RenderableType":
        from rich.console import Group
        from rich.text import Text

        phases = [Text(line, no_wrap=True) for line in self._tallies()[-max(1, max_lines // 3) :]]
        return Group(*phases, super().picture(state, max(2, max_lines - len(phases))))

    def closing(self, state: State, report: dict[str, Any], folder: Path) -> None:
        for line in self._tallies()[-1:]:
            note(line)
        super().closing(state, report, folder)

    def _tallies(self) -> list[str]:
        with self._lock:
            views = self._workflows.view()
        return [
            one_line(f"{title}: {tally(counts)}", 200)
            for view in views[-1:]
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
