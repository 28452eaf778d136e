"""Glob and Grep."""

import asyncio
import json
import os
import re
import sys
import time
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import bracex
from wcmatch import glob as wcglob

from conjure.interpreters.config.masking import Secrets
from conjure.interpreters.system import pdf
from conjure.interpreters.system.processes import child_process
from conjure.interpreters.system.staging import is_unfinished
from conjure.interpreters.tools import line_matcher
from conjure.interpreters.tools.base import MAX_OUTPUT, CallContext, ToolError, ToolOutput
from conjure.interpreters.tools.line_matcher import MAX_MATCHES
from conjure.interpreters.tools.text import decode, with_lf
from conjure.interpreters.tools.workspace import BULKY_FOLDERS, Workspace
from conjure.kernel.content import PAGE_BREAK, PICTURE
from conjure.support.values import clip

GREP_TIMEOUT_S = 30.0
WALK_TIMEOUT_S = 30.0
MAX_ENTRIES = 200_000
MAX_ALTERNATIVES = 256
MAX_PATTERN_CHARS = 2000
MAX_EXPANDED_CHARS = 20_000
MAX_GREP_FILE_BYTES = 16 * 1024 * 1024
OVERVIEW_CHARS = 400
MAX_NAMESAKES = 3
BATCH_CHARS = 1024 * 1024
FLAGS = wcglob.GLOBSTAR | wcglob.DOTGLOB


class Walk:
    """The files under `start` that match a glob, in name order. Links to folders are not followed.

    wcmatch only matches: its own walk cannot be bounded, or kept out of hidden folders.
    """

    def __init__(self, workspace: Workspace, start: str, pattern: str) -> None:
        self.workspace = workspace
        self.start = workspace.resolve(start)
        self.notes: list[str] = []
        self.has_found = False
        if not self.start.exists():
            raise FileNotFoundError(start)
        pattern = pattern.removeprefix(f"{self.start}/").removeprefix(f"{workspace.in_original(self.start)}/")
        patterns = _alternatives(pattern)
        self._files = wcglob.compile(["/".join(parts) for parts in patterns], flags=FLAGS)
        self._folders = set(map(_folder_part, patterns))
        self._skipped = BULKY_FOLDERS.difference(*patterns)  # one is entered only when it is named

    def __iter__(self) -> Iterator[Path]:
        if not self.start.is_dir():
            yield from [] if is_unfinished(self.start.name) else [self.start]
            return
        stack, seen, deadline = [""], 0, time.monotonic() + WALK_TIMEOUT_S
        while stack:
            folder, below = stack.pop(), []
            for entry in self.entries(self.start / folder):
                if (seen := seen + 1) > MAX_ENTRIES or time.monotonic() > deadline:
                    self.notes.append(f"[Stopped after {seen - 1} files. Search a smaller folder.]")
                    return
                name = folder + entry.name
                if entry.is_dir(follow_symlinks=False):
                    if entry.name not in self._skipped and self._enters(name):
                        below.append(f"{name}/")
                elif self._files.match(name) and self.reachable(entry):
                    self.has_found = True
                    yield self.start / name
            stack += reversed(below)

    def _enters(self, folder: str) -> bool:
        patterns = ["/".join(parts[: folder.count("/") + 1]) for parts in self._folders]
        can_hold_a_match = wcglob.globmatch(folder, patterns, flags=FLAGS)
        return can_hold_a_match and not self.workspace.hides(self.start / folder)

    def entries(self, folder: Path) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(folder) as entries:
                found = (entry for entry in entries if not is_unfinished(entry.name))
                return sorted(islice(found, MAX_ENTRIES + 1), key=lambda entry: entry.name)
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


def _alternatives(pattern: str) -> set[tuple[str, ...]]:
    """The segments of each pattern that the braces stand for."""
    if pattern.startswith("/") or ".." in pattern.split("/"):
        raise ToolError("A pattern is relative to the folder searched, and cannot hold '..'.")
    if len(pattern) > MAX_PATTERN_CHARS:
        raise ToolError(f"The pattern is longer than {MAX_PATTERN_CHARS} characters. Shorten it.")
    try:
        expanded = bracex.expand(pattern, keep_escapes=True, limit=MAX_ALTERNATIVES)
    except bracex.ExpansionLimitException:
        raise ToolError(f"The pattern has more than {MAX_ALTERNATIVES} alternatives.") from None
    if sum(map(len, expanded)) > MAX_EXPANDED_CHARS:
        raise ToolError(f"The braces expand to more than {MAX_EXPANDED_CHARS} characters. Shorten it.")
    return {Path(alternative).parts for alternative in expanded}


