"""Masking keeps secrets from models and logs, and changes no work."""

# ruff: noqa: F811

import json
from pathlib import Path
from urllib.parse import quote

import pytest

from conjure import Runtime
from conjure.interpreters.config.model import Config
from conjure.interpreters.config.secrets import secret_values
from conjure.interpreters.store.files import FileStore
from conjure.testing.server import call, say
from tests.cli.shell import conjure
from tests.safety.project import ALLOW, edit, place, project, read, write  # noqa: F401
from tests.tools.sessions import WAIT, do

KEY = "sk_live_9fQ2xV7bT1mZ4kLp8RcW3yHd"
SHOWN = "[secret:STRIPE_KEY]"
SOURCE = f'# the secret KEY\r\nKEY = "{KEY}"\r\nDEBUG = True\r\n'.encode()


@pytest.mark.parametrize(
    "line",
    [
        *("POSTGRES_PASSWORD=postgres", "COOKIE_DOMAIN=localhost", "SORT_KEY=created_at", "DB_PASS=password"),
        *("COOKIE_DOMAIN=.app.example.com", "CACHE_KEY=app:users:v2", "PARTITION_KEY=customerAccountId"),
        *("TOKEN_EXPIRY=86400000", "AUTH_USER_MODEL=accounts.CustomUser", "SECRET=Development"),
        *("DATABASE_URL=postgres://postgres:postgres@db/app", "OPENAI_API_KEY=placeholder"),
        *("COOKIE_DOMAIN=127.0.0.1", "AUTH_REDIRECT=http://localhost:3000/back", "SSH_KEY=~/.ssh/id_ed25519"),
        *("AUTH_BACKENDS=django.contrib.auth.backends.ModelBackend", "PWD=/no/such/folder"),
    ],
)
def test_an_ordinary_word_or_a_setting_is_no_secret(line):
    assert secret_values(Config(), dict([line.split("=")])) == {}


@pytest.mark.parametrize(
    "line",
    [
        *(f"{name}={KEY}" for name in ("MYSQL_PWD", "GPG_PASSPHRASE", "API_KEYS", "API_KEY2", "npmToken")),
        *("DB_PASSWORD=Summer2024!", "DB_PASSWORD=correct-horse-battery", "DB_PASSWORD=xkqjzhwp"),
        *(
            "SECRET_KEY_BASE=3f9a1c0b7e5d4a28",
            "MAPS_KEY=AIzaSyBdVl",
            f"SORT_KEY={KEY}",
            "PIN_PASSWORD=48210937",
        ),
        *(
            "JWT_SECRET=supersecretpassword",
            "MY_KEY=my-secret-value",
            "A_KEY=6f1c2d3e-aaaa-4bbb-8ccc-0123456789ab",
        ),
    ],
)
def test_anything_else_under_such_a_name_is(line):
    name, value = line.split("=")
    assert secret_values(Config(), {name: value})[value] == name


@pytest.fixture
def rt(project):
    words = "POSTGRES_PASSWORD=postgres\nCOOKIE_DOMAIN=localhost\nSORT_KEY=created_at\n"
    Path(".env").write_text(f"{words}STRIPE_KEY={KEY}\nADMIN_PASSWORD=admin1234\n")
    (project.work / "app.py").write_bytes(SOURCE)
    yield project.start({"permissions": ALLOW, "toolkits": ["py"]}, toolkits={"py": [save]})
    assert KEY not in project.everything_kept_or_sent("app.py", "k")


def save(text: str):
    Path("saved").write_text(text)


def script(project, *replies):
    project.server.respond = lambda request: replies[request.turn_steps]


def test_ordinary_words_reach_the_file_and_the_user(rt):
    text = "image: postgres:16\nhost: localhost\norder: created_at\n"
    assert do(rt, write("compose.yaml", text), read("compose.yaml"))[1] == text
    assert (rt.workspace / "compose.yaml").read_text() == text


def test_a_file_with_a_secret_is_read_and_written_back_whole(rt, project):
    (shown,) = do(rt, read("app.py"))
    assert f'KEY = "{SHOWN}"' in shown
    rt = project.resume(rt, toolkits={"py": [save]})
    do(rt, write("app.py", shown.replace("True", "False")))
    assert (rt.workspace / "app.py").read_bytes() == SOURCE.replace(b"True", b"False")


def test_an_edit_may_span_a_secret_but_never_splits_one(rt):
    do(rt, edit("app.py", f'= "{SHOWN}"', f'= env("K", "{SHOWN}")'))
    assert f'KEY = env("K", "{KEY}")' in (rt.workspace / "app.py").read_text()
    renamed, _, probed = do(
        rt, *(edit("app.py", old, "X", replace_all=True) for old in ("KEY", "secret", "sk_live"))
    )
    assert "Replaced 2" in renamed and "is not in" in probed
    assert f'# the X X\nX = env("K", "{KEY}")' in (rt.workspace / "app.py").read_text()


