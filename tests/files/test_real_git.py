"""Git in the shell and in a copy, with submodules, Git LFS, git-crypt and the user's own settings."""

import os
import subprocess
from pathlib import Path

import pytest

from conjure.interpreters.tools.bubblewrap import probe
from tests.files.support import bash, isolated, merge, put
from tests.real import program, unavailable
from tests.tools.sessions import do

pytestmark = pytest.mark.real


@pytest.fixture
def sh(team, project):
    """Runs the user's own commands in a new repository."""
    probe(os.defpath) or unavailable("A working bubblewrap")

    def run(script):
        done = subprocess.run(["bash", "-ec", script], cwd=project.work, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        return done.stdout

    run("git config --global user.name A; git config --global user.email a@example.org; git init -qb main")
    return run


def test_a_submodule_has_its_own_history_in_a_copy(team, sh):
    sh("git init -q ../lib; cd ../lib; echo 1 > l; git add l; git commit -qm library")
    sh("git -c protocol.file.allow=always submodule -q add $PWD/../lib vendor/lib; git commit -qm project")
    rt = team()
    do(rt, isolated())
    inner = "cd vendor/lib; echo 2 > l; git commit -qam own; git log --format=%s"
    said = do(rt, bash("git status --short"), bash(inner), bash("git log --format=%s"), to="root/1")
    assert said == ["[No output.]", "own\nlibrary\n", "project\n"]
    do(rt, merge("root/1"))
    assert sh("cd vendor/lib; cat l; git log --format=%s") == "2\nlibrary\n"


@pytest.mark.parametrize("agent", ["root", "root/1"])
@pytest.mark.parametrize(
    ("name", "set_up", "stored"),
    [("lfs", "git lfs install", "version https"), ("git-crypt", "git-crypt init", "GITCRYPT")],
)
def test_a_filter_works_as_it_does_for_the_user(team, project, sh, agent, name, set_up, stored):
    program(name if name.startswith("git") else f"git-{name}")
    sh(f"{set_up}; echo '*.dat filter={name}' > .gitattributes")
    sh("echo one > a.dat; git add -A; git commit -qm 1")
    sh("git checkout -qb other; echo two > a.dat; git commit -qam 2; git checkout -q main")
    rt = team()
    do(rt, isolated())
    script = "git status --short; git checkout -q other -- .; echo new > b.dat; git add b.dat"
    [said] = do(rt, bash(f"{script}; git cat-file blob :b.dat | grep -ao '{stored}'"), to=agent)
    assert said == f"{stored}\n"
    do(rt, merge("root/1"))
    assert sh("cat a.dat b.dat") == "two\nnew\n"


def test_a_commit_keeps_to_the_user_s_ignore_file_and_line_endings(team, project, sh):
    put(Path.home(), {".config/git/ignore": "*.private"})
    put(project.work, {"a": "1\r\n", "b": "1\r\n", "notes.private": "mine"})
    sh("git config --global core.autocrlf true; git add -A; git commit -qm 1")
    do(team(), bash("touch b; printf '2\\r\\n' > a; git add -A; git commit -qm 2"))
    assert sh("git show --format= --name-only; git cat-file blob HEAD:a | od -An -c").split() == [
        "a",
        "2",
        "\\n",
    ]


def test_an_ignore_file_that_an_agent_could_replace_is_not_followed(team, project, sh):
    put(Path.home(), {"secret": "not for agents", ".config/git/ignore": project.work / "ignore"})
    put(project.work, {"ignore": Path.home() / "secret"})
    assert do(team(), bash("grep -rs 'not for agents' /run/conjure; echo looked")) == ["looked\n"]
