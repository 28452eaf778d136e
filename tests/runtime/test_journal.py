import os
import signal
import subprocess
import sys
import textwrap

import pytest

from conjure import USER, AgentSpec, ConfigError, ConjureError, JournalError, Runtime, ScriptedEngine
from conjure.interpreters.records.fork import fork
from conjure.interpreters.records.verify import verify
from conjure.support.wording import WORDING
from tests.runtime.support import forge


def echoing(address, spec):
    return ScriptedEngine(lambda engine, prompt, mail: prompt)


@pytest.fixture
def session(tmp_path):
    with Runtime(engine_factory=echoing, store_dir=tmp_path / "store", session_id="s") as rt:
        rt.root(AgentSpec("root"))
        rt.ask("root", "one")
        rt.ask("root", "two" * 30_000)
    return rt.session_dir


def run_python(tmp_path, code):
    setup = f"""
        import os, resource, signal, threading
        from conjure import *
        hang = lambda *_: threading.Event().wait()
        store = {str(tmp_path)!r}
        rt = Runtime(engine_factory=lambda *_: ScriptedEngine(hang), store_dir=store, session_id="s")
        rt.root(AgentSpec("root"))
    """
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(setup) + textwrap.dedent(code)], capture_output=True, text=True
    )


@pytest.mark.slow
def test_acknowledged_sends_survive_sigkill_and_the_cut_turn_is_reported(tmp_path):
    done = run_python(tmp_path, "[rt.send('root', str(n)) for n in range(100)]\nos.kill(os.getpid(), 9)")
    assert done.returncode == -signal.SIGKILL
    with Runtime.resume(tmp_path / "sessions/s", engine_factory=echoing) as rt:
        assert [m.body for m in rt.read_inbox("root")] == [str(n) for n in range(100)]
        rt.wait_quiet()
        cut, *rest = rt.read_inbox(USER)
    assert "interrupted; it may have taken effect" in cut.body["error"]
    assert [m.body for m in rest] == [str(n) for n in range(1, 100)]


@pytest.mark.slow
def test_a_full_disk_stops_the_session_and_loses_nothing_acknowledged(tmp_path):
    done = run_python(
        tmp_path,
        """
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        try:
            for n in range(1000):
                rt.send("root", n)
        except JournalError as error:
            print(n, len(rt.read_inbox("root")), error)
        """,
    )
    acknowledged, in_state, message = done.stdout.split(" ", 2)
    assert "Make room, then resume" in message and acknowledged == in_state
    with Runtime.resume(tmp_path / "sessions/s", engine_factory=echoing) as rt:
        assert [m.body for m in rt.read_inbox("root")] == list(range(int(acknowledged)))
        assert rt.ask("root", "more") == "more"


@pytest.mark.parametrize("cut", [1, 20, 200])
def test_a_torn_tail_is_dropped_whole_with_a_notice(session, cut):
    path = session / "journal.jsonl"
    path.write_bytes(path.read_bytes()[:-cut])
    with Runtime.resume(session, engine_factory=echoing) as rt:
        assert "unfinished write" in rt.notice
        assert [m.kind for m in rt.read_inbox(USER)] == ["reply", "failure"]
        assert rt.ask("root", "three") == "three"
    assert verify(session).ok and Runtime.replay(session).notice is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda lines: [*lines[:3], lines[3].replace(b"one", b"One"), *lines[4:]],
        lambda lines: lines[:3] + lines[4:],
        lambda lines: [*lines[:3], lines[4], lines[3], *lines[5:]],
        lambda lines: [*lines[:3], b"\n", *lines[3:]],
        lambda lines: [*lines[:3], b"x" * 100_000 + b"\n", *lines[3:]],
    ],
)
def test_damage_in_the_middle_names_its_line_and_is_never_cut_off(session, damage):
    path = session / "journal.jsonl"
    path.write_bytes(damaged := b"".join(damage(path.read_bytes().splitlines(keepends=True))))
    for open_it in (Runtime.replay, Runtime.resume, verify):
        with pytest.raises(JournalError, match="line 4: "):
            open_it(session)
    assert path.read_bytes() == damaged
    assert list(Runtime.replay(fork(session, 2)).state.agents) == ["root"]


def test_a_changed_blob_is_damage_too(session):
    for blob in (session / "blobs").iterdir():
        blob.write_bytes(blob.read_bytes().replace(b"two", b"owt"))
    with pytest.raises(JournalError, match=r"line \d+: its content"):
        Runtime.replay(session)


@pytest.mark.parametrize(("field", "value"), [("oneshot", "false"), ("role_prompt", None), ("ts", 1.5)])
def test_decoding_coerces_nothing(session, field, value):
    forge(session, lambda line: line["type"] == "spawned" and line.update({field: value}))
    with pytest.raises(JournalError, match="line 3"):
        Runtime.replay(session)


def test_a_newer_format_is_refused_and_other_rules_are_only_folded(session):
    forge(session, lambda line: line["seq"] or line.update(rules=0))
    report = verify(session)
    assert (report.result, report.ok, report.decisions) == ("not_verified", False, 0)
    assert "rules 0" in report.unchecked[0]
    forge(session, lambda line: line["seq"] or line.update(format=3))
    with pytest.raises(JournalError, match="format 3.*Upgrade"):
        Runtime.replay(session)


def test_one_writer_at_a_time_and_no_session_is_overwritten(session):
    with Runtime.resume(session), pytest.raises(JournalError, match="open in another runtime"):
        Runtime.resume(session)
    for name in ("s", "../s", "latest"):
        with pytest.raises(ConfigError):
            Runtime(store_dir=session.parents[1], session_id=name)
    assert len(Runtime.replay(session).read_inbox(USER)) == 2


def test_the_store_is_private_and_ignores_itself(session):
    store = session.parents[1]
    assert (store / ".gitignore").read_text() == "*\n"
    assert [path.stat().st_mode & 0o077 for path in (store, session, session / "journal.jsonl")] == [0, 0, 0]


@pytest.mark.parametrize(("durability", "syncs"), [("fsync", 1), ("os", 0)])
def test_a_send_is_synced_once_before_it_is_acknowledged_or_acted_on(
    tmp_path, monkeypatch, durability, syncs
):
    calls, real = [], getattr(os, "fdatasync", os.fsync)
    factory = lambda *_: ScriptedEngine(lambda *_: len(calls))  # noqa: E731
    with Runtime(engine_factory=factory, store_dir=tmp_path, durability=durability) as rt:
        rt.root(AgentSpec("root"))
        monkeypatch.setattr(os, "fdatasync", lambda fd: calls.append(real(fd)), raising=False)
        assert rt.ask("root", "go") == syncs
        assert len(calls) == 2 * syncs


def test_better_wording_leaves_an_older_log_verifiable(tmp_path, monkeypatch):
    with Runtime(engine_factory=echoing, store_dir=tmp_path) as rt:
        rt.root(AgentSpec("root"))
        with pytest.raises(ConjureError):
            rt.send("nobody", "x")
    assert verify(rt.session_dir).notes == []
    monkeypatch.setitem(WORDING, "no_capability.no_agent", "Who is {given}?")
    checked = verify(rt.session_dir)
    assert checked.ok and "worded otherwise" in checked.notes[0]
    forge(rt.session_dir, lambda line: line["type"] == "refused" and line.update(code="ended"))
    assert verify(rt.session_dir).result == "diverged"
