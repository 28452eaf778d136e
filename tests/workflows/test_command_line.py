import asyncio
import itertools
import json
import os
import random
import re
import shlex
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from conjure import Runtime
from conjure.cli.assets.skill import skill_text
from conjure.cli.commands.mcp_server import Tools, server_for
from conjure.cli.server.daemon import live_sessions
from conjure.interpreters.store.reader import JournalReader
from conjure.projections.workflow import Workflows
from conjure.testing.server import call, hang, say
from tests.cli.shell import conjure, report
from tests.workflows.fake import example, snippets
from tests.workflows.rig import prompt_of

COMMAND = [sys.executable, "-m", "conjure.cli"]
RUN = ("workflow", "run", "w.py", "--session", "s")


def write(source, name="w.py", encoding="utf-8"):
    Path(name).write_text(source, encoding)


@pytest.mark.slow
def test_run_prints_the_result_alone_and_resumes_by_name(rig):
    write("phase('One')\nlog('\\x1b[2Jhi')\nfinding('leak')\nreturn [await agent(word) for word in args]")
    ran = conjure(*RUN, "--args", '["a", "broken"]', "--model", "other")
    assert json.loads(ran.stdout) == ["A", None] and "\x1b" not in ran.stderr
    for expected in ("budget $10", "Phase: One", "Finding: leak", "2 calls: 1 done, 1 failed", "no good"):
        assert expected in ran.stderr
    again = report(*RUN, "--args", '["a", "b"]')
    assert again == report("replay", "s") == report("workflow", "result", "s") and again["result"] == [
        "A",
        "B",
    ]
    assert [(prompt_of(r), r.model) for r in rig.requests[2:]] == [("b", "other-model")]
    assert "2 calls: 1 done, 1 reused" in conjure("workflow", "status", "s").stdout
    assert report("workflow", "status", "s")["workflow"]["findings"] == [{"phase": "One", "title": "leak"}]
    assert "2 script runs" in conjure("replay", "s", "--verify").stderr
    conjure("audit", "s")
    conjure("export", "s", "-o", "out")
    conjure("replay", "./out", "--verify")


def test_a_spent_budget_exits_3_and_resume_finishes(rig):
    write("return await agent('old')")
    conjure(*RUN, "--budget", "0.25")
    write("return await parallel([agent('a'), agent('b')])")
    assert report(*RUN, code=3)["result"] is None
    assert report("resume", "s", "--budget", "1")["result"] == ["A", "B"]
    assert rig.prompts() == ["a", "b", "old"]


@pytest.mark.slow
def test_an_approval_exits_4_and_the_agent_continues_once_it_is_given(rig):
    rig.configure(workflow={"tools": ["Write"]})
    rig.respond = lambda request: "ok" if request.results else call("Write", path="out.txt", content="x")
    write("return await agent('write')")
    assert report(*RUN, code=4)["status"] == "waiting" and not Path("out.txt").exists()
    assert report(*RUN, code=4)["agents"] == 2
    conjure("approve", "s")
    assert report(*RUN)["result"] == "ok" and Path("out.txt").read_text() == "x" and len(rig.requests) == 2


def test_a_script_needs_no_key_until_it_calls_an_agent():
    write("x = args\r\nreturn x + 1\r\n", encoding="utf-16")
    assert conjure("workflow", "run", "w.py", "--args", "-", input="2").stdout == "3\n"
    write("x = 1\nawait agent('a')")
    assert re.search("line 2: No model", report("workflow", "run", "w.py", code=1)["reason"])
    assert report("workflow", "run", "w.py", "--dry-run", "--session", "dry")["agents"] == 2
    assert "is a dry run" in conjure("workflow", "run", "w.py", "--session", "dry", code=2).stderr


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_script_means_the_same_whatever_its_line_ends(ending):
    Path("w.py").write_bytes('text = """two\nlines"""\nreturn text\n'.replace("\n", ending).encode())
    assert report("workflow", "run", "w.py")["result"] == "two\nlines"


@pytest.mark.slow
def test_a_memory_hog_fails_the_run():
    write("hog = []\nwhile True:\n    hog.append('x' * 10_000_000)")
    assert "memory limit (256 MB)" in report(*RUN, code=1)["reason"]
    conjure("replay", "s", "--verify")


