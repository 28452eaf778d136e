"""`agent_ensemble`, and the tool AgentEnsemble."""

from collections.abc import Iterable
from typing import Any

from conjure.effects.declarations import TASK, count
from conjure.effects.programs.combinators.parts import (
    as_tool,
    at_least,
    reporting,
)
from conjure.effects.programs.scope import Crew, Scope, Steps
from conjure.effects.specs import spec_field, specs_field
from conjure.kernel.spec import AgentSpec
from conjure.support.errors import RefusedError


def agent_ensemble(
    scope: Scope,
    specs: Iterable[AgentSpec],
    body: Any,
    aggregator_spec: AgentSpec,
    *,
    quorum: int | None = None,
    timeout_s: float | None = None,
) -> Steps[Any]:
    """The aggregator's reply to the replies of all the workers, or of the first `quorum`."""
    specs = list(specs)
    needed = len(specs) if quorum is None else quorum
    at_least("The number of specs", len(specs), 1)
    at_least("quorum", needed, 1)
    if needed > len(specs):
        raise RefusedError(f"quorum ({needed}) is more than there are specs ({len(specs)}).", code="bad_args")
    replies: dict[int, Any] = {}
    crew = Crew(scope, range(len(specs)), lambda i: (specs[i], body))
    with reporting(lambda: dict(sorted(replies.items()))):
        while len(replies) < needed:
            index, answer = yield from crew.next()
            if not answer.error:
                replies[index] = answer.body
            elif len(replies) + len(crew.running) + len(crew.queue) < needed:
                raise answer.error
        for straggler in crew.running:
            yield from scope.end(straggler)
        return (yield from scope.call(aggregator_spec, item=[replies[i] for i in sorted(replies)], task=body))


TOOL = as_tool(
    agent_ensemble,
    "AgentEnsemble",
    "Give several helpers the same task, then have another combine their answers.",
    "specs body aggregator_spec",
    specs=specs_field("Those who answer"),
    body=TASK,
    aggregator_spec=spec_field("The one who combines"),
    quorum=count("How many answers are enough"),
)
