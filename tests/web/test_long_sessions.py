"""A session that was pruned opens from its snapshots, and says what its whole history would."""

import shutil
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pytest

from conjure import AgentSpec, ConfigError, ConjureError, Runtime
from conjure.cli.server.client import Client
from conjure.cli.server.serving import serve, serve_replay
from conjure.interpreters.store.files import JOURNAL, SNAPSHOTS, FileStore
from conjure.interpreters.store.reader import JournalReader
from conjure.testing.server import ModelServer, call
from tests.web.sessions import PATIENCE, history_held_up, until

QUICK: list[tuple[str, dict[str, int]]] = [
    ("overview", {"seen": -1}),
    ("overview", {"at": 10**9}),
    ("summary", {}),
    ("tree", {}),
    ("tree", {"brief": 1}),
    ("costs", {}),
    ("manifest", {}),
    ("sessions", {}),
    ("files", {}),
]
WORKERS = 1250


@pytest.fixture(scope="module")
def config() -> Iterator[dict[str, Any]]:
    def respond(request: Any) -> Any:
        return (
            call("Write", path="note.txt", content="kept\n")
            if "Write a note." in str(request.body)
            else "Fine."
        )

    with ModelServer(respond) as model:
        yield {"llms": {"default": model.llm()}, "root": {"role_prompt": "Lead.", "tools": ["filesystem"]}}


@pytest.fixture(scope="module")
def written(tmp_path_factory: pytest.TempPathFactory, config: dict[str, Any]) -> Path:
    """A failure, and ended workers with labels, phases, budgets and charges. Most have left the state."""
    store = tmp_path_factory.mktemp("store")
    with (
        patch("conjure.kernel.machine.PRUNE_AFTER", 4096),
        Runtime.from_config(config, store_dir=store, session_id="long", durability="os") as rt,
    ):
        rt.ask("root", "Hello.", timeout_s=PATIENCE)  # the sender of a mailbox's first message always stays
        foreman = rt.spawn("root", AgentSpec("Work."))  # as does one whose failure a live parent has read
        with pytest.raises(ConjureError):
            rt.ask(
                failed := rt.spawn(
                    foreman, AgentSpec("Work.", output_schema={"type": "integer"}, oneshot=True)
                ),
                "Go.",
                timeout_s=PATIENCE,
            )
        rt.terminate(foreman)
        for n in range(WORKERS):
            spec = AgentSpec(
                "Work.", f"worker-{n}", phase=f"phase {n % 3}", budget=None if n % 100 else 1, oneshot=True
            )
            rt.send(rt.spawn("root", spec), "Go.")
            if n % 50 == 49:
                rt.wait_quiet(timeout_s=PATIENCE)
        assert rt.live_state.seq > 10_000 and not {failed, "root/3"} & set(rt.live_state.agents)
    assert rt.session_dir
    return rt.session_dir


@pytest.fixture
def folder(written: Path, place: Path) -> Path:
    return Path(shutil.copytree(written, place / "store" / "sessions" / "long"))


@pytest.fixture
def lines_read(monkeypatch: pytest.MonkeyPatch) -> list[bytes]:
    lines, read = list[bytes](), FileStore.read

    def counted(store: FileStore, after: int = 0) -> Generator[bytes, None, None]:
        for line in read(store, after):
            lines.append(line)
            yield line

    monkeypatch.setattr(FileStore, "read", counted)
    return lines


def quick_answers(client: Client) -> list[Any]:
    return [client.get(name, **params) for name, params in QUICK]


def replayed(folder: Path, home: Path) -> list[Any]:
    with serve_replay(folder, home) as server:
        return quick_answers(server.client())


@pytest.mark.slow
def test_quick_views_read_little_and_equal_those_of_the_whole_log(
    folder: Path, place: Path, lines_read: list[bytes]
) -> None:
    quick = replayed(folder, place)
    assert len(lines_read) < 300
    assert (quick[2]["agents"], quick[2]["failed"]) == (WORKERS + 3, 1) and quick[2]["cost_usd"] > 0

    min((folder / SNAPSHOTS).glob("index-*")).write_bytes(b"damaged")
    assert replayed(folder, place) == quick
    shutil.rmtree(folder / SNAPSHOTS)
    lines_read.clear()
    assert replayed(folder, place) == quick
    assert len(lines_read) == quick[0]["last"] + 1  # once, and not for an outline and a history each


@pytest.mark.slow
def test_a_live_session_is_followed_and_steered_from_its_snapshot(
    folder: Path, place: Path, config: dict[str, Any], lines_read: list[bytes]
) -> None:
    with (
        Runtime.resume(folder, config=config) as rt,
        serve(rt) as server,
        serve_replay(folder, place) as watcher,
    ):
        client, start = server.client(), watcher.client().get("overview")["last"]
        rt.spawn("root", AgentSpec("Work.", "late"))
        client.send("late", "Go.")
        client.send("root", "Write a note.")
        rt.spawn("root", AgentSpec("Work.", "worker-1"))
        with pytest.raises(ConfigError, match="Several agents are labelled"):  # one has left the state
            client.terminate("worker-1")
        until(lambda: client.get("summary")["status"] == "waiting")
        quick, news = quick_answers(watcher.client()), client.events(after=start)
        assert len(lines_read) < 2000
        assert quick[0]["approvals"][0]["tool"] == "Write"
        assert news == rt.events()[start:]

        shutil.rmtree(folder / SNAPSHOTS)
        (home := place / "again").mkdir()
        assert replayed(folder, home) == quick


@pytest.mark.slow
def test_an_earlier_event_comes_from_the_history(folder: Path, place: Path) -> None:
    with serve_replay(folder, place) as server:
        overview = server.client().get("overview", at=100, seen=-1)
        assert overview["at"] == 100 < overview["last"]
        assert len(overview["tree"]) == len(JournalReader(folder).fold(until=100).view.agents)
        assert server.client().get("overview", at=100, seen=100)["tree"] is None


@pytest.mark.slow
def test_reading_the_history_holds_up_nothing_else(folder: Path, config: dict[str, Any]) -> None:
    waiting = 45  # more than the server has threads
    with (
        Runtime.resume(folder, config=config) as rt,
        serve(rt) as server,
        ThreadPoolExecutor(waiting) as pool,
    ):
        client = server.client()
        with history_held_up() as begun:
            slow = [pool.submit(client.get, "chat", agent="worker-5") for _ in range(waiting)]
            assert begun.wait(PATIENCE)
            last = client.get("overview")["last"]
            client.set_budget(70)
            assert quick_answers(client)[0]["budget"] == 70
            assert [event.wire for event in client.events(after=last + 1)] == ["budget_set"]
            assert not any(answer.done() for answer in slow)
        assert {answer.result()["entries"][1]["body"] for answer in slow} == {"Fine."}


def test_damage_before_a_snapshot_shows_once_the_history_is_read(folder: Path, place: Path) -> None:
    (folder / JOURNAL).write_bytes((folder / JOURNAL).read_bytes().replace(b"worker-9", b"worker-X", 1))
    with serve_replay(folder, place) as server:
        server.client().get("track")
        overview = server.client().get("overview")
        assert "does not match its hash" in overview["notice"] and overview["last"] < 1000
