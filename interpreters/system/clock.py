"""Clocks, in the unit that events and records use."""

import time
from collections.abc import Callable

_STEADY = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)  # it counts a laptop's sleep too


def now() -> int:
    """Microseconds since 1970."""
    return time.time_ns() // 1000


def seconds() -> float:
    """From no particular time. It goes on while the process or the machine is suspended."""
    return time.clock_gettime(_STEADY)


def steady_clock(not_before: int) -> Callable[[], int]:
    """Set by the wall clock once. A log's time never goes back, so a jump ahead would stop all deadlines."""
    # The best of three: a stall between the two readings would leave it behind the files' times for good.
    offset = max(max(now(), not_before) - time.clock_gettime_ns(_STEADY) // 1000 for _ in range(3))
    return lambda: offset + time.clock_gettime_ns(_STEADY) // 1000
