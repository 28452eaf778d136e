"""What is charged follows the server's own bill, and nearly all of a budget can be used."""

import json
import shutil
import threading
from pathlib import Path

import pytest

from conjure import AgentSpec, Paused, Runtime, agent_race
from conjure.interpreters.records.fork import fork
from conjure.kernel.events import CallFailed, CallFinished, CallProgressed, CallStarted, PromptCounted
from conjure.kernel.models import NANO
from conjure.testing.server import call, calls, hang, raw_frames, say
from tests.cli.shell import conjure, report, write_config
from tests.config.place import place
from tests.providers.support import WIRES, ask, assert_verifies, logged, start

__all__ = ["place"]
PROSE = "The quick brown fox jumps over the lazy dog, and then it runs far away into the hills.\n"


def about_the_bill(rt, server):
    return server.cost <= rt.total_cost() <= 2.1 * server.cost


def wait_for_event(rt, kind, wanted=lambda event: True, times=1):
    arrived = threading.Semaphore(0)
    stop = rt.subscribe(
        lambda event: isinstance(event, kind) and wanted(event) and arrived.release(), after=0
    )
    assert all(arrived.acquire(timeout=60) for _ in range(times))
    stop()


def mapping(items, worker):
    def respond(request):
        if "boss" not in request.system:
            return worker()
        spec = {"role_prompt": "Work."}
        return (
            say(request.results[0].json["result"])
            if request.steps
            else call("AgentMap", spec=spec, items=items)
        )

    return respond


@pytest.mark.parametrize("provider", WIRES)
@pytest.mark.parametrize("stuck", [hang(), say("word " * 800).stall()], ids=["silent", "streaming"])
@pytest.mark.parametrize("how", ["stopped", "killed"])
def test_a_map_that_is_cut_off_is_charged_about_its_bill_and_resumes(server, provider, stuck, how):
    server.respond = mapping(list(range(16)), lambda: stuck)
    with start(server.llm(provider, max_tokens=2000), {"budget": 1}) as rt:
        rt.send("root", "Go.")
        server.wait_for(lambda: server.in_flight == 16)
        wait_for_event(
            rt, CallProgressed, lambda event: event.usage.output > 500, 16 * (stuck.ending == "stall")
        )
        session = (
            shutil.copytree(rt.session_dir, rt.session_dir.with_name("killed"))
            if how == "killed"
            else rt.session_dir
        )
    server.respond = mapping([], lambda: "ok")
    with Runtime.resume(session) as rt:
        assert rt.wait_settled(timeout_s=120) == "done"
    assert json.loads(rt.read_inbox("@user")[-1].body) == ["ok"] * 16
    assert about_the_bill(rt, server) and all(event.estimated for event in logged(rt, CallFailed))
    assert_verifies(rt)
    conjure("audit", session)


@pytest.mark.parametrize("provider", WIRES)
def test_the_losers_of_races_are_charged_about_their_bill(server, provider):
    def respond(request):
        if "Win." not in request.system:
            return hang()
        server.wait_for(lambda: server.in_flight == 5)
        return "won"

    server.respond = respond
    with start(server.llm(provider)) as rt:
        for round_number in range(1, 4):
            assert agent_race(rt, "root", [AgentSpec("Win."), *[AgentSpec("Lose.")] * 4], PROSE * 5) == (
                0,
                "won",
            )
            server.wait_for(lambda losers=4 * round_number: server.closed_by_client == losers)
    assert about_the_bill(rt, server)


@pytest.mark.parametrize("provider", WIRES)
@pytest.mark.parametrize(
    "broken", [say(PROSE * 40).cut(), say(PROSE * 40).without_usage()], ids=["cut", "no usage"]
)
def test_a_long_cached_conversation_is_not_estimated_at_the_full_price(server, provider, broken):
    answers = iter(["a", "b", broken, "c"])
    server.respond = lambda request: next(answers)
    with start(server.llm(provider)) as rt:
        ask(rt, PROSE * 1000), ask(rt)
        billed, charged = server.cost, rt.total_cost()
        ask(rt)
    assert server.cost - billed <= rt.total_cost() - charged <= 2.1 * (server.cost - billed)


