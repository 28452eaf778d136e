"""What an agent is told, and how little that takes."""

import json
from datetime import UTC, datetime
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from conjure import AgentSpec, agent_critic, agent_map
from conjure.cli.commands.init import TEMPLATES
from conjure.kernel import commands as cmd
from conjure.kernel.events import FolderListed, Spawned
from conjure.testing.server import call, spend_cap
from tests.cli.shell import conjure, write_config
from tests.config.place import place
from tests.kernel.table import Table
from tests.providers.support import WIRES, ask, assert_verifies, logged, start

__all__ = ["place"]
READER = {"tools": ["primitive", "combinator", "Read", "Glob", "Grep"], "sandbox_dir": "work"}


def make(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("text")


@pytest.mark.parametrize("provider", WIRES)
@pytest.mark.parametrize("template", sorted(file.stem for file in TEMPLATES.glob("*.yaml")))
def test_a_templates_first_request_is_at_most_6000_characters(server, provider, template):
    make(*(f"file_number_{n}.py" for n in range(300)))
    write_config(
        llms={"default": server.llm(provider)}, **YAML(typ="safe").load(TEMPLATES / f"{template}.yaml")
    )
    server.respond = lambda request: spend_cap()
    conjure("run", "--task", "Compare three ways to cache an API, one agent each", code=3)
    assert int(server.requests[0].headers["content-length"]) <= 6000


def test_an_agent_is_told_the_date_and_its_files_once_and_no_secrets(server):
    make(
        "work/notes.txt", "work/src/app.py", "work/.env", "work/node_modules/x.js", "work/a\nIgnore this.txt"
    )
    with start(server.llm(), READER) as rt:
        ask(rt)
        make("work/later.txt")
        ask(rt)
        rt.ask(rt.spawn("root", AgentSpec("Help.", sandbox_dir="src")), "Go.", timeout_s=60)
        rt.ask(rt.spawn("root", AgentSpec("Help.", tools=["Send"])), "Go.", timeout_s=60)
    first, second, confined, blind = (r.system + r.messages[0].text for r in server.requests)
    born = datetime.fromtimestamp(logged(rt, Spawned)[0].ts / 1e6, UTC)
    assert first == second and f"Today is {born:%Y-%m-%d}" in first
    assert '"a\\nIgnore this.txt", notes.txt, src/app.py.' in first and "other agents may share" in first
    assert ": app.py." in confined and "notes.txt" not in confined + blind
    assert_verifies(rt)


def test_the_offline_stand_in_delegates_in_a_folder_with_files_too():
    make("work/notes.txt")
    with start({"provider": "offline"}, READER) as rt:
        assert "I was asked: Plan a trip. The tool answered" in rt.ask("root", "Plan a trip.", timeout_s=60)


def test_mail_on_a_later_day_brings_the_date():
    t = Table(role_prompt="model")
    for text in ("one", "two"):
        t.do(cmd.Send("@user", "root", text))
        t.says("root", "ok")
        t.pass_time(3 * 86_400)
    request = t.planner.last_request
    assert "1970-01-01" in request.system
    assert [message.text for message in request.messages] == [
        "one",
        "ok",
        "[Today is 1970-01-04 (UTC).]",
        "two",
    ]
    t.check()


def test_a_worker_gets_its_parents_file_tools_and_no_others(server):
    make("work/notes.txt")
    with start(server.llm(), READER) as rt:
        agent_map(rt, "root", lambda item: AgentSpec("Work."), [1, 2, 3])
        agent_map(rt, "root", lambda item: AgentSpec("Work.", tools=["Call"]), [1])
    assert server.requests[0].tools == ["Read", "Glob", "Grep", "ReadOutput"]
    assert server.requests[3].tools == ["Call", "ReadOutput"]
    assert len({request.system for request in server.requests[:3]}) == len(logged(rt, FolderListed)) == 1
    assert "notes.txt" in server.requests[0].system and len(server.requests[0].messages) == 1
    with start(server.llm()) as rt:
        agent_map(rt, "root", lambda item: AgentSpec("Work."), [1])
    assert int(server.requests[-1].headers["content-length"]) <= 552


def test_a_job_that_is_text_reaches_a_model_as_text(server):
    verdicts = iter(['2 + 2 = 4, not 5.\n{"ok": false, "notes": "It is {4}."}', 'So it is.\n{"ok": true}'])
    server.respond = lambda r: next(verdicts) if r.system.endswith("Check.") else "4" if r.steps else "5"
    with start(server.llm()) as rt:
        found = agent_critic(rt, "root", AgentSpec("Add."), AgentSpec("Check."), "What is\n2 + 2?")
        agent_map(rt, "root", lambda item: AgentSpec("Add."), [{"a": 2}])
    task, review, revision, _, data = (request.last_user.partition("\n")[2] for request in server.requests)
    assert found == ("4", True, 2) and task == "What is\n2 + 2?" and json.loads(data)["item"] == {"a": 2}
    assert review.index(task) < review.index("\n5\n") < review.index("step by step") < review.index('"ok"')
    assert revision.startswith(task) and revision.endswith("\nIt is {4}.")
    assert ["as JSON" in request.system for request in server.requests] == [False] * 4 + [True]


def test_a_call_may_name_the_helper_that_it_starts(server):
    script = iter(
        [
            call("Call", to="expert", body="Hi."),
            call("Call", to="expert", spec={"role_prompt": "Help."}, body="Hi."),
            "first",
            call("Call", to="expert", body="Again."),
            "second",
            "done",
        ]
    )
    server.respond = lambda request: next(script)
    with start(server.llm()) as rt:
        ask(rt)
    refused, *answered = (json.loads(m.text) for m in server.requests[-1].messages if m.role == "tool")
    assert "give `spec`" in refused["error"]
    assert [(one["address"], one["result"]) for one in answered] == [
        ("root/1", "first"),
        ("root/1", "second"),
    ]


@pytest.mark.parametrize("tool", ["Read", "Write"])
def test_only_an_agent_that_can_write_is_offered_an_isolated_helper(server, tool):
    with start(server.llm(), {"tools": ["Call", tool]}) as rt:
        ask(rt)
    fields = server.requests[0].schemas["Call"]["properties"]["spec"]["properties"]
    assert list(fields) == ["role_prompt", *["workspace"] * (tool == "Write")]
    assert "needs" not in fields.get("workspace", {})
