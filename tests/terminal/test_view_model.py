"""Every front end draws one view model, so they agree."""

import time

import pytest

from conjure import AgentSpec, BehaviorRegistry, Delta, Runtime
from conjure.cli.server.serving import serve
from conjure.cli.terminal import drawing, follow
from conjure.cli.terminal.dashboard import dashboard
from conjure.cli.terminal.mirror import Mirror
from conjure.cli.terminal.run_view import View
from conjure.cli.terminal.view_model import ViewModel
from conjure.kernel import events as ev
from conjure.projections.feed import caption
from conjure.testing.server import call
from tests.cli.shell import conjure, report, write_config
from tests.terminal.team import LABEL, STORE, log
from tests.web.sessions import scripted, until

FOLDER = STORE / "sessions" / "one"


def drawn(session):
    return session.report(), session.rows(), session.costs(), session.approvals(), session.latest(50)


@pytest.mark.slow
def test_a_subscription_a_stream_and_a_log_give_the_same_view(model):
    subscribed = ViewModel("one")
    with Runtime.from_config("conjure.yaml", session_id="one") as rt, serve(rt) as server:
        rt.subscribe(subscribed.add, after=0)
        with Mirror(server.client()) as mirror:
            rt.send("root", "delegate")
            assert mirror.settle() == "waiting"
        until(lambda: subscribed.seq == rt.state.seq)
        assert drawn(subscribed) == drawn(mirror.session) == drawn(ViewModel("one").read(FOLDER))
        assert [approval.agent for approval in subscribed.approvals("root/1")] == ["root/1"]
        assert subscribed.approvals("root/2") == []


def test_it_keeps_ended_agents_and_ignores_events_that_it_has():
    with scripted() as rt:
        child = rt.spawn("root", AgentSpec("echo", label="gone"))
        rt.ask(child, "hello", timeout_s=60)
        session = ViewModel("one").read(FOLDER)
        rt.terminate(child)
    assert drawn(session.read(FOLDER)) == drawn(ViewModel("one").read(FOLDER))
    assert (session.row(child)["status"], session.name_of(child)) == ("ended", "gone")
    assert "hello" in drawing.inbox_lines(session, child, 1)[0].plain


def test_streamed_text_lasts_as_long_as_its_call(model):
    conjure("run", "--task", "hello", "--session", "one")
    session, seen = ViewModel("one"), []
    for event in log("one"):
        session.add(event)
        if isinstance(event, ev.CallStarted | ev.CallFinished):
            for text in ("An", "swer"):
                session.add(Delta("root", event.call, text))
            seen.append(session.streamed_text(event.call))
    assert seen == ["Answer", ""]


@pytest.mark.slow
def test_the_report_is_whole_even_if_progress_falls_behind(monkeypatch):
    class Slow(View):
        def line(self, session, event, *, live):
            time.sleep(0.5)

    monkeypatch.setattr(follow, "CATCH_UP_S", 0)
    rt, session, result = follow.see_through(scripted, lambda rt: rt.send("root", "hello"), Slow())
    assert (result["status"], result["result"], session.seq) == ("done", "hello", rt.state.seq)


@pytest.mark.slow
def test_run_and_the_repl_name_an_asker_alike(model):
    asks = f"root/1 ({LABEL}) asks to use Write"
    assert asks in conjure("run", "--task", "delegate", "--session", "one", code=4).stderr
    repl = conjure("repl", "--session", "one", input=":status\n", code=4)
    assert asks in repl.stderr and asks in repl.stdout


@pytest.mark.slow
def test_the_repl_gives_the_caveat_that_run_and_watch_give(model):
    write_config(
        llms={"default": model.llm()},
        root={"role_prompt": "Lead.", "toolkits": ["absent"]},
        mcp_servers={"absent": {"command": "no-such-program"}},
    )
    caveat = report("run", "--task", "hello", "--session", "one")["reason"]
    assert "absent" in caveat and caveat in conjure("watch", "one").stdout
    assert caveat in conjure("repl", "--session", "one", input=":status\n").stdout


@pytest.mark.slow
def test_run_tells_workers_apart_as_the_repl_does(model):
    def respond(request):
        if "Lead." in request.system and not request.turn_steps:
            return call("AgentMap", spec={"role_prompt": "Scan."}, items=["north", "south"])
        return "Fine."

    model.respond = respond
    conjure("run", "--task", "go", "--session", "one")
    picture = View().picture(ViewModel("one").read(FOLDER), 10).plain
    for tree in (picture, conjure("repl", "--session", "one", input=":tree\n").stdout):
        assert [line.split()[-1] for line in tree.splitlines()[1:]] == ["north", "south"]


def test_watch_lists_a_failed_turn_as_the_browser_does():
    behaviors = BehaviorRegistry()
    behaviors.register("", lambda *args: 1 / 0)
    with Runtime(engine_factory=behaviors.factory(), store_dir=STORE, session_id="one") as rt:
        rt.send(rt.root(AgentSpec("lead")), "go")
        rt.wait_settled(timeout_s=60)
    session = ViewModel("one").read(FOLDER)
    (ended,) = (event for event in log("one") if isinstance(event, ev.TurnEnded))
    assert f"  {caption(session.state, ended)}" in [line.plain for line in dashboard(session, 200, 40)]
