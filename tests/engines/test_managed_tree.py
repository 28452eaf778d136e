"""Managed agents in a real runtime: its kernel, log, budgets, resume and fork."""

from pathlib import Path

import pytest

from conjure import AgentSpec, ConjureError, File, Runtime
from conjure.cli.terminal.run_view import next_steps
from conjure.interpreters.config.load import load_config
from conjure.interpreters.engines.catalog import engine_models
from conjure.interpreters.records.fork import fork
from conjure.interpreters.records.verify import verify
from conjure.kernel import commands as cmd
from conjure.kernel import events as ev
from conjure.kernel.status import session_status
from conjure.testing.server import ModelServer
from tests.engines.fake_managed import HANG, FakeManaged, use
from tests.providers.test_attachments import RED
from tests.tools.watch import until

EXAMPLES = Path(__file__).parents[2] / "examples" / "engines"


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setenv("DUMMY_KEY", FakeManaged.KEY)
    with FakeManaged(lambda session: f"answer {session.steps}") as fake:
        yield fake


def start(fake, store, root=(), **sections):
    engines = {"managed": {"base_url": fake.url, "api_key_env": "DUMMY_KEY"}}
    root = {"role_prompt": "boss", "engine": "managed", **dict(root)}
    return Runtime.from_config({"engines": engines, "root": root, **sections}, store_dir=store)


def of(rt, kind):
    return [event for event in rt.events() if isinstance(event, kind)]


@pytest.mark.slow
def test_it_calls_across_engines_and_each_session_is_archived_when_its_agent_ends(fake, tmp_path):
    def respond(session):
        if "boss" not in session.agent["system"]:
            return "from managed"
        if session.results:
            return " ".join(sorted(text for text, _ in session.results))
        models = ("default/test-model", "managed/claude-haiku-5-5")
        return [use("Call", body="hi", spec={"role_prompt": "worker", "model": model}) for model in models]

    fake.respond = respond
    with ModelServer(["from api"]) as server, start(fake, tmp_path, llms={"default": server.llm()}) as rt:
        answer = rt.ask("root", "Go.", timeout_s=60)
        assert "from api" in answer and "from managed" in answer
        assert rt.total_cost() == pytest.approx(0.06 + server.cost)
        rt.terminate("root")  # and the runtime closes at once
    assert [session.archived for session in fake.sessions] == [True, True]
    assert verify(rt.session_dir).ok


@pytest.mark.slow
def test_slices_are_renewed_until_the_budget_is_spent_and_a_top_up_goes_on(fake, tmp_path):
    fake.respond = lambda session: "done" if session.steps >= 20 else [use("ListInbox")]
    with start(fake, tmp_path, {"budget": 0.2}) as rt:
        rt.send("root", "Go.")
        assert rt.wait_settled(timeout_s=60) == "paused"
        assert len(of(rt, ev.CallStarted)) > 1 and 0.1 < rt.total_cost() <= 0.2 + 0.02
        rt.set_budget(10)
        assert rt.wait_quiet(timeout_s=60)
        assert rt.total_cost() == pytest.approx(0.42)
    assert verify(rt.session_dir).ok


@pytest.mark.slow
def test_a_resume_keeps_the_session_and_a_fork_gets_its_own_with_a_recap(fake, tmp_path):
    with start(fake, tmp_path) as rt:
        rt.ask("root", "Remember the heron.", timeout_s=60)
    branch = fork(rt.session_dir, rt.events()[-1].seq)
    with Runtime.resume(rt.session_dir) as resumed:
        assert resumed.ask("root", "Only in the source.", timeout_s=60) == "answer 1"
    with Runtime.resume(branch) as forked:
        forked.ask("root", "Only in the fork.", timeout_s=60)
        forked.terminate("root")
    source, other = fake.sessions
    assert source.prompts == ["Remember the heron.", "Only in the source."] and not source.archived
    [prompt] = other.prompts
    assert "IN: Remember the heron.\nYOU: answer 0" in prompt and prompt.endswith("Only in the fork.")


@pytest.mark.slow
def test_a_lost_conversation_is_begun_anew_with_a_warning(fake):
    with start(fake, None) as rt:
        rt.ask("root", "Remember the heron.", timeout_s=60)
        fake.sessions.clear()
        rt.ask("root", "Which bird?", timeout_s=60)
        assert "new conversation" in of(rt, ev.Noted)[-1].data
    [session] = fake.sessions
    assert "heron" in session.prompts[0] and session.archived  # a log in memory cannot resume


