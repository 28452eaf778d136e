"""Model settings, and the providers that a cloud's own client serves."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from conjure import AgentSpec, ConfigError, Paused, RefusedError, Runtime
from conjure.interpreters.config.load import freeze, load_config, thaw
from conjure.support import model_settings
from conjure.testing import assert_replays
from conjure.testing.server import ModelServer, call, http_error
from tests.cli.shell import conjure, report, write_config
from tests.config.place import place
from tests.providers.support import ask, assert_verifies, start

__all__ = ["place"]
SONNET = "claude-sonnet-5-5"


@pytest.mark.parametrize(
    ("provider", "model", "settings", "sent"),
    [
        ("anthropic", SONNET, {"effort": "low"}, {"output_config": {"effort": "low"}}),
        ("anthropic", SONNET, {"thinking": True}, {"thinking": {"type": "adaptive"}}),
        ("anthropic", SONNET, {"thinking": "off"}, {"thinking": {"type": "between_tools"}}),
        ("anthropic", "claude-haiku-5-5", {"thinking": False}, {"thinking": {"type": "disabled"}}),
        (
            "anthropic",
            "claude-haiku-4-5",
            {"thinking": 2048},
            {"thinking": {"type": "enabled", "budget_tokens": 2048}},
        ),
        ("anthropic", "claude-haiku-4-5", {"temperature": 0}, {"temperature": 0}),
        (
            "anthropic",
            SONNET,
            {"thinking": {"type": "adaptive", "display": "omitted"}},
            {"thinking": {"type": "adaptive", "display": "omitted"}},
        ),
        (
            "openai",
            "gpt-6.2-sol",
            {"effort": "none", "top_p": 0.5},
            {"reasoning": {"effort": "none"}, "top_p": 0.5},
        ),
        (
            "openai",
            "gpt-6.2-sol",
            {"effort": "high", "extra_body": {"reasoning": {"summary": "auto"}}},
            {"reasoning": {"effort": "high", "summary": "auto"}},
        ),
        ("google", "gemini-3.8-flash", {"effort": "low"}, {"reasoning_effort": "low"}),
        (
            "openrouter",
            "z-ai/glm",
            {"effort": "high", "thinking": True},
            {"reasoning": {"enabled": True, "effort": "high"}},
        ),
        ("deepseek", "deepseek-v4-flash", {"thinking": False}, {"thinking": {"type": "disabled"}}),
        (
            "openai_compatible",
            "qwen",
            {"thinking": False, "extra_body": {"seed": 7}},
            {"chat_template_kwargs": {"enable_thinking": False}, "seed": 7},
        ),
    ],
)
def test_a_setting_is_sent_in_the_vendors_own_field(server, provider, model, settings, sent):
    with start(server.llm(provider, model=model, **settings)) as rt:
        assert ask(rt) == "ok"
    assert {key: server.requests[0].body.get(key) for key in sent} == sent
    assert_verifies(rt)


ONE_MORE = """
    "stop": Setting(
        {"type": "array", "items": {"type": "string"}, "description": "Texts that end a reply."},
        {"messages": "stop_sequences", "chat": "stop"},
    ),
"""
ASK_EACH = """
import json, sys
from conjure import Paused, Runtime
for llm in json.loads(sys.argv[1]):
    with Runtime.from_config({"llms": {"default": llm}, "root": {"role_prompt": "x", "tools": []}}) as rt:
        try:
            print(rt.ask("root", "Go.", timeout_s=60))
        except Paused as paused:
            print(paused)
