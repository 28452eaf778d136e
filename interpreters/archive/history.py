"""Writes a session's record of files into an export, with every version scrubbed.

A path goes along in all its versions or in none, since a gap would put lines down to the wrong call.
"""

import base64
import json
import posixpath
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from conjure.interpreters.archive import workspaces
from conjure.interpreters.archive.scrub import Scrubber
from conjure.interpreters.archive.workspaces import MB
from conjure.interpreters.config.model import Config
from conjure.interpreters.config.secrets import read_env_file, secret_values
from conjure.interpreters.tools.protection.names import Rule, fold, is_env_file, is_listed
from conjure.interpreters.tools.protection.rules import Rules
from conjure.interpreters.trees import exported, reading
from conjure.interpreters.trees.git import FilesError
from conjure.interpreters.trees.objects import EMPTY, FOLDER, LEFT_OUT, LINK, Entry, Trees, Why, name_of
from conjure.kernel.ids import USER
from conjure.projections.files import Step
from conjure.support.errors import ConfigError

MAX_CONTENT_MB = 250
WHOLE_PROJECT = "the workspace is a whole project: only the files that the agents changed are here"
TOO_LONG = "the history is too long: only the files that the agents changed are here"


def without_history(reason: str) -> dict[str, Any]:
    """The manifest's `history`."""
    return {"files": 0, "versions": 0, "omitted": [{"path": "*", "reason": reason}], "not_scrubbed": []}


class Versions:
    """All that each path has held, and each tree as its difference from an earlier one."""

    def __init__(self, trees: Trees, steps: Sequence[Step]) -> None:
        self.trees = trees
        self.deltas: dict[str, tuple[str | None, dict[str, Entry | None]]] = {}
        self.held = defaultdict[str, dict[Entry, None]](dict)
        self.changed: set[str] = set()  # by anyone but the user
        self.named: set[str] = set()  # in the log, as left out
        users = None
        for event, before in steps:
            base = before or users
            edits = dict(_edits(trees, base or EMPTY, event.tree))
            self.deltas.setdefault(event.tree, (base, edits))
            for path, entry in edits.items():
                self.held[path] |= {entry: None} if entry else {}
            self.changed.update(edits if before and event.cause != "found" else ())
            self.named.update(event.left_out or ())
            users = event.tree if event.copy == USER else users

    def contents(self, path: str) -> list[str]:
        return list(dict.fromkeys(entry.oid for entry in self.held[path] if entry.is_file))

    def secrets(self) -> set[str]:
        """Those of the `.env` files that `unprotect` let into the record, which may since have changed."""
        found: set[str] = set()
        for path in (path for path in self.held if is_env_file(posixpath.basename(path))):
            for oid in self.contents(path):
                with tempfile.NamedTemporaryFile(buffering=0) as file, suppress(ConfigError):
                    file.write(self.trees.read(oid))
                    found.update(secret_values(Config(), read_env_file(Path(file.name))))
        return found


def _edits(trees: Trees, old: str, new: str, folder: str = "") -> Iterator[tuple[str, Entry | None]]:
    before, after = (trees.folder(old), trees.folder(new)) if old != new else ({}, {})
    for name in sorted({name for name, _ in before.items() ^ after.items()}):
        path, sides = reading.below(folder, name), (before.get(name), after.get(name))
        was, now = (side.oid if side and side.is_folder else EMPTY for side in sides)
        leaves = [None if inner != EMPTY else side for side, inner in zip(sides, (was, now), strict=True)]
        leaves = [Entry(FOLDER, EMPTY) if leaf and leaf.is_folder else leaf for leaf in leaves]
        if leaves[0] != leaves[1]:
            yield path, leaves[1]
        yield from _edits(trees, was, now, path)


