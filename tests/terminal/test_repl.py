"""`conjure repl`, on a pty and through a pipe."""

import json
import subprocess
from pathlib import Path

import pytest

from conjure.cli.server.serving import serve
from conjure.interpreters.records.verify import verify
from conjure.interpreters.store.locations import is_being_written
from tests.cli.shell import conjure, report
from tests.terminal.screen import CONJURE, CTRL_C, CTRL_D, ENTER, PATIENCE, UP
from tests.terminal.team import LABEL, STORE, notes, said_by_user, verdicts
from tests.web.sessions import scripted


@pytest.mark.slow
def test_a_conversation_on_a_terminal(model, terminal):
    repl = terminal(*CONJURE, "repl", "--session", "one")
    repl.shows("budget $10.00", "ready")

    repl.press("first\\", ENTER, "second\x1b", ENTER, "\x1b[200~third\n四\x1b[201~", ENTER)
    repl.shows("Answer 1.", "ready")
    assert said_by_user("one") == ["first\nsecond\nthird\n四"]

    repl.press("stall", ENTER, "half 半")
    repl.shows("Opening words.", "More", "Ctrl+C interrupts\n› half 半")
    repl.press(CTRL_C)
    repl.shows("Interrupted.", ":help\n› half 半")
    model.wait_for(lambda: model.in_flight == 0)
    repl.press(CTRL_C)
    repl.shows(without=["half 半"])

    repl.enter("delegate")
    repl.shows(f"+ {LABEL}: Writer.", "│ +こんにちは", "Allow?")
    assert notes() == []
    repl.enter("y")
    repl.shows("Allowed once.", "All finished.", "ready")
    assert notes() == ["こんにちは\n"]

    repl.enter("consult")
    repl.shows("(asker) asks you:", "│ Red or blue.", "Type your answer.")
    repl.press("gr", CTRL_C, "blue", ENTER)
    repl.shows("you to asker › blue", "← asker: Got", "ready", without=["Type your answer."])

    repl.press(":tr\t")
    repl.shows("› :tree")
    repl.press(ENTER)
    repl.shows(f"├─ root/1 {LABEL}", "ready")
    repl.press(CTRL_D)
    repl.shows("conjure repl --session one")
    assert repl.exit_code() == 0
    assert verify(STORE / "sessions" / "one").ok


@pytest.mark.slow
def test_closing_the_terminal_loses_nothing(model, terminal):
    repl = terminal(*CONJURE, "repl", "--session", "one")
    repl.shows("ready")
    repl.enter("delegate")
    repl.shows("Allow?")
    repl.hang_up()
    repl.exit_code()
    assert not is_being_written(STORE / "sessions" / "one")

    repl = terminal(*CONJURE, "repl", "--session", "one")
    repl.shows("you › delegate", "│ +こんにちは", "Allow?")
    repl.enter("n not today")
    repl.shows("Denied: not today", "All finished.", "ready")
    assert (verdicts("one"), notes()) == ([("deny", "not today")], [])
    repl.press(UP, UP)
    repl.shows(":help\n› delegate")
    repl.press(CTRL_C, ":quit", ENTER)
    assert repl.exit_code() == 0


@pytest.mark.slow
def test_a_pipe_waits_for_each_answer(model):
    result = conjure("repl", "--session", "one", input="hello\n\nover\\\ntwo lines\n::colon\n")
    assert result.stdout == "Answer 1.\nAnswer 2.\nAnswer 3.\n"
    assert said_by_user("one") == ["hello", "over\ntwo lines", ":colon"]
    assert conjure("repl", "--session", "one", input="again").stdout == "Answer 4.\n"


@pytest.mark.slow
def test_in_a_pipe_the_next_line_answers_a_question(model):
    result = conjure("repl", "--session", "one", input="wonder\n", code=4)
    assert "│ Which colour?" in result.stderr and not result.stdout
    assert conjure("repl", "--session", "one", input="blue\nhi\n").stdout == "All **finished**.\nAnswer 3.\n"


