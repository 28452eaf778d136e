"""The user's machine, as one session's commands may see it. What is slow to find is found once."""

import os
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from pathlib import Path

from attrs import evolve

from conjure.interpreters.config.model import Config
from conjure.interpreters.config.secrets import expand
from conjure.interpreters.tools.base import ToolError, inherited_env
from conjure.interpreters.tools.environments import USUAL_NAMES, is_python_environment, outermost
from conjure.interpreters.tools.protection.disk import is_real_folder
from conjure.interpreters.tools.protection.names import STORE, Rule, rule_by_name
from conjure.interpreters.tools.protection.rules import Rules
from conjure.interpreters.tools.protection.scan import listed_in
from conjure.interpreters.tools.protection.survey import survey
from conjure.interpreters.tools.sandbox import repository, toolchains
from conjure.interpreters.tools.sandbox.toolchains import Toolchains
from conjure.interpreters.tools.workspace import Workspace
from conjure.support.errors import ConfigError

MAX_VIRTUALENVS = 50
_HOOKS = ("activate", "activate.*", "pre*activate", "post*activate")


class ShellSetup:
    def __init__(self, env: Mapping[str, str], config: Config) -> None:
        self.env, self.config = {**inherited_env(env), **env}, config
        self._toolchains: dict[Path, Toolchains] = {}
        self._git_settings: dict[Path, repository.GitSettings] = {}

    @cached_property
    def variables(self) -> dict[str, str]:
        """`sandbox.env`, filled in."""
        try:
            filled = {name: expand(text, self.env) for name, text in self.config.sandbox.env.items()}
        except ConfigError as error:
            raise ToolError(f"No command can run, because of sandbox.env: {error}") from None
        if broken := [name for name, text in filled.items() if "\0" in text]:
            raise ToolError(f"No command can run, because sandbox.env.{broken[0]} holds a NUL character.")
        return filled

    @property
    def search_path(self) -> str:
        return self.variables.get("PATH", self.env["PATH"])

    def git_settings(self, top: Path) -> repository.GitSettings:
        if top not in self._git_settings:
            self._git_settings[top] = repository.users_settings(top, self.env)
        return self._git_settings[top]

    def toolchains(self, workspace: Workspace, venvs: Sequence[Path], above: Sequence[Path]) -> Toolchains:
        """With the Pythons of the `venvs`, and the environments in the folders `above` the workspace."""
        top = workspace.in_original(workspace.rules.top)
        if top not in self._toolchains:
            barred = (top, *workspace.protection.hidden_folders())
            env = self.env | self.variables
            self._toolchains[top] = toolchains.find(env, barred, self._readable())
        known = self._toolchains[top]
        found = evolve(known, shown=copy(known.shown), blank=copy(known.blank), links=copy(known.links))
        for folder in above:
            found.add(folder / "node_modules")
            for venv in filter(is_python_environment, (folder / name for name in USUAL_NAMES)):
                found.add_prefix(venv)
        for venv in venvs[:MAX_VIRTUALENVS]:
            found.add_base_of(venv)
        return found

    def hidden(self, found: Toolchains, private: Sequence[Path]) -> Iterator[tuple[Path, Rule]]:
        """Credentials in what is shown: throughout `sandbox.read`, and at the top of the rest."""
        readable = {Path(os.path.realpath(path)) for path in self._readable()} & found.shown
        for folder in filter(is_real_folder, found.shown):
            if folder in readable:
                yield from _hidden_in(folder, [path for path in private if folder in path.parents])
            else:
                rules = [(path, rule_by_name(str(path))) for path in listed_in(folder)]
                if is_python_environment(folder.parent):  # people put their keys in its activation scripts
                    rules += [(path, Rule.HIDDEN) for hook in _HOOKS for path in folder.glob(hook)]
                yield from (
                    (path, rule) for path, rule in rules if Rule.HIDDEN in rule and not path.is_symlink()
                )

    def _readable(self) -> list[Path]:
        """No link is followed yet: one in the workspace could be an agent's."""
        folder = Path(os.path.realpath(self.config.folder))
        return [folder / os.path.expanduser(path) for path in self.config.sandbox.read]


def hidden_among(present: Mapping[Path, Rule], folder: Path) -> dict[Path, Rule]:
    inside = (path for path, rule in present.items() if Rule.HIDDEN in rule and folder in path.parents)
    return {path: present[path] for path in outermost(inside)}


def _hidden_in(folder: Path, unseen: Sequence[Path]) -> Iterator[tuple[Path, Rule]]:
    found = survey(Rules(folder, dict.fromkeys(unseen, STORE)))
    if found.gap:
        raise ToolError(
            f"No command can run: {folder.name}, of sandbox.read, cannot be checked for credentials, because "
            f"{found.gap}. The user can name a smaller folder."
        )
    yield from hidden_among(found.present, folder).items()
