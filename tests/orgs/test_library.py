"""Memory, templates, personas, integrations and mistakes in the file."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from conjure.interpreters.config.integrations import PRESETS, how_to_add, snippet
from conjure.interpreters.config.load import load_config
from conjure.interpreters.config.roles import Staff
from conjure.interpreters.runtime.settings import build_settings
from conjure.interpreters.store.org_records import MAX_NOTES, Records
from conjure.interpreters.tools.mcp_client.servers import Server
from conjure.support.errors import ConfigError
from conjure.testing.server import ModelServer, call, calls
from tests.cli.shell import conjure, report, write_config
from tests.orgs.office import TEAM, artifacts, looked_at, run, submit, write_org

GIT = shutil.which("git")
LLMS = "llms: {default: {provider: openai_compatible, model: m, base_url: 'http://unused.invalid/v1'}}\n"


@pytest.mark.slow
def test_a_note_is_recalled_in_the_next_run_of_that_org_and_role_until_it_is_forgotten():
    def respond(req):
        if "prefers tea" in req.system:
            return submit("recalled")
        return calls(submit("blank"), call("Remember", note="The client prefers tea."))

    agents = [TEAM[0] | {"memory": "persistent"}, TEAM[1] | {"memory": "persistent"}]
    with ModelServer(respond) as server:
        write_org(server, agents)
        first, view = run()
        assert (first["result"], view["memory"][0]["remembered"]) == ("blank", ["The client prefers tea."])
        write_org(server, agents, name=" Team\xa0")
        second, view = run()
        assert second["result"] == "recalled"
        assert [role["recalled"] for role in view["memory"]] == [["The client prefers tea."], []]
        write_org(server, agents, name="Other")
        assert run()[0]["result"] == "blank"
        assert [(note["org"], note["role"]) for note in report("memory")] == [
            ("Other", "Lead"),
            ("Team", "Lead"),
        ]
        conjure("memory", "forget", code=2)
        assert "Several orgs" in conjure("memory", "forget", "--role", "lead", code=2).stderr
        assert conjure("memory", "forget", "--org", "team").stdout == "Forgot 1 note.\n"
        assert "Team" not in conjure("memory", "list").stdout
        write_org(server, agents)
        assert run()[0]["result"] == "blank"
    assert looked_at(second["session"])["memory"][0]["recalled"] == ["The client prefers tea."]


def test_notes_are_bounded_and_writers_at_once_lose_none(tmp_path):
    def write(writer):
        for n in range(5):
            Records(tmp_path).remember("org", "role", f"{writer}.{n}", "s")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert len(Records(tmp_path).notes()) == 20
    for writer in range(4, 4 + MAX_NOTES // 5):
        write(writer)
    notes = [row["note"] for row in Records(tmp_path).notes()]
    assert len(notes) == MAX_NOTES and notes[0] == "4.0"


@pytest.mark.parametrize(
    ("template", "roles"),
    [
        ("startup-5", "CEO, CPO, TechLead, Designer, QA"),
        ("product-squad", "CPO, PM, TechLead, QA"),
        ("growth-squad", "CMO, Growth, Designer, Analyst"),
        ("creative-agency", "CD, Copywriter, Art Director, PM"),
    ],
)
def test_a_template_runs_dry_with_no_key_and_needs_only_one(template, roles, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "dummy-key")
    conjure("init", "--template", template)
    assert conjure("check").stderr == ""
    monkeypatch.delenv("OPENAI_API_KEY")
    _, view = run("Plan a launch.", "--dry-run")
    assert {row["from"] for row in view["trail"] if row["type"] == "output"} == set(roles.split(", "))
    assert all(len(role["persona"]) > 80 for role in view["roles"])
    assert "Plan a launch." in artifacts()["result.md"]


def test_personas_come_from_a_folder_or_a_git_url(tmp_path, monkeypatch):
    source = tmp_path / "shared"
    source.mkdir()
    (source / "Night Nurse.md").write_bytes("---\r\ntitle: x\r\n---\r\nYou watch the ward.".encode("utf-16"))
    (source / "README.md").write_text("Not a persona.")
    (tmp_path / "private.txt").write_text("Mine.")
    (source / "link.md").symlink_to(tmp_path / "private.txt")
    assert "1 persona " in conjure("personas", "add", source).stdout
    write_config(org={"agents": [{"role": "Lead", "persona": "night-nurse"}]})
    assert run("Go.", "--dry-run")[1]["roles"][0]["persona"] == "You watch the ward."

    monkeypatch.setenv("PATH", str(Path(GIT).parent))
    (source / "Night Nurse.md").write_text("You do the rounds.")
    for words in ("init -q", "add .", "-c user.name=t -c user.email=t@example.invalid commit -qm personas"):
        subprocess.run([GIT, *words.split()], cwd=source, check=True)
    assert "--force" in conjure("personas", "add", source.as_uri(), code=2).stderr
    conjure("personas", "add", source.as_uri(), "--force")
    assert conjure("personas", "show", "Night Nurse").stdout == "You do the rounds.\n"
    assert {"night-nurse", "ceo"} <= {persona["name"] for persona in report("personas")}
    assert "could not clone" in conjure("personas", "add", (tmp_path / "none").as_uri(), code=2).stderr


def test_a_role_runs_without_an_integration_that_is_not_set_up():
    with ModelServer([submit("Done.")]) as server:
        write_org(server, [{"role": "Lead", "tools": ["github"], "permissions": {"github": "ask"}}])
        shown = conjure("run", "--task", "Go.")
    assert server.requests[0].tools == ["Escalate", "Submit", "ReadOutput"]
    assert snippet("github") in shown.stderr
    assert "conjure config set GITHUB_CLIENT_SECRET\nconjure login github" in shown.stderr


def test_the_advice_for_several_integrations_is_one_block_that_can_be_pasted():
    org = "org: {agents: [{role: A, tools: [notion, github]}, {role: B, reports_to: A, tools: [slack]}]}\n"
    [advice] = staff_of(org).warnings
    block = advice[advice.index("mcp_servers:\n") : advice.index("Then run")]
    assert staff_of(org + block).warnings == []


def test_a_validator_that_would_not_work_is_pointed_out_before_anything_is_spent():
    Path("check.py").touch()
    org = "org:\n  agents: [{role: A}]\n  validator: {command: python3 check.py}\n"
    with pytest.raises(ConfigError, match=r"line 3.*cannot find check\.py.*sandbox_dir"):
        staff_of(org)
    assert staff_of(f"{org}  deliberation: first-valid\n  sandbox_dir: .").warnings == []


def staff_of(text):
    Path("conjure.yaml").write_text(text)
    config = load_config("conjure.yaml")
    return Staff(config, build_settings(config, {}))


@pytest.mark.parametrize("name", PRESETS)
def test_each_preset_is_a_valid_config(name):
    staff = staff_of(f"{snippet(name)}\norg: {{agents: [{{role: A, tools: [{name}]}}]}}\n")
    assert (staff.roles[0]["spec"]["toolkits"], staff.warnings) == ([name], [])


@pytest.mark.parametrize("name", ["notion", "linear", "jira", "github", "slack", "sentry"])
def test_a_hosted_preset_logs_in_by_oauth_and_says_how(name):
    Path("conjure.yaml").write_text(f"{LLMS}{snippet(name)}\n")
    config = load_config("conjure.yaml")
    assert Server(name, config.mcp_servers[name], config, {}).logs_in
    assert how_to_add({name: ["A"]}).endswith(f"\nconjure login {name}")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("    - {role: B, reports_to: A, tools: [githb]}", "Did you mean 'github'?"),
        ("    - {role: B, reports_to: C}", "there is no role 'C'"),
        ("    - {role: a, reports_to: A}", "already a role"),
        ("    - {role: B}", "both report to nobody"),
        ("    - {role: B, reports_to: B}", "cycle"),
        ("    - {role: parent, reports_to: A}", "keeps 'parent' for itself"),
        (f"    - {{role: {'B' * 201}, reports_to: A}}", "up to 200 characters"),
        ("    - {role: B, persona: Finds bugs, and reports them., reports_to: A}", "in quotes"),
        ("  deliberation: vote", "hierarchy"),
        ("  deliberation: nowhere:mode", "cannot import nowhere"),
        ("  deliberation: json:dumps", "must be a generator"),
        ("  routing: {cheap: default/none}", "No model answers"),
    ],
)
def test_a_mistake_gets_its_line_and_cause_and_leaves_no_session(line, cause):
    Path("conjure.yaml").write_text(f"{LLMS}org:\n  agents:\n    - role: A\n{line}\n")
    for command in (["check"], ["run", "--task", "Go."]):
        error = conjure(*command, code=2).stderr
        assert "line 5" in error and cause in error
    assert not Path(".conjure").exists()
