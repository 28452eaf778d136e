"""Pruning and snapshots on a live runtime: a session of any length behaves like a short one."""

import shutil
import subprocess
import sys

import pytest

from conjure import USER, AgentSpec, BehaviorRegistry, Runtime, agent_map
from conjure.interpreters.records.verify import verify
from conjure.interpreters.store import snapshots
from conjure.interpreters.store.files import FileStore
from conjure.kernel import fold, machine
from conjure.testing.server import ModelServer
from conjure.tools.primitives import list_inbox_impl, peek_impl, send_impl, terminate_impl
from tests.cli.shell import report

WORKERS, ASKS = 600, 100
behaviors = BehaviorRegistry()


@behaviors.register("root")
def root(engine, prompt, mail):
    name, args = mail[0].body
    primitive = {"peek": peek_impl, "send": send_impl, "end": terminate_impl, "list": list_inbox_impl}.get(
        name
    )
    if primitive is None:
        return args
    outcome = primitive(token=engine.token, **args)
    return outcome.get("code") or outcome.get("total") or "ok"


@behaviors.register("worker")
def worker(engine, prompt, mail):
    return 1 / mail[0].body["item"]


@pytest.fixture(autouse=True)
def prunes_early(monkeypatch):
    monkeypatch.setattr(machine, "PRUNE_AFTER", 300)


@pytest.fixture
def long(tmp_path):
    with Runtime(engine_factory=behaviors.factory(), store_dir=tmp_path, durability="os") as rt:
        rt.root(AgentSpec("root"))
        spec = lambda n: AgentSpec("worker", label=f"w{n}")  # noqa: E731
        agent_map(rt, "root", spec, range(WORKERS), max_concurrency=8, on_error="collect")
        for number in range(ASKS):
            rt.ask("root", ["echo", number])
    return rt


def resumed(rt):
    return Runtime.resume(rt.session_dir, engine_factory=behaviors.factory(), durability="os")


@pytest.mark.slow
def test_what_is_finished_leaves_the_live_state_and_can_still_be_read(long):
    assert len(long.live_state.agents) < WORKERS / 2 and len(long.live_state.messages) < WORKERS / 2
    assert len(long.state.agents) == WORKERS + 1 and long.state == Runtime.replay(long.session_dir).state
    assert [mail.body for mail in long.read_inbox(USER)] == list(range(ASKS))
    assert long.read_inbox("w7")[0].body["item"] == 7
    assert long.live_state == fold(long.events()) and verify(long.session_dir).ok


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("send", {"to": "root/2", "body": "late"}, "ended"),
        ("send", {"to": f"root/{WORKERS + 1}", "body": "never born"}, "no_capability"),
        ("send", {"to": "w1", "body": "by its label"}, "ended"),
        ("end", {"address": "root/2"}, "ok"),
        ("peek", {"address": "root/2"}, "ended"),
        ("peek", {"address": f"root/{WORKERS}"}, "ok"),
        ("list", {}, ASKS + 1),
    ],
)
def test_an_agent_that_has_left_the_state_reads_as_ended(long, name, args, expected):
    with resumed(long) as rt:
        assert rt.ask("root", [name, args]) == expected


def test_a_resume_reads_only_what_follows_its_snapshot(long, monkeypatch):
    starts, read = [], FileStore.read
    monkeypatch.setattr(FileStore, "read", lambda store, after=0: starts.append(after) or read(store, after))
    with resumed(long) as rt:
        assert rt.ask("root", ["echo", "again"]) == "again"
    assert starts and min(starts) > long.live_state.seq - 1000


def _each(change):
    return lambda folder: [path.write_bytes(change(path.read_bytes())) for path in folder.iterdir()]


@pytest.mark.slow
@pytest.mark.parametrize(
    "harm",
    [
        lambda folder: None,
        shutil.rmtree,
        lambda folder: max(folder.glob("state-*")).unlink(),
        lambda folder: min(folder.glob("index-*")).unlink(),
        _each(lambda data: data[: len(data) // 2]),
        _each(lambda data: data.replace(b"root", b"toor")),
    ],
)
def test_a_snapshot_is_only_a_cache(long, harm):
    whole = [report(view, long.session_dir, "--until", 10**9) for view in ("tree", "cost")]
    harm(long.session_dir / "snapshots")
    assert [report(view, long.session_dir) for view in ("tree", "cost")] == whole
    with resumed(long) as rt:
        assert rt.ask("root", ["echo", "again"]) == "again" and rt.live_state == fold(rt.events())
    assert snapshots.latest(FileStore(long.session_dir))[0].seq


def test_a_snapshot_from_other_code_is_passed_over(long, monkeypatch):
    assert snapshots.latest(FileStore(long.session_dir))[0].seq
    monkeypatch.setattr(snapshots, "_code_version", lambda: b"other")
    assert not snapshots.latest(FileStore(long.session_dir))[0].seq


@pytest.mark.slow
def test_a_model_is_sent_the_same_with_and_without_pruning(tmp_path, monkeypatch):
    def conversation(prune_after):
        monkeypatch.setattr(machine, "PRUNE_AFTER", prune_after)
        with ModelServer(lambda request: "Noted. " * 60) as server:
            config = {
                "llms": {"default": server.llm(context_window=4000)},
                "root": {"role_prompt": "x", "tools": []},
            }
            with Runtime.from_config(config) as rt:
                for number in range(60):
                    rt.ask("root", f"Fact {number}. " * 10)
        return [request.body["messages"] for request in server.requests], rt.live_state.conversations["root"]

    (pruned, talk), (whole, _) = conversation(1), conversation(10**9)
    assert pruned == whole and talk.dropped


def test_changing_a_body_in_the_state_does_not_change_the_run(tmp_path):
    with Runtime(engine_factory=behaviors.factory(), store_dir=tmp_path) as rt:
        rt.ask(rt.root(AgentSpec("root")), ["echo", {"kept": 1}])
        rt.state.agents["root"].answer["kept"] = 2
        with rt.host.reading() as d:
            assert d.agents["root"].answer == {"kept": 1}


@pytest.mark.slow
def test_the_past_is_read_afresh_after_ctrl_c_in_the_middle_of_it(long, monkeypatch):
    add = machine.Fold.add

    def interrupted(fold, event):
        if event.wire == "terminated":
            monkeypatch.setattr(machine.Fold, "add", add)
            raise KeyboardInterrupt
        add(fold, event)

    monkeypatch.setattr(machine.Fold, "add", interrupted)
    with pytest.raises(KeyboardInterrupt):
        long.read_inbox(USER)
    assert long.state == Runtime.replay(long.session_dir).state


@pytest.mark.slow
def test_a_program_exits_without_shutdown_while_its_agents_are_busy():
    program = """
from conjure import AgentSpec, Runtime, ScriptedEngine
from conjure.tools.primitives import send_impl
again = lambda engine, prompt, mail: send_impl(token=engine.token, to="self", body="again") and None
rt = Runtime(engine_factory=lambda address, spec: ScriptedEngine(again))
rt.send(rt.root(AgentSpec("root")), "go")
raise SystemExit(3)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 3
