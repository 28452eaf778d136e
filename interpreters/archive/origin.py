"""What this machine knows about a session that must not leave with it."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from attrs import frozen

from conjure.interpreters.archive import workspaces
from conjure.interpreters.archive.scrub import Scrubber, local_scrubber
from conjure.interpreters.config.load import load_config, thaw
from conjure.interpreters.config.model import Config
from conjure.interpreters.config.secrets import load_env, read_env_file, secret_values
from conjure.interpreters.store.folders import read_manifest
from conjure.interpreters.store.places import known_places, original_of
from conjure.interpreters.tools.protection.policy import Protection
from conjure.interpreters.tools.protection.rules import Rules
from conjure.interpreters.tools.protection.survey import survey
from conjure.support.errors import ConfigError


@frozen
class Origin:
    """`project` holds the config. `workspace` is the root's folder, if that is outside the session."""

    folder: Path
    manifest: dict[str, Any]
    project: Path | None = None
    workspace: Path | None = None

    @classmethod
    def of(cls, folder: Path) -> "Origin":
        folder = folder.resolve()
        manifest = read_manifest(folder)
        if "archive" in manifest:  # someone else wrote it, so it gets no say in what is read here
            return cls(folder, manifest)
        places = known_places(folder, manifest)
        project = places.project or next(
            (above.parent for above in folder.parents if above.name == ".conjure"), None
        )
        return cls(folder, manifest, project, places.workspace)

    @property
    def shares_workspace(self) -> bool:
        """Whether the agents worked in a folder that is far more than theirs, such as the whole project."""
        return self.workspace is not None and self._is_shared(self.workspace)

    @property
    def is_fork_of_shared(self) -> bool:
        """Its own folder is then a copy of such a one. If that cannot be found, it may have been."""
        if not self.manifest.get("original"):
            return False
        return (original := original_of(self.folder, self.manifest)) is None or self._is_shared(original)

    def _is_shared(self, workspace: Path) -> bool:
        others = (self.folder, self.project or self.folder, Path.home().resolve())
        return any(path.is_relative_to(workspace) for path in others)

    @property
    def may_share_workspace(self) -> bool:
        """Also if the workspace cannot be found, since the record of its files is still here."""
        is_lost = self.workspace is None and "workspace" in self.manifest
        return self.shares_workspace or self.is_fork_of_shared or is_lost

    def rules(self, top: Path) -> Rules:
        """Without the config: `sandbox.unprotect` trusts the agents, and an export is for someone else."""
        if "archive" in self.manifest:  # a survey would go wherever a `.git` in it points
            return Rules(top)
        return survey(Protection().rules(top)).rules

    def scrubber(self, more: Iterable[str] = ()) -> Scrubber:
        env = load_env()
        secrets = {*more, *(secret for config in self._configs() for secret in secret_values(config, env))}
        for folder in filter(None, (self.folder / "workspaces", self.workspace)):
            for path in filter(
                workspaces.may_hold_variables, islice(workspaces.walk(folder), workspaces.MAX_FILES)
            ):
                with suppress(ConfigError):
                    secrets.update(secret_values(Config(), read_env_file(path)))
        places = {self.workspace: "workspace", self.project: "project", self.folder: "session"}
        return local_scrubber(secrets, {path: word for path, word in places.items() if path})

    def _configs(self) -> list[Config]:
        """The config as it was and as it is: either may name a secret."""
        configs = [Config(folder=self.project) if self.project else Config()]
        if self.project and "config" in self.manifest:
            with suppress(ConfigError):
                configs.append(frozen_config := thaw(self.manifest["config"], self.project))
                if frozen_config.path:
                    configs.append(load_config(frozen_config.path))
        return configs
