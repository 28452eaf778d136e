"""The parts of the home folder and the like that the user's programs need, and no more.

Parts are named by an allow list, since a toolchain keeps its logins beside its code. Nothing that an agent
can write decides what is shown, but for which Python a virtualenv runs on.
"""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from attrs import Factory, define

from conjure.interpreters.tools.bubblewrap import SYSTEM
from conjure.interpreters.tools.environments import is_python_environment
from conjure.interpreters.tools.protection.disk import children, follow, read_small

PROGRAMS = (
    *("python", "python3", "pytest", "uv", "uvx", "poetry", "pdm", "hatch", "tox", "nox", "ruff", "mypy"),
    *("node", "npm", "npx", "pnpm", "yarn", "bun", "deno", "cargo", "rustc", "rustup", "go", "java", "ruby"),
    *("git", "git-lfs", "pre-commit", "make", "cmake", "ninja", "just", "gcc", "clang", "rg"),
)
_PARTS = ("bin", "lib", "lib64", "libexec", "include", "share", "pyvenv.cfg")
_LIBRARIES = ("lib", "lib64", "libexec")
MAX_PROGRAMS = 300
_MORE_PARTS = {  # by what marks the kind of installation
    "conda-meta": ("ssl", "compiler_compat", "*-conda-*"),
    "bin/gofmt": ("src", "pkg", "go.env", "VERSION"),
    "bin/java": ("conf", "release"),
}
_MANAGER_PARTS = ("shims", "bin", "libexec", "plugins", "*env.d", "version")  # of pyenv, rbenv and nodenv
_PYTHON_PARTS = ("lib*/python[23]*", "lib*/libpython*", "include/python*")
_PASSED_ON = ("PYENV_VERSION", "RBENV_VERSION", "NODENV_VERSION", "RUSTUP_TOOLCHAIN")


@define
class Toolchains:
    barred: tuple[Path, ...]  # the workspace and the store: no path that touches one is followed
    shown: set[Path] = Factory(set)
    blank: set[Path] = Factory(set)  # folders inside those
    links: dict[Path, str] = Factory(dict)
    caches: set[Path] = Factory(set)  # of packages, which a download adds to
    variables: dict[str, str] = Factory(dict)
    search_path: list[Path] = Factory(list)

    def add(self, path: Path) -> Path | None:
        """Shows a path, with the links that lead to it. Returns the real one."""
        real, links = follow(path)
        if not os.path.exists(real) or any(map(self.is_barred, (real, *links))):
            return None
        self.shown.add(real)
        self.links |= links
        return real

    def add_prefix(self, prefix: Path) -> None:
        more = (
            part for mark, parts in _MORE_PARTS.items() if os.path.exists(prefix / mark) for part in parts
        )
        self.add_parts(prefix, (*_PARTS, *more))
        self.blank = {folder for folder in self.blank if not folder.is_relative_to(prefix)}
        if os.path.exists(prefix / "pyvenv.cfg"):
            self.add_base_of(prefix)

    def add_base_of(self, venv: Path) -> None:
        home = re.search(rb"(?m)^home *= *(/[^\0\r\n]*)", read_small(venv / "pyvenv.cfg") or b"")
        folders = [venv / "bin", *([Path(os.fsdecode(home[1].strip()))] if home else [])]
        for python in (folder / name for folder in folders for name in ("python", "python3")):
            self.add_python(python)

    def add_python(self, python: Path) -> None:
        """An agent may have named it. So it must be a Python, and comes without its installed packages."""
        real, links = follow(python)
        prefix, outside = real.parent.parent, {k: v for k, v in links.items() if not self.is_barred(k)}
        is_named_so = real.parent.name == "bin" and re.fullmatch(r"python[\d.]*t?", real.name)
        if not is_named_so or self.is_barred(real) or not os.path.isfile(real):
            return
        if not self.sees(real):
            if not (libraries := [path.parent for path in prefix.glob("lib*/python[23]*/os.py")]):
                return
            packages = (folder / "site-packages" for folder in libraries if not self.sees(folder))
            self.blank.update(Path(os.path.realpath(folder)) for folder in packages if folder.is_dir())
            self.add(real)
            self.add_parts(prefix, ("lib", "ssl") if os.path.isdir(prefix / "conda-meta") else ())
            self.add_parts(prefix, _PYTHON_PARTS)
        self.links |= outside

    def sees(self, real: Path) -> bool:
        return _is_system(real) or not self.shown.isdisjoint((real, *real.parents))

    def add_parts(self, prefix: Path, patterns: Iterable[str]) -> None:
        for pattern in patterns:
            for path in prefix.glob(pattern) if "*" in pattern else [prefix / pattern]:
                self.add(path)

    def is_barred(self, path: Path) -> bool:
        return any(f"{path}/".startswith(f"{folder}/") for folder in (*self.barred, "/proc", "/dev"))


