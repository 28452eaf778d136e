"""A project's virtualenvs and `node_modules`, and how a copy uses the original's where nothing is mounted."""

import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from conjure.interpreters.tools.protection.disk import children, is_real_folder, open_folder, read_small
from conjure.interpreters.tools.protection.scan import ENVIRONMENT_MARKS

USUAL_NAMES = (".venv", "venv", "env", ".env")
LINKED = ".conjure-links"  # marks a folder that `link_into` made
_LINKING = threading.Lock()


def is_python_environment(folder: Path) -> bool:
    return any(os.path.exists(folder / mark) for mark in ENVIRONMENT_MARKS)


def is_vacant(place: Path) -> bool:
    """Whether a copy has nothing of its own there, and no link on the way."""
    if os.path.realpath(place) != str(place):
        return False
    nearest = next(folder for folder in (place, *place.parents) if os.path.exists(folder))
    is_unused = nearest != place or os.path.exists(place / LINKED) or not children(place)
    return is_real_folder(nearest) and is_unused


def outermost(folders: Iterable[Path]) -> list[Path]:
    kept: list[Path] = []
    for folder in sorted(folders):
        kept += [] if kept and folder.is_relative_to(kept[-1]) else [folder]
    return kept


def project_venv(levels: Sequence[Path], found: Iterable[Path], active: str | None) -> Path | None:
    """The one whose programs come first: in the nearest of `levels`, the user's active one or the usual."""
    known = sorted(found)
    for level in levels:
        options = [*([Path(active)] if active else []), *(level / name for name in USUAL_NAMES), *known]
        if venvs := [one for one in options if one.parent == level and is_python_environment(one)]:
            return venvs[0]
    return None


def activation(venv: Path | None, search_path: Iterable[str | Path]) -> dict[str, str]:
    first = [venv / "bin"] if venv else []
    variables = {"PATH": os.pathsep.join(dict.fromkeys(map(str, (*first, *search_path))))}
    if venv:
        variables["VIRTUAL_ENV" if os.path.exists(venv / "pyvenv.cfg") else "CONDA_PREFIX"] = str(venv)
    return variables


def link_into(copy: Path, original: Path, places: Iterable[Path]) -> list[Path]:
    """Fills each place with links to the original's environment. Returns the copy's folders for PYTHONPATH.

    A place is a real folder that ignores itself: a link named `.venv` would pass for the agent's work.
    """
    code: list[Path] = []
    for place in places:
        source = original / place.relative_to(copy)
        with _LINKING, open_folder(place, create=True) as folder:
            for name in (LINKED, ".gitignore"):
                with suppress(FileExistsError):
                    descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder)
                    with open(descriptor, "w") as file:
                        file.write("*\n")
            _link_entries(source, place, original, copy)
        editable = (path for path in _editable(source) if path.is_relative_to(original))
        code += (copy / path.relative_to(original) for path in editable if not path.is_relative_to(source))
    return list(dict.fromkeys(code))


def _link_entries(source: Path, place: Path, original: Path, copy: Path) -> None:
    """A package of the project's own, as npm's workspaces link it, leads to the copy's."""
    with open_folder(place, create=True) as folder:
        for entry in children(source):
            if entry.name.startswith("@") and is_real_folder(entry):
                _link_entries(entry, place / entry.name, original, copy)
                continue
            real = Path(os.path.realpath(entry))
            is_own = real.is_relative_to(original) and entry.is_symlink()
            target = copy / real.relative_to(original) if is_own else entry
            with suppress(FileExistsError):
                os.symlink(target, entry.name, dir_fd=folder)


def _editable(venv: Path) -> Iterator[Path]:
    """The folders that `.pth` files add, and those whose modules an editable install's finder names."""
    for packages in venv.glob("lib/python*/site-packages"):
        for file in sorted(packages.glob("*.pth")):
            lines = os.fsdecode(read_small(file) or b"").splitlines()
            paths = (line.strip() for line in lines if line.startswith(("/", ".")))
            yield from (Path(os.path.realpath(packages / path)) for path in paths)
        for file in sorted(packages.glob("_*editable*.py")):
            for path in re.findall(r"""['"](/[^'"\n]+)['"]""", os.fsdecode(read_small(file) or b"")):
                yield Path(os.path.realpath(path.removesuffix("/__init__.py"))).parent
