"""What each view says about a real session, at its end and on the way there."""

import io
import json
import shutil
import tarfile
from typing import get_args

import pytest
from attrs import evolve

from conjure import Runtime
from conjure.cli.server.serving import serve_replay
from conjure.cli.server.web.app import VIEWS
from conjure.cli.server.web.query import Query
from conjure.cli.server.web.record import Record
from conjure.kernel import events as ev
from conjure.kernel.decision import fold
from conjure.projections import history as histories
from conjure.projections.describe import describe
from conjure.projections.history import History
from conjure.projections.timeline import Timeline
from conjure.testing.server import ModelServer
from tests.web.sessions import PATIENCE, fetch, model_backed, scripted, team


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A finished session's events, and a server that replays it."""
    store = tmp_path_factory.mktemp("store")
    with ModelServer(team) as model:
        config = {"llms": {"default": model.llm()}, "root": {"role_prompt": "Lead.", "label": "lead"}}
        with Runtime.from_config(config, store_dir=store, session_id="team", durability="os") as rt:
            rt.ask("root", "Go.", timeout_s=PATIENCE)
            rt.wait_quiet(timeout_s=PATIENCE)
    scripted("other", store).shutdown()
    with serve_replay(rt.session_dir, tmp_path_factory.mktemp("home")) as server:
        yield rt.events(), server


def first(events, kind):
    return next(event.seq for event in events if isinstance(event, kind))


def test_a_seek_in_any_order_equals_a_fold(recorded, monkeypatch):
    events, _ = recorded
    monkeypatch.setattr(histories, "CHECKPOINT_EVERY", 7)
    history = History(events)
    states = [fold(events[:count]) for count in range(len(events) + 1)]
    for count in (*range(len(states)), *range(len(states))[::-5], 3, 3, 30, 2):
        assert history.state_at(count) == states[count]


def test_every_view_answers_at_every_event_even_within_a_batch(recorded):
    events, server = recorded
    record = Record(server.session_dir)
    record.catch_up()
    for at in range(first(events, ev.Spawned), len(events)):
        query = Query(server, record, Silent(), {"at": str(at), "html": "1"})
        answers = {name: VIEWS[name](query) for name in AT_ANY_EVENT}
        assert answers["overview"]["at"] == at
        assert len(answers["tree"]) == sum(isinstance(event, ev.Spawned) for event in events[: at + 1])
        assert all(row["seq"] <= at for row in answers["activity"] + answers["trail"]["rows"])
        assert answers["run"]["total"]["priced_usd"] == answers["overview"]["spent"]


AT_ANY_EVENT = (
    "overview",
    "track",
    "tree",
    "activity",
    "chat",
    "graph",
    "timeline",
    "trail",
    "org",
    "workflow",
    "run",
)


class Silent:
    def text_of(self, call, agent):
        return ""


@pytest.mark.parametrize("kind", get_args(ev.MailKind))
def test_every_kind_of_mail_can_be_described(recorded, kind):
    events, _ = recorded
    assert describe(evolve(events[first(events, ev.Sent)], kind=kind)).endswith(": Go.")


def test_chat_says_each_thing_once(recorded):
    events, server = recorded
    entries = server.client().get("chat", agent="writer")["entries"]
    assert [(entry["kind"], entry["peer"] or entry["name"]) for entry in entries] == [
        ("heard", "root"),
        ("tool", "Call"),
        ("heard", "root/2"),
        ("said", None),
    ]
    assert (entries[1]["ok"], entries[1]["body"]) == (True, "Fine.")
    earlier = server.client().get("chat", agent="writer", at=entries[1]["seq"], last=1)
    assert (earlier["earlier"], earlier["entries"][0]["ok"]) == (True, None)


def test_a_scripted_agent_s_chat_is_its_mail(place):
    with scripted() as rt, serve_replay(rt.session_dir, place) as server:
        rt.ask("root", "ping", timeout_s=PATIENCE)
        entries = server.client().get("chat")["entries"]
    assert [(entry["kind"], entry["body"]) for entry in entries] == [("heard", "ping"), ("sent", "ping")]


