"""The HTTP server: the control API under /api/, and the pages."""

import asyncio
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import closing, suppress
from importlib.resources import files
from types import FunctionType
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response, StreamingResponse
from starlette.routing import Route

from conjure.cli.server.served import Served
from conjure.cli.server.web import (
    calls,  # noqa: F401 (they fill the table of views)
    org,  # noqa: F401 (they fill the table of views)
    records,  # noqa: F401 (they fill the table of views)
    versions,  # noqa: F401 (they fill the table of views)
    views,  # noqa: F401 (they fill the table of views)
    workflows,  # noqa: F401 (they fill the table of views)
    workspaces,  # noqa: F401 (they fill the table of views)
)
from conjure.cli.server.web.benchmark import BenchmarkSite
from conjure.cli.server.web.guard import Guard, error_fields, json_response
from conjure.cli.server.web.live import Live
from conjure.cli.server.web.query import QUICK, VIEWS, Query, whole_number
from conjure.cli.server.web.record import Present, Record
from conjure.cli.server.web.steering import COMMANDS, carry_out, read_fields
from conjure.interpreters.benchmarks.folder import is_benchmark
from conjure.support.errors import ConfigError, ConjureError

STATIC = files("conjure.cli.assets") / "static"
MEDIA_TYPES = {"js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
MAX_CONNECTIONS = 256


def run(server: Served, listener: socket.socket, alarm: socket.socket) -> None:
    """Serves on this thread until `alarm` can be read."""
    asyncio.run(_serve(server, listener, alarm))


async def _serve(server: Served, listener: socket.socket, alarm: socket.socket) -> None:
    loop, expected = asyncio.get_running_loop(), (ConjureError, HTTPException, OSError, ClientDisconnect)
    site = BenchmarkSite(server) if is_benchmark(server.session_dir) else _Site(server)
    routes = [Route("/static/{token}/{name}", _asset), *site.routes()]
    application = Starlette(routes=routes, exception_handlers=dict.fromkeys(expected, _refuse))
    config = uvicorn.Config(
        Guard(application, server.address.token),
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,  # the host's logging is not ours to change
        log_level="error",
        access_log=False,  # it would hold the token
        server_header=False,
        proxy_headers=False,
        limit_concurrency=MAX_CONNECTIONS,
        timeout_graceful_shutdown=5,
    )
    http = uvicorn.Server(config)

    def stop() -> None:
        loop.remove_reader(alarm)
        site.stop()
        http.should_exit = True

    loop.add_reader(alarm, stop)
    with closing(site):
        await http.serve([listener])


class _Site:
    """A session's."""

    def __init__(self, server: Served) -> None:
        self._server, self._live, self._record = server, Live(server.session_dir), Record(server.session_dir)
        if server.runtime:
            with suppress(ConjureError):  # it has already shut down
                server.runtime.subscribe(self._live.publish)
                self._live.reach(server.runtime.live_state.seq)
        self._present: Present | None = None
        # Requests wait on the loop. In threads they could use up the pool, which steering needs too.
        self._present_lock, self._record_lock = asyncio.Lock(), asyncio.Lock()

    def stop(self) -> None:
        """Ends the requests that would otherwise keep the server waiting."""
        self._live.end()
        self._record.is_closed = True

    def close(self) -> None:
        self._record.close()

    def routes(self) -> list[Route]:
        return [
            Route("/", self._page),
            Route("/api/stream", self._stream),
            Route("/api/ticks", self._ticks),
            Route("/api/{name}", self._view),
            Route("/api/{name}", self._command, methods=["POST"]),
        ]

    def _page(self, request: Request) -> Response:
        page = (STATIC / "index.html").read_text("utf-8")
        return HTMLResponse(page.replace("$static", f"/static/{self._server.address.token}"))

    async def _stream(self, request: Request) -> Response:
        params = {"after": "0", **request.query_params}
        params["after"] = request.headers.get("last-event-id", params["after"])
        after, deltas, follow = (whole_number(params, name, 1) for name in ("after", "deltas", "follow"))
        return _pushed(self._live.stream(after, deltas=bool(deltas), follow=bool(follow)))

    async def _ticks(self, request: Request) -> Response:
        return _pushed(self._live.ticks())

    async def _view(self, request: Request) -> Response:
        name, params = request.path_params["name"], request.query_params
        if name not in VIEWS:
            raise HTTPException(404, f"There is no such view. The views are {', '.join(sorted(VIEWS))}.")
        if name in QUICK and not self._record.damage:  # damage ends the log, whatever a later snapshot says
            async with self._present_lock:
                answer = await run_in_threadpool(self._from_present, name, params)
            if answer is not None:
                return await run_in_threadpool(_response, answer)
        async with self._record_lock:
            answer = await run_in_threadpool(self._from_history, name, params)
        return await run_in_threadpool(_response, answer)

    def _from_present(self, name: str, params: Mapping[str, str]) -> Any:
        """None if only the history can answer."""
        self._present = self._present or Present(self._server.session_dir)
        if not self._present.catch_up():
            return None
        query = Query(self._server, self._record, self._live, params, self._present)
        return VIEWS[name](query) if query.count == query.latest.seq else None

    def _from_history(self, name: str, params: Mapping[str, str]) -> Any:
        self._record.catch_up()
        return VIEWS[name](Query(self._server, self._record, self._live, params))

    async def _command(self, request: Request) -> Response:
        name = request.path_params["name"]
        if name not in COMMANDS:
            raise HTTPException(404, f"There is no such command. The commands are {', '.join(COMMANDS)}.")
        fields = await read_fields(request, name)
        return json_response(await run_in_threadpool(carry_out, self._server, name, fields))


def _asset(request: Request) -> Response:
    name = request.path_params["name"]
    media_type = MEDIA_TYPES.get(name.rpartition(".")[2])
    if not media_type or name not in (file.name for file in STATIC.iterdir()):
        raise HTTPException(404)
    return Response((STATIC / name).read_bytes(), media_type=media_type)


def _response(answer: Any) -> Response:
    if isinstance(answer, FunctionType):  # slow work on files, which should not hold up the other views
        answer = answer()
    return answer if isinstance(answer, Response) else json_response(answer)


def _pushed(frames: AsyncIterator[bytes]) -> Response:
    return StreamingResponse(frames, media_type="text/event-stream")


async def _refuse(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        return json_response(error_fields(ConfigError(error.detail, code="request")), error.status_code)
    if not isinstance(error, ConjureError):
        error = ConjureError(getattr(error, "strerror", None) or "The request was cut short.")
    return json_response(error_fields(error), 400 if isinstance(error, ConfigError) else 409)
