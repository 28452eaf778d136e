import asyncio
import subprocess
import sys
import threading

import pytest

from conjure import (
    USER,
    AgentFailed,
    AgentSpec,
    BehaviorRegistry,
    ConfigError,
    ConjureError,
    Limits,
    RefusedError,
    Runtime,
    ScriptedEngine,
    SessionClosed,
    WaitTimeout,
    aio,
)
from conjure.interpreters.session import subscriptions
from conjure.tools import primitives as p
from tests.runtime.support import PATIENCE, live, until


def echo(engine, prompt, mail):
    return mail[0].body


def test_every_primitive(start):
    def boss(engine, prompt, mail):
        token = engine.token
        a = p.spawn_impl(token=token, role_prompt="echo", label="a")["address"]
        b = p.spawn_impl(token=token, role_prompt="relay")["address"]
        before = p.call_impl(token=token, to=b, body=a)["result"]
        assert p.introduce_impl(token=token, child=b, capability="a") == {"ok": True}
        during = p.call_impl(token=token, to=b, body=a)["result"]
        assert p.revoke_impl(token=token, child=b, capability=a) == {"ok": True}
        after = p.call_impl(token=token, to=b, body=a)["result"]
        p.send_impl(token=token, to="a", body=[1], ask=True, thread_id="t")
        (reply,) = p.wait_for_impl(token=token, thread_id="t")["messages"]
        p.send_impl(token=token, to="self", body="memo")
        assert len(p.list_inbox_impl(token=token)["unread"]) == 1
        (memo,) = p.recv_impl(token=token)["messages"]
        fresh = p.call_impl(token=token, spec={"role_prompt": "echo"}, body=2)["result"]
        p.terminate_impl(token=token, address="a")
        return [
            before,
            during,
            after,
            reply.body,
            memo.body,
            fresh,
            p.peek_impl(token=token, address=a)["status"],
        ]

    def relay(engine, prompt, mail):
        outcome = p.call_impl(token=engine.token, to=prompt, body="ping")
        return outcome.get("result") or outcome["code"]

    rt = start(root=boss, echo=echo, relay=relay)
    assert rt.ask("root", "go") == ["no_capability", "ping", "no_capability", [1], "memo", 2, "ended"]


def test_the_longest_prefix_wins_and_an_unknown_role_says_what_to_do(start):
    rt = start(w=lambda *_: "short", work=lambda *_: "long")
    assert rt.ask(rt.spawn("root", AgentSpec("worker")), "x") == "long"
    with pytest.raises(AgentFailed, match="no behaviour matches its role_prompt 'other'"):
        rt.ask(rt.spawn("root", AgentSpec("other")), "x")


def test_a_scripted_engine_recites_a_list():
    with Runtime(engine_factory=lambda address, spec: ScriptedEngine(["one", "two"])) as rt:
        root = rt.root(AgentSpec("any"))
        assert [rt.ask(root, "next") for _ in range(2)] == ["one", "two"]


def test_a_body_is_copied_on_the_way_in_and_out(start):
    def vandal(engine, prompt, mail):
        engine.state["turns"] = engine.state.get("turns", 0) + 1
        mail[0].body["list"].append("received")
        return engine.state["turns"]

    rt, body = start(root=vandal), {"list": [1]}
    rt.send("root", body)
    body["list"].append("sent")
    assert rt.ask("root", body) == 2
    rt.read_inbox("root")[0].body["list"].clear()
    assert rt.read_inbox("root")[0].body == {"list": [1]}


def cyclic():
    loop = []
    loop.append(loop)
    return loop


def doubling():
    """Small in memory, and 2**60 values once written out."""
    value = ["x"]
    for _ in range(60):
        value = [value, value]
    return value


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ({"a": [float("nan")]}, r"body\['a'\]\[0\] is nan"),
        ({1: "x"}, r"body\[1\] has a key"),
        ([b"x"], "bytes"),
        ({"n": 2**64}, "past 64 bits"),
        (cyclic(), "contains itself"),
        ("é" * 600, "max_body_bytes"),
        (doubling(), "max_body_bytes"),
        (nested(101), "max_body_depth"),
    ],
    ids=range(8),
)
def test_a_body_that_is_not_json_or_is_too_large_is_refused(start, body, complaint):
    rt = start(limits=Limits(max_body_bytes=1000))
    with pytest.raises(RefusedError, match=complaint):
        rt.send("root", body)
    assert (rt.read_inbox("root"), rt.events()[-1].wire) == ([], "refused")


@pytest.mark.parametrize(
    "wrong",
    [
        {"role_prompt": 3},
        {"label": 3},
        {"tools": "Read"},
        {"budget": "5"},
        {"budget": -1},
        {"oneshot": "yes"},
        {"output_schema": {"type": 3}},
        {"output_schema": threading.Event},
        {"permissions": {"Bash": True}},
        {"engine": "apy"},
    ],
)
def test_a_bad_spec_is_refused_and_leaves_the_log_readable(start, wrong):
    rt = start()
    with pytest.raises(RefusedError, match=f"(?i){next(iter(wrong))}"):
        rt.spawn("root", AgentSpec(**{"role_prompt": "x"} | wrong))


def test_odd_text_and_large_bodies_survive(start):
    rt = start(root=echo)
    assert rt.ask("root", "a\ud800b\x00\u2028") == "a\ufffdb\x00\u2028"
    assert rt.ask("root", ["x" * 200_000]) == ["x" * 200_000]
    assert (rt.session_dir / "journal.jsonl").stat().st_size < 10_000


