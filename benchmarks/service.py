"""Many sessions in one process, requests a second beside DBOS, and takeover. It starts a PostgreSQL.

Each measurement runs in a fresh process with at most 1,024 file descriptors.
"""

import argparse
import asyncio
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks.long_sessions import long_log
from benchmarks.machine import describe, table
from benchmarks.meter import CACHE, check, memory
from benchmarks.model_server import model_server

ACTIVE = 200
REQUESTS = 20  # by each client, after one that is not timed
IDLE_S = 5
UNFOLDED = 15_000  # events after the last snapshot, which is nearly the most that there can be


def sessions_for(store, model):
    from conjure import BehaviorRegistry
    from conjure.aio import Sessions

    if model:
        llm = {"provider": "openai_compatible", "base_url": model, "model": "echo", "max_concurrency": ACTIVE}
        llm["pricing"] = {"input": 1, "output": 1}
        config = {"llms": {"default": llm}, "root": {"role_prompt": "Answer.", "tools": []}}
        return Sessions(config, store=store, idle_s=IDLE_S)

    async def echo(engine, prompt, envelopes):
        return envelopes[0].body

    (behaviors := BehaviorRegistry()).register("", echo)
    return Sessions(store=store, engine_factory=behaviors.factory(), idle_s=IDLE_S)


@asynccontextmanager
async def asking(store, model):
    from conjure import AgentSpec

    async def ask(name, text):
        async with sessions.open(name) as rt:
            if not model and name not in made:
                made.add(name)
                await rt.root(AgentSpec("echo"))
            return await rt.ask("root", text)

    made = set()
    async with sessions_for(store, model) as sessions:
        yield ask


async def in_turns(ask, model, names):
    """Each of the clients asks the next of these sessions, as soon as it has its last answer."""

    async def client(own):
        for number, name in enumerate(own):
            began, answer = time.perf_counter(), await ask(name, f"N={number}")
            waits.append(time.perf_counter() - began)
            check(answer, f"The number is {number}" if model else f"N={number}")

    waits, cpu, wall = [], time.process_time(), time.perf_counter()
    await asyncio.gather(*(client(names[first::ACTIVE]) for first in range(ACTIVE)))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return {"rate": len(names) / wall, "cpu": cpu / len(names), "p99": statistics.quantiles(waits, n=100)[98]}


