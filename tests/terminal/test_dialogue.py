"""What the REPL and the cockpit's windows share, without a screen."""

import io
import re
import stat
import threading
from contextlib import contextmanager

import pytest
from attrs import evolve
from rich.cells import cell_len
from rich.console import Console

from conjure import Runtime
from conjure.cli.server.serving import serve
from conjure.cli.terminal import drawing
from conjure.cli.terminal.dialogue import Dialogue
from conjure.cli.terminal.transcript import BURST_US, Transcript
from conjure.cli.terminal.view_model import ViewModel
from conjure.testing.server import call
from tests.cli.shell import conjure, report
from tests.terminal.team import LABEL, STORE, log, notes, said_by_user, verdicts
from tests.web.sessions import until


def rendered(*things, width=80):
    return drawing.ansi(Console(file=io.StringIO(), color_system=None), things, width)


class Chat:
    def __init__(self, rt, dialogue):
        self.rt, self.dialogue, self.text = rt, dialogue, ""

    def enter(self, line):
        self.dialogue.typing(line)
        self.dialogue.enter(line)

    def shows(self, wanted, times=1):
        def found():
            self.text += rendered(*self.dialogue.refresh() or [])
            return self.text.count(wanted) >= times

        until(found)


@contextmanager
def chatting():
    with (
        Runtime.from_config("conjure.yaml", session_id="one") as rt,
        serve(rt) as server,
        Dialogue(server.client(), "root") as dialogue,
    ):
        yield Chat(rt, dialogue)


@pytest.mark.slow
def test_an_answer_reaches_only_the_request_that_was_on_screen_when_it_was_begun(model):
    with chatting() as chat:
        chat.dialogue.typing("y")
        chat.rt.send("root", "delegate")
        chat.shows("asks to use Write")
        chat.dialogue.enter("y")
        until(lambda: "y" in [mail.body for mail in chat.rt.read_inbox("root")])
        assert verdicts("one") == []

        model.respond = lambda request: call("Write", path="note.txt", content="another")
        chat.dialogue.typing("y")
        chat.rt.approve(chat.dialogue.asking.item, "deny")
        chat.shows("asks to use Write", times=2)
        chat.dialogue.enter("y")
    assert (verdicts("one"), notes()) == ([("deny", "")], [])


def test_an_interrupt_stops_the_helpers_too_and_is_no_failure(model):
    with chatting() as chat:
        chat.enter("sleep")
        until(lambda: any("Sleeper." in request.system for request in model.requests))
        chat.dialogue.interrupt()
        chat.shows("Interrupted.")
        chat.enter(":tree")
        chat.shows("root/1")
        assert not chat.rt.state.work and "sleeper was interrupted" in chat.text and "fail" not in chat.text


@pytest.mark.slow
def test_a_line_is_queued_then_read_and_a_shared_answer_is_shown_once(model):
    gate = threading.Event()
    answers = [call("ListInbox").after(gate), "Both done.", "The next job is done."]
    model.respond = lambda request: answers[request.steps]
    with chatting() as chat:
        chat.enter("the task")
        model.wait_for(lambda: model.requests)
        chat.enter("use metres")
        chat.enter(":queue another job")
        chat.shows("queued: root reads it in a turn of its own")
        assert "queued: root reads it at its next step" in chat.text and "read by" not in chat.text
        gate.set()
        chat.shows("The next job is done.")
    order = ["read by root: use metres", "Both done.", "read by root: another job"]
    assert re.findall("|".join(order), chat.text) == order
    assert conjure("inbox", "one", "user").stdout.count("Both done.") == 1


@pytest.mark.slow
def test_a_message_that_its_agent_never_read_is_undelivered(model):
    with chatting() as chat:
        chat.enter("sleep")
        until(lambda: any("Sleeper." in request.system for request in model.requests))
        chat.enter(":send sleeper wake up")
        chat.shows("queued: sleeper")
        assert "queued, to be read at its next step" in conjure("send", "one", "sleeper", "again").stdout
        assert report("send", "one", "sleeper", "later", "--queue")["steers"] is False
        assert conjure("inbox", "one", "sleeper").stdout.count("queued") == 3
        chat.enter(":terminate sleeper")
        chat.shows("undelivered, as sleeper ended first: wake up")
    assert [row["delivery"] for row in report("inbox", "one", "sleeper")] == [None, *["undelivered"] * 3]


@pytest.mark.slow
def test_a_line_begun_before_a_question_does_not_answer_it(model):
    with chatting() as chat:
        chat.dialogue.typing("yes")
        chat.rt.send("root", "wonder")
        chat.shows("root asks you:\n  │ Which colour?\n  │ Red or blue.")
        chat.dialogue.enter("yes")
        chat.shows("Not sent: root has a question")
        chat.enter("blue")
        chat.shows("All finished.")
    assert said_by_user("one") == ["wonder", "blue"] and "queued" not in chat.text


