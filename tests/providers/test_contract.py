"""What every HTTP provider must do, through the real SDKs, on the strict server."""

import asyncio

import orjson
import pytest

from conjure.effects.turns.request import AssistantMessage, ToolResult
from conjure.interpreters.config.model import LlmConfig
from conjure.interpreters.models.catalog import api_models
from conjure.kernel.models import Fault, ToolSchema, ToolUse, Usage, price
from conjure.testing.server import ModelServer, call, calls, hang, http_error, say
from tests.providers.support import ADD, HOSTED, client_of, closed_port, step

pytestmark = pytest.mark.parametrize("provider", HOSTED)
KEY = "sk-test-0123456789abcdef"


def test_text_streams_and_usage_matches_the_servers(server, client):
    server.respond = lambda request: f"héllo\u2028😀 {request.system} {request.last_user}"
    reply = client.ask("one", "two")
    assert reply.text == "héllo\u2028😀 Be brief. one\n\ntwo" == "".join(client.deltas)
    assert len(client.deltas) == 2
    assert (reply.stop, reply.raw, reply.served_by, reply.usage) == ("end", None, "test-model", server.usage)


def test_parallel_calls_and_their_results_go_round(server, client):
    server.respond = lambda request: (
        "3" if request.results else calls(call("add", a=1), call("add", a=2), text="Hm.")
    )
    reply = client.ask()
    assert (reply.text, reply.stop, reply.raw) == ("Hm.", "tools", None)
    assert [(use.name, use.args) for use in reply.tool_uses] == [("add", {"a": 1}), ("add", {"a": 2})]
    assert client.ask("hi", step(reply), "more mail").text == "3"
    assert [result.call_id for result in server.requests[-1].results] == [use.id for use in reply.tool_uses]


def test_bad_arguments_are_not_run_and_do_not_poison_the_history(server, client):
    deep = '{"a":' + "[" * 300 + "]" * 300 + "}"
    given = ["", '{"a":', "[1]", '{"a": NaN}', deep, '"{\\"a\\": 1}"', '{"a": "\\ud83d"}']
    server.respond = lambda request: "ok" if request.results else calls(*(("add", text) for text in given))
    reply = client.ask()
    assert [use.problem is None for use in reply.tool_uses] == [True, False, False, False, False, True, False]
    assert [use.args for use in reply.tool_uses] == [{}, {}, {}, {}, {}, {"a": 1}, {}]
    assert client.ask("hi", step(reply)).text == "ok"


def test_a_call_cut_by_the_output_cap_is_not_run(server, client):
    server.respond = lambda request: calls(call("add", a=1), call("add", a="x" * 500))
    reply = client.ask(max_tokens=20)
    assert (reply.stop, reply.usage.output, reply.tool_uses[0].problem) == ("length", 20, None)
    assert "output limit" in reply.tool_uses[1].problem


def test_empty_messages_and_foreign_ids_are_made_acceptable(server, client):
    use = ToolUse("functions.add:0", "no such tool!", {})
    foreign = AssistantMessage(
        " ", (use,), (ToolResult(use.id, use.name, "", is_error=True),), {"other": [1]}
    )
    assert client.ask("", AssistantMessage(""), " ", foreign, "\ud800", system="").text == "ok"


@pytest.mark.parametrize("broken", ["cut", "error_frame"])
def test_half_a_call_is_a_billable_fault(server, client, broken):
    server.respond = lambda request: getattr(call("add", a=12345), broken)()
    fault = client.ask()
    assert isinstance(fault, Fault)
    assert (fault.kind, fault.billable) == ("transient" if broken == "cut" else "rate_limit", True)


def test_silence_ends_at_the_timeout(server, provider):
    server.respond = lambda request: call("add", a=12345).stall()
    with client_of(server.llm(provider, timeout_s=0.05)) as client:
        fault = client.ask()
    assert (fault.kind, fault.billable) == ("transient", True)
    assert "llms.default.timeout_s" in fault.message


def test_missing_usage_is_unknown_not_zero(server, client):
    server.respond = lambda request: say("hello").without_usage()
    reply = client.ask()
    assert (reply.text, reply.usage) == ("hello", None)


def test_cached_tokens_are_priced_apart(server, client, provider):
    server.respond = lambda request: say("hello").with_usage(input=3, cache_write=12_304, output=550)
    (model,) = api_models({"default": LlmConfig(**server.llm(provider))}, {})
    assert price(model.rates, client.ask().usage) == 54_399_000
    assert server.cost == 0.054399


def test_thinking_goes_back_unchanged_after_a_trip_through_json(server, client):
    server.respond = lambda request: (
        "ok" if request.results else call("add", a=1).thinking("first", None, "last")
    )
    reply = client.ask()
    stored = AssistantMessage("", reply.tool_uses, step(reply).results, orjson.loads(orjson.dumps(reply.raw)))
    assert client.ask("hi", stored).text == "ok"
    assert len(server.requests[-1].messages[1].thoughts) == 3


