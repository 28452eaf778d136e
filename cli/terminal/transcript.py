"""One agent's side of a session, as things to print one after another. The REPL and the cockpit share it."""

import re
from collections import deque

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from conjure.cli.terminal.approval_prompt import diff_style
from conjure.cli.terminal.drawing import MAX_SHOWN, line, prose
from conjure.cli.terminal.run_view import who_asks
from conjure.cli.terminal.view_model import ViewModel, user_text
from conjure.interpreters.session.subscriptions import Delta
from conjure.kernel import events as ev
from conjure.kernel.ids import ROOT, USER, is_below, is_collector, is_within, owner_of, parent_of
from conjure.kernel.state import Approval
from conjure.projections.chat import gist, readable
from conjure.projections.describe import VERDICTS, agents_of, describe
from conjure.projections.text import body_text, count, one_line, plain

MAX_UNPRINTED = 500
MAX_ASIDES = 8  # lines about other agents in one burst; the rest are counted
BURST_US = 10_000_000
MAX_TOOL_LINES = 12

_FENCE = re.compile(r"^ {0,3}(?:```|~~~)", re.MULTILINE)
_BLOCK_END = re.compile(r"\n\n(?=\S)")
_SHOWN_AS_MAIL = ("Call", "Recv", "Send", "Spawn", "WaitFor")  # so their results would only repeat it


class Transcript:
    """Streamed text is given out a paragraph at a time; `unfinished` is the rest."""

    def __init__(self, agent: str = ROOT) -> None:
        self.agent = agent
        self.unfinished = ""
        self.asking: Approval | None = None  # the request that was given out last, while it is open
        self._out: deque[RenderableType] = deque(maxlen=MAX_UNPRINTED)
        self._given = 0
        self._step: str | None = None  # the model call that is speaking
        self._streamed = ""  # the part of its text that has been given out
        self._said = ""
        self._asides = self._burst_began = self._results = 0
        self._pause = ""

    def take(self, most: int = MAX_UNPRINTED) -> list[RenderableType]:
        things = list(self._out)[-most:]
        if (skipped := self._given - len(things)) > 0:
            things.insert(0, Text(f"… {count(skipped, 'earlier item')}, which `conjure log` shows", "dim"))
        self._out.clear()
        self._given = 0
        return things

    def show(self, thing: RenderableType) -> None:
        self._out.append(thing)
        self._given += 1

    def add(self, session: ViewModel, item: ev.Event | Delta) -> None:
        if isinstance(item, Delta):
            if item.call == self._step:
                self._stream(session.streamed_text(item.call), item.text)
            return
        if item.ts > self._burst_began + BURST_US:
            self._burst_began = item.ts
            self._end_burst()
        if isinstance(item, ev.Sent):
            self._mail(session, item)
        elif agents_of(item)[:1] == (self.agent,):
            self._own(session, item)
        self._below(session, item)
        if self.asking and not session.is_asking(self.asking.call):
            self.asking = None
        if self.asking is None and (waiting := session.approvals(self.agent)):
            self.asking = waiting[0]
            self._say(_request(session, self.asking))

    def _stream(self, text: str, newest: str) -> None:
        self.unfinished = text[len(self._streamed) :][:MAX_SHOWN]
        if "\n" not in self.unfinished[-len(newest) - 1 :]:
            return
        for end in reversed(list(_BLOCK_END.finditer(self.unfinished))[-3:]):
            if len(_FENCE.findall(done := self.unfinished[: end.end()])) % 2 == 0:
                self._speak(done)
                self._streamed, self.unfinished = self._streamed + done, self.unfinished[end.end() :]
                return

    def _own(self, session: ViewModel, e: ev.Event) -> None:
        match e:
            case ev.CallStarted() if e.purpose == "step":
                self._step, self._streamed, self.unfinished = e.call, "", ""
            case ev.CallFinished() if e.call == self._step:
                self._speak(e.reply.text.removeprefix(self._streamed))
                self._step, self._said, self.unfinished, self._results = None, e.reply.text.strip(), "", 0
                for use in e.reply.tool_uses[:MAX_TOOL_LINES]:
                    self._say(_use(use.name, use.args))
                if (more := len(e.reply.tool_uses) - MAX_TOOL_LINES) > 0:
                    self._say(line((f"● and {count(more, 'more call')}", "dim")))
            case ev.CallFailed():
                self._speak(self.unfinished)
                self._step, self.unfinished = None, ""
                if e.fault.kind != "interrupted":
                    self._say(Text(f"A model call failed: {one_line(e.fault.message, 400)}", "yellow"))
            case ev.ToolRequested():
                self._results = 0
                self._say(_use(e.name, e.args))
            case ev.ToolFinished():
                self._result(session, session.tool_call(e.call).name, e.outcome)
            case ev.TurnEnded() if e.error:
                self._said = e.error
                stopped = e.code == "interrupted"
                self._say(Text("Interrupted.", "yellow") if stopped else Text(plain(e.error), "red"))
            case ev.ProgramStarted() if goal := user_text(e):
                self._say(_from_user(goal))
            case ev.Compacted() | ev.Routed() | ev.Corrected():
                self._say(line((describe(e, 200), "dim")))

    def _result(self, session: ViewModel, tool: str, outcome: ev.Outcome) -> None:
        if outcome.get("ok") and tool in _SHOWN_AS_MAIL:
            return
        self._results += 1
        if self._results <= MAX_TOOL_LINES:
            text = f"  └ {one_line(tool, 40)}: {one_line(session.tool_result(outcome), 300)}"
            self._say(line((text, "dim" if outcome.get("ok") else "red")))

    def _mail(self, session: ViewModel, e: ev.Sent) -> None:
        sender, to, body = owner_of(e.from_), owner_of(e.to), readable(e)
        failed = e.kind in ("failure", "paused")
        if sender == USER and to == self.agent:
            self._say(_from_user(body_text(body)))
        elif sender == self.agent and e.kind == "paused":
            return  # the pause itself is shown
        elif sender == self.agent and (to == USER or session.profile(sender).model is None):
            if not (isinstance(body, str) and body.strip() == self._said):
                if to == USER:
                    self._say(Group("", Text(plain(body_text(body)), "red") if failed else prose(body)))
                else:
                    self._aside(f"→ {session.name_of(to)}: {one_line(body, 300)}")
            self._said = ""
        elif (to == USER and self.agent == ROOT) or (to == self.agent and e.kind == "request"):
            self._say(
                Group(
                    "",
                    Text(f"{session.name_of(sender)} to {session.name_of(to)}", "bold magenta"),
                    prose(body),
                )
            )
        elif to == self.agent:
            self._aside(f"← {session.name_of(sender)}: {one_line(body, 300)}", "red" if failed else "dim")
        elif is_below(sender, self.agent) and not is_collector(e.from_):
            self._aside(f"{session.name_of(sender)} → {session.name_of(to)}: {one_line(body, 300)}")

    def _below(self, session: ViewModel, e: ev.Event) -> None:
        match e:
            case ev.Spawned() if is_below(e.agent, self.agent):
                by = (
                    ""
                    if parent_of(e.agent) == self.agent
                    else f" (under {session.name_of(parent_of(e.agent))})"
                )
                self._aside(f"+ {session.name_of(e.agent)}{by}: {one_line(e.role_prompt, 300)}")
            case ev.Terminated() if self.agent in e.agents:
                self._say(Text(f"{session.name_of(self.agent)} has ended.", "dim"))
            case ev.PauseBegan() if is_within(e.agent, self.agent) and e.reason + e.ceiling != self._pause:
                self._pause = e.reason + e.ceiling
                told = e.reason == "provider" and e.agent == self.agent  # by the call that failed
                why = "Paused." if told else f"Paused: {plain(e.message)}"
                self._say(Text(f"{why} {way_on(e)}", "yellow"))
            case ev.PauseEnded():
                self._pause = ""
            case ev.ApprovalAnswered() if self.asking and self.asking.call == e.call:
                reason = f": {one_line(e.reason, 300)}" if e.reason else "."
                self._say(
                    Text(VERDICTS[e.verdict].capitalize() + reason, "red" if e.verdict == "deny" else "green")
                )
            case ev.Noted(kind="warning") if self.agent in (ROOT, e.by):
                self._say(Text(f"Warning: {one_line(e.data, 600)}", "yellow"))
            case ev.ToolkitListed() if e.error and self.agent == ROOT:
                self._say(Text(describe(e, 400), "yellow"))

    def _speak(self, text: str) -> None:
        if text.strip():
            self._say(Group("", prose(text)))

    def _say(self, thing: RenderableType) -> None:
        self._end_burst()
        self.show(thing)

    def _end_burst(self) -> None:
        if self._asides > MAX_ASIDES:
            more = count(self._asides - MAX_ASIDES, "more line")
            self.show(line((f"  … {more} about other agents. :tree shows them all.", "dim")))
        self._asides = 0

    def _aside(self, text: str, style: str = "dim") -> None:
        self._asides += 1
        if self._asides <= MAX_ASIDES:
            self.show(line((f"  {text}", style)))


