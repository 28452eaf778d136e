"""The command that a message about a missing extra gives."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import attrs
import pytest

from conjure.interpreters.system import installation
from tests.real import program

CLONE = Path(__file__).parents[2]
PYTHON = "/my venv/bin/python"
PIP, UV = [PYTHON, "-m", "pip", "install"], ["uv", "pip", "install", "--python", PYTHON]
GIT = {"vcs_info": {"vcs": "git", "commit_id": "abc123", "requested_revision": "main"}}
PACKAGES = ["claude-agent-sdk>=0.2"]
METADATA = """\
Name: conjure-runtime
Version: 9
Requires-Dist: attrs
Requires-Dist: claude-agent-sdk>=0.2; extra == 'claude-agent'
Requires-Dist: toolbase==0.16.0; (python_version >= '3.12') and extra == 'toolbase'
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Gives the words of the command, for the records that an installer would have left."""

    def command(origin=None, *, installer="pip", on_path=(), extra="claude_agent"):
        (info := tmp_path / "site" / "conjure_runtime-9.dist-info").mkdir(parents=True, exist_ok=True)
        (info / "METADATA").write_text(METADATA)
        (info / "INSTALLER").write_text(installer)
        if origin is not None:
            (info / "direct_url.json").write_text(json.dumps(origin))
        for name in on_path:
            (tmp_path / name).touch(0o755)
        with monkeypatch.context() as patch:
            patch.syspath_prepend(info.parent)
            patch.setenv("PATH", str(tmp_path))
            patch.setattr(sys, "executable", PYTHON)
            patch.setattr(sys, "prefix", str(tmp_path))
            return shlex.split(str(installation.missing_extra(extra, "This")).partition("Run: ")[2])

    return command


def test_a_local_source_is_named_for_as_long_as_it_is_there(installed, tmp_path):
    (source := tmp_path / "it's $(mine) é").mkdir()
    editable = {"url": source.as_uri(), "dir_info": {"editable": True}}
    assert installed(editable) == [*PIP, "-e", f"{source}[claude-agent]"]
    for kind in ("dir_info", "archive_info"):
        wanted = f"conjure-runtime[claude-agent] @ {source.as_uri()}"
        assert installed({"url": source.as_uri(), kind: {}}) == [*PIP, wanted]
    source.rmdir()
    assert installed(editable) == [*PIP, *PACKAGES]


@pytest.mark.parametrize("url", ["https://example.org/c.git", "ssh://git@example.org/c.git"])
def test_a_repository_is_named_with_its_commit(installed, url):
    wanted = f"conjure-runtime[claude-agent] @ git+{url}@abc123#subdirectory=py"
    assert installed({"url": url, "subdirectory": "py", **GIT}) == [*PIP, wanted]


@pytest.mark.parametrize(
    "origin",
    [
        None,  # from an index of the user's own
        {"url": "https://me:hunter2@example.org/c.git", **GIT},
        {"url": "https://hunter2@example.org/c.git", **GIT},
        {"url": "ssh://me:hunter2@example.org/c.git", **GIT},
        {"url": "https://example.org/c.git?token=hunter2", **GIT},
        {"url": "https://example.org/hunter2/c.whl", "archive_info": {}},
        ["damaged"],
    ],
)
def test_otherwise_the_extras_own_packages_are_named(installed, origin):
    assert installed(origin) == [*PIP, *PACKAGES]


def test_the_installer_is_one_that_is_there(installed, tmp_path, monkeypatch):
    assert installed(installer="uv") == [*PIP, *PACKAGES]
    monkeypatch.setitem(sys.modules, "pip", None)
    assert installed(installer="uv") == [PYTHON, "-m", "ensurepip", "&&", *PIP, *PACKAGES]
    assert installed(installer="uv", on_path=["uv"]) == [*UV, *PACKAGES]
    (tmp_path / "pipx_metadata.json").touch()
    assert installed(on_path=["pipx"]) == ["pipx", "inject", tmp_path.name, *PACKAGES]


def test_toolbase_goes_beside_a_python_that_is_too_old_for_it(installed, monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 11, 0))
    assert installed(extra="toolbase") == ["pipx", "install", "--python", "python3.12", "toolbase==0.16.0"]
    monkeypatch.setattr(sys, "version_info", (3, 12, 0))
    assert installed(extra="toolbase") == [*PIP, "toolbase==0.16.0"]


def test_a_clone_that_was_never_installed_names_itself(installed, monkeypatch):
    monkeypatch.setattr(installation, "DISTRIBUTION", "not-installed")
    assert installed() == [*PIP, "-e", f"{CLONE}[claude-agent]"]


def run(*argv, code=0, **options):
    ended = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert ended.returncode == code, ended.stdout + ended.stderr
    return ended


def venv_without_js(folder):
    """It borrows our own packages, which saves installing them, all but conjure and the extra."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    (borrowed := folder / "borrowed").mkdir()
    for entry in Path(attrs.__file__).parents[1].iterdir():
        if "conjure" not in entry.name and "mini_racer" not in entry.name:
            (borrowed / entry.name).symlink_to(entry)
    (site / "borrowed.pth").write_text(str(borrowed))
    return folder / "bin" / "python"


@pytest.mark.real
@pytest.mark.parametrize("source", ["git", "wheel", "wheel that is gone"])
def test_the_printed_command_installs_the_extra(tmp_path, source):
    clone, python = tmp_path / "my clone", venv_without_js(tmp_path / "my venv")
    shutil.copytree(CLONE / "src", clone / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CLONE / name, clone)
    git = [program("git"), "-C", clone, "-c", "user.name=A", "-c", "user.email=a@example.org"]
    (tmp_path / "pins.txt").write_text(f"mini-racer=={metadata.version('mini-racer')}")
    env = os.environ | {"PIP_CONSTRAINT": str(tmp_path / "pins.txt"), "PIP_COMPILE": "0"}
    if source == "git":
        for step in ("init -q", "add -A", "commit -qm first"):
            run(*git, *step.split())
        run(python, "-m", "pip", "install", f"git+{clone.as_uri()}", env=env)
        run(*git, "rm", "-q", "pyproject.toml")  # so only the commit that was installed can be again
        run(*git, "commit", "-qm", "second")
    else:
        run(python, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path / "wheels", clone, env=env)
        run(python, "-m", "pip", "install", *(tmp_path / "wheels").iterdir(), env=env)
        for folder in (clone, *[tmp_path / "wheels"] * ("gone" in source)):
            shutil.rmtree(folder)
    (tmp_path / "job.js").write_text("return 1;")
    checking = [python.with_name("conjure"), "workflow", "check", tmp_path / "job.js"]
    command = run(*checking, code=2, env=env).stderr.partition("Run: ")[2]
    assert ("conjure-runtime[js] @ " in command) == ("gone" not in source)
    run("sh", "-c", command, env=env, cwd=tmp_path)
    run(*checking, env=env)
