"""Starting and resuming a session that exists to run a script or a durable function."""

import asyncio
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attrs import evolve

from conjure.effects.outcomes import error_of
from conjure.effects.programs.workflow import script_to_args
from conjure.effects.programs.workflow_requests import Script
from conjure.interpreters.config.model import Config
from conjure.interpreters.config.workflow_root import PROGRAM, is_workflow, workflow_folder, workflow_root
from conjure.interpreters.executors.programs import own_files
from conjure.interpreters.runtime.blocking import Runtime
from conjure.kernel import commands as cmd
from conjure.kernel.ids import ROOT
from conjure.support.errors import ConfigError, RefusedError

if TYPE_CHECKING:
    from conjure.interpreters.runtime.durable.driver import Function


def start_workflow(config: Config, script: Script, **options: Any) -> Runtime:
    """A new session, with the script under way. `options` are those of `Runtime.from_config`."""
    rt = Runtime.from_config(evolve(config, root=None, org=None), **options)
    try:
        begin_script(rt, config, script)
    except BaseException:
        rt.shutdown()
        raise
    return rt


def begin_script(rt: Runtime, config: Config, script: Script) -> None:
    try:
        if ROOT not in rt.live_state.agents:
            rt.root(evolve(workflow_root(config), sandbox_dir=str(workflow_folder(config))))
        for note in own_files.notes(rt.workspace, [script.path]):
            rt.host.submit(note)
        if not (outcome := rt.host.submit(_start(script)))["ok"]:
            raise error_of(outcome)
    except RefusedError as error:
        raise config.error(("workflow",), str(error)) from None
    rt.host.sync()


def begin_function(
    rt: Runtime, function: "Function[Any]", args: tuple[Any, ...], *, may_exit: bool = True
) -> None:
    """Returns once it has begun. From then on the log says how it goes.

    If it `may_exit`, its `sys.exit()` shuts the session down.
    """
    begun, refusals = threading.Event(), list[BaseException]()

    async def leave(question: object) -> None:
        pass

    def run() -> None:
        try:
            asyncio.run(rt._functions.run(function, args, {}, leave, begun.set))
        except BaseException as error:
            if not begun.is_set():
                refusals.append(error)
            elif may_exit and not isinstance(error, Exception):
                with suppress(Exception):
                    rt.shutdown()
        finally:
            begun.set()

    threading.Thread(target=run, name="conjure-durable", daemon=True).start()
    begun.wait()
    if refusals:
        raise refusals[0]


def resume_workflow(
    session_dir: Path, script: Script, *, first: Sequence[cmd.Command] = (), **options: Any
) -> Runtime:
    """Runs a script, the same or another, in an earlier session. `options` are those of `Runtime.resume`."""
    state = (past := Runtime.replay(session_dir)).state
    if not is_workflow(state) or (root := state.agents[ROOT]).ended:
        raise ConfigError(
            f"The session {session_dir.name} cannot run a workflow: it was made by another command, or its "
            "root was ended. Give --session another name."
        )
    # An open program keeps its suspended agents, for this script to claim.
    scripts = [key for key in root.programs if state.programs[key].profile.kind == "script"]
    again = cmd.EditProgram(scripts[0], script_to_args(script)) if scripts else _start(script)
    notes = own_files.notes(past.workspace, [script.path])
    return Runtime.resume(session_dir, first=[*first, *notes, again], **options)


def _start(script: Script) -> cmd.Command:
    return cmd.StartProgram(ROOT, PROGRAM, script_to_args(script), "script", report=True)
