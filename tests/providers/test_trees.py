"""Providers under the whole runtime: mixed trees, retries, fallback, caching and mended settings."""

import asyncio
import json
import re
import threading
from collections import Counter
from pathlib import Path

import pytest

from conjure import AgentSpec, Runtime, agent_map, tool
from conjure.interpreters.config.load import load_config
from conjure.interpreters.models.catalog import api_models
from conjure.interpreters.models.offline import LABEL
from conjure.kernel.events import CallFailed, CallFinished, CallStarted
from conjure.testing.server import ModelServer, call, calls, http_error, say
from tests.config.place import place
from tests.providers.support import WIRES, ask, assert_verifies, closed_port, logged, start

__all__ = ["place"]
AT_ONCE = {"retry-after": "0"}


def is_boss(request):
    return "You are the boss." in request.system


def test_one_tree_mixes_three_wire_formats_chosen_from_the_catalog(server):
    def respond(request):
        if not is_boss(request):
            return f"{request.wire} {request.model}"
        if request.steps == 0:
            return call("ModelCatalog")
        if request.steps == 1:
            assert "small/s" in request.results[0].text and "For drafts." in request.results[0].text
            models = ["small/s", "big/b", "banned/x"]
            return calls(
                *(call("Call", body="hi", spec={"role_prompt": "Work.", "model": m}) for m in models)
            )
        return say([result.text for result in request.results])

    server.respond = respond
    llms = {
        "default": server.llm("anthropic"),
        "small": server.llm("groq", model="s", note="For drafts."),
        "big": server.llm("openai", model="b"),
        "banned": server.llm(model="x"),
    }
    policy = {"models": {"allow": ["default/*", "small/*", "big/*"]}}
    with start(llms, {"tools": ["Call", "models"]}, sections=policy) as rt:
        small, big, banned = json.loads(ask(rt))
    assert "chat s" in small and "responses b" in big and "does not allow banned/x" in banned
    assert {event.model for event in logged(rt, CallStarted)} == {"default/test-model", "small/s", "big/b"}
    assert {event.reply.served_by for event in logged(rt, CallFinished)} == {"test-model", "s", "b"}
    assert rt.total_cost() == server.cost
    assert_verifies(rt)


@pytest.mark.slow
def test_fifty_agents_ride_out_429_and_529(server):
    tries = Counter()

    def respond(request):
        tries[request.last_user] += 1
        if tries[request.last_user] > 2:
            return "done"
        return http_error(429 if tries[request.last_user] == 1 else 529, headers={"retry-after": "0.02"})

    server.respond = respond
    with start(server.llm("anthropic", max_concurrency=10)) as rt:
        worker = AgentSpec(role_prompt="Work.", tools=[])
        assert agent_map(rt, "root", lambda _: worker, range(50), timeout_s=120) == ["done"] * 50
    assert list(tries.values()) == [3] * 50
    assert server.peak_in_flight <= 10
    assert len({event.agent for event in logged(rt, CallStarted)}) == 50
    assert [event.charge for event in logged(rt, CallFailed)] == [0] * 100


@pytest.mark.slow
@pytest.mark.parametrize("provider", WIRES)
def test_only_the_model_call_is_retried_and_half_a_call_never_runs(provider):
    ran = []

    @tool
    def note(text: str) -> str:
        """Notes."""
        ran.append(text)
        return "noted"

    half = call("kit__note", text="half").cut()
    answers = [call("kit__note", text="whole"), half, http_error(500, headers=AT_ONCE), "done"]
    with (
        ModelServer(answers) as server,
        start(server.llm(provider), {"toolkits": ["kit"]}, toolkits={"kit": [note]}) as rt,
    ):
        assert ask(rt) == "done"
    assert ran == ["whole"]
    assert [(event.estimated, event.charge > 0) for event in logged(rt, CallFailed)] == [
        (True, True),
        (False, False),
    ]
    assert rt.total_cost() >= server.cost


def test_the_fallback_takes_over_without_the_other_models_thinking(server):
    def respond(request):
        if request.model == "spare":
            return "from the spare"
        return http_error(529, headers=AT_ONCE) if request.steps else call("ListInbox").thinking("private")

    server.respond = respond
    llms = {
        "default": server.llm("anthropic", max_retries=1, fallback="spare"),
        "spare": server.llm("anthropic", model="spare"),
    }
    with start(llms) as rt:
        assert ask(rt) == "from the spare"
    assert [request.model for request in server.requests] == ["test-model"] * 3 + ["spare"]
    assert [len(request.messages[1].thoughts) for request in server.requests[1:]] == [1, 1, 0]
    assert_verifies(rt)


def test_the_fallback_covers_an_endpoint_that_is_down(server):
    with (
        closed_port() as url,
        start({"default": server.llm(base_url=url, fallback="spare"), "spare": server.llm()}) as rt,
    ):
        assert ask(rt) == "ok"


@pytest.mark.parametrize("provider", WIRES)
def test_thinking_survives_a_resume_and_every_request_extends_the_last(server, provider):
    unstorable = '{"a":' + "[" * 110 + "]" * 110 + "}"
    thoughtful = calls(call("ListInbox"), ("Send", unstorable)).thinking("one", None, "two")
    server.respond = lambda request: "done" if request.turn_steps else thoughtful
    with start(server.llm(provider)) as rt:
        ask(rt)
    with Runtime.resume(rt.session_dir) as rt:
        assert ask(rt, "Again.") == "done"
    assert [len(one.thoughts) for one in server.requests[-1].messages if one.calls] == [3, 3]
    texts = [json.dumps(one.body.get("messages") or one.body["input"])[:-1] for one in server.requests]
    assert all(later.startswith(earlier) for earlier, later in zip(texts, texts[1:], strict=False))
    usages = [event.reply.usage for event in logged(rt, CallFinished)]
    assert [usage.cache_read for usage in usages[1:]] == [usage.prompt for usage in usages[:-1]]
    assert_verifies(rt)


