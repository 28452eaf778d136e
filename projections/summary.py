"""A session in one object: what `run --json` prints."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from conjure.kernel.events import Event, ProgramStarted, Sent
from conjure.kernel.ids import ROOT, USER, owner_of
from conjure.kernel.models import NANO, Usage, price
from conjure.kernel.state import Account, ModelReply, State
from conjure.kernel.status import SessionStatus, needs_recovery, next_deadline, open_questions, session_status
from conjure.projections.costs import cost_text, tokens
from conjure.projections.text import one_line

EXIT_CODES = {"done": 0, "failed": 1, "paused": 3, "waiting": 4, "interrupted": 130}


def stopped_functions(d: State) -> dict[str, Mapping[str, Any]]:
    """By run, the requests of those that a service is to go on with. Only the user may lift a pause."""
    stopped = (program.profile for key, program in d.programs.items() if key not in d.work and not d.pauses)
    return {p.args["run"]: p.args for p in stopped if p.kind == "function" and "function" in p.args}


def due_at(d: State, now: int) -> int | None:
    """When a service must open a session that nobody runs."""
    return now if needs_recovery(d) or stopped_functions(d) else next_deadline(d)


def served_status(d: State) -> tuple[SessionStatus, str | None]:
    return ("running", None) if stopped_functions(d) and not d.is_paused else session_status(d)


def summary(state: State, name: str, *, live: bool = False) -> dict[str, Any]:
    """`live` says that a process is writing the log, or will unasked. If not, its work was interrupted."""
    status: str
    status, reason = session_status(state)
    if live and status == "paused":
        status, reason = served_status(state)
    if status == "running" and not live:
        status, reason = "interrupted", "It stopped before its work was done."
    root = state.agents.get(ROOT)
    if (
        status == "done"
        and root
        and root.profile.engine == "program"
        and (mail := state.mailboxes[USER].inbox)
    ):
        reason = state.messages[mail[-1]].reasoning  # a program's caveat, such as how many agents failed
    missing = ", ".join(sorted(name for name in state.toolkits if state.toolkits[name].error))
    if status == "done" and missing:
        reason = f"{reason or ''} Toolkits that failed to start, and were done without: {missing}.".strip()
    account = state.accounts.get(ROOT) or Account()
    real = real_cost(state)
    return {
        "session": name,
        "status": status,
        "reason": reason,
        "result": root.answer if root and not (root.programs and root.profile.engine == "program") else None,
        "cost_usd": None if account.unpriced else account.total / NANO,
        "tokens": tokens(account.usage),
        "agents": sum(1 for _ in state.agents),
        "estimated_usd": account.estimated / NANO,
        **({"would_cost_usd": None if real[1] else real[0] / NANO} if real else {}),
        "failed": _failures(state),
        "questions": [
            {"id": q.id, "agent": owner_of(q.asker), "text": q.text} for q in open_questions(state)
        ],
    }


def _failures(state: State) -> int:
    """For a script, those of its latest execution, which may have made good the earlier ones."""
    root = state.agents.get(ROOT)
    if root and root.profile.engine == "program" and not root.programs and root.program_failures is not None:
        return root.program_failures
    return sum(_has_failed(state, address) for address in state.agents)


def _has_failed(state: State, address: str) -> bool:
    pause = state.pauses.get(address)
    return bool(state.agents[address].failure) or (pause is not None and pause.reason == "provider")


def real_cost(state: State) -> tuple[int, int] | None:
    """For a dry run: the price of its steps on the real models, and how many of them have no price."""
    rates = {model.id: model.real_rates for model in state.settings.models if model.real_rates is not None}
    if not rates:
        return None
    items = (item for address in state.conversations for item in state.conversations[address].items)
    steps = [item for item in items if isinstance(item, ModelReply) and item.model in rates]
    total = sum(price(rates[step.model], step.reply.usage or Usage()) for step in steps)
    return total, sum(not rates[step.model] for step in steps)


def first_task(events: Iterable[Event]) -> str | None:
    """What the user asked for at the start: a message, an org's goal, or a script by its name."""
    for event in islice(events, 1000):
        if isinstance(event, Sent) and event.from_ == USER:
            return one_line(event.body, 200)
        if isinstance(event, ProgramStarted) and event.slot == USER:
            args = event.args if isinstance(event.args, dict) else {}
            return one_line(args.get("goal") or args.get("name") or event.name, 200)
    return None


def total_cost_text(state: State) -> str:
    account = state.accounts.get(ROOT) or Account()
    return cost_text(account.total, account.estimated, account.unpriced)
