"""The gateway in a real runtime, between a scripted engine and the model server."""

import asyncio
import base64
import json
import socket
import threading
from collections import Counter
from http.server import ThreadingHTTPServer
from pathlib import Path

import httpx2
import pytest
from attrs import evolve

from conjure.interpreters.engines.contract import TurnResult, Upstream
from conjure.interpreters.engines.gateway.request import EngineRequest
from conjure.interpreters.models.abilities import CLAUDE
from conjure.kernel import events as ev
from conjure.kernel.models import NANO, ModelInfo, Reply, Usage
from conjure.kernel.spec import AgentSpec
from conjure.kernel.state import Measured
from conjure.projections.timeline import Timeline
from conjure.support.errors import Paused, RefusedError
from conjure.testing.server import ModelServer, hang, http_error, raw_frames, say
from tests.cli.shell import conjure, report, write_config
from tests.config.place import place  # noqa: F401
from tests.engines.carried import ASKED, KEY, carried, forever, once
from tests.engines.rig import eventually
from tests.providers.test_attachments import SCAN
from tests.providers.test_recordings import Player
from tests.tools.watch import until

pytestmark = pytest.mark.usefixtures("place")


@pytest.fixture
def server():
    with ModelServer(key=KEY) as server:
        yield server


@pytest.fixture
def running(monkeypatch, server):
    return lambda script, **fields: carried(monkeypatch, f"{server.url}/v1", script, **fields)


def inner(rt, kind=ev.CallFinished | ev.CallFailed):
    return [event for event in rt.events() if isinstance(event, kind) and event.nesting == "inner"]


def test_a_call_passes_unchanged_and_shows_in_every_view(running, server):
    server.respond, answers = lambda request: say("Hi.").with_usage(input=1000, output=100), []
    with running(once(answers)) as rt:
        assert rt.ask("root", "Go.") == "Done."
        [start], [end] = inner(rt, ev.CallStarted), inner(rt)
    direct = httpx2.post(
        f"{server.url}/v1/responses", json=ASKED, headers={"x-api-key": KEY}, trust_env=False
    )
    assert server.requests[0].body == ASKED
    assert answers[0].text.replace("_1", "_2") == direct.text.replace("_1", "_2")
    assert answers[0].headers["content-type"] == direct.headers["content-type"]
    total = report("cost", rt.session_dir)["total"]
    assert (total["calls"], total["cost_usd"], end.charge) == (1, 0.0045, 4_500_000)
    assert "root's engine got a reply of 100 tokens ($0.0045)" in conjure("log", rt.session_dir).stdout
    assert "The engine wrote this request" in conjure("request", rt.session_dir, start.seq).stdout
    assert report("audit", rt.session_dir)["ok"] and conjure("replay", rt.session_dir, "--verify")


@pytest.mark.slow
@pytest.mark.parametrize("reply", ["More.", "word " * 5000], ids=["short replies", "long replies"])
def test_the_servers_tally_stays_within_the_budget_and_a_top_up_goes_on(running, server, reply):
    server.respond = lambda request: reply
    with running(forever, budget=0.02) as rt:
        rt.send("root", "Go.")
        assert rt.wait_settled(timeout_s=100) == "paused"
        calls = len(server.requests)
        assert 0.005 < server.cost <= 0.02 and rt.state.pauses["root"].reason == "budget"
        rt.set_budget(0.08)
        assert rt.wait_settled(timeout_s=100) == "paused"
        assert len(server.requests) > calls and 0.02 < server.cost <= 0.08
        assert rt.state.accounts["root"].total == pytest.approx(server.cost * NANO, abs=100)
        assert not [mail for mail in rt.read_inbox("@user") if mail.kind == "reply"]


def test_a_reply_that_the_budget_cut_is_no_answer_though_the_engine_takes_it_for_one(running, server):
    server.respond = lambda request: "word " * 5000
    with running(once([]), budget=0.02) as rt:
        rt.send("root", "Go.")
        assert rt.wait_settled(timeout_s=100) == "paused"
        assert not [mail for mail in rt.read_inbox("@user") if mail.kind == "reply"]


