"""Questions, approvals and pauses from the command line. Each command that is printed is also run."""

import logging
import re
import shlex
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from conjure import Runtime
from conjure.cli.commands.mcp_server import Tools
from conjure.cli.server.serving import serve
from conjure.cli.terminal.run_view import next_steps
from conjure.support.errors import RefusedError
from conjure.testing.server import call, http_error, say
from tests.cli.shell import conjure, report, write_config
from tests.terminal.screen import CONJURE, CTRL_D, PATIENCE
from tests.terminal.team import ASK, STORE, notes, said_by_user, verdicts
from tests.web.sessions import until


def do_as_told(output, *, code=0):
    """Runs the commands that go on, in the order in which they are printed."""
    commands = re.findall(r"conjure ((?:send|approve|resume) .*)", output)
    assert commands, output
    for command in commands:
        result = conjure(*shlex.split(command.replace("TEXT", "blue")), code=code)
    return result


def run(task, *flags, code):
    return conjure("run", "--session", "one", "--task", task, *flags, code=code)


def test_with_nobody_there_a_question_waits(model):
    printed = run("consult", code=4).stderr
    assert "root/1 (asker) asks you:\n  │ Which colour?\n  │ Red or blue.\n" in printed
    asked = {"id": "root/1:1", "agent": "root/1", "text": "Which colour?\nRed or blue."}
    assert report("resume", "one", code=4)["questions"] == [asked]
    assert "conjure send one root/1 TEXT" in conjure("watch", "one").stdout
    assert "as the answer" in conjure("send", "one", "asker", "x", "--queue", code=2).stderr
    assert do_as_told(printed).stdout == "All **finished**.\n"
    assert any("blue" in result.text for request in model.requests for result in request.results)


@pytest.mark.slow
def test_a_run_at_a_terminal_takes_answers_in_place(model, terminal):
    steps = [ASK, call("Write", path="note.txt", content="new\n"), ASK]
    model.respond = lambda request: steps[request.steps]
    screen = terminal(*CONJURE, "run", "--session", "one", "--task", "Go.", size=(100, 50))
    screen.shows("root asks you:", "│ Red or blue.", "Your answer")
    screen.enter("blue,\rand dark")
    screen.shows("Creates note.txt", "Allow?")
    (folder := STORE / "sessions/one/workspaces/root").mkdir(parents=True, exist_ok=True)
    (folder / "note.txt").write_text("mine\n")
    screen.enter("y")
    until(lambda: screen.text.count("Allow?") == 2)
    assert "│ -mine" in screen.text and not verdicts("one")
    screen.enter("y")
    until(lambda: screen.text.count("Your answer") == 2)
    screen.press(CTRL_D)
    screen.shows("conjure send one root TEXT")
    assert (screen.exit_code(), notes(), said_by_user("one")) == (4, ["new\n"], ["Go.", "blue,\nand dark"])


def test_the_printed_approval_holds_only_for_the_change_that_was_printed(model):
    printed = run("delegate", code=4).stderr
    assert "Creates note.txt, a new file of 1 line." in printed
    (folder := STORE / "sessions/one/workspaces/root").mkdir(parents=True, exist_ok=True)
    (folder / "note.txt").write_text("mine\n")
    refused = conjure(*shlex.split(re.findall(r"conjure (approve .*)", printed)[0]), code=1).stderr
    assert "│ -mine" in refused and "│ -mine" in conjure("approve", "one", "--show").stdout
    assert not verdicts("one")
    assert "│ -mine" in (allowed := do_as_told(refused)).stdout
    do_as_told(allowed.stderr)
    assert notes() == ["こんにちは\n"]


def test_python_warns_of_a_question_and_checks_a_preview(model, caplog):
    with Runtime.from_config("conjure.yaml") as rt, ThreadPoolExecutor() as pool:
        with caplog.at_level(logging.WARNING, "conjure"):
            answer = pool.submit(rt.ask, "root", "wonder", timeout_s=PATIENCE)
            until(lambda: "Which colour?" in caplog.text)
        rt.answer(re.findall(r"answer\('(.*?)'", caplog.text)[0], "blue")
        assert answer.result() == "All **finished**."
        rt.send("root", "delegate")
        (approval,) = until(rt.approvals)
        seen = rt.preview(approval)
        rt.workspace.mkdir(parents=True, exist_ok=True)
        (rt.workspace / "note.txt").write_text("mine\n")
        with pytest.raises(RefusedError, match="has changed"):
            rt.approve(approval, seen=seen)
        rt.approve(approval, seen=rt.preview(approval))


