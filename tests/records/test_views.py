import os
import re
import threading
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from conjure import AgentSpec, Runtime
from conjure.cli.common import reading
from conjure.interpreters.store import files
from conjure.kernel import commands as cmd
from conjure.kernel import events as ev
from conjure.kernel.decision import fold
from conjure.projections.describe import describe
from conjure.projections.summary import summary
from conjure.projections.tree import outline
from conjure.testing.server import say
from tests.cli.shell import conjure, report
from tests.records.runs import ANN, BOB, INTERN, first, forge, json_lines, run_model, scripted

HOSTILE = "\x1b[2J\x07\r\x9b\u202e[bold]<script>x</script> ``` ![i](u)\n# h\n```\n%%{init}%%; end"


def test_the_summary_has_the_result_and_the_server_s_cost(lab):
    totals = summary(lab.state, "lab")
    assert (totals["status"], totals["result"], totals["agents"]) == ("done", "It weighs 3 g.", 6)
    assert totals["cost_usd"] == pytest.approx(lab.server.cost)


def test_unfinished_work_is_running_only_while_someone_writes(lab):
    midway = fold(lab.events[:20])
    assert [summary(midway, "lab", live=live)["status"] for live in (True, False)] == [
        "running",
        "interrupted",
    ]


def test_tree_lists_parents_first_at_any_point(lab):
    rows = report("tree", lab.dir)
    assert [row["address"] for row in rows] == ["root", ANN, INTERN, BOB, "root/3", "root/4"]
    assert [row["status"] for row in rows] == ["idle"] * 4 + ["ended"] * 2
    assert [row["address"] for row in report("tree", lab.dir, "ann")] == [ANN, INTERN]
    assert conjure("tree", lab.dir, "user").stdout == conjure("tree", lab.dir).stdout
    born = next(e.seq for e in lab.events if isinstance(e, ev.Spawned) and e.agent == ANN)
    assert [len(report("tree", lab.dir, "--until", n)) for n in (0, born - 1, born)] == [0, 1, 2]
    text = conjure("tree", lab.dir).stdout
    assert (
        text.startswith("lab: done, 6 agents, $0.") and "│  └─ root/1/1 intern" in text and "of $5.00" in text
    )


@pytest.mark.parametrize("limit", [2, 5, 8, 30])
def test_a_large_tree_fits_its_lines_counts_everyone_and_keeps_the_urgent(limit):
    addresses = [
        "root",
        *(f"root/{a}{b}" for a in range(1, 101) for b in ("", *(f"/{n}" for n in range(1, 10)))),
    ]
    births = [ev.Spawned(address, "w", "scripted") for address in addresses]
    state = fold([ev.SessionStarted(1, 1), *births, ev.PauseBegan("root/77/7", "loop", "root/77/7", "stuck")])
    lines = outline(state, limit)
    assert len(lines) <= limit
    assert sum(sum(line["hidden"].values()) if "hidden" in line else 1 for line in lines) == 1001
    assert any(line.get("address") == "root/77/7" for line in lines) == (limit > 2)


def test_inbox_by_label_and_what_an_unknown_name_says(lab):
    rows = report("inbox", lab.dir, "ann")
    assert [(row["kind"], row["from_name"], row["body"]) for row in rows] == [
        ("request", "root", "weigh the rock"),
        ("note", "bob", "seen"),
    ]
    assert "It weighs 3 g." in conjure("inbox", lab.dir, "user").stdout
    sent = next(e.seq for e in lab.events if isinstance(e, ev.Sent) and e.to == ANN)
    assert "unread, not answered" in conjure("inbox", lab.dir, ANN, "--until", sent).stdout
    assert "root/1 (ann)" in conjure("inbox", lab.dir, "anne", code=2).stderr


def test_every_grouping_of_cost_adds_up_to_the_servers_own_tally(lab):
    costs = report("cost", lab.dir)
    for key in ("by_agent", "by_model", "by_phase"):
        assert sum(row["cost_usd"] for row in costs[key]) == pytest.approx(lab.server.cost)
    assert {row["phase"] for row in costs["by_phase"]} == {None, "research", "count"}
    for row in costs["by_subtree"]:
        account = lab.state.accounts.get(row["agent"])
        assert row["cost_usd"] == (account.total / 1e9 if account else 0)
    assert "$2.00" in conjure("cost", lab.dir, "--by", "subtree").stdout


