"""Puts Codex's whole process under bubblewrap, since its own sandbox lets it read all that the user can."""

import os
import shutil
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from conjure.interpreters.config.model import Config
from conjure.interpreters.engines.codex_command import TEMPORARY, codex_home, login_store
from conjure.interpreters.tools.bubblewrap import SYSTEM, Bubblewrap, probe, read_only, works
from conjure.interpreters.tools.sandbox.confinement import Confinement
from conjure.support.errors import ConfigError

# It keeps the network, for the model. Its own bubblewrap takes that from commands, and needs all of /proc.
_ISOLATION = (
    *("--unshare-user", "--unshare-ipc", "--die-with-parent", "--new-session"),
    *("--bind", "/proc", "/proc"),
)
_INSTALLATIONS = ("/etc/codex", "/etc/ssl/cert.pem", "/nix/store", "/home/linuxbrew/.linuxbrew")
_BIN = "/run/conjure-bin"
_TMPDIR = "/tmp/codex"  # it makes no helpers in a home that lies in its temp folder
_CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS")


def outer_sandbox(config: Config, env: Mapping[str, str]) -> Bubblewrap | None:
    """None where the shell is unconfined too, or the user has accepted that."""
    bubblewrap = probe(env.get("PATH", os.defpath))
    if bubblewrap is None or _nests(bubblewrap):
        return bubblewrap
    if config.runtime.unconfined_shell:
        return None
    raise ConfigError(
        "This machine does not let Codex's sandbox run inside conjure's, so Codex could read every file that "
        "you can. Use another engine, or accept that with runtime.unconfined_shell."
    )


def confine(
    argv: Sequence[str], confinement: Confinement, env: Mapping[str, str], inputs: Sequence[Path]
) -> list[str]:
    """Codex sees what our shell does, and also itself, its own folder and `inputs`."""
    program, root = Path(os.path.realpath(argv[0])), confinement.root
    node = shutil.which("node", path=env.get("PATH"))
    needed = [*_installation(program), *(_installation(Path(os.path.realpath(node))) if node else ())]
    needed += (Path(env[name]).absolute() for name in _CERTIFICATES if name in env)
    shown = [*map(Path, _INSTALLATIONS), *(path for path in needed if not path.is_relative_to(root))]
    before: list[str] = []
    after = [*read_only(inputs), "--dir", _TMPDIR, "--dir", TEMPORARY, "--setenv", "TMPDIR", _TMPDIR]
    if node and not _is_seen(Path(node), needed):
        after += ["--symlink", os.path.realpath(node), f"{_BIN}/node"]
        after += ["--setenv", "PATH", f"{_BIN}:{env.get('PATH', os.defpath)}"]
    if home := codex_home(env):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        # In the workspace it would be covered; around the workspace it must not lie over the covers.
        (after if root in home.parents else before).extend(["--bind", str(home), str(home)])
        after += ["--setenv", "CODEX_HOME", str(home), *_keyring(env)]
    return [*confinement.launcher(_ISOLATION, shown, before, after), str(program), *argv[1:]]


def interrupt(pid: int, *, confined: bool) -> None:
    """bubblewrap passes no signal on: it would die, and take Codex with it before the thread is saved."""
    with suppress(psutil.Error, ValueError):
        process = psutil.Process(pid)
        for _ in range(3 if confined else 0):  # the guard's keeper, bubblewrap, and Codex
            [process] = process.children()
        process.send_signal(signal.SIGINT)


@cache
def _nests(bubblewrap: Bubblewrap) -> bool:
    """Ubuntu's AppArmor profile for bubblewrap allows one level only."""
    outer = [
        bubblewrap.program,
        *_ISOLATION,
        *bubblewrap.file_system(1, read_only([bubblewrap.program]), Path("/")),
    ]
    return works([*outer, "--", bubblewrap.program, "--unshare-user", "--ro-bind", "/", "/", "true"])


def _installation(program: Path) -> Iterator[Path]:
    """No more than a program needs: its prefix may be ~/.local, or the home folder itself."""
    packages = [folder for folder in program.parents if folder.name == "node_modules"]
    bundles = [folder for folder in program.parents[:2] if (folder / "codex-package.json").exists()]
    yield (packages or bundles or [program])[-1]
    if (program.parent.parent / "conda-meta").is_dir():
        yield program.parent.parent / "lib"


def _is_seen(path: Path, needed: Sequence[Path]) -> bool:
    return any(path.is_relative_to(str(seen)) for seen in (*SYSTEM, *_INSTALLATIONS, *needed))


def _keyring(env: Mapping[str, str]) -> list[str]:
    if login_store(env) in (None, "file"):
        return []
    address = env.get("DBUS_SESSION_BUS_ADDRESS", "").partition("unix:path=")[2].partition(",")[0]
    return read_only([address or f"{env.get('XDG_RUNTIME_DIR', '/run')}/bus"])
