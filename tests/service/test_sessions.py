"""One process with many sessions, on either store."""

import asyncio
import os
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import uvloop

from conjure import (
    AgentSpec,
    BehaviorRegistry,
    ConfigError,
    JournalError,
    Paused,
    SessionClosed,
    WaitTimeout,
    durable,
)
from conjure.aio import Sessions, agent_map
from conjure.interpreters.session.subscriptions import Delta
from conjure.kernel import events as ev
from conjure.testing import assert_replays
from conjure.testing.server import say
from tests.cli.shell import report
from tests.service import desk
from tests.service.desk import events_of, folder_of, in_a_loop, is_open, noted, status_of, until, use


@dataclass
class Order:
    number: int


async def ask(sessions, name, text):
    async with sessions.open(name) as rt:
        return await rt.ask("root", text)


@in_a_loop
async def test_each_name_has_its_own_conversation_which_outlasts_the_service(service, store, model):
    async with service() as sessions:
        assert await asyncio.gather(*(ask(sessions, name, name) for name in "ab")) == ["echo a", "echo b"]
    async with service() as sessions:
        assert await ask(sessions, "a", "again") == "echo again"
        assert await sessions.names() == ["a", "b"]
    assert [m.text.rpartition("\n")[2] for m in model.requests[-1].messages] == ["a", "echo a", "again"]
    assert_replays(folder_of(store, "a"))


@pytest.mark.slow
@in_a_loop
async def test_an_idle_session_is_put_away_and_a_look_at_it_logs_nothing(service, store):
    async with service(idle_s=0) as sessions:
        await ask(sessions, "a", "hello")
        await until(lambda: not is_open(store, "a"))
        before = events_of(store, "a")
        for _ in range(3):
            async with sessions.open("a") as rt:
                assert rt.status() == ("done", None) and rt.events() == before
            await until(lambda: not is_open(store, "a"))
        await until(lambda: not sessions._upkeep.sessions)
    assert events_of(store, "a") == before


@pytest.mark.slow
@in_a_loop
async def test_more_sessions_than_may_be_open_share_threads_descriptors_and_the_endpoints_limit(
    service, model
):
    gate, process = threading.Event(), psutil.Process()
    model.respond = lambda request: say("ok").after(gate)
    async with service(desk.config_for(model.llm(max_concurrency=3)), max_open=20) as sessions:
        before = process.num_fds()
        asking = asyncio.gather(*(ask(sessions, f"s{n}", "hello") for n in range(60)))
        await until(lambda: model.in_flight == 3 and sessions._replica.queued == 40)
        assert process.num_fds() - before < 20 + 30
        assert not [one for one in threading.enumerate() if one.name in ("conjure-loop", "conjure-flush")]
        gate.set()
        assert await asking == ["ok"] * 60
    assert model.peak_in_flight == 3


@pytest.mark.slow
@in_a_loop
async def test_with_no_room_an_open_fails_and_says_why(service):
    async with service(max_open=1, patience_s=3) as sessions, sessions.open("a") as rt:
        await rt.send("root", use("desk__charge", job="1", takes_s=600))
        with pytest.raises(JournalError, match="Nothing was done.*max_open") as refusal:
            await ask(sessions, "b", "hello")
        assert refusal.value.code == "no_room"


@in_a_loop
async def test_work_that_a_restart_cut_off_goes_on_unasked(service, store, model, ledger):
    async with service() as sessions, sessions.open("a") as rt:
        await rt.send("root", use("desk__charge", job="1", takes_s=600))
        await until(lambda: noted(ledger))
    assert status_of(store, "a") == "running"
    async with service():
        await until(lambda: status_of(store, "a") == "done")
    assert noted(ledger) == ["charge a 1"] and "may have taken effect" in model.requests[-1].results[0].text
    assert_replays(folder_of(store, "a"))


@pytest.mark.slow
@in_a_loop
async def test_closing_lets_work_in_flight_finish(service, store, ledger):
    async with service(drain_s=60) as sessions, sessions.open("a") as rt:
        await rt.send("root", use("desk__charge", job="1", takes_s=0.3))
    assert events_of(store, "a", ev.Sent)[-1].body == "desk__charge: charged 1"


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [False, True])
@in_a_loop
async def test_a_session_is_put_away_until_its_timer_is_due(service, store, restarts):
    async with service(idle_s=0) as sessions:
        async with sessions.open("a") as rt:
            await rt.send("root", use("WaitFor", timeout_s=3))
        await until(lambda: not is_open(store, "a"))
        assert report("sessions", "--store", store)[0]["status"] == "running"
        if restarts:
            await sessions.close()
            await sessions.start()
        await until(lambda: status_of(store, "a") == "done")
    [timer], ended = events_of(store, "a", ev.TimerSet), events_of(store, "a", ev.WaitEnded)[0]
    assert ended.ts >= timer.deadline and not events_of(store, "a", ev.Resumed)


