"""The combinators' Python signatures, as flows. `blocking` and `awaitable` put a face on one."""

from collections.abc import Callable, Coroutine, Iterable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from conjure.effects.programs import combinators as pure
from conjure.effects.programs.combinators import OnError, SpecFactory
from conjure.effects.programs.scope import Scope, Steps
from conjure.interpreters.runtime.base import Session
from conjure.interpreters.session.blocking_calls import Flow, hosted, run_async, run_blocking
from conjure.kernel.spec import AgentSpec

P = ParamSpec("P")
T = TypeVar("T")


def blocking(flow: Callable[P, Flow[T]]) -> Callable[P, T]:
    @wraps(flow)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return run_blocking(flow(*args, **kwargs))

    return call


def awaitable(flow: Callable[P, Flow[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    @wraps(flow)
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return await run_async(flow(*args, **kwargs))

    return call


def run_program(
    rt: Session, parent: str, program: Callable[[Scope], Steps[T]], *, timeout_s: float | None = None
) -> Flow[T]:
    """Runs a combinator of your own under `parent`. Its workers end with it, however it ends."""
    return hosted(rt.core, parent, getattr(program, "__name__", "program"), program, timeout_s)


def agent_map(
    rt: Session,
    parent: str,
    spec_factory: SpecFactory,
    items: Iterable[Any],
    *,
    max_concurrency: int | None = None,
    on_error: OnError = "raise",
    timeout_s: float | None = None,
) -> Flow[list[Any]]:
    """One worker per item; the replies in input order. `on_error="collect"` puts errors in their places."""
    return hosted(
        rt.core,
        parent,
        "agent_map",
        lambda s: pure.mapping(s, spec_factory, list(items), max_concurrency, on_error),
        timeout_s,
    )


def agent_fold(
    rt: Session,
    parent: str,
    spec_factory: SpecFactory,
    items: Iterable[Any],
    init: Any,
    *,
    timeout_s: float | None = None,
) -> Flow[Any]:
    """One worker per item, in turn, each given `acc` and `item`. Returns the last `acc`."""
    return hosted(
        rt.core, parent, "agent_fold", lambda s: pure.fold(s, spec_factory, list(items), init), timeout_s
    )


def agent_filter(
    rt: Session,
    parent: str,
    spec_factory: SpecFactory,
    items: Iterable[Any],
    *,
    max_concurrency: int | None = None,
    on_error: OnError = "raise",
    timeout_s: float | None = None,
) -> Flow[list[Any]]:
    """The items whose worker says yes. An unclear reply is asked for again, and then is an error."""
    return hosted(
        rt.core,
        parent,
        "agent_filter",
        lambda s: pure.filtering(s, spec_factory, list(items), max_concurrency, on_error),
        timeout_s,
    )


def agent_race(
    rt: Session,
    parent: str,
    specs: Iterable[AgentSpec],
    body: Any,
    *,
    validate: Callable[[Any], bool] | None = None,
    timeout_s: float | None = None,
) -> Flow[tuple[int, Any]]:
    """The index and reply of the first worker whose reply is valid. The others are cancelled."""
    return hosted(
        rt.core, parent, "agent_race", lambda s: pure.racing(s, list(specs), body, validate), timeout_s
    )


def agent_ensemble(
    rt: Session,
    parent: str,
    specs: Iterable[AgentSpec],
    body: Any,
    aggregator_spec: AgentSpec,
    *,
    quorum: int | None = None,
    timeout_s: float | None = None,
) -> Flow[Any]:
    """The aggregator's reply to the replies of all the workers, or of the first `quorum`."""
    return hosted(
        rt.core,
        parent,
        "agent_ensemble",
        lambda s: pure.ensembling(s, list(specs), body, aggregator_spec, quorum),
        timeout_s,
    )


def agent_critic(
    rt: Session,
    parent: str,
    generator_spec: AgentSpec,
    critic_spec: AgentSpec,
    body: Any,
    *,
    max_iters: int = 5,
    timeout_s: float | None = None,
) -> Flow[tuple[Any, bool, int]]:
    """Drafts until the critic accepts. Returns the last draft, whether it passed, and the rounds taken."""
    return hosted(
        rt.core,
        parent,
        "agent_critic",
        lambda s: pure.critic(s, generator_spec, critic_spec, body, max_iters),
        timeout_s,
    )


def agent_supervisor(
    rt: Session,
    parent: str,
    spec_factory: SpecFactory,
    items: Iterable[Any],
    *,
    max_restarts: int = 3,
    backoff_s: float = 0.1,
    max_concurrency: int | None = None,
    timeout_s: float | None = None,
) -> Flow[dict[str, Any]]:
    """A map that restarts failed items. Returns `results`, `restarts`, `failed` (indexes) and `errors`."""
    return hosted(
        rt.core,
        parent,
        "agent_supervisor",
        lambda s: pure.supervising(s, spec_factory, list(items), max_restarts, backoff_s, max_concurrency),
        timeout_s,
    )


def agent_fixed_point(
    rt: Session,
    parent: str,
    spec_factory: SpecFactory,
    seed: Any,
    *,
    eq: Callable[[Any, Any], bool] | None = None,
    max_iters: int = 10,
    judge_spec: AgentSpec | None = None,
    timeout_s: float | None = None,
) -> Flow[tuple[Any, bool]]:
    """Reworks a value until `eq`, or a judge, finds it unchanged. Returns it, and whether that happened."""
    return hosted(
        rt.core,
        parent,
        "agent_fixed_point",
        lambda s: pure.fixed_point(s, spec_factory, seed, eq, max_iters, judge_spec),
        timeout_s,
    )
