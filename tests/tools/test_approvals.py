import pytest

from conjure import AgentSpec, ConjureError, tool
from conjure.interpreters.records.verify import verify
from tests.tools.sessions import asked, do, last_results, logged, waiting
from tests.tools.watch import path_without_bubblewrap

APPEND = ("Bash", {"command": "echo x >> count"})


def write(name):
    return ("Write", {"path": name, "content": name})


def test_reading_is_free_and_each_change_asks(sessions):
    rt = sessions.open()
    edit = ("Edit", {"path": "a", "old_string": "a", "new_string": "b"})
    asked(rt, ("Glob", {"pattern": "*"}), write("a"), write("a"), edit, APPEND, ("Read", {"path": "a"}))
    assert not (rt.workspace / "a").exists()
    for name in ("Write", "Write", "Edit", "Bash"):
        (call,) = waiting(rt)
        assert rt.state.tools[call].name == name
        rt.approve(call)
    assert last_results(rt)[-1] == "b"


def test_for_the_agent_covers_that_tool_only_and_survives_a_restart(sessions):
    rt = sessions.open()
    first, _ = asked(rt, [write("a"), write("b")])
    rt.approve(first, "agent")
    assert len(last_results(rt)) == 2
    rt = sessions.restart(rt)
    do(rt, write("c"))
    assert sorted(path.name for path in rt.workspace.iterdir()) == ["a", "b", "c"]
    assert len(asked(rt, APPEND)) == 1


def test_the_model_sees_the_reason_for_a_no(sessions):
    rt = sessions.open()
    rt.approve(*asked(rt, write("a")), "deny", "Use the drafts folder.")
    (result,) = last_results(rt)
    assert "denied" in result and "Use the drafts folder." in result
    assert not logged(rt, "tool_started")


def test_a_grandchilds_request_survives_a_restart_and_runs_once(sessions):
    rt = sessions.open()
    grandchild = rt.spawn(rt.spawn("root", AgentSpec("child")), AgentSpec("grandchild", sandbox_dir="deep"))
    (call,) = asked(rt, APPEND, to=grandchild)
    rt = sessions.restart(rt)
    assert waiting(rt) == [call]
    rt.approve(call)
    with pytest.raises(ConjureError, match="not waiting for approval"):
        rt.approve(call)
    assert last_results(rt) == ["[No output.]"]
    assert (rt.workspace / "deep" / "count").read_text() == "x\n"


def test_auto_approve_opens_ask_and_never_deny(sessions):
    rt = sessions.open({"permissions": {"Bash": "deny"}}, auto_approve=True)
    wrote, refused = do(rt, write("a"), APPEND)
    assert "Wrote" in wrote and "denied" in refused
    assert [path.name for path in rt.workspace.iterdir()] == ["a"]
    assert "Bash" not in sessions.server.requests[0].tools


def test_auto_approve_on_resume_answers_what_waits(sessions):
    rt = sessions.open()
    asked(rt, write("a"))
    assert last_results(sessions.restart(rt, auto_approve=True)) == ["Wrote 1 bytes to a."]


def test_nobody_is_asked_about_a_call_that_cannot_run(sessions):
    (result,) = do(sessions.open(), ("Write", {"path": "a"}))
    assert "content" in result


def test_a_child_gets_no_more_than_its_parent(sessions):
    rt = sessions.open({"permissions": {"Bash": "deny"}})
    beyond = [
        {"permissions": {"Bash": "allow"}},
        {"permissions": {"Write": "allow"}},
        {"tools": ["Network"]},
        {"sandbox_dir": "../other"},
        {"sandbox_dir": "/"},
    ]
    answers = do(rt, [("Spawn", {"role_prompt": "child", **more}) for more in beyond])
    assert all("no_capability" in answer for answer in answers) and list(rt.state.agents) == ["root"]


@pytest.mark.parametrize(("key", "advice"), [("bash", "Did you mean Bash"), ("py/bundle", "is a bundle")])
def test_a_permission_that_would_match_nothing_is_refused(sessions, key, advice):
    rt = sessions.open(toolkits={"py": [tool(lambda: 1)]})
    with pytest.raises(ConjureError, match=advice):
        rt.spawn("root", AgentSpec("child", permissions={key: "deny"}))


@pytest.mark.slow
def test_an_unconfined_shell_says_so_and_asks_unless_the_config_opts_out(sessions, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", path_without_bubblewrap(tmp_path))
    root = {"permissions": {"Bash": "allow"}}
    rt = sessions.open(root, auto_approve=True)
    for _ in range(2):
        rt.approve(*asked(rt, APPEND), "session")
        assert last_results(rt) == ["[No output.]"]
    assert sum("not confined" in str(note.data) for note in logged(rt, "noted")) == 2
    assert do(sessions.open(root, runtime={"unconfined_shell": True}), APPEND) == ["[No output.]"]


def test_verify_runs_no_tool(sessions):
    rt = sessions.open(auto_approve=True, runtime={"unconfined_shell": True})
    do(rt, APPEND)
    rt.shutdown()
    assert verify(rt.session_dir).ok and (rt.workspace / "count").read_text() == "x\n"
