"""Folders to work on, and real git and diff to judge by."""

import os
import shutil
import stat
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from conjure.interpreters.tools import bubblewrap
from tests.tools.sessions import WAIT, order

PERMISSIONS = dict.fromkeys(("Write", "Edit", "Bash"), "allow")
LINES = "".join(f"line {number}\n" for number in range(1, 21))
WAITING = "touch began; until [ -e go ]; do sleep 0.01; done; rm began go"
GIT_ENV = {"PATH": os.defpath, "GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull} | {
    f"GIT_{who}_{what}": "a@example.org" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")
}


def git(folder, *words, data=None, check=True):
    done = subprocess.run(["git", *words], cwd=folder, input=data, env=GIT_ENV, capture_output=True)
    assert not (check and done.returncode), done.stderr
    return os.fsdecode(done.stdout)


def commit(folder, *forced):
    git(folder, "init", "-q", "-b", "main")
    git(folder, "add", "-A")
    git(folder, "add", "-f", "--", *forced)
    git(folder, "commit", "-q", "--allow-empty", "-m", "A commit")


def put(folder, files):
    """None removes. A name that ends in a slash is a folder's, and a Path is what a link says."""
    for name, content in files.items():
        path = Path(folder, name)
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.is_symlink() or (path.exists() and not isinstance(content, str | bytes)):
            path.unlink()
        if content is None:
            continue
        (path if name.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            path.symlink_to(content)
        elif not name.endswith("/"):
            path.write_bytes(content.encode() if isinstance(content, str) else content)


def held(folder, without=(".git",)):
    """Every name, with its mode and bytes."""
    found = {}
    for path in Path(folder).rglob("*"):
        if not set(path.relative_to(folder).parts) & set(without):
            mode = path.lstat().st_mode
            data = (
                os.readlink(path) if path.is_symlink() else path.read_bytes() if stat.S_ISREG(mode) else None
            )
            found[str(path.relative_to(folder))] = mode, data
    return found


def changed(*numbers, to="changed"):
    return "".join(f"{to if n in numbers else 'line'} {n}\n" for n in range(1, 21))


def until(condition):
    deadline = time.monotonic() + WAIT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def saving_meanwhile(folder, edits):
    """The user makes these edits while a command of the block is `WAITING`."""

    def save():
        until(Path(folder, "began").exists)
        put(folder, edits | {"go": ""})

    with ThreadPoolExecutor() as pool:
        saved = pool.submit(save)
        yield
        saved.result()


@pytest.fixture
def watchable():
    found = bubblewrap.probe(os.defpath)
    if not (found and bubblewrap.can_be_watched(found)):
        assert not os.environ.get("CI")
        pytest.skip("commands cannot be watched here")


def bash(command, **more):
    return "Bash", {"command": command, **more}


def isolated(**more):
    return "Spawn", {"role_prompt": "helper", "workspace": "isolated", **more}


def call(address, *steps):
    return "Call", {"to": address, "body": order(*steps)}


def merge(address, **sides):
    return "Merge", {"address": address, **sides}


def recorded(rt, copy="@user"):
    events = (event for event in rt.events() if event.wire == "files_recorded" and event.copy == copy)
    return [(event.cause, event.calls, event.paths) for event in events]


@pytest.fixture
def team(project, monkeypatch):
    """Starts a session in `project.work`, whose shell is confined if it can be."""
    monkeypatch.setenv("PATH", os.defpath)

    def start(root=(), **sections):
        root = {"permissions": PERMISSIONS, **dict(root)}
        return project.start(
            root, runtime={"unconfined_shell": True, **sections.pop("runtime", {})}, **sections
        )

    return start
