"""What the blocking and async runtimes share: how one is opened, and everything that only reads."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from attrs import evolve

from conjure.effects.outcomes import private
from conjure.interpreters.config.model import Config
from conjure.interpreters.runtime import opening, resuming
from conjure.interpreters.runtime.opening import ConfigSource, PathLike
from conjure.interpreters.runtime.past import Past
from conjure.interpreters.session import blocking_calls
from conjure.interpreters.session.blocking_calls import Connection, Face, Flow, Until
from conjure.interpreters.session.host import SessionHost
from conjure.interpreters.session.scripted import EngineFactory
from conjure.interpreters.session.setup import Functions, Setup
from conjure.interpreters.session.subscriptions import Delta, Subscription
from conjure.interpreters.store import folders
from conjure.interpreters.store.locations import store_at
from conjure.interpreters.store.places import known_places
from conjure.interpreters.store.reader import JournalReader
from conjure.kernel import commands as cmd
from conjure.kernel.events import Event, Verdict
from conjure.kernel.ids import ROOT, USER
from conjure.kernel.models import NANO
from conjure.kernel.rules import addresses
from conjure.kernel.spec import AgentSpec, Limits
from conjure.kernel.state import Approval, Envelope, Question, State
from conjure.kernel.status import SessionStatus, approvals, open_questions, session_status, stopped_function
from conjure.support.errors import ConjureError, Paused, RefusedError, SessionClosed, WaitTimeout
from conjure.support.wording import say

if TYPE_CHECKING:
    from conjure.interpreters.runtime.durable.driver import DurableFunctions
    from conjure.interpreters.tools.previews import Preview, Previews


class BaseRuntime(Face):
    notice: str | None = None  # set when an unfinished write at the end of the log was left out
    _host: SessionHost | None = None
    _past: Past

    def __init__(
        self,
        *,
        engine_factory: EngineFactory | None = None,
        store_dir: PathLike | None = None,
        session_id: str | None = None,
        limits: Limits = Limits(),  # noqa: B008 (it is frozen)
        durability: str = "fsync",
        deps: Any = None,
    ) -> None:
        """With no `store_dir` the log is kept in memory."""
        setup = Setup(session_id or folders.fresh_name(), engine_factory=engine_factory, deps=deps)
        self._attach(opening.begin(setup, store_dir, limits, durability, False))

    def _attach(self, host: SessionHost) -> None:
        self._host, self._connection, self._setup, self._past = host, host, host.setup, Past(host.store)
        self.use_callers_loop()

    def use_callers_loop(self) -> None:
        """The async face has tools run where their pools and clients were made."""

    @cached_property
    def _functions(self) -> "DurableFunctions":
        from conjure.interpreters.runtime.durable.driver import DurableFunctions

        return DurableFunctions(self.host)

    @classmethod
    def from_config(
        cls,
        path_or_mapping: ConfigSource,
        *,
        engine_factory: EngineFactory | None = None,
        store_dir: PathLike | None = None,
        session_id: str | None = None,
        limits: Limits | None = None,
        durability: str | None = None,
        toolkits: Functions | None = None,
        auto_approve: bool = False,
        dry_run: bool = False,
        deps: Any = None,
        store: PathLike | None = None,
    ) -> Self:
        """Model-backed, with the config's root at "root". `toolkits` maps names to `@tool` functions.

        The log goes to `store`, or else to the config's `store_dir`. A mapping that names none keeps it in
        memory.
        """
        config = opening.loaded(path_or_mapping, toolkits or ())
        setup = Setup(
            session_id or folders.fresh_name(),
            engine_factory=engine_factory,
            functions=toolkits or {},
            deps=deps,
            dry_run=dry_run,
        )
        store = store or store_dir or opening.store_of(path_or_mapping, config)
        output = opening.root_class(path_or_mapping)
        return cls._begin(
            setup, config, store, output, limits=limits, durability=durability, auto_approve=auto_approve
        )

    @classmethod
    def _begin(
        cls,
        setup: Setup,
        config: Config | None,
        store_dir: PathLike | None,
        output: Any,
        *,
        limits: Limits | None = None,
        durability: str | None = None,
        auto_approve: bool = False,
    ) -> Self:
        if config:
            opening.use_config(setup, config)
            opening.check_has_model(setup)
        root, config = setup.config and setup.config.root, config or Config()
        rt = cls.__new__(cls)
        rt._attach(
            opening.begin(
                setup,
                store_dir,
                limits or config.runtime.limits,
                durability or config.runtime.durability,
                auto_approve,
            )
        )
        try:
            if root:
                blocking_calls.run_blocking(
                    rt._root(root if output is None else evolve(root, output_schema=output))
                )
        except RefusedError as refusal:
            rt.host.shutdown()
            raise config.error(("root",), str(refusal)) from None
        return rt

    @classmethod
    def open(
        cls,
        session_id: str,
        config: ConfigSource | None = None,
        *,
        store: PathLike | None = None,
        store_dir: PathLike | None = None,
        dry_run: bool = False,
        **options: Any,
    ) -> Self:
        """Resumes the session of this name, or makes it. It takes the keywords of `from_config`.

        With no config it uses the keys found, unless an `engine_factory` is all that its agents need.
        `store` is a folder, as `store_dir` is, or a `postgresql://` URL.
        """
        if config is None and (options.get("engine_factory") is None or options.get("toolkits")):
            config = {}
        named = Config() if config is None else opening.loaded(config, options.get("toolkits") or ())
        store = store or store_dir or named.store_dir
        if (folder := folders.existing(store, session_id)) is None:
            if config is None:
                return cls(store_dir=store, session_id=session_id, **options)
            return cls.from_config(config, store_dir=store, session_id=session_id, dry_run=dry_run, **options)
        folders.check_dry_run(
            session_id, was=folders.read_manifest(folder).get("dry_run", False), wanted=dry_run
        )
        return cls.resume(folder, config=config, **options)

    @classmethod
    def resume(
        cls,
        session_dir: PathLike,
        *,
        engine_factory: EngineFactory | None = None,
        config: ConfigSource | None = None,
        limits: Limits | None = None,
        durability: str | None = None,
        toolkits: Functions | None = None,
        auto_approve: bool = False,
        model: str | None = None,
        confirm: resuming.Confirm | None = None,
        first: Sequence[cmd.Command] = (),
        deps: Any = None,
    ) -> Self:
        """Continues a session under `config`, or else under its own config's file as that is today.

        If the file now allows more, `confirm` gets the list and decides. `first` is done before work starts.
        """
        folder = Path(session_dir).expanduser().resolve()
        setup = Setup(folder.name, folder, engine_factory=engine_factory, functions=toolkits or {}, deps=deps)
        asked = resuming.Resumption(
            config=config,
            model=model,
            limits=limits,
            durability=durability,
            auto_approve=auto_approve,
            confirm=confirm,
            first=first,
        )
        return cls._reopen(setup, asked, opening.root_class(config))

    @classmethod
    def _reopen(cls, setup: Setup, asked: resuming.Resumption, output: Any) -> Self:
        rt = cls.__new__(cls)
        rt._setup = setup
        rt.use_callers_loop()  # a tool that was under way starts again at once
        host, rt.notice = resuming.reopen(setup, asked)
        rt._attach(host)
        if output and not rt.live_state.agents[ROOT].ended:
            blocking_calls.run_blocking(rt._expect(ROOT, output))
        rt._warn()
        return rt

    @classmethod
    def replay(cls, session_dir: PathLike, *, until: int | None = None) -> Self:
        """A read-only runtime at the state after event number `until`, or after all."""
        folder = Path(session_dir).expanduser().resolve()
        rt = cls.__new__(cls)
        rt._setup, rt._past = Setup(folder.name, folder), Past(store_at(folder))
        rt.notice = rt._past.fix(until)
        rt._setup.root_folder = known_places(folder, folders.read_manifest(folder)).workspace
        rt._warn()
        return rt

    def _shut_down(self) -> None:
        if "_functions" in vars(self):
            self._functions.stop()
        self.host.shutdown()

    def _warn(self) -> None:
        if self.notice:
            logging.getLogger("conjure").warning(self.notice)

    def _root(self, spec: AgentSpec) -> Flow[str]:
        host = self.host
        if (
            isinstance(folder := getattr(spec, "sandbox_dir", None), str | os.PathLike)
            and ROOT not in self.live_state.agents
        ):
            opening.use_workspace(host.setup, folder)
            spec = evolve(spec, sandbox_dir=None)
        return blocking_calls.do(host, cmd.Spawn(USER, spec), "address")

    def _expect(self, address: str, output: Any) -> Flow[None]:
        """Gives an agent the schema of a class, unless it has that already."""
        schema, name = self.host.output_types.described(output)
        with self.host.reading() as d:
            agent = d.agents.get(addresses.resolve(d, USER, address))
        if agent is None or (agent.profile.output_schema, agent.profile.output_type) != (schema, name):
            yield from blocking_calls.do(
                self.host, cmd.Amend(address, output_schema=schema, output_type=name)
            )

    def _answering(self, question: Question | str, text: str) -> cmd.Command:
        key = question.id if isinstance(question, Question) else question
        if (asked := self.live_state.questions.get(key)) is None:
            raise RefusedError(say("no_question", given=key), code="no_question")
        return cmd.Send(USER, asked.asker, text, in_reply_to=key)

    def _approving(
        self, call: Approval | str, verdict: Verdict, reason: str, seen: "Preview | str | None"
    ) -> cmd.Command:
        key = call.call if isinstance(call, Approval) else call
        if seen and verdict != "deny":
            self.preview(key).check_is(seen)
        return cmd.Answer(key, verdict, reason)

    def approvals(self) -> list[Approval]:
        """The tool calls that wait for `approve`, oldest first."""
        return approvals(self.live_state)

    def preview(self, approval: Approval | str) -> "Preview":
        """What a waiting call will do: for a Write or an Edit, a diff against the file as it is now."""
        return self._previews.of(self.live_state, approval)

    @cached_property
    def _previews(self) -> "Previews":
        from conjure.interpreters.runtime.previewing import live_previews, stopped_previews

        if self._connection:
            return live_previews(self.host)
        assert self._setup.session_dir is not None
        return stopped_previews(self._setup.session_dir)

    def questions(self) -> list[Question]:
        """Those that wait for `answer`, oldest first."""
        return open_questions(self.live_state)

    @property
    def connection(self) -> Connection:
        """For conjure's own front ends, as is `host`. Neither is part of the stable API."""
        return self._connection or self.host

    @property
    def host(self) -> SessionHost:
        if self._host is None and self._connection:
            raise ConjureError(
                "On a Ray worker the runtime can spawn, send, ask and run combinators, but only the process "
                "that opened it can read, watch or stop it. Use peek_impl or list_inbox_impl.",
                code="remote",
            )
        if self._host is None:
            raise SessionClosed("This is a replay, which only reads. Runtime.resume continues a session.")
        return self._host

    @property
    def state(self) -> State:
        """All that has happened, as a value that never changes and compares with `==`.

        In a long session, the first use reads the whole log.
        """
        state = self.live_state
        return self._past.state(state.seq) if state.pruned else state

    @property
    def live_state(self) -> State:
        """The same for all that is live. In a long session it lacks old mail and agents, and is quick."""
        return (self.host.logged_state() if self._connection else None) or self._past.state()

    @property
    def workspace(self) -> Path:
        """The root's folder."""
        return self._setup.workspace

    def status(self) -> tuple[SessionStatus, str | None]:
        """`running`, `done`, `failed`, `paused` or `waiting`, with the reason."""
        if self._connection is None:
            return session_status(self.state)
        with self.host.reading() as d:
            return session_status(d)

    def total_cost(self, address: str = ROOT) -> float:
        """US dollars charged to an agent and its subtree, estimates included."""
        d = self.live_state if address == ROOT else self.state
        account = d.accounts.get(address if address == ROOT else _known(d, address))
        return account.total / NANO if account else 0.0

    def read_inbox(self, address: str) -> list[Envelope]:
        """Every message that an address has received. Reading consumes nothing."""
        d = self.state
        return [private(d.messages[key]) for key in d.mailboxes[_known(d, address)].inbox]

    def events(self) -> list[Event]:
        """The log so far. An event's `seq` is its index."""
        count = self.live_state.seq
        return list(islice(JournalReader(self._past.store).events(), count))

    def subscribe(
        self, callback: Callable[[Event | Delta], object], *, after: int | None = None
    ) -> Subscription:
        """Calls back with each new event and token delta, on a thread of its own. Call the result to stop.

        With `after`, it starts that many events into the log.
        """
        return self.host.subscribe(callback, after, None)

    def _reading(self) -> AbstractContextManager[State]:
        return self.host.reading()

    def _settled(self, timeout_s: float | None) -> Flow[SessionStatus]:
        status: SessionStatus = yield Until(self.host, self.host.settled(), timeout_s)
        yield Until(self.host)
        return status

    def _settle(self, timeout_s: float | None) -> Flow[SessionStatus]:
        try:
            return (yield from self._settled(timeout_s))
        except TimeoutError:
            with self._reading() as d:
                busy = ", ".join([key for key in d.work if not key.startswith("timer ")][:5])
            raise WaitTimeout(f"The tree was still at work after {timeout_s:g} s ({busy}).") from None

    def _quiet(self, timeout_s: float | None) -> Flow[bool]:
        yield from self._settle(timeout_s)
        with self._reading() as d:
            status, reason = session_status(d)
            if d.pauses or d.is_paused or status == "waiting" or (status == "paused" and stopped_function(d)):
                code = "question" if d.questions and not d.approvals else "approval"
                raise Paused(reason or "The tree is paused.", code=code if status == "waiting" else None)
        return True


def _known(d: State, name: str) -> str:
    """The address that an id or a label stands for."""
    if (address := addresses.resolve(d, USER, name)) not in d.mailboxes:
        raise addresses.unreachable(d, USER, name)
    return address
