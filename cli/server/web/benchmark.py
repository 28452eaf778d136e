"""A benchmark's page. A trial's link starts a replay of that session, and leads there."""

import threading
from collections import OrderedDict
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from conjure.cli.server.served import Served
from conjure.cli.server.web.guard import json_response
from conjure.interpreters.benchmarks.folder import read_report
from conjure.interpreters.store.folders import existing
from conjure.projections.benchmarks.page import page

MOST_REPLAYS = 16  # open at once; the one that was asked for longest ago gives way


class BenchmarkSite:
    def __init__(self, server: Served) -> None:
        self._server = server
        self._replays, self._lock = OrderedDict[str, Served](), threading.Lock()

    def routes(self) -> list[Route]:
        return [
            Route("/", self._page),
            Route("/trials/{name}", self._trial),
            Route("/api/quit", self._quit, methods=["POST"]),
        ]

    def _page(self, request: Request) -> Response:
        static = f"/static/{(token := self._server.address.token)}"
        head = (
            f'<link rel="stylesheet" href="{static}/benchmark.css"><link rel="icon" href="{static}/icon.svg">'
        )
        report = read_report(self._server.session_dir)
        hint = "Each verdict is a link to that trial's replay."
        return HTMLResponse(page(report, head, lambda name: f"/trials/{quote(name)}?token={token}", hint))

    def _trial(self, request: Request) -> Response:
        if (folder := existing(self._server.session_dir, name := request.path_params["name"])) is None:
            raise HTTPException(404, "This benchmark has no such trial.")
        with self._lock:
            self._replays[name] = replay = self._replays.pop(name, None) or self._server.replay_of(folder)
            if len(self._replays) > MOST_REPLAYS:
                self._replays.popitem(last=False)[1].close()
        return RedirectResponse(replay.address.url)

    def _quit(self, request: Request) -> Response:
        self._server.quitting.set()
        return json_response({})

    def stop(self) -> None:
        """None of its requests lasts."""

    def close(self) -> None:
        for replay in self._replays.values():
            replay.close()
