"""Steps, races and conversations of a durable function, across kills and edits."""

import asyncio
import base64
import errno
import re
import subprocess
import threading
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from enum import Enum
from functools import wraps
from pathlib import Path
from zoneinfo import ZoneInfo

import attrs
import pydantic
import pytest

from conjure import (
    AgentFailed,
    AgentSpec,
    ConfigError,
    Limits,
    Paused,
    RefusedError,
    Runtime,
    SessionClosed,
    StepFailed,
    StepInterrupted,
    WaitTimeout,
    aio,
    durable,
)
from conjure.kernel import events as ev
from conjure.projections.workflow import Workflows
from conjure.testing.server import ModelServer, call, say
from tests.cli.shell import report
from tests.durable import rig
from tests.runtime.support import PATIENCE, until

DONE = []


@pytest.fixture(autouse=True)
def nothing_done():
    DONE.clear()


def save(value):
    DONE.append(value)
    return value


def upper(engine, prompt, mail):
    DONE.append(prompt)
    return prompt.upper()


def step_began(event):
    return isinstance(event, ev.RequestServed) and event.step


def test_an_inserted_call_gets_its_own_answer():
    @durable
    async def job(ctx):
        return [await ctx.agent("a"), await ctx.agent("b")]

    rig.run(job, behavior=upper)

    @durable
    async def job(ctx):
        return [await ctx.agent("new"), await ctx.agent("b"), await ctx.agent("a")]

    assert rig.run(job, behavior=upper) == ["NEW", "B", "A"]
    assert DONE == ["a", "b", "new"]
    counts = Workflows(rig.events()).view()[-1]["counts"]
    assert (counts["done"], counts["reused"]) == (1, 2)
    assert report("audit", rig.FOLDER)["ok"]


def test_a_step_that_was_cut_off_is_not_run_again_until_it_is_idempotent():
    def job(**options):
        @durable
        async def pay(ctx):
            return await ctx.step(save, "paid", **options)

        return pay

    rig.run(job())
    rig.kill_at(step_began)
    for _ in range(2):
        with pytest.raises(StepInterrupted, match="save was cut off"):
            rig.run(job())
    assert DONE == ["paid"]
    assert rig.run(job(idempotent=True)) == "paid" and DONE == ["paid"] * 2


class Colour(Enum):
    RED = "red"


@dataclass
class Row:
    when: datetime
    tags: tuple[str, ...]


@attrs.frozen
class Point:
    x: int


class Model(pydantic.BaseModel):
    price: Decimal = pydantic.Field(alias="Price")


VALUES = [
    (1, [2.0, (None,)]),
    {1: b"\xff", "$type": {"é"}},
    [2**70, float("inf"), "\udc80", True],
    Row(datetime(2026, 1, 2, tzinfo=ZoneInfo("Europe/Paris")), [(1, Colour.RED)]),
    subprocess.CompletedProcess(["ls"], 0, b"out"),
    [Point(1), Model(Price="1.10"), Colour.RED, Path("a/b"), Decimal("0.10")],
]


@pytest.mark.parametrize("value", VALUES, ids=range(len(VALUES)))
def test_a_steps_result_comes_back_exactly(value):
    @durable
    async def job(ctx):
        return await ctx.step(save, value)

    rig.run(job)
    assert repr(rig.run(job)) == repr(value) and len(DONE) == 1


@pytest.mark.parametrize("make", [threading.Lock, lambda: pydantic.SecretStr("hunter2")])
def test_a_result_that_cannot_be_kept_is_an_error_and_its_step_is_not_repeated(make):
    @durable
    async def job(ctx):
        return await ctx.step(lambda: save("once") and make())

    for _ in range(2):
        with pytest.raises(StepFailed, match="ran, but its result cannot be kept"):
            rig.run(job)
    assert DONE == ["once"]


class Declined(Exception):
    def __init__(self, card, *, retry):
        super().__init__(f"{card} was declined")
        self.retry = retry


def decline(card):
    DONE.append(card)
    raise Declined(card, retry=False)


