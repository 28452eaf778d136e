"""What a Merge that waits for approval would do."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from conjure.cli.server.web import markup, previews
from conjure.cli.server.web.query import Query, quick_view
from conjure.interpreters.executors.isolation_tools import MAX_CONFLICT_CHARS, MAX_CONFLICTS_SHOWN, planned
from conjure.interpreters.trees import reading
from conjure.kernel.rules import addresses
from conjure.kernel.state import Approval, State
from conjure.support.errors import ConjureError, RefusedError
from conjure.support.values import clip


def sides(state: State, approval: Approval) -> dict[str, str] | None:
    """The helper, and the three trees of the merge as they were last recorded."""
    with suppress(RefusedError, LookupError):
        source = addresses.isolated_below(state, state.tools[approval.call].by, approval.args["address"]).id
        theirs, mine = state.files[source], state.files[state.agents[approval.agent].authority.copy]
        if approval.tool == "Merge" and theirs.base and theirs.tree and mine.tree:
            return {"source": source, "base": theirs.base, "mine": mine.tree, "theirs": theirs.tree}
    return None


@quick_view
def merge(q: Query) -> Callable[[], dict[str, Any]]:
    approval = q.state.approvals.get(q.text("call"))
    found = approval and sides(q.state, approval)

    def compare() -> dict[str, Any]:
        if not (approval and found):
            return {"why": "No such Merge is waiting."}
        try:
            with q.record.trees() as trees:
                base, mine, theirs = found["base"], found["mine"], found["theirs"]
                merged, conflicts = planned(trees, base, mine, theirs, approval.folder, approval.args)
                shown = previews.diff(q, trees, reading.changed_files(trees, mine, merged))
        except (ConjureError, OSError) as error:
            return {"why": f"Its changes cannot be shown. {error}"}
        told = [
            f"{one.path} {one.why}\n{clip(previews.masked(q, one.lines), MAX_CONFLICT_CHARS)}".rstrip()
            for one in conflicts[:MAX_CONFLICTS_SHOWN]
        ]
        return shown | {"conflicts": markup.conflicts("\n\n".join(told)) if told else None}

    return compare
