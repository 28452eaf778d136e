"""A configuration once it has been read and checked. Field names are the keys that users write.

Paths are kept as written; `Config.resolve` makes one absolute. `${VAR}` is kept as written too, so
that no secret is ever held here.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attrs import Factory, field, frozen

from conjure.kernel.errors import ConfigError
from conjure.kernel.spec import DEFAULT_TOOLS, AgentSpec, Limits

PROVIDERS = (
    *("anthropic", "openai", "google", "groq", "ollama", "openrouter", "deepseek", "fireworks"),
    *("azure", "bedrock", "vertex", "openai_compatible", "local", "offline"),
)
ENGINES = ("api", "auto", "claude_agent", "codex", "managed")
DELIBERATIONS = ("hierarchy", "consensus", "first-valid")
OUTSIDE_ROOT_TOOLS = (*DEFAULT_TOOLS, "filesystem")  # files are what those engines are for

Where = tuple[str | int, ...]  # the keys that lead to a value


@frozen
class LlmConfig:
    """One endpoint. A field left at None takes the provider's default."""

    provider: str
    model: str | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    discover: bool = False
    max_tokens: int | None = None
    max_concurrency: int = 16
    context_window: int | None = None
    pricing: Mapping[str, float] | None = None  # USD per million: input, output, cached_input, cache_write
    headers: Mapping[str, str] = Factory(dict)
    timeout_s: float | None = None
    max_retries: int = 4
    note: str = ""
    fallback: str | None = None  # a name under `llms`, or a model id
    region: str | None = None
    project: str | None = None
    api_version: str | None = None
    settings: dict[str, Any] = Factory(dict)  # written directly under the entry


@frozen
class McpServerConfig:
    """Either `command` (stdio) or `url` (streamable HTTP)."""

    command: str | None = None
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = Factory(dict)
    cwd: str | None = None
    url: str | None = None
    headers: Mapping[str, str] = Factory(dict)
    timeout_s: float | None = None


@frozen
class ToolbaseConfig:
    authority: tuple[str, ...] = ()
    loadout: str | None = None


@frozen
class WorkflowConfig:
    """The most that a workflow script can give its agents."""

    tools: tuple[str, ...] = ("Read", "Glob", "Grep")
    sandbox_dir: str = "."
    toolkits: tuple[str, ...] = ()
    permissions: Mapping[str, str] = Factory(dict)
    budget: float | None = None


@frozen
class ValidatorConfig:
    """What the org's result must pass. Exactly one field is set."""

    schema: Any = None
    command: str | None = None
    judge: str | None = None  # the criteria, in words


@frozen
class RoleConfig:
    role: str
    persona: str = ""
    reports_to: str | None = None  # spelt exactly as that role is
    tools: tuple[str, ...] = ()  # toolkits, integrations or built-in tools
    memory: str = "none"  # or "persistent"
    llm: str | None = None
    model: str | None = None
    engine: str | None = None
    permissions: Mapping[str, str] = Factory(dict)
    budget: float | None = None
    settings: Mapping[str, Any] | None = None


@frozen
class OrgConfig:
    agents: tuple[RoleConfig, ...]
    name: str = "org"
    deliberation: str = "hierarchy"  # or an import path, `module:function`
    max_rounds: int = 5
    budget: float | None = None
    routing: Mapping[str, str] = Factory(dict)  # cheap, strong, escalation: names under `llms`
    validator: ValidatorConfig | None = None
    sandbox_dir: str | None = None

    @property
    def top(self) -> RoleConfig:
        return next(role for role in self.agents if role.reports_to is None)


@frozen
class ModelsPolicy:
    allow: tuple[str, ...] = ("*",)
    default: str | None = None
    notes: Mapping[str, str] = Factory(dict)


@frozen
class RuntimeConfig:
    store_dir: str = ".conjure/store"
    durability: str = "fsync"  # or "os"
    executor: str = "local"  # or "ray"
    ray_address: str | None = None
    unconfined_shell: bool = False  # where Bash cannot be confined, obey `allow` all the same
    shell_timeout_s: float = 120.0
    limits: Limits = Limits()  # written directly under `runtime`


@frozen
class SandboxConfig:
    unprotect: tuple[str, ...] = ()  # patterns exempt from the built-in protection
    memory_mb: int = 4096
    max_processes: int = 512
    tmp_mb: int = 1024


@frozen
class Config:
    path: Path | None = None  # None when it came from a mapping
    folder: Path = Factory(Path.cwd)
    llms: Mapping[str, LlmConfig] = Factory(dict)  # from the keys found, if the file has none
    models: ModelsPolicy = ModelsPolicy()
    runtime: RuntimeConfig = RuntimeConfig()
    sandbox: SandboxConfig = SandboxConfig()
    mcp_servers: Mapping[str, McpServerConfig] = Factory(dict)  # with those of `mcp_config`
    mcp_config: str | None = None
    python_tools: Mapping[str, tuple[str, ...]] = Factory(dict)  # toolkit -> `module` or `module:function`
    toolbase: ToolbaseConfig | None = None
    engines: Mapping[str, Mapping[str, Any]] = Factory(dict)
    workflow: WorkflowConfig = WorkflowConfig()
    root: AgentSpec | None = None
    org: OrgConfig | None = None
    budget_lifted: bool = False  # `budget: none` was written, so the command line sets no default
    lines: Mapping[Where, int | None] = field(factory=dict, eq=False, repr=False)
    # Frozen as it was loaded, before flags and found keys, to tell later what the user has edited.
    written: Mapping[str, Any] | None = field(default=None, eq=False, repr=False)

    def error(self, where: Where, message: str) -> ConfigError:
        """An error that points at a key, as in `config.error(("root", "model"), "...")`."""
        return located(self.path.name if self.path else "config", self.lines, where, message)

    def resolve(self, path: str) -> Path:
        """A path from the file, made absolute."""
        return (self.folder / Path(path).expanduser()).resolve()

    @property
    def store_dir(self) -> Path:
        return self.resolve(self.runtime.store_dir)


def problem(file: str, line: int | None, message: str) -> ConfigError:
    return ConfigError(f"{file}, line {line}: {message}" if line else f"{file}: {message}")


def located(file: str, lines: Mapping[Where, int | None], where: Where, message: str) -> ConfigError:
    line = next((lines[where[:n]] for n in range(len(where), -1, -1) if where[:n] in lines), None)
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in where)[1:]
    return problem(file, line, f"{path}: {message}" if path else message)
