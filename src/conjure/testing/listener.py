"""The model server's HTTP side: each vendor's paths, and replies that are slow or never come."""

import base64
import contextlib
import json
import re
import select
import socket
import socketserver
import struct
import threading
import zlib
from collections.abc import Mapping, Sequence
from http.server import BaseHTTPRequestHandler
from typing import Any, Protocol
from urllib.parse import unquote

from conjure.kernel.models import Usage
from conjure.testing import frames
from conjure.testing.answers import Answer, http_error
from conjure.testing.requests import Wire

_VERTEX = r"/v1/projects/[^/]+/locations/[^/]+"
ROUTES: dict[str, Wire] = {
    r"(/anthropic)?/v1/messages(?P<count>/count_tokens)?": "anthropic",
    rf"{_VERTEX}/publishers/anthropic/models/(?P<count>count-tokens):rawPredict": "anthropic",
    rf"{_VERTEX}/publishers/anthropic/models/(?P<model>.+):streamRawPredict": "anthropic",
    r"/model/(?P<model>[^/]+)/(?P<binary>invoke-with-response-stream)": "anthropic",
    rf"(/v1|{_VERTEX}/endpoints/openapi)/chat/completions": "chat",
    r"(/v1|/openai|/openai/v1)/responses(?P<count>/input_tokens)?": "responses",
}
SSE = {"content-type": "text/event-stream"}


class Owner(Protocol):
    models: Sequence[str] | None

    def _check_key(self, headers: Mapping[str, str]) -> Answer | None: ...

    def _count(self, entered: int = 0, closed: int = 0) -> None: ...

    def _bill(self, usage: Usage) -> None: ...

    def _count_tokens(self, wire: Wire, payload: bytes, headers: Mapping[str, str]) -> int | Answer: ...

    def _answer(
        self, wire: Wire, payload: bytes, headers: Mapping[str, str], in_path: Mapping[str, Any]
    ) -> tuple[Answer, bytes, Usage]: ...


class Listener(socketserver.ThreadingTCPServer):
    daemon_threads = True
    block_on_close = False
    request_queue_size = 1024

    def __init__(self, owner: Owner) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.owner, self.stopped = owner, False
        self.connections: set[socket.socket] = set()

    def accept_all(self) -> None:
        with self:
            while not self.stopped:
                try:
                    connection, address = self.get_request()
                except ConnectionError:  # the client left while it queued
                    continue
                self.connections.add(connection)
                self.process_request(connection, address)

    def stop(self) -> None:
        self.stopped = True
        with contextlib.suppress(OSError):  # wakes accept(), which closing the socket does not
            socket.create_connection(self.socket.getsockname(), timeout=5).close()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Listener

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def handle(self) -> None:
        with contextlib.suppress(OSError):
            if not self.server.stopped:
                super().handle()
        self.server.connections.discard(self.connection)

    def do_GET(self) -> None:
        owner = self.server.owner
        if self.path.partition("?")[0] != "/v1/models":
            self._fail("chat", http_error(404, f"No route {self.path}"))
        elif refusal := owner._check_key(self._headers()):
            self._fail("chat", refusal)
        else:
            data = [
                {"id": name, "object": "model", "type": "model"} for name in owner.models or ["test-model"]
            ]
            self._send(200, json.dumps({"object": "list", "data": data, "has_more": False}).encode())

    def do_POST(self) -> None:
        length = int(self.headers.get("content-length", 0))
        if len(payload := self.rfile.read(length)) < length:
            return
        for pattern, wire in ROUTES.items():
            if found := re.fullmatch(pattern, self.path.partition("?")[0]):
                return self._route(wire, payload, found.groupdict())
        return self._fail("chat", http_error(404, f"No route {self.path}"))

    def _route(self, wire: Wire, payload: bytes, path: Mapping[str, str | None]) -> None:
        owner = self.server.owner
        if path.get("count"):
            counted = owner._count_tokens(wire, payload, self._headers())
            if isinstance(counted, Answer):
                return self._fail(wire, counted)
            return self._send(200, json.dumps({"input_tokens": counted}).encode())
        in_path = {"model": unquote(model), "stream": True} if (model := path.get("model")) else {}
        owner._count(entered=1)
        left, rest = False, None
        try:
            answer, stream, unbilled = owner._answer(wire, payload, self._headers(), in_path)
            if answer.gate and answer.pings:
                opening, _, rest = stream.partition(b"\n\n")
                self._send(200, opening + b"\n\n", SSE | {"connection": "close", "content-length": ""})
            if answer.gate and not (
                left := self._client_leaves(answer.gate, frames.PING if answer.pings else b"")
            ):
                owner._bill(unbilled)
            if answer.ending == "stall" and not left:
                self._send(200, stream, SSE | {"content-length": str(len(stream) + 1)})
                left = self._client_leaves(threading.Event())
        finally:
            # Counted before the reply is written, since the client may send its next request at once.
            owner._count(entered=-1, closed=left and not self.server.stopped)
        if left or rest is not None:
            self.close_connection = True
            self.wfile.write(b"" if left else rest or b"")
        elif answer.status != 200:
            self._fail(wire, answer)
        elif path.get("binary"):
            self._send(200, _aws_event_stream(stream), {"content-type": "application/vnd.amazon.eventstream"})
        else:
            self._send(200, stream, {**SSE, **answer.headers})
        return None

    def _client_leaves(self, gate: threading.Event, ping: bytes = b"") -> bool:
        poller = select.poll()
        poller.register(self.connection, select.POLLIN)
        while not gate.is_set():
            if poller.poll(20):  # a client in mid-request sends nothing more but its goodbye
                return True
            with contextlib.suppress(OSError):
                self.wfile.write(ping)
        return False

    def _headers(self) -> dict[str, str]:
        return {name.lower(): value for name, value in self.headers.items()}

    def _fail(self, wire: Wire, answer: Answer) -> None:
        error_type = answer.error_type or frames.ERROR_TYPES.get(answer.status, "api_error")
        body = answer.details or frames.error_body(wire, error_type, answer.text)
        self._send(answer.status, json.dumps(body).encode(), answer.headers)

    def _send(self, status: int, body: bytes, headers: Mapping[str, str] | None = None) -> None:
        fields = {"content-type": "application/json", "content-length": str(len(body)), **(headers or {})}
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items() if value)
        self.wfile.write(f"HTTP/1.1 {status} -\r\n{head}\r\n".encode() + body)


def _aws_event_stream(stream: bytes) -> bytes:
    """The same events in the binary frames of Bedrock's runtime."""
    names = {b":event-type": b"chunk", b":content-type": b"application/json", b":message-type": b"event"}
    head = b"".join(bytes([len(k)]) + k + struct.pack(">BH", 7, len(v)) + v for k, v in names.items())

    def checked(data: bytes) -> bytes:
        return data + struct.pack(">I", zlib.crc32(data))

    events = re.findall(rb"(?m)^data: (.*)$", stream)
    bodies = (json.dumps({"bytes": base64.b64encode(event).decode()}).encode() for event in events)
    return b"".join(
        checked(checked(struct.pack(">II", len(head) + len(body) + 16, len(head))) + head + body)
        for body in bodies
    )
