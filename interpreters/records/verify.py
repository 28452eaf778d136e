"""Proof that a log follows from its inputs: each decision, step and model request is derived again."""

import difflib
import json
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import orjson
from attrs import Factory, define, evolve, frozen

from conjure.effects.planner import Planner, abandon
from conjure.effects.programs.running import PROGRAMS
from conjure.interpreters.store.disk import Disk
from conjure.interpreters.store.folders import read_manifest
from conjure.interpreters.store.reader import Batch, JournalReader
from conjure.kernel import commands as cmd
from conjure.kernel import events as ev
from conjure.kernel.codec import encode_command, encode_event
from conjure.kernel.decision import transact
from conjure.kernel.draft import Draft
from conjure.kernel.folding import advance

# What an export's batch may ask to have taken as recorded, because scrubbing changed it. Least first.
TRUST = ("digests", "decision")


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


def verify(source: Path | Disk, *, progress: Callable[[int], None] = lambda size: None) -> Verification:
    """Calls no model and runs no tool. A damaged log raises JournalError, which names the line."""
    about = read_manifest(Path(source)).get("archive") if isinstance(source, str | Path) else None
    reader, checker = JournalReader(source), Checker(archive=about is not None)
    report = checker.report
    for batch in reader.batches():
        try:
            report.divergence = checker.check(batch)
        except Exception as error:  # a forged log can hold what no rule expects
            report.divergence = Divergence(
                batch.events[0].seq, f"it does not follow from the lines before it ({error!r:.200})", "", ""
            )
        if report.divergence:
            return report
        progress(reader.size)
    report.notes += [reader.notice] if reader.notice else []
    report.unchecked += [] if report.events else ["The log is empty."]
    if checker.archive:
        _conclude_archive(checker, about if isinstance(about, dict) else {}, reader)
    if checker.has_scripts:
        _verify_scripts(source, report, scrubbed=isinstance(about, dict) and bool(about.get("scrubbed")))
    return report


def _verify_scripts(source: Path | Disk, report: Verification, *, scrubbed: bool = False) -> None:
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
        self.d, self.planner, self.report = Draft(), Planner(), Verification()
        self.has_scripts = False

    def check(self, batch: Batch) -> Divergence | None:
        d, first = self.d, batch.events[0]
        rules = first.rules if isinstance(first, ev.SessionStarted | ev.Resumed) else d.rules
        self.report.events += len(batch.events)
        if rules != ev.RULES_VERSION:
            why = f"It has events from rules {rules}, and only rules {ev.RULES_VERSION} can be derived again."
            self.report.unchecked += [] if why in self.report.unchecked else [why]
            advance(d, batch.events)
            return None
        self.has_scripts |= any(isinstance(e, ev.ProgramStarted) and e.kind == "script" for e in batch.events)
        trust = batch.trusted if self.archive else None
        if trust:
            self.trusted[trust].append(first.seq)
        if trust == "decision":
            advance(d, batch.events)
            return None
        if divergence := self._check_plan(batch, trust):
            return divergence
        savepoint = d.savepoint()
        derived, _ = transact(d, batch.command, first.ts)
        if trust and isinstance(first, ev.TurnStarted) and derived and isinstance(derived[0], ev.TurnStarted):
            derived[0] = evolve(derived[0], gist=first.gist)
        if tuple(derived) != batch.events:
            d.rollback(savepoint)
            return _first_difference(batch.events, derived)
        d.commit()
        self.report.decisions += 1
        return None

    def _check_plan(self, batch: Batch, trust: str | None) -> Divergence | None:
        """A command that the planner makes must be the one that it makes now."""
        d, recorded, seq = self.d, batch.command, batch.events[0].seq
        if (key := self._planned_for(recorded)) is None:
            return None
        if (work := d.work.get(key)) is None:
            return Divergence(seq, f"no work was owed for {key}", _pretty(encode_command(recorded)), "")
        derived = self.planner.command(d, work)
        self.report.requests += isinstance(recorded, cmd.CallModel)
        if trust and isinstance(derived, cmd.CallModel) and isinstance(recorded, cmd.CallModel):
            derived = evolve(derived, digest=recorded.digest, size=recorded.size, extends=recorded.extends)
        if _same(derived, recorded):
            return None
        savepoint = d.savepoint()
        _, outcome = transact(d, derived, batch.events[0].ts)
        d.rollback(savepoint)
        if not outcome["ok"] and _same(abandon(d, work, outcome), recorded):
            return None
        what = "the model request" if isinstance(recorded, cmd.CallModel) else "the step"
        return Divergence(
            seq,
            f"{what} of {key} is not the one that the log leads to",
            _pretty(encode_command(recorded)),
            _pretty(encode_command(derived)),
        )

    def _planned_for(self, command: cmd.Command) -> str | None:
        if isinstance(command, cmd.UseTool):
            return command.call
        if isinstance(command, cmd.StartTurn | cmd.CallModel | cmd.Correct | cmd.Route):
            return command.agent
        if isinstance(command, cmd.EndTurn | cmd.FailTurn):
            return command.agent if self.d.agents[command.agent].profile.model else None
        if isinstance(command, cmd.Step | cmd.EndProgram):
            profile = self.d.programs[command.program].profile
            if profile.kind == "pure" and profile.name not in PROGRAMS:
                self.report.note(
                    f"The program {profile.name} is not built in. Its steps were taken as recorded."
                )
            elif profile.kind == "pure":
                return command.program
        return None


def _same(a: cmd.Command, b: cmd.Command) -> bool:
    return orjson.dumps(encode_command(a)) == orjson.dumps(encode_command(b))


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