def test_an_error_that_was_handled_is_raised_again_and_one_that_ended_the_run_is_retried():
    @durable
    async def job(ctx):
        try:
            await ctx.step(decline, "first")
        except Declined as error:
            assert (str(error), error.retry) == ("first was declined", False)
            await ctx.step(save, "second")
        try:
            await ctx.step(Path("absent").read_text)
        except FileNotFoundError as error:
            assert (error.errno, error.filename) == (errno.ENOENT, "absent")
        await ctx.step(save, "between")
        return await ctx.step(Path("late").read_text)

    with pytest.raises(FileNotFoundError, match="late"):
        rig.run(job)
    assert "job raised FileNotFoundError at test_functions.py, line" in report("replay", rig.FOLDER)["reason"]
    Path("late").write_text("here")
    assert rig.run(job) == "here" and DONE == ["first", "second", "between"]


@pytest.mark.parametrize(
    "fail",
    [
        lambda: Model(Price="dear"),
        lambda: exec("raise ExceptionGroup('two', [KeyError(1), OSError(2, 'x')])"),
        lambda: exec("raise TimeoutError('late') from KeyError('why')"),
    ],
)
def test_a_handled_error_is_the_same_after_a_later_bug_and_its_step_is_not_repeated(fail):
    seen = []

    @durable
    async def job(ctx):
        try:
            await ctx.step(lambda: save("charged") and fail())
        except Exception as error:
            seen.append((type(error), str(error), repr(error.__cause__)))
        return 1 / 0

    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            rig.run(job)
    assert seen[0] == seen[1] and DONE == ["charged"]


def test_a_task_group_recovers_from_a_failure_that_cancelled_a_sibling():
    async def slow():
        await asyncio.sleep(0.05)
        return save("slow")

    @durable
    async def job(ctx):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(ctx.step(one)) for one in (slow, Path("late").read_text)]
        return [task.result() for task in tasks]

    with pytest.raises(ExceptionGroup):
        rig.run(job)
    Path("late").write_text("here")
    assert rig.run(job) == ["slow", "here"] and DONE == ["slow"]


def test_a_loop_that_gave_up_tries_again_on_the_next_run():
    @durable
    async def job(ctx):
        for _ in range(2):
            try:
                return await ctx.step(Path("late").read_text, idempotent=True)
            except OSError:
                await ctx.sleep(0.001)
        raise RuntimeError("gave up")

    with pytest.raises(RuntimeError):
        rig.run(job)
    Path("late").write_text("here")
    assert rig.run(job) == "here"


def test_closures_are_told_apart_by_what_they_capture():
    order = [{"id": 1}, {"id": 2}]

    @durable
    async def job(ctx):
        found = []
        for ticket in order:

            def inner():
                return save(ticket["id"])  # noqa: B023

            found += [await ctx.step(inner), await ctx.step(lambda: save(-ticket["id"]))]  # noqa: B023
        return found

    rig.run(job)
    order.reverse()
    assert rig.run(job) == [2, -2, 1, -1] and len(DONE) == 4


@dataclass
class Order:
    to: str

    def ship(self):
        return save(self.to)


class Letter:
    def __init__(self, to):
        self.to, self.sent = [to], 0

    def send(self):
        self.sent += 1
        return save(self.to[0])


def sender(fields):
    return lambda: save(fields["to"])


def addressed(to):
    @wraps(save)
    def wrapper():
        return save(to)

    return wrapper


def with_default(to):
    def send(to=to):
        return save(to)

    return send


STEPS = {
    "a default": lambda to: [with_default(to)],
    "a captured dict": lambda to: [sender({"to": to})],
    "a decorator": lambda to: [addressed(to)],
    "a record's method": lambda to: [Order(to).ship],
    "an object's method": lambda to: [Letter(to).send],
    "an object": lambda to: [Letter.send, Letter(to)],
    "a pattern": lambda to: [lambda found: save(found.pattern), re.compile(to)],
    "an error": lambda to: [lambda error: save(str(error)), ValueError(to)],
}


@pytest.mark.parametrize("shape", STEPS)
def test_a_step_is_known_by_its_data_wherever_that_is_held(shape):
    names = ["ann", "bob"]

    @durable
    async def job(ctx):
        return await asyncio.gather(*(ctx.step(*STEPS[shape](name)) for name in names))

    rig.run(job)
    names.insert(0, "cat")
    assert rig.run(job) == names and sorted(DONE) == ["ann", "bob", "cat"]


def test_what_steps_do_to_an_object_does_not_make_the_later_ones_new():
    @durable
    async def job(ctx):
        letter, growing = Letter("ann"), [1]
        counting = asyncio.ensure_future(ctx.step(sum, growing))
        await asyncio.sleep(0)
        growing.append(2)
        return [await ctx.step(letter.send) for _ in range(2)], await counting

    assert rig.run(job) == rig.run(job) == (["ann", "ann"], 1) and len(DONE) == 2


