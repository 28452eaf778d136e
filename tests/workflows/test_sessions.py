import json
from pathlib import Path

import pytest

from conjure import USER, Runtime, tool
from conjure.interpreters.records.fork import fork
from conjure.interpreters.records.verify import verify
from conjure.interpreters.store.files import FileStore
from conjure.interpreters.store.journal import Journal
from conjure.interpreters.store.reader import JournalReader
from conjure.interpreters.system import clock
from conjure.kernel import commands as cmd
from conjure.projections.workflow import workflow_lines
from conjure.testing.server import call
from tests.workflows.rig import prompt_of, until, until_done

EACH = "return await parallel([lambda word=word: agent(word) for word in args])"


def test_each_call_is_a_child_and_a_failure_is_none(rig):
    done = rig.run("""
        phase("Ask")
        same = await parallel([agent("a", label="self"), agent("a", label="x"), agent("broken", label="x")])
        finding("seen", count=2)
        log("half way")
        return [same, await agent("[1]", schema={"type": "array"}, model="other", phase="Shape")]
    """)
    assert (done["status"], done["result"]) == ("done", [["A", "A", None], [1]])
    assert done["reason"].startswith("1 of 4 agent calls failed") and "no good" in done["reason"]
    assert (done["agents"], done["cost_usd"]) == (5, pytest.approx(0.3))
    assert rig.requests[-1].model == "other-model" and rig.agents()["root/4"].profile.phase == "Shape"
    lines = workflow_lines(rig.view())
    assert lines[:3] == [
        "script.py: 4 calls: 3 done, 1 failed",
        "  Ask: 3 calls: 2 done, 1 failed",
        "  Shape: 1 call: 1 done",
    ]
    assert "no good" in lines[3] and lines[4:] == ["  finding: seen (count: 2)", "  log: half way"]


def test_a_bug_fails_the_run_and_ends_its_agents(rig):
    rig.held = {"slow"}
    failed = rig.run("slow = agent('slow')\nword = await agent('a')\nreturn word.missing")
    assert failed["status"] == "failed" and failed["reason"].startswith("script.py, line 3: AttributeError")
    assert all(agent.ended for key, agent in rig.agents().items() if key != "root")
    rig.wait_for(lambda: rig.in_flight == 0)
    assert rig.run("return await agent('a')")["result"] == "A" and rig.prompts().count("a") == 1


@pytest.mark.parametrize(
    ("option", "problem"),
    [
        ("tools=['Bash']", "cannot give Bash"),
        ("tools=['Raed']", "Did you mean Read"),
        ("model='gone'", "No model answers to gone"),
        ("schema={'type': 'nope'}", "not a JSON Schema"),
    ],
)
def test_what_the_kernel_refuses_is_a_bug_of_the_script(rig, option, problem):
    failed = rig.run(f"x = 1\nreturn await parallel([\n  lambda: agent('a', {option}),\n])")
    assert failed["status"] == "failed" and "line 3" in failed["reason"] and problem in failed["reason"]
    assert not rig.requests


def test_agents_read_the_current_folder_and_follow_the_config(rig):
    Path("note.txt").write_text("from the folder")
    rig.respond = lambda r: r.results[0].text if r.results else call("Read", path="note.txt")
    assert "from the folder" in rig.run("return await agent('read')")["result"]
    assert sorted(rig.requests[0].tools) == ["Glob", "Grep", "Read", "ReadOutput"]
    rig.respond = rig.echo
    rig.configure(workflow={"tools": ["Glob"]})
    rig.run("return await agent('narrowed')")
    assert list(rig.requests[-1].tools) == ["Glob", "ReadOutput"]
    assert "cannot give Read" in rig.run("await agent('a', tools=['Read'])")["reason"]


