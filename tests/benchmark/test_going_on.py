"""Stops, the one budget, and scoring again."""

import json
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from conjure.testing.server import ModelServer, call, hang, http_error, say
from tests.benchmark.bench import FUNCTION, SCRIPT, doubler, passed, write_arm, write_tasks
from tests.cli.shell import conjure, report

BOTH = ("benchmark", "tasks.jsonl", "quick.yaml", "careful.yaml")


@pytest.fixture
def server():
    with ModelServer(doubler) as server:
        write_arm("quick", server, llm={"max_retries": 0})
        write_arm("careful", server, "Careful.", llm={"max_retries": 0})
        write_tasks(count=3)
        yield server


def asked(server):
    return Counter((request.system[-8:], request.last_user.split("]\n")[-1]) for request in server.requests)


@pytest.mark.slow
@pytest.mark.parametrize("arm", ["careful.yaml", "script.py", "flows:twice"])
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_the_same_command_goes_on_after_a_stop_and_repeats_only_the_call_that_was_cut_off(server, arm, stop):
    Path("script.py").write_text(SCRIPT)
    Path("flows.py").write_text(FUNCTION)

    def is_cut(request):
        return "Double 2" in request.last_user and "Careful" in request.system + request.last_user

    server.respond = lambda request: hang() if is_cut(request) else doubler(request)
    argv = [sys.executable, "-P", "-m", "conjure.cli", "benchmark", "tasks.jsonl", "quick.yaml", arm]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as first:
        server.wait_for(lambda: any(map(is_cut, server.requests)))
        first.send_signal(stop)
        assert first.wait(60) == (130 if stop == signal.SIGTERM else -stop)
    server.respond = doubler
    again = conjure(*argv[4:])
    assert "1/3" in again.stdout and "3/3" in again.stdout, again.stderr
    assert [key[1][-8:] for key, times in asked(server).items() if times > 1] == ["Double 2"]
    assert len(list(Path(".conjure/store/benchmarks").glob("*/sessions"))) == 1
    assert "~$" not in again.stdout  # the call that was cut off is no part of its arm's cost


@pytest.mark.slow
def test_a_finished_benchmark_is_measured_anew_unless_it_is_named(server):
    first, second = report(*BOTH), report(*BOTH)
    assert first["benchmark"] != second["benchmark"] and len(server.requests) == 12
    assert report(*BOTH, "--session", first["benchmark"], "--repeats", "2")["arms"]["quick"]["trials"] == 6
    assert len(server.requests) == 18


@pytest.mark.slow
def test_only_the_arm_that_was_edited_runs_again(server):
    report(*BOTH, "--session", "b")
    write_arm("quick", server, "Careful now.")
    write_arm("careful", server, "Careful.", llm={"max_concurrency": 2}, budget=5)
    shown = conjure(*BOTH, "--session", "b")
    assert "quick has changed" in shown.stderr and shown.stdout.count("3/3") == 2
    assert [request.system[-4:] for request in server.requests[6:]] == ["now."] * 3


@pytest.mark.slow
@pytest.mark.parametrize("concurrency", [1, 4])
def test_one_budget_holds_over_arms_judging_and_stops(server, concurrency):
    server.respond = lambda r: doubler(r) if "You grade" in r.system else say("It is 2. " + "Long. " * 300)
    write_tasks(*({"task": f"Double {n}", "judge": "It is 2."} for n in range(6)))
    command = (*BOTH, "--concurrency", concurrency, "--budget")
    for budget in (0.03, 0.06):
        outcome = report(*command, budget, code=3)
        assert budget / 2 < server.cost <= budget and outcome["spent_usd"] == pytest.approx(server.cost)
        assert len({arm["trials"] for arm in outcome["arms"].values()}) <= 1
    outcome = report(*command, 1)
    assert passed(outcome) == {"quick": 6, "careful": 6}
    paid = sum(arm["cost_usd"] for arm in outcome["arms"].values()) + outcome["judging_usd"]
    assert paid == pytest.approx(server.cost)


def test_the_lowest_budget_of_the_configs_is_for_all(server):
    write_arm("quick", server, budget=0.001)
    assert "of $0.001 is spent" in conjure(*BOTH, code=3).stderr and not server.requests


@pytest.mark.slow
def test_a_trial_that_outruns_its_own_budget_fails_and_the_others_go_on(server):
    Path("loop.py").write_text(
        "for n in range(200):\n    await agent(f'{args} {n}' + ' word' * 500, tools=[])"
    )
    outcome = report("benchmark", "tasks.jsonl", "careful.yaml", "loop.py", "--trial-budget", "0.03")
    assert passed(outcome) == {"careful": 3, "loop": 0}
    loops = [run for run in outcome["runs"] if run["arm"] == "loop"]
    assert all(0 < run["cost_usd"] <= 0.03 and "--trial-budget" in run["why"] for run in loops)


@pytest.mark.slow
def test_a_provider_s_fault_counts_against_no_arm(server):
    server.respond = lambda r: http_error(401, "Bad key.") if len(server.requests) > 3 else doubler(r)
    stopped = report(*BOTH, "--threshold", "0", code=1)
    assert "Bad key" in stopped["reason"] and [arm["trials"] for arm in stopped["arms"].values()] == [1, 1]
    server.respond = doubler
    assert passed(report(*BOTH)) == {"quick": 1, "careful": 3} and len(server.requests) == 7