def test_each_request_extends_the_last_and_reads_its_cache(server, client):
    server.respond = lambda request: call("add", a=request.steps)
    history, system = ["hi"], "A long prompt. " * 400
    first = client.ask(*history, system=system)
    second = client.ask(*history, step(first), "mail", system=system)
    sibling = client.ask("another item", system=system)
    assert (first.usage.cache_read, second.usage.cache_read) == (0, first.usage.prompt)
    assert sibling.usage.cache_read >= len(system) // 4
    before, after = (request.body.get("messages") or request.body["input"] for request in server.requests[:2])
    assert after[: len(before)] == before
    assert first.usage + second.usage + sibling.usage == server.usage != Usage()


def test_illegal_tools_get_stable_aliases_and_adapted_schemas(server, client):
    merged = {
        "allOf": [{"$ref": "#/$defs/path"}, {"properties": {"depth": {"type": "integer"}}}],
        "$defs": {"path": {"properties": {"path": {"type": "string"}}, "required": ["path"]}},
    }
    tools = (
        ADD,
        ToolSchema("fs.read", "", merged),
        ToolSchema("fs_read", "", {}),
        ToolSchema("n" * 90, "", {}),
    )
    server.respond = lambda request: (
        "ok" if request.results else calls(*((name, {}) for name in request.tools))
    )
    reply = client.ask(tools=tools)
    assert [use.name for use in reply.tool_uses] == [tool.name for tool in tools]
    assert client.ask("hi", step(reply), tools=tools[1:]).text == "ok"
    first, second = server.requests
    assert second.tools == first.tools[1:]
    adapted = first.schemas[first.tools[1]]
    assert (set(adapted["properties"]), adapted["required"]) == ({"path", "depth"}, ["path"])


def test_a_closed_schema_is_passed_to_the_server(server, client):
    schema = {**ADD.parameters, "required": ["a"], "additionalProperties": False}
    client.ask(tools=(), output_schema=schema)
    assert server.requests[0].output_schema == schema


@pytest.mark.parametrize(
    ("answer", "kind", "advice"),
    [
        (http_error(400, "Bad field"), "rejected", "Bad field"),
        (http_error(429, "Out of money", error_type="insufficient_quota"), "quota", "add credit"),
        (http_error(429, "Slow down"), "rate_limit", "max_concurrency"),
        (http_error(500), "transient", "500"),
    ],
)
def test_an_error_status_is_one_free_attempt(server, client, answer, kind, advice):
    server.respond = lambda request: answer
    fault = client.ask()
    assert (fault.kind, fault.billable, len(server.requests)) == (kind, False, 1)
    assert advice in fault.message


def test_overflow_and_unknown_models_are_told_apart(provider):
    with ModelServer(context_window=100, models=["known"]) as server:
        with client_of(server.llm(provider)) as client:
            assert client.ask("word " * 200).kind == "overflow"
        with client_of(server.llm(provider, model="other")) as client:
            fault = client.ask()
    assert fault.kind == "setup"
    assert "llms.default.model" in fault.message


def test_keys(server, provider):
    server.key = KEY
    entry = server.llm(provider, api_key_env="MY_KEY", headers={"X-Team": "${TEAM}"})
    with client_of(entry, {"MY_KEY": f"{KEY}\n", "TEAM": "blue"}) as client:
        assert client.ask().text == "ok"
    assert server.requests[0].headers["x-team"] == "blue"
    for key in ("", "sk-wrong-0123456789", "sk-“curly”"):
        with client_of(entry, {"MY_KEY": key, "TEAM": "blue"}) as client:
            fault = client.ask()
        assert fault.kind == "setup"
        assert "MY_KEY" in fault.message
        assert "sk-" not in fault.message


def test_an_unreachable_endpoint_is_not_retried(server, provider):
    with closed_port() as url, client_of(server.llm(provider, base_url=url)) as client:
        fault = client.ask()
    assert (fault.kind, fault.billable) == ("setup", False)
    assert "llms.default.base_url" in fault.message


@pytest.mark.parametrize("answer", [hang(), say("half of this").stall()], ids=["waiting", "streaming"])
def test_cancelling_closes_the_request(server, client, answer):
    server.respond = lambda request: answer

    async def scenario():
        task = asyncio.create_task(client.attempt(client.request()))
        await asyncio.to_thread(server.wait_for, lambda: server.requests)
        while answer.ending == "stall" and not client.deltas:
            await asyncio.sleep(0.005)
        task.cancel()
        await asyncio.to_thread(server.wait_for, lambda: server.closed_by_client == 1)
        await asyncio.wait([task])
        return task

    assert client.runner.run(scenario()).cancelled()