def test_each_call_has_a_bar_in_the_timeline_and_the_turn_around_them_has_none(running):
    with running(once([])) as rt:
        assert [rt.ask("root", task) for task in ("One.", "Two.")] == ["Done."] * 2
        timeline, calls = Timeline(), zip(inner(rt, ev.CallStarted), inner(rt), strict=True)
        for event in rt.events():
            timeline.add(event)
    bars = [(span.first, span.last) for span in timeline.lanes["root"] if span.kind == "model"]
    assert len(bars) == 2 and bars == [(start.seq, end.seq) for start, end in calls]


@pytest.mark.parametrize(
    "command",
    [("run", "--task", "Go."), ("map", "in.csv", "--prompt", "{a}", "--out", "out.csv"), ("check",)],
    ids=lambda command: command[0],
)
def test_a_command_says_how_each_engine_is_bounded(server, monkeypatch, command):
    monkeypatch.setenv("REAL_KEY", KEY)
    Path("in.csv").write_text("a\n1\n")
    llms, root = {"default": server.llm(api_key_env="REAL_KEY")}, {"role_prompt": "Work."}
    on_a_key = {"api_key_env": "REAL_KEY", "base_url": f"{server.url}/v1"}
    for options, bound in ((on_a_key, "each model call is held"), ({}, "it runs on its own login")):
        write_config(llms=llms, root=root, engines={"codex": {"command": "/bin/true", **options}})
        assert bound in " ".join(conjure(*command).output.split())


def test_calls_at_once_share_one_ceiling(running, server):
    async def many(client, turn, host):
        await asyncio.gather(*(client.post("/responses", json=ASKED) for _ in range(12)))
        return Reply("Done.")

    server.respond = lambda request: say("word " * 240)
    with running(many, budget=0.03) as rt:
        rt.send("root", "Go.")
        rt.wait_settled(timeout_s=100)
    assert 3 < len(server.requests) < 12 and server.cost <= 0.03


@pytest.mark.slow
def test_agents_wait_for_each_others_holds_and_all_finish(running, server):
    gate = threading.Event()
    server.respond = lambda request: say("Hi.").after(gate)
    with running(once(answers := []), budget=0.15) as rt:
        for _ in range(4):
            rt.send(rt.spawn("root", AgentSpec("Help.")), "Go.")
        until(lambda: rt.state.accounts["root"].queue)
        gate.set()
        assert rt.wait_settled(timeout_s=100) == "done"
    assert [answer.status_code for answer in answers] == [200] * 4


@pytest.mark.slow
def test_it_takes_the_engines_proxy_and_names_a_certificate_that_is_missing(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Player) as proxy:
        proxy.record, answers = {"status": 418, "stream": False, "body": "by proxy"}, []
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        env = {"http_proxy": f"http://127.0.0.1:{proxy.server_port}", "no_proxy": "other.invalid"}
        with carried(monkeypatch, "http://models.invalid/v1", once(answers), options={"env": env}) as rt:
            rt.ask("root", "Go.")
    assert (answers[0].status_code, answers[0].text) == (418, "by proxy")
    with (
        carried(
            monkeypatch, "http://127.0.0.1:1", once([]), options={"env": {"SSL_CERT_FILE": "gone"}}
        ) as rt,
        pytest.raises(Paused, match="SSL_CERT_FILE"),
    ):
        rt.ask("root", "Go.")


def test_an_error_passes_unchanged_costs_nothing_and_does_not_show_the_key(running, server):
    server.respond, answers = (
        lambda request: http_error(429, f"Slow down, {KEY}.", headers={"retry-after": "7"}),
        [],
    )
    with running(once(answers)) as rt:
        rt.ask("root", "Go.")
        [failed] = inner(rt)
    assert (answers[0].status_code, answers[0].headers["retry-after"]) == (429, "7")
    assert answers[0].json()["error"]["message"] == "Slow down, [secret]."
    assert (failed.fault.kind, failed.charge) == ("rate_limit", 0)


