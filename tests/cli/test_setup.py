import os
import subprocess
import sys
from pathlib import Path

import pytest

from conjure.cli.commands.init import TEMPLATES
from conjure.cli.commands.main import COMMANDS
from conjure.cli.common.sessions import resolve_session
from conjure.interpreters.config.load import load_config
from conjure.interpreters.config.secrets import load_env, user_env_file
from conjure.interpreters.engines import claude_agent, codex
from conjure.projections.text import plain
from conjure.support.errors import ConfigError
from tests.cli.shell import conjure, report, write_config

OWN = {"provider": "openai_compatible", "base_url": "http://127.0.0.1:1/v1", "model": "small"}
PRICED = OWN | {"model": "large", "pricing": {"input": 3, "output": 15}, "context_window": 8000}


@pytest.fixture
def no_claude(monkeypatch):
    """The SDK, where it is installed, bundles the real CLI, which only the real tests may start."""
    monkeypatch.setattr(claude_agent.Declared, "check_installed", not_installed)


def not_installed(engine):
    raise ConfigError("not installed")


def test_help_groups_the_commands_by_job():
    sections = dict(part.split(":\n", 1) for part in conjure("--help").stdout.split("\n\n") if ":\n" in part)
    listed = [line.split()[0] for line in sections["Review changes to files"].splitlines() if line[2] != " "]
    assert listed == ["changes", "blame", "undo", "apply"] and "Commands" not in sections


def test_help_lists_every_command_and_imports_none():
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
    script += "from conjure.cli.commands.main import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", script, "--help"], capture_output=True, text=True, check=True
    )
    assert all(f"\n  {name} " in done.stdout for name in COMMANDS)
    heavy = {"asyncio", "rich", "ruamel.yaml", "openai", "anthropic", "conjure.interpreters"}
    assert not heavy & set(done.stderr.split())


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name):
    assert f"Usage: conjure {name}" in conjure(name, "--help").stdout


def test_version_and_a_misspelt_command():
    assert conjure("--version").stdout.startswith("conjure 0.")
    assert "Did you mean 'check'" in conjure("chekc", code=2).stderr


def test_completion_offers_commands_and_their_flags(monkeypatch):
    monkeypatch.setenv("_CONJURE_COMPLETE", "complete_bash")
    for words, offered in (("conjure che", "check"), ("conjure init --te", "--template")):
        monkeypatch.setenv("COMP_WORDS", words)
        monkeypatch.setenv("COMP_CWORD", str(words.count(" ")))
        assert conjure().stdout.split() == [offered]


def test_text_cannot_drive_the_terminal():
    assert plain("a\x1b[2J\rb\u202e\x9b\r\n[bold]é\t") == "a\\x1b[2J\\rb\\u202e\\x9b\n[bold]é\t"


@pytest.mark.parametrize("template", sorted(file.stem for file in TEMPLATES.glob("*.yaml")))
def test_every_template_passes_check_with_no_key(template, no_claude):
    assert "not a model" in conjure("init", "--template", template).stderr
    assert "is ready" in conjure("check").stdout


def test_init_names_the_keys_it_finds_and_overwrites_nothing(no_claude):
    Path(".env").write_text("OPENAI_API_KEY=dummy-openai\nANTHROPIC_API_KEY=dummy-anthropic\n")
    result = conjure("init")
    written = Path("conjure.yaml").read_text()
    assert "Found OPENAI_API_KEY" in result.stderr
    assert "dummy" not in result.output + written
    assert [llm.provider for llm in load_config("conjure.yaml", {}).llms.values()] == ["anthropic", "openai"]
    assert "--force" in conjure("init", "--template", "coder", code=2).stderr
    assert "Did you mean 'coder'" in conjure("init", "--template", "codr", "--force", code=2).stderr
    assert Path("conjure.yaml").read_text() == written


def test_inits_advice_keeps_the_org_and_force_keeps_every_file_that_it_replaces(no_claude):
    assert "delete llms" in conjure("init", "--template", "startup-5").stderr
    first = Path("conjure.yaml").read_text()
    Path("conjure.yaml").write_text(edited := first.replace("llms:\n  default: {provider: offline}\n", ""))
    Path(".env").write_text("ANTHROPIC_API_KEY=dummy-anthropic\n")
    assert "claude" in report("check")["model"] and "5 roles" in report("check")["org"]
    for template in ("coder", "default"):
        assert "conjure.yaml.old" in conjure("init", "--template", template, "--force").stderr
    assert Path("conjure.yaml.old").read_text() == edited and Path("conjure.yaml.old1").exists()


@pytest.mark.parametrize(("status", "default"), [(0, "codex/"), (1, "default/")])
def test_init_uses_a_cli_only_if_it_is_logged_in(status, default, no_claude):
    program = Path(os.environ["PATH"]) / "codex"
    program.parent.mkdir()
    program.write_text(f"#!/bin/sh\nexit {status}\n")
    program.chmod(0o755)
    conjure("init")
    assert report("check")["model"].startswith(default)


