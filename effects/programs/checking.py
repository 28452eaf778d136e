"""A confined command that says whether a result is right: an org's validator, or a benchmark's check."""

import shlex
from typing import Any

from conjure.effects.outcomes import error_of
from conjure.effects.programs.scope import Scope, Steps
from conjure.kernel.events import Outcome

SUBMISSION = ".submission"


def run_on(scope: Scope, command: str, text: str, worker: str = "") -> Steps[Outcome]:
    """The command gets the text on stdin, and as the file `$SUBMISSION`."""
    outcome = yield from scope.tool("Write", {"path": SUBMISSION, "content": text}, worker)
    if not outcome["ok"]:
        return outcome
    script = (
        f'export SUBMISSION="$PWD/{SUBMISSION}"; trap \'rm -f "$SUBMISSION"\' EXIT\n'
        f'(eval {shlex.quote(command)}) < "$SUBMISSION"'
    )
    return (yield from scope.tool("Bash", {"command": script}, worker))


def checking(scope: Scope, args: dict[str, Any]) -> Steps[dict[str, Any]]:
    """A command that could not be run says nothing of the result, so that is raised."""
    outcome = yield from run_on(scope, args["command"], args["text"])
    if not outcome["ok"] and outcome["code"] != "tool_error":
        raise error_of(outcome)
    return {"ok": outcome["ok"], "notes": str(outcome.get("error", ""))[-1000:]}
