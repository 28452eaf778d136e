"""What needs no real CLI: options, the catalog, the bridge and Codex's mount points."""

import asyncio
import json
import sys
import tomllib

import pytest

from conjure.interpreters.config.model import Config
from conjure.interpreters.engines.catalog import engine_models, problems
from conjure.interpreters.engines.common import usage_since
from conjure.interpreters.engines.mount_points import PROTECTED, held_mount_points
from conjure.kernel.models import NANO, Usage
from conjure.kernel.spec import AgentSpec
from conjure.support.errors import ConfigError
from tests.engines.rig import ADD, WAIT, Host, clean_env, eventually, rigged

pytestmark = pytest.mark.anyio


def fake_codex(folder, script):
    program = folder / "codex"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    return str(program)


def printing(*events):
    return "\n".join(f"echo '{json.dumps(event)}'" for event in events)


def test_only_named_engines_are_in_the_catalog():
    assert engine_models(Config(), {}) == ()
    options = {"models": ["own"], "pricing": {"own": {"input": 1, "output": 2}}}
    root = AgentSpec("r", engine="codex", model="unheard-of")
    models = {info.id: info for info in engine_models(Config(engines={"managed": options}, root=root), {})}
    assert {info.engine for info in models.values()} == {"managed", "codex"}
    assert models["managed/own"].rates[0].output == 2 * NANO
    assert models["codex/gpt-6.2-sol"].rates and not models["codex/unheard-of"].rates


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modles": []}, "engines.codex: unknown key 'modles'. Did you mean 'models'"),
        ({"environment_id": "env_1"}, "engines.codex: unknown key 'environment_id'"),
        ({"models": "one"}, "engines.codex.models: this takes a list"),
        ({"API-Key-Env": "MY_KEY"}, "API-Key-Env: write this as 'api_key_env'"),
        ({"api_key_env": " MY_KEY"}, "api_key_env: this has the wrong form"),
        ({"models": []}, "engines.codex.models: this list cannot be empty"),
        ({"max_retries": True}, "max_retries: 'true' is not a number"),
        ({"max_retries": 101}, "max_retries: '101' is out of range. Give a number from 0 to 100"),
        ({"timeout_s": 0}, "timeout_s: '0' is out of range"),
        ({"base_url": "localhost"}, "base_url: this has the wrong form.* like http://"),
        ({"pricing": {"input": 1, "output": 2}}, "pricing.*USD per million tokens.*{my-model: {input: 3,"),
        ({"pricing": {"own": {"input": 1}}}, "pricing.own: add 'output'"),
        ({"pricing": {"typo": {"input": 1, "output": 2}}}, "names 'typo'"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ConfigError, match=message):
        engine_models(Config(engines={"codex": options}), {})


def test_check_finds_a_missing_program_login_or_key(tmp_path):
    def found(engine, env=(), **options):
        return " ".join(problems(Config(engines={engine: options}), {"PATH": str(tmp_path), **dict(env)}))

    assert "npm install -g @openai/codex" in found("codex")
    fake_codex(tmp_path, 'test "$*" = "login status" && test -n "$CODEX_HOME"')
    assert "Run: codex login" in found("codex")
    assert found("codex", {"CODEX_HOME": "logged-in"}) == found("codex", {"CODEX_API_KEY": "k"}) == ""
    assert "needs a key in MY_KEY" in found("codex", api_key_env="MY_KEY")
    assert "needs a key in ANTHROPIC_API_KEY" in found("managed")


def test_a_total_that_fell_was_counted_anew():
    assert usage_since({"tokens": [5, 5, 0, 0]}, Usage(8, 6)) == Usage(3, 1)
    assert usage_since({"tokens": [5, 5, 0, 0]}, Usage(2, 6)) == Usage(2, 6)


def test_only_a_closed_schema_is_sent_as_strict():
    from conjure.interpreters.engines.codex_command import takes_schema

    closed = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
    assert not takes_schema(closed)
    closed["additionalProperties"] = False
    assert takes_schema(closed) and not takes_schema({**closed, "required": []})
    assert not takes_schema({**closed, "properties": {"a": {"type": "array", "items": {"type": "object"}}}})


