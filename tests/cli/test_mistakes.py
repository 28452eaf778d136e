"""What a newcomer types, and whether the answer leads on."""

import subprocess
import sys
from pathlib import Path

import pytest

from conjure.interpreters.system.installation import install_command
from conjure.testing.server import ModelServer, say
from tests.cli.shell import conjure, write_config

OFFLINE = {"llms": {"default": {"provider": "offline"}}, "root": {"role_prompt": "Help."}}


def test_in_a_subfolder_the_project_above_is_pointed_out_and_not_used(monkeypatch):
    write_config(**OFFLINE)
    conjure("run", "--task", "hi")
    project = Path.cwd()
    Path("deep/er").mkdir(parents=True)
    monkeypatch.chdir("deep/er")
    assert f"{project} has some" in conjure("sessions").stderr
    assert f"{project} has some" in conjure("tree", "latest", code=2).stderr
    assert "has some" not in conjure("sessions", "--store", "other").stderr
    assert f"To check {project / 'conjure.yaml'}" in conjure("check", code=2).stderr
    said = conjure("run", "--task", "hi", code=2).stderr
    assert f"To use {project / 'conjure.yaml'}" in said and "No model is set up" in said
    Path("job.py").write_text("return 1")
    assert f"To use {project / 'conjure.yaml'}" in conjure("workflow", "run", "job.py").stderr
    assert "Warning" not in conjure("run", project / "conjure.yaml", "--task", "hi").stderr


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("run job.py --task hi", "conjure workflow run job.py"),
        ("workflow run conjure.yaml", "is a config, not a script"),
        ("web first", "conjure web --replay first"),
        ("web latest", "conjure web --replay latest"),
        ("web first.tar.gz", "conjure web --replay first.tar.gz"),
        ("config set ANTHROPIC_API_KEY", "No value was given"),
    ],
)
def test_one_kind_of_argument_given_for_another(typed, advice):
    write_config(**OFFLINE)
    Path("job.py").write_text("return 1")
    Path("first.tar.gz").touch()
    conjure("run", "--task", "hi", "--session", "first")
    assert advice in conjure(*typed.split(), code=2).stderr
    assert [folder.name for folder in Path(".conjure/store/sessions").iterdir()] == ["first"]


@pytest.mark.parametrize("typed", ["help", "help run", "help workflow run", "version"])
def test_help_and_version_are_understood_as_words(typed):
    word, *rest = typed.split()
    assert conjure(word, *rest).stdout == conjure(*rest, f"--{word}").stdout


def test_a_script_whose_extra_is_missing_leaves_no_session(monkeypatch):
    monkeypatch.setitem(sys.modules, "py_mini_racer", None)
    Path("job.js").write_text("return 1;")
    assert install_command("js") in conjure("workflow", "run", "job.js", "--dry-run", code=2).stderr
    assert not Path(".conjure").exists()


def test_a_pause_with_money_left_and_an_estimated_cost_are_explained():
    with ModelServer([say("one").without_usage(), "two"]) as server:
        write_config(**OFFLINE | {"llms": {"default": server.llm()}})
        paused = conjure("run", "--task", "hi", "--budget", "0.001", code=3).stderr
        resumed = conjure("resume", "latest", "--budget", "1").stderr
        exact = conjure("run", "--task", "hi").stderr
    assert ["fits in what is left" in text for text in (paused, resumed, exact)] == [True, False, False]
    assert ["is an estimate" in text for text in (paused, resumed, exact)] == [False, True, False]


def test_ctrl_c_while_a_command_loads_ends_it_even_if_the_import_would_swallow_it():
    program = """
import signal
from conjure.cli.commands import main
def load(name, real=main.load_command):
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        pass
    return real(name)
signal.signal(signal.SIGINT, signal.default_int_handler)
main.load_command = load
main.main()
"""
    ended = subprocess.run([sys.executable, "-c", program, "sessions"], capture_output=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (130, b"")


@pytest.mark.parametrize(
    ("sections", "advice"),
    [
        ({"llms": {"default": {"provider": "local"}}}, "'local' extra. Run: "),
        ({"root": {"role_prompt": "Help.", "engine": "claude_agent"}}, "'claude-agent' extra. Run: "),
        (
            {
                "root": {"role_prompt": "Help.", "engine": "codex"},
                "engines": {"codex": {"command": "./no"}},
            },
            "@openai/codex",
        ),
    ],
)
def test_a_run_whose_model_is_not_installed_leaves_no_session(monkeypatch, sections, advice):
    for module in ("xllamacpp", "claude_agent_sdk"):
        monkeypatch.setitem(sys.modules, module, None)
    write_config(**(OFFLINE | sections))
    assert advice in conjure("run", "--task", "hi", code=2).stderr
    assert not list(Path().rglob("journal.jsonl"))
