"""Model calls: wait for the endpoint, have the kernel hold the money, then send."""

from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from attrs import evolve, frozen

from conjure.effects.planner import model_for
from conjure.effects.turns.fingerprint import serialised
from conjure.effects.turns.request import ModelRequest
from conjure.interpreters.config.load import map_text
from conjure.interpreters.config.secrets import extra_body_settings
from conjure.interpreters.models.endpoints import Endpoints
from conjure.interpreters.models.tokens import most_tokens
from conjure.interpreters.session.host import Core, Job
from conjure.interpreters.session.subscriptions import Delta
from conjure.kernel import commands as cmd
from conjure.kernel.errors import ConjureError
from conjure.kernel.events import CallStarted
from conjure.kernel.models import Fault, Reply, Usage
from conjure.kernel.rules.money import is_worth_counting
from conjure.kernel.state import Measured, Work

if TYPE_CHECKING:
    from conjure.interpreters.executors.engine_turns import OutsideTurns


Started = tuple[CallStarted, ModelRequest]


@frozen
class Uncounted:
    """A call whose prompt is to be counted before anything is held for it."""

    command: cmd.CallModel
    request: ModelRequest
    measured: Measured | None


class ModelCalls:
    def __init__(self, core: Core) -> None:
        self.core = core
        config = core.setup.config
        self.endpoints = Endpoints(
            config.llms if config and not core.setup.dry_run else {},
            core.setup.env,
            config.folder if config else None,
        )
        if core.workers.ray:
            self.endpoints = core.workers.ray.endpoints()
        self._job = Job()
        self._started: Started | None = None

    @cached_property
    def outside(self) -> "OutsideTurns":
        from conjure.interpreters.executors.engine_turns import OutsideTurns

        return OutsideTurns(self.core)

    async def step(self, address: str, work: Work, job: Job) -> None:
        core = self.core
        with core.lock:
            agent = core.d.agents[address]
            model = core.d.models.get(core.conductor.planner.model_due(core.d, work) or model_for(agent))
            is_first_call = agent.turns == 1 and not core.d.conversations[address].folder
        if agent.held:
            await core.workers.tools.list_for(agent)
        if model is None or model.engine != "api":
            if isinstance(started := self._begin(address, work, job), tuple):
                await core.durable()
                await self.outside.run(*started)
            return
        if is_first_call:
            await core.workers.tools.list_folder(agent)
        # The place comes before the hold, so that a call that only queued is never charged.
        async with self.endpoints.slot(model, (agent.turn.faults if agent.turn else 0) + 1):
            started = self._begin(address, work, job, count_first=True)
            if isinstance(started, Uncounted):
                await self._count(started)
                started = self._begin(address, work, job)
            if isinstance(started, tuple):
                call, request = started
                await core.durable()
                stream = DeltaStream(core, call)
                outcome = await self.endpoints.complete(
                    self._unmasked(request), stream.write, Progress(core, call).report
                )
                stream.flush()
                report(core, call, outcome)

    def _unmasked(self, request: ModelRequest) -> ModelRequest:
        """The log holds a placeholder for a key that the user put in `extra_body`."""
        setup = self.core.setup
        if "extra_body" not in request.settings or setup.config is None:
            return request
        typed = setup.secrets.within([value for _, value in extra_body_settings(setup.config)])
        settings = map_text(request.settings, lambda where, text: setup.secrets.unmask(text, typed))
        return evolve(request, settings=settings)

    def _begin(
        self, address: str, work: Work, job: Job, *, count_first: bool = False
    ) -> Started | Uncounted | None:
        core, planner = self.core, self.core.conductor.planner
        with core.lock:
            if core.d.work.get(address) != work:
                return None
            command = planner.command(core.d, work)
            if count_first and isinstance(command, cmd.CallModel) and is_worth_counting(core.d, command):
                assert planner.last_request is not None
                measured = core.d.conversations[address].measured if command.extends else None
                return Uncounted(command, planner.last_request, measured)
            self._job, self._started = job, None
            core.perform(address, work, command)
            return None if job.cancelled else self._started

    async def _count(self, due: Uncounted) -> None:
        await self.core.durable()
        if (tokens := await self.endpoints.count(self._unmasked(due.request))) is None:
            known, start = (due.measured.usage.prompt, due.measured.size) if due.measured else (0, 0)
            tokens = known + most_tokens(serialised(due.request)[start:])
        self.core.submit(cmd.CountPrompt(due.command.agent, due.command.digest, tokens))

    def take_over(self, address: str, work: Work) -> None:
        """The kernel started the call, so the step's own task goes on to make it."""
        call, request = self.core.d.calls[work.subject], self.core.conductor.planner.last_request
        assert request is not None
        self.core.jobs[address] = self._job
        self._started = call, evolve(request, max_tokens=call.max_tokens)

    async def aclose(self) -> None:
        await self.endpoints.aclose()
        if "outside" in self.__dict__:
            await self.outside.aclose()


