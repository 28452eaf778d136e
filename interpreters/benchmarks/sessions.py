"""Sees one of a benchmark's sessions to its end, with nobody there, over any number of stops."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from attrs import frozen

from conjure.interpreters.benchmarks.purse import Purse
from conjure.interpreters.config.model import Config
from conjure.interpreters.runtime import opening, overrides
from conjure.interpreters.runtime.blocking import Runtime
from conjure.interpreters.session.setup import Setup
from conjure.interpreters.store import folders
from conjure.interpreters.store.files import FileStore
from conjure.interpreters.store.reader import JournalReader
from conjure.interpreters.trees.lasting import OWN
from conjure.interpreters.trees.plain_copies import remove
from conjure.kernel import commands as cmd
from conjure.kernel.events import Event
from conjure.kernel.ids import ROOT, USER
from conjure.kernel.models import NANO, dollars
from conjure.kernel.state import NO_ACCOUNT, State
from conjure.kernel.status import stopped_function
from conjure.projections.benchmarks.trial import (
    ENDED,
    ending_of,
    lost_to_stops,
    provider_fault,
    seconds_at_work,
    was_broken_by_a_stop,
)
from conjure.projections.summary import summary
from conjure.support.errors import AgentFailed, Paused, SessionClosed, WaitTimeout

MAX_QUESTIONS = 3  # a trial that asks more has not passed
NO_ANSWER = "Nobody is here to answer. Decide for yourself, and finish the task."
POLL_S = 0.1
UNSCORED = "unscored"  # the code of an error that leaves one trial for a later run, and lets the others go on
_COSTS = ("cost_usd", "estimated_usd")
Row = dict[str, Any]


@frozen
class Job:
    name: str
    config: Config
    begin: Callable[[Runtime], None]  # each time that it is opened
    fill: Callable[[Path], None] = lambda workspace: None
    original: Path | None = None  # the user's folder, of which its own is a copy
    budget: int | None = None  # what it may spend before it has failed, in nano-dollars
    timeout_s: float | None = None


def charged(state: State) -> int:
    """A call that a kill cut off counts at its worst, until a resume settles it."""
    account = state.accounts.get(ROOT, NO_ACCOUNT)
    return account.total + account.held


def _is_void(events: Sequence[Event]) -> bool:
    return provider_fault(events) is not None or was_broken_by_a_stop(events)


def _short(rt: Runtime) -> list[int]:
    """What each call needs that the session's own ceiling holds back."""
    return [p.needed for p in rt.live_state.pauses.values() if (p.reason, p.ceiling) == ("budget", ROOT)]


