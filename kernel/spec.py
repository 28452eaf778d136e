"""What a user or parent asks for: an agent's spec, the session's limits and its settings."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from attrs import Factory, frozen

from conjure.kernel.models import ModelInfo, ToolSchema

TOOL_GROUPS: dict[str, tuple[str, ...]] = {
    "primitive": (
        *("Spawn", "Send", "Recv", "WaitFor", "Call", "Introduce", "Revoke", "Terminate", "Peek"),
        *("ListInbox", "TopUp"),
    ),
    "combinator": (
        *("AgentMap", "AgentFold", "AgentFilter", "AgentRace", "AgentEnsemble", "AgentCritic"),
        *("AgentSupervisor", "AgentFixedPoint"),
    ),
    "filesystem": ("Read", "Write", "Edit", "Glob", "Grep", "Bash"),
    "network": ("Network",),  # not called: it lets Bash reach the network
    "toolkit": ("ToolCatalog", "GrantToolkits", "RequestToolkits"),
    "models": ("ModelCatalog",),
    "workflow": ("RunWorkflow",),
    "org": ("Delegate", "Handoff", "Escalate", "Submit", "Vote", "Remember"),
}
BUILT_IN_TOOLS = frozenset(name for group in TOOL_GROUPS.values() for name in group)
DEFAULT_TOOLS = ("primitive", "combinator")
WORKER_TOOLS = (*TOOL_GROUPS["filesystem"], "Network")
ASK_BY_DEFAULT = frozenset({"Write", "Edit", "Bash"})
NO_LIMIT = 10**12  # the largest that a config takes
PERMISSIONS = ("deny", "ask", "allow")  # from least to most


def without_groups(names: Iterable[str]) -> list[str]:
    """Each group replaced by its tools, sorted. Other names are kept."""
    return sorted({tool for name in names for tool in TOOL_GROUPS.get(name, (name,))})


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


@frozen
class Limits:
    max_depth: int = 5
    max_agents: int = 1000
    max_workflow_calls: int = 1000
    max_workflow_concurrency: int = 16
    max_steps: int = 50
    max_turns: int = 200
    max_body_bytes: int = 16 * 1024 * 1024
    max_body_depth: int = 100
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
    shell_confined: bool = True  # if not, Bash asks even where it is allowed
    prompts: dict[str, str] = Factory(dict)
    tools: tuple[ToolSchema, ...] = ()
