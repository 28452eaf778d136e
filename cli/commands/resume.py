"""`conjure resume` and `conjure fork`: taking a session on, perhaps with something changed."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from attrs import frozen

from conjure import Runtime
from conjure.cli.common import options as o
from conjure.cli.common.launch import give_task, message, read_files, read_task
from conjure.cli.common.output import note, say_json
from conjure.cli.common.reading import Log
from conjure.cli.common.sessions import as_argument, resolve_session, store_dir
from conjure.cli.server import steering
from conjure.cli.server.client import Client
from conjure.cli.server.daemon import find
from conjure.cli.terminal.confirmation import confirm_wider
from conjure.cli.terminal.follow import conclude, follow
from conjure.cli.terminal.org_view import OrgRunView, out_folder
from conjure.cli.terminal.run_view import View, next_steps, run_again
from conjure.cli.terminal.view_model import ViewModel
from conjure.cli.terminal.workflow_view import WorkflowView
from conjure.interpreters.config.load import load_config
from conjure.interpreters.config.workflow_root import is_workflow
from conjure.interpreters.records import fork as forking
from conjure.interpreters.records.transfer import delete_session
from conjure.interpreters.runtime import overrides
from conjure.interpreters.runtime.maps.job import PROGRAM
from conjure.interpreters.runtime.resuming import stored_config
from conjure.interpreters.runtime.steering import is_served, steer
from conjure.interpreters.store.folders import continuable, read_manifest
from conjure.interpreters.store.places import DEMO
from conjure.interpreters.store.reader import JournalReader
from conjure.interpreters.system.files import File
from conjure.interpreters.trees.lasting import OWN, fetch_workspace
from conjure.kernel import commands as cmd
from conjure.kernel.ids import ROOT, USER
from conjure.kernel.state import State
from conjure.kernel.status import stopped_function
from conjure.projections.inbox import find_address
from conjure.projections.stops import stops
from conjure.projections.summary import EXIT_CODES, summary
from conjure.support.errors import ConfigError, ConjureError, SessionClosed

_OF_A_FUNCTION = "durable"

ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", metavar="CONFIG", help="Go on under this file, even if it allows more."),
]
CeilingOption = Annotated[
    str | None,
    typer.Option("--budget", metavar="USD", help="The new ceiling, which counts what is spent, or none."),
]
AgentOption = Annotated[
    str,
    typer.Option(
        "--agent", metavar="ADDRESS", help="Whom --task and --budget are for. By default, the root."
    ),
]


@frozen(kw_only=True)
class Changes:
    task: str | None = None
    files: tuple[File, ...] = ()
    budget: str | None = None
    agent: str = ROOT
    model: str | None = None
    config: Path | None = None
    auto_approve: bool = False


def resume(
    session: o.SessionArg,
    task: o.TaskOption = None,
    paths: o.FilesOption = None,
    budget: CeilingOption = None,
    agent: AgentOption = ROOT,
    model: o.ModelOption = None,
    config: ConfigOption = None,
    out: o.OutOption = None,
    auto_approve: o.AutoApproveFlag = False,
    store: o.StoreOption = None,
    as_json: o.JsonFlag = False,
) -> None:
    """Nothing that finished is done again. With --task, a finished session goes on with new input.

    The config's file applies as it is today. What it newly allows is shown, and you are asked first.

    A paused session that is still live goes on in its own process, and a service's in that service.
    """
    files = tuple(read_files(paths, task))
    changes = Changes(
        task=task,
        files=files,
        budget=budget,
        agent=agent,
        model=model,
        config=config,
        auto_approve=auto_approve,
    )
    folder, view = resolve_session(session, store), None
    if client := find(folder):
        with suppress(SessionClosed):  # a paused `run` ends by itself
            _go_on_live(client, changes, out, as_json=as_json)
        client.wait_gone()
    if is_served(folder) and not (config or model or out or auto_approve):
        _leave_to_service(folder, changes, as_json=as_json)
    if out:
        fetch_workspace(folder)
        today = load_config(config) if config else stored_config(folder, continuable(folder))
        view = OrgRunView(out_folder(out, today, folder.parents[1]))
    take_on(folder, changes, as_json=as_json, view=view)


def _leave_to_service(folder: Path, changes: Changes, *, as_json: bool) -> NoReturn:
    """It alone has the application's tools."""
    address = find_address(Log(folder).outline().view, changes.agent)
    if changes.budget is not None:
        steer(folder, [cmd.SetBudget(USER, address, overrides.parse_budget(changes.budget))])
    if changes.task is not None:
        steering.send(folder, address, changes.task, changes.files)
    steer(folder, [cmd.Unpause()])
    report = summary(after := Log(folder).outline().view, folder.name, live=True)
    if as_json:
        say_json(report)
    if after.pauses:
        for line in (report["reason"] or "", *next_steps(after, "paused", folder)):
            note(line)
        raise typer.Exit(EXIT_CODES["paused"])
    note(f"Its service goes on with {folder.name}. Follow it with: conjure watch {as_argument(folder)}")
    raise typer.Exit


