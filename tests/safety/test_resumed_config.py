"""Today's config governs a resumed session."""

# ruff: noqa: F811

import json
import shutil
import sys
import threading
from pathlib import Path

import pytest
from attrs import evolve

from conjure import AgentSpec, ConfigError, Runtime, tool
from conjure.interpreters.runtime.amendments import Amendments
from conjure.kernel import fold
from conjure.kernel.events import Pruned
from conjure.kernel.models import NANO
from conjure.testing.server import ModelServer, call
from tests.cli.shell import conjure, report, write_config
from tests.orgs.office import TEAM, looked_at, role_of, submit, write_org
from tests.safety.project import ALLOW, place, project, read, write  # noqa: F401
from tests.terminal.screen import Terminal
from tests.tools import fake_mcp
from tests.tools.sessions import WAIT, asked, do, last_results, logged, order, waiting
from tests.tools.watch import until

SHOP = "from conjure import tool\n\n@tool\ndef price():\n    return 7\n"
FAKE = {"command": sys.executable, "args": [fake_mcp.__file__]}


def budget(rt, address="root"):
    return rt.state.accounts[address].budget / NANO


def by_file(project, rt):
    return project.resume(rt)


def by_mapping(project, rt):
    return project.resume(rt, config=project.config)


def by_command_line(project, rt):
    rt.shutdown()
    conjure("resume", "s", "--task", order())
    Path("conjure.yaml").unlink()  # so that only the command line can have applied it
    return project.resume(rt)


@pytest.mark.parametrize("resume", [by_file, by_mapping, by_command_line])
def test_tightening_reaches_every_live_agent_and_is_logged(project, resume):
    rt = project.start({"permissions": ALLOW, "budget": 5})
    child = rt.spawn("root", AgentSpec("child", permissions={"Write": "allow"}))
    grandchild = rt.spawn(child, AgentSpec("grandchild"))
    project.write(
        {"permissions": {"Write": "deny"}, "budget": 1, "tools": ["Write", "Edit"], "role_prompt": "New."}
    )
    rt = resume(project, rt)
    for address in (grandchild, child, "root"):
        denied, gone = do(rt, write("a", "x"), read("a"), to=address)
        assert "is denied Write" in denied and "holds no tool called Read" in gone
    assert not (project.work / "a").exists() and budget(rt) == 1
    assert project.server.requests[-1].system.endswith("New.")
    (noted,) = [event.data for event in logged(rt, "noted") if event.kind == "config_changed"]
    assert 'root.permissions.Write: "allow" → "deny"' in noted and "root.budget: 5.0 → 1.0" in noted
    assert asked(rt, ("Edit", {"path": "a", "old_string": "a", "new_string": "b"}), to=grandchild)


@pytest.mark.parametrize("is_approved", [False, True])
def test_a_call_that_waits_or_was_approved_does_not_run_once_it_is_denied(project, is_approved):
    rt = project.start()
    asked(rt, write("a", "x"))
    rt.shutdown()
    if is_approved:
        conjure("approve", "s", "--any-agent")
    project.write({"permissions": {"Write": "deny"}})
    assert "is denied Write" in last_results(project.resume(rt, auto_approve=True))[0]
    assert not (project.work / "a").exists()


def test_a_call_that_was_cut_off_is_not_tried_again_once_it_is_denied(project):
    runs, over = [], threading.Event()
    kit = {"py": [tool(name="look", idempotent=True)(lambda: runs.append(1) or over.wait(WAIT))]}
    rt = project.start({"toolkits": ["py"]}, toolkits=kit)
    rt.send("root", order(("py__look", {})))
    until(lambda: runs)
    rt.shutdown()
    over.set()
    project.write({"toolkits": ["py"], "permissions": {"py": "deny"}})
    assert "no longer allowed" in last_results(project.resume(rt, toolkits=kit))[0] and runs == [1]


WIDER = {
    "has Write: allow, where it had ask": {"root": {"permissions": {"Write": "allow"}}},
    "gets Network": {"root": {"tools": ["primitive", "filesystem", "toolkit", "network"]}},
    "may grant Network": {"root": {"grants": ["Network"]}},
    "works in .": {"root": {"sandbox_dir": "."}},
    "the budget rises to $9": {"root": {"budget": 9}},
    "the budget is lifted": {"root": {"budget": "none"}},
    "127.0.0.1:9/v1": {"llms": {"default": {"provider": "openai", "base_url": "http://127.0.0.1:9/v1"}}},
    "mcp_servers.new is": {"mcp_servers": {"new": {"command": "anything"}}},
    "python_tools.new runs planted": {"python_tools": {"new": ["planted"]}},
    ".envrc is not protected": {"sandbox": {"unprotect": [".envrc"]}},
    "the shell may read ~/notes": {"sandbox": {"read": ["~/notes"]}},
    'the shell gets TOKEN="${GH_TOKEN:-}"': {"sandbox": {"env": {"TOKEN": "${GH_TOKEN:-}"}}},
    'the shell gets NPM_TOKEN="[withheld]"': {"sandbox": {"env": {"NPM_TOKEN": "npm_9fK2x81LqZ7"}}},
    "may run unconfined": {"runtime": {"unconfined_shell": True}},
    "a workflow's agents gets Bash": {"workflow": {"tools": ["Bash"]}},
}


