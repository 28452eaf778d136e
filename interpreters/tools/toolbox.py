"""The runtime's one door to tools. The kernel has decided who may call what before a call gets here."""

import asyncio
import importlib.util
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from attrs import evolve

from conjure.effects.tools.catalog import TOOL_GROUPS
from conjure.interpreters.config.importer import SessionImporter
from conjure.interpreters.config.load import map_text
from conjure.interpreters.config.masking import Secrets
from conjure.interpreters.config.model import Config
from conjure.interpreters.system.installation import missing_extra
from conjure.interpreters.system.processes import guarded
from conjure.interpreters.tools import search
from conjure.interpreters.tools.base import (
    MAX_OUTPUT,
    CallContext,
    Listing,
    ToolError,
    Toolkit,
    ToolOutput,
    explain,
    inherited_env,
    placeholder_error,
)
from conjure.interpreters.tools.files import Files
from conjure.interpreters.tools.functions import FunctionToolkit
from conjure.interpreters.tools.mcp_client.routes import Routes
from conjure.interpreters.tools.mcp_client.servers import Server
from conjure.interpreters.tools.mcp_client.toolkit import McpToolkit
from conjure.interpreters.tools.protection.policy import Protection
from conjure.interpreters.tools.shell import Shell
from conjure.interpreters.tools.skills import load_skill
from conjure.interpreters.tools.workspace import Workspace
from conjure.kernel.ids import toolkit_of
from conjure.support.errors import ConfigError
from conjure.support.values import clip

__all__ = ["Listing", "CallContext", "ToolOutput", "Toolbox"]


class Toolbox:
    """Belongs to one event loop. Nothing starts until it is used."""

    def __init__(
        self,
        config: Config | None,
        env: Mapping[str, str],
        *,
        store_dir: Path | None,
        functions: Mapping[str, Sequence[Callable[..., Any]]] = {},
        importer: SessionImporter | None = None,
        secrets: Secrets | None = None,
        shared: Mapping[str, McpToolkit] = {},
    ) -> None:
        self._shared = shared  # servers that outlive this session
        self._config = config or Config()
        self._env, self._functions = env, functions
        self._secrets = secrets or Secrets()  # a login adds its tokens to them
        self.protection = Protection.of(config, store_dir, chain.from_iterable(functions.values()))
        self._shell = Shell(env, self._config)
        self._importer = importer or SessionImporter.of(self._config)
        self.files = Files()
        self._toolkits: dict[str, dict[Path | None, Toolkit | McpToolkit]] = {}  # toolbase: by workspace
        self._closing: set[asyncio.Task[None]] = set()
        self._closed = False

    def shell_confined(self) -> bool:
        return self._shell.bubblewrap() is not None

    def overview(self, folder: Path, top: Path) -> tuple[str, tuple[str, ...], bool] | None:
        """A workspace's name, its first entries and whether those are all. None if it is out of reach."""
        try:
            entries, complete = (
                search.overview(Workspace(folder, self.protection, top)) if folder.exists() else ((), True)
            )
        except (ToolError, OSError):
            return None
        return search.shown_name(folder.name), entries, complete

    async def list_toolkit(self, name: str, workspace: Path) -> Listing:
        try:
            return await self._toolkit(name, workspace).listing()
        except Exception as error:
            return Listing(error=_printable(explain(error)))

    async def run(self, name: str, args: Mapping[str, Any], ctx: CallContext) -> ToolOutput:
        try:
            if name == "Bash" or name not in TOOL_GROUPS["filesystem"]:
                args = exact_arguments(args, ctx)
            if name in TOOL_GROUPS["filesystem"]:
                output = await self._run_built_in(name, args, ctx)
            elif name == "WebFetch":
                from conjure.interpreters.tools.web_fetch import fetch  # its libraries are slow to import

                output = await fetch(args, ctx)
            elif name == "LoadSkill":
                output = await asyncio.to_thread(
                    lambda: load_skill(self.protection, args, is_confined=self.shell_confined())
                )
            else:
                kit = self._toolkit(toolkit_of(name), ctx.workspace)
                output = await (
                    kit.call(name, args, ctx) if isinstance(kit, McpToolkit) else kit.call(name, args)
                )
                output = with_data_once(output, ctx)
        except OSError as error:
            output = ToolOutput(f"{args.get('path', name)}: {error.strerror or explain(error)}.", True)
        except Exception as error:
            output = ToolOutput(explain(error), True)
        return bounded(output, ctx)

    async def release(self, toolkit: str) -> None:
        """Stops the toolkit's servers. A later use starts them again."""
        tasks = [asyncio.create_task(kit.aclose()) for kit in self._toolkits.pop(toolkit, {}).values()]
        for task in tasks:
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)
        if tasks:
            await asyncio.wait(tasks)  # if we are cancelled they go on, and `aclose` waits for them

    async def aclose(self) -> None:
        self._closed = True
        await asyncio.gather(*map(self.release, list(self._toolkits)), *self._closing)

    async def _run_built_in(self, name: str, args: Mapping[str, Any], ctx: CallContext) -> ToolOutput:
        workspace = await asyncio.to_thread(Workspace, ctx.workspace, self.protection, ctx.top, ctx.original)
        if name == "Bash":
            return await self._shell.run(
                workspace, args, ctx.network, ctx.connect, ctx.domains, ctx.write_note, ctx.has_skills
            )
        try:
            if name == "Grep":
                return await search.grep(workspace, args, ctx)
            if name == "Glob":
                return await asyncio.to_thread(search.glob, workspace, args, ctx)
            work = {"Read": self.files.read, "Write": self.files.write, "Edit": self.files.edit}[name]
            return await asyncio.to_thread(work, workspace, args, ctx)
        except FileNotFoundError:
            raise await asyncio.to_thread(search.not_found, workspace, args.get("path", ".")) from None

    def _toolkit(self, name: str, workspace: Path) -> Toolkit | McpToolkit:
        if self._closed:
            raise ToolError("The session is closing.")
        config = self._config
        is_python = name in self._functions or name in config.python_tools
        if name in self._shared and not is_python:
            return self._shared[name]
        key = None if is_python or name in config.mcp_servers else workspace
        running = self._toolkits.setdefault(name, {})
        if key not in running:
            if is_python:
                functions, paths = self._functions.get(name, ()), config.python_tools.get(name, ())
                running[key] = FunctionToolkit(name, functions, paths, self._importer)
            elif server := config.mcp_servers.get(name):
                running[key] = McpToolkit(name, Server(name, server, config, self._env, self._secrets))
            else:
                running[key] = McpToolkit(name, self._toolbase(name, workspace))
        return running[key]

    def toolbase_problem(self, name: str) -> str | None:
        """Why toolbase could not serve this toolkit. It does not start the toolkit."""
        try:
            argv, env = self._toolbase_host(name, "")
            asked = subprocess.run(
                guarded(argv), env=env, cwd=self._config.folder, input=b"", capture_output=True, timeout=120
            )
        except ConfigError as error:
            return str(error)
        except subprocess.TimeoutExpired:
            return f"toolbase did not say in two minutes whether it has {name}."
        return asked.stderr.decode(errors="replace").strip()[-1000:] if asked.returncode else None

    def _toolbase(self, name: str, workspace: Path) -> Routes:
        argv, env = self._toolbase_host(name, str(Workspace(workspace, self.protection).root))
        return Routes.to_program(argv, env, self._config.folder)

    def _toolbase_host(self, name: str, root: str) -> tuple[list[str], dict[str, str]]:
        toolbase = self._config.toolbase
        if toolbase is None or name not in map(toolkit_of, toolbase.authority):
            raise ConfigError(
                f"No toolkit is named {name}. Add it to mcp_servers, python_tools or toolbase.authority."
            )
        env = inherited_env(self._env) | {k: v for k, v in self._env.items() if k.startswith("TOOLBASE_")}
        host = Path(__file__).with_name("toolbase_host.py")
        return [_toolbase_python(env["PATH"]), "-P", str(host), name, root, toolbase.loadout or ""], env


