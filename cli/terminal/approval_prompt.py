"""Asking the person at the terminal whether a tool may run, or a question."""

import os
import select
import sys
import termios
from collections.abc import Callable

from conjure.cli.common.output import note
from conjure.cli.terminal.run_view import indented, who_asks
from conjure.kernel.events import Verdict
from conjure.kernel.ids import owner_of
from conjure.kernel.state import Approval, Question, State

_VERDICTS: dict[str, Verdict] = {
    **dict.fromkeys(("y", "yes"), "once"),
    **dict.fromkeys(("a", "always"), "session"),
    **dict.fromkeys(("t", "tool"), "agent"),
    **dict.fromkeys(("n", "no"), "deny"),
}
ANSWERS = "y = once, a = always this, t = any use by this agent, n [REASON] = no"
_DIFF_STYLES = {"+": "green", "-": "red"}


def can_ask() -> bool:
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()  # a background job would be stopped
    except OSError:
        return True


def show_request(state: State, approval: Approval) -> None:
    note(f"\n{who_asks(state, approval)}:", "bold")
    for line in approval.text.split("\n"):
        note(indented(line), diff_style(approval, line))


def diff_style(approval: Approval, line: str) -> str:
    return _DIFF_STYLES.get(line[:1], "") if approval.tool in ("Write", "Edit") else ""


def ask(state: State, approval: Approval, still_wanted: Callable[[], bool]) -> tuple[Verdict, str] | None:
    """The verdict and a reason, or None once the answer is no longer wanted. Raises EOFError on Ctrl-D."""
    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # what was typed before the request was shown is no answer
    show_request(state, approval)
    while True:
        print(f"Allow? {ANSWERS}: ", end="", file=sys.stderr, flush=True)
        if (typed := _typed(still_wanted)) is None:
            return None
        if answer := read_answer(typed):
            return answer


def ask_question(question: Question, still_wanted: Callable[[], bool]) -> str | None:
    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    note(f"\n{owner_of(question.asker)} asks:", "bold")
    note(indented(question.text))
    print("Your answer: ", end="", file=sys.stderr, flush=True)
    return None if (typed := _typed(still_wanted)) is None else typed.rstrip("\r\n")


def _typed(still_wanted: Callable[[], bool]) -> str | None:
    while not select.select([sys.stdin], [], [], 0.1)[0]:
        if not still_wanted():
            note()
            return None
    if not (typed := os.read(sys.stdin.fileno(), 65536)):
        note()
        raise EOFError
    return typed.decode("utf-8", "replace")


def read_answer(typed: str) -> tuple[Verdict, str] | None:
    word, _, reason = typed.strip().partition(" ")
    verdict = _VERDICTS.get(word.lower().rstrip(",:."))
    # "a different file, please" and "yes, but only ..." are not consent.
    return (verdict, reason.strip()) if verdict == "deny" or (verdict and not reason) else None
