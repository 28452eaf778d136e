"""Glob and Grep."""

import asyncio
import json
import os
import re
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import deque
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from conjure.interpreters.config.masking import Secrets
from conjure.interpreters.system.processes import child_process
from conjure.interpreters.tools import line_matcher
from conjure.interpreters.tools.base import MAX_OUTPUT, ToolError
from conjure.interpreters.tools.line_matcher import MAX_MATCHES
from conjure.interpreters.tools.text import decode, with_lf
from conjure.interpreters.tools.workspace import BULKY_FOLDERS, Workspace

GREP_TIMEOUT_S = 30.0
MAX_ENTRIES = 200_000
MAX_ALTERNATIVES = 256
MAX_PATTERN_CHARS = 2000
MAX_GREP_FILE_BYTES = 16 * 1024 * 1024
OVERVIEW_CHARS = 400
MAX_NAMESAKES = 3
BATCH_CHARS = 1024 * 1024

Pattern = tuple[str, ...]  # the segments of a glob that are still to be matched


class Walk:
    """The files under `start` that match a glob, in name order. Links to folders are not followed."""

    def __init__(self, workspace: Workspace, start: str, pattern: str) -> None:
        self.workspace = workspace
        self.start = workspace.resolve(start)
        self.notes: list[str] = []
        if not self.start.exists():
            raise FileNotFoundError(start)
        pattern = pattern.removeprefix(f"{self.start}/")
        if pattern.startswith("/") or ".." in pattern.split("/"):
            raise ToolError("A pattern is relative to the folder searched, and cannot hold '..'.")
        if len(pattern) > MAX_PATTERN_CHARS:
            raise ToolError(f"The pattern is longer than {MAX_PATTERN_CHARS} characters. Shorten it.")
        self.patterns = {_segments(alternative) for alternative in _alternatives(pattern)}

    def __iter__(self) -> Iterator[Path]:
        if not self.start.is_dir():
            yield self.start
            return
        stack, seen = [(self.start, self.patterns)], 0
        while stack:
            folder, patterns = stack.pop()
            below = []
            for entry in self.entries(folder):
                if (seen := seen + 1) > MAX_ENTRIES:
                    self.notes.append(f"[Stopped after {MAX_ENTRIES} files. Search a smaller folder.]")
                    return
                is_folder = entry.is_dir(follow_symlinks=False)
                rest = _step(patterns, entry.name, is_folder and entry.name in BULKY_FOLDERS)
                if is_folder:
                    if any(rest) and not self.workspace.hides(folder / entry.name):
                        below.append((folder / entry.name, rest))
                elif () in rest and self.reachable(entry):
                    yield folder / entry.name
            stack += reversed(below)

    def entries(self, folder: Path) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(folder) as entries:
                return sorted(islice(entries, MAX_ENTRIES + 1), key=lambda entry: entry.name)
        except OSError as error:
            self.notes.append(f"[Skipped {self.workspace.show(folder)}: {error.strerror}.]")
            return []

    def reachable(self, entry: os.DirEntry[str]) -> bool:
        try:
            if entry.is_symlink():
                return self.workspace.resolve(entry.path).is_file()
            return entry.is_file() and not self.workspace.hides(Path(entry.path))
        except (ToolError, OSError):
            return False


def _alternatives(pattern: str) -> list[str]:
    done, todo = [], [pattern]
    while todo:
        current = todo.pop()
        if braces := re.search(r"\{([^{},]*,[^{}]*)\}", current):
            todo += [current[: braces.start()] + x + current[braces.end() :] for x in braces[1].split(",")]
        else:
            done.append(current)
        if len(done) + len(todo) > MAX_ALTERNATIVES:
            raise ToolError(f"The pattern has more than {MAX_ALTERNATIVES} alternatives.")
    return done


def _segments(pattern: str) -> Pattern:
    """A run of `**` means no more than one does, and would cost the cube of its length at each name."""
    return tuple(part for before, part in pairwise(("", *Path(pattern).parts)) if not before == part == "**")


def _step(patterns: set[Pattern], name: str, bulky: bool) -> set[Pattern]:
    """What is left of each pattern after one name. A bulky folder is entered only when it is named."""
    rest = set()
    for pattern in patterns:
        while pattern[:1] == ("**",):
            if not bulky:
                rest |= {pattern, ()} if len(pattern) == 1 else {pattern}
            pattern = pattern[1:]
        if pattern and (name == pattern[0] or (not bulky and fnmatchcase(name, pattern[0]))):
            rest.add(pattern[1:])
    return rest


