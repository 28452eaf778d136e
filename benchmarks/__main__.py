"""Runs conjure beside other runtimes, each side in a fresh process, and prints Markdown tables."""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.machine import describe, table
from benchmarks.rows import ROWS

LINEAR = 12  # ten times the work may cost this much more: runs vary, and a larger heap misses more caches
SMALL = 5e6  # bytes; below this, a process's memory says more about the allocator than about the work


def positive(kind):
    def number(text):
        if not 0 < (value := kind(text)) < 1e6:
            raise argparse.ArgumentTypeError("must be above 0 and below a million")
        return value

    return number


def arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; by default, all")
    parser.add_argument("--repeats", type=positive(int), default=3)
    parser.add_argument("--scale", type=positive(float), default=1, help="multiplies every size")
    parser.add_argument(
        "--growth",
        choices=["below", "above", "none"],
        default="below",
        help="compare each size with a tenth of it (the default), or with ten times it (needs gigabytes)",
    )
    parser.add_argument("--gc-threshold", type=positive(int), help="for both sides; by default, Python's own")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)!r}; choose from {', '.join(ROWS)}")
    return args


def measure(name, side, size, args):
    command = [sys.executable, "-m", "benchmarks.side", name, side, f"--size={size}"]
    command += [f"--gc-threshold={args.gc_threshold}"] if args.gc_threshold else []
    done = subprocess.run(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1])
    if done.returncode:
        raise SystemExit(f"This failed, with status {done.returncode}: {shlex.join(command)}")
    figures = json.loads(done.stdout)
    print(f"{name}, {side}, {size:,}: {seconds(figures)}", file=sys.stderr)
    return figures | {"size": size}


def medians(name, sides, args):
    """The sides take turns, in alternating order, so that a change in the machine's load hits all alike."""
    runs = {label: [] for label in sides}
    for repeat in range(1 if ROWS[name].single and "grown" not in sides else args.repeats):
        for label in reversed(sides) if repeat % 2 else sides:
            runs[label].append(measure(name, *sides[label], args))
    return {
        label: {key: statistics.median(run[key] for run in found) for key in found[0]}
        for label, found in runs.items()
    }


def seconds(figures):
    digits = 3 if figures["cpu"] < 0.1 else 2
    return f"{figures['cpu']:.{digits}f} s / {figures['wall']:.{digits}f} s"


def beside(label, figures, size):
    share = "" if figures["size"] == size else f" ({figures['size']:,.0f})"
    return f"{label}{share}: {seconds(figures)}"


def growth(name, small, large):
    ratios = {
        key: large[key] / max(small[key], 1e-9) for key in ("cpu", "wall", "peak", "stored") if key in small
    }
    peaks = f"{small['peak'] / 1e6:,.0f} → {large['peak'] / 1e6:,.0f} MB"
    met = (
        ratios["cpu"] <= LINEAR
        and large["peak"] <= LINEAR * max(small["peak"], SMALL)
        and ratios.get("stored", 0) <= LINEAR
    )
    cells = [f"{ratios[key]:.1f}×" if key in ratios else "" for key in ("cpu", "wall", "stored")]
    return [name, f"{small['size']:,.0f} → {large['size']:,.0f}", *cells, peaks, "yes" if met else "**no**"]


def main():
    args = arguments()
    machine = describe("langgraph", "langgraph-checkpoint-sqlite", "autogen-core", "dbos", "openai", "orjson")
    results, growths = [], []
    for name in args.rows or ROWS:
        row = ROWS[name]
        size = max(round(row.size * args.scale), 10 * row.warm_up) if row.size > 1 else 1
        sides = {label: (label, round(size * side.share)) for label, side in row.sides().items()}
        if args.growth != "none" and size > 1 and row.linear:
            sides["grown"] = ("ours", size * 10 if args.growth == "above" else size // 10)
        found = medians(name, sides, args)
        ours, peers = found["ours"], {peer.name: found[peer.name] for peer in row.peers}
        finding, met = row.judge(ours, next(iter(peers.values()), None))
        for label, theirs in list(peers.items())[1:]:
            finding += (
                f"; {ours['cpu'] / size / (theirs['cpu'] / theirs['size']):.3f}× {label}'s CPU for each"
            )
        others = "; ".join(beside(label, theirs, size) for label, theirs in peers.items())
        results.append(
            [row.work.format(size), seconds(ours), others, finding, row.target, "yes" if met else "**no**"]
        )
        if "grown" in found:
            growths.append(growth(name, *sorted([ours, found["grown"]], key=lambda side: side["size"])))

    collector = f"threshold {args.gc_threshold:,}" if args.gc_threshold else "Python's defaults"
    print(f"{machine} Garbage collector: {collector}.")
    print(f"Times are medians of {args.repeats} interleaved runs; one that only counts bytes runs once.\n")
    print(table(["Work", "conjure, CPU / wall", "Beside", "Result", "Target", "Met"], results))
    if growths:
        print(f"\nTen times the work. Linear means at most {LINEAR} times the CPU, the log and the memory.\n")
        print(table(["Row", "Size", "CPU", "Wall", "Log", "Peak memory added", "Linear"], growths))


main()