class Sessions:
    """Those in one benchmark's folder, which is a store."""

    def __init__(
        self, folder: Path, *, dry_run: bool, auto_approve: bool, is_stopped: Callable[[], bool]
    ) -> None:
        self.folder, self._is_stopped = folder, is_stopped
        self._dry_run, self._auto_approve = dry_run, auto_approve
        self.purse: Purse | None = None

    def path(self, name: str) -> Path:
        return self.folder / "sessions" / name

    def spent(self, name: str) -> int:
        return (
            charged(Runtime.replay(found).live_state) if (found := folders.existing(self.folder, name)) else 0
        )

    def ended(self, name: str) -> tuple[Row, State] | None:
        """Its summary and state as they were at its end, if it has reached that."""
        found = folders.existing(self.folder, name)
        if not (found and (ending := ending_of(JournalReader(found).events()))):
            return None
        state = Runtime.replay(found, until=ending.seq).state
        report, verdict = summary(state, name), dict(ending.data)
        lost = verdict.pop("lost") / NANO
        costs = {key: report[key] and max(round(report[key] - lost, 9), 0) for key in _COSTS}
        return report | costs | verdict, state

    def finish(self, job: Job) -> tuple[Row, State]:
        """Raises at whatever says nothing of an arm: a spent budget, a provider's fault, an approval."""
        needed = 0
        while not (found := self.ended(job.name)):
            if self.purse is None or overrides.budget_of(job.config) is None:
                self._attend(job, job.budget)
            else:
                needed = self._attend_on_a_share(job, self.purse, needed)
            events = list(JournalReader(self.path(job.name)).events())
            if _is_void(events):
                self.set_aside(job.name)
                if fault := provider_fault(events):
                    raise AgentFailed(fault, code=UNSCORED)
        return found

    def set_aside(self, name: str) -> None:
        """So that it is tried afresh. What it has spent still counts against the budget."""
        self.path(name).rename(self.path(f"{name}-void-{os.urandom(3).hex()}"))

    def _attend_on_a_share(self, job: Job, purse: Purse, needed: int) -> int:
        """Returns the least for its next share, which is more than this one had left."""
        before = self.spent(job.name)
        least = needed if job.budget is None else max(job.budget - before, 0)
        with purse.share(least, is_exact=job.budget is not None) as share:
            try:
                needed = self._attend(job, before + share.amount)
            finally:
                share.used = self.spent(job.name) - before
        return max(needed, share.amount - share.used + 1) if needed else 0

    def _attend(self, job: Job, ceiling: int | None) -> int:
        """Returns what its next call needs, if its share is spent."""
        self._heed_stop()
        with self._open(job, None if ceiling is None else ceiling / NANO) as rt:
            began = time.monotonic() - seconds_at_work(rt.events())
            job.begin(rt)
            verdict = self._verdict(job, rt, began)
            if verdict["status"] == "paused" and job.budget is None and (short := _short(rt)):
                return min(short)
            if not _is_void(events := rt.events()):
                more = {"seconds": round(time.monotonic() - began, 3), "lost": lost_to_stops(events)}
                opening.must(rt.host, cmd.Note(USER, ENDED, verdict | more))
        return 0

    def _verdict(self, job: Job, rt: Runtime, began: float) -> Row:
        if not self._settle(rt, None if job.timeout_s is None else began + job.timeout_s):
            rt.terminate(ROOT)
            return {"status": "timeout", "reason": f"It was not done after {job.timeout_s:g} s."}
        report = summary(state := rt.live_state, job.name)
        if state.approvals:
            raise AgentFailed(f"{report['reason']} Allow the tool in the config, or add --auto-approve.")
        for pause in state.pauses.values():
            if pause.reason in ("provider", "login", "unreported", "quota"):
                raise (Paused if pause.reason == "quota" else AgentFailed)(pause.message)
        if short := _short(rt):
            reason = f"Its next call could cost {dollars(min(short))}, which --trial-budget does not leave."
            return {"status": "paused", "reason": reason}
        if stopped_function(state) and not (state.pauses or state.questions):
            return {"status": "failed", "reason": "Its code cancelled itself, or tried to end the process."}
        return {"status": report["status"], "reason": report["reason"]}

    def _settle(self, rt: Runtime, deadline: float | None) -> bool:
        """Whether it came to rest in time."""
        answers = 0
        while deadline is None or time.monotonic() < deadline:
            self._heed_stop()
            with suppress(WaitTimeout):
                rt.wait_settled(timeout_s=POLL_S)
                if not (asked := rt.questions()) or answers == MAX_QUESTIONS:
                    return True
                rt.answer(asked[0], NO_ANSWER)
                answers += 1
        return False

    def _heed_stop(self) -> None:
        if self._is_stopped():
            raise SessionClosed("It was stopped. Nothing that finished is lost.")

    def _open(self, job: Job, usd: float | None) -> Runtime:
        config, folder = overrides.with_budget(job.config, usd), self.path(job.name)
        if folders.existing(self.folder, job.name) and ROOT in Runtime.replay(folder).live_state.agents:
            first = [cmd.SetBudget(USER, ROOT, usd)]
            return Runtime.resume(folder, config=config, first=first, auto_approve=self._auto_approve)
        remove(folder)  # it stopped before it had an agent, and so has cost nothing
        folders.create_session(self.folder, job.name)
        job.fill(folder / OWN)
        original = {"original": os.path.relpath(job.original, folder)} if job.original else {}
        FileStore(folder).update_manifest(benchmark=self.folder.name, **original)
        setup = Setup(job.name, dry_run=self._dry_run, has_workspace=True, copied_from=job.original)
        return Runtime._begin(setup, config, self.folder, None, auto_approve=self._auto_approve)
