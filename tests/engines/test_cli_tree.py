"""The real Claude Code and Codex in a real runtime, with a clean environment and a scripted model."""

import io
import json
import os
import random
import re
import subprocess
import sys

import pytest
import uvloop
from PIL import Image

from conjure import File, Runtime
from conjure.aio import Sessions
from conjure.kernel import events as ev
from conjure.orgs import start_org
from conjure.testing.server import ModelServer, call, hang
from tests.engines.clis import KEY, MODELS, both, env_for, options_for, ours, processes_in, said, shell
from tests.providers.test_attachments import SCAN
from tests.tools.watch import until

pytestmark = pytest.mark.real
WRITING = {"Write": "allow", "Edit": "allow", "Bash": "allow"}
WITHOUT_THE_SDK = (
    "import sys; sys.modules['claude_agent_sdk'] = None; from conjure.cli.commands.main import main; main()"
)


class Tree:
    def __init__(self, folder, server):
        self.folder, self.server = folder, server
        self.work, self.session = folder / "work", folder / "store" / "sessions" / "s"
        self.work.mkdir()
        self.engines = {engine: options_for(engine, server) for engine in MODELS}
        self.codex = folder / "codex"
        self.codex.symlink_to(self.engines["codex"]["command"])
        self.engines["codex"]["command"] = "./codex"

    def config(self, engine, **root):
        root = {"role_prompt": "You are the BOSS.", "engine": engine, "sandbox_dir": "work", **root}
        root = {"tools": ["primitive", "filesystem"], "permissions": WRITING, "budget": 50, **root}
        llms = {"default": self.server.llm(api_key_env="DUMMY_KEY")}
        config = {"llms": llms, "engines": self.engines, "root": root, "runtime": {"store_dir": "store"}}
        (self.folder / "conjure.yaml").write_text(json.dumps(config))
        return self.folder / "conjure.yaml"

    def start(self, engine, **root):
        return Runtime.from_config(self.config(engine, **root), session_id="s")

    def events(self, kind):
        return [event for event in Runtime.replay(self.session).events() if isinstance(event, kind)]

    def check_the_log_stands_alone(self):
        """No process remains, and the log is verified where neither CLI can be found."""
        until(lambda: not processes_in(self.folder))
        log = (self.session / "journal.jsonl").read_text()
        assert KEY not in log and str(self.folder) not in log
        self.codex.unlink()
        requests = len(self.server.requests)
        argv = [sys.executable, "-c", WITHOUT_THE_SDK, "replay", str(self.session), "--verify"]
        verified = subprocess.run(
            argv, env={"PATH": "", "HOME": os.environ["HOME"]}, capture_output=True, text=True
        )
        assert verified.returncode == 0, verified.stdout + verified.stderr
        assert len(self.server.requests) == requests and not self.server.rejected


@pytest.fixture
def tree(tmp_path, monkeypatch):
    with ModelServer(key=KEY) as server:
        tree, env = Tree(tmp_path, server), env_for(tmp_path)
        for name in set(os.environ) - {"PYTEST_CURRENT_TEST"}:
            monkeypatch.delenv(name)
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        yield tree


def engine_of(request):
    return {"anthropic": "claude_agent", "responses": "codex"}.get(request.wire)


def test_one_tree_spans_claude_code_codex_and_the_api(tree):
    def respond(request):
        engine, role = engine_of(request), request.system
        if engine is None:
            return "from the api"
        if "BOSS" in role:
            spec = {"role_prompt": "You are the MIDDLE.", "model": "codex/mock-model"}
            steps = [
                call("Write", file_path=str(tree.work / "boss.txt"), content="1"),
                ours(engine, "Call", body="a", spec=spec),
            ]
        elif "MIDDLE" in role:
            steps = [
                shell(engine, "cp boss.txt middle.txt"),
                ours(engine, "Call", body="b", spec={"role_prompt": "You are left on auto."}),
                ours(engine, "Call", body="c", spec={"role_prompt": "You are the last.", "llm": "default"}),
            ]
        else:
            return "from auto"
        return (
            steps[request.steps]
            if request.steps < len(steps)
            else f"{tree.work}/x: {request.results[0].text}"
        )

    tree.server.respond = respond
    with tree.start("claude_agent") as rt:
        assert "from the api" in rt.ask("root", "Go.", timeout_s=200)
        assert rt.wait_quiet(timeout_s=60)
    engines = {event.agent: event.engine for event in tree.events(ev.Spawned)}
    assert engines == {"root": "claude_agent", "root/1": "codex", "root/1/1": "codex", "root/1/2": "api"}
    assert (tree.work / "middle.txt").read_text() == "1"
    assert [event.name for event in tree.events(ev.ToolRequested)] == ["Write", "Call", "Call", "Call"]
    [seen] = tree.events(ev.Noted)
    assert (seen.by, seen.kind) == ("root/1", "observed_tool") and "cp boss.txt" in seen.data["args"][
        "command"
    ]
    finished = [event for event in tree.events(ev.CallFinished) if event.nesting != "outer"]
    assert all(event.charge > 0 and not event.estimated for event in finished)
    assert len(finished) == len(tree.server.requests)
    assert Runtime.replay(tree.session).state.accounts["root"].usage == tree.server.usage
    tree.check_the_log_stands_alone()


