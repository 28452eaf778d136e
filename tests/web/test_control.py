"""The control API, through its client and a real server."""

import socket
import stat
import threading
from contextlib import suppress
from itertools import islice

import pytest

from conjure import USER, AgentSpec, ConfigError, Delta, RefusedError, Runtime, SessionClosed
from conjure.cli.server.daemon import find, live_sessions
from conjure.cli.server.serving import serve, serve_replay
from conjure.kernel import events as ev
from conjure.kernel.decision import fold
from conjure.testing.server import call, say
from tests.web.sessions import PATIENCE, model_backed, scripted, until


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with scripted(store=tmp_path_factory.mktemp("store")) as rt, serve(rt) as server:
        yield rt, server.client()


def test_a_session_is_found_only_while_it_is_served():
    with scripted() as rt:
        assert find(rt.session_dir) is None
        with serve(rt) as server:
            assert [client.url for client in live_sessions(rt.session_dir.parents[1])] == [server.url]
            assert stat.S_IMODE((rt.session_dir / "control.json").stat().st_mode) == 0o600
            client = find(rt.session_dir)
        assert not (rt.session_dir / "control.json").exists()
        with pytest.raises(SessionClosed, match="conjure resume one"):
            client.send("root", "too late")


def test_a_client_sees_its_own_commands_at_once(shared):
    rt, client = shared
    child = rt.spawn("root", AgentSpec("echo", label="helper"))
    sent = client.send("helper", {"n": 1})
    assert [(row["msg_id"], row["body"]) for row in client.get("inbox", agent=child)] == [(sent, {"n": 1})]
    client.terminate("helper")
    assert {row["address"]: row["status"] for row in client.get("tree")}[child] == "ended"


def test_refusals_arrive_as_the_errors_that_they_were(shared):
    _, client = shared
    with pytest.raises(ConfigError, match="no agent 'nobody'"):
        client.send("nobody", "hello")
    with pytest.raises(RefusedError):
        client.approve("root@9.9.9")
    with pytest.raises(ConfigError, match="verdict must be"):
        client.approve("root@9.9.9", "maybe")
    with pytest.raises(ConfigError, match="whole number"):
        client.get("tree", at="soon")


def test_the_pushed_events_fold_to_the_live_state(shared):
    rt, client = shared
    rt.ask("root", "x" * 300_000, timeout_s=PATIENCE)  # large enough to be kept in a blob
    rt.wait_quiet(timeout_s=PATIENCE)
    assert fold(client.events()) == rt.state
    assert client.events(after=3) == rt.events()[3:]


def test_a_follower_whose_connection_breaks_misses_nothing_and_sees_nothing_twice(shared):
    rt, client = shared
    rt.ask("root", "first", timeout_s=PATIENCE)  # a fresh session has no third event to wait for
    stream = client.follow(after=2)
    seen = [next(stream)]
    for number in range(3):
        with suppress(OSError):  # it is still broken from the round before
            stream._socket.shutdown(socket.SHUT_RDWR)
        rt.ask("root", number, timeout_s=PATIENCE)
        rt.wait_quiet(timeout_s=PATIENCE)
        seen += islice(stream, rt.state.seq - 2 - len(seen))
    stream.close()
    assert seen == rt.events()[2:]


def test_closing_a_stream_frees_the_thread_that_waits_on_it(shared):
    rt, client = shared
    rt.wait_quiet(timeout_s=PATIENCE)
    stream, seen = client.follow(), []
    reader = threading.Thread(target=lambda: [seen.append(item) for item in stream], daemon=True)
    reader.start()
    until(lambda: len(seen) == rt.state.seq)
    stream.close()
    reader.join(PATIENCE)
    assert not reader.is_alive()


def test_quit_frees_the_log_and_ends_every_stream():
    with scripted() as rt:
        with serve(rt) as server:
            stream = server.client().follow()
            first = next(stream)
            server.client().quit()
            assert server.quitting.is_set()
            with Runtime.resume(rt.session_dir):
                pass
        assert [first, *stream][: rt.state.seq] == rt.events()


def test_a_replay_follows_its_session_and_takes_no_commands(place):
    with scripted() as rt, serve_replay(rt.session_dir, place) as server:
        client = server.client()
        rt.ask("root", "hello", timeout_s=PATIENCE)
        assert client.get("inbox", agent=USER)[0]["body"] == "hello"
        with pytest.raises(SessionClosed, match="read-only"):
            client.send("root", "hello")


def test_tokens_come_between_the_start_and_the_end_of_their_call():
    text = "one two three four five six " * 20
    with model_backed([say(text)]) as (_, server):
        stream, order, written = server.client().follow(), [], ""
        next(stream)
        server.client().send("root", "Count.")
        for item in stream:
            if isinstance(item, Delta | ev.CallStarted | ev.CallFinished):
                order.append(type(item))
                written += item.text if isinstance(item, Delta) else ""
            if isinstance(item, ev.TurnEnded):
                stream.close()
    assert list(dict.fromkeys(order)) == [ev.CallStarted, Delta, ev.CallFinished]
    assert (order[-1], written) == (ev.CallFinished, text)


def test_a_latecomer_gets_the_text_so_far_and_can_interrupt():
    with model_backed([say("An answer that never ends. " * 9).stall()]) as (rt, server):
        client = server.client()
        client.send("root", "Go on.")
        so_far = until(lambda: (client.get("draft") or {}).get("text"))
        stream, written = client.follow(), ""
        while len(written) < len(so_far):
            written += item.text if isinstance(item := next(stream), Delta) else ""
        stream.close()
        assert written.startswith(so_far)
        client.interrupt("root")
        assert rt.state.agents["root"].turn is None
        assert client.get("draft") is None


@pytest.mark.slow
def test_a_paused_session_is_topped_up_and_its_request_approved():
    answers = [call("Write", path="note.txt", content="kept\n"), say("Written.")]
    with model_backed(answers, tools=["filesystem"], budget=0.000001) as (rt, server):
        client = server.client()
        client.send("root", "Write a note.")
        assert until(lambda: client.get("overview")["pauses"])[0]["reason"] == "budget"
        client.set_budget(5)
        (asked,) = until(lambda: client.get("overview")["approvals"])
        assert (asked["agent"], asked["tool"], asked["text"].splitlines()[-1]) == ("root", "Write", "+kept")
        client.approve(asked["call"])
        rt.wait_quiet(timeout_s=PATIENCE)
        assert (rt.workspace / "note.txt").read_text() == "kept\n"
        overview = client.get("overview")
        assert (overview["status"], overview["budget"], overview["spent"]) == ("done", 5, rt.total_cost())
