"""An approval covers what it showed."""

# ruff: noqa: F811

import pytest

from conjure import AgentSpec
from conjure.projections.why import why
from tests.cli.shell import conjure
from tests.safety.project import place, project, write  # noqa: F401
from tests.tools.sessions import WAIT, asked, last_results, order

UNASKED = {"runtime": {"unconfined_shell": True}}


def bash(command):
    return "Bash", {"command": command}


def runs_unasked(rt, step, to):
    rt.send(to, order(step))
    if rt.wait_settled(timeout_s=WAIT) != "waiting":
        return True
    rt.approve(*rt.state.approvals, "deny")
    last_results(rt)
    return False


@pytest.mark.parametrize(
    ("flag", "printed", "covered"),
    [
        ("--always", "Bash for root, now and again with this command", [True, False, False]),
        ("--any-call", "any use of Bash by root", [True, True, False]),
        ("--any-agent", "any use of Bash by every agent", [True, True, True]),
    ],
)
def test_an_answer_lasts_for_what_it_prints(project, flag, printed, covered):
    rt = project.start(**UNASKED)
    child = rt.spawn("root", AgentSpec("child", permissions={"Bash": "ask"}))
    asked(rt, bash("echo a"))
    rt.shutdown()
    assert printed in conjure("approve", "s", flag).stdout
    last_results(rt := project.resume(rt))
    tries = [(bash("echo a"), "root"), (bash("echo a; echo b"), "root"), (bash("echo a"), child)]
    assert [runs_unasked(rt, *one) for one in tries] == covered
    assert not runs_unasked(rt, write("a", "x"), "root")
    assert ("allowed it for the session" in why(rt.events(), child, "Bash")["reason"]) == covered[2]


def test_always_covers_one_file_and_one_set_of_arguments(project):
    root = {"toolkits": ["py"], "permissions": {"py": "ask"}}

    def pay(to: str, usd: int):
        return "Paid."

    rt = project.start(root, toolkits={"py": [pay]})
    for step in (write("a", "x"), ("py__pay", {"to": "b", "usd": 1})):
        rt.approve(*asked(rt, step), "session")
        last_results(rt)
    steps = [write("a", "y"), write("b", "y"), *(("py__pay", {"usd": usd, "to": "b"}) for usd in (1, 1000))]
    assert [runs_unasked(rt, step, "root") for step in steps] == [True, False, True, False]


def test_an_approved_write_does_not_follow_a_link_to_a_file_that_was_not_shown(project):
    (project.work / "main.py").write_text("precious")
    rt = project.start()
    (call,) = asked(rt, write("notes.txt", "x"))
    (project.work / "notes.txt").symlink_to("main.py")
    rt.approve(call)
    assert "leads to main.py" in last_results(rt)[0] and (project.work / "main.py").read_text() == "precious"
