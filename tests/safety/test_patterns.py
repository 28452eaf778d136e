"""Permissions by command and domain, from the config to `conjure why`."""

# ruff: noqa: F811

from pathlib import Path

import pytest
from attrs import evolve

from conjure import AgentSpec, ConfigError
from conjure.interpreters.config.load import load_config
from conjure.interpreters.runtime.changes import widenings
from conjure.kernel import events as ev
from conjure.projections.audit import audit
from tests.cli.shell import conjure
from tests.kernel.table import Table
from tests.kernel.test_patterns import DOCS, PYTEST, TOOLS, events, reach
from tests.orgs.office import write_org
from tests.safety.project import place, project  # noqa: F401
from tests.tools.sessions import do

UNCONFINED = {"unconfined_shell": True}  # so that `allow` holds where there is no bubblewrap
ROOT = "root:\n  role_prompt: Help.\n  permissions:\n    Read: allow\n"
ROLE = "org:\n  name: Team\n  agents:\n  - role: Lead\n    permissions:\n"
HOLDERS = {"root": (ROOT, 4, 5), "role": (ROLE, 6, 6), "workflow": ("workflow:\n  permissions:\n", 4, 3)}


def loaded(holder, *entries):
    text, indent, _ = HOLDERS[holder]
    Path("conjure.yaml").write_text(text + "".join(f"{' ' * indent}{entry}\n" for entry in entries))
    return load_config(Path("conjure.yaml"), {})


def test_the_config_keeps_one_spelling():
    entries = ("bash ( cat  'a b/__c' ): deny", "Bash(git push:*): ask", "network(Docs.Example.org.): allow")
    assert loaded("root", *entries).root.permissions == {
        "Read": "allow",
        "Bash(cat a\\ b/__c)": "deny",
        "Bash(git push:*)": "ask",
        "Network(docs.example.org)": "allow",
    }
    with pytest.raises(ConfigError, match="line 6.*set twice"):
        loaded("root", "Bash(rm *): deny", "bash(rm  *): allow")


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(
    ("key", "problem"),
    [
        ("Bash(pytest tests/*", "closing bracket"),
        ("Bsah(pytest *)", "Bash"),
        ("Bash()", "empty pattern"),
        ("Bash(cd x && make)", "judged alone"),
        ("Network(https://x/)", "a domain alone"),
        ("Write(src/*)", "only Bash and Network"),
    ],
)
def test_a_slip_is_an_error_with_its_line(holder, key, problem):
    with pytest.raises(ConfigError, match=f"line {HOLDERS[holder][2]}.*{problem}"):
        loaded(holder, f"{key}: deny")


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(
    ("old", "new", "notice"),
    [
        ("", "Bash(ls *): allow", "has Bash(ls *): allow, where it had ask"),
        ("Bash(ls a): allow", "Bash(ls *): allow", "has Bash(ls *): allow"),
        ("Bash(rm *): deny", "", "has Bash(rm *): ask, where it had deny"),
        ("Bash(git *): allow, Bash(* -f): ask", "Bash(git *): allow", "no longer has Bash(* -f): ask"),
        ("", "Network(a.org): allow", "gets Network"),
        ("Network(a.org): allow", "Network(*.org): allow", "has Network(*.org): allow"),
        ("Network(*): allow", "Network(*): allow, Network(db): allow", "has Network(db): allow"),
        ("Bash(ls *): allow", "Bash(ls a): allow, Bash(rm *): deny", None),
        ("Network(a.org): allow", "Network(a.org:443): allow", None),
    ],
)
def test_a_change_that_widens_is_noticed(holder, old, new, notice):
    found = widenings(*(loaded(holder, "Glob: allow", *text.split(", ")) for text in (old, new)))
    assert notice in " ".join(found) if notice else found == []


