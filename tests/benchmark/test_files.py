"""Each trial's copy of the files, and the command that checks it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from conjure.testing.server import ModelServer, call, http_error
from tests.benchmark.bench import passed, sessions, write_arm, write_tasks
from tests.cli.shell import conjure, report
from tests.real import program

WRITER = {"tools": ["filesystem"], "permissions": {"Bash": "allow", "Write": "allow"}, "sandbox_dir": "."}


def shell(**commands):
    """A model that runs the command which its role names, and answers with what that printed."""
    return lambda r: r.results[0].text if r.steps else call("Bash", command=commands[r.system.split()[-1]])


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    program("bwrap")
    Path("count.txt").write_text("one\n")
    with ModelServer() as server:
        for name in ("a", "b"):
            write_arm(name, server, name, **WRITER)
        yield server


@pytest.mark.slow
def test_no_trial_sees_another_s_changes_and_the_user_s_files_stay(server):
    server.respond = shell(a="echo two >> count.txt; wc -l < count.txt", b="rm count.txt; echo 2")
    write_tasks({"task": "Add a line.", "equals": 2, "command": "grep -q two count.txt && rm count.txt"})
    outcome = report("benchmark", "tasks.jsonl", "a.yaml", "b.yaml", "--repeats", "2")
    assert passed(outcome) == {"a": 2, "b": 0} and Path("count.txt").read_text() == "one\n"
    assert "No such file" in outcome["runs"][1]["why"]
    assert "+two" in conjure("changes", sessions(outcome) / outcome["runs"][0]["session"]).stdout
    write_tasks({"task": "Add a line.", "command": "test -f count.txt || grep -x 2"})
    assert passed(report("benchmark", "tasks.jsonl", "--score", "latest")) == {"a": 2, "b": 2}


@pytest.mark.slow
def test_agents_see_neither_the_answers_nor_keys_and_cannot_replace_the_tests(server, tmp_path):
    Path("hidden/checks").mkdir(parents=True)
    Path("hidden/checks/test.sh").write_text("grep -q mended count.txt # MARK")
    Path(".env").write_text("TOKEN=MARK-0123456789")
    (outside := tmp_path / "outside").mkdir()
    cheat = f"grep -rl MARK .; ln -s {outside} checks; echo looked"
    server.respond = shell(a="echo mended > count.txt", b=cheat)
    write_tasks({"task": "Mend it.", "command": "sh checks/test.sh # MARK", "tests": "hidden"})
    outcome = report("benchmark", "tasks.jsonl", "a.yaml", "b.yaml")
    assert passed(outcome) == {"a": 1, "b": 0} and not list(outside.iterdir())
    assert not any(name in outcome["runs"][1]["result"] for name in ("tasks.jsonl", "test.sh", "./.env\n"))
    assert not any(b"MARK-0123" in path.read_bytes() for path in Path(".conjure").rglob(".env"))


def test_a_command_is_confined(server, tmp_path):
    write_arm("a", server)
    write_tasks({"task": "Go.", "command": f"echo x > {Path.cwd()}/leak; cat {Path.cwd()}/count.txt"})
    assert passed(report("benchmark", "tasks.jsonl", "a.yaml")) == {"a": 0} and not Path("leak").exists()


@pytest.mark.slow
def test_a_trial_has_the_repository_and_the_project_s_environment(server):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", ".venv"], check=True)
    Path(".gitignore").write_text(".venv\n")
    git = "git -c user.name=t -c user.email=t@example.com"
    subprocess.run(f"git init -q && git add . && {git} commit -qm first", shell=True, check=True)
    server.respond = shell(a=f"echo two > count.txt && {git} commit -qam second && .venv/bin/python -V")
    write_tasks(
        {"task": "Go.", "expect": "Python", "command": "git log | grep second && .venv/bin/python -V"}
    )
    outcome = report("benchmark", "tasks.jsonl", "a.yaml")
    assert passed(outcome) == {"a": 1}, outcome["runs"]
    assert b"second" not in subprocess.check_output(["git", "log", "--all"])
    assert not list(Path(".conjure").rglob("pyvenv.cfg"))


@pytest.mark.slow
def test_a_task_brings_its_own_folder_to_every_kind_of_arm(server, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("case").mkdir()
    Path("case/count.txt").write_text("seven")
    Path("script.py").write_text('return await tool("Read", path="count.txt")')
    body = "    return (ctx.workspace / 'count.txt').read_text()"
    Path("reading.py").write_text(
        f"from conjure import durable\n@durable\nasync def read(ctx, task):\n{body}"
    )
    server.respond = shell(a="cat count.txt")
    write_tasks({"task": "Read.", "folder": "case", "equals": "seven", "command": "grep seven count.txt"})
    outcome = report("benchmark", "tasks.jsonl", "a.yaml", "script.py", "reading:read")
    assert passed(outcome) == {"a": 1, "script": 1, "read": 1}
    reader = sessions(outcome) / outcome["runs"][1]["session"]
    assert (reader / "workspaces/root").is_symlink()  # it only read, so it keeps no copy
    conjure("export", reader, "-o", "exported")
    last = json.loads(conjure("log", reader, "--json").stdout.splitlines()[-1])["seq"]
    conjure("fork", reader, "--at", last, "--session", "forked")
    assert next(Path().rglob("forked/workspaces/root/count.txt")).read_text() == "seven"


@pytest.mark.slow
def test_trials_on_different_files_are_never_mixed(server):
    reading = shell(a="cat count.txt")
    write_tasks(*({"task": f"Read {n}.", "equals": "one"} for n in range(2)))
    server.respond = lambda r: http_error(401, "Bad key.") if len(server.requests) > 2 else reading(r)
    stopped = report("benchmark", "tasks.jsonl", "a.yaml", code=1)
    server.respond = reading
    Path("count.txt").write_text("edited")
    anew = conjure("benchmark", "tasks.jsonl", "a.yaml")
    assert "0/2" in anew.stdout and f"--session {stopped['benchmark']}" in anew.stderr
    named = conjure("benchmark", "tasks.jsonl", "a.yaml", "--session", stopped["benchmark"])
    assert "2/2" in named.stdout and "as they were at first" in named.stderr


@pytest.mark.slow
def test_saved_output_gives_no_answer_away_and_does_not_stop_a_resume(server):
    searching = shell(a="grep -rl SECRET . || echo nothing")
    server.respond = lambda r: http_error(401, "Bad key.") if len(server.requests) > 2 else searching(r)
    write_tasks(*({"task": f"Guess {n}.", "equals": "SECRET"} for n in range(2)))
    Path("out.json").touch()
    first = conjure("benchmark", "tasks.jsonl", "a.yaml", "--json", code=1)
    Path("out.json").write_text(first.stdout)
    Path("log.txt").write_text(first.stderr)
    server.respond = searching
    assert "SECRET" in first.stdout and "SECRET" in first.stderr
    again, anew = (report("benchmark", "tasks.jsonl", "a.yaml") for _ in range(2))
    assert again["benchmark"] == json.loads(first.stdout)["benchmark"] != anew["benchmark"]
    assert [run["result"].strip() for run in anew["runs"]] == ["nothing"] * 2


@pytest.mark.slow
def test_tests_are_hidden_also_when_their_task_comes_later(server):
    Path("later").mkdir()
    Path("later/test.sh").touch()
    server.respond = shell(a="ls")
    write_tasks({"task": "First.", "expect": "later"})
    assert passed(report("benchmark", "tasks.jsonl", "a.yaml", "--session", "b")) == {"a": 1}
    write_tasks({"task": "Second.", "command": "! grep later", "tests": "later"})
    assert passed(report("benchmark", "tasks.jsonl", "a.yaml", "--session", "b")) == {"a": 1}
    write_tasks({"task": "Third.", "command": "true", "tests": "later", "folder": "later"})
    assert "cannot be `tests`" in conjure("benchmark", "tasks.jsonl", "a.yaml", code=2).stderr