@pytest.mark.slow
@pytest.mark.parametrize("status", [400, 503])
def test_nor_does_one_that_a_script_goes_on_without(server, status):
    Path("script.py").write_text('return await agent("Careful. " + args) or await agent(args)')
    is_down = [True]
    server.respond = lambda r: (
        http_error(status, "No.") if is_down and "Careful. Double 1" in r.last_user else doubler(r)
    )
    command = ("benchmark", "tasks.jsonl", "quick.yaml", "script.py")
    first = report(*command, code=1)
    assert "1 of 6 trials were not scored" in first["reason"] and passed(first) == {"quick": 1, "script": 2}
    is_down.clear()
    assert passed(again := report(*command)) == {"quick": 1, "script": 3}
    assert again["spent_usd"] == pytest.approx(server.cost)


@pytest.mark.slow
def test_a_judge_that_fails_is_asked_again_and_stops_the_benchmark_if_it_always_does(server):
    write_tasks(*({"task": f"Double {n}", "judge": "It is 2."} for n in range(1, 6)))
    server.respond = lambda request: "Hmm." if "You grade" in request.system else doubler(request)
    first = report("benchmark", "tasks.jsonl", "careful.yaml", code=1)
    assert "task 3, careful: The judge gave no verdict" in first["reason"] and not first["arms"]
    server.respond = doubler
    assert passed(report("benchmark", "tasks.jsonl", "careful.yaml")) == {"careful": 5}
    assert sum("Careful" in request.system for request in server.requests) == 5


def test_a_judge_must_work_before_its_verdict(server):
    write_tasks({"task": "Double 1", "judge": "It is 2."})
    verdicts = ['{"ok": true}', '{"work": "It says nothing of the kind.", "ok": false}']
    server.respond = lambda request: verdicts.pop(0) if "You grade" in request.system else doubler(request)
    assert passed(report("benchmark", "tasks.jsonl", "careful.yaml")) == {"careful": 0}
    sent = json.dumps(server.requests[1].body)
    assert sent.index("step by step") < sent.index("boolean")


@pytest.mark.slow
def test_a_trial_whose_step_was_cut_off_starts_anew(server):
    step = (
        "def step():\n    if not Path('died').exists():\n        Path('died').touch()\n        os._exit(9)\n"
    )
    body = "@durable\nasync def go(ctx, task):\n    await ctx.step(step)\n    return await ctx.agent(task)"
    Path("dying.py").write_text(
        f"import os\nfrom pathlib import Path\nfrom conjure import durable\n{step}{body}"
    )
    write_tasks({"task": "Double 2", "expect": 4})
    argv = [
        sys.executable,
        "-P",
        "-m",
        "conjure.cli",
        "benchmark",
        "tasks.jsonl",
        "dying:go",
        "--session",
        "b",
    ]
    ends = [
        subprocess.run([*argv, "--config", "quick.yaml"], capture_output=True, text=True) for _ in range(2)
    ]
    assert [end.returncode for end in ends] == [9, 0] and "1/1" in ends[1].stdout, ends[1].stderr


@pytest.mark.slow
def test_scoring_does_not_change_whether_a_benchmark_is_finished(server):
    server.respond = lambda r: http_error(401, "Bad key.") if len(server.requests) > 2 else doubler(r)
    first = report(*BOTH, code=1)["benchmark"]
    server.respond = doubler
    write_tasks(count=1)
    report("benchmark", "tasks.jsonl", "--score", first)
    write_tasks(count=3)
    assert report(*BOTH)["benchmark"] == first
    write_tasks(count=4)
    assert "in place of --score" in conjure("benchmark", "tasks.jsonl", "--score", first, code=1).stderr
    write_tasks(count=3)
    assert report(*BOTH)["benchmark"] != first


def test_a_call_that_needs_approval_stops_it_until_that_is_given(server):
    server.respond = lambda r: doubler(r) if r.steps else call("Write", path="a.txt", content="x")
    write_arm("careful", server, "Careful.", tools=["Write"], permissions={"Write": "ask"})
    command = ("benchmark", "tasks.jsonl", "careful.yaml")
    assert "--auto-approve" in conjure(*command, code=1).stderr
    assert passed(report(*command, "--auto-approve")) == {"careful": 3} and len(server.requests) == 6


@pytest.mark.slow
def test_recorded_trials_are_scored_again_without_their_arms(server):
    report(*BOTH, "--repeats", "2")
    Path("careful.yaml").unlink()
    write_tasks({"task": "Double 3", "expect": 999}, {"task": "Double 1", "judge": "It is right."})
    outcome = report("benchmark", "tasks.jsonl", "--score", "latest")
    assert passed(outcome) == {"quick": 2, "careful": 2} and outcome["judging_usd"] > 0
    assert ["You grade" in request.system for request in server.requests[12:]] == [True] * 4
    assert not any("careful" in request.last_user.lower() for request in server.requests[12:])
    assert report("benchmark", "tasks.jsonl", "--score", outcome["benchmark"])["runs"] == outcome["runs"]
    write_tasks({"task": "Double 7", "expect": 14})
    assert (
        "4 of 4 trials have not been run"
        in conjure("benchmark", "tasks.jsonl", "--score", "latest", code=1).stderr
    )
    assert len(server.requests) == 16


def test_a_dry_run_s_trials_never_pass_for_real_ones(server):
    report(*BOTH, "--dry-run", "--session", "b")
    assert "is a dry run" in conjure(*BOTH, "--session", "b", code=2).stderr
