"""The record and isolated copies in whole sessions."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from conjure import AgentSpec, Runtime, agent_ensemble, agent_race
from conjure.interpreters.executors import files
from conjure.interpreters.tools.protection import git as protected
from conjure.interpreters.trees import reading, scanning, tracking, writing
from conjure.interpreters.trees.objects import Trees
from conjure.kernel.commands import Send
from conjure.programs import run_program
from conjure.testing.server import ModelServer, calls
from tests.cli.shell import conjure, report
from tests.engines.fake_managed import FakeManaged
from tests.files.support import (
    LINES,
    PERMISSIONS,
    bash,
    call,
    changed,
    commit,
    git,
    held,
    isolated,
    merge,
    put,
    recorded,
    until,
)
from tests.safety.project import edit, read, write
from tests.tools.sessions import do, logged, obey, order


def copy_of(rt, name):
    return rt.session_dir / "workspaces/copies" / name


def no_copies(rt):
    return not list((rt.session_dir / "workspaces").glob("copies/*"))


def warnings(rt):
    return [note.data for note in logged(rt, "noted") if note.kind == "warning"]


def last_value(rt):
    return [event.outcome["value"] for event in logged(rt, "tool_finished") if "value" in event.outcome][-1]


@pytest.mark.slow
def test_each_change_is_put_down_to_its_call_or_to_the_user(team, project):
    put(project.work, {"a": "1", "b": "1", ".env": "A=1"})
    rt = team()
    do(rt, read("a"))
    assert not recorded(rt) and not (rt.session_dir / "trees").exists()
    do(rt, edit("a", "1", "2"))
    put(project.work, {"a": "3", "b": "user"})
    do(rt, edit("a", "3", "4"), bash("mkdir d; mv a d; exit 1"), bash("true"), write("../out", "x"))
    assert recorded(rt) == [
        ("found", (), ()),
        ("changed", ("root@2.1.0",), ("a",)),
        ("found", (), ("a",)),
        ("changed", ("root@3.1.0",), ("a",)),
        ("found", (), ("b",)),
        ("changed", ("root@3.2.0",), ("a", "d/a")),
    ]
    events = logged(rt, "files_recorded")
    assert [event.left_out for event in events] == [{".env": "protected, and hidden"}, *[None] * 5]
    assert events[-1].seq < next(e.seq for e in logged(rt, "tool_finished") if e.call == "root@3.2.0")
    with Trees(rt.session_dir) as trees:
        assert [reading.read_file(trees, e.tree, "a") for e in events] == [b"1", b"2", b"3", b"4", b"4", None]


@pytest.mark.slow
def test_commands_run_side_by_side_and_an_overwritten_edit_stays_in_the_record(team, project, watchable):
    rt = team()
    do(rt, *[("Spawn", {"role_prompt": "helper"})] * 2)
    rt.send("root/1", order(bash("touch began; until [ -e go ]; do sleep 0.01; done; echo one > a")))
    until((project.work / "began").exists)
    do(rt, write("a", "two"), bash("touch go; until grep -q one a; do sleep 0.01; done"), to="root/2")
    rt.wait_quiet()
    by_path = [(calls, path) for _, calls, paths in recorded(rt) for path in paths]
    assert by_path[:2] == [(("root/2@1.1.0",), "a"), (("root/1@1.1.0",), "began")]
    assert sorted(by_path[2:]) == [(("root/1@1.1.0",), "a"), (("root/2@1.2.0",), "go")]
    with Trees(rt.session_dir) as trees:
        assert b"two" in [reading.read_file(trees, e.tree, "a") for e in logged(rt, "files_recorded")]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["timeout", "interrupt", "shutdown"])
def test_a_command_that_is_cut_short_still_gets_its_changes(team, project, ending):
    rt = team()
    rt.send("root", order(bash("echo x > a; sleep 100", timeout_s=1.5 if ending == "timeout" else 100)))
    until((project.work / "a").exists)
    {"timeout": rt.wait_quiet, "interrupt": lambda: rt.interrupt("root"), "shutdown": rt.shutdown}[ending]()
    until(lambda: len(recorded(rt)) == 2)
    assert recorded(rt)[1] == ("changed", ("root@1.1.0",), ("a",))


@pytest.mark.slow
def test_after_a_kill_the_command_s_changes_are_told_from_the_user_s(team, project):
    put(project.work, {"sub/old": "1", "mine": "1", "here/a": "a"})
    team().shutdown()
    task = order(bash("rm sub/old; echo x > a; sleep 100"))
    argv = [sys.executable, "-m", "conjure.cli", "resume", "s", "--task", task]
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as process:
        until((project.work / "a").exists)
        process.kill()
    time.sleep(tracking.DYING_NS / 1e9 + 0.05)  # until then, the dying command could have done it
    put(project.work, {"mine": "2", "sub/new": "2"})  # which moves the time of the folder that lost a file
    (project.work / "here").rename(project.work / "there")
    assert [row["path"] for row in report("changes", "s")["files"]] == ["a", "sub/old"]
    assert recorded(Runtime.replay(".conjure/store/sessions/s"))[1:] == [
        ("changed", ("root@1.1.0",), ("a", "sub/old")),
        ("found", (), ("here/a", "mine", "sub/new", "there/a")),
    ]


def test_a_toolkit_that_may_write_is_recorded(team, project):
    def stamp() -> str:
        """Writes a file."""
        return str((project.work / "stamp").write_text("x"))

    rt = team({"toolkits": ["kit"], "permissions": {"kit": "allow"}}, toolkits={"kit": [stamp]})
    do(rt, ("kit__stamp", {}))
    assert recorded(rt)[1:] == [("changed", ("root@1.1.0",), ("stamp",))]


def test_an_outside_engine_s_turn_is_recorded_before_it_ends(team, project, monkeypatch):
    monkeypatch.setenv("DUMMY_KEY", FakeManaged.KEY)
    with FakeManaged(lambda session: str((project.work / "a").write_text("x"))) as fake:
        engines = {"managed": {"base_url": fake.url, "api_key_env": "DUMMY_KEY"}}
        with team({"engine": "managed"}, engines=engines) as rt:
            rt.ask("root", "Go.")
    [finished], last = logged(rt, "call_finished"), logged(rt, "files_recorded")[-1]
    assert (last.calls, last.paths) == ((finished.call,), ("a",)) and last.seq < finished.seq
    assert report("blame", "s", "a")["lines"][0]["authors"][0]["model_call"] == finished.call


def test_a_checkpoint_that_fails_is_made_up_for(team, project, monkeypatch):
    put(project.work, {"a": "1"})
    monkeypatch.setattr(scanning, "MAX_TOTAL_BYTES", 50)
    monkeypatch.setattr(files, "PATIENCE", 0)
    rt = team()
    do(rt, bash("echo 2 > a; head -c 100 /dev/zero > b"))
    assert len(warnings(rt)) == len(recorded(rt)) == 1
    monkeypatch.setattr(scanning, "MAX_TOTAL_BYTES", 5000)
    do(rt, write("c", "3"))
    assert recorded(rt)[1:] == [
        ("changed", ("root@1.1.0",), ("a", "b")),
        ("changed", ("root@2.1.0",), ("c",)),
    ]


@pytest.mark.parametrize("lack", ["git", "room"])
def test_what_cannot_be_recorded_goes_on_with_one_warning(team, project, monkeypatch, lack):
    put(project.work, {"a": "1", "b": "1"})
    if lack == "git":
        monkeypatch.setattr(protected, "program", lambda: None)
    else:
        monkeypatch.setattr(scanning, "MAX_ENTRIES", 1)
    advice, rt = "Install git" if lack == "git" else "smaller sandbox_dir", team()
    do(rt, write("c", "1"), write("d", "2"))
    assert (project.work / "d").exists() and not recorded(rt)
    assert [advice in warning for warning in warnings(rt)] == [True]
    with pytest.raises(Exception, match=advice):
        agent_race(rt, "root", [AgentSpec("racer")], order())
    rt.shutdown()
    said = conjure("undo", "s", code=1 if lack == "git" else 2).stderr
    assert ("Install git" if lack == "git" else "no record of files") in said


def test_a_dry_run_touches_no_files(team, project):
    project.write({"workspace": "isolated", "permissions": PERMISSIONS})
    conjure("run", "--dry-run", "--session", "dry", "--task", "Write a file.")
    folder = Path(".conjure/store/sessions/dry")
    assert not (folder / "trees").exists() and not held(folder / "workspaces") and not held(project.work)


@pytest.mark.slow
def test_a_copy_has_the_parent_s_files_of_that_moment_and_what_its_tests_need(team, project):
    work = project.work
    put(work, {".gitignore": "_version.py\n*.egg-info\nenv\n", "a": "1", ".env.test": "KEY=hunter2"})
    put(work, {".vscode/settings.json": "{}", "link": work / "a"})
    commit(work)
    put(work, {"a": "uncommitted", "_version.py": "1", "p.egg-info/PKG": "", "p.egg-info/.env": "hunter2"})
    put(work, {".env": "hunter2", "env/pyvenv.cfg": "", "node_modules/a": "", "__pycache__/a.pyc": ""})
    rt, theirs = team(), held(work / ".git", ())
    do(rt, [isolated(), write("later", "x")])
    until((copy := copy_of(rt, "root-1")).exists)
    assert sorted(name for name, (_, data) in held(copy).items() if data is not None) == [
        *(".env.test", ".gitignore", ".vscode/settings.json", "_version.py", "a", "link", "p.egg-info/PKG"),
    ]
    assert "hunter2" not in str(held(copy)) and (copy / "link").resolve() == copy / "a"
    assert " M a\n" in git(copy, "status", "--short") and " D " not in git(copy, "status", "--short")
    git(copy, "commit", "-q", "-m", "In the copy", "a")
    assert git(copy, "log", "--format=%s") == "In the copy\nA commit\n"
    assert (copy / ".git/objects/info/alternates").read_text() == f"{work}/.git/objects\n"
    do(rt, isolated(), call("root/1/1", write("deep", "x")), to="root/1")
    assert git(copy_of(rt, "root-1-1"), "log", "--format=%s") == "In the copy\nA commit\n"
    assert held(work / ".git", ()) == theirs
    rt.terminate("root/1")
    until(lambda: no_copies(rt))
    assert [row["path"] for row in report("changes", "s", "root/1/1")["files"]] == ["deep"]


@pytest.mark.parametrize("kind", ["worktree", "subfolder"])
def test_git_in_a_copy_never_finds_the_user_s_repository(team, project, place, kind):
    put(place, {"tracked": "1", ".gitignore": "*.log\n"})
    commit(place)
    if kind == "worktree":
        git(place, "worktree", "add", "-q", "-b", "side", "work")
    rt = team()
    do(rt, isolated(), call("root/1", write("a.log", "x"), write("b", "x")), merge("root/1"))
    copy = copy_of(rt, "root-1")
    assert git(copy, "rev-parse", "--absolute-git-dir") == f"{copy}/.git\n"
    assert last_value(rt)["files"] == ["b"]
    if kind == "worktree":
        assert git(copy, "status", "--short", "--branch") == "## side\n?? b\n"


@pytest.mark.slow
def test_three_helpers_merge_and_one_goes_through_a_conflict(team, project):
    put(project.work, {"a": LINES, "old": "x"})
    rt = team()
    do(rt, [isolated()] * 3)
    do(rt, edit("a", "line 1\n", "one 1\n"), bash("rm old"), to="root/1")
    do(rt, edit("a", "line 10", "two 10"), write("sub/new", "x"), to="root/2")
    do(rt, edit("a", "line 1\n", "three 1\n"), edit("a", "line 20", "three 20"), write("c", "x"), to="root/3")
    assert (project.work / "a").read_text() == LINES
    [diff] = do(rt, ("Changes", {"address": "root/1"}))
    assert "-line 1\n+one 1\n" in diff and last_value(rt) == {"files": ["a", "old"]}
    rt.terminate("root/2")
    until(lambda: not copy_of(rt, "root-2").exists())
    do(rt, merge("root/1"), merge("root/2"))
    before, [refused] = held(project.work), do(rt, merge("root/3"))
    assert "<<<<<<< mine\none 1\n=======\nthree 1\n>>>>>>> theirs" in refused and "`theirs`" in refused
    assert last_value(rt) == {"files": ["a", "c"], "conflicts": ["a"]} and held(project.work) == before
    assert "both mine and theirs" in do(rt, merge("root/3", mine=["a"], theirs=["./a"]))[0]
    do(rt, merge("root/3", mine=["a"]))
    assert last_value(rt) == {"files": ["a", "c"], "conflicts": []}
    expected = changed(1, to="one").replace("line 10", "two 10").replace("line 20", "three 20")
    assert (project.work / "a").read_text() == expected
    assert sorted(held(project.work)) == ["a", "c", "sub", "sub/new"]
    assert "no changes" in do(rt, merge("root/3"))[0]  # what was settled stays so
    do(rt, call("root/3", edit("a", "three 20", "again 20")), merge("root/3"))
    assert (project.work / "a").read_text() == expected.replace("three 20", "again 20")
    lines = report("blame", "s", "work/a")["lines"]
    assert [[one["model_call"] for one in lines[n]["authors"]] for n in (0, 1, 9, 19)] == [
        *(["root/1@1.1"], [], ["root/2@1.1"], ["root/3@2.1"])
    ]


@pytest.mark.slow
def test_a_merge_spares_what_is_left_out_or_protected(team, project, monkeypatch):
    monkeypatch.setattr(scanning, "MAX_FILE_BYTES", 100)
    put(project.work, {"grows": "1", "hides": "1", "bare/": ""})
    rt = team()
    script = "echo hides > .gitignore; head -c 200 /dev/zero > grows; echo child | tee local target"
    do(rt, isolated(), call("root/1", bash(script)))
    put(project.work, {"local": "x" * 200, ".mcp.json": Path("target")})
    before, [refused] = held(project.work), do(rt, merge("root/1", theirs=["."]))
    assert "only `mine` can win" in refused and last_value(rt)["conflicts"] == ["local", "target"]
    assert "grows (too large)" in do(rt, merge("root/1", mine=["local", "target"]))[0]
    assert held(project.work, [".gitignore"]) == before
    do(rt, isolated(), call("root/2", write("bare/HEAD", "ref: refs/heads/a"), write("bare/refs/a", "")))
    put(project.work, {"bare/objects/a": ""})
    do(rt, call("root/2", write("bare/x", "")))
    before = held(project.work)
    assert "git directory" in do(rt, merge("root/2"))[0] and held(project.work) == before


def test_a_merge_stays_in_the_caller_s_folder(team, project):
    put(project.work, {"sub/a": "1", "b": "1"})
    rt = team()
    do(rt, ("Spawn", {"role_prompt": "helper", "sandbox_dir": "sub"}))
    do(rt, isolated(), call("root/1/1", edit("a", "1", "2")), to="root/1")
    put(copy_of(rt, "root-1-1"), {"b": "2"})
    do(rt, merge("root/1/1"), to="root/1")
    assert last_value(rt)["files"] == ["a"]
    assert [(project.work / name).read_text() for name in ("sub/a", "b")] == ["2", "1"]


@pytest.mark.slow
def test_a_full_disk_or_an_edit_in_mid_merge_loses_nothing(team, project, monkeypatch):
    put(project.work, {"a": LINES, "b": "1"})
    rt = team()
    do(rt, isolated(), call("root/1", edit("a", "line 1\n", "changed 1\n"), bash("rm b; mkdir d; touch d/e")))
    before, mkdir = held(project.work), os.mkdir

    def meanwhile(happens):
        def once(name, *args, **options):
            if name == happens.__name__:
                monkeypatch.setattr(os, "mkdir", mkdir)
                happens()
            return mkdir(name, *args, **options)

        monkeypatch.setattr(os, "mkdir", once)

    def d():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def ready():
        put(project.work, {"a": changed(20)})

    meanwhile(d)
    assert "No space left" in do(rt, merge("root/1"))[0] and held(project.work) == before
    assert ready.__name__ == writing.READY
    meanwhile(ready)
    do(rt, merge("root/1"))
    assert (project.work / "a").read_text() == changed(1, 20)
    assert [(cause, paths) for cause, _, paths in recorded(rt)[1:]] == [
        *(("found", ("a",)), ("merged", ("a", "b", "d/e")))
    ]


# Dies as it is about to put the second file of a merge in place, or to clear up after the last.
KILLED_AT = """
import os, sys
from conjure.cli.commands.main import app
step = sys.argv.pop(1).split()
sys.addaudithook(lambda kind, args: [kind, str(args and args[0])] == step and os.kill(os.getpid(), 9))
app()
"""


@pytest.mark.slow
@pytest.mark.parametrize("step", ["os.rename 1.new", "os.rmdir ready"])
def test_a_merge_that_is_killed_is_finished_by_the_resume(team, project, step):
    put(project.work, dict.fromkeys("abc", LINES))
    rt = team()
    do(rt, isolated(), call("root/1", bash("sed -i 's/line 1$/changed 1/' a b c")))
    rt.shutdown()
    argv = [sys.executable, "-c", KILLED_AT, step, "resume", "s", "--task", order(merge("root/1"))]
    assert subprocess.run(argv, capture_output=True).returncode == -signal.SIGKILL
    assert len(os.listdir(project.work)) == (3 if "new" in step else 4)
    rt = project.resume(rt)
    rt.wait_quiet()
    assert {name: data for name, (_, data) in held(project.work).items()} == dict.fromkeys(
        "abc", changed(1).encode()
    )
    assert [one for one in recorded(rt) if one[2]] == [("merged", ("root@2.1.0",), ("a", "b", "c"))]


@pytest.mark.parametrize("damage", ["gone", "torn"])
def test_a_copy_is_made_again_from_its_tree_and_leftovers_go(team, project, damage):
    put(project.work, {"a": "1"})
    rt = team()
    do(rt, isolated(), call("root/1", write("b", "2")))
    rt.shutdown()
    if damage == "gone":
        shutil.rmtree(copy_of(rt, "root-1"))
    else:  # as a power cut leaves it: a file has lost its bytes, and is no newer than the copy
        put(copy_of(rt, "root-1"), {"a": ""})
        (rt.session_dir / "trees/root-1.made").touch()
    put(copy_of(rt, ""), {"root-7/a": "", ".spare-root-8/a": ""})
    rt = project.resume(rt)
    assert [text[-1] for text in do(rt, read("a"), read("b"), to="root/1")] == ["1", "2"]
    until(lambda: os.listdir(copy_of(rt, "")) == ["root-1"])


def attempts(request):
    """A racer writes the word that is its prompt, and `slow` waits to be the last."""
    word = next((word for word in ("bad", "good", "slow") if f"Be {word}." in request.system), None)
    if word is None:
        return "good" if "Combine." in request.system else obey(request)
    steps = [write("answer", word), write(word, "x"), *[bash("sleep 100")] * (word == "slow")]
    return calls(steps[request.turn_steps]) if request.turn_steps < len(steps) else word


@pytest.fixture
def racers(team, project):
    with ModelServer(attempts) as project.server:
        yield team({"tools": ["primitive", "filesystem", "combinator"]})
        project.opened[0].shutdown()


@pytest.mark.slow
def test_only_the_changes_of_the_racer_that_passes_arrive(racers, project):
    specs = [{"role_prompt": f"Be {word}."} for word in ("bad", "slow", "good")]
    [result] = do(racers, ("AgentRace", {"specs": specs, "body": "Go.", "check": "grep good answer"}))
    assert json.loads(result).get("result") == {"index": 2, "reply": "good"}, result
    assert (
        sorted(held(project.work)) == ["answer", "good"] and (project.work / "answer").read_text() == "good"
    )
    until(lambda: no_copies(racers))


@pytest.mark.parametrize("check", [{}, {"check": "test -f good"}])
def test_a_race_says_which_of_the_winner_s_files_did_not_arrive(racers, project, check):
    put(project.work, {".gitignore": "good\n"})
    [result] = do(racers, ("AgentRace", {"specs": [{"role_prompt": "Be good."}], "body": "Go.", **check}))
    assert json.loads(result)["result"] == {"index": 0, "reply": "good", "not_merged": "good (ignored)"}
    warnings = [event.data for event in racers.events() if event.wire == "noted" and event.kind == "warning"]
    assert warnings == ["Not in the record, so not merged from root/1: good (ignored)."]


def test_a_command_can_run_in_the_copy_of_an_agent_that_has_ended(team, project):
    def program(scope):
        worker = yield from scope.spawn(AgentSpec("helper", workspace="isolated"))
        yield from scope.do(Send(scope.collector, worker, order(write("a", "its own")), ask=True))
        yield from scope.answer_from(worker)
        yield from scope.end(worker)
        until(lambda: no_copies(rt))
        return (yield from scope.tool("Bash", {"command": "cat a"}, worker))

    rt = team()
    assert run_program(rt, "root", program)["text"] == "its own" and not held(project.work)
    until(lambda: no_copies(rt))


@pytest.mark.slow
def test_a_race_and_an_ensemble_from_python_bring_one_worker_s_changes(racers, project):
    bad, good = AgentSpec("Be bad."), AgentSpec("Be good.")
    assert agent_ensemble(racers, "root", [bad, good], "Go.", AgentSpec("Combine.")) == "good"
    assert sorted(held(project.work)) == ["answer", "good"]
    put(project.work, {"answer": None, "good": None})
    assert agent_race(racers, "root", [good, bad], "Go.", validate=lambda reply: reply == "bad") == (1, "bad")
    assert sorted(held(project.work)) == ["answer", "bad"]


@pytest.mark.slow
def test_first_valid_runs_its_validator_in_each_role_s_copy(team, project):
    def respond(request):
        word = "good" if "Be good." in request.system else "bad"
        steps = [write("answer", word), write(word, "x"), ("Submit", {"content": word})]
        return calls(steps[min(request.turn_steps, 2)])

    granted = {"tools": ["filesystem"], "permissions": PERMISSIONS}
    roles = [{"role": word, "persona": f"Be {word}.", **granted} for word in ("bad", "good")]
    roles[1]["reports_to"] = "bad"
    org = {"name": "o", "agents": roles, "deliberation": "first-valid", "sandbox_dir": "work"}
    org |= {"validator": {"command": "grep good answer"}}
    with ModelServer(respond) as server:
        config = {"llms": {"default": server.llm()}, "org": org, "runtime": {"unconfined_shell": True}}
        Path("conjure.yaml").write_text(json.dumps(config))
        assert report("run", "--task", "Go.")["result"] == "good"
    assert sorted(held(project.work)) == ["answer", "good"]
