import pytest

from conjure.kernel import commands as cmd
from conjure.kernel.ids import ROOT, USER
from conjure.kernel.models import NANO, Fault, Usage
from conjure.kernel.spec import AgentSpec, Limits

BARE = {"role_prompt": "model", "tools": []}


def asked(table, **root):
    t = table(**BARE | root)
    t.do(cmd.Send(USER, ROOT, "go"))
    return t


def test_cached_tokens_are_charged_at_their_own_rates(table):
    t = asked(table)
    t.says(ROOT, "done", usage=Usage(input=3, cache_write=12_304, output=550))
    assert t.d.accounts[ROOT].total == 54_399_000


@pytest.mark.parametrize("how", ["no usage", "cut", "terminated", "crash"])
def test_an_unknown_cost_is_estimated_from_the_prompt_and_marked(table, how):
    t = table()
    leaf = t.spawn(t.spawn(), initial_message="go", **BARE)
    call = t.begin_call(leaf)
    if how == "no usage":
        t.says(leaf, "done", usage=None)
    else:
        cut = cmd.FailCall(call.call, 1, Fault("transient", "cut", billable=True))
        t.do({"cut": cut, "terminated": cmd.Terminate(USER, "root/1"), "crash": cmd.Resume()}[how])
    account = t.d.accounts[ROOT]
    assert account.total == account.estimated > 0 == account.held
    output = 5 * 15_000 if how == "no usage" else 0  # what arrived is counted too
    assert call.size // 4 * 3000 <= account.total - output <= call.size // 2 * 3000


def test_a_refused_request_is_free_and_is_retried_under_the_same_id(table):
    t = asked(table)
    first = t.begin_call(ROOT)
    t.do(cmd.FailCall(first.call, 1, Fault("rate_limit", "429")))
    second = t.begin_call(ROOT)
    assert (second.call, second.attempt, t.d.accounts[ROOT].total) == (first.call, 2, 0)
    t.do(cmd.FailCall(first.call, 2, Fault("rate_limit", "429")))
    assert t.status == "failed"
    t.do(cmd.Resume())
    t.says(ROOT, "at last")
    assert (t.inbox(USER)[-1], t.status) == (("reply", "at last"), "done")


def test_a_call_waits_for_other_holds_rather_than_shrinking(table):
    t = table(budget=0.03)
    a, b = (t.spawn(initial_message="go", **BARE) for _ in range(2))
    assert t.begin_call(a) and not t.begin_call(b)
    assert t.status == "running"
    t.says(a, "cheap")
    assert t.begin_call(b).max_tokens == 1000
    t.matches_transcript("holds")


def test_a_reply_cut_by_a_lowered_cap_is_no_result(table):
    t = asked(table, budget=0.01)
    call = t.begin_call(ROOT)
    assert 256 <= call.max_tokens < 1000 and call.hold <= 0.01 * NANO
    t.says(ROOT, "half an ans", usage=Usage(10, call.max_tokens), stop="length")
    assert not t.begin_call(ROOT) and t.status == "paused"
    t.do(cmd.SetBudget(USER, ROOT, 1))
    t.says(ROOT, "a whole answer")
    assert [kind for kind, _ in t.inbox(USER)] == ["paused", "reply"]
    assert t.inbox(USER)[-1][1] == "a whole answer"


def test_a_waiter_above_the_ceiling_is_told_and_can_top_up(table):
    t = asked(table, tools=["Call", "TopUp"], budget=1)
    t.says(ROOT, "", ("Call", {"body": "work", "spec": {**BARE, "budget": 0.001}}))
    assert not t.begin_call("root/1")
    assert t.results()[0]["code"] == "paused"
    t.says(ROOT, "", ("TopUp", {"address": "root/1", "usd": 0.1}))
    t.says(ROOT, "waiting")
    assert t.inbox(USER) == []
    t.says("root/1", "worked")
    t.says(ROOT, "done")
    assert t.inbox(USER) == [("reply", "done")]
    assert t.do(cmd.SetBudget("root/1", "self", 9))["code"] == "no_capability"


def test_a_waiter_under_the_ceiling_waits_and_its_deadline_stands_still(table):
    t = asked(table, tools=["Call"], budget=0.05)
    t.says(ROOT, "", ("Call", {"body": "work", "spec": BARE, "timeout_s": 10}), usage=Usage(0, 3300))
    t.pass_time(4)
    assert not t.begin_call("root/1")
    t.pass_time(1000)
    assert (t.status, t.results()) == ("paused", [None])
    t.do(cmd.Resume())
    assert t.status == "paused"
    t.do(cmd.SetBudget(USER, ROOT, 1))
    t.pass_time(5.9)
    assert t.results() == [None]
    t.pass_time(0.1)
    assert t.results()[0]["code"] == "timeout"


