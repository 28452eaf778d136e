"""A session's workers: one for each CPU of the cluster, started on first use and replaced when lost."""

import asyncio
from collections import Counter
from functools import cache
from itertools import chain, zip_longest
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from conjure.interpreters.executors.ray.link import Link
from conjure.interpreters.executors.ray.worker import Worker
from conjure.interpreters.session.host import SessionHost
from conjure.kernel import commands as cmd
from conjure.kernel.ids import USER
from conjure.support.errors import ConjureError

MAX_WORKERS = 64  # one writer cannot keep more busy
START_S = 300.0
START_TRIES = 3
RETRY_S = 0.5
STRAGGLERS_S = 30.0
NO_CPU = "no node of the cluster has a CPU. Start one with `ray start --num-cpus N`."


@cache
def _actor_class() -> Any:
    # It reserves no CPU, so sessions can share a cluster. Ray repeats nothing: the kernel decides that.
    return ray.remote(num_cpus=0, max_restarts=0, max_task_retries=0, enable_task_events=False)(Worker)


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _places() -> list[str]:
    """A node's id for each of its CPUs, dealt round so that a cap leaves no node out."""
    each = [[node["NodeID"]] * int(node["Resources"].get("CPU", 0)) for node in live_nodes()]
    return [node for node in chain(*zip_longest(*each)) if node][:MAX_WORKERS]


class Pool:
    """Lives on the session's event loop."""

    def __init__(self, host: SessionHost) -> None:
        self.host = host
        self.ready: list[Link] = []
        self._links: set[Link] = set()  # with those that are starting or in doubt
        self._keepers = 0
        self._changed = asyncio.Event()
        self._starting = asyncio.Lock()
        self._problem = ""
        self._rounds = 0

    async def pick(self, home: Link | None = None, *, to_stay: bool = False) -> Link:
        """`home` while it lives, or else the worker with least to do. Use it before the next `await`."""
        rounds = self._rounds
        async with self._starting:
            if not self._keepers and rounds == self._rounds:  # those who queued for a failed start share it
                await self._start()
        while self._keepers and (home not in self.ready if home in self._links else not self.ready):
            await self._change()
        if not self.ready:
            raise ConjureError(f"No Ray worker could be started: {self._problem}", code="no_worker")
        if home in self.ready and home:
            return home
        link = min(self.ready, key=lambda link: (len(link.jobs), to_stay and len(link.kept)))
        self.ready.append(self.ready.pop(self.ready.index(link)))  # equals take turns
        return link

    async def aclose(self) -> None:
        await asyncio.gather(*(link.aclose() for link in self._links))

    async def _start(self) -> None:
        self._problem = NO_CPU
        try:
            places = await asyncio.to_thread(_places)
        except Exception as error:
            places, self._problem = [], _brief(error)
        self._keepers += len(places)
        for node in places:
            self.host.loop.launch(self._keep, node)
        while self._keepers and not self.ready:
            await self._change()
        try:  # or the first to wake would get all the work that is waiting
            async with asyncio.timeout(STRAGGLERS_S):
                while len(self.ready) < self._keepers:
                    await self._change()
        except TimeoutError:
            pass
        self._rounds += 1

    async def _change(self) -> None:
        await self._changed.wait()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _keep(self, node: str) -> None:
        """Keeps one worker going: on that node while it lives, and then on another."""
        while link := await self._hire(node):
            node = link.node
            self.ready.append(link)
            self._announce()
            await link.carry()
            self._doubt(node)
            self._drop(link)
            self.host.submit(cmd.Note(USER, "warning", f"A Ray worker on node {node[:8]} was lost."))
        self._keepers -= 1
        self._announce()

    async def _hire(self, node: str) -> Link | None:
        clock = asyncio.get_running_loop().time
        failures, deadline = 0, clock() + START_S
        while failures < START_TRIES and clock() < deadline:
            link = None
            try:
                if not (places := Counter(await asyncio.to_thread(_places))):
                    self._problem = NO_CPU
                    break
                if node not in places:
                    busy = Counter(other.node for other in self._links)
                    node = min((busy[place] / cpus, place) for place, cpus in places.items())[1]
                # Not soft: Ray would put it anywhere if news of that node had not yet spread.
                placement = NodeAffinitySchedulingStrategy(node, soft=False)
                link = Link(self.host, _actor_class().options(scheduling_strategy=placement).remote(), node)
                self._links.add(link)
                async with asyncio.timeout_at(deadline):
                    await link.actor.hello.remote()
                return link
            except Exception as error:
                failures += not isinstance(error, ray.exceptions.ActorUnschedulableError)
                self._problem = f"{_brief(error)} Every node needs the same Python, Ray and conjure."
            if link:
                self._drop(link)
            await asyncio.sleep(RETRY_S)
        return None

    def _drop(self, link: Link) -> None:
        self._links.discard(link)
        self.ready = [other for other in self.ready if other is not link]
        link.abandon()
        self._announce()

    def _doubt(self, node: str) -> None:
        """Its neighbours may have gone too, and would use up the retries. Each must first answer again."""
        for link in [link for link in self.ready if link.node == node]:
            self.ready.remove(link)
            self.host.loop.launch(self._clear, link)

    async def _clear(self, link: Link) -> None:
        try:
            await link.actor.hello.remote()
        except Exception:
            link.abandon()  # which ends its `carry`, if that has not noticed
        else:
            if link in self._links:
                self.ready.append(link)
                self._announce()


def _brief(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    return f"{lines[-1][:300].rstrip('.') if lines else type(error).__name__}."
