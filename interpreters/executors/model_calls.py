"""Model calls: wait for the endpoint, have the kernel hold the money, then send."""

import asyncio
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from attrs import evolve

from conjure.effects.turns.fingerprint import serialised
from conjure.effects.turns.request import ModelRequest, files_of
from conjure.effects.work import CountTokens, MakeCall, PrepareCall
from conjure.interpreters.config.load import map_text
from conjure.interpreters.config.secrets import extra_body_settings
from conjure.interpreters.executors.attachments import Attachments
from conjure.interpreters.executors.folders import list_folder, list_subfolders
from conjure.interpreters.executors.replies import DeltaStream, Progress, report
from conjure.interpreters.models.endpoints import Endpoints
from conjure.interpreters.models.tokens import most_tokens
from conjure.interpreters.session.host import SessionHost
from conjure.interpreters.session.jobs import Job
from conjure.kernel import commands as cmd
from conjure.kernel.ids import USER
from conjure.kernel.models import Fault
from conjure.kernel.state import UNMEASURED
from conjure.support.errors import ConjureError

if TYPE_CHECKING:
    from conjure.interpreters.executors.engine_turns import EngineTurns
    from conjure.interpreters.executors.tool_calls import ToolCalls


class ModelCalls:
    def __init__(
        self, host: SessionHost, tools: Callable[[], "ToolCalls"], endpoints: Endpoints | None
    ) -> None:
        self.host, self._tools = host, tools
        config, env = host.setup.config, host.setup.env
        llms = config.llms if config and not host.setup.dry_run else {}
        endpoints = host.setup.shared.endpoints if host.setup.shared else endpoints
        self.endpoints = endpoints or Endpoints(llms, env, config.folder if config else None)
        self.attachments = Attachments(host.files)

    @cached_property
    def engine_turns(self) -> "EngineTurns":
        from conjure.interpreters.executors.engine_turns import EngineTurns

        return EngineTurns(self.host, self._tools())

    async def step(self, due: PrepareCall, job: Job) -> None:
        host, agent, model = self.host, due.agent, due.model
        if agent.authority.copy != USER:  # after a resume or a fork, it may have to be made again
            await self._tools().files.prepare(agent.authority.copy)
        if agent.held:
            await self._tools().list_for(agent)
        if due.lists_folder:
            await list_folder(host, self._tools().toolbox, agent)
        if model is None or model.outside:
            if isinstance(effect := host.proceed(due), MakeCall) and not job.cancelled:
                await host.durable()
                if isinstance(request := await self._loaded(effect.request), Fault):
                    return report(host, effect.call, request)
                await self.engine_turns.run(effect.call, request)
            return
        if due.files_used:
            await list_subfolders(host, self._tools().toolbox, agent, due.files_used)
        # The place comes before the hold, so that a call that only queued is never charged.
        async with self.endpoints.slot(model, (agent.turn.faults if agent.turn else 0) + 1):
            while isinstance(effect := host.proceed(due), CountTokens):
                await self._count(effect)
            if isinstance(effect, MakeCall) and not job.cancelled:
                await host.durable()
                stream, progress = DeltaStream(host, effect.call), Progress(host, effect.call)
                if isinstance(request := await self._loaded(effect.request), Fault):
                    return report(host, effect.call, request)
                outcome = await self.endpoints.complete(
                    self._unmasked(request), stream.write, progress.report
                )
                stream.flush()
                report(host, effect.call, outcome)

    async def _loaded(self, request: ModelRequest) -> ModelRequest | Fault:
        if request.model.sight is None or not any(map(files_of, request.messages)):
            return request
        try:
            return await asyncio.to_thread(self.attachments.loaded, request)
        except ConjureError as error:
            return Fault("setup", str(error))

    def _unmasked(self, request: ModelRequest) -> ModelRequest:
        """The log holds a placeholder for a key that the user put in `extra_body`."""
        setup = self.host.setup
        if "extra_body" not in request.settings or setup.config is None:
            return request
        typed = setup.secrets.within([value for _, value in extra_body_settings(setup.config)])
        settings = map_text(request.settings, lambda where, text: setup.secrets.unmask(text, typed))
        return evolve(request, settings=settings)

    async def _count(self, due: CountTokens) -> None:
        await self.host.durable()
        request = await self._loaded(due.request)
        if (
            isinstance(request, Fault)
            or (tokens := await self.endpoints.count(self._unmasked(request))) is None
        ):
            known = due.measured or UNMEASURED
            tokens = known.usage.prompt + most_tokens(serialised(due.request)[known.size :])
            tokens += due.command.file_tokens - known.file_tokens
        self.host.submit(cmd.CountPrompt(due.command.agent, due.command.digest, tokens))

    async def aclose(self) -> None:
        if not self.host.setup.shared:
            await self.endpoints.aclose()
        if "engine_turns" in vars(self):
            await self.engine_turns.aclose()
