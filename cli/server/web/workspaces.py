"""The Files view of today's files. It reaches what the agents' own file tools reach, and nothing else."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from starlette.responses import Response

from conjure.cli.server.web import downloads, previews
from conjure.cli.server.web.query import Query, quick_view
from conjure.effects.programs.org.chart import ARTIFACTS
from conjure.interpreters.session.setup import COPIES
from conjure.interpreters.store.folders import read_manifest
from conjure.interpreters.store.places import known_places
from conjure.interpreters.tools.protection.policy import Protection
from conjure.interpreters.tools.protection.survey import Survey
from conjure.interpreters.tools.workspace import Workspace
from conjure.interpreters.trees.lasting import fetch_workspace
from conjure.support.errors import ConfigError, ConjureError

MAX_LISTED = 1000
MAX_PREVIEW_BYTES = 20_000_000


@quick_view
def files(q: Query) -> dict[str, Any]:
    roots = _roots(q)
    path = q.text("path", "")
    if not path and len(roots) == 1:
        path = next(iter(roots))
    why = None
    entries = [{"path": name, "name": name, "folder": True, "size": 0} for name in roots]
    if path:
        try:
            entries = _listing(*_locate(q, path), path)
        except (ConjureError, OSError) as error:
            entries, why = [], _cause(error)
    entries.sort(key=lambda entry: (not entry["folder"], str(entry["name"]).casefold()))
    why = why or (None if entries else "There are no files here.")
    return {"path": path, "entries": entries[:MAX_LISTED], "more": len(entries[MAX_LISTED:]), "why": why}


@quick_view
def file(q: Query) -> dict[str, Any]:
    try:
        workspace, path = _locate(q, q.text("path"))
        status = path.stat()
        key = path, status.st_mtime_ns, status.st_size
        content = (
            {"kind": "none", "why": f"It has more than {MAX_PREVIEW_BYTES // 10**6} MB."}
            if status.st_size > MAX_PREVIEW_BYTES
            else q.record.remember("file", key, lambda: previews.preview(q, workspace.read(path), path.name))
        )
    except (ConjureError, OSError) as error:
        return {"kind": "none", "why": _cause(error)}
    return {"path": q.text("path"), "size": status.st_size, "modified": status.st_mtime_ns // 1000, **content}


@quick_view
def image(q: Query) -> Response:
    workspace, path = _locate(q, q.text("path"))
    return previews.image_response(workspace.read(path, MAX_PREVIEW_BYTES))


@quick_view
def download(q: Query) -> Callable[[], Response]:
    workspace, path = _locate(q, q.text("path"))
    if path.stat().st_size > downloads.MAX_BYTES:
        raise ConfigError(f"It has more than {downloads.MAX_BYTES // 10**6} MB. Take it from {path}.")
    return lambda: downloads.of_workspace(q, workspace.read(path, downloads.MAX_BYTES), path.name)


class _Exported(Workspace):
    @cached_property
    def survey(self) -> Survey:
        """Names alone protect here, since a survey would go wherever a `.git` points."""
        return Survey(self.rules, {}, {}, None, (), ())


def _roots(q: Query) -> dict[str, Path]:
    """The folders under the session's workspaces/, and the root's sandbox_dir if it lies elsewhere."""
    folder = q.server.session_dir.resolve()
    fetch_workspace(folder)
    roots = {path.name: path for path in sorted(folder.glob("workspaces/*")) if path != folder / COPIES}
    if q.server.runtime:
        roots["root"] = q.server.runtime.workspace
    elif q.store and (outside := known_places(folder, read_manifest(folder)).workspace):
        roots["root"] = outside
    if roots.get("root") != (folder / ARTIFACTS).parent:  # they stay with the session
        roots["artifacts"] = folder / ARTIFACTS
    return {name: path for name, path in roots.items() if path.is_dir()}


def artifact_path(q: Query, name: str) -> str:
    return f"artifacts/{name}" if "artifacts" in _roots(q) else f"root/artifacts/{name}"


def _locate(q: Query, written: str) -> tuple[Workspace, Path]:
    name, _, below = written.partition("/")
    if (root := _roots(q).get(name)) is None:
        raise ConfigError("There is no such workspace.")
    workspace = (_Exported if q.exported else Workspace)(root, Protection.of(previews.config(q), q.store))
    return workspace, workspace.resolve(below)


def _listing(workspace: Workspace, folder: Path, written: str) -> list[dict[str, Any]]:
    entries = []
    with os.scandir(folder) as found:
        for entry in found:
            hidden = workspace.hides(Path(entry.path))
            name = entry.name.encode(errors="replace").decode()
            with suppress(FileNotFoundError):  # an agent has just removed it
                size, is_folder = (
                    entry.stat(follow_symlinks=False).st_size,
                    entry.is_dir(follow_symlinks=False),
                )
                if not hidden:
                    entries.append(
                        {"path": f"{written}/{name}", "name": name, "folder": is_folder, "size": size}
                    )
    return entries


def _cause(error: Exception) -> str:
    return f"{error.strerror}." if isinstance(error, OSError) else str(error)
