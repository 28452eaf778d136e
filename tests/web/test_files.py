"""The Files view of the record, and merges."""

import os
from html import unescape
from pathlib import Path

import pytest

from conjure import ConjureError
from conjure.cli.server.serving import serve, serve_replay
from conjure.cli.server.web import markup, previews, versions
from conjure.interpreters.archive.opening import open_archive
from conjure.interpreters.executors import isolation_tools
from tests.cli.shell import conjure
from tests.files.support import LINES, bash, call, changed, isolated, merge, put
from tests.safety.project import edit, write
from tests.tools.sessions import asked, do
from tests.web.sessions import PNG, UNRULY, fetch
from tests.web.test_guard import tags

KEY = "canary-0123456789abcdefghijklmnopqrstuvwxyz"


def rows(client, *fields, **params):
    return [tuple(row[name] for name in fields) for row in client.get("versions", **params)["rows"]]


def credits(steps):
    return [(one["cause"], [(by["agent"], by["tool"]) for by in one["authors"]]) for one in steps]


@pytest.mark.slow
def test_the_files_follow_the_scrubber_in_a_session_and_in_its_archive(team, project, tmp_path):
    odd = os.fsdecode(b"caf\xe9")
    put(
        project.work,
        {"a": LINES, "old/b": "b", "dot.png": PNG, odd: "odd", ".env": "A=1", ".env.example": ""},
    )
    rt = team()
    do(rt, edit("a", "line 1\n", "changed 1\n"))
    early = rt.state.seq - 1
    put(project.work, {"a": changed(1, 10)})
    steps = bash("sed -i 's/line 20/changed 20/' a; rm -r old dot.png; echo n > new")
    do(rt, isolated(label="helper"), call("helper", steps), merge("helper"))
    do(rt, call("helper", write("unmerged", "u")), ("Terminate", {"address": "helper"}))
    end = rt.state.seq - 1
    rt.shutdown()
    conjure("undo", "s")
    conjure("export", "s", "--archive")
    for folder in (rt.session_dir, open_archive("s.tar.gz")):
        with serve_replay(folder, tmp_path) as server:
            client = server.client()
            assert "line 1\n" in client.get("version", path="a", at=0)["html"]
            assert changed(1) in client.get("version", path="a", at=early)["html"]
            assert "odd" in client.get("version", path="caf\ufffd")["html"]
            assert fetch(server, f"/api/version_image?path=dot.png&at={early}")[2] == PNG
            assert client.get("version", path="dot.png", at=end)["kind"] == "none"
            marks = [row for row in rows(client, "name", "change", at=end) if row[1]]
            assert marks == [("old", "deleted"), ("a", "modified"), ("dot.png", "deleted"), ("new", "added")]
            assert rows(client, "path", "change", dir="old", at=end) == [("old/b", "deleted")]

            steps = client.get("version", path="a")["steps"]
            by_root = [("merged", [("root", "Merge")]), ("found", []), ("changed", [("root", "Edit")])]
            assert credits(steps) == [("undone", []), *by_root]
            mine = client.get("diff", step=steps[2]["event"])["html"]
            assert "+changed 10" in mine and "+changed 20" not in mine
            assert client.get("diff", path="a", at=end)["html"].count('class="added"') == 3
            assert client.get("diff", step=steps[1]["event"], at=early)["html"] is None
            [(path, step)] = rows(client, "path", "step", list="changed")
            assert (path, step["cause"]) == ("a", "undone")

            assert client.get("versions", at=early)["copies"] == ["@user"]
            assert not client.get("versions", copy="helper", at=early)["exists"]
            assert ("unmerged", "added") in rows(client, "path", "change", copy="helper", list="changed")
            own = credits(client.get("versions", copy="root/1", list="steps")["rows"])
            assert own == [("changed", [("root/1", tool)]) for tool in ("Write", "Bash")] + [("copied", [])]
            assert [row["isolated"] for row in client.get("tree", brief=1)] == [False, True]

            lacking = [(".env.example", "not exported: it may hold keys")] * (folder != rt.session_dir)
            assert rows(client, "path", "left_out", list="left_out") == [
                (".env", "protected, and hidden"),
                *lacking,
            ]
            assert "left out" in client.get("version", path=".env")["why"]
            assert client.get("version", path="../manifest.json")["kind"] == "none"
            with pytest.raises(ConjureError, match="must be one of"):
                client.get("versions", list="all")


def test_an_archive_of_format_1_has_only_the_files_as_they_were_exported(tmp_path):
    folder = open_archive(Path(__file__).parents[1] / "frozen/format-1/tree.tar.gz")
    with serve_replay(folder, tmp_path) as server:
        client = server.client()
        assert not client.get("overview")["has_versions"] and "entries" in client.get("files")
        with pytest.raises(ConjureError, match="no record of files"):
            client.get("versions")


