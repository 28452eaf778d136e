import asyncio
import os
import signal

import pytest

from conjure.effects.programs.workflow_requests import Script, ScriptAnswer, ScriptError
from conjure.interpreters.sandboxes.opening import check, open_sandbox
from conjure.interpreters.sandboxes.sandbox import Bounds
from tests.workflows.fake import FakeHost, run

JS = "script.js"

TOUR = {
    "script.py": """
        phase("One")
        both = await parallel([lambda: agent("a", label="x", tools=["Read"]), agent("b"), lambda: 3])
        piped = await pipeline(
            args["items"],
            lambda word, item, index: None if word == "stop" else agent(word),
            lambda word, item, index: f"{word}-{item}-{index}",
        )
        async def inner(scope):
            return [await scope.agent("c"), scope.budget.total]
        nested = await workflow("inner", inner, budget=7)
        log("seen", 2)
        print("printed")
        finding("leak", line=3)
        return [both, piped, nested, budget.total, budget.spent(), budget.remaining()]
    """,
    JS: """
        phase("One");
        const both = await parallel([() => agent("a", {label: "x", tools: ["Read"]}), agent("b"), () => 3]);
        const piped = await pipeline(
            args.items,
            (word) => word === "stop" ? null : agent(word),
            (word, item, index) => `${word}-${item}-${index}`,
        );
        const inner = async (scope) => [await scope.agent("c"), scope.budget.total];
        const nested = await workflow("inner", inner, {budget: 7});
        log("seen", 2);
        console.log("printed");
        finding("leak", {line: 3});
        return [both, piped, nested, budget.total, budget.spent(), budget.remaining()];
    """,
}


@pytest.mark.parametrize("name", TOUR)
def test_both_languages_have_the_whole_api(name):
    host = FakeHost(seed=None)
    result = run(TOUR[name], host, name=name, args={"items": ["p", "stop", "q"]})
    assert result == [["A", "B", 3], ["P-p-0", None, "Q-q-2"], ["C", 7], 100, 5, 95]
    assert {"prompt": "a", "label": "x", "tools": ["Read"]} in host.made("agent")
    assert host.made("phase") == [{"title": "One"}]
    assert host.made("log") == [{"text": "seen 2"}, {"text": "printed"}]
    assert host.made("finding") == [{"fields": {"title": "leak", "line": 3}}]
    assert host.steps[-1][1].reads[""]["spent"] == 5


def test_a_pipeline_has_no_barrier_between_stages():
    host = FakeHost(seed=None)
    run("await pipeline('ab', lambda x, *_: agent(x), lambda x, *_: agent(x + '2'))", host)
    asked = [request.data["prompt"] for request in host.requests]
    assert [asked[answer.id] for answer, _ in host.steps[1:]] == ["b", "B2", "a", "A2"]


@pytest.mark.slow
def test_javascript_is_not_given_a_number_that_it_would_round():
    assert run("return args;", name=JS, args=2**53) == 2**53
    with pytest.raises(ScriptError, match="would round the number 9007199254740993"):
        run("return await agent('id');", FakeHost(lambda call: {"id": 2**53 + 1}), name=JS)


RACY = {
    "script.py": """
        import asyncio, random, time, datetime
        order = []
        async def one(n):
            reply = await agent(f"n{n}")
            await asyncio.sleep(1000)
            order.append([reply, random.random()])
        await parallel([lambda n=n: one(n) for n in range(8)])
        return [time.time(), str(datetime.datetime.now()), list({"a", "b", "c", "d"}), order]
    """,
    JS: """
        const order = [];
        await parallel([0, 1, 2, 3, 4, 5, 6, 7].map((n) => async () => {
            const reply = await agent(`n${n}`);
            await new Promise((wake) => setTimeout(wake, 1e6));
            order.push([reply, Math.random()]);
        }));
        return [Date.now() / 1000, new Date().toISOString(), Date(), order];
    """,
}