def test_functions_of_one_name_in_two_modules_are_two_runs():
    for module in ("invoices", "payroll"):
        scope = {"__name__": module}
        exec(f"def load(): return {module!r}\nasync def main(ctx): return await ctx.step(load)", scope)
        assert rig.run(durable(scope["main"])) == module


class Service:
    def __init__(self):
        self.calls = 0

    def send(self, text):
        self.calls += 1
        return text


def test_a_services_own_state_is_no_part_of_a_step_but_two_services_are_not_confused():
    one, other = Service(), Service()

    @durable
    async def job(ctx, both):
        await ctx.step(one.send, "a")
        await ctx.step(other.send if both else one.send, "a")

    rig.run(job, False)
    rig.run(job, False)
    assert one.calls == 2
    with pytest.raises(RefusedError, match="differ only in objects"):
        rig.run(job, True)


def test_an_edited_step_runs_again_only_if_it_is_idempotent():
    def version(factor):
        scope = {"save": save}
        exec(f"def scale(n): return save(n * {factor})", scope)

        @durable
        async def job(ctx):
            return await ctx.step(scope["scale"], 1), await ctx.step(scope["scale"], 10, idempotent=True)

        return job

    rig.run(version(2))
    assert rig.run(version(3)) == (2, 30)
    assert any(isinstance(e, ev.Noted) and "scale was edited" in e.data for e in rig.events())


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        (lambda ctx: ctx.step(list.append, [], 1), StepFailed, "changed the data"),
        (lambda ctx: ctx.step(lambda: ctx.agent("x")), RefusedError, "used ctx"),
        (lambda ctx: ctx.step(3), RefusedError, "a function and then its arguments"),
        (lambda ctx: ctx.agent(""), RefusedError, "one prompt"),
        (lambda ctx: ctx.agent("x", modle="m"), RefusedError, "no option 'modle'"),
        (lambda ctx: ctx.agent("x", tools=["Bash"]), RefusedError, "cannot give Bash"),
        (lambda ctx: ctx.agent("x", tools=[save]), ConfigError, "does not have the tool save"),
        (lambda ctx: ctx.sleep(float("nan")), RefusedError, "takes seconds"),
        (lambda ctx: ctx.ask("root/9", "x"), RefusedError, "cannot reach root/9"),
        (lambda ctx: ctx.map(lambda _: AgentSpec(""), [1]), RefusedError, "role_prompt is empty"),
        (lambda ctx: ctx.merge("nobody"), RefusedError, "no agent 'nobody'"),
    ],
)
def test_a_mistake_is_named(body, error, words):
    @durable
    async def job(ctx):
        await body(ctx)

    with pytest.raises(error, match=words):
        rig.run(job)


def test_what_cannot_be_run_is_named():
    async def plain(ctx): ...

    @durable
    async def job(ctx, thing): ...

    with pytest.raises(ConfigError, match="async def"):
        durable(save)
    with pytest.raises(ConfigError, match="Put @durable above it"):
        rig.run(plain)
    with pytest.raises(ConfigError, match="a lock has no JSON form"):
        rig.run(job, threading.Lock())


def test_other_arguments_are_another_run_which_shares_only_the_agents_answers():
    @durable
    async def job(ctx, order):
        return await ctx.agent("terms"), await ctx.step(save, "next number")

    for order in (1, 2, 1):
        rig.run(job, order, behavior=upper)
    assert DONE == ["terms", "next number", "next number"]


@pytest.mark.parametrize("how", ["wait", "race", "as_completed"])
def test_a_race_resolves_as_it_first_did(how):
    """The slow one is asked first, and has finished too by the time of the kill."""
    won = threading.Event()

    def racer(engine, prompt, mail):
        DONE.append(prompt)
        return won.wait(PATIENCE) and "slow" if engine.addr == "root/1" else "quick"

    @durable
    async def job(ctx):
        if how == "race":
            return (await ctx.race([AgentSpec("slow"), AgentSpec("quick")], "go"))[1]
        tasks = [asyncio.ensure_future(ctx.agent(name)) for name in ("slow", "quick")]
        if how == "wait":
            [first], _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        else:
            first = next(asyncio.as_completed(tasks))
        winner = await first
        won.set()
        await asyncio.gather(*tasks)
        return winner

    assert rig.run(job, behavior=racer) == "quick"
    won.set()
    made = sum(isinstance(event, ev.Spawned) for event in rig.events())
    rig.kill_before_the_end()
    assert [rig.run(job, behavior=racer) for _ in range(2)] == ["quick"] * 2
    assert sum(isinstance(event, ev.Spawned) for event in rig.events()) == made


