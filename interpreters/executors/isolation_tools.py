"""The tools Changes and Merge. Both are safe to run again after a crash."""

import posixpath
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from conjure.effects.work import RunTool
from conjure.interpreters.executors.files import FAILURES, Files
from conjure.interpreters.store.reader import JournalReader
from conjure.interpreters.tools.base import CallContext, ToolError, ToolOutput
from conjure.interpreters.trees import merging, reading
from conjure.interpreters.trees.git import explained
from conjure.interpreters.trees.merging import Choice, Conflict, Merged, Side
from conjure.interpreters.trees.objects import EMPTY, Trees, Why
from conjure.interpreters.trees.tracking import Tracker
from conjure.kernel.events import FilesRecorded
from conjure.kernel.machine import Fold
from conjure.kernel.rules import addresses
from conjure.projections.text import count, some
from conjure.support.errors import RefusedError
from conjure.support.values import repair

MAX_DIFF_BYTES = 200_000
MAX_CONFLICT_CHARS = 4000
MAX_CONFLICTS_SHOWN = 20
MAX_FILES = 1000  # named in a result
ADVICE = (
    "Edit your file, or have the helper edit its own, and Merge again. Name a path in `mine` or `theirs` to "
    "say whose lines win its conflicts; its other changes are merged all the same."
)


async def run(files: Files, effect: RunTool, context: CallContext) -> ToolOutput:
    try:
        with files.host.reading() as d:
            source = addresses.isolated_below(d, effect.call.by, effect.args["address"]).id
            is_unmade = d.files[source].tree is None and d.agents[source].ended
        if is_unmade:
            return ToolOutput(f"{source} has changed no files.", value={"files": [], "conflicts": []})
        theirs = await files.checkpoint(source)
        job = _Job(files, effect, context, source, theirs)
        return await (job.merge() if effect.call.name == "Merge" else files.run(job.changes))
    except (RefusedError, ToolError) as error:
        return ToolOutput(str(error), True)
    except FAILURES as error:
        return ToolOutput(f"Nothing was changed. {explained(error)}", True)