def test_failures_reach_the_caller_and_the_agent_lives_on(start):
    rt = start(root=lambda engine, prompt, mail: {"raise": lambda: 1 / 0, "set": set, "ok": int}[prompt]())
    with pytest.raises(AgentFailed, match="root failed: ZeroDivisionError"):
        rt.ask("root", "raise")
    assert rt.status()[0] == "failed"
    with pytest.raises(ConjureError, match="answer is of type set"):
        rt.ask("root", "set")
    assert (rt.ask("root", "ok"), rt.status()) == (0, ("done", None))


def test_an_interrupted_turn_can_do_nothing_more(start):
    entered, release, late = threading.Event(), threading.Event(), []

    def slow(engine, prompt, mail):
        if prompt == "slow":
            entered.set()
            release.wait(PATIENCE)
            late.append((engine.cancelled, p.send_impl(token=engine.token, to=USER, body="late")["code"]))
        return prompt

    rt = start(root=slow)
    with pytest.raises(WaitTimeout):
        rt.ask("root", "slow", timeout_s=0.01)
    with pytest.raises(WaitTimeout, match="root"):
        rt.wait_quiet(timeout_s=0.01)
    assert entered.wait(PATIENCE)
    rt.interrupt("root")
    assert rt.ask("root", "next") == "next"
    release.set()
    until(lambda: late)
    assert late == [(True, "ended")]


def test_blocked_parents_do_not_starve_their_children(start):
    barrier = threading.Barrier(20, timeout=PATIENCE)

    def parent(engine, prompt, mail):
        barrier.wait()
        return p.call_impl(token=engine.token, spec=AgentSpec("echo"), body=prompt)["result"]

    rt = start(parent=parent, echo=echo)
    for n in range(20):
        rt.send(rt.spawn("root", AgentSpec("parent")), str(n))
    assert rt.wait_quiet(timeout_s=PATIENCE)
    assert sorted(int(m.body) for m in rt.read_inbox(USER)) == list(range(20))


def test_async_behaviours_wait_with_aio_and_are_told_when_they_block(start):
    async def boss(engine, prompt, mail):
        child = AgentSpec("stuck" if prompt == "block" else "echo")
        if prompt == "block":
            return p.call_impl(token=engine.token, spec=child, body="x")
        return (await aio.call_impl(token=engine.token, spec=child, body="x"))["result"]

    async def stuck(engine, prompt, mail):
        await asyncio.Event().wait()

    rt = start(root=boss, echo=echo, stuck=stuck)
    assert rt.ask("root", "await") == "x"
    with pytest.raises(AgentFailed, match="conjure.aio"):
        rt.ask("root", "block")


def test_the_blocking_face_works_inside_a_running_loop_as_in_a_notebook(start):
    async def cell():
        return start(root=echo).ask("root", "hi")

    assert asyncio.run(cell()) == "hi"


def test_the_async_face_streams_every_event():
    async def main():
        async with aio.Runtime(engine_factory=lambda address, spec: ScriptedEngine(echo)) as rt:

            async def collect():
                return [event async for event in rt.stream()]

            collecting = asyncio.create_task(collect())
            child = await rt.spawn(await rt.root(AgentSpec("a")), AgentSpec("b"))
            assert await rt.ask(child, 7) == 7
            await rt.terminate(child)
            assert await rt.wait_quiet() and live(rt) == ["root"]
        assert await collecting == rt.events()

    asyncio.run(main())


def test_a_slow_subscriber_stalls_nothing_and_misses_nothing(start, monkeypatch):
    monkeypatch.setattr(subscriptions, "BACKLOG", 5)
    rt, release, seen = start(root=echo), threading.Event(), []
    rt.subscribe(lambda event: release.wait(PATIENCE) and seen.append(event), after=0)
    assert [rt.ask("root", n) for n in range(10)] == list(range(10))
    release.set()
    until(lambda: len(seen) == rt.state.seq)
    assert seen == rt.events()


def test_a_subscriber_that_changes_an_event_changes_nothing_else(start):
    rt, emptied = start(root=echo), []

    def vandal(event):
        if isinstance(body := getattr(event, "body", None), dict):
            body["list"].clear()
            emptied.append(body)

    rt.subscribe(vandal)
    assert rt.ask("root", {"list": [1]}) == {"list": [1]}
    until(lambda: len(emptied) == 2)
    assert [mail.body for mail in (*rt.read_inbox("root"), *rt.read_inbox(USER))] == [{"list": [1]}] * 2


def test_a_factory_that_changes_a_schema_changes_nothing_else():
    def factory(address, spec):
        spec.output_schema.clear()
        return ScriptedEngine(["not a number"])

    with Runtime(engine_factory=factory) as rt, pytest.raises(AgentFailed, match="output_schema"):
        rt.ask(rt.root(AgentSpec("root", output_schema={"type": "integer"})), "go")


def test_a_replay_only_reads_and_a_closed_runtime_says_so(start):
    rt = start(root=echo)
    rt.ask("root", "hi")
    replay = Runtime.replay(rt.session_dir, until=2)
    assert (len(replay.events()), replay.read_inbox("root")) == (3, [])
    rt.shutdown()
    for each in (rt, replay):
        with pytest.raises(SessionClosed):
            each.send("root", "x")


def test_the_kernel_imports_no_asyncio_sdk_or_cli():
    code = "import sys; from conjure.kernel import decide, evolve, pending; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = ("asyncio", "anthropic", "openai", "typer", "rich", "conjure.cli", "conjure.interpreters")
    assert [name for name in loaded if name.startswith(heavy)] == []


def test_completion_sees_the_exports_before_they_are_loaded():
    script = "import conjure; assert set(conjure.__all__) <= set(dir(conjure))"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("slip", [BehaviorRegistry(), BehaviorRegistry().factory])
def test_a_registry_in_place_of_its_factory_is_refused_at_once(slip):
    with pytest.raises(ConfigError, match=r"behaviors\.factory\(\)"):
        Runtime(engine_factory=slip)
