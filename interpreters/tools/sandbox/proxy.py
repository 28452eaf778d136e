"""One command's way out of its network namespace: an HTTP proxy that asks the kernel at each connection."""

import asyncio
import re
import socket
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, closing, suppress
from http import HTTPStatus

from conjure.interpreters.system.processes import run_to_end
from conjure.interpreters.tools import addresses
from conjure.interpreters.tools.base import ToolError
from conjure.kernel.events import Outcome
from conjure.support.urls import LOOPBACK

Connect = Callable[[str, int], Outcome]
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

MAX_HEAD_BYTES = 64 * 1024
AT_ONCE, MAX_CONNECTIONS = 64, 5000  # each is an event in the log
HEAD_S, LOOK_UP_S, CONNECT_S, MAX_ADDRESSES = 30, 30, 10, 4
MAX_NOTICES = 5
_HOST = r"(?P<host>[\w-]{1,63}(?:\.[\w-]{1,63}){,20}\.?|\[[0-9a-f:.]{2,45}\])"
_TUNNEL = re.compile(rf"CONNECT {_HOST}:(?P<port>\d{{1,5}}) HTTP/1\.[01]", re.I | re.A)
_REQUEST = re.compile(
    rf"(?P<method>[A-Z]+) http://(?P<authority>{_HOST}(?::(?P<port>\d{{1,5}}))?)(?P<path>[/?]\S*)? "
    r"(?P<version>HTTP/1\.[01])",
    re.I | re.A,
)
_REPLACED = re.compile(r"(host|connection|keep-alive|proxy-[\w-]+)\s*:", re.I)


class _Failure(Exception):
    def __init__(self, status: HTTPStatus, why: str) -> None:
        self.status, self.why = status, why


def variables(domains: Iterable[str]) -> dict[str, str]:
    """Loopback stays the sandbox's own, for the servers that tests start, unless the user has named it."""
    named = {re.sub(r"(?<!:):\d+$", "", domain.lower()) for domain in domains}
    direct = ",".join(host for host in LOOPBACK if host not in named)
    return {"NO_PROXY": direct, "no_proxy": direct, "NODE_USE_ENV_PROXY": "1"}


class Proxy:
    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._notices: dict[str, None] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[int]:
        """Yields the descriptor over which `listener` hands us the port. Connections end with the block."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            accepting = asyncio.create_task(self._accept(ours))
            try:
                yield theirs.fileno()
            finally:
                for task in (tasks := [accepting, *self._tasks]):
                    task.cancel()
                await run_to_end(asyncio.gather(*tasks, return_exceptions=True))

    def report(self) -> str:
        """Programs seldom show a proxy's reasons."""
        return "\n".join(f"[{notice}]" for notice in self._notices)

    def _note(self, notice: str) -> None:
        is_full = len(self._notices) >= MAX_NOTICES and notice not in self._notices
        self._notices["More connections were refused or failed." if is_full else notice] = None

    async def _accept(self, channel: socket.socket) -> None:
        loop, arrived = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(channel, arrived.set)
        try:
            await arrived.wait()
        finally:
            loop.remove_reader(channel)
        with socket.socket(fileno=socket.recv_fds(channel, 1, 1)[1][0]) as port:
            port.setblocking(False)
            port.set_inheritable(False)
            for _ in range(MAX_CONNECTIONS):
                if len(self._tasks) >= AT_ONCE:
                    await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
                task = asyncio.create_task(self._serve((await loop.sock_accept(port))[0]))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
        self._notices[f"One command may make {MAX_CONNECTIONS:,} connections. Any more were refused."] = None

    async def _serve(self, accepted: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=accepted, limit=MAX_HEAD_BYTES)
        with suppress(OSError), closing(writer):
            try:
                host, port, head = await _read_request(reader)
                answers, requests = await self._open(host, port)
            except asyncio.IncompleteReadError:
                return
            except _Failure as failure:
                self._note(failure.why)
                return writer.write(_response(failure))
            with closing(requests):
                requests.write(head)
                writer.write(b"" if head else b"HTTP/1.1 200 Connection established\r\n\r\n")
                sending = asyncio.create_task(_relay(reader, requests))
                try:
                    await _relay(answers, writer)
                finally:
                    sending.cancel()

    async def _open(self, host: str, port: int) -> Streams:
        """A look-up is a message to whoever owns the name, so none is made before the kernel agrees."""
        if not (outcome := self._connect(host, port))["ok"]:
            raise _Failure(HTTPStatus.FORBIDDEN, outcome["error"])
        try:
            async with asyncio.timeout(LOOK_UP_S):
                *first, last = (await addresses.resolve(host, port, by_name=outcome["by_name"]))[
                    :MAX_ADDRESSES
                ]
            for address in first:
                with suppress(OSError):
                    return await asyncio.wait_for(asyncio.open_connection(address, port), CONNECT_S)
            return await asyncio.wait_for(asyncio.open_connection(last, port), CONNECT_S)
        except ToolError as error:
            raise _Failure(HTTPStatus.FORBIDDEN, str(error)) from None
        except OSError as error:
            why = f"{host}:{port} is allowed, but could not be reached: {error.strerror or 'it timed out'}."
            raise _Failure(HTTPStatus.BAD_GATEWAY, why) from None


async def _read_request(reader: asyncio.StreamReader) -> tuple[str, int, bytes]:
    """Where to connect, and what to send there first."""
    try:
        head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), HEAD_S)
    except (TimeoutError, asyncio.LimitOverrunError):
        why = f"The proxy waits {HEAD_S} s for a request, with headers of up to {MAX_HEAD_BYTES // 1024} KiB."
        raise _Failure(HTTPStatus.BAD_REQUEST, why) from None
    line, *headers = head.decode("latin-1").split("\r\n")[:-2]
    asked = _TUNNEL.fullmatch(line) or _REQUEST.fullmatch(line)
    if asked is None or not 0 < (port := int(asked["port"] or 80)) < 65536:
        raise _Failure(
            HTTPStatus.BAD_REQUEST, "The proxy takes CONNECT host:port, or a request for an http:// URL."
        )
    host = asked["host"].strip("[]").lower()
    if asked.re is _TUNNEL:
        return host, port, b""
    # One request for each connection, or the next could be meant for another host.
    lines = [f"{asked['method']} /{(asked['path'] or '').removeprefix('/')} {asked['version']}"]
    lines += [f"Host: {asked['authority']}", "Connection: close"]
    lines += (header for header in headers if not _REPLACED.match(header))
    return host, port, "\r\n".join([*lines, "", ""]).encode("latin-1")


def _response(failure: _Failure) -> bytes:
    body, status = f"{failure.why}\n".encode(), failure.status
    headers = f"Content-Type: text/plain; charset=utf-8\r\nContent-Length: {len(body)}\r\nConnection: close"
    return f"HTTP/1.1 {status.value} {status.phrase}\r\n{headers}\r\n\r\n".encode() + body


async def _relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while chunk := await reader.read(MAX_HEAD_BYTES):
            writer.write(chunk)
            await writer.drain()
        writer.write_eof()
