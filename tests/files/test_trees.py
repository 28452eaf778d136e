"""Scans, merges and rewrites, against real git."""

import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from conjure.interpreters.tools.protection.policy import Protection
from conjure.interpreters.trees import copying, merging, reading, scanning, writing
from conjure.interpreters.trees.git import FilesError
from conjure.interpreters.trees.objects import MAX_PACKS, Trees
from conjure.interpreters.trees.scanning import Scanner
from tests.files.support import LINES, changed, commit, git, held, put

ODD = {
    "crlf.txt": b"a\r\nb\r\n$Id$\n",
    ".gitattributes": "* text eol=lf ident filter=none\n",
    "new\nline": "1",
    "-dash :(glob)*[x]\\": "2",
    "caf\xe9": "3",
    "git~1": "4",
    "empty/inner/": "",
    "link": Path("crlf.txt"),
    "dangling": Path("/nowhere"),
    "binary": bytes(range(256)),
    "nested/file": "5",
}


@pytest.fixture
def trees(tmp_path):
    (tmp_path / "session").mkdir()
    with Trees(tmp_path / "session", fsync=False) as made:
        yield made


def scanner(trees, top):
    return Scanner(trees, Protection(), top, top)


def tree_of(trees, top):
    return scanner(trees, top).scan(None)


def rewrite(trees, top, before, after):
    (made := writing.Rewrite(trees, top, before, after, "test")).run()
    made.discard()


def test_a_folder_comes_back_exactly(trees, place, tmp_path):
    put(place, ODD | ({os.fsdecode(b"bad\xff"): "6"} if os.uname().sysname == "Linux" else {}))
    commit(place / "nested")
    for name, mode in {"binary": 0o600, "git~1": 0o775, "empty": 0o700, "nested/file": 0o444}.items():
        (place / name).chmod(mode)
    tree = tree_of(trees, place)
    copying.check_out(trees, tree, tmp_path / "one", place)
    rewrite(trees, tmp_path / "two", tree_of(trees, tmp_path / "two"), tree)
    assert held(tmp_path / "one") == held(tmp_path / "two") == held(place)
    assert reading.read_file(trees, tree, "crlf.txt") == ODD["crlf.txt"]


def test_it_holds_what_git_would_and_says_why_the_rest_is_left_out(trees, place, monkeypatch):
    monkeypatch.setattr(scanning, "MAX_FILE_BYTES", 1000)
    ordinary = ["a.log", "keep.log", "forced.log", "build/x", "build/forced", "out/x", "out/keep", "private"]
    ordinary += ["sub/a.log", "sub/local", "sub/deep/local", "sub/build", "local"]
    put(place, dict.fromkeys(ordinary, "x"))
    put(
        place,
        {".gitignore": "*.log\n!keep.log\nbuild/\nout/*\n!out/keep\n", "sub/.gitignore": "/local\n!a.log"},
    )
    git(place, "init", "-q")
    put(place, {".git/info/exclude": "private"})
    commit(place, "forced.log", "build/forced")
    expected = git(place, "ls-files", "-z").split("\0")[:-1]
    put(place, {".env": "KEY=hunter2", "conjure.yaml": "", "big": "x" * 1001, "env/pyvenv.cfg": ""})
    put(place, {"node_modules/a": "", "sub/__pycache__/a.pyc": "", ".ssh/id": "hunter2"})
    os.link(place / ".env", place / "second-name")
    os.mkfifo(place / "pipe")
    tree = tree_of(trees, place)
    assert sorted(reading.files(trees, tree)) == expected
    assert {path: why.name for path, why in reading.left_out(trees, tree).items()} == {
        **dict.fromkeys(["a.log", "build/x", "out/x", "private", "sub/local"], "IGNORED"),
        **dict.fromkeys([".env", ".ssh", "second-name"], "HIDDEN"),
        **dict.fromkeys(["env", "node_modules"], "ENVIRONMENT"),
        **{".git": "GIT", "conjure.yaml": "READ_ONLY", "big": "LARGE", "pipe": "SPECIAL"},
        "sub/__pycache__": "CACHE",
    }
    assert "hunter2" not in git(trees.path, "--git-dir=.", "cat-file", "--batch-all-objects", "--batch")
    inner = [path.removeprefix("sub/") for path in expected if path.startswith("sub/")]
    put(place, {"sub/deep/b.log": ""})  # the repository above has its say, unless it ignores the whole
    assert sorted(reading.files(trees, tree_of(trees, place / "sub"))) == inner
    assert sorted(reading.files(trees, tree_of(trees, place / "build"))) == ["forced", "x"]


