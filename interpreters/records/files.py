"""What the user can do with a session's record of files: see the agents' changes, undo them, apply them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from conjure.effects.admission import admitted_or_rejected
from conjure.interpreters.runtime import opening
from conjure.interpreters.runtime.resuming import config_for_secrets
from conjure.interpreters.runtime.steering import ask_service_to_let_go
from conjure.interpreters.session.setup import Setup
from conjure.interpreters.store import folders
from conjure.interpreters.store.locations import is_being_written, store_at
from conjure.interpreters.store.places import locate, original_of
from conjure.interpreters.store.reader import JournalReader
from conjure.interpreters.system.clock import now
from conjure.interpreters.tools.protection.policy import Protection
from conjure.interpreters.trees import git, lasting, merging, reading, remains
from conjure.interpreters.trees.exported import FILES, has_trees, open_trees
from conjure.interpreters.trees.merging import Choice, Conflict, Merged
from conjure.interpreters.trees.objects import EMPTY, TREES, Entry, Trees, Why
from conjure.interpreters.trees.reading import Change
from conjure.interpreters.trees.tracking import Tracker
from conjure.kernel.commands import RecordFiles
from conjure.kernel.ids import ROOT, USER, lineage
from conjure.projections.files import FileHistory, Step
from conjure.projections.inbox import find_labelled
from conjure.projections.summary import due_at
from conjure.support.errors import ConfigError, JournalError

Span = tuple[str, str]  # from one tree to another


class Rewritten(NamedTuple):
    """What came of an undo or an apply. With conflicts, nothing did."""

    session: Path  # whose folder it was, and whose log has it
    changes: list[Change]
    conflicts: list[Conflict]
    left_out: dict[str, Why]  # what it could not reach
    before: int  # the event to go back to, to undo it
    is_logged: bool
    kept: Mapping[str, str] = {}  # files that an undo spared, each with the lost one that it may hold


class Stopped:
    """A stopped session, taken over so as to log what is done to its files."""

    def __init__(self, folder: Path) -> None:
        manifest = folders.continuable(folder)
        ask_service_to_let_go(folder)
        config = config_for_secrets(folder, manifest)
        self.setup = Setup(folder.name, folder, root_folder=locate(folder, manifest).workspace)
        self.setup.copied_from = original_of(folder, manifest)
        opening.use_secrets(self.setup, config)
        self._protection, self.trees = Protection.of(config, self.setup.store_dir), Trees(folder)
        try:
            self._recorder = opening.recorder_of(store_at(folder), self.setup)
        except JournalError as error:
            advice = f"The session {folder.name} is running. Stop it first: conjure quit {folder.name}"
            raise JournalError(advice, code="locked") if error.code == "locked" else error from None
        self.state, self.store = self._recorder.machine.view, self._recorder.store
        try:
            opening.restore_files(self.setup, self.state)
        except BaseException:
            self.store.close()
            raise

    def __enter__(self) -> "Stopped":
        return self

    def __exit__(self, *error: object) -> None:
        self.trees.close()
        with closing(self.store), suppress(JournalError):  # then it stays due
            self.store.set_due(due_at(self.state, now()))
            self.store.sync()

    def tree(self, copy: str) -> str | None:
        return known.tree if (known := self.state.files.get(copy)) else None

    def record(self, command: RecordFiles) -> None:
        lasting.send_files(self.store, self.setup.scratch)
        admitted = admitted_or_rejected(command, self.state.settings.limits, self.setup.clean)
        self._recorder.machine.submit(admitted, self.state.now)
        self._recorder.ready(None)
        self._recorder.flush()
        self._recorder.journal.sync()
        lasting.note_tree(self.setup.scratch, command.copy, command.tree)

    def tracker(self, copy: str) -> Tracker:
        setup = self.setup
        return Tracker(self.trees, self, self._protection, copy, setup.top_of(copy), setup.original)

    def catch_up(self, *, looks: bool = False) -> None:
        """Logs what a kill left unlogged, and if it `looks` what has changed in the copies since."""
        for tracker in map(self.tracker, list(self.state.files)):
            if tracker.copy == USER:
                tracker.recover()
            elif (looks or tracker.is_cut_short) and tracker.is_whole():
                tracker.look()

    def rewrite(self, plan: Callable[[str], Merged], choice: Choice, **event: Any) -> Rewritten:
        if not (tracker := self.tracker(USER)).top.is_dir() and self.setup.root_folder:
            raise ConfigError(f"The session's workspace, {tracker.top}, is no longer there.")
        tree, before = "", 0

        def look() -> str:
            nonlocal tree, before
            tree, before = tracker.look(), self.state.seq - 1
            return tree

        done = tracker.rewrite(plan, choice, look, **event)
        return Rewritten(self.trees.path.parent, *done, {}, before, self.tree(USER) != tree)


def history(folder: Path, until: int | None = None) -> FileHistory:
    """If the session was killed in the middle of a call, that call's changes are logged first."""
    manifest = folders.read_manifest(folder)
    notes = [path for path in folder.glob(f"{TREES}/*.*") if path.suffix in (".running", ".writing")]
    if notes and not is_being_written(folder) and "archive" not in manifest:
        with Stopped(folder) as session:
            session.catch_up()
    return _history(folder, until)


