"""Keeps the log's record of one folder up to date, and says whose each change was.

Besides the log it leaves notes in the store, for the next process if this one dies: which calls are running,
what each has asked to change, which rewrite is under way, and when a copy was made.
"""

import json
import os
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from conjure.interpreters.store.files import replace_file, sync_folder
from conjure.interpreters.tools.protection.disk import read_small, status
from conjure.interpreters.tools.protection.policy import Protection
from conjure.interpreters.trees import copying, merging, private_git, reading, writing
from conjure.interpreters.trees.merging import Choice, Merged
from conjure.interpreters.trees.objects import Entry, Trees, Why, name_of
from conjure.interpreters.trees.plain_copies import remove
from conjure.interpreters.trees.reading import Change
from conjure.interpreters.trees.scanning import Scanner
from conjure.interpreters.trees.write_notes import shares_of
from conjure.kernel.commands import RecordFiles
from conjure.kernel.events import FilesCause
from conjure.kernel.ids import USER

MAX_LISTED = 100  # paths in one event
MAX_TRIES, MAX_LATELY = 3, 4
BEAT_S = 0.25  # how often the note of running calls is touched
DYING_NS = 750_000_000  # how long after the last beat a command may still have written
SPARE = ".spare-"  # begins the name of a copy that is half made or half removed


class Log(Protocol):
    def tree(self, copy: str) -> str | None: ...

    def record(self, command: RecordFiles) -> None:
        """It is safe on return."""


