"""What users store with format 2.

`launch` and `delegation` are `conjure run --task` with the default template, on the probe's model and files.
"""

import asyncio
import shutil
from datetime import date
from decimal import Decimal
from pathlib import Path

from conjure import Runtime, durable
from conjure.interpreters.records.verify import verify
from conjure.interpreters.store.reader import JournalReader
from conjure.kernel import events as ev
from conjure.kernel.content import contents_in
from conjure.testing import check_invariants
from tests.cli.shell import conjure, report
from tests.config.place import place  # noqa: F401

SESSIONS = Path(__file__).with_name("format-2") / "sessions"


def test_a_journal_with_a_cut_call_folds_to_the_same_estimate_and_verifies():
    found = report("replay", SESSIONS / "cut")
    assert (found["result"], found["cost_usd"], found["estimated_usd"]) == (
        "On 14 March.",
        0.0203916,
        0.0195525,
    )
    outcome = verify(SESSIONS / "cut")
    assert outcome.ok and outcome.requests == 3
    check_invariants(Runtime.replay(SESSIONS / "cut").state)


def real_replies(name):
    """Who replied, with which tools, once every request has been derived again."""
    calls = [event for event in JournalReader(SESSIONS / name).events() if isinstance(event, ev.CallFinished)]
    outcome = verify(SESSIONS / name)
    assert outcome.ok and outcome.requests == len(calls)
    assert all(call.reply.served_by.startswith("SmolLM3-3B") for call in calls)
    check_invariants(Runtime.replay(SESSIONS / name).state)
    return [(call.agent, [use.name for use in call.reply.tool_uses]) for call in calls]


def test_a_real_model_answered_from_a_file():
    assert real_replies("launch") == [("root", ["Read"]), ("root", [])]
    assert report("replay", SESSIONS / "launch")["result"].startswith("The launch is on 14 March.")


def test_a_real_model_delegated_to_three_helpers():
    first, *helpers, last = real_replies("delegation")
    assert (first, last) == (("root", ["AgentMap"]), ("root", []))
    assert {agent for agent, _ in helpers} == {"root/1", "root/2", "root/3"}
    result = report("replay", SESSIONS / "delegation")["result"]
    assert all(word in result for word in ("chat", "chien", "cheval"))


def test_a_journal_with_ordered_calls_and_a_tightened_config_verifies():
    assert verify(SESSIONS / "tightened").ok and report("audit", SESSIONS / "tightened")["ok"]
    assert Runtime.replay(SESSIONS / "tightened").state.agents["root"].authority.permissions == {
        "Write": "deny"
    }


def test_a_pruned_journal_with_content_by_reference_verifies():
    assert verify(SESSIONS / "pruned").ok
    mail = Runtime.replay(SESSIONS / "pruned").read_inbox("root")
    assert [message.body for message in mail] == ["large " * 12_000] * 2
    assert len(list((SESSIONS / "pruned" / "blobs").iterdir())) == 1


def test_an_edited_script_verifies_and_its_record_of_files_opens(place):  # noqa: F811
    session = shutil.copytree(SESSIONS / "merged", place / "merged")
    shutil.unpack_archive(session / "trees.tar.gz", session)
    assert verify(session).ok and report("audit", session)["ok"]
    assert "-old\n+new\n" in conjure("changes", session).stdout


def fetch(day):
    raise AssertionError("A finished step ran again.")


@durable(name="reports:weekly")
async def weekly(ctx):
    return await ctx.step(fetch, date(2026, 3, 14)), await ctx.ask_user("Send it?")


def test_a_function_that_was_stopped_goes_on_with_its_steps_result(place):  # noqa: F811
    shutil.copytree(SESSIONS / "function", place / "store/sessions/function")
    conjure("send", place / "store/sessions/function", "root", "yes")
    with Runtime.open("function", {"llms": {"default": {"provider": "offline"}}}, store_dir="store") as rt:
        assert rt.run(weekly) == ((date(2026, 3, 14), {Decimal("1.50")}), "yes")


def test_a_journal_with_an_image_and_a_servers_question_verifies():
    assert verify(SESSIONS / "asked").ok and report("audit", SESSIONS / "asked")["ok"]
    state = Runtime.replay(SESSIONS / "asked").state
    assert [one.name for one in contents_in(state.messages["@user:1"].body)] == ["hall.png"]
    assert [answer for _, answer in state.tools["root@1.1.0"].answers] == ["7"]


def test_a_journal_that_was_interrupted_steered_and_paused_verifies():
    assert verify(SESSIONS / "steered").ok and report("audit", SESSIONS / "steered")["ok"]
    events = list(JournalReader(SESSIONS / "steered").events())
    assert [event.text for event in events if isinstance(event, ev.Interrupted)] == ["Once upon"]
    assert report("replay", SESSIONS / "steered")["result"] == "A short poem."


def test_a_journal_of_the_real_codex_behind_the_gateway_and_of_claude_code_on_a_login_verifies():
    for name, metering in (("gateway", "gateway"), ("login", "reports")):
        assert verify(SESSIONS / name).ok and report("audit", SESSIONS / name)["ok"]
        events = list(JournalReader(SESSIONS / name).events())
        assert {e.metering for e in events if isinstance(e, ev.CallStarted) and e.outside} == {metering}
        assert [e.reason for e in events if isinstance(e, ev.PauseBegan)] == ["budget"]
        assert report("cost", SESSIONS / name)["total"]["calls"] == 3


def test_a_journal_that_went_on_without_a_refused_message_verifies():
    outcome = verify(SESSIONS / "refused")
    assert outcome.ok and outcome.requests == 3
    assert Runtime.replay(SESSIONS / "refused").state.conversations["root"].withheld == ("@user:1",)


@durable(name="reports:nap")
async def nap(ctx):
    await asyncio.sleep(3600)
    return "rested"


def test_a_functions_own_timer_that_fired_is_not_waited_for_again(place):  # noqa: F811
    shutil.copytree(SESSIONS / "timer", place / "store/sessions/timer")
    with Runtime.open("timer", store_dir="store") as rt:
        assert rt.run(nap) == "rested"
