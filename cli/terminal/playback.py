"""Where `watch` stands in a log: at its growing end, or at a moment of a replay."""

from pathlib import Path

from conjure.cli.common.reading import Log
from conjure.cli.terminal.view_model import ViewModel
from conjure.interpreters.store.locations import is_live
from conjure.projections.history import History

SHORTEST_S, LONGEST_S = 5, 60  # of a replay whose speed was not given
SLOWEST, FASTEST = 0.001, 10_000


class Playback:
    """It reads the journal, so it needs nothing from the process that writes it."""

    def __init__(self, folder: Path, *, replay: bool, speed: float | None = None) -> None:
        self.replay, self.paused = replay, False
        self._log, self._history = Log(folder), History()
        self.session = ViewModel(folder.name)
        if replay:
            with self._log.naming_damage():
                self._history.extend(self._log.events())
        self.length = self._history.time_at(len(self._history), skip_idle=True)  # microseconds
        self.clock = 0
        seconds = self.length / 1e6
        self.speed = speed or max(SLOWEST, seconds / min(max(seconds, SHORTEST_S), LONGEST_S))
        self.advance(0)

    @property
    def over(self) -> bool:
        return (self.clock >= self.length and not self.paused) if self.replay else not self._log.live

    def advance(self, seconds: float) -> None:
        if self.replay:
            self.seek(0 if self.paused else round(seconds * self.speed * 1e6))
            return
        self._log.live = is_live(self._log.folder)  # first, or the last lines could be missed
        self.session.live = self._log.live
        with self._log.naming_damage():
            for event in self._log.events():
                self.session.add(event)

    def seek(self, microseconds: int) -> None:
        self.clock = max(0, min(self.length, self.clock + microseconds))
        position = self._history.position_at(self.clock, skip_idle=True)
        if position < self.session.seq:
            self.session = ViewModel(self.session.name)
        for event in self._history.events[self.session.seq : position]:
            self.session.add(event)
        self.session.live = self._log.live or position < len(self._history)

    def hasten(self, factor: float) -> None:
        self.speed = max(SLOWEST, min(FASTEST, self.speed * factor))
