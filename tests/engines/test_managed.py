"""The managed engine, through the real SDK, against a fake server."""

import asyncio
import itertools
from contextlib import asynccontextmanager

import pytest

from conjure.kernel.models import Usage
from tests.engines.fake_managed import HANG, FakeManaged, blocks, use
from tests.engines.rig import ADD, Host, eventually, rigged
from tests.providers.test_attachments import BLUE, RED, SCAN

pytestmark = pytest.mark.anyio
CENT = 10_000_000


@asynccontextmanager
async def managed(folder, *answers, key=FakeManaged.KEY, **options):
    script = iter(answers)

    def respond(session):
        answer = next(script)
        return answer(session) if callable(answer) else answer

    with FakeManaged(respond) as fake:
        async with rigged(
            folder, "managed", {"base_url": fake.url, **options}, {"ANTHROPIC_API_KEY": key}
        ) as rig:
            yield fake, rig


def results(session):
    return " ".join(sorted(text for text, _ in session.results))


def once(condition, value=True):
    hits = itertools.count()
    return lambda event: value if condition(event) and next(hits) == 0 else None


@pytest.mark.slow
@pytest.mark.parametrize("fails", [False, True])
async def test_files_come_with_mail_and_with_a_result(tmp_path, fails):
    async with managed(tmp_path, [use("Add", a=1, b=2)], results) as (fake, rig):
        result = await rig.turn(host=Host(files=(BLUE,), fails=fails), attachments=(RED, SCAN))
    assert result.outcome.text == "This call failed.\n" * fails + "3"
    assert [file.data for file in fake.sessions[0].files] == [RED.data, SCAN.data, BLUE.data]


@pytest.mark.slow
async def test_the_fake_passes_the_sdks_strict_validation(tmp_path):
    import anthropic

    calls = [use("Add", None, a=1, b=2), use("Add", "ask", a=1, b=1), use("bash", command="ls"), use("grep")]
    async with managed(tmp_path, calls, "three", HANG) as (fake, rig):
        first = await rig.turn(native={"Bash": "allow"}, cap_nano=50 * CENT)
        with anthropic.Anthropic(
            api_key=fake.KEY, base_url=fake.url, _strict_response_validation=True
        ) as client:
            beta, id = client.beta, first.memo["session"]
            assert [agent.name for agent in beta.agents.list()] == ["conjure"]
            assert [env.config.networking.type for env in beta.environments.list()] == ["limited"]
            assert beta.sessions.retrieve(id).usage.list_cost.amount == "4"
            assert len(list(beta.sessions.events.list(id))) == len(fake.sessions[0].events)
            fake.respond = lambda session: "again"
            with beta.sessions.events.stream(id) as stream:
                beta.sessions.events.send(id, events=[{"type": "user.message", "content": blocks("Hi")}])
                kinds = [event.type for event in itertools.islice(stream, 9)]
            assert kinds[3:5] == ["event_start", "event_delta"] and kinds[-1] == "session.status_idle"
            assert beta.sessions.archive(id).archived_at


@pytest.mark.slow
async def test_a_session_lasts_from_turn_to_turn_and_is_charged_by_difference(tmp_path):
    async with managed(tmp_path, [use("Add", a=2, b=3)], results, "second") as (fake, rig):
        host = Host()
        first = await rig.turn("Add them.", host, tools=(ADD,))
        assert (first.outcome.text, host.text, host.called) == ("5", "5", [("Add", {"a": 2, "b": 3})])
        assert (first.usage, first.cost_nano) == (Usage(2000, 200, 20, 10), 4 * CENT)
        second = await rig.turn("Again.", memo=first.memo)
        assert (second.usage, second.cost_nano) == (Usage(1000, 100, 10, 5), 2 * CENT)
        [session] = fake.sessions
        assert session.prompts == ["Add them.", "Again."] and host.memo["session"] == session.id
        assert [tool["name"] for tool in session.agent["tools"]] == ["Add", "Wait"]  # a later grant arrived
        await rig.pool.end("managed", "root", second.memo)
        assert session.archived


@pytest.mark.slow
async def test_one_stored_agent_serves_every_run_and_the_network_follows_the_permission(tmp_path):
    async with managed(tmp_path, "a", "b", "c") as (fake, rig):
        await asyncio.gather(rig.turn(agent="a"), rig.turn(agent="b"))
        await rig.pool.aclose()
        await rig.turn(agent="c", native={"Network": "allow"})
        networks = {env["id"]: env["config"]["networking"]["type"] for env in fake.environments}
        used = [networks[session.body["environment_id"]] for session in fake.sessions]
        assert (len(fake.agents), len(networks), used) == (1, 2, ["limited", "limited", "unrestricted"])


async def test_each_kind_of_permission_runs_a_tool_once_or_never(tmp_path):
    calls = [use("Add", kind, a=n, b=0) for n, kind in enumerate(["allow", "ask", None, None, "deny"])]
    async with managed(tmp_path, [*calls, use("Unknown")], results) as (_, rig):
        host = Host()
        result = await rig.turn(host=host)
    assert sorted(args["a"] for _, args in host.called) == [0, 1, 2, 3]
    assert result.outcome.text == "0 1 2 3 You have no tool named Unknown. denied by the server"


async def test_its_own_tools_ask_the_kernel_and_the_rest_are_off(tmp_path):
    calls = [use("read", file_path="a"), use("bash", command="ls"), use("write"), use("web_fetch")]
    async with managed(tmp_path, calls, results) as (_, rig):
        host = Host(refuse={"Bash"})
        result = await rig.turn(host=host, native={"Read": "allow", "Bash": "ask"})
    assert host.asked == [("Read", {"path": "a"}), ("Bash", {"command": "ls"})]
    assert host.finished == [("call-1", "ran read", False)]
    assert result.outcome.text == "The user said no. denied by the server denied by the server ran read"


