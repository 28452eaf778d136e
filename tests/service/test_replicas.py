"""Two replicas on a real PostgreSQL. They share a process here, and nothing but the database."""

import asyncio
import random
import shutil
import subprocess
import threading

import pytest

from conjure import ConfigError, ConjureError, File, JournalError, Runtime, WaitTimeout
from conjure.interpreters.session.subscriptions import Delta
from conjure.interpreters.store import locations
from conjure.interpreters.store.postgres.url import parse
from conjure.kernel import events as ev
from conjure.testing import assert_replays
from conjure.testing.server import say
from tests.inputs.samples import picture
from tests.postgres import PASSWORD, query
from tests.service import desk
from tests.service.desk import events_of, folder_of, in_a_loop, is_open, noted, status_of, until, use
from tests.service.relay import Relay
from tests.service.test_sessions import Order, ask

pytestmark = pytest.mark.real


@pytest.fixture
def store(database):
    return database


@pytest.fixture
def relay(store):
    with Relay(store) as made:
        yield made


def owns(sessions, name):
    return bool((session := sessions._upkeep.sessions.get(name)) and session.here and session.here.is_open)


def requests_in(store, name):
    return [event.body for event in events_of(store, name, ev.Sent) if event.from_ == "@user"]


@in_a_loop
async def test_a_message_an_attachment_and_an_approval_reach_the_owner_from_another_replica(
    service, store, model, ledger, monkeypatch
):
    monkeypatch.setenv("SHOP_KEY", key := "sk-made-up-0123456789abcdef")
    config = desk.config_for(model.llm(vision=True))
    async with service(config) as owner, service(config) as other:
        await ask(owner, "a", "hello")
        async with other.open("a") as rt:
            assert await rt.ask("root", f"mine is {key}") == "echo mine is [secret:SHOP_KEY]"
            await rt.ask("root", [File(data=picture(), media_type="image/png"), "look"])
            assert len(model.requests[-1].files) == 1
            asking = asyncio.create_task(rt.ask("root", use("desk__refund", job="1")))
            [approval] = await until(rt.approvals)
            assert rt.status()[0] == "waiting" and "refund" in rt.preview(approval).text
            await rt.approve(approval)
            assert rt.approvals() == [] and await asking == "desk__refund: refunded 1"
            with pytest.raises(ConjureError, match="nobody"):
                await rt.send("nobody", "hello")
            with pytest.raises(WaitTimeout):
                await rt.ask("root", use("desk__charge", job="2", takes_s=600), timeout_s=0.2)
            with pytest.raises(ConjureError, match="rt.files"):
                print(rt.workspace)
        assert owns(owner, "a") and not owns(other, "a")
    assert not any(key.encode() in row[0] for row in query(store, "SELECT command FROM conjure_commands"))
    assert_replays(folder_of(store, "a"))


@in_a_loop
async def test_replicas_that_race_to_make_a_session_make_one(service, store):
    async with service() as one, service() as two:
        asked = [
            ask(sessions, f"s{n}", f"{n}-{k}") for n in range(8) for k, sessions in enumerate((one, two))
        ]
        assert await asyncio.gather(*asked) == [f"echo {n}-{k}" for n in range(8) for k in range(2)]
    assert all(len(events_of(store, f"s{n}", ev.SessionStarted)) == 1 for n in range(8))


@in_a_loop
async def test_another_replica_streams_the_events_and_the_text(service, model):
    gate = threading.Event()
    async with service() as owner, service() as other:
        await ask(owner, "a", "hello")
        model.respond = lambda request: say("ha ha ha " + "é" * 5000).after(gate)
        async with other.open("a") as rt:
            start, items = rt.live_state.seq, []
            await rt.send("root", "laugh")
            async for item in rt.stream(after=start):
                items.append(item)
                if isinstance(item, ev.CallStarted):
                    await until(lambda: owner._upkeep.sessions["a"].streamed_until)
                    gate.set()
                if isinstance(item, ev.CallFinished):
                    break
    assert "".join(item.text for item in items if isinstance(item, Delta)) == "ha ha ha " + "é" * 5000
    numbers = [item.seq for item in items if not isinstance(item, Delta)]
    assert numbers == list(range(start, start + len(numbers)))


@in_a_loop
async def test_a_replica_that_is_cut_off_is_taken_over_and_then_writes_nothing(
    service, store, relay, ledger, model
):
    async with service(store=relay.url, lease_s=2) as first, service(lease_s=2) as second:
        await ask(first, "a", use("Bash", command="mkdir src; echo kept > src/a.txt; chmod 755 src/a.txt"))
        await ask(first, "a", use("Bash", command="echo 'big' > .gitignore; git init -q .; echo lost > big"))
        asking = asyncio.create_task(ask(first, "a", use("desk__charge", job="1", takes_s=600)))
        await until(lambda: noted(ledger))
        relay.cut()
        await until(lambda: owns(second, "a") and status_of(store, "a") == "done")
        async with second.open("a") as rt:
            restored = rt.workspace / "src/a.txt"
            assert (restored.read_text(), restored.stat().st_mode & 0o777) == ("kept\n", 0o755)
        head = events_of(store, "a")
        relay.is_cut = False
        assert "may have taken effect" in await asking
        assert events_of(store, "a") == head and not owns(first, "a")
        assert await ask(first, "a", "again") == "echo again" and owns(second, "a")
    assert noted(ledger) == ["charge a 1"]
    [warning] = [event.data for event in events_of(store, "a", ev.Noted) if event.kind == "warning"]
    assert warning == "The workspace was made again from its record, which lacks .git, big."
    assert_replays(folder_of(store, "a"))