@pytest.mark.slow
def test_a_file_that_changes_before_the_answer_is_shown_again(model):
    with chatting() as chat:
        chat.enter("delegate")
        chat.shows("Creates note.txt")
        chat.rt.workspace.mkdir(parents=True, exist_ok=True)
        (chat.rt.workspace / "note.txt").write_text("mine\n")
        chat.enter("y")
        chat.shows("│ -mine")
        assert (verdicts("one"), notes()) == ([], ["mine\n"])
        chat.enter("y")
        chat.shows("All finished.")
    assert notes() == ["こんにちは\n"]


@pytest.mark.slow
def test_a_pause_holds_until_continue(model):
    with chatting() as chat:
        chat.enter(":pause")
        chat.enter("hello")
        chat.shows("queued")
        assert [line.plain for line in chat.dialogue.controls.stop_lines()] == [
            "You paused the run. Go on with :continue"
        ]
        assert not model.requests
        chat.enter(":continue")
        chat.shows("Answer 1.")


def test_streamed_text_is_printed_once_and_a_code_block_whole(model):
    model.respond = lambda request: "Alpha.\n\n```\n# one\n\n# two\n```\n\nOmega."
    with chatting() as chat:
        chat.enter("hello")
        chat.shows("Omega.")
        chat.enter(":status")
        chat.shows("Session one")
    assert [chat.text.count(part) for part in ("Alpha.", "# one", "# two", "Omega.", "```")] == [
        1,
        1,
        1,
        1,
        0,
    ]


@pytest.mark.slow
def test_many_workers_take_a_few_lines(model):
    def respond(request):
        if "Lead." in request.system and not request.turn_steps:
            return call("AgentMap", spec={"role_prompt": "Scan."}, items=list(range(20)))
        return "Mapped." if "Lead." in request.system else "Fine."

    model.respond = respond
    with chatting() as chat:
        chat.enter("go")
        chat.shows("\nMapped.")

    def lines(apart):
        session, transcript = ViewModel("one"), Transcript()
        for event in log("one"):
            session.add(event)
            transcript.add(session, evolve(event, ts=event.seq * apart))
        return rendered(*transcript.take()).splitlines()

    at_once = lines(apart=0)
    assert len(at_once) < 20 and any("32 more lines about other agents" in line for line in at_once)
    assert sum("Fine." in line for line in lines(apart=BURST_US + 1) if "←" in line) == 20


def test_history_is_private_and_holds_no_secret(model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", secret := "sk-dummy-0123456789abcdef")
    with chatting() as chat:
        chat.enter(f"my key is {secret}")
    assert chat.dialogue.history() == said_by_user("one")
    assert secret not in (STORE / "sessions" / ".history").read_text()
    assert stat.S_IMODE((STORE / "sessions" / ".history").stat().st_mode) == 0o600


@pytest.mark.slow
def test_completion_knows_commands_and_agents(model):
    with chatting() as chat:
        chat.enter("delegate")
        chat.shows("asks to use Write")
        complete = chat.dialogue.controls.completions
        assert complete(":t") == [":tree", ":terminate"]
        assert complete(":send ") == [f'"{LABEL}"', "root", "root/1"]
        assert complete(":budget 1 root/") == ["root/1"]
        assert complete(":send root r") == complete(":cost r") == complete("r") == []


@pytest.mark.parametrize(
    "text",
    [
        "a\x1b[2Jb",
        "a\rb",
        "a&#13;b &#x202e;",
        "<http://a/%1b[2J>",
        "[a](http://b/&#13;)",
        "```\n\x1b]0;a\x07\n```",
    ],
)
def test_a_model_cannot_act_on_the_terminal(text):
    assert all(c.isprintable() or c == "\n" for c in rendered(drawing.prose(text)))


def test_markdown_hides_nothing():
    shown = rendered(
        drawing.prose("List<int> [bold]x[/] <!-- aside -->\n[here](http://a.test)\n\n[k]: http://b")
    )
    assert all(part in shown for part in ("List<int>", "[bold]x[/]", "aside", "http://a.test", "http://b"))


@pytest.mark.slow
def test_a_long_request_is_shown_whole_behind_its_margin(model):
    model.respond = lambda request: call("Write", path="note.txt", content="界" * 100 + "end")
    with chatting() as chat:
        chat.enter("go")
        chat.shows("asks to use Write")
    quoted = chat.text.partition("a new file of 1 line.\n")[2].splitlines()
    assert all(line.startswith("  │ ") and cell_len(line) <= 80 for line in quoted)
    assert "界" * 100 + "end" in "".join(line[4:] for line in quoted)
