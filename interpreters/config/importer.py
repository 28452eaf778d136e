"""Runs the code beside a config for one session, from the text that was read when the session opened."""

import builtins
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any

from conjure.interpreters.config.code import Source, import_root, read_code
from conjure.interpreters.config.model import Config

_numbers = count(1)


class SessionImporter(MetaPathFinder):
    """Its modules live under a package of their own, so two sessions may each have a `tools.py`.

    The folder never joins `sys.path`, where any file that an agent wrote could answer an import.
    """

    def __init__(self, folder: Path, sources: Mapping[str, Source]) -> None:
        self._folder, self._sources = folder, sources
        self._package = f"conjure_session_{next(_numbers)}"
        # What the application could import for itself is its own module, and may hold its state.
        self._private = {
            name for name in sources if "." not in name and import_root(name) != folder.resolve()
        }

    @classmethod
    def of(cls, config: Config) -> "SessionImporter":
        return cls(config.folder, read_code(config).sources)

    def __reduce__(self) -> tuple[Callable[..., "SessionImporter"], tuple[Any, ...]]:
        return SessionImporter, (self._folder, self._sources)

    def import_module(self, name: str) -> ModuleType:
        if self._private and self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        importlib.invalidate_caches()
        return importlib.import_module(self._qualified(name))

    def close(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            for name in [name for name in list(sys.modules) if name.partition(".")[0] == self._package]:
                del sys.modules[name]

    def _qualified(self, name: str) -> str:
        return f"{self._package}.{name}" if name.partition(".")[0] in self._private else name

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        """The `import` statement of the session's own modules."""
        if level or self._qualified(name) == name:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(self._qualified(name), globals, locals, fromlist)
        return module if fromlist else sys.modules[self._qualified(name.partition(".")[0])]

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != self._package:
            return None
        if not name:
            return ModuleSpec(fullname, None, is_package=True)
        if (source := self._sources.get(name)) is None:
            why = "conjure loads only the files that import statements name"
            raise ModuleNotFoundError(f"No module named {name!r} ({why})", name=fullname)
        spec = ModuleSpec(fullname, _Loader(fullname, source, self._import), origin=str(source.path))
        spec.has_location = True
        spec.submodule_search_locations = [str(source.path.parent)] if source.is_package else None
        return spec


class _Loader(SourceFileLoader):
    """The ordinary one, which also finds a package's data files, but for where the code comes from."""

    def __init__(self, name: str, source: Source, importing: Callable[..., ModuleType]) -> None:
        super().__init__(name, str(source.path))
        self._source, self._importing = source, importing

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._importing}
        exec(compile(self._source.code, self.path, "exec", dont_inherit=True), vars(module))