@in_a_loop
async def test_a_stale_owner_starts_no_effect_that_it_had_logged_already(
    service, store, relay, ledger, model
):
    async with service(store=relay.url, lease_s=2) as first, service(lease_s=2) as second:
        async with first.open("a") as rt:
            await rt.ask("root", use("desk__charge", job="0"))  # which records the files
            places, host = rt.host.executor._tools._places, rt.host
            for _ in range(taken := places._value):  # as if that many calls were running
                await places.acquire()
            await rt.send("root", use("desk__charge", job="1"))
            await until(lambda: events_of(store, "a", ev.ToolStarted)[1:])
            await host.durable()  # so only the end of its lease can hold the tool back
        relay.cut()
        await until(lambda: owns(second, "a") and status_of(store, "a") == "done")
        for _ in range(taken):
            places.release()
        await until(lambda: host._syncer._under_way or noted(ledger)[1:])
        relay.is_cut = False
        await until(lambda: host.closed)
    assert noted(ledger) == ["charge a 0"] and host.closed.code == "taken_over"


@in_a_loop
async def test_a_replica_that_loses_a_session_while_it_opens_it_passes_the_request_on(service, store, relay):
    async with service(store=relay.url, lease_s=2) as first, service(lease_s=2) as second:
        await ask(second, "a", "hello")
        async with second.open("a") as rt:
            rt._session.put_away()
        await until(lambda: not is_open(store, "a"))
        relay.cuts_at = b"FROM conjure_lines"
        asking = asyncio.create_task(ask(first, "a", "anyone"))
        await until(lambda: relay.is_cut and owns(second, "a"))
        relay.is_cut = False
        assert await asking == "echo anyone" and owns(second, "a")


@in_a_loop
async def test_a_commit_whose_reply_is_lost_counts_once(service, store, relay):
    async with service(store=relay.url) as first, service() as second:
        await ask(first, "a", "hello")
        await ask(second, "b", "hello")
        for name in "ab":  # as the owner, and by way of the owner
            relay.loses_reply_to = b"only once"
            assert await ask(first, name, "only once") == "echo only once"
            assert relay.loses_reply_to is None and requests_in(store, name) == ["hello", "only once"]
            assert_replays(folder_of(store, name))


@in_a_loop
async def test_a_command_that_waits_for_an_owner_who_dies_is_carried_out_by_the_next(service, store, relay):
    async with service(store=relay.url, lease_s=2) as first, service(lease_s=2) as second:
        await ask(first, "a", "hello")
        relay.cut()
        assert await ask(second, "a", "anyone") == "echo anyone"
        relay.is_cut = False
    assert requests_in(store, "a") == ["hello", "anyone"]


@in_a_loop
async def test_while_the_database_is_away_nothing_is_acknowledged_and_nothing_is_lost(
    service, store, postgres, model
):
    gate = threading.Event()
    async with service(lease_s=3, patience_s=4) as first, service(lease_s=3) as second:
        await ask(second, "b", "hello")
        model.respond = lambda request: say("paid for").after(gate)
        async with first.open("a") as rt:
            asking = asyncio.create_task(rt.ask("root", "think"))
            await until(lambda: model.in_flight)
            with postgres.away():
                gate.set()
                await until(lambda: first._replica.is_away)
                with pytest.raises(JournalError, match="database is away .*Nothing was done") as refusal:
                    await rt.send("root", "refused")
                assert refusal.value.code == "unavailable" and not asking.done()
            assert await asking == "paid for"
        assert owns(first, "a") and owns(second, "b")
    assert requests_in(store, "a") == ["think"] and len(model.requests) == 2
    assert not events_of(store, "a", ev.Resumed)


@in_a_loop
async def test_a_service_can_close_while_the_database_is_away(service, store, postgres):
    await (sessions := service(lease_s=2)).start()
    await ask(sessions, "a", "hello")
    with postgres.away():
        await sessions.close()
    async with service() as sessions:
        assert await ask(sessions, "a", "again") == "echo again"


@in_a_loop
async def test_a_function_or_the_files_bring_a_session_to_the_replica_that_needs_it(service, store, model):
    async with service() as first, service() as second:
        async with first.open("a") as rt, rt.files() as folder:
            (folder / "large.bin").write_bytes(large := random.Random(0).randbytes(9 << 19))
        async with second.open("a") as rt:
            await rt.start(desk.confirm, Order(1))
            [question] = await until(rt.questions)
            assert owns(first, "a")
            running = asyncio.create_task(rt.run(desk.confirm, Order(1)))
            await until(lambda: owns(second, "a"))
            async with first.open("a") as elsewhere:
                await elsewhere.answer(question, "yes")
            assert await running == (Order(1), "yes", "echo thanks")
            assert (rt.workspace / "large.bin").read_bytes() == large


