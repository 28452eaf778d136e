"""The `coder` template on a real library in its own virtualenv, all through the command line."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from conjure import Runtime
from conjure.interpreters.tools.bubblewrap import probe
from conjure.testing.server import ModelServer
from tests.files.support import bash, commit, git, held, merge, until
from tests.real import python_packages, unavailable
from tests.safety.project import edit, write
from tests.tools.sessions import obey, order, results

pytestmark = pytest.mark.real

PATH = os.pathsep.join([os.defpath, os.path.dirname(shutil.which("bwrap") or "/bin/")])
KEY = "dummy-key-for-the-loopback-server"
NEEDED = ("pytest==8.1.1", "freezegun==1.4.0", "flit_core==3.9.0")
ENCODING, ERRORS = "src/itsdangerous/encoding.py", "src/itsdangerous/exc.py"
LINE = "from .exc import BadData\n"
UNCOMMITTED = "\nUNCOMMITTED = True\n"
TESTS, PASSED = bash("pytest -q"), "297 passed"


class Library:
    """As its developer has it: a repository with an edit under way, and an editable install."""

    def __init__(self, folder, packages, server):
        self.server = server
        subprocess.run(
            ["tar", "xzof", packages / "itsdangerous-2.2.0.tar.gz"],
            cwd=folder,
            env={"PATH": PATH},
            check=True,
        )
        self.root = root = folder / "itsdangerous-2.2.0"
        (root / ".gitignore").write_text(".venv/\n__pycache__/\n")
        commit(root)
        (root / ERRORS).write_text((root / ERRORS).read_text() + UNCOMMITTED)
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", root / ".venv"], check=True)
        pip = [sys.executable, "-m", "pip", "--isolated", "--python", root / ".venv/bin/python", "install"]
        offline = ["--no-index", "--disable-pip-version-check", "--find-links", packages]
        subprocess.run([*pip, "-q", *offline, *NEEDED, "-e", root], check=True)
        probe(PATH) or unavailable("A working bubblewrap")
        self.env = {
            "PATH": PATH,
            "HOME": os.environ["HOME"],
            "ANTHROPIC_API_KEY": KEY,
            "ANTHROPIC_BASE_URL": server.url,
        }
        self.conjure("init", "--template", "coder")
        self.files, self.repository = self.held(), self.held_by_git()

    def conjure(self, *words):
        argv = [sys.executable, "-P", "-m", "conjure.cli", *map(str, words)]
        done = subprocess.run(argv, cwd=self.root, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def run(self, *words, steps):
        """The results of the lead's steps."""
        said = self.conjure(*words, "--auto-approve", "--json", "--task", order(*steps))
        assert self.held_by_git() == self.repository
        return results(json.loads(said)["result"])

    def held(self):
        return held(self.root, (".conjure", ".venv"))

    def held_by_git(self):
        paths = (self.root / ".git").rglob("*")
        return held(self.root / ".git", ()), {
            path: path.stat().st_mtime_ns for path in paths if path.is_file()
        }

    def session(self, name):
        return self.root / ".conjure/store/sessions" / name

    def changed(self):
        now = held(self.root, (".conjure", ".venv", "__pycache__", ".pytest_cache"))
        return sorted({name for name, _ in now.items() ^ self.files.items()})

    def undo_and_check(self, *sessions):
        self.conjure("undo", sessions[0])
        assert self.held() == self.files and self.held_by_git() == self.repository
        for name in sessions:
            self.conjure("replay", name, "--verify")
            assert json.loads(self.conjure("audit", name, "--json"))["violations"] == []


@pytest.fixture(scope="module")
def packages():
    return python_packages("itsdangerous==2.2.0", *NEEDED)


@pytest.fixture
def library(tmp_path, packages):
    with ModelServer(obey, key=KEY) as server:
        yield Library(tmp_path.resolve(), packages, server)
    assert not server.rejected


def own_test(name, check):
    lines = [
        "from itsdangerous import encoding, exc",
        "def test_it():",
        f"    assert exc.UNCOMMITTED and {check}",
    ]
    return write(f"tests/test_{name}.py", "\n".join(lines) + "\n")


