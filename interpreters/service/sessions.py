"""`conjure.aio.Sessions`."""

import asyncio
import math
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import Context
from pathlib import Path
from typing import Any, Self

from conjure.interpreters.config.model import Config
from conjure.interpreters.records import transfer
from conjure.interpreters.runtime import opening
from conjure.interpreters.runtime.opening import ConfigSource
from conjure.interpreters.service.opener import Opener, Options, check_config, check_service_name, no_session
from conjure.interpreters.service.replica import TICK_S, Replica
from conjure.interpreters.service.runtime import ServedRuntime
from conjure.interpreters.service.session import Session
from conjure.interpreters.service.upkeep import Upkeep
from conjure.interpreters.session.scripted import EngineFactory
from conjure.interpreters.session.setup import Functions
from conjure.interpreters.session.shared import Shared
from conjure.interpreters.store import folders, locations
from conjure.interpreters.store.locations import Where
from conjure.interpreters.store.postgres.url import parse
from conjure.interpreters.system.clock import seconds
from conjure.kernel.spec import Limits
from conjure.support.errors import ConfigError, SessionClosed

CLOSING_S = 2.0  # for how long a service that is closing waits for a database that is away


class Sessions:
    """Many sessions under one config, on the application's loop. Several processes may share a database.

    A session that is idle for `idle_s` is put away, and one that is owed work is woken. At most `max_open`
    are open here. A process that has not renewed its lease for `lease_s` loses its sessions to another of
    the same `service`. A call waits `patience_s` for room or for the store, and closing gives work in flight
    `drain_s` to finish. The other keywords are those of `Runtime.from_config`.
    """

    def __init__(
        self,
        config: ConfigSource | None = None,
        *,
        store: Where | None = None,
        service: str = "default",
        engine_factory: EngineFactory | None = None,
        toolkits: Functions | None = None,
        deps: Any = None,
        limits: Limits | None = None,
        auto_approve: bool = False,
        max_open: int = 256,
        idle_s: float = 30,
        lease_s: float = 5,
        patience_s: float = 30,
        drain_s: float = 5,
    ) -> None:
        check_service_name(service)
        _check_number("max_open", max_open, 1, int)
        _check_number("lease_s", lease_s, 0.5)
        _check_number("patience_s", patience_s, 0.1)
        _check_number("idle_s", idle_s, 0)
        _check_number("drain_s", drain_s, 0)
        if config is None and (engine_factory is None or toolkits):
            config = {}
        self._config = None if config is None else opening.loaded(config, toolkits or ())
        check_config(self._config or Config())
        if store is not None and not os.fspath(store).strip():
            raise ConfigError("store is empty. Give a folder or a postgresql:// URL, or leave it out.")
        self._store = os.fspath(store or (self._config or Config()).store_dir)
        self._url, self._service, self._output = parse(self._store), service, opening.root_class(config)
        self._options = Options(
            engine_factory=engine_factory,
            toolkits=toolkits or {},
            deps=deps,
            limits=limits,
            auto_approve=auto_approve,
        )
        self._max_open, self._idle_s, self._lease_s = max_open, idle_s, lease_s
        self._patience_s, self._drain_s = patience_s, drain_s
        self._living: asyncio.Task[None] | None = None

    def __repr__(self) -> str:
        return f"<Sessions in {self._url.shown if self._url else self._store}>"

    # Starting and stopping

    async def start(self) -> None:
        """From now on sessions are woken. `async with` and the first `open` do this too."""
        if self._living is None or self._living.done():
            loop = asyncio.get_running_loop()
            self._started: asyncio.Future[None] = loop.create_future()
            self._stopping = asyncio.Event()
            self._living = loop.create_task(self._live(), context=Context())
        if self._living.get_loop() is not asyncio.get_running_loop():
            raise ConfigError("These sessions run on another event loop. Make a Sessions for each loop.")
        if self._stopping.is_set():
            raise SessionClosed("The service is closing. Its sessions go on when it starts again.")
        await asyncio.shield(self._started)

    async def _start_unless_closed(self) -> None:
        if self._living and self._stopping.is_set():
            raise SessionClosed("The service has been closed. Its sessions go on when it starts again.")
        await self.start()

    async def close(self) -> None:
        """Puts every session away. Another replica, or the next start, goes on with those at work."""
        if self._living:
            self._stopping.set()
            await asyncio.shield(self._living)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _live(self) -> None:
        """It also closes if it is cancelled, as it is when a program ends without `close`."""
        root = None
        try:
            root = await asyncio.to_thread(self._connect)
            shared = Shared(self._service, self._config, *await asyncio.to_thread(self._environment))
            opener = await asyncio.to_thread(Opener, root, shared, self._options, self._output)
        except Exception as error:
            self._started.set_exception(error)
            return locations.disconnect(root) if root else None
        self._replica = Replica(opener, self._max_open, self._patience_s, lambda: self._upkeep.free_room())
        self._upkeep = Upkeep(self._replica, self._idle_s)
        self._started.set_result(None)
        try:
            await self._stopping.wait()
            await self._drain()
        finally:
            await self._put_all_away()
            await shared.aclose()
            await asyncio.to_thread(locations.disconnect, root)
        return None

    def _connect(self) -> Path:
        if self._url is None:
            return locations.root_of(self._store)
        return locations.connect(self._url, lease_s=self._lease_s)

    def _environment(self) -> tuple[dict[str, str], dict[str, str]]:
        from conjure.interpreters.config.secrets import load_env, secret_values

        return (env := load_env()), secret_values(self._config or Config(), env)

    async def _drain(self) -> None:
        self._replica.is_closing, give_up = True, seconds() + self._drain_s
        while seconds() < give_up and not self._replica.is_away:
            owned = [session for session in self._upkeep.sessions.values() if session.here]
            for session in owned:
                if session.can_be_put_away:
                    session.put_away()
            if not owned:
                return
            await asyncio.sleep(TICK_S / 10)

    async def _put_all_away(self) -> None:
        replica, sessions = self._replica, self._upkeep.sessions
        replica.is_closing = True
        if database := replica.database:
            database.writer.outage_s = database.connections.patience_s = CLOSING_S
        await self._upkeep.close()
        while busy := [session for session in sessions.values() if session.here or session.moving]:
            for session in busy:
                if not session.moving:
                    session.put_away()
            await asyncio.wait([session.moving for session in busy if session.moving])
        replica.close()
        for session in sessions.values():
            session.changed.ring()

    # Sessions

    @asynccontextmanager
    async def open(self, name: str, *, create: bool = True) -> AsyncIterator[ServedRuntime]:
        """The session of this name, wherever it runs. Its work goes on after the block has ended.

        Without `create`, a name that is new raises ConfigError, with the code `no_session`.
        """
        async with self._using(name) as session:
            async with self._replica.patiently(name):
                await session.locate(creates=create)
            rt = ServedRuntime(session)
            try:
                yield rt
            finally:
                await rt.shutdown()

    @asynccontextmanager
    async def _using(self, name: str) -> AsyncIterator[Session]:
        folders.check_name(name)
        await self._start_unless_closed()
        session = self._upkeep.session(name)
        session.users, session.used_at = session.users + 1, seconds()
        try:
            yield session
        finally:
            session.users, session.used_at = session.users - 1, seconds()
            self._upkeep.forget_if_unused(session)
            if self._replica.queued:
                self._upkeep.free_room()

    async def names(self) -> list[str]:
        """Of all the sessions in the store, the one last written first."""
        await self._start_unless_closed()
        return [folder.name for folder in await self._replica.read(locations.list_sessions, self._root)]

    async def delete(self, name: str) -> None:
        """Stops the session wherever it runs, and removes its log, its attachments and its files."""
        async with self._using(name) as session:
            if not await self._replica.read(folders.existing, self._root, name):
                raise no_session(name)
            await self._replica.read(self._replica.opener.check_is_ours, session.store)
            async with session.kept_away():
                await self._replica.move(lambda: transfer.delete_session(session.folder))
                session.mark_deleted()

    async def copy(self, name: str, store: Where, *, new_name: str | None = None) -> None:
        """Copies a session to any store. It waits for rest, and for any `rt.files()`."""
        async with self._using(name) as session:
            target = await self._replica.read(folders.free_folder, store, new_name or name)
            async with session.pinned() as here:
                while here.is_open and (self._replica.lent_folders[name] or not here.is_at_rest()):
                    await asyncio.sleep(TICK_S / 4)
            async with session.kept_away():
                await self._replica.move(lambda: transfer.copy_session(session.folder, target))

    @property
    def _root(self) -> Path:
        return self._replica.opener.root


def _check_number(name: str, value: object, least: float, kind: type = float) -> None:
    if isinstance(value, int | float) and type(value) in (kind, int) and least <= value < math.inf:
        return
    raise ConfigError(
        f"{name} must be a {'whole ' * (kind is int)}number of at least {least:g}, not {value!r}."
    )