def test_no_page_or_search_shows_part_of_a_secret(rt):
    page, search = do(
        rt, ("Read", {"path": "app.py", "offset": 2, "column": 9}), ("Grep", {"pattern": "sk_l"})
    )
    assert KEY[-10:] not in page and search == "No matches."


def test_a_placeholder_is_never_stored_or_run_in_place_of_its_secret(rt, project):
    rt = project.resume(rt, toolkits={"py": [save]}, auto_approve=True)
    steps = [write("copy.py", SHOWN), edit("app.py", "True", "[secret:ADMIN_PASSWORD]")]
    steps += [write("app.py", "[secret:RENAMED]"), ("py__save", {"text": SHOWN})]
    assert all("only stands in for a secret" in result for result in do(rt, *steps))
    assert sorted(path.name for path in rt.workspace.iterdir()) == ["app.py"] and not Path("saved").exists()
    assert (rt.workspace / "app.py").read_bytes() == SOURCE


def test_a_password_that_the_model_comes_up_with_is_left_alone(rt, project):
    script(project, call("Write", path="seed.sql", content="admin1234"), "Log in with admin1234.")
    assert rt.ask("root", "Go.", timeout_s=WAIT) == "Log in with admin1234."
    assert (rt.workspace / "seed.sql").read_text() == "admin1234"


def test_a_key_that_the_model_writes_reaches_its_tool_but_no_log(rt, project):
    script(project, call("Write", path="k", content=KEY), call("py__save", text=KEY), f"It is {KEY}.")
    assert rt.ask("root", "Go.", timeout_s=WAIT) == f"It is {SHOWN}."
    assert (rt.workspace / "k").read_text() == Path("saved").read_text() == KEY
    rt.shutdown()
    conjure("export", "s", "-o", "out")
    assert not any(KEY.encode() in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())


@pytest.mark.parametrize(("thought", "is_sent_back"), [("postgres", True), ("admin1234", True), (KEY, False)])
def test_signed_thinking_is_never_altered(rt, project, thought, is_sent_back):
    script(project, call("Read", path="app.py").thinking(f"Perhaps {thought}."), say("Done."))
    config = {"llms": {"default": project.server.llm("anthropic")}, "root": project.config["root"]}
    other = project.keep(Runtime.from_config(config, store_dir=".conjure/store", toolkits={"py": [save]}))
    assert other.ask("root", "Go.", timeout_s=WAIT) == "Done."
    _, second = project.server.requests
    assert (f"Perhaps {thought}." in json.dumps(second.body)) == is_sent_back
    assert "Perhaps [secret" not in json.dumps(second.body)


def test_a_secret_from_any_env_file_is_masked_but_an_example_s_value_is_not(project):
    (project.work / "prod.env").write_text(f"STRIPE_KEY={KEY}")
    (project.work / ".env.example").write_text("STRIPE_KEY=sk_put_yours_here_123")
    (project.work / "notes").write_text(f"{KEY} sk_put_yours_here_123")
    assert do(project.start(), read("notes")) == [f"{SHOWN} sk_put_yours_here_123"]


@pytest.mark.parametrize(
    "secret", ['Zq9"x7Lk2m', "pä\\ss9Zq x7Lk2m", "-----BEGIN\nMIIEvQIBADANBgkqhkiG9x7Lk2m\n-----END"]
)
def test_a_secret_is_masked_however_it_is_escaped_and_stays_so_in_its_file(project, monkeypatch, secret):
    monkeypatch.setenv("DB_PASSWORD", secret)
    (project.work / "a.json").write_text(stored := json.dumps({"password": secret, "n": 1}))

    def show():
        return [secret, repr(secret), quote(secret), *(f"1 {line}" for line in secret.split("\n"))]

    rt = project.start({"permissions": ALLOW, "toolkits": ["py"]}, toolkits={"py": [show]})
    do(rt, ("py__show", {}), read("a.json"), edit("a.json", '"n": 1', '"n": 2'))
    assert "x7Lk2m" not in "".join(json.dumps(request.body) for request in project.server.requests)
    assert (project.work / "a.json").read_text() == stored.replace('"n": 1', '"n": 2')


def test_a_key_in_extra_body_reaches_its_server_and_no_file(project):
    rt = project.start(llms={"default": project.server.llm(extra_body={"auth": {"api_key": KEY}})})
    do(project.resume(rt))
    assert project.server.requests.pop().body["auth"] == {"api_key": KEY}
    assert KEY not in project.everything_kept_or_sent()


def test_text_that_only_looks_like_a_placeholder_is_written(rt):
    do(rt, write("docs.md", "[secret] and [secret:NAME]"))
    assert (rt.workspace / "docs.md").read_text() == "[secret] and [secret:NAME]"


def test_the_unnamed_placeholder_of_format_1_is_never_written(rt, project):
    rt.shutdown()
    FileStore(rt.session_dir).update_manifest(versions={"format": 1})
    rt = project.resume(rt, toolkits={"py": [save]})
    assert "only stands in" in do(rt, write("app.py", 'KEY = "[secret]"'))[0]
