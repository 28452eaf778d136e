"""Serves a session from a thread of this process."""

import errno
import os
import secrets
import select
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from conjure.cli.server.address import HOST, Address, published
from conjure.cli.server.client import Client
from conjure.cli.server.daemon import report_ready
from conjure.support.errors import ConfigError

if TYPE_CHECKING:
    from conjure import Runtime


class Server:
    """Most runs never get a client, so nothing is imported or read until one connects."""

    def __init__(self, session_dir: Path, runtime: "Runtime | None", home: Path, port: int) -> None:
        self.name = session_dir.name
        self.session_dir, self.runtime, self.home = session_dir, runtime, home
        self.quitting = threading.Event()
        self._socket = _listen(port)
        self._alarm, self._bell = socket.socketpair()
        port = self._socket.getsockname()[1]
        self.address = Address(port, secrets.token_hex(24), os.getpid(), time.time())
        self._thread = threading.Thread(target=self._run, name="conjure-control", daemon=True)
        self._thread.start()

    @property
    def url(self) -> str:
        return self.address.url

    def client(self) -> Client:
        return Client(self.home, self.address)

    def replay_of(self, session_dir: Path) -> "Server":
        return Server(session_dir, None, self.home, 0)

    def wait(self) -> None:
        """Blocks the main thread until `conjure quit` or a signal. Raises what stops the session."""
        try:
            with signals_interrupt():
                while not self.quitting.wait(0.5):  # a signal that lands on another thread ends no wait
                    fault = self.runtime and self.runtime.host.closed
                    if fault and not self.quitting.is_set():
                        raise fault
        except KeyboardInterrupt:
            self.quitting.set()

    def close(self) -> None:
        self._bell.close()
        self._thread.join(30)

    def _run(self) -> None:
        with self._socket, self._alarm:
            poll = select.poll()
            for source in (self._socket, self._alarm):
                poll.register(source, select.POLLIN)
            if self._socket.fileno() in dict(poll.poll()):
                from conjure.cli.server.web.app import run

                run(self, self._socket, self._alarm)


@contextmanager
def serve(runtime: "Runtime", port: int = 0) -> Iterator[Server]:
    """Lets browsers and other commands watch and steer a runtime that has a store."""
    if runtime.session_dir is None:
        raise ConfigError("Only a session with a store_dir can be served.")
    with _serving(Server(runtime.session_dir, runtime, runtime.session_dir, port)) as server:
        yield server


@contextmanager
def serve_replay(session_dir: Path, home: Path, port: int = 0) -> Iterator[Server]:
    """Serves a session, or a benchmark, read-only. Its address is kept in `home`, to leave it untouched."""
    with _serving(Server(session_dir, None, home, port)) as server:
        yield server


@contextmanager
def _serving(server: Server) -> Iterator[Server]:
    with ExitStack() as stack:
        try:
            stack.enter_context(published(server.home, server.address))
            report_ready(server.home, server.address)
            yield server
        finally:
            server.close()


@contextmanager
def signals_interrupt() -> Iterator[None]:
    """A request to end, or a closed terminal, unwinds the main thread as Ctrl-C does."""
    stops = (signal.SIGTERM, signal.SIGHUP)
    heeded = [number for number in stops if signal.getsignal(number) is not signal.SIG_IGN]  # as by nohup
    before = [signal.signal(number, signal.default_int_handler) for number in heeded]
    try:
        yield
    finally:
        for number, handler in zip(heeded, before, strict=True):
            signal.signal(number, handler)


def check_port(port: int) -> None:
    """So that a busy port is reported before a session is made."""
    _listen(port).close()


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server((HOST, port), backlog=128)
    except OSError as error:
        cause = "it is in use" if error.errno == errno.EADDRINUSE else os.strerror(error.errno or 0).lower()
        raise ConfigError(
            f"Cannot listen on port {port}: {cause}. Give another --port, or none for a free one. "
            "If conjure is already there, `conjure web --attach` prints its address."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer waits 40 ms for an ACK
    return listener
