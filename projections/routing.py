"""What the router decided, and what that saved or cost."""

from typing import Any

from attrs import define

from conjure.effects.turns.router import TIERS, model_name
from conjure.kernel import events as ev
from conjure.kernel.models import NANO, ModelInfo, dollars, price


@define
class _Routed:
    name: str
    strong: str
    call: tuple[str, str] = ("", "")  # the model and purpose of its latest call
    last: tuple[int, int] = (0, 0)  # the charge and baseline of its latest step


class RoutingLedger:
    """The baseline is an estimate: the steps that were kept, at the strong model's prices.

    Classifying, checking and rejected answers count as spent, and add nothing to the baseline.
    """

    def __init__(self) -> None:
        self._models: tuple[ModelInfo, ...] = ()
        self._agents: dict[str, _Routed] = {}
        self._decisions: list[dict[str, Any]] = []
        self._spent = self._overhead = self._baseline = 0
        self._unpriced = False

    def add(self, event: ev.Event) -> None:
        if isinstance(event, ev.Configured):
            self._models = event.settings.models
        elif isinstance(event, ev.Spawned) and event.routing and event.engine == "api":
            strong = model_name(event.routing, "strong", event.model)
            self._agents[event.agent] = _Routed(event.label or event.agent, strong)
        elif agent := self._agents.get(getattr(event, "agent", "")):
            self._follow(agent, event)

    def _follow(self, agent: _Routed, event: ev.Event) -> None:
        if isinstance(event, ev.Routed):
            tier = TIERS.get(event.code, "fallback")
            where = {"seq": event.seq, "agent": event.agent, "role": agent.name}
            self._decisions.append(where | {"model": event.model, "tier": tier, "reason": event.reason})
        elif isinstance(event, ev.CallStarted):
            agent.call = event.model, event.purpose
        elif isinstance(event, ev.Corrected):
            self._overhead += agent.last[0]
            self._baseline -= agent.last[1]
            agent.last = 0, 0
        elif isinstance(event, ev.CallFinished | ev.CallFailed):
            self._spent += event.charge
            self._unpriced |= event.unpriced
            if agent.call[1] in ("classify", "check"):
                self._overhead += event.charge
                return
            baseline = event.charge  # a call that was cut off neither saves nor loses
            if isinstance(event, ev.CallFinished) and event.reply.usage:
                names = ((m, getattr(m, key)) for key in ("id", "model", "llm") for m in self._models)
                rates = next((model.rates for model, name in names if name == agent.strong), ())
                self._unpriced |= not rates
                baseline = price(rates, event.reply.usage)
            self._baseline += baseline
            if agent.call[1] == "step":
                agent.last = event.charge, baseline

    def report(self) -> dict[str, Any]:
        known = bool(self._decisions) and not self._unpriced
        return {
            "decisions": list(self._decisions),
            "spent_usd": self._spent / NANO,
            "overhead_usd": self._overhead / NANO,
            "baseline_usd": self._baseline / NANO if known else None,
            "saved_usd": (self._baseline - self._spent) / NANO if known else None,
        }

    def summary(self) -> str | None:
        if not (self._decisions and (self._spent or self._baseline or self._unpriced)):
            return None
        if self._unpriced:
            return "Routing: the saving is unknown, since a model has no price."
        saved = self._baseline - self._spent
        return (
            f"Routing: an estimated {dollars(abs(saved))} {'less' if saved >= 0 else 'more'} than the strong "
            f"model alone, net of {dollars(self._overhead)} for classifying, checking and failed attempts."
        )
