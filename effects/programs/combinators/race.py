"""`agent_race`, and the tool AgentRace."""

from collections.abc import Callable, Iterable
from typing import Any

from conjure.effects.declarations import TASK
from conjure.effects.programs.combinators.parts import (
    as_tool,
    at_least,
    reporting,
)
from conjure.effects.programs.scope import Crew, Scope, Steps
from conjure.effects.specs import specs_field
from conjure.kernel.spec import AgentSpec
from conjure.support.errors import AgentFailed, ConjureError, Paused


def agent_race(
    scope: Scope,
    specs: Iterable[AgentSpec],
    body: Any,
    *,
    validate: Callable[[Any], bool] | None = None,
    timeout_s: float | None = None,
) -> Steps[tuple[int, Any]]:
    """The index and reply of the first worker whose reply is valid. The others are cancelled."""
    specs = list(specs)
    at_least("The number of specs", len(specs), 1)
    lost: dict[int, Any] = {}
    crew = Crew(scope, range(len(specs)), lambda i: (specs[i], body))
    with reporting(lambda: dict(sorted(lost.items()))):
        while crew.busy:
            index, answer = yield from crew.next()
            if not answer.error and (validate is None or validate(answer.body)):
                return index, answer.body
            lost[index] = answer.error or answer.body
        errors = [error for error in lost.values() if isinstance(error, ConjureError)]
        if paused := next((error for error in errors if isinstance(error, Paused)), None):
            raise paused
        raise AgentFailed(
            f"None of the {len(specs)} racers gave a valid reply. {errors[0] if errors else ''}".strip()
        )


TOOL = as_tool(
    agent_race,
    "AgentRace",
    "Give several helpers the same task. The first answer wins and the rest are ended.",
    "specs body",
    specs=specs_field("The racers"),
    body=TASK,
    results=("index", "reply"),
)
