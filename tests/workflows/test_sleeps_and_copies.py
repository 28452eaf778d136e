"""A script's side of sleeping, and of isolated copies."""

import asyncio
import os
import signal

import pytest

from conjure.effects.programs.workflow_requests import Script, ScriptAnswer, ScriptError
from conjure.interpreters.sandboxes import driver
from conjure.interpreters.sandboxes.opening import open_sandbox
from conjure.interpreters.sandboxes.sandbox import EPOCH_S, Bounds
from tests.workflows.fake import ANSWERS, FakeHost, run
from tests.workflows.test_sandboxes import problems

PY, JS = "script.py", "script.js"
NAP = "const nap = (s) => new Promise((wake) => setTimeout(wake, s * 1000));"


class InOrder(FakeHost):
    """Answers the requests with these ids, in this order."""

    def __init__(self, *ids):
        super().__init__(seed=None)
        self.ids = list(ids)

    async def next_answer(self):
        wanted = self.ids.pop(0)
        self.waiting.sort(key=lambda request: request.id == wanted)
        return await super().next_answer()


def asked(host):
    return [[(request.op, request.id) for request in step.requests] for _, step in host.steps]


BESIDE = {
    PY: """
        import asyncio, time
        async def nap(seconds):
            await asyncio.sleep(seconds)
            return time.time()
        async def work():
            return [await agent("a"), await agent("b"), time.time()]
        return await parallel([nap(86400), nap(1.5), work()])
    """,
    JS: f"""{NAP}
        const now = () => Date.now() / 1000;
        const work = async () => [await agent("a"), await agent("b"), now()];
        return await parallel([nap(86400).then(now), nap(1.5).then(now), work()]);
    """,
}


@pytest.mark.parametrize("name", BESIDE)
def test_other_tasks_go_on_during_a_sleep_and_the_clock_moves_to_its_end(name):
    host = InOrder(2, 3, 1, 0)
    assert run(BESIDE[name], host, name=name) == [EPOCH_S + 86400, EPOCH_S + 1.5, ["A", "B", EPOCH_S]]
    assert asked(host) == [[("sleep", 0), ("sleep", 1), ("agent", 2)], [("agent", 3)], [], [], []]
    assert repr(host.made("sleep")) == "[{'seconds': 86400.0}, {'seconds': 1.5}]"
    late = run(BESIDE[name], InOrder(0, 1, 2, 3), name=name)
    assert late == [EPOCH_S + 86400, EPOCH_S + 86400, ["A", "B", EPOCH_S + 86400]]


def test_every_python_clock_follows_and_a_loop_reaches_its_deadline():
    source = """
        import asyncio, time
        from datetime import date, datetime, timedelta, timezone
        start = time.monotonic()
        while datetime.now() < datetime(2026, 1, 3):
            word = await asyncio.sleep(86400, "woke")
        east = timezone(timedelta(hours=2))
        return [word, time.monotonic() - start, str(date.today()), str(datetime.now(east))]
    """
    assert run(source) == ["woke", 172800, "2026-01-03", "2026-01-03 02:00:00+02:00"]


BLOCKING = """
import time
first, second = agent("a"), agent("b")
time.sleep(5)
log("woke")
seen = await first
time.sleep(2)
return [seen, await second, time.time()]
"""


def test_answers_that_come_during_time_sleep_are_kept_for_after_it():
    host = InOrder(0, 1, 2, 3)
    assert run(BLOCKING, host) == ["A", "B", EPOCH_S + 7]
    begun = [("agent", 0), ("agent", 1), ("sleep", 2)]
    assert asked(host) == [begun, [], [], [("log", None), ("sleep", 3)], []]


def test_a_worker_that_is_lost_in_a_sleep_is_brought_back_to_the_same_time():
    async def main():
        async with open_sandbox(Script(BLOCKING)) as sandbox:
            for answer in (ScriptAnswer(), ScriptAnswer(0, "A"), ScriptAnswer(2), ScriptAnswer(1, "B")):
                await sandbox.step(answer, FakeHost().funds())
            os.kill(sandbox._pid, signal.SIGINT)
            return await sandbox.step(ScriptAnswer(3), {})

    assert asyncio.run(main()).result == ["A", "B", EPOCH_S + 7]


YIELDING = {
    PY: """
        import asyncio, time
        order = []
        async def count(name):
            for length in (0, -1):
                order.append(name)
                time.sleep(0)
                await asyncio.sleep(length)
        await parallel([count("a"), count("b")])
        return order
    """,
    JS: f"""{NAP}
        const order = [];
        clearTimeout(setTimeout(() => order.push("cleared")));
        const count = async (name) => {{ for (const s of [0, -1]) {{ order.push(name); await nap(s); }} }};
        await parallel([count("a"), count("b")]);
        return order;
    """,
}


@pytest.mark.parametrize("name", YIELDING)
def test_a_sleep_of_zero_or_less_only_yields(name):
    host = FakeHost()
    assert run(YIELDING[name], host, name=name) == list("abab") and asked(host) == [[]]


@pytest.mark.parametrize(
    ("name", "source"),
    [
        (PY, "import asyncio\nlater = asyncio.sleep(60)\nreturn await agent('a')"),
        (JS, f"{NAP} return await Promise.race([nap(60), agent('a')]);"),
    ],
)
def test_a_script_may_end_while_a_sleep_is_pending(name, source):
    host = InOrder(1)
    assert run(source, host, name=name) == "A" and [request.op for request in host.waiting] == ["sleep"]


