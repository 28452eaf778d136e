"""Sends a log's spans to an OpenTelemetry collector, over OTLP/HTTP.

Ids and times come from the log, so a live trace and one made afterwards are the same.
"""

import hashlib
import json
import logging
import os
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from conjure.interpreters.archive.scrub import Scrubber
from conjure.interpreters.system.installation import missing_extra
from conjure.kernel.events import Event
from conjure.projections.spans import Span, Spans
from conjure.support.errors import ConfigError, ConjureError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

BATCH_SPANS = 256
MAX_CONTENT_CHARS = 16_000  # of one attribute, so that a batch fits in a request


class Tracer:
    """Give `add` every event of a session from the first, then `close`.

    With no `endpoint`, the standard OTEL_EXPORTER_OTLP_* variables apply. What agents wrote is sent only
    with `content`, and everything passes through `scrubber` first.
    """

    def __init__(
        self, session: str, scrubber: Scrubber, *, endpoint: str | None = None, content: bool = False
    ) -> None:
        try:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
        except ImportError:
            raise missing_extra("otel", "Tracing") from None
        # The exporter logs each retry to stderr; we report the failure once.
        logging.getLogger("opentelemetry").addHandler(logging.NullHandler())
        self._exporter = OTLPSpanExporter(endpoint=_traces_url(endpoint) if endpoint else None)
        self._resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME") or "conjure"})
        self._session, self._scrubber, self._content = session, scrubber, content
        self._spans = Spans()
        self._ready: list[Span] = []
        self.trace_id = 0
        self.sent = 0

    def add(self, event: Event) -> None:
        self.trace_id = self.trace_id or _identifier(f"{self._session} {event.ts}", 16)
        self._ready += self._spans.add(event)
        if len(self._ready) >= BATCH_SPANS:
            self.flush()

    def flush(self) -> None:
        from opentelemetry.sdk.trace.export import SpanExportResult

        while batch := self._ready[:BATCH_SPANS]:
            if self._exporter.export([self._readable(span) for span in batch]) != SpanExportResult.SUCCESS:
                raise ConjureError(
                    f"The collector could not be reached or refused the spans ({self.sent:,} were sent). "
                    "Check that it serves OTLP over HTTP, usually on port 4318, and give --endpoint URL.",
                    code="otel",
                )
            del self._ready[:BATCH_SPANS]
            self.sent += len(batch)

    def close(self) -> None:
        self._ready += self._spans.finish()
        self.flush()
        self._exporter.shutdown()  # type: ignore[no-untyped-call]

    def _readable(self, span: Span) -> "ReadableSpan":
        from opentelemetry.sdk.trace import ReadableSpan
        from opentelemetry.sdk.util.instrumentation import InstrumentationScope
        from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

        def context(key: str) -> SpanContext:
            span_id = _identifier(f"{self.trace_id} {key}", 8)
            return SpanContext(self.trace_id, span_id, False, TraceFlags(TraceFlags.SAMPLED))

        attributes = self._scrubber.value({**span.attributes, "gen_ai.conversation.id": self._session})
        for key, value in self._scrubber.value(span.content).items() if self._content else ():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            attributes[key] = text[:MAX_CONTENT_CHARS]
        return ReadableSpan(
            self._scrubber.text(span.name),
            context(span.key),
            context(span.parent) if span.parent else None,
            self._resource,
            attributes,
            kind=SpanKind.CLIENT if span.name.startswith("chat ") else SpanKind.INTERNAL,
            status=Status(StatusCode.ERROR if span.error else StatusCode.UNSET),
            start_time=span.start * 1000,
            end_time=span.end * 1000,
            instrumentation_scope=InstrumentationScope("conjure"),
        )


def _identifier(text: str, size: int) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:size])


def _traces_url(endpoint: str) -> str:
    try:
        parts = urlsplit(endpoint)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise ConfigError(f"{endpoint!r} is not a collector's URL. Write it like http://localhost:4318.")
    return endpoint if parts.path.strip("/") else parts._replace(path="/v1/traces").geturl()
