"""The popup: the tree, the inbox of the agent under the cursor, and the cost."""

from contextlib import suppress
from typing import Any

from rich.console import Group
from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.widgets import Static

from conjure.cli.server.client import Client
from conjure.cli.terminal import drawing
from conjure.cli.terminal.mirror import Mirror
from conjure.cli.terminal.tmux import Tmux
from conjure.cli.terminal.tree_view import counted
from conjure.kernel.ids import ROOT
from conjure.projections.text import count, plain
from conjure.support.errors import ConjureError

FRAME_S = 0.3


def run_popup(client: Client, tmux: Tmux) -> None:
    with Mirror(client) as mirror:
        if address := Popup(mirror).run():
            with suppress(ConjureError):  # the session has just stopped
                tmux.open(address, mirror.session.profile(address).label, asked=True)


class Popup(App[str]):
    """It draws only the rows in view, so a large tree costs no more than a small one."""

    ENABLE_COMMAND_PALETTE = False
    CSS = "Screen { overflow: hidden; }"

    def __init__(self, mirror: Mirror) -> None:
        super().__init__()
        self._mirror, self._session, self._seq = mirror, mirror.session, 0
        self._rows: list[dict[str, Any]] = []
        self._chosen, self._top = ROOT, 0
        self._filter, self._costs = "", False
        self._picture = Static()

    def compose(self) -> ComposeResult:
        yield self._picture

    def on_mount(self) -> None:
        self._follow()
        self.set_interval(FRAME_S, self._follow)

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw)

    def on_mouse_scroll_down(self) -> None:
        self._move(3)

    def on_mouse_scroll_up(self) -> None:
        self._move(-3)

    def on_key(self, event: events.Key) -> None:
        page, everything = self.size.height // 2, len(self._rows)
        moves = {
            "up": -1,
            "down": 1,
            "pageup": -page,
            "pagedown": page,
            "home": -everything,
            "end": everything,
        }
        if event.key in ("escape", "ctrl+c", "f2"):
            self.exit()
        elif event.key == "enter" and self._matches():
            self.exit(self._chosen)
        elif event.key == "tab":
            self._costs = not self._costs
        elif event.key == "backspace":
            self._filter = self._filter[:-1]
        elif event.is_printable:
            self._filter = (self._filter + (event.character or ""))[:60]
        self._move(moves.get(event.key, 0))

    def _follow(self) -> None:
        if self._mirror.ended:
            self.exit()
        elif self._session.seq != self._seq:
            self._seq, self._rows = self._session.seq, self._session.rows()
            self._move(0)

    def _matches(self) -> list[dict[str, Any]]:
        if not (wanted := self._filter.casefold()):
            return self._rows
        return [
            row | {"guide": ""}
            for row in self._rows
            if wanted in f"{row['address']} {row['label'] or ''} {row['status']}".casefold()
        ]

    def _index(self, rows: list[dict[str, Any]]) -> int:
        return next((index for index, row in enumerate(rows) if row["address"] == self._chosen), 0)

    def _move(self, step: int) -> None:
        if rows := self._matches():
            self._chosen = rows[max(0, min(len(rows) - 1, self._index(rows) + step))]["address"]
        self._draw()

    def _draw(self) -> None:
        (width, height), session = self.size, self._session
        lines = [drawing.line(drawing.status_line(session), (f": {counted(session.statuses())}", "dim"))]
        if self._costs:
            lines += drawing.cost_lines(session.costs(), max(3, height - 10))
        else:
            lines += self._tree(width, height - 2)
        lines = [*lines, *[Text()] * height][: height - 1]
        find = (f"Find: {plain(self._filter)}", "bold") if self._filter else ("Type to find", "dim")
        keys = f" · ↑↓ Enter opens · Tab {'tree' if self._costs else 'cost'} · Esc closes"
        self._picture.update(Group(*lines, drawing.line(find, (keys, "dim"))))

    def _tree(self, width: int, height: int) -> list[Text]:
        session, rows = self._session, self._matches()
        if not rows:
            return [Text("No agent matches." if self._filter else "No agents yet.", "dim")]
        room, index = max(1, min(len(rows), height * 2 // 3 - 1)), self._index(rows)
        self._top = min(max(self._top, index - room + 1), index, len(rows) - room)
        lines = drawing.agent_lines(rows[self._top : self._top + room], width - 2)
        lines = [drawing.line("▶ " if n + self._top == index else "  ", text) for n, text in enumerate(lines)]
        lines[index - self._top].stylize("on grey23")
        size = count(len(session.state.mailboxes[self._chosen].inbox), "message")
        span = (
            f"Agents {self._top + 1:,}-{self._top + room:,} of {len(rows):,}"
            if room < len(rows)
            else "Agents"
        )
        return [
            _rule(span, width),
            *lines,
            _rule(f"Inbox of {session.name_of(self._chosen)}: {size}", width),
            *drawing.inbox_lines(session, self._chosen, max(1, height - room - 2)),
        ]


def _rule(title: str, width: int) -> Text:
    text = drawing.line(("── ", "dim"), (title, "bold"), " ")
    return text.append("─" * (width - text.cell_len), "dim")
