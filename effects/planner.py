"""For each piece of work that is owed: a command if that is enough, and otherwise an effect.

A live run, a resume and a verify all ask this one planner, which is why they agree.
"""

from collections import ChainMap
from collections.abc import Callable

from attrs import evolve

from conjure.effects import work as effects
from conjure.effects.arguments import accepted_arguments
from conjure.effects.programs.checking import checking
from conjure.effects.programs.org.certification import EXAM_PROGRAMS
from conjure.effects.programs.org.deliberation import ORG_PROGRAMS
from conjure.effects.programs.org.tools import hand_in
from conjure.effects.programs.running import Program, ProgramRun
from conjure.effects.tools.catalog import DECLARED
from conjure.effects.tools.plans import plan_tool
from conjure.effects.turns import build_request, compaction, fingerprint, router
from conjure.effects.turns.attempts import final_text
from conjure.effects.turns.instructions import files_just_used, works_on_files
from conjure.effects.turns.request import ModelRequest, file_tokens
from conjure.kernel import commands as cmd
from conjure.kernel.events import Outcome
from conjure.kernel.ids import USER, owner_of, parent_of
from conjure.kernel.machine import Effect
from conjure.kernel.models import ModelInfo
from conjure.kernel.rules import answers, mail, turns
from conjure.kernel.rules.money import is_worth_counting
from conjure.kernel.state import Agent, State, Work
from conjure.support.values import copy_of, digest
from conjure.support.wording import say

PROGRAMS: dict[str, Program] = {
    **{name: tool.program for name, tool in DECLARED.items() if tool.program},
    **ORG_PROGRAMS,
    **EXAM_PROGRAMS,
    "Check": checking,
}

# How to build the request for each purpose of a call, given the items up to a point.
REQUESTS: dict[str, Callable[[State, Agent, ModelInfo, int], ModelRequest]] = {
    "step": build_request.step_request,
    "compact": compaction.compaction_request,
    **router.ROUTER_REQUESTS,
}


def model_for(agent: Agent) -> str:
    return agent.turn.routes[-1].model if agent.turn and agent.turn.routes else agent.profile.model or ""


def _instead_of_step(d: State, agent: Agent) -> cmd.Command | router.SideCall | None:
    """The end of the turn, or what the router wants done first."""
    assert agent.turn is not None
    ending = hand_in(d, agent)
    if ending is None and agent.turn.final:
        ending = cmd.EndTurn(agent.id, agent.turn.number, final_text(d, agent))
    if turns.is_steered_now(d, agent, is_ending=ending is not None):
        return cmd.JoinMail(agent.id)
    return router.advise(d, agent, ending) or ending


def _needs_whole_item(d: State, agent: Agent, model: ModelInfo) -> bool:
    """Nobody reads each answer of a batch, so one from a part of its item would pass for a result."""
    program = d.programs.get(agent.profile.scope or "")
    args = program.profile.args if program and model.provider != "offline" else None
    return isinstance(args, dict) and "items_from" in args


def _checked(d: State, agent: Agent, command: cmd.Command) -> cmd.Command | Effect:
    if isinstance(command, cmd.EndTurn) and mail.due(d, agent):
        value, code, _ = answers.judge_final(agent, command.answer)
        if not code:
            return effects.CheckAnswer(agent.id, command, agent.profile.output_type, copy_of(value))
    return command


