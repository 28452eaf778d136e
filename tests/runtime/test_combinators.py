import asyncio
import dataclasses
import threading
from functools import reduce

import attrs
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import conjure as c
from conjure import (
    AgentFailed,
    AgentSpec,
    Limits,
    RefusedError,
    Runtime,
    ScriptedEngine,
    WaitTimeout,
    agent_ensemble,
    aio,
)
from conjure.programs import run_program
from tests.runtime.support import PATIENCE, live, on_item, until, worker

numbers = st.lists(st.integers(-5, 5), max_size=6)
few = settings(max_examples=15)


def in_memory(behavior):
    rt = Runtime(engine_factory=lambda address, spec: ScriptedEngine(behavior))
    rt.root(AgentSpec("root"))
    return rt


def finishing_in(order, function):
    """Worker `i` answers only once those before it in `order` have answered."""

    def behavior(engine, prompt, mail):
        position = order.index(int(engine.addr.rpartition("/")[2]) - 1)
        agents = lambda: engine.token.connection.logged_state().agents  # noqa: E731
        until(
            lambda: (
                engine.cancelled
                or all(
                    (a := agents().get(f"root/{i + 1}")) and a.answer is not None for i in order[:position]
                )
            )
        )
        return function(mail[0].body["item"])

    return behavior


@st.composite
def shuffled(draw, least=0):
    items = draw(st.lists(st.integers(-5, 5), min_size=least, max_size=5))
    return items, draw(st.permutations(range(len(items))))


@pytest.mark.slow
@few
@given(shuffled())
def test_map_filter_and_supervisor_agree_with_python_in_any_order(case):
    items, order = case
    with in_memory(finishing_in(order, abs)) as rt:
        assert (c.agent_map(rt, "root", worker, iter(items)), live(rt)) == (list(map(abs, items)), ["root"])
    with in_memory(finishing_in(order, lambda n: str(n > 0))) as rt:
        assert (c.agent_filter(rt, "root", worker, items), live(rt)) == (
            [n for n in items if n > 0],
            ["root"],
        )
    with in_memory(finishing_in(order, abs)) as rt:
        assert (c.agent_supervisor(rt, "root", worker, items)["results"], live(rt)) == (
            list(map(abs, items)),
            ["root"],
        )


@few
@given(numbers)
def test_fold_agrees_with_reduce(items):
    with in_memory(lambda engine, prompt, mail: mail[0].body["acc"] * 2 - mail[0].body["item"]) as rt:
        assert c.agent_fold(rt, "root", worker, items, 1) == reduce(lambda acc, n: acc * 2 - n, items, 1)
        assert live(rt) == ["root"]


@pytest.mark.slow
@few
@given(shuffled(least=1))
def test_the_first_to_finish_wins_a_race_and_an_ensemble_keeps_input_order(case):
    items, order = case
    with in_memory(finishing_in(order, str)) as rt:
        assert (c.agent_race(rt, "root", map(worker, items), "x"), live(rt)) == ((order[0], "x"), ["root"])

    def member(engine, prompt, mail):
        body = mail[0].body
        return (
            body["item"]
            if "task" in body
            else finishing_in(order, lambda _: engine.addr)(engine, prompt, mail)
        )

    with in_memory(member) as rt:
        assert c.agent_ensemble(rt, "root", map(worker, items), "x", worker()) == [
            f"root/{i + 1}" for i in range(len(items))
        ]
        assert live(rt) == ["root"]


@few
@given(st.integers(1, 5), st.integers(1, 5))
def test_critic_and_fixed_point_stop_when_they_should(needed, most):
    def partner(engine, prompt, mail):
        body = mail[0].body
        if "task" in body:
            return {"ok": body["item"] >= needed, "notes": f"{body['task']} {body['item']}"}
        drafts = engine.state["drafts"] = engine.state.get("drafts", 0) + 1
        assert body["feedback"] == (f"essay {drafts - 1}" if drafts > 1 else None)
        return drafts

    rounds = min(needed, most)
    with in_memory(partner) as rt:
        assert c.agent_critic(rt, "root", worker(), worker(), "essay", max_iters=most) == (
            rounds,
            needed <= most,
            rounds,
        )
        assert live(rt) == ["root"]
    with in_memory(lambda engine, prompt, mail: mail[0].body["value"] + 1) as rt:
        result = c.agent_fixed_point(rt, "root", worker, 0, eq=lambda _, new: new == needed, max_iters=most)
        assert (result, live(rt)) == ((rounds, needed <= most), ["root"])


def stuck(engine, prompt, mail):
    until(lambda: engine.cancelled)


def test_a_failure_is_heard_at_once_with_its_cause_and_the_partial_results(start):
    def work(engine, prompt, mail):
        item = mail[0].body["item"]
        if item == "bad":
            until(lambda: rt.state.agents["root/1"].ended)
            raise ValueError("no good")
        return item if item == "quick" else stuck(engine, prompt, mail)

    rt = start(worker=work)
    with pytest.raises(AgentFailed, match="root/2 failed: ValueError: no good") as failure:
        c.agent_map(rt, "root", worker, ["quick", "bad", "stuck"])
    assert (failure.value.partial, live(rt), rt.read_inbox("root")) == ({0: "quick"}, ["root"], [])


def test_failures_can_be_collected(start):
    rt = start(worker=on_item(lambda n: 1 / n))
    one, error = c.agent_map(rt, "root", worker, [1, 0], on_error="collect")
    assert one == 1 and isinstance(error, AgentFailed)


