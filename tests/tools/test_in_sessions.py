"""Tools under the runtime: workspaces, large output, secrets, interruption and restarts."""

import json
import re
import shutil
import sys
import threading

import pytest

from conjure import AgentSpec, Runtime, tool
from conjure.testing.server import call
from tests.files.stored import everything_in
from tests.tools import fake_mcp
from tests.tools.sessions import WAIT, do, order, results
from tests.tools.watch import STUBBORN_SHELL, Witness, until

FAKE = {"kit": {"command": sys.executable, "args": ["-S", fake_mcp.__file__]}}


def read(path):
    return ("Read", {"path": path})


def test_a_childs_workspace_lies_within_its_parents(sessions, tmp_path):
    rt = sessions.open(auto_approve=True)
    do(rt, ("Write", {"path": "plan", "content": "private"}))
    (rt.workspace / "link").symlink_to(tmp_path)
    child, linked = (rt.spawn("root", AgentSpec("child", sandbox_dir=name)) for name in ("sub", "link"))
    assert "outside" in do(rt, ("Write", {"path": "f", "content": "mine"}), read("../plan"), to=child)[1]
    assert do(rt, read("sub/f")) == ["mine"]
    assert "symlink" in do(rt, ("Glob", {"pattern": "**"}), to=linked)[0]


def test_no_child_can_move_into_the_store(sessions):
    other = sessions.open(auto_approve=True)
    do(other, ("Write", {"path": "f", "content": "private"}))
    rt = sessions.open({"sandbox_dir": "."})
    assert "store" in do(rt, read(str(rt.session_dir / "journal.jsonl")))[0]
    for folder in (rt.session_dir, other.workspace):
        child = rt.spawn("root", AgentSpec("child", sandbox_dir=str(folder.relative_to(rt.workspace))))
        assert "store" in do(rt, ("Grep", {"pattern": "."}), to=child)[0]


def test_files_work_in_a_linked_store_and_in_a_moved_session(sessions, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    rt = sessions.open(store="link/store", auto_approve=True)
    assert "Wrote" in do(rt, ("Write", {"path": "f", "content": "kept"}))[0]
    rt.shutdown()
    with Runtime.resume(shutil.copytree(rt.session_dir, tmp_path / "moved")) as moved:
        assert do(moved, read("f")) == ["kept"]


def test_two_megabytes_into_a_small_window_become_an_excerpt_and_a_handle(sessions):
    sessions.server.context_window = 8000
    root = {"tools": ["Read"], "toolkits": ["kit__big"]}
    rt = sessions.open(root, llm={"context_window": 8000}, mcp_servers=FAKE)
    answer = sessions.server.respond

    def page_on(request):
        if request.steps == 1:
            handle = re.search(r'"(root@[^"]+)"', request.results[0].text)[1]
            return call("ReadOutput", handle=handle, offset=1_000_000)
        return "done" if request.steps else answer(request)

    sessions.server.respond = page_on
    assert rt.ask("root", order(("kit__big", {})), timeout_s=WAIT) == "done"
    excerpt, page = (request.results[0].text for request in sessions.server.requests[1:])
    assert excerpt.startswith("line 000000") and "line 019999" in excerpt and len(excerpt) < 8000
    assert page.startswith("line 010000") and not sessions.server.rejected
    assert (rt.session_dir / "journal.jsonl").stat().st_size < 200_000


@pytest.mark.slow
def test_a_key_that_a_tool_echoes_is_in_no_log_or_request(sessions, tmp_path, monkeypatch):
    key, filed = "sk-test-0123456789abcdefghij", "sk-file-0123456789abcdefghij"
    monkeypatch.setenv("SERVICE_API_KEY", key)
    (tmp_path / ".env").write_text(f"OTHER_API_KEY={filed}\n")
    (tmp_path / "copy").write_text(f"{key} {filed}")

    def fail():
        raise ValueError(key)

    env = {"TOKEN": "${SERVICE_API_KEY}"}
    broken = {"command": "sh", "args": ["-c", "echo bad $TOKEN >&2"], "env": env}
    rt = sessions.open(
        {"sandbox_dir": ".", "toolkits": ["kit", "py", "broken"]},
        toolkits={"py": [fail]},
        mcp_servers={"kit": {**FAKE["kit"], "env": env}, "broken": broken},
    )
    copy, dotenv, served, raised = do(rt, [read("copy"), read(".env"), ("kit__env", {}), ("py__fail", {})])
    assert copy == "[secret:SERVICE_API_KEY] [secret:OTHER_API_KEY]"
    assert raised == "ValueError: [secret:SERVICE_API_KEY]" and "out of reach" in dotenv
    assert (
        json.loads(served)["TOKEN"] == "[secret:SERVICE_API_KEY]"
        and "bad [secret:SERVICE_API_KEY]" in rt.state.toolkits["broken"].error
    )
    rt.shutdown()
    seen = everything_in(rt.session_dir, holders=["copy"])
    assert not re.search(f"{key}|{filed}", str([seen, [r.body for r in sessions.server.requests]]))


def test_interrupted_denied_and_not_started_differ_and_no_process_remains(sessions):
    root = {"sandbox_dir": ".", "permissions": {"Bash": "allow", "Glob": "deny"}}
    rt = sessions.open(root, runtime={"unconfined_shell": True})
    witness = Witness(rt.workspace / "pipe")
    write = ("Write", {"path": "f", "content": ""})
    rt.send("root", order([("Bash", {"command": STUBBORN_SHELL}), ("Glob", {"pattern": "*"}), write]))
    witness.wait_started()
    until(lambda: rt.state.approvals)
    rt.interrupt("root")
    codes = {use.name: use.outcome["code"] for use in rt.state.tools.values()}
    assert codes == {"Bash": "interrupted", "Glob": "denied", "Write": "not_started"}
    assert not rt.state.approvals
    until(witness.all_gone)


@pytest.mark.parametrize("end", [lambda rt: rt.terminate("root"), Runtime.shutdown])
def test_no_process_outlives_its_agent_or_the_session(sessions, end):
    rt = sessions.open({"sandbox_dir": "."}, auto_approve=True, runtime={"unconfined_shell": True})
    witness = Witness(rt.workspace / "pipe")
    rt.send("root", order(("Bash", {"command": STUBBORN_SHELL})))
    witness.wait_started()
    end(rt)
    until(witness.all_gone)


def test_after_a_stop_only_an_idempotent_tool_runs_again(sessions):
    runs, resumed = [], threading.Event()

    def act(name: str):
        runs.append(name)
        return name if name == "quick" or resumed.wait(WAIT) else None

    kit = {"py": [act, tool(name="look", idempotent=True)(lambda name: act(name))]}
    rt = sessions.open({"toolkits": ["py"]}, toolkits=kit)
    other = rt.spawn("root", AgentSpec("other", toolkits=["py"]))
    rt.send("root", order([("py__act", {"name": name}) for name in ("quick", "slow")]))
    rt.send(other, order(("py__look", {"name": "look"})))
    until(lambda: len(runs) == 3)
    rt.shutdown()
    resumed.set()
    (rt := sessions.restart(rt, toolkits=kit)).wait_quiet(timeout_s=WAIT)
    answers = {mail.from_: results(mail.body) for mail in rt.read_inbox("@user")}
    (quick, slow), (look,) = answers["root"], answers[other]
    assert "may have taken effect" in slow and (quick, look) == ("quick", "look")
    assert sorted(runs) == ["look", "look", "quick", "slow"]
