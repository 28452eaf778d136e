"""A tmux server of the session's own. It has its own socket and reads none of the user's configuration."""

import hashlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import unicodedata
from contextlib import suppress

from attrs import frozen
from rich.cells import set_cell_size

from conjure.cli.server.client import PATIENCE_S, Client
from conjure.kernel.ids import ROOT
from conjure.support.errors import ConjureError

OLDEST = (3, 2)  # the first with popups
SESSION_VARIABLE = "CONJURE_COCKPIT_SESSION"
TITLE_CELLS = 12

# Paths reach the windows in variables, so that neither tmux nor the shell ever parses one.
_PROGRAM = 'exec "$CONJURE_COCKPIT_PYTHON" -P -m conjure.cli.terminal.windows'
_POPUP = ["display-popup", "-E", "-w", "100%", "-h", "90%", _PROGRAM]
_ENTRY = " #I #W#{@mark} "
_OPTIONS = {
    "assume-paste-time": "0",  # or keys that arrive together, as over a slow link, skip the bindings
    "default-shell": "/bin/sh",
    "default-terminal": "screen-256color",
    "escape-time": "25",
    "mouse": "on",
    "remain-on-exit": "failed",  # so that a window that crashes can be read
    "status-style": "bg=colour236,fg=colour250",
    "status-left": "",
    "status-right": "#{?client_prefix,#[reverse] Ctrl+B ,}",
    "window-status-separator": "",
    "window-status-format": f"#{{?#{{==:#{{@mark}},?}},#[bg=yellow]#[fg=black],}}{_ENTRY}",
    "window-status-current-format": f"#[bg=colour31,fg=colour231,bold]{_ENTRY}",
}


@frozen
class Window:
    id: str
    agent: str
    mark: str
    active: bool
    pinned: bool  # the user asked for it
    dead: bool


class Tmux:
    def __init__(self, client: Client) -> None:
        self._client = client
        # A session that is stopped and continued gets a new server, which the old windows cannot close.
        digest = hashlib.sha256(os.fsencode(f"{client.session_dir.resolve()} {client.address.started}"))
        self._command = ["tmux", "-u", "-f", os.devnull, "-L", f"conjure-{digest.hexdigest()[:12]}"]

    def start(self, *, web: bool) -> None:
        """Does nothing that is already done."""
        if not self.windows():
            width, height = shutil.get_terminal_size()
            self._run(
                *(["set", "-g", option, value] for option, value in _OPTIONS.items()),
                *(["bind", *key, *_POPUP] for key in (["M"], ["m"], ["-n", "F2"])),
                ["new-session", "-d", "-x", str(width), "-y", str(height), "-n", ROOT, f"{_PROGRAM} {ROOT}"],
                ["set", "-w", "@agent", ROOT],
                CONJURE_COCKPIT_WEB="1" * web,
                CONJURE_COCKPIT_NESTED="1" * ("TMUX" in os.environ),
            )
        elif not any(window.agent == ROOT and not window.dead for window in self.windows()):
            self.open(ROOT, None, asked=True)

    def attach(self) -> int:
        """Blocks until the user detaches or the server ends."""
        command = [*self._command, "attach"]
        return subprocess.run(command, env=self._environment(), stdout=subprocess.DEVNULL).returncode

    def windows(self) -> list[Window]:
        fields = "#{window_id},#{@agent},#{@mark},#{window_active},#{@pinned},#{pane_dead}"
        rows = (row.split(",") for row in self._run(["list-windows", "-F", fields], check=False).splitlines())
        return [Window(row[0], row[1], row[2], *(flag == "1" for flag in row[3:])) for row in rows]

    def open(self, agent: str, label: str | None, *, asked: bool) -> None:
        """A window that the user `asked` for comes to the front, and is never closed to make room."""
        found = next((window for window in self.windows() if window.agent == agent), None)
        if found and not found.dead:
            window = found.id
        else:
            create = ["new-window", "-d", "-P", "-F", "#{window_id}", "-n", title(agent, label)]
            window = self._run([*create, f"{_PROGRAM} {shlex.quote(agent)}"]).strip()
            self._run(["set", "-w", "-t", window, "@agent", agent])
            if found:
                self.close(found.id)
        if asked:
            self._run(["set", "-w", "-t", window, "@pinned", "1"], ["select-window", "-t", window])

    def mark(self, window: str, mark: str) -> None:
        self._run(["set", "-w", "-t", window, "@mark", mark], check=False)

    def close(self, window: str) -> None:
        self._run(["kill-window", "-t", window], check=False)

    def detach(self) -> None:
        self._run(["detach-client"], check=False)

    def stop(self) -> None:
        """Ends every window, and removes the socket, which tmux would leave behind."""
        if said := self._run(["display", "-p", "#{pid} #{socket_path}"], check=False):
            server, _, socket = said.removesuffix("\n").partition(" ")
            with suppress(OSError):  # another window was quicker
                os.unlink(socket)  # first, since the caller ends with the server
            with suppress(OSError):
                os.kill(int(server), signal.SIGTERM)

    def _run(self, *commands: list[str], check: bool = True, **variables: str) -> str:
        words = [word for command in commands for word in (";", *command)][1:]
        try:
            done = subprocess.run(
                [*self._command, *words],
                env=self._environment() | variables,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=PATIENCE_S,
            )
        except subprocess.TimeoutExpired:
            raise ConjureError(f"tmux gave no answer in {PATIENCE_S} s.") from None
        if check and (done.returncode or done.stderr):
            raise ConjureError(f"tmux failed: {done.stderr.strip() or f'exit code {done.returncode}'}.")
        return done.stdout

    def _environment(self) -> dict[str, str]:
        # With TMUX set, tmux refuses to be nested. The sizes are those of the terminal outside.
        outer = ("TMUX", "TMUX_PANE", "COLUMNS", "LINES")
        ours = {SESSION_VARIABLE: str(self._client.session_dir), "CONJURE_COCKPIT_PYTHON": sys.executable}
        return {key: value for key, value in os.environ.items() if key not in outer} | ours


def title(agent: str, label: str | None) -> str:
    """tmux runs `#(...)` in a window's name, and a label is a model's text: only plain characters pass."""
    kept = "".join(c if unicodedata.category(c)[0] in "LMN" or c in "./_-" else " " for c in label or "")
    words = " ".join(kept.split()) or agent
    fitted = set_cell_size(words, TITLE_CELLS).rstrip()
    if fitted == words:
        return words
    return (
        f"…{agent[1 - TITLE_CELLS :]}"
        if words == agent
        else f"{set_cell_size(words, TITLE_CELLS - 1).rstrip()}…"
    )


def version() -> tuple[int, ...] | None:
    """None if tmux is not installed. A build that gives no number is taken to be new enough."""
    try:
        said = subprocess.run(["tmux", "-V"], capture_output=True, text=True, timeout=PATIENCE_S).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(r"(\d+)\.(\d+)", said)
    return tuple(map(int, found.groups())) if found else OLDEST
