import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.cli.shell import conjure, report


@pytest.mark.slow
def test_the_demo_reports_what_is_really_in_the_folder(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "dummy-secret-value")
    files = {
        "README.md": "[here](a.py) [gone](missing.md) [web](https://x.test) `[code](nor.md)`\n",
        "a.py": "x = 1\r\n# TODO rotate dummy-secret-value\r\n",
        "deep/b.txt": "same\nlines",
        "deep/c.txt": "same\nlines",
        "image.bin": "\0\n\n",
        ".hidden": "# TODO never read\n",
    }
    Path("deep").mkdir()
    for name, text in files.items():
        Path(name).write_text(text)
    Path("loop").symlink_to("loop")
    result = conjure("demo")
    assert result.stdout.startswith("5 files, 7 lines (.txt 4, .py 2, .md 1")
    assert (
        "Found 1 TODO, 1 broken link and 1 set of identical files.\nA second count agrees." in result.stdout
    )
    written = Path(result.stdout.split()[-1]).read_text()
    for finding in (
        "`a.py`, line 2: `TODO rotate [secret:MY_TOKEN]`",
        "links to `missing.md`",
        "`deep/b.txt`, `deep/c.txt`",
    ):
        assert finding in written
    for moment in ("The kernel refuses the checker", "introduces the checker to the surveyor", "Verified"):
        assert moment in result.stderr


@pytest.mark.slow
def test_in_an_empty_folder_it_still_runs_and_the_commands_it_suggests_work():
    result = conjure("demo")
    assert "conjure's own kernel" in result.stderr
    suggested = re.findall(r"conjure ((?:trail|why) .*?) +#", result.stderr)
    trail, why = (conjure(*shlex.split(command)).stdout for command in suggested)
    assert "Your findings, please." in trail
    assert "root granted root/1 to root/2" in why
    assert "Runtime.resume" in conjure("resume", "demo-1", "--task", "again", code=2).stderr
    Path("only.txt").touch()
    second = report("demo")
    assert (second["session"], second["agents"]) == ("demo-2", 5)
    assert "not a folder" in conjure("demo", "only.txt", code=2).stderr


@pytest.mark.slow
def test_its_trail_is_short_enough_to_read_and_whole_on_request():
    for n in range(30):
        Path(f"{n:02}.txt").write_text(str(n))
    conjure("demo")
    short, whole = (conjure("trail", "demo-1", *flags).stdout for flags in ([], ["--all"]))
    assert "    … 27 more lines, which --all shows\n" in short  # the task: 30 names, and 5 lines around them
    assert "more lines" not in whole
    assert len(short.splitlines()) < 300 < len(whole.splitlines())


@pytest.mark.slow
def test_it_says_how_to_activate_an_environment_that_is_not_on_the_path(monkeypatch):
    scripts = Path("env/bin").resolve()
    scripts.mkdir(parents=True)
    (scripts / "activate").touch()
    monkeypatch.setattr(sys, "prefix", str(scripts.parent))
    monkeypatch.setenv("PATH", str(scripts))
    assert ". ./env/bin/activate" in conjure("demo").stderr
    (scripts / "conjure").touch(0o755)
    assert "puts conjure on your PATH" not in conjure("demo").stderr


@pytest.mark.slow
def test_it_kills_resumes_and_forks_a_job_and_each_next_step_works(monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)  # for git
    Path("mine.txt").touch()
    shown = conjure("demo").stderr
    assert (
        "resume:  4 model calls in all, and the files are auroras.md comets.md geysers.md tides.md" in shown
    )
    assert "after the first file:  tides.md\n" in shown and "instead: glaciers.md tides.md\n" in shown
    assert report("replay", "latest")["session"] == "demo-1"
    assert '"resumed"' in conjure("log", "demo-1-job", "--json").stdout
    steps = re.findall(r"(?m)^  conjure (.*?) +#", shown.partition("Then give")[0])
    said = {step.split()[0]: conjure(*shlex.split(step)).output for step in steps if "web" not in step}
    assert (
        "+++ b/auroras.md" in said["changes"]
        and "glaciers" in said["diff"]
        and "glaciers.md" in said["apply"]
    )
    assert sorted(os.listdir()) == [".conjure", "mine.txt"]
    conjure("replay", "demo-1-job", "--verify")