@pytest.mark.parametrize(
    "answer",
    [
        say("word " * 400).cut(),
        say("word " * 400).error_frame(),
        say("word " * 400).without_usage(),
        raw_frames({"type": "response.created"}, {"type": "response.output_text.delta"}),
    ],
    ids=["cut", "error frame", "no usage", "unreadable"],
)
def test_a_stream_that_does_not_say_its_cost_is_not_free(running, server, answer):
    server.respond = lambda request: answer
    with running(once([]), budget=5) as rt:
        rt.ask("root", "Go.")
        [end] = inner(rt)
    assert end.estimated and end.charge >= server.cost * NANO > 0


def test_an_engine_that_hangs_up_ends_the_call_at_the_vendor(running, server):
    async def impatient(client, turn, host):
        waiting = asyncio.create_task(client.post("/responses", json=ASKED))
        await eventually(lambda: server.requests)
        waiting.cancel()
        await eventually(lambda: server.closed_by_client)
        server.respond = lambda request: "Hi."
        return Reply(str((await client.post("/responses", json=ASKED)).status_code))

    server.respond = lambda request: hang()
    with running(impatient, budget=1) as rt:
        assert rt.ask("root", "Go.") == "200"
        assert [end.estimated for end in inner(rt)] == [True, False]


def test_an_endpoint_that_is_down_is_an_error_that_the_engine_can_retry(monkeypatch):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url, answers = f"http://127.0.0.1:{unheard.getsockname()[1]}", []
        with carried(monkeypatch, url, once(answers)) as rt:
            rt.ask("root", "Go.")
            assert (answers[0].status_code, inner(rt)[0].charge) == (502, 0)


@pytest.mark.parametrize(
    ("body", "path", "why"),
    [
        (ASKED, "/files", "only model calls"),
        (ASKED, "/responses/..%2Ffiles", "only model calls"),
        (b"[1", "/responses", "cannot read"),
        (b"[]", "/responses", "cannot read"),
        (ASKED | {"max_output_tokens": "many"}, "/responses", "cannot read"),
        (ASKED | {"tools": [{"type": "web_search"}]}, "/responses", "cost of web_search"),
        (ASKED | {"previous_response_id": "r"}, "/responses", "cost of previous_response_id"),
        (ASKED | {"input": [{"type": "input_file", "file_id": "f"}]}, "/responses", "unknown size"),
    ],
)
def test_what_no_hold_could_cover_is_not_sent(running, server, body, path, why):
    answers = []
    with running(once(answers, body, path)) as rt:
        rt.send("root", "Go.")
        rt.wait_settled(timeout_s=100)
    assert why in answers[0].json()["error"]["message"] and not (server.requests or server.rejected)


@pytest.mark.slow
def test_a_second_model_is_priced_as_itself_or_refused(running, server):
    async def script(client, turn, host):
        sent = [
            await client.post("/responses", json=ASKED | {"model": name}) for name in ("m", "dear", "odd")
        ]
        return Reply(sent[2].text)

    server.respond = lambda request: say("Hi.").with_usage(input=1000, output=100)
    prices = {"m": {"input": 1, "output": 1}, "dear": {"input": 10, "output": 10}}
    with running(script, options={"models": ["m", "dear"], "pricing": prices}) as rt:
        assert "engines.codex.models" in rt.ask("root", "Go.")
        assert [end.charge for end in inner(rt)] == [1_100_000, 11_000_000]


@pytest.mark.slow
def test_a_token_dies_with_its_turn(running, server):
    passes = []

    async def script(client, turn, host):
        passes.append(turn.gateway)
        tokens = (passes[0].token, KEY, "", turn.gateway.token)
        sent = [await client.post("/responses", json=ASKED, headers={"x-api-key": t or "x"}) for t in tokens]
        return Reply(" ".join(str(one.status_code) for one in sent))

    with running(script) as rt:
        assert [rt.ask("root", task) for task in ("One.", "Two.")] == ["200 401 401 200", "401 401 401 200"]
    log = (rt.session_dir / "journal.jsonl").read_text()
    assert not [secret for secret in (KEY, *(one.token for one in passes)) if secret in log]


