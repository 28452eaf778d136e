import codecs
import os
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from conjure.effects.tools.files import page
from conjure.interpreters.tools import search
from conjure.interpreters.tools.protection.policy import Protection
from conjure.interpreters.tools.text import decode
from conjure.interpreters.tools.workspace import Workspace
from conjure.support.approval_text import describe


def plant(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def every_way_in_is_refused(box, path, reason):
    assert reason in box.error("Read", path=path)
    assert reason in box.error("Write", path=path, content="x")
    assert reason in box.error("Edit", path=path, old_string="private", new_string="x")
    assert reason in box.error("Glob", pattern="*", path=path)
    assert reason in box.error("Grep", pattern="private", path=path)


def test_write_then_read(box, work):
    assert box.ok("Write", path="a/b/c.txt", content="é\n") == "Wrote 3 bytes to a/b/c.txt."
    assert box.ok("Read", path="a/b/c.txt") == box.ok("Read", path=str(work / "a/b/c.txt")) == "é\n"
    assert os.listdir(work / "a/b") == ["c.txt"]


@pytest.mark.parametrize(
    "path", ["../work2/f", "{outside}/f", "to_file", "to_folder/f", "dangling", "in/../.."]
)
def test_nothing_outside_the_workspace_is_reached(box, work, path):
    outside = work.with_name("work2")
    plant(outside, {"f": "private"})
    (work / "to_file").symlink_to(outside / "f")
    (work / "to_folder").symlink_to(outside)
    (work / "dangling").symlink_to(outside / "new")
    every_way_in_is_refused(box, path.format(outside=outside), "outside your workspace")
    assert {file.name: file.read_text() for file in outside.iterdir()} == {"f": "private"}


def test_searches_follow_only_links_that_stay_inside(box, work, tmp_path):
    plant(tmp_path, {"out/f": "private"})
    plant(work, {"own": "public"})
    for name, target in {"a": tmp_path / "out/f", "b": tmp_path / "out", "c": "own", "loop": "loop"}.items():
        (work / name).symlink_to(target)
    assert box.ok("Glob", pattern="**") == "c\nown"
    assert box.ok("Grep", pattern="p") == "c:1:public\nown:1:public"
    assert "regular" in box.error("Read", path="loop")


def test_a_link_swapped_in_after_the_check_is_not_followed(work, tmp_path):
    plant(tmp_path, {"out/f": "private"})
    workspace = Workspace(work, Protection())
    checked = workspace.resolve("sub/f")
    (work / "sub").symlink_to(tmp_path / "out")
    with pytest.raises(OSError):
        workspace.read(checked)
    with pytest.raises(OSError):
        workspace.write(checked, b"x")
    assert (tmp_path / "out/f").read_text() == "private"


def test_a_workspace_that_is_a_link_is_refused(box, work, tmp_path):
    (work / "child").symlink_to(tmp_path)
    assert "symlink" in box.error("Glob", pattern="*", workspace=work / "child")


def test_the_store_is_out_of_reach(box, work, journal):
    (work / "link").symlink_to(journal)
    for path in (str(journal.relative_to(work)), "link", ".conjure/store/new", ".conjure/STORE/new"):
        every_way_in_is_refused(box, path, "store")
    assert box.ok("Glob", pattern="**") == box.ok("Grep", pattern="private") == "No matches."
    assert "store" in box.error("Read", path=journal.name, workspace=journal.parent)


def test_the_default_workspace_lies_in_the_store_and_works(box, journal):
    own = journal.parent / "workspaces" / "root"
    box.ok("Write", path="f", content="mine", workspace=own)
    assert box.ok("Grep", pattern=".", workspace=own) == "f:1:mine"
    assert "outside" in box.error("Read", path="../../journal.jsonl", workspace=own)


def test_env_files_are_out_of_reach(box, work):
    plant(work, {".env": "private", "a/.env.local": "private", ".env.example": "KEY=", "b/.env/cfg": "venv"})
    (work / "link").symlink_to(".env")
    for path in (".env", "a/.env.local", "link"):
        every_way_in_is_refused(box, path, "secrets")
    assert box.ok("Grep", pattern=".") == ".env.example:1:KEY=\nb/.env/cfg:1:venv"


def test_what_is_not_a_text_file_is_named(box, work):
    (work / "image").write_bytes(b"\x89PNG\0\0needle")
    (work / "folder").mkdir()
    os.mkfifo(work / "pipe")
    with open(work / "huge", "wb") as file:
        file.truncate(1 << 27)
    (work / "data").write_bytes(b"\x89ABC\0\0needle")
    assert "binary file of 12 bytes" in box.error("Read", path="data")
    assert "image is a damaged image" in box.error("Read", path="image")
    assert "binary" in box.error("Edit", path="image", old_string="needle", new_string="")
    assert "folder" in box.error("Read", path="folder")
    assert "folder" in box.error("Write", path=".", content="")
    assert "not a regular file" in box.error("Read", path="pipe")
    assert "limit" in box.error("Read", path="huge")
    assert "NUL" in box.error("Read", path="a\0")
    assert box.error("Read", path="no/such").startswith("no/such does not exist. Paths start inside")
    assert box.ok("Grep", pattern="needle").startswith("No matches.\n[Skipped huge")
    assert "nothing was searched" in box.ok("Grep", pattern="needle", glob=".*")
    assert box.ok("Grep", pattern="needle", glob="image") == "No matches."


def test_a_wrong_path_is_answered_with_the_files_of_that_name_that_the_agent_may_read(box, work):
    for name in ("notes.txt", "docs/Notes.txt", "node_modules/notes.txt", "sub/.env"):
        (work / name).parent.mkdir(exist_ok=True)
        (work / name).write_text("text")
    advice = (
        "work/notes.txt does not exist. If you meant notes.txt or docs/Notes.txt, try again with that path."
    )
    assert box.error("Read", path="work/notes.txt") == advice
    assert box.error("Edit", path="work/notes.txt", old_string="text", new_string="") == advice
    assert box.error("Grep", path="work/notes.txt", pattern="text") == advice
    assert "sub/.env" not in box.error("Read", path=".env")


@pytest.mark.parametrize(
    ("bom", "encoding"),
    [
        (b"", "utf-8"),
        (b"", "cp1252"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_encodings_and_crlf_are_read_and_kept(box, work, bom, encoding):
    file = work / "f"
    file.write_bytes(bom + "café\r\none\r\ntwo €".encode(encoding))
    file.chmod(0o751)
    assert box.ok("Read", path="f") == "café\none\ntwo €"
    assert box.ok("Grep", pattern="^café$") == "f:1:café"
    box.ok("Edit", path="f", old_string="one\ntwo", new_string="1\n\\1\n2")
    assert file.read_bytes() == bom + "café\r\n1\r\n\\1\r\n2 €".encode(encoding)
    box.ok("Write", path="f", content="né\n")
    assert file.read_bytes() == bom + "né\r\n".encode(encoding)
    assert file.stat().st_mode & 0o777 == 0o751


def test_an_edit_keeps_mixed_line_ends(box, work):
    (work / "f").write_bytes(b"a\r\nb\nc\r\nd\re\n")
    box.ok("Edit", path="f", old_string="a\nb\nc", new_string="a\nb\nC")
    assert (work / "f").read_bytes() == b"a\r\nb\nC\r\nd\re\n"


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from([b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE]), st.binary())
def test_decoding_loses_no_byte(bom, data):
    file = decode(bom + data)
    assert file.encode(file.text) == bom + data if file else b"\0" in data


def test_a_refused_edit_changes_nothing(box, work):
    (work / "f").write_bytes(b"x x \xe9")
    assert "2 times" in box.error("Edit", path="f", old_string="x", new_string="y")
    assert "not in f" in box.error("Edit", path="f", old_string="z", new_string="y")
    assert "empty" in box.error("Edit", path="f", old_string="", new_string="y")
    assert "cp1252" in box.error("Edit", path="f", old_string="é", new_string="日")
    assert "cp1252" in box.error("Write", path="f", content="日")
    (work / "f").chmod(0o444)
    assert "read-only" in box.error("Write", path="f", content="")
    assert (work / "f").read_bytes() == b"x x \xe9"
    (work / "f").chmod(0o644)
    box.ok("Edit", path="f", old_string="x", new_string="y", replace_all=True)
    assert (work / "f").read_bytes() == b"y y \xe9"


def test_parallel_edits_of_one_file_all_land(box, work):
    (work / "f").write_text("".join(f"<{n}>" for n in range(12)))
    for call in [box.start("Edit", path="f", old_string=f"<{n}>", new_string="x") for n in range(12)]:
        call.result(60)
    assert (work / "f").read_text() == "x" * 12


def test_read_pages_by_line(box, work):
    (work / "f").write_text("a\nb\nc\n")
    assert box.ok("Read", path="f", offset=2, limit=1) == "b\n[Lines 2-2 of 3. Continue with offset=3.]"
    assert box.ok("Read", path="f", offset=9) == "[There are only 3 lines.]"


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), max_examples=50)
@given(st.lists(st.sampled_from(["\n", "ab", "x" * 70]), min_size=1).map("".join), st.integers(101, 200))
def test_following_the_pages_gives_the_whole_text(text, max_chars):
    seen, args = "", {}
    while True:
        shown = page(text, args, max_chars)
        assert len(shown) <= max_chars
        body, *footer = re.split(r"\n\[Part of|\[Lines", shown)
        seen += body
        if not footer:
            break
        args = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", footer[0])}
    assert seen == text


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("*.py", "a.py"),
        ("./**/*.py", "a.py .github/d.py src/b.py"),
        ("src/**", "src/b.py src/x/c.ts"),
        ("src/**/*.{py,ts}", "src/b.py src/x/c.ts"),
        ("node_modules/**/*.py", "node_modules/e.py"),
        ("**/node_modules/*", "node_modules/e.py"),
        ("*/*.py", ".github/d.py src/b.py"),
        ("**/x/*", "src/x/c.ts"),
        ("{a,src/{b,x/c}}.[!j]?", "a.py src/b.py src/x/c.ts"),
    ],
)
def test_glob(box, work, pattern, found):
    plant(work, dict.fromkeys(["a.py", "src/b.py", "src/x/c.ts", ".github/d.py", "node_modules/e.py"], ""))
    assert box.ok("Glob", pattern=pattern).split() == found.split()


