"""Proof that a log follows from its inputs: each decision, step and model request is derived again."""

import difflib
import json
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import orjson
from attrs import Factory, define, evolve, frozen

from conjure.effects.planner import PROGRAMS, Planner
from conjure.interpreters.store.attachments import StoredFiles, stored_in
from conjure.interpreters.store.command_codec import encode_command
from conjure.interpreters.store.files import BLOBS
from conjure.interpreters.store.folders import read_manifest
from conjure.interpreters.store.locations import store_at
from conjure.interpreters.store.protocol import Store
from conjure.interpreters.store.reader import JournalReader, RecordedBatch
from conjure.kernel import commands as cmd
from conjure.kernel import events as ev
from conjure.kernel.codec import Json, encode_event
from conjure.kernel.content import Content
from conjure.kernel.machine import Fold

# What an export's batch may ask to have taken as recorded, because scrubbing changed it. Least first.
TRUST = ("digests", "decision")
_OWN_WORDS = {"corrected": ("text",), "correct": ("text",), "routed": ("reason",), "route": ("reason",)}


@frozen
class Divergence:
    seq: int
    what: str
    recorded: str
    derived: str

    @property
    def line(self) -> int:
        return self.seq + 1

    def __str__(self) -> str:
        sides = self.recorded.splitlines(), self.derived.splitlines()
        diff = [line[:400] for line in difflib.unified_diff(*sides, "recorded", "derived", lineterm="")]
        more = [f"… and {len(diff) - 80} more lines"] if len(diff) > 80 else []
        return "\n".join([f"line {self.line}: {self.what}", *diff[:80], *more])


@define
class Verification:
    events: int = 0
    decisions: int = 0
    requests: int = 0
    scripts: int = 0  # executions that were run again
    divergence: Divergence | None = None
    notes: list[str] = Factory(list)  # what was taken as an input
    unchecked: list[str] = Factory(list)  # what should have been derived again, and could not be

    @property
    def result(self) -> Literal["verified", "diverged", "not_verified"]:
        return "diverged" if self.divergence else "not_verified" if self.unchecked else "verified"

    @property
    def ok(self) -> bool:
        return self.result == "verified"

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def verify(source: Path | Store, *, progress: Callable[[int], None] = lambda size: None) -> Verification:
    """Calls no model and runs no tool. A damaged log raises JournalError, which names the line."""
    about = read_manifest(Path(source)).get("archive") if isinstance(source, str | Path) else None
    reader, checker = JournalReader(source), Checker(archive=about is not None)
    report, stored = checker.report, dict[str | None, Content]()
    for batch in reader.batches():
        try:
            report.divergence = checker.check(batch)
        except Exception as error:  # a forged log can hold what no rule expects
            report.divergence = Divergence(
                batch.events[0].seq, f"it does not follow from the lines before it ({error!r:.200})", "", ""
            )
        if report.divergence:
            return report
        stored |= {one.hash: one for event in batch.events for one in stored_in(event)}
        progress(reader.size)
    _check_stored(source, stored.values(), about, report)
    report.notes += [reader.notice] if reader.notice else []
    report.unchecked += [] if report.events else ["The log is empty."]
    if checker.archive:
        _conclude_archive(checker, about if isinstance(about, dict) else {}, reader)
    if checker.has_scripts:
        _verify_scripts(source, report, scrubbed=isinstance(about, dict) and bool(about.get("scrubbed")))
    return report


def _check_stored(
    source: Path | Store, contents: Iterable[Content], about: Any, report: Verification
) -> None:
    """An export names the files that it left out."""
    files = StoredFiles(store_at(Path(source)) if isinstance(source, str | Path) else source)
    omitted = str(about.get("omitted")) if isinstance(about, dict) else ""
    for content in contents:
        if f"{BLOBS}/{content.hash}" in omitted:
            report.note(f"The export leaves out {content.name}, which its models were shown.")
        else:
            files.data(content)


def _verify_scripts(source: Path | Store, report: Verification, *, scrubbed: bool = False) -> None:
    from conjure.interpreters.records.playback import verify_scripts

    playback = verify_scripts(islice(JournalReader(source).events(), report.events), scrubbed=scrubbed)
    report.scripts = playback.executions
    report.notes += playback.notes
    report.unchecked += playback.unchecked
    if found := playback.diverged:
        report.divergence = Divergence(found.seq, found.what, _pretty(found.recorded), _pretty(found.derived))


def _conclude_archive(checker: "Checker", about: dict[str, Any], reader: JournalReader) -> None:
    report, (digests, decisions) = checker.report, (checker.trusted[trust] for trust in TRUST)
    if about.get("head") != reader.head:
        what = "the log ends here, and the export's manifest names another last hash"
        report.divergence = Divergence(max(reader.count - 1, 0), what, str(about.get("head")), reader.head)
    elif isinstance(line := about.get("source_diverges_at_line"), int):
        report.divergence = Divergence(line - 1, "the log that this was exported from did not verify", "", "")
    report.note(f"This is an export, chained anew from a log that ended at {about.get('source_head')}.")
    if digests:
        report.note(
            f"{len(digests):,} of its decisions trust the recorded sizes and digests of scrubbed text."
        )
    if decisions:
        lines = ", ".join(str(seq + 1) for seq in decisions[:10]) + (", …" if len(decisions) > 10 else "")
        report.note(
            f"Scrubbed text shaped {len(decisions):,} of its decisions, which were trusted as recorded "
            f"(line {lines}). `conjure audit` still rechecks their authority."
        )


def _pretty(value: Any) -> str:
    return json.dumps(value, indent=1, ensure_ascii=False)