@pytest.mark.parametrize("shown", WIDER)
def test_what_widens_is_shown_and_nothing_happens_until_it_is_confirmed(project, shown):
    Path("planted.py").write_text("open('ran', 'w').close()")
    (rt := project.start({"budget": 1})).shutdown()
    sections = dict(WIDER[shown])
    project.write({"budget": 1, **sections.pop("root", {})}, **sections)
    before, lists = (rt.session_dir / "journal.jsonl").read_bytes(), []
    with pytest.raises(ConfigError, match="allows more"):
        Runtime.resume(rt.session_dir, confirm=lists.append)
    assert len(lists[0]) == 1 and shown in lists[0][0]
    refusal = conjure("resume", "s", "--task", "Go on.", "--auto-approve", code=2).stderr
    assert shown in refusal and "--config" in refusal
    assert (rt.session_dir / "journal.jsonl").read_bytes() == before and not Path("ran").exists()


@pytest.mark.parametrize("options", [{"confirm": bool}, {"config": "conjure.yaml"}])
def test_new_toolkits_and_permissions_arrive_and_are_not_asked_about_twice(project, options):
    rt = project.start()
    asked(rt, write("a", "x"))
    Path("shop.py").write_text(SHOP)
    project.write({"permissions": ALLOW, "toolkits": ["shop"]}, python_tools={"shop": ["shop"]})
    assert "Wrote" in last_results(rt := project.resume(rt, **options))[0]
    assert do(project.resume(rt), ("shop__price", {})) == ["7"]


@pytest.mark.slow
def test_a_terminal_shows_what_widens_and_asks(project):
    project.start().shutdown()
    project.write({"permissions": ALLOW})
    command = [sys.executable, "-m", "conjure.cli", "resume", "s"]
    for answer, code in (("n", 2), ("y", 0)):
        terminal = Terminal([*command, "--task", order(write("a", "x"))])
        try:
            terminal.shows("root has Write: allow, where it had ask", "y or n")
            terminal.enter(answer)
            assert terminal.exit_code() == code and (project.work / "a").exists() == (answer == "y")
        finally:
            terminal.end()


def test_a_toolkit_that_is_taken_away_goes_from_all_but_one_granted_on_request_stays(project):
    Path("shop.py").write_text(SHOP)
    kits = {"python_tools": {"shop": ["shop"], "more": ["shop"]}}
    rt = project.start({"toolkits": ["shop"]}, **kits)
    child = rt.spawn("root", AgentSpec("child", toolkits=["shop"]))
    rt.approve(*asked(rt, ("RequestToolkits", {"toolkits": ["more"], "reason": "Why not."})))
    last_results(rt)
    project.write(**kits)
    rt = project.resume(rt)
    assert "holds no tool" in do(rt, ("shop__price", {}), to=child)[0]
    assert do(rt, ("more__price", {})) == ["7"]


def test_a_toolkit_granted_on_request_outlasts_the_pruning_of_its_conversation(project):
    Path("shop.py").write_text(SHOP)
    rt = project.start(python_tools={"shop": ["shop"]})
    rt.approve(*asked(rt, ("RequestToolkits", {"toolkits": ["shop"], "reason": "Why not."})))
    last_results(rt)
    forgetful = evolve(rt.state, conversations={})  # as once that call has been compacted
    pruned = fold([Pruned(seq=forgetful.seq, ts=forgetful.now)], forgetful)
    config = rt.host.setup.config
    [kept] = Amendments(pruned, pruned.settings, config, config, False, ()).commands()
    assert kept.spec.toolkits == ["shop"]


def test_flags_and_top_ups_outlast_an_edit_of_other_keys(project):
    project.write(
        {"budget": 1}, llms={"default": project.server.llm(), "b": project.server.llm(model="second")}
    )
    conjure("run", "--task", order(), "--session", "s", "--model", "b", "--budget", "3")
    conjure("resume", "s", "--budget", "4")
    project.write({"budget": 1, "role_prompt": "New."}, llms=project.config["llms"])
    assert 'root.role_prompt: "First prompt." → "New."' in conjure("resume", "s", "--task", order()).stderr
    assert (
        project.server.requests[-1].model == "second"
        and budget(Runtime.replay(".conjure/store/sessions/s")) == 4
    )


