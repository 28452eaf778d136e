"""changes, undo, apply, blame and fork."""

import os
import shlex
import shutil
from pathlib import Path

import pytest

from conjure import Runtime
from conjure.interpreters.trees import scanning
from tests.cli.shell import conjure, report
from tests.files.support import LINES, bash, call, changed, commit, git, held, isolated, merge, put
from tests.safety.project import edit, read, write
from tests.tools.sessions import do, order, results

FILES = {
    "a": LINES,
    "old/credentials/b": "b\r\n",
    "run.sh": "",
    "private": "1",
    "empty/": "",
    "link": Path("a"),
}
HAVOC = (
    "rm -r old empty private link; chmod +x run.sh; mkdir -p new/er/__pycache__ __pycache__; "
    "touch new/er/__pycache__/c.pyc; printf '\\0\\1' > new/er/binary; echo x > 'odd name\"'; ln -s new link"
)


def obey_hint(result):
    hint = result.stderr.partition("take that back: ")[2].splitlines()[0]
    return conjure(*shlex.split(hint)[1:])


def only_files(folder):
    return {
        name: data for name, (_, data) in held(folder, [".git", "__pycache__"]).items() if data is not None
    }


def test_changes_is_a_patch_of_the_agents_work_alone(team, project, tmp_path):
    put(project.work, FILES | {".env": "A=1"})
    shutil.copytree(project.work, patched := tmp_path / "patched", symlinks=True)
    rt = team()
    do(rt, edit("a", "line 1\n", "changed 1\n"), ("Spawn", {"role_prompt": "helper", "label": "wild"}))
    put(project.work, {"a": changed(1, 10), "mine": "x"})
    do(rt, edit("a", "line 20", "changed 20"), call("wild", bash(HAVOC)))
    result = conjure("changes", "s")  # while it is live
    git(patched, "apply", data=result.stdout_bytes)
    put(project.work, {"a": changed(1, 20), "mine": None})
    assert only_files(patched) == only_files(project.work) and os.access(patched / "run.sh", os.X_OK)
    assert "(protected, and hidden): .env" in result.stderr
    assert "a" not in [row["path"] for row in report("changes", "s", "wild")["files"]]
    assert "no agent 'tame'" in conjure("changes", "s", "tame", code=2).stderr


def test_a_patch_applies_in_a_subfolder_of_a_repository(team, project, place):
    commit(place)
    do(team(), write("a", "1"))
    put(project.work, {"a": None})
    git(project.work, "apply", data=conjure("changes", "s").stdout_bytes)
    assert (project.work / "a").read_text() == "1"


@pytest.mark.slow
def test_undo_restores_every_byte_and_can_be_undone(team, project):
    put(project.work, FILES)
    for name, mode in {"private": 0o600, "old/credentials": 0o700}.items():
        (project.work / name).chmod(mode)
    original, rt = held(project.work), team()
    do(rt, edit("a", "line 1\n", "changed 1\n"))
    middle, at = held(project.work), rt.state.seq - 1
    do(rt, bash(HAVOC))
    end = held(project.work, ["__pycache__"])
    assert "is running" in conjure("undo", "s", code=1).stderr
    rt.shutdown()
    undone = conjure("undo", "s")
    assert held(project.work) == original and "--until" in conjure("changes", "s").stderr
    assert "Nothing to do" in conjure("undo", "s").stderr
    obey_hint(undone)
    assert held(project.work) == end
    assert report("blame", "s", "a")["lines"][0]["authors"][0]["agent"] == "root"
    conjure("undo", "s", "--to", at)
    assert held(project.work) == middle
    assert "cannot go back" in conjure("undo", "s", "--to", 10**6, code=2).stderr
    do(project.resume(rt), write("more", "x"))


def test_undo_keeps_the_user_s_edits(team, project):
    put(project.work, {"a": LINES})
    rt = team()
    do(rt, edit("a", "line 1\n", "changed 1\n"), write("made/theirs", "x"))
    put(project.work, {"a": changed(1, 10)})
    do(rt, edit("a", "line 20", "changed 20"))
    rt.shutdown()
    put(project.work, {"a": changed(1, 10).replace("line 20", "user 20"), "made/mine": "x"})
    before, refused = held(project.work), conjure("undo", "s", code=1)
    assert "user 20" in refused.stderr and "--mine" in refused.stderr and held(project.work) == before
    conjure("undo", "s", "--mine")
    assert only_files(project.work) == {
        "a": changed(10).replace("line 20", "user 20").encode(),
        "made/mine": b"x",
    }