def test_bad_input_exits_2_and_starts_nothing(rig):
    write("import enum\nawait agent('a')\ndel args")
    Path("binary.py").write_bytes(b"x = '\xff\xfe\xfd'")
    assert (
        "line 1" in (checked := conjure("workflow", "check", "w.py", code=2).stderr) and "line 3" in checked
    )
    assert [problem["line"] for problem in report("workflow", "check", "w.py", code=2)["problems"]] == [1, 3]
    for args, problem in (
        (("gone.py",), "no script gone.py"),
        (("binary.py",), "not UTF-8"),
        (("w.py", "--args", "{a: 1}"), "not JSON"),
        (("w.py", "--args", "NaN"), "not JSON"),
        (("w.py", "--session", "../up"), "cannot name a session"),
    ):
        assert problem in conjure("workflow", "run", *args, code=2).stderr
    assert not rig.requests and not Path(".conjure").exists()
    rig.configure(root={"role_prompt": "plain"})
    conjure("run", "--task", "hi", "--session", "s")
    assert "made by another command" in conjure(*RUN, code=2).stderr


@pytest.mark.slow
def test_the_skills_commands_run_its_first_script_in_the_background(rig):
    write(snippets(skill_text())[0][1], "review.py")
    rig.respond = lambda r: say(example({"type": "object", "properties": {"risk": {}}})).after(rig.release)
    commands = re.search(r"```sh\n(.*?)```", skill_text(), re.S)[1].splitlines()
    check, start, result = (shlex.split(command)[1:] for command in commands)
    conjure(*check)
    try:
        assert json.loads(conjure(*start).stdout)["status"] == "running"
        rig.wait_for(lambda: rig.in_flight == 2)
        assert report("workflow", "result", "review", code=5)["status"] == "running"
        rig.release.set()
        assert json.loads(conjure(*result).stdout)["result"].keys() == {"a.py", "b.py"}
    finally:
        conjure("workflow", "stop", "review")


@pytest.mark.parametrize(
    ("name", "source"), snippets(Path(__file__).parents[2].joinpath("docs/workflows.md").read_text())
)
def test_the_manuals_scripts_run(rig, name, source):
    write(source, name)
    conjure("workflow", "check", name)
    assert report("workflow", "run", name, "--dry-run", "--args", '["a.py"]')["reason"] is None


