"""A live session: the conductor behind one lock, with threads and an event loop for its outside work."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from typing import Any

from conjure.effects.admission import admitted
from conjure.effects.planner import Planner
from conjure.interpreters.session.conductor import Conductor, Then
from conjure.interpreters.session.door import Door
from conjure.interpreters.session.setup import Setup
from conjure.interpreters.session.subscriptions import Delta, Subscription
from conjure.interpreters.session.syncing import Syncer
from conjure.interpreters.store.writer import Journal
from conjure.interpreters.system.clock import steady_clock
from conjure.kernel import commands as cmd
from conjure.kernel.draft import Draft
from conjure.kernel.errors import ConjureError, JournalError, RefusedError, SessionClosed
from conjure.kernel.events import Event, Outcome
from conjure.kernel.ids import USER
from conjure.kernel.state import Work
from conjure.kernel.status import SessionStatus, session_status
from conjure.kernel.values import clip, repair

CLOSING_S = 30.0


class Job:
    """Outside work that has begun. It may be cancelled before its task exists."""

    __slots__ = ("cancelled", "task")

    def __init__(self) -> None:
        self.task: asyncio.Task[None] | None = None
        self.cancelled = False


class Core:
    """Read `d` only while holding `lock`."""

    relay: Any = None  # a Ray worker's stand-in for this class has one, which takes commands to the writer

    def __init__(self, draft: Draft, journal: Journal, setup: Setup) -> None:
        from conjure.interpreters.executors.dispatch import Workers

        self.d, self.journal, self.setup = draft, journal, setup
        self.lock = Door()
        self.bursting = False  # the command in hand is one of a run of them, from a hosted program
        self.conductor = Conductor(draft, journal, steady_clock(draft.now), self, Planner(setup.programs))
        self.workers = Workers(self)
        self.closed: ConjureError | None = None
        self.jobs: dict[str, Job] = {}
        self.subscriptions: list[Subscription] = []
        self._promises: set[Future[Any]] = set()
        self._settling: list[Future[SessionStatus]] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._syncer = Syncer(self.sync)
        self._shut = threading.Lock()

    # Commands

    def submit(self, command: cmd.Command, then: Then | None = None, *, drain: bool = True) -> Outcome:
        """The way in for everything from outside: checked, copied and masked, then decided and written."""
        return self.decide(self.admit(command), then, drain=drain)

    def admit(self, command: cmd.Command) -> cmd.Command:
        try:
            return admitted(command, self.d.settings.limits, self.setup.clean)
        except RefusedError as refusal:
            by = getattr(command, "by", None) or getattr(command, "agent", USER)
            action = getattr(command, "action", command)
            return cmd.Reject(
                clip(repair(str(by)), 80), action.wire, refusal.code, self.setup.clean(str(refusal))
            )

    def decide(
        self, command: cmd.Command, then: Then | None = None, *, drain: bool = True, bursting: bool = False
    ) -> Outcome:
        """For a command that `admit` returned."""
        with self.lock:
            self.bursting = bursting
            try:
                outcome: Outcome = self._guarded(self.conductor.commit, command, then, drain=drain)
            finally:
                self.bursting = False
        return outcome

    def request(self, command: cmd.Command) -> Future[Outcome]:
        """A future of the command's final outcome, which comes later if it opens a wait or calls a tool."""
        with self.lock:
            future: Future[Outcome] = self.promise()
            keep = self.keep if self.on_loop() else self._keep_after_this_round
            try:
                self.submit(command, lambda outcome: keep(future, outcome))
            except BaseException:
                self._promises.discard(future)
                raise
        return future

    def proceed(self) -> None:
        """Starts the work that commands submitted with `drain=False` have left owing."""
        with self.lock:
            self._guarded(lambda: None)

    def perform(self, key: str, work: Work, command: cmd.Command) -> None:
        with self.lock:
            self._guarded(self.conductor.perform, key, work, command)

    def _guarded(self, action: Callable[..., Any], *args: Any, drain: bool = True) -> Any:
        if self.closed:
            raise self.closed
        try:
            result = action(*args)
            if drain:
                self.conductor.drain()
        except Exception as error:
            raise self.crash(error) from error
        if self._settling and (status := session_status(self.d)[0]) != "running":
            while self._settling:
                self.keep(self._settling.pop(), status)
        return result

    def promise(self) -> Future[Any]:
        """A future that fails if the session closes first. It cannot be cancelled."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        self._promises.add(future)
        return future

    def keep(self, future: Future[Any], value: Any) -> None:
        if future in self._promises:
            self._promises.remove(future)
            future.set_result(value)

    def _keep_after_this_round(self, future: Future[Any], value: Any) -> None:
        """A thread that the loop woke at once would fight it for the lock and the GIL at every write."""
        if not self.on_loop():
            self.keep(future, value)
        elif future in self._promises:
            self._promises.remove(future)
            self.loop.call_soon(future.set_result, value)

    def settled(self) -> Future[SessionStatus]:
        """Comes true once nothing more will happen without the user."""
        with self.lock:
            if self.closed:
                raise self.closed
            if (status := session_status(self.d)[0]) != "running":
                self.keep(future := self.promise(), status)
                return future
            if not self._settling:
                self._settling.append(self.promise())
            return self._settling[0]

    def sync(self, size: int | None = None) -> None:
        try:
            self.journal.sync(size)
        except JournalError as error:
            raise self.crash(error) from None

    async def durable(self) -> None:
        """Storage comes before speech: await this before any effect."""
        if not self.journal.is_synced:
            if self.closed:
                raise self.closed
            await (self._syncer.shared() if self.on_loop() else self._syncer.alone())

    # What the conductor calls

    def start(self, key: str, work: Work) -> None:
        self.workers.start(key, work)

    def cancel(self, key: str) -> None:
        if (job := self.jobs.pop(key, None)) is None:
            return
        if job.task and self.on_loop() and job.task is asyncio.current_task() and not self.lock.helping:
            return  # it has just reported its own result
        job.cancelled = True
        if job.task:
            self.loop.call_soon_threadsafe(job.task.cancel)

    def publish(self, events: Sequence[Event]) -> None:
        self.workers.observe(events)
        self.stream(events)

    def stream(self, items: Sequence[Event | Delta]) -> None:
        for subscription in self.subscriptions:
            if not subscription.closed:
                subscription.offer(items, self.d.seq if isinstance(items[0], Event) else 0)

    # The event loop

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            with self.lock:
                if self._loop is None:
                    loop = asyncio.new_event_loop()
                    self._thread = threading.Thread(target=loop.run_forever, name="conjure-loop", daemon=True)
                    self._thread.start()
                    self._loop = loop
        return self._loop

    def on_loop(self) -> bool:
        return self._thread is not None and self._thread.ident == threading.get_ident()

    def launch(
        self,
        run: Callable[..., Coroutine[Any, Any, None]],
        *args: Any,
        job: Job | None = None,
        if_dropped: Callable[[], object] | None = None,
    ) -> None:
        """Runs a coroutine on the session's loop. If it raises, the session stops."""

        async def guarded() -> None:
            with self.lock:
                if self.closed or (job and job.cancelled):
                    return drop()
                if job:
                    job.task = asyncio.current_task()
            try:
                await run(*args)
            except Exception as error:
                self.crash(error)
            return None

        def begin() -> None:
            self._tasks.add(task := self.loop.create_task(guarded()))
            task.add_done_callback(self._tasks.discard)

        def drop() -> None:
            if if_dropped:
                if_dropped()

        with self.lock:
            if self.closed:
                return drop()
            # Whoever holds the lock starts this work, and their context variables may be another request's.
            self.loop.call_soon_threadsafe(begin, context=Context())
        return None

    # Stopping

    def crash(self, error: Exception) -> ConjureError:
        """A failed write or a broken invariant stops the session. The log stays whole, so it can resume."""
        if not isinstance(error, JournalError | SessionClosed):
            cause = self.setup.clean(f"{type(error).__name__}: {error}")
            stopped = ConjureError(
                f"The session stopped on a fault in conjure ({cause}). Its log is intact.", code="internal"
            )
            stopped.__cause__, error = error, stopped
        return self._close(error)

    def _close(self, reason: ConjureError) -> ConjureError:
        with self.lock:
            if self.closed is None:
                self.closed = reason
                for key in list(self.jobs):
                    self.cancel(key)
                while self._promises:
                    self._promises.pop().set_exception(reason)
            return self.closed

    def shutdown(self) -> None:
        if self.on_loop():
            raise ConjureError(
                "shutdown() cannot be called from an async behaviour. Call it from outside the runtime."
            )
        with self._shut:
            with self.lock:
                if self.closed is None:
                    with suppress(ConjureError):
                        self.submit(cmd.Halt(), drain=False)
                    self._close(
                        SessionClosed("The runtime was shut down. Runtime.resume continues its session.")
                    )
            self.workers.pool.close()
            if self._loop and not self._loop.is_closed():
                with suppress(TimeoutError):
                    asyncio.run_coroutine_threadsafe(self._wind_down(), self._loop).result(CLOSING_S)
                self._syncer.close()  # a sync in flight reports to the loop
                self._loop.call_soon_threadsafe(self._loop.stop)
                assert self._thread is not None
                self._thread.join(CLOSING_S)
                if not self._loop.is_running():
                    self._loop.close()
            self._syncer.close()
            self.journal.close()
            self.setup.close()
        for subscription in self.subscriptions:
            subscription.finish(2.0)

    async def _wind_down(self) -> None:
        await asyncio.sleep(0)  # cancellations that were already sent arrive first
        for task in self._tasks:
            if not task.cancelling():
                task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=CLOSING_S / 2)
        await self.workers.aclose()
        await asyncio.get_running_loop().shutdown_asyncgens()
