import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest

from conjure import Runtime
from conjure.cli.common.sessions import resolve_session
from conjure.interpreters.records.verify import verify
from conjure.testing.server import ModelServer, calls, hang, http_error, say
from tests.cli.shell import conjure, report, write_config
from tests.orgs.office import (
    TEAM,
    artifacts,
    heard,
    looked_at,
    moves,
    org_view,
    role_of,
    run,
    submit,
    trail,
    vote,
    write_org,
)


def ballots(view):
    return [{vote["role"]: vote["approve"] for vote in round["votes"]} for round in view["votes"]]


def test_a_veto_sends_the_proposal_back_and_all_vote_again_on_the_new_version():
    def respond(req):
        if role_of(req) == "Lead":
            return submit("v2 with rollback" if "No rollback." in req.last_user else "v1", name="plan.md")
        return (
            vote(False, "No rollback.") if role_of(req) == "Tester" and "v1" in req.last_user else vote(True)
        )

    with ModelServer(respond) as server:
        write_org(server, deliberation="consensus")
        outcome, view = run()
    assert outcome["result"] == artifacts()["plan.md"] == "v2 with rollback"
    assert ballots(view) == [{"Tester": False, "Writer": True}, {"Tester": True, "Writer": True}]
    assert ("Tester", "No rollback.") in [(r["from"], r["reasoning"]) for r in trail() if r["type"] == "vote"]
    assert len(server.requests) == 6  # nobody is paid to say that it has voted


@pytest.mark.parametrize(
    ("answer", "cast", "dissent"),
    [(vote(False, "Never."), False, "Tester: Never."), ("I approve!", None, "Tester: Did not vote.")],
    ids=["veto", "silence"],
)
def test_a_standing_veto_or_silence_ends_in_no_consensus(answer, cast, dissent):
    answers = {"Lead": submit("v1", name="plan.md"), "Tester": answer, "Writer": vote(True)}
    with ModelServer(lambda req: answers[role_of(req)]) as server:
        write_org(server, deliberation="consensus", max_rounds=2)
        outcome, view = run(code=1)
    assert (
        outcome["status"] == "failed" and "no consensus" in outcome["reason"] and dissent in outcome["reason"]
    )
    assert ballots(view) == [{"Tester": cast, "Writer": True}] * 2
    assert artifacts() == {}