def test_workers_end_on_a_timeout_on_a_raising_closure_and_on_cancellation(start):
    rt = start(worker=stuck)
    with pytest.raises(WaitTimeout):
        c.agent_map(rt, "root", worker, [1, 2], timeout_s=0.02)
    with pytest.raises(KeyError):
        c.agent_map(rt, "root", {1: worker()}.__getitem__, [1, 2])

    async def cancel():
        task = asyncio.create_task(aio.agent_race(rt, "root", [worker(), worker()], "x"))
        while len(live(rt)) < 3:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancel())
    assert (live(rt), rt.status()[0]) == (["root"], "done")


def test_a_race_skips_invalid_replies_and_an_ensemble_needs_only_its_quorum(start):
    rt = start(good=lambda *_: 10, poor=lambda *_: 1, stuck=stuck, broken=lambda *_: 1 / 0, add=on_item(sum))
    good, poor, slow, broken, add = map(AgentSpec, ("good", "poor", "stuck", "broken", "add"))
    assert c.agent_race(rt, "root", [poor, broken, slow, good], "x", validate=lambda n: n > 5) == (3, 10)
    with pytest.raises(AgentFailed, match="None of the 2"):
        c.agent_race(rt, "root", [poor, broken], "x", validate=lambda n: n > 5)
    assert c.agent_ensemble(rt, "root", [good, broken, slow, poor], "x", add, quorum=2) == 11
    with pytest.raises(AgentFailed, match="ZeroDivision"):
        c.agent_ensemble(rt, "root", [slow, broken], "x", add)
    assert live(rt) == ["root"]


def test_the_supervisor_backs_off_and_gives_up(start):
    tries = []
    rt = start(worker=on_item(lambda n: tries.append(n) or 1 / (n and tries.count(n) - 1)))
    report = c.agent_supervisor(
        rt, "root", worker, [0, 1], max_restarts=2, backoff_s=0.001, max_concurrency=1
    )
    assert (report["results"], report["restarts"], report["failed"]) == ([None, 1], 3, [0])
    assert [e.deadline - e.ts for e in rt.events() if e.wire == "timer_set"] == [1000, 1000, 2000]


@pytest.mark.parametrize(("limits", "most"), [(Limits(max_agents=4), None), (Limits(), 1)])
def test_maps_nest_three_deep_under_tight_limits(start, limits, most):
    def branch(engine, prompt, mail):
        depth = mail[0].body["item"]
        return (
            sum(c.agent_map(rt, engine.addr, worker, [depth - 1] * 3, max_concurrency=most)) if depth else 1
        )

    rt = start(limits=limits, worker=branch)
    assert c.agent_map(rt, "root", worker, [2, 2], max_concurrency=most, timeout_s=PATIENCE) == [9, 9]


def test_terminating_a_behaviour_ends_the_combinator_that_it_runs(start):
    heard = []

    def middle(engine, prompt, mail):
        with pytest.raises(c.ConjureError) as error:
            c.agent_map(rt, engine.addr, worker, [1])
        heard.append(error.value.code)

    rt = start(middle=middle, worker=stuck)
    rt.send(rt.spawn("root", AgentSpec("middle")), "go")
    until(lambda: len(live(rt)) == 3)
    rt.interrupt("root/1")
    until(lambda: heard)
    assert live(rt) == ["root", "root/1"]


@attrs.define
class Part:
    size: int


@attrs.define
class WithAttrs:
    name: str
    parts: list[Part] = attrs.Factory(list)


@dataclasses.dataclass
class WithDataclass:
    name: str


class WithPydantic(pydantic.BaseModel):
    name: str


@pytest.mark.parametrize("value", [WithAttrs("a", [Part(1)]), WithDataclass("a"), WithPydantic(name="a")])
def test_a_class_as_output_schema_gives_instances(start, value):
    rt, spec = (
        start(worker=lambda *_: value, wrong=lambda *_: {"name": 3}),
        AgentSpec("worker", output_schema=type(value)),
    )
    assert c.agent_map(rt, "root", lambda _: spec, [1]) == [value]
    assert rt.ask(rt.spawn("root", spec), "again") == value
    with pytest.raises(AgentFailed, match=r"\$.name: 3 is not of type 'string'"):
        c.agent_map(rt, "root", lambda _: attrs.evolve(spec, role_prompt="wrong"), [1])


def test_a_program_cannot_act_as_anyone_else_and_hears_of_a_missing_yield_from(start):
    rt = start()

    def forgetful(scope):
        yield scope.spawn(worker())

    with pytest.raises(c.RefusedError, match="yield from"):
        run_program(rt, "root", forgetful)


def test_a_python_combinator_does_not_resume_and_its_workers_are_ended(start):
    rt, errors = start(worker=stuck), []

    def run():
        with pytest.raises(c.ConjureError) as error:
            c.agent_map(rt, "root", worker, [1], on_error="raise")
        errors.append(error.value)

    thread = threading.Thread(target=run)
    thread.start()
    until(lambda: len(live(rt)) == 2)
    rt.shutdown()
    thread.join(PATIENCE)
    assert errors and live(rt) == ["root"]


def test_a_quorum_that_cannot_be_met_is_named(start):
    with pytest.raises(RefusedError, match=r"quorum \(2\) is more than"):
        agent_ensemble(start(), "root", [worker()], "x", worker(), quorum=2)