@pytest.mark.slow
def test_pausing_a_headless_run_ends_it_after_the_call_in_flight(model):
    gate = threading.Event()
    model.respond = lambda request: "Finished." if request.steps else call("ListInbox").after(gate)
    argv = [*CONJURE, "run", "--session", "one", "--task", "Go."]
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "Session one" in process.stderr.readline()
            model.wait_for(lambda: model.requests)
            assert "not paused" in conjure("resume", "one", code=1).stderr
            assert "1 call" in conjure("pause", "one").stdout
        finally:
            gate.set()
        printed = process.stderr.read()
    assert (process.returncode, len(model.requests)) == (3, 1) and "You paused it" in printed
    assert "not running" in conjure("pause", "one", code=1).stderr
    assert do_as_told(printed).stdout == "Finished.\n" and len(model.requests) == 2


def hold(kind, model):
    """A runtime that this has stopped. Afterwards the model answers at once."""
    root, limits = {"role_prompt": "Lead."}, {"max_steps": 1} if kind == "max_steps" else {}
    root |= {"budget": 0.0001} if kind == "budget" else {}
    llm = model.llm(max_tokens=200, max_retries=0)
    write_config(llms={"default": llm}, root=root, runtime={"durability": "os", **limits})
    first = {
        "provider": http_error(401, "bad key"),
        "interrupted": say("Once upon a time " * 9).stall(),
        "helper's budget": call("Spawn", role_prompt="Help.", budget=0.0001, initial_message="Hi."),
    }.get(kind, call("ListInbox"))
    model.respond = lambda request: "Waiting." if request.steps else first
    rt = Runtime.from_config("conjure.yaml", session_id="one")
    rt.pause() if kind == "user" else None
    rt.send("root", "Go.")
    if kind == "interrupted":
        model.wait_for(lambda: model.requests)
        rt.interrupt("root")
    assert rt.wait_settled(timeout_s=PATIENCE) in ("paused", "failed")
    model.respond = lambda request: "Finished."
    return rt


@pytest.mark.parametrize("is_live", [True, False])
@pytest.mark.parametrize(
    "kind", ["user", "budget", "helper's budget", "max_steps", "provider", "interrupted"]
)
def test_the_printed_command_continues_each_pause(model, kind, is_live):
    with hold(kind, model) as rt:
        if is_live:
            with serve(rt):
                do_as_told("\n".join(next_steps(rt.state, rt.status()[0], rt.session_dir)))
                assert rt.wait_settled(timeout_s=PATIENCE) == "done"
    if not is_live:
        do_as_told(conjure("workflow", "result", "one", code=1 if kind == "provider" else 3).stderr)
    assert report("replay", "one")["result"] == "Finished."


def test_a_live_resume_that_cannot_help_says_what_would(model):
    with hold("budget", model) as rt, serve(rt):
        assert "conjure quit one" in conjure("resume", "one", "--auto-approve", code=2).stderr
        do_as_told(conjure("resume", "one", code=3).stderr)
        assert rt.wait_settled(timeout_s=PATIENCE) == "done"


@pytest.mark.slow
def test_a_coding_agent_answers_a_question_and_resumes(model):
    run("wonder", code=4)
    tools = Tools(Path("conjure.yaml"), None)
    waiting = tools.result("one")
    assert waiting["questions"][0]["agent"] == "root" and "conjure send one root" in waiting["next_steps"]
    assert tools.send("one", "-")["answers"] == waiting["questions"][0]["id"]
    tools.resume("one")
    assert tools.result("one", PATIENCE)["result"] == "All **finished**."
    assert said_by_user("one") == ["wonder", "-"] and tools.resume("one")["status"] == "done"
