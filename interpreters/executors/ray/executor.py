"""Sends a session's outside work to Ray. The runtime still starts, cancels and records all of it."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, cast

from conjure.effects.turns.request import ModelRequest
from conjure.interpreters.config import presets
from conjure.interpreters.executors.ray.calls import variables_for
from conjure.interpreters.executors.ray.link import LOST, Link, WorkerLost
from conjure.interpreters.executors.ray.pool import Pool, live_nodes
from conjure.interpreters.models.endpoints import Endpoints, Provider
from conjure.interpreters.models.remote import Lessons, Remote
from conjure.interpreters.models.watch import OnProgress
from conjure.interpreters.session.blocking_calls import TurnToken
from conjure.interpreters.session.host import SessionHost
from conjure.interpreters.session.scripted import EngineFactory, ScriptedEngine
from conjure.interpreters.tools.base import CallContext, ToolOutput
from conjure.interpreters.tools.functions import FunctionToolkit, current_call
from conjure.interpreters.tools.toolbox import bounded, exact_arguments, with_data_once
from conjure.kernel import commands as cmd
from conjure.kernel.ids import toolkit_of
from conjure.kernel.models import Fault, ModelInfo, Reply
from conjure.kernel.spec import AgentSpec
from conjure.kernel.state import Envelope, ToolCall
from conjure.support.errors import ConjureError
from conjure.support.urls import is_loopback


class RayExecutor:
    def __init__(self, host: SessionHost) -> None:
        setup = host.setup
        assert setup.config is not None
        self.host, self.config, self.pool = host, setup.config, Pool(host)
        self._homes: dict[str, Link] = {}  # an agent stays on one worker, which has its `engine.state`
        self._one_host = len({node["NodeManagerAddress"] for node in live_nodes()}) == 1
        if setup.engine_factory:
            setup.engine_factory = _Factory(setup.engine_factory, self)

    def endpoints(self) -> Endpoints:
        return _Endpoints(self.pool, self._one_host)

    def runs(self, tool: str) -> bool:
        name = toolkit_of(tool)
        return "__" in tool and (name in self.host.setup.functions or name in self.config.python_tools)

    async def run_tool(self, call: ToolCall, args: Mapping[str, Any], context: CallContext) -> cmd.Command:
        """The command that reports how it went."""
        name = toolkit_of(call.name)
        functions, paths = self.host.setup.functions.get(name, ()), self.config.python_tools.get(name, ())
        toolkit, key = FunctionToolkit(name, functions, paths, self.host.setup.importer), f"toolkit {name}"
        try:
            link = await self.pool.pick()
            link.keep(key, toolkit, f"The {key}")
            job = (key, call.name, exact_arguments(args, context), current_call.get()[0])
            output: ToolOutput = await link.run("tool", job)
        except WorkerLost:
            return cmd.LoseTool(call.id, LOST)
        except ConjureError as error:
            output = ToolOutput(str(error), True)
        output = bounded(with_data_once(output, context), context)
        return cmd.FinishTool(call.id, output.text, output.is_error, None, output.value, output.files or None)

    async def run_turn(
        self, real: ScriptedEngine, token: TurnToken, prompt: str, mail: list[Envelope]
    ) -> Any:
        agent = token.agent
        link = self._homes[agent] = await self.pool.pick(self._homes.get(agent), to_stay=True)
        link.keep(agent, real, "Its behaviour")
        try:
            return await link.run("turn", (agent, token.turn, prompt, mail))
        except WorkerLost:
            why = f"The turn of {agent} was interrupted; it may have taken effect. {LOST}"
            with self.host.reading():
                if not token.cancelled:
                    self.host.submit(cmd.FailTurn(agent, token.turn, "interrupted", why))
                token.job.cancelled = True  # there is no more to report
            return None

    def forget(self, agents: Iterable[str]) -> None:
        self.host.loop.launch(self._forget, agents)

    async def _forget(self, agents: Iterable[str]) -> None:
        for agent in agents:
            if link := self._homes.pop(agent, None):
                link.forget(agent)

    async def aclose(self) -> None:
        await self.pool.aclose()


class _Factory:
    """The user's factory runs here. What it makes goes to a worker, and an async behaviour stands in."""

    def __init__(self, factory: EngineFactory, executor: RayExecutor) -> None:
        self._factory, self._executor = factory, executor
        self.prefixes = getattr(factory, "prefixes", ())

    def __call__(self, address: str, spec: AgentSpec) -> ScriptedEngine | None:
        if (made := self._factory(address, spec)) is None:
            return None
        turn = partial(
            self._executor.run_turn, made if isinstance(made, ScriptedEngine) else ScriptedEngine(made)
        )
        return ScriptedEngine(lambda engine, prompt, mail: turn(cast(TurnToken, engine.token), prompt, mail))


class _Endpoints(Endpoints):
    def __init__(self, pool: Pool, one_host: bool) -> None:
        setup = pool.host.setup
        assert setup.config is not None
        super().__init__(setup.config.llms, setup.env, setup.config.folder)
        self._pool, self._one_host = pool, one_host

    def _provider(self, model: ModelInfo) -> Provider:
        provider = super()._provider(model)
        # On another machine, a loopback address would name another server.
        if type(provider) is Remote and (
            self._one_host or not is_loopback(presets.base_url(provider.llm, provider.env))
        ):
            provider = self._providers[model.llm] = _Delegate(self._pool, provider)
        return provider


class _Delegate:
    def __init__(self, pool: Pool, endpoint: Remote) -> None:
        self._pool, self._endpoint, self._lessons = pool, endpoint, Lessons()
        self._entry = endpoint.name, endpoint.llm, variables_for(endpoint.llm, endpoint.env)

    async def complete(
        self, request: ModelRequest, on_delta: Callable[[str], None], on_progress: OnProgress
    ) -> Reply | Fault:
        link = await self._pool.pick()
        try:
            outcome, lessons, setbacks = await link.run(
                "model",
                (*self._entry, self._lessons, request),
                lambda news: on_delta(news) if isinstance(news, str) else on_progress(news),
            )
        except WorkerLost:
            return Fault("transient", f"The call was cut off. {LOST}", billable=True)
        self._lessons |= lessons
        for wait_s, overloaded in setbacks:
            self._endpoint.gate.failed(wait_s, overloaded=overloaded)
        return cast(Reply | Fault, outcome)

    async def count(self, request: ModelRequest) -> int | None:
        return await self._endpoint.count(request)

    async def aclose(self) -> None:
        await self._endpoint.aclose()  # the workers' clients end with them
