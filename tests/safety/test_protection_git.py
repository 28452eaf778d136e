"""Ordinary git work around protected files is done whole or refused whole, and commits nothing false."""

# ruff: noqa: F811

import os
import time

import pytest

from tests.safety.protected import CANARY, IDENTITY, output_of, project  # noqa: F401 (a fixture)
from tests.tools.watch import until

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


@pytest.mark.parametrize("name", PROTECTED)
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


def test_a_git_that_is_killed_leaves_no_lock(project, box):
    project.plant({".git/hooks/pre-commit": "#!/bin/sh\ntouch started; sleep 100\n", "a.py": "changed"})
    (project.root / ".git/hooks/pre-commit").chmod(0o755)
    running = box.start("Bash", command=f"{GIT} commit -am slow")
    until(lambda: project.exists("started"))
    assert skipped(project) and project.exists(".git/index.lock")
    running.cancel()
    until(lambda: not project.exists(".git/index.lock") and not skipped(project))


def test_the_bits_are_cleared_after_the_death_of_conjure_but_the_user_s_own_stay(project, box):
    project.git("update-index --skip-worktree conjure.yaml")
    process = project.in_another_process("git status; touch started; sleep 100")
    until(lambda: project.exists("started"))
    assert len(skipped(project)) == len(PROTECTED)
    process.kill()
    process.communicate()
    until(lambda: skipped(project) == ["S conjure.yaml"])
    project.git("update-index --no-skip-worktree conjure.yaml")


def test_a_link_that_loops_stops_no_command(project, box):
    box.start("Bash", command="ln -s .env svc/.env").result(100)
    box.ok("Bash", command="rm svc/.env")


def test_a_config_that_was_moved_aside_and_an_editor_s_backup_stay_hidden(project, box):
    project.plant(dict.fromkeys((".git/config.blocked", ".env~", "#.env#", ".env-prod"), CANARY))
    assert CANARY not in output_of(box, "grep -r . .") + box.ok("Grep", pattern="canary", glob="{*,.git/*}")
