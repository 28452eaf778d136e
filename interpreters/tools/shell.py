"""Bash: under bubblewrap where that works, and otherwise with nothing but a clean environment."""

import asyncio
import os
import shutil
import subprocess
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from attrs import frozen

from conjure.interpreters.config.model import Config
from conjure.interpreters.processes import child_process
from conjure.interpreters.tools.base import MAX_OUTPUT, ToolError, ToolOutput, inherited_env
from conjure.interpreters.tools.workspace import BULKY_FOLDERS, Workspace, is_env_file

SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"),
    *(f"/etc/{name}" for name in ("alternatives", "ld.so.cache", "passwd", "group", "localtime")),
    *(f"/etc/{name}" for name in ("hosts", "nsswitch.conf", "resolv.conf")),
    *(f"/etc/{name}" for name in ("ssl/certs", "ssl/openssl.cnf", "pki/ca-trust", "pki/tls/certs")),
)
CONFINED_ENV = {"PATH": "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin", "HOME": "/tmp", "LANG": "C.UTF-8"}
MAX_COMMAND_BYTES = 100_000  # Linux refuses one argument over 128 KiB
MAX_ENV_SCAN = 20_000
TAIL_BYTES = 64 * 1024


@frozen
class Bubblewrap:
    argv: tuple[str, ...]
    binds_descriptors: bool


@cache
def probe(search_path: str) -> Bubblewrap | None:
    """Being installed is not enough: many hosts forbid user namespaces."""
    if (program := shutil.which("bwrap", path=search_path)) is None:
        return None
    argv = [program, "--unshare-all", "--unshare-user", "--die-with-parent", "--new-session"]
    argv += ["--cap-drop", "ALL", "--proc", "/proc", "--remount-ro", "/proc", "--dev", "/dev"]
    argv += ["--tmpfs", "/tmp", *(word for path in SYSTEM for word in ("--ro-bind-try", path, path))]
    options: dict[str, Any] = {"capture_output": True, "stdin": subprocess.DEVNULL, "timeout": 60}
    with suppress(OSError, subprocess.TimeoutExpired):
        usage = subprocess.run([program, "--help"], **options).stdout
        for extra in (["--disable-userns"], []):  # older versions and some containers lack it
            if subprocess.run([*argv, *extra, "true"], env=CONFINED_ENV, **options).returncode == 0:
                return Bubblewrap((*argv, *extra), b"--bind-fd" in usage)
    return None


class Shell:
    def __init__(self, env: Mapping[str, str], config: Config) -> None:
        self._env = inherited_env(env)
        self._timeout_s = config.runtime.shell_timeout_s

    def bubblewrap(self) -> Bubblewrap | None:
        return probe(self._env["PATH"])

    async def run(self, workspace: Workspace, args: Mapping[str, Any], network: bool) -> ToolOutput:
        command = args["command"]
        if "\0" in command or len(command.encode()) > MAX_COMMAND_BYTES:
            raise ToolError(f"A command has at most {MAX_COMMAND_BYTES} bytes and no NUL. Write a script.")
        timeout_s = min(args.get("timeout_s") or self._timeout_s, self._timeout_s)
        with workspace.folder(workspace.root) as folder:
            argv, env = await asyncio.to_thread(self._prepare, workspace, command, network, folder)
            descriptors = [folder] if "--bind-fd" in argv[:-1] else []
            return await _capture(argv, timeout_s, env=env, cwd=workspace.root, pass_fds=descriptors)

    def command_line(self, workspace: Workspace, command: str, network: bool) -> list[str]:
        """The same confinement and environment as `run`, for an outside engine that starts it itself."""
        argv, env = self._prepare(workspace, command, network, None)
        return ["/usr/bin/env", "-i", *(f"{name}={value}" for name, value in env.items()), *argv]

    def _prepare(
        self, workspace: Workspace, command: str, network: bool, folder: int | None
    ) -> tuple[list[str], dict[str, str]]:
        bubblewrap, root = self.bubblewrap(), str(workspace.root)
        env = CONFINED_ENV if bubblewrap else self._env
        shell = [shutil.which("bash", path=env["PATH"]) or "/bin/sh", "-c", "--", command]
        if bubblewrap is None:
            return shell, env
        # Bound by descriptor, the folder cannot be swapped for a link after we checked it.
        by_descriptor = folder is not None and bubblewrap.binds_descriptors
        bind = ["--bind-fd", str(folder), root] if by_descriptor else ["--bind", root, root]
        options = [*bind, *_masks(workspace), "--chdir", root, "--remount-ro", "/"]
        return [*bubblewrap.argv, *options, *["--share-net"] * network, "--", *shell], env


def _masks(workspace: Workspace) -> list[str]:
    """Mounts that cover the store and the .env files."""
    words, store = [], workspace.store
    if (
        store
        and store.is_dir()
        and any(store.is_relative_to(seen) for seen in (str(workspace.root), *SYSTEM))
    ):
        # A mount point cannot be renamed. Without these, `mv .conjure x` would uncover the store next time.
        for folder in reversed(store.parents):
            if workspace.root in folder.parents:
                words += ["--bind", str(folder), str(folder)]
        words += ["--tmpfs", str(store), "--remount-ro", str(store)]
    for path in _env_files(workspace):
        words += ["--ro-bind", os.devnull, str(path)]
    return words


def _env_files(workspace: Workspace) -> Iterator[Path]:
    """Shallowest first, so that the bound drops the least likely."""
    folders, seen = deque([workspace.root]), 0
    while folders and seen < MAX_ENV_SCAN:
        with suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                seen += 1
                if entry.is_dir(follow_symlinks=False):
                    if entry.name not in BULKY_FOLDERS and not workspace.hides(Path(entry.path)):
                        folders.append(Path(entry.path))
                elif is_env_file(entry.name) and os.path.isfile(entry.path):
                    real = Path(os.path.realpath(entry.path))
                    if real.is_relative_to(workspace.root) and not workspace.hides(real):
                        yield real


async def _capture(argv: list[str], timeout_s: float, **options: Any) -> ToolOutput:
    head, tail, total = bytearray(), b"", 0
    async with child_process(argv, stderr=subprocess.STDOUT, **options) as process:
        assert process.stdout
        try:
            async with asyncio.timeout(timeout_s):
                while chunk := await process.stdout.read(TAIL_BYTES):
                    total += len(chunk)
                    if len(head) < MAX_OUTPUT - 3 * TAIL_BYTES:
                        head += chunk
                    else:
                        tail = (tail + chunk)[-TAIL_BYTES:]
                code = await process.wait()
            ending = f"[Exit code {code}.]" if code else ""
        except TimeoutError:
            ending = f"[Killed after {timeout_s:g} s. runtime.shell_timeout_s sets the most allowed.]"
    if dropped := total - len(head) - len(tail):
        head += f"\n[{dropped} bytes dropped.]\n".encode()
    text = (head + tail).decode(errors="replace")
    if ending and text and not text.endswith("\n"):
        text += "\n"
    return ToolOutput(text + ending or "[No output.]", is_error=bool(ending))
