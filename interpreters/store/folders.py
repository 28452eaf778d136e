"""Session folders and their manifests."""

import platform
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from conjure.interpreters.store.files import JOURNAL
from conjure.interpreters.store.locations import Where, database_at, root_of, store_at
from conjure.kernel.events import FORMAT_VERSION, RULES_VERSION
from conjure.support.errors import ConfigError

_NAME = re.compile(r"\w[\w.+ -]{0,99}")


def fresh_name() -> str:
    return f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def create_session(store_dir: Where, name: str) -> Path:
    make_parts(folder := free_folder(store_dir, name))
    return folder


def make_parts(folder: Path) -> None:
    with _writing(folder.parent):
        for part in ("", "blobs", "workspaces"):
            (folder / part).mkdir(mode=0o700, exist_ok=True)


def existing(store_dir: Where, name: str) -> Path | None:
    """The session of this name, if one has begun."""
    folder = root_of(store_dir) / "sessions" / str(name)
    extent = store_at(folder).extent() if _NAME.fullmatch(str(name)) else None
    return folder if extent and extent.size else None


def check_name(name: str) -> None:
    if not (isinstance(name, str) and _NAME.fullmatch(name)) or name == "latest":
        raise ConfigError(
            f"{name!r:.120} cannot name a session. "
            "Use up to 100 letters, digits, spaces and ._+- with a letter or digit first, and not 'latest'."
        )


def free_folder(store_dir: Where, name: str) -> Path:
    """Where a new session of this name goes, in a store that is ready for it."""
    check_name(name)
    if not database_at(root := root_of(store_dir)):
        prepare(root)
    if existing(root, name):
        raise ConfigError(
            f"A session called {name} exists. Choose another name, or run: conjure resume {name}",
            code="exists",
        )
    return root / "sessions" / name


def prepare(root: Path, part: str = "sessions") -> None:
    with _writing(root):
        ours = not root.exists() or not any(root.iterdir())
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        (root / part).mkdir(mode=0o700, exist_ok=True)
        # A folder that holds the user's own files is neither closed to others nor hidden from git.
        private = root if ours else root / part
        private.chmod(0o700)
        if not (root / ".gitignore").exists() or not ours:
            (private / ".gitignore").write_text("*\n")


@contextmanager
def _writing(store: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"The store {store} cannot be written: {error.strerror}. Choose another store_dir."
        ) from None


@cache
def versions() -> dict[str, Any]:
    found: dict[str, Any] = {
        "format": FORMAT_VERSION,
        "rules": RULES_VERSION,
        "python": platform.python_version(),
    }
    for name, package in (
        ("conjure", "conjure-runtime"),
        *((p, p) for p in ("anthropic", "openai", "genai-prices", "mcp")),
    ):
        try:
            found[name] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return found


def new_manifest(name: str) -> dict[str, Any]:
    return {
        "session": name,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": versions(),
    }


def read_manifest(folder: Path) -> dict[str, Any]:
    return store_at(folder).manifest()


def check_dry_run(name: str, *, was: bool, wanted: bool) -> None:
    """Or a stand-in's answers would be reused as a model's."""
    if was != wanted:
        raise ConfigError(
            f"{name} is a {'dry' if was else 'real'} run, and stays one. Use another session name."
        )


def continuable(folder: Path) -> dict[str, Any]:
    """The manifest of a session that can be resumed, forked or steered."""
    if store_at(folder).extent() is None:
        raise ConfigError(f"{folder} is not a session: it has no {JOURNAL}.")
    manifest = read_manifest(folder)
    if "archive" in manifest:
        raise ConfigError(f"{folder.name} is an export, which can be read and verified but not continued.")
    return manifest