@pytest.mark.slow
def test_hidden_thinking_is_charged_by_its_time(server):
    block = {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "thinking": ""}}
    server.respond = lambda request: raw_frames(block, {"type": "ping"}).stall()
    with start(server.llm("anthropic")) as rt:
        rt.send("root", "Go.")
        wait_for_event(rt, CallProgressed, times=2)
    assert logged(rt, CallFailed)[0].charge > logged(rt, CallProgressed)[-1].usage.output * 15_000 > 0


def test_a_stream_that_runs_past_the_cap_is_closed_within_the_budget(server):
    frame = f"data: {json.dumps({'choices': [{'delta': {'content': 'word ' * 20}}]})}\n\n"
    server.respond = lambda request: raw_frames(frame * 50_000)
    with start(server.llm(), {"budget": 2}) as rt, pytest.raises(Paused, match="far past max_tokens"):
        ask(rt)
    assert len(server.requests) == 1 and 16_384 * 15e-6 < rt.total_cost() < 1


@pytest.mark.parametrize("provider", WIRES)
def test_five_large_files_are_read_under_a_small_budget(server, provider):
    for n in range(5):
        Path(f"{n}.txt").write_text(PROSE * (36_000 // len(PROSE)))
    reads = calls(*(call("Read", path=f"{n}.txt") for n in range(5)))
    server.respond = lambda request: "read" if request.steps else reads
    with start(
        server.llm(provider, context_window=1_000_000), {"budget": 0.5, "tools": ["Read"], "sandbox_dir": "."}
    ) as rt:
        assert ask(rt) == "read"
    assert len(logged(rt, PromptCounted)) == 1 and server.counts == (provider != "openai_compatible")
    assert rt.total_cost() == server.cost and server.usage.prompt > 44_000
    assert_verifies(rt)


def test_the_readmes_example_runs_three_workers_at_once_and_finishes(server, monkeypatch):
    def worker():
        server.wait_for(lambda: server.peak_in_flight == 3)
        return say(PROSE * 30).thinking("hm " * 1500)

    server.respond = lambda request: (
        worker()
        if "AgentMap" not in request.tools
        else "Compared."
        if request.steps
        else call("AgentMap", spec={"role_prompt": "Judge."}, items=["a", "b", "c"])
    )
    monkeypatch.setenv("ANTHROPIC_API_KEY", "a-dummy-key")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    conjure("init")
    ran = report("run", "--task", "Compare three ways to cache an API, one agent each", "--budget", "0.50")
    assert (ran["result"], ran["agents"], ran["failed"], ran["estimated_usd"]) == ("Compared.", 4, 0, 0)
    assert server.requests[0].max_tokens == 32_000 and server.rejected == []


@pytest.mark.parametrize("schema", [None, {"type": "string"}])
def test_a_reply_that_outgrows_its_share_gets_more_room(server, schema):
    text = " ".join(map(str, range(5000)))

    def respond(request):
        return text[text.index(request.last_user.partition("\n")[2]) :] if request.steps else text

    server.respond = respond
    with start(server.llm(), {"budget": 0.5}) as rt:
        worker, *_ = (rt.spawn("root", AgentSpec("Count.", tools=[], output_schema=schema)) for _ in range(8))
        assert rt.ask(worker, "Go.", timeout_s=60) == text
    first, second = logged(rt, CallStarted)
    assert first.shared and first.max_tokens == 4096 and second.shared == (schema is None)


def test_long_thinkers_take_turns_and_are_not_cut_to_run_at_once(server):
    def respond(request):
        if "boss" in request.system:
            spec = {"role_prompt": "Work."}
            return "Done." if request.steps else call("AgentMap", spec=spec, items=["hard", "easy"] * 8)
        return say("ok").thinking("hm, " * 12_000 if "hard" in request.last_user else "hm")

    server.respond = respond
    with start(server.llm("anthropic", model="claude-sonnet-5-5"), {"budget": 2}) as rt:
        assert ask(rt) == "Done."
    assert len(server.requests) == 18 and server.cost > 1.4


@pytest.mark.parametrize(
    "ending",
    [{"error": {"message": "boom", "code": 500}}, {"choices": [{"delta": {}, "finish_reason": "stop"}]}],
)
def test_a_count_from_the_start_of_a_stream_is_not_its_bill(server, ending):
    opening = {"choices": [{"delta": {}}], "usage": {"prompt_tokens": 1500, "completion_tokens": 0}}
    stream = raw_frames(opening, {"choices": [{"delta": {"content": "word " * 8000}}]}, ending)
    server.respond = lambda request: stream if len(server.requests) == 1 else "ok"
    with start(server.llm("openai_compatible")) as rt:
        ask(rt)
    bill = (1500 * 3 + 8000 * 15) / 1e6
    assert bill <= rt.state.accounts["root"].estimated / NANO <= 2.1 * bill


def test_a_gateways_zero_is_not_the_price(server):
    usage = {"prompt_tokens": 1000, "completion_tokens": 1000, "cost": 0}
    frame = {"choices": [{"delta": {"content": "ok"}, "finish_reason": "stop"}], "usage": usage}
    server.respond = lambda request: raw_frames(frame)
    with start(server.llm("openai_compatible")) as rt:
        ask(rt)
    assert rt.total_cost() == 0.018


@pytest.mark.slow
def test_a_budget_is_nearly_all_used_and_never_passed(server):
    server.respond = mapping(list(range(200)), lambda: PROSE * 20)
    with start(server.llm("anthropic"), {"budget": 0.5}) as rt:
        rt.send("root", "Go.")
        assert rt.wait_settled(timeout_s=120) == "paused"
    assert 0.48 < server.cost == rt.total_cost() <= 0.5


def test_a_fork_pays_only_for_its_own_calls(server):
    with start(server.llm(), {"budget": 1}) as rt:
        ask(rt)
    source = server.cost
    with Runtime.resume(fork(rt.session_dir, logged(rt, CallStarted)[0].seq)) as copy:
        assert copy.wait_settled(timeout_s=60) == "done"
    assert copy.total_cost() == pytest.approx(server.cost - source)
    assert_verifies(copy)
    conjure("audit", copy.session_dir)


def test_an_unpriced_model_has_a_ceiling_in_tokens_that_is_shown_and_resumes(server):
    server.respond = lambda request: "done" if request.steps > 4 else call("Recv").with_usage(input=900_000)
    llm = server.llm("anthropic", model="claude-sonnet-9-9", pricing=None, context_window=10_000_000)
    write_config(llms={"default": llm}, root={"role_prompt": "Go on."})
    assert "pauses after 2,000,000 tokens" in conjure("run", "--task", "Go.", code=3).stderr
    assert len(server.requests) == 3 and report("resume", "latest")["result"] == "done"
    assert "unpriced, so no budget" in conjure("run", "--task", "Go.", "--budget", "none").stderr


def test_the_json_report_gives_the_estimate_and_the_failures(server):
    def respond(request):
        if "boss" not in request.system:
            return say("no").stopping("content_filter").without_usage()
        return "Alone." if request.steps else call("Call", spec={"role_prompt": "Help."}, body="Go.")

    server.respond = respond
    write_config(llms={"default": server.llm()}, root={"role_prompt": "boss"})
    ran = report("run", "--task", "Go.")
    (guess,) = (
        e.charge
        for e in logged(Runtime.replay(Path(".conjure/store/sessions", ran["session"])), CallFinished)
        if e.estimated
    )
    assert (ran["failed"], ran["estimated_usd"]) == (1, guess / NANO)


def test_a_dry_run_takes_real_ids_and_gives_their_price(server):
    llms = {
        "default": server.llm(),
        "small": server.llm(model="little", pricing={"input": 1000, "output": 2000}),
    }
    write_config(llms=llms)
    Path("job.py").write_text('return await agent("Say hello.", model="small/little")')
    ran = report("workflow", "run", "job.py", "--dry-run")
    tokens = ran["tokens"]
    assert (ran["status"], ran["cost_usd"], server.requests) == ("done", 0, []) and "stand-in" in ran[
        "result"
    ]
    assert ran["would_cost_usd"] == pytest.approx((tokens["input"] + 2 * tokens["output"]) / 1000)
    assert "On the real models" in conjure("workflow", "run", "job.py", "--dry-run").stderr