def test_three_workers_test_their_own_code_and_merge_one_through_a_conflict(library):
    changes = {
        "one": (edit(ENCODING, LINE, f"{LINE}ONE = 1\n"), "encoding.ONE"),
        "two": (edit(ERRORS, "UNCOMMITTED = True", "UNCOMMITTED = True\nTWO = 2"), "exc.TWO"),
        "three": (edit(ENCODING, LINE, f"{LINE}THREE = 3\n"), "encoding.THREE"),
    }
    spec = {"role_prompt": "Help.", "workspace": "isolated"}
    helpers = [
        ("Call", {"spec": spec, "body": order(change, own_test(name, check), TESTS, bash("git status -s"))})
        for name, (change, check) in changes.items()
    ]
    settle = edit(ENCODING, "ONE = 1\n", "ONE = 1\nTHREE = 3\n"), merge("root/3", mine=[ENCODING])
    merges = [merge(f"root/{number}") for number in (1, 2, 3)]
    steps = helpers, TESTS, ("Changes", {"address": "root/1"}), *merges, *settle, TESTS
    *answers, before, diff, _, _, conflict, _, _, after = library.run("run", "--session", "s", steps=steps)

    for number, (name, answer) in enumerate(zip(changes, answers, strict=True), 1):
        assert f"root/{number}" in answer and "298 passed" in answer  # its own new test, and no other's
        assert f"?? tests/test_{name}.py" in answer and f" M {ERRORS}" in answer
    assert PASSED in before and "+ONE = 1" in diff and "UNCOMMITTED = True" not in diff
    assert "ONE = 1\n=======\nTHREE = 3\n" in conflict and "300 passed" in after
    assert library.changed() == [ENCODING, ERRORS, *sorted(f"tests/test_{name}.py" for name in changes)]
    lead = library.server.requests[0]
    assert "isolated" in lead.schemas["Call"]["properties"]["spec"]["properties"]["workspace"]["enum"]
    assert {"Changes", "Merge"} <= set(lead.tools) and "check" in lead.schemas["AgentRace"]["properties"]
    assert "root/2" in library.conjure("blame", "s", ERRORS).splitlines()[-1]
    patch = library.conjure("changes", "s")
    library.undo_and_check("s")
    git(library.root, "apply", "--check", data=patch.encode())


def test_the_best_of_three_attempts_wins_by_passing_the_tests(library):
    strip = 'rstrip(b"=")'
    attempts = {"wrong": "strip()", "right": 'replace(b"=", b"")', "broken": "rstrip(b"}
    specs = [
        {"role_prompt": order(edit(ENCODING, strip, new), write(name, "x"))} for name, new in attempts.items()
    ]

    def failures():
        events = Runtime.replay(library.session("s")).events()
        return [e.outcome["error"] for e in events if e.wire == "tool_finished" and not e.outcome["ok"]]

    def respond(request):
        answer = obey(request)
        if '"right"' in request.system and isinstance(answer, str):  # the right one is the last to finish
            until(lambda: len(failures()) == 2)
        return answer

    library.server.respond = respond
    race = "AgentRace", {"specs": specs, "body": "Go.", "check": "pytest -q"}
    won, after = library.run("run", "--session", "s", steps=[race, TESTS])
    assert json.loads(won)["result"]["index"] == 1 and PASSED in after
    assert sorted("SyntaxError" in error for error in failures()) == [False, True]
    assert (
        library.changed() == ["right", ENCODING]
        and attempts["right"] in (library.root / ENCODING).read_text()
    )
    assert not list(library.session("s").glob("workspaces/copies/*"))
    library.undo_and_check("s")


def test_a_fork_from_before_a_bad_command_has_the_old_files(library):
    bad = bash(f"rm -r docs tests/test_itsdangerous/test_signer.py; echo oops > {ERRORS}; chmod 600 tox.ini")
    good = edit(ENCODING, LINE, f"{LINE}ONE = 1\n")
    *_, broken = library.run("run", "--session", "s", steps=[good, bad, TESTS])
    assert "NameError" in broken
    events, damaged = Runtime.replay(library.session("s")).events(), library.held()
    last_good = [event.seq for event in events if event.wire == "call_started"][1] - 1

    library.server.respond = lambda request: obey(request) if "test_fork" in request.last_user else "Waiting."
    steps = own_test("fork", "encoding.ONE"), TESTS
    _, tested = library.run("fork", "s", "--at", last_good, "--session", "f", steps=steps)
    assert "298 passed" in tested and library.held() == damaged
    forked = held(Runtime.replay(library.session("f")).workspace, (".venv", "__pycache__", ".pytest_cache"))
    differing = {name for name, _ in forked.items() ^ library.files.items() if name.split("/")[0] != ".git"}
    assert differing == {ENCODING, "tests/test_fork.py"}
    library.undo_and_check("s", "f")
