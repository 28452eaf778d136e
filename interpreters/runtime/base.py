"""What the blocking and async runtimes share: how one is opened, and everything that only reads."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from attrs import evolve

from conjure.effects.outcomes import private
from conjure.interpreters.runtime import opening, resuming
from conjure.interpreters.runtime.opening import ConfigSource, PathLike
from conjure.interpreters.session import blocking_calls
from conjure.interpreters.session.host import Core
from conjure.interpreters.session.scripted import EngineFactory
from conjure.interpreters.session.setup import Functions, Setup
from conjure.interpreters.session.subscriptions import Delta, Subscription
from conjure.interpreters.store import folders
from conjure.interpreters.store.disk import Disk, Folder
from conjure.interpreters.store.places import known_places
from conjure.interpreters.store.reader import JournalReader
from conjure.kernel import commands as cmd
from conjure.kernel.draft import Draft
from conjure.kernel.errors import ConfigError, RefusedError, SessionClosed
from conjure.kernel.events import Event
from conjure.kernel.ids import ROOT, USER
from conjure.kernel.models import NANO
from conjure.kernel.rules import authority
from conjure.kernel.spec import AgentSpec, Limits
from conjure.kernel.state import Envelope, State
from conjure.kernel.status import SessionStatus, session_status


class Session:
    notice: str | None = None  # set when an unfinished write at the end of the log was left out
    _core: Core | None = None
    _replayed: State
    _setup: Setup
    _disk: Disk

    def __init__(
        self,
        *,
        engine_factory: EngineFactory | None = None,
        store_dir: PathLike | None = None,
        session_id: str | None = None,
        limits: Limits = Limits(),  # noqa: B008 (it is frozen)
        durability: str = "fsync",
    ) -> None:
        """With no `store_dir` the log is kept in memory."""
        setup = Setup(session_id or folders.fresh_name(), engine_factory=engine_factory)
        self._attach(opening.begin(setup, store_dir, limits, durability, False))

    def _attach(self, core: Core) -> None:
        self._core, self._setup, self._disk = core, core.setup, core.journal.disk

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
    ) -> Self:
        """Model-backed, with the config's root at "root". `toolkits` maps names to `@tool` functions.

        The log goes to the config's `store_dir`. A mapping that names none keeps it in memory.
        """
        config = opening.loaded(path_or_mapping, toolkits or ())
        setup = Setup(
            session_id or folders.fresh_name(),
            engine_factory=engine_factory,
            functions=toolkits or {},
            dry_run=dry_run,
        )
        opening.use_config(setup, config)
        assert setup.config is not None
        root = setup.config.root
        if root and not setup.config.llms and root.engine in (None, "auto", "api") and engine_factory is None:
            from conjure.interpreters.config.detect import NO_MODEL
            from conjure.interpreters.engines.catalog import named_engines

            if not named_engines(setup.config):
                raise ConfigError(NO_MODEL)
        if store_dir is None and (
            config is path_or_mapping or config.path or ("runtime", "store_dir") in config.lines
        ):
            store_dir = config.store_dir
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
                blocking_calls.run_blocking(rt._root(root))
        except RefusedError as refusal:
            rt.core.shutdown()
            raise config.error(("root",), str(refusal)) from None
        return rt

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
    ) -> Self:
        """Continues a session under `config`, or else under its own config's file as that is today.

        If the file now allows more, `confirm` gets the list and decides. `first` is done before work starts.
        """
        folder = Path(session_dir).expanduser().resolve()
        setup = Setup(folder.name, folder, engine_factory=engine_factory, functions=toolkits or {})
        rt = cls.__new__(cls)
        asked = resuming.Resumption(
            config=config,
            model=model,
            limits=limits,
            durability=durability,
            auto_approve=auto_approve,
            confirm=confirm,
            first=first,
        )
        core, rt.notice = resuming.reopen(setup, asked)
        rt._attach(core)
        rt._warn()
        return rt

    @classmethod
    def replay(cls, session_dir: PathLike, *, until: int | None = None) -> Self:
        """A read-only runtime at the state after event number `until`, or after all."""
        folder = Path(session_dir).expanduser().resolve()
        rt = cls.__new__(cls)
        rt._setup, rt._disk = Setup(folder.name, folder), Folder(folder)
        reader = JournalReader(rt._disk)
        rt._replayed, rt.notice = reader.fold(until=until).freeze(), reader.notice
        rt._setup.root_folder = known_places(folder, folders.read_manifest(folder)).workspace
        rt._warn()
        return rt

    def _warn(self) -> None:
        if self.notice:
            logging.getLogger("conjure").warning(self.notice)

    def _root(self, spec: AgentSpec) -> blocking_calls.Flow[str]:
        core = self.core
        if (
            isinstance(folder := getattr(spec, "sandbox_dir", None), str | os.PathLike)
            and ROOT not in self.state.agents
        ):
            opening.use_workspace(core.setup, folder)
            spec = evolve(spec, sandbox_dir=None)
        return blocking_calls.do(core, cmd.Spawn(USER, spec), "address")

    @property
    def core(self) -> Core:
        """For conjure's own front ends. It is not part of the stable API."""
        if self._core is None:
            raise SessionClosed("This is a replay, which only reads. Runtime.resume continues a session.")
        return self._core

    @property
    def state(self) -> State:
        """The kernel's value. It never changes once taken, and compares with `==`."""
        if self._core is None:
            return self._replayed
        with self._core.lock:
            return self._core.d.freeze()

    @property
    def session_id(self) -> str:
        return self._setup.name

    @property
    def session_dir(self) -> Path | None:
        return self._setup.session_dir

    @property
    def workspace(self) -> Path:
        """The root's folder."""
        return self._setup.workspace

    def status(self) -> tuple[SessionStatus, str | None]:
        """`running`, `done`, `failed`, `paused` or `waiting`, with the reason."""
        if self._core is None:
            return session_status(self._replayed)
        with self._core.lock:
            return session_status(self._core.d)

    def total_cost(self, address: str = ROOT) -> float:
        """US dollars charged to an agent and its subtree, estimates included."""
        d = Draft(self.state)
        account = d.accounts.get(address if address == ROOT else _known(d, address))
        return account.total / NANO if account else 0.0

    def read_inbox(self, address: str) -> list[Envelope]:
        """Every message that an address has received. Reading consumes nothing."""
        d = Draft(self.state)
        return [private(d.messages[key]) for key in d.mailboxes[_known(d, address)].inbox]

    def events(self) -> list[Event]:
        """The log so far. An event's `seq` is its index."""
        count = self._core.d.seq if self._core else self._replayed.seq
        return [event for event, _ in zip(JournalReader(self._disk).events(), range(count), strict=False)]

    def subscribe(
        self, callback: Callable[[Event | Delta], object], *, after: int | None = None
    ) -> Subscription:
        """Calls back with each new event and token delta, on a thread of its own. Call the result to stop.

        With `after`, it starts that many events into the log.
        """
        return self._subscribe(callback, after, None)

    def _subscribe(
        self,
        callback: Callable[[Event | Delta], object],
        after: int | None,
        on_end: Callable[[], None] | None,
    ) -> Subscription:
        core = self.core
        with core.lock:
            subscription = Subscription(callback, self._disk, core.d.seq if after is None else after, on_end)
            subscription.offer((), core.d.seq)
            core.subscriptions = [*(other for other in core.subscriptions if not other.closed), subscription]
            if core.closed:
                subscription.finish(0)
        return subscription


def _known(d: Draft, name: str) -> str:
    """The address that an id or a label stands for."""
    if (address := authority.resolve(d, USER, name)) not in d.mailboxes:
        raise RefusedError(authority.unreachable(d, USER, name), code="no_capability")
    return address
