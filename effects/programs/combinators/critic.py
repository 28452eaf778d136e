"""`agent_critic`, and the tool AgentCritic."""

from typing import Any

from conjure.effects.declarations import TASK
from conjure.effects.programs.combinators.parts import (
    ROUNDS,
    Partner,
    as_tool,
    at_least,
    reporting,
)
from conjure.effects.programs.scope import Scope, Steps
from conjure.effects.specs import spec_field
from conjure.effects.verdicts import WORK_THEN_JUDGE, notes_of
from conjure.kernel.spec import AgentSpec


def agent_critic(
    scope: Scope,
    generator_spec: AgentSpec,
    critic_spec: AgentSpec,
    body: Any,
    *,
    max_iters: int = 5,
    timeout_s: float | None = None,
) -> Steps[tuple[Any, bool, int]]:
    """Drafts until the critic accepts. Returns the last draft, whether it passed, and the rounds taken."""
    at_least("max_iters", max_iters, 1)
    generator, reviewer = Partner(scope, generator_spec), Partner(scope, critic_spec)
    draft = feedback = None
    with reporting(lambda: draft):
        for round_number in range(1, max_iters + 1):
            draft = yield from generator.say(item=body, feedback=feedback)
            accepted, review = yield from reviewer.judge(WORK_THEN_JUDGE, item=draft, task=body)
            if accepted:
                return draft, True, round_number
            feedback = notes_of(review)
    return draft, False, max_iters


TOOL = as_tool(
    agent_critic,
    "AgentCritic",
    "One helper drafts and revises until another accepts.",
    "generator_spec critic_spec body",
    generator_spec=spec_field("The writer"),
    critic_spec=spec_field("The critic"),
    body=TASK,
    max_iters=ROUNDS,
    results=("output", "converged", "iters"),
)