@both
def test_a_large_photo_and_a_scan_are_shown_and_can_be_asked_for_again(tree, engine):
    def respond(request):
        handles = re.findall(r'handle is "(.*?)"', said(request))
        return (
            ours(engine, "ReadOutput", handle=handles[request.steps] + ":1" * request.steps)
            if request.steps < 2
            else "seen"
        )

    noise = Image.frombytes("RGB", (3000, 1500), random.Random(0).randbytes(3000 * 1500 * 3))
    noise.save(photo := io.BytesIO(), "png")
    tree.server.respond, tree.engines["codex"]["vision"] = respond, True
    with tree.start(engine) as rt:
        files = [File(data=photo.getvalue()), File(data=SCAN.data)]
        assert rt.ask("root", ["Look.", *files], timeout_s=200) == "seen"
        [side] = {model.sight.image_px for model in rt.state.settings.models if model.engine == engine}
    first, second, third = tree.server.requests
    assert 1000 < first.files[0].size[0] <= side
    assert [len(file.pages) for file in first.files[1:]] == ([2] if engine == "claude_agent" else [0, 0])
    assert [file.size for file in second.results[0].files] == [first.files[0].size]
    assert [file.media_type for file in third.results[0].files] == ["image/png"] * 2
    tree.check_the_log_stands_alone()


@both
def test_a_command_that_the_user_denies_is_not_run(tree, engine):
    tree.server.respond = lambda request: "gave up" if request.results else shell(engine, "touch ran")
    with tree.start(engine, permissions=WRITING | {"Bash": "ask"}) as rt:
        rt.send("root", "Go.")
        [asked] = until(
            lambda: [event for event in rt.events() if isinstance(event, ev.ApprovalRequested)], 200
        )
        rt.approve(asked.call, "deny", "Not today.")
        assert rt.wait_quiet(timeout_s=200)
    assert len(tree.server.requests) == 2 and not (tree.work / "ran").exists()
    assert tree.events(ev.ToolFinished)[0].outcome["code"] == "denied"
    tree.check_the_log_stands_alone()


def test_an_agent_denied_bash_gets_no_shell_by_spawning(tree):
    def respond(request):
        engine = engine_of(request)
        child = {"role_prompt": "You are a child."}
        steps = [shell(engine, "touch ran")]
        if "BOSS" in request.system:
            steps += [
                ours(engine, "Call", body="a", spec={**child, "engine": name}) for name in ("codex", engine)
            ]
        return steps[request.steps] if request.steps < len(steps) else "done"

    tree.server.respond = respond
    with tree.start("claude_agent", permissions=WRITING | {"Bash": "deny"}) as rt:
        rt.ask("root", "Go.", timeout_s=200)
    assert [event.engine for event in tree.events(ev.Spawned)] == ["claude_agent"] * 2
    assert "must hold Bash" in said(tree.server.requests[-1]) and not (tree.work / "ran").exists()
    assert not any("Bash" in request.tools for request in tree.server.requests)
    tree.check_the_log_stands_alone()


@both
def test_an_interrupt_ends_the_turn_but_not_the_conversation(tree, engine):
    tree.server.respond = lambda request: "back" if "Again." in said(request) else hang()
    with tree.start(engine) as rt:
        rt.send("root", "Remember the heron.")
        tree.server.wait_for(lambda: tree.server.requests, 200)
        rt.interrupt("root")
        assert rt.ask("root", "Again.", timeout_s=200) == "back"
    assert "Remember the heron." in said(tree.server.requests[-1])
    cut, turn = tree.events(ev.CallFailed)
    assert (cut.fault.kind, cut.estimated, turn.charge) == ("interrupted", True, 0)
    tree.check_the_log_stands_alone()


