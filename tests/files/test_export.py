"""The record of files in an export."""

import base64
import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest

from conjure.cli.server.serving import serve_replay
from conjure.interpreters.archive import history, tarball
from conjure.interpreters.archive.opening import open_archive
from conjure.interpreters.records.verify import verify
from conjure.interpreters.trees import exported
from tests.cli.shell import conjure, report
from tests.files.stored import everything_in, objects
from tests.files.support import LINES, bash, call, changed, isolated, merge, put
from tests.safety.project import edit, write
from tests.tools.sessions import do, order

KEY = "canary-4f9a1c77e2b05d36a8c1"  # in no shape that a pattern knows
SHAPED = "ghp_" + "a1B2" * 9
OLD_KEY = "rotated-77c1e0d2b9a84f63"


def unpacked(archive):
    """Every name and byte, with the history decoded, and the objects that opening it gives to git."""
    with tarfile.open(archive) as tar:
        found = [os.fsencode(" ".join(tar.getnames()))]
    folder = open_archive(archive)
    found += [text.encode("latin-1") for text in everything_in(folder)]
    for row in map(json.loads, (folder / "files.jsonl").read_bytes().splitlines()):
        found.append(base64.b64decode(row.get("base64", "")))
    with exported.open_trees(folder) as trees:
        found += objects(trees.path).values()
    return b"\n".join(found).replace(b"\0", b"").lower()


def omitted(about):
    return {row["path"]: row["reason"] for row in about["history"]["omitted"]}


@pytest.fixture(autouse=True)
def login(place, monkeypatch):
    monkeypatch.setenv("LOGNAME", "quentina")


@pytest.fixture
def worked(team, project):
    odd = os.fsdecode(b"caf\xe9")
    put(
        project.work,
        {"a": LINES, "old/b": "b\n" * 9, "turns": "1", "dir/x": "x", "none/": "", odd: b"\0\xff"},
    )
    rt = team()
    do(rt, edit("a", "line 1\n", "changed 1\n"), isolated(label="helper"))
    do(rt, call("helper", ("Glob", {"pattern": "a"})))  # so its copy is made before the next line
    put(project.work, {"a": changed(1, 10)})
    havoc = "mv old new; rm -r turns dir caf*; mkdir turns; echo t > turns/t; echo d > dir; ln -s a link"
    steps = edit("a", "line 20", "changed 20"), bash(f"{havoc}; echo n > none/n; chmod +x a")
    do(rt, call("helper", *steps), merge("helper"), call("helper", write("unmerged", "u")))
    rt.shutdown()


@pytest.mark.slow
def test_changes_and_blame_say_of_an_archive_what_they_say_of_its_session(worked):
    about = report("export", "s", "-o", "a.tar.gz")
    assert omitted(about) == {} and verify(open_archive("a.tar.gz")).ok
    conjure("export", "s", "-o", "b.tar.gz")
    assert Path("a.tar.gz").read_bytes() == Path("b.tar.gz").read_bytes()
    conjure("export", "a.tar.gz", "-o", "again")
    conjure("export", "a.tar.gz", "-o", "again")  # an export with a history can be replaced too
    assert len(report("changes", "s")["files"]) == 10
    for name, *rest in (["changes"], ["changes", "helper"], ["changes", "user"], ["blame", "a"]):
        assert report(name, "s", *rest) == report(name, "a.tar.gz", *rest) == report(name, "again", *rest)
    assert report("blame", "again", "new/b")["lines"][0]["origin"] == "original"
    assert "is an export" in conjure("undo", "a.tar.gz", code=2).stderr

    assert omitted(report("export", "s", "-o", "bare", "--no-workspaces")) == {"*": "--no-workspaces"}
    assert "lacks files.jsonl" in conjure("changes", "bare", code=2).stderr
    shutil.rmtree(".conjure/store/sessions/s/trees/objects/pack")
    assert "has lost" in omitted(report("export", "s", "-o", "lost"))["*"]


