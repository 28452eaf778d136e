"""Where a session's project and workspace are, even after the store or the whole project has moved."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attrs import frozen

from conjure.support.errors import ConfigError
from conjure.support.values import digest

DEMO = "demo_folder"  # what a session of `conjure demo` surveys
# Of a manifest. The last two are a fork's source, and the user's folder that the session's own is a copy of.
LOCAL_ENTRIES = (
    DEMO,
    "config_dir",
    "config_digest",
    "config_written",
    "workspace",
    "home",
    "service",
    "source",
    "original",
)


@frozen
class Places:
    """`project` holds the config. `workspace` is the root's folder, unless that is the session's own."""

    project: Path | None = None
    workspace: Path | None = None

    def entries(self, folder: Path) -> dict[str, str | None]:
        """For the manifest of the session in `folder`. Relative, so that a project can move as a whole."""
        project, workspace = (
            os.path.relpath(path, folder) if path else None for path in (self.project, self.workspace)
        )
        return {"config_dir": project, "workspace": workspace, "home": str(folder)}


def file_digest(path: Path | None) -> str | None:
    return digest(path.read_bytes()) if path and path.is_file() else None


def locate(folder: Path, manifest: Mapping[str, Any]) -> Places:
    """Raises ConfigError rather than guess at a workspace."""
    folder = folder.resolve()
    home = Path(str(manifest.get("home", folder)))
    here, there = _seen_from(folder, manifest), _seen_from(home, manifest)
    name = manifest.get("config", {}).get("file")
    if here == there and ("home" in manifest or _is_present(here, name)):
        return here
    stayed = _is_present(there, name)
    came_along = _is_present(here, name) and _keeps_its_place(home, folder, there)
    if came_along and (not stayed or (home.exists() and _has_same_config(here, there, name))):
        outside = there.workspace and there.project and not there.workspace.is_relative_to(there.project)
        found = {path for path in (here.workspace, there.workspace) if path and path.is_dir()}
        if not outside:
            return here
        if len(found) == 1:
            return Places(here.project, found.pop())
    elif stayed and not came_along:
        return there
    if here.workspace is None:
        return here
    raise ConfigError(
        f"The session {folder.name} or its project has moved, and its workspace cannot be told for certain. "
        "Name the project's config with --config, or in Python with config=.",
        code="moved",
    )


def known_places(folder: Path, manifest: Mapping[str, Any]) -> Places:
    """For reading a session, which needs neither."""
    try:
        return locate(folder, manifest)
    except ConfigError:
        return Places()


def has_own_workspace(manifest: Mapping[str, Any]) -> bool:
    """Whatever the config's sandbox_dir says: it is a fork, or a benchmark's trial."""
    return "forked_from" in manifest or "benchmark" in manifest


def original_of(folder: Path, manifest: Mapping[str, Any]) -> Path | None:
    """The user's folder, if the session works in a copy of it and it has not gone."""
    path = (folder / str(manifest["original"])).resolve() if "original" in manifest else None
    return path if path and path.is_dir() else None


def _seen_from(folder: Path, manifest: Mapping[str, Any]) -> Places:
    written = (manifest.get(key) for key in ("config_dir", "workspace"))
    return Places(*((folder / str(path)).resolve() if path else None for path in written))


def _is_present(places: Places, name: str | None) -> bool:
    if name and places.project:
        return (places.project / name).is_file()
    return (anchor := places.workspace or places.project) is not None and anchor.is_dir()


def _keeps_its_place(home: Path, folder: Path, there: Places) -> bool:
    """Whether the session lies below its project as it did, which a store that moved alone seldom does."""
    below = home.relative_to(os.path.commonpath([home, there.project or there.workspace or home])).parts
    return folder.parts[-len(below) : -1] == below[:-1]


def _has_same_config(here: Places, there: Places, name: str | None) -> bool:
    return (
        len({file_digest(places.project / name) for places in (here, there) if places.project and name}) < 2
    )