@pytest.mark.slow
def test_a_kill_in_mid_vote_resumes_and_no_vote_is_cast_twice():
    killed = threading.Event()

    def respond(req):
        if role_of(req) == "Lead":
            return submit("v1")
        return vote(True) if role_of(req) == "Writer" or killed.is_set() else hang()

    with ModelServer(respond) as server:
        write_org(server, deliberation="consensus")
        command = [sys.executable, "-m", "conjure.cli", "run", "--task", "Ship it.", "--session", "s"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as process:
            try:
                assert any("Writer" in line and "vote: approves" in line for line in process.stderr)
                server.wait_for(lambda: len(server.requests) == 3)
            finally:
                process.send_signal(signal.SIGKILL)
        killed.set()
        assert looked_at("s")["status"] == "running"
        assert report("resume", "s")["result"] == "v1"
    assert Counter(map(role_of, server.requests)) == {"Lead": 1, "Writer": 1, "Tester": 2}
    assert ballots(looked_at("s")) == [{"Tester": True, "Writer": True}]


@pytest.mark.slow
def test_a_run_cut_after_any_batch_ends_the_same(tmp_path):
    org = {"agents": TEAM[:2], "deliberation": "consensus"}
    write_config(llms={"default": {"provider": "offline"}}, runtime={"durability": "os"}, org=org)
    whole, view = run("Ship it.", "--session", "whole")
    source = resolve_session("whole")
    lines = (source / "journal.jsonl").read_bytes().splitlines(keepends=True)
    first = next(n for n, line in enumerate(lines) if b'"program_started"' in line)
    cuts = [n + 1 for n in range(first, len(lines)) if b'"more":' not in lines[n]]
    assert len(cuts) > 30
    for cut in cuts:
        folder = shutil.copytree(source, tmp_path / str(cut))
        (folder / "journal.jsonl").write_bytes(b"".join(lines[:cut]))
        with Runtime.resume(folder, durability="os") as rt:
            assert rt.wait_settled(timeout_s=60) == "done"
        assert rt.state.agents["root"].answer == whole["result"]
        assert moves(org_view(rt.events())["trail"]) == moves(view["trail"])
    assert verify(tmp_path / str(cuts[len(cuts) // 2])).ok


@pytest.mark.parametrize(
    "validator",
    [
        {"schema": {"type": "object", "required": ["total"]}},
        {"command": 'read -r a; [[ $a == *total* && $a == "$(< "$SUBMISSION")" ]]'},
        {"judge": "It gives a total."},
    ],
    ids=lambda validator: next(iter(validator)),
)
def test_an_invalid_first_answer_loses_and_the_rest_are_cancelled(validator, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    rejected = threading.Event()

    def respond(req):
        if role_of(req) is None:
            return say({"work": "", "ok": '"total"' in req.last_user, "notes": "no total"})
        if heard(req) == "rejection":
            rejected.set()
        elif role_of(req) == "Lead":
            return submit("$(exit 0) 'soon'", name="answer.json")
        elif role_of(req) == "Tester":
            return submit({"total": 3}, name="answer.json").after(rejected)
        return hang()

    with ModelServer(respond) as server:
        write_org(server, runtime={"unconfined_shell": True}, deliberation="first-valid", validator=validator)
        outcome, view = run()
        server.wait_for(lambda: server.in_flight == 0)
    assert outcome["result"] == artifacts()["answer.json"] == '{"total":3}'
    assert view["artifacts"][0]["role"] == "Tester"
    assert [row["to"] for row in view["trail"] if row["type"] == "rejection"] == ["Lead"]
    assert any(row["from"] == "judge" for row in view["trail"]) == ("judge" in validator)


def test_first_valid_fails_when_every_role_has_used_its_rounds():
    with ModelServer(lambda req: submit("prose")) as server:
        write_org(server, deliberation="first-valid", max_rounds=2, validator={"schema": {"type": "object"}})
        outcome, _ = run(code=1)
    assert "No submission was valid" in outcome["reason"] and len(server.requests) == 6


def test_rerun_takes_the_same_goal_another_way():
    write_config(org={"agents": TEAM})
    conjure("run", "--task", "Ship it.", "--dry-run", "--session", "one")
    shown = conjure("rerun", "one", "--deliberation", "consensus", "--session", "two")
    assert "conjure diff one two" in shown.stderr
    assert "root/2 Tester" in conjure("diff", "one", "two").stdout
    one, two = looked_at("one"), looked_at("two")
    assert (one["goal"], len(one["votes"])) == ("Ship it.", 0) and (two["goal"], len(two["votes"])) == (
        "Ship it.",
        1,
    )
    assert "consensus" in conjure("rerun", "one", "--deliberation", "concensus", code=2).stderr


def test_the_deliberation_in_the_manual_runs_and_resumes_in_a_new_process():
    manual = (Path(__file__).parents[2] / "docs/organisations.md").read_text()
    Path("my_modes.py").write_text(manual.split("```python\n# my_modes.py\n")[1].split("```")[0])
    answers = {"Lead": submit("v1"), "Tester": vote(False), "Writer": vote(True)}
    with ModelServer(lambda req: answers[role_of(req)]) as server:
        write_org(server, deliberation="my_modes:majority", budget=0)
        run("Ship it.", "--session", "s", code=3)
        assert report("resume", "s", "--budget", "1")["result"] == "v1"
    assert ballots(looked_at("s")) == [{"Tester": False, "Writer": True}]


def test_a_deliberation_that_is_edited_before_a_resume_gets_no_other_requests_answer():
    def write_mode(*tasks):
        lines = [f"    said.append((yield from org.work('Lead', {task!r})).text)" for task in tasks]
        Path("my_modes.py").write_text(
            "\n".join(["def chain(org):", "    said = []", *lines, "    return str(said)"])
        )

    def respond(req):
        task = req.last_user.splitlines()[-1]
        return http_error(401, "no") if task == "last" and not is_mended else submit(task.upper())

    with ModelServer(respond) as server:
        write_org(server, deliberation="my_modes:chain")
        write_mode("one", "two", "last")
        is_mended = False
        run("Go.", "--session", "s", code=1)
        write_mode("new", "two", "last", "one")
        is_mended = True
        assert report("resume", "s")["result"] == str(["NEW", "TWO", "LAST", "ONE"])
    assert len(server.requests) == 5 and verify(resolve_session("s", None)).ok


def test_the_goal_outlasts_a_compaction():
    drafts = []

    def respond(req):
        if req.system.startswith("Summarise"):
            return "Some drafting."
        if role_of(req) != "Lead":
            return vote(len(drafts) > 3, "More detail.")
        drafts.append(" ".join(message.text for message in req.messages))
        return submit(f"Plan {len(drafts)}. " + "some detail here " * 1800)

    with ModelServer(respond, context_window=32_000) as server:
        write_org(server, TEAM[:2], deliberation="consensus")
        run("The code is PELICAN.")
    assert "Some drafting." in drafts[-1] and "The code is PELICAN." in drafts[-1]


@pytest.mark.parametrize(
    "replies",
    [[calls(submit("One."), submit("Two."))], [submit("One.").stopping("length"), submit("Two.")]],
    ids=["together", "cut between"],
)
def test_no_part_of_a_submission_is_lost(replies):
    with ModelServer(replies) as server:
        write_config(llms={"default": server.llm("openai_compatible")}, org={"agents": TEAM[:1]})
        assert run()[0]["result"] == "One.\n\nTwo."