class Writer:
    """`rules` are those of the workspace as it is now."""

    def __init__(
        self, versions: Versions, rules: Rules, scrubber: Scrubber | None, max_file_mb: float
    ) -> None:
        self.versions, self.rules, self.scrubber, self.max_file_mb = versions, rules, scrubber, max_file_mb
        self.omitted: dict[str, str] = {}
        self.not_scrubbed: list[str] = []
        self._numbers: dict[str, int] = {}  # of the versions that are written
        self._binaries: set[str] = set()

    def write(self, target: Path, *, is_whole_project: bool) -> dict[str, Any]:
        """Returns the manifest's `history`. Raises FilesError if there can be none."""
        versions = self.versions
        few = {path for path in versions.held if path in versions.changed or self._is_only_named(path)}
        paths = few if is_whole_project or not self._fits(set(versions.held)) else set(versions.held)
        if paths is few:
            self.omitted["*"] = WHOLE_PROJECT if is_whole_project else TOO_LONG
            if not self._fits(few):
                raise FilesError("the history is too long")
        names, refused, files = self._names(paths), self._refusals(), 0
        with target.open("wb") as file:
            for path in sorted(names, key=lambda path: (path not in versions.changed, path)):
                if versions.contents(path):
                    if reason := refused.get(path) or self._write_versions(file, path, names[path]):
                        self.omitted[names[path]] = refused[path] = reason
                    files += not reason
            for tree, (base, edits) in versions.deltas.items():
                leaves = {names[p]: self._leaf(one, p in refused) for p, one in edits.items() if p in names}
                file.write(
                    _line({"tree": self._text(tree), "from": base and self._text(base), "set": leaves})
                )
            if file.tell() > exported.MAX_BYTES:
                raise FilesError("the history is too long")
        return {
            "files": files,
            "versions": len(self._numbers),
            "omitted": [{"path": path, "reason": reason} for path, reason in sorted(self.omitted.items())],
            "not_scrubbed": [{"path": path, "reason": "a binary file"} for path in sorted(self.not_scrubbed)],
        }

    def _is_only_named(self, path: str) -> bool:
        return path in self.versions.named and not self.versions.contents(path)

    def _fits(self, paths: set[str]) -> bool:
        """Whether a reader would take it."""
        folders = exported.Folders()
        with suppress(exported.TooManyEntries):
            for tree, (base, edits) in self.versions.deltas.items():
                folders.add(tree, base, {path: entry for path, entry in edits.items() if path in paths})
            return True
        return False

    def _text(self, text: str) -> str:
        return self.scrubber.text(text) if self.scrubber else text

    def _names(self, paths: set[str]) -> dict[str, str]:
        """A name that scrubbing changed gives way to a file or a folder that has it already."""
        names = {path: self._text(path) for path in sorted(paths)}
        owners = {up: up for path, name in names.items() if name == path for up in reading.upward(path)}
        for path, name in [item for item in names.items() if item[0] != item[1]]:
            wanted = dict(zip(reading.upward(name), reading.upward(path), strict=False))
            if all(owners.get(up, own) == own for up, own in wanted.items()):
                owners |= wanted
            else:
                self.omitted[f"{names.pop(path)} ({len(self.omitted) + 1})"] = workspaces.SAME_NAME
        return names

    def _refusals(self) -> dict[str, str]:
        """What is protected stays out under any name: where a link to it led, and once it was moved."""
        versions, trees = self.versions, self.versions.trees
        refused = {
            path: why for path in versions.held if versions.contents(path) and (why := self._why(path))
        }
        secret, targets = set[str](), set[str]()
        for path in (path for path, why in refused.items() if why == workspaces.KEYS):
            for entry in versions.held[path]:
                if entry.mode == LINK:
                    leads = posixpath.join(path, "..", trees.read(entry.oid).decode(errors="surrogateescape"))
                    targets.add(posixpath.normpath(leads).removeprefix(f"{self.rules.top}/"))
                elif entry.is_file and entry.oid != name_of(b""):
                    secret.add(entry.oid)
        for path in versions.held if secret or targets else ():
            if not (secret.isdisjoint(versions.contents(path)) and targets.isdisjoint(reading.upward(path))):
                refused[path] = workspaces.KEYS
        return refused

    def _why(self, path: str) -> str | None:
        rule = self.rules.rule(self.rules.top / path)
        if is_listed(fold(posixpath.basename(path))):  # some are known by their content, which has changed
            for oid in self.versions.contents(path):
                rule |= _rule_if_written(path, self.versions.trees.read(oid))
        parents = (workspaces.left_out(name, Rule.NONE) for name in path.split("/")[:-1])
        return next(filter(None, parents), None) or workspaces.left_out(posixpath.basename(path), rule)

    def _write_versions(self, file: IO[bytes], path: str, name: str) -> str | None:
        """Or says why not."""
        start, numbers, contents = file.tell(), dict[str, int](), self.versions.contents(path)
        for oid in (oid for oid in contents if oid not in self._numbers):
            numbers[oid] = len(self._numbers) + len(numbers)
            if reason := self._write_version(file, oid, {"version": numbers[oid], "path": name}):
                file.truncate(file.seek(start))
                return reason
        self._numbers |= numbers
        self.not_scrubbed += [] if self._binaries.isdisjoint(contents) else [name]
        return None

    def _write_version(self, file: IO[bytes], oid: str, row: dict[str, Any]) -> str | None:
        data = self.versions.trees.read(oid)
        if len(data) > self.max_file_mb * MB:
            return workspaces.TOO_LARGE.format(self.max_file_mb)
        too_much = f"it would take the history past {MAX_CONTENT_MB:,} MB"
        if file.tell() + len(data) > MAX_CONTENT_MB * MB:
            return too_much
        if self.scrubber:
            if (scrubbed := workspaces.scrub_text(data, self.scrubber)) is not None:
                data = scrubbed
            elif self.scrubber.finds_in(data):
                return workspaces.LEAKY_BINARY
            else:
                self._binaries.add(oid)
        try:
            file.write(_line(row | {"text": data.decode()}))
        except UnicodeDecodeError:
            file.write(_line(row | {"base64": base64.b64encode(data).decode()}))
        return too_much if file.tell() > MAX_CONTENT_MB * MB else None

    def _leaf(self, entry: Entry | None, is_refused: bool) -> Any:
        entry = LEFT_OUT[Why.UNEXPORTED] if entry and entry.is_file and is_refused else entry
        if entry is None or entry.is_folder:
            return entry and []
        return (
            [entry.mode, self._numbers[entry.oid]] if entry.is_file else (entry.why or Why.UNEXPORTED).value
        )


def _rule_if_written(path: str, data: bytes) -> Rule:
    with tempfile.TemporaryDirectory() as top:
        try:
            (file := Path(top, path)).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
        except OSError:
            return Rule.HIDDEN
        return Rules(Path(top)).rule(file)


def _line(row: dict[str, Any]) -> bytes:
    """Readable, so that it can be searched before it is shared. A lone surrogate becomes JSON's escape."""
    return f"{json.dumps(row, ensure_ascii=False)}\n".encode(errors="backslashreplace")
