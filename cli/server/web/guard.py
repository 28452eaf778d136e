"""What every request must pass, and the headers of every response."""

import hmac
import re
from typing import Any

import orjson
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from conjure.support import errors
from conjure.support.errors import ConjureError

# Any port, because `ssh -L` may forward from another.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def json_response(value: Any, status: int = 200) -> Response:
    return Response(orjson.dumps(value), status, media_type="application/json")


def error_fields(error: ConjureError) -> dict[str, str]:
    """`type` lets a client raise the same error again."""
    kind = next(cls for cls in type(error).__mro__ if cls.__module__ == errors.__name__)
    return {"error": str(error), "code": error.code, "type": kind.__name__}


class Guard:
    """There is no cookie: a browser would send it to every other server on this host, whatever its port."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        await (self._refusal(Request(scope)) or self._app)(scope, receive, send_with_headers)

    def _refusal(self, request: Request) -> Response | None:
        host, path = request.headers.get("host", ""), request.scope["path"]
        if not _LOOPBACK.fullmatch(host):
            status, code, text = 403, "host", "Open this page as 127.0.0.1 or localhost."
        elif request.headers.get("origin") not in (None, f"http://{host}"):
            status, code, text = 403, "origin", "Pages of other sites may not use this server."
        elif not hmac.compare_digest(_token_of(request).encode(errors="replace"), self._token):
            status, code = 401, "token"
            text = "This needs the session's token. `conjure web --attach` prints the address that has it."
        else:
            return None
        if path.startswith("/api/"):
            return json_response(error_fields(ConjureError(text, code=code)), status)
        return PlainTextResponse(text, status)


def _token_of(request: Request) -> str:
    path: str = request.scope["path"]
    if path.startswith("/static/"):  # in the path, so that one module's import of another carries it
        return path.split("/")[2]
    header = request.headers.get("authorization", "")
    return header.removeprefix("Bearer ") or request.query_params.get("token", "")
