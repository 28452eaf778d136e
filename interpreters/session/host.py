"""The one owner of a live session. Everyone else sends it commands, and reads a view that cannot be changed.

The machine runs on the thread of whoever submits, one at a time. A thread of its own would cost two
hand-overs for each call that a behaviour makes, which is more than the call.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import Context
from typing import Any, Protocol
from weakref import WeakValueDictionary

from conjure.effects.admission import admitted_or_rejected
from conjure.effects.outcomes import with_mail
from conjure.effects.work import PrepareCall
from conjure.interpreters.session.blocking_calls import WAITING, Flow, TurnToken, Until
from conjure.interpreters.session.jobs import Job, JobLoop
from conjure.interpreters.session.lock import SessionLock
from conjure.interpreters.session.output_types import OutputTypes
from conjure.interpreters.session.setup import Setup
from conjure.interpreters.session.subscriptions import Delta, Subscription
from conjure.interpreters.session.syncing import Syncer
from conjure.interpreters.session.threads import GrowingPool
from conjure.interpreters.store.attachments import StoredFiles
from conjure.interpreters.store.recorder import Recorder
from conjure.interpreters.system.clock import steady_clock
from conjure.interpreters.system.futures import promise
from conjure.kernel import commands as cmd
from conjure.kernel.content import has_content
from conjure.kernel.events import Event, Outcome, failed
from conjure.kernel.ids import is_collector, is_within
from conjure.kernel.machine import Batch, Effect
from conjure.kernel.rules import addresses
from conjure.kernel.state import Envelope, State
from conjure.kernel.status import SessionStatus, session_status
from conjure.support.errors import ConjureError, JournalError, RefusedError, SessionClosed
from conjure.support.records import replace

FLUSH_S = 0.025  # the longest that a batch waits to be written, if nothing needs it sooner
PRUNE_AT_SHUTDOWN = 256  # events since the last pruning


class Executor(Protocol):
    """Both are called in the middle of a round, and must not block."""

    def start(self, effect: Effect, job: Job) -> None: ...

    def observe(self, d: State, batches: Sequence[Batch]) -> None: ...

    async def aclose(self) -> None: ...


class Listener(Protocol):
    closed: bool

    def offer(self, items: Sequence[Event | Delta], seq: int, /) -> None:
        """It must not block."""

    def finish(self, timeout_s: float, /) -> None: ...


class Stream(Protocol):
    def so_far(self) -> str: ...


class SessionHost:
    def __init__(
        self, recorder: Recorder, setup: Setup, executor: Callable[["SessionHost"], Executor]
    ) -> None:
        self.setup, self.store = setup, recorder.store
        self._recorder, self._machine, self._journal = recorder, recorder.machine, recorder.journal
        self._view, self._lock = recorder.machine.view, SessionLock()
        self.clock = steady_clock(self._view.now)
        self.closed: ConjureError | None = None
        shared = setup.shared
        self.loop = JobLoop(self.crash, shared.loop if shared else None)
        self.threads = shared.threads if shared else GrowingPool()
        self._jobs: dict[str, Job] = {}
        self._waiting: dict[str, Future[Outcome]] = {}
        self._settling: Future[SessionStatus] | None = None
        self._changing: Future[None] | None = None
        self._subscriptions: list[Listener] = []
        self.output_types = OutputTypes(shared.output_classes if shared else None)
        self.files = StoredFiles(self.store, setup.clean)
        self._syncer = Syncer(self.flush, self.sync, self._begin_sync, shared.syncing if shared else None)
        self._is_moving = self._will_flush = self._will_collect = False
        self._posted: deque[cmd.Command] = deque()
        self.in_burst = False  # the command in hand is one of a run of them, from a program in Python
        self._shut = threading.Lock()
        self.streams: WeakValueDictionary[str, Stream] = WeakValueDictionary()  # by model call
        self.executor = executor(self)
        self.store.when_lost(self.crash)

    # Commands

    def start_work(self) -> None:
        """Until now commands were only recorded, so that a resume could amend the session first."""
        self._is_moving = True
        self._round(lambda: None)

    def stop_work(self) -> None:
        """From now on commands are only recorded."""
        self._is_moving = False

    def submit(self, command: cmd.Command) -> Outcome:
        """The way in for everything from outside: checked, copied and masked, then decided."""
        return self.decide(self.admit(command))

    def report(self, command: cmd.Command) -> None:
        """Logs what work has done, and syncs. Unlike `submit`, it serves work that a shutdown cut short."""
        with self._lock:
            if isinstance(self.closed, SessionClosed):
                self._machine.submit(self.admit(command), self.clock())
                self._recorder.ready(None)
            else:
                self.submit(command)
        self.sync()

    def admit(self, command: cmd.Command) -> cmd.Command:
        return admitted_or_rejected(command, self._view.settings.limits, self.setup.clean, self.files.keep)

    def decide(self, command: cmd.Command, future: Future[Outcome] | None = None) -> Outcome:
        """For a command that `admit` returned. `future` gets the outcome that a pending one ends in."""
        outcome: Outcome = self._round(self._decide, command, future)
        return outcome

    def post(self, command: cmd.Command) -> None:
        """As `decide`, for a caller that needs no outcome. It does not wait for a busy host."""
        if self.on_loop() or not (self._posted or self._lock.is_taken):
            self.decide(command)
            return
        self._posted.append(command)
        if not self._will_collect:
            self._will_collect = True
            self.threads.submit(self._collect_posted)

    def _collect_posted(self) -> None:
        with self._lock, suppress(ConjureError):
            self._will_collect = False
            self._round(lambda: None)

    def request(self, command: cmd.Command) -> tuple[str, Future[Outcome]]:
        """The id of the wait or tool call that it opens, if any, and a future of its final outcome."""
        future: Future[Outcome] = promise()
        if "pending" not in (outcome := self.decide(self.admit(command), future)):
            future.set_result(outcome)
        return outcome.get("pending", ""), future

    def resolve(self, key: str, outcome: Outcome) -> None:
        """Answers whoever made the request that opened `key`."""
        with self._lock:
            if future := self._waiting.pop(key, None):
                self._answer(future, outcome)

    def proceed(self, prepared: PrepareCall) -> Effect | None:
        """Has the kernel hold the money for a call. Returns what the same job is to do next."""
        effect: Effect | None = self._round(
            lambda: self._machine.proceed(prepared.key, prepared.work, self.clock())
        )
        return effect

    def act(self, command: cmd.Command, token: TurnToken | None = None, tool: str = "") -> Flow[Outcome]:
        """For Python callers: it waits out any wait that the command opens, and knows their output types."""
        try:
            command, parse = self.output_types.with_schema(command)
        except (RefusedError, TypeError) as refusal:
            return failed("bad_spec", str(refusal))
        whole = cmd.Act(token.agent, token.turn, tool, command) if token else command
        if isinstance(command, WAITING):
            future = self.request(whole)[1]
            self.threads.flush()
            outcome: Outcome = future.result() if future.done() else (yield Until(self, future))
        else:
            admitted = self.admit(whole)
            with self._lock:
                self.in_burst = is_collector(str(getattr(command, "by", "")))
                try:
                    outcome = self.decide(admitted)
                finally:
                    self.in_burst = False
        outcome = self.output_types.typed(outcome, parse, self._view.agents)
        if "messages" in outcome:
            return outcome | {"messages": [self.with_files(message) for message in outcome["messages"]]}
        return (
            outcome | {"result": self.files.as_files(outcome["result"])} if "result" in outcome else outcome
        )

    def with_files(self, message: Envelope) -> Envelope:
        return (
            replace(message, body=self.files.as_files(message.body)) if has_content(message.body) else message
        )

    def _decide(self, command: cmd.Command, future: Future[Outcome] | None) -> Outcome:
        if type(command) is cmd.Interrupt:
            command = replace(command, written=self._written_under(command) or None)
        outcome = self._machine.submit(command, self.clock())
        if future and "pending" in outcome:
            self._waiting[outcome["pending"]] = future
        return with_mail(self._view, outcome) if "mail" in outcome or "reply" in outcome else outcome

    def _written_under(self, command: cmd.Interrupt) -> dict[str, str]:
        top = addresses.resolve(self._view, command.by, command.address)
        streams = (
            (key, self.streams.get(key))
            for key, call in self._view.calls.items()
            if is_within(call.agent, top)
        )
        return {key: text for key, stream in streams if stream and (text := stream.so_far())}

    def _round(self, action: Callable[..., Any], *args: Any) -> Any:
        with self._lock:
            if self.closed:
                raise self.closed
            try:
                while self._posted and not self.on_loop():  # there, a job could be asked to cancel itself
                    self._machine.submit(self._posted.popleft(), self.clock())
                result = action(*args)
                self._hand_over()
            except Exception as error:
                raise self.crash(error) from error
            return result

    def _hand_over(self) -> None:
        batches, cancel, start, outcomes = self._recorder.ready(self.clock() if self._is_moving else None)
        self.executor.observe(self._view, batches)
        for key in cancel:
            self.loop.cancel(self._jobs.pop(key))
        for effect in start:
            self._jobs[effect.key] = job = Job()
            self.executor.start(effect, job)
        for key, outcome in outcomes:
            if key in self._waiting:
                self._answer(self._waiting.pop(key), with_mail(self._view, outcome))
        if self._is_moving and self._machine.wants_pruning:
            self._publish(self._recorder.prune(self.clock()))
        elif batches and not self._will_flush:
            self._flush_soon()
        d = self._view
        if self._changing and batches and (d.pauses or d.questions or d.approvals or d.is_paused):
            changing, self._changing = self._changing, None
            self._answer(changing, None)
        if self._settling and (status := session_status(self._view)[0]) != "running":
            settling, self._settling = self._settling, None
            self._answer(settling, status)

    def _answer(self, future: Future[Any], value: Any) -> None:
        """A thread that the loop woke at once would fight it for the lock and the GIL."""
        if self.loop.is_current():
            asyncio.get_running_loop().call_soon(future.set_result, value)
        else:
            future.set_result(value)

    # Reading

    @contextmanager
    def reading(self) -> Iterator[State]:
        """The live state, to be read inside the block. No command comes in meanwhile but the caller's."""
        with self._lock:
            yield self._view

    @property
    def seq(self) -> int:
        return self._view.seq

    @property
    def fsync(self) -> bool:
        return self._journal.fsync

    def machine_state(self) -> State:
        """The live state as a value, whether or not the log has all of it yet."""
        with self._lock:
            return self._machine.state

    def logged_state(self) -> State | None:
        """The live state as a value, or None if a failed write has left it ahead of the log."""
        with self._lock:
            with suppress(ConjureError):
                self.flush()
            return self._machine.state if self._recorder.is_flushed else None

    def settled(self) -> Future[SessionStatus]:
        """Comes true once nothing more will happen without the user."""
        with self._lock:
            future = self._settling = self._settling or promise()
            self._round(lambda: None)
            return future

    def needs_user(self) -> Future[None]:
        """Comes true at the next event after which there is a pause, a question or an approval."""
        with self._lock:
            if self.closed:
                raise self.closed
            self._changing = self._changing or promise()
            return self._changing

    def subscribe(
        self,
        callback: Callable[[Event | Delta], object],
        after: int | None,
        on_end: Callable[[], None] | None,
    ) -> Subscription:
        with self._lock:
            with suppress(ConjureError):
                self.flush()
            written = self._journal.count
            subscription = Subscription(callback, self.store, written if after is None else after, on_end)
            subscription.offer((), written)
            self.listen(subscription)
            if self.closed:
                subscription.finish(0)
        return subscription

    def listen(self, listener: Listener) -> None:
        with self._lock:
            self._subscriptions = [*(other for other in self._subscriptions if not other.closed), listener]

    @property
    def has_listeners(self) -> bool:
        return bool(self._subscriptions)

    def stream(self, delta: Delta) -> None:
        self._publish([delta])

    def _publish(self, items: Sequence[Event | Delta]) -> None:
        for subscription in self._subscriptions:
            if not subscription.closed:
                subscription.offer(items, self._journal.count if isinstance(items[0], Event) else 0)

    # Storage comes before speech: an effect begins, and the user is answered, only after `sync` or `durable`.

    def flush(self) -> None:
        with self._lock:
            if not self._recorder.is_flushed:
                try:
                    self._publish(self._recorder.flush())
                except Exception as error:
                    raise self.crash(error) from None

    def sync(self, count: int | None = None) -> None:
        """Returns once so many events, or all, are safe."""
        if not self._journal.is_safe(count := self._view.seq if count is None else count):
            if self._journal.count < count:
                self.flush()
            try:
                self._journal.sync(count)
            except JournalError as error:
                raise self.crash(error) from None

    async def durable(self) -> None:
        if not self._journal.fsync:
            self.flush()
            return
        count = self._view.seq
        while not self._journal.is_safe(count):  # again only if its lease has run out meanwhile
            if self.closed:
                raise self.closed
            try:
                await (self._syncer.shared() if self.on_loop() else self._syncer.alone())
            except JournalError as error:
                raise self.crash(error) from None

    def _begin_sync(self) -> Future[None] | None:
        if not self._journal.syncs_by_itself:
            return None
        try:
            self.flush()
            return self._journal.begin_sync()
        except ConjureError as error:
            (failure := promise()).set_exception(error)
            return failure

    def on_loop(self) -> bool:
        return self.loop.is_current()

    def _flush_soon(self) -> None:
        self._will_flush = True
        if shared := self.setup.shared:
            shared.loop.call_soon_threadsafe(
                shared.loop.call_later, FLUSH_S, self._flush_once, context=Context()
            )
            return
        try:
            threading.Thread(target=self._keep_flushing, name="conjure-flush", daemon=True).start()
        except RuntimeError:  # there is no thread to be had
            self._will_flush = False
            self.flush()

    def _flush_once(self) -> None:
        self._will_flush = False
        with suppress(ConjureError):
            self.flush()

    def _keep_flushing(self) -> None:
        seen = -1
        while self._will_flush:
            due = self._view.seq
            time.sleep(FLUSH_S)
            if self._journal.count >= due and self._view.seq > due:
                continue  # others are writing for their own reasons
            with self._lock, suppress(ConjureError):
                self._will_flush, seen = seen != self._view.seq and not self.closed, self._view.seq
                self.flush()
                if not self._will_flush:
                    return  # a later command starts another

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
        with self._lock:
            if self.closed is None:
                self.closed, self.loop.accepts_work = reason, False
                while self._jobs:
                    self.loop.cancel(self._jobs.popitem()[1])
                for future in self._waiting.values():
                    future.set_exception(reason)
                for waiter in (self._settling, self._changing):
                    if waiter:
                        waiter.set_exception(reason)
                self._waiting.clear()
            return self.closed

    def shutdown(self, before_closing: Callable[[State], None] = lambda d: None) -> None:
        if self.on_loop():
            raise ConjureError(
                "shutdown() cannot be called from an async behaviour. Call it from outside the runtime."
            )
        with self._shut:
            with self._lock:
                with suppress(ConjureError):
                    self._halt()
                with suppress(ConjureError):
                    self._recorder.ready(None)
                    self.flush()
                self._close(SessionClosed("The runtime was shut down. Runtime.resume continues its session."))
            if not self.setup.shared:
                self.threads.close()
            self.loop.close(self.executor.aclose, self._syncer.close)  # a sync in flight reports to the loop
            try:
                before_closing(self._view)
            finally:
                self._journal.close()
                self.setup.close()
        for subscription in self._subscriptions:
            subscription.finish(2.0)

    def _halt(self) -> None:
        self.stop_work()
        self.submit(cmd.Halt())
        is_resumed_often = self._view.pruned or self.setup.shared
        if is_resumed_often and self._view.seq - self._view.pruned >= PRUNE_AT_SHUTDOWN:
            self._publish(self._recorder.prune(self.clock()))  # so that a resume has nothing to fold
