"""A blocking client of the control API."""

import json
import socket
import time
from base64 import b64encode
from collections.abc import Iterator
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from conjure.cli.server.address import HOST, Address, read_address
from conjure.support import errors
from conjure.support.errors import ConjureError, SessionClosed

if TYPE_CHECKING:
    from collections.abc import Sequence

    from conjure.interpreters.session.subscriptions import Delta
    from conjure.interpreters.system.files import File
    from conjure.kernel.events import Event, Verdict

PATIENCE_S = 120  # for an answer, or for any sign of life on a stream
MAX_RECONNECTS = 20  # in a row


class Client:
    """Each call has a connection of its own, so threads may share one client."""

    def __init__(self, session_dir: Path, address: Address) -> None:
        self.session_dir, self.address = session_dir, address
        self.name, self.url, self.pid = session_dir.name, address.url, address.pid

    def alive(self) -> bool:
        return read_address(self.session_dir) == self.address

    def get(self, view: str, **query: Any) -> Any:
        return self._exchange("GET", _path(view, query))

    def send(
        self,
        to: str,
        body: Any,
        files: "Sequence[File]" = (),
        *,
        in_reply_to: str | None = None,
        queue: bool = False,
    ) -> str | None:
        """Returns the message's id. An org's root takes the text as a goal, which has none.

        `in_reply_to` is the id of one of that agent's questions. With `queue` it gets a turn of its own.
        """
        encoded = [{"name": file.name, "data": b64encode(file.data).decode()} for file in files]
        given = {"files": encoded, "in_reply_to": in_reply_to, "queue": queue}
        options = {name: value for name, value in given.items() if value}
        sent: str | None = self._post("send", to=to, body=body, **options)["msg_id"]
        return sent

    def pause(self) -> None:
        self._post("pause")

    def unpause(self) -> None:
        self._post("unpause")

    def interrupt(self, address: str) -> None:
        self._post("interrupt", address=address)

    def terminate(self, address: str) -> None:
        self._post("terminate", address=address)

    def approve(
        self, call: str, verdict: "Verdict" = "once", reason: str = "", seen: str | None = None
    ) -> None:
        self._post("approve", call=call, verdict=verdict, reason=reason, seen=seen)

    def set_budget(self, usd: float | None, address: str = "root", *, add: bool = False) -> None:
        self._post("budget", usd=usd, address=address, **({"add": True} if add else {}))

    def quit(self) -> None:
        """Returns once the log is closed, so that the session can be resumed at once."""
        with suppress(SessionClosed):
            self._post("quit")

    def wait_gone(self) -> bool:
        deadline = time.monotonic() + PATIENCE_S
        while self.alive() and time.monotonic() < deadline:
            time.sleep(0.02)
        return not self.alive()

    def events(self, after: int = 0) -> "list[Event]":
        from conjure.kernel.events import Event

        return [item for item in Stream(self, after, deltas=False, follow=False) if isinstance(item, Event)]

    def follow(self, after: int = 0, *, deltas: bool = True) -> "Stream":
        return Stream(self, after, deltas=deltas, follow=True)

    def connection(self) -> HTTPConnection:
        if not self.alive():
            raise self.gone()
        return HTTPConnection(HOST, self.address.port, timeout=PATIENCE_S)

    def ask(self, link: HTTPConnection, method: str, path: str, body: bytes | None = None) -> HTTPResponse:
        headers = {"Authorization": f"Bearer {self.address.token}", "Content-Type": "application/json"}
        with suppress(BrokenPipeError, ConnectionResetError):  # a refusal may come before the body is out
            link.request(method, path, body, headers)
        response = link.getresponse()
        if response.status != 200:
            raise _refusal(response.status, response.read())
        return response

    def gone(self) -> SessionClosed:
        return SessionClosed(
            f"{self.name} is no longer running. Continue it with: conjure resume {self.name}"
        )

    def _post(self, command: str, **fields: Any) -> Any:
        return self._exchange("POST", f"/api/{command}", json.dumps(fields).encode())

    def _exchange(self, method: str, path: str, body: bytes | None = None) -> Any:
        try:
            with closing(self.connection()) as link:
                return json.loads(self.ask(link, method, path, body).read())
        except TimeoutError:
            raise ConjureError(
                f"{self.name} (process {self.pid}) gave no answer in {PATIENCE_S} s."
            ) from None
        except (OSError, HTTPException):
            raise self.gone() from None


class Stream:
    """Events and token deltas in order. A broken connection is made again, with no gap and no repeat."""

    def __init__(self, client: Client, after: int, *, deltas: bool, follow: bool) -> None:
        self._client, self._after = client, after
        self._options = {"deltas": int(deltas), "follow": int(follow)}
        self._closed = False
        self._socket: socket.socket | None = None
        self._streamed: dict[str, int] = {}  # model call -> characters given out
        self._items = self._read()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> "Event | Delta":
        return next(self._items)

    def close(self) -> None:
        """Ends the iteration, also from another thread."""
        self._closed = True
        if link := self._socket:
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def _read(self) -> "Iterator[Event | Delta]":
        from conjure.interpreters.session.subscriptions import Delta
        from conjure.kernel.codec import decode_event

        for kind, data in self._frames():
            if kind == "event":
                self._after = data["seq"] + 1
                if data["type"] in ("call_started", "call_finished", "call_failed"):
                    self._streamed.pop(data["call"], None)
                yield decode_event(data)
            elif text := data["text"][max(0, self._streamed.get(data["call"], 0) - data["offset"]) :]:
                self._streamed[data["call"]] = data["offset"] + len(data["text"])
                yield Delta(data["agent"], data["call"], text)

    def _frames(self) -> Iterator[tuple[str, Any]]:
        failures = 0
        while not self._closed:
            try:
                with closing(self._client.connection()) as link:
                    link.connect()
                    self._socket = link.sock
                    path = _path("stream", {"after": self._after, **self._options})
                    for kind, data in _parse(self._client.ask(link, "GET", path)):
                        failures = 0
                        if kind == "end" or self._closed:
                            return
                        if kind == "error":
                            raise ConjureError(data["error"], code=data["code"])
                        if kind in ("event", "delta"):
                            yield kind, data
            except SessionClosed:
                if self._options["follow"]:
                    return
                raise
            except (OSError, HTTPException):
                pass
            failures += 1
            if failures > MAX_RECONNECTS:
                raise ConjureError(f"The connection to {self._client.name} keeps breaking.")
            time.sleep(0.02 * failures)


def _parse(response: HTTPResponse) -> Iterator[tuple[str, Any]]:
    kind = ""
    for line in response:
        if line.startswith(b"event: "):
            kind = line[7:].strip().decode()
        elif line.startswith(b"data: ") and line.endswith(b"\n"):
            yield kind, json.loads(line[6:])


def _path(view: str, query: dict[str, Any]) -> str:
    return f"/api/{view}?{urlencode({key: value for key, value in query.items() if value is not None})}"


def _refusal(status: int, body: bytes) -> ConjureError:
    try:
        said = json.loads(body)
        kind = getattr(errors, said["type"])
        return (kind if issubclass(kind, ConjureError) else ConjureError)(said["error"], code=said["code"])
    except (ValueError, LookupError, TypeError, AttributeError):
        return ConjureError(f"The session's server answered {status}: {body[:200].decode(errors='replace')}")
