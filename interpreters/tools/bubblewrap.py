"""Whether bubblewrap works here, and the system that a command sees under it."""

import shutil
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from attrs import frozen

SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"),
    *(f"/etc/{name}" for name in ("alternatives", "ld.so.cache", "passwd", "group", "localtime")),
    *(f"/etc/{name}" for name in ("hosts", "nsswitch.conf", "resolv.conf")),
    *(f"/etc/{name}" for name in ("ssl/certs", "ssl/openssl.cnf", "pki/ca-trust", "pki/tls/certs")),
)
CONFINED_ENV = {"PATH": "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin", "HOME": "/tmp", "LANG": "C.UTF-8"}
_ISOLATION = (
    *("--unshare-all", "--unshare-user", "--die-with-parent", "--new-session", "--cap-drop", "ALL"),
    *("--proc", "/proc", "--remount-ro", "/proc"),
)


@frozen
class Bubblewrap:
    program: str
    isolation: tuple[str, ...]
    binds_descriptors: bool
    sizes_tmpfs: bool

    def file_system(
        self, tmp_mb: int, own: Sequence[str], private: Iterable[Path], root: Path, more: Sequence[str] = ()
    ) -> list[str]:
        """The system's folders and `more`, less the `private` folders in them, and then the `own` mounts."""
        size = ["--size", str(min(tmp_mb, 2**32) * 2**20)] if self.sizes_tmpfs else []
        words = ["--dev", "/dev", *size, "--tmpfs", "/dev/shm", *size, "--tmpfs", "/tmp"]
        words += read_only((*SYSTEM, *more))
        programs = [Path(folder) for folder in CONFINED_ENV["PATH"].split(":")]
        covered: list[Path] = []
        for folder in sorted(private):
            is_seen = any(Path(seen) in folder.parents for seen in (*SYSTEM, *more))
            is_needed = any(program.is_relative_to(folder) for program in programs)
            if is_seen and not is_needed and not any(map(folder.is_relative_to, (root, *covered))):
                covered.append(folder)
                words += ["--tmpfs", str(folder)]
        # Each of these is a tmpfs with no size, in which a command could fill the memory.
        sealed = [word for folder in (*covered, "/dev", "/") for word in ("--remount-ro", str(folder))]
        return [*words, *own, *sealed, "--chdir", str(root)]


def read_only(paths: Iterable[str | Path]) -> list[str]:
    return [word for path in map(str, paths) for word in ("--ro-bind-try", path, path)]


@cache
def probe(search_path: str) -> Bubblewrap | None:
    """Being installed is not enough: many hosts forbid user namespaces."""
    if (program := shutil.which("bwrap", path=search_path)) is None:
        return None
    usage = _attempt([program, "--help"]) or b""
    for extra in (["--disable-userns"], []):  # older versions and some containers lack it
        found = Bubblewrap(program, (*_ISOLATION, *extra), b"--bind-fd" in usage, b"--size" in usage)
        if works([program, *found.isolation, *found.file_system(1, (), (), Path("/")), "true"]):
            return found
    return None


def works(argv: list[str]) -> bool:
    return _attempt(argv) is not None


def _attempt(argv: list[str]) -> bytes | None:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            argv, env=CONFINED_ENV, stdin=subprocess.DEVNULL, capture_output=True, timeout=60, check=True
        ).stdout
    return None
