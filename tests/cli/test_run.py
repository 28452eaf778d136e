import json
import re
import shlex
from pathlib import Path

import pytest

from conjure.testing.server import ModelServer, call, calls, http_error
from tests.cli.shell import conjure, report, write_config

STORE = Path(".conjure/store/sessions")


def team(req):
    if "worker" in req.system:
        return f"{req.model} did it"
    if not req.results:
        return call("Call", body="do it", spec={"role_prompt": "worker"})
    return f"{req.results[0].json['result']}, for {req.last_user.split()[-1]}"


@pytest.fixture
def server():
    with ModelServer(team) as server:
        configure(server)
        yield server


def configure(server, path="conjure.yaml", llm=None, **root):
    llms = {
        "default": server.llm(max_tokens=300, **llm or {}),
        "other": server.llm(model="second", max_tokens=300),
    }
    write_config(path, llms=llms, runtime={"durability": "os"}, root={"role_prompt": "boss", **root})


def obey(output, word, code=0):
    """Runs the command that the output suggests."""
    command = re.search(rf"conjure ({word} .*?)(?:    |$)", output, re.M)
    assert command, output
    return conjure(*shlex.split(command[1]), code=code)


def test_the_answer_goes_to_stdout_and_the_progress_to_stderr(server):
    result = conjure("run", "--task", "ann", "--session", "one")
    assert result.stdout == "test-model did it, for ann\n"
    assert result.stderr.startswith("Session one · default/test-model · budget $10.00\n")
    assert "root spawned root/1" in result.stderr
    assert "\x1b" not in result.output


def test_run_and_replay_report_the_same_object_and_the_cost_is_the_server_s(server):
    ran = json.loads(conjure("run", "--task", "-", "--json", input="\ufeffbéa\r\n").stdout)
    assert list(ran) == [
        "session",
        "status",
        "reason",
        "result",
        "cost_usd",
        "tokens",
        "agents",
        "estimated_usd",
        "failed",
        "questions",
    ]
    assert (ran["status"], ran["result"], ran["agents"]) == ("done", "test-model did it, for béa", 2)
    assert ran["cost_usd"] == pytest.approx(server.cost)
    assert report("replay", "latest") == report("replay", "latest", "--verify") == ran
    assert report("replay", "latest", "--until", 2)["result"] is None
    assert "└─ root/1" in conjure("replay", "latest").stdout
    assert "no event 9999" in conjure("replay", "latest", "--until", 9999, code=2).stderr
    assert len(server.requests) == 3


def test_an_answer_cannot_drive_the_terminal_or_leak_a_key(server, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "dummy-secret-value")
    server.respond = lambda req: "[bold]\x1b]0;title\x07 ${X}"
    result = conjure("run", "--task", "use dummy-secret-value", "--session", "one")
    assert result.stdout == "[bold]\\x1b]0;title\\x07 ${X}\n"
    assert "\x1b" not in result.stderr
    stored = "".join(path.read_text() for path in (STORE / "one").glob("*.json*"))
    assert "dummy-secret" not in result.output + stored


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (("--task", " "), "empty"),
        (("--task", "x", "--budget", "1,000"), "--budget: a comma"),
        (("--task", "x", "--model", "secnod"), "Did you mean 'second'"),
        (("--task", "x", "--deliberation", "consensus"), "with an org"),
        (("--task", "x", "--session", "../out"), "cannot name a session"),
        (("summarise the news", "--task", "x"), "put --task before it"),
    ],
)
def test_bad_usage_exits_2_and_leaves_no_session(server, args, words):
    assert words in conjure("run", *args, code=2).stderr
    assert not STORE.exists()


def test_with_no_config_or_key_only_a_dry_run_works():
    assert "conjure config set" in conjure("run", "--task", "x", code=2).stderr
    assert "not a model" in conjure("run", "--task", "x", "--dry-run").stdout


def test_a_config_with_only_an_outside_engine_needs_no_llm():
    write_config(models={"default": "codex/gpt-6.2-sol"}, root={"role_prompt": "x"})
    assert "npm install" in conjure("run", "--task", "x", code=2).stderr


def test_a_dry_run_calls_no_model_even_when_resumed(server):
    assert "not a model" in report("run", "--task", "x", "--dry-run")["result"]
    assert "not a model" in report("resume", "latest", "--task", "y")["result"]
    assert server.requests == []


