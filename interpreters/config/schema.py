"""Every key of conjure.yaml, as a JSON Schema. The loader walks it, and editors read the published copy."""

from collections.abc import Iterable
from typing import Any

from attrs import fields

from conjure.interpreters.config.model import DELIBERATIONS, ENGINES, PROVIDERS
from conjure.kernel.model_settings import MODEL_SETTINGS
from conjure.kernel.models import OUTSIDE_ENGINES
from conjure.kernel.spec import PERMISSIONS, Limits

Schema = dict[str, Any]
IMPORT_PATH = r"^[^\W\d][\w.]*:[^\W\d][\w.]*$"


def _text(description: str, **more: Any) -> Schema:
    return {"type": "string", "description": description, **more}


def _choice(description: str, options: Iterable[str]) -> Schema:
    return {"enum": list(options), "description": description}


def _flag(description: str) -> Schema:
    return {"type": "boolean", "description": description}


def _count(description: str, minimum: int = 1) -> Schema:
    return {"type": "integer", "minimum": minimum, "maximum": 10**12, "description": description}


def _seconds(description: str) -> Schema:
    return {"type": "number", "minimum": 0.001, "maximum": 10**7, "description": description}


def _usd(description: str) -> Schema:
    return {"type": "number", "format": "usd", "minimum": 0, "maximum": 10**6, "description": description}


def _budget(description: str) -> Schema:
    return {"anyOf": [{"enum": ["none"]}, _usd("USD")], "description": description}


def _names(description: str) -> Schema:
    return {"type": "array", "format": "names", "items": {"type": "string"}, "description": description}


def _map(description: str, values: Schema, **more: Any) -> Schema:
    return {"type": "object", "additionalProperties": values, "description": description, **more}


def _section(description: str, required: Iterable[str] = (), /, **keys: Schema) -> Schema:
    section = {
        "type": "object",
        "description": description,
        "properties": keys,
        "additionalProperties": False,
    }
    return section | ({"required": list(required)} if required else {})


_STRING: Schema = {"type": "string"}
_URL = {"pattern": r"^(https?://[^\s/]\S*|\$\{.+)$", "examples": ["http://127.0.0.1:8000/v1"]}
_NAMED = {"propertyNames": {"pattern": r"^(?!.*__)[\w.-]+$"}}
_HEADERS = _map("HTTP headers. ${VAR} is read from the environment.", _STRING)
_ENGINE = _choice("What runs the agent. orchestral means api.", (*ENGINES, "orchestral"))
_LLM = _text("A name under llms.")
_MODEL = _text("A model id, as `conjure models` lists them.")
_PERMISSIONS = _map("Allow, ask or deny for each tool.", {"enum": list(PERMISSIONS[::-1])})
_TOOLKITS = _names("Outside tools: toolkit, toolkit/bundle or toolkit__tool.")
_WORKSPACE = _text("The folder that file tools and Bash are confined to.")
_JSON_SCHEMA: Schema = {"type": "object", "description": "A JSON Schema."}
_ROUTING = _section(
    "Models for the router, by their names under llms.",
    cheap=_text("Takes routine work."),
    strong=_text("Takes novel work."),
    escalation=_text("Takes work that failed repeatedly."),
)
_SETTINGS = _section("Model settings for this agent, over those of its llm.", **MODEL_SETTINGS)

LLM = _section(
    "One endpoint.",
    ["provider"],
    provider=_choice("Who serves the model.", PROVIDERS),
    model=_text("The model's name at the provider."),
    base_url=_text("The endpoint's address.", **_URL),
    api_key_env=_text(
        "The name of the variable that holds the key.", pattern=r"^[A-Za-z_]\w{0,39}$", examples=["MY_KEY"]
    ),
    discover=_flag("List every model that the endpoint serves."),
    region=_text("For bedrock and vertex.", pattern=r"^[a-z0-9-]+$", examples=["us-east-1"]),
    project=_text("For vertex: a Google Cloud project's id.", pattern=r"^[\w.:-]+$", examples=["my-project"]),
    api_version=_text("For azure, if not its v1 API."),
    **MODEL_SETTINGS,
    max_concurrency=_count("The most calls in flight."),
    context_window=_count("The model's window, in tokens."),
    pricing=_section(
        "USD per million tokens. Overrides the built-in prices.",
        ["input", "output"],
        input=_usd("Prompt tokens."),
        output=_usd("Reply tokens."),
        cached_input=_usd("Prompt tokens read from a cache."),
        cache_write=_usd("Prompt tokens written to a cache."),
    ),
    headers=_HEADERS,
    timeout_s=_seconds("How long a call may stay silent."),
    max_retries=_count("Retries of a call that failed for a passing reason.", 0),
    note=_text("Shown to agents that choose a model."),
    fallback=_text("The llm or model id to use once retries are spent."),
)

MCP_SERVER = _section(
    "Either command or url.",
    type=_choice("Optional: it follows from command or url.", ("stdio", "http", "streamable-http")),
    command=_text("The program to start."),
    args={"type": "array", "items": _STRING, "description": "Its arguments."},
    env=_map("Its variables. ${VAR} is read from the environment.", _STRING),
    cwd=_text("The folder that it starts in."),
    url=_text("A streamable HTTP endpoint.", **_URL),
    headers=_HEADERS,
    timeout_s=_seconds("How long one tool call may take."),
    disabled=_flag("Leave this server out."),
)

