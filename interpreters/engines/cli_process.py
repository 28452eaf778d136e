"""A CLI that speaks in JSON lines."""

import asyncio
import json
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from conjure.interpreters.system.processes import Watched, child_process

MAX_LINE_BYTES = 128 * 1024 * 1024
GRACE_S = 10.0  # for a CLI to save its conversation and leave
_STDERR_KEPT = 4000


class CliProcess:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.input_closed = False
        self._stderr = b""

    async def write(self, text: str) -> None:
        assert self.process.stdin
        with suppress(ConnectionError):  # it has left already, and its output will say why
            self.process.stdin.write(text.encode(errors="replace"))
            await self.process.stdin.drain()

    def close_input(self) -> None:
        assert self.process.stdin
        self.input_closed = True
        self.process.stdin.close()

    async def messages(self) -> AsyncIterator[dict[str, Any]]:
        assert self.process.stdout
        async for line in self.process.stdout:
            try:
                message = json.loads(line.decode(errors="replace"))
            except ValueError:
                continue  # a wrapper script's chatter
            if isinstance(message, dict):
                yield message

    async def read_stderr(self) -> None:
        assert self.process.stderr
        while chunk := await self.process.stderr.read(65536):
            self._stderr = (self._stderr + chunk)[-_STDERR_KEPT:]

    async def last_words(self) -> str:
        """Waits briefly for it to leave. Returns the end of its stderr, or else its exit code."""
        with suppress(TimeoutError):
            async with asyncio.timeout(GRACE_S):
                await self.process.wait()
        return (
            self._stderr.decode(errors="replace").strip() or f"it exited with code {self.process.returncode}"
        )


@asynccontextmanager
async def cli_process(
    argv: Sequence[str],
    env: Mapping[str, str],
    cwd: Path,
    descriptors: Sequence[int] = (),
    watched: Watched | None = None,
) -> AsyncIterator[CliProcess]:
    async with child_process(
        argv, env=env, cwd=cwd, stdin=PIPE, limit=MAX_LINE_BYTES, pass_fds=descriptors, watched=watched
    ) as process:
        cli = CliProcess(process)
        reader = asyncio.create_task(cli.read_stderr())
        try:
            yield cli
        finally:
            reader.cancel()
