"""What needs a process of its own: a terminal, and signals."""

import os
import select
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from conjure.testing.server import ModelServer, call, hang
from tests.cli.shell import conjure, report, write_config

PROMPT = b"Allow? y = once"
# A test run that was started in the background ignores SIGINT, and so would its children.
MAIN = (
    "import signal; signal.signal(2, signal.default_int_handler); "
    "from conjure.cli.commands.main import main; main()"
)


@contextmanager
def running(*args, **streams):
    with subprocess.Popen([sys.executable, "-c", MAIN, "run", *args], **streams) as child:
        try:
            yield child
        finally:
            child.kill()


def read_until(terminal, wanted):
    seen, deadline = b"", time.monotonic() + 120
    while wanted not in seen:
        assert select.select([terminal], [], [], max(0, deadline - time.monotonic()))[0], seen
        seen += os.read(terminal, 1)
    return seen


@pytest.mark.slow
def test_sigterm_stops_cleanly_and_a_resume_repeats_nothing_that_finished():
    answers = [call("Call", body="go", spec={"role_prompt": "worker"}), hang(), "did it", "all done"]
    with ModelServer(answers) as server:
        write_config(llms={"default": server.llm()}, root={"role_prompt": "boss"})
        with running(
            "--task", "x", "--session", "one", stdin=subprocess.DEVNULL, stderr=subprocess.PIPE
        ) as child:
            read_until(child.stderr.fileno(), b"Session one")
            server.wait_for(lambda: len(server.requests) == 2)
            assert report("replay", "one")["status"] == "running"
            conjure("resume", "one", code=1)
            child.send_signal(signal.SIGTERM)
            said = child.communicate(timeout=120)[1]
        assert child.returncode == 130
        assert said.endswith(b"Continue with: conjure resume one\n")
        assert report("replay", "one")["status"] == "interrupted"
        assert conjure("resume", "one").stdout == "all done\n"
        assert len(server.requests) == 4
    conjure("replay", "one", "--verify")


@pytest.mark.slow
def test_a_terminal_asks_and_takes_an_answer_from_there_or_from_elsewhere(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    answers = [call("Write", path=f"{n}.txt", content=f"text {n}\x1b[2J\n") for n in range(4)]
    with ModelServer(answers) as server:
        write_config(
            llms={"default": server.llm()}, root={"role_prompt": "x", "tools": ["Write"], "sandbox_dir": "w"}
        )
        terminal, tty = os.openpty()
        with (
            open(terminal, "wb", 0) as keyboard,
            open(tty),
            running("-t", "x", stdin=tty, stderr=tty) as child,
        ):
            assert b"+text 0\\x1b[2J" in read_until(terminal, PROMPT)
            keyboard.write(b"a different one\n")
            assert b"text 1" not in read_until(terminal, PROMPT)
            keyboard.write(b"y\n")
            assert b"+text 1" in read_until(terminal, PROMPT)
            keyboard.write(b"n too long\n")
            assert b"+text 2" in read_until(terminal, PROMPT)
            assert report("approve", "latest")["live"]
            assert b"+text 3" in read_until(terminal, PROMPT)
            child.send_signal(signal.SIGINT)
            assert b"asking" in read_until(terminal, b"conjure resume")
            assert child.wait(120) == 130
        assert "too long" in server.requests[2].results[0].text
    assert sorted(path.name for path in Path("w").iterdir()) == ["0.txt", "2.txt"]