@in_a_loop
async def test_what_the_record_leaves_out_is_still_there_when_a_session_comes_back(service, store):
    async with service(idle_s=0) as sessions:
        await ask(sessions, "a", use("Bash", command="mkdir node_modules; echo here > node_modules/a"))
        await ask(sessions, "empty", "hello")
        await until(lambda: not is_open(store, "a") and not is_open(store, "empty"))
        assert [path.name for path in (sessions._root / "sessions").iterdir()] == ["a"]
        assert "here" in await ask(sessions, "a", use("Bash", command="cat node_modules/a"))


@in_a_loop
async def test_what_the_record_leaves_out_waits_on_its_replica_while_the_session_is_elsewhere(
    service, caplog
):
    files = {
        ".gitignore": "*.db",
        "a.txt": "old",
        "x.db": "kept",
        "gone/y.db": "",
        "b.txt": "",
        "cert.pem": "kept",
    }
    async with service() as first, service() as second:
        with pytest.raises(ConjureError, match=r"only this replica has them: cert.pem") as refusal:
            async with first.open("a") as rt, rt.files() as folder:
                subprocess.run(["git", "init", "-q", folder], check=True)
                (folder / "gone").mkdir()
                (folder / "gone/z.txt").touch()
                for name, text in files.items():
                    (folder / name).write_text(text)
        assert refusal.value.code == "unrecorded"
        async with second.open("a") as rt, rt.files() as folder:
            assert "x.db" in caplog.records[-1].getMessage() and not (folder / "x.db").exists()
            (folder / "a.txt").write_text("new")
            (folder / "b.txt").unlink()
            shutil.rmtree(folder / "gone")
        async with first.open("a") as rt, rt.files() as folder:
            found = {path.name: path.is_dir() or path.read_text() for path in folder.iterdir()}
    assert found == {".git": True, ".gitignore": "*.db", "a.txt": "new", "x.db": "kept", "cert.pem": "kept"}


@in_a_loop
async def test_each_schema_is_a_store_of_its_own_and_a_read_only_one_says_so(service, store):
    query(store, "CREATE SCHEMA app")
    async with service() as public, service(store=f"{store}?options=-csearch_path%3Dapp,public") as own:
        await ask(public, "a", "hello")
        assert await own.names() == []
    async with service(
        store=f"{store}?options=-cdefault_transaction_read_only%3Don", patience_s=3
    ) as standby:
        with pytest.raises(JournalError, match="read-only transaction"):
            await ask(standby, "a", "hello")


@in_a_loop
async def test_deleting_leaves_no_row_and_no_file_on_any_replica(service, store):
    async with service() as owner, service() as other:
        await ask(owner, "a", use("Write", path="a.txt", content="x" * 100_000))
        await ask(other, "a", "hello")
        async with owner.open("a") as rt:
            await other.delete("a")
            await until(lambda: not owns(owner, "a"))
            with pytest.raises(ConfigError, match="no session a"):
                await rt.send("root", "hello")
        await until(lambda: not rt.session_dir.exists())
    for table in ("sessions", "lines", "parts", "commands"):
        assert query(store, f"SELECT count(*) FROM conjure_{table}") == [(0,)]


@in_a_loop
async def test_the_stores_password_reaches_no_model_and_no_log(service, store, model):
    async with service() as sessions:
        assert PASSWORD not in await ask(sessions, "a", f"it is {PASSWORD}") + repr(sessions)
    dump = query(store, "SELECT line FROM conjure_lines UNION SELECT manifest::bytea FROM conjure_sessions")
    assert not any(PASSWORD.encode() in row[0] for row in dump)


def test_a_plain_runtime_takes_a_database_and_keeps_others_out(store, model):
    config = desk.config_for(model.llm(), toolkits=[], permissions={})
    with Runtime.open("a", config, store=store) as rt:
        assert rt.ask("root", "hello") == "echo hello"
        with pytest.raises(JournalError, match="open in another process"):
            Runtime.open("a", config, store=store)
    with Runtime.open("a", config, store=store, durability="os") as rt:
        assert rt.ask("root", "again") == "echo again" and requests_in(store, "a") == ["hello", "again"]


def test_a_store_whose_lease_has_passed_to_another_cannot_append(store, relay):
    roots = [locations.connect(parse(url), lease_s=0.5) for url in (relay.url, store)]
    stale, heir = (locations.store_at(root / "sessions/a") for root in roots)
    stale.own()
    stale.append(0, [b"first\n"])
    stale.sync()
    relay.cut()
    stale.append(1, [b"stale\n"])
    asyncio.run(until(lambda: not heir.is_being_written()))
    heir.own()
    assert not stale.is_owned
    relay.is_cut = False
    with pytest.raises(JournalError, match="taken over"):
        stale.sync()
    assert list(heir.read()) == [b"first\n"]
    for root in roots:
        locations.disconnect(root)