def _history(folder: Path, until: int | None = None) -> FileHistory:
    events = JournalReader(folder).events()
    return FileHistory(events if until is None else takewhile(lambda event: event.seq <= until, events))


def require_record(folder: Path, past: FileHistory) -> None:
    git.program()
    if not past.steps or folders.read_manifest(folder).get("dry_run"):
        raise ConfigError(
            f"{folder.name} has no record of files: nothing in it has changed any, or a warning in its log "
            "says why they could not be recorded."
        )
    if not has_trees(folder):
        lacks = FILES if "archive" in folders.read_manifest(folder) else f"its folder {TREES}/"
        raise ConfigError(f"{folder.name} lacks {lacks}, which holds the files that its log names.")


def copy_of(past: FileHistory, agent: str | None) -> str:
    """Whose files an agent works in. By default it is the root."""
    return next((up for up in lineage(find_labelled(past.labels, agent or ROOT)) if past.of(up)), USER)


# Changes


@contextmanager
def changes(
    folder: Path, past: FileHistory, agent: str | None
) -> Iterator[tuple[Trees, list[Change], dict[str, Why]]]:
    """The agents' changes without the user's, the store that has their files, and what was left out."""
    address, copy = agent and find_labelled(past.labels, agent), copy_of(past, agent)
    steps = [step for step in past.of(copy) if step.before and step.event.cause != "found"]
    steps = [step for step in steps if address in (None, copy) or step.is_by(address or "")]
    if address == USER:
        steps = [step for step in past.of(USER) if step.before and step.event.cause == "found"]
    with open_trees(folder) as trees:
        net: dict[str, Change] = {}
        for span in (spans := _spans(steps)):
            for change in reading.changed_files(trees, *span):
                earlier = net.get(change.path)
                net[change.path] = _joined(trees, earlier, change) if earlier else change
        yield (
            trees,
            [net[path] for path in sorted(net) if net[path].old != net[path].new],
            _unrecorded(trees, spans),
        )


def _spans(steps: Sequence[Step]) -> list[Span]:
    """Steps that follow one another count as one."""
    spans: list[Span] = []
    for event, before in steps:
        start = spans.pop()[0] if spans and spans[-1][1] == before else before
        spans.append((start or event.tree, event.tree))
    return spans


def _joined(trees: Trees, first: Change, second: Change) -> Change:
    """Without what someone else did to the file between the two, as far as that can be told apart."""
    if first.new == second.old:
        return first._replace(new=second.new)
    base, mine, theirs = (
        reading.edited(trees, EMPTY, {"file": one}) for one in (second.old, first.new, second.new)
    )
    merged = merging.merge(trees, base, mine, theirs, lambda path: "theirs")
    return first._replace(new=reading.entry_at(trees, merged.tree, "file"))


def _unrecorded(trees: Trees, spans: Sequence[Span]) -> dict[str, Why]:
    return {path: why for span in spans for path, why in reading.unrecorded(trees, *span).items()}


# Undo


