"""Finds the Python files that a config names, and those that they import. It runs none of them."""

import dis
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import cache_from_source, find_spec, resolve_name
from pathlib import Path
from pkgutil import iter_modules
from types import CodeType

from attrs import Factory, define, frozen

from conjure.interpreters.config.model import DELIBERATIONS, Config
from conjure.support.errors import ConfigError

MAX_MODULES = 5000
INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})
# What Python and our libraries import if it is there.
OPTIONAL_IMPORTS = (
    *("sitecustomize", "usercustomize", "annotationlib", "backports", "org"),
    *("linkify_it", "hyperscan", "re2"),
    *("aiohttp", "brotli", "brotlicffi", "h2", "socksio", "trio", "zstandard", "chardet", "simplejson"),
    *("a2wsgi", "httptools", "uvloop", "watchfiles", "websockets", "wsproto", "email_validator", "colorama"),
    *("fqdn", "isoduration", "jsonpointer", "rfc3339_validator", "rfc3986_validator", "rfc3987"),
    *("rfc3987_syntax", "uri_template", "webcolors", "pvectorc", "numpy", "pandas", "IPython"),
)


@frozen
class Source:
    path: Path
    code: bytes  # empty for a package that is only a folder
    is_package: bool


@define
class Code:
    """`sources` holds the modules beside the config. `paths` has every place that decides what would run."""

    sources: dict[str, Source] = Factory(dict)
    paths: set[Path] = Factory(set)


def code_paths(config: Config) -> frozenset[Path]:
    """Absent ones count too, since a file put there would be imported. So does the running program."""
    return frozenset({*read_code(config).paths, *_shadows(config), *module_paths("__main__")})


def module_paths(name: str) -> set[Path]:
    """The files of a module that this process has loaded, and of all that it imports."""
    module = sys.modules.get(name)
    if not (file := getattr(module, "__file__", None)) or INSTALL_FOLDERS & set(Path(file).parts):
        return set()
    path, spec = Path(file).resolve(), getattr(module, "__spec__", None)
    name = spec.name if spec else path.stem
    if name.partition(".")[0] == "conjure":
        return set()
    folder = path.parents[min(name.count(".") + (path.stem == "__init__"), len(path.parents) - 1)]
    source = Source(path, path.read_bytes() if path.is_file() else b"", path.stem == "__init__")
    return {path, *_read_modules(folder, [name, *_imports(source, name)]).paths}


def _shadows(config: Config) -> Iterator[Path]:
    """A program's folder leads `sys.path`, so its next start would run a new `json.py` there."""
    sections = (config.root, config.org, config.workflow)
    workspaces = {config.resolve(one.sandbox_dir) for one in sections if one and one.sandbox_dir}
    entries = {Path(entry).resolve() for entry in sys.path}
    installed = {entry for entry in entries if entry.name in INSTALL_FOLDERS}
    for entry in entries - installed:
        if any(map(entry.is_relative_to, workspaces)):
            libraries = (module.name for module in iter_modules(map(str, installed)))
            for name in {*sys.stdlib_module_names, *libraries, *OPTIONAL_IMPORTS}:
                paths = (entry / f"{name}.py", entry / f"{name}.pyc", entry / name / "__init__.py")
                yield from () if any(map(os.path.exists, paths)) else paths


def read_code(config: Config) -> Code:
    named = [path for paths in config.python_tools.values() for path in paths]
    if config.org and config.org.deliberation not in DELIBERATIONS:
        named.append(config.org.deliberation)
    return _read_modules(config.folder.resolve(), [path.partition(":")[0] for path in named])


def _read_modules(folder: Path, names: list[str]) -> Code:
    found, seen = Code(), set[str]()
    while names:
        for name in _with_parents(names.pop()):
            if name not in seen:
                seen.add(name)
                names += _read_module(found, folder, name)
        if len(found.sources) > MAX_MODULES:
            raise ConfigError(
                f"The config's code imports over {MAX_MODULES:,} files. Install it as a package."
            )
    return found


def import_root(name: str) -> Path | None:
    """The folder from which this process would import a top-level name, if it could."""
    with suppress(ImportError, ValueError):
        if spec := find_spec(name):
            place = next(iter(spec.submodule_search_locations or ()), spec.origin)
            return Path(place).parent.resolve() if place else None
    return None


def _with_parents(name: str) -> Iterator[str]:
    parts = name.split(".")
    if all(part and "/" not in part for part in parts):
        yield from (".".join(parts[:count]) for count in range(1, len(parts) + 1))


def _read_module(found: Code, folder: Path, name: str) -> list[str]:
    """Returns the names that the module imports."""
    top = name.partition(".")[0]
    root = import_root(top)
    if top in sys.stdlib_module_names or top == "conjure" or (root and INSTALL_FOLDERS & set(root.parts)):
        return []
    for base in dict.fromkeys((folder, root or folder)):
        stem = base.joinpath(*name.split("."))
        if stem.parent.is_dir():
            files = [stem / "__init__.py", stem.with_name(f"{stem.name}.py")]
            found.paths.update(files)
            if base == root:  # the ordinary import also trusts compiled copies
                found.paths.update(Path(cache_from_source(file)) for file in files if file.is_file())
            if source := _source(files, is_elsewhere=root not in (None, base)):
                found.sources |= {name: source} if base == folder else {}
                return _imports(source, name)
    return []


def _source(files: list[Path], *, is_elsewhere: bool) -> Source | None:
    package, module = files
    for path in files:
        try:
            return Source(path, path.read_bytes(), path is package)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            continue
        except OSError as error:
            raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    return Source(package, b"", True) if module.with_suffix("").is_dir() and not is_elsewhere else None


def _imports(source: Source, name: str) -> list[str]:
    """Those inside functions too, which would otherwise be read after agents have been at work."""
    try:
        # Not ast.parse, which in Python 3.11 fails if another thread is parsing too.
        blocks = [compile(source.code, source.path, "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):  # the import itself will report it
        return []
    names, package = list[str](), name if source.is_package else name.rpartition(".")[0]
    if source.is_package and "__all__" in blocks[0].co_names:  # `import *` loads the modules that it lists
        constants = (
            one for value in blocks[0].co_consts for one in (value if type(value) is tuple else (value,))
        )
        names += [f"{name}.{one}" for one in constants if isinstance(one, str) and one.isidentifier()]
    for block in blocks:  # it grows as functions and classes are found
        blocks += [value for value in block.co_consts if isinstance(value, CodeType)]
        steps = [step for step in dis.get_instructions(block) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with suppress(ImportError):
                    base = resolve_name("." * level.argval + step.argval, package)
                    names += [base, *(f"{base}.{member}" for member in members.argval or () if member != "*")]
    return names
