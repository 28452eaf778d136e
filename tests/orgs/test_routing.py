import json
import re
from pathlib import Path

import pytest

from conjure import Runtime
from conjure.effects.programs.org.certification import lower_bound
from conjure.interpreters.orgs import certificates
from conjure.interpreters.records.verify import verify
from conjure.projections.routing import RoutingLedger
from conjure.testing.server import ModelServer, call, calls, say
from tests.cli.shell import conjure, report, write_config
from tests.orgs.office import TEAM, artifacts, role_of, run, submit, tiers, vote

ROUTING = {"cheap": "small", "strong": "default", "escalation": "large"}
FIRST, SECOND = (call("Write", path="draft.txt", content=text) for text in ("first", "second"))
LONG = " Here is why." * 200


def purpose(req):
    marks = {
        "classify it": "classify",
        "Check whether": "check",
        "general guidance": "distil",
        "You grade": "grade",
    }
    return next((name for mark, name in marks.items() if mark in req.system), "step")


def routed(work, kind="routine", **spec):
    """A root with a router and a tool that counts its uses. The checker passes what says `right`."""
    sent = []

    def mail(to: str) -> str:
        """Sends a letter."""
        sent.append(to)
        return f"letter {len(sent)}"

    def respond(req):
        if purpose(req) == "classify":
            return say({"kind": kind, "reason": "by the look of it"}) if kind else "Hard to say."
        if purpose(req) == "check":
            return say({"ok": "right" in req.last_user.splitlines()[-1], "notes": "Count again."})
        return work(req)

    with ModelServer(respond) as server:
        root = {"role_prompt": "Clerk.", "tools": [], "toolkits": ["post"], "routing": ROUTING, **spec}
        config = {"llms": tiers(server), "root": root}
        with Runtime.from_config(config, toolkits={"post": [mail]}, store_dir="store", durability="os") as rt:
            answer = rt.ask("root", "Do it.", timeout_s=60)
    assert verify(rt.session_dir).divergence is None
    ledger = RoutingLedger()
    for event in rt.events():
        ledger.add(event)
    assert ledger.report()["spent_usd"] == pytest.approx(rt.total_cost())
    return answer, server.requests, ledger.report(), sent


def test_routine_work_goes_to_the_cheap_model_and_is_checked():
    answer, requests, ledger, _ = routed(lambda req: "right" + LONG)
    assert answer.startswith("right")
    assert [(r.model, purpose(r)) for r in requests] == [
        ("cheap", "classify"),
        ("cheap", "step"),
        ("strong", "check"),
    ]
    assert [d["reason"] for d in ledger["decisions"]] == ["routine: by the look of it"]
    assert 0 < ledger["saved_usd"] < ledger["baseline_usd"] - ledger["overhead_usd"]


@pytest.mark.parametrize("kind", ["novel", None])
def test_novel_or_unclear_work_goes_to_the_strong_model_and_the_classifier_is_a_loss(kind):
    _, requests, ledger, _ = routed(lambda req: "anything", kind)
    assert [(r.model, purpose(r)) for r in requests] == [("cheap", "classify"), ("strong", "step")]
    assert ledger["saved_usd"] == pytest.approx(-ledger["overhead_usd"]) and ledger["saved_usd"] < 0


def test_repeated_failure_escalates_with_the_same_history_and_no_tool_runs_twice():
    def work(req):
        if not req.turn_steps:
            return call("post__mail", to="the bank")
        return f"{'right' if req.model == 'last-resort' else 'wrong'} after {req.results[0].text[-8:]}"

    answer, requests, ledger, sent = routed(work)
    assert (answer, sent) == ("right after letter 1", ["the bank"])
    steps = [request for request in requests if purpose(request) == "step"]
    assert [step.model for step in steps] == ["cheap"] * 4 + ["last-resort"] * 2
    ((system, *tools),) = {(step.system, *step.tools) for step in steps}
    assert system.endswith("\nClerk.") and tools == ["ReadOutput", "post__mail"]
    assert "Count again." in steps[2].last_user and steps[-1].steps == 5
    assert [decision["tier"] for decision in ledger["decisions"]] == ["cheap", "cheap", "escalation"]
    assert ledger["saved_usd"] < 0


