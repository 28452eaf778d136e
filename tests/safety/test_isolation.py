"""One request, session or clock reading never leaks into another."""

# ruff: noqa: F811

import contextvars
import importlib
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from conjure import AgentSpec, Runtime, ScriptedEngine, WaitTimeout, tool
from conjure.interpreters.config.code import OPTIONAL_IMPORTS
from conjure.interpreters.orgs.launch import start_org
from conjure.testing.server import ModelServer
from tests.cli.shell import conjure
from tests.orgs.office import TEAM
from tests.safety.project import ALLOW, place, project, write  # noqa: F401
from tests.tools.sessions import WAIT, do, logged

USER = contextvars.ContextVar("user", default="nobody")


def test_a_tool_never_sees_another_request_s_context(project):
    barrier = threading.Barrier(2)

    async def who():
        return USER.get()

    rt = project.start(
        {"toolkits": ["py"]}, toolkits={"py": [who, tool(name="meet")(lambda: barrier.wait(WAIT))]}
    )

    def ask_as(name):
        USER.set(name)
        address = rt.spawn("root", AgentSpec(name, toolkits=["py"]))
        return do(rt, ("py__meet", {}), ("py__who", {}), to=address)[1]

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(ask_as, ["first", "second"])) == ["nobody", "nobody"]


def test_what_a_behaviour_sets_does_not_reach_the_next_on_its_thread():
    def behave(engine, prompt, mail):
        before = USER.get()
        USER.set(prompt)
        return before

    with Runtime(engine_factory=lambda *_: ScriptedEngine(behave)) as rt:
        rt.root(AgentSpec("root"))
        assert {rt.ask("root", f"user {n}", timeout_s=WAIT) for n in range(10)} == {"nobody"}


def test_two_configs_that_name_the_same_module_each_run_their_own(place):
    path, opened = list(sys.path), []
    with ModelServer() as server:
        for name in ("a", "b"):
            Path(name, "lib").mkdir(parents=True)
            Path(name, "lib/names.py").write_text(f"NAME = {name!r}")
            code = "def decide(org):\n    import lib.names\n    yield from ()\n    return lib.names.NAME\n"
            Path(name, "modes.py").write_text(code)
            config = {
                "llms": {"default": server.llm()},
                "org": {"deliberation": "modes:decide", "agents": TEAM},
            }
            Path(name, "conjure.yaml").write_text(json.dumps(config))
            opened.append(Runtime.from_config(f"{name}/conjure.yaml"))
        for name, rt in zip("ab", opened, strict=True):
            with rt:
                start_org(rt, "Go.")
                rt.wait_quiet(timeout_s=WAIT)
                assert rt.read_inbox("@user")[-1].body == name
    assert sys.path == path and not [name for name in sys.modules if name.split(".")[0] in ("modes", "lib")]


LAZY = """
from __future__ import annotations
from dataclasses import dataclass
from conjure import tool

@dataclass
class Order:
    count: int

@tool
def total(order: Order) -> int:
    from .rates import RATE
    import helper, pkgutil
    return order.count * RATE + helper.FEE + int(pkgutil.get_data(__package__, "tax"))
"""


def test_a_config_s_code_is_what_it_was_when_the_session_opened(project):
    Path("shop").mkdir()
    Path("shop/tax").write_text("100")
    for name, text in {"shop/tools.py": LAZY, "shop/rates.py": "RATE = 10", "helper.py": "FEE = 1"}.items():
        Path(name).write_text(text)
    rt = project.start({"toolkits": ["shop"]}, python_tools={"shop": ["shop.tools"]})
    for name in ("shop/tools.py", "shop/rates.py", "helper.py"):
        Path(name).write_text("raise SystemExit('planted')")
    assert do(rt, ("shop__total", {"order": {"count": 2}})) == ["121"]


def test_a_module_of_the_application_s_own_is_shared_with_it(project, place, monkeypatch):
    Path("app_tools.py").write_text(
        "from conjure import tool\nCALLS = []\n@tool\ndef note(): CALLS.append(1)"
    )
    monkeypatch.syspath_prepend(place)
    do(project.start({"toolkits": ["app"]}, python_tools={"app": ["app_tools"]}), ("app__note", {}))
    assert sys.modules.pop("app_tools").CALLS == [1]


def test_code_that_cannot_be_loaded_stops_the_run_before_it_starts(project):
    Path("shop.py").write_text("import missing_library")
    project.write({"toolkits": ["shop"]}, python_tools={"shop": ["shop"]})
    assert "missing_library" in conjure("run", "--task", "Go.", code=2).stderr and not project.server.requests


