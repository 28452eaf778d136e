"""The user as an address: questions, messages in mid-turn, interrupts and the pause."""

import pytest
from attrs import evolve

from conjure.effects.turns.build_request import as_prose
from conjure.kernel import commands as cmd
from conjure.kernel.ids import ROOT, USER
from conjure.kernel.models import Fault, Reply
from conjure.kernel.status import agent_status, open_questions
from tests.kernel.table import MODELS

MODEL = {"role_prompt": "model", "tools": ["primitive", "combinator", "filesystem"]}
READ = ("Read", {"path": "a"})
MAP = ("AgentMap", {"spec": {"role_prompt": "worker"}, "items": [1, 2, 3]})


def working(table, **root):
    t = table(**MODEL | root)
    t.do(cmd.Send(USER, ROOT, "The task."))
    return t


def next_request(t, agent=ROOT):
    assert t.begin_call(agent)
    return as_prose(t.planner.last_request.messages)


def asked(t):
    return [question.text for question in open_questions(t.d)]


def replies(t):
    return [body for kind, body in t.inbox(USER) if kind == "reply"]


@pytest.mark.parametrize(
    "steps",
    [
        [("Call", {"to": USER, "body": "Which?"})],
        [("Send", {"to": USER, "body": "Which?", "ask": True}), ("WaitFor", {})],
        [("Send", {"to": USER, "body": "Which?"}), ("WaitFor", {"from_": USER})],
        [("Send", {"to": USER, "body": "Which?"}), ("WaitFor", {})],
        [("Send", {"to": USER, "body": "Which?", "ask": True}), None],
    ],
)
def test_a_question_waits_for_days_and_across_a_restart(table, steps):
    t = working(table)
    for step in steps:
        t.says(ROOT, "I have asked.", *filter(None, [step]))
    t.pass_time(30 * 86_400)
    t.do(cmd.Halt())
    t.reopen()
    t.do(cmd.Resume())
    assert (t.status, asked(t), agent_status(t.d, t.d.agents[ROOT])) == ("waiting", ["Which?"], "asking")
    t.do(cmd.Send(USER, ROOT, "The blue one."))
    assert next_request(t).count("The blue one.") == 1
    t.says(ROOT, "Blue it is.")
    assert (t.status, replies(t)) == ("done", ["Blue it is."])


def test_only_a_holder_of_the_user_can_ask(table):
    t = table()
    plain, trusted = t.spawn(), t.spawn(capabilities=[USER])
    assert t.do(cmd.Send(plain, USER, "May I?", ask=True))["code"] == "no_capability"
    assert t.do(cmd.Send(trusted, USER, " ", ask=True))["code"] == "bad_call"
    t.do(cmd.Send(trusted, USER, {"option": 1}, ask=True))
    assert asked(t) == ['{"option":1}']
    t.do(cmd.Terminate(ROOT, trusted))
    assert not asked(t)


def test_a_question_that_times_out_is_withdrawn(table):
    t = working(table)
    t.says(ROOT, "", ("Call", {"to": USER, "body": "Which?", "timeout_s": 5}))
    t.pass_time(6)
    assert not asked(t) and "did not answer" in next_request(t)


def test_an_outside_engines_question_outlasts_its_process(table):
    t = working(table, model="codex/m")
    t.begin_call(ROOT)
    t.do(cmd.RequestTool(ROOT, "Call", {"to": USER, "body": "Which?"}))
    t.do(cmd.Halt())
    t.do(cmd.Resume())
    assert t.status == "waiting" and t.begin_call(ROOT) is None
    t.do(cmd.Send(USER, ROOT, "The blue one."))
    assert "The blue one." in next_request(t)


