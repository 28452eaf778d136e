"""`items_from` and `save_to`: tables go in and out without passing through the caller's context."""

import csv
import json
from pathlib import Path

import pytest

from conjure.testing.server import http_error
from tests.files.support import put
from tests.inputs.samples import CLAUDE, noise, picture, saved, scan
from tests.tools.sessions import asked, do, last_results, logged, obey

WORKER = {"role_prompt": "worker"}
WRITING = {"sandbox_dir": ".", "tools": ["combinator", "filesystem"], "permissions": {"Write": "allow"}}


def answering(sessions, answer):
    def respond(request):
        if "\n\nworker" not in request.system:
            return obey(request)
        return answer(json.JSONDecoder().raw_decode(request.last_user.partition("\n")[2])[0], request)

    sessions.server.respond = respond


def run(rt, tool="AgentMap", **args):
    return json.loads(do(rt, (tool, {"spec": WORKER} | args))[0])


def rows(path, delimiter=","):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


def test_a_table_is_mapped_to_a_file_and_its_caller_sees_neither(sessions):
    Path("in.csv").write_bytes('name;result\r\nZoë;1\r\n"Two\r\nlines";2\r\nbad;3\r\n'.encode("utf-16"))
    answering(sessions, lambda job, _: http_error(400) if job["item"]["name"] == "bad" else "=1+1")
    rt = sessions.open(WRITING)
    for _ in range(2):  # the second replaces the first
        outcome = run(rt, items_from="in.csv", save_to="out.csv")
        assert not outcome["ok"] and outcome["error"].startswith("1 of 3 items failed")
        head, *good, bad = rows("out.csv", ";")
        assert head == ["name", "result", "result_2", "error"] and bad[:3] == ["bad", "3", ""] and bad[3]
        assert good == [["Zoë", "1", "'=1+1", ""], ["Two\nlines", "2", "'=1+1", ""]]
    assert "Zoë" not in json.dumps(sessions.server.requests[-1].body, ensure_ascii=False)


def test_each_combinator_that_takes_items_saves_its_own_kind_of_result(sessions):
    Path("in.jsonl").write_text('{"n": 1}\n{"n": 2}\n{"n": 3}\n')
    rt, files = sessions.open(WRITING), {"items_from": "in.jsonl", "save_to": "out.json"}

    def kept(tool, answer, **args):
        answering(sessions, lambda job, _: answer(job))
        assert run(rt, tool, **files, **args)["ok"]
        return json.loads(Path("out.json").read_text())

    assert kept("AgentFilter", lambda job: "yes" if job["item"]["n"] % 2 else "no") == [{"n": 1}, {"n": 3}]
    total = kept("AgentFold", lambda job: str(int(job["acc"]) + job["item"]["n"]), init=0)
    assert total == [{"result": "6", "error": None}]
    typed = WORKER | {"output_schema": {"type": "object"}}
    twice = kept("AgentSupervisor", lambda job: json.dumps({"twice": job["item"]["n"] * 2}), spec=typed)
    assert twice == [{"n": n, "twice": 2 * n, "error": None} for n in (1, 2, 3)]


def test_a_glob_gives_each_worker_one_file(sessions, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    put(".", {"docs/a.md": "Apples.", "docs/b.png": picture(), "docs/.env": "TOKEN=hunter2hunter2"})
    answering(sessions, lambda _, request: "yes" if request.files else f"no, {request.last_user[-7:]}")
    rt = sessions.open(WRITING, llm=CLAUDE)
    assert run(rt, items_from="docs/*", save_to="out.csv")["result"]["rows"] == 2
    assert rows("out.csv")[1:] == [["docs/a.md", "no, Apples.", ""], ["docs/b.png", "yes", ""]]
    assert run(rt, "AgentFilter", items_from="docs/*")["result"] == ["docs/b.png"]
    assert not sessions.server.requests[-1].files


@pytest.mark.parametrize(
    ("llm", "name", "data", "cause"),
    [
        ({}, "a.png", picture(), "the image in/a.png"),
        ({}, "a.pdf", scan(2), "the scanned pages of in/a.pdf"),
        ({"vision": True}, "a.pdf", scan(10), "pages 9 to 10 of in/a.pdf"),
        (
            {"vision": True},
            "a.tif",
            saved(noise(8, 8), "tiff", save_all=True, append_images=[noise(8, 8)]),
            "every frame",
        ),
        ({"context_window": 16_000}, "a.txt", "word " * 20_000, "all the text of in/a.txt"),
    ],
    ids=["image", "scan", "pages", "frames", "text"],
)
def test_an_item_that_cannot_be_shown_whole_fails_before_it_is_paid_for(sessions, llm, name, data, cause):
    put(".", {f"in/{name}": data})
    outcome = run(sessions.open(WRITING, llm=llm), "AgentFilter", items_from="in/*")
    assert not outcome["ok"] and f"cannot see {cause}" in outcome["error"]
    assert len(sessions.server.requests) == 2


def test_a_filter_that_keeps_nothing_saves_the_columns(sessions):
    Path("in.csv").write_text("a,b\n1,2\n")
    answering(sessions, lambda job, _: "no")
    assert run(sessions.open(WRITING), "AgentFilter", items_from="in.csv", save_to="out.csv")["ok"]
    assert rows("out.csv") == [["a", "b"]]


@pytest.mark.parametrize(
    ("args", "permissions", "cause"),
    [
        ({}, {}, "either items or items_from"),
        ({"items": [1], "items_from": "in.csv"}, {}, "either items or items_from. You gave both"),
        ({"items_from": "in.csv", "save_to": "./in.csv"}, {}, "would replace the items"),
        ({"items_from": "in.csv", "save_to": "out.xlsx"}, {}, "workbooks"),
        ({"items_from": "in.xlsx"}, {}, "Name a .csv"),
        ({"items_from": "ragged.csv"}, {}, "ragged.csv, line 2"),
        ({"items_from": "none.csv"}, {}, "does not exist"),
        ({"items_from": "*.txt"}, {}, "gives 0 items"),
        ({"items_from": "../outside.csv"}, {}, "outside"),
        ({"items_from": "in.csv"}, {"Read": "deny"}, "denied Read"),
        ({"items_from": "in.csv", "save_to": "out.csv"}, {"Write": "deny"}, "needs Write"),
    ],
)
def test_what_cannot_work_is_refused_before_any_worker_starts(sessions, args, permissions, cause):
    put(".", {"in.csv": "n\n1\n", "ragged.csv": "a,b\n1,2,3\n"})
    rt = sessions.open(WRITING | {"permissions": permissions})
    assert cause in do(rt, ("AgentMap", {"spec": WORKER} | args))[0]
    assert len(logged(rt, "spawned")) == 1


def test_saving_asks_like_any_write_and_a_refusal_loses_no_result(sessions):
    Path("in.csv").write_text("n\n1\n")
    answering(sessions, lambda job, _: "one")
    rt = sessions.open(WRITING | {"permissions": {}})
    [call] = asked(rt, ("AgentMap", {"spec": WORKER, "items_from": "in.csv", "save_to": "out.csv"}))
    rt = sessions.restart(rt)
    rt.approve(call, "deny")
    assert json.loads(last_results(rt)[0])["partial"] == [{"n": "1", "result": "one", "error": None}]
    assert not Path("out.csv").exists() and len(logged(rt, "spawned")) == 2
