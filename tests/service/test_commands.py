"""The command line, with a database as its store."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from urllib.parse import quote

import httpx2
import pytest

from conjure import ConfigError
from conjure.interpreters.store import locations
from conjure.interpreters.store.postgres.url import parse
from tests.cli.shell import conjure, report, write_config
from tests.postgres import PASSWORD, query
from tests.records.test_trace import collector  # noqa: F401
from tests.service import desk
from tests.service.desk import in_a_loop, noted, status_of, until, use
from tests.service.test_sessions import ask

FROZEN = Path(__file__).parents[1] / "frozen"
READING = [
    ["tree"],
    ["cost"],
    ["log"],
    ["log", "--json"],
    ["trail"],
    ["audit"],
    ["inbox", "root"],
    ["why", "root", "Write"],
    ["replay", "--verify"],
    ["changes"],
    ["blame", "notes.txt"],
    ["watch"],
]
PAGES = [
    "overview",
    "run",
    "sessions",
    "manifest",
    "versions",
    "version?path=notes.txt",
    "file?path=root/notes.txt",
]
on_postgres = pytest.mark.parametrize(
    "store", [pytest.param("postgres", marks=pytest.mark.real)], indirect=True
)


def as_on_another_machine(store):
    locations.disconnect(root := locations.root_of(store))
    shutil.rmtree(root.parent)


def process(*args, **options):
    command = [sys.executable, "-m", "conjure.cli", *args]
    return subprocess.run(command, capture_output=True, text=True, check=True, **options)


@pytest.fixture
def written(service, store):
    async def write():
        async with service() as sessions:
            await ask(sessions, "a", use("Write", path="notes.txt", content="kept\n"))
            await ask(sessions, "a", "long " * 20_000)

    asyncio.run(write())


@on_postgres
def test_every_reading_command_says_what_it_says_of_the_same_session_in_a_folder(store, written, tmp_path):
    conjure("copy", "a", "--store", store, "--to", folder := tmp_path / "folder")
    call = next(
        json.loads(line)["seq"]
        for line in conjure("log", "a", "--json", "--store", store).stdout.splitlines()
        if "call_started" in line
    )
    for name, *args in [*READING, ["request", call], ["diff", "a"]]:
        as_on_another_machine(store)
        ours, theirs = (conjure(name, "a", *args, "--store", where) for where in (store, folder))
        shown = ours.stdout.replace(f"a --store '{parse(store).shown}'", str(folder / "sessions/a"))
        assert shown == theirs.stdout != "", name
        assert PASSWORD not in ours.output
    [row], [same] = (report("sessions", "--store", where) for where in (store, folder))
    assert row == same | {"path": None, "updated": row["updated"]}
    assert "root" in conjure("tree", "latest", "--store", store).stdout


@on_postgres
def test_a_trace_is_sent_from_it_with_no_password(store, written, collector):  # noqa: F811
    as_on_another_machine(store)
    sent = report("trace", "a", "--store", store, "--content", "--endpoint", collector.url)
    assert sent["spans"] == len(collector.spans) and b"notes.txt" in collector.raw
    assert PASSWORD.encode() not in collector.raw


@on_postgres
def test_a_workflows_status_and_result_are_read_from_it(store, model):
    write_config(llms={"default": model.llm()})
    Path("flow.py").write_text('await agent("Hello.", phase="Greet")\nreturn 42')
    conjure("workflow", "run", "flow.py", "--session", "w", "--store", store)
    as_on_another_machine(store)
    assert "Greet" in conjure("workflow", "status", "w", "--store", store).stdout
    assert conjure("workflow", "result", "w", "--store", store).stdout == "42\n"


@on_postgres
def test_an_export_has_the_files_and_no_password(store, written):
    as_on_another_machine(store)
    conjure("export", "a", "--store", store, "--archive", "-o", "a.tar.gz")
    with tarfile.open("a.tar.gz") as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}
    assert files["a/workspaces/root/notes.txt"] == b"kept\n"
    assert not any(
        PASSWORD.encode() in data or b"127.0.0.1:" + store.split(":")[-1].encode() in data
        for data in files.values()
    )
    conjure("replay", "a.tar.gz", "--verify")


@on_postgres
def test_the_web_pages_are_served_from_it_in_the_background(store, written):
    as_on_another_machine(store)
    started = process("web", "--replay", "a", "--detach", "--no-browser", "--store", store)
    try:
        base, token = started.stdout.strip().split("/?token=")
        with httpx2.Client(
            base_url=base, headers={"Authorization": f"Bearer {token}"}, trust_env=False
        ) as client:
            pages = [client.get(f"/api/{path}") for path in PAGES]
        assert [page.status_code for page in pages] == [200] * len(PAGES)
        said = "".join(page.text for page in pages) + started.stderr
        assert "kept" in said and PASSWORD not in said and ":***@" in started.stderr
    finally:
        assert "Stopped" in process("quit", "--store", store).stdout


@on_postgres
def test_a_run_its_fork_and_an_undo_work_in_it(store, model):
    write_config(**desk.config_for(model.llm(), toolkits=[], permissions={"Write": "allow"}))
    first = report("run", "--session", "a", "--store", store, "-t", use("Write", path="a.txt", content="one"))
    as_on_another_machine(store)
    last = report("sessions", "--store", store)[0]["events"] - 1
    read = use("Read", path="a.txt")
    assert (
        "one" in report("fork", "a", "--at", last, "--session", "b", "--store", store, "-t", read)["result"]
    )
    as_on_another_machine(store)
    conjure("undo", "a", "--store", store)
    as_on_another_machine(store)
    assert "one" not in report("resume", "a", "--store", store, "-t", read)["result"]
    assert "one" in report("resume", "b", "--store", store, "-t", read)["result"]
    assert first["status"] == "done"


@pytest.mark.slow
@pytest.mark.parametrize("idle_s", [0, 600])
@in_a_loop
async def test_a_message_and_an_approval_from_the_command_line_reach_a_service(
    service, store, ledger, idle_s
):
    async def typed(*args, code=0):
        await until(lambda: idle_s or not desk.is_open(store, "a"))
        return await asyncio.to_thread(conjure, *args, "--store", store, code=code)

    async with service(idle_s=idle_s) as sessions:
        await ask(sessions, "a", "hello")
        if idle_s and not store.startswith("postgresql"):
            assert "open in another" in (await typed("send", "a", "root", "hello", code=1)).stderr
            return
        assert "stopped" not in (await typed("send", "a", "root", use("desk__refund", job="1"))).output
        await until(lambda: status_of(store, "a") == "waiting")
        await typed("approve", "a")
        await until(lambda: status_of(store, "a") == "done")
        await typed("pause", "a")
        await typed("send", "a", "root", use("Write", path="a.txt", content="one"))
        assert status_of(store, "a") == "paused"
        assert "Its service goes on" in (await typed("resume", "a", "--budget", "3")).stderr
        await until(lambda: status_of(store, "a") == "done")
        assert "a.txt" in (await typed("undo", "a")).output
    assert noted(ledger) == ["refund a 1"]


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_stored_session_is_copied_there_and_back_byte_for_byte(store, tmp_path, name):
    journals = sorted(path for path in (FROZEN / name).rglob("journal.jsonl") if "export" not in str(path))
    for number, journal in enumerate(journals[:4]):
        conjure("copy", journal.parent, "--to", store, "--session", f"s{number}")
        conjure("copy", f"s{number}", "--store", store, "--to", tmp_path / "back")
        assert (tmp_path / f"back/sessions/s{number}/journal.jsonl").read_bytes() == journal.read_bytes()
    assert len(report("sessions", "--store", store)) == 4


def test_a_damaged_session_is_not_copied_at_all(store, tmp_path):
    source = shutil.copytree(next((FROZEN / "format-2").rglob("journal.jsonl")).parent, tmp_path / "damaged")
    (source / "journal.jsonl").write_bytes(
        (source / "journal.jsonl").read_bytes().replace(b'"seq":5,', b'"seq":6,')
    )
    assert "line 6" in conjure("copy", source, "--to", store, code=1).stderr
    assert report("sessions", "--store", store) == []


def test_deleting_takes_a_whole_name_and_a_yes(store, written):
    assert "no session 'latest'" in conjure("delete", "latest", "--yes", "--store", store, code=2).stderr
    assert "add --yes" in conjure("delete", "a", "--store", store, code=2).stderr
    assert len(report("sessions", "--store", store)) == 1
    conjure("delete", "a", "--yes", "--store", store)
    assert report("sessions", "--store", store) == []
    assert not list(locations.root_of(store).rglob("notes.txt"))


@on_postgres
def test_looking_creates_nothing_and_a_refusal_shows_no_password(store, postgres):
    assert ":***@" in conjure("sessions", "--store", store).stderr
    assert query(store, "SELECT count(*) FROM pg_tables WHERE schemaname = 'public'") == [(0,)]
    wrong = conjure("sessions", "--store", store.replace(PASSWORD, "hunter22"), code=1).stderr
    assert "password authentication failed" in wrong and "hunter22" not in wrong
    missing = conjure("sessions", "--store", postgres.url("nowhere"), code=1).stderr
    assert '"nowhere" does not exist' in missing and PASSWORD not in missing
    in_query = re.sub(":[^/]*@", "@", store) + f"?password={quote(PASSWORD)}"
    assert "?password=***" in conjure("sessions", "--store", in_query).stderr


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgres://u:hunter22@h/d", "postgresql://u:***@h/d"),
        (" postgresql+psycopg://u:hunter22@h:5/d\n", "postgresql://u:***@h:5/d"),
        ("postgresql://u:hunter22?#:x@h/d", "postgresql://u:***@h/d"),
        (
            "postgresql://h/d?sslmode=require&password=hunter22@x",
            "postgresql://h/d?sslmode=require&password=***",
        ),
        ("postgresql://h:5/d?user=me@example.org", "postgresql://h:5/d?user=me@example.org"),
        ("postgresql:///d", "postgresql:///d"),
    ],
)
def test_a_url_is_shown_without_its_password(url, shown):
    assert parse(url).shown == shown and "hunter22" not in repr(parse(url))


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://u:hun@ter22@127.0.0.1:1/d",
        "postgresql://u:hun/ter22@127.0.0.1:1/d",
        "postgresql://u:hun%ter22@127.0.0.1:1/d",
        "postgresql://u:hunter22@127.0.0.1:1/d?nonsense=1",
        "postgresql://u:hunter22@[::1/d",
        "redis://u:hunter22@127.0.0.1:1",
        "host=127.0.0.1 port=1 password=hunter22",
    ],
)
def test_a_wrong_url_is_refused_without_being_quoted_or_made_a_folder(url, place):
    assert "ter22" not in conjure("sessions", "--store", url, code=2).output
    for command in ("tree", "sessions", "check", "web") if url.startswith("postgres") else ():
        assert "ter22" not in conjure(command, url, code=2).output
    assert not list(place.iterdir())


def test_a_config_cannot_hold_the_url_since_sessions_record_their_config(model):
    write_config(
        llms={"default": model.llm()}, runtime={"store_dir": "postgresql://u:hunter22@127.0.0.1:1/d"}
    )
    said = conjure("check", code=2).output
    assert "CONJURE_STORE" in said and "hunter22" not in said
    with pytest.raises(ConfigError, match="not a redis"):
        locations.root_of("redis://127.0.0.1:1")


@pytest.mark.slow
def test_without_the_extra_a_folder_serves_and_a_url_says_what_to_install():
    program = """
import asyncio, sys
sys.modules["psycopg"] = None
from conjure.aio import Sessions
async def ask(store):
    config = {"llms": {"default": {"provider": "offline"}}, "root": {"role_prompt": "Help."}}
    async with Sessions(config, store=store) as sessions, sessions.open("a") as rt:
        await rt.ask("root", "hello")
        print("answered")
for store in ("folder", "postgresql://127.0.0.1:1/d"):
    asyncio.run(ask(store))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "answered\n" and "needs the 'postgres' extra. Run:" in done.stderr
