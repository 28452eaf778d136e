"""Copies a session's working files into an export, scrubbed, and says what it left out."""

import codecs
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from attrs import Factory, define

from conjure.interpreters.archive.scrub import Scrubber
from conjure.interpreters.tools.protection.names import Rule, is_env_file, rule_by_name
from conjure.interpreters.tools.protection.rules import Rules

MAX_FILES = 50_000
MAX_TOTAL_MB = 1000
MAX_DEPTH = 50
MB = 1024 * 1024

NOT_WORK = (".git", ".hg", ".conjure", ".venv", "node_modules", "__pycache__", ".codex", ".claude")
KEYS = "it may hold keys"
TOO_LARGE = "larger than --max-file-mb ({:g})"
LEAKY_BINARY = "a binary file that holds a secret or a local path"
SAME_NAME = "its name, once scrubbed, is another file's"


@define
class Files:
    """What became of the working files. Paths are as in the export."""

    copied: int = 0
    size: int = 0
    omitted: list[dict[str, str]] = Factory(list)
    not_scrubbed: list[dict[str, str]] = Factory(list)


def walk(folder: Path, depth: int = 0) -> Iterator[Path]:
    """Files, and whatever is not looked into: links, and folders that are private or cannot be read."""
    try:
        children = sorted(folder.iterdir())
    except OSError:
        yield folder
        return
    for path in children:
        if _is_folder(path) and depth < MAX_DEPTH and not left_out(path.name, rule_by_name(str(path))):
            yield from walk(path, depth + 1)
        else:
            yield path


def may_hold_variables(path: Path) -> bool:
    return is_env_file(path.name) and not path.is_symlink()


class Copier:
    def __init__(self, target: Path, scrubber: Scrubber | None, max_file_mb: float) -> None:
        self.target, self.scrubber, self.max_file_mb = target, scrubber, max_file_mb
        self.files = Files()

    def copy(self, rules: Rules, paths: Iterable[Path], under: str) -> None:
        for path in paths:
            relative = path.relative_to(rules.top)
            name = os.fsencode(under / relative).decode(errors="replace")
            name = self.scrubber.text(name) if self.scrubber else name
            try:
                reason = self._refusal(rules, relative) or self._write(path, name)
            except OSError as error:
                if error.filename is None or Path(error.filename).is_relative_to(self.target):
                    raise  # the export itself cannot be written
                reason = f"it cannot be read ({error.strerror})"
            if reason:
                self.omit(name, reason)
            if self.files.copied + len(self.files.omitted) >= MAX_FILES:
                return self.omit(under, f"the rest, after {MAX_FILES:,} files")
        return None

    def omit(self, name: str, reason: str) -> None:
        self.files.omitted.append({"path": name, "reason": reason})

    def _refusal(self, rules: Rules, relative: Path) -> str | None:
        base = rules.top
        for part in (relative, *relative.parents[:-1]):
            if reason := left_out(part.name, rules.rule(base / part)):
                return reason
            if (base / part).is_symlink():
                return "a symbolic link, which is not followed"
        found = (base / relative).lstat()
        if stat.S_ISDIR(found.st_mode):
            return "a folder that cannot be read, or lies too deep"
        if not stat.S_ISREG(found.st_mode):
            return "not a plain file"
        if found.st_size > self.max_file_mb * MB:
            return TOO_LARGE.format(self.max_file_mb)
        if self.files.size + found.st_size > MAX_TOTAL_MB * MB:
            return f"it would take the working files past {MAX_TOTAL_MB:,} MB"
        return None

    def _write(self, source: Path, name: str) -> str | None:
        # A live agent could swap in a link or a pipe after the check.
        with open(
            source, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
        ) as file:
            data = file.read(os.fstat(file.fileno()).st_size)
        target = self.target / name
        if target.exists() or any(above.is_file() for above in target.parents[: name.count("/")]):
            return SAME_NAME
        if self.scrubber:
            if (scrubbed := scrub_text(data, self.scrubber)) is not None:
                data = scrubbed
            elif self.scrubber.finds_in(data):
                return LEAKY_BINARY
            else:
                self.files.not_scrubbed.append({"path": name, "reason": "a binary file"})
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(data)
        self.files.copied += 1
        self.files.size += len(data)
        return None


def scrub_text(data: bytes, scrubber: Scrubber) -> bytes | None:
    """None unless the bytes are text in UTF-8 or UTF-16."""
    encoding = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}.get(data[:2], "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else scrubber.text(text).encode(encoding)


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def left_out(name: str, rule: Rule) -> str | None:
    # Nobody here will look at an example's values before they leave.
    if (Rule.HIDDEN in rule and name not in NOT_WORK) or is_env_file(name):
        return "a folder that cannot be read" if Rule.UNLISTED in rule else KEYS
    return "history, packages or a tool's own data" if name in NOT_WORK else None
