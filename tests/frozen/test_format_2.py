"""What users store with format 2."""

from pathlib import Path

from conjure import Runtime
from conjure.interpreters.verify import verify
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
