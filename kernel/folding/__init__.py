"""How each event changes the state. There is no policy here, and a recorded event never fails."""

from conjure.kernel.draft import Draft
from conjure.kernel.events import Event
from conjure.kernel.folding import agents, mail, pruning, tools, turns  # noqa: F401 (they fill the table)
from conjure.kernel.folding.index import FOLDERS


def apply(draft: Draft, event: Event) -> None:
    FOLDERS[type(event)](draft, event)
    draft.seq += 1
    draft.now = event.ts
