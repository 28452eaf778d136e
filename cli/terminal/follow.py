"""Seeing a run through from the command line: progress, approvals, signals, the report and the exit code."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import typer

from conjure import Delta, Runtime
from conjure.cli.common.output import console, is_terminal, note, say_json, warn
from conjure.cli.common.sessions import as_argument
from conjure.cli.server.serving import serve
from conjure.cli.terminal import approval_prompt
from conjure.cli.terminal.org_view import OrgRunView
from conjure.cli.terminal.run_view import View
from conjure.kernel.errors import ConfigError, ConjureError, RefusedError, SessionClosed, WaitTimeout
from conjure.kernel.events import Event
from conjure.kernel.state import State
from conjure.projections.chat import approvals
from conjure.projections.summary import EXIT_CODES, summary
from conjure.projections.text import plain

if TYPE_CHECKING:
    from rich.live import Live

FRAME_S = 0.12
Report = dict[str, Any]


def follow(
    open_session: Callable[[], Runtime],
    begin: Callable[[Runtime], object] = lambda rt: None,
    *,
    as_json: bool = False,
    view: View | None = None,
    after: int = 0,
) -> NoReturn:
    """Opens a session, begins its work, shows its events from number `after` on, reports and exits."""
    view = view or OrgRunView()
    rt, report = see_through(open_session, begin, view, after)
    assert rt.session_dir is not None
    show_report(rt.state, report, rt.session_dir, view, as_json=as_json)
    raise typer.Exit(EXIT_CODES[report["status"]])


def show_report(state: State, report: Report, folder: Path, view: View, *, as_json: bool) -> None:
    if as_json:
        say_json(report)
    else:
        view.result(state, report, folder)
    view.closing(state, report, folder)


def see_through(
    open_session: Callable[[], Runtime], begin: Callable[[Runtime], object], view: View, after: int = 0
) -> tuple[Runtime, Report]:
    """Returns the session, shut down, once nothing more can happen without the user."""
    fault = None
    with _stop_signals() as stop, open_session() as rt, ExitStack() as serving:
        assert rt.session_dir is not None
        begin(rt)
        try:
            serving.enter_context(serve(rt))
        except ConfigError:  # as in a sandbox with no loopback
            warn("No port could be opened, so other commands cannot steer this run while it lasts.")
        note(view.opening(rt.state, as_argument(rt.session_dir)), "dim")
        screen = _Screen(view)
        subscription = rt.subscribe(screen.show, after=after)
        try:
            _attend(rt, screen, stop)
        except SessionClosed:  # by `conjure quit`
            stop.asked = True
        except ConjureError as error:
            fault = str(error)
        finally:
            rt.shutdown()
            subscription.finish(30)
            with suppress(OSError):  # the terminal may have gone
                screen.finish(rt.state)
    report = summary(rt.state, rt.session_id)
    if fault:
        report |= {"status": "failed", "reason": fault}
    elif stop.asked and report["status"] != "done":
        report |= {"status": "interrupted", "reason": "It was stopped. Nothing that finished is lost."}
    return rt, report


def _attend(rt: Runtime, screen: "_Screen", stop: "_Stop") -> None:
    asking = approval_prompt.can_ask()
    while not stop.asked:
        try:
            status = rt.wait_settled(timeout_s=FRAME_S)
        except WaitTimeout:
            status = "running"
        if asking and rt.state.approvals:
            try:
                with screen.held():
                    _ask_first(rt, stop)
            except EOFError:
                asking = False
        elif status != "running":
            return
        elif screen.is_live:
            screen.draw(rt.state)


def _ask_first(rt: Runtime, stop: "_Stop") -> None:
    for first in approvals(rt.state)[:1]:

        def still_wanted(call: str = first.call) -> bool:
            return not (stop.asked or rt.core.closed) and call in rt.state.approvals

        if answer := approval_prompt.ask(first, still_wanted):
            with suppress(RefusedError):  # it was answered elsewhere just now
                rt.approve(first.call, *answer)


class _Screen:
    """stderr, shared by the thread that brings events and the one that draws and asks."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.is_live = is_terminal(sys.stderr)
        self._lock = threading.Lock()
        self._live: Live | None = None
        self._drawn = -1

    def show(self, event: Event | Delta) -> None:
        if isinstance(event, Event) and (line := self.view.line(event, live=self.is_live)):
            with self._lock, suppress(OSError):
                if self._live:
                    self._live.console.print(plain(line), soft_wrap=True)
                else:
                    note(line)

    def draw(self, state: State) -> None:
        from rich.live import Live

        with self._lock:
            if self._live is None:
                self._live = Live(
                    console=console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False
                )
                self._live.start()
            elif state.seq == self._drawn:
                return
            self._drawn = state.seq
            self._live.update(self.view.picture(state, max(3, self._live.console.height - 4)), refresh=True)

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if self._live:
                self._live.stop()
                self._live = None
            yield

    def finish(self, state: State) -> None:
        with self.held():
            if self.is_live:
                terminal = console(stderr=True)
                picture = self.view.picture(state, max(3, min(12, terminal.height - 4)))
                terminal.print(picture, no_wrap=True, overflow="ellipsis")
                terminal.print()


class _Stop:
    asked = False


@contextmanager
def _stop_signals() -> Iterator[_Stop]:
    """A signal only sets a flag, since an exception could land in the middle of a commit."""
    stop = _Stop()

    def heed(number: int, frame: object) -> None:
        if stop.asked and number == signal.SIGINT:  # a second Ctrl-C: the log survives it as it does a crash
            os.write(2, b"\x1b[?25h\n" if os.isatty(2) else b"")
            os._exit(EXIT_CODES["interrupted"])
        stop.asked = True

    numbers = (
        (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if threading.current_thread() is threading.main_thread()
        else ()
    )
    before = {n: signal.signal(n, heed) for n in numbers if signal.getsignal(n) is not signal.SIG_IGN}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