@pytest.mark.parametrize("name", ["script.py", pytest.param("script.js", marks=pytest.mark.real)])
def test_only_edited_and_failed_calls_run_again(rig, name):
    source = EACH if name.endswith("py") else "return await parallel(args.map((word) => () => agent(word)))"
    rig.run(source, name=name, args=["a", "a", "b", "broken"])
    rig.broken = set()
    again = rig.run(source, name=name, args=["broken", "c", "a", "a", "a"])
    assert again["result"] == ["BROKEN", "C", "A", "A", "A"] and again["reason"] is None
    assert rig.prompts(4) == ["a", "broken", "c"] and again["cost_usd"] == pytest.approx(0.6)
    assert rig.view()["counts"]["reused"] == 2 and verify(rig.folder).scripts == 2


@pytest.mark.slow
def test_the_key_is_prompt_resolved_model_schema_and_tools(rig):
    rig.run("await agent('1')")
    for same in ("label='x', phase='y'", "model='test-model'", "tools=['Read', 'Grep', 'Glob']"):
        rig.run(f"await agent('1', {same})")
    assert len(rig.requests) == 1
    rig.run("await parallel([agent('1', model='other'), agent('1', tools=[]), agent('1', schema={})])")
    assert len(rig.requests) == 4


def test_a_half_finished_agent_continues_and_one_edited_away_stays_asleep(rig):
    def respond(request):
        return (
            call("Glob", pattern="*")
            if "kept" in request.last_user and not request.steps
            else rig.echo(request)
        )

    rig.respond, rig.held = respond, {"kept", "dropped"}
    with rig.started(EACH, args=["a", "kept", "dropped"]) as rt:
        until_done(rt, 1)
        rig.wait_for(lambda: len(rig.requests) == 4)
    rig.release.set()
    done = rig.run(f"await agent('new')\n{EACH}", args=["kept", "a"])
    assert done["result"] == ["KEPT", "A"] and done["agents"] == 5
    assert [(prompt_of(request), request.steps) for request in rig.requests[4:]] == [("new", 0), ("kept", 1)]
    assert rig.agents()["root/3"].ended


def test_the_budget_pauses_the_run_and_spend_carries_over(rig):
    rig.configure(workflow={"budget": 0.35})
    words = list("abcdef")
    paused = rig.run(EACH, args=words)
    assert paused["status"] == "paused" and len(rig.requests) == 3
    source = (
        "await parallel([agent(w) for w in args])\nreturn [budget.total, budget.spent(), budget.remaining()]"
    )
    done = rig.run(source, args=words, first=[cmd.SetBudget(USER, "root", 1)])
    assert done["result"] == pytest.approx([1, 0.6, 0.4]) and rig.prompts() == words


def test_a_loop_on_the_budget_gets_its_results_back_after_a_crash(rig):
    rig.configure(workflow={"budget": 0.55})
    rig.held = {"n3"}
    source = (
        "seen = []\nwhile budget.remaining() > 0.2:\n  seen.append(await agent(f'n{len(seen)}'))\nreturn seen"
    )
    with rig.started(source):
        rig.wait_for(lambda: len(rig.requests) == 4)
    rig.release.set()
    assert rig.run(source)["result"] == ["N0", "N1", "N2", "N3"]


NESTED = """
    async def inner(scope):
        words = [await scope.agent(word) for word in args["words"]]
        return [words, scope.budget.total, round(scope.budget.spent(), 6)]
    return [await workflow("inner", inner, budget=args["budget"]), await agent("outer")]
"""


@pytest.mark.slow
def test_a_nested_budget_is_a_ceiling_across_executions(rig):
    done = rig.run(NESTED, args={"words": ["a", "b", "c"], "budget": 0.25})
    assert done["result"] == [[["A", "B", None], 0.25, 0.2], "OUTER"] and "budget of root/1" in done["reason"]
    assert rig.run(NESTED, args={"words": ["d"], "budget": 0.25})["result"][0] == [[None], 0.25, 0.2]
    raised = rig.run(NESTED, args={"words": ["a", "c", "d"], "budget": 0.35})
    assert raised["result"][0] == [["A", "C", None], 0.35, 0.3] and rig.prompts() == ["a", "b", "c", "outer"]