ROOT = _section(
    "The first agent.",
    ["role_prompt"],
    role_prompt=_text("Its instructions."),
    label=_text("A name to show."),
    engine=_ENGINE,
    llm=_LLM,
    model=_MODEL,
    tools=_names("Built-in tools, singly or by group."),
    permissions=_PERMISSIONS,
    toolkits=_TOOLKITS,
    grants=_names("Tools and toolkits that it may give without using them itself."),
    capabilities=_names("More addresses."),
    budget=_budget("USD for the whole tree. none lifts the command line's default."),
    sandbox_dir=_WORKSPACE,
    initial_message={"description": "Its first request."},
    output_schema=_JSON_SCHEMA,
    oneshot=_flag("It ends after its first reply."),
    models=_names("Patterns that narrow which models the tree may use."),
    routing=_ROUTING,
    phase=_text("Groups agents in cost reports."),
    settings=_SETTINGS,
)

ROLE = _section(
    "One role.",
    ["role"],
    role=_text("Its name.", minLength=1),
    persona=_text("Its instructions, or the name of a persona."),
    reports_to=_text("Its manager's role. Exactly one role has none."),
    tools=_names("Toolkits, integrations or built-in tools."),
    memory=_choice("persistent keeps its notes from run to run.", ("none", "persistent")),
    llm=_LLM,
    model=_MODEL,
    engine=_ENGINE,
    permissions=_PERMISSIONS,
    budget=_budget("USD for this role."),
    settings=_SETTINGS,
)

DELIBERATION: Schema = {
    "description": "How the org decides: a built-in mode, or module:function.",
    "anyOf": [{"type": "string", "pattern": IMPORT_PATH}, {"enum": list(DELIBERATIONS)}],
}
BUDGET = _budget("USD for the whole run. none lifts the command line's default.")

CONFIG = _section(
    "A conjure configuration.",
    llms=_map("Endpoints by name. Without it, the model comes from the keys found.", LLM, **_NAMED),
    models=_section(
        "Which models agents may use.",
        allow=_names("Patterns of model ids."),
        default=_text("The model of an agent that names none."),
        notes=_map("Advice for agents that choose, by model id or pattern.", _STRING),
    ),
    runtime=_section(
        "The store, the executor and the limits.",
        store_dir=_text("Where sessions are kept."),
        durability=_choice(
            "fsync survives a power cut; os survives a crash of the process.", ("fsync", "os")
        ),
        executor=_choice("Where the work runs.", ("local", "ray")),
        ray_address=_text("The Ray cluster to join."),
        unconfined_shell=_flag("Where Bash cannot be confined, obey allow all the same."),
        shell_timeout_s=_seconds("How long one Bash command may take."),
        **{
            limit.name: _count(f"A limit; {limit.default:,} by default.", int(limit.name != "max_depth"))
            for limit in fields(Limits)
        },
    ),
    sandbox=_section(
        "What file tools and the shell may touch and use.",
        unprotect=_names("Patterns, as in .gitignore, of protected files that agents may read and change."),
        memory_mb=_count("The most memory that one command may use; 4,096 by default.", 16),
        max_processes=_count("The most processes and threads of one command; 512 by default.", 8),
        tmp_mb=_count("The size of a command's /tmp, and of its /dev/shm; 1,024 by default."),
    ),
    mcp_servers=_map("MCP servers by toolkit name, in the shape of .mcp.json.", MCP_SERVER, **_NAMED),
    mcp_config=_text("An .mcp.json file whose servers are added."),
    python_tools=_map("Python tools by toolkit name.", _names("module or module:function."), **_NAMED),
    toolbase=_section(
        "Toolkits installed with toolbase.",
        ["authority"],
        authority=_names("The toolkits, bundles or tools that may be granted."),
        loadout=_text("A saved loadout, which narrows and pins what authority names."),
    ),
    engines=_section(
        "Options of the outside engines.",
        **{name: {"type": "object", "description": f"Options of {name}."} for name in OUTSIDE_ENGINES},
    ),
    workflow=_section(
        "The most that a workflow script can give its agents.",
        tools=_names("Built-in tools, singly or by group."),
        sandbox_dir=_WORKSPACE,
        toolkits=_TOOLKITS,
        permissions=_PERMISSIONS,
        budget=BUDGET,
    ),
    root=ROOT,
    org=_section(
        "An org chart, in place of root.",
        ["agents"],
        name=_text("Shown in reports; its roles' memory is kept under it."),
        deliberation=DELIBERATION,
        max_rounds=_count("Rounds before the org gives up."),
        budget=BUDGET,
        routing=_ROUTING,
        validator=_section(
            "What the org's result must pass. Give one of the three.",
            schema=_JSON_SCHEMA,
            command=_text("A confined command that must exit 0."),
            judge=_text("The criteria by which a model judges."),
        ),
        sandbox_dir=_WORKSPACE,
        agents={"type": "array", "items": ROLE, "minItems": 1, "description": "The roles."},
    ),
)


def published() -> Schema:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "conjure.yaml", **CONFIG}
