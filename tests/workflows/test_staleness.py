"""A finished call is reused unless it saw a file that the user, or an earlier step, has changed since."""

# ruff: noqa: F811

import os
import subprocess
import sys
from pathlib import Path

import pytest

from conjure import AgentSpec, Runtime, durable
from conjure.interpreters.tools.protection import git as protected
from conjure.testing import assert_replays
from tests.cli.shell import conjure, report, write_config
from tests.files.support import PERMISSIONS, WAITING, bash, put, saving_meanwhile, watchable  # noqa: F401
from tests.safety.project import edit, project, read, write  # noqa: F401
from tests.tools.sessions import order, results

SESSION = Path(".conjure/store/sessions/s")
CHECK = bash("cat code/*")  # as a test runner does, it names no file
GREP = "Grep", {"pattern": "old"}


def agent(*steps, **options):
    return f"await agent({order(*steps)!r}, **{options!r})"


def apart(*steps):
    return agent(*steps, workspace="isolated", label="apart")


MERGE = "await merge('apart')"


class Workflow:
    """In the current folder, which also holds the config, the script and the store."""

    def __init__(self, server):
        self.server = server
        policy = {"tools": ["filesystem"], "permissions": PERMISSIONS}
        runtime = {"unconfined_shell": True, "durability": "os"}
        write_config(llms={"default": server.llm()}, workflow=policy, runtime=runtime)
        put(".", {"code/a": "old a", "code/b": "old b", "local": "old", ".gitignore": "local\nbuild\n"})

    def counted(self, work):
        """How many agents it started."""
        before = len(self.server.requests)
        self.result = work()
        return sum(not request.turn_steps for request in self.server.requests[before:])

    def run(self, *calls, comment=""):
        Path("w.py").write_text(f"return [{', '.join(calls)}]  # {comment}")
        return self.counted(lambda: report("workflow", "run", "w.py", "--session", "s")["result"])

    def call(self, function):
        with Runtime.open("s", "conjure.yaml") as rt:
            return self.counted(lambda: rt.run(function))

    def warnings(self):
        events = Runtime.replay(SESSION).events()
        return [event.data for event in events if event.wire == "noted" and event.kind == "warning"]


@pytest.fixture
def flow(project, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    yield Workflow(project.server)
    assert_replays(SESSION)


def replace_by_an_older_file():
    put(".", {"code/a": "new a"})
    os.utime("code/a", (1, 1))


CHANGES = {
    "edited": lambda: put(".", {"code/a": "new a"}),
    "deleted": lambda: put(".", {"code/a": None}),
    "older": replace_by_an_older_file,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "change"),
    [
        *((agent(CHECK), change) for change in CHANGES),
        (apart(CHECK), "edited"),
        (apart(read("code/a")), "deleted"),
        (apart(GREP), "older"),
    ],
    ids=lambda value: value[:30],
)
def test_the_user_s_change_makes_a_call_run_again_once(flow, call, change):
    calls = call, agent(read("code/b"))
    assert flow.run(*calls) == 2 and "old a" in flow.result[0]
    put(".", {"build/out": "ignored", "code/__pycache__/a.pyc": ""})
    Path("code/a").touch()
    assert flow.run(*calls) == 0
    CHANGES[change]()
    assert flow.run(*calls) == 1 and "old a" not in flow.result[0]
    assert flow.run(*calls) == 0
    assert [text for text in flow.warnings() if "changed" in text] == [
        "code/a has changed, so calls that saw it run again."
    ]


@pytest.mark.slow
def test_the_user_s_change_during_a_command_counts(flow, watchable):
    call = agent(bash(f"cat code/*; if grep -q 'old a' code/a; then {WAITING}; fi"))
    with saving_meanwhile(".", {"code/a": "new a"}):
        assert flow.run(call) == 1 and "old a" in flow.result[0]
    assert flow.run(call) == 1 and "new a" in flow.result[0]
    assert flow.run(call) == 0


@pytest.mark.slow
def test_no_change_by_a_call_or_a_later_one_counts(flow):
    calls = [
        agent(read("code/a"), read("local"), read("build/out"), GREP, ("Glob", {"pattern": "**"})),
        apart(
            read("local"), edit("local", "old", "own"), read("local"), write("code/c", "old c"), GREP, CHECK
        ),
        agent(CHECK),  # the isolated agent is before it, but the merge is not
        MERGE,
        agent(edit("code/a", "old", "new"), bash("rm code/b; mkdir build; echo old > build/out")),
        agent(read("local"), edit("local", "old", "new")),
    ]
    assert flow.run(*calls) == 5
    first = flow.result
    assert flow.run(*calls) == 0 and flow.result == first


@pytest.mark.slow
def test_the_user_s_change_counts_though_a_later_call_changed_that_file_too(flow):
    calls = (
        agent(read("code/a"), read("local")),
        agent(write("code/a", "new"), read("local"), write("local", "new")),
    )
    flow.run(*calls)
    for name in ("code/a", "local"):
        put(".", {name: "the user's"})
        flow.run(*calls)
        assert results(flow.result[0])[name == "local"] == "the user's"


@pytest.mark.slow
def test_a_change_that_a_call_had_seen_before_it_was_recorded_does_not_count(flow):
    flow.run(agent(write("other", "x")))
    put(".", {"code/a": "the user's"})
    editing = agent(read("code/a"), edit("code/a", "user's", "user's own"))
    assert (flow.run(editing), flow.run(editing)) == (1, 0)