class Planner:
    def __init__(
        self,
        programs: dict[str, Program] | None = None,
        *,
        prepares_calls: bool = False,
        is_scrubbed: bool = False,
    ) -> None:
        """`programs` are the session's own. With `prepares_calls`, `PrepareCall` comes before each call."""
        self._prepares_calls, self._is_scrubbed = prepares_calls, is_scrubbed
        self._programs = ChainMap({} if programs is None else programs, PROGRAMS)
        self._runs: dict[str, ProgramRun] = {}
        self.last_request: ModelRequest | None = None  # of the latest CallModel, to save building it twice

    def plan(self, d: State, key: str, work: Work, *, is_prepared: bool = False) -> cmd.Command | Effect:
        match work.kind:
            case "behavior":
                turn = d.agents[key].turn
                assert turn is not None
                return effects.RunBehavior(key, d.agents[key], [d.messages[mail] for mail in turn.mail])
            case "step" if self._prepares_calls:
                return self._prepared_step(d, work) if is_prepared else self._prepare_step(d, work)
            case "call":
                assert self.last_request is not None, "a call is made straight after it was planned"
                call = d.calls[work.subject]
                return effects.MakeCall(key, call, evolve(self.last_request, max_tokens=call.max_tokens))
            case "tool":
                use = d.tools[key]
                agent, args = d.agents[owner_of(use.by)], copy_of(accepted_arguments(d, use))
                return effects.RunTool(key, use, agent, args, d.agents[use.within] if use.within else agent)
            case "copy":
                parent = d.agents.get(parent_of(key))
                return effects.CopyFiles(key, d.agents[key], parent.authority.copy if parent else USER)
            case "script":
                return effects.RunScript(key)
            case "timer":
                return effects.StartTimer(key, work.subject, work.mark)
        return self.command(d, work)

    def command(self, d: State, work: Work) -> cmd.Command:
        if work.kind == "turn":
            return cmd.StartTurn(work.subject)
        if work.kind == "use":
            return plan_tool(d, d.tools[work.subject])
        if work.kind == "program":
            if work.subject not in self._runs:
                self._runs = {key: run for key, run in self._runs.items() if key in d.programs}
                self._runs[work.subject] = ProgramRun(
                    d, work.subject, self._programs, is_scrubbed=self._is_scrubbed
                )
            return self._runs[work.subject].next_command(d)
        return self._step(d, d.agents[work.subject])

    def abandon(self, d: State, work: Work, failure: Outcome) -> cmd.Command:
        """Ends work whose planned command could not be carried out, so that nobody waits for it for ever."""
        if work.kind == "use":
            return cmd.UseTool(work.subject, None, failure)
        if work.kind == "program":
            return cmd.EndProgram(work.subject, failure)
        return cmd.FailTurn(work.subject, d.agents[work.subject].turns, failure["code"], failure["error"])

    def _prepare_step(self, d: State, work: Work) -> cmd.Command | Effect:
        agent = d.agents[work.subject]
        if isinstance(other := _instead_of_step(d, agent), cmd.Command):
            return _checked(d, agent, other) if agent.profile.output_type else other
        model = d.models.get(other.model if other else model_for(agent))
        is_first = agent.turns == 1 and not d.conversations[agent.id].folder
        lists_folder = is_first and works_on_files(d, agent)
        return effects.PrepareCall(agent.id, work, agent, model, lists_folder, files_just_used(d, agent))

    def _prepared_step(self, d: State, work: Work) -> cmd.Command | Effect:
        command = self.command(d, work)
        if isinstance(command, cmd.CallModel) and self.last_request and is_worth_counting(d, command):
            measured = d.conversations[command.agent].measured if command.extends else None
            return effects.CountTokens(command.agent, command, self.last_request, measured)
        return command

    def _step(self, d: State, agent: Agent) -> cmd.Command:
        other, count = _instead_of_step(d, agent), d.conversations[agent.id].length
        if isinstance(other, router.SideCall):
            return self.call(d, agent, other.model, other.purpose, count)
        if other:
            return other
        call = self.call(d, agent, model_for(agent), "step", count)
        model = d.models.get(call.model)
        if (
            model
            and self.last_request
            and (unseen := self.last_request.unseen)
            and _needs_whole_item(d, agent, model)
        ):
            why = say("unseen", model=model.id, what=", nor ".join(unseen[:3]), llm=model.llm)
            return cmd.FailTurn(agent.id, agent.turns, "unseen", say("failed", agent=agent.id, why=why))
        if model and model.engine == "api" and (upto := compaction.cut_point(d, agent, model, call)):
            return self.call(d, agent, model.id, "compact", upto)
        return call

    def call(self, d: State, agent: Agent, model_id: str, purpose: str, upto: int) -> cmd.CallModel:
        model = d.models.get(model_id) or ModelInfo(model_id, "", "", "")  # the kernel refuses an unknown one
        self.last_request = request = REQUESTS[purpose](d, agent, model, upto)
        talk, data = d.conversations[agent.id], fingerprint.serialised(request)
        described = (digest(data), len(data), request.max_tokens, talk.first, purpose)
        extends = fingerprint.extends(data, talk.measured)
        return cmd.CallModel(agent.id, model_id, upto, *described, extends, file_tokens(request.messages))
