"""An org's question to the user, and where its work ends up."""

import re
import shlex
from pathlib import Path

import pytest

from conjure import Runtime
from conjure.cli.server.serving import serve
from conjure.orgs import start_org
from conjure.testing.server import ModelServer, call, calls
from tests.cli.shell import conjure, report, write_config
from tests.orgs.office import TEAM, submit, tiers, write_org
from tests.terminal.screen import CONJURE, Terminal

ASK = call("Escalate", content="Which colour?", why="Only you know.")


@pytest.fixture
def server():
    with ModelServer(lambda request: submit("The plan.", name="docs/plan.md")) as server:
        write_org(server, TEAM[:1])
        yield server


def asks_first(request):
    return submit(request.results[-1].text, name="plan.md") if request.steps else ASK


@pytest.mark.slow
@pytest.mark.parametrize("address", ["root", "lead"])
def test_an_orgs_question_is_answered_and_sets_no_new_goal(server, address):
    server.respond = asks_first
    printed = conjure("run", "--session", "one", "--task", "Plan.", "--out", "my out", code=4).stderr
    assert "(Lead) asks you:\n  │ Which colour?" in printed and not Path("my out").exists()
    assert "as the answer" in conjure("send", "one", address, "Blue.").stdout
    conjure(*shlex.split(re.findall(r"conjure (resume .*)", printed)[0]))
    assert "Blue." in Path("my out/plan.md").read_text() and len(server.requests) == 2
    assert "resume one --task" in conjure("send", "one", "root", "More.", code=2).stderr

    with Runtime.from_config("conjure.yaml", session_id="live") as rt, serve(rt):
        start_org(rt, "Plan.")
        assert rt.wait_settled(timeout_s=60) == "waiting"
        assert report("send", "live", address, "Red.")["answers"]
        assert rt.wait_settled(timeout_s=60) == "done" and "Red." in rt.state.agents["root"].answer


@pytest.mark.slow
def test_the_repl_takes_the_answer_and_says_where_the_result_is(server):
    server.respond = asks_first
    shown = conjure("repl", input="Plan.\nBlue.\n").stderr
    assert "Blue." in Path(re.findall(r"Result: (.*)", shown)[0]).read_text()


@pytest.mark.slow
def test_out_keeps_a_file_that_is_different(server):
    done = conjure("run", "--session", "one", "--task", "Plan.", "--out", "out")
    assert "Result:\n  out/docs/plan.md  (Lead)" in done.stderr
    assert (plan := Path("out/docs/plan.md")).read_text() == "The plan."
    plan.write_text("My edits.")
    for command in (["rerun", "one"], ["resume", "one"]):
        (row,) = report(*command, "--out", "out")["artifacts"]
        assert row["is_result"] and Path(row["path"]) == Path("out/docs/plan-2.md").resolve()
    assert {path.name: path.read_text() for path in plan.parent.iterdir()} == {
        "plan.md": "My edits.",
        "plan-2.md": "The plan.",
    }
    assert Path(report("resume", "one")["artifacts"][0]["path"]).read_text() == "The plan."

    screen = Terminal([*CONJURE, "resume", "one", "--out", "out"])
    try:
        screen.shows("Replace it?")
        screen.enter("y")
        assert screen.exit_code() == 0 and plan.read_text() == "The plan."
    finally:
        screen.end()


def test_out_is_checked_before_anything_is_spent(server):
    Path("file").touch()
    for out, told in [("file", "is a file"), ("file/below", "is a file"), (".conjure/store/x", "protects")]:
        assert told in conjure("run", "--task", "Plan.", "--out", out, code=2).stderr
    assert "nothing was put" in conjure("run", "--task", "Plan.", "--out", "out", "--dry-run").stderr
    write_config(llms={"default": server.llm()}, root={"role_prompt": "Alone."})
    assert "no org" in conjure("run", "--task", "Plan.", "--out", "out", code=2).stderr
    assert not server.requests and not Path("out").exists()


def test_a_model_s_names_reach_no_protected_file_and_follow_no_link(server, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    Path("docs").symlink_to(elsewhere)
    names = ("prod.env", "docs/plan.md", "fine.md")
    server.respond = lambda request: calls(*(submit("x", name=name) for name in names))
    outcome = report("run", "--task", "Plan.", "--out", ".", code=1)
    assert all(f"{name} was not put" in outcome["reason"] for name in names[:2])
    assert Path("fine.md").exists() and not Path("prod.env").exists() and not list(elsewhere.iterdir())


def test_a_benchmark_does_not_wait_for_an_answer(server):
    def respond(request):
        return ASK if request.model == "cheap" or not request.turn_steps else submit("It is 4.")

    server.respond = respond
    Path("tasks.yaml").write_text("- {task: Double 2, expect: 4}\n")
    org = {"agents": TEAM[:1], "routing": {"cheap": "small", "strong": "default"}}
    write_config(llms=tiers(server), org=org, runtime={"durability": "os"})
    runs = {run["arm"]: run for run in report("benchmark", "tasks.yaml")["runs"]}
    assert (runs["cheap"]["status"], runs["cheap"]["passed"], runs["strong"]["passed"]) == (
        "waiting",
        False,
        True,
    )


def test_the_trail_shows_a_named_submission_as_its_text(server):
    server.respond = lambda request: submit("One.\nTwo.", name="plan.md")
    conjure("run", "--task", "Plan.")
    assert "[output]\n    # plan.md\n\n    One.\n    Two.\n" in conjure("trail", "latest").stdout
