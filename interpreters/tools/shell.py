"""Bash: under bubblewrap where that works, and otherwise with nothing but a clean environment."""

import asyncio
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from conjure.interpreters.config.model import Config
from conjure.interpreters.system.processes import child_process
from conjure.interpreters.tools import limits
from conjure.interpreters.tools.base import MAX_OUTPUT, ToolError, ToolOutput, inherited_env
from conjure.interpreters.tools.bubblewrap import CONFINED_ENV, Bubblewrap, probe
from conjure.interpreters.tools.protection.disk import open_folder
from conjure.interpreters.tools.protection.guard import Guard
from conjure.interpreters.tools.protection.mounts import GIT_ENV, workspace_mounts
from conjure.interpreters.tools.workspace import Workspace

MAX_COMMAND_BYTES = 100_000  # Linux refuses one argument over 128 KiB
TAIL_BYTES = 64 * 1024


class Shell:
    def __init__(self, env: Mapping[str, str], config: Config) -> None:
        self._env = inherited_env(env)
        self._timeout_s = config.runtime.shell_timeout_s
        self._sandbox = config.sandbox

    def bubblewrap(self) -> Bubblewrap | None:
        return probe(self._env["PATH"])

    async def run(self, workspace: Workspace, args: Mapping[str, Any], network: bool) -> ToolOutput:
        command, root = args["command"], workspace.root
        if "\0" in command or len(command.encode()) > MAX_COMMAND_BYTES:
            raise ToolError(f"A command has at most {MAX_COMMAND_BYTES} bytes and no NUL. Write a script.")
        timeout_s = min(args.get("timeout_s") or self._timeout_s, self._timeout_s)
        bubblewrap = await asyncio.to_thread(self.bubblewrap)
        env = CONFINED_ENV | GIT_ENV if bubblewrap else self._env
        shell = shutil.which("bash", path=env["PATH"]) or "/bin/sh"
        ulimits = limits.ulimits(self._sandbox, confined=bubblewrap is not None)
        argv = [shell, "-c", f'{ulimits}; exec "$0" -c -- "$1"', shell, command]
        with open_folder(root) as lower, open_folder(root) as upper:
            folders = (lower, upper) if bubblewrap and bubblewrap.binds_descriptors else ()
            async with Guard(
                workspace.rules, root, runs_git=bubblewrap is not None and "git" in command
            ) as guard:
                if bubblewrap:
                    options = await asyncio.to_thread(self._options, bubblewrap, workspace, guard, folders)
                    argv = [bubblewrap.program, *options, *["--share-net"] * network, "--", *argv]
                text, ending = await self._capture(
                    argv, timeout_s, guard, env=env, cwd=root, pass_fds=folders
                )
        ending = "\n".join(filter(None, (ending, guard.report())))
        if ending and text and not text.endswith("\n"):
            text += "\n"
        return ToolOutput(text + ending or "[No output.]", is_error=bool(ending))

    def _options(
        self, bubblewrap: Bubblewrap, workspace: Workspace, guard: Guard, folders: Sequence[int]
    ) -> list[str]:
        own, private = workspace_mounts(guard, folders), workspace.private_folders()
        return [
            *bubblewrap.isolation,
            *bubblewrap.file_system(self._sandbox.tmp_mb, own, private, workspace.root),
        ]

    async def _capture(
        self, argv: list[str], timeout_s: float, guard: Guard, **options: Any
    ) -> tuple[str, str]:
        """The output, and what to say of a failure."""
        head, tail, total, code = bytearray(), b"", 0, None
        async with (
            child_process(argv, stderr=subprocess.STDOUT, **options) as process,
            limits.watching(process, self._sandbox) as watch,
        ):
            assert process.stdout
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    while chunk := await process.stdout.read(TAIL_BYTES):
                        total += len(chunk)
                        if len(head) < MAX_OUTPUT - 3 * TAIL_BYTES:
                            head += chunk
                        else:
                            tail = (tail + chunk)[-TAIL_BYTES:]
                    code = await process.wait()
        if dropped := total - len(head) - len(tail):
            head += f"\n[{dropped} bytes dropped.]\n".encode()
        text = (head + tail).decode(errors="replace")
        guard.has_ended = code is not None and not watch.excess
        if watch.excess:
            return text, f"[Killed: {watch.excess}.]"
        if code == 0:
            return text, ""
        killed = f"[Killed after {timeout_s:g} s. runtime.shell_timeout_s sets the most allowed.]"
        ending = killed if code is None else f"[Exit code {code}.]"
        return text, " ".join(
            filter(None, (ending, limits.hint(text, self._sandbox), guard.hint(text[-TAIL_BYTES:])))
        )
