"""The `ctx` of a durable function."""

import linecache
import math
import sys
from collections.abc import Awaitable, Callable, Coroutine, Generator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, overload

from attrs import evolve
from typing_extensions import TypeVar

from conjure.effects.programs.combinators.critic import agent_critic
from conjure.effects.programs.combinators.ensemble import agent_ensemble
from conjure.effects.programs.combinators.filter import agent_filter
from conjure.effects.programs.combinators.fixed_point import agent_fixed_point
from conjure.effects.programs.combinators.fold import agent_fold
from conjure.effects.programs.combinators.map import agent_map
from conjure.effects.programs.combinators.race import agent_race
from conjure.effects.programs.combinators.supervisor import agent_supervisor
from conjure.effects.programs.keys import digest
from conjure.effects.programs.scope import Scope, Steps
from conjure.effects.programs.workflow_calls import file_request_result
from conjure.effects.programs.workflow_requests import TOP, ScriptError, ScriptRequest, parse
from conjure.interpreters.executors.programs.requests import Worker
from conjure.interpreters.runtime.durable.calls import Calls, Conversation, value_of
from conjure.interpreters.runtime.durable.combinators import Combination
from conjure.interpreters.runtime.durable.steps import Stepper
from conjure.interpreters.system.files import File
from conjure.interpreters.tools.functions import selector_of
from conjure.kernel.spec import AgentSpec
from conjure.support.errors import RefusedError

P = ParamSpec("P")
T = TypeVar("T")
Deps = TypeVar("Deps", default=Any)
_EPOCH = datetime.fromtimestamp(0, UTC)


class Moment(datetime):
    """`ctx.now()` needs no `await`, and takes one, since everything else on `ctx` does."""

    def __await__(self) -> Generator[Any, None, datetime]:
        yield from ()
        return self


def _combinator(
    generator: Callable[Concatenate[Scope, P], Steps[T]],
) -> Callable[Concatenate["Context[Any]", P], Coroutine[Any, Any, T]]:
    @wraps(generator)
    async def method(ctx: "Context[Any]", /, *args: P.args, **kwargs: P.kwargs) -> T:
        timeout_s: Any = kwargs.get("timeout_s")
        combination = Combination(ctx._calls, ctx.sleep, timeout_s)
        return await combination.run(lambda scope: generator(scope, *args, **kwargs), generator.__name__)

    return method


Prompt = str | File | Sequence[str | File]


