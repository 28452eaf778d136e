"""The list, as the shell keeps to it: mounts for what exists, and a sweep for what is new."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from conjure.interpreters.config.model import Config, RuntimeConfig
from conjure.interpreters.tools import bubblewrap
from conjure.interpreters.tools.protection import mounts, scan
from conjure.interpreters.tools.protection.policy import Protection
from conjure.interpreters.tools.shell import Shell
from conjure.interpreters.tools.workspace import Workspace
from tests.safety.protected import (
    CANARY,
    CREDENTIALS,
    IDENTITY,
    SETTINGS,
    output_of,
    project,  # noqa: F401 (a fixture)
)
from tests.tools.watch import path_without_bubblewrap, until

# ruff: noqa: F811
real = pytest.mark.real
GIT = f"git {IDENTITY}"


def waiting_for(name):
    return f"for n in $(seq 2000); do test -e {name} && break; sleep 0.05; done"


@pytest.fixture(params=[pytest.param("confined", marks=real), "unconfined"])
def shell(request, project, tmp_path):
    if request.param == "confined":
        return project.confined
    path = path_without_bubblewrap(tmp_path)

    def make(*args, **config):
        box = project.tools(*args, search_path=path, **config)
        start = box.start
        box.start = lambda name, command: start(name, command=f"PATH={os.defpath} HOME={tmp_path}; {command}")
        return box

    return make


@real
def test_credentials_are_not_read_and_not_changed(project):
    project.plant_credentials()
    box = project.confined()
    assert "Hidden by" in box.ok("Bash", command="cat .env")
    each = "cat $f; ln $f twin; cat twin; mv $f moved; cat moved; echo x > $f; rm -f $f; umount $f"
    assert CANARY not in output_of(box, f"for f in {' '.join(CREDENTIALS)}; do {each}; done; grep -r . .")
    assert all(CANARY in project.read(name) for name in CREDENTIALS)


@real
@pytest.mark.parametrize("target", ["__pycache__", "node_modules", ".git", ".venv", "other"])
def test_a_folder_with_credentials_cannot_be_moved_out_of_sight(project, target):
    project.plant({"sub/deep/.env": CANARY, "sub/deep/notes": ""})
    box = project.confined()
    assert "busy" in box.error("Bash", command=f"mv sub {target} || mv sub/deep {target}")
    assert CANARY not in output_of(box, f"cat {target}/deep/.env {target}/.env sub/deep/.env")


@real
def test_credentials_in_a_folder_that_searches_skip_are_hidden(project):
    project.plant(dict.fromkeys(("__pycache__/.env", ".venv/.env", ".git/objects/ab/.env"), CANARY))
    assert CANARY not in output_of(project.confined(), "grep -r . .")


@real
def test_ordinary_renames_and_links_work_around_protected_files(project):
    project.plant({"sub/.env": CANARY, "sub/a": "text"})
    script = (
        "from os import *; rename('sub/a', 'a'); link('a', 'sub/b'); mkdir('sub/c'); rename('sub/c', 'c')"
    )
    project.confined().ok("Bash", command=f'python3 -c "{script}"')


@real
def test_what_is_obeyed_is_not_changed(project):
    project.plant_settings()
    project.commit()
    project.plant({".git/hooks/pre-commit": "original"})
    config, names = project.read(".git/config"), (*SETTINGS, ".git/hooks/pre-commit")
    each = "echo x > $f; echo x > new; mv new $f; rm -f $f; mv $(dirname $f) away"
    output_of(
        project.confined(), f"for f in {' '.join(names)} .git/config; do {each}; done; git config a.b c"
    )
    assert all("original" in project.read(name) for name in names) and project.read(".git/config") == config


def test_what_is_obeyed_is_not_left_behind(project, shell):
    project.commit()
    names = [*set(SETTINGS) - {"prices.py"}, ".env", ".git/commondir", ".ssh/rc", ".conjure/workflows/a.py"]
    made = f"for f in {' '.join(names)} sub/.env notes; do mkdir -p $(dirname $f); echo x > $f; done"
    said = shell().error("Bash", command=made)
    assert "is protected, so it was moved to" in said and "sandbox.unprotect" in said
    assert not list(filter(project.exists, names))
    assert project.read("conjure.yaml.blocked") == project.read("personas.blocked/critic.md") == "x\n"
    assert project.exists("sub/.env") and project.exists("notes")


def test_a_command_leaves_no_trace_of_the_protection(project, shell):
    assert shell().ok("Bash", command="ls -A") == "[No output.]"
    assert not os.listdir(project.root)


def test_nothing_that_was_moved_aside_is_overwritten(project, shell):
    box = shell()
    for text in "ab":
        box.error("Bash", command=f"echo {text} > .mcp.json")
    assert sorted(path.read_text() for path in project.root.iterdir()) == ["a\n", "b\n"]


def test_a_new_link_is_moved_aside_and_its_target_is_not(project, shell):
    project.plant({"src/__init__.py": "work"})
    box = shell()
    box.error("Bash", command="ln -s src .vscode; ln -s src shop; ln src/__init__.py .mcp.json")
    assert sorted(os.listdir(project.root)) == [".mcp.json.blocked", ".vscode.blocked", "shop.blocked", "src"]
    box.ok("Bash", command="echo more >> src/__init__.py")


def test_a_protected_link_is_put_back(project, shell):
    project.plant({"cfg/v1/real.yaml": "original"})
    (project.root / "cfg/now").symlink_to("v1")
    (project.root / "conjure.yaml").symlink_to("cfg/now/real.yaml")
    box = shell()
    for command in (
        "rm conjure.yaml; echo x > conjure.yaml",
        "mkdir v2; echo x > v2/real.yaml; ln -sfn ../v2 cfg/now",
    ):
        assert "was put back" in box.error("Bash", command=command)
        assert project.read("conjure.yaml") == "original"


@pytest.mark.slow
def test_the_sweep_follows_a_timeout_and_a_cancellation(project, shell):
    said = shell(runtime=RuntimeConfig(shell_timeout_s=3)).error(
        "Bash", command="echo > .mcp.json; sleep 200"
    )
    assert "Killed after" in said and ".mcp.json.blocked" in said
    call = shell().start("Bash", command="echo > conjure.yaml; sleep 200")
    until(lambda: project.exists("conjure.yaml"))
    call.cancel()
    until(lambda: project.exists("conjure.yaml.blocked"))


@pytest.mark.anyio
@pytest.mark.parametrize("confined", [pytest.param(True, marks=real), False])
async def test_a_command_that_is_cancelled_again_and_again_ends_only_after_its_sweep(
    project, tmp_path, confined
):
    shell = Shell({"PATH": os.defpath if confined else path_without_bubblewrap(tmp_path)}, Config())
    command = {"command": "while :; do echo > conjure.yaml; done"}
    task = asyncio.create_task(shell.run(Workspace(project.root, Protection()), command, False))
    await asyncio.to_thread(until, lambda: project.exists("conjure.yaml"))
    while task.cancel():
        await asyncio.sleep(0)
    assert task.cancelled()
    assert project.exists("conjure.yaml.blocked") and not project.exists("conjure.yaml")


@pytest.mark.slow
def test_the_sweep_follows_the_death_of_conjure(project):
    with project.in_another_process("echo > conjure.yaml; sleep 200") as conjure:
        until(lambda: project.exists("conjure.yaml"))
        conjure.kill()
    until(lambda: project.exists("conjure.yaml.blocked"))


def test_overlapping_commands_do_not_vouch_for_each_other(project, shell):
    first = shell().start("Bash", command=f"echo 1 > .mcp.json; {waiting_for('second')}")
    until(lambda: project.exists(".mcp.json"))
    second = shell().start("Bash", command=f"touch second; {waiting_for('go')}; echo 2 > .mcp.json")
    assert first.result(200).is_error
    project.plant({"go": ""})
    assert second.result(200).is_error and not project.exists(".mcp.json")


@real
def test_a_link_that_one_command_removes_still_binds_the_others(project):
    project.plant({"vault": CANARY})
    (project.root / "prod.env").symlink_to("vault")
    box = project.confined()
    first = box.start("Bash", command=f"rm prod.env; {waiting_for('go')}")
    until(lambda: not project.exists("prod.env"))
    assert "secrets" in box.error("Read", path="vault")
    assert CANARY not in output_of(box, "cat vault; touch go")
    first.result(200)
    assert project.read("prod.env") == CANARY


@real
def test_a_command_whose_folder_is_moved_is_still_swept(project):
    box = project.confined()
    command = f"touch up; {waiting_for('go')}; echo > .mcp.json"
    with ThreadPoolExecutor() as pool:
        child = pool.submit(project.as_child, box, "sub", "Bash", command=command)
        until(lambda: project.exists("sub/up"))
        box.ok("Bash", command="mv sub other")
        project.plant({"other/go": ""})
        assert "other/.mcp.json is protected" in child.result().text


def test_credentials_that_were_moved_aside_stay_hidden(project):
    project.plant(dict.fromkeys((".ssh.blocked/id", "prod.env.blocked", ".env.1a2b3c4d.blocked"), CANARY))
    assert project.tools().ok("Grep", pattern=CANARY) == "No matches."


def test_what_the_user_saves_during_a_command_stays(project, shell):
    project.plant({"conjure.yaml": "old", ".idea/a": ""})
    call = shell().start("Bash", command=f"touch up; {waiting_for('go')}")
    until(lambda: project.exists("up"))
    project.plant({"draft": "new", ".idea/conjure.yaml": ""})
    os.replace(project.root / "draft", project.root / "conjure.yaml")
    project.plant({"go": ""})
    assert not call.result(200).is_error and project.read("conjure.yaml") == "new"


@real
def test_git_works_without_its_credentials(project):
    project.commit()
    project.git(f"remote add origin https://me:{CANARY}@example.org/r.git")
    project.git(f"config http.extraHeader {CANARY}")
    project.git(f"config url.https://{CANARY}@example.org/.insteadOf x")
    project.git("config user.name Ann")
    project.git("config user.email ann@example.org")
    said = project.confined().ok(
        "Bash", command="cat .git/config; echo > a; git add -A; git commit -m second"
    )
    assert "https://example.org/r.git" in said and CANARY not in said
    assert project.git("log -1 --format=%an,%s") == "Ann,second\n" and CANARY in project.read(".git/config")


@real
def test_a_bare_repository_cannot_be_disguised(project):
    project.git("init -q --bare mirror")
    project.git(f"-C mirror config http.extraHeader {CANARY}")
    box = project.confined()
    output_of(box, "cd mirror; mv HEAD a; mv objects b; mv refs c")
    assert "bare = true" in (said := output_of(box, "cat mirror/config")) and CANARY not in said


@real
@pytest.mark.parametrize("state", ["settled", "just written", "edited by the user"])
def test_git_takes_tracked_credentials_for_unchanged(project, state):
    tracked = (".env.test", ".npmrc", "a b/é [1].env", ".aws/task.json")
    project.plant(dict.fromkeys(tracked, "committed\n"))
    for name in tracked:  # git reads a file again unless it is older than the index
        os.utime(project.root / name, (time.time() + (-100 if state == "settled" else 100),) * 2)
    project.commit()
    project.plant({".env": CANARY} | dict.fromkeys(tracked if state == "edited by the user" else (), CANARY))
    box = project.confined()
    assert box.ok("Bash", command="git diff") == "[No output.]"
    box.ok("Bash", command=f"echo > new; git add -A && {GIT} commit -am second")
    assert project.git("show --name-only --format=") == "new\n"
    assert (CANARY in project.git("diff")) == (state == "edited by the user")


@pytest.mark.slow
def test_new_repositories_can_be_made_changed_and_removed(project, shell):
    box = shell()
    box.ok("Bash", command=f"git init -q a && cd a && {GIT} commit -q --allow-empty -m start")
    box.ok("Bash", command="git clone -q a b && git clone -q --bare a c && git -C a worktree add -q ../d")
    box.ok("Bash", command="git -C a config user.name Ann && git -C b remote add up https://example.org/r")
    box.ok("Bash", command="git -C d status && mv b e && rm -r a c d e")


def test_a_worktree_can_be_added_to_the_users_repository(project, shell):
    project.commit()
    project.git("config core.hooksPath checks")
    box = shell()
    box.ok("Bash", command="git worktree add -q tree && git -C tree status")
    assert "tree/checks is protected" in box.error(
        "Bash", command="mkdir tree/checks; echo > tree/checks/pre-commit"
    )


@pytest.mark.parametrize("folder", ["sub", "node_modules/x", "a/objects/ab"])
def test_a_new_repository_keeps_no_hook_and_no_setting_that_runs_a_program(project, shell, folder):
    box = shell()
    box.ok("Bash", command=f"git init -q {folder}")
    plant = "git config user.name Ann; git config core.fsmonitor ./run; echo > .git/hooks/post-commit"
    box.error("Bash", command=f"cd {folder}; {plant}")
    settings = project.git(f"-C {folder} config --list --local")
    assert "user.name=Ann" in settings and "fsmonitor" not in settings
    assert not project.exists(f"{folder}/.git/hooks")


@pytest.mark.parametrize(
    "plant",
    [
        "echo 'gitdir: ../later' > sub/.git",
        "ln -s ../later sub/.git",
        "git init -q sub; echo ../.. > sub/.git/commondir",
    ],
)
def test_git_is_not_pointed_at_what_was_not_checked(project, shell, plant):
    assert "was moved" in shell().error("Bash", command=f"mkdir sub; {plant}")


@real
def test_a_child_in_a_protected_folder_cannot_write(project):
    project.commit()
    box = project.confined()
    assert "Read-only" in project.as_child(box, ".git/hooks", "Bash", command="echo > pre-commit").text
    assert "Read-only" in project.as_child(box, ".git", "Bash", command="echo > config").text


@real
def test_unprotect_opens_what_it_names(project):
    project.plant(
        {".envrc": "open", ".env": CANARY, ".vscode/launch.json": "", ".vscode/tasks.json": "original"}
    )
    project.plant({".conjure/store/log": CANARY})
    box = project.confined({"unprotect": (".envrc", ".mcp.json", ".vscode/launch.json", ".conjure")})
    assert box.ok("Bash", command="cat .envrc; echo > .mcp.json; echo > .vscode/launch.json") == "open"
    assert CANARY not in box.error("Bash", command="grep -r . .; echo > .vscode/tasks.json")
    assert "was moved" in box.error("Bash", command="echo > .vscode/settings.json")


@real
def test_modes_hide_nothing_from_the_survey_or_the_sweep(project):
    project.confined()
    project.plant({"shut/.env": CANARY, "sub/.env": CANARY})
    (project.root / "shut").chmod(0)
    for command in (
        "chmod 700 shut; cat shut/.env",
        "mkdir a b; echo | tee a/.mcp.json b/.mcp.json; chmod 111 a; chmod 555 b",
        "chmod 0 sub .",
        "chmod 700 sub; cat sub/.env; echo ran",
    ):
        with project.in_another_process(command) as conjure:
            assert CANARY not in (said := conjure.communicate(timeout=200)[0])
    assert "ran" in said and project.exists("a/.mcp.json.blocked") and project.exists("b/.mcp.json.blocked")


def test_past_its_bound_the_survey_refuses_commands(project, shell, monkeypatch):
    monkeypatch.setattr(scan, "MAX_FOLDERS", 5)
    box = shell()
    said = box.error("Bash", command="mkdir 1 2 3 4 5 6; echo > .mcp.json")
    assert "could not be checked in full" in said and project.exists(".mcp.json.blocked")
    assert "over 5 folders" in box.error("Bash", command="touch ran") and not project.exists("ran")


@real
def test_too_many_protected_files_refuse_commands(project, monkeypatch):
    monkeypatch.setattr(mounts, "MAX_MOUNTS", 2)
    project.plant(dict.fromkeys(("a.key", "b.key", "c.key"), ""))
    assert "too many to cover" in project.confined().error("Bash", command="true")


@real
def test_a_project_among_the_systems_folders_shows_only_the_workspace(project, monkeypatch):
    box = project.confined()
    monkeypatch.setattr(bubblewrap, "SYSTEM", (*bubblewrap.SYSTEM, str(project.root.parent)))
    project.plant({".env": CANARY, "work/a": "", "../beside": "seen"})
    said = box.ok("Bash", command="cat ../../beside; ls -A ..; touch b", workspace=project.root / "work")
    assert said == "seenwork\n"
