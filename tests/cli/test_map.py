"""`conjure map`, judged by what a model server was asked and by the file that it leaves."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
from PIL import Image

from conjure.testing.server import ModelServer, call, hang, http_error, say, spend_cap
from tests.cli.shell import conjure, report, write_config
from tests.cli.test_run_process import MAIN, read_until

MAP = ("map", "in.csv", "--prompt", "Shout {text}", "--out", "out.csv")


def asked(request):
    """Without the header that names the sender."""
    return request.messages[0].text.partition("\n")[2]


def shout(request):
    return asked(request).removeprefix("Shout ").upper()


def table(*texts):
    Path("in.csv").write_text("id,text\n" + "".join(f"{n},{text}\n" for n, text in enumerate(texts, 1)))


def words(number):
    table(*(f"w{n}" for n in range(number)))
    return [f"W{n}" for n in range(number)]


def results(column="result", name="out.csv"):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return [row[column] if column else row for row in csv.DictReader(file)]


def taken(server):
    """The prompts since the last look."""
    prompts = sorted(map(asked, server.requests))
    server.requests.clear()
    return prompts


@pytest.fixture
def server():
    with ModelServer(shout) as running:
        configure(running)
        yield running


def configure(server, llm=(), **sections):
    write_config(llms={"default": server.llm(max_retries=0, **dict(llm))}, **sections)


def test_results_come_in_order_beside_the_input_and_the_session_is_an_ordinary_one(server):
    table("a", "=b", "{id}")
    done = report(*MAP)
    assert results(None) == [
        {"id": "1", "text": "a", "result": "A", "error": ""},
        {"id": "2", "text": "'=b", "result": "'=B", "error": ""},
        {"id": "3", "text": "{id}", "result": "{ID}", "error": ""},
    ]
    assert done["rows"] == {"total": 3, "done": 3, "failed": 0, "not_run": 0, "reused": 0}
    assert done["cost_usd"] == pytest.approx(server.cost)
    assert done["estimate_usd"][0] / 10 < server.cost < done["estimate_usd"][1]
    assert not any(request.tools for request in server.requests)
    assert "4 agents" in conjure("tree", "latest").stdout
    assert "root/3" in conjure("cost", "latest").stdout
    assert "3 model requests" in conjure("replay", "latest", "--verify").stderr


@pytest.mark.slow
def test_a_second_run_does_only_what_has_changed(server):
    table("a", "b", "c", "a")
    conjure(*MAP)
    assert len(taken(server)) == 4
    shutil.rmtree(next(Path(".conjure").rglob("sessions/*")) / "snapshots", ignore_errors=True)
    Path("out.csv").unlink()
    table("c", "new", "a", "a", "a")
    assert "5 rows: 2 to do, 3 already done." in conjure(*MAP).stderr
    assert taken(server) == ["Shout a", "Shout new"]
    assert results() == ["C", "NEW", "A", "A", "A"]
    table("a")
    Path("schema.json").write_text('{"type": "string"}')
    server.respond = lambda request: '"x"'
    for change in (["--prompt", "Yell {text}"], ["--schema", "schema.json"]):
        conjure(*MAP, *change)
        assert len(taken(server)) == 1
    for llm in ({"model": "another"}, {"temperature": 0.5}):
        configure(server, llm)
        conjure(*MAP)
        assert len(taken(server)) == 1
    configure(server, {"max_tokens": 999})
    conjure(*MAP)
    assert (taken(server), results()) == ([], ["A"])
    conjure("replay", "latest", "--verify")


@pytest.mark.slow
def test_a_row_that_fails_has_its_error_and_is_tried_again(server):
    table("a", "bad", "c")
    server.respond = lambda r: http_error(400, "No thanks") if "bad" in asked(r) else shout(r)
    assert "Row 2: " in conjure(*MAP, code=1).stderr
    assert results() == ["A", "", "C"]
    assert ["No thanks" in error for error in results("error")] == [False, True, False]
    assert "conjure map" in conjure("resume", "latest", code=1).stderr
    server.respond = lambda request: http_error(401, "Bad key")
    assert "Bad key" in conjure(*MAP, code=1).stderr
    server.respond = shout
    taken(server)
    conjure(*MAP)
    assert (taken(server), results(), results("error")) == (["Shout bad"], ["A", "BAD", "C"], [""] * 3)


def test_a_schema_gives_columns_and_nothing_of_an_answer_is_lost(server):
    Path("in.jsonl").write_text('{"n": 1, "error": "mine"}\n{"n": 2}\n{"other": 3}\n')
    Path("s.json").write_text('{"type": "object", "properties": {"n": {"type": "integer"}}}')
    server.respond = lambda request: say({"n": -5, "more": 1} if "2" in asked(request) else {"n": 7})
    prompt = 'Score {n} as {"n": 0}, not {{n}}'
    conjure("map", "in.jsonl", "--prompt", prompt, "--schema", "s.json", "--out", "o.json", code=1)
    assert taken(server)[0] == 'Score 1 as {"n": 0}, not {n}'
    empty = dict.fromkeys(["n", "error", "other", "n_2", "result", "error_2"])
    assert json.loads(Path("o.json").read_text()) == [
        empty | {"n": 1, "error": "mine", "n_2": 7},
        empty | {"n": 2, "n_2": -5, "result": {"more": 1}},
        empty | {"other": 3, "error_2": "It has no 'n', which the prompt names."},
    ]


def test_a_prompt_that_names_nothing_gets_the_whole_row(server):
    table("é")
    conjure(*MAP, "--prompt", "-", input="Judge.")
    assert taken(server) == ['Judge.\n\n{"id": "1", "text": "é"}']


def test_a_folder_gives_its_files_but_no_protected_one(server):
    Path("docs/sub").mkdir(parents=True)
    files = {"a.txt": b"one", "sub/b.md": "twö".encode("utf-16"), "c.bin": b"\0\1", ".DS_Store": b"x"}
    for name, data in (files | {".env": b"KEY=hush", "sub/id_rsa": b"hush"}).items():
        Path("docs", name).write_bytes(data)
    Path("docs/link.txt").symlink_to(".env")
    args = ("map", "docs", "--prompt", "Shout {item}", "--out", "docs/out.csv")
    said = conjure(*args, code=1).stderr
    assert "Skipped as protected: docs/.env, docs/link.txt, docs/sub/id_rsa." in said
    assert "docs/c.bin: It is not text" in said
    assert taken(server) == ["Shout one", "Shout twö"]
    Path("docs/c.bin").unlink()
    Path("docs/a.txt").write_text("three")
    conjure(*args)
    assert taken(server) == ["Shout three"]
    found = [(row["file"], row["result"]) for row in results(None, "docs/out.csv")]
    assert found == [("docs/a.txt", "THREE"), ("docs/sub/b.md", "TWÖ")]
    conjure("map", "docs/**/*.md", "--prompt", "Read {file}", "--out", "out.csv")
    assert taken(server) == ["Read docs/sub/b.md\n\ntwö"]


@pytest.mark.slow
def test_images_and_pdfs_are_shown_and_one_that_is_unseen_or_damaged_is_no_result(server):
    Path("scans").mkdir()
    Image.new("RGB", (30, 20)).save("scans/a.png")
    Image.new("RGB", (30, 20)).save("scans/b.pdf")
    Path("scans/c.png").write_text("<html>Not found")
    args = ("map", "scans", "--prompt", "Describe {item}", "--out", "out.csv")
    server.respond = lambda request: f"{len(request.files)} seen"
    conjure(*args, code=1)
    assert ["cannot see" in error for error in results("error")] == [True, True, False]
    assert not server.requests
    configure(server, {"vision": True})
    assert report(*args, code=1)["estimate_usd"][0] > server.cost
    assert results() == ["1 seen", "1 seen", ""] and "damaged" in results("error")[2]
    Path("scans/c.png").unlink()
    Image.new("RGB", (40, 20)).save("scans/a.png")
    assert report(*args)["rows"]["reused"] == 1 and len(server.requests) == 3
    conjure("replay", "latest", "--verify")


def test_a_file_that_changes_before_its_turn_is_not_answered_under_its_old_content(server):
    for name in "ab":
        Path(f"{name}.txt").write_text(name)
    server.respond = lambda request: Path("b.txt").write_text("new") and "ok"
    conjure("map", "*.txt", "--prompt", "Go", "--out", "out.csv", "--concurrency", "1", code=1)
    assert results("error") == ["", "The file changed while the map was running."]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (["--prompt", "Shout {txet}"], "Did you mean 'text'?"),
        (["--prompt", " "], "The prompt is empty"),
        (["--out", "./in.csv", "--overwrite"], "which holds the items"),
        (["--out", "mine.csv"], "this map did not write it"),
        (["--out", "out.xlsx"], "workbooks"),
        (["--out", "nowhere/out.csv"], "its folder is missing"),
        (["--schema", "example.json"], "is not a JSON Schema"),
        (["--schema", "mine.csv"], "line 1: this is not valid JSON"),
        (["mine.csv"], "Put quotes around a pattern"),
    ],
)
def test_a_mistake_costs_nothing_and_leaves_nothing(server, change, said):
    table("a")
    Path("mine.csv").write_text("precious")
    Path("example.json").write_text('{"mood": "happy"}')
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert said in conjure(*MAP, *change, code=2).stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
    assert not server.requests


def test_damage_in_the_last_row_is_found_before_the_first_is_paid_for(server):
    table("a", "b,c")
    assert "in.csv, line 3" in conjure(*MAP, code=2).stderr
    table()
    assert "has no rows" in conjure(*MAP, code=2).stderr
    assert not server.requests


def test_an_edit_of_the_results_is_kept_even_if_it_is_made_during_the_run(server):
    table("a")
    conjure(*MAP)
    table("a", "b")
    server.respond = lambda request: Path("out.csv").write_text("my notes") and shout(request)
    for _ in range(2):
        assert "--overwrite" in conjure(*MAP, code=2).stderr
        assert Path("out.csv").read_text() == "my notes"
    conjure(*MAP, "--overwrite")
    assert (len(server.requests), results()) == (2, ["A", "B"])


def test_another_commands_session_is_left_alone(server):
    configure(server, root={"role_prompt": "Help."})
    server.respond = lambda request: "ok"
    conjure("run", "--task", "x", "--session", "chat")
    table("a")
    assert "made by another command" in conjure(*MAP, "--session", "chat", code=2).stderr


@pytest.mark.slow
def test_a_budget_covers_a_pass_over_all_its_stops_and_the_next_pass_has_its_own(server):
    expected = words(12)
    server.respond = lambda request: say(shout(request)).with_usage(input=100, output=1000)
    paused = report(*MAP, "--budget", "0.1", code=3)
    done = paused["rows"]["done"]
    assert 0 < done < 12 and server.cost <= 0.1
    assert sum(bool(error) for error in results("error")) == 12 - done
    assert "--budget 1" in conjure(*MAP, "--budget", "0.1", code=3).stderr
    assert server.cost <= 0.1
    assert "conjure map" in conjure("resume", "latest", code=2).stderr
    conjure(*MAP, "--budget", "1")
    assert results() == expected and server.cost > 0.18
    table("new")
    assert "budget $0.10\n" in conjure(*MAP, "--budget", "0.1").stderr
    conjure("replay", "latest", "--verify")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "code", "most"),
    [(http_error(401, "Bad key"), 1, 16), (spend_cap(), 3, 16), (http_error(400, "Never"), 1, 48)],
)
def test_a_fault_of_every_row_stops_it_early(server, fault, code, most):
    expected = words(60)
    server.respond = lambda request: fault
    assert "llms.default" in report(*MAP, code=code)["reason"]
    assert len(server.requests) <= most and all(results("error")) and len(results()) == 60
    server.respond = shout
    conjure(*MAP)
    assert results() == expected


@pytest.mark.slow
def test_rows_that_always_fail_do_not_keep_the_others_from_their_turn(server):
    words(60)
    server.respond = lambda r: shout(r) if asked(r) == "Shout w59" else http_error(400, "Never")
    conjure(*MAP, code=1)
    assert report(*MAP, code=1)["rows"] == {"total": 60, "done": 1, "failed": 59, "not_run": 0, "reused": 0}


def test_the_configs_own_limits_hold(server):
    configure(server, runtime={"max_workflow_calls": 2}, root={"role_prompt": "x", "budget": 3})
    expected = words(3)
    paused = report(*MAP, code=3)
    assert (paused["rows"]["done"], paused["budget_usd"]) == (2, 3)
    assert "max_workflow_calls" in paused["reason"]
    conjure(*MAP)
    assert results() == expected


def test_a_dry_run_prices_what_is_left_and_touches_no_result(server):
    table("a")
    conjure(*MAP)
    table("a", "b")
    dry = report(*MAP, "--dry-run")
    assert dry["rows"]["reused"] == 1 and dry["estimate_usd"][0] > 0
    assert "stand-in" in results(name=dry["out"])[1]
    assert (results(), len(server.requests)) == (["A"], 1)
    conjure(*MAP)
    assert results() == ["A", "B"]


def test_a_row_waits_for_an_approval_and_goes_on_from_there(server):
    configure(server, workflow={"tools": ["Write"]})
    table("a")
    server.respond = lambda r: "saved" if len(r.messages) > 1 else call("Write", path="a.txt", content="x")
    assert "conjure approve" in conjure(*MAP, code=4).stderr
    assert not Path("a.txt").exists()
    conjure("approve", "latest", "root/1@1.1.0")
    conjure(*MAP)
    assert (results(), len(server.requests), Path("a.txt").read_text()) == (["saved"], 2, "x")


def test_a_row_that_never_ends_fails_alone(server):
    configure(server, workflow={"tools": ["Glob"]}, runtime={"max_steps": 2})
    table("loop", "b")
    server.respond = lambda r: call("Glob", pattern="*") if "loop" in asked(r) else shout(r)
    conjure(*MAP, code=1)
    assert results() == ["", "B"] and "max_steps" in results("error")[0]


def test_an_answer_given_without_its_toolkit_is_no_result(server):
    configure(server, mcp_servers={"crm": {"command": "./absent"}}, workflow={"toolkits": ["crm"]})
    table("a")
    conjure(*MAP, code=1)
    assert results() == [""] and "crm" in results("error")[0]


@contextmanager
def stuck_after_six(server, **streams):
    """A process in which six rows have finished, and two hang."""
    server.respond = lambda request: hang() if int(asked(request)[7:]) >= 6 else shout(request)
    command = [sys.executable, "-c", MAIN, *MAP, "--concurrency", "2"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **streams) as child:
        try:
            server.wait_for(lambda: len(server.requests) == 8)
            yield child
        finally:
            child.kill()
    server.respond = shout


@pytest.mark.slow
def test_after_a_kill_no_finished_row_is_paid_for_again(server):
    expected = words(10)
    with stuck_after_six(server):
        assert "open in another runtime" in conjure(*MAP, code=1).stderr
    assert not Path("out.csv").exists()
    table(*(f"w{n}" for n in range(10) if n != 7))
    conjure(*MAP)
    assert results() == expected[:7] + expected[8:]
    assert Counter(taken(server)) == {f"Shout w{n}": 1 + (n == 6) for n in range(10)}
    conjure("replay", "latest", "--verify")


@pytest.mark.slow
def test_a_reply_that_is_in_the_log_is_not_paid_for_again_wherever_the_log_ends(server):
    table("a")
    conjure(*MAP, "--session", "s")
    journal = Path(".conjure/store/sessions/s/journal.jsonl")
    lines = journal.read_bytes().splitlines(keepends=True)
    replied = next(n for n, line in enumerate(lines) if b'"call_finished"' in line)
    for end in (n + 1 for n, line in enumerate(lines) if "more" not in json.loads(line)):
        journal.write_bytes(b"".join(lines[:end]))
        Path("out.csv").unlink()
        taken(server)
        conjure(*MAP, "--session", "s")
        assert (results(), len(server.requests)) == (["A"], end <= replied), lines[end - 1]


@pytest.mark.slow
def test_a_pause_ends_it_with_exit_3_and_the_same_command_goes_on(server):
    expected, gate = words(3), threading.Event()
    server.respond = lambda request: say(shout(request)).after(gate)
    with subprocess.Popen([sys.executable, "-c", MAIN, *MAP], stdin=subprocess.DEVNULL) as child:
        try:
            server.wait_for(lambda: len(server.requests) == 3)
            assert "run conjure map again" in conjure("pause", "latest").stderr
        finally:
            gate.set()
        assert child.wait(120) == 3
    conjure(*MAP)
    assert (results(), len(server.requests)) == (expected, 3)


@pytest.mark.slow
def test_a_terminal_asks_for_an_approval(server):
    configure(server, workflow={"tools": ["Write"]})
    table("a")
    server.respond = lambda r: "saved" if len(r.messages) > 1 else call("Write", path="a.txt", content="x")
    terminal, tty = os.openpty()
    command = [sys.executable, "-c", MAIN, *MAP]
    with (
        open(terminal, "wb", 0) as keys,
        open(tty, "wb"),
        subprocess.Popen(command, stdin=tty, stderr=tty) as child,
    ):
        try:
            read_until(terminal, b"Allow? y = once")
            keys.write(b"y\n")
            assert child.wait(120) == 0
        finally:
            child.kill()
    assert (results(), Path("a.txt").read_text()) == (["saved"], "x")


@pytest.mark.slow
def test_a_terminal_shows_a_bar_and_ctrl_c_leaves_a_whole_file(server, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    expected = words(10)
    terminal, tty = os.openpty()
    with open(terminal, "rb"), open(tty, "wb"), stuck_after_six(server, stderr=tty) as child:
        assert b"Estimate: $" in read_until(terminal, b"#-" + b"-" * 9 + b"] 6/10")
        child.send_signal(signal.SIGINT)
        read_until(terminal, b"Interrupted: 6 of 10 rows, 4 not run")
        assert child.wait(120) == 130
    assert results() == expected[:6] + [""] * 4
    assert [bool(error) for error in results("error")] == [False] * 6 + [True] * 4


def test_a_map_s_own_results_and_dead_drafts_are_not_items(server):
    Path("in").mkdir()
    for name in ("a.txt", "res.txt", ".conjure-0123456789abcdef"):
        Path("in", name).write_text(name)
    conjure("map", "in", "--prompt", "{file}", "--out", "in/res.csv")
    assert len(taken(server)) == 2
    done = report("map", "in", "--prompt", "{file}", "--out", "in/res.json")
    assert done["rows"]["total"] == 2 and done["skipped"] == {"a result of this map": 1}
    assert "no file" in conjure("map", "in/.c*", "--prompt", "x", "--out", "o.csv", code=2).stderr
    assert not taken(server)


@pytest.mark.parametrize(("tools", "again"), [(["LoadSkill"], 1), (["skills"], 1), (["Read"], 0)])
def test_rows_whose_agents_can_load_a_skill_are_done_again_when_it_changes(server, tools, again):
    Path("skills/a").mkdir(parents=True)
    Path("skills/a/SKILL.md").write_text("---\nname: a\ndescription: A rubric\n---\nSee rubric.md")
    configure(server, skills=["skills"], workflow={"tools": tools})
    table("a")
    for text, paid in (("one", 1), ("one", 0), ("two", again)):
        Path("skills/a/rubric.md").write_text(text)
        conjure(*MAP)
        assert all(("LoadSkill" in request.tools) == bool(again) for request in server.requests)
        assert len(taken(server)) == paid


def test_resuming_a_finished_map_says_to_run_the_map_again(server):
    table("a")
    conjure(*MAP)
    assert "To go on: run the same conjure map command again" in conjure("resume", "latest").stderr


@pytest.mark.parametrize(("given", "written"), [(";", ";"), (",", ","), ("|", ",")])
def test_the_results_keep_a_spreadsheets_semicolons(server, given, written):
    Path("in.csv").write_text(f"id{given}text\r\n1{given}ja\r\n", "utf-8-sig")
    conjure(*MAP)
    assert Path("out.csv").read_text("utf-8-sig") == "id,text,result,error\n1,ja,JA,\n".replace(",", written)


def test_the_user_is_told_of_cells_that_were_guarded_and_can_have_them_exactly(server):
    Path("in.csv").write_text("id,text\n-3,+1 555 0100\n")
    assert "a ' before 2 cells" in conjure(*MAP).stderr
    exact = conjure(*[word.replace("out.csv", "out.jsonl") for word in MAP])
    assert json.loads(Path("out.jsonl").read_text())["text"] == "+1 555 0100"
    assert "formula" not in exact.stderr and len(server.requests) == 1


def test_a_table_from_a_pipe_keeps_its_semicolons_too(server):
    os.mkfifo("in.csv")
    threading.Thread(target=Path("in.csv").write_text, args=["id;text\n1;ja\n"], daemon=True).start()
    conjure(*MAP)
    assert Path("out.csv").read_text("utf-8-sig") == "id;text;result;error\n1;ja;JA;\n"