@pytest.mark.slow
def test_long_lists_are_paged_and_long_diffs_say_that_they_are_cut(team, project, monkeypatch):
    monkeypatch.setattr(versions, "PAGE", 50)
    monkeypatch.setattr(previews, "MAX_DIFF_FILES", 10)
    with serve(rt := team()) as server:
        client = server.client()
        assert not client.get("overview")["has_versions"]
        do(rt, bash("for n in $(seq 100 219); do echo $n > $n; done"))
        assert client.get("overview")["has_versions"]
        last = client.get("versions", list="changed", page=99)
        assert (last["page"], last["total"], len(last["rows"])) == (2, 120, 20)
        # The event names only the first hundred.
        assert credits([last["rows"][-1]["step"]]) == [("changed", [("root", "Bash")])]
        diff = client.get("diff")
        assert diff["html"].count('class="file"') == 10 and "120 files" in diff["cut"]


@pytest.mark.slow
def test_no_version_or_diff_shows_a_key_or_a_part_of_one(team, project, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", KEY)
    put(
        project.work, {"a": f"{'x' * 55} {KEY}\n" + " \n" * 9 + "old\n", "b": KEY}
    )  # git quotes 80 letters of it
    with serve(rt := team()) as server:
        do(rt, edit("a", "old", "new"), bash("echo more >> b"))
        client = server.client()
        for shown in (client.get("diff"), client.get("version", path="a"), client.get("version", path="b")):
            assert "[secret:SOME_API_KEY]" in shown["html"] and "canary" not in shown["html"]


@pytest.mark.slow
def test_nor_does_the_diff_that_a_model_gets(team, project, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", KEY)
    put(project.work, {"a": f"{'x' * 55} {KEY}\n" + " \n" * 9 + "old\n"})
    steps = isolated(), call("root/1", edit("a", "old", "new")), ("Changes", {"address": "root/1"})
    assert "+new" in do(rt := team(), *steps)[-1]
    keys = call("root/1", bash("head -1 a | tail -c 44 > b; cat b b b b b b >> a"))
    do(rt, keys, bash("echo mine >> a"))
    for name in ("MAX_DIFF_BYTES", "MAX_CONFLICT_CHARS"):
        monkeypatch.setattr(isolation_tools, name, 200)
    assert all("is cut" in text for text in do(rt, ("Changes", {"address": "root/1"}), merge("root/1")))
    assert "canary" not in project.everything_kept_or_sent("a", "b")


@pytest.mark.slow
def test_an_approval_shows_what_a_merge_would_write_and_the_chat_what_it_did(team, project):
    put(project.work, {"a": LINES})
    with serve(rt := team({"permissions": {"Edit": "allow", "Write": "ask"}})) as server:
        client = server.client()
        theirs = edit("a", "line 1\n", "theirs 1\n"), edit("a", "line 20", "theirs 20")
        do(rt, isolated(), call("root/1", *theirs), edit("a", "line 1\n", "mine 1\n"))
        do(rt, ("Changes", {"address": "root/1"}))
        for sides in ({}, {"theirs": ["a"]}):
            [waiting] = asked(rt, merge("root/1", **sides))
            assert client.get("overview")["approvals"][0]["merge"]["source"] == "root/1"
            shown = client.get("merge", call=waiting)
            if sides:
                assert not shown["conflicts"] and "-mine 1" in shown["html"] and "+theirs 20" in shown["html"]
            else:
                assert '"mine">mine 1' in shown["conflicts"] and '"theirs">theirs 1' in shown["conflicts"]
            rt.approve(waiting, "once")
            rt.wait_quiet()
        assert (project.work / "a").read_text() == changed(1, 20, to="theirs")
        assert "No such Merge" in client.get("merge", call=waiting)["why"]
        calls = [one["key"] for one in client.get("chat")["entries"] if one["name"] in ("Changes", "Merge")]
        diff, conflict, done = (client.get("tool", call=key)["result"] for key in calls)
        assert '"added">+theirs 1' in diff and '"theirs">theirs 1' in conflict and "Merged 1 file" in done


def test_a_diff_is_text_and_hides_nothing():
    name = '"a/<i>\\303\\251\\"" "b/<i>\\303\\251\\""'
    lines = "".join(f"+{line}\n" for line in UNRULY.split("\n"))
    html = markup.diff(f"diff --git {name}\n--- a\n+++ b\n@@ -1 +1 @@\n--- gone\n+\u202e\x1b\n{lines}")
    for made in (html, markup.conflicts(UNRULY)):
        assert {tag for tag, _ in tags(made)} == {"pre", "code", "span"}
    assert all(text in unescape(html) for text in ('"file"><i>é"\n', '"deleted">--- gone', "+\\u202e\\x1b"))