@pytest.mark.slow
def test_no_canary_is_in_any_version_of_any_file(team, project, monkeypatch):
    monkeypatch.setenv("LAB_KEY", KEY)
    leak = f"{KEY} {SHAPED} {Path.home()}/x {project.work}/y Quentina {OLD_KEY}\n"
    withheld = {
        ".env": f"DB_PASSWORD={OLD_KEY}\nHOST=withheld-1\n",
        ".env.example": "withheld-2",
        "gone.pem": "PRIVATE KEY withheld-3",
        ".ssh/config": "withheld-4",
        "id_rsa": "withheld-5",
        "linked": "withheld-6",
        "core.bin": b"\0\xffwithheld-7" + KEY.encode(),
        "big": "withheld-8" * 2000,
    }
    leaky = {"notes": leak, "wide": leak.encode("utf-16"), f"quentina/{KEY}": "named", "link": Path.home()}
    plain = {".netrc": Path("linked"), "public.pem": "-----BEGIN CERTIFICATE", "image": b"\0\xff\1"}
    put(project.work, withheld | leaky | plain | {".gitignore": "ignored", "ignored": "withheld-9"})
    rt = team(sandbox={"unprotect": [".env", "*.pem", ".ssh", "id_rsa", ".netrc"]})
    do(rt, write("seen", "1"), isolated(label="helper"), call("helper", bash("cat notes notes > twice")))
    put(project.work, dict.fromkeys([*withheld, *leaky, *plain, "ignored"]) | {"notes": "clean\n"})
    put(project.work, {"backup": withheld["id_rsa"], "big": "small now"})
    do(rt, bash("rm backup"))

    canaries = [KEY, SHAPED, OLD_KEY, str(Path.home()), str(project.work), "quentina"]
    canaries += [f"withheld-{number}" for number in range(1, 10)]
    source = "".join(everything_in(rt.session_dir))
    assert [text for text in canaries if text not in source] == []
    about = report("export", "s", "-o", "s.tar.gz", "--max-file-mb", "0.01")  # with the helper's copy there
    found = unpacked("s.tar.gz")
    assert [text for text in canaries if text.lower().encode() in found] == []
    assert set(omitted(about)) == {*withheld, ".netrc", "backup"}
    assert [row["path"] for row in about["history"]["not_scrubbed"]] == ["image"]
    assert b"[user]/[secret]" in found and b"begin certificate" in found
    scrubbed = "+[secret] [secret] [home]/x [workspace]/y [user] [secret]\n"
    assert 2 * scrubbed in report("changes", "s.tar.gz", "helper")["patch"]
    assert "(not exported): big" in conjure("changes", "s.tar.gz").stderr

    # Nor may the name of an object let anyone test a guess at what was scrubbed.
    logged = (rt.session_dir / "journal.jsonl").read_text()
    names = {name for name in objects(rt.session_dir / "trees") if name not in logged}
    assert names and not [name for name in names if name.encode() in found]

    conjure("export", "s", "-o", "raw.tar.gz", "--no-scrub")
    raw = unpacked("raw.tar.gz")
    assert KEY.encode() in raw and [n for n in range(1, 10) if b"withheld-%d" % n in raw] == [7, 8]


@pytest.mark.slow
def test_of_a_whole_project_only_what_the_agents_changed_has_a_history(team):
    put(".", {"a": LINES, "diary/private": "not theirs", "by-shell": "old\n"})
    rt = team({"sandbox_dir": "."})
    do(rt, edit("a", "line 1\n", "changed 1\n"), isolated(label="helper"))
    put(".", {"diary/private": "not theirs either"})
    do(rt, bash("echo new > by-shell"), call("helper", write("b", "b")))
    assert "whole project" in omitted(report("export", "s", "-o", "../s.tar.gz"))["*"]
    assert b"not theirs" not in unpacked("../s.tar.gz")
    for rest in ([], ["helper"]):
        assert (
            report("changes", "../s.tar.gz", *rest)["patch"] == report("changes", "s", *rest)["patch"] != ""
        )
    rt.shutdown()
    Path("conjure.yaml").unlink()  # so that its workspace can no longer be told
    conjure("export", shutil.move(rt.session_dir, "../moved"), "-o", "../moved.tar.gz")
    assert b"not theirs" not in unpacked("../moved.tar.gz")


