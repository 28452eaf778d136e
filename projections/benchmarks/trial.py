"""How one session of a benchmark ended, and what in it was none of its arm's doing."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from conjure.kernel.events import CallFailed, Event, Noted, Resumed, Sent
from conjure.kernel.ids import USER
from conjure.kernel.rules.session import STOPPED

ENDED = "trial_ended"  # a note with what its report takes in place of the summary's. Nothing after it counts


def ending_of(events: Iterable[Event]) -> Noted | None:
    return next((e for e in events if isinstance(e, Noted) and (e.by, e.kind) == (USER, ENDED)), None)


def seconds_at_work(events: Iterable[Event]) -> float:
    """Without the time for which no process ran it."""
    gaps = (later.ts - earlier.ts for earlier, later in pairwise(events) if not isinstance(later, Resumed))
    return sum(gaps) / 1e6


def lost_to_stops(events: Iterable[Event]) -> int:
    """The nano-dollars of the calls that a stop cut off, and that were made again."""
    return sum(e.charge for e in events if isinstance(e, CallFailed) and e.fault.message == STOPPED)


def was_broken_by_a_stop(events: Sequence[Event]) -> bool:
    """A step or an outside engine's turn that was cut off is not run again, so its agent fails."""
    return any(isinstance(event, Resumed) for event in events) and any(_failures(events, "interrupted"))


def provider_fault(events: Sequence[Event]) -> str | None:
    """One by which an agent failed. A prompt that is too long is the arm's own fault."""
    last = {event.agent: event.fault.kind for event in events if isinstance(event, CallFailed)}
    faults = (
        mail for mail in _failures(events, "provider") if last.get(mail.from_, "overflow") != "overflow"
    )
    return next((mail.body["error"] for mail in faults), None)


def _failures(events: Iterable[Event], code: str) -> Iterator[Sent]:
    return (e for e in events if isinstance(e, Sent) and e.kind == "failure" and e.body["code"] == code)
