"""A benchmark's folder: a store of sessions, with the plan that names them and their first files."""

import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from attrs import asdict, frozen

from conjure.effects.programs.keys import digest
from conjure.interpreters.config.spelling import suggest
from conjure.interpreters.store import folders
from conjure.interpreters.store.files import replace_file
from conjure.support.errors import ConfigError, JournalError

PLAN, REPORT, PAGE = "benchmark.json", "report.json", "report.html"


@frozen
class Plan:
    """What the logs cannot say: which of them make up the benchmark."""

    arms: dict[str, str]  # each one's key, by its name
    tasks: str  # a digest of their keys
    repeats: int
    dry_run: bool
    config: str | None  # from the folder
    is_finished: bool = False

    def trial(self, arm: str, task_key: str, occurrence: int, repeat: int) -> str:
        """The name of its session."""
        key = digest([arm, self.arms[arm], task_key, occurrence])[:12]
        return f"{re.sub(r'[^A-Za-z0-9]+', '-', arm).strip('-')[:40] or 'arm'}-{key}-{repeat}"


def place_of(source: Path, store: Path) -> str:
    """The name of a folder's copy, which holds when the project moves as a whole."""
    return digest(os.fsencode(os.path.relpath(source, store)).hex())[:12]


def is_benchmark(folder: Path) -> bool:
    return os.path.isfile(folder / PLAN)


def all_in(store: Path) -> list[Path]:
    """The latest first."""
    plans = sorted((store / "benchmarks").glob(f"*/{PLAN}"), key=lambda path: -path.stat().st_mtime_ns)
    return [path.parent for path in plans]


def find(name: str, store: Path) -> Path:
    """By its name, as `latest`, or by its path."""
    known = {folder.name: folder for folder in all_in(store)}
    if found := known.get(name) or (name == "latest" and next(iter(known.values()), None)):
        return found
    if is_benchmark(path := Path(os.path.expanduser(name))):
        return path.resolve()
    raise ConfigError(
        f"There is no benchmark {name!r} in {store}. {suggest(name, known) if known else ''}".strip()
    )


def unfinished(store: Path, plan: Plan) -> list[Path]:
    """Those of the same arms and tasks, the latest first."""
    found = []
    for folder in all_in(store):
        with suppress(JournalError):
            earlier = read_plan(folder)
            is_same = (earlier.arms, earlier.tasks, earlier.dry_run) == (plan.arms, plan.tasks, plan.dry_run)
            if is_same and not earlier.is_finished:
                found.append(folder)
    return found


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Two processes could each spend the whole budget."""
    folders.prepare(folder)
    with (folder / "lock").open("wb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JournalError(f"The benchmark {folder.name} is running already.", code="locked") from None
        yield


def read_plan(folder: Path) -> Plan:
    try:
        return Plan(**_read(folder / PLAN))
    except TypeError:
        raise JournalError(f"{folder / PLAN} is damaged. Start a new benchmark.") from None


def read_report(folder: Path) -> dict[str, Any]:
    if not (folder / REPORT).exists():
        raise ConfigError(f"{folder.name} has no report yet. It gets one when it ends or is stopped.")
    return _read(folder / REPORT)


def write_plan(folder: Path, plan: Plan) -> None:
    replace_file(folder / PLAN, json.dumps(asdict(plan), indent=1).encode(), sync=True)


def write_report(folder: Path, report: dict[str, Any], page: str) -> None:
    replace_file(folder / PAGE, page.encode(), sync=False)
    replace_file(folder / REPORT, json.dumps(report).encode(), sync=True)


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise JournalError(f"{path} is damaged. Start a new benchmark.") from None