def test_the_default_budget_gives_way_to_none_and_to_an_unpriced_model(server):
    assert "no budget" in conjure("run", "--task", "x", "--budget", "None").stderr
    configure(server, budget="none")
    assert "no budget" in conjure("run", "--task", "x").stderr
    configure(server, llm={"pricing": None})
    assert report("run", "--task", "x")["cost_usd"] is None
    assert "no known price" in conjure("run", "--task", "x", "--budget", "$1", code=2).stderr


def test_model_flag_reaches_the_whole_tree(server):
    conjure("run", "--task", "x", "--model", "second")
    assert {request.model for request in server.requests} == {"second"}


def test_a_spent_budget_exits_3_and_the_printed_command_continues(server, tmp_path):
    paused = conjure("run", "--task", "ann", "--budget", "0.001", "--store", tmp_path / "my store", code=3)
    assert (paused.stdout, server.requests) == ("", [])
    assert obey(paused.stderr, "resume").stdout == "test-model did it, for ann\n"


def test_a_child_s_ceiling_is_raised_by_the_printed_command(server):
    spec = {"role_prompt": "worker", "budget": 0.001}
    server.respond = lambda req: (
        "fine" if "worker" in req.system or req.steps else call("Spawn", **spec, initial_message="go")
    )
    paused = conjure("run", "--task", "x", code=3)
    assert "--agent root/1" in paused.stderr
    obey(paused.stderr, "resume")
    assert any("worker" in request.system for request in server.requests)


def test_a_missing_key_fails_and_the_run_resumes_once_it_is_saved(server):
    server.key = "dummy-key-one"
    configure(server, llm={"api_key_env": "MY_KEY"})
    failed = conjure("run", "--task", "ann", code=1)
    assert "conjure config set MY_KEY" in failed.stderr
    conjure("config", "set", "MY_KEY", server.key)
    assert obey(failed.stderr, "resume").stdout == "test-model did it, for ann\n"


def test_a_rejected_request_exits_1_with_the_cause(server):
    server.respond = lambda req: http_error(400, "no such parameter")
    failed = report("run", "--task", "x", code=1)
    assert failed["status"] == "failed"
    assert "no such parameter" in failed["reason"]


def test_a_finished_session_resumes_only_with_new_input(server):
    conjure("run", "--task", "ann", "--session", "one")
    before = (STORE / "one/journal.jsonl").read_bytes()
    assert "already finished" in conjure("resume", "one").stderr
    assert (STORE / "one/journal.jsonl").read_bytes() == before
    assert conjure("resume", "one", "--task", "bob").stdout.endswith("for bob\n")
    assert "ann" in server.requests[-1].messages[0].text
    obey(conjure("send", "one", "root", "cy").stderr, "resume")
    assert report("replay", "one", "--verify")["result"].endswith("for cy")
    assert "no agent 'nobody'" in conjure("send", "one", "nobody", "hi", code=2).stderr


@pytest.fixture
def writer(server):
    def respond(req):
        writes = [
            ("Write", {"path": name, "content": "hello\n"}) for name in req.last_user.split()[-1].split(",")
        ]
        return " ".join(result.text for result in req.results) if req.results else calls(*writes)

    server.respond = respond
    configure(server, tools=["Write"], sandbox_dir="work")


def test_with_nobody_to_ask_a_run_exits_4_until_it_is_approved(writer):
    waiting = conjure("run", "--task", "a.txt", code=4)
    assert "│ +hello" in waiting.stderr
    assert report("resume", "latest", code=4)["status"] == "waiting"
    approved = obey(waiting.stderr, "approve")
    assert "Nothing" in conjure("approve", "latest", code=2).stderr
    assert not Path("work/a.txt").exists()
    obey(approved.stderr, "resume")
    assert Path("work/a.txt").read_text() == "hello\n"
    conjure("replay", "latest", "--verify")


def test_a_denial_reaches_the_model_with_its_reason(writer):
    conjure("run", "--task", "a.txt", code=4)
    assert "is not waiting" in conjure("deny", "latest", "root@9.9.9", code=2).stderr
    conjure("deny", "latest", "--reason", "not today")
    assert "not today" in conjure("resume", "latest").stdout
    assert not Path("work/a.txt").exists()


@pytest.mark.slow
def test_any_call_covers_the_tool_s_later_calls(writer):
    conjure("run", "--task", "a.txt,b.txt", code=4)
    assert report("approve", "latest", "--any-call", "--all")["waiting"] == 0
    conjure("resume", "latest")
    conjure("resume", "latest", "--task", "c.txt")
    assert sorted(path.name for path in Path("work").iterdir()) == ["a.txt", "b.txt", "c.txt"]