def undo(folder: Path, to: int | None, choice: Choice) -> Rewritten:
    """Takes back, newest first, all that was done after event `to` but the user's own edits."""
    with Stopped(folder) as session:
        session.catch_up()
        require_record(folder, past := _history(folder))
        if to is not None and to > past.last:
            raise ConfigError(f"{folder.name} has events 0 to {past.last}, so it cannot go back to {to}.")
        later = [step for step in past.of(USER) if step.event.seq > (to or 0) and step.event.cause != "found"]
        spans, trees, kept = _spans(later), session.trees, dict[str, str]()

        def plan(current: str) -> Merged:
            tree, conflicts = current, dict[str, Conflict]()
            for before, after in reversed(spans):
                tree, found = merging.merge(trees, after, tree, before, choice, ("yours", "undone"))
                conflicts = {conflict.path: conflict for conflict in found} | conflicts
            kept.clear()
            kept.update(remains.among_removed(trees, later, current, tree))
            entries = {path: reading.entry_at(trees, current, path) for path in kept}
            return Merged(reading.edited(trees, tree, entries) if kept else tree, sorted(conflicts.values()))

        done = session.rewrite(plan, choice, cause="undone")
        return done._replace(left_out=_unrecorded(trees, spans), kept=kept)


# Apply


def apply(folder: Path, agent: str | None, choice: Choice) -> Rewritten:
    """Brings work into the user's folder: a fork's, an isolated root's, or that of the isolated `agent`."""
    manifest = folders.continuable(folder)
    with ExitStack() as stack:
        session = target = stack.enter_context(Stopped(folder))
        session.catch_up(looks=True)
        past, origin = _history(folder), manifest.get("forked_from")
        copy = find_labelled(past.labels, agent) if agent else copy_of(past, None)
        if copy == USER and origin:
            session.tracker(USER).look()
            past = _history(folder)
        require_record(folder, past)
        if not past.of(copy) or (copy == USER and not origin):
            whose = f"{copy} has no copy of its own" if agent else f"{folder.name} is no fork"
            raise ConfigError(f"{whose}, so its changes are in its folder already. Name an isolated agent.")
        if origin:
            target = stack.enter_context(Stopped(_source_of(folder, manifest)))
            target.catch_up()
            target.trees.adopt(session.trees)
        own = _history(target.trees.path.parent) if origin else past
        trees, (versions, start) = target.trees, _versions(past, copy, origin)
        undone = _spans([step for step in own.of(USER) if step.event.cause == "undone"])
        applied = {step.event.source_tree for step in own.of(USER) if step.event.cause == "applied"}
        known = [*versions[: start + 1], *(tree for tree in versions[start + 1 :] if tree in applied)]
        taken_back = {change.path for span in undone for change in reading.changed_files(trees, *span)}

        def plan(mine: str) -> Merged:
            base = _base(trees, known, start, mine, taken_back)
            return merging.merge(trees, base, mine, versions[-1], choice, ("yours", "applied"))

        source = None if origin else copy
        done = target.rewrite(plan, choice, cause="applied", source=source, source_tree=versions[-1])
        return done._replace(left_out=_unrecorded(trees, [(versions[start], versions[-1])]))


def _source_of(folder: Path, manifest: dict[str, Any]) -> Path:
    origin = manifest["forked_from"]
    source = (folder / str(manifest.get("source", f"../{origin['session']}"))).resolve()
    with suppress(JournalError):
        for _ in (reader := JournalReader(source)).raw_batches():
            if reader.head == origin["head"]:
                return source
    raise ConfigError(
        f"The session that {folder.name} was forked from, {origin['session']}, is no longer there. "
        f"`conjure changes {folder.name}` prints a patch for `git apply`."
    )


def _versions(past: FileHistory, copy: str, origin: dict[str, Any] | None) -> tuple[list[str], int]:
    """A folder's trees in order, and which of them its changes count from."""
    steps = past.of(copy)
    trees = [step.event.tree for step in steps]
    if copy == USER and origin:
        start = sum(step.event.seq <= origin["at"] for step in steps)
        first = [origin["tree"]] if "tree" in origin else []
        return [*trees[:start], *first, *trees[start:]], start if first else max(start - 1, 0)
    merges = [step.event for step in past.of(USER) if step.event.source == copy]
    return trees, trees.index(merges[-1].source_tree or "") if merges else 0


def _base(trees: Trees, versions: list[str], start: int, mine: str, taken_back: set[str]) -> str:
    """A file counts from a later version if that was applied before, and an earlier one if it was undone."""
    edits: dict[str, Entry | None] = {}
    for number, span in enumerate(pairwise(versions)):
        for path, old, new in reading.changed_files(trees, *span):
            current = reading.entry_at(trees, mine, path)
            if current == new if number >= start else path in taken_back and current in (old, new):
                edits[path] = current
    return reading.edited(trees, versions[start], edits) if edits else versions[start]
