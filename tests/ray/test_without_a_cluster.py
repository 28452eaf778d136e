"""What can be checked with no Ray running, or installed."""

import socket
import sys

import pytest

from conjure import ConfigError, Runtime
from conjure.interpreters.config.model import LlmConfig
from conjure.interpreters.executors.ray.calls import variables_for
from conjure.kernel import commands as cmd
from conjure.kernel.models import ToolSchema
from tests.kernel.table import Table

ON_RAY = {"llms": {"default": {"provider": "offline"}}, "root": {"role_prompt": "Help."}}


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)


def test_a_missing_extra_gives_the_install_command_and_leaves_no_session(tmp_path):
    with pytest.raises(ConfigError, match="'ray' extra. Run: .* install"):
        Runtime.from_config(ON_RAY | {"runtime": {"executor": "ray"}}, store_dir=tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_a_dry_run_needs_no_ray():
    with Runtime.from_config(ON_RAY | {"runtime": {"executor": "ray"}}, dry_run=True) as rt:
        assert "offline stand-in" in rt.ask("root", "Hello.", timeout_s=60)


def test_a_wrong_address_is_reported_before_ray_is_even_imported():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{deaf.getsockname()[1]}", "no port"):
            with pytest.raises(ConfigError, match=f"runtime.ray_address: cannot join .* at {address}"):
                Runtime.from_config(ON_RAY | {"runtime": {"executor": "ray", "ray_address": address}})


def test_a_worker_gets_only_the_variables_that_its_endpoint_names():
    llm = LlmConfig("openai", base_url="${URL:-x}", api_key_env="KEY", headers={"Team": "${TEAM_ID}"})
    env = dict.fromkeys(["URL", "KEY", "TEAM_ID", "TEAM", "OPENAI_API_KEY", "HOME"], "value")
    assert set(variables_for(llm, env)) == {"URL", "KEY", "TEAM_ID"}


@pytest.mark.parametrize(("idempotent", "attempts"), [(True, 3), (False, 1)])
def test_a_lost_tool_call_runs_again_only_if_that_is_safe(idempotent, attempts):
    table = Table(settings={"toolkits": ("kit",)}, role_prompt="model", toolkits=["kit"])
    table.do(cmd.ListToolkit("kit", (ToolSchema("kit__go", "", {"type": "object"}, idempotent),)))
    table.do(cmd.Send("@user", "root", "Go."))
    table.says("root", "", ("kit__go", {}))
    (key,) = sorted(table.d.tools)
    for attempt in range(1, attempts + 1):
        assert (table.d.tools[key].status, table.d.tools[key].attempt) == ("running", attempt)
        table.do(cmd.LoseTool(key, "Its worker was lost."))
    assert [outcome["code"] for outcome in table.results()] == ["interrupted"]
    assert not table.do(cmd.LoseTool(key, "Again."))["ok"]
    assert not table.do(cmd.FinishTool(key, "late"))["ok"]
    table.check()
