"""The gateway's port, its connections to the vendors, and what becomes of a turn that it stopped."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import httpx2
from attrs import Factory, define, evolve
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse
from starlette.types import Message, Receive, Scope, Send

from conjure.interpreters.engines.contract import GatewayPass, OutsideTurn, TurnHost, TurnResult, Upstream
from conjure.interpreters.engines.gateway.line import Line
from conjure.interpreters.engines.loopback import Loopback
from conjure.interpreters.models.clients import CONNECT_TIMEOUT_S
from conjure.interpreters.system.processes import run_to_end
from conjure.kernel.models import Fault, Reply
from conjure.support.errors import ConfigError, ConjureError
from conjure.support.urls import is_loopback

MAX_REQUEST_BYTES = 64 * 1024 * 1024  # twice what the vendors take
MOST_WAITING = 16  # requests of one turn
RunTurn = Callable[[OutsideTurn, TurnHost], Awaitable[TurnResult]]


@define
class _Seat:
    line: Line
    exchanges: set[asyncio.Task[None]] = Factory(set)


class Gateway:
    def __init__(self) -> None:
        self._server = Loopback(_serve, has_lifespan=False)
        self._clients: dict[str, httpx2.AsyncClient] = {}

    async def carry(self, run: RunTurn, turn: OutsideTurn, host: TurnHost, upstream: Upstream) -> TurnResult:
        if (engine := turn.model.engine) not in self._clients:
            try:
                self._clients.setdefault(engine, await asyncio.to_thread(_client, upstream))
            except (OSError, ValueError, ImportError, httpx2.InvalidURL) as error:
                raise ConfigError(
                    f"The {engine} engine cannot connect ({error}). "
                    "Check its base_url, HTTPS_PROXY, SSL_CERT_FILE and NODE_EXTRA_CA_CERTS."
                ) from None
        seat = _Seat(Line(upstream, self._clients[engine], turn.model, host.meter, lambda: host.delta("")))
        try:
            with self._server.admit(seat) as token:
                result = await run(evolve(turn, gateway=GatewayPass(self._server.url, token)), host)
        finally:
            for exchange in seat.exchanges:
                exchange.cancel()
            await run_to_end(asyncio.gather(*seat.exchanges, return_exceptions=True))
        if isinstance(fault := result.outcome, Fault):  # the engine names us, whom the user never chose
            ours, theirs = (httpx2.URL(url).netloc.decode() for url in (self._server.url, upstream.url))
            message = fault.message.replace(f"http://{ours}", theirs).replace(ours, theirs)
            result = evolve(result, outcome=evolve(fault, message=message))
        return _judged(result, seat.line, engine)

    async def aclose(self) -> None:
        await self._server.aclose()
        while self._clients:
            await self._clients.popitem()[1].aclose()


def _judged(result: TurnResult, line: Line, engine: str) -> TurnResult:
    """Every call is paid for already, so the engine's own figures are dropped."""
    outcome = evolve(result.outcome, usage=None)
    if line.is_stopped:  # whatever the engine made of that, it is no answer
        return TurnResult(Reply(), capped=True, memo=result.memo)
    if isinstance(outcome, Reply) and not line.calls:
        problem = (
            f"The {engine} engine answered without a call through conjure, so its cost is not known. "
            f"Remove whatever sends it elsewhere: engines.{engine}.command, its env, or a managed setting."
        )
        outcome = Fault("setup", problem, billable=True)
    return TurnResult(outcome, memo=result.memo, lost=result.lost)


def _client(upstream: Upstream) -> httpx2.AsyncClient:
    """It takes the way out that the engine itself would have."""
    env, url = {name.lower(): value for name, value in upstream.env.items()}, httpx2.URL(upstream.url)
    is_direct = is_loopback(upstream.url) or proxy_bypass_environment(
        url.host, {"no": env.get("no_proxy", "")}
    )
    return httpx2.AsyncClient(
        trust_env=False,
        proxy=None if is_direct else env.get(f"{url.scheme}_proxy"),
        verify=_own_trust(env) or True,
        timeout=httpx2.Timeout(None, connect=CONNECT_TIMEOUT_S),
        limits=httpx2.Limits(),
    )


def _own_trust(env: dict[str, str]) -> ssl.SSLContext | None:
    if not any(name.endswith(("_certs", "_certificate", "_cert_file", "_cert_dir")) for name in env):
        return None
    trusted = ssl.create_default_context(cafile=env.get("ssl_cert_file"), capath=env.get("ssl_cert_dir"))
    for name in filter(env.get, ("node_extra_ca_certs", "codex_ca_certificate")):
        trusted.load_verify_locations(env[name])
    return trusted


async def _serve(scope: Scope, receive: Receive, send: Send) -> None:
    """An exchange is a task of its own, which ends when the engine hangs up or its turn is over."""
    seat: _Seat = scope["seat"]
    if len(seat.exchanges) >= MOST_WAITING:
        return await PlainTextResponse("Too many calls at once.", 429)(scope, receive, send)
    last: Message = {}

    async def noting(message: Message) -> None:
        nonlocal last
        await send(last := message)

    seat.exchanges.add(exchange := asyncio.create_task(_exchange(seat.line, scope, receive, noting)))
    try:
        await asyncio.wait([exchange])
    finally:
        seat.exchanges.discard(exchange)
    if not last:
        await PlainTextResponse("The turn is over.", 400)(scope, receive, send)
    elif last.get("more_body", last["type"] == "http.response.start"):
        await send({"type": "http.response.body"})
    with suppress(asyncio.CancelledError, ClientDisconnect, ConjureError):  # the last: the session closed
        exchange.result()
    return None


async def _exchange(line: Line, scope: Scope, receive: Receive, send: Send) -> None:
    request, raw = Request(scope, receive), bytearray()
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > MAX_REQUEST_BYTES:
            return await PlainTextResponse("request_too_large", 413)(scope, receive, send)
    own, hang_up = asyncio.current_task(), asyncio.ensure_future(receive())
    assert own

    def leave(_: object) -> None:
        own.cancel()

    hang_up.add_done_callback(leave)
    async with AsyncExitStack() as stack:
        try:
            response = await line.answer(request, bytes(raw), stack)
            await response({**scope, "asgi": {"spec_version": "2.4"}}, receive, send)  # we watch `receive`
        finally:
            hang_up.remove_done_callback(leave)
            hang_up.cancel()
    return None
