"""Trees of model-backed agents, through the real SDKs."""

import os
import subprocess
import sys
import threading

import pytest

from conjure import USER, AgentSpec, BehaviorRegistry, Delta, Paused, Runtime, agent_map, agent_race
from conjure.interpreters.records.fork import fork
from conjure.interpreters.records.verify import verify
from conjure.testing import assert_replays
from conjure.testing.server import ModelServer, call, calls, hang, http_error, say
from tests.runtime.support import PATIENCE, forge, live, until

LEAF = {"role_prompt": "leaf", "tools": []}
PLAN = [
    calls(
        call("Spawn", role_prompt="expert", label="expert"),
        call("Spawn", role_prompt="asker", label="asker", initial_message="first"),
    ),
    call("WaitFor", from_="asker"),
    call("Introduce", child="asker", capability="expert"),
    call("Call", to="asker", body="now ask the expert"),
    call("AgentMap", spec={"role_prompt": "shout {item}", "tools": []}, items=["a", "b"]),
]


def team(req):
    role = req.system.rpartition("\n")[2]
    if role == "boss":
        if req.steps < len(PLAN):
            return PLAN[req.steps]
        results = [m.json["result"] for m in req.messages if m.role == "tool" and "result" in m.json]
        return f"{results}"
    if role == "asker" and "now ask" in req.last_user:
        return (
            f"heard {req.results[0].json['result']}" if req.results else call("Call", to="expert", body="?")
        )
    return {"asker": "ready", "expert": "42"}.get(role) or role.upper()


def config(server, provider="openai_compatible", llm=None, **root):
    return {"llms": {"default": server.llm(provider, **llm or {})}, "root": {"role_prompt": "boss", **root}}


def run_team(tmp_path, provider="openai_compatible"):
    with ModelServer(team) as server, Runtime.from_config(config(server, provider), store_dir=tmp_path) as rt:
        deltas = []
        rt.subscribe(
            lambda item: isinstance(item, Delta) and item.agent == "root" and deltas.append(item.text)
        )
        assert rt.ask("root", "go") == "['heard 42', ['SHOUT A', 'SHOUT B']]"
        until(lambda: "".join(deltas) == rt.read_inbox(USER)[0].body)
    assert rt.total_cost() == pytest.approx(server.cost, abs=1e-7) and not server.rejected
    return rt, server


@pytest.mark.parametrize("provider", ["anthropic", "openai", "openai_compatible"])
def test_a_root_delegates_and_the_log_verifies_elsewhere(tmp_path, provider):
    rt, server = run_team(tmp_path, provider)
    assert Runtime.replay(rt.session_dir).state == rt.state
    assert verify(rt.session_dir).requests == len(server.requests)
    if provider == "anthropic":
        command = [sys.executable, "-m", "conjure.cli", "replay", str(rt.session_dir), "--verify"]
        subprocess.run(command, check=True, capture_output=True, env=os.environ | {"PYTHONHASHSEED": "123"})


def alter_request(line):
    line["digest"] = "0" * 16


def alter_step(line):
    line["to"] = line["cmd"]["action"]["to"] = "root/1"


@pytest.mark.parametrize(
    ("is_target", "change", "what"),
    [
        (lambda line: line["type"] == "call_finished", lambda line: line.update(charge=1), "rules decide"),
        (lambda line: line["type"] == "call_started", alter_request, "model request"),
        (lambda line: line.get("body") == "now ask the expert", alter_step, "the step"),
    ],
)
def test_a_forgery_that_was_chained_again_fails_at_its_line(tmp_path, is_target, change, what):
    session, changed = run_team(tmp_path)[0].session_dir, []
    forge(
        session, lambda line: not changed and is_target(line) and (change(line), changed.append(line["seq"]))
    )
    divergence = verify(session).divergence
    assert divergence.line == changed[0] + 1 and what in str(divergence)


def test_a_recorded_run_shows_what_a_new_config_would_alter(tmp_path):
    rt, server = run_team(tmp_path)
    assert_replays(rt.session_dir, config=config(server))
    with pytest.raises(AssertionError, match=r"(?s)root@1\.1 would change.*-boss\n\+chief"):
        assert_replays(rt.session_dir, config=config(server, role_prompt="chief"))
    with pytest.raises(AssertionError, match="-tool AgentMap"):
        assert_replays(rt.session_dir, config=config(server, tools=["primitive"]))


