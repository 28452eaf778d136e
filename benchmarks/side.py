"""Runs one side of one row in this process, and prints its figures as JSON.

python -m benchmarks.side spawn --size 2000 --profile
"""

import argparse
import cProfile
import gc
import importlib
import json
import os
import pstats
import sys
import tempfile
import threading
import time

from benchmarks.meter import CACHE, Meter
from benchmarks.rows import ROWS


def run(work, size):
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        work(meter := Meter(folder), size)
    return meter.figures


def profiled(work, size):
    """Counts every thread's own CPU time, so that waiting for a lock or the disk does not show."""
    profiles = []

    def begin(*ignored):
        profiles.append(profile := cProfile.Profile(time.thread_time))
        profile.enable()

    if sys.version_info < (3, 12):  # later, one profile sees all threads
        threading.setprofile(begin)
        begin()
    else:
        profiles.append(cProfile.Profile())
        profiles[0].enable()
    figures = run(work, size)
    stats = pstats.Stats(*profiles, stream=sys.stderr)
    stats.dump_stats(CACHE / "last.prof")
    stats.strip_dirs().sort_stats("tottime").print_stats(40)
    return figures


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.side", description=__doc__.splitlines()[0])
    parser.add_argument("row", choices=ROWS)
    parser.add_argument("side", nargs="?", default="ours", help="ours, or the name of one of its peers")
    parser.add_argument("--size", type=int, help="by default, the side's own")
    parser.add_argument("--gc-threshold", type=int, help="by default, Python's own")
    parser.add_argument("--profile", action="store_true", help="print a profile, and keep it in .cache/bench")
    args = parser.parse_args()
    row = ROWS[args.row]
    sides = row.sides()
    if args.side not in sides:
        parser.error(f"{args.row} has no side {args.side!r}; choose from {', '.join(sides)}")
    side = sides[args.side]
    os.environ["AUTOGEN_DISABLE_RUNTIME_TRACING"] = "true"  # it must be exactly this word
    os.environ["LANGSMITH_TRACING_V2"] = "false"  # or a developer's own setting would upload every step
    if args.gc_threshold:
        gc.set_threshold(args.gc_threshold)
    module, function = side.function.split(".")
    work = getattr(importlib.import_module(f"benchmarks.{module}"), function)
    if row.warm_up:  # both sides import much on first use, which is the last row's subject alone
        run(work, row.warm_up)
    print(json.dumps((profiled if args.profile else run)(work, args.size or round(row.size * side.share))))


if __name__ == "__main__":
    main()
