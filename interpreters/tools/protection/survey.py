"""What is protected in a workspace right now, under whatever names links and git's settings give it."""

import os
import stat
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from attrs import evolve, frozen

from conjure.interpreters.tools.protection import git
from conjure.interpreters.tools.protection.disk import (
    children,
    follow,
    holds_anything,
    is_real_folder,
    status,
)
from conjure.interpreters.tools.protection.names import BLOCKED, GIT_CONFIG, GIT_NAMES, Rule, fold
from conjure.interpreters.tools.protection.rules import Rules
from conjure.interpreters.tools.protection.scan import PACKAGE_FOLDERS, Scan, scan

MAX_FOLLOWED = 200_000


@frozen
class Survey:
    rules: Rules  # with every path that was found
    present: Mapping[Path, Rule]  # real paths that exist; a folder stands for what it holds
    links: Mapping[Path, str]  # those that lead to something protected
    gap: str | None  # why it is incomplete
    listed: Sequence[Path]  # every name of interest, protected or not
    environments: Sequence[Path]


@frozen(eq=False)
class Baseline:
    """How things stood when a command began."""

    root: Path  # where the command can write
    rules: Rules
    trusted: Mapping[Path, int]  # what no agent made, with the inode of the folder that holds it
    links: Mapping[Path, str]
    root_inode: int

    def reach(self) -> Path:
        """Another command may have moved the folder, with this one still at work in it."""
        found = status(self.root)
        return self.root if found and found.st_ino == self.root_inode else self.rules.top

    def trusts(self, path: Path) -> bool:
        """Not by the file's own inode, which changes when the user saves it in an editor."""
        return any(
            place in self.trusted and self.trusted[place] == folder_inode(place)
            for place in (path, *path.parents)
        )

    def suspects(self, path: Path) -> bool:
        """Whether the command may have planted this."""
        if not path.is_relative_to(self.reach()) or path in self.links or self.trusts(path):
            return False
        if fold(path.name) in GIT_NAMES:  # it can make a git directory look like none for an instant
            return not self.rules.exempts(path)
        return Rule.OBEYED in self.rules.rule(path)


# Of every session in this process, so that no command takes what another has planted for the user's own.
RUNNING: list[Baseline] = []
LOCK = threading.RLock()


def folder_inode(path: Path) -> int:
    return found.st_ino if (found := status(path.parent)) else -1


def stores(rules: Rules) -> list[Path]:
    return [path for path, rule in rules.paths.items() if Rule.STORE in rule]


def survey(rules: Rules, *, with_packages: bool = False) -> Survey:
    rules.exempts(rules.top)  # a bad pattern is named even where nothing is protected
    with LOCK:
        found = scan(rules.top, stores(rules), with_packages=with_packages)
        paths = dict(rules.paths)
        for baseline in RUNNING:  # its command may have removed a link for the moment
            if baseline.rules.top == rules.top and baseline.rules.unprotect == rules.unprotect:
                paths = dict(baseline.rules.paths) | paths
        follower = _Follower(evolve(rules, paths=paths))
        follower.follow_all(found)
        rules = evolve(rules, paths=follower.paths)
        present = dict(entries(rules, sorted(follower.real)))
        gap = found.gap or follower.gap
        return Survey(rules, present, follower.links, gap, found.listed, found.environments)


def entries(rules: Rules, paths: Iterable[Path]) -> Iterator[tuple[Path, Rule]]:
    """Those of the paths that are there and protected, with a partly exempt folder taken apart."""
    for path in paths:
        if holds_anything(path) and (rule := rules.rule(path)):
            if is_real_folder(path) and rules.is_split(path):
                yield from entries(rules, children(path))
            else:
                yield path, rule


def obeyed_by_git(path: Path) -> Iterator[tuple[Path, Rule]]:
    """What the repository of a `.git`, or of a bare repository's config, makes git read and run."""
    name = fold(path.name)
    if name == ".git":
        git_dir = git.pointed_at(path)
    elif name == "config" and fold(path.parent.name) != ".git" and git.is_git_dir(path.parent):
        git_dir = path.parent
    else:
        return
    configs, programs = git.configs_and_programs(git_dir, path.parent)
    yield from ((config, GIT_CONFIG) for config in configs)
    yield from ((program, Rule.OBEYED) for program in programs)


