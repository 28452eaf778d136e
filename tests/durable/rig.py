"""Durable functions in real sessions. A kill is a log cut at a batch, which is what a crash leaves."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import orjson

from conjure import Runtime, ScriptedEngine
from conjure.interpreters.store.reader import JournalReader
from conjure.kernel import events as ev
from conjure.testing import assert_replays, check_invariants

STORE = Path("store")
FOLDER = STORE / "sessions" / "s"


def factory(behavior):
    return lambda address, spec: ScriptedEngine(behavior)


@contextmanager
def opened(behavior=None, config=None, **options):
    """Afterwards its log must refold and verify."""
    engines = {"engine_factory": factory(behavior)} if behavior else {}
    rt = Runtime.open("s", config, store_dir=STORE, durability="os", **engines, **options)
    try:
        yield rt
    finally:
        rt.shutdown()
    check_invariants(rt.state)
    assert_replays(rt.session_dir)


def run(function, *args, behavior=lambda engine, prompt, mail: prompt.upper()):
    with opened(behavior) as rt:
        return rt.run(function, *args)


def events():
    return list(JournalReader(FOLDER).events())


def kill_after(seq):
    """Keeps the log up to the end of the batch that holds this event."""
    journal = FOLDER / "journal.jsonl"
    lines = journal.read_bytes().splitlines(keepends=True)
    end = next(n for n in range(seq, len(lines)) if "more" not in orjson.loads(lines[n]))
    journal.write_bytes(b"".join(lines[: end + 1]))
    shutil.rmtree(FOLDER / "snapshots", ignore_errors=True)


def kill_at(condition, number=-1):
    kill_after([event.seq for event in events() if condition(event)][number])


def kill_before_the_end():
    kill_after([event.seq for event in events() if isinstance(event, ev.ProgramEnded)][-1] - 1)
