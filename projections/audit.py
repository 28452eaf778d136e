"""What broke the rules, and what someone answerable for a run would want to know about it."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from conjure.kernel import events as ev
from conjure.kernel.ids import USER, lineage
from conjure.kernel.models import dollars
from conjure.projections.describe import VERDICTS, agents_of, describe
from conjure.projections.text import one_line
from conjure.projections.violations import Acted, Checker, Use
from conjure.support.values import as_text, digest

SECTIONS = {
    "violations": "Violations",
    "refusals": "Refusals",
    "approvals": "Approvals",
    "unknown_outcomes": "Effects of unknown outcome",
    "overruns": "Spending past a budget",
    "unread_mail": "Unread mail",
    "repeated_steps": "Repeated identical steps",
}
MAX_LISTED = 1000  # of each section; all are counted
REPEATS = 3
STEPS_REMEMBERED = 50  # for each agent

Entry = dict[str, Any]


def act_in(line: dict[str, Any]) -> Acted | None:
    """The use of a tool that a line's command records, unless refused. It goes before the line's event."""
    command = line.get("cmd")
    if not isinstance(command, dict) or command.get("do") != "act" or line["type"] == "refused":
        return None
    tool = command.get("tool")
    return Acted(str(command.get("agent")), str(tool), seq=line["seq"]) if tool else None


def audit(events: Iterable[ev.Event]) -> dict[str, Any]:
    """Each section lists entries with `seq`, `agent` and `text`. `counts` has their true numbers."""
    auditor = _Auditor()
    for event in events:
        auditor.add(event)
    return auditor.report()


class _Auditor:
    def __init__(self) -> None:
        self.checker = Checker()
        self.events = 0
        self.listed: dict[str, list[Entry]] = {section: [] for section in SECTIONS}
        self.counts = Counter(dict.fromkeys(SECTIONS, 0))
        self.unread: dict[str, tuple[int, str, str]] = {}
        self.asking: dict[str, Entry] = {}
        self.running: dict[str, int] = {}
        self.steps: dict[str, dict[str, Entry]] = defaultdict(dict)
        self.overrun: set[tuple[str, int]] = set()

    def note(self, section: str, seq: int, agent: str | None, text: str, **more: Any) -> Entry:
        return self.keep(section, {"seq": seq, "agent": agent, "text": text, **more})

    def keep(self, section: str, entry: Entry) -> Entry:
        self.counts[section] += 1
        if len(self.listed[section]) < MAX_LISTED:
            self.listed[section].append(entry)
        return entry

    def add(self, e: ev.Event) -> None:
        self.events += not isinstance(e, Acted)
        use = self.checker.uses.get(getattr(e, "call", ""))
        if problems := self.checker.check(e):
            agent = next(iter(agents_of(e)), None)
            for problem in problems:
                self.note("violations", e.seq, agent, one_line(problem, 300), event=describe(e))
        match e:
            case ev.Sent() if e.to != USER:
                self.unread[e.id] = e.seq, e.to, e.kind
            case ev.TurnStarted() | ev.MailRead():
                for key in e.mail:
                    self.unread.pop(key, None)
            case ev.Refused():
                self.note("refusals", e.seq, e.by, describe(e, 200), action=e.action, code=e.code)
            case ev.CallFinished():
                for asked in e.reply.tool_uses:
                    self._step(e.seq, e.agent, asked.name, asked.args)
                self._overruns(e)
            case ev.CallFailed():
                self._overruns(e)
            case ev.ToolRequested():
                self._step(e.seq, e.by, e.name, e.args)
            case ev.TurnEnded(code="interrupted"):
                holder = self.checker.held.agents.get(e.agent)
                if holder and holder.birth.engine not in ("api", "program"):
                    self.note("unknown_outcomes", e.seq, e.agent, one_line(e.error, 200))
            case ev.Terminated():
                for address in e.agents:
                    self.steps.pop(address, None)
            case ev.Configured(settings=settings) if settings.auto_approve:
                self.note("approvals", e.seq, USER, "Everything that would ask is approved.", verdict="auto")
            case _ if use:
                self._tool(e, use)

    def _tool(self, e: ev.Event, use: Use) -> None:
        match e:
            case ev.ApprovalRequested():
                self.asking[e.call] = self.note("approvals", e.seq, use.by, "", call=e.call, tool=use.name)
                self.asking[e.call] |= {"verdict": "waiting", "text": f"{_call(use)}: waiting"}
            case ev.ApprovalAnswered() if e.call in self.asking:
                reason = f" ({one_line(e.reason)})" if e.reason else ""
                text = f"{_call(use)}: {VERDICTS[e.verdict]}{reason}"
                self.asking.pop(e.call).update(verdict=e.verdict, text=text)
            case ev.ToolStarted():
                self.running[e.call] = e.seq
            case ev.ToolFinished():
                if e.call in self.asking:
                    self.asking.pop(e.call).update(verdict="withdrawn", text=f"{_call(use)}: never answered")
                if self.running.pop(e.call, -1) >= 0 and e.outcome.get("code") == "interrupted":
                    text = f"{_call(use)} was interrupted, and may have taken effect."
                    self.note("unknown_outcomes", e.seq, use.by, text, call=e.call)

    def _step(self, seq: int, agent: str, name: str, args: Any) -> None:
        recent, key = self.steps[agent], digest(as_text([name, args]).encode())
        entry = recent[key] = recent.pop(key, {"seq": seq, "agent": agent, "tool": name, "times": 0})
        entry["times"] += 1
        if entry["times"] >= REPEATS:
            entry["text"] = f"{agent} used {one_line(name)} {one_line(args)} {entry['times']} times."
        if entry["times"] == REPEATS:
            self.keep("repeated_steps", entry)
        if len(recent) > STEPS_REMEMBERED:
            del recent[next(iter(recent))]

    def _overruns(self, e: ev.CallFinished | ev.CallFailed) -> None:
        """No violation: usage above a hold is charged in full, and a ceiling may be lowered during a call."""
        budgets, spent = self.checker.budgets, self.checker.spent
        for ceiling in lineage(e.agent) if e.charge else ():
            budget = budgets.get(ceiling)
            if budget is not None and spent[ceiling] > budget and (ceiling, budget) not in self.overrun:
                self.overrun.add((ceiling, budget))
                text = f"{ceiling} reached {dollars(spent[ceiling])}, with a budget of {dollars(budget)}."
                self.note("overruns", e.seq, ceiling, text)

    def report(self) -> dict[str, Any]:
        for call, seq in self.running.items():
            use = self.checker.uses[call]
            self.note(
                "unknown_outcomes", seq, use.by, f"{_call(use)} began and has no result yet.", call=call
            )
        for key, (seq, to, kind) in self.unread.items():
            self.note("unread_mail", seq, to, one_line(f"{to} has not read the {kind} {key}."), msg_id=key)
        return {
            "ok": not self.counts["violations"],
            "events": self.events,
            "checked": dict(self.checker.checked),
            "counts": dict(self.counts),
            **self.listed,
        }


def _call(use: Use) -> str:
    return f"{use.by}'s {one_line(use.name)} {one_line(use.args)}"
