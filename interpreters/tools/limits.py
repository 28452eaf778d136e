"""A command's limits on memory and processes.

The kernel's own are not enough: RLIMIT_DATA is for each process and leaves out shared memory, and
RLIMIT_NPROC does not bind root. So the whole tree is watched as well.
"""

import asyncio
import os
import re
import sys
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import psutil
from attrs import define

from conjure.interpreters.config.model import SandboxConfig
from conjure.interpreters.system.processes import kill_process

POLL_S = 0.1
MB = 1024 * 1024
OWN_PROCESSES = 5  # the guard's keeper and its thread, and bubblewrap's
_SIGNS = {
    "memory_mb": r"MemoryError|[Cc]annot allocate|[Oo]ut of memory|memory exhausted|bad_alloc",
    "max_processes": r"fork: (retry: )?Resource temp|[Cc]annot fork|BlockingIOError|can't start new thread",
    "tmp_mb": r"No space left on device|ENOSPC",
}


def ulimits(sandbox: SandboxConfig, *, confined: bool) -> str:
    """For a shell to run first. Where the user's own hard limit is lower, that one stays."""
    script = f"ulimit -d {sandbox.memory_mb * 1024};"
    if confined and _counts_processes_by_namespace():
        script += f" ulimit -u {sandbox.max_processes} || ulimit -p {sandbox.max_processes};"  # bash, or dash
    return f"{{ {script} }} 2>/dev/null"


def hint(output: str, sandbox: SandboxConfig) -> str:
    """A program that meets one of the kernel's limits cannot say whose it is."""
    met = [name for name, signs in _SIGNS.items() if re.search(signs, output[-4000:])]
    return " ".join(f"[This may be the limit sandbox.{name}, {getattr(sandbox, name):,}.]" for name in met)


@define
class Watch:
    excess: str = ""  # why the tree was killed


@asynccontextmanager
async def watching(process: Process, sandbox: SandboxConfig) -> AsyncIterator[Watch]:
    watch = Watch()

    async def look() -> None:
        while not watch.excess:
            await asyncio.sleep(POLL_S)
            watch.excess = await asyncio.to_thread(_excess, process.pid, sandbox)
        kill_process(process)

    task = asyncio.create_task(look())
    try:
        yield watch
    finally:
        task.cancel()


def _excess(pid: int, sandbox: SandboxConfig) -> str:
    try:
        tree = psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return ""
    most = sandbox.max_processes + OWN_PROCESSES
    if len(tree) > most or _total(tree, psutil.Process.num_threads) > most:
        return f"it ran over {sandbox.max_processes:,} processes and threads (sandbox.max_processes)"
    # The quick measure counts a shared page once for each process; the slow one splits it among them.
    if all(_total(tree, measure) > sandbox.memory_mb * MB for measure in (_resident, _proportional)):
        return f"it used over {sandbox.memory_mb:,} MB of memory (sandbox.memory_mb)"
    return ""


def _total(tree: list[psutil.Process], measure: Callable[[psutil.Process], int]) -> int:
    total = 0
    for process in tree:
        with suppress(psutil.Error):
            total += measure(process)
    return total


def _resident(process: psutil.Process) -> int:
    return process.memory_info().rss


def _proportional(process: psutil.Process) -> int:
    try:
        memory = process.memory_full_info()
    except psutil.AccessDenied:
        return _resident(process)
    return getattr(memory, "pss", memory.rss)


def _counts_processes_by_namespace() -> bool:
    """Before Linux 5.14, RLIMIT_NPROC counted all of the user's processes on the machine."""
    version = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    return sys.platform == "linux" and version >= (5, 14)
