"""A workflow's phases, calls, findings and log, for `watch`, the web page and `workflow status`."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from conjure.effects.programs.workflow import Execution, History
from conjure.kernel.events import CallFailed, CallFinished, Event
from conjure.kernel.models import NANO

CALL_STATES = ("queued", "running", "done", "reused", "failed", "stopped")


class Workflows:
    """Feed it events as they come. `view` gives JSON: the latest execution of each program."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self._history = History()
        self._charges: Counter[str] = Counter()
        self.feed(events)

    def feed(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, CallFinished | CallFailed):
                self._charges[event.agent] += event.charge
            else:
                self._history.feed((event,))

    def view(self) -> list[dict[str, Any]]:
        numbered = enumerate(self._history.executions, start=1)
        latest = {execution.program: (number, execution) for number, execution in numbered}
        return [self._describe(number, execution) for number, execution in latest.values()]

    def _describe(self, number: int, execution: Execution) -> dict[str, Any]:
        calls = self._calls(execution)
        entries = [entry for step in execution.steps for entry in step["requests"]]
        phases: dict[str | None, list[dict[str, Any]]] = {
            entry.get("phase"): [] for entry in entries if entry["op"] in ("phase", "agent")
        }
        for call in calls:
            phases[call["phase"]].append(call)
        ended = execution.ended
        return {
            "program": execution.program,
            "name": execution.script.name,
            "execution": number,
            "status": "open" if ended is None else "failed" if ended.code else "done",
            "error": ended and ended.error,
            "counts": _counts(calls),
            "phases": [{"title": title, **_counts(members)} for title, members in phases.items()],
            "calls": calls,
            "findings": [
                {"phase": entry.get("phase"), **entry["fields"]} for entry in entries if "fields" in entry
            ],
            "log": [entry["text"] for entry in entries if entry["op"] == "log"],
        }

    def _calls(self, execution: Execution) -> list[dict[str, Any]]:
        agents = dict(execution.agents)
        answers = {step["answer"]: step for step in execution.steps if "answer" in step}
        calls = []
        for request, entry in execution.entries.items():
            if entry["op"] != "agent":
                continue
            step = answers.get(request, {})
            agent = step.get("agent", agents.get(request))
            if step:
                status = "failed" if "failure" in step else "done" if request in agents else "reused"
            else:
                status = "stopped" if execution.ended else "running" if agent else "queued"
            calls.append(
                {
                    "agent": agent,
                    "label": entry.get("label"),
                    "phase": entry.get("phase"),
                    "status": status,
                    "error": step.get("failure"),
                    "cost_usd": self._charges[agents[request]] / NANO if request in agents else 0.0,
                }
            )
        return calls


def _counts(calls: list[dict[str, Any]]) -> dict[str, Any]:
    states = Counter(call["status"] for call in calls)
    cost = round(sum(call["cost_usd"] for call in calls), 9)
    return {"calls": len(calls), **{state: states[state] for state in CALL_STATES}, "cost_usd": cost}


def tally(counts: dict[str, Any]) -> str:
    """Such as "12 calls: 9 done, 2 reused, 1 failed"."""
    states = ", ".join(f"{counts[state]} {state}" for state in CALL_STATES if counts[state])
    return f"{counts['calls']} call{'' if counts['calls'] == 1 else 's'}" + (f": {states}" if states else "")


def finding_text(finding: dict[str, Any]) -> str:
    details = ", ".join(f"{key}: {value}" for key, value in finding.items() if key not in ("title", "phase"))
    return (
        f"{finding['title']} ({details})"
        if "title" in finding and details
        else details or str(finding.get("title", ""))
    )


def workflow_lines(view: dict[str, Any], most: int = 10) -> list[str]:
    """One execution as plain text, with the last `most` failures, findings and log lines."""
    lines = [f"{view['name']}: {tally(view['counts'])}"]
    lines += [f"  {phase['title']}: {tally(phase)}" for phase in view["phases"] if phase["title"]]
    failed = [call for call in view["calls"] if call["status"] == "failed"]
    for kind, texts in (
        ("failed", [f"{call['label'] or call['agent'] or 'an agent'}: {call['error']}" for call in failed]),
        ("finding", [finding_text(finding) for finding in view["findings"]]),
        ("log", view["log"]),
    ):
        if len(texts) > most:
            lines.append(f"  {kind}: … {len(texts) - most} earlier")
        lines += [f"  {kind}: {text}" for text in texts[-most:]]
    return lines