def test_auto_approve_opens_ask_and_never_deny(writer, server):
    conjure("run", "--task", "a.txt", "--auto-approve")
    configure(server, tools=["Write"], sandbox_dir="work", permissions={"Write": "deny"})
    conjure("run", "--task", "b.txt", "--auto-approve")
    assert [path.name for path in Path("work").iterdir()] == ["a.txt"]


def seq_of(session, kind, **fields):
    lines = map(json.loads, (STORE / session / "journal.jsonl").read_text().splitlines())
    return next(line["seq"] for line in lines if line["type"] == kind and fields.items() <= line.items())


def test_a_fork_pays_only_for_what_follows_and_diff_shows_where_it_parts(server):
    conjure("run", "--task", "ann", "--session", "one")
    before = (STORE / "one/journal.jsonl").read_bytes()
    at = seq_of("one", "call_started", agent="root/1") - 1
    forked = conjure("fork", "one", "--at", at, "--model", "second", "--session", "two")
    assert forked.stdout == "second did it, for ann\n"
    assert [request.model for request in server.requests[3:]] == ["second", "second"]
    assert (STORE / "one/journal.jsonl").read_bytes() == before
    conjure("replay", "two", "--verify")
    shown = obey(forked.stderr, "diff").stdout
    assert "-test-model did it, for ann\n+second did it, for ann" in shown
    assert "was given the model other/second" in shown
    assert [agent["address"] for agent in report("diff", "one", "two")["agents"]] == ["root", "root/1"]


def test_a_fork_can_take_another_model_and_budget_at_once(server):
    conjure("run", "--task", "ann", "--session", "one")
    at = seq_of("one", "call_started", agent="root/1") - 1
    fork = ("fork", "one", "--at", at, "--model", "second")
    assert report(*fork, "--budget", "0", code=3)["status"] == "paused" and len(server.requests) == 3
    assert report(*fork, "--budget", "2")["result"] == "second did it, for ann"


@pytest.mark.slow
def test_a_fork_can_take_another_task_and_prompt(server):
    conjure("run", "--task", "ann", "--session", "one")
    configure(server, "new.yaml", role_prompt="a sterner boss")
    at = seq_of("one", "sent") - 1
    assert "no task yet" in conjure("fork", "one", "--at", at, code=2).stderr
    assert "cannot be forked" in conjure("fork", "one", "--at", 9999, code=2).stderr
    assert [path.name for path in STORE.iterdir() if path.is_dir()] == ["one"]
    for start in (at, 1):
        forked = conjure("fork", "one", "--at", start, "--task", "bob", "--config", "new.yaml")
        assert forked.stdout.endswith("for bob\n")
        assert "a sterner boss" in server.requests[-1].system


def test_two_runs_that_did_the_same_do_not_differ(server):
    for name, task in (("one", "ann"), ("two", "ann"), ("three", "bob")):
        conjure("run", "--task", task, "--session", name)
    assert report("diff", "one", "two")["same"]
    parting = report("diff", "one", "three")["parting"]
    assert [event["text"] for event in parting] == ["@user asked root: ann", "@user asked root: bob"]


def test_diff_shows_a_difference_that_lies_deep_in_a_long_message(server):
    for name in ("ann", "bob"):
        conjure("run", "--task", f"{'word ' * 100}{name}", "--session", name)
    first, second = report("diff", "ann", "bob")["parting"]
    assert "word ann" in first["text"]
    assert "word bob" in second["text"]


def test_verify_fails_on_an_altered_prompt_and_on_damage(server):
    conjure("run", "--task", "ann", "--session", "one")
    assert "alters no request" in conjure("replay", "one", "--verify", "--config", "conjure.yaml").stderr
    configure(server, "new.yaml", role_prompt="a sterner boss")
    assert "\n+a sterner boss" in conjure("replay", "one", "--verify", "--config", "new.yaml", code=1).stderr
    journal, line = STORE / "one/journal.jsonl", seq_of("one", "sent") + 1
    journal.write_text(journal.read_text().replace('"ann"', '"Ann"', 1))
    for command in (("replay", "one", "--verify"), ("resume", "one"), ("diff", "one", "one")):
        assert f"line {line}" in conjure(*command, code=1).stderr.lower()
