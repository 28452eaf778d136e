"""An exam is a session of its own, so it has a budget and a log like any other run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from attrs import evolve

from conjure.interpreters.config.model import Config
from conjure.interpreters.runtime import opening, overrides
from conjure.interpreters.runtime.blocking import Runtime
from conjure.interpreters.store.folders import fresh_name
from conjure.kernel import commands as cmd
from conjure.kernel.ids import ROOT
from conjure.kernel.spec import AgentSpec
from conjure.projections.summary import summary
from conjure.support.errors import AgentFailed, Paused


def _passive_root(program: str, budget: float | None, tools: tuple[str, ...] = ()) -> AgentSpec:
    allowed = dict.fromkeys(tools, "allow")
    prompt = f"Runs {program}. It is a program."
    return AgentSpec(prompt, engine="program", tools=tools, permissions=allowed, budget=budget)


def starter(program: str, args: Any, tools: tuple[str, ...] = ()) -> Callable[[Runtime], None]:
    """It starts the program under a root that only holds it, unless the session has got that far."""

    def begin(rt: Runtime) -> None:
        if ROOT not in rt.live_state.agents:
            rt.root(_passive_root(program, overrides.budget_of(rt.host.setup.config or Config()), tools))
        if not rt.live_state.agents[ROOT].programs_started:
            opening.must(rt.host, cmd.StartProgram(ROOT, program, args, report=True))

    return begin


def sit(config: Config, store: Path, program: str, args: Any, budget: float | None) -> dict[str, Any]:
    """Runs a program to its end under a root that holds no tool. Returns the session's summary."""
    root = _passive_root(program, budget)
    name = f"{program.lower()}-{fresh_name()}"
    with Runtime.from_config(evolve(config, org=None, root=root), store_dir=store, session_id=name) as rt:
        starter(program, args)(rt)
        rt.wait_settled()
    report = summary(rt.state, name)
    if report["status"] == "paused":
        raise Paused(f"{report['reason']} Run it again with a higher --budget.")
    if report["status"] != "done":
        raise AgentFailed(f"{report['reason']} The log is in {rt.session_dir}.")
    return report
