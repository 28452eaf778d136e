"""Scripts and durable functions get isolated copies, merges and domains, in whole sessions."""

# ruff: noqa: F811

import json
import os
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

from conjure import AgentFailed, AgentSpec, Runtime, durable
from conjure.interpreters.tools.bubblewrap import probe
from conjure.testing import assert_replays
from tests.cli.shell import conjure, report, write_config
from tests.files.support import LINES, PERMISSIONS, bash, changed, held, put
from tests.real import program, unavailable
from tests.safety.project import edit, project, write  # noqa: F401
from tests.tools.sessions import obey, order, results
from tests.tools.test_domains import site  # noqa: F401

SESSION = Path(".conjure/store/sessions/s")
TASKS = {
    "one": order(edit("a", "line 1\n", "changed 1\n"), write("new", "x")),
    "two": order(edit("a", "line 1\n", "other 1\n"), edit("a", "line 20", "changed 20")),
}
PROGRAMS = {
    "w.py": """
await parallel([agent(args[name], label=name, workspace="isolated") for name in args])
return [await changes("one"), await merge("one"), await merge("two"), await merge("two", mine=["a"])]
""",
    "w.js": """
await parallel(Object.keys(args).map((label) => agent(args[label], {label, workspace: "isolated"})));
return [await changes("one"), await merge("one"), await merge("two"), await merge("two", {mine: ["a"]})];
""",
    "merging.py": """
import asyncio
from conjure import AgentSpec, durable

@durable
async def main(ctx, args):
    two = await ctx.spawn(AgentSpec("Help.", tools=["filesystem"], workspace="isolated"))
    await asyncio.gather(ctx.agent(args["one"], label="one", workspace="isolated"), ctx.ask(two, args["two"]))
    first = [await ctx.changes("one"), await ctx.merge("one")]
    return [*first, await ctx.merge(two), await ctx.merge(two, mine=["a"])]
""",
}


def configure(project, **permissions):
    policy = {"tools": ["filesystem"], "permissions": PERMISSIONS | permissions, "sandbox_dir": "work"}
    runtime = {"unconfined_shell": True, "durability": "os"}
    write_config(llms={"default": project.server.llm()}, workflow=policy, runtime=runtime)