def test_cost_shows_the_hit_rate_and_the_saving_net_of_writes():
    reply = say("hi").with_usage(input=100, output=10, cache_read=9000, cache_write=900)
    run_model([reply], {"role_prompt": "x"})
    total = report("cost", "run")["total"]
    assert total["cache_hit_rate"] == 0.9
    assert total["cache_saved_usd"] == pytest.approx((9000 * (3 - 0.3) - 900 * (3.75 - 3)) / 1e6)
    assert "a hit rate of 90% of prompt tokens; caching saved $0.023625" in conjure("cost", "run").stdout


def test_an_estimate_is_marked():
    run_model([say("hi").without_usage()], {"role_prompt": "x"})
    total = report("cost", "run")["total"]
    assert total["estimated_usd"] == total["cost_usd"] > 0
    assert all(
        "~$" in conjure(*command).stdout for command in (["cost", "run"], ["tree", "run"], ["sessions"])
    )


def test_an_unpriced_model_is_never_shown_as_free():
    rt = run_model(["hi"], {"role_prompt": "x"}, llm={"pricing": None})
    assert summary(rt.state, "run")["cost_usd"] is None
    assert report("cost", "run")["total"]["cost_usd"] is None
    for command in (["cost", "run"], ["tree", "run"], ["log", "run"], ["sessions"]):
        text = conjure(*command).stdout
        assert "unpriced" in text and "$0" not in text


def test_log_gives_one_line_for_each_event_and_filters(lab):
    assert len(conjure("log", lab.dir).stdout.splitlines()) == len(lab.events)
    assert all(describe(event) != event.wire for event in lab.events)
    assert [line["seq"] for line in json_lines("log", lab.dir, "--until", 3)] == [0, 1, 2, 3]
    lines = json_lines("log", lab.dir, "--agent", "bob", "--type", "sent,refused")
    assert [line.get("body") or line["code"] for line in lines] == [
        *("look at this", "seen", "no_capability", "denied", "done looking")
    ]
    assert "Did you mean" in conjure("log", lab.dir, "--type", "snet", code=2).stderr
    assert "no agent 'carl'" in conjure("log", lab.dir, "--agent", "carl", code=2).stderr


def test_log_follows_a_live_session_to_its_end(monkeypatch):
    with scripted() as rt:
        steps = iter([lambda: rt.ask("root", "later", timeout_s=60), rt.shutdown])
        monkeypatch.setattr(reading, "time", type("Clock", (), {"sleep": lambda seconds: next(steps)()}))
        lines = json_lines("log", "echo", "--follow")
    assert [line["seq"] for line in lines] == list(range(len(rt.events())))
    assert any(line.get("body") == "later" for line in lines)


def test_log_prints_what_comes_before_a_damaged_line(lab):
    journal = forge(lab.dir, lambda lines: None) / "journal.jsonl"
    journal.write_bytes(journal.read_bytes().replace(b"How heavy", b"How HEAVY", 1))
    result = conjure("log", "./forged", code=1)
    assert f"line {len(result.stdout.splitlines()) + 1}: it does not match its hash" in result.stderr


@pytest.mark.parametrize("command", [["tree"], ["cost"], ["why", "root", "Read"], ["export"]])
def test_a_rechained_log_that_makes_no_sense_names_its_line(lab, command):
    forge(lab.dir, lambda lines: lines.remove(first(lines, "spawned", agent=ANN)))
    assert re.search(r"line \d+: ", conjure(command[0], "./forged", *command[1:], code=1).stderr)


def test_sessions_tells_live_finished_and_damaged_apart():
    assert "no sessions" in conjure("sessions").stderr
    release = threading.Event()
    for name in ("old", "broken"):
        with scripted(name) as rt:
            rt.ask("root", f"{name} task", timeout_s=60)
    journal = rt.session_dir / "journal.jsonl"
    journal.write_bytes(journal.read_bytes().replace(b"broken task", b"broken tusk"))
    with scripted("busy", lambda *args: release.wait(60)) as rt:
        rt.send("root", "wait")
        rows = {row["session"]: row for row in report("sessions")}
        text = conjure("sessions").stdout
        release.set()
    assert {name: row["status"] for name, row in rows.items()} == {
        "old": "done",
        "broken": "damaged",
        "busy": "running",
    }
    assert "old task" in text


