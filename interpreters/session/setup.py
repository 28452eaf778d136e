"""What a session runs with besides its log: config, secrets, folders and the user's Python."""

import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attrs import Factory, define

from conjure.effects.programs.running import Program
from conjure.interpreters.config.masking import Secrets
from conjure.interpreters.config.model import Config
from conjure.interpreters.session.scripted import BehaviorRegistry, EngineFactory
from conjure.interpreters.store.locations import database_at
from conjure.interpreters.store.protocol import Store
from conjure.kernel.ids import USER
from conjure.kernel.state import Agent
from conjure.support.errors import ConfigError
from conjure.support.values import repair

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from conjure.interpreters.config.importer import SessionImporter
    from conjure.interpreters.session.shared import Shared

COPIES = "workspaces/copies"  # below the session's folder
Functions = Mapping[str, Sequence[Callable[..., Any]]]


@define
class Setup:
    name: str
    session_dir: Path | None = None
    config: Config | None = None
    env: Mapping[str, str] = Factory(dict)
    engine_factory: EngineFactory | None = None
    functions: Functions = Factory(dict)
    durable_functions: set[Callable[..., Any]] = Factory(set)  # whose files agents may not change
    deps: Any = None
    app_loop: "AbstractEventLoop | None" = None  # under `conjure.aio`, where async tools run
    dry_run: bool = False
    root_folder: Path | None = None  # the root's sandbox_dir, if it has one
    has_workspace: bool = False  # a fork or a trial has its own, whatever sandbox_dir says
    copied_from: Path | None = None  # the user's folder, if its own is a copy of that
    on_ray: bool = False
    shared: "Shared | None" = None  # if it is one of a service's sessions
    owned: Store | None = None  # its store, if whoever opens it has taken that already
    secrets: Secrets = Factory(Secrets)
    programs: dict[str, Program] = Factory(dict)  # the user's own, by their names in the log
    own_secrets: dict[str, frozenset[str]] = Factory(dict)  # by tool call: those that its model wrote in it
    _importer: "SessionImporter | None" = None
    _temporary: Path | None = None

    def __attrs_post_init__(self) -> None:
        given: object = self.engine_factory
        uncalled = isinstance(getattr(given, "__self__", None), BehaviorRegistry)
        if uncalled or not (given is None or callable(given)):
            raise ConfigError("engine_factory takes a factory, as in: engine_factory=behaviors.factory()")

    def clean(self, text: str) -> str:
        """Applied to all text that enters the session, before any decision or model sees it."""
        return self.secrets.mask(repair(text)) if self.secrets.masked else repair(text)

    @property
    def importer(self) -> "SessionImporter":
        from conjure.interpreters.config.importer import SessionImporter

        self._importer = self._importer or SessionImporter.of(self.config or Config())
        return self._importer

    @property
    def scratch(self) -> Path:
        if self.session_dir:
            return self.session_dir
        self._temporary = self._temporary or Path(tempfile.mkdtemp(prefix="conjure-")).resolve()
        return self._temporary

    @property
    def store_dir(self) -> Path | None:
        return (
            self.session_dir.parents[1]
            if self.session_dir and self.session_dir.parent.name == "sessions"
            else self.session_dir
        )

    @property
    def records_dir(self) -> Path | None:
        """Where roles' notes and certificates are. In a service, one session may not read another's notes."""
        if self.shared:
            return self.session_dir
        is_in_database = self.config and self.store_dir and database_at(self.store_dir)
        return self.config.store_dir if self.config and is_in_database else self.store_dir

    @property
    def workspace(self) -> Path:
        return self.root_folder or self.scratch / "workspaces" / "root"

    @property
    def original(self) -> Path:
        """The user's own folder, of which a fork's workspace and every isolated agent's are copies."""
        return self.copied_from or self.workspace

    def original_of(self, copy: str) -> Path | None:
        """None if that folder is the user's own."""
        return None if self.top_of(copy) == self.original else self.original

    def workspace_of(self, agent: Agent) -> Path:
        """The part below the root's folder is not resolved: the tools refuse one that passes a symlink."""
        return self.top_of(agent.authority.copy) / agent.authority.workspace

    def top_of(self, copy: str) -> Path:
        """The user's folder, or where an isolated agent's copy of it is."""
        return self.workspace if copy == USER else self.scratch / COPIES / copy.replace("/", "-")

    def close(self) -> None:
        if self._importer:
            self._importer.close()
        if self._temporary:
            shutil.rmtree(self._temporary, ignore_errors=True)