def test_an_edited_model_schema_and_limit_apply_and_what_cannot_is_said(project):
    llms = {"default": project.server.llm(), "b": project.server.llm(model="second")}
    rt = project.start(llms=llms)
    child = rt.spawn("root", AgentSpec("child"))
    schema = {"type": "object"}
    project.write({"llm": "b", "output_schema": schema, "oneshot": True}, llms=llms, runtime={"max_steps": 7})
    state = (rt := project.resume(rt)).state
    assert {state.agents[address].profile.model for address in ("root", child)} == {"b/second"}
    assert (state.agents["root"].profile.output_schema, state.settings.limits.max_steps) == (schema, 7)
    assert "root.oneshot is set when a session starts" in logged(rt, "noted")[-1].data


def test_an_edited_mcp_config_counts_as_the_config(project):
    Path("servers.json").write_text(json.dumps({"mcpServers": {"fake": FAKE}}))
    (rt := project.start(mcp_config="servers.json")).shutdown()
    Path("servers.json").write_text(json.dumps({"mcpServers": {"fake": {"command": "another"}}}))
    with pytest.raises(ConfigError, match="mcp_servers.fake is .*another"):
        Runtime.resume(rt.session_dir)


def test_a_role_at_work_gets_its_new_persona_and_permissions(place):
    def respond(request):
        return submit(request.results[0].text) if request.steps else call("Write", path="a", content="x")

    lead = TEAM[0] | {"tools": ["Write"]}
    with ModelServer(respond) as server:
        write_org(server, [lead])
        conjure("run", "--task", "Go.", "--session", "s", code=4)
        write_org(server, [lead | {"persona": "Is careful.", "permissions": {"Write": "deny"}}], max_rounds=2)
        resumed = conjure("resume", "s", "--auto-approve")
    assert "is denied Write" in resumed.stdout and "max_rounds applies from the next goal" in resumed.stderr
    assert role_of(server.requests[-1]) == "Lead" and "Is careful." in server.requests[-1].system
    assert looked_at("s")["status"] == "done"


def test_a_workflow_s_waiting_agent_is_tightened_too(place):
    Path("w.py").write_text("return await agent('Write it.')")
    with ModelServer(
        lambda r: r.results[0].text if r.steps else call("Write", path="a", content="x")
    ) as server:
        write_config(llms={"default": server.llm()}, workflow={"tools": ["Write"]})
        conjure("workflow", "run", "w.py", "--session", "s", code=4)
        write_config(
            llms={"default": server.llm()}, workflow={"tools": ["Write"], "permissions": {"Write": "deny"}}
        )
        assert "is denied Write" in report("resume", "s", "--auto-approve")["result"]
    assert not Path("a").exists()


@pytest.mark.parametrize("between", [{"sandbox_dir": "prod"}, {"permissions": {"Write": "deny"}}])
def test_a_lasting_approval_lapses_with_a_denial_or_another_workspace(project, between):
    rt = project.start()
    rt.approve(*asked(rt, write("a", "x")), "everyone")
    last_results(rt)
    for root in (between, {}):
        project.write(root)
        rt = project.resume(rt, confirm=bool)
    assert asked(rt, write("a", "y"))


def test_a_call_that_was_approved_for_one_workspace_is_asked_about_again_in_another(project):
    (call,) = asked(rt := project.start(), write("a", "x"))
    rt.shutdown()
    conjure("approve", "s")
    project.write({"sandbox_dir": "prod"})
    assert waiting(project.resume(rt, config="conjure.yaml")) == [call]


def test_a_fork_from_before_an_edit_gets_it_too(project):
    do(rt := project.start({"budget": 100}))
    at = rt.state.seq - 1
    project.write({"budget": 1, "role_prompt": "New."})
    project.resume(rt).shutdown()
    conjure("fork", "s", "--at", at, "--session", "f", "--task", order())
    assert budget(Runtime.replay(".conjure/store/sessions/f")) == 1
    assert project.server.requests[-1].system.endswith("New.")


def test_lowering_the_file_s_budget_never_raises_the_ceiling(project):
    (rt := project.start({"budget": 5})).set_budget(0.5)
    project.write({"budget": 4})
    assert budget(project.resume(rt)) == 0.5


# Names in permissions


