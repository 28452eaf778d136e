"""`conjure request`, against what the model's server really received."""

import json
import shlex
from pathlib import Path

import pytest

from conjure import File, Runtime
from conjure.cli.server.serving import serve
from conjure.interpreters.records.requests import Inspection
from conjure.kernel import machine
from conjure.testing.server import ModelServer, call, http_error, say
from tests.cli.shell import conjure, report, write_config
from tests.engines.fake_managed import FakeManaged
from tests.inputs import samples
from tests.orgs.office import tiers
from tests.web.pasts import get, lines, served

WAIT = 100
FROZEN = Path(__file__).parents[1] / "frozen" / "format-1" / "sessions"


@pytest.fixture(autouse=True)
def keys(place, monkeypatch):
    for name, value in samples.KEY.items():
        monkeypatch.setenv(name, value)


def starts(folder):
    return [event for event in Runtime.replay(folder).events() if event.wire == "call_started"]


def assert_as_sent(folder, server):
    """Every call, as the command line derives it."""
    found = [Inspection.read(folder, start.seq) for start in starts(folder)]
    assert not server.rejected
    assert [one.wire_body() for one in found] == [request.body for request in server.requests]
    assert all(one.derived.is_exact for one in found)
    return [one.report() for one in found]


def reader(request):
    if not request.tools:
        return "A summary."
    if request.turn_steps:
        return "Read. " + "More words. " * 250
    return call("py__lines").thinking("I should read it.")


@pytest.mark.slow
@pytest.mark.parametrize("provider", ["anthropic", "openai", "openai_compatible"])
def test_each_request_is_the_one_that_the_server_received(provider, monkeypatch):
    monkeypatch.setattr(machine, "PRUNE_AFTER", 10)
    toolkits = {"py": [lines]}
    with ModelServer(reader) as server:

        def configure(**root):
            llms = {"default": server.llm(provider, context_window=9000, vision=True)}
            root = {"role_prompt": "Read.", "tools": [], "toolkits": ["py"], **root}
            write_config(llms=llms, root=root, runtime={"durability": "os"})

        configure()
        with Runtime.from_config("conjure.yaml", session_id="s", toolkits=toolkits) as rt:
            rt.ask("root", ["Look.", File(data=samples.picture(), name="a.png")], timeout_s=WAIT)
            for number in range(4):
                rt.ask("root", f"Again, {number}.", timeout_s=WAIT)
        configure(role_prompt="Read with care.", settings={"temperature": 0.5})
        with Runtime.resume(rt.session_dir, toolkits=toolkits) as rt, serve(rt) as web:
            rt.ask("root", "After the change.", timeout_s=WAIT)
            rt.set_budget(rt.state.accounts["root"].total / 1e9 + 0.045)
            server.respond = lambda request: "Short."
            rt.ask("root", "With little money.", timeout_s=WAIT)
            bodies = [get(web, f"request_wire?call={start.seq}") for start in starts(rt.session_dir)]
            assert bodies == [request.body for request in server.requests]
            assert "pruned" in {event.wire for event in rt.events()}
    reports = assert_as_sent(rt.session_dir, server)
    changes = [line for one in reports if one["changes"] for line in one["changes"]["lines"]]
    assert "compaction" in {one["kind"] for one in reports}
    assert any("after a compaction" in line for line in changes)
    assert {"temperature went from unset to 0.5.", "The system prompt changed."} <= set(changes)
    assert any("max_tokens was lowered" in note for one in reports for note in one["notes"])
    assert reports[0]["request"]["messages"][-1]["files"][0]["name"] == "a.png"
    assert "characters left out" in reports[1]["request"]["messages"][-1]["tool_uses"][0]["result"]
    assert sum(one["cost_usd"] for one in reports) == pytest.approx(server.cost)


@pytest.mark.slow
def test_a_routers_calls_a_search_and_a_failed_attempt():
    failures = [http_error(500, "Busy.")]

    def respond(request):
        if request.search:
            return say("In March.").citing(("Launch", "https://example.org/launch"))
        if not request.tools:
            return json.dumps({"kind": "routine", "reason": "Easy.", "verdict": "pass", "passed": True})
        if request.turn_steps:
            return failures.pop() if failures else "Done."
        return call("WebSearch", query="the launch")

    with ModelServer(respond) as server:
        llms = tiers(server) | {"default": server.llm(**samples.CLAUDE)}
        routing = {"cheap": "small", "strong": "default"}
        write_config(llms=llms, root={"role_prompt": "Find.", "tools": ["web"], "routing": routing})
        with Runtime.from_config("conjure.yaml", auto_approve=True) as rt:
            rt.ask("root", "When?", timeout_s=WAIT)
    reports = assert_as_sent(rt.session_dir, server)
    assert {one["kind"] for one in reports} == {"router's choice", "step", "search", "router's check"}
    failed, again = next(
        pair for pair in zip(reports, reports[1:], strict=False) if pair[0]["status"] == "failed"
    )
    assert "Busy." in failed["reply"]["error"]
    assert (again["attempt"], again["changes"]["lines"]) == (2, ["Nothing: it is the same request again."])


