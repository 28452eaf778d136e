"""What a user or parent asks for: an agent's spec, the session's limits and its settings."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from attrs import Factory, frozen

from conjure.kernel.models import ModelInfo, ToolSchema
from conjure.support.values import UsualBounds

# The values of `engine` that the kernel itself gives a meaning. The others come from the catalog of models.
AUTO = "auto"
SCRIPTED = "scripted"  # the host runs its turns
PASSIVE = "program"  # it takes no turns
NO_LIMIT = 10**12  # the largest that a config takes
WORKSPACES = ("shared", "isolated", "isolated_if_writing")  # the last is for one of several attempts
PERMISSIONS = ("deny", "ask", "allow")  # from least to most


@frozen
class AgentSpec:
    """An agent to be spawned. A field left at None is inherited from the parent, or means none."""

    role_prompt: str
    label: str | None = None
    engine: str | None = None
    llm: str | None = None
    model: str | None = None
    tools: Sequence[str] | None = None
    permissions: Mapping[str, str] | None = None
    toolkits: Sequence[str] | None = None
    grants: Sequence[str] | None = None
    capabilities: Sequence[str] | None = None
    budget: float | None = None
    sandbox_dir: str | None = None
    initial_message: Any = None
    output_schema: Any = None
    oneshot: bool = False
    models: Sequence[str] | None = None  # patterns that narrow which models its subtree may use
    routing: Mapping[str, Any] | None = None
    phase: str | None = None  # groups agents in cost reports
    settings: Mapping[str, Any] | None = None  # over those of its llm, for this agent alone
    workspace: str | None = None  # `shared`, or `isolated` for a copy of its parent's files


@frozen
class Limits:
    max_depth: int = 5
    max_agents: int = 1000
    max_workflow_calls: int = 1000
    max_workflow_concurrency: int = 16
    max_steps: int = 50
    max_turns: int = 200
    max_body_bytes: int = UsualBounds().max_body_bytes
    max_body_depth: int = UsualBounds().max_body_depth
    tool_output_max_chars: int = 40_000
    max_unpriced_tokens: int = 2_000_000  # no budget can bound a model that has no price


@frozen
class Settings:
    """Everything besides commands that a decision or a model request depends on. It is logged."""

    limits: Limits = Limits()
    models: tuple[ModelInfo, ...] = ()  # the first is used when nothing names one
    allow: tuple[str, ...] = ("*",)
    default_model: str | None = None
    behaviors: tuple[str, ...] = ()  # prefixes of role prompts that Python runs
    toolkits: tuple[str, ...] = ()  # the selectors that the user can grant
    auto_approve: bool = False
    shell_confined: bool = True  # if not, a command asks even where it is allowed
    prompts: dict[str, str] = Factory(dict)
    tools: tuple[ToolSchema, ...] = ()

    @cached_property
    def models_by_id(self) -> dict[str, ModelInfo]:
        return {model.id: model for model in self.models}

    @cached_property
    def tools_by_name(self) -> dict[str, ToolSchema]:
        return {tool.name: tool for tool in self.tools}

    @cached_property
    def members(self) -> dict[str, tuple[str, ...]]:
        return members_of(self.tools)


def members_of(tools: Sequence[ToolSchema]) -> dict[str, tuple[str, ...]]:
    """The tools that each name stands for in a spec: a group's, or a tool's own."""
    names = dict.fromkeys(name for tool in tools if tool.group for name in (tool.group, tool.name))
    return {name: tuple(tool.name for tool in tools if name in (tool.group, tool.name)) for name in names}
