"""Child processes that leave no descendant behind when we close them, are cancelled, or are killed."""

import asyncio
import errno
import os
import shutil
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from conjure.interpreters.system import process_guard

STOP_LIMIT_S = 30.0


class Watched(NamedTuple):
    """Has the paths below `top` that a command asks to change added to a `note`."""

    note: Path
    top: Path


async def run_to_end(clean_up: Awaitable[object]) -> None:
    """Waits however often we are cancelled. `shield` alone would return while the clean-up still ran."""
    running, cancelled = asyncio.ensure_future(clean_up), None
    while not running.done():
        try:
            await asyncio.wait([running])
        except asyncio.CancelledError as error:
            cancelled = error
    running.result()
    if cancelled:
        raise cancelled


def guarded(argv: Sequence[str | Path], watched: Watched | None = None) -> list[str]:
    """`argv` under the guard, for an SDK that starts the process itself.

    The result passes on the standard streams, SIGINT and the exit code (128 + n after signal n). After
    SIGTERM the command has two seconds; SIGKILL, or the death of this process, ends everything at once.
    """
    words = (process_guard.__file__, os.getpid(), *(watched or ("", "")), *argv)
    return [sys.executable, "-I", "-S", *map(str, words)]


async def start_process(
    argv: Sequence[str | Path],
    *,
    env: Mapping[str, str] | None = None,
    cwd: str | Path | None = None,
    stdin: Any = DEVNULL,
    stdout: Any = PIPE,
    stderr: Any = PIPE,
    watched: Watched | None = None,
    **options: Any,
) -> Process:
    """Like `create_subprocess_exec`. The caller owes a `stop_process`; `child_process` does both."""
    program = str(argv[0])
    located = os.path.join(cwd or "", program) if os.sep in program else program
    if shutil.which(located, path=os.pathsep.join(os.get_exec_path(env))) is None:
        raise FileNotFoundError(errno.ENOENT, "No such program", program)
    return await asyncio.create_subprocess_exec(
        *guarded(argv, watched),
        env=env,
        cwd=cwd,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        start_new_session=True,  # Ctrl-C at the terminal is for us to act on
        **options,
    )


def kill_process(process: Process, number: int = process_guard.KILL_NOW) -> None:
    """Has the guard end the command and its descendants, without waiting for that."""
    if process.returncode is None:
        with suppress(ProcessLookupError):
            # Not send_signal: it polls, and would steal the exit status from asyncio's watcher.
            os.kill(process.pid, number)


async def stop_process(process: Process, *, gently: bool = False) -> None:
    """Returns once every descendant has gone. `gently` gives the command SIGTERM and two seconds first."""
    await run_to_end(_stop(process, gently))


async def _stop(process: Process, gently: bool) -> None:
    try:
        kill_process(process, signal.SIGTERM if gently else process_guard.KILL_NOW)
        # Not wait(): it also waits for the pipes, and a full one that nobody reads never closes.
        with suppress(TimeoutError):
            async with asyncio.timeout(STOP_LIMIT_S):
                while process.returncode is None:
                    await asyncio.sleep(0.005)
    finally:
        # If the loop is closing, this kills the guard's front, and its keeper finishes the job.
        process._transport.close()  # type: ignore[attr-defined]


@asynccontextmanager
async def child_process(
    argv: Sequence[str | Path], *, gently: bool = False, **options: Any
) -> AsyncIterator[Process]:
    process = await start_process(argv, **options)
    try:
        yield process
    finally:
        await stop_process(process, gently=gently)


@asynccontextmanager
async def child_with_output(
    argv: Sequence[str | Path], **options: Any
) -> AsyncIterator[tuple[Process, Callable[[int], Awaitable[bytes]]]]:
    """Its stdout and stderr are one real pipe. On uvloop's own socket, /dev/stderr would not open."""
    loop, (reading, writing) = asyncio.get_running_loop(), os.pipe()

    async def read(most: int) -> bytes:
        loop.add_reader(reading, (readable := asyncio.Event()).set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(reading)
        return os.read(reading, most)

    with open(reading, "rb", buffering=0), open(writing, "wb", buffering=0) as theirs:
        async with child_process(argv, stdout=writing, stderr=writing, **options) as process:
            theirs.close()
            yield process, read
