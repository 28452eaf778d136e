"""Each combinator as a model's tool: its transcript, and a stop at each point in it."""

import pytest

from conjure.effects.verdicts import verdict
from conjure.kernel import commands as cmd
from conjure.kernel.ids import ROOT, USER
from conjure.kernel.models import Fault
from conjure.kernel.spec import Limits

W = {"role_prompt": "w", "tools": []}
FAIL = object()
CASES = {
    "AgentMap": ({"spec": W, "items": [1, 2]}, ["b", "a"], ["a", "b"]),
    "AgentFold": ({"spec": W, "items": [1, 2], "init": 0}, ["1", "3"], "3"),
    "AgentFilter": ({"spec": W, "items": [1, 2]}, ["Okay, maybe", "False", "YES."], [1]),
    "AgentRace": ({"specs": [W, W, W], "body": "x"}, [FAIL, "won"], {"index": 1, "reply": "won"}),
    "AgentEnsemble": ({"specs": [W, W], "body": "x", "aggregator_spec": W}, ["b", "a", "both"], "both"),
    "AgentCritic": (
        {"generator_spec": W, "critic_spec": W, "body": "x"},
        ["v1", "Okay, this is wrong", '{"ok": false, "notes": "shorter"}', "v2", "yes"],
        {"output": "v2", "converged": True, "iters": 2},
    ),
    "AgentSupervisor": (
        {"spec": W, "items": [1], "max_restarts": 1},
        [FAIL, "up"],
        {"results": ["up"], "restarts": 1, "failed": [], "errors": []},
    ),
    "AgentFixedPoint": (
        {"spec": W, "seed": "a", "judge_spec": W},
        ["b", "no", "b, reworded", "yes"],
        {"value": "b, reworded", "converged": True},
    ),
}


def begin(table, name, args, **options):
    t = table(role_prompt="boss", **options)
    t.do(cmd.Send(USER, ROOT, "go"))
    t.says(ROOT, "", (name, args))
    return t


def answer(t, reply):
    """The newest worker that is due answers."""
    t.pass_time(1)
    worker = [address for address in t.live if address in t.d.work][-1]
    if reply is FAIL:
        call = t.begin_call(worker)
        t.do(cmd.FailCall(call.call, call.attempt, Fault("rejected", "400")))
    else:
        t.says(worker, reply)


@pytest.mark.parametrize("name", CASES)
def test_transcript(table, name):
    args, replies, result = CASES[name]
    t = begin(table, name, args)
    for reply in replies:
        answer(t, reply)
    assert (t.results(), t.live) == ([{"ok": True, "result": result}], [ROOT])
    t.matches_transcript(name)


@pytest.mark.parametrize("name", CASES)
def test_it_resumes_from_its_recorded_answers_at_every_point(table, name):
    args, replies, result = CASES[name]
    t = begin(table, name, args)
    for reply in replies:
        t.reopen()  # the generators went with the process
        t.do(cmd.Resume())
        answer(t, reply)
    assert (t.results(), t.live) == ([{"ok": True, "result": result}], [ROOT])


def test_a_spec_takes_every_field_and_only_item_is_substituted(table):
    spec = {
        "role_prompt": 'Do {item} as {"a": 1} ${X} {0}',
        "label": "w-{item}",
        "model": "free/m",
        "budget": 0.5,
        "sandbox_dir": "{item}",
    }
    t = begin(table, "AgentMap", {"spec": spec, "items": ["x"]})
    worker = t.d.agents["root/1"]
    assert (worker.profile.role_prompt, worker.profile.label) == ('Do x as {"a": 1} ${X} {0}', "w-x")
    assert (worker.profile.model, worker.authority.workspace) == ("free/m", "x")
    assert t.d.accounts["root/1"].budget == 500_000_000


def test_output_that_never_fits_its_schema_fails_and_its_siblings_keep_their_results(table):
    spec = W | {"output_schema": {"type": "object", "required": ["n"]}}
    t = begin(table, "AgentMap", {"spec": spec, "items": [1, 2]})
    t.says("root/1", 'Here it is:\n```json\n{"n": 1}\n```')
    for _ in range(3):
        t.says("root/2", "{}")
    (outcome,) = t.results()
    assert (outcome["code"], outcome["partial"], t.live) == ("schema", {"0": {"n": 1}}, [ROOT])


def test_a_deadline_ends_the_workers_and_reports_what_was_done(table):
    t = begin(table, "AgentMap", {"spec": W, "items": [1, 2], "timeout_s": 5})
    t.says("root/2", "b")
    t.begin_call("root/1")
    t.pass_time(5)
    (outcome,) = t.results()
    assert (outcome["code"], outcome["partial"], t.live, t.d.calls) == ("timeout", {"1": "b"}, [ROOT], {})


def test_more_items_than_max_agents_are_queued(table):
    t = begin(table, "AgentMap", {"spec": W, "items": list(range(5))}, limits=Limits(max_agents=3))
    for _ in range(5):
        assert len(t.live) <= 3
        answer(t, "x")
    assert t.results() == [{"ok": True, "result": ["x"] * 5}]


def test_a_verdict_that_stays_unclear_is_an_error(table):
    t = begin(table, "AgentFilter", {"spec": W, "items": [1]})
    for _ in range(3):
        answer(t, "perhaps")
    assert (t.results()[0]["code"], t.live) == ("unclear", [ROOT])


@pytest.mark.parametrize(
    ("reply", "meaning"),
    [
        *(
            (text, True)
            for text in (
                True,
                "yes",
                " TRUE. ",
                "**Yes**",
                '{"ok": true}',
                {"keep": "yes"},
                "Yes.\nIt is fine.",
            )
        ),
        *(
            (text, False)
            for text in (
                False,
                "false",
                "No",
                "No, it is wrong",
                'Yes.\nThe total is wrong.\n{"ok": false}',
                {"ok": "false"},
                '{"ok": false, "notes": "Step by step:\n\n1. 311 + 817 = 1128"}',
                '```json\n{"ok": false}\n```',
            )
        ),
        *(
            (text, None)
            for text in (
                "Okay, this is wrong",
                "Yes.\nWait, no: 9 = 3 x 3.",
                "No. Actually, it is fine.",
                "Yes, but it is wrong",
                "No doubt it is good",
                "",
                None,
                1,
                {},
                "not true",
            )
        ),
    ],
)
def test_verdicts(reply, meaning):
    assert verdict(reply) is meaning