@pytest.mark.slow
@pytest.mark.parametrize(
    "lost",
    [
        "user.message",
        "agent.custom_tool_use",
        "user.custom_tool_result",
        "agent.message",
        "session.status_idle",
    ],
)
async def test_a_dropped_stream_loses_and_repeats_nothing(tmp_path, lost):
    async with managed(tmp_path, [use("Add", a=1, b=1)], "old", [use("Add", a=20, b=300)], results) as (
        fake,
        rig,
    ):
        first, host = await rig.turn("One."), Host()
        fake.drop_before = once(lambda event: event["type"] == lost)
        result = await rig.turn("Two.", host, memo=first.memo)
        assert (result.outcome.text, host.text, len(host.called)) == ("320", "320", 1)
        assert fake.sessions[0].prompts == ["One.", "Two."]


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("kind", ["user.message", "user.custom_tool_result"])
async def test_a_failed_send_is_repeated_only_if_it_never_arrived(tmp_path, kind, when):
    async with managed(tmp_path, [use("Add", a=2, b=3)], results) as (fake, rig):
        fake.fail_send = once(lambda event: event["type"] == kind, when)
        assert (await rig.turn()).outcome.text == "5"
        assert [event["type"] for event in fake.sessions[0].events].count(kind) == 1


@pytest.mark.slow
async def test_a_call_that_the_server_closes_is_stopped_and_not_answered(tmp_path):
    async with managed(tmp_path, [use("Wait")], results) as (fake, rig):
        host = Host()
        turn = asyncio.create_task(rig.turn(host=host))
        await eventually(lambda: host.called)
        with fake.changed:
            [session] = fake.sessions
            session.close(next(iter(session.open)), "closed", True)
        await eventually(lambda: host.cancelled)
        with fake.changed:
            session.go_on()
        assert (await turn).outcome.text == "closed"


@pytest.mark.slow
async def test_an_interrupt_reaches_the_server_and_the_session_goes_on(tmp_path):
    async with managed(tmp_path, [use("Wait")], "back") as (fake, rig):
        host = Host()
        await rig.interrupted(lambda: host.called, host)
        assert host.cancelled and fake.sessions[0].status == "idle"
        assert (await rig.turn(memo=host.memo)).outcome.text == "back"
        assert len(fake.sessions) == 1


@pytest.mark.slow
async def test_a_turn_left_running_by_a_crash_is_ended_and_its_call_is_not_run(tmp_path):
    async with managed(tmp_path, "first", [use("Add", a=1, b=1)], "back") as (fake, rig):
        first, host = await rig.turn(), Host()
        with fake.changed:
            fake.sessions[0].step()
        assert (await rig.turn(host=host, memo=first.memo)).outcome.text == "back"
        assert not host.called


@pytest.mark.slow
async def test_the_slice_is_the_sessions_budget_and_moves_with_each_turn(tmp_path):
    step = [use("Add", a=1, b=1)]
    async with managed(tmp_path, step, step, "done", "free") as (fake, rig):
        first = await rig.turn(cap_nano=3 * CENT + 9)
        [session] = fake.sessions
        assert (first.capped, first.cost_nano, session.budget["max_list_cost"]["amount"]) == (
            True,
            4 * CENT,
            "3",
        )
        second = await rig.turn(cap_nano=10 * CENT, memo=first.memo)
        assert (second.capped, second.outcome.text, session.budget["max_list_cost"]["amount"]) == (
            False,
            "done",
            "14",
        )
        await rig.turn(memo=second.memo)
        assert session.budget is None


@pytest.mark.slow
async def test_a_session_that_cannot_take_a_budget_is_stopped_from_here(tmp_path):
    async with managed(tmp_path, "uncapped", [use("Add", a=1, b=1)]) as (_, rig):
        first, host = await rig.turn(), Host()
        second = await rig.turn(host=host, cap_nano=1, memo=first.memo)
    assert second.capped and not host.called


@pytest.mark.parametrize(("status", "kept"), [("exhausted", True), ("terminal", False)])
async def test_a_session_error_is_a_fault(tmp_path, status, kept):
    def fail(session):
        for one in ("retrying", status):
            error = {"type": "billing_error", "message": f"no credit ({one})", "retry_status": {"type": one}}
            session.emit("session.error", error=error)
        session.rest("retries_exhausted")
        return HANG

    async with managed(tmp_path, fail) as (_, rig):
        result = await rig.turn()
    assert (result.outcome.kind, result.outcome.message) == ("setup", f"Managed Agents: no credit ({status})")
    assert ("session" in result.memo) == kept


@pytest.mark.slow
async def test_other_failures_are_named(tmp_path):
    async with managed(tmp_path, key="wrong") as (_, rig):
        fault = (await rig.turn()).outcome
        assert (fault.kind, fault.billable) == ("setup", False)
    async with managed(tmp_path, "one", max_retries=1) as (fake, rig):
        first = await rig.turn()
        fake.refuse_streams = True
        assert "stream was lost 2 times" in (await rig.turn(memo=first.memo)).outcome.message
        fake.sessions[0].archived = True
        gone = await rig.turn(memo=first.memo)
        assert gone.lost and gone.memo == {}


@pytest.mark.slow
async def test_silence_ends_the_turn(tmp_path):
    async with managed(tmp_path, HANG, timeout_s=0.3) as (_, rig):
        assert "engines.managed.timeout_s" in (await rig.turn()).outcome.message
