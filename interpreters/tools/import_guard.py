"""Keeps a file that an agent adds from answering this process's imports.

A program's own folder leads `sys.path`. If that is the workspace too, a new `mcp.py` would run in our place.
"""

import os
import sys
from importlib.abc import PathEntryFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from pkgutil import get_importer
from types import ModuleType

from conjure.interpreters.config.code import INSTALL_FOLDERS


class _Sealed(PathEntryFinder):
    def __init__(self, folder: Path, inner: PathEntryFinder) -> None:
        self.inner, self.holders = inner, 0
        self._known = {*folder.iterdir(), *folder.glob("*/__init__.*")}

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = self.inner.find_spec(fullname, target)
        place = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
        return spec if place and Path(place) in self._known else None

    def invalidate_caches(self) -> None:
        self.inner.invalidate_caches()


def seal(workspace: Path) -> list[str]:
    """Returns the entries of `sys.path` that now find only what they hold today."""
    sealed = []
    for entry in dict.fromkeys(entry or os.getcwd() for entry in sys.path):
        folder = Path(entry).absolute()
        if (
            folder.is_dir()
            and folder.resolve().is_relative_to(workspace)
            and folder.name not in INSTALL_FOLDERS
        ):
            if not isinstance(finder := get_importer(entry), _Sealed) and finder:
                finder = sys.path_importer_cache[entry] = _Sealed(folder, finder)  # type: ignore[arg-type]
            if isinstance(finder, _Sealed):
                finder.holders += 1
                sealed.append(entry)
    return sealed


def unseal(entries: list[str]) -> None:
    for entry in entries:
        if isinstance(finder := sys.path_importer_cache.get(entry), _Sealed):
            finder.holders -= 1
            if not finder.holders:
                del sys.path_importer_cache[entry]