async def many(store, model, size):
    async def watch():
        while True:
            peaks["descriptors"] = max(peaks["descriptors"], len(os.listdir("/dev/fd")))
            peaks["threads"] = max(peaks["threads"], threading.active_count())
            await asyncio.sleep(0.2)

    names, peaks = [f"s{number}" for number in range(size)], {"descriptors": 0, "threads": 0}
    async with asking(store, model) as ask:
        watching = asyncio.create_task(watch())
        made, woken = await in_turns(ask, model, names), await in_turns(ask, model, names[: size // 5])
        await in_turns(ask, model, names[:ACTIVE] * REQUESTS)  # all at work at once, with none being opened
        watching.cancel()
        await asyncio.sleep(2 * IDLE_S)
        cpu = time.process_time()
        await asyncio.sleep(10)
        idle = (time.process_time() - cpu) / 10
    return peaks | {"made": made["rate"], "woken": woken["rate"], "idle": idle, "peak": memory("VmHWM")}


async def rate(store, model, side):
    names = [f"s{number}" for number in range(ACTIVE)]
    if side == "DBOS":
        from benchmarks import dbos_postgres
    async with (dbos_postgres.asking if side == "DBOS" else asking)(store, model) as ask:
        await in_turns(ask, model, names)
        return await in_turns(ask, model, names * REQUESTS)


async def own(store):
    """It never returns."""
    from conjure.interpreters.store import snapshots

    async with sessions_for(store, None) as sessions, sessions.open("long") as rt:
        while rt.host.seq - snapshots.latest(rt.host.store)[0].seq < UNFOLDED:
            for _ in range(100):
                await rt.ask("root/1", "ping")
        print(rt.host.seq, flush=True)
        while True:
            await rt.ask("root/1", "ping")
            await asyncio.sleep(0.05)


async def take_over(store):
    async with sessions_for(store, None) as sessions:
        with subprocess.Popen(command("own", store=store), stdout=subprocess.PIPE) as owner:
            events = int(await asyncio.to_thread(owner.stdout.readline))
            await asyncio.sleep(0.5)
            owner.kill()
        began = time.perf_counter()
        async with sessions.open("long") as rt:
            check(await rt.ask("root/1", "anyone"), "anyone")
        return {"seconds": time.perf_counter() - began, "events": events}


def command(name, **given):
    return [sys.executable, "-m", __spec__.name, "--one", name, json.dumps(given)]


def measure(name, **given):
    figures = json.loads(subprocess.check_output(command(name, **given)))
    print(name, given.get("side", ""), figures, file=sys.stderr)
    return figures


def many_table(postgres, model, folder, args):
    rows = []
    for name, store in (("Files", str(folder / "store")), ("PostgreSQL", postgres.new_database())):
        f = measure("many", store=store, model=model, size=args.sessions)
        cells = [f"{f['peak'] / 1e6:.0f} MB", f["descriptors"], f["threads"], f"{f['made']:.0f}"]
        rows.append([name, *map(str, cells), f"{f['woken']:.0f}", f"{f['idle']:.1%}"])
    header = ["Peak memory", "Descriptors", "Threads", "Made a second", "Woken a second", "CPU when idle"]
    return table([f"{args.sessions:,} sessions", *header], rows)


def rate_table(postgres, model, folder, args):
    rows = []
    for work, url in (("Python", None), ("A model call", model)):
        runs = {"conjure": [], "DBOS": []}
        for side in list(runs) * args.repeats:
            store, before = postgres.new_database(), used_by(postgres)
            figures = measure("rate", store=store, model=url, side=side)
            each = {
                key: (used - before[key]) / ACTIVE / (REQUESTS + 1) for key, used in used_by(postgres).items()
            }
            runs[side].append(figures | each)
        for side, found in runs.items():
            f = {key: statistics.median(run[key] for run in found) for key in found[0]}
            times = [f"{f['p99']:.2f} s", f"{f['cpu'] * 1e3:.2f} ms", f"{f['server'] * 1e3:.2f} ms"]
            rows.append(
                [work, side, f"{f['rate']:,.0f}", *times, f"{f['commits']:.2f}", f"{f['wal'] / 1e3:.1f} KB"]
            )
    each = ["CPU each", "Database's CPU", "Commits", "WAL"]
    return table(["Answered by", "", "Requests a second", "99th percentile", *each], rows)


def used_by(postgres):
    from tests.postgres import query

    [(commits, wal)] = query(postgres.url(), "SELECT txid_current(), pg_current_wal_lsn() - '0/0'")
    return {"server": postgres.cpu(), "commits": commits, "wal": float(wal)}


def takeover_table(postgres, model, folder, args):
    from conjure.interpreters.records.transfer import copy_session
    from conjure.interpreters.store.folders import free_folder

    copy_session(long_log(args.events), free_folder(store := postgres.new_database(), "long"))
    runs = [measure("take_over", store=store) for _ in range(args.repeats)]
    times = ", ".join(f"{run['seconds']:.1f} s" for run in runs)
    return table(["Events", "From the kill to the next answer"], [[f"{runs[0]['events']:,}", times]])


def main():
    tables = {"many": many_table, "rate": rate_table, "takeover": takeover_table}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.service", description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(tables), help=f"any of {', '.join(tables)}")
    parser.add_argument("--sessions", type=int, default=10_000)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    if (args := parser.parse_args()).one:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        work = {function.__name__: function for function in (many, rate, own, take_over)}[args.one[0]]
        return print(json.dumps(asyncio.run(work(**json.loads(args.one[1])))))
    from tests.postgres import VERSION, running_postgres

    print(describe("dbos", "psycopg", "openai"), f"PostgreSQL {VERSION}, with its default settings.")
    CACHE.mkdir(parents=True, exist_ok=True)
    with (
        running_postgres() as postgres,
        model_server() as model,
        tempfile.TemporaryDirectory(dir=CACHE) as folder,
    ):
        os.environ["XDG_CACHE_HOME"] = folder
        for name in args.tables:
            print(f"\n{tables[name](postgres, model, Path(folder), args)}", flush=True)
    return None


if __name__ == "__main__":
    main()
