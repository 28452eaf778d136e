"""Runs and checks the trials of a benchmark that the logs do not have yet."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from threading import Lock

from attrs import evolve, frozen

from conjure.effects.programs.keys import digest
from conjure.interpreters.benchmarks import files, folder
from conjure.interpreters.benchmarks.checks import JUDGING, Checks
from conjure.interpreters.benchmarks.planning import Design, Place
from conjure.interpreters.benchmarks.purse import Purse
from conjure.interpreters.benchmarks.sessions import POLL_S, UNSCORED, Job, Row, Sessions, charged
from conjure.interpreters.benchmarks.tasks import Task
from conjure.interpreters.runtime.blocking import Runtime
from conjure.interpreters.store.locations import list_sessions
from conjure.interpreters.trees.lasting import OWN
from conjure.interpreters.trees.plain_copies import remove
from conjure.kernel.ids import ROOT
from conjure.kernel.models import NANO
from conjure.kernel.state import NO_ACCOUNT, State
from conjure.support.errors import ConjureError, Paused, SessionClosed
from conjure.support.values import clip

MOST_FAULTS = 3  # of one arm in a row, after which the fault is taken to be every trial's


@frozen
class Trial:
    session: str
    arm: str
    number: int  # of its task
    repeat: int
    task: Task


class Benchmark:
    def __init__(self, design: Design, place: Place, is_stopped: Callable[[], bool]) -> None:
        self._design, self._place, self._is_stopped = design, place, is_stopped
        self._arms, dry_run = {arm.name: arm for arm in design.arms}, place.plan.dry_run
        self._sessions = Sessions(
            place.folder, dry_run=dry_run, auto_approve=design.auto_approve, is_stopped=is_stopped
        )
        self._checks = Checks(self._sessions, design.config, design.tasks_file, dry_run, not design.arms)
        self.trials = list(self._in_order())
        self._runs: dict[str, Row] = {}
        self._ending: tuple[str, str] | None = None
        self._faults_in_a_row, self._first_fault = Counter[str](), ""
        self._lock = Lock()

    def _in_order(self) -> Iterator[Trial]:
        """Task by task, so that a stop leaves pairs. The arms take turns to go first, and fill the cache."""
        plan, names = self._place.plan, list(self._place.plan.arms)
        for repeat in range(1, plan.repeats + 1):
            seen = Counter[str]()
            for number, task in enumerate(self._design.tasks, 1):
                seen[key := task.key] += 1
                first = (number + repeat - 2) % len(names)
                for arm in (*names[first:], *names[:first]):
                    yield Trial(plan.trial(arm, key, seen[key], repeat), arm, number, repeat, task)

    def run(self, progress: Callable[[Row, int], None]) -> Row:
        """`progress` gets each trial that has just run, and how many are over. Returns a report's facts."""
        design, waiting = self._design, iter(self.trials)
        if design.budget is not None:
            self._sessions.purse = Purse(design.budget, self._spending()[0], design.concurrency)

        def work() -> None:
            try:
                while trial := self._next(waiting):
                    self._try(trial, progress)
            except BaseException:
                self._ending = self._ending or ("failed", "")
                raise

        with ThreadPoolExecutor(design.concurrency, "conjure-trial") as threads:
            workers = [threads.submit(work) for _ in range(design.concurrency)]
            while wait(workers, POLL_S).not_done:  # a signal is heeded only between waits
                pass
        for worker in workers:
            worker.result()
        facts = self._facts()
        if self._arms and facts["status"] == "done":
            folder.write_plan(self._place.folder, evolve(self._place.plan, is_finished=True))
        return facts

    def _next(self, waiting: Iterator[Trial]) -> Trial | None:
        with self._lock:
            return next(waiting, None)

    def _try(self, trial: Trial, progress: Callable[[Row, int], None]) -> None:
        """After a stop nothing new begins, but what had ended is still scored."""
        try:
            is_new = (ended := self._sessions.ended(trial.session)) is None
            if ended is None and (self._ending or not self._arms):
                return
            summary, state = ended or self._carry_out(trial)
            fault = self._checks.fault(trial.task, summary)
        except ConjureError as error:
            return self._note_fault(trial, error)
        run = summary | {"arm": trial.arm, "task": trial.number, "repeat": trial.repeat}
        run |= {"passed": fault is None, "why": fault, "stand_in": _used_stand_in(state)}
        with self._lock:
            self._runs[trial.session], self._faults_in_a_row[trial.arm] = run, 0
            if is_new:
                progress(run, len(self._runs))

    def _note_fault(self, trial: Trial, error: ConjureError) -> None:
        status = {SessionClosed: "interrupted", Paused: "paused"}.get(type(error), "failed")
        where = f"task {trial.number}, {trial.arm}: {error}"
        with self._lock:
            if error.code == UNSCORED:
                self._faults_in_a_row[trial.arm] += 1
                self._first_fault = self._first_fault or where
            if error.code != UNSCORED or self._faults_in_a_row[trial.arm] >= MOST_FAULTS:
                reason = str(error) if status == "interrupted" else f"It stopped at {where}"
                self._ending = self._ending or (status, reason)

    def _carry_out(self, trial: Trial) -> tuple[Row, State]:
        design, arm = self._design, self._arms[trial.arm]
        source = design.source(trial.task, arm)
        start = source and self._place.folder / "files" / folder.place_of(source, design.store)
        job = Job(
            trial.session,
            arm.config,
            partial(arm.begin, task=trial.task, records=design.store),
            lambda workspace: files.lay_out(workspace, start),
            source,
            design.trial_budget,
            design.timeout_s,
        )
        summary, state = self._sessions.finish(job)
        if start and not state.files:
            self._share_if_unchanged(self._sessions.path(trial.session) / OWN, start)
        return summary, state

    def _share_if_unchanged(self, workspace: Path, start: Path) -> None:
        """Or a thousand trials that only read would keep a thousand copies."""
        if files.listing(workspace) == files.listing(start):
            (link := workspace.with_name("link")).symlink_to(os.path.relpath(start, workspace.parent))
            workspace.rename(spare := workspace.with_name("spare"))
            link.rename(workspace)
            remove(spare)

    def _spending(self) -> tuple[int, int | None]:
        """By every session in the folder, and by the judges among them, if that is known."""
        total, judging, is_priced = 0, 0, True
        for path in list_sessions(self._place.folder):
            total += charged(state := Runtime.replay(path).live_state)
            if path.name.startswith(JUDGING) and path.name not in self._runs:
                judging += charged(state)
                is_priced &= not state.accounts.get(ROOT, NO_ACCOUNT).unpriced
        return total, judging if is_priced else None

    def _facts(self) -> Row:
        design, plan = self._design, self._place.plan
        runs = [self._runs[trial.session] for trial in self.trials if trial.session in self._runs]
        status, reason = self._ending or ("done", None)
        if status == "done" and (missing := len(self.trials) - len(runs)):
            how = f"were not scored, as at {self._first_fault}" if self._first_fault else "have not been run."
            status, reason = "failed", f"{missing:,} of {len(self.trials):,} trials {how}"
        spent, judging = self._spending()
        return {
            "benchmark": self._place.folder.name,  # first, since a saved report is known by it
            "status": status,
            "reason": reason,
            "arms": list(plan.arms),
            "tasks": [{"key": digest(repr(task)), "text": clip(task.task, 300)} for task in design.tasks],
            "repeats": plan.repeats,
            "dry_run": plan.dry_run,
            "spent_usd": spent / NANO,
            "judging_usd": None if judging is None else judging / NANO,
            "store": str(self._place.folder),
            "runs": runs,
        }


def _used_stand_in(state: State) -> bool:
    offline = {model.id for model in state.settings.models if model.provider == "offline"}
    items = (item for talk in state.conversations.values() for item in talk.items)
    return any(getattr(item, "model", None) in offline for item in items)
