"""Finds and reads the AGENTS.md and CLAUDE.md that apply to an agent. It blocks.

Agents can write these files. So a link or an import leads only to what its writer could have read: into its
own folder, or into that of the agent who is told.
"""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path

from attrs import frozen

from conjure.effects.turns.instructions import CUT, MAX_BYTES, NAMES, fitted
from conjure.interpreters.system.text import MAX_FILE_BYTES
from conjure.interpreters.tools.base import ToolError
from conjure.interpreters.tools.protection.disk import open_folder
from conjure.interpreters.tools.protection.names import Rule
from conjure.interpreters.tools.protection.policy import Protection
from conjure.interpreters.tools.text import decode
from conjure.interpreters.tools.workspace import Workspace

MAX_MENTIONS = 256  # of one file, which may be people's names as well
MAX_IMPORTS = 32
MAX_IMPORT_DEPTH = 5
NOT_TEXT = "[Left out: this file is not text. Tell the user to save it as UTF-8.]"
_CODE = re.compile(r"(?ms)^[ \t]*+(```|~~~).*?(?:^[ \t]*+\1|\Z)|`[^`\n]*+`")
_IMPORT = re.compile(r"(?<!\S)@((?:\\ |\S){1,300})")


@frozen
class _Tree:
    """The root's workspace, or a copy of it."""

    top: Path
    protection: Protection

    @cached_property
    def workspace(self) -> Workspace:
        return Workspace(self.top, self.protection)

    def read(self, path: Path, reach: Path) -> tuple[Path, str] | None:
        """Where a path below the top leads, and the text there."""
        with suppress(ToolError, OSError, ValueError):
            if (named := self.top / path).is_file():
                real = self.workspace.resolve(str(path))
                if real.is_relative_to(named.parent) or real.is_relative_to(self.top / reach):
                    return real.relative_to(self.top), _text_of(real)
        return None


class Instructions:
    def __init__(
        self, user_top: Path, top: Path, folder: str, protection: Protection, clean: Callable[[str], str]
    ) -> None:
        """`top` is `user_top` or a copy of it, and the agent's `folder` is relative to that."""
        self._user_top, self._top, self._folder = user_top, top, Path(folder)
        self._protection, self._clean = protection, clean
        # A copy lacks what git ignores, as it often does a CLAUDE.md.
        self._trees = [_Tree(place, protection) for place in dict.fromkeys((top, user_top))]

    def opening(self, *, with_repository: bool) -> dict[str, str]:
        """Those of the agent's folder and of each above it, by path from the agent's folder."""
        above = self._above_the_top() if with_repository else ()
        return self._collect([*above, *self._within([*reversed(self._folder.parents), self._folder])], {})

    def below(self, files: Iterable[str], known: Mapping[str, str]) -> dict[str, str]:
        """Those on the way down to these files that the agent has not been given."""
        root, folders = self._top / self._folder, set[Path]()
        for file in files:
            if (path := Path(os.path.realpath(root / file))).is_relative_to(root):
                folders.update(self._folder / part for part in path.relative_to(root).parents[:-1])
        new = (part for part in folders if not any(self._name(part / name) in known for name in NAMES))
        return self._collect(self._within(sorted(new)), known)

    def _name(self, path: Path) -> str:
        here = self._top / self._folder
        return self._clean(os.path.relpath(self._top / path, here))

    def _collect(self, files: Iterable[tuple[Path, str]], known: Mapping[str, str]) -> dict[str, str]:
        found, texts = dict[str, str](), {"", *known.values()}
        for path, text in files:
            text = self._clean(text)  # before a cut can part a secret
            if text not in texts and self._name(path) not in known:
                found[self._name(path)] = text
                texts |= {text} - {CUT, NOT_TEXT}
        return fitted(found, MAX_BYTES)

    def _within(self, folders: Iterable[Path]) -> Iterator[tuple[Path, str]]:
        queue = deque((folder / name, 0) for folder in folders for name in NAMES)
        seen, imports = set[Path](), 0
        while queue:
            path, depth = queue.popleft()
            found = next(filter(None, (tree.read(path, self._folder) for tree in self._trees)), None)
            if found is None or (imports := imports + bool(depth)) > MAX_IMPORTS:
                continue
            real, text = found
            yield path, text
            if (depth or path.name == "CLAUDE.md") and depth < MAX_IMPORT_DEPTH and real not in seen:
                seen.add(real)
                queue += ((wanted, depth + 1) for wanted in islice(self._imports(real, text), MAX_MENTIONS))

    def _imports(self, file: Path, text: str) -> Iterator[Path]:
        for written in dict.fromkeys(_IMPORT.findall(_CODE.sub(" ", text[:MAX_BYTES]))):
            name = written.replace("\\ ", " ").partition("#")[0].rstrip(".,;:!?)")
            path = Path(os.path.normpath(file.parent / name))
            is_near = path.is_relative_to(file.parent) or path.is_relative_to(self._folder)
            if is_near and not path.is_absolute() and ".." not in path.parts:
                yield path

    def _above_the_top(self) -> Iterator[tuple[Path, str]]:
        """Up to the top of the repository. A home is no project, even if its settings are kept in git."""
        top, home = self._user_top, Path(os.path.realpath(Path.home()))
        places = list(takewhile(lambda place: not home.is_relative_to(place), (top, *top.parents)))
        steps = next((n for n, place in enumerate(places) if os.path.lexists(place / ".git")), 0)
        rules = self._protection.rules(places[steps] if steps else top)
        for path in (Path(*[".."] * n, name) for n in range(steps, 0, -1) for name in NAMES):
            file = Path(os.path.normpath(top / path))
            with suppress(OSError):  # no survey reaches here, so a second name might be a protected one
                is_plain = file.is_file() and file.lstat().st_nlink == 1
                if is_plain and Rule.HIDDEN not in rules.rule(file) | rules.rule(top):
                    yield path, _text_of(file)


def _text_of(path: Path) -> str:
    """No link is followed."""
    with open_folder(path.parent) as folder:
        descriptor = os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    with open(descriptor, "rb") as file:
        data = file.read(MAX_FILE_BYTES + 1) or b""
    if len(data) > MAX_FILE_BYTES:
        return CUT
    return re.sub("\r\n?", "\n", decoded.text).strip() if (decoded := decode(data)) else NOT_TEXT