def test_nor_does_the_rest_of_a_project_go_along_with_its_fork(team):
    put(".", {"a": LINES, "diary": "not theirs", ".gitignore": "db\n", "db": b"\0not theirs"})
    rt = team({"sandbox_dir": "."})
    do(rt, write("b", "b"))
    conjure(
        "fork", "s", "--at", rt.state.seq - 1, "--session", "f", "--task", order(write("c", "by the fork"))
    )
    assert report("export", "f", "-o", "../f.tar.gz")["working_files"] == 2
    assert b"not theirs" not in (held := unpacked("../f.tar.gz")) and b"by the fork" in held


def test_at_its_bounds_an_export_keeps_what_changed(team, project, monkeypatch):
    put(project.work, {f"{n:03}": f"{n:<1000}" for n in range(100)} | {"z": "old\n"})
    do(team(), edit("z", "old", "new"))
    patch = report("changes", "s")["patch"]
    monkeypatch.setattr(history, "MAX_CONTENT_MB", 0.01)
    left = omitted(report("export", "s", "-o", "out"))
    assert 80 < len(left) < 100 and "past 0.01 MB" in left["099"]
    assert report("changes", "out")["patch"] == patch
    monkeypatch.setattr(exported, "MAX_ENTRIES", 100)
    assert "is damaged" in conjure("changes", "out", code=1).stderr
    assert omitted(report("export", "s", "-o", "out")) == {"*": history.TOO_LONG}
    assert report("changes", "out")["patch"] == patch


def test_names_that_scrubbing_makes_alike_are_not_mixed_up(team, project):
    other = SHAPED.replace("a1", "c3")
    put(project.work, {f"{SHAPED}/a": "first\n", f"{other}/a": "second\n"})
    do(team(), bash("rm -r ghp*"))
    assert [*omitted(report("export", "s", "-o", "out"))] == ["[secret]/a (1)"]
    assert "-first\n" in report("changes", "out")["patch"]


@pytest.mark.slow
def test_an_archive_gives_git_no_repository_and_leads_nowhere(worked, place, tmp_path):
    conjure("export", "s", "-o", "out")
    before = [report("changes", "out"), report("blame", "out", "a")]
    shutil.copytree(".conjure/store/sessions/s/trees", "out/trees")
    for folder in ("out/trees", ".conjure/store/sessions/s/trees"):
        with Path(folder, "config").open("a") as file:
            file.write(f"[diff]\nexternal = touch {place}/ran\n[core]\nfsmonitor = touch {place}/ran\n")
    manifest = json.loads(Path("out/manifest.json").read_text())
    put(tmp_path, {"other/.git/": "", "other/sub/": ""})
    Path("out/manifest.json").write_text(json.dumps(manifest | {"workspace": str(tmp_path / "other/sub")}))
    os.mkfifo(tmp_path / "other/.git/config")
    put("out/workspaces/root", {".git": f"gitdir: {tmp_path}/other/.git", "link": None})
    tarball.pack(Path("out"), Path("odd.tar.gz"), "odd")
    for name in ("out", "odd.tar.gz", "s"):
        assert [report("changes", name), report("blame", name, "a")] == before
    put("out/workspaces", {"away": tmp_path / "other"})
    with serve_replay(place / "out", tmp_path) as server:
        assert server.client().get("files", path="away")["entries"] == []
        assert "changed 20" in server.client().get("diff")["html"]
    assert not Path("ran").exists()

    whole = Path("out/files.jsonl").read_text()
    sets = [{"../x": []}, {"/x": []}, {"a/" * 200 + "x": []}, {"x": [33188, 999]}, {"x": "why"}, {"x": 1}, []]
    lines = [json.dumps({"tree": "t", "from": None, "set": one}) for one in sets]
    for line in (*lines, '{"tree": "t", "from": "t", "set": {}}', "{", "1", "[" * 9999, '{"text": 1}'):
        Path("out/files.jsonl").write_text(f"{whole}{line}\n")
        assert "files.jsonl is damaged (line" in conjure("changes", "out", code=1).stderr
    Path("elsewhere").write_text(whole)
    put("out", {"files.jsonl": place / "elsewhere"})
    assert "not a plain file" in conjure("changes", "out", code=1).stderr


def test_the_search_for_secrets_sees_inside_packs(team, project):
    put(project.work, {"holder": 50 * KEY})
    do(team(), write("a", "1"))
    assert KEY in project.everything_kept_or_sent()
    assert KEY not in project.everything_kept_or_sent("holder")
