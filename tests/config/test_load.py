import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from attrs import evolve, fields_dict
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from conjure.interpreters.config import model, schema
from conjure.interpreters.config.load import freeze, load_config, thaw
from conjure.kernel.spec import AgentSpec, Limits
from conjure.support.errors import ConfigError
from conjure.support.model_settings import MODEL_SETTINGS

FULL = """\
llms:
  default:
    provider: openai_compatible
    model: some-model
    base_url: http://127.0.0.1:8000/v1
    api_key_env: MY_KEY
    max_tokens: 4096
    pricing: {input: 3, output: 15, cached_input: 0.3}
    headers: {X-Team: "${TEAM}"}
models: {allow: ["*"], default: default/some-model, notes: {}}
runtime: {store_dir: store, durability: os, max_depth: 3}
mcp_servers:
  files: {command: mcp-server-filesystem, args: [docs, 8080], env: {DEBUG: true}}
python_tools: {maths: [tools:add]}
toolbase: {authority: [calculator]}
workflow: {tools: [Read], sandbox_dir: .}
root:
  role_prompt: |
    Répondez with {"a": 1}, ${X} and [bold].
    Be brief.
  llm: default
  tools: [primitive, Bash]
  toolkits: [files, calculator__add]
  permissions: {Bash: deny}
  budget: 2.50
"""
ORG = """\
org:
  name: Launch team
  deliberation: first-valid
  validator: {schema: {type: object}}
  agents:
    - {role: Lead, persona: Sets the scope., memory: persistent}
    - {role: 品質 担当, reports_to: Lead, tools: [notion]}
"""


def load(text, encoding="utf-8"):
    Path("conjure.yaml").write_bytes(text.encode(encoding))
    return load_config("conjure.yaml")


def error_of(text):
    with pytest.raises(ConfigError) as caught:
        load(text)
    return str(caught.value)


def test_a_file_becomes_typed_values(place):
    config = load(FULL)
    assert config.root == AgentSpec(
        role_prompt='Répondez with {"a": 1}, ${X} and [bold].\nBe brief.\n',
        llm="default",
        tools=("primitive", "Bash"),
        toolkits=("files", "calculator__add"),
        permissions={"Bash": "deny"},
        budget=2.5,
    )
    assert config.runtime.limits == Limits(max_depth=3)
    assert config.store_dir == place / "store"
    assert config.mcp_servers["files"].args == ("docs", "8080")
    assert config.mcp_servers["files"].env == {"DEBUG": "true"}
    assert config.llms["default"].headers == {"X-Team": "${TEAM}"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_however_a_file_is_saved_it_reads_the_same(encoding, ending):
    assert load(FULL.replace("\n", ending), encoding) == load(FULL)


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("provider: openai_compatible", "Provider: OpenAI-Compatible  "),
        ("Bash: deny", "bash: Deny"),
        ("budget: 2.50", 'budget: "$2.50"'),
        ("budget: 2.50", "budget: 2.5 USD"),
        ("max_tokens: 4096", "max-tokens: '4096'"),
        ("[primitive, Bash]", "Primitive, bash"),
        ("llm: default", "llm: Default"),
        ("  llm: ", "\xa0\xa0llm:\xa0"),
        ("llms:", "```yaml\nllms:"),
        ("    max_tokens: 4096", "    <<: {max_tokens: 4096, model: other}"),
    ],
)
def test_what_has_one_meaning_is_understood(clean, typed):
    assert clean in FULL
    assert load(FULL.replace(clean, typed)) == load(FULL)


@pytest.mark.parametrize(
    ("clean", "typed", "line", "words"),
    [
        ("provider: openai_compatible", "provider: antropic", 3, "Did you mean 'anthropic'?"),
        ("  budget: 2.50", "  budgte: 2.50", 25, "Did you mean 'budget'?"),
        ("  budget: 2.50", "budget: 2.50", 25, "under root"),
        ("  budget: 2.50", "  llm: default", 25, "already set on line 21"),
        ("  budget: 2.50", "  LLM: default", 25, "already set on line 21"),
        ("  budget: 2.50", "\tbudget: 2.50", 25, "a tab"),
        ("budget: 2.50", "budget: 1,000", 25, "Write 1000 or 1.000"),
        ("budget: 2.50", "budget: -1", 25, "out of range"),
        ("budget: 2.50", "budget: nan", 25, "out of range"),
        ("budget: 2.50", "budget: true", 25, "not an amount"),
        ("budget: 2.50", "budget: €5", 25, "not an amount in USD"),
        ("budget: 2.50", "output_schema: {type: objet}", 25, "not a JSON Schema"),
        ("max_depth: 3", "max_agents: 1,000", 11, "without commas"),
        ("max_depth: 3", "max_depth: 2.5", 11, "whole number"),
        ("llm: default", "llm: defualt", 21, "Did you mean 'default'?"),
        ("[primitive, Bash]", "[primitive, Bsah]", 22, "Did you mean 'Bash'?"),
        ("[primitive, Bash]", "[files]", 22, "under toolkits"),
        ("[primitive, Bash]", "[primitive, Bash", 22, "flow sequence"),
        ("[files, calc", "[flies, calc", 23, "Did you mean 'files'?"),
        ("Bash: deny", "Bash: no", 24, "allow, ask, deny"),
        ("Bash: deny", "Shell: deny", 24, "no tool or toolkit 'Shell'"),
        ("Bash: deny", "Bash: deny, bash: allow", 24, "twice"),
        ("model: some-model", "model: a: b", 4, "in quotes"),
        ("model: some-model", "model: !!python/name:os.getcwd ''", 4, "tags"),
        ("model: some-model", "model: \x07", 4, "U+0007"),
        ("    base_url: http://127.0.0.1:8000/v1\n", "", 2, "needs base_url"),
        ("http://127.0.0.1", "127.0.0.1", 5, "Write it like http://"),
        ("command: mcp-server-filesystem, ", "", 13, "either command"),
        ("{maths:", "{files:", 14, "another toolkit"),
        ("{maths:", "{a__b:", 14, "single '_'"),
        ("budget: 2.50\n", f"budget: 2.50\n{ORG}", 26, "not both"),
    ],
)
def test_a_mistake_is_named_with_its_line(clean, typed, line, words):
    message = error_of(FULL.replace(clean, typed))
    assert message.startswith(f"conjure.yaml, line {line}: ")
    assert words in message


