"""Chooses the folder in which a benchmark runs, a new one or an earlier one, and makes it ready."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from attrs import frozen

from conjure.effects.programs.keys import digest
from conjure.interpreters.benchmarks import files, folder
from conjure.interpreters.benchmarks.arms import Arm
from conjure.interpreters.benchmarks.folder import Plan
from conjure.interpreters.benchmarks.tasks import Task, beside
from conjure.interpreters.config.model import Config
from conjure.interpreters.store import folders
from conjure.interpreters.system.staging import staging
from conjure.interpreters.tools.protection.policy import Protection
from conjure.interpreters.trees.plain_copies import remove
from conjure.projections.text import some
from conjure.support.errors import ConfigError

MAX_TRIALS = 100_000


@frozen(kw_only=True)
class Design:
    """What is asked for. Amounts are in nano-dollars."""

    tasks_file: Path
    tasks: Sequence[Task]
    arms: Sequence[Arm]  # none, if recorded trials are only to be scored
    config: Config  # for the checks
    store: Path
    repeats: int = 1
    budget: int | None = None
    trial_budget: int | None = None
    timeout_s: float | None = None
    concurrency: int = 1
    dry_run: bool = False
    auto_approve: bool = False

    def source(self, task: Task, arm: Arm) -> Path | None:
        """The folder of which a trial gets a copy."""
        found = beside(self.tasks_file, task.folder) if task.folder else arm.folder
        return found if found and found.is_dir() else None


@frozen
class Place:
    folder: Path
    plan: Plan
    notices: Sequence[str] = ()


@contextmanager
def recorded(path: Path) -> Iterator[Place]:
    with folder.holding(path):
        yield Place(path, folder.read_plan(path))


@contextmanager
def prepared(design: Design, name: str | None, env: Mapping[str, str]) -> Iterator[Place]:
    """With no name, it goes on with an unfinished benchmark only if nothing that a trial gets has changed."""
    if (trials := len(design.tasks) * len(design.arms) * design.repeats) > MAX_TRIALS:
        raise ConfigError(f"That is {trials:,} trials, and the most is {MAX_TRIALS:,}. Lower --repeats.")
    if name is not None:
        folders.check_name(name)
    folders.prepare(design.store, "benchmarks")
    home = design.store / "benchmarks"
    bounds = (design.trial_budget, design.timeout_s)
    keys = {arm.name: digest([arm.key(env), *bounds]) for arm in design.arms}
    config = os.path.relpath(design.config.path, home / "NAME") if design.config.path else None
    plan = Plan(keys, digest([task.key for task in design.tasks]), design.repeats, design.dry_run, config)
    with ExitStack() as stack:
        with staging(home, home) as scratch:
            sources = _take_files(design, scratch)
            path, notices = (home / name, []) if name else _choose(design.store, plan, scratch, sources)
            stack.enter_context(folder.holding(path))
            if folder.is_benchmark(path):
                notices += _edited_arms(path, plan)
            if changed := _changed_files(path, scratch, sources):
                notices.append(
                    f"Trials start from the files as they were at first. Changed since: {changed}."
                )
            for place, source in sources.items():
                _keep(scratch / place, path / "files" / place, source, _withheld(design))
        folder.write_plan(path, plan)
        yield Place(path, plan, notices)


def _withheld(design: Design) -> set[Path]:
    tests = (beside(design.tasks_file, task.tests) for task in design.tasks if task.tests)
    return {design.tasks_file.resolve(), *tests}


def _take_files(design: Design, scratch: Path) -> dict[str, Path]:
    withheld, taken = _withheld(design), dict[str, Path]()
    for arm in design.arms:
        for source in filter(None, {design.source(task, arm) for task in design.tasks}):
            if any(map(source.is_relative_to, withheld)):
                raise ConfigError(
                    f"{source} is a trial's folder, so it cannot be `tests`. Give them their own."
                )
            if (place := folder.place_of(source, design.store)) not in taken:
                files.take(source, scratch / place, Protection.of(arm.config, design.store), withheld)
                taken[place] = source
    return taken


def _keep(copy: Path, kept: Path, source: Path, withheld: set[Path]) -> None:
    """The first copy stays, less the tests of any task that has been added since."""
    if not kept.exists():
        kept.parent.mkdir(exist_ok=True)
        copy.rename(kept)
    for path in (kept / one.relative_to(source) for one in withheld if one.is_relative_to(source)):
        if path.resolve() == path:
            remove(path) if path.is_dir() else path.unlink(missing_ok=True)


def _changed_files(path: Path, scratch: Path, places: Iterable[str]) -> str:
    kept = (place for place in places if (path / "files" / place).exists())
    return some(name for place in kept for name in files.changes(path / "files" / place, scratch / place))


def _choose(store: Path, plan: Plan, scratch: Path, places: Collection[str]) -> tuple[Path, list[str]]:
    notices = []
    for path in folder.unfinished(store, plan):
        if not (changed := _changed_files(path, scratch, places)):
            return path, []
        notices.append(
            f"This starts anew, since files have changed after {path.name} stopped: {changed}. To finish "
            f"that one on the files as they were, add --session {path.name}"
        )
    return store / "benchmarks" / folders.fresh_name(), notices[:1]


def _edited_arms(path: Path, plan: Plan) -> list[str]:
    earlier = folder.read_plan(path)
    folders.check_dry_run(path.name, was=earlier.dry_run, wanted=plan.dry_run)
    edited = (name for name, key in plan.arms.items() if earlier.arms.get(name, key) != key)
    return [f"{name} has changed, so its earlier trials no longer count." for name in edited]
