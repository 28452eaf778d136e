"""Sleeps, the clock and questions, across restarts and from the command line."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from datetime import timedelta
from pathlib import Path
from textwrap import dedent

import pytest

from conjure import Limits, Paused, RefusedError, Runtime, SessionClosed, durable
from conjure.interpreters.system import clock
from conjure.kernel import events as ev
from tests.cli.shell import conjure, report, write_config
from tests.durable import rig
from tests.runtime.support import PATIENCE, until

DAY = 86_400


@pytest.fixture
def days_later(monkeypatch):
    real = clock.now
    return lambda days: monkeypatch.setattr(clock, "now", lambda: real() + int(days * DAY * 1e6))


def stopped_once(job, condition):
    """Runs it until the condition holds of its runtime, and shuts that down."""
    with rig.opened(lambda *_: "") as rt:
        found = []
        stopper = threading.Thread(
            target=lambda: (until(lambda: condition(rt)), found.append(rt.state), rt.shutdown())
        )
        stopper.start()
        with pytest.raises(SessionClosed):
            rt.run(job)
        stopper.join(PATIENCE)
    return found[0]


def test_a_sleep_counts_the_time_that_no_process_ran(days_later):
    @durable
    async def job(ctx):
        began = ctx.now()
        await ctx.sleep(timedelta(days=3))
        await ctx.sleep_until(began + timedelta(days=3, seconds=0.01))
        return await ctx.now() - began

    def deadline():
        [timer] = stopped_once(job, lambda rt: rt.live_state.timers).timers.values()
        return timer.deadline

    first = deadline()
    days_later(2)
    assert abs(deadline() - first) < 1e6
    days_later(4)
    took = rig.run(job)
    days_later(9)
    assert timedelta(days=4) <= took < timedelta(days=4.1) and rig.run(job) == took


def test_a_timeout_that_never_came_begins_anew_after_an_edit(days_later):
    def job(prompt):
        @durable
        async def limited(ctx):
            work, limit = asyncio.ensure_future(ctx.agent(prompt)), asyncio.ensure_future(ctx.sleep(DAY))
            await asyncio.wait([work, limit], return_when=asyncio.FIRST_COMPLETED)
            limit.cancel()
            return work.done()

        return limited

    assert rig.run(job("a"))
    days_later(2)
    assert rig.run(job("a")) and rig.run(job("b"))


def test_a_question_waits_across_a_restart_and_is_asked_once():
    @durable
    async def job(ctx):
        return await asyncio.gather(ctx.ask_user("Colour?"), ctx.ask_user("Size?"))

    stopped_once(job, lambda rt: rt.status()[0] == "waiting")
    with rig.opened(lambda *_: "") as rt:
        colour, size = rt.questions()
        assert rt.status() == ("waiting", "root asks: Colour?")
        rt.answer(size, "large")
        with pytest.raises(RefusedError, match="has been answered"):
            rt.answer(size, "small")
        threading.Timer(0.05, rt.answer, [colour.id, "red"]).start()
        assert rt.run(job) == ["red", "large"]
    assert rig.run(job) == ["red", "large"]
    assert sum(isinstance(event, ev.Sent) and event.kind == "question" for event in rig.events()) == 2
    assert report("audit", rig.FOLDER)["ok"]


def test_a_question_that_an_edit_removed_does_not_take_the_next_ones_answer():
    def job(text):
        @durable
        async def asking(ctx):
            return await ctx.ask_user(text)

        return asking

    stopped_once(job("Delete all?"), Runtime.questions)
    state = stopped_once(job("Keep all?"), lambda rt: [q.text for q in rt.questions()] == ["Keep all?"])
    assert len(state.questions) == 1
    conjure("send", rig.FOLDER, "root", "yes")
    assert rig.run(job("Keep all?")) == "yes"


def test_a_sleep_hides_neither_a_pause_nor_a_question(caplog):
    def with_deadline(call):
        @durable
        async def job(ctx):
            return await asyncio.gather(call(ctx), ctx.sleep(DAY))

        return job

    stopped_once(with_deadline(lambda ctx: ctx.ask_user("Now?")), lambda rt: "Now?" in caplog.text)
    with rig.opened(lambda *_: "ok", limits=Limits(max_workflow_calls=1)) as rt, pytest.raises(Paused):
        rt.run(with_deadline(lambda ctx: asyncio.gather(ctx.agent("a"), ctx.agent("b"))))


def test_it_is_not_waiting_for_the_user_while_another_branch_takes_steps():
    taken = []

    @durable
    async def job(ctx):
        async def work():
            for number in range(200):
                await ctx.step(taken.append, number)

        await asyncio.gather(ctx.ask_user("Yes?"), work())

    stopped_once(job, lambda rt: rt.questions() and rt.wait_settled() == "waiting")
    assert len(taken) == 200


PROGRAM = """
    import os, signal
    from pathlib import Path
    from conjure import durable

    def note(text):
        with open("done.txt", "a") as file:
            print(text, file=file)

    @durable
    async def triage(ctx, tickets):
        ctx.phase("Sort")
        for ticket in tickets:
            await ctx.agent(f"Classify {ticket}")
            await ctx.step(note, ticket)
            if Path("kill").exists():
                os.unlink("kill")
                os.kill(os.getpid(), signal.SIGKILL)
        return {"sent": await ctx.ask_user("Send them?")}
"""


@pytest.mark.slow
def test_the_command_line_runs_one_through_a_kill_and_a_question():
    Path("app.py").write_text(dedent(PROGRAM))
    Path("kill").touch()
    write_config(llms={"default": {"provider": "offline"}})

    def run(target="app:triage"):
        command = [sys.executable, "-m", "conjure.cli", "workflow", "run", target, "--args", '["a", "b"]']
        options = {"capture_output": True, "text": True, "env": os.environ, "stdin": subprocess.DEVNULL}
        return subprocess.run([*command, "--session", "s"], timeout=3 * PATIENCE, **options)

    assert run().returncode == -signal.SIGKILL
    assert "with the same arguments" in " ".join(conjure("resume", "s", code=2).output.split())
    waiting = run()
    assert (
        waiting.returncode == 4 and "Send them?" in waiting.stderr and "conjure send s root" in waiting.stderr
    )
    assert "Send them?" in conjure("log", "s").stdout and "Send them?" in conjure("trail", "s").stdout
    conjure(
        "fork",
        "s",
        "--at",
        len(Runtime.replay(".conjure/store/sessions/s").events()) - 1,
        "--session",
        "f",
        code=3,
    )
    assert report("replay", "f")["status"] == "waiting"
    conjure("send", "s", "root", "yes")
    done = run("app.py:triage")
    assert (done.returncode, done.stdout.split()) == (0, ["{", '"sent":', '"yes"', "}"]), done.stderr
    assert Path("done.txt").read_text() == "a\nb\n"
    status = report("workflow", "status", "s")
    assert (status["agents"], status["workflow"]["phases"][0]["reused"]) == (3, 4)
    conjure("replay", "s", "--verify")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero (broken_app.py, line 1)"),
        ("other = 1", "has no function named job"),
        ("async def job(ctx): ...", "Put @durable above it"),
        ("import conjure\n@conjure.durable\nasync def job(ctx, one, other): ...", "cannot take these --args"),
    ],
)
def test_the_command_line_names_what_is_wrong_with_one(source, words, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("broken_app.py").write_text(source)
    try:
        assert words in " ".join(conjure("workflow", "run", "broken_app:job", code=2).output.split())
    finally:
        sys.modules.pop("broken_app", None)
    assert not Path(".conjure").exists()
