"""The command for each piece of work that needs nothing from the outside world.

A live run, a resume and a verify all ask this one planner, which is why they agree.
"""

from collections.abc import Callable, Mapping

from conjure.effects.programs.org.tools import hand_in
from conjure.effects.programs.running import PROGRAMS, Program, ProgramRun
from conjure.effects.tools.plans import plan_tool
from conjure.effects.turns import build_request, compaction, fingerprint, router
from conjure.effects.turns.attempts import final_text
from conjure.effects.turns.request import ModelRequest
from conjure.kernel import commands as cmd
from conjure.kernel.draft import Draft
from conjure.kernel.events import Outcome
from conjure.kernel.models import ModelInfo
from conjure.kernel.state import Agent, Work
from conjure.kernel.values import digest

PURE = frozenset({"turn", "step", "use", "program"})

# How to build the request for each purpose of a call, given the items up to a point.
REQUESTS: dict[str, Callable[[Draft, Agent, ModelInfo, int], ModelRequest]] = {
    "step": build_request.step_request,
    "compact": compaction.compaction_request,
    **router.ROUTER_REQUESTS,
}


def model_for(agent: Agent) -> str:
    return agent.turn.routes[-1].model if agent.turn and agent.turn.routes else agent.profile.model or ""


def _instead_of_step(d: Draft, agent: Agent) -> cmd.Command | router.SideCall | None:
    """The end of the turn, or what the router wants done first."""
    assert agent.turn is not None
    ending = hand_in(d, agent)
    if ending is None and agent.turn.final:
        ending = cmd.EndTurn(agent.id, agent.turn.number, final_text(d, agent))
    return router.advise(d, agent, ending) or ending


class Planner:
    def __init__(self, programs: Mapping[str, Program] = {}) -> None:
        """`programs` are the session's own, beside those that are built in."""
        self._programs = PROGRAMS | dict(programs)
        self._runs: dict[str, ProgramRun] = {}
        self.last_request: ModelRequest | None = None  # of the latest CallModel, to save building it twice

    def command(self, d: Draft, work: Work) -> cmd.Command:
        if work.kind == "turn":
            return cmd.StartTurn(work.subject)
        if work.kind == "use":
            return plan_tool(d, d.tools[work.subject])
        if work.kind == "program":
            if work.subject not in self._runs:
                self._runs = {key: run for key, run in self._runs.items() if key in d.programs}
                self._runs[work.subject] = ProgramRun(d, work.subject, self._programs)
            return self._runs[work.subject].next_command(d)
        return self._step(d, d.agents[work.subject])

    def model_due(self, d: Draft, work: Work) -> str | None:
        """The model that this work will call, if any, so that a host can first wait for its endpoint."""
        if work.kind != "step" or (agent := d.agents[work.subject]).turn is None:
            return None
        other = _instead_of_step(d, agent)
        return other.model if isinstance(other, router.SideCall) else None if other else model_for(agent)

    def _step(self, d: Draft, agent: Agent) -> cmd.Command:
        other, count = _instead_of_step(d, agent), len(d.conversations[agent.id].items)
        if isinstance(other, router.SideCall):
            return self.call(d, agent, other.model, other.purpose, count)
        if other:
            return other
        call = self.call(d, agent, model_for(agent), "step", count)
        model = d.models.get(call.model)
        if model and model.engine == "api" and (upto := compaction.cut_point(d, agent, model, call)):
            return self.call(d, agent, model.id, "compact", upto)
        return call

    def call(self, d: Draft, agent: Agent, model_id: str, purpose: str, upto: int) -> cmd.CallModel:
        model = d.models.get(model_id) or ModelInfo(model_id, "", "", "")  # the kernel refuses an unknown one
        self.last_request = request = REQUESTS[purpose](d, agent, model, upto)
        talk, data = d.conversations[agent.id], fingerprint.serialised(request)
        described = (digest(data), len(data), request.max_tokens, talk.first, purpose)
        return cmd.CallModel(agent.id, model_id, upto, *described, fingerprint.extends(data, talk.measured))


def abandon(d: Draft, work: Work, failure: Outcome) -> cmd.Command:
    """Ends work whose planned command could not be carried out, so that nobody waits for it for ever."""
    if work.kind == "use":
        return cmd.UseTool(work.subject, None, failure)
    if work.kind == "program":
        return cmd.EndProgram(work.subject, failure)
    return cmd.FailTurn(work.subject, d.agents[work.subject].turns, failure["code"], failure["error"])
