"""What one side of a row is measured with."""

import gc
import os
import resource
import sys
import time
from contextlib import contextmanager
from pathlib import Path

# Beside the checkout, since the temporary folder is often in memory, where fsync is free.
CACHE = Path(__file__).resolve().parents[1] / ".cache" / "bench"


class Timer:
    def __init__(self):
        self.figures = {"cpu": 0.0, "wall": 0.0}

    @contextmanager
    def timing(self):
        cpu, wall = _cpu(), time.perf_counter()
        yield
        self.figures["wall"] += time.perf_counter() - wall
        self.figures["cpu"] += _cpu() - cpu


class Meter(Timer):
    """A side gets an empty `folder`, does its work inside `timing()`, and may add `figures` of its own."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)
        gc.collect()
        self._resident = memory("VmRSS")

    @contextmanager
    def timing(self):
        with super().timing():
            yield
        self.figures["peak"] = memory("VmHWM") - self._resident

    def grown(self):
        return memory("VmRSS") - self._resident

    def stored(self):
        return sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())


def _cpu():
    """User and system time, of all threads and of the children that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def memory(field):
    """Bytes. Where there is no /proc, the peak stands in for both fields."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


@contextmanager
def counted_syncs():
    """Gives a list that grows by one with each fsync or fdatasync."""
    calls = []
    real = {name: getattr(os, name) for name in ("fsync", "fdatasync") if hasattr(os, name)}
    for name, sync in real.items():
        setattr(os, name, lambda fd, sync=sync: calls.append(sync(fd)))
    try:
        yield calls
    finally:
        vars(os).update(real)


def check(found, expected):
    if found != expected:
        raise SystemExit(f"Wrong result: {found!r:.200} instead of {expected!r:.200}")


def question(number):
    """One kilobyte of text. The model server answers with its number."""
    return f"N={number} {'Say more about the tides. ' * 40}"[:1000]
