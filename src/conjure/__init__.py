"""Trees of LLM agents on one event log, which resume, replay and keep to their budget."""

from typing import TYPE_CHECKING

from conjure.support.lazy import exports

if TYPE_CHECKING:
    from conjure._blocking import (
        agent_critic,
        agent_ensemble,
        agent_filter,
        agent_fixed_point,
        agent_fold,
        agent_map,
        agent_race,
        agent_supervisor,
    )
    from conjure.interpreters.runtime.blocking import Runtime
    from conjure.interpreters.session.scripted import BehaviorRegistry, ScriptedEngine
    from conjure.interpreters.session.subscriptions import Delta
    from conjure.interpreters.tools.functions import tool
    from conjure.kernel.ids import USER
    from conjure.kernel.spec import AgentSpec, Limits
    from conjure.kernel.state import Envelope
    from conjure.support.errors import (
        AgentFailed,
        ConfigError,
        ConjureError,
        JournalError,
        Paused,
        RefusedError,
        SessionClosed,
        WaitTimeout,
    )
else:
    __getattr__, __dir__ = exports(
        __name__,
        {
            "conjure._blocking": (
                "agent_map agent_fold agent_filter agent_race "
                "agent_ensemble agent_critic agent_supervisor agent_fixed_point"
            ),
            "conjure.interpreters.runtime.blocking": "Runtime",
            "conjure.interpreters.session.scripted": "BehaviorRegistry ScriptedEngine",
            "conjure.interpreters.session.subscriptions": "Delta",
            "conjure.interpreters.tools.functions": "tool",
            "conjure.support.errors": (
                "AgentFailed ConfigError ConjureError JournalError "
                "Paused RefusedError SessionClosed WaitTimeout"
            ),
            "conjure.kernel.ids": "USER",
            "conjure.kernel.spec": "AgentSpec Limits",
            "conjure.kernel.state": "Envelope",
        },
    )

__all__ = [
    "AgentFailed",
    "AgentSpec",
    "BehaviorRegistry",
    "ConfigError",
    "ConjureError",
    "Delta",
    "Envelope",
    "JournalError",
    "Limits",
    "Paused",
    "RefusedError",
    "Runtime",
    "ScriptedEngine",
    "SessionClosed",
    "USER",
    "WaitTimeout",
    "agent_critic",
    "agent_ensemble",
    "agent_filter",
    "agent_fixed_point",
    "agent_fold",
    "agent_map",
    "agent_race",
    "agent_supervisor",
    "tool",
]
