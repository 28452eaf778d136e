"""Ordinary git work around protected files is done whole or refused whole, and commits nothing false."""

# ruff: noqa: F811

import os
import time

import pytest

from tests.safety.protected import CANARY, IDENTITY, git_files, output_of, project  # noqa: F401 (a fixture)
from tests.tools.watch import Witness, until

pytestmark = pytest.mark.real
GIT = f"git {IDENTITY}"
PROTECTED = ("svc/.env.test", ".vscode/settings.json", "conjure.yaml")


@pytest.fixture
def box(project):
    project.plant(dict.fromkeys((*PROTECTED, "a.py", "svc/main.py"), "first\n"))
    project.commit()
    yield project.confined()
    assert not skipped(project)


def skipped(project):
    return [line for line in project.git("ls-files -t").splitlines() if line.startswith("S")]


def branch_with(project, files):
    project.git("checkout -qb other")
    project.plant(files)
    for words in ("add -A", "commit -qm other", "checkout -q -"):
        project.git(words)


def committed(project, box, folder="."):
    box.ok("Bash", command=f"cd {folder}; echo more >> a.py; git add -A && {GIT} commit -qam next")
    return project.git(f"-C {folder} show --name-only --format=").split()


@pytest.mark.parametrize("name", [*PROTECTED, ".vscode/new.json"])
@pytest.mark.parametrize("step", ["checkout", "merge", "rebase", "reset --hard"])
def test_a_step_that_would_change_one_is_refused_before_it_begins(project, box, name, step):
    branch_with(project, dict.fromkeys((name, "a.py", "new.py"), "second\n"))
    head = project.git("rev-parse HEAD")
    assert "sandbox.unprotect" in box.error("Bash", command=f"{GIT} {step} other")
    assert (project.git("rev-parse HEAD"), project.git("status --short")) == (head, "")


def test_the_user_s_edits_outlast_a_stash_and_a_filter_of_the_repository_s_own(project, box):
    project.plant({".git/info/attributes": "* filter=other\n", ".idea/x": "", "notes": ""})
    project.plant(dict.fromkeys((*PROTECTED, "a.py"), "edited\n"))
    box.ok("Bash", command=f"{GIT} stash -u && {GIT} stash pop && git rm -rq --cached .")
    assert committed(project, box) == ["a.py", "notes"]
    assert {project.read(name) for name in PROTECTED} == {"edited\n"}


def test_a_file_of_the_same_size_and_time_is_still_seen_to_change(project, box):
    project.plant({"x": "1", "y": "2"})
    for name in "xy":
        os.utime(project.root / name, (int(time.time()) - 100,) * 2)
    project.commit()
    box.ok("Bash", command=f"mv y x; git add -A; {GIT} commit -qm moved")
    assert project.git("show HEAD:x") == "2"


def test_what_was_moved_aside_is_not_committed_as_renamed(project, box):
    assert "conjure.yaml.blocked" in box.error("Bash", command="git worktree add -q wt")
    assert committed(project, box, "wt") == ["a.py"]


def test_a_copy_of_a_stand_in_is_neither_kept_nor_committed(project, box):
    assert "was not copied" in box.error("Bash", command=f"cp -r svc b; git add -A; {GIT} commit -qm copy")
    assert project.git("show --name-only --format=") == "b/main.py\n" and not project.exists("b/.env.test")


def hook(project, name, script):
    project.plant({f".git/hooks/{name}": f"#!/bin/sh\n{script}\n", "a.py": "changed"})
    (project.root / ".git/hooks" / name).chmod(0o755)


def test_a_git_that_is_killed_leaves_no_lock(project, box):
    hook(project, "pre-commit", "touch started; sleep 100")
    before, witness = git_files(project.root), Witness(project.root / "pipe")
    running = box.start("Bash", command=f"exec 3>pipe; {GIT} commit -am slow")
    until(lambda: project.exists("started"))
    running.cancel()
    until(witness.all_gone)
    assert not project.exists(".git/index.lock") and git_files(project.root)["index"] == before["index"]


def test_a_kill_after_the_commit_leaves_the_index_level_with_it(project, box):
    hook(project, "post-commit", "sleep 100")
    running = box.start("Bash", command=f"{GIT} commit -am slow")
    until(lambda: project.git("log -1 --format=%s") == "slow\n" and not project.git("diff --cached"))
    running.cancel()


def test_a_command_that_only_reads_changes_nothing_in_git_s_folder_even_while_it_runs(project, box):
    project.git("update-index --skip-worktree conjure.yaml")
    project.plant({"a.py": "changed", "svc/main.py": "first\n"})
    before = git_files(project.root)
    process = project.in_another_process("git status; git diff; git log; touch started; sleep 100")
    until(lambda: project.exists("started"))
    assert git_files(project.root) == before
    process.kill()
    process.communicate()
    assert committed(project, box) == ["a.py", "started"] and skipped(project) == ["S conjure.yaml"]
    project.git("update-index --no-skip-worktree conjure.yaml")


def test_what_the_user_stages_during_the_agent_s_commit_stays_staged(project, box):
    hook(project, "pre-commit", "touch started; while ! test -e go; do sleep 0.05; done")
    running = box.start("Bash", command=f"rm svc/main.py; {GIT} commit -am slow")
    until(lambda: project.exists("started"))
    project.plant({"mine": "x"})
    project.git("add mine")
    project.plant({"go": ""})
    assert not running.result(100).is_error
    assert project.git("show --name-only --format=").split() == ["a.py", "svc/main.py"]
    assert project.git("status --short -uno") == "A  mine\n"


def test_git_waits_for_the_user_s_lock_and_leaves_it(project, box):
    project.plant({".git/index.lock": "", "a.py": "changed"})
    assert "index.lock" in box.error("Bash", command=f"{GIT} commit -am blocked")
    assert project.git("log --format=%s") == "start\n" and project.exists(".git/index.lock")


def test_git_that_a_script_runs_is_refused_too(project, box):
    branch_with(project, dict.fromkeys(("svc/.env.test", "a.py"), "second\n"))
    project.plant({"switch": "git checkout other"})
    box.error("Bash", command="sh switch")
    assert project.git("status --short") == "?? switch\n" and project.read("a.py") == "first\n"


def test_a_conflict_can_be_resolved_and_another_repository_keeps_its_own_index(project, box):
    branch_with(project, {"a.py": "second\n"})
    assert committed(project, box) == ["a.py"]
    assert "UU a.py" in box.error("Bash", command=f"{GIT} merge other; git status --short; false")
    assert project.git("status --short") == "UU a.py\n"
    elsewhere = "cd /tmp && git init -q t && cd t && touch x && git add x"
    box.ok("Bash", command=f"echo both > a.py; {GIT} commit -qam merged")
    box.ok("Bash", command=f"echo last > a.py; {GIT} commit -qam last && {GIT} rebase -x '{elsewhere}' HEAD~")
    assert project.git("status --short") == "" and "x" not in project.git("ls-files").split()


def test_a_link_that_loops_stops_no_command(project, box):
    box.start("Bash", command="ln -s .env svc/.env").result(100)
    box.ok("Bash", command="rm svc/.env")


def test_a_config_that_was_moved_aside_and_an_editor_s_backup_stay_hidden(project, box):
    project.plant(dict.fromkeys((".git/config.blocked", ".env~", "#.env#", ".env-prod"), CANARY))
    assert CANARY not in output_of(box, "grep -r . .") + box.ok("Grep", pattern="canary", glob="{*,.git/*}")
