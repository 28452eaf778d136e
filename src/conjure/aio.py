"""The runtime and the combinators, for asyncio."""

from conjure.effects.programs.combinators import critic as _critic
from conjure.effects.programs.combinators import ensemble as _ensemble
from conjure.effects.programs.combinators import filter as _filter
from conjure.effects.programs.combinators import fixed_point as _fixed_point
from conjure.effects.programs.combinators import fold as _fold
from conjure.effects.programs.combinators import map as _map
from conjure.effects.programs.combinators import race as _race
from conjure.effects.programs.combinators import supervisor as _supervisor
from conjure.interpreters.runtime import combinators as _flows
from conjure.interpreters.runtime import primitives as _primitives
from conjure.interpreters.runtime.asynchronous import Runtime
from conjure.interpreters.runtime.one_task import run_awaited as run
from conjure.interpreters.service.runtime import ServedRuntime
from conjure.interpreters.service.sessions import Sessions

agent_map = _flows.awaitable(_flows.for_python(_map.agent_map))
agent_fold = _flows.awaitable(_flows.for_python(_fold.agent_fold))
agent_filter = _flows.awaitable(_flows.for_python(_filter.agent_filter))
agent_race = _flows.awaitable(_flows.for_python(_race.agent_race))
agent_ensemble = _flows.awaitable(_flows.for_python(_ensemble.agent_ensemble))
agent_critic = _flows.awaitable(_flows.for_python(_critic.agent_critic))
agent_supervisor = _flows.awaitable(_flows.for_python(_supervisor.agent_supervisor))
agent_fixed_point = _flows.awaitable(_flows.for_python(_fixed_point.agent_fixed_point))
run_program = _flows.awaitable(_flows.run_program)
call_impl = _flows.awaitable(_primitives.call_impl)
wait_for_impl = _flows.awaitable(_primitives.wait_for_impl)

__all__ = [
    "Runtime",
    "Sessions",
    "ServedRuntime",
    "run",
    "agent_map",
    "agent_fold",
    "agent_filter",
    "agent_race",
    "agent_ensemble",
    "agent_critic",
    "agent_supervisor",
    "agent_fixed_point",
    "run_program",
    "call_impl",
    "wait_for_impl",
]
