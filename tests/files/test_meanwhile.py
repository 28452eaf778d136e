"""What the user changes while a command runs is the user's, and all that the command changes is its own."""

import os
import random
import shlex
import subprocess
import sys
import time

import pytest

from conjure import Runtime
from conjure.interpreters.system import write_watch
from conjure.interpreters.system.processes import Watched, guarded
from conjure.interpreters.tools.sandbox import confinement
from conjure.interpreters.trees import tracking
from tests.cli.shell import conjure, report
from tests.files.support import (
    LINES,
    WAITING,
    bash,
    changed,
    commit,
    git,
    held,
    put,
    recorded,
    saving_meanwhile,
    until,
)
from tests.tools.sessions import do, logged, order

pytestmark = pytest.mark.usefixtures("watchable")


def alongside(rt, work, command, edits):
    with saving_meanwhile(work, edits):
        do(rt, bash(f"{command}; {WAITING}"))


def first_of_two_waits(team, work, command):
    rt = team()
    do(rt, *[("Spawn", {"role_prompt": "helper"})] * 2)
    rt.send("root/1", order(bash(command)))
    until((work / "began").exists)
    return rt


def test_undo_keeps_what_the_user_saved_while_a_command_ran(team, project):
    put(project.work, {"src/theirs": LINES, "src/mine": LINES, "src/dropped": "x"})
    edits = {"src/mine": changed(3), "src/dropped": None, "src/made/note": "mine", "notes/new": "mine"}
    with team() as rt:
        alongside(
            rt, project.work, "sed -i s/line/row/ src/theirs; mkdir src/made; echo > src/made/out", edits
        )
    assert recorded(rt)[1:] == [
        ("changed", ("root@1.1.0",), ("src/made/out", "src/theirs")),
        ("found", (), ("notes/new", "src/dropped", "src/made/note", "src/mine")),
    ]
    assert logged(rt, "files_recorded")[-1].during == ("root@1.1.0",)
    assert [row["path"] for row in report("changes", "s")["files"]] == ["src/made/out", "src/theirs"]
    assert "(user)" in conjure("blame", "s", "src/mine").stdout.splitlines()[2]
    report("undo", "s")
    files = {path: data.decode() for path, (_, data) in held(project.work).items() if data is not None}
    assert files == {"src/theirs": LINES} | {path: text for path, text in edits.items() if text}
    assert not list(rt.session_dir.glob("trees/*.asked"))


def test_commands_that_run_together_each_get_their_own(team, project):
    rt = first_of_two_waits(team, project.work, f"echo 1 | tee one both; {WAITING}")
    do(rt, bash("echo 2 | tee two both"), to="root/2")
    put(project.work, {"go": ""})
    rt.wait_quiet()
    makers = {path: calls for _, calls, paths in recorded(rt) for path in paths}
    first, second = "root/1@1.1.0", "root/2@1.1.0"
    assert [makers[name] for name in ("one", "two", "both")] == [(first,), (second,), (first, second)]


@pytest.mark.slow
def test_after_a_kill_what_the_user_saved_during_the_command_is_still_the_user_s(team, project):
    put(project.work, {"mine": "1", "gone": "1"})
    team().shutdown()
    argv = [sys.executable, "-m", "conjure.cli", "resume", "s", "--task", order(bash("echo > a; sleep 100"))]
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as process:
        until((project.work / "a").exists)
        put(project.work, {"mine": "2", "gone": None})
        process.kill()
    time.sleep(tracking.DYING_NS / 1e9)
    assert [row["path"] for row in report("changes", "s")["files"]] == ["a"]
    assert recorded(Runtime.replay(".conjure/store/sessions/s"))[-1] == ("found", (), ("gone", "mine"))


def python(code):
    return shlex.join(["python3", "-c", f"import ctypes, mmap, os\n{code}"])


