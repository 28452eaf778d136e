import gzip
import io
import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest

from conjure import ConjureError, Runtime, tool
from conjure.interpreters.archive import tarball
from conjure.interpreters.archive.export import export_session
from conjure.interpreters.archive.opening import open_archive
from conjure.interpreters.archive.scrub import Scrubber
from conjure.interpreters.records.verify import verify
from conjure.interpreters.store.reader import JournalReader
from conjure.testing.server import call, calls, http_error
from tests.cli.shell import conjure, report
from tests.records.runs import ANN, cast, first, forge, json_lines, run_model, script, scripted

KEY = "canary-4f9a1c77e2b05d36a8c1"  # in no shape that a pattern knows
FILE_KEY = "only-in-a-workspace-env-file"
NAME = "quentina"


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def listed(about, key):
    return {entry["path"].removeprefix("workspaces/root/") for entry in about[key]}


@pytest.fixture
def leaky(monkeypatch):
    """A session with a key, the home path and the user's name in every place that holds text."""
    monkeypatch.setenv("LAB_KEY", KEY)
    monkeypatch.setenv("LOGNAME", NAME)
    home = str(Path.home())
    leak = f"{KEY} in {home}/notes by {NAME.title()}"
    work = Path("work")
    (work / "sub").mkdir(parents=True)
    (work / "long.txt").write_text(f"{home}/data/file {KEY}\n" * 3000)
    (work / "notes.txt").write_text(f"{leak} {FILE_KEY}")
    (work / "wide.txt").write_text(leak, encoding="utf-16")
    (work / f"{NAME}.txt").write_text("named")
    (work / "sub" / ".env").write_text(f"DB_PASSWORD={FILE_KEY}\n")
    (work / "id_ed25519").write_text("private")
    (work / "core.bin").write_bytes(b"\0\xff" + leak.encode())
    (work / "image.bin").write_bytes(b"\0\xff\x01")
    (Path.home() / "outside.txt").write_text("behind a link")
    (work / "link.txt").symlink_to(Path.home() / "outside.txt")
    (work / "linked").symlink_to(Path.home())
    os.mkfifo(work / "pipe")

    @tool
    def listing() -> str:
        """More than a model is shown at once."""
        return f"{home}/data/file {KEY}\n" * 300

    respond = cast(
        boss=script(
            call("disk__listing"),
            call("ReadOutput", handle="root@1.1.0", offset=700),
            call("Spawn", role_prompt="<echo>", sandbox_dir=f"{home}/x"),
            calls(call("Call", body=leak, spec={"role_prompt": "<echo>"})),
            call("Call", body="x", spec={"role_prompt": "<failing>"}),
            call("Peek", address="root/1"),
            f"Done: {leak}",
        ),
        echo=script(f"{home}/a " * 100 + KEY),
        failing=script(http_error(401, f"bad key {leak}")),
    )
    root = {
        "role_prompt": f"<boss> {leak}",
        "toolkits": ["disk"],
        "sandbox_dir": str(work.resolve()),
    }
    llm = {"api_key_env": "LAB_KEY", "note": leak, "headers": {"X-Api-Key": KEY}}
    rt = run_model(
        respond,
        root,
        task=f"{leak} {'.' * 70_000}",
        llm=llm,
        toolkits={"disk": [listing]},
        runtime={"tool_output_max_chars": 1000},
    )
    assert rt.status()[0] == "done"
    return rt


