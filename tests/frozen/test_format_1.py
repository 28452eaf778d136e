"""What users stored with format 1. These files are never regenerated: the code must go on opening them."""

import shutil
from pathlib import Path

import pytest

from conjure import Runtime
from conjure.interpreters.records.verify import verify
from conjure.interpreters.store.org_records import Records
from conjure.interpreters.store.reader import JournalReader
from conjure.interpreters.store.upgrade import from_format_1
from conjure.kernel.events import EVENTS
from conjure.testing import assert_replays, check_invariants
from tests.cli.shell import conjure, report, write_config
from tests.config.place import place  # noqa: F401

FROZEN = Path(__file__).with_name("format-1")
RECORDED = {
    "kernel": ("done", 9, 0.21358875),
    "tree": ("paused", 4, 0.057573),
    "workflow": ("paused", 5, 0.03774),
    "org": ("done", 3, 0.002556),
}
OFFLINE = {"default": {"provider": "offline"}}


@pytest.fixture(autouse=True)
def store(place):  # noqa: F811
    return shutil.copytree(FROZEN, place / ".conjure/store")


def test_the_frozen_journals_hold_every_event_type():
    journals = FROZEN.parent.glob("format-*/sessions/*")
    assert {event.wire for journal in journals for event in JournalReader(journal).events()} == set(EVENTS)


@pytest.mark.parametrize("name", RECORDED)
def test_a_journal_folds_to_what_it_always_did_and_passes_its_audit(store, name):
    found = report("replay", name)
    assert (found["status"], found["agents"], found["cost_usd"]) == RECORDED[name]
    assert verify(store / "sessions" / name).result == "not_verified"
    with pytest.raises(AssertionError, match="is not verified.*rules 1"):
        assert_replays(store / "sessions" / name)
    check_invariants(Runtime.replay(store / "sessions" / name).state)
    conjure("audit", name)


@pytest.mark.parametrize(
    ("name", "sections"), [("tree", {"root": {"role_prompt": "Split the work."}}), ("workflow", {})]
)
def test_a_paused_session_resumes(store, name, sections):
    write_config("new.yaml", llms=OFFLINE, **sections)
    resumed = report("resume", name, "--config", "new.yaml", "--budget", "1")
    assert (resumed["status"], resumed["cost_usd"]) == ("done", RECORDED[name][2])
    checked = verify(store / "sessions" / name)
    assert checked.result == "not_verified" and checked.decisions > 0


def test_the_archive_opens_and_is_not_passed_off_as_verified():
    archive = FROZEN / "tree.tar.gz"
    found = report("replay", archive, "--verify", code=6)
    assert found["cost_usd"] == RECORDED["tree"][2] and "rules 1" in found["not_verified"][0]
    assert "verifies" not in conjure("replay", archive, "--verify", code=6).output
    assert "root/1" in conjure("tree", archive).stdout


def test_role_memory_and_a_certificate_are_read(store):
    assert [(note["role"], note["note"]) for note in report("memory")] == [
        ("Lead", "The client prefers tea.")
    ]
    (certificate,) = Records(store).certificates()
    assert (certificate["role"], certificate["passed"], certificate["lower_bound"]) == ("Lead", 4, 0.4729)


def test_what_the_router_kept_as_words_becomes_codes():
    repeated = "[Not run again. Your earlier attempt made this call, and got:]\nok"
    route, correction, result = lines = [
        {"type": "routed", "reason": "revoked: certificate 1a2b failed its check. Too short."},
        {"type": "corrected", "cmd": {"do": "correct"}},
        {"type": "tool_finished", "outcome": {"ok": True, "text": repeated}},
    ]
    for line in lines:
        from_format_1(line)
    assert (route["code"], route["certificate"], correction["by_check"]) == ("revoked", "1a2b", True)
    assert (result["outcome"]["repeated"], result["outcome"]["stale"]) == (True, False)