def _go_on_live(client: Client, changes: Changes, out: Path | None, *, as_json: bool) -> NoReturn:
    folder = client.session_dir
    state, name = Log(folder).outline().view, as_argument(folder)
    if not stops(state):
        advice = f"Follow it with `conjure watch {name}`, or steer it with `conjure send`."
        raise ConjureError(f"{folder.name} is running in process {client.pid}, and is not paused. {advice}")
    is_wider = changes.auto_approve and not state.settings.auto_approve
    given = {"--model": changes.model, "--config": changes.config, "--out": out, "--auto-approve": is_wider}
    if flag := next((flag for flag, value in given.items() if value), None):
        raise ConfigError(f"{folder.name} is still live, so {flag} cannot apply. First: conjure quit {name}")
    address = find_address(state, changes.agent)
    if changes.budget is not None:
        client.set_budget(overrides.parse_budget(changes.budget), address)
    if changes.task is not None:
        steering.send(folder, address, changes.task, changes.files)
    client.unpause()
    after = Log(folder).outline().view
    report = summary(after, folder.name, live=True)
    if as_json:
        say_json(report)
    # One that began just now is news of the run, and no sign that this did not lift the others.
    if held := [stop for stop in stops(after) if stop in stops(state) and not after.work]:
        for line in (f"{held[0].title}: {held[0].why}", *next_steps(after, report["status"], folder)):
            note(line)
        raise typer.Exit(EXIT_CODES.get(report["status"], EXIT_CODES["paused"]))
    note(f"{folder.name} goes on in process {client.pid}. Follow it with: conjure watch {name}")
    raise typer.Exit


def fork(
    source: o.SessionArg,
    at: Annotated[
        int,
        typer.Option(
            "--at", metavar="N", min=0, help="The last event to keep, as `conjure log` numbers them."
        ),
    ],
    task: o.TaskOption = None,
    paths: o.FilesOption = None,
    budget: CeilingOption = None,
    agent: AgentOption = ROOT,
    model: o.ModelOption = None,
    config: ConfigOption = None,
    session: o.NameOption = None,
    auto_approve: o.AutoApproveFlag = False,
    store: o.StoreOption = None,
    as_json: o.JsonFlag = False,
) -> None:
    """The source is untouched, and the events that are kept are not paid for again.

    The fork gets its own copy of the files as they were at N. `conjure apply` brings its changes back.
    """
    origin, files = resolve_session(source, store), tuple(read_files(paths, task))
    home = origin.parents[1] if store is None and origin.parent.name == "sessions" else store_dir(store)
    folder = forking.fork(origin, at, name=session, store_dir=home)
    manifest = read_manifest(folder)
    kept = manifest["forked_from"]["at"]
    why = "" if kept == at else f", since {at} is in the middle of one command's events"
    note(f"Forked {origin.name} after event {kept}{why}.")
    if "original" in manifest:
        when = (
            "were then" if manifest["forked_from"]["has_old_files"] else "are now, since none were recorded"
        )
        note(f"It works in {folder / OWN}, on its own copy of the files as they {when}.")
    changes = Changes(
        task=task,
        files=files,
        budget=budget,
        agent=agent,
        model=model,
        config=config,
        auto_approve=auto_approve,
    )
    try:
        take_on(folder, changes, as_json=as_json)
    except ConfigError as error:  # raised only before any work starts, so this is still just a copy
        if error.code == _OF_A_FUNCTION:
            note(str(error))
            raise typer.Exit(EXIT_CODES["paused"]) from None
        delete_session(folder)
        raise
    except typer.Exit:
        note(f"Compare with: conjure diff {as_argument(origin)} {as_argument(folder)}")
        raise


