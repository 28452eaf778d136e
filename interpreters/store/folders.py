"""Session folders and their manifests."""

import json
import os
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

from conjure.interpreters.store.disk import JOURNAL, sync_file
from conjure.kernel.errors import ConfigError, JournalError
from conjure.kernel.events import FORMAT_VERSION, RULES_VERSION

MANIFEST = "manifest.json"
_NAME = re.compile(r"\w[\w.+ -]{0,99}")


def fresh_name() -> str:
    return f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def create_session(store_dir: str | os.PathLike[str], name: str) -> Path:
    make_parts(folder := free_folder(store_dir, name))
    return folder


def make_parts(folder: Path) -> None:
    with _writing(folder.parent):
        for part in ("", "blobs", "workspaces"):
            (folder / part).mkdir(mode=0o700, exist_ok=True)


def free_folder(store_dir: str | os.PathLike[str], name: str) -> Path:
    """Where a new session of this name goes, in a store that is ready for it."""
    if not _NAME.fullmatch(name) or name == "latest":
        raise ConfigError(
            f"{name!r} cannot name a session. Use up to 100 letters, digits, dots and dashes, not 'latest'."
        )
    store = Path(store_dir).expanduser().resolve()
    folder = store / "sessions" / name
    with _writing(store):
        ours = not store.exists() or not any(store.iterdir())
        store.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.parent.mkdir(mode=0o700, exist_ok=True)
        # A folder that holds the user's own files is neither closed to others nor hidden from git.
        private = store if ours else folder.parent
        private.chmod(0o700)
        if not (store / ".gitignore").exists() or not ours:
            (private / ".gitignore").write_text("*\n")
        journal = folder / JOURNAL
        if journal.exists() and journal.stat().st_size:
            raise ConfigError(
                f"A session called {name} exists. Choose another name, or run: conjure resume {name}",
                code="exists",
            )
    return folder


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
    """A log that was copied without its manifest has an empty one."""
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise JournalError(
            f"{path} cannot be read: {error}. Restore it, or remove it and give the config again."
        ) from None
    if not isinstance(manifest, dict):
        raise JournalError(f"{path} is not a manifest. Restore it, or remove it and give the config again.")
    return manifest


def continuable(folder: Path) -> dict[str, Any]:
    """The manifest of a session that can be resumed, forked or steered."""
    if not (folder / JOURNAL).is_file():
        raise ConfigError(f"{folder} is not a session: it has no {JOURNAL}.")
    manifest = read_manifest(folder)
    if "archive" in manifest:
        raise ConfigError(f"{folder.name} is an export, which can be read and verified but not continued.")
    return manifest


def update_manifest(folder: Path, **entries: Any) -> None:
    """Replaces the file whole, so that a crash leaves the old one or the new. None removes an entry."""
    partial = folder / f"{MANIFEST}.partial"
    try:
        with open(
            partial, "w", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)
        ) as file:
            merged = read_manifest(folder) | entries
            json.dump({key: value for key, value in merged.items() if value is not None}, file, indent=2)
            file.flush()
            sync_file(file.fileno())
        partial.replace(folder / MANIFEST)
    except OSError as error:
        raise JournalError(
            f"{folder / MANIFEST} could not be written: {error.strerror}. Make room and try again.",
            code="disk",
        ) from None