@pytest.mark.slow
def test_no_canary_is_in_any_export_and_it_still_verifies(leaky):
    canaries = [KEY, FILE_KEY, str(Path.home()), str(Path.cwd()), NAME, "behind a link"]
    assert all(
        text.encode() in b"".join(contents(leaky.session_dir).values())
        for text in canaries[2:3] + [NAME.title()]
    )
    about = report("export", "run")
    conjure("export", "run", "--archive")
    files = contents("run-export")
    for data in (*files.values(), " ".join(files).encode(), gzip.decompress(Path("run.tar.gz").read_bytes())):
        for text in canaries:
            assert text.lower().encode() not in data.lower().replace(b"\0", b"")
    assert any(name.startswith("blobs/") for name in files)
    assert files["workspaces/root/notes.txt"] == b"[secret] in [home]/notes by [user] [secret]"
    assert files["workspaces/root/wide.txt"].decode("utf-16") == "[secret] in [home]/notes by [user]"
    assert files["workspaces/root/[user].txt"] == b"named"
    assert listed(about, "omitted") == {"sub/.env", "id_ed25519", "core.bin", "link.txt", "linked", "pipe"}
    assert listed(about, "not_scrubbed") == {"image.bin"}
    with tarfile.open("run.tar.gz") as tar:
        assert {(e.uid, e.gid, e.uname, e.gname, e.mtime) for e in tar} == {(0, 0, "", "", 0)}

    # The path lay in a tool result that the model saw cut short, and in a refusal that only it could cause.
    shown = [
        result.text
        for request in leaky.requests
        for result in request.results
        if result.name == "disk__listing"
    ]
    assert str(Path.home()) in shown[0] and "ReadOutput" in shown[0]
    checked = verify(open_archive("run.tar.gz"))
    assert checked.ok, checked.divergence
    assert about["trusted"]["digests"] and about["trusted"]["decision"]
    assert "sizes and digests of scrubbed text" in " ".join(checked.notes)
    assert "trust" in conjure("replay", "run.tar.gz", "--verify").output
    assert report("audit", "run.tar.gz")["ok"]
    assert report("cost", "run.tar.gz") == report("cost", "run")


@pytest.mark.slow
def test_the_flags_and_a_second_export(leaky):
    conjure("export", "run", "-o", "a.tar.gz")
    os.utime("work/notes.txt", (1, 1))
    conjure("export", "run", "-o", "b.tgz")
    assert Path("a.tar.gz").read_bytes() == Path("b.tgz").read_bytes()

    small = report("export", "run", "-o", "small", "--max-file-mb", "0.01")
    assert "long.txt" in listed(small, "omitted") and Path("small/workspaces/root/notes.txt").exists()
    conjure("export", "run", "-o", "small", "--no-workspaces")
    assert not contents("small/workspaces")

    raw = report("export", "run", "-o", "raw", "--no-scrub")
    assert raw["head"] == raw["source_head"] and raw["scrubbed"] is None
    assert KEY in Path("raw/workspaces/root/notes.txt").read_text() and "sub/.env" in listed(raw, "omitted")

    conjure("export", "a.tar.gz", "-o", "again")
    assert verify(Path("again")).ok


def test_an_export_has_the_layout_and_a_row_for_each_agent(lab):
    conjure("export", lab.dir)
    assert sorted(os.listdir("lab-export")) == [
        *(
            "README.md",
            "agents.jsonl",
            "blobs",
            "files.jsonl",
            "journal.jsonl",
            "manifest.json",
            "summary.json",
            "workspaces",
        )
    ]
    files = contents("lab-export")
    assert files["workspaces/root/report.txt"] == b"3 g"
    rows = {row["agent"]: row for row in map(json.loads, files["agents.jsonl"].splitlines())}
    ann = {
        "parent": "root",
        "label": "ann",
        "role": "<ann>",
        "engine": "api",
        "toolkits": ["lab"],
        "tool_calls": 3,
    }
    assert ann.items() <= rows[ANN].items()
    assert (rows["root/2"]["tool_errors"], rows["root/2"]["messages_sent"], rows["root/2"]["turns"]) == (
        2,
        2,
        1,
    )
    assert rows["root/3"]["started"] <= rows["root/3"]["ended"] and rows[ANN]["ended"] is None
    totals = json.loads(files["summary.json"])
    assert sum(row["cost_usd"] for row in rows.values()) == pytest.approx(totals["cost_usd"])
    assert sum(row["tokens"]["total"] for row in rows.values()) == totals["tokens"]["total"]
    reader = JournalReader(lab.dir)
    reader.fold()
    assert json.loads(files["manifest.json"])["archive"]["source_head"] == reader.head


def test_an_archive_reads_alike_elsewhere_and_does_not_resume(lab, tmp_path, monkeypatch):
    conjure("export", lab.dir, "--archive", "-o", tmp_path)
    monkeypatch.chdir(tmp_path)
    for name, *rest in (["tree"], ["cost"], ["log"], ["trail"], ["inbox", "ann"], ["why", "ann", "bob"]):
        assert json_lines(name, "lab.tar.gz", *rest) == json_lines(name, lab.dir, *rest)
    with pytest.raises(ConjureError, match="is an export"):
        Runtime.resume(open_archive("lab.tar.gz"))
    assert "is an export" in conjure("resume", "lab.tar.gz", code=2).stderr


