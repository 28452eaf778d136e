import os
from pathlib import Path

import pytest

from conjure.interpreters.config.load import load_config
from conjure.interpreters.config.secrets import expand, load_env, save_variable, secret_values, user_env_file
from conjure.support.errors import ConfigError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "line",
    [
        "K=a${B}c",
        "export K=a${B}c",
        'K="a${B}c "',
        "K = 'a${B}c'  ",
        "K=a${B}c  # mine",
        "?? junk\r\nK=a${B}c",
    ],
)
def test_an_env_file_reads_the_same_however_it_is_saved(line, encoding):
    Path(".env").write_bytes(f"{line}\r\n".encode(encoding))
    assert load_env()["K"] == "a${B}c"
    assert "K" not in os.environ


def test_a_value_that_is_not_utf_8_is_refused_but_a_comment_is_harmless():
    Path(".env").write_bytes("# café\nA=1\n".encode("cp1252"))
    assert load_env()["A"] == "1"
    Path(".env").write_bytes("A=café\nB_TOKEN=still-masked-1\n".encode("cp1252"))
    with pytest.raises(ConfigError, match=r"\.env: the value of A is not UTF-8"):
        load_env()
    assert "still-masked-1" in secret_values(load_config({}, {}), {})


def test_the_environment_wins_then_the_project_then_the_user(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "xdg"))
    for name in "ABC":
        save_variable(name, "user")
    Path(".env").write_text("A=project\nB=project\nC=\n")
    monkeypatch.setenv("A", "environment")
    monkeypatch.setenv("B", "")
    assert [load_env()[name] for name in "ABC"] == ["environment", "project", "user"]
    assert user_env_file() == tmp_path / "xdg/conjure/.env"


def test_a_folder_named_env_is_passed_over():
    Path(".env").mkdir()
    assert load_env() == dict(os.environ)


def test_saving_keeps_the_other_lines_and_any_value():
    user_env_file().parent.mkdir(parents=True)
    user_env_file().write_text("# mine\nexport A=1", "utf-16")
    save_variable("B", "it's \\n #1 $HOME\\")
    assert (load_env()["A"], load_env()["B"]) == ("1", "it's \\n #1 $HOME\\")
    assert user_env_file().read_text().startswith("# mine\n")
    assert user_env_file().stat().st_mode & 0o777 == 0o600


def test_expansion():
    assert expand("${A} ${B:-b} $A", {"A": "${B}"}) == "${B} b $A"
    with pytest.raises(ConfigError, match="conjure config set B"):
        expand("${B}", {})


def test_secrets_are_found_wherever_they_are_kept_and_nothing_else_is(monkeypatch, place):
    Path("work").mkdir()
    Path("work/.env").write_text("DB_PASSWORD=in-the-workspace\nMODE=production\n")
    Path(".env").write_text("OPENAI_API_KEY=overridden-key\n")
    variables = {"OPENAI_API_KEY": "from-the-environment", "MINE": "named-by-the-llm", "H": "in-a-header"}
    harmless = {
        "TEAM": "platform-team",
        "SHORT_KEY": "abc",
        "SSH_AUTH_SOCK": "/run/agent",
        "MONKEY": "capuchins",
    }
    for name, value in (variables | harmless | {"DB": "pg://me:inside-a-url@db/x"}).items():
        monkeypatch.setenv(name, value)
    headers = {"Authorization": "Bearer ${H}", "X-Team": "${TEAM}"}
    config = load_config(
        {
            "llms": {"a": {"provider": "openai", "api_key_env": "MINE", "headers": headers}},
            "mcp_servers": {"s": {"command": "s", "env": {"S_TOKEN": "typed-in-place", "DIR": "documents"}}},
            "root": {"role_prompt": "x", "sandbox_dir": "work"},
        }
    )
    others = {"in-the-workspace", "overridden-key", "inside-a-url", "typed-in-place"}
    assert set(secret_values(config, load_env())) == {*variables.values(), *others}
