"""Each result leads to its source, and each figure is the same in every view."""

from pathlib import Path
from urllib.parse import quote

import pytest

from conjure import File
from conjure.cli.server.serving import serve
from conjure.interpreters.records.fork import fork
from conjure.interpreters.records.verify import verify
from conjure.projections.findings import Answer, Source, source_of
from conjure.testing.server import ModelServer
from tests.cli.shell import conjure, report, write_config
from tests.inputs import samples
from tests.tools.sessions import do, order, sessions
from tests.web import pasts
from tests.web.pasts import SESSIONS, events, get, served
from tests.web.sessions import PATIENCE, fetch

__all__ = ["sessions"]


def assert_figures_agree(name):
    printed = report("cost", name)
    with served(name) as web:
        (run,), tree = get(web, "workflow"), {row["address"]: row["cost"] for row in get(web, "tree")}
        totals = [get(web, "overview"), get(web, "run")["total"], run["counts"], get(web, "calls")["sum"]]
        assert {tree["root"], *(one["cost"] for one in totals)} == {printed["total"]["cost"]}
        phases = {row["phase"]: row["cost"] for row in printed["by_phase"]}
        assert {row["title"]: row["cost"] for row in run["phases"] if row["title"] in phases} == phases
        assert {phase: get(web, f"calls?phase={phase}")["sum"]["cost"] for phase in phases} == phases
        for row in (row for row in run["calls"]["shown"] if row["agent"]):
            assert (
                row["cost"] == tree[row["agent"]] == get(web, f"calls?within={row['agent']}")["sum"]["cost"]
            )
    return run


@pytest.mark.slow
def test_a_workflows_findings_and_costs_lead_to_their_agents():
    run = assert_figures_agree(pasts.hunt())
    assert run["counts"]["cost"].startswith("~$") and run["counts"]["cost"].endswith("+ unpriced")
    labels = {call["agent"]: call["label"] for call in run["calls"]["shown"]}
    with served("hunt") as web:
        pages = [get(web, f"workflow_list?program=root%231&list=findings&page={n}") for n in range(1, 9)]
        *found, last = (row for page in pages for row in page["shown"])
        assert len(found) == 360
        for row in found:
            assert [labels[agent] for agent in row["source"]["agents"]] == [row["fields"]["title"][-4:]]
        assert (last["source"]["basis"], labels[last["source"]["agents"][0]]) == ("after", "checker")
        assert get(web, "spending?by=agent")["shown"][0]["label"] == "checker"
        assert fetch(web, "/api/workflow_list?program=root%231&list=none")[0] == 400
    assert "checker" in conjure("cost", "hunt").stdout.partition("AGENT")[2].splitlines()[1]

    conjure("export", "hunt", "--archive")
    assert "leaves out workspaces/root (the workspace is a whole" in conjure("cost", "hunt.tar.gz").stderr

    fork(SESSIONS / "hunt", events("hunt", "call_started")[-1].seq, name="stopped")
    stopped = assert_figures_agree("stopped")
    assert (stopped["state"], stopped["counts"]["running"], stopped["counts"]["stopped"]) == ("stopped", 0, 1)
    assert "running" not in conjure("workflow", "status", "stopped").stdout
    with ModelServer() as server:
        write_config(llms={"default": server.llm(), "free": server.llm(model="no-price", pricing=None)})
        conjure("resume", "stopped", "--config", "conjure.yaml")
    again = assert_figures_agree("stopped")
    assert (again["state"], again["counts"]["reused"]) == ("done", 3)
    assert labels[again["findings"]["shown"][0]["source"]["agents"][0]] == "a.py"


@pytest.mark.slow
def test_two_runs_in_one_session_share_out_its_cost():
    with ModelServer() as server:
        write_config(llms={"default": server.llm()})
        for script in ('await agent("One.")', 'await agent("One.")\nawait agent("Two, at length.")'):
            Path("w.py").write_text(script)
            conjure("workflow", "run", "w.py", "--session", "s")
    with served("s") as web:
        runs = get(web, "workflow")
        listed = [get(web, f"calls?program={quote(run['program'])}") for run in runs]
    assert [(one["total"], one["sum"]["cost"]) for one in listed] == [(1, r["counts"]["cost"]) for r in runs]
    assert sum(run["counts"]["cost_usd"] for run in runs) == pytest.approx(server.cost)


def test_a_finding_is_never_given_a_surer_source_than_its_words_show():
    said = {"a": "It leaks in open().", "b": ["leak 12", "Same."], "c": ["leak 1", "Same."], "d": "Later on."}
    answers = [Answer.of(agent, seq, value, None) for seq, (agent, value) in enumerate(said.items())]
    assert source_of({"title": "leak 1"}, 2, answers) == Source("quoted", ("c",))
    assert source_of({"title": "Bug: It leaks in open()."}, 2, answers) == Source("quoted", ("a",))
    assert source_of({"title": "Same."}, 2, answers) == Source("quoted", ("c", "b"))
    assert source_of({"title": "Later on."}, 2, answers) == Source("after", ("c",))
    assert source_of({"title": "Early."}, -1, answers) is None