@pytest.mark.parametrize(
    ("steps", "content"),
    [
        ([FIRST, FIRST], "first"),
        ([SECOND, FIRST], "second"),
        ([SECOND, calls(FIRST, FIRST)], "second"),
        ([FIRST, SECOND, FIRST], "second"),
        ([SECOND, FIRST, FIRST], "first"),
    ],
)
def test_a_file_tool_runs_again_only_when_asked_after_word_that_its_result_is_stale(steps, content):
    script = iter([FIRST, "wrong", *steps, "right"])
    _, requests, *_ = routed(lambda req: next(script), tools=["Write"], permissions={"Write": "allow"})
    assert next(Path().rglob("draft.txt")).read_text() == content
    results = [message.text for message in requests[-2].messages if message.role == "tool"]
    assert results[-1].startswith("[Not run again") == (steps != [SECOND, FIRST, FIRST])


def test_any_other_tool_never_runs_again_however_often_it_is_asked():
    letter, other = call("post__mail", to="a"), call("post__mail", to="b")
    script = iter([letter, "wrong", other, letter, letter, "right"])
    *_, sent = routed(lambda req: next(script))
    assert sent == ["a", "b"]


def test_a_cheap_attempt_that_never_ends_is_escalated():
    answer, *_ = routed(lambda req: call("post__mail", to="x") if req.model == "cheap" else "rescued")
    assert answer == "rescued"


def write_routed_org(server, agents=TEAM[:1], **org):
    org = {"name": "Desk", "agents": agents, "routing": ROUTING, **org}
    write_config(llms=tiers(server), runtime={"durability": "os"}, org=org)


def test_cost_keeps_its_routing_section_once_a_resume_has_removed_the_routing():
    with ModelServer(lambda req: "novel" if purpose(req) == "classify" else "done") as server:
        write_config(llms=tiers(server), root={"role_prompt": "Help.", "routing": ROUTING})
        conjure("run", "--task", "Go.", "--session", "s")
        write_config(llms=tiers(server), root={"role_prompt": "Help."})
        conjure("resume", "s", "--task", "Again.")
    assert len(report("cost", "s")["routing"]["decisions"]) == 1


def test_work_that_is_sent_back_twice_is_escalated():
    def respond(req):
        if purpose(req) == "classify":
            return "novel"
        return submit(f"by {req.model}") if role_of(req) == "Lead" else vote("last-resort" in req.last_user)

    with ModelServer(respond) as server:
        write_routed_org(server, [TEAM[0], TEAM[1] | {"llm": "default"}], deliberation="consensus")
        outcome, view = run()
    assert outcome["result"] == "by last-resort"
    assert [(d["role"], d["tier"]) for d in view["routing"]["decisions"]] == [
        *[("Lead", "strong")] * 2,
        ("Lead", "escalation"),
    ]


class Desk:
    """Models that double a number. The cheap one can only with guidance, and only while `able`."""

    able = True

    def __call__(self, req):
        if purpose(req) in ("classify", "distil"):
            return "novel" if purpose(req) == "classify" else "Multiply by two."
        number = int(
            re.findall(r"Double (\d+)", req.last_user if purpose(req) != "step" else str(req.messages))[0]
        )
        if purpose(req) != "step":
            answer = re.split("ANSWER TO GRADE|CALL: Submit", req.last_user)[-1]
            return say({"work": "", "ok": f"It is {2 * number}." in answer, "notes": "That is not double."})
        knows = req.model != "cheap" or (self.able and "Multiply by two." in req.system)
        text = f"It is {2 * number if knows else 0}.{LONG}"
        return calls(submit(text)) if req.tools else text


