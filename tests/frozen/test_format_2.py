"""What users store with format 2.

`launch` and `delegation` are `conjure run --task` with the default template, on the probe's model and files.
"""

from pathlib import Path

from conjure import Runtime
from conjure.interpreters.records.verify import verify
from conjure.interpreters.store.reader import JournalReader
from conjure.kernel import events as ev
from conjure.testing import check_invariants
from tests.cli.shell import report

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