def test_a_timeout_of_the_functions_own_resolves_as_it_first_did():
    late = threading.Event()

    @durable
    async def job(ctx):
        task = asyncio.ensure_future(ctx.agent("slow"))
        done, _ = await asyncio.wait([task], timeout=0.1)
        await ctx.step(late.set)
        return bool(done), await task

    def slow(engine, prompt, mail):
        return late.wait(PATIENCE) and "at last"

    assert rig.run(job, behavior=slow) == rig.run(job, behavior=slow) == (False, "at last")


@pytest.mark.slow
def test_a_timeout_holds_when_it_led_to_no_call_and_after_an_edit():
    late, inserted = threading.Event(), []

    @durable
    async def job(ctx):
        for value in inserted:
            await ctx.step(save, value)
        task = asyncio.ensure_future(ctx.step(late.wait, PATIENCE))
        _, pending = await asyncio.wait([task], timeout=0.1)
        threading.Timer(0.1, late.set).start()
        await task
        return await ctx.step(save, f"{len(pending)} late")

    assert rig.run(job) == rig.run(job) == "1 late"
    inserted.append("new")
    assert rig.run(job) == "1 late" and DONE == ["1 late", "new"]


def test_a_cancelled_call_ends_its_agent_and_a_combinator_keeps_its_deadline():
    def stuck(engine, prompt, mail):
        until(lambda: engine.cancelled)

    @durable
    async def job(ctx):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ctx.agent("stuck"), 0.2)
        with pytest.raises(WaitTimeout):
            await ctx.map(lambda _: AgentSpec("stuck"), [1], timeout_s=0.05)
        return await ctx.step(lambda: [a.id for a in rt.state.agents.values() if not a.ended])

    with rig.opened(stuck) as rt:
        assert rt.run(job) == ["root"]


def test_a_failure_that_was_acted_on_stands_and_one_that_ended_the_run_is_retried():
    def flaky(engine, prompt, mail):
        if DONE.count(save(prompt)) == 1:
            raise ValueError("no")
        return "yes"

    @durable
    async def job(ctx):
        try:
            await ctx.agent("handled")
        except AgentFailed as error:
            await ctx.step(save, error.code)
        return await ctx.agent("needed")

    with pytest.raises(AgentFailed):
        rig.run(job, behavior=flaky)
    assert rig.run(job, behavior=flaky) == "yes" and report("replay", rig.FOLDER)["failed"] == 1
    rig.kill_before_the_end()
    assert [rig.run(job, behavior=flaky) for _ in range(2)] == ["yes"] * 2
    assert DONE == ["handled", "failed", "needed", "needed"]


@pytest.fixture
def server():
    with ModelServer(lambda request: "ok", pricing={"input": 0, "output": 10_000}) as server:
        yield server


def config_of(server, **sections):
    return {"llms": {"default": server.llm(max_tokens=10)}, **sections}


@pytest.mark.slow
def test_a_map_and_a_critic_pay_only_for_what_a_kill_left_unfinished(server):
    server.respond = lambda request: '{"ok": true}' if "form" in request.last_user else "text"

    @durable
    async def job(ctx):
        parts = await ctx.map(lambda _: AgentSpec("Write."), list(range(10)))
        if all(parts):
            return await ctx.critic(AgentSpec("Draft."), AgentSpec("Judge."), parts)

    with rig.opened(config=config_of(server)) as rt:
        assert rt.run(job) == ("text", True, 1)
    rig.kill_at(lambda event: isinstance(event, ev.CallStarted))
    with rig.opened(config=config_of(server)) as rt:
        assert rt.run(job) == ("text", True, 1)
        assert len(server.requests) == 13 and len(rt.state.agents) == 13


def test_a_conversation_that_was_edited_goes_on_without_what_was_taken_out(server):
    server.respond = lambda request: "+".join(
        w for w in ("ant", "bee", "cat", "doe") if w in str(request.body)
    )

    def talk(*words):
        @durable
        async def job(ctx):
            helper = await ctx.spawn(AgentSpec("Listen.", tools=[]))
            return [await ctx.ask(helper, word) for word in words]

        with rig.opened(config=config_of(server)) as rt:
            return rt.run(job)

    talk("ant", "bee")
    rig.kill_before_the_end()
    assert talk("ant", "bee", "cat")[-1] == "ant+bee+cat"
    assert talk("ant", "cat", "doe") == ["ant", "ant+cat", "ant+cat+doe"]
    assert len(server.requests) == 5