def test_bad_patterns_are_explained(box):
    assert "'..'" in box.error("Glob", pattern="../*")
    assert "alternatives" in box.error("Glob", pattern="{a,b}" * 40)
    assert "Shorten it" in box.error("Glob", pattern="{a,b}" * 8 + "*a" * 900)
    assert "not a valid regular expression" in box.error("Grep", pattern="(")


def test_grep_filters_and_is_bounded(box, work):
    plant(
        work, {"a.py": "x\nDef f\n", "d/b.txt": "def g", "many": "hit\n" * 5000, "long": "-" * 9000 + "pin"}
    )
    assert box.ok("Grep", pattern=r"def \w", ignore_case=True, glob="*.py") == "a.py:2:Def f"
    assert box.ok("Grep", pattern="def", path="d") == "d/b.txt:1:def g"
    assert box.ok("Grep", pattern="hit").endswith("first 2000 matches. Narrow the search.]")
    assert box.ok("Grep", pattern="pin") == f"long:1:[from column 8750] {'-' * 250}pin"


def test_a_glob_enters_only_folders_that_can_match(box, work, monkeypatch):
    monkeypatch.setattr(search, "MAX_ENTRIES", 10)
    plant(work, dict.fromkeys([*(f"big/{n}" for n in range(20)), "src/x/a.py"], ""))
    assert box.ok("Glob", pattern="src/**/*.py") == box.ok("Glob", pattern="s*/*/*") == "src/x/a.py"
    assert "Stopped after 10 files" in box.ok("Glob", pattern="**/*.py")


