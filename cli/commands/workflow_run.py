"""Starts or continues the session of a workflow that runs in the foreground."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from attrs import evolve, frozen

from conjure import Runtime
from conjure.cli.commands import workflow_function
from conjure.cli.common.launch import Flags, config_to_run, with_flags
from conjure.cli.common.sessions import find_config
from conjure.cli.terminal.confirmation import confirm_wider
from conjure.cli.terminal.follow import follow
from conjure.cli.terminal.view_model import ViewModel
from conjure.cli.terminal.workflow_view import WorkflowView
from conjure.effects.programs.workflow_requests import Script
from conjure.interpreters.config.model import Config
from conjure.interpreters.runtime import overrides
from conjure.interpreters.runtime.workflows import begin_function, resume_workflow, start_workflow
from conjure.interpreters.store.folders import check_dry_run, existing, read_manifest
from conjure.kernel import commands as cmd
from conjure.kernel.ids import ROOT, USER


@frozen
class _Program:
    start: Callable[..., Runtime]
    resume: Callable[..., Runtime]
    begin: Callable[[Runtime], None]


def run_script(script: Script, path: Path | None, flags: Flags, *, as_json: bool) -> NoReturn:
    start, resume = partial(start_workflow, script=script), partial(resume_workflow, script=script)
    _run(_Program(start, resume, lambda rt: None), path, flags, as_json=as_json)


def run_function(target: Path, value: Any, path: Path | None, flags: Flags, *, as_json: bool) -> NoReturn:
    function = workflow_function.load(target)
    begin = partial(begin_function, function=function, args=workflow_function.arguments_for(function, value))
    _run(_Program(Runtime.from_config, Runtime.resume, begin), path, flags, as_json=as_json)


def _run(program: _Program, path: Path | None, flags: Flags, *, as_json: bool) -> NoReturn:
    config = evolve(config_to_run(path), root=None, org=None)
    folder = existing(flags.store or config.store_dir, flags.session) if flags.session else None
    if folder and (earlier := ViewModel(folder.name).read(folder)).seq:
        _again(folder, earlier, program, config if path else None, flags, as_json=as_json)
    if config.llms or config.engines or flags.model or flags.dry_run:
        config = with_flags(config, flags)
    # With no model, a script runs until it asks for an agent. It gets a budget, as a key may follow.
    elif flags.budget is not None:
        config = overrides.with_budget(config, overrides.parse_budget(flags.budget))
    elif config.workflow.budget is None and not config.budget_lifted:
        config = overrides.with_budget(config, overrides.DEFAULT_BUDGET_USD)
    options = {"store_dir": flags.store, "session_id": flags.session, "dry_run": flags.dry_run}
    follow(
        lambda: program.start(config, auto_approve=flags.auto_approve, **options),
        program.begin,
        as_json=as_json,
        view=WorkflowView(),
    )


def _again(
    folder: Path, earlier: ViewModel, program: _Program, config: Config | None, flags: Flags, *, as_json: bool
) -> NoReturn:
    """Without flags the session keeps its own models, since another model would change every call's key."""
    check_dry_run(folder.name, was=read_manifest(folder).get("dry_run", False), wanted=flags.dry_run)
    if not (config or earlier.state.settings.models):  # it began before there was a key
        config = find_config(None)
    options = {"config": config, "model": None if flags.dry_run else flags.model, "confirm": confirm_wider}
    first = [] if flags.budget is None else [cmd.SetBudget(USER, ROOT, overrides.parse_budget(flags.budget))]
    follow(
        lambda: program.resume(folder, first=first, auto_approve=flags.auto_approve, **options),
        program.begin,
        as_json=as_json,
        view=WorkflowView(),
        earlier=earlier,
    )