def test_a_message_reaches_the_next_step_and_shares_the_answer(table):
    t = working(table)
    t.says(ROOT, "", READ)
    t.do(cmd.Send(USER, ROOT, "Use the other folder."))
    t.do(cmd.Send(USER, ROOT, "A new job.", queue=True))
    t.do(cmd.Send(USER, ROOT, "A customer's job.", context={"id": 7}))
    t.do(cmd.FinishTool("root@1.1.0", "text"))
    assert (seen := next_request(t)).endswith("Use the other folder.") and "job" not in seen
    t.says(ROOT, "Done there.")
    assert replies(t) == ["Done there."] * 2 and next_request(t).endswith("A new job.")


def test_a_message_is_not_answered_while_the_task_waits_for_helpers(table):
    t = working(table)
    t.begin_call(ROOT)
    t.do(cmd.Send(USER, ROOT, "In French."))
    t.says(ROOT, "", ("Spawn", {"role_prompt": "py", "initial_message": "Help."}))
    t.says(ROOT, "")
    assert not replies(t)
    t.end_turn("root/1", "Helped.")
    t.says(ROOT, "Fini.")
    assert replies(t) == ["Fini."] * 2


def test_a_cut_answer_is_finished_before_a_message_is_read(table):
    t = working(table)
    t.begin_call(ROOT)
    t.do(cmd.Send(USER, ROOT, "And then this."))
    t.says(ROOT, "One two", stop="length")
    assert "And then" not in next_request(t)


def test_a_workers_last_step_does_not_lose_a_message(table):
    t = working(table)
    t.says(ROOT, "", MAP)
    t.begin_call("root/2")
    t.do(cmd.Send(USER, "root/2", "Use metres."))
    for worker in ("root/1", "root/2", "root/3"):
        t.says(worker, "In feet.")
    assert next_request(t, "root/2").endswith("Use metres.")
    t.says("root/2", "In metres.")
    assert t.results()[0]["result"] == ["In feet.", "In metres.", "In feet."]


@pytest.mark.parametrize("stop", [cmd.Interrupt, cmd.Terminate])
@pytest.mark.parametrize("tool", ["AgentMap", "AgentFilter", "AgentSupervisor"])
def test_stopping_one_worker_leaves_its_siblings_running(table, stop, tool):
    t = working(table)
    t.says(ROOT, "", (tool, MAP[1]))
    t.do(stop(USER, "root/2"))
    t.pass_time(60)
    for worker in ("root/1", "root/3"):
        t.says(worker, "yes")
    [outcome] = t.results()
    if tool == "AgentSupervisor":
        assert (outcome["result"]["failed"], outcome["result"]["restarts"]) == ([1], 0)
    else:
        assert not outcome["ok"] and list(outcome["partial"]) == ["0", "2"]


def test_an_interrupt_keeps_the_text_tells_the_model_and_is_no_failure(table):
    t = working(table)
    call = t.begin_call(ROOT)
    t.do(cmd.Interrupt(USER, ROOT, {call.call: "Once upon a"}))
    assert (t.status, agent_status(t.d, t.d.agents[ROOT])) == ("paused", "interrupted")
    t.do(cmd.Send(USER, ROOT, "A poem instead."))
    assert "AGENT: Once upon a\nIN: [The user interrupted you" in next_request(t)
    t.says(ROOT, "A poem.")
    assert (t.status, replies(t)) == ("done", ["A poem."])


@pytest.mark.parametrize("is_blocked", [True, False])
def test_an_interrupt_stops_the_helpers_that_an_agent_waits_for(table, is_blocked):
    t = working(table)
    t.says(ROOT, "", ("Spawn", {"role_prompt": "model", "initial_message": "Help."}))
    t.says("root/1", "", ("Call", {"spec": {"role_prompt": "model"}, "body": "Help me."}))
    t.says(ROOT, "", *[("WaitFor", {})] * is_blocked)
    t.begin_call("root/1/1")
    t.do(cmd.Interrupt(USER, ROOT))
    assert not (t.d.work or t.d.requests or t.d.calls) and t.status == "paused"
    assert {agent_status(t.d, agent) for agent in t.d.agents.values()} == {"interrupted"}


