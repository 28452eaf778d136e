"""From a script's `agent()` call to the spec of an agent, and to what earlier executions left of it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import frozen

from conjure.effects.programs.workflow import Execution, History
from conjure.effects.programs.workflow_requests import ScriptRequest
from conjure.kernel.events import Sent
from conjure.kernel.ids import owner_of, toolkit_of
from conjure.kernel.rules import authority, placement
from conjure.kernel.spec import PERMISSIONS, AgentSpec
from conjure.kernel.state import State
from conjure.support.errors import RefusedError

WORKER_PROMPT = (
    "You do one step of a workflow. Your final text goes to a script, not to a person: give the result alone."
)


def _without_groups(d: State, names: Sequence[str]) -> list[str]:
    return sorted({tool for name in names for tool in d.settings.members.get(name, (name,))})


def allowance(
    d: State, owner: str, tools: Sequence[str], toolkits: Sequence[str], permissions: Mapping[str, str]
) -> dict[str, Any]:
    """The part of the config's `workflow:` that the script's owner can give."""
    held = d.agents[owner].authority
    return {
        "tools": [name for name in _without_groups(d, tools) if name in held.tools + held.grants],
        "toolkits": sorted(name for name in toolkits if authority.can_give_toolkit(d, owner, name)),
        "permissions": {
            name: min(level, authority.permission(d, held, name), key=PERMISSIONS.index)
            for name, level in permissions.items()
        },
    }


@frozen
class Caller:
    """Reads calls against the state in which the execution began, so that verify can read them alike."""

    d: State
    program: str
    allowed: dict[str, Any]

    def spec(self, request: ScriptRequest) -> AgentSpec:
        data, allowed = request.data, self.allowed
        names = _without_groups(self.d, data.get("tools", [*allowed["tools"], *allowed["toolkits"]]))
        known = {toolkit_of(selector) for selector in self.d.settings.toolkits}
        toolkits = [name for name in names if toolkit_of(name) in known]
        return AgentSpec(
            WORKER_PROMPT,
            model=self._model(data.get("model")),
            tools=[name for name in names if name not in toolkits],
            toolkits=toolkits,
            initial_message=data["prompt"],
            output_schema=data.get("schema"),
            oneshot=True,
        )

    def content(self, request: ScriptRequest) -> Any:
        """What decides a call's result. A label or a phase does not."""
        spec = self.spec(request)
        return [spec.initial_message, spec.model, spec.output_schema, spec.tools, spec.toolkits]

    def _model(self, name: str | None) -> str | None:
        owner = self.d.agents[owner_of(self.program)]
        try:
            model = placement.place(self.d, owner, AgentSpec(WORKER_PROMPT, model=name))[1]
        except RefusedError:
            return name  # the kernel refuses it again at the spawn, where that is logged
        return model.id if model else None


class Earlier:
    """What the earlier executions that this one builds on have left behind."""

    def __init__(self, history: History, program: str, *, of_user: bool) -> None:
        self.results: dict[str, Sent] = {}  # by key, as are the next two
        self.agents: dict[str, str] = {}
        self.ceilings: dict[str, list[str]] = defaultdict(list)
        executions = _built_on(history, program, of_user)
        for execution in executions:
            for request, agent in execution.agents:
                key = execution.entries[request]["key"]
                self.agents[key] = agent
                if (reply := history.replies.get(agent)) and reply.kind == "reply":
                    self.results[key] = reply
            for key, agent in execution.ceilings:
                self.ceilings[key].append(agent)
        # A script that was cut off is led along its old path as far as that goes. Otherwise a loop that
        # watches the budget would see all its spend at once, and stop before it had its results back.
        same = (e for e in executions if e.program == program and e.script == history.scripts[program])
        self.path = max((execution.steps for execution in same), key=len, default=[])


def _built_on(history: History, program: str, of_user: bool) -> list[Execution]:
    """For the user's script, the whole session. An agent that runs one again after a success wants new
    answers, so its script builds only on the failures since then."""
    chain: list[Execution] = []
    ends = {execution.program: execution.ended for execution in history.executions}
    for execution in history.executions:
        end = ends[execution.program]
        if owner_of(execution.program) != owner_of(program) or not (end or execution.program == program):
            continue
        if end and not end.code and not of_user:
            chain = [earlier for earlier in chain if earlier.program == program]
        else:
            chain.append(execution)
    return chain