def way_on(pause: ev.PauseBegan) -> str:
    if pause.reason == "budget":
        return f"Raise the ceiling with :budget USD{'' if pause.ceiling == ROOT else f' {pause.ceiling}'}"
    return f"{'Once that is mended, send' if pause.reason == 'provider' else 'Send'} a message to go on."


def _request(session: ViewModel, approval: Approval) -> RenderableType:
    """All of what is asked, behind a margin on every screen line so that it cannot pass for our own words."""
    rows = plain(approval.text).split("\n")
    body = Text("\n").join(Text(row, diff_style(approval, row)) for row in rows)
    return Group("", Text(f"{who_asks(session.state, approval)}:", "bold yellow"), _Quoted(body))


class _Quoted:
    def __init__(self, text: Text) -> None:
        self._text = text

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for row in self._text.wrap(console, max(1, options.max_width - 4), overflow="fold"):
            yield Text.assemble(("  │ ", "yellow"), row)


def _use(tool: str, args: dict[str, object]) -> Text:
    return line(("● ", "cyan"), (one_line(tool, 60), "bold"), f" {gist(args, 300)}")


def _from_user(text: str) -> RenderableType:
    grid = Table.grid()
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    grid.add_row(Text("you › ", "bold cyan"), Text(plain(text[:MAX_SHOWN]), "bold"))
    return Group("", grid)