@pytest.mark.parametrize("name", RACY)
def test_only_the_order_of_answers_decides_a_run(name):
    first, again, other = (run(RACY[name], FakeHost(seed=seed), name=name) for seed in (1, 1, 2))
    assert first == again != other
    assert first[0] - 1_767_225_600 in range(1000, 8001, 1000) and first[1].startswith("2026-01-01")
    assert len({draw for _, draw in first[3]}) == 8


@pytest.mark.parametrize(
    ("source", "line", "problem"),
    [
        ("x = 1\nawait parallel([\n  lambda: agent('a'),\n  lambda: nope(),\n])", 4, "NameError"),
        ("async def f(x, *_):\n  await agent(x)\n  return 1 / 0\nawait pipeline('ab', f)", 3, "ZeroDivision"),
        ("async def f(scope):\n  raise RuntimeError('mine')\nawait workflow('w', f)", 2, "mine"),
        ("x = 1\nawait pipeline('ab', lambda x: x)", 2, "(previous, item, index)"),
        ("x = 1\nawait agent('a', shema={})", 2, "no option 'shema'"),
        ("x = 1\nawait agent(None)", 2, "one prompt"),
        ("await agent('a', tools='Read')", 1, "list of names"),
        ("await workflow('w', lambda s: 1, budget=-1)", 1, "amount of USD"),
        ("def f(s):\n  return s.workflow('w', f)\nawait workflow('w', f)", 2, "at most 5 deep"),
        ("x = 1\nx = = 2", 2, "SyntaxError"),
        ("x = 'é'\nopen('script.py')", 2, "no files"),
        ("import os\nos.getenv('HOME')", 2, "no files, network or environment"),
        ("x = 1\nimport socket", 2, "No module named 'socket'"),
        ("def f():\n  f()\nf()", 2, "RecursionError"),
        ("return {'a': [agent('a')]}", None, "the result['a'][0] was never awaited"),
        ("return parallel([])", None, "the result was never awaited"),
        ("a = ['x' * 10**6]\nfor _ in range(50): a = [a, a]\nreturn a", None, "is over 32 MiB"),
        ("return {1, 2}", None, "of type set"),
        ("return {1: 2}", None, "keys of a JSON object"),
        ("return float('nan')", None, "is nan"),
        ("a = []\na.append(a)\nfinding(x=set())", 3, "JSON cannot hold"),
    ],
)
def test_a_python_bug_names_the_scripts_own_line(source, line, problem):
    with pytest.raises(ScriptError) as caught:
        run(source)
    assert problem in caught.value.problem and caught.value.line == line


@pytest.mark.parametrize(
    ("source", "line", "problem"),
    [
        ("await pipeline([1], async () => {\n  await agent('a');\n  return null.x;\n})", 3, "TypeError"),
        ("let a;\nlet b = ;", 2, "SyntaxError"),
        ("let a;\nawait agent('a', {shema: {}})", 2, "no option 'shema'"),
        ("let a;\nrequire('fs')", 2, "require is not defined"),
        ("return {a: agent('a')}", None, "'a' was never awaited"),
        ("Array.prototype.toJSON = () => 7; log('a')", None, "not the script API"),
        ("await new Promise(() => {})", None, "can never happen"),
    ],
)
def test_a_javascript_bug_names_the_scripts_own_line(source, line, problem):
    with pytest.raises(ScriptError) as caught:
        run(source, name=JS)
    assert problem in caught.value.problem and caught.value.line == line


def test_a_script_may_reuse_any_ordinary_name():
    source = "list = str = type = asyncio = log = 0\nreturn await pipeline('a', lambda x, *_: agent(x))"
    assert run(source) == ["A"]


def test_without_a_ceiling_the_remainder_is_infinite():
    assert run("return [budget.total, budget.remaining() > 1e300]", FakeHost(total=None)) == [None, True]


def test_a_script_may_race_its_agents():
    source = """
        import asyncio
        async def ask(word):
            return await agent(word)
        tasks = [asyncio.create_task(ask(word)) for word in "abc"]
        done, late = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        agent("dropped")
        held = agent("x")
        second = await agent("y")
        return [[task.result() for task in done], [await held, second]]
    """
    for seed in range(8):
        host = FakeHost(seed=seed)
        winners, rest = run(source, host)
        assert winners == [host.steps[1][0].value] and rest == ["X", "Y"]


