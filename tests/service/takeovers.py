"""Three replicas serve sessions while they are killed and frozen at random, and the database crashes.

What the clients were told, what the tools did and what the model server saw are then set against the logs.
"""

import argparse
import asyncio
import json
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path

from conjure.interpreters.store import locations
from conjure.kernel import events as ev
from conjure.testing import ModelServer, assert_replays
from tests.postgres import running_postgres
from tests.service import desk

ROOT = Path(__file__).parents[2]
CLIENTS = 24
GIVE_UP_S = 60  # for one request
SETTLE_S = 600
# An approval may have been answered through another replica, and a freeze outlasts a call's patience.
EXPECTED_ERRORS = {"unavailable", "unconfirmed", "no_room", "stale", "no_approval"}


class Replica:
    def __init__(self, folder, settings):
        self.folder, self.settings, self.port, self.process = folder, settings, None, None

    async def start(self):
        """On a new machine, as far as it can tell: nothing of the last one's disk is left."""
        home = tempfile.mkdtemp(dir=self.folder)
        env = {"HOME": home, "PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT)}
        pipe = asyncio.subprocess.PIPE
        with (self.folder / "stderr").open("ab") as log:
            command = [sys.executable, "-m", "tests.service.replica"]
            self.process = await asyncio.create_subprocess_exec(
                *command, cwd=home, env=env, stdin=pipe, stdout=pipe, stderr=log
            )
        self.process.stdin.write(json.dumps(self.settings).encode() + b"\n")
        self.port = int(await self.process.stdout.readline())

    async def kill(self):
        self.port = None
        if self.process and self.process.returncode is None:
            self.process.kill()
            await self.process.wait()


class Trial:
    def __init__(self, postgres, store, folder, model, sessions, lease_s, seed):
        self.postgres, self.store, self.folder, self.model, self.lease_s = (
            postgres,
            store,
            folder,
            model,
            lease_s,
        )
        self.rng, self.names = random.Random(seed), [f"s{number}" for number in range(sessions)]
        self.ledger, self.tally, self.jobs = folder / "ledger", Counter(), count()
        settings = {"llm": model.llm(), "store": store, "ledger": str(self.ledger), "lease_s": lease_s}
        self.replicas = [Replica(folder, settings) for _ in range(3)]
        self.acknowledged, self.awaiting_approval, self.is_over = [], set(), False

    async def request(self, session, do, text=None):
        """Through any replica that is up. None unless it is acknowledged."""
        if not (ports := [replica.port for replica in self.replicas if replica.port]):
            return await asyncio.sleep(0.1)
        reply = {"error": "no answer"}
        with suppress(OSError, ValueError):
            async with asyncio.timeout(GIVE_UP_S):
                reader, writer = await asyncio.open_connection("127.0.0.1", self.rng.choice(ports))
                try:
                    writer.write(json.dumps({"session": session, "do": do, "text": text}).encode() + b"\n")
                    reply = json.loads(await reader.readline())
                finally:
                    writer.close()
        if "error" in reply:
            assert reply["error"] in {"no answer", *EXPECTED_ERRORS}, reply
            self.tally[f"not acknowledged ({reply['error']})"] += 1
            return await asyncio.sleep(0.1)
        self.acknowledged.append((session, do, text, reply["result"]))
        return reply

    async def use(self):
        while not self.is_over:
            job = f"job{(number := next(self.jobs))}"
            session = self.names[number] if number < len(self.names) else self.rng.choice(self.names)
            charge = desk.use("desk__charge", job=job, takes_s=self.rng.random() / 3)
            write, refund = desk.use("Write", path=job, content=job), desk.use("desk__refund", job=job)
            choices = [("ask", charge), ("send", charge), ("ask", job), ("ask", write), ("ask", refund)]
            do, text = self.rng.choice([*choices, ("start", job)])
            if text == refund:
                self.awaiting_approval.add(session)
            await self.request(session, do, text)
            await asyncio.sleep(self.rng.random())

    async def approve(self):
        async def approve_in(session):
            for call in (await self.request(session, "approvals") or {}).get("result", ()):
                await self.request(session, "approve", call)

        tasks = {}
        while True:
            for session in await asyncio.to_thread(self.waiting):
                if session not in tasks or tasks[session].done() and not tasks[session].result():
                    tasks[session] = asyncio.create_task(approve_in(session))
            await asyncio.sleep(0.5)

    def waiting(self):
        """Read from the database, so that no session is woken by a look at it."""
        return [
            name for name in list(self.awaiting_approval) if desk.status_of(self.store, name) == "waiting"
        ]

    async def break_things(self, rounds):
        faults = ["kill", "freeze", "kill", "freeze", "crash"]
        for _ in range(rounds):
            for fault in self.rng.sample(faults, len(faults)):
                await asyncio.sleep(self.rng.uniform(0.5, 1.5) * self.lease_s)
                replica = self.rng.choice(self.replicas)
                self.tally[fault] += 1
                if fault == "kill":
                    await replica.kill()
                    await replica.start()
                elif fault == "freeze":
                    replica.process.send_signal(signal.SIGSTOP)
                    await asyncio.sleep(self.rng.uniform(0.7, 2.5) * self.lease_s)
                    replica.process.send_signal(signal.SIGCONT)
                else:
                    await asyncio.to_thread(self.postgres.stop, crash=True)
                    await asyncio.sleep(self.rng.uniform(0, 1.5) * self.lease_s)
                    await asyncio.to_thread(self.postgres.start)

    def unsettled(self):
        states = {name: desk.state_of(self.store, name) for name in self.names}
        return [name for name, d in states.items() if d.work or d.requests or d.programs]

    async def files_of(self, name):
        for _ in range(5):
            if reply := await self.request(name, "files"):
                return reply["result"]
        raise AssertionError(f"{name} cannot be had, though the faults have stopped")

    async def run(self, rounds):
        try:
            await asyncio.gather(*(replica.start() for replica in self.replicas))
            async with asyncio.TaskGroup() as group:
                approving = group.create_task(self.approve())
                users = [group.create_task(self.use()) for _ in range(CLIENTS)]
                await self.break_things(rounds)
                while len({session for session, *_ in self.acknowledged}) < len(self.names):
                    await asyncio.sleep(0.5)
                self.is_over, give_up = True, time.monotonic() + SETTLE_S
                await asyncio.gather(*users)
                while left := await asyncio.to_thread(self.unsettled):
                    assert time.monotonic() < give_up, f"these never settled: {left}"
                    await asyncio.sleep(0.5)
                approving.cancel()
            files = {name: await self.files_of(name) for name in self.names}
        finally:
            await asyncio.gather(*(replica.kill() for replica in self.replicas))
        return files

    def check(self, files):
        effects, seen = Counter(desk.noted(self.ledger)), Counter(map(_step_of, self.model.requests))
        assert max(effects.values()) == 1, [effect for effect, times in effects.items() if times > 1]
        begun = Counter()
        for name in self.names:
            assert_replays(desk.folder_of(self.store, name))
            events = desk.events_of(self.store, name)
            self.check_acknowledged(name, events, effects)
            begun += self.check_effects(name, events, effects, files[name])
            self.tally["recoveries"] += sum(isinstance(event, ev.Resumed) for event in events)
            self.tally["events"] += len(events)
        assert not seen - begun, f"model calls that no log has: {seen - begun}"
        assert "Traceback" not in (said := (self.folder / "stderr").read_text()), said
        self.tally["effects"], self.tally["model calls"] = len(effects), seen.total()

    def check_acknowledged(self, name, events, effects):
        sent = [event for event in events if isinstance(event, ev.Sent)]
        asked = Counter(event.body for event in sent if event.from_ == "@user")
        ids = {event.body: event.id for event in sent if event.from_ == "@user"}
        replies = {event.in_reply_to: event for event in sent if event.to == "@user"}
        assert all(times == 1 and replies[ids[text]].kind == "reply" for text, times in asked.items()), name
        answered = {event.call for event in events if isinstance(event, ev.ApprovalAnswered)}
        logged = json.dumps([str(event.step) for event in events if isinstance(event, ev.ExecutionStepped)])
        for _, do, text, result in (one for one in self.acknowledged if one[0] == name):
            self.tally[f"acknowledged {do}"] += do not in ("approvals", "files")
            if do in ("ask", "send"):
                assert result == (replies[ids[text]].body if do == "ask" else ids[text])
            elif do == "approve":
                assert text in answered
            for stage in ("promise", "reminder") if do == "start" else ():
                assert f"{stage} {name} {text}" in effects or f"{stage} {text} was cut off" in logged

    def check_effects(self, name, events, effects, files):
        """Returns the model calls that were begun."""
        begun, finished, job, step = Counter(), Counter(), None, 0
        requests = iter(e.body for e in events if isinstance(e, ev.Sent) and e.from_ == "@user")
        for event in events:
            if isinstance(event, ev.TurnStarted):
                job, step = re.search(r"job\d+", next(requests))[0], 0
            elif isinstance(event, ev.CallStarted):
                begun[job, step] += 1
            elif isinstance(event, ev.CallFinished):
                finished[job, step] += 1
                step += 1
            elif isinstance(event, ev.ToolFinished) and not event.outcome["ok"]:
                assert event.outcome["code"] == "interrupted", event
                self.tally["tools cut off"] += 1
            elif isinstance(event, ev.ToolFinished):
                assert (
                    files.get(job) == job or {f"charge {name} {job}", f"refund {name} {job}"} & effects.keys()
                )
        assert max(finished, default=(0, 0), key=lambda key: key[1])[1] <= 1
        return begun


def _step_of(request):
    return re.search(r"job\d+", request.last_user)[0], len(request.results)


def trial(postgres, store, folder, *, sessions=100, rounds=1, lease_s=2, seed=0):
    with ModelServer(desk.respond) as model:
        made = Trial(postgres, store, folder, model, sessions, lease_s, seed)
        made.check(asyncio.run(made.run(rounds)))
    return +made.tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("sessions", 100), ("rounds", 6), ("lease-s", 5), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    with running_postgres() as postgres, tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        locations.root_of(store := postgres.new_database())
        tally = trial(postgres, store, Path(folder), **vars(parser.parse_args()))
    print("\n".join(f"{number:>8,}  {name}" for name, number in sorted(tally.items())))


if __name__ == "__main__":
    main()
