"""The long sessions that some rows open. A real runtime writes each once, with what it keeps beside a log.

They are kept until the code that writes them changes.
"""

import gc
import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.meter import CACHE, check

ROOT = CACHE.parents[1]
SOURCES = ("kernel", "interpreters/store", "projections")


def long_log(events):
    """A session's folder with at least that many events."""
    return _cached("log", events)


def many_requests(requests):
    """A session's folder with that many finished requests. It resumes with `doubling()`."""
    return _cached("requests", requests)


def copied(session, store):
    """For a run that may write to it, so that the next finds it as the runtime left it."""
    return shutil.copytree(session, store / "sessions" / session.name)


def _cached(kind, size):
    files = [Path(__file__), *(file for name in SOURCES for file in sorted((ROOT / name).rglob("*.py")))]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    store = CACHE / f"{kind}-{size}-{digest[:8]}"
    if not (store / "whole").exists():
        for stale in CACHE.glob(f"{kind}-{size}-*"):
            shutil.rmtree(stale)
        # In another process, so that its memory does not count as the row's.
        subprocess.run([sys.executable, "-m", __name__, kind, store, str(size)], cwd=ROOT, check=True)
        (store / "whole").touch()
    return store / "sessions" / "long"


def staff_size(events):
    return min(1000, events // 100 + 1)


def write_log(store, events):
    """In each round a boss asks all of its staff a question, and maps over a tenth as many new workers."""
    from conjure import AgentSpec, BehaviorRegistry, Limits, Runtime, agent_map
    from conjure.tools.primitives import send_impl, wait_for_impl

    behaviors = BehaviorRegistry()

    @behaviors.register("boss")
    def boss(engine, prompt, envelopes):
        for number, address in enumerate(staff):
            send_impl(token=engine.token, to=address, body={"item": number}, ask=True)
        return len(wait_for_impl(token=engine.token, count=len(staff))["messages"])

    @behaviors.register("clerk")
    def clerk(engine, prompt, envelopes):
        number = envelopes[0].body["item"]
        return {"question": number, "answer": number + 1}

    options = {"session_id": "long", "limits": Limits(max_agents=2000), "durability": "os"}
    with Runtime(engine_factory=behaviors.factory(), store_dir=store, **options) as rt:
        root = rt.root(AgentSpec("boss"))
        staff = [rt.spawn(root, AgentSpec("clerk")) for _ in range(staff_size(events))]
        while rt.live_state.seq < events:
            rt.ask(root, "Next round.")
            agent_map(rt, root, lambda number: AgentSpec("clerk"), range(len(staff) // 10))


def doubling():
    """The engine factory of a boss that has each number doubled by a new one-shot child."""
    from conjure import AgentSpec, BehaviorRegistry
    from conjure.tools.primitives import call_impl

    behaviors, child = BehaviorRegistry(), AgentSpec("double", oneshot=True)
    behaviors.register("double", lambda engine, prompt, envelopes: envelopes[0].body * 2)

    @behaviors.register("boss")
    def boss(engine, prompt, envelopes):
        return call_impl(token=engine.token, spec=child, body=envelopes[0].body)["result"]

    return behaviors.factory()


def write_requests(store, requests):
    from conjure import AgentSpec, Runtime

    with Runtime(engine_factory=doubling(), store_dir=store, session_id="long", durability="os") as rt:
        root = rt.root(AgentSpec("boss"))
        for number in range(requests):
            check(rt.ask(root, number), number * 2)


if __name__ == "__main__":
    gc.disable()
    {"log": write_log, "requests": write_requests}[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
