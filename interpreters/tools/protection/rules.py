"""The list, the paths that a session adds to it and the user's exemptions, for one root workspace."""

import os
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from pathlib import Path

from attrs import Factory, frozen
from pathspec import GitIgnoreSpec

from conjure.interpreters.tools.protection.names import Rule, fold, rule_by_name
from conjure.support.errors import ConfigError


@frozen
class Rules:
    """Names count from `top` down, so a child whose own folder has a protected name gains nothing."""

    top: Path
    paths: Mapping[Path, Rule] = Factory(dict)  # absolute; they need not exist or lie under `top`
    unprotect: tuple[str, ...] = ()

    def rule(self, path: Path) -> Rule:
        """That of the path and of the folders that it lies in. No link is followed."""
        found, place, relative = Rule.NONE, str(self.top).rstrip("/"), ""
        parts = self._parts(path)
        for depth, part in enumerate(parts, 1):
            if found and self._is_split(relative) and self._exempts(f"{relative}/{fold(part)}", path):
                found = Rule.NONE
            place, relative = f"{place}/{part}", f"{relative}/{fold(part)}"
            is_parent = depth < len(parts)
            own = rule_by_name(place, is_parent=is_parent)
            if relative in self._relative and not (part == ".env" and (is_parent or os.path.isdir(place))):
                own |= self._relative[relative]
            if own:
                if Rule.STORE in own:
                    return own
                if not self._exempts(relative, path):
                    found |= own
        return found

    def for_copy(self, top: Path) -> "Rules":
        """The same rules in a copy of the folder, where each `.git` is its own whatever the original's is."""
        moved = {
            top / path.relative_to(self.top): rule
            for path, rule in self.paths.items()
            if self.holds(path) and path.name != ".git"
        }
        return Rules(top, moved, self.unprotect)

    def holds(self, path: Path) -> bool:
        """Whether the path lies below `top`."""
        return bool(self._parts(path))

    def exempts(self, path: Path) -> bool:
        return self._exempts(self._key(path), path)

    def is_split(self, folder: Path) -> bool:
        """Whether an exemption names something inside this folder, which is then protected entry by entry.

        A mere `*.pem` does not reach into `.ssh`.
        """
        return self._is_split(self._key(folder)) and Rule.STORE not in self.rule(folder)

    def _is_split(self, relative: str) -> bool:
        return any(fnmatchcase(relative, folder) for folder in _folders_named(self.unprotect))

    def _exempts(self, relative: str, path: Path) -> bool:
        if not self.unprotect:
            return False
        is_folder = relative != self._key(path) or os.path.isdir(path)
        return _patterns(self.unprotect).match_file(relative[1:] + "/" * is_folder)

    def _parts(self, path: Path) -> tuple[str, ...]:
        above, parts = self.top.parts, path.parts
        return parts[len(above) :] if parts[: len(above)] == above else ()

    def _key(self, path: Path) -> str:
        return "".join(f"/{fold(part)}" for part in self._parts(path))

    @cached_property
    def _relative(self) -> dict[str, Rule]:
        found, top = dict[str, Rule](), fold(str(self.top)).rstrip("/")
        for path, rule in self.paths.items():
            if (folded := fold(str(path))).startswith(f"{top}/"):
                key = folded[len(top) :]
                found[key] = found.get(key, Rule.NONE) | rule
        return found


def _tidy(pattern: str) -> str:
    return fold(pattern[1:] if pattern.startswith("./") else pattern)


@lru_cache(maxsize=64)
def _patterns(unprotect: tuple[str, ...]) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(map(_tidy, unprotect))
    except ValueError as error:
        raise ConfigError(f"sandbox.unprotect takes patterns as in .gitignore. {error}") from None


@lru_cache(maxsize=64)
def _folders_named(unprotect: tuple[str, ...]) -> frozenset[str]:
    paths = (Path("/", _tidy(pattern)) for pattern in unprotect)
    return frozenset(str(folder).replace("/**/", "*/") for path in paths for folder in path.parents[:-1])