def test_a_glob_does_not_backtrack(box, work):
    plant(work, {"a/" * 40 + "a" * 200: ""})
    for pattern in ("**/" + "*a" * 30 + "b", "**/a/" * 15 + "b", "**/*/" * 15 + "b"):
        assert box.ok("Glob", pattern=pattern) == "No matches."


def test_a_glob_that_runs_out_of_time_says_so(box, work, monkeypatch):
    monkeypatch.setattr(search, "WALK_TIMEOUT_S", -1)
    plant(work, {"a.py": ""})
    assert "[Stopped after 0 files." in box.ok("Glob", pattern="*")


@pytest.mark.slow
@pytest.mark.parametrize(("pattern", "run"), [("(a+)+$", 80), (r"\w+\d", 16_000_000)])
def test_a_runaway_expression_is_stopped(box, work, monkeypatch, pattern, run):
    monkeypatch.setattr(search, "GREP_TIMEOUT_S", 0.3)
    (work / "f").write_text("a" * run + "!")
    assert "Simplify the pattern" in box.error("Grep", pattern=pattern)


@pytest.mark.slow
def test_an_expression_that_is_costly_to_compile_is_stopped(box, monkeypatch):
    monkeypatch.setattr(search, "GREP_TIMEOUT_S", 0.3)
    assert "Simplify the pattern" in box.error("Grep", pattern=r"[\x00-\uffff]" * 5000, ignore_case=True)


def test_an_approval_shows_the_command_or_the_diff():
    assert describe("Bash", {"command": "rm x\r\x1b[2Kls\u202e"}) == r"rm x\r\x1b[2Kls\u202e"
    edit = {"path": "f", "old_string": "a\nb", "new_string": "a\nc"}
    assert describe("Edit", edit) == "--- f\n+++ f\n@@ -1,2 +1,2 @@\n a\n-b\n+c"
    assert "every occurrence" in describe("Edit", {**edit, "replace_all": True})
    assert describe("Write", {"path": "f", "content": "x\n" * 3000}).count("\n+x") == 3000
    assert describe("kit__add", {"a": 1}) == 'kit__add {"a": 1}'