def test_an_edge_is_explained_by_the_grant_that_stood_at_the_time(recorded):
    events, server = recorded
    client = server.client()
    introduction = {"kind": "introduction", "source": "root/1", "target": "root/2", "count": 1}
    assert introduction in client.get("graph", at=first(events, ev.Granted))
    assert introduction not in client.get("graph")

    def grant(kind, source, target):
        return client.get("edge", kind=kind, source=source, target=target)["grant"]

    assert grant("message", "writer", "checker")[-1] == "lead granted checker to writer"
    assert "right to one reply" in grant("message", "checker", "writer")[0]
    assert "lead spawned writer" in grant("spawn", "lead", "writer")[0]


def test_a_lane_holds_what_the_agent_did(recorded):
    events, server = recorded
    lane = server.client().get("timeline", agents="root/1", width=10_000)["lanes"]["root/1"]
    totals = {bar["kind"]: sum(each["count"] for each in lane if each["kind"] == bar["kind"]) for bar in lane}
    assert totals == {"mail": 2, "turn": 1, "model": 2, "tool": 1, "wait": 1}
    assert not any(bar["open"] for bar in lane)
    so_far = server.client().get("timeline", at=first(events, ev.CallStarted))["lanes"]["root"]
    assert [bar["kind"] for bar in so_far if bar["open"]] == ["turn", "model"]


def test_a_crowded_lane_is_merged_and_loses_no_count():
    timeline = Timeline()
    for seq in range(0, 10_000, 2):
        timeline.add(ev.TurnStarted("root", (), seq=seq))
        timeline.add(ev.TurnEnded("root", seq=seq + 1))
    bars = timeline.bars("root", range(10_000), 10_000, 0, 10_000, grain=100)
    assert len(bars) <= 100 and sum(bar.count for bar in bars) == 5000


def test_playing_can_skip_the_time_in_which_nothing_ran(recorded):
    events, _ = recorded
    asked, hour = first(events, ev.Sent), 3600 * 10**6
    thought = first(events, ev.CallFinished)
    history = History(evolve(e, ts=e.seq + hour * ((e.seq >= asked) + (e.seq >= thought))) for e in events)
    assert [idle.seq for idle in history.idles] == [asked]  # an hour in a model call is not idle
    assert history.position_at(10**6) == asked
    assert history.position_at(10**6, skip_idle=True) == thought


def test_the_trail_is_filtered(recorded):
    client = recorded[1].client()
    assert [row["to"] for row in client.get("trail", role="writer", type="request")["rows"]] == [
        "writer",
        "checker",
    ]
    assert client.get("trail", text="CHECK IT")["total"] == 1


def test_the_run_is_audited_and_exported(recorded):
    _, server = recorded
    client = server.client()
    assert client.get("audit")["ok"]
    assert client.get("run")["curve"][-1][1] == client.get("summary")["cost_usd"] > 0
    assert [row["name"] for row in client.get("sessions")["shown"]] == ["other"]
    with tarfile.open(fileobj=io.BytesIO(fetch(server, "/api/export")[2])) as archive:
        assert json.load(archive.extractfile("team/summary.json"))["result"] == "All **done**."


def test_a_damaged_log_shows_what_precedes_the_damage(recorded, place):
    events, whole = recorded
    copy = shutil.copytree(whole.session_dir, place / "copy")
    (copy / "journal.jsonl").write_bytes(
        (copy / "journal.jsonl").read_bytes().replace(b"Written.", b"Altered.")
    )
    with serve_replay(copy, place) as server:
        overview = server.client().get("overview")
        assert "does not match its hash" in overview["notice"] and 0 < overview["last"] < len(events) - 1
        assert not server.client().get("audit")["ok"]


@pytest.mark.slow
def test_files_show_neither_the_store_nor_a_key(place, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "canary-0123456789")
    (place / "notes.txt").write_text("The key is canary-0123456789.")
    with model_backed([], sandbox_dir=".") as (rt, server):
        client = server.client()
        assert "The key is [secret:SOME_API_KEY]." in client.get("file", path="root/notes.txt")["html"]
        assert client.get("files", path="root/.conjure")["entries"] == []
        assert client.get("file", path="root/.conjure/store/sessions/one/control.json")["kind"] == "none"
