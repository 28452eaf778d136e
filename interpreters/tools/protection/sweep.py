"""Undoes what mounts cannot prevent: a new file that will be obeyed, and a link that was replaced.

Mounting over an absent path would leave an empty conjure.yaml or .mcp.json in the user's folder.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from attrs import evolve

from conjure.interpreters.tools.base import ToolError
from conjure.interpreters.tools.protection import git, stand_ins
from conjure.interpreters.tools.protection.disk import follow, link_target, open_folder, status
from conjure.interpreters.tools.protection.names import BLOCKED, Rule
from conjure.interpreters.tools.protection.rules import Rules
from conjure.interpreters.tools.protection.scan import scan
from conjure.interpreters.tools.protection.survey import Baseline, entries, obeyed_by_git, stores


class Sweep:
    """Follows no link and trusts no setting that the command made, which could point at the user's work."""

    def __init__(self, baseline: Baseline) -> None:
        self.notices: list[str] = []
        self.kept: set[Path] = set()  # the harmless parts of new repositories
        self._baseline, self._root = baseline, baseline.reach()

    def run(self) -> "Sweep":
        baseline, rules = self._baseline, self._baseline.rules
        found = scan(self._root, stores(rules), with_packages=True, reopen=self._reopen)
        for link, target in baseline.links.items():
            if link.is_relative_to(self._root) and link_target(link) != target and not baseline.trusts(link):
                self._restore(link, target)
        self._check(rules, [*rules.paths, *found.listed])
        for path in found.listed:
            if not baseline.trusts(path) and rules.rule(path) and stand_ins.is_stand_in(path):
                self._remove_copy(path)
            # A relative core.hooksPath of the user's applies to a new worktree too.
            if (path in self.kept or path / "config" in self.kept) and (named := dict(obeyed_by_git(path))):
                named = {Path(os.path.normpath(place)): rule for place, rule in named.items()}
                self._check(evolve(rules, paths=named), list(named))
        if found.gap:
            self.notices.append(f"The workspace could not be checked in full, because {found.gap}.")
        return self

    def _check(self, rules: Rules, paths: list[Path]) -> None:
        for path in sorted(set(paths)):
            if ".." in path.parts or self._root not in path.parents or self._baseline.trusts(path):
                continue
            if links := follow(path)[1]:
                first = next(iter(links))
                if first not in self._baseline.links and Rule.OBEYED in rules.rule(path):
                    self._block(first)
                continue
            for entry, rule in entries(rules, [path]):
                if Rule.OBEYED in rule and not self._baseline.trusts(entry):
                    self._judge(entry, rule)

    def _judge(self, path: Path, rule: Rule) -> None:
        if (link := link_target(path)) is not None and link == self._baseline.links.get(path):
            return
        remainder = b""
        with suppress(ToolError):
            if git.is_harmless(path) and self._leads_to_surveyed(path):
                return self.kept.add(path)
            remainder = git.harmless_part(path) if Rule.GIT_CONFIG in rule and link is None else b""
        self._block(path, remainder)

    def _leads_to_surveyed(self, path: Path) -> bool:
        """A git directory elsewhere, such as in another session's workspace, may not have been checked."""
        rules, target = self._baseline.rules, Path(os.path.normpath(git.pointed_at(path)))
        return path.name != ".git" or (rules.holds(target) and not rules.rule(target))

    def _block(self, path: Path, remainder: bytes = b"") -> None:
        with self._reporting(path), open_folder(path.parent) as folder:
            _permit(path.parent)
            aside = _move_aside(path, folder)
            self.notices.append(f"{self._show(path)} is protected, so it was moved to {aside}.")
            if remainder:
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                with open(os.open(path.name, flags, 0o666, dir_fd=folder), "wb") as file:
                    file.write(remainder)
                self.kept.add(path)

    def _remove_copy(self, path: Path) -> None:
        """It would pass for the real file, and could not be removed later."""
        with self._reporting(path), open_folder(path.parent) as folder:
            os.unlink(path.name, dir_fd=folder)
            self.notices.append(f"{self._show(path)} was not copied, since the original is hidden.")

    def _restore(self, link: Path, target: str) -> None:
        with self._reporting(link), open_folder(link.parent) as folder:
            _permit(link.parent)
            if os.path.lexists(link):
                _move_aside(link, folder)
            os.symlink(target, link.name, dir_fd=folder)
            self.notices.append(f"The link {self._show(link)} is protected, so it was put back.")

    @contextmanager
    def _reporting(self, path: Path) -> Iterator[None]:
        """One failure must not keep the rest from being swept."""
        try:
            yield
        except OSError as error:
            self.notices.append(
                f"{self._show(path)} is protected, but could not be set right: {error.strerror}."
            )

    def _reopen(self, folder: Path) -> None:
        """`chmod 311` would hide what a folder holds from us, but not from git."""
        if not self._baseline.trusts(folder):
            _permit(folder)

    def _show(self, path: Path) -> str:
        return str(path.relative_to(self._root))


def _move_aside(path: Path, folder: int) -> str:
    aside = path.name + BLOCKED
    if os.path.lexists(path.with_name(aside)):
        aside = f"{path.name}.{os.urandom(4).hex()}{BLOCKED}"
    os.rename(path.name, aside, src_dir_fd=folder, dst_dir_fd=folder)
    return aside


def _permit(folder: Path) -> None:
    found = status(folder)
    if found and stat.S_ISDIR(found.st_mode) and found.st_mode & stat.S_IRWXU != stat.S_IRWXU:
        with suppress(OSError, NotImplementedError), open_folder(folder.parent) as parent:
            mode = stat.S_IMODE(found.st_mode) | stat.S_IRWXU
            os.chmod(folder.name, mode, dir_fd=parent, follow_symlinks=False)
