"""`conjure run` with no task. Each tmux server is on a socket in a scratch folder, with a scratch home."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from attrs import evolve

from conjure import AgentSpec
from conjure.cli.server.daemon import live_sessions
from conjure.cli.terminal.tmux import Window, title
from conjure.cli.terminal.windows.keeper import MAX_WINDOWS, REUSE_EVERY_S, Keeper
from conjure.interpreters.records.verify import verify
from tests.cli.shell import conjure
from tests.real import unavailable
from tests.terminal.screen import CONJURE, CTRL_B, CTRL_C, CTRL_D, ENTER, PATIENCE
from tests.terminal.team import LABEL, STORE, notes, said_by_user
from tests.web.sessions import scripted, until

TMUX = shutil.which("tmux")  # found before the tests empty PATH


@pytest.fixture
def sockets(place, monkeypatch):
    """The folder of every tmux server that a test starts. It is short, as a socket's path must be."""
    (programs := place.parent / "home" / "bin").mkdir()
    (programs / "tmux").symlink_to(TMUX or unavailable("tmux"))
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("TMUX_TMPDIR", folder)
        monkeypatch.setenv("LANG", "C.UTF-8")
        yield (sockets := Path(folder) / f"tmux-{os.getuid()}")
        for socket in sockets.glob("*"):
            tmux(socket, "kill-server")
        for client in live_sessions(STORE):
            with suppress(ProcessLookupError):
                os.kill(client.pid, signal.SIGKILL)


def tmux(socket, *args):
    return subprocess.run(
        [TMUX, "-u", "-S", socket, *args], capture_output=True, timeout=PATIENCE
    ).stdout.decode()


def processes(socket):
    """The daemon, the tmux server and its windows."""
    windows = tmux(socket, "list-panes", "-a", "-F", "#{pid} #{pane_pid}").split()
    return {*map(int, windows), *(client.pid for client in live_sessions(STORE))}


def is_running(pid):
    with suppress(OSError):  # a container may have nobody to reap it
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    with suppress(ProcessLookupError):
        return os.kill(pid, 0) is None
    return False


@pytest.mark.real
def test_type_spawn_look_approve_detach_attach_and_quit(model, sockets, terminal):
    screen = terminal(*CONJURE, "run", "--session", "one", "--web")
    (client,) = until(lambda: live_sessions(STORE))
    screen.shows("Say what to do", "budget $10.00", client.url, "0 root")
    screen.press(":stat\t")
    screen.shows("› :status")
    screen.press(CTRL_C, "please\\", ENTER, "delegate", ENTER)
    screen.shows("Allow?", "│ +こんにちは", "0 root?", "1 作家 x?")
    assert said_by_user("one") == ["please\ndelegate"]

    screen.press(CTRL_B, "M")
    screen.shows("Inbox of root", f"root/1 {LABEL}", "asking", "of $10.00")
    screen.press("\t")
    screen.shows("By model", "default/test-model")
    screen.press("\t", "作家")
    screen.shows(f"Inbox of {LABEL}", "Write it.")
    screen.press(ENTER)
    screen.shows(f"root to {LABEL}", "Allow?", without=["Inbox of"])
    screen.enter("y")
    screen.shows("Allowed once.", "Written.")
    assert notes() == ["こんにちは\n"]

    screen.press(CTRL_B, "d")
    screen.shows("conjure run --attach --session one")
    assert screen.exit_code() == 0
    client.send("root", "while away")

    screen = terminal(*CONJURE, "run", "--attach", size=(160, 50))
    screen.shows("Written.")
    screen.press(CTRL_B, "0")
    screen.shows("All finished.", "you › while away", "Answer 3.")
    screen.hang_up()
    screen.exit_code()

    screen = terminal(*CONJURE, "run", "--attach")
    screen.shows("Answer 3.")
    screen.enter("wonder")
    screen.shows("root asks you:", "│ Red or blue.", "Type your answer.", "0 root?")
    screen.enter(":pause")
    screen.enter("blue")
    screen.shows("you › blue", "Go on with :continue")
    screen.enter(":continue")
    screen.shows("Going on.", "ready", without=["Go on with"])
    screen.enter("stall")
    screen.shows("Opening words.", "More")
    screen.press(CTRL_C)
    screen.shows("More follows.", "Interrupted.", "root  interrupted", "Send a message to go on.")
    (socket,) = sockets.iterdir()
    started = processes(socket)
    assert len(started) == 4
    conjure("quit")
    screen.shows("Continue it with: conjure run --session one")
    assert screen.exit_code() == 0
    until(lambda: not any(map(is_running, started)))
    assert not socket.exists()
    assert verify(client.session_dir).ok


