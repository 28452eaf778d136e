"""`conjure web` and `conjure quit`, with real daemons."""

import os
import signal
import socket
from contextlib import suppress

import pytest

from conjure import Runtime
from conjure.cli.server.daemon import live_sessions
from conjure.cli.server.serving import serve
from conjure.interpreters.store.locations import is_being_written
from tests.cli.shell import conjure, write_config
from tests.web.sessions import scripted, until


@pytest.fixture
def store(place):
    write_config(llms={"default": {"provider": "offline"}}, root={"role_prompt": "Help."})
    store = place / ".conjure" / "store"
    yield store
    for client in live_sessions(store, replays=True):
        with suppress(ProcessLookupError):
            os.kill(client.pid, signal.SIGKILL)


@pytest.mark.slow
def test_a_daemon_is_started_found_killed_continued_and_stopped(store):
    started = conjure("web", "--detach", "--no-browser", "--session", "one", "--task", "-", input="First.")
    (client,) = live_sessions(store)
    assert started.stdout == conjure("web", "--attach", "--no-browser").stdout == f"{client.url}\n"
    assert "?token=" in client.url
    assert "already running" in conjure("web", "--session", "one", code=2).stderr

    os.kill(client.pid, signal.SIGKILL)
    until(lambda: not client.alive() and not is_being_written(client.session_dir))
    assert (client.session_dir / "control.json").exists()
    assert "Nothing is running" in conjure("web", "--attach", code=1).stderr
    assert "Nothing is running" in conjure("quit", code=1).stderr

    conjure("web", "--detach", "--no-browser", "--session", "one")
    (again,) = live_sessions(store)
    assert again.address.token != client.address.token
    assert again.get("inbox")[0]["body"] == "First."
    assert conjure("quit").stdout == "Stopped one.\n"
    assert live_sessions(store) == []
    assert "Traceback" not in (client.session_dir / "daemon.log").read_text()
    Runtime.resume(client.session_dir).shutdown()


@pytest.mark.slow
def test_an_archive_is_replayed_in_the_background_until_a_signal(store):
    scripted().shutdown()
    conjure("export", "one", "--archive", "-o", "one.tar.gz")
    conjure("web", "--replay", "one.tar.gz", "--detach", "--no-browser")
    (client,) = live_sessions(store, replays=True)
    overview = client.get("overview")
    assert (overview["session"], overview["steerable"], overview["exported"]) == ("one", False, True)
    os.kill(client.pid, signal.SIGTERM)
    until(lambda: not (store / "viewers").exists())


@pytest.mark.slow
def test_a_daemon_that_cannot_start_says_why(store):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = conjure("web", "--detach", "--port", port, code=2)
    assert f"port {port}: it is in use" in result.stderr
    assert result.stdout == "" and not store.exists()


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["--replay", "one", "--task", "x"], "--task cannot be used with --replay"),
        (["--replay", "one", "--attach"], "--replay cannot be used with --attach"),
        (["--replay", "missing"], "no sessions"),
        (["missing.yaml"], "There is no file"),
    ],
)
def test_bad_usage(store, args, said):
    assert said in conjure("web", *args, code=2).stderr


def test_quit_asks_which_when_several_are_running(store):
    with scripted("a") as a, scripted("b") as b, serve(a), serve(b):
        assert "Several are running" in conjure("quit", code=2).stderr
        assert a.host.closed is None and b.host.closed is None
    assert "not running" in conjure("quit", "a", code=1).stderr
