"""Where `watch` stands in a log: at its growing end, or at a moment of a replay."""

from pathlib import Path

from conjure.cli.common.reading import Log
from conjure.cli.terminal.dashboard import Dashboard
from conjure.interpreters.store.disk import is_being_written
from conjure.kernel.state import State
from conjure.projections.history import History

SHORTEST_S, LONGEST_S = 5, 60  # of a replay whose speed was not given
SLOWEST, FASTEST = 0.001, 10_000


class Playback:
    """It reads the journal, so it needs nothing from the process that writes it."""

    def __init__(self, folder: Path, *, replay: bool, speed: float | None = None) -> None:
        self.replay, self.paused = replay, False
        self._log, self._history = Log(folder), History()
        self._read()
        self.dashboard = Dashboard(folder.name)
        self.length = self._history.time_at(len(self._history), skip_idle=True)  # microseconds
        self.clock = 0
        seconds = self.length / 1e6
        self.speed = speed or max(SLOWEST, seconds / min(max(seconds, SHORTEST_S), LONGEST_S))
        self.advance(0)

    @property
    def state(self) -> State:
        return self._history.state_at(self.dashboard.seen)

    @property
    def live(self) -> bool:
        """Whether the session was still going at this point."""
        return self._log.live or self.dashboard.seen < len(self._history)

    @property
    def over(self) -> bool:
        return (self.clock >= self.length and not self.paused) if self.replay else not self._log.live

    def advance(self, seconds: float) -> None:
        if self.replay:
            self.seek(0 if self.paused else round(seconds * self.speed * 1e6))
        else:
            self._log.live = is_being_written(self._log.folder)  # first, or the last lines could be missed
            self._read()
            self._show(len(self._history))

    def seek(self, microseconds: int) -> None:
        self.clock = max(0, min(self.length, self.clock + microseconds))
        self._show(self._history.position_at(self.clock, skip_idle=True))

    def hasten(self, factor: float) -> None:
        self.speed = max(SLOWEST, min(FASTEST, self.speed * factor))

    def _read(self) -> None:
        with self._log.naming_damage():
            self._history.extend(self._log.events())

    def _show(self, position: int) -> None:
        if position < self.dashboard.seen:
            self.dashboard = Dashboard(self.dashboard.name)
        for event in self._history.events[self.dashboard.seen : position]:
            self.dashboard.add(event)
