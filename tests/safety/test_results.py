"""Stale, partial and unchecked results never pass as good."""

# ruff: noqa: F811

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from conjure import Runtime
from conjure.interpreters.tools.workspace import Workspace
from conjure.testing import assert_replays
from conjure.testing.server import ModelServer, calls, http_error
from tests.cli.shell import conjure, report, write_config
from tests.orgs.office import (
    TEAM,
    artifacts,
    delegate,
    heard,
    looked_at,
    role_of,
    run,
    submit,
    vote,
    write_org,
)
from tests.safety.project import ALLOW, edit, place, project, read, write  # noqa: F401
from tests.tools.sessions import do, order, results

BUGS = (
    "found = await parallel([agent(name) for name in args])\nreturn {'bugs': [bug for bug in found if bug]}"
)


def run_bugs(*names, code=0):
    Path("bugs.py").write_text(BUGS)
    return report(
        "workflow",
        "run",
        "bugs.py",
        "--args",
        str(list(names)).replace("'", '"'),
        "--session",
        "s",
        code=code,
    )


def test_a_workflow_with_a_wrong_key_pauses_and_goes_on_once_it_is_right(monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-wrong-0123456789")
    with ModelServer(lambda request: "a bug", key="sk-right-0123456789") as server:
        write_config(llms={"default": server.llm(api_key_env="MY_KEY")})
        stopped = run_bugs("a", "b", code=1)
        assert (stopped["status"], stopped["result"]) == ("failed", None) and "api_key_env" in stopped[
            "reason"
        ]
        monkeypatch.setenv("MY_KEY", "sk-right-0123456789")
        resumed = report("resume", "s")
    assert (resumed["result"], resumed["failed"]) == ({"bugs": ["a bug", "a bug"]}, 0)
    assert_replays(".conjure/store/sessions/s")


def test_failed_calls_are_counted_and_a_workflow_with_nothing_else_fails():
    broken = {"a", "b"}
    with ModelServer(lambda r: http_error(500, "down") if r.last_user[-1] in broken else "a bug") as server:
        write_config(llms={"default": server.llm(max_retries=0)})
        nothing = run_bugs("a", "b", code=1)
        assert (nothing["result"], nothing["failed"]) == (None, 2) and "2 of 2" in nothing["reason"]
        broken.remove("a")
        partly = run_bugs("a", "b")
        assert (partly["result"], partly["failed"]) == ({"bugs": ["a bug"]}, 1)
        broken.clear()
        assert run_bugs("a", "b")["failed"] == 0
        broken.add("c")
        assert run_bugs("c", code=1)["result"] is None


@pytest.fixture
def workflow(project):
    policy = {"tools": ["filesystem"], "permissions": ALLOW | {"Bash": "allow"}, "sandbox_dir": "work"}
    project.write(workflow=policy, runtime={"unconfined_shell": True})
    for name in "ab":
        (project.work / name).write_text(f"old {name}")

    def run_again(*orders):
        """The agents' results, and how many of them ran."""
        before = len(project.server.requests)
        Path("w.py").write_text(f"return [await agent(text) for text in {list(orders)!r}]")
        answers = report("workflow", "run", "w.py", "--session", "s")["result"]
        assert_replays(".conjure/store/sessions/s")
        return list(map(results, answers)), sum(not r.steps for r in project.server.requests[before:])

    return run_again


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "change", "now"),
    [
        (read("a"), lambda work: (work / "a").write_text("new"), "new"),
        (read("a"), lambda work: (work / "a").unlink(), "does not exist"),
        (read("c"), lambda work: (work / "c").write_text("new"), "new"),
        (("Grep", {"pattern": "new"}), lambda work: (work / "c").write_text("new"), "c:1:new"),
        (("Glob", {"pattern": "*"}), lambda work: (work / "a").rename(work / "c"), "b\nc"),
        (
            ("Bash", {"command": "read text < a; echo $text"}),
            lambda work: (work / "a").write_text("new"),
            "new",
        ),
    ],
)
def test_a_call_runs_again_if_what_it_saw_has_changed_and_only_then(project, workflow, step, change, now):
    orders = order(step), order(read("b"))
    first, _ = workflow(*orders)
    (project.work / "b").touch()
    assert workflow(*orders) == (first, 0)
    change(project.work)
    second, ran = workflow(*orders)
    assert now in second[0][0] and ran == 1
    assert workflow(*orders) == (second, 0)