@pytest.mark.parametrize("provider", WIRES)
@pytest.mark.parametrize("role", ["Work.", "Work on {}."])
def test_the_workers_of_a_map_share_a_cached_prefix(server, provider, role):
    def worker(n):
        return AgentSpec(role_prompt=role.format(n), tools=["primitive", "combinator"])

    with start(server.llm(provider)) as rt:
        agent_map(rt, "root", worker, range(4), timeout_s=120)
    hits = sorted(
        event.reply.usage.cache_read / event.reply.usage.prompt for event in logged(rt, CallFinished)
    )
    assert hits[0] == 0 and all(hit > 0.75 for hit in hits[1:])


@pytest.mark.parametrize("provider", WIRES)
def test_a_first_request_is_small_and_has_only_the_tools_held(server, provider):
    delegate = call("Call", body="hi", spec={"role_prompt": "Work.", "tools": ["Send"]})
    server.respond = lambda request: delegate if is_boss(request) and not request.steps else "done"
    with start(server.llm(provider)) as rt:
        ask(rt)
    root, child = server.requests[:2]
    assert len(root.tools) >= 18
    assert len(json.dumps(root.body)) <= 12_000
    assert child.tools == ["Send", "ReadOutput"]


@pytest.mark.slow
def test_800_calls_in_one_reply_run_a_bounded_number_at_once(server):
    lock, running, peak = threading.Lock(), set(), [0]

    @tool
    async def echo(n: int) -> int:
        """Echoes."""
        with lock:
            running.add(n)
            peak[0] = max(peak[0], len(running))
        await asyncio.sleep(0.01)
        running.discard(n)
        return n

    server.respond = lambda request: (
        "done" if request.steps else calls(*(call("kit__echo", n=n) for n in range(800)))
    )
    with start(server.llm(), {"toolkits": ["kit"], "tools": []}, toolkits={"kit": [echo]}) as rt:
        assert ask(rt) == "done"
    assert [result.text for result in server.requests[1].results] == [str(n) for n in range(800)]
    assert peak[0] <= 64


@pytest.mark.parametrize("setting", ["api_key_env", "model", "base_url"])
def test_a_wrong_setting_is_named_and_the_session_resumes_once_it_is_mended(setting, monkeypatch, tmp_path):
    monkeypatch.setenv("RIGHT_KEY", "sk-right-0123456789")
    monkeypatch.setenv("WRONG_KEY", "sk-wrong-0123456789")

    def write(entry):
        (tmp_path / "c.yaml").write_text(
            json.dumps({"llms": {"default": entry}, "root": {"role_prompt": "Hi."}})
        )

    with ModelServer(key="sk-right-0123456789", models=["real"]) as server, closed_port() as nowhere:
        right = server.llm(api_key_env="RIGHT_KEY")
        write(right | {setting: {"api_key_env": "WRONG_KEY", "model": "typo", "base_url": nowhere}[setting]})
        with Runtime.from_config(tmp_path / "c.yaml") as rt:
            rt.send("root", "Go.")
            assert rt.wait_settled(timeout_s=60) == "failed"
            assert f"llms.default.{setting}" in rt.status()[1]
        assert (len(logged(rt, CallStarted)), rt.total_cost()) == (1, 0)
        write(right)
        shown = []
        with Runtime.resume(rt.session_dir, confirm=lambda wider: not shown.extend(wider)) as rt:
            assert rt.wait_settled(timeout_s=60) == "done"
    assert rt.read_inbox("@user")[-1].body == "ok" and len(shown) == (setting != "model")
    assert "sk-wrong" not in (rt.session_dir / "journal.jsonl").read_text()
    assert_verifies(rt)


@pytest.mark.parametrize(("tools", "agents"), [(["primitive", "combinator"], 3), (["Call"], 2), ([], 1)])
def test_the_offline_root_delegates_once(tools, agents):
    with start({"provider": "offline"}, {"tools": tools, "budget": 1}) as rt:
        assert ask(rt).startswith(LABEL)
        assert ask(rt, "And again.").startswith(LABEL)
    assert (len({event.agent for event in logged(rt, CallStarted)}), rt.total_cost()) == (agents, 0)
    assert_verifies(rt)


def test_offline_workers_do_not_delegate_though_they_could():
    with start({"provider": "offline"}) as rt:
        replies = agent_map(rt, "root", lambda _: AgentSpec(role_prompt="Work."), "ab", timeout_s=60)
    assert all(LABEL in reply for reply in replies)
    assert len(logged(rt, CallStarted)) == 2


@pytest.mark.parametrize("name", ["models.md", "inputs.md"])
def test_the_manuals_examples_work(name):
    page = (Path(__file__).parents[2] / "docs" / name).read_text()
    for text in re.findall(r"```yaml\n(.*?)```", page, re.DOTALL):
        Path("conjure.yaml").write_text(text)
        assert api_models(load_config("conjure.yaml").llms, {})