SLOW, SMALL, CHATTY = Bounds(cpu_s=0.2), Bounds(memory_mb=32, cpu_s=60), Bounds(calls_per_step=50, cpu_s=60)


@pytest.mark.parametrize(
    ("name", "source", "bounds", "problem"),
    [
        ("a.py", "await agent('a')\ntry:\n  while True: pass\nexcept BaseException: pass", SLOW, "CPU time"),
        ("a.py", "a = []\nwhile True: a.append('x' * 100_000)", SMALL, "memory limit"),
        ("a.py", "while True: log('x')", CHATTY, "endless loop"),
        ("a.py", "while budget.remaining() > 0: pass", CHATTY, "endless loop"),
        ("a.js", "await agent('a'); for (;;) await 1", SLOW, "CPU time"),
        ("a.js", "const a = []; for (;;) a.push(new Array(1e5).fill(1))", SMALL, "memory limit"),
        ("a.js", "const a = []; for (;;) a.push(new Uint8Array(1e7).fill(1))", SMALL, "memory limit"),
        ("a.js", "for (;;) agent('a')", CHATTY, "endless loop"),
    ],
)
def test_a_runaway_script_is_stopped(name, source, bounds, problem):
    with pytest.raises(ScriptError, match=problem):
        run(source, name=name, bounds=bounds)


def test_cancelling_ends_a_busy_sandbox():
    async def main():
        script = Script("await agent('a')\nwhile True: pass")
        async with open_sandbox(script, Bounds(cpu_s=1000, total_cpu_s=1000)) as sandbox:
            await sandbox.step(ScriptAnswer(), FakeHost().funds())
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(sandbox.step(ScriptAnswer(0, "A"), {}), 0.1)
        return sandbox._pid

    with pytest.raises(ProcessLookupError):
        os.kill(asyncio.run(main()), 0)


def test_a_script_outlives_a_signal_to_its_worker():
    async def main():
        script = Script("import random\nreturn [random.random(), await agent('a'), await agent('b')]")
        async with open_sandbox(script) as sandbox:
            await sandbox.step(ScriptAnswer(), FakeHost().funds())
            await sandbox.step(ScriptAnswer(0, "A"), {})
            os.kill(sandbox._pid, signal.SIGINT)
            return await sandbox.step(ScriptAnswer(1, "B"), {})

    assert asyncio.run(main()).result == [run("import random\nreturn random.random()"), "A", "B"]


def problems(source, name="script.py"):
    return [(error.line, error.problem) for error in asyncio.run(check(Script(source, name)))]


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("def f(): yield 1", "yield"),
        ("del args", "'del'"),
        ("x = (1 +)", "SyntaxError"),
        ("import enum", "No module named 'enum'"),
        ("from asyncio import Semaphore", "Semaphore"),
        ("import asyncio as aio; aio.Queue()", "no asyncio.Queue"),
        ("import asyncio; await asyncio.gather(return_exceptions=True)", "no options"),
        ("class Oops(Exception): pass", "not from Exception"),
        ("callable(args)", "no 'callable'"),
        ("await agnet('a')", "'agnet' is not defined"),
        ("agent('a')", "never awaited"),
        ("await agent('a', system='b')", "no option 'system'"),
        ("await pipeline([], lambda x: x)", "(previous, item, index)"),
        ("open('a')", "cannot open files"),
    ],
)
def test_check_finds_what_the_sandbox_lacks(source, problem):
    [(line, text)] = problems(f"await agent('never run')\n{source}")
    assert line == 2 and problem in text


def test_check_runs_nothing_and_passes_good_scripts():
    assert problems("import json, os.path as p\nwhile json.dumps(len(args)): pass\nreturn 1") == []
    assert problems("for (;;) log('fetch(1)') // require('x')\nawait fetch('a')", JS) == [
        (2, "the sandbox has no 'fetch'")
    ]
