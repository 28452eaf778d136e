"""Bash: under bubblewrap where that works, and otherwise with nothing but a clean environment."""

import asyncio
import shutil
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

from conjure.interpreters.config.model import Config
from conjure.interpreters.system.processes import child_with_output
from conjure.interpreters.tools import limits
from conjure.interpreters.tools.base import MAX_OUTPUT, ToolError, ToolOutput, inherited_env
from conjure.interpreters.tools.bubblewrap import CONFINED_ENV, Bubblewrap, probe
from conjure.interpreters.tools.sandbox import proxy
from conjure.interpreters.tools.sandbox.confinement import Confinement
from conjure.interpreters.tools.sandbox.setup import ShellSetup
from conjure.interpreters.tools.workspace import Workspace

MAX_COMMAND_BYTES = 100_000  # Linux refuses one argument over 128 KiB
TAIL_BYTES = 64 * 1024
TOO_LONG = f"it printed about {MAX_OUTPUT >> 20} MiB or more. Send the output to a file, and Read that."


class Shell:
    def __init__(self, env: Mapping[str, str], config: Config) -> None:
        self._env, self._setup = inherited_env(env), ShellSetup(env, config)
        self._timeout_s = config.runtime.shell_timeout_s
        self._sandbox = config.sandbox

    def bubblewrap(self) -> Bubblewrap | None:
        return probe(self._env["PATH"])

    async def run(
        self,
        workspace: Workspace,
        args: Mapping[str, Any],
        network: bool,
        connect: proxy.Connect | None = None,
        domains: Sequence[str] = (),
        write_note: Path | None = None,
        has_skills: bool = False,
    ) -> ToolOutput:
        """With `connect`, a confined command reaches only what that allows, whatever `network` says."""
        command = args["command"]
        if "\0" in command or len(command.encode()) > MAX_COMMAND_BYTES:
            raise ToolError(f"A command has at most {MAX_COMMAND_BYTES} bytes and no NUL. Write a script.")
        timeout_s = min(args.get("timeout_s") or self._timeout_s, self._timeout_s)
        bubblewrap = await asyncio.to_thread(self.bubblewrap)
        env = CONFINED_ENV if bubblewrap else self._env
        shell = shutil.which("bash", path=env["PATH"]) or "/bin/sh"
        ulimits = limits.ulimits(self._sandbox, confined=bubblewrap is not None)
        argv = [shell, "-c", f'{ulimits}; exec "$0" -c -- "$1"', shell, command]
        confinement = Confinement(
            self._setup,
            workspace,
            bubblewrap,
            downloads=network or connect is not None,
            write_note=write_note,
            has_skills=has_skills,
        )
        way_out = proxy.Proxy(connect) if connect and bubblewrap else None
        async with confinement, AsyncExitStack() as stack:
            if way_out:
                confinement.descriptors.append(channel := await stack.enter_async_context(way_out.serving()))
                confinement.variables |= proxy.variables(domains)
                argv = [*confinement.script("listener.py"), str(channel), *argv]
            if bubblewrap:
                # For the command alone: LD_PRELOAD, say, must not reach a program outside the sandbox.
                variables = [word for pair in confinement.variables.items() for word in ("--setenv", *pair)]
                sharing = ["--share-net"] if network and not connect else []
                argv = [*confinement.launcher([*bubblewrap.isolation, *sharing, *variables]), *argv]
            else:
                env = env | confinement.variables
            text, ending, is_cut = await self._capture(
                argv, timeout_s, confinement, env=env, cwd=workspace.root, pass_fds=confinement.descriptors
            )
        ending = "\n".join(filter(None, (ending, confinement.report())))
        notes = "\n".join(filter(None, (ending, way_out.report() if way_out else "")))
        if notes and text and not text.endswith("\n"):
            text += "\n"
        return ToolOutput(text + notes or "[No output.]", is_error=bool(ending), cut=TOO_LONG * is_cut)

    async def _capture(
        self, argv: list[str], timeout_s: float, confinement: Confinement, **options: Any
    ) -> tuple[str, str, bool]:
        """The output, what to say of a failure, and whether the output's middle was dropped."""
        head, tail, total, code = bytearray(), b"", 0, None
        async with (
            child_with_output(argv, watched=confinement.watched, **options) as (process, read),
            limits.watching(process, self._sandbox) as watch,
        ):
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    while chunk := await read(TAIL_BYTES):
                        total += len(chunk)
                        if len(head) < MAX_OUTPUT - 3 * TAIL_BYTES:
                            head += chunk
                        else:
                            tail = (tail + chunk)[-TAIL_BYTES:]
                    code = await process.wait()
        if dropped := total - len(head) - len(tail):
            head += f"\n[{dropped} bytes dropped.]\n".encode()
        text = (head + tail).decode(errors="replace")
        if watch.excess:
            return text, f"[Killed: {watch.excess}.]", dropped > 0
        if code == 0:
            return text, "", dropped > 0
        killed = f"[Killed after {timeout_s:g} s. runtime.shell_timeout_s sets the most allowed.]"
        ending = killed if code is None else f"[Exit code {code}.]"
        hints = (limits.hint(text, self._sandbox), confinement.hint(text[-TAIL_BYTES:]))
        return text, " ".join(filter(None, (ending, *hints))), dropped > 0
