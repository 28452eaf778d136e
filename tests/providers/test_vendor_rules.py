"""Each vendor's own rules, against a server that applies them."""

import errno
import fcntl
import json
import os
import re
import threading
import time

import pytest

from conjure import AgentFailed, AgentSpec, Paused, Runtime, agent_map, tool
from conjure.effects.tools.catalog import BUILT_IN, TOOL_GROUPS
from conjure.interpreters.engines.common import fault_from
from conjure.interpreters.store.files import sync_file
from conjure.kernel import commands as cmd
from conjure.kernel.events import CallFailed, CallFinished, Compacted, Routed
from conjure.kernel.models import ToolSchema
from conjure.testing.server import (
    ModelServer,
    call,
    http_error,
    raw_frames,
    refusal,
    retry_in,
    say,
    spend_cap,
    tool_use_failed,
    upstream_error,
)
from tests.config.place import place
from tests.providers.support import ask, assert_verifies, client_of, logged, start, step

__all__ = ["place"]
SONNET = "claude-sonnet-5-5"
EVERYTHING = {"tools": list(TOOL_GROUPS)}


@tool
def fetch(size: int) -> str:
    """Returns that many characters."""
    return "word " * (size // 5)


KIT = {"toolkits": {"kit": [fetch], "other": [fetch]}}


def thoughts(request):
    return [len(message.thoughts) for message in request.messages if message.role == "assistant"]


def test_the_server_binds_thinking_to_all_that_came_before(server):
    server.respond = lambda request: call("add", a=1).thinking("hm")
    with client_of(server.llm("anthropic")) as client:
        first = step(client.ask())
        assert client.ask("hi", first).tool_uses
        for changed in (
            client.ask("hello", first),
            client.ask("hi", first, system="New."),
            client.ask("hi", first, tools=()),
        ):
            assert changed.kind == "stale_thinking" and "different conversation" in changed.message


def test_a_long_result_changes_nothing_before_it(server):
    def respond(request):
        if "boss" not in request.system:
            return "word " * 880
        spec = {"role_prompt": "Write."}
        return "done" if request.steps else call("AgentMap", spec=spec, items=list(range(10))).thinking("hm")

    server.respond = respond
    with start(server.llm("anthropic", model=SONNET)) as rt:
        assert ask(rt) == "done"
    assert "characters left out" in server.requests[-1].results[0].text
    assert (server.rejected, thoughts(server.requests[-1])) == ([], [1])


@pytest.mark.parametrize(
    "change", [cmd.GrantToolkits("@user", "root", ("other",)), cmd.Amend("root", role_prompt="Be new.")]
)
def test_thinking_is_left_out_from_before_a_change_and_kept_after_it(server, change):
    server.respond = lambda request: say("ok").thinking("hm")
    with start(server.llm("anthropic"), **KIT) as rt:
        ask(rt), ask(rt)
        rt.host.submit(change)
        ask(rt), ask(rt)
    assert (server.rejected, [thoughts(one) for one in server.requests]) == ([], [[], [1], [0, 0], [0, 0, 1]])
    assert_verifies(rt)


def test_a_grant_that_comes_in_mid_call_goes_after_the_reply(server):
    release = threading.Event()
    server.respond = lambda request: say("ok").thinking("hm").after(release)
    with start(server.llm("anthropic")) as rt:
        child, other = (rt.spawn("root", AgentSpec(name)) for name in "ab")
        rt.send(child, "Go.")
        server.wait_for(lambda: server.requests)
        rt.host.submit(cmd.Introduce("@user", child, other))
        release.set()
        rt.ask(child, "Again.", timeout_s=60)
    assert thoughts(server.requests[-1]) == [1] and "can now write" in server.requests[-1].last_user


@pytest.mark.slow
@pytest.mark.parametrize("believed", [6000, None])
def test_compaction_and_overflow_send_no_stale_thinking(believed):
    def respond(request):
        answer = say("ok") if request.turn_steps or not request.tools else call("kit__fetch", size=3000)
        return answer.thinking("hm")

    with ModelServer(respond, context_window=6000) as server:
        llm = server.llm("anthropic", context_window=believed)
        with start(llm, {"toolkits": ["kit"], "tools": []}, **KIT) as rt:
            assert [ask(rt) for _ in range(25)] == ["ok"] * 25
    assert len(logged(rt, Compacted)) > 2
    assert len(server.rejected) == (believed is None)  # one overflow is enough to learn the window
    assert_verifies(rt)


def test_rejected_thinking_is_stripped_for_good_and_retried_once(server):
    stale = http_error(
        400, "Invalid `signature` in `thinking` block. The block is bound to a different conversation."
    )
    answers = iter([say("a").thinking("hm"), stale, say("b").thinking("hm"), "c", stale, stale])
    server.respond = lambda request: next(answers)
    with start(server.llm("anthropic")) as rt:
        assert [ask(rt) for _ in range(3)] == ["a", "b", "c"]
        with pytest.raises(AgentFailed, match="different conversation"):
            ask(rt)
    assert [thoughts(one) for one in server.requests[:4]] == [[], [1], [0], [0, 1]]
    assert (len(server.requests), server.rejected) == (6, [])


@pytest.mark.parametrize("provider", ["anthropic", "openai", "google", "openai_compatible"])
def test_the_default_cap_holds_long_thinking_and_a_23_kb_file(server, provider, place):
    write = call("Write", path="big.txt", content="x" * 23_000).thinking("hm " * 8000)
    server.respond = lambda request: "done" if request.steps else write
    with start(server.llm(provider), {"tools": ["Write"], "permissions": {"Write": "allow"}}) as rt:
        assert ask(rt) == "done"
    assert (rt.workspace / "big.txt").stat().st_size == 23_000


@pytest.mark.parametrize(("written", "caps"), [(None, [32_000, 8192, 8192]), (20_000, [20_000])])
def test_a_default_cap_that_is_too_large_comes_down_and_the_users_own_is_named(server, written, caps):
    too_large = http_error(400, "max_tokens: 32000 > 8192, which is the maximum for old-model-20241022")
    server.respond = lambda request: too_large if request.max_tokens > 8192 else "ok"
    with start(server.llm("anthropic", max_tokens=written)) as rt:
        if written:
            with pytest.raises(Paused, match="max_tokens"):
                ask(rt)
        else:
            assert (ask(rt), ask(rt)) == ("ok", "ok")
    assert [request.max_tokens for request in server.requests] == caps


@pytest.mark.slow
def test_pings_keep_a_call_alive_past_the_silence_and_until_its_deadline(server):
    release = threading.Event()
    server.respond = lambda request: say("ok").after(release, pings=True)
    with client_of(server.llm("anthropic", timeout_s=1)) as client:
        threading.Timer(2.5, release.set).start()
        assert client.ask(max_tokens=128_000).text == "ok"
    server.respond = lambda request: say("ok").after(threading.Event(), pings=True)
    with client_of(server.llm("anthropic", timeout_s=1)) as client:
        fault = client.ask(max_tokens=100)
    assert (fault.kind, fault.billable) == ("setup", True) and "did not finish" in fault.message


def test_no_built_in_tool_asks_for_reasoning_and_each_argument_is_described(server):
    with start(server.llm("anthropic", model=SONNET), EVERYTHING) as rt:
        assert ask(rt) == "ok"
    assert all(part["description"] for one in BUILT_IN for part in one.parameters["properties"].values())
    with client_of(server.llm("anthropic", model=SONNET)) as client:
        asking = ToolSchema("act", "", {"type": "object", "properties": {"reasoning": {"type": "string"}}})
        assert "reasoning_extraction" in client.ask(tools=(asking,)).detail


@pytest.mark.parametrize(("category", "falls_back"), [("cyber", True), ("reasoning_extraction", False)])
def test_a_refusal_shows_its_cause_and_uses_the_fallback_where_that_is_advised(server, category, falls_back):
    server.respond = lambda request: (
        "spare" if request.model == "s" else refusal(category, "It looked risky.")
    )
    llms = {"default": server.llm("anthropic", fallback="spare"), "spare": server.llm("anthropic", model="s")}
    with start(llms) as rt:
        if falls_back:
            assert ask(rt) == "spare" and "cyber. It looked risky." in logged(rt, Routed)[0].reason
        else:
            with pytest.raises(AgentFailed, match=f"{category}. It looked risky."):
                ask(rt)
    assert_verifies(rt)


def test_a_spend_cap_pauses_even_a_worker_and_a_resume_finishes(server):
    def respond(request):
        if "boss" not in request.system:
            return spend_cap() if capped else "fine"
        spec = {"role_prompt": "Work."}
        return say(request.results[0].json) if request.steps else call("AgentMap", spec=spec, items=[1, 2])

    server.respond, capped = respond, True
    with start(server.llm("anthropic")) as rt:
        with pytest.raises(Paused, match="specified API usage limits.*quota is spent"):
            ask(rt)
        assert rt.wait_settled(timeout_s=60) == "paused"
    capped = False
    with Runtime.resume(rt.session_dir) as rt:
        assert rt.wait_settled(timeout_s=60) == "done"
    assert json.loads(rt.read_inbox("@user")[-1].body)["result"] == ["fine", "fine"]
    assert (
        fault_from("Claude Code", "You've hit your session limit · resets 3pm", billable=False).kind
        == "quota"
    )


@pytest.mark.slow
def test_a_wait_that_is_stated_in_the_body_is_obeyed(server):
    arrivals = []
    server.respond = lambda request: (
        arrivals.append(time.monotonic()) or ("ok" if arrivals[1:] else retry_in(0.3))
    )
    with start(server.llm("google")) as rt:
        assert ask(rt) == "ok"
        assert arrivals[1] - arrivals[0] >= 0.3
        server.respond = lambda request: retry_in(3600)
        with pytest.raises(Paused, match="wait of 3600 s"):
            ask(rt)


def test_gemini_takes_every_built_in_tool_and_untyped_ones():
    @tool
    def store(value, options: dict, rows: list, note: str | None = None) -> str:
        """Stores anything."""
        return json.dumps([value, options, rows])

    def respond(request):
        use = call("kit__store", value="v", options='{"a": 1}', rows=["r"])
        return request.results[0].text if request.steps else use

    with ModelServer(respond, vendor="google") as server:
        llm = server.llm("google", model="gemini-3.8-flash")
        with start(llm, EVERYTHING | {"toolkits": ["kit"]}, toolkits={"kit": [store]}) as rt:
            assert json.loads(ask(rt)) == ["v", {"a": 1}, ["r"]]
    assert server.rejected == []


@pytest.mark.parametrize(
    ("provider", "model"), [("google", "gemini-3.8-flash"), ("deepseek", "deepseek-v4-flash")]
)
def test_a_fallback_in_mid_turn_gets_the_thinking_that_its_vendor_requires(server, provider, model):
    def respond(request):
        if request.model != model and request.steps:
            return http_error(500, headers={"retry-after": "0"})
        return "done" if request.steps > 1 else call("kit__fetch", size=5).thinking("hm")

    server.respond = respond
    llms = {
        "default": server.llm("anthropic", fallback="spare", max_retries=0),
        "spare": server.llm(provider, model=model),
    }
    with start(llms, {"toolkits": ["kit"]}, **KIT) as rt:
        assert ask(rt) == "done"
    assert server.rejected == []
    bare = server.requests[-1].body | {
        "messages": [{"role": "user", "content": "hi"}, *without_thinking(server)]
    }
    assert post(server, bare).status_code == 400


def without_thinking(server):
    asked, result = server.requests[-1].body["messages"][2:4]
    uses = [{key: use[key] for key in ("id", "type", "function")} for use in asked["tool_calls"]]
    return {"role": "assistant", "tool_calls": uses}, result


def post(server, body):
    import httpx2

    return httpx2.post(f"{server.url}/v1/chat/completions", json=body, trust_env=False)


@pytest.mark.parametrize("believed", [None, 100_000])
def test_ollama_is_kept_within_its_window_and_dropped_input_is_an_overflow(believed):
    with (
        ModelServer(vendor="ollama") as server,
        start(server.llm("ollama", context_window=believed), {"tools": []}) as rt,
    ):
        assert ask(rt, "a long story " * 5000) == "ok"
        assert [ask(rt, "more talk " * 300) for _ in range(20)] == ["ok"] * 20
    assert [event.fault.kind for event in logged(rt, CallFailed)] == ["overflow"] * bool(believed)
    assert max(event.reply.usage.prompt for event in logged(rt, CallFinished)) < 4096
    assert logged(rt, Compacted) and rt.total_cost() == server.cost


def test_a_server_that_drops_whole_messages_is_noticed_too(server):
    answers = iter(["ok", say("from the rest").with_usage(input=100, output=1), "A summary.", "ok"])
    server.respond = lambda request: next(answers)
    with start(server.llm(), {"tools": []}) as rt:
        assert (ask(rt, "word " * 5000), ask(rt)) == ("ok", "ok")
    assert "dropped part of the prompt" in logged(rt, CallFailed)[0].fault.message


def test_a_model_whose_window_is_unknown_is_compacted_all_the_same(server):
    with start(server.llm(), {"tools": []}) as rt:
        for _ in range(20):
            ask(rt, "word " * 8000)
    assert logged(rt, Compacted) and max(e.reply.usage.prompt for e in logged(rt, CallFinished)) < 128_000


def test_groq_tells_the_model_of_its_bad_call_and_the_user_of_the_tier():
    with ModelServer([tool_use_failed('{"name": "fech"}'), "ok"], vendor="groq") as server:
        with start(server.llm("groq")) as rt:
            assert ask(rt) == "ok"
        assert '"fech"' in server.requests[1].last_user
        with (
            start(server.llm("groq", max_tokens=8000)) as rt,
            pytest.raises(Paused, match="tier.*max_tokens"),
        ):
            ask(rt)
    assert not logged(rt, Compacted) and len(server.rejected) == 1


@pytest.mark.parametrize(
    "code", ["bio_policy", "misalignment_policy_violation", "invalid_prompt", "invalid_image"]
)
def test_a_policy_failure_is_never_retried(server, code):
    server.respond = lambda request: say("part").error_frame(code)
    with start(server.llm("openai")) as rt, pytest.raises(AgentFailed, match="gave up"):
        ask(rt)
    assert len(server.requests) == 1 and rt.total_cost() >= server.cost > 0


def test_openrouter_is_charged_its_bill_within_the_budget_and_shows_the_cause():
    with ModelServer(lambda request: "word " * 700, vendor="openrouter") as server:
        with start(server.llm("openrouter", max_tokens=900), {"budget": 0.1, "tools": []}) as rt:
            with pytest.raises(Paused):
                agent_map(rt, "root", lambda item: AgentSpec("Write."), range(20))
            rt.wait_settled(timeout_s=60)
        finished = logged(rt, CallFinished)
        assert finished and all(event.charge == event.reply.billed for event in finished)
        assert 0.05 < server.cost <= 0.1 and rt.total_cost() >= server.cost - 1e-8
        server.respond = lambda request: upstream_error(400, "The model has no tools.")
        with client_of(server.llm("openrouter")) as client:
            assert "The model has no tools" in client.ask().message


@pytest.mark.parametrize("vendor", ["mistral", "snowflake"])
def test_cached_tokens_and_missing_finish_reasons_are_read(vendor):
    with ModelServer(vendor=vendor) as server, start(server.llm()) as rt:
        assert (ask(rt), ask(rt)) == ("ok", "ok")
    assert server.usage.cache_read and rt.total_cost() == server.cost


@pytest.mark.slow
@pytest.mark.parametrize("field", ["reasoning_content", "reasoning_details", "arguments", "thinking"])
def test_six_megabytes_of_deltas_are_read_whole(server, field):
    piece, times = "x" * 120, 50_000
    deltas = {
        "reasoning_content": {"reasoning_content": piece},
        "reasoning_details": {"reasoning_details": [{"type": "reasoning.text", "text": piece}]},
        "arguments": {"tool_calls": [{"index": 0, "function": {"arguments": piece}}]},
    }
    if field == "thinking":
        server.respond = lambda request: say("ok").thinking(piece * times)
    else:
        frame = f"data: {json.dumps({'choices': [{'delta': deltas[field]}]})}\n\n"
        end = {"choices": [{"delta": {"content": "ok"}, "finish_reason": "stop"}]}
        server.respond = lambda request: raw_frames(frame * times, end)
    with client_of(server.llm("anthropic" if field == "thinking" else "openai_compatible")) as client:
        reply = client.ask(max_tokens=2_000_000)
    assert reply.text == "ok" and (reply.tool_uses or piece * times in re.findall("x+", str(reply.raw)))


def test_on_macos_a_sync_reaches_the_disk(monkeypatch, tmp_path):
    asked, errors = [], iter([None, errno.ENOTSUP, errno.EIO])

    def control(fd, command):
        asked.append(command)
        if code := next(errors):
            raise OSError(code, "no")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda fd: asked.append("fsync"))
    sync_file(0), sync_file(0)
    with pytest.raises(OSError):
        sync_file(0)
    assert asked == [51, 51, "fsync", 51]