@pytest.mark.slow
def test_undo_takes_nothing_that_was_out_of_sight_for_made_or_deleted(team, project, monkeypatch):
    monkeypatch.setattr(scanning, "MAX_FILE_BYTES", 100)
    put(project.work, {".gitignore": "local*\n", "local": "1", "locals/a": "1", "big": "x" * 200})
    put(project.work, {"hides": "1", "grows": "1", "cache/user": "1"})
    rt = team()
    script = "echo 2 > hides; echo small > big; head -c 200 /dev/zero > grows; mv locals __pycache__"
    do(rt, edit(".gitignore", "local*", "hides"), bash("mkdir other; cp -r locals other"), bash(script))
    rt.shutdown()
    assert sorted(report("undo", "s")["left_out"]) == ["big", "grows"]
    found = {name: data for name, (_, data) in held(project.work).items() if data}
    assert found == {
        **dict.fromkeys(["local", "locals/a", "hides", "cache/user", "__pycache__/a"], b"1"),
        **{".gitignore": b"local*\n", "big": b"small\n", "grows": bytes(200)},
    }


@pytest.mark.slow
def test_blame_names_the_agent_the_user_and_the_original(team, project):
    put(project.work, {"a": LINES, "binary": "\0", ".env": ""})
    rt = team()
    do(rt, read("a"), edit("a", "line 2\n", "agent\nagent\n"))
    put(
        project.work,
        {"a": (project.work / "a").read_text().replace("line 1\n", "").replace("line 4", "\x1b[0m")},
    )
    do(rt, bash("mv a b; echo last >> b"))
    lines = report("blame", "s", "work/b")["lines"]
    assert [line["origin"] for line in lines] == [
        "agent",
        "agent",
        "original",
        "user",
        *["original"] * 16,
        "agent",
    ]
    started = rt.events()[lines[0]["authors"][0]["model_call_event"]]
    assert (started.wire, started.call) == ("call_started", "root@1.2")
    text = conjure("blame", "s", "b").stdout
    assert text.startswith(f"root@1.2, event {started.seq}") and "(user)" in text and "\x1b" not in text
    for name, why in {
        "a": "not a file",
        "binary": "binary",
        ".env": "left out",
        "../../x": "not a file",
    }.items():
        assert why in conjure("blame", "s", name, code=2).stderr


def forked(at, *steps, source="s", name="f", agent="root"):
    answer = conjure("fork", source, "--at", at, "--session", name, "--agent", agent, "--task", order(*steps))
    return Runtime.replay(f".conjure/store/sessions/{name}").workspace, answer.stdout


@pytest.mark.slow
@pytest.mark.parametrize("sandbox_dir", ["work", None])
def test_a_fork_from_before_a_bad_command_has_the_old_files(team, project, sandbox_dir):
    rt = team({"sandbox_dir": sandbox_dir})
    put(rt.workspace, FILES | {".gitignore": "local\n", "local": "1", ".venv/pyvenv.cfg": ""})
    do(rt)
    first, original = rt.state.seq - 1, held(rt.workspace)
    do(rt, write("good", "x"), isolated(), call("root/1", write("theirs", "then")))
    at, then = rt.state.seq - 1, held(rt.workspace)
    do(rt, bash(HAVOC), call("root/1", write("theirs", "now")))
    rt.shutdown()
    assert held(forked(first, name="first")[0]) == original
    folder, _ = forked(at)
    assert held(folder) == then
    shutil.rmtree(rt.session_dir)  # it has a store of its own
    assert (
        "then" in results(conjure("resume", "f", "--task", order(call("root/1", read("theirs")))).stdout)[0]
    )
    assert "no longer there" in conjure("apply", "f", code=2).stderr


def test_git_in_a_fork_of_a_worktree_does_not_reach_the_user_s(team, project, place):
    commit(place)
    git(place, "worktree", "add", "-q", "-b", "side", "work")
    rt = team()
    do(rt, write("a", "1"))
    folder, _ = forked(rt.state.seq - 1)
    commit(folder)
    assert [len(git(one, "log", "--oneline").splitlines()) for one in (folder, project.work)] == [2, 1]