def test_an_answer_that_went_around_the_gateway_is_not_taken(running):
    async def elsewhere(client, turn, host):
        return Reply("Done.", usage=Usage(10, 10))

    with running(elsewhere) as rt, pytest.raises(Paused, match="without a call through conjure"):
        rt.ask("root", "Go.")


@pytest.mark.slow
def test_on_a_login_an_engine_that_reports_nothing_is_bounded_by_time(monkeypatch):
    async def chatty(client, turn, host):
        while "cut your last turn short" not in turn.prompt:
            host.delta("still here")
            await asyncio.sleep(0.01)
        return TurnResult(Reply("Done."), Usage(10, 10))

    with carried(monkeypatch, None, chatty, options={"timeout_s": 1}, budget=1) as rt:
        rt.send("root", "Go.")
        assert rt.wait_settled(timeout_s=100) == "paused"
        assert "reported no usage for 1 s" in rt.state.pauses["root"].message
        assert rt.state.accounts["root"].estimated > 0
        rt.unpause()
        assert rt.wait_settled(timeout_s=100) == "done"


MODEL = ModelInfo("e/m", "e", "m", "anthropic", "e", sight=CLAUDE, list_priced=True)
MARK = {"cache_control": {"type": "ephemeral"}}


def claudes(*blocks, model=MODEL, **fields):
    messages = [{"role": "user", "content": [block]} for block in blocks]
    body = {"model": "m", "max_tokens": 32_000, "messages": messages, **fields}
    return EngineRequest(json.dumps(body).encode(), Upstream("messages", "", {}, {}), model)


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def test_only_what_is_new_in_a_request_is_estimated():
    first = claudes(text("a" * 9000, **MARK))
    known = Measured(first.digest, first.sized(None, Counter()).size, Usage(3000), 0)
    longer = claudes(text("a" * 9000), text("b" * 100, **MARK)).sized(known, first.parts)
    assert longer.extends and 100 < longer.size - known.size < 200
    rewritten = claudes(text("c" * 9000)).sized(known, first.parts)
    assert not rewritten.extends and rewritten.size > 9000


def test_files_are_bounded_by_their_tokens_and_not_their_bytes():
    image = {"type": "image", "source": {"type": "base64", "data": "A" * 500_000}}
    document = {
        "type": "document",
        "source": {"type": "base64", "data": base64.b64encode(SCAN.data).decode()},
    }
    sized = claudes(image, {"type": "tool_result", "content": [image]}, document).sized(None, Counter())
    files = 2 * CLAUDE.image_tokens + 2 * CLAUDE.page_tokens
    assert sized.size < 1000 and files <= sized.file_tokens < files + 500


def test_a_lowered_cap_takes_the_thinking_down_with_it():
    asked = claudes(text("Hi."), thinking={"type": "enabled", "budget_tokens": 31_999})
    assert asked.capped(32_000, has_ceiling=True) == asked.raw
    for cap, budget in ((1280, 1024), (9000, 4096)):
        body = json.loads(asked.capped(cap, has_ceiling=True))
        assert (body["max_tokens"], body["thinking"]["budget_tokens"]) == (cap, budget)


def test_what_raises_the_list_price_needs_a_price_of_its_own():
    for block, fields in ((text("Hi."), {"speed": "fast"}), (text("Hi.", cache_control={"ttl": "1h"}), {})):
        with pytest.raises(RefusedError, match=r"engines\.e\.pricing"):
            claudes(block, **fields)
        assert claudes(block, model=evolve(MODEL, list_priced=False), **fields).parts
    assert claudes(text('"speed":"fast"'), {"type": "tool_use", "input": {"speed": "fast"}}).parts