PIPELINE = """
return await pipeline(
    range(args),
    lambda _, n, i: agent(f"first {n}"),
    lambda text, n, i: agent(f"second {text}%s"),
)
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("items", [20, pytest.param(250, marks=pytest.mark.real)])
def test_a_killed_pipeline_pays_only_for_unfinished_and_edited_calls(rig, items):
    delays, lock, served = random.Random(items), threading.Lock(), itertools.count()

    def respond(request):
        with lock:
            delay, late = delays.random() / 50, next(served) > items * 1.25
        threading.Event().wait(delay)
        answer = say(prompt_of(request).upper()).with_usage(input=1, output=10)
        return answer.after(rig.release) if late else answer

    rig.respond = respond
    write(PIPELINE % "")
    run = [*RUN, "--args", str(items), "--budget", "100"]
    with subprocess.Popen([*COMMAND, *run], stderr=subprocess.DEVNULL) as child:
        try:
            rig.wait_for(lambda: len(rig.requests) > items * 1.25 + 4, timeout_s=280)
        finally:
            child.send_signal(signal.SIGKILL)
    rig.release.set()
    rig.wait_for(lambda: rig.in_flight == 0)
    events = list(JournalReader(rig.folder).events())
    finished = {event.body.lower() for event in events if event.wire == "sent" and event.kind == "reply"}
    assert items // 2 < len(finished) < 2 * items
    before = len(rig.requests)

    resumed = report(*run)
    assert resumed["result"] == [f"SECOND FIRST {n}" for n in range(items)]
    every = {f"{stage}first {n}" for n in range(items) for stage in ("", "second ")}
    asked = {prompt.lower() for prompt in rig.prompts(before)}
    paid = {event.reply.text.lower() for event in events if event.wire == "call_finished"}
    assert asked == every - paid
    assert resumed["agents"] <= 2 * items + 2  # the kill may fall between one spawn and its note
    counts = Workflows(JournalReader(rig.folder).events()).view()[-1]["counts"]
    assert (counts["reused"], counts["done"]) == (len(finished), 2 * items - len(finished))

    before = len(rig.requests)
    write(PIPELINE % "{'!' * (n % 10 == 0)}")
    edited = report(*run)
    assert rig.prompts(before) == sorted(f"second FIRST {n}!" for n in range(0, items, 10))
    assert edited["cost_usd"] == pytest.approx(resumed["cost_usd"] + items / 100)
    assert "3 script runs" in conjure("replay", "s", "--verify").stderr


@pytest.mark.real
@pytest.mark.timeout(1200)
def test_the_command_exits_0_fifty_times_in_fifty(rig):
    write("return await parallel([agent('a'), agent('b')])")
    command = [*COMMAND, "workflow", "run", "w.py", "--dry-run"]
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda _: subprocess.run(command, capture_output=True, text=True), range(50)))
    assert [(run.returncode, run.stderr) for run in runs if run.returncode] == []
    assert all(len(json.loads(run.stdout)) == 2 for run in runs)


@pytest.mark.real
def test_an_endless_loop_fails_the_run():
    write("while True:\n    pass")
    assert "CPU time limit (5 s" in report(*RUN, code=1)["reason"]


@pytest.mark.slow
def test_an_mcp_host_starts_follows_and_stops_a_workflow(rig):
    rig.held = {"slow"}

    async def main(use):
        assert "pipeline" in await use("workflow_guide")
        assert "enum" in (await use("check_workflow", script="import enum"))["problems"][0]
        assert "no session" in await use("result", session="none", fails=True)
        assert "no `org:`" in await use("start_org", goal="g", fails=True)
        script = "phase('P')\nreturn await agent(args)"
        started = await use("start_workflow", script=script, args="slow", budget_usd=1, session="s")
        assert (started["session"], started["status"]) == ("s", "running")
        await asyncio.to_thread(rig.wait_for, lambda: rig.in_flight == 1)
        seen = await use("follow", session="s")
        assert "  P: 1 call: 1 running" in seen["workflow"] and seen["events"]
        assert (await use("follow", session="s", after=seen["next"]))["events"] == []
        assert (await use("stop", session="s"))["status"] == "interrupted"

    over_mcp(main, server_for(Tools(None, None)))
    rig.wait_for(lambda: rig.in_flight == 0)


@pytest.mark.real
def test_an_mcp_host_gets_the_result_of_each_kind_of_run(rig):
    rig.configure(root={"role_prompt": "plain"})
    team = {**json.loads(Path("conjure.yaml").read_text()), "org": {"agents": [{"role": "Lead"}]}}
    del team["root"]
    write(json.dumps(team), "team.yaml")
    rig.respond = lambda request: "answer"

    async def main(use):
        for tool, arguments in (
            ("start_task", {"task": "--hello"}),
            ("start_org", {"goal": "hello", "config": "team.yaml"}),
            ("start_workflow", {"script": "return await agent('a')", "language": "javascript"}),
        ):
            session = (await use(tool, **arguments))["session"]
            done = await use("result", session=session, wait_s=120)
            assert (done["status"], done["result"]) == ("done", "answer"), tool

    over_mcp(main)


@pytest.mark.real
def test_ctrl_c_leaves_a_run_that_resumes(rig):
    rig.held = {"slow"}
    write("return [await agent('a'), await agent('slow')]")
    with subprocess.Popen([*COMMAND, *RUN], stderr=subprocess.DEVNULL, start_new_session=True) as child:
        try:
            rig.wait_for(lambda: len(rig.requests) == 2)
        finally:
            os.killpg(child.pid, signal.SIGTERM if signal.getsignal(2) is signal.SIG_IGN else signal.SIGINT)
    assert child.returncode == 130
    rig.release.set()
    resumed = conjure("resume", "s")
    assert json.loads(resumed.stdout) == ["A", "SLOW"] and "1 done, 1 reused" in resumed.stderr


def over_mcp(main, in_process=None):
    from mcp import Client, StdioServerParameters

    async def session():
        server = StdioServerParameters(
            command=sys.executable, args=[*COMMAND[1:], "mcp"], env=dict(os.environ)
        )
        async with Client(in_process or server) as client:

            async def use(name, fails=False, **arguments):
                answer = await client.call_tool(name, arguments)
                text = answer.content[0].text
                assert answer.is_error == fails, text
                return json.loads(text) if text.startswith("{") else text

            await main(use)

    try:
        asyncio.run(session())
    finally:
        for client in live_sessions(Path(".conjure/store")):
            client.quit()


@pytest.mark.slow
def test_a_workflow_that_is_killed_three_times_is_charged_about_its_bill(rig):
    stuck = (5, 11, 17)
    rig.respond = lambda request: hang() if len(rig.requests) in stuck else "done"
    write("return [await agent(f'Task {n}.') for n in range(20)]")
    run = [*RUN, "--budget", "100"]
    for count in stuck:
        with subprocess.Popen([*COMMAND, *run], stderr=subprocess.DEVNULL) as child:
            try:
                rig.wait_for(lambda count=count: len(rig.requests) == count, timeout_s=120)
            finally:
                child.send_signal(signal.SIGKILL)
        rig.wait_for(lambda: rig.in_flight == 0)
    done = report(*run)
    assert done["result"] == ["done"] * 20 and len(rig.requests) == 23
    billed, charged = rig.cost, Runtime.replay(rig.folder).total_cost()
    assert 0 < billed <= charged + 1e-9 <= 1.3 * billed
