import json
import sys

import pytest

from conjure import AgentSpec, tool
from conjure.testing.server import call
from tests.tools import fake_mcp
from tests.tools.sessions import asked, do, last_results, logged, obey, waiting
from tests.tools.watch import alive, until

FAKE = {"kit": {"command": sys.executable, "args": ["-S", fake_mcp.__file__]}}
ADD, NEGATE, PID = ("calc__add", {"a": 1, "b": 2}), ("calc__negate", {"a": 1}), ("kit__pid", {})
REQUEST = ("RequestToolkits", {"toolkits": ["calc"], "reason": "For the sums."})


@tool(bundles=["basic"])
def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


def negate(a: int) -> int:
    return -a


CALC = {"calc": [add, negate]}


def grant(child, *toolkits):
    return ("GrantToolkits", {"child": child, "toolkits": toolkits})


def offered(sessions):
    return [name for name in sessions.server.requests[-1].tools if "__" in name]


def test_a_child_has_only_the_toolkits_that_it_was_given(sessions):
    rt = sessions.open({"toolkits": ["calc"]}, toolkits=CALC)
    do(rt, *(("Spawn", {"role_prompt": "child", "toolkits": given}) for given in (["calc/basic"], [])))
    total, refused = do(rt, ADD, NEGATE, to="root/1")
    assert total == "3" and "denied" in refused and offered(sessions) == ["calc__add"]
    assert "denied" in do(rt, ADD, to="root/2")[0] and not offered(sessions)


def test_a_grant_must_be_covered_by_the_granters(sessions):
    rt = sessions.open({"tools": ["GrantToolkits"], "grants": ["calc/basic"]}, toolkits=CALC)
    child = rt.spawn("root", AgentSpec("child"))
    *refused, granted, own = do(
        rt,
        grant(child, "calc"),
        grant(child, "calc__add", "calc__negate"),
        grant("self", "calc/basic"),
        grant(child, "calc__add"),
        ADD,
    )
    assert all("no_capability" in text for text in refused) and json.loads(granted)["ok"] and "denied" in own
    assert do(rt, ADD, to=child) == ["3"] and offered(sessions) == ["calc__add"]


def test_a_grant_reaches_a_live_agent_and_revoking_takes_back_what_was_passed_on(sessions):
    rt = sessions.open({"toolkits": ["calc"]}, toolkits=CALC)
    child = rt.spawn("root", AgentSpec("child"))
    (before,) = do(rt, ADD, to=child)
    do(rt, grant(child, "calc"))
    assert do(rt, ADD, to=child) == ["3"]
    assert before in [message.text for message in sessions.server.requests[-1].messages]
    grandchild = rt.spawn(child, AgentSpec("grandchild", toolkits=["calc__add"]))
    assert do(rt, ADD, to=grandchild) == ["3"]
    do(rt, ("Revoke", {"child": child, "capability": "calc"}))
    for address in (child, grandchild):
        assert "denied" in do(rt, ADD, to=address)[0] and not offered(sessions)


def test_a_toolkits_tools_can_ask_or_be_denied(sessions):
    rt = sessions.open(
        {"toolkits": ["calc"], "permissions": {"calc": "ask", "calc__negate": "deny"}}, toolkits=CALC
    )
    rt.approve(*asked(rt, NEGATE, ADD))
    refused, total = last_results(rt)
    assert "denied" in refused and total == "3"


def test_the_catalog_says_what_can_be_used_given_or_requested(sessions):
    rt = sessions.open({"grants": ["calc/basic"]}, toolkits=CALC, mcp_servers=FAKE)
    catalog = json.loads(do(rt, ("ToolCatalog", {}))[0])
    (entry,) = catalog["toolkits"]
    assert (entry["toolkit"], entry["can_use"], entry["tools"]) == (
        "calc/basic",
        False,
        {"calc__add": "Adds."},
    )
    assert catalog["tools"]["Write"] == "ask" and "kit" in catalog["on_request"]
    assert not (sessions.folder / "starts").exists()