def test_of_a_whole_project_only_the_files_that_agents_wrote_go_along():
    Path("private.txt").write_text("not the agents' work")
    steps = calls(
        call("Write", path="out/a.txt", content="a"),
        call("Write", path=str(Path("b.txt").resolve()), content="b"),
    )
    run_model(script(steps, "done"), {"role_prompt": "x", "tools": ["Write"], "sandbox_dir": "."})
    for flags in ([], ["--no-scrub"]):
        assert "whole project" in report("export", "run", *flags)["omitted"][0]["reason"]
        assert contents("run-export/workspaces/root") == {"out/a.txt": b"a", "b.txt": b"b"}


def test_a_live_session_exports_with_progress():
    stages = []
    with scripted() as rt:
        rt.ask("root", "hello", timeout_s=60)
        export_session(rt.session_dir, Path("live.tar.gz"), progress=lambda *step: stages.append(step))
    assert verify(open_archive("live.tar.gz")).ok
    assert {("Verifying", 1), ("Scrubbing", 1), ("Packing", 0)} <= set(stages)


def test_export_overwrites_nothing_but_an_export(lab):
    Path("mine").mkdir()
    for path in ("mine/file", "mine.tar.gz"):
        Path(path).write_text("keep")
    for target in ("mine", "mine.tar.gz", lab.dir / "inside"):
        assert "Give another path" in conjure("export", lab.dir, "-o", target, code=2).stderr
    assert contents(".") == {"mine/file": b"keep", "mine.tar.gz": b"keep"}


@pytest.mark.parametrize("name", ["max", "root", "ann", "the"])
def test_a_user_name_that_the_log_also_uses_breaks_nothing(lab, name, monkeypatch):
    monkeypatch.setenv("LOGNAME", name)
    about = report("export", lab.dir)
    assert bool(about["scrubbed"]["user_names"]) == (name in ("ann", "the"))
    assert bool(about["not_scrubbed"]) == (name == "max")
    assert verify(Path("lab-export")).ok and report("audit", "lab-export")["ok"]
    assert report("cost", "lab-export")["total"] == report("cost", lab.dir)["total"]


def cheapen(lines):
    first(lines, "call_finished")["charge"] = 1


def test_neither_exporting_nor_a_trust_mark_makes_a_forged_log_verify(lab):
    forged = forge(lab.dir, cheapen)
    line = verify(forged).divergence.line
    assert f"did not verify from line {line}" in conjure("export", forged).stderr
    assert verify(Path("forged-export")).divergence.line == line
    marked = forge(forged, lambda lines: first(lines, "call_finished").update(trusted="decision"), "marked")
    assert verify(marked).divergence.line == line


def reword(lines):
    task = first(lines, "sent")
    task["body"] = task["cmd"]["body"] = "Another question"


def test_an_archive_still_derives_what_was_not_scrubbed(lab):
    conjure("export", lab.dir)
    assert verify(Path("lab-export")).ok
    assert not verify(forge("lab-export", cheapen)).ok
    reworded = forge("lab-export", reword, "r")
    assert "model request" in verify(reworded).divergence.what


def test_reading_an_archive_runs_nothing_that_it_names(lab, monkeypatch):
    Path("planted.py").write_text("open('ran', 'w')\ndef go(): pass")
    monkeypatch.syspath_prepend(Path.cwd())
    conjure("export", lab.dir)

    def rename(lines):
        first(lines, "program_started").update(name="planted:go", trusted="decision")

    folder = forge("lab-export", rename)
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["config"] |= {"python_tools": {"lab": ["planted:go"]}}
    manifest |= {"config_dir": str(Path.cwd()), "workspace": str(Path.cwd())}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    tarball.pack(folder, Path("odd.tar.gz"), "odd")
    for name, *rest in (["tree"], ["audit"], ["log"], ["replay", "--verify"], ["export", "-o", "../out"]):
        conjure(name, "odd.tar.gz", *rest)
    assert not Path("ran").exists()
    assert set(contents("../out/workspaces")) == {"root/report.txt"}