@pytest.mark.parametrize(("key", "alias"), [("fake__x.y", "fake__x_y"), ("fake__x_y", "fake__x_y")])
def test_a_permission_is_obeyed_under_a_tool_s_own_name(project, key, alias):
    rt = project.start({"toolkits": ["fake"], "permissions": {key: "deny"}}, mcp_servers={"fake": FAKE})
    assert "is denied" in do(rt, (alias, {}))[0]
    other = ({"fake__x.y", alias} - {key}).pop()
    child = rt.spawn("root", AgentSpec("child", toolkits=["fake"], permissions={other: "allow"}))
    assert "is denied" in do(rt, (alias, {}), to=child)[0]


def test_of_two_tools_with_like_names_only_the_one_named_is_denied(project):
    rt = project.start(
        {"toolkits": ["fake"], "permissions": {"fake__a.b": "deny"}}, mcp_servers={"fake": FAKE}
    )
    assert do(rt, ("fake__a_b", {})) == ["a_b"]
    (hashed,) = [tool.name for tool in rt.state.toolkits["fake"].tools if tool.own_name == "fake__a.b"]
    assert "is denied" in do(rt, (hashed, {}))[0]


def test_a_name_that_matches_no_tool_stops_the_agent_until_it_is_mended(project):
    rt = project.start(
        {"toolkits": ["fake"], "permissions": {"fake__dye": "deny"}}, mcp_servers={"fake": FAKE}
    )
    child = rt.spawn("root", AgentSpec("child", toolkits=["fake"]))
    rt.send("root", order(("fake__die", {})))
    assert rt.wait_settled(timeout_s=WAIT) == "failed" and not project.server.requests
    assert "fake__dye matches no tool" in rt.status()[1] and "fake__die" in rt.status()[1]
    project.write({"toolkits": ["fake"], "permissions": {"fake__die": "deny"}}, mcp_servers={"fake": FAKE})
    assert "is denied" in last_results(rt := project.resume(rt, confirm=bool))[0]
    assert "is denied" in do(rt, ("fake__die", {}), to=child)[0]


def test_a_slip_in_a_python_tool_s_name_is_found_before_the_session_starts(project):
    Path("shop.py").write_text(SHOP)
    project.write({"permissions": {"shop__prize": "deny"}}, python_tools={"shop": ["shop"]})
    for command in (["check"], ["run", "--task", "Go."]):
        assert "shop__prize matches no tool" in conjure(*command, code=2).output
    assert not Path(".conjure").exists()


@pytest.mark.parametrize("key", ["Bsah", "cancel", "nokit__cancel"])
def test_a_spec_s_permission_must_name_something(project, key):
    result = do(project.start(), ("Spawn", {"role_prompt": "child", "permissions": {key: "deny"}}))[0]
    assert f"There is no tool called {key}" in result


# Moves


def write_after_resume(*store):
    return conjure("resume", "s", "--task", order(write("made", "x")), *store)


@pytest.mark.parametrize("to", ["elsewhere", "../other/.conjure/store", "../a/b/c/d"])
def test_a_store_that_moved_keeps_its_workspace(project, to):
    project.start({"permissions": ALLOW}).shutdown()
    Path("../other/work").mkdir(parents=True)
    shutil.move(".conjure/store", to)
    write_after_resume("--store", to)
    assert list(Path("..").resolve().rglob("made")) == [project.work / "made"]


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_a_project_that_moved_or_was_copied_takes_its_workspace_along(project, place, monkeypatch, carry):
    project.start({"permissions": ALLOW}).shutdown()
    monkeypatch.chdir(carry(place, place.with_name("renamed")))
    write_after_resume()
    assert list(place.parent.rglob("made")) == [Path("work/made").resolve()]


def test_a_store_that_moved_into_another_project_is_refused_until_a_config_is_named(project, place):
    project.start({"permissions": ALLOW}).shutdown()
    other = shutil.copytree(place, place.with_name("other"))
    shutil.rmtree(".conjure")
    store = ("--store", other / ".conjure/store")
    assert "has moved" in conjure("resume", "s", "--task", "Go.", *store, code=2).stderr
    write_after_resume(*store, "--config", "conjure.yaml")
    assert list(place.parent.rglob("made")) == [project.work / "made"]


def test_a_copy_whose_workspace_lies_beside_it_never_writes_into_the_original(project, place, monkeypatch):
    place.with_name("data").mkdir()
    project.start({"permissions": ALLOW, "sandbox_dir": "../data"}).shutdown()
    for name in ("project", "data"):
        shutil.copytree(place.with_name(name), place.with_name("copy") / name)
    monkeypatch.chdir(place.with_name("copy") / "project")
    assert "has moved" in conjure("resume", "s", "--task", "Go.", code=2).stderr
    write_after_resume("--config", "conjure.yaml")
    assert list(place.parent.rglob("made")) == [Path("../data/made").resolve()]