@pytest.mark.slow
def test_an_outside_engines_turn_is_what_it_was_handed(monkeypatch):
    monkeypatch.setenv("DUMMY_KEY", FakeManaged.KEY)
    with FakeManaged(lambda session: "An answer.") as fake:
        engines = {"managed": {"base_url": fake.url, "api_key_env": "DUMMY_KEY"}}
        write_config(engines=engines, root={"role_prompt": "boss", "engine": "managed"})
        conjure("run", "--task", "One.", "--session", "s")
        conjure("resume", "s", "--task", "Two.")
        conjure("fork", "s", "--at", starts(".conjure/store/sessions/s")[-1].seq - 1, "--session", "f")
        heard = [text for session in fake.sessions for text in session.prompts]
    seqs = [[start.seq for start in starts(f".conjure/store/sessions/{name}")] for name in "sf"]
    reports = [*(report("request", "s", seq) for seq in seqs[0]), report("request", "f", seqs[1][-1])]
    assert [one["request"]["messages"][0]["text"] for one in reports] == heard
    assert "YOU: An answer." in heard[-1], "a fork's engine is given a recap"
    assert all(one["exact"] and "handed to the engine" in one["notes"][0] for one in reports)
    assert "no wire body" in conjure("request", "s", seqs[0][0], "--wire", code=2).stderr


def test_the_command_prints_a_request_and_its_fork_makes_the_same_one():
    with ModelServer(
        lambda request: "Two\x1b[2J." if request.turn_steps else call("Glob", pattern="*")
    ) as server:
        write_config(llms={"default": server.llm()}, root={"role_prompt": "Lead.", "tools": ["Glob"]})
        conjure("run", "--task", f"Look in {Path.cwd()}.", "--session", "s")
        first, second = (start.seq for start in starts(".conjure/store/sessions/s"))
        text = conjure("request", "s", second).stdout
        for part in (
            "Exact:",
            f"since the call at event {first}",
            "1 message added",
            "[Call] Glob",
            "Two\\x1b",
        ):
            assert part in text
        assert json.loads(conjure("request", "s", second, "--wire").stdout) == server.requests[1].body
        conjure(*shlex.split(text.splitlines()[-1])[1:])
        assert [request.body for request in server.requests[2:]] == [server.requests[1].body]
    near = f"event {first} (root, step) and event {second} (root, step)"
    assert near in conjure("request", "s", first + 1, code=2).stderr
    assert f"nearest starts at event {second} " in conjure("request", "s", 10**9, code=2).stderr

    conjure("export", "s", "-o", "scrubbed")
    conjure("export", "s", "-o", "whole", "--no-scrub")
    scrubbed = report("request", "./scrubbed", first)
    assert not scrubbed["exact"] and "scrubbed" in scrubbed["verdict"]
    assert "cannot be forked" in scrubbed["fork"]["obstacle"]
    assert report("request", "./whole", first)["exact"]


def test_an_older_format_is_exact_only_where_its_digest_says_so():
    reports = [report("request", FROZEN / "tree", start.seq) for start in starts(FROZEN / "tree")]
    assert any(not one["exact"] for one in reports)
    assert all(one["exact"] or "format 1" in one["verdict"] for one in reports)
    assert all(one["request"]["messages"] for one in reports)


def test_the_chat_of_an_older_format_opens_after_a_compaction():
    compacted = next(e for e in Runtime.replay(FROZEN / "kernel").events() if e.wire == "compacted")
    with served(FROZEN / "kernel") as web:
        entries = get(web, f"chat?agent={compacted.agent}")["entries"]
    assert "compacted" in {entry["seen"]["kind"] for entry in entries if entry["seen"]}


@pytest.mark.slow
def test_a_session_with_no_call_says_so():
    conjure("demo")
    assert "no model call" in conjure("request", "latest", 3, code=2).stderr
