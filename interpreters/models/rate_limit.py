"""One endpoint's turnstile: a concurrency limit, a shared cool-down, and each retry's backoff."""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

FIRST_BACKOFF_S = 0.5
MAX_BACKOFF_S = 30.0
UNSTATED_COOL_DOWN_S = 1.0
OVERLOADED_BACKOFF_S = (2.0, 6.0, 18.0, 54.0)  # most rate limits are by the minute
JITTER = 0.25


class Gate:
    def __init__(self, max_concurrency: int) -> None:
        self._permits = asyncio.Semaphore(max_concurrency)
        self._opens_at = 0.0
        self._cool_down_s = 0.0
        self._backs_off, self._overloaded = True, False

    def failed(self, wait_s: float | None = None, *, overloaded: bool = False) -> None:
        """A stated wait holds every caller back, and takes the place of our own guess at a backoff."""
        self._backs_off, self._overloaded = wait_s is None, overloaded
        if wait_s is None:
            wait_s = UNSTATED_COOL_DOWN_S if overloaded else 0.0
        opens_at = asyncio.get_running_loop().time() + wait_s
        if opens_at > self._opens_at:
            self._opens_at, self._cool_down_s = opens_at, wait_s

    @asynccontextmanager
    async def enter(self, attempt: int) -> AsyncIterator[None]:
        if attempt > 1 and self._backs_off:
            backoff = min(FIRST_BACKOFF_S * 2 ** min(attempt - 2, 16), MAX_BACKOFF_S)
            if self._overloaded:
                backoff = OVERLOADED_BACKOFF_S[min(attempt - 2, len(OVERLOADED_BACKOFF_S) - 1)]
            await asyncio.sleep(backoff * random.uniform(1 - JITTER, 1))
        async with self._permits:
            # Checked while holding the permit, or a caller that queued earlier would walk into the cool-down.
            while (left := self._opens_at - asyncio.get_running_loop().time()) > 0:
                await asyncio.sleep(left + random.uniform(0, JITTER * self._cool_down_s))
            yield
