"""`conjure watch`."""

import json
import threading
from pathlib import Path

import pytest
from rich.cells import cell_len

from conjure import AgentSpec, BehaviorRegistry, Runtime
from conjure.cli.terminal.dashboard import dashboard
from conjure.cli.terminal.playback import Playback
from conjure.testing.server import say
from tests.cli.shell import conjure
from tests.terminal.screen import CONJURE, RIGHT
from tests.terminal.team import STORE
from tests.web.sessions import scripted

SCRIPT = """
phase("走査")
await parallel([agent(f"Scan {n}", label=f"文件-{n}") for n in range(3)])
for n in range(30):
    finding(f"Risk {n} \\x1b[2J", file="a.py")
phase("Verify")
return await agent("Check it", label="checker")
"""


@pytest.fixture
def workflow(model):
    Path("scan.py").write_text(SCRIPT, "utf-8")
    return lambda: conjure("workflow", "run", "scan.py", "--session", "one", "--budget", "2")


@pytest.mark.slow
def test_it_follows_another_process_to_the_end_and_plays_it_back(model, workflow, terminal):
    reached, release = threading.Event(), threading.Event()

    def respond(request):
        if "Check it" not in request.last_user:
            return "Fine."
        reached.set()
        return say("Checked.").after(release)

    model.respond = respond
    running = threading.Thread(target=workflow)
    running.start()
    try:
        assert reached.wait(120)
        watch = terminal(*CONJURE, "watch", "one")
        phases = ("走査  3 calls: 3 done", "文件-2", "Verify  1 call: 1 running", "checker")
        watch.shows("one  running", "of $2.00", *phases, "of 30", "Risk 29 \\x1b[2J", "q leaves")
    finally:
        release.set()
        running.join()
    assert watch.exit_code() == 0
    watch.shows("Risk 29", without=["q leaves"])

    replay = terminal(*CONJURE, "watch", "one", "--replay", "--speed", "0.001")
    replay.shows("Replay")
    replay.press(" ", RIGHT * 25)
    replay.shows("Paused", "one  done", "Verify  1 call: 1 done")
    replay.press("q")
    assert replay.exit_code() == 0


def test_a_pipe_gets_plain_lines_and_then_the_picture(workflow):
    workflow()
    out = conjure("watch", "one").stdout
    assert out == conjure("watch", "one", "--replay").stdout and "\x1b" not in out
    parts = (
        "Phase: 走査",
        "Finding: Risk 0",
        "Phase: Verify",
        "one  done",
        "Findings  30",
        "• 走査: Risk 0 ",
    )
    assert sorted(parts, key=out.index) == list(parts)
    *lines, last = map(json.loads, conjure("watch", "one", "--json").stdout.splitlines())
    assert all(line.keys() == {"seq", "ts", "text"} for line in lines)
    assert (last["status"], len(last["findings"]), len(last["phases"])) == ("done", 30, 2)

    playback = Playback(STORE / "sessions" / "one", replay=True)
    playback.seek(playback.length)
    assert playback.over and playback.session.report() | playback.session.phases_and_findings() == last
    playback.seek(-playback.length)
    assert playback.session.live and playback.session.phases_and_findings()["findings"] == []


def test_two_hundred_agents_fit_any_screen():
    behaviors = BehaviorRegistry()
    behaviors.register("", lambda *args: "ok")
    with Runtime(
        engine_factory=behaviors.factory(), store_dir=STORE, session_id="one", durability="os"
    ) as rt:
        rt.root(AgentSpec("lead"))
        for n in range(200):
            rt.spawn("root", AgentSpec("読む " * 60, label=f"{'名' * (n % 20)}{n}"))
    playback = Playback(STORE / "sessions" / "one", replay=False)
    for width, height in ((80, 24), (200, 60), (20, 6)):
        lines = dashboard(playback.session, width, height)
        assert len(lines) <= height
        rows = [line.plain for line in lines if " idle  " in line.plain]
        assert all(cell_len(row) <= width for row in rows)
        if width >= 80:
            assert len({cell_len(row.partition(" idle  ")[0]) for row in rows}) == 1
            assert any(f"{201 - len(rows)} more" in line.plain for line in lines)


def test_bad_usage_and_a_damaged_log():
    scripted().shutdown()
    assert "--replay" in conjure("watch", "one", "--speed", "2", code=2).stderr
    assert "a number from" in conjure("watch", "one", "--replay", "--speed", "nan", code=2).stderr
    assert "no session 'two'" in conjure("watch", "two", code=2).stderr
    journal = STORE / "sessions" / "one" / "journal.jsonl"
    journal.write_bytes(journal.read_bytes().replace(b'"format"', b'"formal"', 1))
    assert "line 1" in conjure("watch", "one", code=1).stderr.lower()
