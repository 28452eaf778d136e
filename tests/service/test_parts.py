"""The rest of conjure inside a service, on the application's loop. Under uvicorn that may be uvloop."""

import asyncio
from pathlib import Path

import pytest
import uvloop

from conjure.kernel import events as ev
from conjure.orgs import start_org
from conjure.testing import assert_replays
from conjure.testing.server import call
from tests.cli.shell import conjure
from tests.service import desk
from tests.service.desk import events_of, folder_of, in_a_loop, is_open, noted, status_of, until, use
from tests.service.test_commands import as_on_another_machine
from tests.service.test_sessions import ask

on_both_loops = pytest.mark.parametrize("loop", [asyncio, uvloop], ids=lambda loop: loop.__name__)


@pytest.mark.slow
@on_both_loops
def test_the_shell_a_search_and_a_script(service, model, loop):
    config = desk.config_for(model.llm(), tools=["filesystem", "workflow"])

    async def main():
        async with service(config) as sessions:
            assert "1" in await ask(
                sessions, "a", use("Bash", command="echo needle > a.txt; grep -c . a.txt")
            )
            assert "42" in await ask(sessions, "a", use("Bash", command="echo $((6 * 7)) > /dev/stderr"))
            assert "a.txt" in await ask(sessions, "a", use("Grep", pattern="need"))
            assert "echo hello" in await ask(
                sessions, "a", use("RunWorkflow", script="return await agent('hello')")
            )

    loop.run(main())


@pytest.mark.slow
@in_a_loop
async def test_a_script_is_put_away_while_its_call_waits_for_an_approval(service, store, model, ledger):
    script = "await tool('desk__charge', job='1')\nreturn await tool('desk__refund', job='1')"
    async with service(desk.config_for(model.llm(), tools=["workflow"]), idle_s=0) as sessions:
        async with sessions.open("a") as rt:
            await rt.send("root", use("RunWorkflow", script=script))
        await until(lambda: not is_open(store, "a"))
        assert status_of(store, "a") == "waiting" and not events_of(store, "a", ev.Resumed)
        async with sessions.open("a") as rt:
            await rt.approve(rt.approvals()[0])
        await until(lambda: status_of(store, "a") == "done")
    assert noted(ledger) == ["charge a 1", "refund a 1"] and len(events_of(store, "a", ev.Resumed)) == 1
    assert_replays(folder_of(store, "a"))


@pytest.mark.slow
@in_a_loop
async def test_an_orgs_notes_and_artifacts_stay_with_their_session(service, store, model):
    def respond(request):
        steps = [call("Remember", note="Likes tea."), call("Submit", content="The plan.")]
        return steps[request.turn_steps] if request.turn_steps < 2 else "Done."

    async def prompt_for(name):
        async with service(config) as sessions, sessions.open(name) as rt:
            first = len(model.requests)
            async with rt.files():
                start_org(rt, "Plan it.")
            assert await rt.wait_settled() == "done"
        if store.startswith("postgresql"):
            as_on_another_machine(store)
        return model.requests[first].system

    model.respond, lead = respond, {"role": "Lead", "persona": "Plans.", "memory": "persistent"}
    config = {"llms": {"default": model.llm()}, "org": {"name": "Team", "agents": [lead]}}
    assert ["Likes tea." in await prompt_for(name) for name in "aba"] == [False, False, True]
    await asyncio.to_thread(conjure, "resume", "a", "--store", store, "--out", "out")
    assert Path("out/result.md").read_text() == "The plan."
