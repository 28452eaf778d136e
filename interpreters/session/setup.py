"""What a session runs with besides its log: config, secrets, folders and the user's Python."""

import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attrs import Factory, define, evolve

from conjure.effects.programs.running import Program
from conjure.effects.tools.schemas import BUILT_IN
from conjure.effects.turns.prompts import PROMPTS
from conjure.interpreters.config.masking import Secrets
from conjure.interpreters.config.model import Config
from conjure.interpreters.session.scripted import BehaviorRegistry, EngineFactory
from conjure.kernel.errors import ConfigError
from conjure.kernel.spec import Limits, Settings
from conjure.kernel.values import repair

if TYPE_CHECKING:
    from conjure.interpreters.config.importer import SessionImporter

Functions = Mapping[str, Sequence[Callable[..., Any]]]


@define
class Setup:
    name: str
    session_dir: Path | None = None
    config: Config | None = None
    env: Mapping[str, str] = Factory(dict)
    engine_factory: EngineFactory | None = None
    functions: Functions = Factory(dict)
    dry_run: bool = False
    root_folder: Path | None = None  # the root's sandbox_dir, if it has one
    has_workspace: bool = False  # a fork has its own, whatever sandbox_dir says
    on_ray: bool = False
    secrets: Secrets = Factory(Secrets)
    programs: Mapping[str, Program] = Factory(dict)  # the user's own, by their names in the log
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
    def workspace(self) -> Path:
        return self.root_folder or self.scratch / "workspaces" / "root"

    def join_cluster(self) -> None:
        """Only for a session that will start work, and before anything is written."""
        if self.config and self.config.runtime.executor == "ray" and not self.dry_run:
            from conjure.interpreters.executors.ray.connect import connect

            connect(self.config)
            self.on_ray = True

    def behaviors(self) -> tuple[str, ...]:
        return tuple(sorted(getattr(self.engine_factory, "prefixes", ())))

    def settings(self, limits: Limits, auto_approve: bool) -> Settings:
        """A session without a config has no model, so it logs no prompts or tool schemas."""
        if self.config is None:
            return Settings(limits, auto_approve=auto_approve)
        from conjure.interpreters.runtime.settings import build_settings
        from conjure.interpreters.tools.toolbox import Toolbox

        settings = build_settings(self.config, self.env, dry_run=self.dry_run)
        return evolve(
            settings,
            limits=limits,
            behaviors=self.behaviors(),
            toolkits=(*settings.toolkits, *self.functions),
            auto_approve=auto_approve,
            shell_confined=self.config.runtime.unconfined_shell
            or Toolbox(None, self.env, store_dir=None).shell_confined(),
            prompts=PROMPTS,
            tools=BUILT_IN,
        )

    def close(self) -> None:
        if self._importer:
            self._importer.close()
        if self._temporary:
            shutil.rmtree(self._temporary, ignore_errors=True)