def take_on(folder: Path, changes: Changes, *, as_json: bool, view: View | None = None) -> NoReturn:
    continuable(folder)
    earlier = ViewModel(folder.name).read(folder)
    state, report = earlier.state, earlier.report()
    view = view or (WorkflowView() if is_workflow(state) else OrgRunView())
    if (
        report["status"] == "done"
        and state.messages
        and changes == Changes(auto_approve=changes.auto_approve)
    ):
        code = conclude(earlier, report, folder, view, as_json=as_json)
        again = f"workflow run FILE --session {folder.name}" if is_workflow(state) else None
        again = again or f"resume {as_argument(folder)} --task TEXT"
        began = (line for line in JournalReader(folder).lines() if line["type"] == "program_started")
        is_map = is_workflow(state) and next(began, {}).get("name") == PROGRAM
        advice = "run the same conjure map command again" if is_map else f"conjure {again}"
        note(f"It had already finished. To go on: {advice}")
        raise typer.Exit(code)
    if DEMO in read_manifest(folder) and changes == Changes(auto_approve=changes.auto_approve):
        from conjure.cli.commands.demo.command import go_on

        go_on(folder, state, as_json=as_json)
        raise typer.Exit
    first, goal = _plan(folder, state, changes)
    follow(
        lambda: Runtime.resume(
            folder,
            confirm=confirm_wider,
            first=first,
            config=changes.config,
            model=changes.model,
            auto_approve=changes.auto_approve,
        ),
        lambda rt: give_task(rt, goal, changes.files) if goal else None,
        as_json=as_json,
        view=view,
        earlier=earlier,
    )


def _plan(folder: Path, state: State, changes: Changes) -> tuple[list[cmd.Command], str | None]:
    """The commands for --budget and --task, and an org's new goal."""
    if name := stopped_function(state):
        raise ConfigError(
            f"{folder.name} is running {name}, a durable function, which its log does not hold. To go on, "
            f"{run_again(folder.name)}.",
            code=_OF_A_FUNCTION,
        )
    if any(agent.profile.engine == "scripted" and not agent.ended for agent in state.agents.values()):
        raise ConfigError(
            f"{folder.name} has agents that are Python functions, which its log does not hold. "
            "Continue it from Python: Runtime.resume(folder, engine_factory=...)"
        )
    config = load_config(changes.config) if changes.config else stored_config(folder, read_manifest(folder))
    if config is None:
        raise ConfigError(f"{folder.name} has no config in its manifest. Give one with --config.")
    first: list[cmd.Command] = []
    address = ROOT if changes.agent == ROOT else find_address(state, changes.agent)
    if changes.budget is not None:
        first.append(cmd.SetBudget(USER, address, overrides.parse_budget(changes.budget)))
    if changes.task is not None and config.org and address == ROOT and not is_workflow(state):
        return first, read_task(changes.task, state.settings.limits)
    if changes.task is not None:
        body = message(read_task(changes.task, state.settings.limits), changes.files)
        first.append(cmd.Send(USER, address, body))
    elif not (state.messages or state.programs or (config.root and config.root.initial_message)):
        raise ConfigError("At that point the session had no task yet. Give it one with --task.")
    return first, None