class Tracker:
    """For one thread at a time. `top` is the folder, which may be a copy of the user's `original`."""

    def __init__(
        self, trees: Trees, log: Log, protection: Protection, copy: str, top: Path, original: Path
    ) -> None:
        self.trees, self.log, self.copy, self.top = trees, log, copy, top
        self._scanner = Scanner(trees, protection, top, original)
        self._notes = {
            kind: trees.path / f"{copy.replace('/', '-')}.{kind}" for kind in ("running", "writing", "made")
        }
        self._left_out: dict[str, str] | None = None
        self._is_running = False  # the note of running calls is this process's
        self._since_ns = 0
        self._lately = deque[str](maxlen=MAX_LATELY)  # trees since calls began to run, the latest first

    @property
    def tree(self) -> str | None:
        """The log's, unless the log has come here without its trees."""
        return tree if (tree := self.log.tree(self.copy)) and self.trees.has(tree) else None

    # Recording

    def look(self, calls: Sequence[str] = (), only: str | None = None) -> str:
        """Takes a checkpoint. A change is put down to those calls that can have made it, or to the user."""
        self.recover()
        tree = self._scanner.scan(before := self.tree, only if self._scanner.visits else None)
        if before and calls and before != tree:
            self._share_out(before, tree, calls, list(reading.differences(self.trees, before, tree)))
        else:
            self._record(before, tree, "found")
        return tree

    def _share_out(self, before: str, now: str, calls: Sequence[str], suspect: Sequence[Change]) -> None:
        """One event for each set of calls that can have made some of the `suspect` changes, then the rest."""
        # What was left out and is now a folder comes with all that it holds.
        whole = [
            one if one.is_known else one._replace(new=reading.entry_at(self.trees, now, one.path))
            for one in suspect
        ]
        notes = {call: self.write_note(call) for call in calls}
        self._lately.appendleft(before)
        shares = shares_of(notes, self.top, self._versions, whole)
        reached, edits = before, dict[str, Entry | None]()
        for makers, share in shares.items():
            edits |= share
            tree = reading.edited(self.trees, before, edits)
            self._record(reached, tree, "changed", makers)
            reached = tree
        if reached != now:
            self._record(reached, now, "found", during=tuple(calls))

    def _versions(self, path: str) -> list[Entry | None]:
        return [reading.entry_at(self.trees, tree, path) for tree in self._lately]

    def write_note(self, call: str) -> Path:
        return self._notes["running"].with_suffix(f".{name_of(call.encode())}.asked")

    def _record(
        self, old: str | None, new: str, cause: FilesCause, calls: Sequence[str] = (), **more: Any
    ) -> None:
        if old == new and not any(more.values()):
            return
        changes = list(reading.differences(self.trees, old, new)) if old else []
        known = [change for change in changes if change.is_known]
        paths = [one.path for one in known if one.of_files()[1:] != (None, None)] or [
            one.path for one in known
        ]
        left_out = self._left_out
        if left_out is None or len(known) < len(changes):
            left_out = _summary(reading.left_out(self.trees, new))
        news = left_out if left_out != self._left_out else None
        self.log.record(
            RecordFiles(self.copy, new, cause, tuple(calls), tuple(paths[:MAX_LISTED]), news, **more)
        )
        self._left_out = left_out

    def note_running(self, calls: Mapping[str, str | None]) -> None:
        """Each with the one path that it can change, if there is but one."""
        if calls:
            self._since_ns = self._since_ns if self._is_running else time.time_ns()
            note = {"calls": calls, "since_ns": self._since_ns}
            replace_file(self._notes["running"], json.dumps(note).encode(), sync=False)
        else:
            self._notes["running"].unlink(missing_ok=True)
            self._lately.clear()
        self._is_running = bool(calls)
        notes = self.trees.path.glob(f"{self._notes['running'].stem}.*.asked")
        for ended in set(notes).difference(map(self.write_note, calls)):
            ended.unlink()

    def beat(self) -> None:
        if self._is_running:
            with suppress(OSError):
                os.utime(self._notes["running"])

    def abandon(self) -> None:
        """After a checkpoint that failed. The next goes by the files' times, as after a kill."""
        self.beat()
        self._is_running = False

    # After a kill

    @property
    def is_cut_short(self) -> bool:
        return self._notes["writing"].exists() or (not self._is_running and self._notes["running"].exists())

    def recover(self) -> None:
        if not self.is_cut_short:
            return
        if under_way := _read_note(self._notes["writing"]):
            rewrite = writing.Rewrite(self.trees, self.top, **under_way)
            if self.log.tree(self.copy) == under_way["before"]:
                rewrite.roll_back()
            rewrite.discard()
        self._notes["writing"].unlink(missing_ok=True)
        if not self._is_running:
            if (note := _read_note(self._notes["running"])) and (before := self.tree):
                self._share_by_time(
                    before, **note, until_ns=self._notes["running"].stat().st_mtime_ns + DYING_NS
                )
            self.note_running({})

    def _share_by_time(self, before: str, calls: dict[str, str | None], since_ns: int, until_ns: int) -> None:
        """What changed while the calls ran may be theirs, and what changed later is the user's."""
        now, paths = self._scanner.scan(before), set(calls.values())
        changes = list(reading.differences(self.trees, before, now))
        late = {change.path: change for change in changes if self._time_of(change, since_ns) > until_ns}
        saved_in = {Path(path).parent for path, change in late.items() if change.new}
        moved = {change.new.oid for change in late.values() if change.new}

        def is_undated(change: Change) -> bool:
            """A later save in its folder hides when a file went. As theirs, an undo can bring it back."""
            if change.new or not (change.old and change.old.is_file) or change.old.oid in moved:
                return False
            return next((up for up in Path(change.path).parents if status(self.top / up)), None) in saved_in

        suspect = [
            change
            for change in changes
            if any(path is None or reading.is_within(path, change.path) for path in paths)
            and (change.path not in late or is_undated(change))
        ]
        self._share_out(before, now, list(calls), suspect)

    def _time_of(self, change: Change, since_ns: int = 0) -> int:
        """A file that has gone is dated by its folder. One that is too old came with a folder that moved."""
        places = (Path(change.path), *Path(change.path).parents)
        times = [found.st_ctime_ns for place in places if (found := status(self.top / place))] or [0]
        return times[0] if times[0] >= since_ns else max(times)

    # Writing

    def rewrite(
        self, plan: Callable[[str], Merged], choice: Choice, look: Callable[[], str], **event: Any
    ) -> tuple[list[Change], list[merging.Conflict]]:
        """Puts on the disk what `plan` makes of the current tree, unless that has conflicts, and logs it."""
        for tries_left in reversed(range(MAX_TRIES)):
            before, rules = look(), self._scanner.survey().rules
            refusal = partial(writing.refusal, rules)
            after, conflicts = merging.without_refused(self.trees, before, plan(before), refusal, choice)
            if conflicts:
                return [], conflicts
            try:
                self._write(before, after, event)
                break
            except writing.ChangedMeanwhile:
                if not tries_left:
                    raise
        return reading.changed_files(self.trees, before, after), []

    def _write(self, before: str, after: str, event: dict[str, Any]) -> None:
        if before == after:
            return self._record(before, after, **event)
        note = {"before": before, "after": after, "name": os.urandom(8).hex()}
        try:
            replace_file(self._notes["writing"], json.dumps(note).encode(), sync=self.trees.fsync)
            if self.trees.fsync:
                sync_folder(self.trees.path)
            (rewrite := writing.Rewrite(self.trees, self.top, **note)).run()
        except BaseException:
            self.recover()
            raise
        self._record(before, after, **event)  # if it fails, only the next process can tell what the log has
        rewrite.discard()
        return self._notes["writing"].unlink()

    # An isolated copy

    def make(self, tree: str, source: "Tracker") -> None:
        """The folder gets its name only once it is whole."""
        self.trees.folder(tree)  # if the record is lost, whatever is left of the folder is all that there is
        spare = self._set_aside()
        try:
            remove(spare)
            spare.mkdir(parents=True)
            rules = source._scanner.survey().rules
            copying.bring_left_out(self.trees, tree, spare, rules, is_from_copy=source.copy != USER)
            copying.check_out(self.trees, tree, spare, source.top)
            private_git.fence(spare)
            self.note_running({})
            self._notes["made"].write_bytes(b"\n")
            spare.rename(self.top)
        finally:
            remove(spare)
        self._scanner.visits.clear()
        made, known = self._scanner.scan(tree, is_fresh=True), self.log.tree(self.copy)
        self._record(known, made, "found" if known else "copied")

    def is_whole(self) -> bool:
        """A power cut can lose part of a copy. What differs, yet is no newer than the copy, shows that."""
        tree, made = self.log.tree(self.copy), status(self._notes["made"])
        if not (tree and made and self.top.is_dir()):
            return False
        changes = reading.changed_files(self.trees, tree, self._scanner.scan(tree))
        return all(self._time_of(change) > made.st_mtime_ns for change in changes if change.old)

    def retire(self, is_known_whole: bool) -> None:
        """Removes the folder, once a last checkpoint has succeeded."""
        if self.top.is_dir() and (is_known_whole or self.is_whole()):
            self.look()
        remove(self._set_aside())
        self._scanner.visits.clear()
        self._notes["made"].unlink(missing_ok=True)

    def _set_aside(self) -> Path:
        remove(spare := self.top.with_name(f"{SPARE}{self.top.name}"))
        with suppress(FileNotFoundError):
            self.top.rename(spare)
        return spare


def _read_note(path: Path) -> dict[str, Any]:
    with suppress(ValueError):
        return dict(json.loads(read_small(path) or b"{}"))
    return {}


def _summary(left_out: dict[str, Why]) -> dict[str, str]:
    """The least expected first. Caches come and go with every command, so each kind is named once."""
    names = {f"**/{Path(path).name}" if why == Why.CACHE else path: why for path, why in left_out.items()}
    ordered = sorted(names, key=lambda name: list(Why).index(names[name]))
    return {name: names[name].value for name in islice(ordered, MAX_LISTED)}