@pytest.mark.parametrize("key", ["api_key", "api_key_env", "base_url"])
def test_a_key_in_the_wrong_place_is_not_repeated(key):
    message = error_of(f"llms:\n  a:\n    provider: openai\n    {key}: sk-not-a-real-key-123\n")
    assert "line 4" in message
    assert "sk-not" not in message


def test_text_that_looks_like_another_type_stays_as_typed():
    config = load("llms: {a: {provider: ollama, model: 3.10}}\nroot: {role_prompt: 2026-01-01, label: 007}")
    assert (config.llms["a"].model, config.root.role_prompt, config.root.label) == (
        "3.10",
        "2026-01-01",
        "007",
    )


def test_an_org_is_read_with_its_names_made_canonical():
    org = load(ORG.replace("first-valid", "First_Valid").replace("reports_to: Lead", "reports_to: lead")).org
    assert org.deliberation == "first-valid"
    assert [(role.role, role.reports_to) for role in org.agents] == [("Lead", None), ("品質 担当", "Lead")]
    assert org.top.memory == "persistent"


@pytest.mark.parametrize(
    ("clean", "typed", "line", "words"),
    [
        ("reports_to: Lead", "reports_to: Laed", 7, "Did you mean 'Lead'?"),
        ("品質 担当", "LEAD", 7, "already a role 'Lead', on line 6"),
        ("memory: persistent", "reports_to: 品質 担当", 6, "Lead -> 品質 担当 -> Lead"),
        ("reports_to: Lead", "reports_to: 品質 担当", 7, "cycle"),
        ("reports_to: Lead, ", "", 7, "both report to nobody"),
        ("first-valid", "concensus", 3, "Did you mean 'consensus'?"),
        ("{schema:", "{judge: Is it good, schema:", 4, "exactly one"),
        ("role: Lead", "role: ' '", 6, "empty"),
    ],
)
def test_a_mistake_in_an_org_is_named_with_its_line(clean, typed, line, words):
    message = error_of(ORG.replace(clean, typed))
    assert f"line {line}: " in message
    assert words in message


@pytest.mark.parametrize(
    ("agents", "words"),
    [
        ("[]", "org.agents: this list cannot be empty"),
        ("[Lead]", "org.agents[0]: this takes keys and values"),
        ("[{persona: x}]", "org.agents[0]: add 'role'"),
        ("[{rol: Lead}]", "Did you mean 'role'?"),
    ],
)
def test_the_cause_is_named_and_not_what_follows_from_it(agents, words):
    assert words in error_of(f"org: {{agents: {agents}}}")


@pytest.mark.slow
def test_files_that_would_exhaust_memory_are_refused():
    levels = "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]\n" for n in range(12))
    assert "aliases" in error_of(f"a0: &a0 x\n{levels}")
    assert "aliases" in error_of(f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 300}]")
    assert "holds itself" in error_of("a: &a [*a]")
    assert "nested" in error_of("- " * 5000)
    assert "1 MB" in error_of("#" * 1_100_000)


def test_files_that_cannot_be_read_are_refused():
    with pytest.raises(ConfigError, match="line 19: this is not UTF-8"):
        load(FULL, "cp1252")
    with pytest.raises(ConfigError, match="conjure init"):
        load_config("absent.yaml")
    assert "keys and values" in error_of("just some words")


