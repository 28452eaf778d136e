"""An exam or a grading is a session of its own, so it has a budget and a log like any other run."""

from pathlib import Path
from typing import Any

from attrs import evolve

from conjure.interpreters.config.model import Config
from conjure.interpreters.runtime.blocking import Runtime
from conjure.interpreters.store.folders import fresh_name
from conjure.kernel import commands as cmd
from conjure.kernel.ids import ROOT
from conjure.kernel.spec import AgentSpec
from conjure.projections.summary import summary
from conjure.support.errors import AgentFailed, Paused, RefusedError


def sit(config: Config, store: Path, program: str, args: Any, budget: float | None) -> dict[str, Any]:
    """Runs a program to its end under a root that holds no tool. Returns the session's summary."""
    root = AgentSpec(f"Runs {program}. It is a program.", engine="program", tools=(), budget=budget)
    name = f"{program.lower()}-{fresh_name()}"
    with Runtime.from_config(evolve(config, org=None, root=root), store_dir=store, session_id=name) as rt:
        if not (outcome := rt.host.submit(cmd.StartProgram(ROOT, program, args, report=True)))["ok"]:
            raise RefusedError(outcome["error"], code=outcome["code"])
        rt.wait_settled()
    report = summary(rt.state, name)
    if report["status"] == "paused":
        raise Paused(f"{report['reason']} Run it again with a higher --budget.")
    if report["status"] != "done":
        raise AgentFailed(f"{report['reason']} The log is in {rt.session_dir}.")
    return report
