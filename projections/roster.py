"""A row of facts for each agent: an export's agents.jsonl."""

from typing import Any

from conjure.kernel import events as ev
from conjure.kernel.ids import owner_of, parent_of, tree_order
from conjure.projections.costs import Ledger
from conjure.projections.describe import agent_in
from conjure.projections.text import iso_time

_COUNTS = ("turns", "failed_turns", "tool_calls", "tool_errors", "messages_sent", "messages_received")


class Roster:
    """Counts as events go by. Tokens and cost are each agent's own, so the rows add up to the total."""

    def __init__(self) -> None:
        self.ledger = Ledger()
        self._rows: dict[str, dict[str, Any]] = {}

    def add(self, e: ev.Event) -> None:
        self.ledger.add(e)
        match e:
            case ev.Sent():
                self._count(e.from_, "messages_sent")
                self._count(e.to, "messages_received")
            case ev.TurnStarted():
                self._count(e.agent, "turns")
            case ev.TurnEnded():
                self._count(e.agent, "failed_turns", e.code is not None)
                self._rows[e.agent]["last_active"] = e.ts
            case ev.ToolRequested():
                self._count(e.by, "tool_calls")
            case ev.CallStarted():
                self._remember(e.agent, "models_called", e.model)
            case ev.CallFinished() if not e.discarded:
                self._count(e.agent, "tool_calls", len(e.reply.tool_uses))
            case ev.ToolFinished():
                self._count(agent_in(e.call), "tool_errors", not e.outcome.get("ok"))
            case ev.Granted() if e.capability.startswith("toolkit:"):
                self._remember(e.holder, "toolkits", e.capability.removeprefix("toolkit:"))
            case ev.Amended():
                changes = {"model": e.model, "role": e.role_prompt}
                self._rows[e.agent] |= {key: value for key, value in changes.items() if value}
            case ev.Terminated():
                for address in e.agents:
                    self._rows[address]["ended"] = e.ts
            case ev.Spawned():
                self._rows[e.agent] = {
                    "agent": e.agent,
                    "parent": parent_of(e.agent),
                    "label": e.label,
                    "role": e.role_prompt,
                    "engine": e.engine,
                    "model": e.model,
                    "models_called": [],
                    "phase": e.phase,
                    "toolkits": [],
                    "started": e.ts,
                    "last_active": None,
                    "ended": None,
                    **dict.fromkeys(_COUNTS, 0),
                }

    def rows(self) -> list[dict[str, Any]]:
        rows, own = [], self.ledger.charges.by_agent()
        for address in sorted(self._rows, key=tree_order):
            row, spent = self._rows[address], own[address].row()
            times = {
                key: iso_time(row[key]) for key in ("started", "last_active", "ended") if row[key] is not None
            }
            rows.append({**row, **times, "model_calls": spent.pop("calls"), **spent})
        return rows

    def _count(self, address: str, name: str, number: int = 1) -> None:
        if row := self._rows.get(owner_of(address)):
            row[name] += number

    def _remember(self, address: str, name: str, value: str) -> None:
        if value not in (known := self._rows[address][name]):
            known.append(value)