@pytest.mark.slow
@in_a_loop
async def test_a_durable_function_sleeps_across_a_restart_and_ends_by_itself(service, store, ledger):
    async with service(idle_s=0) as sessions:
        async with sessions.open("a") as rt:
            await rt.start(desk.remind, "x", after_s=3)
            await rt.start(desk.remind, "x", after_s=3)
            assert rt.status()[0] == "running"
        await until(lambda: not is_open(store, "a"))
    assert noted(ledger) == ["promise a x"]
    assert report("sessions", "--store", store)[0]["status"] == "running"
    async with service() as sessions:
        await until(lambda: events_of(store, "a", ev.ProgramEnded))
        async with sessions.open("a") as rt:
            assert await rt.run(desk.remind, "x", after_s=3) == "x"
    assert noted(ledger) == ["promise a x", "reminder a x"]
    assert_replays(folder_of(store, "a"))


@pytest.mark.parametrize("store", ["files"], indirect=True)
@in_a_loop
async def test_a_functions_finished_calls_stand_when_the_process_gains_its_first_secret(
    service, model, ledger, monkeypatch
):
    for name in set(os.environ) - {"HOME", "PATH", "PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    for _ in range(2):
        async with service() as sessions, sessions.open("a") as rt:
            assert await rt.run(desk.remind, "x", after_s=0) == "x"
        monkeypatch.setenv("SHOP_KEY", "sk-made-up-0123456789abcdef")
    assert noted(ledger) == ["promise a x", "reminder a x"]


@pytest.mark.slow
@in_a_loop
async def test_a_functions_question_waits_while_it_is_put_away(service, store, model):
    async with service({"llms": {"default": model.llm()}}, idle_s=0) as sessions:
        async with sessions.open("a") as rt:
            await rt.start(desk.confirm, Order(7))
            assert await rt.wait_settled() == "waiting"
        await until(lambda: not is_open(store, "a"))
        async with sessions.open("a") as rt:
            await rt.answer(rt.questions()[0], "yes")
            assert await rt.wait_settled() == "done"
            assert await rt.run(desk.confirm, Order(7)) == (Order(7), "yes", "echo thanks")
    assert len(model.requests) == 1


@pytest.mark.slow
@pytest.mark.parametrize("loop", [asyncio, uvloop], ids=lambda loop: loop.__name__)
def test_a_functions_own_timeout_keeps_its_session_open_until_it_fires(service, store, loop):
    async def main():
        async with service(idle_s=0) as sessions:
            async with sessions.open("a") as rt:
                await rt.start(desk.impatient)
            return await until(lambda: not is_open(store, "a") and events_of(store, "a"))

    assert [event.body for event in loop.run(main()) if isinstance(event, ev.Sent)] == ["Sure?", "too late"]


@in_a_loop
async def test_a_function_that_lets_a_cancellation_escape_has_failed_and_is_not_run_again(service, ledger):
    async with service() as sessions, sessions.open("a") as rt:
        with pytest.raises(TypeError, match="after_s"):
            await rt.start(desk.remind, "x")
        await rt.start(desk.careless)
        assert await rt.wait_settled() == "failed" and "CancelledError" in rt.status()[1]
    assert noted(ledger) == ["entered"]


@in_a_loop
async def test_a_copy_waits_for_files_that_are_being_written(service, tmp_path):
    async with service() as sessions, sessions.open("a") as rt:
        async with rt.files() as folder:
            (folder / "a.txt").write_text("half")
            copying = asyncio.create_task(sessions.copy("a", tmp_path / "other"))
            await until(lambda: rt._session.pins == 2 or copying.done())
            (folder / "a.txt").write_text("whole")
        await copying
    assert (tmp_path / "other/sessions/a/workspaces/root/a.txt").read_text() == "whole"


@pytest.mark.slow
@in_a_loop
async def test_what_is_written_for_a_deleted_session_does_not_reach_the_next_of_its_name(service):
    async with service() as sessions, sessions.open("a") as rt:
        with pytest.raises(ConfigError, match="no session a"):
            async with rt.files() as folder:
                await sessions.delete("a")
                reading = asyncio.create_task(ask(sessions, "a", use("Read", path="old.txt")))
                await asyncio.wait([reading], timeout=0.5)
                folder.mkdir(parents=True, exist_ok=True)
                (folder / "old.txt").write_text("private")
        assert "private" not in await reading


@in_a_loop
async def test_a_function_that_could_not_be_found_again_runs_but_is_not_left_to_the_service(service):
    @durable
    async def local(ctx):
        return await ctx.agent("hello")

    async with service() as sessions, sessions.open("a") as rt:
        assert await rt.run(local) == "echo hello"
        with pytest.raises(ConfigError, match="top of a module"):
            await rt.start(local)


@pytest.mark.slow
@in_a_loop
async def test_an_ask_outlasts_its_session_being_put_away_for_an_approval(service, store, ledger):
    async with service(max_open=1) as sessions:
        asking = asyncio.create_task(ask(sessions, "a", use("desk__refund", job="1")))
        await until(lambda: status_of(store, "a") == "waiting")
        assert await ask(sessions, "b", "hello") == "echo hello" and not is_open(store, "a")
        async with sessions.open("a") as rt:
            await rt.approve(rt.approvals()[0])
        assert await asking == "desk__refund: refunded 1"
    assert noted(ledger) == ["refund a 1"]


@in_a_loop
async def test_waking_lifts_no_pause_and_takes_back_no_top_up(service, store, model, ledger):
    config = desk.config_for(model.llm(), budget=1)
    async with service(config) as sessions, sessions.open("a") as rt:
        await rt.set_budget(7)
        await rt.send("root", use("desk__charge", job="1", takes_s=600))
        await until(lambda: noted(ledger))
        await rt.pause()
        await rt.start(desk.remind, "x", after_s=600)
    async with service(config) as sessions, sessions.open("a") as rt:
        assert await rt.wait_settled() == "paused" and len(model.requests) == 1
        assert rt.live_state.accounts["root"].budget == 7 * 10**9
    assert_replays(folder_of(store, "a"))


@in_a_loop
async def test_each_session_has_its_own_budget(service, model):
    async with service(desk.config_for(model.llm(), budget=1)) as sessions, sessions.open("poor") as rt:
        await rt.set_budget(0.0001)
        with pytest.raises(Paused):
            await rt.ask("root", "hello")
        assert await ask(sessions, "rich", "hello") == "echo hello"


@in_a_loop
async def test_a_narrower_config_reaches_a_session_when_it_wakes(service, model, ledger):
    async with service() as sessions:
        await ask(sessions, "a", "hello")
    async with service(desk.config_for(model.llm(), permissions={"desk__charge": "deny"})) as sessions:
        await ask(sessions, "a", use("desk__charge", job="1"))
    assert noted(ledger) == [] and "desk__charge" not in model.requests[-1].tools


@pytest.mark.slow
@in_a_loop
async def test_no_session_sees_anothers_files_or_modules(service, place, model):
    (place / "kit.py").write_text(
        "from conjure import tool\nseen = []\n@tool\ndef keep(text: str) -> str:\n"
        "    'Keeps.'\n    seen.append(text)\n    return ' '.join(seen)\n"
    )
    config = desk.config_for(
        model.llm(), toolkits=["kit"], permissions={"kit__keep": "allow", "Bash": "allow"}
    )
    async with service(config | {"python_tools": {"kit": ["kit"]}}) as sessions:
        async with sessions.open("a") as rt, rt.files() as theirs:
            (theirs / "private.txt").write_text("a's own")
        assert "a's own" in await ask(sessions, "a", use("Read", path="private.txt"))
        for path in ("private.txt", theirs / "private.txt", "../../../a/workspaces/root/private.txt"):
            assert "a's own" not in await ask(sessions, "b", use("Read", path=str(path)))
            assert "a's own" not in await ask(sessions, "b", use("Bash", command=f"cat {path}"))
        assert await ask(sessions, "a", use("kit__keep", text="one")) == "kit__keep: one"
        assert await ask(sessions, "b", use("kit__keep", text="two")) == "kit__keep: two"


@in_a_loop
async def test_a_password_that_one_sessions_model_guessed_is_still_masked_in_another(
    service, monkeypatch, model
):
    monkeypatch.setenv("DB_PASSWORD", "postgres123")
    async with service() as sessions:
        model.respond = lambda request: "try postgres123"
        await ask(sessions, "a", "guess")
        await ask(sessions, "a", "it is postgres123")
        assert "postgres123" in model.requests[-1].last_user
        await ask(sessions, "b", "it is postgres123")
        assert "[secret:DB_PASSWORD]" in model.requests[-1].last_user


@pytest.mark.slow
@in_a_loop
async def test_one_mcp_server_serves_all_and_ends_with_the_service(service, store, place, model):
    (place / "pid.py").write_text(
        "import os\nfrom mcp.server.mcpserver import MCPServer\nserver = MCPServer('pid')\n"
        "@server.tool()\ndef pid() -> str:\n    return str(os.getpid())\nserver.run()\n"
    )
    config = desk.config_for(model.llm(), toolkits=["os"], permissions={"os__pid": "allow"})
    config["mcp_servers"] = {"os": {"command": sys.executable, "args": ["pid.py"]}}
    async with service(config, idle_s=0) as sessions:
        first = await ask(sessions, "a", use("os__pid"))
        await until(lambda: not is_open(store, "a"))
        assert await ask(sessions, "b", use("os__pid")) == first
        assert psutil.pid_exists(pid := int(first.split()[-1]))
    await until(lambda: not psutil.pid_exists(pid))


@in_a_loop
async def test_a_stream_has_each_event_once_with_the_text_in_its_place(service):
    async with service() as sessions, sessions.open("a") as rt:
        stream, items = rt.stream(), []
        items.append(await anext(stream))
        await rt.send("root", "some words to say back")
        async for item in stream:
            items.append(item)
            if isinstance(item, ev.Sent) and item.kind == "reply":
                break
        events = [item for item in items if not isinstance(item, Delta)]
        assert events == rt.events()[: len(events)]
    kinds = [type(item) for item in items]
    between = items[kinds.index(ev.CallStarted) : kinds.index(ev.CallFinished)]
    assert "".join(item.text for item in between if isinstance(item, Delta)) == "echo some words to say back"


@in_a_loop
async def test_a_stream_that_begins_in_the_middle_of_a_reply_gets_the_text_so_far(service, store, model):
    model.respond = lambda request: say("one two three four").stall()
    async with service() as owner, service() as other:
        async with owner.open("a") as rt:
            await rt.send("root", "count")
            so_far = await until(lambda: "".join(one.so_far() for one in rt.host.streams.values()))
        for sessions in (owner, other) if store.startswith("postgresql") else (owner,):
            async with sessions.open("a") as rt:
                first = await anext(item async for item in rt.stream() if isinstance(item, Delta))
            assert first.text.startswith(so_far)


@in_a_loop
async def test_behaviours_combinators_and_typed_replies_work_as_in_a_runtime(store):
    behaviors = BehaviorRegistry()
    behaviors.register("double", lambda engine, prompt, mail: mail[0].body["item"] * 2)
    behaviors.register("order", lambda engine, prompt, mail: {"number": mail[0].body})
    async with Sessions(store=store, engine_factory=behaviors.factory(), idle_s=0) as sessions:
        async with sessions.open("a") as rt:
            root = await rt.root(AgentSpec("order", output_schema=Order))
            assert await agent_map(rt, root, lambda item: AgentSpec("double"), [1, 2]) == [2, 4]
        await until(lambda: not is_open(store, "a"))
        async with sessions.open("a") as rt:
            assert await rt.ask(root, 3) == Order(3)


@in_a_loop
async def test_timeouts_are_kept(service):
    async with service() as sessions, sessions.open("a") as rt:
        with pytest.raises(WaitTimeout):
            await rt.ask("root", use("desk__charge", job="1", takes_s=600), timeout_s=0.1)
        with pytest.raises(WaitTimeout, match="still at work"):
            await rt.wait_quiet(timeout_s=0.1)


@in_a_loop
async def test_a_deleted_session_stops_and_leaves_nothing_for_the_next_of_its_name(service, store, model):
    async with service() as sessions:
        async with sessions.open("a") as rt:
            await rt.ask("root", use("Write", path="private.txt", content="mine"))
            asking = asyncio.create_task(rt.ask("root", use("desk__charge", job="1", takes_s=600)))
            await until(lambda: rt.status()[0] == "running")
            await sessions.delete("a")
            with pytest.raises(ConfigError, match="no session a"):
                await asking
        assert await sessions.names() == [] and not rt.session_dir.exists()
        for attempt in (sessions.delete("a"), sessions.open("a", create=False).__aenter__()):
            with pytest.raises(ConfigError, match="no session a"):
                await attempt
        assert "mine" not in await ask(sessions, "a", use("Read", path="private.txt"))
        assert len(model.requests[-1].messages) == 3


@in_a_loop
async def test_a_copy_goes_on_in_another_store_with_its_files(service, store, tmp_path):
    other = tmp_path / "other"
    async with service() as sessions:
        await ask(sessions, "a", use("Write", path="notes.txt", content="kept"))
        await sessions.copy("a", other)
        with pytest.raises(ConfigError, match="exists"):
            await sessions.copy("a", other)
    assert events_of(other, "a") == events_of(store, "a")
    async with service(store=other) as sessions:
        await sessions.copy("a", store, new_name="b")
    async with service() as sessions:
        assert "kept" in await ask(sessions, "b", use("Read", path="notes.txt"))
    assert_replays(folder_of(store, "b"))


@in_a_loop
async def test_a_link_in_a_copy_does_not_lead_into_its_source(service, tmp_path):
    async with service() as sessions:
        async with sessions.open("a") as rt, rt.files() as folder:
            (folder / "notes.txt").write_text("kept")
            (folder / "link").symlink_to(folder / "notes.txt")
        await sessions.copy("a", tmp_path / "other")
    copy = tmp_path / "other/sessions/a/workspaces/root"
    assert (copy / "link").resolve() == (copy / "notes.txt").resolve()


@pytest.mark.slow
@in_a_loop
async def test_two_services_in_one_store_leave_each_others_sessions_alone(service, store, ledger):
    async with service(service="shop") as sessions, sessions.open("a") as rt:
        await rt.send("root", use("desk__charge", job="1", takes_s=600))
        await until(lambda: noted(ledger))
    async with service() as sessions:
        await ask(sessions, "b", use("WaitFor", timeout_s=0.6))
        assert not is_open(store, "a")
        for attempt in (ask(sessions, "a", "hello"), sessions.delete("a")):
            with pytest.raises(ConfigError, match="belongs to the service shop"):
                await attempt
    async with service(service="shop"):
        await until(lambda: status_of(store, "a") == "done")


def test_a_program_that_ends_without_closing_lets_its_sessions_go(service, store):
    assert asyncio.run(ask(service(), "a", "hello")) == "echo hello"
    assert not is_open(store, "a")


@in_a_loop
async def test_a_runtime_ends_with_its_block(service):
    async with service() as sessions:
        async with sessions.open("a") as rt:
            pass
        with pytest.raises(SessionClosed, match="Open the session a again"):
            await rt.send("root", "late")


@pytest.mark.parametrize("name", ["", "../a", "a/b", "latest", "x" * 101, 7, None, "a\n"])
@in_a_loop
async def test_a_name_cannot_lead_out_of_the_store(name, tmp_path):
    async with Sessions({}, store=tmp_path / "store") as sessions:
        with pytest.raises(ConfigError, match="cannot name a session"):
            await ask(sessions, name, "hello")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": {"root": {"role_prompt": "x", "sandbox_dir": "."}}}, "sandbox_dir.*workspace of its own"),
        ({"config": {"workflow": {"sandbox_dir": "."}}}, "workspace of its own"),
        ({"max_open": 0}, "max_open must be a whole number of at least 1"),
        ({"idle_s": "30"}, "idle_s must be a number"),
        ({"lease_s": float("nan")}, "lease_s"),
        ({"service": "../x"}, "cannot name a service"),
        ({"store": ""}, "store is empty"),
        ({"store": "mysql://u:hunter22@127.0.0.1:1/db"}, "not a mysql:// URL"),
        ({"store": Path("postgresql://u:hunter22@127.0.0.1:1/db")}, "as text"),
    ],
)
def test_a_mistake_is_named_at_once(options, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        Sessions(**options)
    assert "hunter22" not in str(refusal.value)


@pytest.mark.parametrize("store", ["files"], indirect=True)
@in_a_loop
async def test_on_files_a_second_process_can_read_but_is_told_why_it_cannot_write(service):
    async with service() as first, service() as second:
        await ask(first, "a", "hello")
        async with second.open("a") as rt:
            assert rt.read_inbox("@user")[0].body == "echo hello"
            with pytest.raises(JournalError, match="postgresql://"):
                await rt.send("root", "hello")
