"""Odd things that models write, and waits that cross in odd ways."""

import sys

import pytest

from conjure.embedding import Machine, Planner
from conjure.kernel import AgentSpec, Limits, Settings
from conjure.kernel import commands as cmd
from conjure.kernel.ids import ROOT, USER
from conjure.support.json_text import final_value, object_in
from tests.kernel.table import Table


def asked_model():
    t = Table(role_prompt="model")
    t.do(cmd.Send(USER, ROOT, "go"))
    return t


@pytest.mark.parametrize("count", [1.0, "1.0"])
def test_a_whole_number_may_be_written_with_a_point(count):
    t = asked_model()
    t.do(cmd.Send(t.spawn(), ROOT, "hello there"))
    t.says(ROOT, "", ("WaitFor", {"count": count}), ("ReadOutput", {"handle": "root/1:1", "offset": 6.0}))
    assert t.results() == [{"ok": True, "mail": ["root/1:1"]}, {"ok": True, "text": "there"}]
    t.check()


def test_a_wait_for_more_mail_than_could_ever_come_times_out():
    t = asked_model()
    t.says(ROOT, "", ("WaitFor", {"count": 2**63, "timeout_s": 1}))
    t.pass_time(1)
    assert t.results()[0]["code"] == "timeout"
    t.check()


@pytest.mark.parametrize(
    "schema",
    [{"$schema": 7}, {"$schema": {}}, {"$schema": "http://["}, {"pattern": "a{99999999999999999999}"}],
)
def test_a_schema_that_breaks_the_validator_is_refused(schema):
    t = asked_model()
    t.says(ROOT, "", ("Spawn", {"role_prompt": "child", "output_schema": schema}))
    assert t.results()[0]["code"] == "bad_spec"
    t.check()


def test_top_ups_cannot_add_up_to_more_than_a_budget_can_be():
    t = asked_model()
    child = t.spawn(budget=0)
    t.says(ROOT, "", *[("TopUp", {"address": child, "usd": 1e9})] * 20)
    assert [result.get("code") for result in t.results()] == [None, *["bad_budget"] * 19]
    t.check()


def test_a_wait_for_a_name_that_nobody_has_is_refused_at_once():
    t = asked_model()
    t.spawn(label="writer")
    t.says(ROOT, "", ("WaitFor", {"from_": "writter"}))
    assert t.results()[0]["code"] == "no_capability"


def test_only_an_agent_with_an_agent_for_a_parent_is_told_to_ask_for_an_introduction():
    t = asked_model()
    assert t.do(cmd.Send(ROOT, "nobody", "hello"))["error"].endswith("It can reach @user.")
    assert t.do(cmd.Send(t.spawn(), "nobody", "hello"))["error"].endswith("Ask root for an introduction.")


def test_a_worker_does_not_take_the_label_of_a_live_child():
    t = asked_model()
    child = t.spawn(label="critic")
    t.says(ROOT, "", ("AgentMap", {"spec": {"role_prompt": "py", "label": "critic"}, "items": [1]}))
    t.end_turn("root/2", "done")
    assert t.do(cmd.Peek(ROOT, "critic"))["address"] == child
    t.check()


def test_a_fence_that_trails_off_in_blank_lines_is_only_text():
    text = "```json" + "\n" * 300_000
    assert object_in(text) == text
    assert final_value("```json\n [1]\n```") == [1]


@pytest.mark.parametrize("last", ["turn", "call"])
def test_a_ring_of_two_calls_and_an_owed_reply_comes_undone(last):
    t = Table()
    t.do(cmd.Send(USER, ROOT, "go"))
    expert = t.spawn(initial_message="study")
    writer = t.spawn(capabilities=[expert])
    draft = t.later(cmd.Call(ROOT, "write", writer))
    t.do(cmd.Send(writer, expert, "a fact?", ask=True))
    t.do(cmd.Send(writer, expert, "and another?", ask=True))
    if last == "call":
        t.end_turn(writer, "a draft without the fact")
        assert not draft
    t.later(cmd.Call(expert, "which topic?", ROOT))
    if last == "turn":
        assert not draft
        t.end_turn(writer, "a draft without the fact")
    assert [t.d.messages[outcome["reply"]].body for outcome in draft] == ["a draft without the fact"]
    t.check()


@pytest.mark.slow
def test_a_chain_of_waits_may_be_longer_than_the_stack():
    count, kernel = sys.getrecursionlimit() + 10, Machine(Planner())
    kernel.submit(cmd.Configure(Settings(Limits(max_agents=count + 2))), 0)
    kernel.submit(cmd.Spawn("@user", AgentSpec("py")), 0)
    kernel.submit(cmd.Spawn("root", AgentSpec("py")), 0)
    for number in range(2, count):
        kernel.submit(cmd.Spawn("root", AgentSpec("py", capabilities=[earlier := f"root/{number - 1}"])), 0)
        assert "pending" in kernel.submit(cmd.Call(f"root/{number}", "hi", earlier), 0)
    kernel.submit(cmd.Introduce("root", "root/1", last := f"root/{count - 1}"), 0)
    assert kernel.submit(cmd.Call("root/1", "hi", last), 0)["code"] == "wait_cycle"