@pytest.mark.slow
def test_apply_brings_a_fork_s_changes_and_can_be_undone(team, project):
    put(project.work, {"a": LINES, "link": project.work / "a"})
    original, rt = held(project.work), team()
    do(rt, edit("a", "line 1\n", "changed 1\n"))
    at = rt.state.seq - 1
    do(rt, edit("a", "line 10", "source 10"))
    folder, _ = forked(at, edit("a", "line 10", "changed 10"), write("new", "1"))
    assert "is running" in conjure("apply", "f", code=1).stderr
    rt.shutdown()
    put(folder, {"by-hand": "x"})
    before = held(project.work)
    assert [one["path"] for one in report("apply", "f", code=1)["conflicts"]] == ["a"]
    applied = conjure("apply", "f", "--theirs")
    assert only_files(project.work) == only_files(folder) | {"link": str(project.work / "a")}
    obey_hint(applied)
    assert held(project.work) == before
    conjure("undo", "s")
    assert held(project.work) == original
    conjure("apply", "f")  # now with the part that the fork inherited
    conjure("resume", "f", "--task", order(edit("new", "1", "2")))
    assert report("apply", "f")["files"] == [{"path": "new", "change": "modified"}]
    assert (project.work / "a").read_text() == changed(1, 10)
    assert "no fork" in conjure("apply", "s", code=2).stderr


@pytest.mark.slow
def test_apply_brings_the_work_of_an_isolated_root_or_an_unmerged_agent(team, project):
    put(project.work, {"a": LINES})
    rt = team({"workspace": "isolated"})
    do(rt, [isolated(), isolated(label="late")], call("root/1", write("one", "x")), merge("root/1"))
    do(rt, edit("a", "line 1\n", "changed 1\n"), call("late", edit("a", "line 20", "changed 20")))
    rt.shutdown()
    assert only_files(project.work) == {"a": LINES.encode()}
    assert [row["path"] for row in report("changes", "s")["files"]] == ["a", "one"]
    obey_hint(conjure("apply", "s"))
    assert only_files(project.work) == {"a": LINES.encode()}
    conjure("apply", "s")
    conjure("apply", "s", "late")
    assert only_files(project.work) == {"a": changed(1, 20).encode(), "one": b"x"}


@pytest.mark.slow
def test_apply_does_not_take_a_version_that_the_fork_passed_through_for_applied(team, project):
    put(project.work, {"a": "old\n"})
    rt = team()
    do(rt, write("note", "1"))
    rt.shutdown()
    put(project.work, {"a": "my later fix\n"})
    forked(rt.state.seq - 1, bash("echo my later fix > a"), bash("echo old > a; echo x > b"))
    assert report("apply", "f")["files"] == [{"path": "b", "change": "added"}]
    assert (project.work / "a").read_text() == "my later fix\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("commands", "kept"),
    [
        (["mv data storage"], {"storage/app.db": "data/app.db"}),
        (["gzip big", "mv big.gz packed"], {"packed": "big"}),
        (["cp data/app.db .", "rm data/app.db"], {"app.db": "data/app.db"}),
        (["touch data/own.db", "rm data/own.db; echo x > made"], {}),
    ],
)
def test_undo_keeps_what_may_be_left_of_a_file_that_it_cannot_bring_back(
    team, project, monkeypatch, commands, kept
):
    monkeypatch.setattr(scanning, "MAX_FILE_BYTES", 100)
    files = {".gitignore": "/data/*.db\n", "data/schema": "s", "data/app.db": "rows", "big": "x" * 200}
    put(project.work, files)
    rt = team()
    do(rt, write("new", "n"), *map(bash, commands))
    rt.shutdown()
    assert report("undo", "s")["kept"] == kept
    assert set(only_files(project.work)) == {*files, *kept} - set(kept.values())


@pytest.mark.slow
def test_a_change_that_the_record_leaves_out_is_named_and_put_down_to_nobody(team, project, monkeypatch):
    monkeypatch.setattr(scanning, "MAX_FILE_BYTES", 100)
    put(project.work, {".gitignore": "local*\n", "local": "1", "local-same": "1", "big": "x" * 200})
    rt = team()
    _, seen = do(rt, isolated(), ("Changes", {"address": "root/1"}))
    assert "never merged" not in seen
    _, seen = do(rt, call("root/1", bash("echo 2 | tee -a local big")), merge("root/1"))
    assert "never merged: big (too large), local (ignored)." in seen
    do(rt, bash("echo 2 | tee -a local big"), edit(".gitignore", "local*", "local-*"), bash("true"))
    rt.shutdown()
    assert {line["origin"] for line in report("blame", "s", "local")["lines"]} == {"unrecorded"}
    assert report("undo", "s")["left_out"] == {"big": "too large", "local": "ignored"}
