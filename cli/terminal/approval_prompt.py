"""Asking the person at the terminal whether a tool may run, or an agent's question."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from conjure.cli.common.output import note
from conjure.cli.terminal.run_view import indented, who_asks
from conjure.interpreters.system import keyboard
from conjure.kernel.events import Verdict
from conjure.kernel.ids import is_collector
from conjure.kernel.state import Approval, Question, State
from conjure.support.errors import RefusedError

if TYPE_CHECKING:
    from conjure import Runtime
    from conjure.interpreters.tools.previews import Preview

_VERDICTS: dict[str, Verdict] = {
    **dict.fromkeys(("y", "yes"), "once"),
    **dict.fromkeys(("a", "always"), "session"),
    **dict.fromkeys(("t", "tool"), "agent"),
    **dict.fromkeys(("n", "no"), "deny"),
}
ANSWERS = "y = once, a = always this, t = any use by this agent, n [REASON] = no"
CHANGED = "Not allowed yet: the file has changed since that was shown. Here it is again."
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def show_request(state: State, request: Approval | Question, preview: "Preview | None") -> None:
    note(f"\n{who_asks(state, request)}:", "bold")
    if preview:
        note(f"  {preview.summary}", "red" if preview.fails else None)
    for line in (preview or request).text.split("\n"):
        note(indented(line), diff_style(preview, line))


def diff_style(preview: "Preview | None", line: str) -> str:
    return _DIFF_STYLES.get(line[:1], "") if preview and preview.is_diff else ""


def ask_oldest(rt: "Runtime", is_stopping: Callable[[], bool]) -> None:
    """Puts an approval, or else a question, to the user. Raises EOFError on Ctrl-D."""
    waiting: list[Approval | Question] = [*rt.approvals(), *rt.questions()]
    if not waiting:
        return
    request = waiting[0]

    def still_wanted() -> bool:
        if is_stopping() or rt.host.closed:
            return False
        with rt.host.reading() as d:
            return request.call in d.approvals if isinstance(request, Approval) else request.id in d.questions

    with suppress(RefusedError):  # it was answered elsewhere just now
        if isinstance(request, Approval):
            _approve(rt, request, still_wanted)
        else:
            _answer(rt, request, still_wanted)


def _approve(rt: "Runtime", approval: Approval, still_wanted: Callable[[], bool]) -> None:
    preview = rt.preview(approval)
    keyboard.discard_typed()
    show_request(rt.live_state, approval, preview)
    while (typed := keyboard.read(f"Allow? {ANSWERS}: ", still_wanted)) is not None:
        if answer := read_answer(typed):
            with unless_changed(lambda: note(CHANGED, "yellow")):
                rt.approve(approval, *answer, seen=preview)
            return


@contextmanager
def unless_changed(instead: Callable[[], object]) -> Iterator[None]:
    """Around an approval, which is refused if the call would no longer do what was shown."""
    try:
        yield
    except RefusedError as refusal:
        if refusal.code != "changed":
            raise
        instead()


def _answer(rt: "Runtime", question: Question, still_wanted: Callable[[], bool]) -> None:
    keyboard.discard_typed()
    show_request(rt.live_state, question, None)
    while (typed := keyboard.read("Your answer (Ctrl+D to answer later): ", still_wanted)) is not None:
        if typed.strip() or question.call or is_collector(question.asker):  # code may have a default
            return rt.answer(question, typed)
    return None


def read_answer(typed: str) -> tuple[Verdict, str] | None:
    word, _, reason = typed.strip().partition(" ")
    verdict = _VERDICTS.get(word.lower().rstrip(",:."))
    # "a different file, please" and "yes, but only ..." are not consent.
    return (verdict, reason.strip()) if verdict == "deny" or (verdict and not reason) else None
