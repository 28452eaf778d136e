"""From a script's `agent()` call to the spec of an agent."""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import frozen

from conjure.effects.outcomes import error_of
from conjure.effects.programs.workflow_requests import ScriptRequest
from conjure.kernel.events import Outcome
from conjure.kernel.ids import owner_of, toolkit_of
from conjure.kernel.rules import authority, inheritance, placement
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
    tools = [*tools, *inheritance.tools_with_domains(d, permissions)]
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
            workspace=data.get("workspace"),
        )

    def content(self, request: ScriptRequest) -> Any:
        """What decides a call's result. A label or a phase does not."""
        spec = self.spec(request)
        content = [spec.initial_message, spec.model, spec.output_schema, spec.tools, spec.toolkits]
        return [*content, spec.workspace] if spec.workspace == "isolated" else content

    def _model(self, name: str | None) -> str | None:
        owner = self.d.agents[owner_of(self.program)]
        try:
            model = placement.place(self.d, owner, AgentSpec(WORKER_PROMPT, model=name))[1]
        except RefusedError:
            return name  # the kernel refuses it again at the spawn, where that is logged
        return model.id if model else None


def file_request_result(op: str, outcome: Outcome) -> dict[str, Any]:
    """What `changes` or `merge` gives its caller. A conflict is a value, and any other failure is raised."""
    found = outcome.get("value") or {}
    if not (outcome["ok"] or found.get("conflicts")):
        raise error_of(outcome)
    files, text = found.get("files", []), outcome.get("text", outcome.get("error"))
    if op == "changes":
        return {"files": files, "diff": text if files else ""}
    return {"merged": outcome["ok"], "files": files, "conflicts": found.get("conflicts", []), "text": text}