class Progress:
    """Tells the kernel how far a reply has come, whenever it passes what the log would charge for it."""

    def __init__(self, core: Core, call: CallStarted) -> None:
        self.core, self.call = core, call
        self._until: int | None = 0
        self._prompt = 0

    def report(self, usage: Usage) -> None:
        if self._until is not None and (usage.output > self._until or usage.prompt != self._prompt):
            with suppress(ConjureError):  # the session has closed, and is cancelling this call
                outcome = self.core.submit(cmd.ReportProgress(self.call.call, self.call.attempt, usage))
                self._until, self._prompt = outcome.get("until"), usage.prompt


class DeltaStream:
    """Passes text on as it comes, but holds back an ending that could be the start of a secret."""

    def __init__(self, core: Core, call: CallStarted) -> None:
        self.core, self.call, self._held = core, call, ""

    def write(self, text: str) -> None:
        if not self.core.subscriptions or self.call.purpose != "step":
            return
        text = self.core.setup.clean(self._held + text)
        risky = max((_overlap(text, secret) for secret in self.core.setup.secrets.masked), default=0)
        self._held = text[len(text) - risky :]
        self._send(text[: len(text) - risky])

    def flush(self) -> None:
        self._send(self._held)
        self._held = ""

    def _send(self, text: str) -> None:
        if text:
            self.core.stream([Delta(self.call.agent, self.call.call, text)])


def _overlap(text: str, secret: str) -> int:
    start = text.find(secret[0], max(len(text) - len(secret) + 1, 0))
    while start >= 0 and not secret.startswith(text[start:]):
        start = text.find(secret[0], start + 1)
    return len(text) - start if start >= 0 else 0


def _fit_for_masking(core: Core, call: CallStarted, reply: Reply) -> Reply:
    """A model may write a secret unaided. The log must not hold it, and masking must not harm the work."""
    secrets = core.setup.secrets
    if not (written := secrets.within([reply.text, reply.raw, [use.args for use in reply.tool_uses]])):
        return reply
    secrets.release_guessed(written)
    for index, use in enumerate(reply.tool_uses):
        core.workers.tools.own_secrets[f"{call.call}.{index}"] = secrets.within(use.args)
    # A vendor rejects a signed block that was altered, but takes the conversation without it.
    return evolve(reply, raw=None) if secrets.within([reply.raw]) & set(secrets.masked) else reply


def report(
    core: Core,
    call: CallStarted,
    outcome: Reply | Fault,
    usage: Usage | None = None,
    cost: int | None = None,
    capped: bool = False,
) -> None:
    if isinstance(outcome, Reply):
        reply = evolve(outcome, usage=usage) if usage else outcome
        reply = reply if call.outside else _fit_for_masking(core, call, reply)
        result = core.submit(cmd.FinishCall(call.call, call.attempt, reply, cost, capped))
        if result["ok"]:
            return
        outcome = Fault("transient", f"The reply could not be stored: {result['error']}", billable=True)
    core.submit(cmd.FailCall(call.call, call.attempt, outcome, usage, cost))