def glob(workspace: Workspace, args: Mapping[str, Any]) -> str:
    walk = Walk(workspace, args.get("path", "."), args["pattern"])
    return _report([workspace.show(path) for path in islice(walk, MAX_MATCHES + 1)], walk)


def not_found(workspace: Workspace, written: str) -> ToolError:
    """Says where to look, since a model that is told only "no such file" gives up."""
    name = Path(written).name.casefold()
    namesakes = (path for path in Walk(workspace, ".", "**") if path.name.casefold() == name)
    if found := " or ".join(map(workspace.show, islice(namesakes, MAX_NAMESAKES))):
        return ToolError(f"{written} does not exist. If you meant {found}, try again with that path.")
    return ToolError(f"{written} does not exist. Paths start inside your folder, such as notes.txt.")


def overview(workspace: Workspace) -> tuple[tuple[str, ...], bool]:
    """Names from the top down, as many as fit in a prompt, and whether they are all that is not hidden."""
    walk, folders, shown = Walk(workspace, ".", "*"), deque([workspace.root]), list[str]()
    while folders:
        for entry in walk.entries(folder := folders.popleft()):
            path, is_folder = folder / entry.name, entry.is_dir(follow_symlinks=False)
            if entry.name.startswith(".") or entry.name in BULKY_FOLDERS or workspace.hides(path):
                continue
            if not (is_folder or walk.reachable(entry)):
                continue
            name = shown_name(workspace.show(path) + "/" * is_folder)
            if sum(len(one) + 2 for one in (*shown, name)) > OVERVIEW_CHARS:
                return tuple(shown), False
            if (parent := shown_name(f"{workspace.show(folder)}/")) in shown:
                shown.remove(parent)  # the path says as much
            shown.append(name)
            folders += [path] if is_folder else []
    return tuple(shown), True


def shown_name(name: str) -> str:
    """In quotes unless it is plain, so that a name cannot pass for the prompt around it."""
    return (
        name if re.fullmatch(r"[\w./+@-]+", name) else json.dumps(name, ensure_ascii=not name.isprintable())
    )


async def grep(workspace: Workspace, args: Mapping[str, Any], secrets: Secrets) -> str:
    names = args.get("glob") or "*"
    pattern = names if "/" in names else f"**/{names}"
    walk = await asyncio.to_thread(Walk, workspace, args.get("path", "."), pattern)
    batches = _batches(walk, secrets)
    found: list[str] = []
    argv = [sys.executable, "-I", "-S", line_matcher.__file__]
    try:
        async with (
            child_process(argv, stdin=PIPE, stderr=DEVNULL, limit=4 * MAX_OUTPUT) as matcher,
            asyncio.timeout(GREP_TIMEOUT_S),
        ):
            if problem := await _ask(matcher, [args["pattern"], args.get("ignore_case", False)]):
                raise ToolError(f"The pattern is not a valid regular expression: {problem}.")
            while len(found) <= MAX_MATCHES and (batch := await asyncio.to_thread(next, batches, None)):
                found += await _ask(matcher, batch)
    except TimeoutError:
        advice = f"Grep was stopped after {GREP_TIMEOUT_S:g} s. Simplify the pattern or search fewer files."
        raise ToolError("\n".join([*found, advice])) from None
    return _report(found, walk)


async def _ask(matcher: Process, question: Any) -> Any:
    assert matcher.stdin and matcher.stdout
    matcher.stdin.write(json.dumps(question).encode() + b"\n")
    if not (answer := await matcher.stdout.readline()):
        raise ToolError("The search ran out of memory or was killed. Simplify the pattern.")
    return json.loads(answer)


def _batches(walk: Walk, secrets: Secrets) -> Iterator[list[tuple[str, str]]]:
    """Masked before the search, which could otherwise spell a secret out or cut it in two."""
    workspace, batch, size = walk.workspace, [], 0
    for path in walk:
        name = workspace.show(path)
        try:
            file = decode(workspace.read(workspace.resolve(name), MAX_GREP_FILE_BYTES))
        except (ToolError, OSError) as error:
            walk.notes.append(f"[Skipped {name}: {getattr(error, 'strerror', error)}]")
            continue
        if file:
            batch.append((name, with_lf(secrets.mask(file.text))))
            size += len(file.text)
        if size > BATCH_CHARS:
            yield batch
            batch, size = [], 0
    yield batch


def _report(found: list[str], walk: Walk) -> str:
    lines = found[:MAX_MATCHES] or ["No matches."]
    if len(found) > MAX_MATCHES:
        lines.append(f"[These are the first {MAX_MATCHES} matches. Narrow the search.]")
    return "\n".join(lines + walk.notes[-20:])
