import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from conjure.cli.common import reading
from conjure.testing.server import http_error
from tests.cli.shell import conjure, report
from tests.records.runs import run_model, scripted


@pytest.fixture
def collector():
    """An OTLP/HTTP receiver that decodes with the protocol's own definitions."""
    seen = SimpleNamespace(spans=[], raw=b"", status=200)

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            seen.raw += body
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                seen.spans += [span for scope in resource.scope_spans for span in scope.spans]
            self.send_response(seen.status if self.path == "/v1/traces" else 404)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        seen.url = f"http://127.0.0.1:{server.server_port}"
        yield seen
        server.shutdown()


@pytest.fixture(autouse=True)
def patience(place, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "60")


def attributes(span):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in span.attributes}


def test_a_finished_log_becomes_one_tree_of_spans_without_content(lab, collector):
    sent = report("trace", lab.dir, "--endpoint", collector.url)
    spans = {span.span_id: span for span in collector.spans}
    assert len(spans) == sent["spans"] and {span.trace_id.hex() for span in spans.values()} == {
        sent["trace_id"]
    }

    def path(span):
        return [*(path(spans[span.parent_span_id]) if span.parent_span_id else ()), span.name]

    paths = [path(span) for span in spans.values()]
    assert {steps[0] for steps in paths} == {"create_agent root"}
    assert ["create_agent root", "create_agent ann", "invoke_agent ann", "execute_tool lab__measure"] in paths
    assert ["execute_tool AgentMap", "invoke_workflow AgentMap", "create_agent root/3"] in [
        p[2:] for p in paths
    ]
    chats = [attributes(span) for span in spans.values() if span.name == "chat test-model"]
    assert len(chats) == len(lab.server.requests)
    assert sum(chat["gen_ai.usage.input_tokens"] for chat in chats) == lab.state.accounts["root"].usage.prompt
    assert sum(chat["conjure.cost_usd"] for chat in chats) == pytest.approx(lab.server.cost)
    (denied,) = [span for span in spans.values() if span.name == "execute_tool lab__discard"]
    assert (
        denied.status.code == denied.status.STATUS_CODE_ERROR and attributes(denied)["error.type"] == "denied"
    )
    assert b"rock" not in collector.raw and b"<boss>" not in collector.raw


def test_content_is_sent_only_when_asked_for_and_is_scrubbed(collector, monkeypatch):
    monkeypatch.setenv("LAB_KEY", key := "canary-key-of-the-lab")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    run_model([http_error(400, f"bad {key} at {Path.home()}/x")], {"role_prompt": "a private role"})
    conjure("trace", "run")
    assert collector.spans and b"private role" not in collector.raw and b"bad " not in collector.raw
    conjure("trace", "run", "--content")
    assert b"a private role" in collector.raw and b"bad [secret:LAB_KEY] at [home]/x" in collector.raw


def test_a_live_trace_is_sent_as_it_goes_and_equals_the_later_one(collector, monkeypatch):
    early = []
    with scripted() as rt:
        steps = iter(
            [
                lambda: rt.ask("root", "hi", timeout_s=60),
                lambda: (early.extend(collector.spans), rt.shutdown()),
            ]
        )
        monkeypatch.setattr(reading, "time", SimpleNamespace(sleep=lambda seconds: next(steps)()))
        conjure("trace", "echo", "--follow", "--endpoint", collector.url)
    assert [span.name for span in early] == ["invoke_agent root"]
    live, collector.spans = collector.spans, []
    conjure("trace", "echo", "--endpoint", collector.url)
    assert collector.spans == live


def test_what_a_refusal_a_bad_url_and_a_missing_extra_say(lab, collector, monkeypatch):
    collector.status = 400
    assert "refused the spans" in conjure("trace", lab.dir, "--endpoint", collector.url, code=1).stderr
    assert "not a collector's URL" in conjure("trace", lab.dir, "--endpoint", "collector", code=2).stderr
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    assert "'otel' extra" in conjure("trace", lab.dir, "--endpoint", collector.url, code=2).stderr