@both
def test_a_killed_run_resumes_its_conversation_and_repeats_no_command(tree, engine):
    def respond(request):
        if "Third." in said(request):
            return "back"
        if "Second." in said(request):
            return shell(engine, "echo once >> count; sleep 600")
        return "noted" if request.results else shell(engine, "echo her''on")

    tree.server.respond = respond
    script = (
        "import sys, conjure; rt = conjure.Runtime.from_config(sys.argv[1], session_id='s');"
        "rt.ask('root', 'First.'); rt.ask('root', 'Second.')"
    )
    count = tree.work / "count"
    with subprocess.Popen([sys.executable, "-c", script, tree.config(engine)], cwd=tree.folder) as run:
        try:
            until(lambda: run.poll() is not None or (count.exists() and count.read_text()), 200)
        finally:
            run.kill()
    until(lambda: not processes_in(tree.folder))
    with Runtime.resume(tree.session) as rt:
        assert rt.ask("root", "Third.", timeout_s=200) == "back"
    # Only the engine's own conversation holds a command's output.
    assert any("heron" in m.text for m in tree.server.requests[-1].messages if m.role == "tool")
    assert count.read_text() == "once\n" and [path.name for path in tree.work.iterdir()] == ["count"]
    assert [event.code for event in tree.events(ev.TurnEnded)] == [None, "interrupted", None]
    tree.check_the_log_stands_alone()


def test_an_org_with_a_role_on_each_engine_reaches_consensus(tree):
    def respond(request):
        engine = engine_of(request)
        if request.turn_steps:
            return "Done."
        if engine == "claude_agent":
            plan = "Ship, with tests." if "It has no tests." in said(request) else "Ship."
            return ours(engine, "Submit", content=plan, name="plan.md")
        ballot = {"approve": engine is None or "with tests" in said(request), "reason": "It has no tests."}
        return ours(engine, "Vote", **ballot) if engine else call("Vote", **ballot)

    tree.server.respond = respond
    agents = [
        {"role": "Lead", "engine": "claude_agent"},
        {"role": "Tester", "engine": "codex", "reports_to": "Lead", "permissions": {"Bash": "allow"}},
        {"role": "Writer", "reports_to": "Lead"},
    ]
    config = json.loads(tree.config("api").read_text())
    del config["root"]
    config["org"] = {"deliberation": "consensus", "agents": agents}
    (tree.folder / "conjure.yaml").write_text(json.dumps(config))
    with Runtime.from_config(tree.folder / "conjure.yaml", session_id="s") as rt:
        start_org(rt, "Ship it.")
        assert rt.wait_settled(timeout_s=300) == "done"
    assert [event.engine for event in tree.events(ev.Spawned)][1:] == ["claude_agent", "codex", "api"]
    assert [path.read_text() for path in tree.folder.rglob("plan.md")] == ["Ship, with tests."]
    votes = [mail.body["approve"] for mail in tree.events(ev.Sent) if mail.from_ == "root/2"]
    assert votes == [False, True]
    tree.check_the_log_stands_alone()


def test_check_says_that_neither_cli_is_logged_in(tree):
    tree.engines = {"claude_agent": {}, "codex": {"command": "./codex"}}
    argv = [sys.executable, "-m", "conjure.cli", "check", tree.config("claude_agent")]
    checked = subprocess.run(argv, cwd=tree.folder, capture_output=True, text=True)
    report = " ".join((checked.stdout + checked.stderr).split())
    assert checked.returncode != 0 and "claude auth login" in report and "codex login" in report


@both
def test_the_projects_instructions_arrive_once_masked_and_logged(tree, engine):
    (tree.work / "AGENTS.md").write_text(f"Indent with tabs. The key is {KEY}.")
    (tree.work / "CLAUDE.md").write_text("Spell as in @style.md")
    (tree.work / "style.md").write_text("Write colour.")
    tree.server.respond = lambda request: "done"
    with tree.start(engine) as rt:
        assert [rt.ask("root", task, timeout_s=120) for task in ("One.", "Two.")] == ["done", "done"]
    for request in (tree.server.requests[0], tree.server.requests[-1]):
        sent = json.dumps(request.body)
        assert [sent.count(text) for text in ("Indent with tabs.", "Write colour.", KEY)] == [1, 1, 0]
    assert sorted(tree.events(ev.FolderListed)[0].instructions) == ["AGENTS.md", "CLAUDE.md", "style.md"]
    tree.check_the_log_stands_alone()


@both
def test_it_works_in_a_service_and_keeps_its_conversation_when_it_is_put_away(tree, engine):
    async def ask_twice():
        for text in ("first", "second"):
            async with Sessions(tree.config(engine, sandbox_dir=None)) as sessions, sessions.open("s") as rt:
                assert await rt.ask("root", text) == "done"
                assert (rt.workspace / "made.txt").read_text() == "1\n"

    tree.server.respond = lambda request: "done" if request.steps else shell(engine, "echo 1 >> made.txt")
    uvloop.run(ask_twice())
    tree.check_the_log_stands_alone()