def test_an_agent_under_a_nested_budget_continues_after_a_crash(rig):
    rig.held = {"b"}
    with rig.started(NESTED, args={"words": ["a", "b"], "budget": 0.2}):
        rig.wait_for(lambda: len(rig.requests) == 2)
    rig.release.set()
    done = rig.run(NESTED, args={"words": ["a", "b"], "budget": 0.5})
    assert done["result"][0] == [["A", "B"], 0.5, 0.2] and done["agents"] == 5


@pytest.mark.parametrize("limit", [{"max_workflow_concurrency": 1}, {"max_agents": 4}])
def test_five_levels_finish_under_tight_caps(rig, limit):
    rig.configure(runtime=limit)
    done = rig.run("""
        def level(depth):
            def body(scope):
                if depth == 5:
                    return parallel([scope.agent("a"), scope.agent("b")])
                return scope.workflow("level", level(depth + 1), budget=1)
            return body
        return await parallel([workflow("top", level(1)) for _ in range(3)])
    """)
    assert done["result"] == [["A", "B"]] * 3 and rig.most_at_work() == 1
    assert max(address.count("/") for address in rig.agents()) == 6


def test_concurrency_reaches_its_cap_and_no_more(rig):
    rig.configure(runtime={"max_workflow_concurrency": 3})
    rig.held = {"w"}
    with rig.started(EACH, args=["w"] * 7) as rt:
        rig.wait_for(lambda: rig.in_flight == 3)
        assert len(rt.state.agents) == 4
        rig.release.set()
        assert rt.wait_settled(timeout_s=120) == "done"
    assert rig.most_at_work() == 3


def test_the_cap_on_calls_pauses_and_a_resume_goes_on(rig):
    rig.configure(runtime={"max_workflow_calls": 2})
    paused = rig.run(EACH, args=["a", "b", "c"])
    assert paused["status"] == "paused" and "max_workflow_calls (2)" in paused["reason"]
    assert rig.prompts() == ["a", "b"]
    with Runtime.resume(rig.folder) as rt:
        assert rt.wait_settled(timeout_s=120) == "done" and rt.state.agents["root"].answer == ["A", "B", "C"]
    rig.check(rt)


def test_ending_the_root_cancels_the_script_and_its_agents(rig):
    rig.held = {"w"}
    with rig.started(EACH, args=["w"] * 3) as rt:
        rig.wait_for(lambda: rig.in_flight == 3)
        rt.terminate("root")
        rig.wait_for(lambda: rig.in_flight == 0)
        assert rt.state.alive == 0 and not rt.state.work


def test_an_agent_runs_a_workflow_within_the_configs_allowance(rig):
    rig.configure(root={"role_prompt": "boss", "tools": ["workflow", "filesystem"], "budget": 5})
    scripts = [
        "await agent('a')\nawait agent('b', tools=['Bash'])",
        "return [await agent(args), budget.spent(), budget.remaining() < 5]",
        "return await agent(args)",
    ]

    def respond(request):
        if "boss" not in request.system:
            return rig.echo(request)
        if request.steps < len(scripts):
            return call("RunWorkflow", script=scripts[request.steps], args="a").with_usage(input=1, output=1)
        return "done"

    rig.respond = respond
    with Runtime.from_config("conjure.yaml") as rt:
        assert rt.ask("root", "go", timeout_s=120) == "done" and rt.state.alive == 1
    refused, mended, fresh = (message.json for message in rig.requests[-1].messages if message.role == "tool")
    assert "line 2" in refused["error"] and "cannot give Bash" in refused["error"]
    assert (mended["result"], fresh["result"]) == (["A", 0.1, True], "A")
    workers = [request for request in rig.requests if "boss" not in request.system]
    assert [sorted(request.tools) for request in workers] == [["Glob", "Grep", "Read", "ReadOutput"]] * 2
    rig.check(rt)


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("first + second", "second + first", "does otherwise"),
        ('"spent": 0.2', '"spent": 0.3', "does otherwise"),
        ('"answer": 1, "agent": "root/2"', '"answer": 1, "agent": "root/1"', "another call's result"),
        ('"AB"', '"ZZ"', "not what script.py returned"),
    ],
)
def test_verify_runs_the_script_again(rig, tmp_path, old, new, problem):
    rig.run("first = await agent('a')\nsecond = await agent('b')\nreturn [first + second, budget.spent()]")
    forged = tmp_path / "forged"
    forged.mkdir()
    disk = FileStore(forged)
    disk.own()
    journal = Journal(disk)
    for batch in JournalReader(rig.folder).raw_batches():
        journal.append_lines(json.loads(json.dumps(batch).replace(old, new)))
    journal.close()
    assert problem in verify(forged).divergence.what