def test_a_budget_pauses_it_and_a_top_up_lets_it_go_on(server):
    server.respond = lambda request: say("ok").with_usage(input=1, output=10)

    @durable
    async def job(ctx):
        return [await ctx.agent(f"Part {n}", tools=[]) for n in range(3)]

    with rig.opened(config=config_of(server, workflow={"budget": 0.25})) as rt:
        with pytest.raises(Paused, match="budget"):
            rt.run(job)
        rt.set_budget(1)
        assert rt.run(job) == ["ok"] * 3 and rt.status()[0] == "done"
    assert len(server.requests) == 3


def test_the_cap_on_calls_pauses_it():
    @durable
    async def job(ctx):
        return await asyncio.gather(*(ctx.agent(f"n{n}") for n in range(3)))

    with rig.opened(upper, limits=Limits(max_workflow_calls=2)) as rt:
        with pytest.raises(Paused, match="max_workflow_calls"):
            rt.run(job)
        assert rt.run(job) == ["N0", "N1", "N2"] and len(DONE) == 3


def test_an_approval_holds_it_and_is_a_typed_object(server):
    server.respond = lambda request: "done" if request.steps else call("Write", path="a.txt", content="hi\n")

    @durable
    async def job(ctx):
        return await ctx.agent("Write it.", label="writer")

    async def main():
        async with aio.Runtime.open("s", config_of(server, workflow={"tools": ["Write"]})) as rt:
            running = asyncio.create_task(rt.run(job))
            await asyncio.to_thread(until, rt.approvals)
            [card] = rt.approvals()
            assert (card.label, card.tool, card.args["path"], card.folder) == (
                "writer",
                "Write",
                "a.txt",
                ".",
            )
            assert "+hi" in card.text and rt.state.approvals == {card.call: card}
            await rt.approve(card)
            return await running

    assert asyncio.run(main()) == "done" and Path("a.txt").read_text() == "hi\n"


def test_it_runs_on_the_applications_loop_and_a_shutdown_lets_a_step_finish():
    began, release = threading.Event(), threading.Event()

    def slow():
        began.set()
        return release.wait(PATIENCE) and save("slow")

    async def where():
        return id(asyncio.get_running_loop())

    @durable
    async def job(ctx):
        return await ctx.step(where), await ctx.step(slow)

    async def main():
        rt = aio.Runtime.open("s", store_dir=rig.STORE, engine_factory=rig.factory(upper))
        running = asyncio.create_task(rt.run(job))
        await asyncio.to_thread(began.wait, PATIENCE)
        with pytest.raises(RefusedError, match="already running"):
            await rt.run(job)
        asyncio.get_running_loop().call_later(0.05, release.set)
        await rt.shutdown()
        with pytest.raises(SessionClosed):
            await running
        return await where(), rig.run(job)  # which blocks beside a running loop, as in a notebook

    loop, result = asyncio.run(main())
    assert result == (loop, "slow") and DONE == ["slow"]


def test_a_secret_that_a_step_returned_comes_back_and_is_not_in_the_log(server, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", key := "sk-shop-4f9a8b7c6d5e4f3a2b1c")
    Path(".env").write_text(f"SHOP_API_KEY={key}\n")

    @durable
    async def job(ctx):
        return await ctx.step(save, {key: f"Bearer {key}".encode()}) == {key: f"Bearer {key}".encode()}

    for _ in range(2):
        with rig.opened(config=config_of(server)) as rt:
            assert rt.run(job)
    [kept] = [event.outcome for event in rig.events() if isinstance(event, ev.StepFinished)]
    assert len(DONE) == 1 and key not in str(kept) and key.encode() not in base64.b64decode(kept["pickle"])


@pytest.mark.parametrize("was_dry", [True, False])
def test_a_dry_run_and_a_real_one_never_share_a_session(was_dry):
    config = {"llms": {"default": {"provider": "offline"}}}
    Runtime.open("s", config, store_dir=rig.STORE, dry_run=was_dry).shutdown()
    with pytest.raises(ConfigError, match="dry run, and stays" if was_dry else "real run, and stays"):
        Runtime.open("s", config, store_dir=rig.STORE, dry_run=not was_dry)