WAYS = [
    "echo more >> a",
    "cd d/e && echo x > ../../up",
    "echo x > link",
    "echo x > to-d/e/through",
    'ln -s "$PWD/d" /tmp/l && echo x > /tmp/l/by-absolute-link',
    "ln -s absent dangling && echo x > dangling",
    "echo x > twin",
    "ln a hard",
    "exec 3< a; echo x > /dev/fd/3",
    "echo x > /proc/self/cwd/d/f",
    "mv d renamed",
    "mv d /tmp/d && echo x > /tmp/d/f && mv /tmp/d other",
    "exec 3> d/open; mv d later; echo x >&3",
    "rm -r d",
    "ln a t; echo x >> t; rm t",
    "cp -al d stage; echo x >> stage/f; rm -r stage",
    "mv d/f a && mv a c",
    "mv a t && mv d/f a && mv t d/f",
    "mv a d/ && chmod 600 d/a",
    "mv out shown",
    "rm a && mkdir a && mv d/f a",
    "rm -r d && mv a d",
    "mv -T d/e empty",
    python("assert ctypes.CDLL(None).renameat2(-100, b'a', -100, b'd', 2) == 0"),
    "chmod -R go-r d a",
    "truncate -s 1 a",
    "mkdir -p p/q/r && mkfifo p/pipe",
    "tar c d | tar x --transform s/d/unpacked/",
    "cp -a d copied",
    "git mv a b && git commit -qm moved && git checkout -q HEAD~ -- a",
    "sed -i /out/d .gitignore; echo x > out/new",
    "echo x > kept.log",
    "echo x > d/.mcp.json",
    "echo x > $'new\\nline \\xff'",
    f"echo x > {'n' * 255}",
    python("os.fchmod(os.open('a', os.O_RDONLY), 0o600)"),
    python("os.truncate('a', 2)"),
    python("mmap.mmap(os.open('a', os.O_RDWR), 0)[:1] = b'X'"),
    python("d = os.open('d', 0); os.rename('f', 'e/g', src_dir_fd=d, dst_dir_fd=d)"),
    python(
        "how = (ctypes.c_uint64 * 3)(os.O_WRONLY)\n"
        "os.write(ctypes.CDLL(None).syscall(437, -100, b'a', how, ctypes.c_long(24)), b'X')"
    ),
    python("import threading; threading.Thread(target=lambda: open('by-thread', 'w')).start()"),
    python("assert ctypes.CDLL(None).mkdir(ctypes.c_long(-1), 0) == -1; os.mkdir('after-a-bad-address')"),
]


@pytest.mark.parametrize("way", WAYS, ids=range(len(WAYS)))
def test_however_a_command_writes_it_is_not_taken_for_the_user(team, project, way):
    put(
        project.work,
        {"a": LINES, "d/f": "f", "d/e/h": "h", "mine": "1", "empty/": "", ".gitignore": "out\n*.log\n"},
    )
    put(
        project.work,
        {"link": project.work / "d/f", "to-d": project.work / "d", "out/old": "", "kept.log": ""},
    )
    os.link(project.work / "d/e/h", project.work / "twin")
    commit(project.work)
    for key in ("name", "email"):
        git(project.work, "config", f"user.{key}", "a@example.org")
    rt = team()
    alongside(rt, project.work, f"({way}) || exec touch began failed", {"mine": "2"})
    assert not (project.work / "failed").exists(), logged(rt, "tool_finished")[-1].outcome
    assert [cause for cause, _, _ in recorded(rt)] == ["found", "changed", "found"]
    assert recorded(rt)[-1][2] == ("mine",)


@pytest.mark.parametrize(
    ("command", "edits", "kept"),
    [
        ("echo > out; mv out src/", {"src/b": "mine", "src/sub/new": "mine"}, None),
        ("mkdir /tmp/out; mv /tmp/out src", {"src/b": "mine", "src/sub/new": "mine"}, None),
        ("mv src lib", {"lib/new": "mine", "src/new": "mine"}, None),
        ("mv src lib", {"lib/b": changed(3)}, {"src/b": changed(3)}),
        ("mv src off; mv off src; echo > out", {"src/b": "mine"}, None),
        ("mkdir -p other/src/x; mv src other/", {"src/b": "mine"}, None),
        ("rm -f todo src/b", {"todo": "mine"}, None),
        ("chmod -R go-r src", {"src/b": changed(3)}, None),
        ("cp -al src snapshot", {"src/b": "mine"}, None),
        ("echo > NOTES", {"notes": "mine"}, None),
    ],
)
def test_a_request_explains_only_its_own_kind_of_change(team, project, place, command, edits, kept):
    for folder in (project.work, expected := place / "expected"):
        put(folder, {"src/b": LINES, "src/sub/c": "c"})
    put(expected, kept or edits)
    with team() as rt:
        alongside(rt, project.work, command, edits)
    report("undo", "s")
    assert held(project.work) == held(expected)