def test_a_pause_lets_calls_finish_and_starts_nothing_until_it_is_lifted(table):
    t = working(table)
    t.says(ROOT, "", ("AgentMap", MAP[1] | {"timeout_s": 10}))
    t.begin_call("root/1")
    t.do(cmd.Pause())
    assert t.status == "running"
    t.says("root/1", "", READ)
    t.do(cmd.Send(USER, "root/2", "A correction."))
    t.pass_time(3600)
    assert t.status == "paused" and not t.d.work
    t.do(cmd.Unpause())
    assert t.d.tools["root/1@1.1.0"].status == "running"
    assert next_request(t, "root/2").endswith("A correction.")
    t.do(cmd.Pause())
    t.do(cmd.Resume())
    assert t.begin_call("root/3") and not t.d.programs["root#1"].expired


@pytest.mark.parametrize("ending", [Fault("transient", "Cut."), Reply(stop="declined")])
def test_a_call_that_ends_in_a_fallback_during_a_pause_goes_on_with_it_afterwards(table, ending):
    models = (evolve(MODELS[0], max_retries=0, fallback="free/m"), *MODELS[1:])
    t = working(table, settings={"models": models})
    call = t.begin_call(ROOT)
    t.do(cmd.Pause())
    t.do((cmd.FailCall if isinstance(ending, Fault) else cmd.FinishCall)(call.call, call.attempt, ending))
    assert t.status == "paused"
    t.do(cmd.Unpause())
    assert t.begin_call(ROOT).model == "free/m"


def test_a_helpers_last_step_does_not_give_its_asker_the_uncorrected_answer(table):
    t = working(table)
    t.says(ROOT, "", ("Call", {"spec": {"role_prompt": "model"}, "body": "Measure it."}))
    t.begin_call("root/1")
    t.do(cmd.Send(USER, "root/1", "Use metres."))
    t.says("root/1", "In feet.")
    t.says("root/1", "In metres.")
    assert t.inbox(ROOT)[-1] == ("reply", "In metres.")


def test_an_answer_names_its_question_and_a_queued_message_is_no_answer(table):
    t = working(table)
    t.says(ROOT, "", *(("Send", {"to": USER, "body": f"Delete {name}?", "ask": True}) for name in "AB"))
    t.do(cmd.Send(USER, ROOT, "Another job.", queue=True))
    t.do(cmd.Send(USER, ROOT, "Another customer.", context=7))
    t.do(cmd.Send(USER, ROOT, "yes", in_reply_to="root:2"))
    assert asked(t) == ["Delete A?"]
    assert next_request(t).endswith("[The answer to your question: Delete B?]\nyes")


def test_a_pause_stops_the_deadline_of_a_combinator_that_python_waits_for(table):
    t = table()
    t.do(cmd.StartProgram(ROOT, "agent_map", kind="hosted", timeout_s=2))
    t.do(cmd.Pause())
    t.pass_time(60)
    t.do(cmd.Unpause())
    assert not t.d.programs["root#1"].expired
    t.pass_time(3)
    assert t.d.programs["root#1"].expired


def test_a_resume_that_nobody_asked_for_keeps_the_pause(table):
    t = working(table)
    t.do(cmd.Pause())
    t.do(cmd.Resume(unattended_for=0))
    assert t.d.is_paused
    t.do(cmd.Resume())
    assert not t.d.is_paused


@pytest.mark.parametrize(("unattended_for", "shift"), [(None, 9_000_000), (0, 0), (5, 5), (10**9, 9_000_000)])
def test_deadlines_move_on_only_by_the_time_that_nobody_ran_the_session(table, unattended_for, shift):
    t = working(table)
    t.do(cmd.StartProgram(ROOT, "script", {}, "script", timeout_s=60))
    [(key, before)] = t.d.timers.items()
    t.now += 9_000_000
    t.do(cmd.Resume(unattended_for=unattended_for))
    assert t.d.timers[key].deadline == before.deadline + shift
