"""Where two runs part, and how their agents, results and costs differ.

Runs are compared agent by agent, because parallel agents interleave differently each time.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from attrs import evolve

from conjure.kernel import events as ev
from conjure.kernel.decision import fold
from conjure.kernel.ids import USER, tree_order
from conjure.kernel.state import State
from conjure.projections.describe import NOTABLE, agents_of, event_row
from conjure.projections.summary import summary, total_cost_text
from conjure.projections.text import one_line
from conjure.projections.tree import agent_row

# A retry or a restart changes nothing that an agent saw.
_COMPARED = (NOTABLE | {"tool_finished"}) - {"resumed", "call_failed", "unpaused"}
_Pair = tuple[ev.Event | None, ev.Event | None]


def diff(names: Sequence[str], logs: Sequence[Sequence[ev.Event]]) -> dict[str, Any]:
    """Each list in the result holds the first run's side, then the second's. None marks an absent side."""
    states = [fold(log) for log in logs]
    partings = dict(_partings(*logs))
    first = min(partings.values(), key=_earliness, default=None)
    agents = sorted({*states[0].agents, *states[1].agents}, key=tree_order)
    sides = {agent: [_agent(state, agent) for state in states] for agent in agents}
    return {
        "runs": [
            summary(state, name) | {"cost": total_cost_text(state)}
            for name, state in zip(names, states, strict=True)
        ],
        "same": first is None,
        "parting": first and _rows(first),
        "agents": [
            {"address": agent, "sides": pair}
            for agent, pair in sides.items()
            if agent in partings or pair[0] != pair[1]
        ],
    }


def _partings(*logs: Sequence[ev.Event]) -> Iterator[tuple[str, _Pair]]:
    """For each actor whose doings differ, the first that does."""
    doings: defaultdict[str, tuple[list[ev.Event], list[ev.Event]]] = defaultdict(lambda: ([], []))
    for side, log in enumerate(logs):
        for event in log:
            if event.wire in _COMPARED:
                doings[next(iter(agents_of(event)), USER)][side].append(event)
    for actor, sides in doings.items():
        pairs: Iterator[_Pair] = zip_longest(*sides)
        if pair := next((pair for pair in pairs if _gist(pair[0]) != _gist(pair[1])), None):
            yield actor, pair


def _rows(pair: _Pair) -> list[dict[str, Any] | None]:
    """Where two events read alike in brief, each is shown around the first character that differs."""
    rows = [event_row(event, 200) if event else None for event in pair]
    if rows[0] and rows[1] and rows[0]["text"] == rows[1]["text"]:
        wholes = [repr(_gist(event)) for event in pair]
        same = next((n for n, (a, b) in enumerate(zip_longest(*wholes)) if a != b), 0)
        for row, whole in zip((rows[0], rows[1]), wholes, strict=True):
            row["text"] += f" (…{one_line(whole[max(0, same - 30) : same + 50])}…)"
    return rows


def _earliness(pair: _Pair) -> int:
    return min(event.seq for event in pair if event)


def _gist(event: ev.Event | None) -> object:
    """An event without its time, or the ids and token counts that a provider makes up afresh."""
    if isinstance(event, ev.CallFinished):
        return event.reply.text, [(use.name, use.args) for use in event.reply.tool_uses]
    if isinstance(event, ev.ToolFinished):
        return event.call, _timeless(event.outcome)
    return event and evolve(event, seq=0, ts=0)


def _timeless(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _timeless(item) for key, item in value.items() if key != "ts"}
    return [_timeless(item) for item in value] if isinstance(value, list) else value


def _agent(state: State, address: str) -> dict[str, Any] | None:
    if address not in state.agents:
        return None
    row = agent_row(state, address)
    return {key: row[key] for key in ("name", "model", "status", "turns", "cost")}