def test_a_fork_pays_only_for_what_follows_and_leaves_its_source_alone(tmp_path):
    with ModelServer(lambda req: f"seen {req.steps}") as server:
        with Runtime.from_config(config(server), store_dir=tmp_path) as rt:
            rt.ask("root", "one")
            at, paid = rt.state.seq - 1, rt.total_cost()
            rt.ask("root", "two")
        before = (rt.session_dir / "journal.jsonl").read_bytes()
        with Runtime.resume(fork(rt.session_dir, at)) as other:
            assert other.total_cost() == paid
            assert other.ask("root", "instead") == "seen 1"
    assert len(server.requests) == 3 and (rt.session_dir / "journal.jsonl").read_bytes() == before
    assert_replays(other.session_dir)


def test_terminating_and_losing_a_race_close_the_request(tmp_path):
    def respond(req):
        if "fast" not in req.system:
            return hang()
        server.wait_for(lambda: server.in_flight == 2)
        return "won"

    with ModelServer(respond) as server, Runtime.from_config(config(server)) as rt:
        assert agent_race(rt, "root", [AgentSpec("slow"), AgentSpec("fast")], "x") == (1, "won")
        server.wait_for(lambda: server.closed_by_client == 1 and not server.in_flight)
        rt.send(child := rt.spawn("root", AgentSpec("slow")), "go")
        server.wait_for(lambda: server.in_flight == 1)
        rt.terminate(child)
        server.wait_for(lambda: server.closed_by_client == 2)
        assert rt.total_cost() >= server.cost and rt.state.accounts["root"].estimated > 0


@pytest.mark.slow
def test_fifty_calls_in_flight_never_pass_the_budget_across_resumes(tmp_path):
    gate, budget = threading.Event(), 1.0

    def respond(req):
        assert server.cost <= budget
        if "boss" in req.system:
            return "done" if req.results else call("AgentMap", spec=LEAF, items=list(range(150)))
        return say("x").with_usage(input=20, output=1000).after(gate)

    with ModelServer(respond) as server:
        settings = config(
            server, llm={"max_concurrency": 50, "max_tokens": 1000}, budget=budget, tools=["AgentMap"]
        )
        with Runtime.from_config(settings, store_dir=tmp_path, durability="os") as rt:
            rt.send("root", "go")
            server.wait_for(lambda: server.in_flight == 50)
        gate.set()
        for raised in (1.0, 2.0):
            with Runtime.resume(rt.session_dir, durability="os") as rt:
                rt.set_budget(budget := raised)
                assert rt.wait_settled(timeout_s=PATIENCE) == "paused"
            assert server.cost <= rt.total_cost() <= budget < rt.total_cost() + 0.01
        with Runtime.resume(rt.session_dir, durability="os") as rt:
            rt.set_budget(budget := 5.0)
            assert rt.wait_settled(timeout_s=PATIENCE) == "done"
    assert (rt.read_inbox(USER)[-1].body, live(rt)) == ("done", ["root"])


def test_python_that_waits_on_a_spent_budget_is_told(tmp_path):
    dear = lambda req: say("x").with_usage(input=10, output=4096)  # noqa: E731
    with ModelServer(dear) as server, Runtime.from_config(config(server, budget=0.2)) as rt:
        with pytest.raises(Paused, match="budget of root") as paused:
            agent_map(rt, "root", lambda _: AgentSpec(**LEAF), range(20))
        assert len(paused.value.partial) >= 2 and server.cost <= 0.2 and live(rt) == ["root"]


def test_a_headless_run_waits_for_the_whole_tree_and_scripted_agents_mix_in():
    behaviors = BehaviorRegistry()
    behaviors.register("count", lambda engine, prompt, mail: len(prompt))
    answers = [
        call("Spawn", role_prompt="count", initial_message="four"),
        http_error(500, "oops", headers={"retry-after": "0"}),
        "waiting",
        "it is 4",
    ]
    with (
        ModelServer(answers) as server,
        Runtime.from_config(config(server), engine_factory=behaviors.factory()) as rt,
    ):
        assert rt.ask("root", "go") == "it is 4"
        assert server.requests[-1].last_user.endswith("]\n4") and len(rt.state.agents) == 2