def _worth_following(paths: Mapping[Path, Rule]) -> list[tuple[Path, Rule]]:
    """Thousands may be modules that do not exist, with no link on the way to them."""

    @cache
    def is_plain(folder: str) -> bool:
        return not folder or (
            is_plain(folder.rpartition("/")[0]) and not (exists(folder) and os.path.islink(folder))
        )

    def exists(path: str) -> bool:
        return os.access(path, os.F_OK, follow_symlinks=False)

    named = ((str(item[0]), item) for item in paths.items())
    return [
        item for path, item in named if ".." in path or not is_plain(path.rpartition("/")[0]) or exists(path)
    ]


class _Follower:
    """Passes each rule on to the targets of links, and to a file's other names."""

    def __init__(self, rules: Rules) -> None:
        self.paths = dict(rules.paths)
        self.real: set[Path] = set()
        self.links: dict[Path, str] = {}
        self.gap: str | None = None
        self._rules = rules
        self._shared: dict[tuple[int, int], Rule] = {}  # files with several names, by device and inode
        self._todo = _worth_following(rules.paths)

    def follow_all(self, found: Scan) -> None:
        rules, seen = self._rules, set[tuple[Path, Rule]]()
        self._todo += ((folder, Rule.HIDDEN | Rule.UNLISTED) for folder in found.unlisted)
        self._todo += ((path, rule) for path in found.listed if (rule := rules.rule(path)))
        above = (folder / ".git" for folder in rules.top.parents)
        for path in (*found.listed, *filter(os.path.lexists, above)):
            config = path / "config" if is_real_folder(path) else path
            if not any(baseline.suspects(config) for baseline in RUNNING):
                self._todo += obeyed_by_git(path)
        while self._todo and len(seen) < MAX_FOLLOWED:
            if (item := self._todo.pop()) not in seen:
                seen.add(item)
                self._follow(*item)
        if self._todo:
            self.gap = f"it holds over {MAX_FOLLOWED:,} protected files"
        for path, file in found.names_of({inode for _, inode in self._shared}):
            if rule := self._shared.get((file.st_dev, file.st_ino), Rule.NONE):
                self._add(path, rule)

    def _follow(self, path: Path, rule: Rule) -> None:
        if self._is_exempt(path, rule):
            return
        real, links = follow(path)
        if links and (
            path.name.endswith(BLOCKED) or any(b.suspects(link) for b in RUNNING for link in links)
        ):
            return
        if os.path.islink(real):  # a loop leads to nothing
            return
        self.links |= {link: target for link, target in links.items() if self._rules.holds(link)}
        if not (fold(path.name) == ".git" and os.path.isdir(real)):  # git must still write there
            if self._rules.holds(real):
                self._add(real, rule)
            self._look_inside(real, rule)

    def _is_exempt(self, path: Path, rule: Rule) -> bool:
        rules = self._rules
        return (
            rules.holds(path) and ".." not in path.parts and not evolve(rules, paths={path: rule}).rule(path)
        )

    def _add(self, real: Path, rule: Rule) -> None:
        self.paths[real] = self.paths.get(real, Rule.NONE) | rule
        self.real.add(real)

    def _look_inside(self, path: Path, rule: Rule) -> None:
        """Notes the hard links and queues the symbolic links of a file, or in a folder."""
        waiting = [path]
        for _ in range(MAX_FOLLOWED):
            if not waiting:
                return
            if (found := status(place := waiting.pop())) is None:
                continue
            if stat.S_ISLNK(found.st_mode):
                self._todo.append((place, rule))
            elif stat.S_ISREG(found.st_mode) and found.st_nlink > 1:
                self._shared[found.st_dev, found.st_ino] = rule
            elif stat.S_ISDIR(found.st_mode) and self._rules.holds(place):
                is_skipped = place.name in (*PACKAGE_FOLDERS, ".conjure") or Rule.STORE in self.paths.get(
                    place, rule
                )
                waiting += () if is_skipped else children(place)
        self.gap = f"it holds over {MAX_FOLLOWED:,} protected files"