def test_init_offers_a_claude_login_and_does_not_choose_it(monkeypatch):
    program = Path(os.environ["PATH"]) / "claude"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\necho '{\"loggedIn\": true}'\n")
    program.chmod(0o755)
    monkeypatch.setattr(codex.Declared, "check_installed", not_installed)
    monkeypatch.setattr(claude_agent.Declared, "check_installed", lambda engine: None)
    monkeypatch.setattr(claude_agent.Declared, "find_program", lambda engine: str(program))
    assert "Found Claude Code" in conjure("init").stderr
    assert "#   --model claude_agent/" in Path("conjure.yaml").read_text()
    assert report("check")["model"].startswith("default/not-a-model")


def test_check_lists_everything_that_is_missing():
    write_config(
        llms={"default": OWN | {"api_key_env": "MY_KEY", "headers": {"X": "${TEAM}"}}},
        mcp_servers={"files": {"command": "npx -y files"}},
        root={"role_prompt": "x", "budget": 1},
    )
    errors = conjure("check", code=2).stderr
    for words in ("config set MY_KEY", "TEAM is not set", "under args", "A budget needs a price"):
        assert words in errors
    assert len(report("check", code=2)["problems"]) == 4


def test_check_asks_the_kernel_about_the_root_and_imports_python_tools(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    root = {"role_prompt": "x", "models": ["other/*"], "tools": ["Bash"]}
    write_config(llms={"default": OWN}, python_tools={"mine": ["no_such_module"]}, root=root)
    result = conjure("check", code=2)
    assert "does not allow default/small" in result.stderr
    assert "cannot import no_such_module" in result.stderr
    assert "Shell " in result.stdout


def test_an_engine_s_option_is_named_with_its_line():
    Path("conjure.yaml").write_text("engines:\n  codex:\n    timeout_s: 5\n    modles: [a]\n")
    assert "line 4: engines.codex: unknown key 'modles'" in conjure("check", code=2).stderr
    Path("conjure.yaml").write_text("engines:\n  codex:\n    env:\n      VERSION: 1.10\n")
    assert "line 4: engines.codex.env.VERSION: this takes text" in conjure("check", code=2).stderr


def test_check_without_a_file_says_how_to_get_one():
    assert "conjure init" in conjure("check", code=2).stderr


def test_models_shows_prices_notes_and_the_policy():
    policy = {"allow": ["a/*", "b/*"], "default": "large", "notes": {"a/*": "Quick."}}
    write_config(llms={"a": OWN, "b": PRICED, "c": OWN}, models=policy)
    small, large = (line.split() for line in conjure("models").stdout.splitlines()[1:])
    assert small == ["a/small", "unpriced", "unknown", "Quick."]
    assert large == ["b/large", "$3.00", "$3.00", "$15.00", "8,000", "(default)"]
    assert report("models")[0]["pricing"] is None


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ({"default": "a/smal"}, "Did you mean 'a/small'?"),
        ({"default": "a/small", "allow": ["b/*"]}, "not covered by models.allow"),
    ],
)
def test_a_wrong_model_is_named_with_its_line(policy, words):
    write_config(models=policy, llms={"a": OWN})
    error = conjure("models", code=2).stderr
    assert "conjure.yaml, line 3" in error
    assert words in error


def test_keys_are_saved_listed_and_removed_and_never_shown(monkeypatch):
    shown = conjure("config", "set", "anthropic", input="dummy-one\n").output
    shown += conjure("config", "set", "MY_KEY=dummy=two").output
    assert (load_env()["ANTHROPIC_API_KEY"], load_env()["MY_KEY"]) == ("dummy-one", "dummy=two")
    monkeypatch.setenv("MY_KEY", "dummy-three")
    assert "takes precedence" in conjure("config", "set", "MY_KEY", "dummy-four").stderr
    assert report("config", "list") == [
        {"name": "ANTHROPIC_API_KEY", "source": str(user_env_file())},
        {"name": "MY_KEY", "source": "the environment"},
    ]
    shown += conjure("config", "list").output + conjure("config", "set", "sk-dummy-five", code=2).output
    assert "dummy" not in shown
    conjure("config", "unset", "ANTHROPIC_API_KEY")
    assert "ANTHROPIC_API_KEY" not in load_env()
    conjure("config", "unset", "ANTHROPIC_API_KEY", code=2)
    conjure("config", "set", "MY_KEY", "a\nOTHER=b", code=2)


def test_a_session_is_found_by_name_prefix_age_or_folder(place):
    with pytest.raises(ConfigError, match="no sessions"):
        resolve_session("latest")
    sessions = place / ".conjure/store/sessions"
    for age, name in enumerate(["review-2", "review", "survey"]):
        (sessions / name).mkdir(parents=True)
        (sessions / name / "journal.jsonl").touch()
        os.utime(sessions / name / "journal.jsonl", (1000 - age, 1000 - age))
    Path("conjure.yaml").write_text("half: [written")
    found = [resolve_session(s).name for s in ("latest", "review", "s", str(sessions / "survey"))]
    assert found == ["review-2", "review", "survey", "survey"]
    for name, words in (("rev", "several"), ("sruvey", "Did you mean 'survey'"), (".", "not a session")):
        with pytest.raises(ConfigError, match=words):
            resolve_session(name)


def test_an_optional_argument_is_in_one_pair_of_brackets():
    assert conjure("run", "--help").stdout.splitlines()[0].endswith("[OPTIONS] [CONFIG]")