@pytest.mark.slow
def test_the_workflow_s_own_changes_make_no_call_run_twice(project, workflow):
    orders = order(read("a"), ("Grep", {"pattern": "old"})), order(read("a"), edit("a", "old", "new"))
    orders += (order(read("b"), ("Bash", {"command": "echo more >> b"})),)
    first, _ = workflow(*orders)
    assert workflow(*orders) == (first, 0) and (project.work / "b").read_text() == "old bmore\n"


@pytest.mark.parametrize("sandbox_dir", ["work", "."])
def test_a_fork_works_on_its_own_copy(project, sandbox_dir):
    home = Path(sandbox_dir).resolve()
    (home / "plan").write_text("the source's")
    (home / "link").symlink_to(home / "plan")
    (home / ".env").write_text("PRIVATE=1")
    for part in ("objects", "refs"):
        (home / ".git" / part).mkdir(parents=True)
    (home / ".git/HEAD").write_text("ref: refs/heads/main\n")
    (home / ".git/config").write_text('[remote "origin"]\n\turl = https://me:token@example.org/a\n')
    rt = project.start({"permissions": ALLOW, "sandbox_dir": sandbox_dir})
    do(rt, read("plan"))
    rt.shutdown()
    conjure(
        "fork", "s", "--at", rt.state.seq - 1, "--session", "f", "--task", order(write("plan", "the fork's"))
    )
    conjure("resume", "f", "--config", "conjure.yaml", "--task", order(write("new", "x")))
    copy = Runtime.replay(".conjure/store/sessions/f").workspace
    assert [(folder / "link").read_text() for folder in (home, copy)] == ["the source's", "the fork's"]
    assert (copy / "new").exists() and not (home / "new").exists()
    assert "PRIVATE" not in (copy / ".env").read_text() and not (copy / ".conjure").exists()
    assert "token" not in (copy / ".git/config").read_text()


