"""Takes a service's sessions over and opens them. All of this blocks, so it runs on threads."""

import re
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from attrs import Factory, frozen

from conjure.effects.admission import admitted
from conjure.interpreters.config.model import Config
from conjure.interpreters.runtime import opening
from conjure.interpreters.runtime.asynchronous import Runtime
from conjure.interpreters.runtime.resuming import Resumption
from conjure.interpreters.session.output_types import OutputTypes
from conjure.interpreters.session.scripted import EngineFactory
from conjure.interpreters.session.setup import Functions, Setup
from conjure.interpreters.session.shared import Shared
from conjure.interpreters.store import files, folders, locations
from conjure.interpreters.store.protocol import Store
from conjure.interpreters.store.reader import JournalReader
from conjure.interpreters.trees import lasting
from conjure.interpreters.trees.plain_copies import remove
from conjure.kernel.spec import Limits
from conjure.support.errors import ConfigError, ConjureError, JournalError

OWN_WORKSPACE = (
    "in a service each session has a workspace of its own, so that none sees another's files. "
    "Remove sandbox_dir, and put files there with `async with rt.files() as folder`."
)


def no_session(name: str) -> ConjureError:
    return ConfigError(f"There is no session {name}. It may have been deleted.", code="no_session")


def check_service_name(name: str) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]{0,99}", name)):
        raise ConfigError(f"{name!r:.120} cannot name a service. Use letters, digits, dots and dashes.")


def check_config(config: Config) -> None:
    for key, section in (("root", config.root), ("org", config.org), ("workflow", config.workflow)):
        folder = section.sandbox_dir if section else None
        if folder and (key != "workflow" or folder != "." or (key, "sandbox_dir") in config.lines):
            raise config.error((key, "sandbox_dir"), OWN_WORKSPACE)
    if config.runtime.executor == "ray":
        raise config.error(("runtime", "executor"), "a service does its work itself. Add replicas instead.")


@frozen(kw_only=True)
class Options:
    """What each session is opened with."""

    engine_factory: EngineFactory | None = None
    toolkits: Functions = Factory(dict)
    deps: Any = None
    limits: Limits | None = None
    auto_approve: bool = False


class Opener:
    def __init__(self, root: Path, shared: Shared, options: Options, output: Any) -> None:
        """It checks all that it can now, so that a mistake stops the service from starting."""
        self.root, self.shared, self._options, self._output = root, shared, options, output
        config, self.database = shared.config, locations.database_at(root)
        self.limits = options.limits or (config.runtime.limits if config else Limits())
        with closing(Setup("", engine_factory=options.engine_factory, functions=options.toolkits)) as trial:
            if config:
                opening.use_config(trial, config)
                opening.check_has_model(trial)
                shared.recorded_config = opening.recorded_config(config, dry_run=False)
            settings = opening.settings_of(trial, self.limits, options.auto_approve)
            shared.settings = admitted(settings, Limits(), trial.clean)
        if output:
            OutputTypes(shared.output_classes).described(output)
        if self.database:
            self.database.make_tables()
        else:
            folders.prepare(root)

    def setup_of(self, name: str) -> Setup:
        options = self._options
        setup = Setup(name, self.root / "sessions" / name, self.shared.config, shared=self.shared)
        setup.engine_factory, setup.functions, setup.deps = (
            options.engine_factory,
            options.toolkits,
            options.deps,
        )
        setup.has_workspace, setup.app_loop = True, self.shared.loop
        opening.use_secrets(setup, Config())
        return setup

    def open(self, name: str, *, creates: bool) -> Runtime | None:
        """None if another process has it."""
        setup, options = self.setup_of(name), self._options
        if (taken := self._take(folder := setup.scratch, creates)) is None:
            return None
        setup.owned, has_begun = taken
        try:
            if has_begun:
                self.check_is_ours(setup.owned)
                asked = Resumption(
                    config=setup.config, limits=options.limits, auto_approve=options.auto_approve
                )
                return Runtime._reopen(setup, asked, self._output)
            folders.make_parts(folder)
            return Runtime._begin(
                setup,
                setup.config,
                self.root,
                self._output,
                limits=self.limits,
                auto_approve=options.auto_approve,
            )
        except BaseException as error:
            setup.owned.close()
            setup.close()
            if isinstance(error, JournalError) and error.code == "taken_over":  # this process was held up
                return None
            raise

    def clear_folder(self, folder: Path) -> None:
        """Of what was written there after this process had lost the session."""
        if not folders.existing(self.root, folder.name):
            remove(folder)
        elif self.database:
            lasting.distrust(folder)

    def check_is_ours(self, store: Store) -> None:
        manifest, ours = store.manifest(), self.shared.service
        if (theirs := manifest.get("service", ours)) != ours:
            raise ConfigError(f"{store.name} belongs to the service {theirs}, and this one is {ours}.")
        folders.check_dry_run(store.name, was=manifest.get("dry_run", False), wanted=False)

    def _take(self, folder: Path, creates: bool) -> tuple[Store, bool] | None:
        """Its store, and whether it has begun."""
        try:
            return self._take_row(folder, creates) if self.database else self._take_folder(folder, creates)
        except JournalError as error:
            if error.code == "locked":
                return None
            raise

    def _take_row(self, folder: Path, creates: bool) -> tuple[Store, bool]:
        store = locations.in_database(folder)
        assert store
        store.own(creates=creates)
        if not (creates or store.lease.head):  # its first owner died before it had begun
            store.erase()
            store.close()
            raise no_session(folder.name)
        return store, store.lease.head > 0

    def _take_folder(self, folder: Path, creates: bool) -> tuple[Store, bool]:
        if not (creates or folders.existing(self.root, folder.name)):
            (self.root / files.DUE / self.shared.service / folder.name).unlink(missing_ok=True)
            raise no_session(folder.name)
        folders.make_parts(folder)
        (store := files.FileStore(folder)).own()
        with suppress(JournalError):  # opening it will name the damage
            return store, next(JournalReader(store).raw_batches(), None) is not None
        return store, True
