"""How conjure was installed, and so which command adds an extra to it.

No index has conjure, so a command that asked one for it would fail, or fetch a stranger's package.
"""

import json
import re
import shlex
import shutil
import sys
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from conjure.support.errors import ConfigError

DISTRIBUTION = "conjure-runtime"


def missing_extra(extra: str, purpose: str) -> ConfigError:
    spelt = extra.replace("_", "-")  # the only spelling that an older pip finds
    advice = f"Run: {install_command(spelt)}"
    return ConfigError(f"{purpose} needs the '{spelt}' extra. {advice}", code="missing_extra")


def install_command(extra: str) -> str:
    """One line for a shell, which works from any folder and adds to this very interpreter."""
    try:
        installed = metadata.distribution(DISTRIBUTION)
    except metadata.PackageNotFoundError:  # it is run from a clone, through PYTHONPATH
        return _install(["-e", f"{Path(__file__).resolve().parents[2]}[{extra}]"], "")
    packages = _packages_of(installed, extra)
    if extra == "toolbase" and sys.version_info < (3, 12):  # the extra is empty here, so it goes beside us
        tool = ["uv", "tool"] if shutil.which("uv") else ["pipx"]
        return shlex.join([*tool, "install", "--python", "python3.12", *packages])
    if Path(sys.prefix, "pipx_metadata.json").exists() and shutil.which("pipx"):  # pipx remembers these
        return shlex.join(["pipx", "inject", Path(sys.prefix).name, *packages])
    return _install(_source_of(installed, extra) or packages, installed.read_text("INSTALLER") or "")


def _install(what: list[str], installer: str) -> str:
    has_pip = find_spec("pip") is not None
    if shutil.which("uv") and (installer.strip() == "uv" or not has_pip):
        return shlex.join(["uv", "pip", "install", "--python", sys.executable, *what])
    command = shlex.join([sys.executable, "-m", "pip", "install", *what])
    return command if has_pip else f"{shlex.quote(sys.executable)} -m ensurepip && {command}"


def _packages_of(installed: metadata.Distribution, extra: str) -> list[str]:
    """What the extra stands for. These can be installed where conjure's own source is out of reach."""
    lines = (line.replace("_", "-").partition(";") for line in installed.requires or ())
    return [name.strip() for name, _, marker in lines if re.search(f"extra == ['\"]{extra}['\"]", marker)]


def _source_of(installed: metadata.Distribution, extra: str) -> list[str] | None:
    """The same conjure again, with the extra. None if that is gone, or its address may hold a secret."""
    with suppress(ValueError, LookupError, TypeError, OSError):
        origin = json.loads(installed.read_text("direct_url.json") or "")
        url, vcs = urlsplit(address := origin["url"]), origin.get("vcs_info")
        if url.query or url.password or (url.username and url.scheme != "ssh"):
            return None
        if url.scheme == "file":
            if not (path := Path(unquote(url.path))).exists():
                return None
            if origin.get("dir_info", {}).get("editable"):
                return ["-e", f"{path}[{extra}]"]
        elif not vcs:  # a file's link may have expired, or be a secret in itself
            return None
        if vcs:  # pip records the address with its spaces bare, and an older one wants a host in it
            address = address.replace("file:///", "file://localhost/", 1)
            address = f"{vcs['vcs']}+{quote(address, safe=':/@%[]')}@{vcs['commit_id']}"
        if folder := origin.get("subdirectory"):
            address += f"#subdirectory={folder}"
        return [f"{DISTRIBUTION}[{extra}] @ {address}"]
    return None