@pytest.mark.slow
def test_an_artifact_has_its_versions_and_an_export_names_what_it_lacks():
    with served(pasts.vetoed()) as web:
        (row,) = get(web, "artifacts")["shown"]
        assert (row["name"], row["version"], row["versions"], row["status"]) == ("plan.md", 2, 2, "accepted")
        assert "roll back" in get(web, f"file?path={row['file']}")["html"]
        first, second = (get(web, f"artifact?name=plan.md&version={n}") for n in (1, 2))
        assert "Step 70" in first["html"] and "roll back" not in first["html"] and first["diff"] is None
        assert second["diff"].count('class="added"') == 1 and "+71. Have a way" in second["diff"]
        cast = [[vote["approve"] for vote in one["ballots"][0]["votes"]] for one in (first, second)]
        assert cast == [[False, True], [True, True]]
        org, tree = get(web, "org"), {row["address"]: row["cost"] for row in get(web, "tree")}
        assert [ballot["versions"] for ballot in org["votes"]] == [[["plan.md", 1]], [["plan.md", 2]]]
        assert all(role["cost"] == tree[role["address"]] for role in org["roles"])
    with served(fork(SESSIONS / "vetoed", events("vetoed", "call_started")[1].seq)) as web:
        assert get(web, "org")["status"] == "stopped"

    conjure("export", "vetoed", "-o", "out")
    assert "film.txt: larger than" in Path("out/README.md").read_text()
    assert "leaves out workspaces/root/film.txt (larger than" in conjure("tree", "./out").stderr
    with served(Path("out").resolve()) as web:
        assert "film.txt" in get(web, "overview")["notice"]
        assert "roll back" in get(web, f"file?path={get(web, 'artifacts')['shown'][0]['file']}")["html"]


def marks(web, at=10**9):
    entries = get(web, f"chat?at={at}")["entries"]
    return [(entry["kind"], entry["seen"] and entry["seen"]["kind"]) for entry in entries]


@pytest.mark.slow
def test_the_chat_marks_what_the_model_lacked_at_each_event():
    first, second, *_ = events(pasts.reading(), "call_started")
    with served("reading") as web:
        assert marks(web, first.seq - 1) == [("heard", "unseen")]
        assert marks(web, first.seq) == [("heard", None)]
        assert marks(web, second.seq - 1) == [("heard", None), ("tool", "unseen")]
        assert marks(web, second.seq) == [("heard", None), ("tool", "partial")]
        # The user's own words outlast a compaction.
        assert marks(web)[:3] == [("heard", None), ("tool", "compacted"), ("said", "compacted")]
        assert marks(web)[-3:] == [("tool", "partial"), ("told", None), ("said", None)]
        linked = [entry["request"] for entry in get(web, "chat")["entries"] if entry["request"]]
        assert linked == [start.seq for start in events("reading", "call_started")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("llm", "files", "words"),
    [
        ({}, [samples.picture()], "was told of f0, but not shown it"),
        ({}, [samples.report(2)], "only the text of f0"),
        ({"vision": True, "context_window": 12_000}, [samples.scan(8)], "saw pages 1 to"),
    ],
    ids=["blind", "text", "pages"],
)
def test_the_chat_marks_a_file_that_was_not_shown_whole(sessions, llm, files, words):
    rt = sessions.open(llm=llm)
    given = [File(data=data, name=f"f{n}") for n, data in enumerate(files)]
    rt.ask("root", [order(), *given], timeout_s=PATIENCE)
    do(rt)
    with serve(rt) as web:
        text = get(web, "chat")["entries"][0]["seen"]["text"]
    assert words in text
    assert not (shown := len(sessions.server.requests[-1].files)) or f"1 to {shown} of the 8" in text


def test_the_chat_marks_a_file_that_was_taken_out(sessions):
    rt = sessions.open(llm={"vision": True, "context_window": 10_000_000})
    most = next(iter(rt.state.models.values())).sight.most_images
    for name in ("old", "new"):
        files = [File(data=samples.picture(), name=name)] * most
        rt.ask("root", [order(), *files], timeout_s=PATIENCE)
    with serve(rt) as web:
        old, new = (entry["seen"] for entry in get(web, "chat")["entries"] if entry["kind"] == "heard")
    assert len(sessions.server.requests[-1].files) == most
    assert "old was taken out" in old["text"] and new is None


@pytest.mark.slow
def test_the_demo_forks_at_any_point():
    Path("a.txt").write_text("TODO one\n")
    result = report("demo")["result"]
    last = len((SESSIONS / "demo-1/journal.jsonl").read_text().splitlines()) - 1
    with served("demo-1") as web:
        plans = [get(web, f"fork?at={at}") for at in (*range(3, last, 9), last)]
    for plan in plans:
        forked = report(*plan["command"].split()[1:])
        assert (plan["obstacle"], forked["status"], forked["result"]) == (None, "done", result)
        assert verify(SESSIONS / forked["session"]).ok
