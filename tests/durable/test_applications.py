"""The short way in, output classes, and tools that know their caller."""

import asyncio
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

import pydantic
import pytest

import conjure
from conjure import AgentFailed, AgentSpec, ConfigError, Paused, Runtime, ToolContext, aio, tool
from conjure.kernel import events as ev
from conjure.testing import assert_replays
from conjure.testing.server import ModelServer, call, say
from tests.durable import rig


class Verdict(pydantic.BaseModel):
    balance: float

    @pydantic.field_validator("balance")
    @classmethod
    def is_negative(cls, value):
        if value >= 0:
            raise ValueError("an overdraft is negative")
        return value


@dataclass
class Bank:
    accounts: dict


@tool
def balance(ctx: ToolContext[Bank], account: str) -> float:
    """The balance of an account."""
    return ctx.deps.accounts[account]


@pytest.fixture
def server():
    with ModelServer(lambda request: "ok") as server:
        yield server


def config_of(server, **root):
    return {"llms": {"default": server.llm()}, "root": {"role_prompt": "Help.", "tools": [], **root}}


def looks_it_up(request):
    if not request.steps:
        return call("tools__balance", account="7")
    return f'{{"balance": {request.results[-1].text}}}'


def test_one_call_gives_a_typed_answer_from_a_tool_that_has_dependencies(server):
    server.respond = looks_it_up
    options = {"config": {"llms": {"default": server.llm()}}, "tools": [balance], "deps": Bank({"7": -3.5})}
    assert conjure.run("Is 7 overdrawn?", output=Verdict, **options) == Verdict(balance=-3.5)
    assert asyncio.run(aio.run("Is 7 overdrawn?", **options)) == '{"balance": -3.5}'
    assert "ctx" not in str(server.requests[0].body["tools"]) and not Path(".conjure").exists()


def test_with_no_config_it_uses_the_keys_found(server, monkeypatch):
    with pytest.raises(ConfigError, match="key"):
        conjure.run("Hello")
    monkeypatch.setenv("OPENAI_API_KEY", "dummy-key-for-a-loopback-server")
    monkeypatch.setenv("OPENAI_BASE_URL", server.llm("openai")["base_url"])
    assert conjure.run("Hello") == "ok"


def test_it_never_waits_for_a_user_who_is_not_there(server):
    server.respond = lambda request: call("Write", path="a", content="b")
    with pytest.raises(Paused, match="needs approval"):
        conjure.run("Write.", config=config_of(server, tools=["Write"]))
    with pytest.raises(Paused, match="budget"):
        conjure.run("Write.", config=config_of(server), budget=0)


def test_a_failed_validator_gets_a_repair_turn_and_then_fails_the_agent(server):
    server.respond = lambda request: '{"balance": %d}' % (-1 if "is negative" in request.last_user else 1)  # noqa: UP031
    with Runtime.from_config(config_of(server, output_schema=Verdict), store_dir="store") as rt:
        assert rt.ask("root", "Go") == Verdict(balance=-1)
        server.respond = lambda request: '{"balance": 1}'
        with pytest.raises(AgentFailed, match="an overdraft is negative"):
            rt.ask("root", "Again")
    assert len(server.requests) == 5
    assert_replays(rt.session_dir)


def test_output_classes_hold_after_a_resume(server):
    @dataclass
    class Local:
        balance: int

    server.respond = lambda request: '[{"balance": -1}]' if "many" in request.last_user else '{"balance": -1}'
    with Runtime.open("s", config_of(server, output_schema=Verdict)) as rt:
        one = rt.spawn("root", AgentSpec("One.", output_schema=Local))
        many = rt.spawn("root", AgentSpec("List.", output_schema=list[Verdict]))
        plain = rt.spawn("root", AgentSpec("Plain.", output_schema=Verdict.model_json_schema()))
    with Runtime.resume(rt.session_dir) as rt:
        answers = [
            rt.ask(address, "many" if address == many else "one") for address in ("root", one, many, plain)
        ]
        assert answers == [Verdict(balance=-1), Local(-1), [Verdict(balance=-1)], {"balance": -1}]