class Context(Generic[Deps]):
    """Each call is recorded by its content. When the function runs again, a finished one returns at once."""

    def __init__(self, calls: Calls, stepper: Stepper) -> None:
        self._calls, self._stepper = calls, stepper
        self._talks: dict[str, Conversation] = {}  # by address and by label
        self.deps: Deps = calls.host.setup.deps
        self.session_id = calls.host.setup.name
        self.workspace = calls.host.setup.workspace

    @overload
    async def agent(self, prompt: Prompt, *, schema: type[T], **options: Any) -> T: ...

    @overload
    async def agent(self, prompt: Prompt, *, schema: None = None, **options: Any) -> str: ...

    @overload
    async def agent(self, prompt: Prompt, *, schema: Any, **options: Any) -> Any: ...

    async def agent(self, prompt: Prompt, *, schema: Any = None, **options: Any) -> Any:
        """One new agent's answer, as text or as an instance of `schema`. Raises `AgentFailed`.

        The options are `model`, `tools`, `label`, `phase`, `workspace` and `budget`.
        """
        budget, functions = options.pop("budget", None), self._calls.host.setup.functions
        if isinstance(tools := options.get("tools"), list | tuple):
            options["tools"] = [selector_of(tool, functions) if callable(tool) else tool for tool in tools]
        data = _parsed("agent", [self._calls.json(prompt, "prompt")], options)
        spec = self._calls.caller.spec(ScriptRequest("agent", TOP, data))
        spec = evolve(
            spec, initial_message=None, output_schema=schema, budget=budget, label=data.get("label")
        )
        permissions = self._calls.caller.allowed["permissions"] or None
        talk = self._calls.conversation(evolve(spec, phase=data.get("phase"), permissions=permissions))
        if spec.label and talk.is_isolated:
            self._talks[spec.label] = talk
        return value_of(await self._calls.say(talk, data["prompt"]))

    @overload
    def step(
        self, function: Callable[..., Awaitable[T]], /, *args: Any, idempotent: bool = False, **kwargs: Any
    ) -> Coroutine[Any, Any, T]: ...

    @overload
    def step(
        self, function: Callable[..., T], /, *args: Any, idempotent: bool = False, **kwargs: Any
    ) -> Coroutine[Any, Any, T]: ...

    def step(self, function: Any, /, *args: Any, idempotent: bool = False, **kwargs: Any) -> Any:
        """Calls your own function, plain or async, once. One that was cut off raises `StepInterrupted`.

        With `idempotent`, it is run again instead, as it also is once its code has been edited.
        """
        if not callable(function):
            getattr(function, "close", lambda: None)()
            raise RefusedError(
                "Give step() a function and then its arguments, as in ctx.step(save, row).", code="bad_args"
            )
        return self._stepper.run(partial(function, *args, **kwargs), idempotent=idempotent)

    async def sleep(self, seconds: float | timedelta) -> None:
        """Counted from when it first began, whether or not a process is running meanwhile."""
        span = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        if not isinstance(span, int | float) or not math.isfinite(span) or span > 1e11:
            raise RefusedError(f"sleep() takes seconds or a timedelta, not {seconds!r}.", code="bad_args")
        value_of(
            await self._calls.request("sleep", self._calls.key(["sleep", float(span)]), {"seconds": span})
        )

    async def sleep_until(self, when: datetime) -> None:
        """A time with no zone is this machine's."""
        if not isinstance(when, datetime):
            raise RefusedError(f"sleep_until() takes a datetime, not {when!r}.", code="bad_args")
        until = max((when.astimezone(UTC) - _EPOCH) // timedelta(microseconds=1), 1)
        value_of(await self._calls.request("sleep", self._calls.key(["until", until]), {"until": until}))

    def now(self) -> Moment:
        """The time, in UTC, at which this line first got here."""
        frame = sys._getframe(1)
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        key = self._calls.key(["now", line])
        self._calls.note(
            "now", {"at": (at := self._calls.earlier.times.get(key) or self._calls.host.clock())}, key
        )
        return Moment.fromtimestamp(0, UTC) + timedelta(microseconds=at)

    async def ask_user(self, text: str) -> str:
        """Waits for the user's answer, for as long as that takes."""
        if not isinstance(text, str) or not text.strip():
            raise RefusedError("ask_user() takes the question, as text.", code="bad_args")
        key = self._calls.key(["question", text := self._calls.json(text, "The question")])
        if self._calls.host.setup.dry_run:
            return ""
        answer: str = value_of(await self._calls.request("question", key, {}, body=text))
        return answer

    async def spawn(self, spec: AgentSpec) -> str:
        """Starts an agent that keeps its conversation, and returns its address. It ends with the function."""
        names = getattr(spec, "capabilities", None) or ()
        peers = tuple(
            self._talks[name] for name in names if name in self._talks and self._talks[name].worker.spec
        )
        others = [name for name in names if name not in self._talks or not self._talks[name].worker.spec]
        own = (
            evolve(spec, initial_message=None, capabilities=others or None)
            if isinstance(spec, AgentSpec)
            else spec
        )
        talk = self._calls.conversation(own, peers)
        key = self._calls.key(["spawn", talk.stem, spec.label])
        address: str = value_of(await self._calls.request("spawn", key, {}, worker=talk.worker))
        self._talks |= dict.fromkeys(filter(None, (address, spec.label)), talk)
        if spec.initial_message is not None:
            value_of(await self._calls.say(talk, spec.initial_message))
        return address

    async def ask(self, to: str, body: Any) -> Any:
        """An agent's reply. It is given again only after the same conversation. Raises `AgentFailed`."""
        if to not in self._talks:
            self._talks[to] = Conversation(Worker(None, to), digest(["ask", to]))
        return value_of(await self._calls.say(self._talks[to], body))

    async def terminate(self, address: str) -> None:
        """Ends an agent that this function has spawned."""
        self._calls.end(self._own(address))

    async def changes(self, address: str) -> dict[str, Any]:
        """The `files` and the `diff` of an isolated agent, which is named by its address or label."""
        return file_request_result(
            "changes", await self._calls.use(self._own(address), "changes", "Changes", {})
        )

    async def merge(
        self, address: str, *, mine: Sequence[str] = (), theirs: Sequence[str] = ()
    ) -> dict[str, Any]:
        """Brings its changes in. Gives `merged`, `files`, `conflicts` and `text`."""
        sides = {name: list(paths) for name, paths in (("mine", mine), ("theirs", theirs)) if paths}
        return file_request_result(
            "merge", await self._calls.use(self._own(address), "merge", "Merge", sides)
        )

    def phase(self, title: str) -> None:
        """Groups the later calls, in progress and in `conjure cost`."""
        self._calls.phase = _parsed("phase", [title], {})["title"]
        self._calls.note("phase", {"title": self._calls.phase})

    def log(self, text: str) -> None:
        """A line of progress."""
        self._calls.note("log", _parsed("log", [str(text)], {}))

    def finding(self, *parts: str | dict[str, Any], **fields: Any) -> None:
        """An entry in the ledger, which survives a failed run."""
        self._calls.note("finding", _parsed("finding", *self._calls.json([parts, fields], "The finding")))

    def _own(self, name: str) -> Conversation:
        if (talk := self._talks.get(name)) is None or talk.worker.spec is None or talk.worker.agent is None:
            raise RefusedError(
                f"This function has started no agent {name!r} that it could name.", code="no_capability"
            )
        return talk

    map = _combinator(agent_map)
    fold = _combinator(agent_fold)
    filter = _combinator(agent_filter)
    race = _combinator(agent_race)
    ensemble = _combinator(agent_ensemble)
    critic = _combinator(agent_critic)
    supervisor = _combinator(agent_supervisor)
    fixed_point = _combinator(agent_fixed_point)

    async def run_program(self, program: Callable[[Scope], Steps[T]], *, timeout_s: float | None = None) -> T:
        """Runs a combinator of your own."""
        return await Combination(self._calls, self.sleep, timeout_s).run(program, "The program")


def _parsed(op: str, args: Sequence[Any], options: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return parse(op, TOP, args, options)
    except ScriptError as error:
        raise RefusedError(f"{error}.", code="bad_args") from None
