import sys
from pathlib import Path

import pytest

from conjure.testing.server import ModelServer, hang
from tests.benchmark.bench import FUNCTION, SCRIPT, doubler, passed, sessions, write_arm, write_tasks
from tests.cli.shell import conjure, report, write_config
from tests.orgs.office import TEAM, submit


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "flows", raising=False)
    with ModelServer(doubler) as server:
        write_arm("quick", server)
        write_arm("careful", server, "Careful.")
        write_tasks(count=2)
        yield server


@pytest.mark.slow
def test_a_config_an_org_a_script_and_a_function_are_compared(server):
    server.respond = lambda request: submit("It is 2.") if "Submit" in request.tools else doubler(request)
    write_config("team.yaml", llms={"default": server.llm()}, org={"agents": TEAM[:1]})
    Path("script.py").write_text(SCRIPT)
    Path("flows.py").write_text(FUNCTION)
    arms = ("quick.yaml", "team.yaml", "script.py", "flows:twice")
    outcome = report("benchmark", "tasks.jsonl", *arms, "--repeats", "2", "--concurrency", "3")
    assert passed(outcome) == {"quick": 2, "team": 2, "script": 4, "twice": 4}
    assert {(arm["tasks"], arm["trials"]) for arm in outcome["arms"].values()} == {(2, 4)}
    assert sum(arm["cost_usd"] for arm in outcome["arms"].values()) == pytest.approx(server.cost)
    assert outcome["spent_usd"] == pytest.approx(server.cost) and len(outcome["differences"]) == 6
    for run in outcome["runs"][:4]:
        conjure("replay", sessions(outcome) / run["session"], "--verify")


@pytest.mark.slow
def test_a_difference_is_called_clear_only_with_enough_tasks(server):
    few = conjure("benchmark", "tasks.jsonl", "quick.yaml", "careful.yaml")
    assert "careful against quick: no clear difference (+50 points" in few.stdout
    assert "[4/4] Task 2, quick: passed" in few.stderr and "It does not hold '2'" in few.stderr
    write_tasks(count=14)
    assert (
        "careful is better (+50" in conjure("benchmark", "tasks.jsonl", "quick.yaml", "careful.yaml").stdout
    )


def test_a_threshold_gives_the_exit_code(server):
    conjure("benchmark", "tasks.jsonl", "quick.yaml", "--threshold", "0.5")
    outcome = report("benchmark", "tasks.jsonl", "quick.yaml", "careful.yaml", "--threshold", "0.51", code=1)
    assert outcome["below_threshold"] == ["quick"]


@pytest.mark.slow
def test_each_arm_runs_on_each_model(server):
    llms = {name: server.llm(model=name) for name in ("small", "large")}
    write_config(llms=llms, root={"role_prompt": "Answer.", "tools": [], "llm": "small"})
    Path("script.py").write_text(SCRIPT)
    models = ("--model", "small", "--model", "large")
    assert list(report("benchmark", "tasks.jsonl", *models)["arms"]) == ["small", "large"]
    assert [request.model for request in server.requests] == ["small", "large", "large", "small"]
    outcome = report("benchmark", "tasks.jsonl", "conjure.yaml", "script.py", *models)
    assert list(outcome["arms"]) == ["conjure@small", "conjure@large", "script@small", "script@large"]
    assert [request.model for request in server.requests[4:8]] == ["small", "large"] * 2


def test_arms_of_one_name_are_told_apart(server):
    Path("new").mkdir()
    write_arm("new/quick", server, "Careful.")
    outcome = report("benchmark", "tasks.jsonl", "quick.yaml", "new/quick.yaml")
    assert passed(outcome) == {"quick.yaml": 1, "new/quick.yaml": 2}
    assert "twice" in conjure("benchmark", "tasks.jsonl", "quick.yaml", "quick.yaml", code=2).stderr


def test_a_script_gets_a_task_s_args(server):
    Path("add.py").write_text("return args['a'] + args['b']")
    write_tasks({"task": "Add them.", "args": {"a": 1.5, "b": 2}, "equals": 3.5})
    assert passed(report("benchmark", "tasks.jsonl", "add.py", "--config", "quick.yaml")) == {"add": 1}


@pytest.mark.parametrize(
    "name, text, arm, told",
    [
        ("bad.py", "return agnet(args)", "bad.py", "line 1"),
        ("flows.py", FUNCTION.replace(", task)", ")"), "flows:twice", "must take the task"),
        ("bad.yaml", "root: {prompt: Hi}", "bad.yaml", "role_prompt"),
        ("other.txt", "", "absent.yaml", "absent.yaml"),
    ],
)
def test_a_mistake_in_an_arm_costs_nothing(server, name, text, arm, told):
    Path(name).write_text(text)
    assert told in conjure("benchmark", "tasks.jsonl", "quick.yaml", arm, code=2).stderr
    assert not server.requests and not Path(".conjure/store/benchmarks").exists()


@pytest.mark.parametrize("line, told", [("1 / 0", "ZeroDivision"), ("raise SystemExit", "end the process")])
def test_an_arm_that_raises_fails_its_trials_and_the_report_says_why(server, line, told):
    Path("flows.py").write_text(FUNCTION.replace('await ctx.agent("Think. " + task)', line))
    shown = conjure("benchmark", "tasks.jsonl", "flows:twice", "--config", "quick.yaml")
    assert "0/2" in shown.stdout and "no result in 2 trials" in shown.stderr and told in shown.stderr


@pytest.mark.slow
def test_a_trial_that_is_too_slow_fails_once_and_for_all(server):
    server.respond = lambda request: hang()
    Path("script.py").write_text(SCRIPT)
    Path("flows.py").write_text(FUNCTION)
    arms = ("quick.yaml", "script.py", "flows:twice")
    command = ("benchmark", "tasks.jsonl", *arms, "--timeout", "0.3", "--session", "b", "--concurrency", "6")
    first = report(*command)
    assert [run["status"] for run in first["runs"]] == ["timeout"] * 6
    server.respond = doubler
    assert report(*command)["runs"] == first["runs"]


def test_a_dry_run_calls_no_model_and_claims_nothing(server):
    write_tasks({"task": "Double 1", "judge": "It is right."}, {"task": "Double 2", "command": "touch ran"})
    shown = conjure("benchmark", "tasks.jsonl", "quick.yaml", "careful.yaml", "--dry-run", "--threshold", "1")
    assert "say nothing about any model" in shown.stdout and "against" not in shown.stdout
    assert "careful would cost $0.00" in shown.stderr
    assert not server.requests and not list(Path().rglob("ran"))
