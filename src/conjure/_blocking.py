"""The combinators as blocking functions."""

from conjure.effects.programs.combinators import critic as _critic
from conjure.effects.programs.combinators import ensemble as _ensemble
from conjure.effects.programs.combinators import filter as _filter
from conjure.effects.programs.combinators import fixed_point as _fixed_point
from conjure.effects.programs.combinators import fold as _fold
from conjure.effects.programs.combinators import map as _map
from conjure.effects.programs.combinators import race as _race
from conjure.effects.programs.combinators import supervisor as _supervisor
from conjure.interpreters.runtime import combinators as _flows

agent_map = _flows.blocking(_flows.for_python(_map.agent_map))
agent_fold = _flows.blocking(_flows.for_python(_fold.agent_fold))
agent_filter = _flows.blocking(_flows.for_python(_filter.agent_filter))
agent_race = _flows.blocking(_flows.for_python(_race.agent_race))
agent_ensemble = _flows.blocking(_flows.for_python(_ensemble.agent_ensemble))
agent_critic = _flows.blocking(_flows.for_python(_critic.agent_critic))
agent_supervisor = _flows.blocking(_flows.for_python(_supervisor.agent_supervisor))
agent_fixed_point = _flows.blocking(_flows.for_python(_fixed_point.agent_fixed_point))
run_program = _flows.blocking(_flows.run_program)
