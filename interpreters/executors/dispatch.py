"""Who carries out each kind of effect. A part is loaded only once a session needs it."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

from conjure.effects import work
from conjure.interpreters.executors.behaviors import Behaviors
from conjure.interpreters.session.host import SessionHost
from conjure.interpreters.session.jobs import Job
from conjure.kernel import commands as cmd
from conjure.kernel import events as ev
from conjure.kernel.ids import USER
from conjure.kernel.machine import Batch, Effect
from conjure.kernel.state import State
from conjure.support.errors import ConjureError

if TYPE_CHECKING:
    from conjure.interpreters.executors.model_calls import ModelCalls
    from conjure.interpreters.executors.programs.requests import ChangedFile
    from conjure.interpreters.executors.programs.staleness import Staleness
    from conjure.interpreters.executors.ray.executor import RayExecutor
    from conjure.interpreters.executors.tool_calls import ToolCalls
    from conjure.interpreters.tools.toolbox import Toolbox
    from conjure.interpreters.trees.objects import Why

UNASKED = (
    "ask() is waiting: %s needs approval to use %s. Call approve(%r) from another thread, "
    "or allow the tool under permissions."
)
UNANSWERED = "ask() is waiting: %s asks you: %.500s Call answer(%r, TEXT) from another thread."


class Executors:
    def __init__(self, host: SessionHost) -> None:
        self._host, self._behaviors = host, Behaviors(host)
        self._ray: RayExecutor | None = None
        if host.setup.on_ray:
            from conjure.interpreters.executors.ray import executor

            self._ray = executor.RayExecutor(host)

    @cached_property
    def _models(self) -> "ModelCalls":
        from conjure.interpreters.executors.model_calls import ModelCalls

        return ModelCalls(self._host, lambda: self._tools, self._ray.endpoints() if self._ray else None)

    @cached_property
    def _tools(self) -> "ToolCalls":
        from conjure.interpreters.executors.tool_calls import ToolCalls

        return ToolCalls(self._host, self._ray)

    @property
    def toolbox(self) -> "Toolbox":
        return self._tools.toolbox

    async def checkpoint(self) -> "dict[str, Why]":
        """Records the workspace as it is now, and returns what has changed but cannot be recorded."""
        from conjure.interpreters.trees import objects, reading

        before = (files := self._tools.files).tree(USER) or objects.EMPTY
        return await files.run(reading.unrecorded, files.trees, before, await files.checkpoint())

    def start(self, effect: Effect, job: Job) -> None:
        match effect:
            case work.RunBehavior():
                self._behaviors.start(effect, job)
            case work.PrepareCall():
                self._host.loop.launch(self._models.step, effect, job, job=job)
            case work.RunTool():
                self._tools.start(effect, job)
            case work.CopyFiles():
                self._host.loop.launch(self._tools.files.copy, effect.key, job=job)
            case work.StartTimer():
                self._host.loop.launch(self._wait_out, effect, job=job)
            case work.CheckAnswer():
                self._host.threads.submit(partial(self._check, effect, job))
            case _:
                assert isinstance(effect, work.RunScript), effect
                with self._host.reading() as d:
                    if d.programs[effect.key].profile.kind == "script":
                        self._host.loop.launch(self._run_script, effect.key, job=job)

    def _check(self, effect: work.CheckAnswer, job: Job) -> None:
        problem = self._host.output_types.problem(effect.output_type, effect.value)
        with self._host.reading(), suppress(ConjureError):  # the session closed meanwhile
            if not job.cancelled:
                self._host.submit(cmd.RejectAnswer(effect.key, problem) if problem else effect.ending)

    async def _wait_out(self, timer: work.StartTimer) -> None:
        while (left := timer.deadline - self._host.clock()) > 0:
            await asyncio.sleep(min(left / 1e6, 60))  # the loop's clock stands still while a laptop sleeps
        self._host.submit(cmd.Expire(timer.timer))

    async def _run_script(self, program: str) -> None:
        from conjure.interpreters.executors.programs.script import run_script

        await run_script(self._host, self.changed_file(), lambda agent: self._tools.list_for(agent), program)

    def changed_file(self) -> "ChangedFile":
        """For an execution that is beginning. What it gives runs on the session's loop."""
        from conjure.interpreters.executors.programs import own_files

        setup, staleness = self._host.setup, cache(self._staleness)
        names = [*own_files.outputs(), *own_files.sources(setup.durable_functions)]
        for note in own_files.notes(setup.workspace, names):
            self._host.submit(note)
        return lambda agent, preceding: staleness().changed_file(agent, preceding)

    def _staleness(self) -> "Staleness":
        from conjure.interpreters.executors.programs.staleness import Staleness

        return Staleness(self._host, self._tools)

    def observe(self, d: State, batches: Sequence[Batch]) -> None:
        """Frees what was kept for an agent or a toolkit once it has gone."""
        for batch in batches:
            for event in batch.events:
                if type(event) is ev.Terminated:
                    self._forget(d, event.agents)
                elif type(event) is ev.Resumed and d.files:
                    self._host.loop.launch(self._tools.files.tidy)
                elif type(event) is ev.Revoked and "_tools" in vars(self):
                    self._tools.let_go(d, (event.holder,))
                elif type(event) is ev.ApprovalRequested and self._is_blocked(d):
                    call = d.tools[event.call]  # whoever is inside ask() cannot see this
                    logging.getLogger("conjure").warning(UNASKED, call.by, call.name, call.id)
                elif type(event) is ev.Sent and event.id in d.questions and self._is_blocked(d):
                    asked = d.questions[event.id]
                    logging.getLogger("conjure").warning(UNANSWERED, asked.asker, repr(asked.text), asked.id)

    def _is_blocked(self, d: State) -> bool:
        """Whether the user's program waits for a reply. A service takes its answers by other requests."""
        return bool(d.mailboxes[USER].waits) and not self._host.setup.shared

    def _forget(self, d: State, agents: Sequence[str]) -> None:
        for address in agents:
            self._behaviors.forget(address)
            if (talk := d.conversations.get(address)) and talk.memo:
                self._models.engine_turns.end(d, address)
        if copies := [address for address in agents if address in d.files] if d.files else ():
            self._tools.files.retire_soon(copies)
        if self._ray:
            self._ray.forget(agents)
        if "_tools" in vars(self):
            self._tools.let_go(d, agents)

    async def aclose(self) -> None:
        parts = [part for name in ("_models", "_tools", "_ray") if (part := vars(self).get(name))]
        await asyncio.gather(*(part.aclose() for part in parts), return_exceptions=True)
