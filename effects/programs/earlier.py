"""What a new execution can take from earlier ones: their results, by key, and their order."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from attrs import frozen

from conjure.effects.programs.history import Execution, History, Served
from conjure.kernel.events import ExecutionStepped
from conjure.kernel.ids import USER, owner_of

TIMER = "timer"  # the op of a note that a function's own timer fired, before the rest of its step


@frozen
class PathStep:
    """One step of an earlier execution, by its keys."""

    answer: str | None
    asked: frozenset[str]
    withdrawn: frozenset[str]
    after_s: float  # since the step before it
    reads: dict[str, Any]
    firing: dict[str, Any] | None = None  # if the answer is a timer's: when it fired, and after what delay


class Earlier:
    def __init__(
        self, history: History, executions: Sequence[Execution], shared: Mapping[str, Served] = {}
    ) -> None:
        self.served: dict[str, Served] = {}  # by key, the latest
        self.ceilings: dict[str, list[str]] = defaultdict(list)
        self.times: dict[str, int] = {}  # what the clock said
        self.last_served, self._shared = history.last_served, shared
        self.path: list[PathStep] = []
        self.standing_failures: set[str] = set()  # of agents, which are given again and not tried again
        self.failed_by: set[str] = set()  # the steps and tool calls whose errors ended a run
        self.last_failures: set[str] = set()  # those after which a run that failed did nothing more
        self.began: dict[str, int] = {}  # when each sleep first did
        self._slept: set[str | None] = set()
        self.settled_before = 0  # the event that last ended one of these executions
        self.has_failed = bool(executions and executions[-1].ended and executions[-1].ended.code)
        for execution in executions:
            self.served |= {one.request.key or "": one for one in execution.served.values()}
            self._note_sleeps(execution)
            for ceiling in execution.ceilings:
                self.ceilings[ceiling.key].append(ceiling.agent)
            self.settled_before = execution.ended.seq if execution.ended else self.settled_before

    def _note_sleeps(self, execution: Execution) -> None:
        """One that was given up, as a timeout that never came, begins anew if it is ever needed."""
        for served in execution.served.values():
            if served.request.op == "sleep":
                self.began.setdefault(served.request.key or "", served.event.ts)
        steps, requests = [event.step for event in execution.steps] if self.began else [], execution.requests
        self._slept |= {requests[step.answer].key for step in steps if step.answer is not None}
        for number in requests if execution.ended else (one for step in steps for one in step.withdrawn):
            if requests[number].key not in self._slept:
                self.began.pop(requests[number].key or "", None)

    def find(self, key: str) -> Served | None:
        return self.served.get(key) or self._shared.get(key)


def for_script(history: History, program: str, slot: str | None) -> Earlier:
    """The user's script builds on the whole session. An agent that runs one again after a success wants new
    answers, so its script builds only on the failures since then."""
    scripts = [e for e in history.executions if e.started.kind == "script"]
    chain: list[Execution] = []
    ends = {execution.program: execution.ended for execution in scripts}
    for execution in scripts:
        end = ends[execution.program]
        if owner_of(execution.program) != owner_of(program) or not (end or execution.program == program):
            continue
        if end and not end.code and slot != USER:
            chain = [earlier for earlier in chain if earlier.program == program]
        else:
            chain.append(execution)
    earlier = Earlier(history, chain)
    # A script that was cut off is led along its old path as far as that goes. Otherwise a loop that
    # watches the budget would see all its spend at once, and stop before it had its results back.
    same = (e for e in chain if e.program == program and e.args == history.args[program])
    earlier.path = max(map(_path_of, same), key=len, default=[])
    for execution in chain:
        earlier.failed_by -= {one.request.key for one in execution.served.values()}
        last = execution.steps[-1].step if execution.steps else None
        if last and last.error and last.failure is not None and last.answer is not None:
            earlier.failed_by.add(execution.requests[last.answer].key or "")
    return earlier


def for_function(history: History, run: str) -> Earlier:
    """Steps, questions and times belong to the run with these arguments. Agents' replies are shared."""
    earlier = Earlier(history, executions := history.runs.get(run, ()), history.replies)
    for execution in executions:
        path = _path_of(execution)
        answered, asked = {step.answer for step in path}, {key for step in path for key in step.asked}
        # One that was cut off while it was being led along the path leaves the rest of that.
        rest = [s for s in earlier.path if (s.answer not in answered if s.answer else not s.asked <= asked)]
        if not asked <= {key for step in earlier.path for key in step.asked}:  # they timed other work
            rest = [step for step in rest if not step.firing]
        earlier.path = path if execution.ended else path + rest
        requests = (request for event in execution.steps for request in event.step.requests)
        earlier.times |= {one.key or "": one.data["at"] for one in requests if one.op == "now"}
        _note_failures(earlier, execution)
    return earlier


def _note_failures(earlier: Earlier, execution: Execution) -> None:
    """The function has acted on its failures, so it must meet them again, unless it failed by them."""
    again = {one.request.key for one in execution.served.values()}
    for keys in (earlier.standing_failures, earlier.failed_by, earlier.last_failures):
        keys -= again
    given = [
        (execution.requests[e.step.answer], e.step) for e in execution.steps if e.step.answer is not None
    ]
    earlier.standing_failures |= {request.key or "" for request, step in given if step.failure is not None}
    if error := execution.steps and execution.steps[-1].step.error:
        last = takewhile(lambda pair: pair[1].failure is not None or pair[0].op == "sleep", reversed(given))
        named = (
            request for request, step in given if step.failure and step.failure[:200] in error["problem"]
        )
        keys = {request.key or "" for request in (*named, *(request for request, _ in last))}
        earlier.failed_by.update(error["steps"])
        earlier.last_failures |= keys
        earlier.standing_failures -= keys


def _path_of(execution: Execution) -> list[PathStep]:
    def steps(event: ExecutionStepped, since: int) -> Iterator[PathStep]:
        step, requests = event.step, execution.requests
        fired = [one for one in step.requests if one.op == TIMER]
        is_by_timer = bool(fired) and step.answer is None
        if is_by_timer and step.error:  # the run failed by it, so the work gets its time again
            fired.pop()
        yield from (PathStep(one.key, frozenset(), frozenset(), 0, {}, one.data) for one in fired)
        yield PathStep(
            None if step.answer is None else requests[step.answer].key,
            frozenset(one.key for one in step.requests if one.key and one.op != TIMER),
            frozenset(requests[one].key or "" for one in step.withdrawn),
            0 if is_by_timer else (event.ts - since) / 1e6,
            step.reads,
        )

    times = [execution.began.ts, *(event.ts for event in execution.steps)]
    return [step for found in map(steps, execution.steps, times) for step in found]