@pytest.mark.parametrize("verdict", ["once", "deny"])
def test_a_request_goes_up_to_the_user(sessions, verdict):
    def parent(request):
        if not request.system.endswith("root"):
            return obey(request)
        if not request.results:
            return call(REQUEST[0], **REQUEST[1])
        if request.results[0].name == "RequestToolkits" and request.results[0].json["ok"]:
            return call("GrantToolkits", child="root/1", toolkits=["calc"])
        return "Granted." if request.results[0].json["ok"] else "Declined."

    sessions.server.respond = parent
    rt = sessions.open(toolkits=CALC, auto_approve=True)  # which grants no toolkit
    (pending,) = asked(rt, REQUEST, ADD, to=rt.spawn("root", AgentSpec("child")))
    assert "For the sums." in sessions.server.requests[-1].last_user
    rt = sessions.restart(rt, toolkits=CALC, auto_approve=True)
    assert waiting(rt) == [pending]
    rt.approve(pending, verdict)
    decision, total = last_results(rt)
    if verdict == "once":
        assert "Granted." in decision and total == "3"
    else:
        assert "Declined." in decision and "denied" in total


def test_what_the_config_lacks_is_not_put_to_the_user(sessions):
    assert "Add it to the config" in do(sessions.open(), REQUEST)[0]


def test_a_server_is_shared_and_stops_with_its_last_holder(sessions):
    rt = sessions.open({"tools": ["Revoke"], "grants": ["kit"]}, mcp_servers=FAKE)
    first, second = (rt.spawn("root", AgentSpec("child", toolkits=["kit"])) for _ in range(2))
    assert not (sessions.folder / "starts").exists()
    (pid,) = do(rt, PID, to=first)
    assert do(rt, PID, to=second) == [pid]
    rt.terminate(first)
    assert do(rt, PID, to=second) == [pid]
    do(rt, ("Revoke", {"child": second, "capability": "kit"}))
    until(lambda: not alive(pid))
    (again,) = do(rt, PID, to=rt.spawn("root", AgentSpec("child", toolkits=["kit"])))
    rt.shutdown()
    until(lambda: not alive(again))


@pytest.mark.slow
def test_schemas_are_logged_once_and_versions_go_in_the_manifest(sessions):
    (sessions.folder / "servers.json").write_text(json.dumps({"mcpServers": FAKE}))
    rt = sessions.open({"toolkits": ["kit"]}, mcp_config="servers.json")
    died, total, wrong = do(rt, ("kit__die", {}), ("kit__add", {"a": 1, "b": 2}), ("kit__bare", {"a": 1}))
    assert "stopped during the call" in died and total == "3" and "bad_args" in wrong
    rt = sessions.restart(rt)
    assert do(rt, ("kit__x_y", {})) == ["x.y"] and len(logged(rt, "toolkit_listed")) == 1
    assert json.loads((rt.session_dir / "manifest.json").read_text())["toolkits"] == {"kit": "1.2.3"}


def test_a_server_that_could_not_start_is_tried_again(sessions):
    script = f'test -e ready && exec "$0" -S {fake_mcp.__file__}; echo not ready >&2'
    servers = {"kit": {"command": "sh", "args": ["-c", script, sys.executable]}}
    rt = sessions.open({"toolkits": ["kit"]}, mcp_servers=servers)
    do(rt)
    assert "not ready" in str(logged(rt, "noted")) and not offered(sessions)
    (sessions.folder / "ready").touch()
    assert do(rt, ("kit__add", {"a": 1, "b": 2})) == ["3"]


def test_allowing_a_toolkit_does_not_reopen_a_tool_that_the_parent_is_denied(sessions):
    rt = sessions.open({"toolkits": ["calc"], "permissions": {"calc__negate": "deny"}}, toolkits=CALC)
    child = rt.spawn("root", AgentSpec("child", toolkits=["calc"], permissions={"calc": "allow"}))
    refused, total = do(rt, NEGATE, ADD, to=child)
    assert "denied" in refused and total == "3"