@pytest.mark.slow
def test_a_failed_turn_of_the_root_is_taken_up_on_resume(fake, tmp_path):
    def give_up(session):
        session.rest("retries_exhausted")
        return HANG

    fake.respond = give_up
    with start(fake, tmp_path) as rt:
        rt.send("root", ["Count the herons.", File(data=RED.data)])
        assert rt.wait_settled(timeout_s=60) == "failed"
    fake.respond = lambda session: "three"
    with Runtime.resume(rt.session_dir) as resumed:
        assert resumed.wait_quiet(timeout_s=60)
    _, again = fake.sessions[0].prompts
    assert "cut your last turn short" in again and "You were sent:]\n\nCount the herons." in again
    assert [file.data for file in fake.sessions[0].files] == [RED.data] * 2  # it may never have arrived


@pytest.mark.slow
def test_its_own_tool_waits_for_the_user_and_is_logged(fake, tmp_path):
    fake.respond = lambda session: session.results[0][0] if session.results else [use("bash", command="ls")]
    with start(fake, tmp_path, {"tools": ["Bash"]}) as rt:
        rt.send("root", "Go.")
        [request] = until(lambda: of(rt, ev.ApprovalRequested))
        rt.approve(request.call)
        assert rt.wait_quiet(timeout_s=60)
        assert [event.outcome for event in of(rt, ev.ToolFinished)] == [{"ok": True, "text": "ran bash"}]


def test_codex_is_refused_without_bash_or_a_price(fake, tmp_path):
    engines = {"managed": {}, "codex": {"models": ["gpt-6.2-sol", "unheard-of"]}}
    root = {"tools": ["primitive", "Bash"], "budget": 1}
    with start(fake, tmp_path, root, engines=engines) as rt:
        with pytest.raises(ConjureError, match="must hold Bash"):
            rt.spawn("root", AgentSpec("worker", engine="codex", permissions={"Bash": "deny"}))
        with pytest.raises(ConjureError, match="engines.codex.pricing"):
            rt.spawn("root", AgentSpec("worker", model="codex/unheard-of"))


@pytest.mark.parametrize("engine", ["claude_agent", "codex", "managed"])
def test_each_example_names_a_priced_model(engine):
    config = load_config(EXAMPLES / f"{engine}.yaml")
    [model] = [info for info in engine_models(config, {}) if info.model == config.root.model]
    assert model.engine == engine and model.rates


@pytest.mark.slow
def test_a_stop_at_an_approval_leaves_the_session_waiting_and_a_resume_goes_on(fake, tmp_path):
    def respond(session):
        return "done" if ("ran bash", False) in session.results else [use("bash", command="ls")]

    fake.respond = respond
    with start(fake, tmp_path, {"tools": ["Bash"]}, runtime={"unconfined_shell": True}) as rt:
        rt.send("root", "Go.")
        assert rt.wait_settled(timeout_s=60) == "waiting"
    assert session_status(rt.state)[0] == "waiting"
    assert "--auto-approve" in next_steps(rt.state, "waiting", rt.session_dir)[0]
    with Runtime.resume(rt.session_dir, auto_approve=True) as resumed:
        assert resumed.wait_quiet(timeout_s=60)
        assert resumed.read_inbox("@user")[-1].body == "done"
    assert verify(rt.session_dir).ok


@pytest.mark.slow
def test_a_stop_at_a_childs_budget_leaves_the_session_paused_and_a_top_up_goes_on(fake, tmp_path):
    def respond(session):
        if "from api" in f"{session.results} {session.prompts[-1]}":
            return "done"
        return [use("Call", body="hi", spec={"role_prompt": "worker", "llm": "default"})]

    fake.respond = respond
    with ModelServer(lambda request: "from api") as server:
        llms = {"default": server.llm(pricing={"input": 1000, "output": 1000})}
        with start(fake, tmp_path, {"budget": 1}, llms=llms) as rt:
            rt.send("root", "Go.")
            assert rt.wait_settled(timeout_s=60) == "paused"
        status, reason = session_status(rt.state)
        assert status == "paused" and "The budget of root" in reason
        with Runtime.resume(rt.session_dir, first=[cmd.SetBudget("@user", "root", 1000)]) as resumed:
            assert resumed.wait_quiet(timeout_s=60)
            assert resumed.read_inbox("@user")[-1].body == "done"
    assert verify(rt.session_dir).ok
