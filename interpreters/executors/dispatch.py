"""The outside work that the kernel can be owed, and who does each kind."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from conjure.interpreters.executors.behaviors import Behaviors
from conjure.interpreters.executors.threads import GrowingPool
from conjure.interpreters.session.host import Core, Job
from conjure.kernel import commands as cmd
from conjure.kernel import events as ev
from conjure.kernel.ids import USER
from conjure.kernel.state import Work

if TYPE_CHECKING:
    from conjure.interpreters.executors.model_calls import ModelCalls
    from conjure.interpreters.executors.ray.executor import RayExecutor
    from conjure.interpreters.executors.tool_calls import ToolCalls

UNASKED = (
    "ask() is waiting: %s needs approval to use %s. Call approve(%r) from another thread, "
    "or allow the tool under permissions."
)


class Workers:
    def __init__(self, core: Core) -> None:
        self.core = core
        self.pool = GrowingPool()
        self.behaviors = Behaviors(core, self.pool)
        # How each agent's replies become instances. A reply may be read after its sender has ended.
        self.shapes: dict[str, Callable[[Any], Any]] = {}
        self.ray: RayExecutor | None = None
        if core.setup.on_ray:
            from conjure.interpreters.executors.ray import executor

            self.ray = executor.RayExecutor(core)

    @cached_property
    def models(self) -> "ModelCalls":
        from conjure.interpreters.executors.model_calls import ModelCalls

        return ModelCalls(self.core)

    @cached_property
    def tools(self) -> "ToolCalls":
        from conjure.interpreters.executors.tool_calls import ToolCalls

        return ToolCalls(self.core)

    def start(self, key: str, work: Work) -> None:
        """Called under the lock."""
        core = self.core
        if work.kind == "call":
            return self.models.take_over(key, work)
        job = core.jobs[key] = Job()
        if work.kind == "behavior":
            self.behaviors.start(core.d.agents[key], job)
        elif work.kind == "step":
            core.launch(self.models.step, key, work, job, job=job)
        elif work.kind == "tool":
            self.tools.start(core.d.tools[key], job)
        elif work.kind == "timer":
            core.launch(self._wait_out, work, job=job)
        else:
            core.launch(self._run_script, key, job=job)
        return None

    async def _wait_out(self, timer: Work) -> None:
        while (left := timer.mark - self.core.conductor.clock()) > 0:
            await asyncio.sleep(left / 1e6)
        self.core.submit(cmd.Expire(timer.subject))

    async def _run_script(self, program: str) -> None:
        from conjure.interpreters.executors.scripts.runner import run_script

        await run_script(self.core, program)

    def observe(self, events: Sequence[ev.Event]) -> None:
        """Frees what was kept for an agent or a toolkit once it has gone. Called under the lock."""
        for event in events:
            if type(event) is ev.Terminated:
                for address in event.agents:
                    self.behaviors.engines.pop(address, None)
                    if (talk := self.core.d.conversations.get(address)) and talk.memo:
                        self.models.outside.end(address)
                if self.ray:
                    self.ray.forget(event.agents)
                if "tools" in self.__dict__:
                    self.tools.let_go(event.agents)
            elif type(event) is ev.Revoked:
                self.tools.let_go((event.holder,))
            elif type(event) is ev.ApprovalRequested and self.core.d.mailboxes[USER].waits:
                call = self.core.d.tools[event.call]  # whoever is inside ask() cannot see this
                logging.getLogger("conjure").warning(UNASKED, call.by, call.name, call.id)

    async def aclose(self) -> None:
        parts = [self.__dict__[name] for name in ("models", "tools", "ray") if self.__dict__.get(name)]
        await asyncio.gather(*(part.aclose() for part in parts), return_exceptions=True)