def test_spending_survives_a_resume_and_usage_above_a_hold_is_charged_in_full(table):
    t = asked(table, budget=5)
    t.says(ROOT, "dear", usage=Usage(input=1_000_000, output=66_667))
    t.do(cmd.Resume())
    account = t.d.accounts[ROOT]
    assert round((account.budget - account.total) / NANO, 4) == 1


def test_a_budget_over_an_unpriced_model_is_refused(table):
    t = table()
    assert t.do(cmd.Spawn(ROOT, AgentSpec("x", llm="unpriced", budget=1)))["code"] == "unpriced"
    assert t.do(cmd.Spawn(t.spawn(budget=1), AgentSpec("x", llm="unpriced")))["code"] == "unpriced"
    agent = t.spawn(role_prompt="x", llm="unpriced", initial_message="go")
    t.says(agent, "done")
    assert t.d.accounts[ROOT].unpriced == 1


def test_the_models_policy_narrows_down_the_tree(table):
    t = table(settings={"allow": ("default/*", "free/*")})
    assert t.do(cmd.Spawn(ROOT, AgentSpec("x", model="unpriced/m")))["code"] == "model_denied"
    thrifty = t.spawn(models=["free/*"])
    assert t.do(cmd.Spawn(thrifty, AgentSpec("x", model="default/m", models=["*"])))["code"] == "model_denied"
    assert t.d.agents[t.spawn(thrifty, "x", llm="free")].profile.model == "free/m"


def test_an_outside_turn_holds_a_slice_and_its_child_never_waits_for_it(table):
    t = asked(table, engine="codex", tools=["Bash", "Call"], budget=1)
    call = t.begin_call(ROOT)
    assert call.capped and call.hold == NANO // 4
    t.do(cmd.RequestTool(ROOT, "Call", {"body": "help", "spec": {"role_prompt": "x"}}))
    assert t.begin_call("root/1").model == "codex/m"
    assert t.do(cmd.Spawn(ROOT, AgentSpec("x", engine="codex", tools=[])))["code"] == "no_capability"


@pytest.mark.parametrize("text", ["", "thanks"])
def test_two_models_that_echo_each_other_are_paused_even_when_free(table, text):
    t = asked(table, llm="free", tools=["Send"])
    child = t.spawn(role_prompt="model")
    rounds = 0
    while t.status == "running" and rounds < 20:
        speaker, other = (ROOT, child) if ROOT in t.d.work else (child, "parent")
        t.says(speaker, "", ("Send", {"to": other, "body": text}))
        t.says(speaker, "sent")
        rounds += 1
    assert rounds <= 9
    assert [pause.reason for pause in t.d.pauses.values()] == ["loop"]


def test_max_steps_and_max_turns_pause_until_the_user_acts(table):
    t = table(limits=Limits(max_steps=2, max_turns=2), role_prompt="model")
    t.do(cmd.Send(USER, ROOT, "go"))
    for _ in range(2):
        t.says(ROOT, "", ("Recv", {}))
    assert not t.begin_call(ROOT) and "max_steps (2)" in t.d.pauses[ROOT].message
    t.do(cmd.Resume())
    t.says(ROOT, "done")
    child = t.spawn()
    t.do(cmd.Send(child, ROOT, "one"))
    t.says(ROOT, "ok")
    t.do(cmd.Send(child, ROOT, "two"))
    assert "max_turns (2)" in t.d.pauses[ROOT].message
    t.do(cmd.Send(USER, ROOT, "go on"))
    assert t.begin_call(ROOT)


def test_a_top_up_during_a_lowered_call_spares_the_pause(table):
    t = asked(table, budget=0.01)
    call = t.begin_call(ROOT)
    t.do(cmd.SetBudget(USER, ROOT, 1))
    t.says(ROOT, "half an ans", usage=Usage(10, call.max_tokens), stop="length")
    assert t.begin_call(ROOT).max_tokens == 1000


def test_children_never_wait_for_slices_whose_turns_are_all_waiting(table):
    t = table(budget=0.06, tools=["Bash", "Call"])
    parents = [t.spawn(role_prompt="x", engine="codex", initial_message="go") for _ in range(4)]
    assert all(t.begin_call(parent) for parent in parents)
    for parent in parents:
        t.do(cmd.RequestTool(parent, "Call", {"body": "help", "spec": {"role_prompt": "x"}}))
        assert not t.begin_call(f"{parent}/1")
    for parent in parents:
        assert not t.begin_call(f"{parent}/1")
    assert (t.status, t.d.accounts[ROOT].queue) == ("paused", ())
    t.do(cmd.SetBudget(USER, ROOT, 1))
    assert t.begin_call("root/1/1")
