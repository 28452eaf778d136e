"""What `Sessions.open` gives: the async runtime, for a session that any process of the service may own."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractContextManager, aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, NoReturn, ParamSpec, TypeVar

from conjure.interpreters.config.model import Config
from conjure.interpreters.runtime.asynchronous import Runtime
from conjure.interpreters.runtime.durable import requests
from conjure.interpreters.runtime.past import Past
from conjure.interpreters.service.opener import OWN_WORKSPACE
from conjure.interpreters.service.replica import rung
from conjure.interpreters.service.routing import Router
from conjure.interpreters.service.session import Session
from conjure.interpreters.session import blocking_calls
from conjure.interpreters.session.blocking_calls import Flow, Until
from conjure.interpreters.session.host import SessionHost
from conjure.interpreters.session.subscriptions import Delta
from conjure.interpreters.trees.objects import Why
from conjure.kernel import commands as cmd
from conjure.kernel.events import Event, Verdict
from conjure.kernel.ids import ROOT, USER
from conjure.kernel.spec import AgentSpec
from conjure.kernel.state import Approval, State
from conjure.kernel.status import SessionStatus
from conjure.projections.summary import served_status
from conjure.support.errors import ConfigError, ConjureError, JournalError, RefusedError, SessionClosed

if TYPE_CHECKING:
    from conjure.interpreters.runtime.durable.context import Context
    from conjure.interpreters.tools.previews import Preview

P = ParamSpec("P")
T = TypeVar("T")
NOT_KEPT = (
    Why.LARGE,
    Why.UNREADABLE,
    Why.HIDDEN,
    Why.READ_ONLY,
)  # the others are ignored, or can be made again


class ServedRuntime(Runtime):
    """`conjure.aio.Runtime`, for the length of an `async with sessions.open(name)` block."""

    def __init__(self, session: Session) -> None:
        self._session, self._router = session, Router(session)
        self._connection, self._past = self._router, Past(session.store.for_reading())

    @property
    def session_id(self) -> str:
        return self._session.name

    @property
    def session_dir(self) -> Path:
        return self._session.folder

    def use_callers_loop(self) -> None:
        """Its tools run on the service's."""

    # Reading

    @property
    def live_state(self) -> State:
        self._router.check_is_open()
        return self._session.live_state

    @property
    def state(self) -> State:
        if (state := self.live_state).pruned and (here := self._session.here):
            here.host.flush()
        return self._past.state(state.seq) if state.pruned else state

    def events(self) -> list[Event]:
        if here := self._session.here:
            here.host.flush()
        return super().events()

    def status(self) -> tuple[SessionStatus, str | None]:
        self._router.check_is_open()
        with self._session.reading() as d:
            return served_status(d)

    def preview(self, approval: Approval | str) -> "Preview":
        from conjure.interpreters.runtime.previewing import stopped_previews

        if here := self._session.here:
            return here.rt.preview(approval)
        return stopped_previews(self._session.folder).of(self.live_state, approval)

    async def stream(self, *, after: int = 0) -> AsyncIterator[Event | Delta]:
        """The log from `after` events in, then new events and token deltas, from whichever process."""
        self._router.check_is_open()
        async with aclosing(self._session.events(after, deltas=True)) as items:
            async for item in items:
                yield item

    def subscribe(self, callback: Callable[[Event | Delta], object], *, after: int | None = None) -> NoReturn:
        raise ConfigError("A service gives no session a thread. Use `async for item in rt.stream()`.")

    def _reading(self) -> AbstractContextManager[State]:
        return self._session.reading()

    def _settled(self, timeout_s: float | None) -> Flow[SessionStatus]:
        self._router.check_is_open()
        settling = asyncio.run_coroutine_threadsafe(self._until_settled(), self._session.replica.shared.loop)
        status: SessionStatus = yield Until(self._router, settling, timeout_s)
        return status

    async def _until_settled(self) -> SessionStatus:
        session = self._session
        while True:
            changed = session.changed.next
            await session.refresh()
            here, (status, _) = session.here, self.status()
            if status != "running" and not session.moving:
                with suppress(JournalError, SessionClosed):  # it was lost, so what it said may not hold
                    await (here.host.durable() if here else asyncio.sleep(0))
                    return status
            await rung(changed, 1)

    # Writing

    def _root(self, spec: AgentSpec) -> Flow[str]:
        if getattr(spec, "sandbox_dir", None):
            raise ConfigError(f"The root's sandbox_dir: {OWN_WORKSPACE}")
        return blocking_calls.do(self._router, cmd.Spawn(USER, spec), "address")

    async def approve(
        self,
        call: Approval | str,
        verdict: Verdict = "once",
        reason: str = "",
        *,
        seen: "Preview | str | None" = None,
    ) -> None:
        await self._do(await self._session.replica.read(self._approving, call, verdict, reason, seen))

    async def start(
        self,
        function: "Callable[Concatenate[Context[Any], P], Coroutine[Any, Any, Any]]",
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        """Has the service run a `@durable` function to its end, across restarts. It does not wait."""
        setup = self._session.setup
        if "function" not in (request := requests.request_for(setup, function, args, kwargs)):
            raise ConfigError(
                f"A service could not find {function.__name__} again after a restart. Define it at the top "
                "of a module, under a name that no other durable function has."
            )
        if ROOT not in self.live_state.agents:
            spec = requests.root_for(setup.config or Config(), setup.functions)
            with suppress(RefusedError):  # another caller was first. If not, what follows says why
                await self._do(cmd.Spawn(USER, spec))
        await self._do(requests.command_for(function, request))

    async def run(
        self,
        function: "Callable[Concatenate[Context[Any], P], Coroutine[Any, Any, T]]",
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """As `start`, and it waits here for the result."""
        self._router.check_is_open()
        request = requests.request_for(self._session.setup, function, args, kwargs)
        while True:
            async with self._session.pinned() as here:
                task = here.run(function, args, kwargs, request)
                try:
                    await asyncio.wait([task])
                except asyncio.CancelledError:
                    if "function" not in request:  # nothing could go on with it
                        task.cancel()
                    raise
            if not task.cancelled() and (here.is_open or task.exception() is None):
                result: T = task.result()
                return result
            if here.host.closed and here.host.closed.code not in ("taken_over", "closed"):
                raise here.host.closed
            if here.is_open:
                raise SessionClosed(f"{function.__name__} was stopped. Run it again to go on with it.")

    @asynccontextmanager
    async def files(self) -> AsyncIterator[Path]:
        """The session's workspace, on this machine. What the block leaves there is safe once it has ended."""
        self._router.check_is_open()
        async with self._session.with_folder() as here:
            (folder := here.host.setup.workspace).mkdir(parents=True, exist_ok=True)
            async with self._session.replica.patiently(self.session_id):
                await here.record_files()  # so that what follows is the block's own doing
            yield folder
            self._session.check_exists()
            async with self._session.replica.patiently(self.session_id, is_sent=True):
                left_out = await here.record_files()
                await here.host.durable()
        if self._session.replica.database:
            _say_what_stays_here(
                self.session_id, {p: why for p, why in left_out.items() if (folder / p).exists()}
            )

    # Only where it is owned

    @property
    def host(self) -> SessionHost:
        self._router.check_is_open()
        if (here := self._session.here) is None or not here.is_open:
            raise ConjureError(
                f"Another process may have the session {self.session_id}. Do this inside "
                "`async with rt.files() as folder`, which brings it here.",
                code="remote",
            )
        return here.host

    @property
    def workspace(self) -> Path:
        return self.host.setup.workspace

    async def shutdown(self) -> None:
        """Ends the use of this object. The service puts the session away once that is idle."""
        self._router.is_closed = True


def _say_what_stays_here(name: str, left_out: dict[str, Why]) -> None:
    paths = sorted(left_out, key=lambda path: left_out[path] not in NOT_KEPT)
    listed = ", ".join(f"{path} ({left_out[path].value})" for path in paths[:10])
    text = f"These files of {name} are not in the database, so only this replica has them: {listed}."
    if paths and left_out[paths[0]] in NOT_KEPT:
        raise ConjureError(f"{text} The rest is safe. Split or rename them.", code="unrecorded")
    if paths:
        logging.getLogger("conjure").warning("%s", text)