@pytest.mark.slow
@settings(derandomize=True, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.integers(0, len(ORG)), st.integers(0, 12), st.text(" \t\n:,-[]{}&*!|>'\"%#?a1", max_size=4))
def test_any_slip_gives_a_config_or_an_error_that_names_the_file(start, length, typed):
    try:
        config = load(ORG[:start] + typed + ORG[start + length :])
    except ConfigError as error:
        assert str(error).startswith("conjure.yaml")
    else:
        assert thaw(freeze(config), config.folder) == config


def test_an_outside_engine_gets_files_unless_tools_are_listed():
    def root(**spec):
        return load_config({"root": {"role_prompt": "x", **spec}}).root

    assert root(engine="codex").tools == ("primitive", "combinator", "filesystem")
    assert root(engine="codex", tools=["Read"]).tools == ("Read",)
    assert (root(engine="orchestral").engine, root(engine="orchestral").tools) == ("api", None)


def test_a_single_permission_wins_over_its_group():
    root = load("root: {role_prompt: x, permissions: {Bash: deny, filesystem: allow}}").root
    assert (root.permissions["Bash"], root.permissions["Write"]) == ("deny", "allow")


def test_without_llms_the_model_comes_from_the_keys():
    assert load_config({}).llms == {}
    Path(".env").write_text("OPENAI_API_KEY=sk-dummy-openai\n")
    assert {name: llm.provider for name, llm in load_config({}).llms.items()} == {"default": "openai"}


def test_servers_are_imported_from_another_program_s_file():
    servers = {
        "a": {"type": "stdio", "command": "one", "args": ["😀"], "alwaysAllow": []},
        "b": {"command": "two", "disabled": True},
        "c": {"command": "three"},
    }
    Path(".mcp.json").write_text(json.dumps({"mcpServers": servers}, indent="\t"), "utf-8-sig")
    config = load("mcp_config: .mcp.json\nmcp_servers: {c: {command: mine}}")
    assert config.mcp_servers == {
        "a": model.McpServerConfig("one", ("😀",)),
        "c": model.McpServerConfig("mine"),
    }
    Path(".mcp.json").write_text('{"mcpServers": {\n"a": {}}}')
    assert load("mcp_config: .mcp.json").mcp_servers["a"].skipped.startswith(".mcp.json, line 2: ")


@pytest.mark.parametrize(
    "text",
    [
        FULL,
        ORG,
        "",
        "toolbase: {authority: []}",
        "root: {role_prompt: x, budget: none}",
        "workflow: {budget: None}",
    ],
)
def test_a_frozen_config_thaws_to_the_same(text, place):
    config = load(text)
    assert config.budget_lifted == ("none" in text.lower())
    assert thaw(json.loads(json.dumps(freeze(config))), place) == config


def test_freezing_leaves_out_secrets_and_folders_and_thawing_finds_them_again(place):
    config = load(f"""
        runtime: {{store_dir: {place}/store}}
        mcp_servers:
          a: {{url: "https://x.test/mcp?api_key=secret-one", headers: {{Authorization: Bearer secret-two}}}}
          b: {{command: b, args: [--token, secret-333, "pg://me:secret-444@db"], env: {{A_KEY: secret-555}}}}
    """)
    frozen = freeze(config)
    assert "secret-" not in json.dumps(frozen)
    assert str(place) not in json.dumps(frozen)
    assert thaw(frozen, place) == evolve(config, runtime=model.RuntimeConfig(store_dir="store"))
    config.path.unlink()
    assert thaw(frozen, place).mcp_servers["b"].env == {"A_KEY": "[withheld]"}


def test_the_schema_has_every_field():
    top = schema.published()["properties"]
    assert set(top["root"]["properties"]) == set(fields_dict(AgentSpec))
    role, llm = top["org"]["properties"]["agents"]["items"], top["llms"]["additionalProperties"]
    assert set(role["properties"]) == set(fields_dict(model.RoleConfig))
    assert set(llm["properties"]) == set(fields_dict(model.LlmConfig)) - {"settings"} | set(MODEL_SETTINGS)


@pytest.mark.slow
def test_a_new_model_setting_needs_no_change_here():
    script = """
from conjure.support.model_settings import MODEL_SETTINGS
MODEL_SETTINGS["seed"] = {"type": "integer", "description": "Repeats a sample."}
MODEL_SETTINGS["stop"] = {"type": "array", "items": {"type": "string"}, "description": "Ends a reply."}
from conjure.interpreters.config.load import load_config
for stop in (["END"], [1], "END"):
    try:
        llm = {"provider": "offline", "Seed": "7", "stop": stop}
        print(load_config({"llms": {"a": llm}}).llms["a"].settings)
    except Exception as error:
        print(error)
"""
    shown = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert shown[0] == str({"seed": 7, "stop": ["END"]})
    assert all(line.startswith("config: llms.a.stop: ") for line in shown[1:])


def test_the_published_schema_serves_an_editor():
    for text in (FULL.replace("8080", "x").replace("true", "x"), ORG):
        jsonschema.validate(YAML(typ="safe").load(text), schema.published())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"root": {"role_prompt": "x", "budgte": 1}}, schema.published())
