"""Anthropic Managed Agents as an engine: one session for each agent."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any

import anthropic
from attrs import astuple, evolve

from conjure.interpreters.engines.cli_process import GRACE_S
from conjure.interpreters.engines.common import digest, lost_conversation, prompt_with_role, usage_since
from conjure.interpreters.engines.contract import OutsideTurn, TurnHost, TurnResult
from conjure.interpreters.engines.managed import Declared
from conjure.interpreters.engines.managed_api import Event, ManagedApi, back_off, is_passing
from conjure.interpreters.engines.managed_turn import NATIVE, SessionTurn, usage_of
from conjure.kernel.models import NANO, Fault, FaultKind, Usage

CENT = NANO // 100
_INTERRUPT = {"type": "user.interrupt"}


class Managed:
    def __init__(self, declared: Declared, scratch: Path) -> None:
        url = declared.base_url() or declared.env.get("ANTHROPIC_BASE_URL")
        self._api = ManagedApi(declared.api_key(), url, declared.options)
        self._priced_here = set(declared.options.pricing)

    async def run_turn(self, turn: OutsideTurn, host: TurnHost) -> TurnResult:
        memo, run = dict(turn.memo), None
        try:
            if "session" not in memo:
                memo = await self._create(turn)
                host.save(dict(memo))
            past = await self._come_to_rest(memo["session"])
            if past is None:
                return lost_conversation("Managed Agents")
            await self._update(turn, memo)
            if memo != turn.memo and turn.memo:
                host.save(dict(memo))
            turn = evolve(turn, prompt=prompt_with_role(turn, memo["role"]))
            run = SessionTurn(self._api, memo["session"], turn, host, past, server_caps=memo["budgeted"])
            outcome = await run.finish()
            memo["role"] = digest(turn.system)
        except asyncio.CancelledError:
            await self._interrupt(memo)
            raise
        except Exception as error:
            await self._interrupt(memo)  # or it would go on spending with nobody listening
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if not isinstance(error, anthropic.APIError):
                raise
            return TurnResult(_fault(error, billable=run is not None and run.sent), memo=memo)
        usage, cost = await self._settle(memo, run.usage)
        if turn.model.model in self._priced_here:
            cost = None
        return TurnResult(outcome, usage, cost, run.capped, {} if run.session_lost else memo)

    async def end(self, memo: dict[str, Any]) -> None:
        await self._come_to_rest(memo["session"])
        await self._api.archive(memo["session"])

    async def aclose(self) -> None:
        await self._api.aclose()

    async def _create(self, turn: OutsideTurn) -> dict[str, Any]:
        tools = _tools(turn)
        # Only a model with a list price can have a budget there; the others are stopped from here.
        budgeted = turn.cap_nano is not None and turn.model.model not in self._priced_here
        session = await self._api.create_session(
            {"model": turn.model.model, "system": turn.system, "tools": tools},
            network=turn.native.get("Network") == "allow",
            title=f"conjure {turn.agent}",
            **({"budget": _budget(0, turn.cap_nano or 0)} if budgeted else {}),
        )
        known = {"role": digest(turn.system), "tools": digest(tools), "budgeted": budgeted}
        return {"session": session, **known}

    async def _come_to_rest(self, session: str) -> list[Event] | None:
        """Ends what an earlier turn left running. Returns the latest events; None if the session is gone."""
        for attempt in range(8):
            try:
                state = await self._api.retrieve(session)
            except anthropic.NotFoundError:
                return None
            if state["status"] == "terminated" or state.get("archived_at"):
                return None
            past = await self._api.history(session, lambda event: event["type"] == "session.status_idle")
            blocked = past and past[0].get("stop_reason", {}).get("type") == "requires_action"
            if state["status"] == "idle" and not blocked:
                return past
            await self._api.send(session, _INTERRUPT)
            await back_off(attempt)
        raise TimeoutError("the session is still busy with a turn that was interrupted")

    async def _update(self, turn: OutsideTurn, memo: dict[str, Any]) -> None:
        changes: dict[str, Any] = {}
        tools = _tools(turn)
        if memo["tools"] != digest(tools):
            changes["agent"] = {"tools": tools}
        if memo["budgeted"] and turn.memo:
            spent = _cents((await self._api.retrieve(memo["session"]))["usage"]) or 0
            changes["budget"] = None if turn.cap_nano is None else _budget(spent, turn.cap_nano)
        if changes:
            await self._api.update(memo["session"], **changes)
            memo.update(tools=digest(tools), budgeted=memo["budgeted"] and turn.cap_nano is not None)

    async def _interrupt(self, memo: dict[str, Any]) -> None:
        if "session" in memo:
            with suppress(anthropic.APIError, TimeoutError):  # the next turn tries again
                async with asyncio.timeout(GRACE_S):
                    await self._api.send(memo["session"], _INTERRUPT)

    async def _settle(self, memo: dict[str, Any], counted: Usage) -> tuple[Usage | None, int | None]:
        """Charges by difference, so that what an interrupted turn spent is not missed. Updates the memo."""
        try:
            reported = (await self._api.retrieve(memo["session"]))["usage"]
        except anthropic.APIError:
            reported = {}
        total, cents = usage_of(reported), _cents(reported)
        if total == Usage():
            total = Usage(*memo.get("tokens", ())) + counted
        usage = usage_since(memo, total)
        # A list cost can be compared only with the one before it.
        before = memo.pop("cents", None if "tokens" in memo else 0)
        memo["tokens"] = [*astuple(total)]
        if cents is not None:
            memo["cents"] = cents
        cost = None if cents is None or before is None else max(0, cents - before) * CENT
        return (usage if usage != Usage() else None), cost


def _tools(turn: OutsideTurn) -> list[Event]:
    """Each of its own tools always asks, so that the kernel sees every call before it runs."""
    own = [
        {"name": theirs, "enabled": True, "permission_policy": {"type": "always_ask"}}
        for theirs, ours in NATIVE.items()
        if ours in turn.native
    ]
    toolset = {"type": "agent_toolset_20260401", "default_config": {"enabled": False}, "configs": own}
    custom = [
        {
            "type": "custom",
            "name": tool.name,
            "description": tool.description or tool.name,
            "input_schema": tool.parameters,
        }
        for tool in turn.tools
    ]
    return [toolset, *custom] if own else [*custom]


def _budget(spent_cents: int, cap_nano: int) -> Event:
    amount = spent_cents + max(1, cap_nano // CENT)
    return {"type": "limit", "max_list_cost": {"amount": str(amount), "currency": "USD"}}


def _cents(usage: Event) -> int | None:
    return int(usage["list_cost"]["amount"]) if usage.get("list_cost") else None


def _fault(error: anthropic.APIError, billable: bool) -> Fault:
    status = getattr(error, "status_code", None)
    kind: FaultKind = "transient" if is_passing(error) else "rejected"
    if status in (401, 402, 403, 404, 429):
        kind = "rate_limit" if status == 429 else "setup"
    return Fault(kind, f"Managed Agents: {error.message}", billable)