@pytest.mark.slow
def test_a_change_before_the_first_checkpoint_counts(flow):
    flow.run(reading := agent(read("code/a")))
    put(".", {"code/a": "the user's"})
    flow.run(appending := agent(bash("echo more >> code/a")))
    assert flow.run(reading, appending) == 1 and "the user's" in flow.result[0]


@pytest.mark.slow
def test_a_merge_that_is_now_before_a_call_makes_it_run_again(flow):
    fix = apart(write("code/c", "new c"))
    flow.run(fix, agent(CHECK))
    assert flow.run(fix, MERGE, agent(CHECK)) == 1 and "new c" in flow.result[2]
    assert flow.run(fix, MERGE, agent(CHECK)) == 0


@pytest.mark.slow
def test_an_undo_is_the_user_s_change(flow):
    flow.run(making := agent(bash("echo made > code/c")))
    conjure("undo", "s")
    assert flow.run(making) == 1 and Path("code/c").exists()


@pytest.mark.slow
def test_an_ignored_file_that_an_isolated_agent_read_counts(flow):
    put(".", {".venv/pyvenv.cfg": "", ".venv/lib/library.py": "old"})
    reading = apart(read("local"), read(".venv/lib/library.py"), GREP)
    assert (flow.run(reading), flow.run(reading)) == (1, 0)
    put(".", {"local": "new"})
    assert flow.run(reading) == 1


@pytest.mark.slow
def test_the_script_and_the_run_s_output_are_no_part_of_the_work(flow):
    calls = agent(GREP, ("Glob", {"pattern": "**"})), agent(CHECK)

    def redirected(name):
        with open(f"{name}.json", "w") as result, open(f"{name}.log", "w") as progress:
            argv = [sys.executable, "-m", "conjure.cli", "workflow", "run", "w.py", "--session", "s"]
            subprocess.run(argv, stdout=result, stderr=progress, check=True)
        assert "old a" in Path(f"{name}.json").read_text()

    Path("w.py").write_text(f"return [{', '.join(calls)}]")
    assert flow.counted(lambda: redirected("first")) == 2
    put(".", {".w.py.swp": "an editor's"})
    assert flow.run(*calls, comment="an old script, edited") == 0
    put(".", {"code/w.py": "only its namesake"})
    assert flow.run(*calls) == 2


@pytest.mark.slow
def test_a_workflow_that_only_reads_needs_no_git_and_records_nothing(flow, monkeypatch):
    monkeypatch.setattr(protected, "program", lambda: None)
    calls = agent(read("code/a")), agent(GREP)
    flow.run(*calls)
    replace_by_an_older_file()
    assert (flow.run(*calls), flow.run(*calls)) == (2, 0)
    assert not (SESSION / "trees").exists() and len(flow.warnings()) == 1


@pytest.mark.slow
def test_without_git_no_edit_is_repeated_and_the_user_hears_what_is_unchecked(flow, monkeypatch):
    monkeypatch.setattr(protected, "program", lambda: None)
    calls = agent(read("code/a"), edit("code/a", "old", "older")), agent(bash("echo more >> code/b"))
    assert (flow.run(*calls), flow.run(*calls)) == (2, 0)
    assert "calls that ran commands are reused" in flow.warnings()[-1]
    put(".", {"code/a": "old, and the user's"})
    assert flow.run(*calls) == 1


@pytest.mark.slow
def test_each_request_of_a_conversation_is_judged_by_itself(flow):
    @durable
    async def function(ctx):
        helper = await ctx.spawn(AgentSpec("Help.", tools=["filesystem"]))
        await ctx.ask(helper, order(read("code/b")))
        tested = await ctx.agent(order(CHECK))
        await ctx.ask(helper, order(edit("code/b", "old", "new")))
        return tested, await ctx.ask(helper, order(read("code/a")))

    assert (flow.call(function), flow.call(function)) == (4, 0)
    put(".", {"code/a": "new a"})
    assert flow.call(function) == 2 and all("new a" in answer for answer in flow.result)


@pytest.mark.slow
def test_a_race_s_check_is_not_reused_after_the_code_has_changed(flow):
    @durable
    async def function(ctx):
        racer = AgentSpec(order(write("made", "x")), tools=["filesystem"])
        return await ctx.race([racer], "Go.", check="grep -rq 'old a' code")

    assert (flow.call(function), flow.call(function)) == (1, 0)
    put(".", {"code/a": "broken"})
    with pytest.raises(Exception, match="did not pass"):
        flow.call(function)


@pytest.mark.slow
def test_what_an_agent_mends_between_two_tries_of_its_script_counts(flow, project):
    script = f"verdict = {agent(CHECK)}\nassert 'new a' in verdict\nreturn verdict"
    running = "RunWorkflow", {"script": script}
    root = {"tools": ["filesystem", "workflow", "primitive"], "sandbox_dir": ".", "permissions": PERMISSIONS}
    policy = {"tools": ["filesystem"], "permissions": PERMISSIONS}
    project.write(root, workflow=policy, runtime={"unconfined_shell": True})
    task = order(running, edit("code/a", "old", "new"), running)
    failed, _, passed = results(report("run", "--session", "s", "--task", task)["result"])
    assert "AssertionError" in failed and "new a" in passed and "AssertionError" not in passed
