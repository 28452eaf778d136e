"""Runs the turns of scripted agents: blocking ones on a thread, async ones on the loop."""

import inspect
import logging
from collections.abc import Awaitable
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from attrs import define

from conjure.effects.outcomes import private
from conjure.interpreters.session.host import Core, Job
from conjure.interpreters.session.scripted import ScriptedEngine
from conjure.kernel import commands as cmd
from conjure.kernel.errors import ConjureError
from conjure.kernel.spec import AgentSpec
from conjure.kernel.state import Agent, Envelope
from conjure.kernel.values import as_text, clip, copy_of

if TYPE_CHECKING:
    from conjure.interpreters.executors.threads import GrowingPool


@define(repr=False, eq=False)
class TurnToken:
    core: Core
    agent: str
    turn: int  # zero once the turn has ended well; an interrupted turn's token stays dead
    job: Job

    @property
    def cancelled(self) -> bool:
        return self.turn > 0 and self.job.cancelled

    def __repr__(self) -> str:
        return f"<token of {self.agent}>"


current_token: ContextVar[TurnToken | None] = ContextVar("conjure_token", default=None)


class Behaviors:
    def __init__(self, core: Core, pool: "GrowingPool") -> None:
        self.core, self.pool = core, pool
        self.engines: dict[str, ScriptedEngine] = {}

    def start(self, agent: Agent, job: Job) -> None:
        assert agent.turn is not None
        core = self.core
        mail = [core.d.messages[key] for key in agent.turn.mail]
        token, written = TurnToken(core, agent.id, agent.turn.number, job), core.journal.size
        self.pool.submit(lambda: self._run(agent, mail, token, written), more_coming=core.bursting)

    def _engine(self, agent: Agent) -> ScriptedEngine:
        if (engine := self.engines.get(agent.id)) is None:
            p, factory = agent.profile, self.core.setup.engine_factory
            spec = AgentSpec(p.role_prompt, p.label, output_schema=copy_of(p.output_schema))
            made = factory(agent.id, spec) if factory else None
            if made is None:
                raise ConjureError(
                    f"no behaviour matches its role_prompt {clip(p.role_prompt, 60)!r}. Register one, pass "
                    "engine_factory=behaviors.factory(), or use Runtime.from_config to run it on a model."
                )
            engine = made if isinstance(made, ScriptedEngine) else ScriptedEngine(made)
            engine.addr = agent.id
            self.engines[agent.id] = engine
            if self.core.d.agents[agent.id].ended:  # meanwhile, so nobody else will remove it
                self.engines.pop(agent.id, None)
        return engine

    def _run(self, agent: Agent, mail: list[Envelope], token: TurnToken, written: int) -> None:
        if token.cancelled:
            return
        current_token.set(token)
        try:
            self.core.sync(written)
            engine = self._engine(agent)
            if hasattr(engine, "token"):
                engine = _sharing_state(engine)
            engine.token = token
            prompt = "\n\n".join([as_text(message.body) for message in mail])
            answer = engine.behavior(engine, prompt, [private(message) for message in mail])
        except BaseException as error:
            return self._fail(token, error)
        finally:
            current_token.set(None)
        if inspect.isawaitable(answer):
            unstarted = getattr(answer, "close", None)
            return self.core.launch(self._await, answer, token, job=token.job, if_dropped=unstarted)
        return self._finish(token, answer)

    async def _await(self, answer: Awaitable[Any], token: TurnToken) -> None:
        current_token.set(token)
        try:
            result = await answer
        except BaseException as error:
            return self._fail(token, error)
        return self._finish(token, result)

    def _finish(self, token: TurnToken, answer: Any) -> None:
        if token.cancelled:
            return
        turn, token.turn = token.turn, 0
        core, ending = self.core, self.core.admit(cmd.EndTurn(token.agent, turn, answer))
        if isinstance(ending, cmd.Reject):
            ending = cmd.FailTurn(token.agent, turn, ending.code, f"{token.agent} failed: {ending.message}")

        def end_turn() -> None:
            with suppress(ConjureError):  # the session closed meanwhile
                core.decide(ending)

        core.lock.leave(end_turn)

    def _fail(self, token: TurnToken, error: BaseException) -> None:
        if token.cancelled:
            return
        logging.getLogger("conjure").info("%s raised", token.agent, exc_info=error)
        cause = str(error) if type(error) is ConjureError else f"{type(error).__name__}: {error}"
        with suppress(ConjureError):
            self.core.submit(
                cmd.FailTurn(token.agent, token.turn, "failed", clip(f"{token.agent} failed: {cause}", 4000))
            )


def _sharing_state(engine: ScriptedEngine) -> ScriptedEngine:
    """A cancelled turn may still be running, and must keep its dead token."""
    if not engine.token.cancelled:
        return engine
    twin = object.__new__(type(engine))
    twin.__dict__.update(engine.__dict__)
    return twin