def test_a_session_obeys_its_patterns_and_asks_before_it_widens_them(project):
    rules = {"Bash": "deny", "Bash(echo *)": "allow", "Bash(> out/__*)": "allow"}
    (project.work / "out").mkdir()
    rt = project.start({"permissions": rules}, runtime=UNCONFINED)
    _, refused = do(rt, *(("Bash", {"command": text}) for text in ("echo a >out/__a", "echo b >b")))
    assert [path.name for path in project.work.rglob("*")] == ["out", "__a"] and "is denied" in refused
    rt.shutdown()
    project.write({"permissions": rules | {"Bash(> *)": "allow"}}, runtime=UNCONFINED)
    assert (
        "root has Bash(> *): allow, where it had deny"
        in conjure("resume", "s", "--task", "More.", code=2).stderr
    )


def test_a_role_has_its_own_patterns(project):
    rules = {"Bash(pytest *)": "allow", "Network(a.org)": "allow"}
    lead = {"role": "Lead", "persona": "Leads.", "tools": ["Bash"], "permissions": rules}
    aide = {"role": "Aide", "persona": "Aids.", "reports_to": "Lead", "tools": ["Bash"]}
    write_org(project.server, [lead, aide], UNCONFINED)
    project.server.respond = lambda request: "Done."
    conjure("run", "--task", "Go.", "--session", "s")
    for role, target, answer in (
        ("Lead", "Bash(pytest -q)", "may use Bash(pytest -q)."),
        ("Lead", "Bash(ls)", "with the user's approval"),
        ("Lead", "Network(a.org)", "Yes."),
        ("Lead", "Network(b.org)", "No."),
        ("Aide", "Bash(pytest -q)", "approv"),
        ("Aide", "Network(a.org)", "No."),
    ):
        assert answer in conjure("why", "s", role, target).stdout
    conjure("audit", "s")


def test_why_names_the_patterns_and_who_set_them(project):
    rt = project.start({"permissions": PYTEST | {"Network(*.a.org)": "allow"}}, runtime=UNCONFINED)
    child = rt.spawn("root", AgentSpec("Help.", permissions={"Bash(pytest -x *)": "deny"}))
    rt.shutdown()
    for target, *expected in (
        ("Bash", "Yes.", "Bash(pytest *): allow", "For all else: root/1 may use Bash each time"),
        (
            "Bash(pytest -q)",
            "Yes. root/1 may use Bash(pytest -q).",
            "@user set Bash(pytest *) to allow for root",
        ),
        ("Bash(pytest -x)", "No.", "root set Bash(pytest -x *) to deny for root/1"),
        ("Bash(pytest; sudo rm x)", "No."),
        ("Network", "Yes. root/1 has Network(*.a.org): allow."),
        ("Network(X.a.org:443)", "Yes."),
        ("Network(a.org)", "No."),
        ("Merge", "Yes. root/1 may use Merge each time that the user approves.", "spawned root with Write"),
    ):
        said = conjure("why", "s", child, target).stdout
        assert all(part in said for part in expected), said


@pytest.mark.parametrize(
    ("kind", "change", "violation"),
    [
        (ev.ToolRequested, {"args": {"command": "curl; ls"}}, "without the user's approval"),
        (ev.ToolRequested, {"args": {"command": "curl $(( X ))"}}, "without the user's approval"),
        (ev.ToolRequested, {"args": {"command": "env rm x"}}, "was denied"),
        (ev.Connected, {"host": "b.org"}, "reached b.org"),
        (ev.Connected, {"port": 22}, "reached a.example.org"),
    ],
)
def test_the_audit_finds_a_call_that_a_pattern_should_have_stopped(kind, change, violation):
    more = {"Bash(curl *)": "allow", "Bash(env *)": "allow", "Network(*:22)": "deny"}
    t = Table(tools=TOOLS, permissions=DOCS | PYTEST | more)
    assert reach(t, "root", "a.example.org:443") == [False] and audit(events(t))["violations"] == []
    forged = [evolve(event, **change) if isinstance(event, kind) else event for event in events(t)]
    (found,) = audit(forged)["violations"]
    assert violation in found["text"]