def test_the_user_s_git_is_neither_obeyed_nor_written(trees, place, tmp_path):
    put(place, {"a": "1", ".gitignore": "b", "b": "", ".gitattributes": "* filter=trap"})
    commit(place)
    for key in ("core.fsmonitor", "filter.trap.clean"):
        git(place, "config", key, f"touch {tmp_path}/ran")
    before = {path: path.stat().st_mtime_ns for path in (place / ".git").rglob("*")}
    copying.check_out(trees, tree_of(trees, place), tmp_path / "copy", place)
    assert {path: path.stat().st_mtime_ns for path in (place / ".git").rglob("*")} == before
    assert not (tmp_path / "ran").exists() and trees.path.stat().st_mode & 0o077 == 0


def test_a_change_within_one_tick_of_the_clock_is_seen(trees, place, monkeypatch):
    """The disk here stamps every change with the same second."""
    second = (place.stat().st_ctime_ns // 10**9 + 1000) * 10**9
    monkeypatch.setattr(scanning.listing, "status_of", lambda s: (s.st_mode, s.st_size, second, second, 1))
    scans, tree = scanner(trees, place), None
    for text in "abc":
        put(place, {"file": text})
        assert reading.read_file(trees, tree := scans.scan(tree), "file") == text.encode()


def test_a_name_in_the_log_cannot_confirm_a_guess(trees, place, tmp_path):
    put(place, {"compose.yml": "password: postgres"})
    assert tree_of(trees, place) != tree_of(Trees(tmp_path), place)


def test_too_much_is_refused_before_anything_is_stored(trees, place, monkeypatch):
    monkeypatch.setattr(scanning, "MAX_TOTAL_BYTES", 10)
    put(place, {"a": "12345", "sub/b": "123456"})
    with pytest.raises(FilesError, match="smaller sandbox_dir"):
        tree_of(trees, place)
    assert not list(trees.path.glob("objects/pack/*"))


def test_packing_keeps_every_version_in_little_room(trees, place):
    text = random.Random(0).randbytes(20_000).hex()
    scans, versions = scanner(trees, place), [None]
    for number in range(MAX_PACKS):
        put(place, {"file": f"{text}\n{number}"})
        versions.append(scans.scan(versions[-1]))
    assert trees.wants_packing
    trees.repack()
    assert sum(path.stat().st_size for path in trees.path.glob("objects/pack/*")) < len(text)
    with Trees(trees.path.parent) as fresh:
        ends = [reading.read_file(fresh, tree, "file").split()[1] for tree in versions[1:]]
    assert list(map(int, ends)) == list(range(MAX_PACKS))


def disturb(folder, rng, tag):
    for _ in range(rng.randint(1, 3)):
        name = "/".join(rng.choices("abc", k=rng.randint(1, 2)))
        path, kind = folder / name, rng.choice(["line"] * 6 + ["delete", "mode", "binary", "link"])
        if path.parent.is_symlink() or path.parent.is_file():
            path.parent.unlink()
        is_file = path.is_file() and not path.is_symlink()
        if kind == "line":
            lines = (path.read_text() if is_file else f"{tag} {name}\n" * 20).split("\n")
            lines[rng.randrange(len(lines))] = f"{tag} {rng.random()}"
            put(folder, {name: "\n".join(lines)})
        elif kind == "mode" and is_file:
            path.chmod(0o755)
        else:
            put(folder, {name: {"binary": f"\0{rng.random()}", "link": Path(tag)}.get(kind)})


def only_files(folder):
    return {name: one for name, one in held(folder).items() if one[1] is not None}


@pytest.mark.parametrize("seed", range(15))
def test_scans_patches_and_merges_agree_with_git(trees, place, tmp_path, seed, monkeypatch):
    monkeypatch.setattr(scanning, "LISTED_APART_FROM", 0 if seed % 5 == 0 else 500)
    monkeypatch.setattr(scanning, "TICK_NS", 0 if seed % 5 == 0 else scanning.TICK_NS)
    rng, scans = random.Random(seed), scanner(trees, place)
    put(place, {name: LINES.replace("line", name) for name in ("a/a", "a/b", "b", "c/c")})
    commit(place)
    sides = {"base": (tree := scans.scan(None))}
    for side in ("theirs", "mine"):
        git(place, "checkout", "-q", "-b", side, "main")
        before = tree = scans.scan(tree)
        shutil.copytree(place, patched := tmp_path / side, symlinks=True)
        disturb(place, rng, side)
        sides[side] = tree = scans.scan(tree)
        assert not list(reading.differences(trees, tree, tree_of(trees, place)))
        if patch := reading.patch(trees, reading.changed_files(trees, before, tree)):
            git(patched, "apply", data=patch)
        assert only_files(patched) == only_files(place)
        commit(place)
    shutil.copytree(place, ours := tmp_path / "ours", symlinks=True)
    merged = merging.merge(trees, sides["base"], sides["mine"], sides["theirs"])
    git(place, "merge", "-q", "--no-edit", "theirs", check=False)
    assert bool(merged.conflicts) == bool(git(place, "ls-files", "--unmerged"))
    if merged.conflicts:
        settled = merging.merge(trees, sides["base"], sides["mine"], sides["theirs"], lambda path: "theirs")
        assert not settled.conflicts
        merged = settled
    rewrite(trees, ours, sides["mine"], merged.tree)
    assert not list(reading.differences(trees, merged.tree, tree_of(trees, ours)))
    assert git(place, "ls-files", "--unmerged") or only_files(ours) == only_files(place)
    rewrite(trees, ours, merged.tree, sides["base"])
    git(place, "checkout", "-q", "-f", "main")
    argv = ["diff", "-r", "--no-dereference", "-x", ".git", ours, tmp_path / "theirs-base"]
    copying.check_out(trees, sides["base"], argv[-1], place)
    assert subprocess.run(argv, env={"PATH": os.defpath}).returncode == 0
    assert only_files(ours) == only_files(place)


def three(trees, tmp_path, base, mine, theirs):
    made = []
    for name, changes in (("base", {}), ("mine", mine), ("theirs", theirs)):
        put(tmp_path / name, base)
        put(tmp_path / name, changes)
        made.append(tree_of(trees, tmp_path / name))
    return made


@pytest.mark.parametrize(
    ("mine", "theirs", "why", "if_theirs"),
    [
        ({"a": changed(1, 9)}, {"a": changed(1, 19, to="other")}, "changed on both", None),
        ({"a": None}, {"a": "new"}, "deleted in mine", {"a": b"new"}),
        ({"a": "new"}, {"a": None}, "deleted in theirs", {}),
        ({"a": "\0one"}, {"a": "\0two"}, "binary", {"a": b"\0two"}),
        ({"a": None, "d": "x"}, {"a": None, "d/e": "y"}, "a folder on the other", {"d/e": b"y"}),
        ({"a": None, "d/e": "x"}, {"a": None, "d": "y"}, "a folder on the other", {"d": b"y"}),
    ],
)
def test_each_kind_of_conflict_is_named_and_can_be_settled(trees, tmp_path, mine, theirs, why, if_theirs):
    sides = three(trees, tmp_path, {"a": LINES}, mine, theirs)
    [conflict] = merging.merge(trees, *sides).conflicts
    assert why in conflict.why

    def settled(side):
        tree, conflicts = merging.merge(trees, *sides, lambda path: side)
        assert not conflicts
        return {path: trees.read(entry.oid) for path, entry in reading.files(trees, tree).items()}

    if if_theirs is None:  # only the lines in conflict are decided
        both = changed(1, 9).replace("line 19", "other 19")
        assert settled("mine") == {"a": both.encode()}
        assert settled("theirs") == {"a": both.replace("changed 1\n", "other 1\n").encode()}
    else:
        assert settled("mine") == {path: text.encode() for path, text in mine.items() if text}
        assert settled("theirs") == if_theirs


@pytest.mark.parametrize("order", [1, -1])
def test_a_change_follows_a_rename(trees, tmp_path, order):
    sides = [{"a": None, "sub/b": changed(1)}, {"a": changed(20)}][::order]
    tree, conflicts = merging.merge(trees, *three(trees, tmp_path, {"a": LINES}, *sides))
    assert not conflicts and list(reading.files(trees, tree)) == ["sub/b"]
    assert reading.read_file(trees, tree, "sub/b") == changed(1, 20).encode()


BEFORE = {"kept": "0", "edited": "1", "gone/deep/file": "2", "to-folder": "3", "to-file/a": "4"}
AFTER = {"edited": "5", "gone": None, "to-folder": None, "to-folder/a": "6", "to-file": "7", "new/er/a": "8"}


class Cut(BaseException):
    pass


def test_a_rewrite_that_is_cut_at_any_step_is_rolled_back_even_if_that_is_cut_too(
    trees, tmp_path, monkeypatch
):
    _, before, after = three(trees, tmp_path, BEFORE, {}, AFTER)
    top, left = tmp_path / "mine", [0]
    original = held(top)

    def counted(real):
        def step(*args, **options):
            left[0] -= 1
            if left[0] == 0:
                raise Cut
            return real(*args, **options)

        return step

    for name in ("rename", "mkdir", "rmdir", "fchmod"):
        monkeypatch.setattr(os, name, counted(getattr(os, name)))
    for steps in range(1, 100):
        made, left[0] = writing.Rewrite(trees, top, before, after, "test"), steps
        try:
            made.run()
            break
        except Cut:
            left[0] = steps // 3
            try:
                made.roll_back()
            except Cut:
                made.roll_back()
        left[0] = 0
        made.discard()
        assert held(top) == original
    left[0] = 0
    made.discard()
    assert steps > 15 and held(top) == held(tmp_path / "theirs")


@pytest.mark.parametrize("edit", [{"edited": "user"}, {"gone/deep/file": "user"}, {"new": "user"}])
def test_a_rewrite_gives_way_to_an_edit_made_meanwhile(trees, tmp_path, edit):
    _, before, after = three(trees, tmp_path, BEFORE, {}, AFTER)
    put(top := tmp_path / "mine", edit)
    expected, made = held(top), writing.Rewrite(trees, top, before, after, "test")
    with pytest.raises(writing.ChangedMeanwhile):
        made.run()
    made.roll_back()
    made.discard()
    assert held(top) == expected


def test_a_rewrite_does_not_pass_a_link(trees, tmp_path):
    _, before, after = three(trees, tmp_path, {"sub/a": "1"}, {}, {"sub/b": "2"})
    put(tmp_path, {"outside/": "", "mine/sub": tmp_path / "outside"})
    with pytest.raises(writing.ChangedMeanwhile):
        writing.Rewrite(trees, tmp_path / "mine", before, after, "test").run()
    assert not held(tmp_path / "outside")