class _Job:
    def __init__(self, files: Files, effect: RunTool, context: CallContext, source: str, theirs: str) -> None:
        self.files, self.effect, self.context, self.source, self.theirs = (
            files,
            effect,
            context,
            source,
            theirs,
        )
        self.trees, self.folder = files.trees, effect.agent.authority.workspace

    def _sides(self) -> tuple[str, str]:
        with self.files.host.reading() as d:
            base = known.base if (known := d.files.get(self.source)) and known.base else self.theirs
        return self._parts(base, self.theirs)

    def _parts(self, base: str, theirs: str) -> tuple[str, str]:
        """Of the base and the helper's tree, only the caller's own folder counts."""
        return _part(self.trees, base, self.folder), _part(self.trees, theirs, self.folder)

    def _merged_before(self) -> tuple[str, str] | None:
        """The sides of this very merge, if a kill came after it was logged and before its result was."""
        past, base = Fold(keeps_past=True), None
        for event in JournalReader(self.files.host.store).feed(past):
            if isinstance(event, FilesRecorded) and event.calls == (self.effect.call.id,):
                return self._parts(base or self.theirs, event.source_tree or self.theirs)
            base = known.base if (known := past.view.files.get(self.source)) else None
        return None

    def _names(self, paths: Iterable[str]) -> list[str]:
        return [posixpath.relpath(f"/{path}", f"/{self.folder}") for path in paths]

    def _left_out(self, base: str, theirs: str) -> list[str]:
        unrecorded = reading.unrecorded(self.trees, base, theirs).items()
        found = {path: why for path, why in unrecorded if why != Why.ENVIRONMENT}  # the shell lends those
        return [f"{name} ({why.value})" for name, why in zip(self._names(found), found.values(), strict=True)]

    def changes(self) -> ToolOutput:
        changed = reading.changed_files(self.trees, *(sides := self._sides()))
        names = self._names(change.path for change in changed)
        shown = [change._replace(path=name) for change, name in zip(changed, names, strict=True)]
        diff = reading.patch(self.trees, shown, binary=False, limit=MAX_DIFF_BYTES + 1)
        # Only whole lines, here and in a conflict, since half a secret would not be masked.
        text = diff[:MAX_DIFF_BYTES].rpartition(b"\n")[0].decode(errors="replace")
        if len(diff) > MAX_DIFF_BYTES:
            text += f"\n[The rest is cut. It changed {count(len(names), 'file')}: {some(names, 50)}.]"
        left_out = self._left_out(*sides)
        text = (text or f"{self.source} has no changes to merge.") + _never_merged(left_out)
        more = {"left_out": some(left_out, 10)} if left_out else {}
        return ToolOutput(text, value={"files": names[:MAX_FILES], **more})

    async def merge(self) -> ToolOutput:
        if self.effect.call.attempt > 1 and (sides := await self.files.run(self._merged_before)):
            return await self.files.run(self._result, *sides, [])
        async with self.files.holding(self.effect.agent.authority.copy) as folder:
            return await self.files.run(self._merge, folder.tracker, list(folder.running))

    def _merge(self, tracker: Tracker, running: list[str]) -> ToolOutput:
        (base, theirs), choice = self._sides(), _choice(self.effect.args, self.folder)
        _, conflicts = tracker.rewrite(
            lambda mine: merging.merge(self.trees, base, mine, theirs, choice),
            choice,
            partial(tracker.look, running),
            cause="merged",
            calls=[self.effect.call.id],
            source=self.source,
            source_tree=self.theirs,
        )
        return self._result(base, theirs, conflicts)

    def _result(self, base: str, theirs: str, conflicts: list[Conflict]) -> ToolOutput:
        names = self._names(change.path for change in reading.changed_files(self.trees, base, theirs))
        clashing = list(dict.fromkeys(self._names(conflict.path for conflict in conflicts)))
        value = {"files": names[:MAX_FILES], "conflicts": clashing[:MAX_FILES]}
        if conflicts:
            told = [self._told(conflict) for conflict in conflicts[:MAX_CONFLICTS_SHOWN]]
            head = f"Nothing was merged from {self.source}. These conflict: {some(clashing, 50)}."
            return ToolOutput("\n\n".join([head, *told, ADVICE]), True, value=value)
        done = f"Merged {count(len(names), 'file')} from {self.source}: {some(names, 50)}."
        text = done if names else f"{self.source} has no changes to merge."
        return ToolOutput(text + _never_merged(self._left_out(base, theirs)), value=value)

    def _told(self, conflict: Conflict) -> str:
        text = f"{self._names([conflict.path])[0]} {conflict.why}"
        if conflict.lines and self.context.can_read:
            shown = f"{conflict.lines}\n"[:MAX_CONFLICT_CHARS].rpartition("\n")[0]
            return f"{text}:\n{shown}" + "\n[The rest is cut.]" * (shown != conflict.lines)
        return f"{text}, so only `mine` can win." if conflict.is_forced else f"{text}."


def _never_merged(names: list[str]) -> str:
    return f"\n[Not in the record, so never merged: {some(names, 10)}.]" if names else ""


def planned(trees: Trees, base: str, mine: str, theirs: str, folder: str, args: Mapping[str, Any]) -> Merged:
    """What a Merge by an agent in `folder` would make of these trees, for whoever must approve it."""
    base, theirs = _part(trees, base, folder), _part(trees, theirs, folder)
    return merging.merge(trees, base, mine, theirs, _choice(args, folder))


def _part(trees: Trees, tree: str, folder: str) -> str:
    if folder == ".":
        return tree
    return reading.edited(trees, EMPTY, {folder: reading.entry_at(trees, tree, folder)})


def _choice(args: Mapping[str, Any], folder: str) -> Choice:
    """A folder stands for all in it, and the longest name counts."""
    sides: dict[str, Side] = {}
    for side in ("mine", "theirs"):
        for name in args.get(side) or ():
            if sides.setdefault(posixpath.normpath(posixpath.join(folder, name)), side) != side:
                raise ToolError(f"{name} is in both mine and theirs. Name it in one.")
    named = sorted(sides, key=lambda name: (name != ".", len(name)), reverse=True)
    return lambda path: next((sides[name] for name in named if reading.is_within(repair(path), name)), None)
