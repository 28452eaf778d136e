"""A function's own timers fire on a replay where they first did."""

import asyncio
import random
import threading
import time

import anyio
import pytest
import uvloop

from conjure import aio, durable
from conjure.kernel import events as ev
from tests.durable import rig
from tests.runtime.support import PATIENCE

on_both_loops = pytest.mark.parametrize("loop", [asyncio, uvloop], ids=lambda loop: loop.__name__)
DONE = []


@pytest.fixture(autouse=True)
def nothing_done():
    DONE.clear()


def work(name, takes_s=0):
    time.sleep(takes_s)
    DONE.append(name)
    return name


def run(loop, function, *args):
    async def running():
        async with aio.Runtime.open("s", store_dir=rig.STORE, durability="os") as rt:
            return await rt.run(function, *args)

    return loop.run(running())


@pytest.mark.slow
@on_both_loops
def test_a_timeout_cuts_a_loop_of_steps_at_the_same_one(loop):
    @durable
    async def job(ctx, trial):
        got = []
        try:
            async with asyncio.timeout(0.05 + trial / 1000):
                for number in range(1000):
                    got.append(await ctx.step(work, number, 0.001))
        except TimeoutError:
            return got

    for trial in range(5):
        first, done = run(loop, job, trial), list(DONE)
        assert run(loop, job, trial) == first and done == DONE


@on_both_loops
def test_a_timeout_that_fired_in_a_sleep_takes_the_same_branch(loop):
    @durable
    async def job(ctx):
        try:
            async with asyncio.timeout(0.08):
                await ctx.step(work, "quote", 0.06)
                await asyncio.sleep(0.04)
        except TimeoutError:
            return await ctx.step(work, "refund")
        return await ctx.step(work, "confirm")

    assert [run(loop, job) for _ in range(3)] == ["refund"] * 3 and DONE.count("refund") == 1


@on_both_loops
def test_polling_counts_the_same_and_lets_the_work_start(loop):
    @durable
    async def job(ctx):
        task, polls = asyncio.ensure_future(ctx.step(work, "slow", 0.05)), 0
        while not (await asyncio.wait([task], timeout=0))[0]:
            polls += 1
        return polls

    assert run(loop, job) == run(loop, job) > 0
    assert sum(isinstance(event, ev.ExecutionStepped) for event in rig.events()) < 10 + run(loop, job) / 100


def test_a_replay_does_not_wait_for_a_sleep_again():
    hour = 3600

    @durable
    async def job(ctx):
        loop = asyncio.get_running_loop()
        if not DONE:  # the first run's hour passes at once
            real = loop.time
            loop.call_soon(setattr, loop, "time", lambda: real() + hour)
        await asyncio.sleep(hour)
        return await ctx.step(work, "after")

    assert run(asyncio, job) == run(asyncio, job) == "after" and DONE == ["after"]


@pytest.mark.slow
@pytest.mark.parametrize("edit", ["other work", "failed by it"])
def test_a_timeout_starts_anew(edit):
    late = threading.Event()
    edited = []

    @durable
    async def job(ctx):
        step = ctx.step(work, "b") if edited else ctx.step(late.wait, PATIENCE)
        try:
            return await asyncio.wait_for(step, 0.5)
        except TimeoutError:
            late.set()
            if edit == "failed by it":
                raise
            return "late"

    if edit == "failed by it":
        with pytest.raises(TimeoutError):
            run(asyncio, job)
    else:
        assert run(asyncio, job) == run(asyncio, job) == "late"
        edited.append(True)
    assert run(asyncio, job) == ("b" if edit == "other work" else True)


def test_a_timeout_that_was_raised_starts_anew_and_says_so():
    late = threading.Event()

    @durable
    async def job(ctx):
        limited = asyncio.wait_for(ctx.step(late.wait, PATIENCE), PATIENCE if late.is_set() else 0.05)
        (found,) = await asyncio.gather(limited, return_exceptions=True)
        late.set()
        return repr(found)

    assert [run(asyncio, job) for _ in range(2)] == ["TimeoutError()", "True"]
    assert any("set for longer" in event.data for event in rig.events() if isinstance(event, ev.Noted))


@on_both_loops
def test_anyios_deadline_takes_the_same_branch(loop):
    late = threading.Event()

    @durable
    async def job(ctx):
        try:
            with anyio.fail_after(0.05):
                await ctx.step(late.wait, PATIENCE)
        except TimeoutError:
            late.set()
            return "late"

    assert run(loop, job) == run(loop, job) == "late"


@on_both_loops
def test_the_loops_own_methods_still_take_their_keywords(loop):
    @durable
    async def job(ctx):
        running, first, second = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
        running.call_later(delay=0, callback=first.set)
        running.call_at(when=running.time(), callback=second.set)
        return await first.wait(), await second.wait()

    assert run(loop, job) == (True, True)


def test_a_task_that_outlives_the_run_keeps_its_timers():
    left = []

    @durable
    async def job(ctx):
        left.append(asyncio.ensure_future(asyncio.sleep(0.02, "woke")))
        await ctx.step(work, "a")

    async def running():
        async with aio.Runtime.open("s", store_dir=rig.STORE, durability="os") as rt:
            await rt.run(job)
        return await asyncio.wait_for(left[0], PATIENCE)

    assert asyncio.run(running()) == "woke"


async def tangle(ctx, seed):
    """Tasks of steps and sleeps under timeouts, all of about the same length. Returns what came, in order."""
    seen = []

    async def attempt(name, rng):
        for label in (name + part for part in "abc"):
            if rng.random() < 0.5:
                await asyncio.sleep(rng.uniform(0, 0.004))
            else:
                await ctx.step(work, label, rng.uniform(0, 0.004), idempotent=True)
            seen.append(label)

    async def branch(name, rng):
        for number in range(3):
            task = asyncio.create_task(attempt(f"{name}{number}", random.Random(rng.random())))
            await asyncio.wait([task], timeout=rng.uniform(0, 0.012))
            task.cancel()
            await ctx.step(work, list(seen), idempotent=True)

    await asyncio.gather(*(branch(name, random.Random(f"{seed}{name}")) for name in "xyz"))
    return seen


@pytest.mark.slow
@on_both_loops
@pytest.mark.parametrize("seed", range(4))
def test_any_tangle_replays_alike_and_keeps_its_past_across_a_kill(loop, seed):
    job = durable(tangle)
    first, ended = run(loop, job, seed), rig.events()[-1].seq
    assert run(loop, job, seed) == first
    assert not any(isinstance(event, ev.RequestServed) for event in rig.events()[ended:])
    rig.kill_after(random.Random(seed).randrange(ended // 2, ended))
    finished = [event.outcome.get("value") for event in rig.events() if isinstance(event, ev.StepFinished)]
    past = max((one for one in finished if isinstance(one, list)), key=len, default=[])
    resumed = run(loop, job, seed)
    assert resumed[: len(past)] == past and run(loop, job, seed) == resumed