def entry(name, size=0, **fields):
    info = tarfile.TarInfo(name)
    info.size = size
    for key, value in fields.items():
        setattr(info, key, value)
    return info


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        (entry("lab/../escaped"), "outside the archive's own folder"),
        (entry("/lab/escaped"), "outside the archive's own folder"),
        (entry("other/file"), "outside the archive's own folder"),
        (entry("lab/link", type=tarfile.SYMTYPE, linkname=".."), "a link or a special file"),
        (entry("lab/link", type=tarfile.LNKTYPE, linkname="lab/README.md"), "a link or a special file"),
        (entry("lab/README.md"), "clashes"),
        (entry("lab/big", 4_000_000), "more than 3 MB. If you trust it, raise CONJURE_ARCHIVE_MAX_MB"),
        (entry("lab/x", pax_headers={"comment": "x" * 2_000_000}), "a header of more than 1 MB"),
        (entry("lab/" + "n" * 300), "cannot be unpacked"),
        (entry("lab/fine"), "is not an export"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_archive_is_refused_with_the_cause(odd, cause, monkeypatch, tmp_path):
    monkeypatch.setenv("CONJURE_ARCHIVE_MAX_MB", "3")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    with tarfile.open("bad.tar.gz", "w:gz") as tar:
        for info in (entry("lab/README.md"), odd):
            tar.addfile(info, io.BytesIO(bytes(info.size)))
    assert cause in conjure("tree", "bad.tar.gz", code=1).stderr
    assert not os.listdir(scratch)


def test_a_damaged_export_is_refused(lab):
    conjure("export", lab.dir, "--archive")
    whole = Path("lab.tar.gz").read_bytes()
    flipped = whole[:-6] + bytes([whole[-6] ^ 1]) + whole[-5:]
    for data in (whole[: len(whole) // 2], flipped, b"plain text", gzip.compress(b"not a tar"), b""):
        Path("bad.tar.gz").write_bytes(data)
        assert "is damaged" in conjure("tree", "bad.tar.gz", code=1).stderr
    folder = Path(shutil.copytree(open_archive("lab.tar.gz"), "cut"))
    lines = (folder / "journal.jsonl").read_bytes().splitlines(keepends=True)
    (folder / "journal.jsonl").write_bytes(b"".join(lines[:2]))
    assert "cut short" in conjure("tree", "cut", code=1).stderr
    assert not verify(folder).ok


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/root/x and \\n/root/y, file:///root", "[home]/x and \\n[home]/y, file://[home]"),
        ("root/1 workspaces/root/2 /rooted root", None),
        ("/srv/my lab/a %2Fsrv%2Fmy%20lab \\/srv\\/my lab", "[project]/a [project] [project]"),
        ("/home/someone.else/x /Users/Ann. /home/cut…", "[home]/x [home]. [home]…"),
        ("https://example.com/home/page", None),
        ("quentina@host Quentina_2 quentinas", "[user]@host [user]_2 quentinas"),
        (f"{KEY[:20]}… …{KEY[-16:]} Y2FuYXJ5LTRmOWExYzc3ZTJiMDVkMzZhOGMx", "[secret]… …[secret] [secret]"),
        (
            "sk-" + "a1" * 12 + " task-list-of-all-the-things sk-learn-is-a-long-name",
            "[secret] task-list-of-all-the-things sk-learn-is-a-long-name",
        ),
        ("Bearer abcdefgh12345678x postgres://me:hunter2@db", "Bearer [secret] postgres://me:[secret]@db"),
        ('API_KEY="abcd1234efgh5678" API_KEY=${FROM_THE_ENV}', 'API_KEY="[secret]" API_KEY=${FROM_THE_ENV}'),
        ("-----BEGIN " + "PRIVATE KEY-----\nabc+/=\n-----END PRIVATE KEY----- rest", "[secret] rest"),
    ],
)
def test_scrubbing(text, expected):
    scrubber = Scrubber([KEY], {"/root": "home", "/srv/my lab": "project"}, ["root", NAME])
    assert scrubber.text(text) == (expected or text)
    assert scrubber.text(expected or text) == (expected or text)


def test_keys_are_scrubbed_and_stay_distinct():
    assert Scrubber([], {}).value({"/home/a": 1, "/home/b": 2}) == {"[home]": 1, "[home]'": 2}