# Dies at its first use of a file of this name, as a user's kill might find it.
KILLED_AT = """
import os, sys
from conjure.cli.commands.main import app
name = sys.argv.pop(1)
sys.addaudithook(lambda kind, args: kind == "open" and name in str(args[0]) and os.kill(os.getpid(), 9))
app()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [["fork", "s", "--at", "3", "--task", order()], ["export", "s", "-o", "out.tar.gz"]]
)
def test_a_fork_or_export_that_is_killed_leaves_nothing_in_sight(project, command):
    (project.work / "data.txt").write_text("x")
    rt = project.start()
    do(rt)
    rt.shutdown()
    before = sorted(os.listdir())
    killed = subprocess.run([sys.executable, "-c", KILLED_AT, "data.txt", *command], capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert sorted(os.listdir()) == before and [row["session"] for row in report("sessions")] == ["s"]
    conjure(*command)
    assert not [name for name in os.listdir(rt.session_dir.parent) if "partial" in name]


def test_every_version_of_an_artifact_and_every_goal_is_kept():
    def respond(request):
        role = role_of(request)
        if role != "Lead":
            return submit(f"{role}'s", name="notes.md")
        if "Shorter" in request.last_user:
            return submit("Version 2", name="plan.md")
        if heard(request) == "goal":
            return (
                "Asked."
                if request.turn_steps > 1
                else delegate(("Tester", "Writer")[request.turn_steps], "Go.")
            )
        return submit("Version 1", name="plan.md") if len(artifacts()) == 2 else "Waiting."

    with ModelServer(respond) as server:
        write_org(server, TEAM)
        run("Plan a launch, in French.", "--session", "s")
        conjure("resume", "s", "--task", "Shorter.")
    kept, view = artifacts(), looked_at("s")
    assert (kept["plan.v1.md"], kept["plan.md"]) == ("Version 1", "Version 2")
    by = {row["name"]: row["role"] for row in view["artifacts"]}
    assert by.keys() == kept.keys() and {by["notes.md"], by["notes.v1.md"]} == {"Tester", "Writer"}
    assert all(kept[name] == f"{by[name]}'s" for name in ("notes.md", "notes.v1.md"))
    assert "in French" in server.requests[-1].last_user and view["earlier_goals"] == [
        "Plan a launch, in French."
    ]


@pytest.mark.slow
def test_an_artifact_is_listed_though_its_role_ended_during_the_write(monkeypatch):
    is_writing, write = threading.Event(), Workspace.write

    def slow_write(workspace, path, data):
        if path.name == "notes.v1.md":
            is_writing.set()
            time.sleep(1)  # a slow disk, during which the lead hands in and so ends the team
        write(workspace, path, data)

    def respond(request):
        if (role := role_of(request)) != "Lead":
            return submit(f"{role}'s", name="notes.md")
        if heard(request) != "goal":
            assert is_writing.wait(30)
            return submit("The plan", name="plan.md")
        step = request.turn_steps
        return "Asked." if step > 1 else delegate(("Tester", "Writer")[step], "Go.")

    monkeypatch.setattr(Workspace, "write", slow_write)
    with ModelServer(respond) as server:
        write_org(server, TEAM)
        run("Plan a launch.", "--session", "s")
    by = {row["name"]: row["role"] for row in looked_at("s")["artifacts"]}
    assert {name: f"{role}'s" for name, role in by.items()} | {"plan.md": "The plan"} == artifacts()
    assert len(by) == 3
    assert "refused" not in conjure("log", "s").stdout


@pytest.mark.parametrize(("after", "shown"), [("cost(item: str)", "shop__cost"), ("price(sku: int)", "sku")])
def test_verify_with_a_config_shows_that_a_python_tool_changed(project, after, shown):
    module = "from conjure import tool\n\n@tool\ndef {}:\n    return 7\n"
    Path("shop.py").write_text(module.format("price(item: str)"))
    rt = project.start({"toolkits": ["shop"]}, python_tools={"shop": ["shop"]})
    do(rt, ("shop__price", {"item": "tea"}))
    rt.shutdown()
    assert "alters no request" in conjure("replay", "s", "--verify", "--config", "conjure.yaml").stderr
    Path("shop.py").write_text(module.format(after))
    assert shown in conjure("replay", "s", "--verify", "--config", "conjure.yaml", code=1).stderr
    with pytest.raises(AssertionError, match=shown):
        assert_replays(rt.session_dir, config="conjure.yaml")


@pytest.mark.parametrize("mode", ["hierarchy", "consensus"])
@pytest.mark.parametrize(("drafts", "code"), [(["prose", "{}"], 0), (["prose", "more prose"], 1)])
def test_a_validator_is_applied_in_every_mode(mode, drafts, code):
    left = list(drafts)
    with ModelServer(lambda r: submit(left.pop(0)) if role_of(r) == "Lead" else vote(True)) as server:
        write_org(server, deliberation=mode, max_rounds=2, validator={"schema": {"type": "object"}})
        outcome, _ = run(code=code)
    assert outcome["result"] == (None if code else "{}") and not left


def test_an_org_whose_result_cannot_be_written_fails():
    with ModelServer([calls(submit("A file.", name="a"), submit("Below it.", name="a/b"))]) as server:
        write_org(server)
        assert "a/b was not written" in run(code=1)[0]["reason"]


def test_the_model_and_the_report_are_told_of_a_toolkit_that_did_not_start(project):
    project.write({"toolkits": ["db"]}, mcp_servers={"db": {"command": "no-such-program"}})
    assert "done without: db" in report("run", "--task", order())["reason"]
    assert "failed to start: db" in project.server.requests[0].system


@pytest.mark.slow
def test_a_step_that_builds_on_one_that_ran_again_runs_again_too(project, workflow):
    orders = order(("Bash", {"command": "read text < a; echo $text > b"})), order(read("b"))
    assert workflow(*orders)[0][1] == ["old a\n"]
    (project.work / "a").write_text("new")
    second, ran = workflow(*orders)
    assert (second[1], ran) == (["new\n"], 2) and workflow(*orders) == (second, 0)
