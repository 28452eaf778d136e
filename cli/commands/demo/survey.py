"""The work that the demo's agents do: finding, reading and reporting on a folder's files."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from conjure.projections.text import count, markdown_code, one_line

MAX_FILES = 2000
MAX_FOLDERS = 2000
MAX_FILE_BYTES = 512 * 1024
MAX_FINDINGS = 20  # of one kind, in one file or in the report

Fact = dict[str, Any]

_NOT_WORK = frozenset({"node_modules", "__pycache__", "venv", "dist", "build", "target"})
_TODO = re.compile(r"(?:^|#|//|/\*|<!--|--|\*|-)\s*((?:TODO|FIXME)\b.*)")
_LINK = re.compile(r"\]\(([^()\s#?:]{1,200})(?:#[^()\s]{0,200})?\)")


def find_files(folder: Path) -> list[str]:
    """At most MAX_FILES. Hidden files are left out, since that is where secrets are kept."""
    found: list[str] = []
    for parent, folders, names in islice(os.walk(folder), MAX_FOLDERS):
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in _NOT_WORK)
        paths = (Path(parent, name) for name in sorted(names) if name[0] != ".")
        found += (str(path.relative_to(folder)) for path in paths if _is_readable(path))
        if len(found) >= MAX_FILES:
            break
    return found[:MAX_FILES]


def share_out(files: list[str], most: int) -> list[list[str]]:
    """Up to `most` runs of neighbouring files, of even length."""
    shares = min(most, len(files))
    return [files[len(files) * n // shares : len(files) * (n + 1) // shares] for n in range(shares)]


def read(folder: Path, name: str) -> Fact:
    data = _bytes(folder / name)
    text = "" if b"\0" in data else data.decode("utf-8", "replace")
    lines = text.removesuffix("\n").split("\n") if text else []
    todos = ((n, found[1]) for n, line in enumerate(lines, 1) if (found := _TODO.search(line[:500])))
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", text) if name.endswith(".md") else ""
    return {
        "file": name,
        "lines": len(lines),
        "digest": hashlib.sha256(data).hexdigest()[:16],
        "todos": [[n, one_line(todo, 70)] for n, todo in islice(todos, MAX_FINDINGS)],
        "links": _LINK.findall(prose)[: 10 * MAX_FINDINGS],
    }


def recount(folder: Path, name: str) -> int:
    """A file's lines, counted another way than `read` does."""
    data = _bytes(folder / name)
    return 0 if b"\0" in data else data.count(b"\n") + (data[-1:] not in (b"\n", b""))


def broken_links(folder: Path, facts: Iterable[Fact]) -> list[list[str]]:
    return [
        [fact["file"], link]
        for fact in facts
        for link in fact["links"]
        if link[0] != "/" and not os.path.lexists((folder / fact["file"]).parent / unquote(link))
    ]


def twins(facts: Iterable[Fact]) -> list[list[str]]:
    by_digest = defaultdict(list)
    for fact in facts:
        if fact["lines"] > 1:
            by_digest[fact["digest"]].append(fact["file"])
    return [names for names in by_digest.values() if len(names) > 1]


def headline(facts: list[Fact], checks: Fact) -> str:
    longest = max(facts, key=lambda fact: fact["lines"])
    kinds = ", ".join(f"{kind} {lines:,}" for kind, lines in _lines_by_kind(facts).most_common(4))
    disputed = len(checks["disputed"])
    found = (
        count(sum(len(fact["todos"]) for fact in facts), "TODO"),
        count(len(checks["broken"]), "broken link"),
        f"{count(len(checks['twins']), 'set')} of identical files",
    )
    return "\n".join(
        (
            f"{count(len(facts), 'file')}, {count(sum(fact['lines'] for fact in facts), 'line')} ({kinds}).",
            f"The longest is {longest['file']}, with {count(longest['lines'], 'line')}.",
            f"Found {found[0]}, {found[1]} and {found[2]}.",
            f"A second count disagrees on {count(disputed, 'file')}."
            if disputed
            else "A second count agrees.",
        )
    )


def report(title: str, facts: list[Fact], checks: Fact) -> str:
    code = markdown_code
    longest = sorted(facts, key=lambda fact: -fact["lines"])[:5]
    sections = {
        "Lines by kind": [f"{code(kind)}: {lines:,}" for kind, lines in _lines_by_kind(facts).most_common()],
        "Longest files": [f"{code(fact['file'])}: {fact['lines']:,}" for fact in longest],
        "To do": [
            f"{code(fact['file'])}, line {n}: {code(todo)}" for fact in facts for n, todo in fact["todos"]
        ],
        "Broken links": [f"{code(name)} links to {code(link)}" for name, link in checks["broken"]],
        "Identical files": [", ".join(map(code, names[:MAX_FINDINGS])) for names in checks["twins"]],
        "Counted differently the second time": list(map(code, checks["disputed"])),
    }
    lines = [f"# A survey of {code(title)}", "", f"It covers {count(len(facts), 'file')}."]
    for heading, items in sections.items():
        more = [f"and {len(items) - MAX_FINDINGS:,} more"] if len(items) > MAX_FINDINGS else []
        if items:
            lines += ["", f"## {heading}", "", *(f"- {item}" for item in (*items[:MAX_FINDINGS], *more))]
    return "\n".join([*lines, ""])


def _lines_by_kind(facts: Iterable[Fact]) -> Counter[str]:
    lines: Counter[str] = Counter()
    for fact in facts:
        lines[PurePosixPath(fact["file"]).suffix.lower() or "other"] += fact["lines"]
    return lines


def _is_readable(path: Path) -> bool:
    if not str(path).isprintable() or os.path.islink(path) or not os.path.isfile(path):
        return False
    return os.access(path, os.R_OK) and os.path.getsize(path) <= MAX_FILE_BYTES


def _bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES)
    except OSError:  # it went away after it was listed
        return b""
