"""The order in which an execution gets its answers: that of the last execution, and then that of the log."""

import heapq
import time
from collections import deque
from collections.abc import Iterable

from conjure.effects.programs.earlier import TIMER, PathStep
from conjure.interpreters.executors.programs.requests import Asked
from conjure.kernel.events import Outcome

Rank = tuple[int, int]  # when it came, and the number of its event
GRACE_S = 0.05


class Answers:
    """With `is_patient`, it waits for what the last execution did unprompted, as after I/O of its own."""

    def __init__(self, path: Iterable[PathStep], *, is_patient: bool) -> None:
        self.path, self._is_patient = deque(path), is_patient
        self._expected = {key for step in self.path for key in step.asked}
        self._asked: set[str] = set()
        self._withdrawn: set[str] = set()
        self._ready: dict[str, tuple[Asked, Outcome, str | None]] = {}
        self._order: list[tuple[Rank, str]] = []
        self._given: str | None = None
        self._since = time.monotonic()
        self.is_led = False  # the path chose the latest that was taken
        self._timers: set[str] = set()  # among those that are ready

    def __bool__(self) -> bool:
        """Timers do not count, or a fast one would keep all work from starting."""
        return len(self._ready) > len(self._timers)

    def offer(self, asked: Asked, outcome: Outcome, rank: Rank, agent: str | None = None) -> None:
        if asked.request.op == TIMER:
            self._timers.add(asked.key)
        self._ready[asked.key] = asked, outcome, agent
        heapq.heappush(self._order, (rank, asked.key))

    def outcome_of(self, key: str) -> Outcome:
        """Empty unless it has come, and has not been taken."""
        return self._ready[key][1] if key in self._ready else {}

    def follow(self, asked: list[str], withdrawn: list[str]) -> None:
        """Takes note of a step that the execution took."""
        for key in withdrawn:
            self._ready.pop(key, None)
        if not self._expected.issuperset(asked):
            self.path.clear()
        if self.path:
            self._asked.update(asked)
            self._withdrawn.update(withdrawn)
            if self._given and self.path[0].answer == self._given:
                self.path.popleft()
            self._given, self._since = None, time.monotonic()

    def patience_s(self) -> float:
        """How much longer to give the execution before its next answer."""
        while self.path and self._is_unprompted(step := self.path[0]):
            if step.asked <= self._asked and step.withdrawn <= self._withdrawn:
                self.path.popleft()
            elif (
                self._is_patient
                and (left := self._since + step.after_s * 1.5 + GRACE_S - time.monotonic()) > 0
            ):
                return left
            else:
                self.path.clear()
        return 0

    def _is_unprompted(self, step: PathStep) -> bool:
        """A timer that was not set this time, such as a library's, is passed over."""
        return step.answer is None or (step.firing is not None and step.answer not in self._timers)

    def _next(self) -> str:
        if self.path and self.path[0].answer not in self._ready:
            self.path.clear()
        while self._order and self._order[0][1] not in self._ready:
            heapq.heappop(self._order)
        return (self.path[0].answer if self.path else self._order[0][1] if self._order else None) or ""

    def take(self) -> tuple[Asked, Outcome, str | None] | None:
        if not (key := self._next()):
            return None
        self.is_led = bool(self.path)
        if key in self._timers:  # it may lead to no step, so `follow` may not hear of it
            self._timers.remove(key)
            if self.path:
                self.path.popleft()
                self._since = time.monotonic()
        else:
            self._given = key
        return self._ready.pop(key)
