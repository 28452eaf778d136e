"""`make kills`: SIGKILLs a model-backed fan-out at random moments, and resumes it each time."""

import json
import random
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

from conjure import USER, Runtime, tool
from conjure.interpreters.records.verify import verify
from conjure.interpreters.store import snapshots
from conjure.interpreters.store.files import FileStore
from conjure.interpreters.store.reader import JournalReader
from conjure.kernel import Machine, fold
from conjure.testing.server import ModelServer, call, calls

ITEMS = list(range(6))
RUN = """
import json, sys
from conjure import Runtime
from tests.simulation.kills import appender, prune_often
prune_often(int(sys.argv[3]))
config, folder = json.loads(sys.argv[1]), sys.argv[2]
with Runtime.from_config(config, store_dir=folder, session_id="s", toolkits=appender(folder)) as rt:
    rt.send("root", "go")
    print(flush=True)
    rt.wait_quiet()
    sys.stdin.read()
"""


def prune_often(events):
    Machine.wants_pruning = property(lambda machine: machine.view.seq - machine.view.pruned >= events)


def harm_snapshots(session, rng):
    for path in session.glob("snapshots/*"):
        data, luck = path.read_bytes(), rng.random()
        if luck < 0.15:
            path.unlink()
        elif luck < 0.3:
            at = rng.randrange(len(data) + 1)
            path.write_bytes(data[:at] + rng.choice([b"", b"7" + data[at + 1 :]]))


def appender(folder):
    @tool
    def append(line: str) -> str:
        """Adds a line to a file."""
        with open(Path(folder, "lines"), "a") as file:
            file.write(line + "\n")
        return f"added {line}"

    return {"file": [append]}


def respond(req):
    role = req.system.rpartition("\n")[2]
    if role == "boss":
        spec = {"role_prompt": "{item}", "tools": [], "toolkits": ["file"]}
        return (
            json.dumps(req.results[0].json["result"])
            if req.results
            else call("AgentMap", spec=spec, items=ITEMS)
        )
    if not req.results:
        return calls(*(call("file__append", line=f"{role}.{n}") for n in range(3)))
    for n, result in enumerate(req.results):
        assert result.text == f"added {role}.{n}" or "may have taken effect" in result.text
    return str(int(role) ** 2)


def kill_and_resume(seed):
    """Returns how many events the log held when the process died, and whether it resumed from a snapshot."""
    rng, reached, asked = random.Random(seed), threading.Event(), []
    moment = rng.randint(1, 2 * len(ITEMS) + 2)

    def counting(req):
        asked.append((req.system.rpartition("\n")[2], req.steps))
        if len(asked) >= moment:
            reached.set()
        return respond(req)

    with tempfile.TemporaryDirectory() as folder, ModelServer(counting) as server:
        root = {"role_prompt": "boss", "toolkits": ["file"], "budget": 5}
        config = {"llms": {"default": server.llm(max_concurrency=3)}, "root": root}
        command = [sys.executable, "-c", RUN, json.dumps(config), folder, str(rng.choice([3, 10, 30]))]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]
        ) as process:
            process.stdout.readline()
            started = reached.wait(120)
            threading.Event().wait(rng.random() * 0.03)
            process.kill()
        assert started
        session = Path(folder, "sessions", "s")
        before = Runtime.replay(session).state
        harm_snapshots(session, rng)
        cached, rest = snapshots.latest(FileStore(session))
        assert fold(rest.events(), cached) == fold(JournalReader(session).events())
        finished = {
            (before.agents[agent].profile.role_prompt, step)
            for agent, talk in before.conversations.items()
            for step, _ in enumerate(item for item in talk.items if hasattr(item, "reply"))
        }
        with Runtime.resume(session, toolkits=appender(folder)) as rt:
            rt.wait_quiet(timeout_s=120)
        assert json.loads(rt.read_inbox(USER)[-1].body) == [str(n**2) for n in ITEMS]
        assert all(Counter(asked)[request] == 1 for request in finished), "a finished call was made again"
        lines = Path(folder, "lines").read_text().split() if Path(folder, "lines").exists() else []
        assert len(lines) == len(set(lines)), "a tool ran twice"
        assert rt.total_cost() >= server.cost - 1e-9 and verify(session).ok
        return before.seq, bool(cached.seq)


if __name__ == "__main__":
    points, cached = zip(*map(kill_and_resume, range(int(sys.argv[1]))), strict=True)
    print(f"{len(points)} kills, at {len(set(points))} different events, each resumed to the right result.")
    print(f"{sum(cached)} resumed from a snapshot.")
