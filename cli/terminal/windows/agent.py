"""One agent's window: what it hears, says and does, and a line to talk to it."""

import os
import threading
import time
from collections import deque
from contextlib import suppress
from os.path import commonprefix

from rich.console import Group, RenderableType
from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal
from textual.widgets import RichLog, Static, TextArea

from conjure.cli.server.client import Client
from conjure.cli.server.daemon import LOG_NAME
from conjure.cli.terminal import drawing
from conjure.cli.terminal.controls import Command
from conjure.cli.terminal.dialogue import Dialogue
from conjure.cli.terminal.mirror import Mirror
from conjure.cli.terminal.run_view import View
from conjure.cli.terminal.tmux import Tmux
from conjure.cli.terminal.transcript import MAX_UNPRINTED
from conjure.cli.terminal.tree_view import STATUS_STYLES
from conjure.cli.terminal.windows.keeper import Keeper
from conjure.kernel.ids import ROOT
from conjure.projections.text import one_line, plain
from conjure.support.errors import ConjureError

FRAME_S = 0.1
TEND_S = 0.5
MAX_LOG_LINES = 20_000
KEYS = [
    ("Ctrl+B M, or F2", "The tree, inboxes and cost"),
    ("Ctrl+B 0…9, n, p", "Go to a window: * working, ? asking, ! stopped"),
    ("Ctrl+B d", "Detach; `conjure run --attach` returns"),
    ("Ctrl+J, or \\ Enter", "Start a new line"),
    ("Tab, Up, PageUp", "Complete, recall, scroll"),
    ("Ctrl+C", "Interrupt the turn, or clear the line"),
]


def run_window(client: Client, tmux: Tmux, agent: str) -> None:
    with Dialogue(client, agent) as dialogue:
        if agent == ROOT:
            threading.Thread(target=_keep_windows, args=[dialogue.mirror, tmux], daemon=True).start()
        app = AgentWindow(dialogue, tmux)
        app.run()
    if dialogue.mirror.error or app.return_code:
        raise SystemExit(f"{dialogue.mirror.error or ''}\nOpen this window again from Ctrl+B M.")
    if dialogue.mirror.ended:
        tmux.stop()


def _keep_windows(mirror: Mirror, tmux: Tmux) -> None:
    keeper, tended = Keeper(tmux), None
    while not mirror.ended:
        if (state := mirror.session.state).seq != tended:
            with suppress(ConjureError):  # as when the user closes a window just then
                tended = None if keeper.tend(state, time.monotonic()) else state.seq
        time.sleep(TEND_S)


class Line(TextArea):
    """Enter sends it."""

    def __init__(self, dialogue: Dialogue) -> None:
        super().__init__(compact=True, highlight_cursor_line=False)
        self.cursor_blink = False
        self._dialogue = dialogue
        self._earlier = dialogue.history()
        self._later: list[str] = []  # what Up has stepped past

    async def _on_key(self, event: events.Key) -> None:
        row, column = self.cursor_location
        before = self.document.get_line(row)[:column]
        self._dialogue.typing(self.text)
        match event.key:
            case "enter" if before.endswith("\\"):
                self.replace("\n", (row, column - 1), (row, column), maintain_selection_offset=False)
            case "enter":
                self._send()
            case "ctrl+j" | "shift+enter" | "alt+enter":
                self.insert("\n")
            case "ctrl+c" if self._dialogue.is_busy or not self.text:
                self._dialogue.interrupt()
            case "ctrl+c":
                self._put("")
            case "tab":
                self._complete(before)
            case "up" if row == 0 and self._earlier:
                self._later.append(self.text)
                self._put(self._earlier.pop())
            case "down" if row == self.document.line_count - 1 and self._later:
                self._earlier.append(self.text)
                self._put(self._later.pop())
            case _:
                await super()._on_key(event)
                self._dialogue.typing(self.text)
                event.prevent_default()
                return
        self._dialogue.typing(self.text)
        event.stop()
        event.prevent_default()

    def _send(self) -> None:
        if (text := self.text).strip():
            self._dialogue.enter(text)
            self._earlier += [text, *self._later[:0:-1], text] if self._later else [text]
            self._later.clear()
            self._put("")

    def _put(self, text: str) -> None:
        self.text = plain(text)
        self.move_cursor(self.document.end)

    def _complete(self, before: str) -> None:
        row, column = self.cursor_location
        word, options = before.rpartition(" ")[2], self._dialogue.controls.completions(before)
        shared = f"{options[0]} " if len(options) == 1 else commonprefix(options)
        if len(shared) > len(word):
            self.replace(shared, (row, column - len(word)), (row, column), maintain_selection_offset=False)
        elif options:
            self._dialogue.show(Text("  ".join(options[:40]) + " …" * (len(options) > 40), "dim"))