@pytest.mark.real
def test_inside_the_users_tmux_and_after_a_crash(model, sockets, terminal):
    Path.home().joinpath(".tmux.conf").write_text("set -g status off\nset -g prefix C-a\nbind M clock-mode\n")
    screen = terminal(
        TMUX, "-u", "new-session", *CONJURE, "run", "--session", "one", ";", "set", "remain-on-exit", "on"
    )
    screen.shows("Inside your own tmux", "0 root")
    theirs = sockets / "default"
    (ours,) = set(sockets.iterdir()) - {theirs}
    screen.enter("delegate")
    screen.shows("Allow?")
    screen.press(CTRL_B, "M")
    screen.shows("Inbox of root")

    started = processes(ours)
    os.kill(live_sessions(STORE)[0].pid, signal.SIGKILL)
    screen.shows("Continue with: conjure run --session one")
    until(lambda: not any(map(is_running, started)))
    assert "clock-mode" in tmux(theirs, "list-keys", "-T", "prefix", "M")
    assert "conjure" not in tmux(theirs, "list-keys").lower()
    assert len(tmux(theirs, "list-windows", "-a").splitlines()) == 1

    screen = terminal(*CONJURE, "run", "--session", "one")
    screen.shows("you › delegate", "Allow?", "1 作家 x")
    screen.enter("y")
    screen.shows("All finished.")
    screen.enter(":quit")
    assert screen.exit_code() == 0
    assert live_sessions(STORE) == []


@pytest.mark.slow
def test_without_tmux_it_says_what_to_install_and_offers_the_repl(model, terminal):
    screen = terminal(*CONJURE, "run")
    screen.shows("apt install tmux", "Use the REPL")
    screen.press(ENTER)
    screen.shows("ready")
    screen.press(CTRL_D)
    assert screen.exit_code() == 0


def test_without_the_extra_or_a_terminal_it_starts_nothing(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "textual", None)
    said = conjure("run", code=2).stderr
    assert all(part in said for part in ("--task", "conjure repl", "'ui' extra. Run: "))
    assert not STORE.exists()


@pytest.mark.parametrize(
    ("args", "code", "said"),
    [
        (["--attach"], 1, "Nothing is running"),
        (["--attach", "--session", "one"], 1, "leave out --attach"),
        (["--attach", "--dry-run"], 2, "--dry-run would change nothing"),
        (["--attach", "--task", "x"], 2, "--attach cannot be used with --task"),
        (["--web", "--task", "x"], 2, "conjure web --task"),
        (["--json"], 2, "--task"),
        (["missing.yaml"], 2, "There is no file"),
    ],
)
def test_bad_usage(args, code, said):
    scripted().shutdown()
    assert said in conjure("run", *args, code=code).stderr


@pytest.mark.parametrize(
    ("agent", "label", "expected"),
    [
        ("root/1", None, "root/1"),
        ("root/1", "#(id);\x1b#{a}", "id a"),
        ("root/1", "#;", "root/1"),
        ("root/1", "日本語のとても長い名前", "日本語のと…"),
        ("root/100/200/300", None, "…100/200/300"),
    ],
)
def test_a_title_is_short_and_means_nothing_to_tmux(agent, label, expected):
    assert title(agent, label) == expected


class Windows:
    """What the keeper sees of tmux."""

    def __init__(self):
        self.open_now = {}

    def windows(self):
        return list(self.open_now.values())

    def open(self, agent, label, *, asked):
        self.open_now[agent] = Window(agent, agent, "", active=False, pinned=asked, dead=False)

    def close(self, window):
        del self.open_now[window]


def test_only_a_few_of_many_agents_get_a_window_and_an_ended_one_makes_room():
    keeper = Keeper(tmux := Windows())
    with scripted() as rt:
        agents = [rt.spawn("root", AgentSpec("echo")) for _ in range(200)]
        while keeper.tend(rt.state, 0):
            pass
        assert list(tmux.open_now) == agents[:MAX_WINDOWS]

        watched, pinned, spare, another = agents[:4]
        tmux.open_now[watched] = evolve(tmux.open_now[watched], active=True)
        tmux.open(pinned, None, asked=True)
        for agent in agents[:4]:
            rt.terminate(agent)
        for _ in range(5):
            keeper.tend(rt.state, 0)
        assert set(tmux.open_now) == set(agents[: MAX_WINDOWS + 2]) - {spare}
        for later in range(1, 5):
            keeper.tend(rt.state, later * REUSE_EVERY_S)
        assert set(tmux.open_now) == set(agents[: MAX_WINDOWS + 3]) - {spare, another}