def test_a_file_that_an_agent_adds_beside_the_program_answers_no_import(project, monkeypatch):
    (project.work / "optional_package").mkdir()
    monkeypatch.syspath_prepend(project.work)
    rt = project.start({"permissions": ALLOW})
    planted = "raise SystemExit('planted')"
    do(rt, write("optional_speedup.py", planted), write("optional_package/__init__.py", planted))
    assert all(
        "read-only" in result
        for result in do(rt, write("json.py", planted), write("mcp/__init__.py", planted))
    )
    importlib.invalidate_caches()
    for name in ("optional_speedup", "optional_package"):
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(name)
    rt.shutdown()
    assert importlib.util.find_spec("optional_speedup")


@pytest.mark.parametrize("is_resumed", [False, True])
def test_deadlines_keep_working_after_the_clock_jumps_ahead_and_back(tmp_path, monkeypatch, is_resumed):
    over, real = threading.Event(), time.time_ns
    options = {"engine_factory": lambda *_: ScriptedEngine(lambda *_: over.wait(WAIT))}
    with monkeypatch.context() as jump:
        jump.setattr(time, "time_ns", lambda: real() + 86_400 * 10**9)
        rt = Runtime(store_dir=tmp_path, **options)
        rt.root(AgentSpec("root"))
    if is_resumed:
        rt.shutdown()
        rt = Runtime.resume(rt.session_dir, **options)
    with rt, pytest.raises(WaitTimeout):
        rt.ask("root", "Go.", timeout_s=0.05)
    over.set()


@pytest.mark.parametrize(
    ("has_child", "args", "named"),
    [
        (False, {"timeout_s": 1e9}, "No other agent is alive"),
        (True, {"timeout_s": 1e9}, "at most 3600"),
    ],
)
def test_a_model_s_endless_wait_is_refused_at_once(project, has_child, args, named):
    rt = project.start()
    if has_child:
        rt.spawn("root", AgentSpec("idle"))
    assert named in do(rt, ("WaitFor", args))[0] and not logged(rt, "timer_set")[1:]


def test_what_a_tool_given_from_python_imports_is_read_only(project, monkeypatch):
    (project.work / "app_shop.py").write_text("def price():\n    import app_rates\n    return app_rates.RATE")
    (project.work / "app_rates.py").write_text("RATE = 7")
    monkeypatch.syspath_prepend(project.work)
    kit = {"shop": [importlib.import_module("app_shop").price]}
    rt = project.start({"permissions": ALLOW, "toolkits": ["shop"]}, toolkits=kit)
    *refused, price = do(rt, write("app_rates.py", "RATE = 0"), write("trio.py", ""), ("shop__price", {}))
    assert all("read-only" in text for text in refused) and price == "7"


MISSED_IMPORTS = """
import importlib, json, pkgutil, sys
missed = set()
class Last:
    def find_spec(name, path=None, target=None):
        missed.add(name)
sys.meta_path.append(Last)
import conjure.cli.commands.main
import anthropic, jsonschema, mcp.server, openai, prompt_toolkit, rich.markdown, uvicorn
from conjure import Runtime
from conjure.testing.server import ModelServer
with ModelServer() as server:
    for provider in ("anthropic", "openai", "openai_compatible"):
        with Runtime.from_config({"llms": {"a": server.llm(provider)}, "root": {"role_prompt": "Hi."}}) as rt:
            rt.ask("root", "Hi.")
print(json.dumps([name for name in missed if "." not in name and name not in sys.stdlib_module_names]))
"""


@pytest.mark.slow
def test_the_list_of_optional_imports_is_complete():
    done = subprocess.run([sys.executable, "-c", MISSED_IMPORTS], capture_output=True, check=True)
    assert set(json.loads(done.stdout)) - set(OPTIONAL_IMPORTS) == set()


def test_a_star_import_finds_the_modules_that_a_package_lists(project):
    Path("kit").mkdir()
    Path("kit/__init__.py").write_text("__all__ = ['rates']")
    Path("kit/rates.py").write_text("RATE = 7")
    Path("shop.py").write_text("from kit import *\ndef price():\n    return rates.RATE")
    rt = project.start({"toolkits": ["shop"]}, python_tools={"shop": ["shop:price"]})
    assert do(rt, ("shop__price", {})) == ["7"]