def test_a_script_gives_no_toolkit_that_the_config_keeps_from_workflows(rig):
    @tool
    def ping() -> str:
        """Answers."""
        return "pong"

    root = {"role_prompt": "boss", "tools": ["workflow"], "toolkits": ["open", "closed"]}
    rig.configure(root=root, workflow={"toolkits": ["open"]})
    script = "await agent('a')\nawait agent('b', tools=['closed'])"
    asks = call("RunWorkflow", script=script).with_usage(output=1)
    rig.respond = lambda request: asks if "boss" in request.system and not request.steps else "ok"
    with Runtime.from_config("conjure.yaml", toolkits={"open": [ping], "closed": [ping]}) as rt:
        rt.ask("root", "go", timeout_s=120)
    _, worker, last = rig.requests
    assert list(worker.tools) == ["ReadOutput", "open__ping"]
    assert "cannot grant the toolkit closed" in last.results[0].text


@pytest.mark.real
def test_a_crash_after_any_write_resumes_to_the_same_result(rig):
    done = rig.run(NESTED, args={"words": ["a", "b"], "budget": 1})
    batches = list(JournalReader(rig.folder).batches())
    begun = next(n for n, batch in enumerate(batches) if batch.events[0].wire == "program_started")
    for batch in batches[begun:]:
        folder, before = fork(rig.folder, batch.events[-1].seq), len(rig.requests)
        paid = [e.reply.text.lower() for e in JournalReader(folder).events() if e.wire == "call_finished"]
        with Runtime.resume(folder) as rt:
            assert rt.wait_settled(timeout_s=120) == "done"
            (words, _, _), outer = rt.state.agents["root"].answer
        assert (words, outer, rt.state.alive) == (done["result"][0][0], "OUTER", 1)
        assert sorted(paid + rig.prompts(before)) == ["a", "b", "outer"]
        rig.check(rt)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "source"),
    [
        (
            "script.py",
            "import asyncio\nawait agent('one')\nawait asyncio.sleep(86400)\nreturn await agent('two')",
        ),
        (
            "script.js",
            "await agent('one'); await new Promise((r) => setTimeout(r, 864e5)); return await agent('two');",
        ),
    ],
)
def test_a_sleep_lasts_as_long_as_it_says_across_restarts(rig, monkeypatch, name, source):
    deadlines, real = [], clock.now
    for hours in (0, 20):
        monkeypatch.setattr(clock, "now", lambda hours=hours: real() + hours * 3600 * 10**6)
        with rig.started(source, name=name) as rt:
            until(rt, lambda events: rt.live_state.timers)
            deadlines += [timer.deadline for timer in rt.live_state.timers.values()]
            assert rt.status()[0] == "running"
    assert rig.prompts() == ["one"] and abs(deadlines[0] - deadlines[1]) < 1e6
    monkeypatch.setattr(clock, "now", lambda: real() + 25 * 3600 * 10**6)
    assert rig.run(source, name=name)["result"] == "TWO" and rig.prompts() == ["one", "two"]
