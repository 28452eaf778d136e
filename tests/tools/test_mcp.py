import json
import os
import re
import signal
import sys
from contextlib import contextmanager

import pytest
from jsonschema import Draft202012Validator

from conjure.interpreters.config.model import McpServerConfig, ToolbaseConfig
from conjure.interpreters.tools.mcp_client import toolkit, transports
from conjure.interpreters.tools.schemas import adapt, aliases
from tests.mcp_client.hosted import serving
from tests.tools import fake_mcp
from tests.tools.watch import alive


def fake(**options):
    return {"kit": McpServerConfig(sys.executable, ("-S", fake_mcp.__file__), **options)}


def test_tools_are_listed_under_legal_names_and_work(bench):
    box = bench(mcp_servers=fake())
    tools = box.tools("kit")
    assert len(tools) == len(fake_mcp.TOOLS) and all(re.fullmatch(r"kit__[\w-]{1,59}", n) for n in tools)
    assert box.listing("kit").version == "1.2.3"
    assert [name for name, item in tools.items() if item.idempotent] == ["kit__add"]
    flat = {"type": "object", "properties": dict.fromkeys("ab", fake_mcp.NUMBER), "required": ["a", "b"]}
    assert tools["kit__add"].parameters == tools["kit__bare"].parameters == flat
    assert box.ok("kit__add", a=2, b=3) == "5"
    assert [box.ok(name) for name in list(tools)[-4:]] == ["a.b", "a_b", "x.y", "n" * 90]
    assert len(box.ok("kit__big")) == 2_000_000


def test_one_server_starts_on_first_use_and_stops_on_release(bench, tmp_path):
    box = bench(mcp_servers=fake())
    assert not (tmp_path / "starts").exists()
    (pid,) = {call.result(100).text for call in [box.start("kit__pid") for _ in range(5)]}
    assert (box.error("kit__fail"), box.error("kit__refuse")) == ("fail", "Not here")
    assert "no longer has" in box.error("kit__gone")
    assert (tmp_path / "starts").read_text().split() == [pid] and alive(pid)
    box.wait(box.toolbox.release("kit"))
    assert not alive(pid)
    again = box.ok("kit__pid")
    box.wait(box.toolbox.aclose())
    assert again != pid and not alive(again)


def test_a_server_sees_only_the_variables_given_to_it(bench, monkeypatch):
    monkeypatch.setenv("OUR_KEY", "ours")
    box = bench(env={"OUR_KEY": "ours", "ITS": "its"}, mcp_servers=fake(env={"TOKEN": "${ITS}"}))
    seen = json.loads(box.ok("kit__env"))
    assert seen["TOKEN"] == "its" and not {"OUR_KEY", "ITS"} & set(seen)


def test_a_death_is_an_error_and_the_server_restarts(bench):
    box = bench(mcp_servers=fake())
    first = box.ok("kit__pid")
    text = box.error("kit__die")
    assert "stopped during the call" in text and "out of cheese" in text
    second = box.ok("kit__pid")
    os.kill(int(second), signal.SIGKILL)
    box.start("kit__pid").result(100)  # an error only if it outran the news of the death
    assert box.ok("kit__pid") not in (first, second)


@pytest.mark.slow
def test_a_hang_is_an_error_and_the_server_restarts(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(transports, "EXIT_GRACE_S", 0)
    box = bench(mcp_servers=fake(timeout_s=0.2))
    for starts in (1, 2):
        assert "no answer in 0.2 s" in box.error("kit__hang")
        pids = (tmp_path / "starts").read_text().split()
        assert len(pids) == starts and not any(map(alive, pids))


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        (McpServerConfig("no-such-server"), "no-such-server"),
        (McpServerConfig("sh", ("-c", "echo bad flag >&2")), "bad flag"),
        (McpServerConfig("sh", env={"A": "${UNSET}"}), "UNSET is not set"),
        (McpServerConfig("sh", cwd="nowhere"), "nowhere"),
    ],
)
def test_a_server_that_cannot_start_says_why(bench, server, cause):
    box = bench(mcp_servers={"kit": server})
    assert cause in box.listing("kit").error and cause in box.error("kit__any")