@pytest.mark.slow
def test_from_observed_runs_to_a_certificate_to_a_cheaper_run_to_revocation(monkeypatch):
    desk, lenient = Desk(), ("--min-samples", "4", "--threshold", "0.45")
    with ModelServer(desk) as server:
        write_routed_org(server)
        for number in (1, 2, 3, 4, 5, 6, 6):
            before = report("run", "--task", f"Double {number}")
        paid = len(server.requests)
        assert "6 distinct past tasks" in report("certify", *lenient, code=1)[0]["reason"]
        before = report("run", "--task", "Double 7")
        assert "15 to hold out" in conjure("certify", code=1).stdout
        assert len(server.requests) == paid + 2

        desk.able = False
        assert report("certify", *lenient, code=1)[0]["passed"] == 0
        desk.able, paid = True, len(server.requests)
        [result] = report("certify", *lenient)
        assert (result["passed"], result["samples"], result["lower_bound"]) == (4, 4, 0.4729)
        exam = server.requests[paid:]
        assert not any(request.tools for request in exam)
        studied = set(re.findall(r"Double \d", exam[0].last_user))
        sat = [request for request in exam if request.model == "cheap"]
        assert len(studied) == 3 and not any(task in r.last_user for r in sat for task in studied)
        assert not any("It is" in request.system + request.last_user for request in sat)
        assert verify(Path(".conjure/store") / result["session"]).divergence is None

        after, view = run("Double 8")
        assert after["result"].startswith("It is 16.") and after["cost_usd"] < before["cost_usd"] / 2
        assert report("cost", after["session"])["routing"] == view["routing"]
        assert view["routing"]["decisions"][0]["reason"] == f"certified: certificate {result['id']}"

        write_routed_org(server, [TEAM[0] | {"persona": "Does something else."}])
        assert run("Double 8")[1]["certificates"] == []
        assert "earned with another persona" in conjure("log", "latest", "--json").stdout
        write_routed_org(server)
        with monkeypatch.context() as later:
            later.setattr(certificates, "now", lambda now=certificates.now: now() + 31 * 86400 * 10**6)
            assert report("certify", "--list")[0]["status"] == "expired"
            assert run("Double 8")[1]["certificates"] == []

        desk.able = False
        rescued, view = run("Double 9")
        assert artifacts()["result.md"].startswith("It is 18.") and view["certificates"][0]["revoked"]
        assert [row["type"] for row in view["trail"]].count("output") == 1
        assert run("Double 10")[1]["routing"]["decisions"][0]["tier"] == "strong"
        assert rescued["session"] in conjure("certify", "--list").stdout


def test_the_bound_is_the_exact_one():
    assert lower_bound(15, 15) == pytest.approx(0.05 ** (1 / 15))
    assert lower_bound(1, 20) == pytest.approx(1 - 0.95 ** (1 / 20))
    assert lower_bound(0, 20) == 0 and lower_bound(14, 15) < 0.8 < lower_bound(15, 15)


@pytest.mark.slow
@pytest.mark.parametrize("section", ["org", "root"])
def test_a_benchmark_reports_cost_and_quality_of_each_arm(section):
    Path("tasks.yaml").write_text("- {task: Double 2, expect: 4}\n- {task: Double 3, judge: It is double.}\n")
    with ModelServer(Desk()) as server:
        write_routed_org(server)
        if section == "root":
            write_config(llms=tiers(server), root={"role_prompt": "Clerk.", "tools": [], "routing": ROUTING})
        outcome = report("benchmark", "tasks.yaml")
        assert "higher --budget" in conjure("benchmark", "tasks.yaml", "--budget", "0.001", code=3).stderr
    arms = outcome["arms"]
    assert {arm: row["passed"] for arm, row in arms.items()} == {"cheap": 0, "strong": 2, "routed": 2}
    assert arms["cheap"]["cost_usd"] < arms["strong"]["cost_usd"] < arms["routed"]["cost_usd"]
    assert outcome["saved_usd"] < 0 < outcome["judging_usd"]
    assert not Path(".conjure/store/sessions").exists()


def test_a_benchmark_on_the_stand_in_claims_no_saving():
    Path("tasks.jsonl").write_text(json.dumps({"task": "Say hello", "expect": "hello"}))
    llms = {name: {"provider": "offline"} for name in ROUTING.values()}
    write_config(llms=llms, org={"agents": TEAM[:1], "routing": ROUTING})
    shown = conjure("benchmark", "tasks.jsonl").stdout
    assert "say nothing about any model" in shown and "than strong" not in shown