class Checker:
    """A batch that diverges leaves the state as it was."""

    def __init__(self, *, archive: bool = False) -> None:
        self.archive = archive
        self.trusted: dict[str, list[int]] = {trust: [] for trust in TRUST}
        self.fold, self.planner, self.report = Fold(), Planner(is_scrubbed=archive), Verification()
        self.past = Fold(keeps_past=True)  # kept only for an export, which describes the whole run
        self.has_scripts = False

    def take(self, events: Sequence[ev.Event]) -> None:
        """As recorded."""
        self.fold.extend(events)
        self.past.extend(events if self.archive else ())

    def check(self, batch: RecordedBatch) -> Divergence | None:
        d, first = self.fold.view, batch.events[0]
        rules = first.rules if isinstance(first, ev.SessionStarted | ev.Resumed) else d.rules
        self.report.events += len(batch.events)
        if rules != ev.RULES_VERSION:
            why = f"It has events from rules {rules}, and only rules {ev.RULES_VERSION} can be derived again."
            self.report.unchecked += [] if why in self.report.unchecked else [why]
            self.take(batch.events)
            return None
        self.has_scripts |= any(isinstance(e, ev.ProgramStarted) and e.kind == "script" for e in batch.events)
        trust = batch.trusted if self.archive else None
        if trust:
            self.trusted[trust].append(first.seq)
        if trust == "decision":
            self.take(batch.events)
            return None
        if divergence := self._check_plan(batch, trust):
            return divergence
        derived = list(self.fold.attempt(batch.command, first.ts)[0])
        if trust and isinstance(first, ev.TurnStarted) and derived and isinstance(derived[0], ev.TurnStarted):
            derived[0] = evolve(derived[0], gist=first.gist)
        if tuple(derived) != batch.events and not self._differ_in_words(
            [*map(encode_event, derived)], [*map(encode_event, batch.events)]
        ):
            return _first_difference(batch.events, derived)
        self.take(batch.events)
        self.report.decisions += 1
        return None

    def _check_plan(self, batch: RecordedBatch, trust: str | None) -> Divergence | None:
        """A command that the planner makes must be the one that it makes now."""
        d, recorded, seq = self.fold.view, batch.command, batch.events[0].seq
        if (key := self._planned_for(recorded)) is None:
            return None
        if (work := d.work.get(key)) is None:
            return Divergence(seq, f"no work was owed for {key}", _pretty(encode_command(recorded)), "")
        derived = self.planner.command(d, work)
        self.report.requests += isinstance(recorded, cmd.CallModel)
        if trust and isinstance(derived, cmd.CallModel) and isinstance(recorded, cmd.CallModel):
            derived = evolve(derived, digest=recorded.digest, size=recorded.size, extends=recorded.extends)
        if trust and isinstance(derived, cmd.Step) and isinstance(recorded, cmd.Step):
            derived = evolve(derived, key=recorded.key)
        if self._is_same(derived, recorded):
            return None
        _, outcome = self.fold.attempt(derived, batch.events[0].ts)
        if not outcome["ok"] and self._is_same(self.planner.abandon(d, work, outcome), recorded):
            return None
        what = "the model request" if isinstance(recorded, cmd.CallModel) else "the step"
        return Divergence(
            seq,
            f"{what} of {key} is not the one that the log leads to",
            _pretty(encode_command(recorded)),
            _pretty(encode_command(derived)),
        )

    def _is_same(self, a: cmd.Command, b: cmd.Command) -> bool:
        one, other = encode_command(a), encode_command(b)
        return orjson.dumps(one) == orjson.dumps(other) or self._differ_in_words([one], [other])

    def _differ_in_words(self, ours: list[Json], recorded: list[Json]) -> bool:
        """And in nothing else. So better wording leaves an older log verifiable."""
        if orjson.dumps([*map(_unworded, ours)]) != orjson.dumps([*map(_unworded, recorded)]):
            return False
        self.report.note("Some messages are worded otherwise today. Their words were taken as recorded.")
        return True

    def _planned_for(self, command: cmd.Command) -> str | None:
        if isinstance(command, cmd.UseTool):
            return command.call
        if isinstance(command, cmd.StartTurn | cmd.CallModel | cmd.Correct | cmd.Route):
            return command.agent
        if isinstance(command, cmd.EndTurn | cmd.FailTurn):
            return command.agent if self.fold.view.agents[command.agent].profile.model else None
        if isinstance(command, cmd.Step | cmd.EndProgram):
            profile = self.fold.view.programs[command.program].profile
            if profile.kind == "pure" and profile.name not in PROGRAMS:
                self.report.note(
                    f"The program {profile.name} is not built in. Its steps were taken as recorded."
                )
            elif profile.kind == "pure":
                return command.program
        return None


def _unworded(record: Json) -> Json:
    """An event or command with its codes and parameters, but not the sentences that explain them."""
    kind = record.get("type") or record.get("do")
    holders = ("outcome", "fault", *(["body"] if record.get("kind") in ("failure", "paused") else []))
    words = ("error", "message", *_OWN_WORDS.get(str(kind), ()))
    return {
        name: {k: v for k, v in value.items() if k not in words} if name in holders else value
        for name, value in record.items()
        if name not in words
    }


def _first_difference(recorded: Sequence[ev.Event], derived: Sequence[ev.Event]) -> Divergence:
    index = next(
        (i for i, pair in enumerate(zip(recorded, derived, strict=False)) if pair[0] != pair[1]),
        min(len(recorded), len(derived)),
    )
    sides = [
        _pretty(encode_event(events[index])) if index < len(events) else "" for events in (recorded, derived)
    ]
    return Divergence(
        recorded[min(index, len(recorded) - 1)].seq, "the rules decide this command otherwise", *sides
    )