class AgentWindow(App[None]):
    ENABLE_COMMAND_PALETTE = False
    BINDINGS = [
        Binding("pageup", "page(-1)", priority=True),
        Binding("pagedown", "page(1)", priority=True),
        Binding("ctrl+q", "page(0)", priority=True),  # Textual's own would close the window
    ]
    CSS = """
    Static { height: auto; }
    #head { height: 1; background: $panel; }
    RichLog { height: 1fr; background: $background; overflow-x: hidden; scrollbar-size-vertical: 1; }
    #entry { height: auto; border-top: solid $panel; }
    #entry Static { width: 2; color: $accent; }
    #entry Line { height: auto; max-height: 8; width: 1fr; padding: 0; background: $background; }
    #hint { height: 1; color: $text-muted; }
    """

    def __init__(self, dialogue: Dialogue, tmux: Tmux) -> None:
        super().__init__()
        self._dialogue, self._tmux = dialogue, tmux
        self._written: deque[RenderableType] = deque(maxlen=MAX_UNPRINTED)  # to wrap again on a resize
        self._width = 0
        self._head, self._live = Static(id="head"), Static()
        self._lines = RichLog(max_lines=MAX_LOG_LINES, min_width=1, wrap=True, auto_scroll=False)
        self._lines.can_focus = False
        dialogue.controls.keys = KEYS
        dialogue.controls.commands |= {
            "open": Command("AGENT", "Go to an agent's window, opening it if need be", self._open),
            "detach": Command("", "Leave the session running", lambda _: tmux.detach()),
        }

    def compose(self) -> ComposeResult:
        yield self._head
        yield self._lines
        yield self._live
        with Horizontal(id="entry"):
            yield Static("›")
            yield Line(self._dialogue)
        yield Static(
            drawing.line("Ctrl+B M tree · Ctrl+B d detach · Ctrl+C interrupt · :help · :quit"), id="hint"
        )

    def on_mount(self) -> None:
        self._written += self._greeting()
        self.set_interval(FRAME_S, self._draw)

    def action_page(self, pages: int) -> None:
        self._lines.scroll_relative(y=pages * (self._lines.size.height - 1), animate=False)

    def _greeting(self) -> list[Text]:
        state, client = self._dialogue.session.state, self._dialogue.controls.client
        if self._dialogue.agent != ROOT:
            return [Text(one_line(state.agents[self._dialogue.agent].profile.role_prompt, 600), "dim")]
        lines = [
            View().opening(state, client.name),
            "Say what to do. Agents get windows as they are spawned.",
        ]
        with suppress(OSError), open(client.session_dir / LOG_NAME, errors="replace") as log:
            lines += [text for text in log.read(4096).splitlines() if text.startswith("Warning: ")]
        if os.environ.get("CONJURE_COCKPIT_NESTED"):
            lines.append("Inside your own tmux, press Ctrl+B twice, or use F2, :open and :detach.")
        if os.environ.get("CONJURE_COCKPIT_WEB"):
            lines.append(client.url)
        return [Text(plain(text), "dim") for text in lines]

    def _draw(self) -> None:
        dialogue, lines = self._dialogue, self._lines
        if dialogue.mirror.ended:
            return self.exit()
        if (width := lines.size.width - 1) < 1:
            return None
        things, resized = dialogue.refresh(), width != self._width
        if things is None and not resized:
            return None
        self._written += things or []
        # Someone who has scrolled up is left to read, unless there is a question for them.
        follows = resized or lines.is_vertical_scroll_end or bool(things and dialogue.asking)
        if resized:
            self._width = dialogue.controls.width = width
            lines.clear()
        for thing in self._written if resized else things or []:
            lines.write(Group(thing), width=width)
        live = dialogue.live_lines(self.console, width, self.size.height)
        self._live.display = bool(live)
        self._live.update(Group(*live))
        self._head.update(Group(self._heading(width)), layout=False)
        if follows:
            lines.anchor()
        return None

    def _heading(self, width: int) -> Text:
        session, agent = self._dialogue.session, self._dialogue.agent
        right, left = drawing.status_line(session), drawing.line((ROOT, "bold"))
        if agent in session.state.agents:
            row = session.row(agent)
            label = f" {one_line(row['label'], 30)}" if row["label"] else ""
            left = drawing.line((agent + label, "bold"), "  ", (row["status"], STATUS_STYLES[row["status"]]))
            left.append(f"  {one_line(row['model'] or row['engine'], 60)}", "dim")
            right = right if agent == ROOT else Text(session.spend(agent))
        left.truncate(max(1, width - right.cell_len - 1), overflow="ellipsis", pad=True)
        return drawing.line(left, " ", right)

    def _open(self, typed: str) -> None:
        address = self._dialogue.controls.address(typed)
        self._tmux.open(address, self._dialogue.session.profile(address).label, asked=True)