def test_asking_whether_a_session_is_live_never_locks_a_writer_out(monkeypatch):
    with scripted() as rt:
        assert files.FileStore(rt.session_dir).is_being_written()
    asker = os.open(rt.session_dir / "journal.jsonl", os.O_RDONLY)
    files.fcntl.flock(asker, files.fcntl.LOCK_SH)
    assert not files.FileStore(rt.session_dir).is_being_written()
    monkeypatch.setattr(
        files,
        "time",
        type("Clock", (), {"sleep": lambda seconds: files.fcntl.flock(asker, files.fcntl.LOCK_UN)}),
    )
    with Runtime.resume(rt.session_dir, engine_factory=rt.host.setup.engine_factory) as resumed:
        assert resumed.ask("root", "again", timeout_s=60) == "again"
    os.close(asker)


def test_the_trail_uses_labels_and_an_orgs_types(lab):
    rows = json_lines("trail", lab.dir, "--agent", "ann")
    assert {(row["from"], row["to"], row["type"], row["content"]) for row in rows} == {
        ("root", "ann", "request", "weigh the rock"),
        ("ann", "bob", "note", "look at this"),
        ("bob", "ann", "note", "seen"),
        ("ann", "root", "reply", "3 g"),
    }
    with scripted(label="Lead") as rt:
        rt.spawn("root", AgentSpec(role_prompt="echo", label="Tester"))
        rt.host.submit(cmd.Send("root", "Tester", "test it", tag="delegation", reasoning="it may break"))
    row = json_lines("trail", "echo")[0]
    assert list(row.values())[1:6] == ["Lead", "Tester", "delegation", "test it", "it may break"]
    assert "Reasoning: it may break" in conjure("trail", "echo").stdout


@pytest.fixture
def hostile():
    with scripted(label=HOSTILE) as rt:
        rt.spawn("root", AgentSpec(role_prompt=f"echo {HOSTILE}", label=HOSTILE + "2"))
        rt.host.submit(cmd.Send("root", "root/1", HOSTILE, tag=HOSTILE, reasoning=HOSTILE))
        rt.host.submit(cmd.Send("root/1", HOSTILE, "refused"))
        rt.ask("root", HOSTILE, timeout_s=60)
        rt.wait_quiet(timeout_s=60)


def test_no_control_character_reaches_the_terminal(hostile):
    commands = [["tree"], ["log"], ["trail"], ["audit"], ["inbox", "root/1"], ["why", "root/1", "root"]]
    commands += [
        ["cost", "--by", "agent"],
        ["trail", "--format", "markdown"],
        ["trail", "--format", "mermaid"],
    ]
    for name, *rest in commands:
        for flags in ([], ["--json"]):
            text = conjure(name, "echo", *rest, *flags).stdout_bytes.decode()
            assert text and all(c.isprintable() or c == "\n" for c in text), name
    assert "\\x1b[2J" in conjure("sessions").stdout
    assert "[bold]" in conjure("tree", "echo").stdout


def test_text_stays_text_in_markdown_and_mermaid(hostile):
    conjure("export", "echo")
    for page in (
        conjure("trail", "echo", "--format", "markdown").stdout,
        Path("echo-export/README.md").read_text(),
    ):
        html = MarkdownIt().render(page)
        assert set(re.findall(r"<(\w+)", html)) == {"h1", "h2", "p", "pre", "code"}
        assert html.count("<h1>") == 1 and "&lt;script&gt;" in html
    head, *lines = conjure("trail", "echo", "--format", "mermaid").stdout.splitlines()
    assert head == "sequenceDiagram" and len(lines) >= 6
    for line in lines:
        assert re.fullmatch(r"    (participant a\d+ as|a\d+--?>>a\d+:) ([^#;:%<>`$&\\]|#\d+;)+", line)