def _folder_part(parts: tuple[str, ...]) -> tuple[str, ...]:
    """Below a `**`, any folder can hold a match."""
    return parts[: parts.index("**") + 1] if "**" in parts else parts[:-1]


def glob(workspace: Workspace, args: Mapping[str, Any], ctx: CallContext) -> ToolOutput:
    walk = Walk(workspace, args.get("path", "."), args["pattern"])
    if ctx.for_program:
        return _as_data([workspace.show(path) for path in walk], walk)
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


async def grep(workspace: Workspace, args: Mapping[str, Any], ctx: CallContext) -> ToolOutput:
    names = args.get("glob") or "*"
    pattern = names if "/" in names else f"**/{names}"
    walk = await asyncio.to_thread(Walk, workspace, args.get("path", "."), pattern)
    batches = _batches(walk, ctx.secrets)
    found: list[tuple[str, int, str]] = []
    argv = [sys.executable, "-I", "-S", line_matcher.__file__]
    try:
        async with (
            child_process(argv, stdin=PIPE, stderr=DEVNULL, limit=4 * MAX_OUTPUT) as matcher,
            asyncio.timeout(GREP_TIMEOUT_S),
        ):
            if problem := await _ask(matcher, [args["pattern"], args.get("ignore_case", False)]):
                raise ToolError(f"The pattern is not a valid regular expression: {problem}.")
            while len(found) <= MAX_MATCHES and (batch := await asyncio.to_thread(next, batches, None)):
                found += map(_placed, await _ask(matcher, batch))
    except TimeoutError:
        advice = f"Grep was stopped after {GREP_TIMEOUT_S:g} s. Simplify the pattern or search fewer files."
        raise ToolError("\n".join([*map(_shown_match, found), advice])) from None
    if not ctx.for_program:
        if args.get("glob") and walk.start.is_dir() and not walk.has_found:  # or it would read as "not there"
            walk.notes.append("[The glob fits no file, so nothing was searched. Try again without it.]")
        return _report(list(map(_shown_match, found)), walk)
    if len(found) > MAX_MATCHES:
        raise ToolError(f"There are over {MAX_MATCHES} matches. Narrow the search, or Read the files.")
    return _as_data([{"path": path, "line": line, "text": text} for path, line, text in found], walk)


def _placed(match: list[Any]) -> tuple[str, int, str]:
    """In a PDF the number is the page's, as Read's `offset` is."""
    name, _, page = match[0].partition("\0")
    return name, int(page or match[1]), match[2]


def _shown_match(match: tuple[str, int, str]) -> str:
    return ":".join(map(str, match))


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
            data = workspace.read(workspace.resolve(name), MAX_GREP_FILE_BYTES)
            texts = _pages(name, data, walk) if pdf.is_pdf(data) else _text(name, data)
        except (ToolError, OSError) as error:
            walk.notes.append(f"[Skipped {name}: {getattr(error, 'strerror', error)}]")
            continue
        for place, text in texts:
            batch.append((place, with_lf(secrets.mask(text))))
            size += len(text)
        if size > BATCH_CHARS or pdf.is_pdf(data):  # a PDF is slow to read, and time may have run out
            yield batch
            batch, size = [], 0
    yield batch


def _text(name: str, data: bytes) -> list[tuple[str, str]]:
    return [(name, file.text)] if (file := decode(data)) else []


def _pages(name: str, data: bytes, walk: Walk) -> list[tuple[str, str]]:
    try:
        pages = pdf.text_of(data).split(PAGE_BREAK)
    except ValueError as problem:
        raise ToolError(f"it {problem}") from None
    if scanned := [str(number) for number, text in enumerate(pages, 1) if PICTURE in text]:
        which = clip(", ".join(scanned), 100)
        walk.notes.append(f"[Skipped {name} at page {which}: there is no text, as in a scan. Read shows it.]")
    return [(f"{name}\0{number}", text.replace(PICTURE, "")) for number, text in enumerate(pages, 1)]


def _report(found: list[str], walk: Walk) -> ToolOutput:
    lines = found[:MAX_MATCHES] or ["No matches."]
    if len(found) > MAX_MATCHES:
        lines.append(f"[These are the first {MAX_MATCHES} matches. Narrow the search.]")
    return ToolOutput("\n".join(lines + walk.notes[-20:]))


def _as_data(found: list[Any], walk: Walk) -> ToolOutput:
    """A list has no place for a note, so one that would be incomplete is an error."""
    if walk.notes:
        advice = "The list would be incomplete. Narrow the search, so that it leaves these out:"
        raise ToolError("\n".join([advice, *walk.notes[-20:]]))
    return ToolOutput(f"Found {len(found):,}.", value=found)