async def test_a_missing_program_is_a_fault_not_an_exception(tmp_path):
    async with rigged(tmp_path, "codex", {}, {"PATH": str(tmp_path)}) as rig:
        result = await rig.turn(memo={"thread": "kept"})
    assert (result.outcome.kind, result.memo) == ("setup", {"thread": "kept"})


@pytest.mark.slow
async def test_codex_that_starts_another_thread_has_lost_the_conversation(tmp_path):
    script = printing({"type": "thread.started", "thread_id": "other"}, {"type": "turn.completed"})
    async with rigged(
        tmp_path, "codex", {"command": fake_codex(tmp_path, script)}, clean_env(tmp_path)
    ) as rig:
        result = await rig.turn(tools=(), memo={"thread": "ours", "tokens": [1, 1, 0, 0]})
    assert result.lost


@pytest.mark.slow
async def test_codex_takes_any_role_prompt_and_its_warnings_are_not_failures(tmp_path):
    script = "printf '%s\\0' \"$@\" > args; cat > prompt; echo chatter\n" + printing(
        {"type": "thread.started", "thread_id": "t"},
        {"type": "error", "message": "Reconnecting"},
        {"type": "item.completed", "item": {"type": "agent_message", "text": "done"}},
        {"type": "turn.completed"},
    )
    awkward, long = 'a "b" \\ \n\0\x7f \U0001f600', "word " * 40_000
    async with rigged(
        tmp_path, "codex", {"command": fake_codex(tmp_path, script)}, clean_env(tmp_path)
    ) as rig:
        result = await rig.turn(tools=(), system=awkward)
        [setting] = [arg for arg in (rig.workspace / "args").read_text().split("\0") if "developer_" in arg]
        assert tomllib.loads(setting) == {"developer_instructions": awkward}
        assert (result.outcome.text, result.usage) == ("done", None)
        assert (await rig.turn(tools=(), system=long)).outcome.text == "done"
        assert long in (rig.workspace / "prompt").read_text()


@pytest.mark.slow
async def test_a_token_reaches_only_its_agents_tools_and_dies_with_the_turn():
    import httpx2

    from conjure.interpreters.engines.bridge import Bridge

    bridge, adder, waiter = Bridge(), Host(), Host()
    async with httpx2.AsyncClient(trust_env=False, timeout=60) as client:

        async def post(token, name):
            params = {"name": name, "arguments": {"a": 1, "b": 2}}
            headers = {"authorization": f"Bearer {token}", "accept": "application/json, text/event-stream"}
            body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
            response = await client.post(bridge.url, json=body, headers=headers)
            return (
                response.json()["result"]["content"][0]["text"]
                if response.is_success
                else response.status_code
            )

        async with bridge.admit((ADD,), adder) as first, bridge.admit((WAIT,), waiter) as second:
            assert (await post(first, "Add"), await post("guess", "Add")) == ("3", 401)
            assert await post(second, "Add") == "You have no tool named Add."
            waiting = asyncio.create_task(post(second, "Wait"))
            await eventually(lambda: waiter.called)
        assert (await waiting, waiter.cancelled) == ("The turn was interrupted.", ["Wait"])
        assert (await post(first, "Add"), len(adder.called)) == (401, 1)
    await bridge.aclose()


@pytest.mark.skipif(sys.platform != "linux", reason="only bubblewrap needs mount points")
async def test_mount_points_stay_until_the_last_turn_leaves_and_the_users_folders_for_good(tmp_path):
    def names():
        return sorted(path.name for path in tmp_path.iterdir())

    (tmp_path / ".aws").mkdir()
    first, second = held_mount_points(tmp_path), held_mount_points(tmp_path)
    await first.__aenter__()
    async with second:
        await first.__aexit__(None, None, None)
        assert names() == sorted(PROTECTED)
        (tmp_path / ".git" / "HEAD").touch()
    assert names() == [".aws", ".git"]