def find(env: Mapping[str, str], barred: Iterable[Path], readable: Iterable[Path]) -> Toolchains:
    """Those on `env`'s PATH, what the user made `readable`, and the Python that runs our scripts."""
    found, home = Toolchains(tuple(barred)), Path(os.path.realpath(env.get("HOME") or Path.home()))
    folders = [
        Path(folder) for folder in dict.fromkeys(env["PATH"].split(os.pathsep)) if os.path.isabs(folder)
    ]
    names = set[str]()
    for path in readable:
        found.add(path)
    for folder in folders:
        real, links = follow(folder)
        if any(map(found.is_barred, (real, *links))):
            continue
        held = [name for name in PROGRAMS if os.path.isfile(folder / name)]
        names.update(held)
        if folder.name == "shims":
            _add_manager(found, folder.parent)
        else:
            for name in held:
                _add_program(found, folder / name, home)
        if found.sees(real) or any(folder / name in (*found.links, *found.shown) for name in held):
            found.links |= links
            found.search_path.append(folder)
    _add_homes(found, names, env, home)
    found.add_python(own_python())
    found.variables |= {name: env[name] for name in _PASSED_ON if env.get(name)}
    return found


def own_python() -> Path:
    return Path(os.path.realpath(getattr(sys, "_base_executable", sys.executable)))


def _add_manager(found: Toolchains, root: Path) -> None:
    if os.path.isdir(root / "libexec") and os.path.isdir(root / "versions"):
        found.add_parts(root, _MANAGER_PARTS)
        for version in children(root / "versions"):
            found.add_prefix(version)


def _add_program(found: Toolchains, program: Path, home: Path) -> None:
    real, links = follow(program)
    if any(map(found.is_barred, (real, *links))):
        return
    for folder in {Path(os.path.realpath(program.parent)), real.parent}:
        if folder.name == "bin" and not found.sees(folder) and _is_installation(folder.parent, found, home):
            _add_installation(found, folder.parent)
    if packages := [folder for folder in real.parents if folder.name == "node_modules"]:
        found.add(packages[-1])
    found.add_python(real)
    # A script of the user's own, as in ~/bin, may hold a token.
    if found.sees(real) or _is_compiled(real):
        found.add(program)


def _add_installation(found: Toolchains, prefix: Path) -> None:
    """One with no libraries may be the user's own collection, so only its compiled programs are shown."""
    if is_python_environment(prefix) or any(os.path.isdir(prefix / name) for name in _LIBRARIES):
        return found.add_prefix(prefix)
    for program in filter(_is_compiled, filter(os.path.isfile, children(prefix / "bin")[:MAX_PROGRAMS])):
        found.add(program)
    return None


def _is_installation(prefix: Path, found: Toolchains, home: Path) -> bool:
    """And not a folder in which the user keeps all sorts of things."""
    is_mixed = prefix == home / ".local" or any(path.is_relative_to(prefix) for path in (home, *found.barred))
    return not is_mixed and (is_python_environment(prefix) or not os.path.exists(prefix / ".git"))


def _add_homes(found: Toolchains, names: set[str], env: Mapping[str, str], home: Path) -> None:
    """What a program would look for below HOME, which in the sandbox is another folder."""
    data = Path(env.get("XDG_DATA_HOME") or home / ".local/share")
    for program, variable, default, parts in (
        ("uv", "UV_PYTHON_INSTALL_DIR", data / "uv/python", ("*python-*", "pypy-*")),
        ("rustup", "RUSTUP_HOME", home / ".rustup", ("toolchains", "settings.toml", "update-hashes")),
        ("cargo", "CARGO_HOME", home / ".cargo", ("registry", "git")),
    ):
        folder, before = Path(env.get(variable) or default).absolute(), set(found.shown)
        found.add_parts(folder, parts if program in names else ())
        if added := found.shown - before:
            found.variables[variable] = str(folder)
            found.caches |= added if program == "cargo" else set()


def _is_system(path: Path) -> bool:
    return f"{path}/".startswith(tuple(f"{folder}/" for folder in SYSTEM))


def _is_compiled(program: Path) -> bool:
    try:
        with program.open("rb") as file:
            return file.read(4) == b"\x7fELF"
    except OSError:
        return False