def test_a_cleared_timer_does_not_fire_or_move_the_clock():
    source = """
        const seen = [];
        const first = setTimeout(() => seen.push("cleared"), 5000);
        setTimeout((word) => seen.push(word), "1000", "kept");
        clearTimeout(first);
        await agent("a");
        return [seen, Date.now() / 1000];
    """
    assert run(source, InOrder(0, 1, 2), name=JS) == [["kept"], EPOCH_S + 1]


COPIES = {
    PY: """
        await agent("fix", label="one", workspace="isolated")
        await agent("look", workspace="shared")
        seen = await changes("one")
        plain = await merge(label="one")
        await workflow("w", lambda scope: scope.merge("one", mine=("b", "a"), theirs=["c"]))
        return [seen, plain]
    """,
    JS: """
        await agent("fix", {label: "one", workspace: "isolated"});
        await agent("look", {workspace: "shared"});
        const seen = await changes("one");
        const plain = await merge("one");
        await workflow("w", (scope) => scope.merge("one", {mine: ["b", "a"], theirs: ["c"]}));
        return [seen, plain];
    """,
}


@pytest.mark.parametrize("name", COPIES)
def test_a_script_isolates_an_agent_and_takes_its_changes(name):
    host = FakeHost()
    assert run(COPIES[name], host, name=name) == [ANSWERS["changes"], ANSWERS["merge"]]
    assert [(r.op, r.id, r.scope, r.line, r.data) for r in host.requests if r.op != "workflow"] == [
        ("agent", 0, "", 1, {"prompt": "fix", "label": "one", "workspace": "isolated"}),
        ("agent", 1, "", 2, {"prompt": "look", "workspace": "shared"}),
        ("changes", 2, "", 3, {"label": "one"}),
        ("merge", 3, "", 4, {"label": "one"}),
        ("merge", 5, "/4", 5, {"label": "one", "mine": ["a", "b"], "theirs": ["c"]}),
    ]
    assert problems("\n".join(map(str.strip, COPIES[name].splitlines())), name) == []


@pytest.mark.parametrize(
    ("name", "source"),
    [
        (PY, "def merge(a, b, how): return a + b\nmerge([], [], how=1)\nchanges = [1]\n"),
        (JS, "function merge(a, b) { return a.concat(b); }\nconst changes = [1];\n"),
    ],
)
def test_changes_and_merge_may_be_the_scripts_own_names(name, source):
    source += "return merge(changes, [await agent('a')], 0)"
    assert run(source, name=name) == [1, "A"] and problems(source, name) == []


@pytest.mark.parametrize(
    ("name", "source", "problem"),
    [
        (PY, "await asyncio.sleep(float('inf'))", "at most 366 days"),
        (PY, "await asyncio.sleep(float('nan'))", "NaN"),
        (PY, "await asyncio.sleep('5')", "TypeError"),
        (PY, "time.sleep(-1)", "non-negative"),
        (PY, "time.sleep(1e9)", "at most 366 days"),
        (PY, "await agent('a', workspace='src')", '"shared" or "isolated", but is \'src\''),
        (PY, "await changes()", "takes the label of an earlier agent"),
        (PY, "await changes('a', mine=[])", "takes the label of an earlier agent"),
        (PY, "await merge(None)", "merge(label) must be text"),
        (PY, "await merge('a', mine='b.py')", "list of files"),
        (PY, "await merge('a', mine=['b'], theirs=['b'])", "'b' in both"),
        (JS, "setTimeout(() => {}, 'soon')", "must be a number"),
        (JS, "setTimeout(() => {}, Infinity)", "at most 366 days"),
        (JS, "setTimeout(1000)", "takes a function"),
        (JS, "await new Promise(() => setTimeout(() => null.x, 5))", "TypeError"),
        (JS, "await agent('a', {workspace: true})", '"shared" or "isolated"'),
        (JS, "await merge('a', ['b.py'])", "one object"),
    ],
)
def test_a_mistake_names_its_line(name, source, problem):
    with pytest.raises(ScriptError) as caught:
        run(f"{'import asyncio, time' * (name == PY) or 'let a;'}\n{source}", name=name)
    assert problem in caught.value.problem and caught.value.line == 2


@pytest.mark.parametrize("step", ["await asyncio.sleep(1)", "await changes('a')"])
def test_an_endless_loop_of_waits_is_stopped(step, monkeypatch):
    monkeypatch.setattr(driver, "MAX_ENTRIES", 20)
    with pytest.raises(ScriptError, match="limit of 20 calls of .*sleep, changes and merge"):
        run(f"import asyncio\nwhile True: {step}")


@pytest.mark.parametrize("step", ["await asyncio.sleep(0)", "time.time()"])
def test_so_is_one_that_never_waits(step):
    with pytest.raises(ScriptError, match="endless loop"):
        run(f"import asyncio, time\nwhile True: {step}", bounds=Bounds(calls_per_step=50, cpu_s=60))


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("merge('a')", "merge() is never awaited"),
        ("await merge('a', ours=[])", "the options mine and theirs"),
        ("await agent('a', workspace='isolate')", '"shared" or "isolated"'),
        ("asyncio.sleep(5)", "asyncio.sleep() is never awaited"),
        ("time.sleep(1e9)", "at most 366 days"),
    ],
)
def test_check_finds_these_mistakes(source, problem):
    [(line, text)] = problems(
        f"import asyncio, time; await asyncio.sleep(0); time.sleep(len(args))\n{source}"
    )
    assert line == 2 and problem in text


@pytest.mark.slow
def test_check_names_the_timer_that_javascript_lacks():
    assert problems("setInterval(() => {}, 5)", JS) == [(1, "the sandbox has no 'setInterval'")]
    assert run("return typeof setInterval", name=JS) == "undefined"
