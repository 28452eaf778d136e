"""One budget for many sessions. Each gets a share as its ceiling, which its kernel keeps."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from attrs import define

from conjure.kernel.models import dollars
from conjure.support.errors import Paused


@define
class Share:
    amount: int
    used: int = 0


class Purse:
    """In nano-dollars."""

    def __init__(self, budget: int, spent: int, sharers: int) -> None:
        self._budget, self._free, self._sharers = budget, budget - spent, sharers
        self._holders, self._changed = 0, threading.Condition()

    @contextmanager
    def share(self, least: int, *, is_exact: bool = False) -> Iterator[Share]:
        """Waits while others may yet hand enough back."""
        with self._changed:
            self._changed.wait_for(lambda: self._free >= least or not self._holders)
            if self._free < least:
                spent, budget = dollars(self._budget - self._free), dollars(self._budget)
                raise Paused(
                    f"{spent} of {budget} is spent, and the next step could cost {dollars(least)}. "
                    "Run it again with a higher --budget."
                )
            fair = self._free // max(self._sharers - self._holders, 1)
            share = Share(least if is_exact else max(least, fair))
            self._free, self._holders = self._free - share.amount, self._holders + 1
        try:
            yield share
        finally:
            with self._changed:
                self._free, self._holders = self._free + share.amount - share.used, self._holders - 1
                self._changed.notify_all()