@pytest.mark.slow
def test_lines_piped_during_a_pause_keep_a_turn_each(model):
    assert conjure("repl", input=":pause\na\nb\n:continue\n").stdout == "Answer 1.\nAnswer 2.\n"


@pytest.mark.slow
def test_every_command_through_a_pipe(model):
    lines = [
        *("delegate", ":status", "a", ":tree", ":cost", f':inbox "{LABEL}"', ":budget 2.5"),
        *(f":send '{LABEL}' Once more.", ":terminate root/1", ":interrupt", ":help", ":quit", "never sent"),
    ]
    out = conjure("repl", "--session", "one", input="\n".join(lines)).stdout
    for expected in (
        f"root/1 ({LABEL}) asks to use Write",
        "All **finished**.",
        f"└─ root/1 {LABEL}  idle",
        "default/test-model",
        "root request  Write it.",
        "of $2.50.",
        "Terminated root/1.",
        "Nothing is running.",
        ":send AGENT TEXT",
    ):
        assert expected in out
    assert said_by_user("one") == ["delegate", "Once more."]
    assert verdicts("one") == [("session", "")]


def test_a_mistake_is_explained_and_the_session_goes_on(model):
    mistakes = {
        ":tre": "Did you mean 'tree'",
        ":send root": ":send AGENT TEXT",
        ":terminate": ":terminate AGENT",
        ":terminate nobody": "no agent 'nobody'",
        ":send user hi": "not an agent",
        ":budget lots": "is no budget",
        ":budget -1": "is no budget",
        ":quit now": "Write it as :quit",
    }
    result = conjure("repl", input="\n".join([*mistakes, "hello"]), code=2)
    errors = [line for line in result.stderr.splitlines() if line.startswith("Error:")]
    assert all(said in error for said, error in zip(mistakes.values(), errors, strict=True)), errors
    assert result.stdout == "Answer 1.\n"


def test_a_line_that_is_no_answer_approves_nothing(model):
    result = conjure("repl", "--session", "one", input="delegate\nyes, but elsewhere\ny\n", code=4)
    assert "│ +こんにちは" in result.stderr
    assert (verdicts("one"), notes(), said_by_user("one")) == ([], [], ["delegate"])


@pytest.mark.slow
def test_a_spent_budget_pauses_until_it_is_raised(model):
    conjure("repl", "--session", "one", "--budget", "0.0001", input="hello\n", code=3)
    out = conjure("repl", "--session", "one", input=":continue\n", code=3).stdout
    command = out.rpartition("Add to the budget with ")[2]
    assert conjure("repl", "--session", "one", input=command).stdout.endswith("Answer 1.\n")


def test_it_joins_a_running_session_and_leaves_it_running():
    with scripted() as rt, serve(rt):
        result = conjure("repl", "--session", "one", input="echo this\n")
        assert result.stdout == "echo this\n" and "still running" in result.stderr
        assert "would change nothing" in conjure("repl", "--session", "one", "--budget", "1", code=2).stderr
        assert rt.ask("root", "alive", timeout_s=60) == "alive"


@pytest.mark.slow
def test_quit_from_elsewhere_ends_one_that_waits_on_its_pipe():
    with subprocess.Popen(
        [*CONJURE, "repl", "--dry-run"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as repl:
        repl.stdin.write(b":status\n")
        repl.stdin.flush()
        assert b"ready" in repl.stdout.readline()
        conjure("quit")
        assert repl.wait(PATIENCE) == 0


def test_an_org_takes_each_line_as_a_goal():
    roles = [
        {"role": "Lead", "persona": "Leads."},
        {"role": "Tester", "persona": "Tests.", "reports_to": "Lead"},
    ]
    Path("conjure.yaml").write_text(json.dumps({"org": {"name": "Team", "agents": roles}}))
    out = conjure("repl", "--dry-run", "--session", "one", input="Plan a launch.\n").stdout
    assert out.strip() == report("replay", "one")["result"].strip()