def test_a_tool_gets_its_own_requests_context_through_a_helper(server):
    seen = []

    @tool
    def whoami(ctx: ToolContext) -> str:
        """Who is asking."""
        seen.append((ctx.agent, ctx.session_id, ctx.request))
        return ctx.request["user"]

    def respond(request):
        if request.turn_steps:
            return request.results[-1].text
        helper = {"role_prompt": "Helper.", "tools": [], "toolkits": ["app"]}
        return call("app__whoami") if "Helper." in request.system else call("Call", spec=helper, body="Who?")

    async def main():
        config = config_of(server, tools=["Call"], toolkits=["app"])
        async with aio.Runtime.from_config(config, toolkits={"app": [whoami]}, session_id="s") as rt:
            return await asyncio.gather(
                *(rt.ask("root", "Go", context={"user": u}) for u in ("u-one", "u-two"))
            )

    server.respond = respond
    first, second = asyncio.run(main())
    assert "u-one" in first and "u-two" in second
    assert seen == [("root/1", "s", {"user": "u-one"}), ("root/2", "s", {"user": "u-two"})]
    assert "u-one" not in str(server.requests[0].body)


def test_a_calls_id_is_the_same_when_it_is_run_again(server):
    ids = []

    @tool(idempotent=True)
    def charge(ctx: ToolContext) -> str:
        """Charges once for each key."""
        ids.append(ctx.call_id)
        return "charged"

    server.respond = lambda request: say("done") if request.turn_steps else call("app__charge")
    options = {"config": config_of(server, toolkits=["app"]), "toolkits": {"app": [charge]}}
    with rig.opened(**options) as rt:
        rt.ask("root", "Go")
    rig.kill_at(lambda event: isinstance(event, ev.ToolStarted))
    with rig.opened(**options) as rt:
        rt.ask("root", "Once more")
    assert ids[0] == ids[1] != ids[2]


def test_an_async_tool_runs_on_the_applications_loop(server):
    @tool
    async def take(ctx: ToolContext) -> str:
        """Takes from the pool."""
        return await ctx.deps

    async def main():
        pool = asyncio.get_running_loop().create_future()  # which no other loop may await
        server.respond = lambda request: request.results[-1].text if request.steps else call("tools__take")
        running = asyncio.create_task(aio.run("Go", config=config_of(server), tools=[take], deps=pool))
        while not (pool._callbacks or running.done()):
            await asyncio.sleep(0.005)
        pool.set_result("connection")
        return await running

    assert asyncio.run(main()) == "connection"


TYPED = """
    from typing import assert_type
    import conjure
    from conjure import Context, Runtime, ToolContext, aio, durable

    class Kind: ...

    async def fetch(n: int) -> bytes: return b""

    @durable
    async def job(ctx: Context[int], n: int) -> list[Kind]:
        assert_type(ctx.deps, int)
        assert_type(await ctx.agent("x"), str)
        assert_type(await ctx.step(fetch, n), bytes)
        assert_type(await ctx.step(len, "x"), int)
        assert_type(await aio.run("x", output=Kind), Kind)
        return [await ctx.agent("x", schema=Kind)]

    def use(rt: Runtime, ctx: ToolContext[str]) -> None:
        assert_type(ctx.deps, str)
        assert_type(conjure.run("x"), str)
        assert_type(conjure.run("x", output=list[Kind], budget=1), list[Kind])
        assert_type(rt.run(job, 3), list[Kind])
        rt.run(job, "three")  # type: ignore[arg-type]
"""


@pytest.mark.real
def test_a_type_checker_knows_each_result():
    Path("typed.py").write_text(dedent(TYPED))
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "typed.py"]
    checked = subprocess.run(command, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