@pytest.fixture
def work(project, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    configure(project)
    put(".", PROGRAMS | {"work/a": LINES})
    yield project.work
    sys.modules.pop("merging", None)
    assert_replays(SESSION)
    conjure("audit", "s")


def command(name):
    target = "merging:main" if name == "merging.py" else name
    return "workflow", "run", target, "--args", json.dumps(TASKS), "--session", "s"


def logged(wire):
    return [event for event in Runtime.replay(SESSION).events() if event.wire == wire]


def contents(work):
    return {name: data.decode() for name, (_, data) in held(work).items()}


def assert_merged_once(work, result):
    seen, clean, refused, settled = result
    assert seen["files"] == ["a", "new"] and "-line 1\n+changed 1\n" in seen["diff"]
    assert [(one["merged"], one["files"], one["conflicts"]) for one in (clean, refused, settled)] == [
        *((True, ["a", "new"], []), (False, ["a"], ["a"]), (True, ["a"], []))
    ]
    assert "changed 1\n=======\nother 1\n" in refused["text"]
    assert contents(work) == {"a": changed(1, 20), "new": "x"}
    assert [one.paths for one in logged("files_recorded") if one.cause == "merged"] == [("a", "new"), ("a",)]
    assert not list(SESSION.glob("workspaces/copies/*"))


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_two_isolated_agents_are_merged_and_one_goes_through_a_conflict(project, work, name):
    assert_merged_once(work, report(*command(name))["result"])
    asked = len(project.server.requests)
    assert_merged_once(work, report(*command(name))["result"])
    assert len(project.server.requests) == asked


@pytest.mark.slow
def test_a_conflict_that_the_user_has_settled_is_merged_by_the_next_run(work):
    put(".", {"w.py": PROGRAMS["w.py"].replace(', await merge("two", mine=["a"])', "")})
    assert not report(*command("w.py"))["result"][2]["merged"]
    put(work, {"a": LINES})
    assert report(*command("w.py"))["result"][2]["merged"]
    assert (work / "a").read_text() == changed(20).replace("line 1\n", "other 1\n")


@pytest.mark.slow
@pytest.mark.parametrize("look", [("Read", {"path": "a"}), bash("cat a")])
@pytest.mark.parametrize("change", [Path.unlink, lambda file: file.write_text("reviewed")])
def test_what_a_later_step_does_to_a_file_does_not_have_its_reader_run_again(project, work, look, change):
    @durable
    async def job(ctx):
        answer = await ctx.agent(order(look))
        await ctx.step(change, work / "a")
        return answer

    def requests():
        with Runtime.open("s", "conjure.yaml") as rt:
            rt.run(job)
        return len(project.server.requests)

    first = requests()
    assert requests() == first
    put(work, {"a": "the user's"})
    assert requests() == 2 * first


# Counts each write to the log twice, before and after, from the first request for changes on.
KILLED_AT = """
import os, sys
from conjure.cli.commands.main import app
from conjure.interpreters.store.files import FileStore
left, append, has_begun = int(sys.argv.pop(1)), FileStore.append, False
def step():
    global left
    if has_begun and (left := left - 1) < 0:
        os.kill(os.getpid(), 9)
def counted(store, expected, lines):
    global has_begun
    has_begun |= b'"op":"changes"' in b''.join(lines)
    step()
    append(store, expected, lines)
    step()
FileStore.append = counted
app()
"""


@pytest.mark.real
@pytest.mark.parametrize("name", ["w.py", "merging.py"])
def test_after_a_kill_at_any_point_no_merge_is_lost_or_made_twice(work, name):
    for point in count():
        shutil.rmtree(".conjure", ignore_errors=True)
        put(work, {"a": LINES, "new": None})
        ran = subprocess.run(
            [sys.executable, "-c", KILLED_AT, str(point), *command(name)], capture_output=True
        )
        if not ran.returncode:
            break
        assert ran.returncode == -signal.SIGKILL, ran.stderr
        assert_merged_once(work, report(*command(name))["result"])
        assert_replays(SESSION)
    assert point >= 12


def attempt(word, *more):
    return AgentSpec(order(write("answer", word), write(word, "x"), *more), tools=["filesystem"])


def run_twice(project, function):
    with Runtime.open("s", "conjure.yaml") as rt:
        first, asked = rt.run(function), len(project.server.requests)
    with Runtime.open("s", "conjure.yaml") as rt:
        assert (rt.run(function), len(project.server.requests)) == (first, asked)
    assert len([one for one in logged("files_recorded") if one.cause == "merged"]) == 1
    assert not list(SESSION.glob("workspaces/copies/*"))
    return first


@pytest.mark.slow
def test_a_function_s_race_is_won_by_the_one_that_passes(project, work):
    @durable
    async def function(ctx):
        racers = [attempt("bad"), attempt("slow", bash("sleep 100")), attempt("good")]
        return (await ctx.race(racers, "Go.", check="grep good answer"))[0]

    assert run_twice(project, function) == 2
    assert contents(work) == {"a": LINES, "answer": "good", "good": "x"}


@pytest.mark.slow
def test_a_check_that_failed_the_run_is_tried_again(project, work):
    @durable
    async def function(ctx):
        return (await ctx.race([attempt("good")], "Go.", check="test -e .venv/installed"))[0]

    with Runtime.open("s", "conjure.yaml") as rt:
        with pytest.raises(AgentFailed, match="did not pass"):
            rt.run(function)
        put(work, {".venv/pyvenv.cfg": "", ".venv/installed": ""})
        asked = len(project.server.requests)
        assert (rt.run(function), len(project.server.requests)) == (0, asked)


@pytest.mark.slow
def test_a_function_s_ensemble_brings_the_changes_that_its_aggregator_chose(project, work):
    def respond(request):
        if "Combine." not in request.system:
            return obey(request)
        assert "+good" in request.last_user and "+bad" in request.last_user
        return json.dumps({"keep": 1}) if "Whose changes" in request.last_user else "The second."

    @durable
    async def function(ctx):
        return await ctx.ensemble([attempt("bad"), attempt("good")], "Go.", AgentSpec("Combine."))

    project.server.respond = respond
    assert run_twice(project, function) == "The second."
    assert contents(work) == {"a": LINES, "answer": "good", "good": "x"}


FETCHING = {
    "w.py": "return await agent(args, workspace='isolated')",
    "merging.py": "from conjure import durable\n@durable\nasync def main(ctx, args):\n"
    "    return await ctx.agent(args)",
}


@pytest.mark.real
@pytest.mark.parametrize("name", FETCHING)
def test_their_agents_reach_only_the_domains_that_the_config_allows(project, work, site, name):
    program("curl"), probe(os.defpath) or unavailable("A working bubblewrap")
    configure(project, **{"Network(localhost)": "allow"})
    put(".", FETCHING)
    task = order(*(bash(f"curl -sS --noproxy '' http://{h}:{site.port}") for h in ("localhost", "127.0.0.1")))
    named, other = results(report(*command(name), "--args", json.dumps(task))["result"])
    assert "hello" in named and "may not reach 127.0.0.1" in other
    assert len(site.requests) == len(logged("connected")) == 1