def test_a_server_that_never_answers_is_given_up(bench, monkeypatch):
    monkeypatch.setattr(toolkit, "START_TIMEOUT_S", 0.2)
    box = bench(mcp_servers={"kit": McpServerConfig("sh", ("-c", "cat >/dev/null; true"))})
    assert "no answer in 0.2 s" in box.listing("kit").error


def test_unknown_toolkits_and_a_missing_extra(bench, tmp_path):
    box = bench(env={"PATH": str(tmp_path), "HOME": str(tmp_path)}, toolbase=ToolbaseConfig(("calc/basic",)))
    assert "No toolkit is named other" in box.listing("other").error
    assert re.search(r"Run: .* install .*toolbase|tb install calc", box.listing("calc").error)


@contextmanager
def http_server():
    from mcp import types
    from mcp.server import Server
    from starlette.responses import Response

    async def list_tools(context, params):
        return types.ListToolsResult(tools=[types.Tool(name="repeat", input_schema=fake_mcp.OBJECT)])

    async def call_tool(context, params):
        return types.CallToolResult(content=[types.TextContent(text=params.arguments["text"] * 400_000)])

    # Not as a stream: the SDK's streams share one shutdown flag in a process. The real tests stream.
    server = Server("web", on_list_tools=list_tools, on_call_tool=call_tool)
    app = server.streamable_http_app(json_response=True)

    async def guarded(scope, receive, send):
        allowed = scope["type"] != "http" or (b"authorization", b"Bearer right") in scope["headers"]
        await (app if allowed else Response(status_code=401))(scope, receive, send)

    with serving(guarded) as address:
        yield f"{address}/mcp"


def test_streamable_http_with_headers(bench):
    with http_server() as url:
        servers = {"web": McpServerConfig(url=url, headers={"Authorization": "Bearer ${TOKEN}"})}
        assert "HTTP 401" in bench(env={"TOKEN": "wrong"}, mcp_servers=servers).listing("web").error
        box = bench(env={"TOKEN": "right"}, mcp_servers=servers)
        assert list(box.tools("web")) == ["web__repeat"]
        assert box.ok("web__repeat", text="abcde") == "abcde" * 400_000
        box.wait(box.toolbox.release("web"))


def test_aliases_do_not_depend_on_order():
    names = ["a.b", "a b", "a_b", "n" * 90, "n" * 91]
    assert aliases("k", names) == aliases("k", reversed(names)) and len(aliases("k", names)) == 5
    assert aliases("k", names)["k__a_b"] == "a_b"


@pytest.mark.parametrize(
    ("schema", "accepted", "rejected"),
    [
        ({"$ref": "#/$defs/A", "$defs": {"A": {"required": ["a"]}}}, {"a": 1}, {}),
        ({"oneOf": [{"properties": {"k": {"const": n}}} for n in (1, 2)]}, {"k": 2}, {"k": 3}),
        ({"anyOf": [{"required": ["a", "b"]}, {"required": ["a", "c"]}]}, {"a": 1, "c": 1}, {"b": 1}),
        ({"properties": {"a": {"type": "int"}, "b": {"type": "string"}}}, {"a": 1}, {"b": 1}),
        ({"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"type": 1}}}, {"a": 1}, []),
        ({"properties": {"a": {"$ref": "elsewhere.json"}}, "required": True}, {"a": 1}, []),
        ({"$ref": "#"}, {}, []),
        ({"$ref": "#/$defs/a%20b~1c", "$defs": {"a b/c": {"required": ["a"]}}}, {"a": 1}, {}),
        ({"$ref": "#/$defs/A/anyOf/0", "$defs": {"A": {"anyOf": [{"required": ["a"]}]}}}, {"a": 1}, {}),
        (
            {"properties": {"a": {"$ref": "#/required/a"}, "b": {"$ref": "#/type/0"}}, "required": ["a"]},
            {"a": 1},
            {},
        ),
    ],
)
def test_awkward_schemas_become_plain_objects(schema, accepted, rejected):
    adapted = adapt(schema)
    Draft202012Validator.check_schema(adapted)
    assert not {"$ref", "allOf", "anyOf", "oneOf"} & set(adapted)
    assert Draft202012Validator(adapted).is_valid(accepted)
    assert not Draft202012Validator(adapted).is_valid(rejected)
