"""What one session protects beyond the list: its store, its config, and the code that it runs."""

import inspect
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from attrs import frozen

from conjure.interpreters.config.code import code_paths, module_paths
from conjure.interpreters.config.logins import logins_file
from conjure.interpreters.config.model import Config
from conjure.interpreters.config.secrets import expand_for_server, load_env, private_files_of, user_env_file
from conjure.interpreters.config.skills import Library
from conjure.interpreters.store.locations import database_at
from conjure.interpreters.tools.protection.names import PRIVATE, STORE, Rule
from conjure.interpreters.tools.protection.rules import Rules
from conjure.support.errors import ConfigError

PROGRAMS = ("bwrap", "git", "bash", "node", "codex", "claude", "toolbase")  # conjure finds these on PATH
SCRIPT_ENDINGS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar")


@frozen
class Protection:
    config: Config | None = None
    store: Path | None = None
    functions: tuple[Callable[..., Any], ...] = ()  # tools that were given from Python

    @classmethod
    def of(
        cls, config: Config | None, store: Path | None, functions: Iterable[Callable[..., Any]] = ()
    ) -> "Protection":
        # Without a store of our own, the config's may still hold other sessions.
        return cls(config, store or (config.store_dir if config else None), tuple(functions))

    def rules(self, top: Path) -> Rules:
        return Rules(top, self._paths, self.config.sandbox.unprotect if self.config else ())

    def private_folders(self) -> list[Path]:
        """What a command must not see around its workspace, should the system's folders hold it."""
        project = [self.config.folder] if self.config and self.config.path else []
        return [*_real_folders((Path.home(), *project)), *self.hidden_folders()]

    def hidden_folders(self) -> list[Path]:
        """The stores, and the user's own settings."""
        return _real_folders(
            path for path, rule in self._paths.items() if Rule.HIDDEN in rule and path.name != ".env"
        )

    @cached_property
    def skills(self) -> Library:
        return Library(self.config or Config())

    @cached_property
    def _paths(self) -> dict[Path, Rule]:
        """Found once, which is before any agent can have changed a file."""
        config = self.config or Config()
        obeyed = [*_read_by(config), *_started_by(config), *_running_python(), *_files_of(self.functions)]
        obeyed += self.skills.places
        private = [user_env_file().parent, user_env_file(), Path.cwd() / ".env", config.folder / ".env"]
        private += [logins_file(), *_keys_of_servers(config)]
        stores = [self.store, self.config.store_dir if self.config else None]
        stores += [self.store.parent] if self.store and database_at(self.store) else []  # other processes'
        paths: dict[Path, Rule] = {}
        for rule, group in ((Rule.OBEYED, obeyed), (PRIVATE, private), (STORE, stores)):
            for path in filter(None, group):
                # Also with its folder's links followed, since a workspace is known by its real path.
                for spelling in (path.absolute(), Path(os.path.realpath(path.parent), path.name)):
                    paths[spelling] = rule
        return paths


def _real_folders(paths: Iterable[Path]) -> list[Path]:
    return [Path(os.path.realpath(path)) for path in paths if os.path.isdir(path)]


def _read_by(config: Config) -> Iterator[Path]:
    yield from code_paths(config)
    yield config.folder / "personas"
    if config.path:
        yield config.path
    if config.mcp_config:
        yield config.folder / os.path.expanduser(config.mcp_config)


def _keys_of_servers(config: Config) -> Iterator[Path]:
    env = load_env() if config.mcp_servers else {}
    for server in config.mcp_servers.values():
        yield from private_files_of(server, config, env)


def _started_by(config: Config) -> Iterator[Path]:
    """Programs that run outside the sandbox, and the files that their arguments name."""
    commands = [(config.folder, [name]) for name in PROGRAMS]
    for options in config.engines.values():
        if isinstance(command := options.get("command"), str):
            commands.append((config.folder, [command]))
    env = load_env() if config.mcp_servers else {}
    for server in config.mcp_servers.values():
        with suppress(ConfigError):  # with a variable missing, it cannot start
            if server.command:
                folder = config.resolve(expand_for_server(server.cwd or ".", config, env))
                words = (server.command, *server.args)
                commands.append((folder, [expand_for_server(word, config, env) for word in words]))
    for folder, (program, *args) in commands:
        places = [""] if "/" in program else os.get_exec_path()
        for path in (folder / place / os.path.expanduser(program) for place in places):
            yield path
            yield from _installation(path) if program not in PROGRAMS else ()
        yield from _named_in(args, folder)


def _named_in(args: Sequence[str], folder: Path) -> Iterator[Path]:
    for before, word in zip(("", *args), args, strict=False):
        path = folder / (word.partition("=")[2] if word.startswith("-") else word)
        if before == "-m":
            yield from _python_module(folder, word)
            yield from _python_module(folder, f"{word}.__main__")
        elif os.path.isfile(path) or (word.endswith(SCRIPT_ENDINGS) and not word.startswith("-")):
            yield from (path, *_installation(path))
            yield from _python_module(path.parent, path.stem) if path.suffix == ".py" else ()


def _python_module(folder: Path, name: str) -> frozenset[Path]:
    return code_paths(Config(folder=folder, python_tools={"server": (name,)}))


def _installation(program: Path) -> Iterator[Path]:
    """The virtualenv or the packages that a program takes its code from."""
    if os.path.exists(program):
        if os.path.exists(program.parent.parent / "pyvenv.cfg"):
            yield program.parent.parent
        yield from (up for up in Path(os.path.realpath(program)).parents if up.name == "node_modules")


def _running_python() -> Iterator[Path]:
    yield from map(Path, (sys.prefix, sys.base_prefix, *sys.modules["conjure"].__path__))
    # For an environment that was made in the workspace's own folder, which is never protected whole.
    yield from (Path(sysconfig.get_path(part)) for part in ("purelib", "platlib", "scripts"))
    yield Path(sys.prefix, "pyvenv.cfg")


def _files_of(functions: Sequence[Callable[..., Any]]) -> Iterator[Path]:
    for function in functions:
        with suppress(TypeError, ValueError):  # not every callable has a file
            yield Path(inspect.getfile(inspect.unwrap(function)))
    for name in {getattr(inspect.unwrap(function), "__module__", "") for function in functions}:
        yield from module_paths(name)