def test_one_command_may_move_what_another_is_writing(team, project):
    rt = first_of_two_waits(team, project.work, f"{WAITING}; mv d e; touch moved")
    do(rt, bash("mkdir d; echo > d/f; touch go; until [ -e moved ]; do sleep 0.01; done"), to="root/2")
    rt.wait_quiet()
    assert {cause for cause, _, _ in recorded(rt)[1:]} == {"changed"} and (project.work / "e/f").exists()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(8), 57, 875, 1004])
def test_nothing_that_random_commands_do_is_taken_for_the_user_s(team, project, seed):
    rng, names = random.Random(seed), ["a", "b", "d", "e", "d/a", "d/b", "d/e", "e/a", "d/e/a", "/tmp/t"]
    ways = ["mv {} {}", "mv -T {} {}", "cp -a {} {}", "echo $RANDOM >> {}", "mkdir {}", "chmod -R o-r {}"]
    ways += ["mv {} {}", "rm -r {}", "ln -f {} {}", "ln -s {} {}", WAITING]
    put(project.work, {name: name for name in ("a", "b", "d/a", "d/e/a", "e/a")})
    steps = [rng.choice(ways).format(*rng.sample(names, 2)) for _ in range(25)]
    rt = team()
    do(rt, ("Spawn", {"role_prompt": "helper"}))
    rt.send("root/1", order(bash("; ".join(steps))))
    for _ in range(steps.count(WAITING)):  # a checkpoint in mid-command
        until(lambda: (project.work / "began").exists() and not (project.work / "go").exists())
        do(rt, bash("true"))
        put(project.work, {"go": ""})
    rt.wait_quiet()
    assert {cause for cause, _, _ in recorded(rt)[1:]} == {"changed"}, "\n".join(
        [*steps, *map(str, recorded(rt))]
    )


@pytest.mark.parametrize("seed", range(5))
def test_undo_leaves_what_the_user_s_edits_alone_would_have(team, project, place, seed):
    rng = random.Random(seed)
    names = [f"{folder}f{number}" for folder in ("", "a/", "a/b/", "c/") for number in range(4)]
    start = {name: name for name in rng.sample(names, 10)} | {f"{one}/stays": "" for one in ("a/b", "c")}
    rng.shuffle(names)
    ways = ["echo x >> {0}", "rm -f {0}", "echo y > {0}.new; mv {0}.new {0}", "cat {1} > {0}", ": < {1}"]
    command = "; ".join(f"({rng.choice(ways).format(name, rng.choice(names))})" for name in names[:8])
    edits = {name: rng.choice(["mine", None]) for name in names[8:]}
    for folder in (project.work, expected := place / "expected"):
        put(folder, start)
    put(expected, edits)
    with team() as rt:
        alongside(rt, project.work, command, edits)
    assert held(project.work) != held(expected)
    report("undo", "s")
    assert held(project.work) == held(expected)


def test_where_a_command_cannot_be_watched_all_that_changed_is_its_own(team, project, monkeypatch):
    monkeypatch.setattr(confinement, "can_be_watched", lambda _: False)
    alongside(rt := team(), project.work, "echo > a", {"mine": "1"})
    assert recorded(rt)[1:] == [("changed", ("root@1.1.0",), ("a", "mine"))]


def test_a_note_that_cannot_grow_is_emptied_and_the_command_goes_on(tmp_path):
    write_watch.begin(note := tmp_path / "note")
    argv = guarded(
        ["/bin/sh", "-c", "; ".join(f": > {n}" for n in range(1000, 1201))], Watched(note, tmp_path)
    )
    subprocess.run(["/bin/sh", "-c", 'ulimit -f 1; exec "$@"', "sh", *argv], cwd=tmp_path, check=True)
    assert (tmp_path / "1200").exists() and note.read_bytes() == b""


def test_a_model_is_told_why_a_call_was_interrupted(team):
    do(rt := team(), bash(python("raise InterruptedError")))
    assert "Run it again" in logged(rt, "tool_finished")[-1].outcome["error"]