"""


@pytest.mark.slow
def test_a_new_setting_is_one_entry_in_the_table(server, tmp_path):
    """In a copy of the package, so that nothing but the entry is changed."""
    package = shutil.copytree(Path(model_settings.__file__).parents[1], tmp_path / "copy" / "conjure")
    table = package / "support" / "model_settings.py"
    table.write_text(table.read_text().replace("\nSETTINGS = {", "\nSETTINGS = {" + ONE_MORE))
    llms = [server.llm(provider, stop=["END"]) for provider in ("anthropic", "openai_compatible", "openai")]
    env = os.environ | {"PYTHONPATH": str(package.parent)}
    said = subprocess.check_output([sys.executable, "-c", ASK_EACH, json.dumps(llms)], env=env, text=True)
    messages, chat = (request.body for request in server.requests)
    assert messages["stop_sequences"] == chat["stop"] == ["END"] and "stop" not in messages
    assert said.startswith("ok\nok\n") and "does not take the setting stop" in said


def test_an_agents_settings_are_its_own_and_are_in_the_record(server):
    write_config(
        llms={"default": server.llm(temperature=0.2, top_p=0.9)},
        root={"role_prompt": "x", "settings": {"temperature": 1}},
    )
    assert thaw(freeze(config := load_config("conjure.yaml")), config.folder) == config
    with Runtime.from_config("conjure.yaml") as rt:
        for agent in (
            "root",
            *(rt.spawn("root", AgentSpec("y", settings=own)) for own in (None, {"max_tokens": 50})),
        ):
            rt.ask(agent, "Go.", timeout_s=60)
    sent = [(one.body["temperature"], one.body["top_p"], one.max_tokens) for one in server.requests]
    assert sent == [(1, 0.9, 16_384), (0.2, 0.9, 16_384), (0.2, 0.9, 50)]
    assert_replays(rt.session_dir, config="conjure.yaml")
    Path("conjure.yaml").write_text(Path("conjure.yaml").read_text().replace('"top_p": 0.9', '"top_p": 0.5'))
    with pytest.raises(AssertionError, match=r"\+top_p: 0.5"):
        assert_replays(rt.session_dir, config="conjure.yaml")


def test_a_role_has_settings(server):
    server.respond = lambda request: call("Submit", content="Done.")
    write_config(
        llms={"default": server.llm()}, org={"agents": [{"role": "Lead", "settings": {"effort": "high"}}]}
    )
    assert report("run", "--task", "Go.")["result"] == "Done."
    assert server.requests[0].body["reasoning_effort"] == "high"


@pytest.mark.parametrize(
    "settings", [{"temprature": 1}, {"effort": "huge"}, {"extra_body": {"max_tokens": 10**6}}]
)
def test_a_wrong_setting_is_refused_from_python_and_from_a_file(server, settings):
    (name,) = settings
    with start(server.llm()) as rt, pytest.raises(RefusedError, match=name):
        rt.spawn("root", AgentSpec("x", settings=settings))
    for llm, root in ((settings, {}), ({}, {"settings": settings})):
        write_config(llms={"default": server.llm(**llm)}, root={"role_prompt": "x", **root})
        with pytest.raises(ConfigError, match=f"line .*{name}"):
            load_config("conjure.yaml")


def test_a_model_can_choose_effort_but_no_extra_body(server):
    def respond(request):
        if "boss" not in request.system or request.steps == 2:
            return "ok"
        settings = {"extra_body": {"service_tier": "priority"}} if request.steps else {"effort": "low"}
        return call("Call", body="Go.", spec={"role_prompt": "x", "settings": settings})

    server.respond = respond
    with start(server.llm()) as rt:
        ask(rt)
    assert server.requests[1].body["reasoning_effort"] == "low"
    assert "Only the user" in server.requests[-1].results[0].text


@pytest.mark.parametrize(
    ("provider", "model", "name", "value"),
    [
        ("anthropic", SONNET, "temperature", 0.2),
        ("anthropic", SONNET, "thinking", 2048),
        ("anthropic", "claude-opus-5-5", "thinking", False),
        ("anthropic", "claude-opus-4-6", "effort", "xhigh"),
        ("anthropic", "claude-haiku-4-5-20251001", "effort", "low"),
        ("bedrock", f"global.anthropic.{SONNET}", "top_p", 0.5),
        ("openrouter", "anthropic/claude-sonnet-5.5", "temperature", 0.2),
        ("openai", "gpt-6.2-sol", "temperature", 0.2),
        ("openai", "gpt-4o", "effort", "low"),
        ("groq", "qwen", "thinking", 2048),
    ],
)
def test_check_and_run_name_a_setting_that_the_model_does_not_take(server, provider, model, name, value):
    for llm, root, where in (
        ({name: value}, {}, "llms.default"),
        ({}, {"settings": {name: value}}, "root.settings"),
    ):
        write_config(
            llms={"default": server.llm(provider, model=model, **llm)}, root={"role_prompt": "x", **root}
        )
        (problem,) = report("check", code=2)["problems"]
        assert f"{where}.{name}: {model} does not take this." in problem
    assert "does not take this" in conjure("run", "--task", "Go.", code=2).stderr and not server.requests


def test_a_setting_that_a_server_rejects_is_never_dropped_and_can_be_mended(server):
    rejection = http_error(400, "Unsupported parameter: 'reasoning.effort' is not supported with this model.")
    server.respond = lambda request: rejection if "reasoning" in request.body else "ok"
    write_config(
        llms={"default": server.llm("openai")}, root={"role_prompt": "x", "settings": {"effort": "low"}}
    )
    assert "Change the setting effort" in report("run", "--task", "Go.", code=1)["reason"]
    write_config(llms={"default": server.llm("openai")}, root={"role_prompt": "x"})
    assert (report("resume", "latest")["result"], len(server.requests)) == ("ok", 2)


def test_money_may_lower_the_cap_but_never_a_thinking_budget(server):
    llm = server.llm("anthropic", model="claude-haiku-4-5", thinking=10_000)
    with start(llm, {"budget": 0.1, "tools": []}) as rt, pytest.raises(Paused, match=r"It needs \$0.15"):
        ask(rt)
    with start(llm, {"budget": 0.2, "tools": []}) as rt:
        assert ask(rt) == "ok"
    (request,) = server.requests
    assert request.body["thinking"]["budget_tokens"] == 10_000 < request.max_tokens < 14_000


@pytest.mark.parametrize(
    ("provider", "entry", "advice"),
    [
        (
            "anthropic",
            {"model": "claude-sonnet-4-5", "thinking": 40_000},
            "below max_tokens, which is 32,000",
        ),
        ("openai", {"model": "gpt-6.2-sol", "effort": "high", "thinking": False}, "cannot be off"),
        ("openai", {"model": "gpt-5", "extra_body": {"service_tier": "priority"}}, "service_tier raises"),
        ("anthropic", {"model": SONNET, "extra_body": {"cache_control": {"ttl": "1h"}}}, "ttl raises"),
    ],
)
def test_a_setting_that_would_be_changed_or_mispriced_is_named(server, provider, entry, advice):
    llm = {"provider": provider, "base_url": server.url, **entry}
    write_config(llms={"default": llm})
    assert advice in conjure("check", code=2).output
    if "extra_body" in entry:
        write_config(llms={"default": llm | {"pricing": {"input": 6, "output": 30}}})
        conjure("check")


def test_a_summary_is_made_under_the_agents_settings_and_the_entrys_extra_body():
    root = {"tools": [], "settings": {"temperature": 0, "extra_body": {"provider": {"sort": "price"}}}}
    with (
        ModelServer(lambda request: "ok", context_window=4000) as server,
        start(server.llm("openai_compatible", extra_body={"provider": {"zdr": True}}), root) as rt,
    ):
        for n in range(20):
            ask(rt, f"{n} " + "chat " * 200)
    assert any(request.system.startswith("Summarise") for request in server.requests)
    for request in server.requests:
        assert (request.body["temperature"], request.body["provider"]) == (0, {"zdr": True, "sort": "price"})


@pytest.mark.parametrize(
    ("provider", "entry", "wire"),
    [
        ("azure", {"model": "my-deployment"}, "responses"),
        ("azure", {"model": "my-deployment", "api_version": "2025-04-01-preview"}, "responses"),
        ("bedrock", {"model": f"anthropic.{SONNET}"}, "anthropic"),
        ("bedrock", {"model": f"global.anthropic.{SONNET}"}, "anthropic"),
        ("vertex", {"model": SONNET}, "anthropic"),
        ("vertex", {"model": "gemini-3.8-flash"}, "chat"),
    ],
)
def test_a_cloud_runs_a_tool_with_thinking(monkeypatch, provider, entry, wire):
    monkeypatch.setenv("CLOUD_KEY", "a-dummy-key")
    with (
        ModelServer([call("Recv").thinking("hm"), "done"], key="a-dummy-key") as server,
        start(server.llm(provider, api_key_env="CLOUD_KEY", **entry)) as rt,
    ):
        assert ask(rt) == "done"
    last = server.requests[-1]
    assert (last.wire, last.model.removeprefix("google/"), len(last.messages[1].thoughts)) == (
        wire,
        entry["model"],
        1,
    )
    assert rt.total_cost() == server.cost and ("api-key" in last.headers) == (provider == "azure")


@pytest.mark.parametrize("model", [f"anthropic.{SONNET}", f"us.anthropic.{SONNET}"])
def test_bedrock_signs_with_aws_keys_and_has_a_price(server, model):
    Path(".env").write_text("AWS_ACCESS_KEY_ID=AKIDUMMY\nAWS_SECRET_ACCESS_KEY=a-dummy-secret\n")
    with start(server.llm("bedrock", model=model, pricing=None), {"budget": 1}) as rt:
        assert ask(rt) == "ok"
    assert server.requests[0].headers["authorization"].startswith("AWS4-HMAC-SHA256 Credential=AKIDUMMY/")
    assert rt.total_cost() > 0


def test_a_clouds_wrong_key_is_named(monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "the-wrong-key")
    with (
        ModelServer(key="another") as server,
        start(server.llm("azure")) as rt,
        pytest.raises(Paused, match="AZURE_OPENAI_API_KEY"),
    ):
        ask(rt)


@pytest.mark.parametrize(
    ("entry", "advice"),
    [
        ({"provider": "azure", "model": "m"}, "AZURE_OPENAI_API_KEY is not set"),
        ({"provider": "bedrock", "model": "m"}, "needs region"),
        ({"provider": "vertex", "model": "m"}, "needs project"),
        ({"provider": "vertex"}, "names no model"),
        ({"provider": "openai", "region": "eu"}, "only for bedrock and vertex"),
    ],
)
def test_check_says_what_a_cloud_lacks(entry, advice):
    write_config(llms={"default": entry}, root={"role_prompt": "x"})
    assert advice in report("check", code=2)["problems"][0]


def test_check_names_ollamas_window(server):
    write_config(llms={"default": server.llm("ollama")}, root={"role_prompt": "x"})
    assert "OLLAMA_CONTEXT_LENGTH" in conjure("check").stdout