def _toolbase_python(search_path: str) -> str:
    """Ours if it has toolbase, which needs 3.12; else that of a separate install, such as pipx makes."""
    if importlib.util.find_spec("toolbase"):
        return sys.executable
    command = shutil.which("toolbase", path=search_path)
    if command and (python := Path(command).resolve().with_name("python")).exists():
        return str(python)
    raise missing_extra("toolbase", "A toolbase toolkit (Python 3.12 or later)")


def exact_arguments(args: Mapping[str, Any], ctx: CallContext) -> Mapping[str, Any]:
    """As the model wrote them. A command or a toolkit would take a placeholder for the real thing."""

    def exact(text: str) -> str:
        if stray := ctx.secrets.stray(text := ctx.secrets.unmask(text, ctx.own_secrets)):
            raise placeholder_error(stray, "which this tool is not given")
        return text

    return map_text(args, lambda where, text: exact(text))  # type: ignore[no-any-return]


def with_data_once(output: ToolOutput, ctx: CallContext) -> ToolOutput:
    """A toolkit's result is logged as data for a program, and as text for a model."""
    if output.value is None or not ctx.for_program:
        return evolve(output, value=None)
    return output if output.is_error else evolve(output, text=clip(output.text, 200))


def bounded(output: ToolOutput, ctx: CallContext) -> ToolOutput:
    """A model reads the note that marks a cut. A script would not, so its call fails."""
    too_long = f"it has over {MAX_OUTPUT:,} characters. Ask for less at a time, or have it saved to a file."
    cut = output.cut or too_long * (len(output.text) > MAX_OUTPUT)
    if cut and ctx.needs_whole and not output.is_error:
        return ToolOutput(f"It ran, but its result would be incomplete: {cut}", True)
    return evolve(output, text=_printable(output.text))


def _printable(text: str) -> str:
    """Bounded, and with escapes for the lone surrogates that undecodable file names bring."""
    if len(text) > MAX_OUTPUT:
        text = f"{text[:MAX_OUTPUT]}\n[{len(text) - MAX_OUTPUT} more characters were dropped.]"
    return text.encode(errors="backslashreplace").decode()
