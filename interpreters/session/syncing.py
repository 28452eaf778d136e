"""Syncs the log for coroutines, on a thread, so that the disk never stops an event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from conjure.support.errors import ConjureError


class Syncer:
    def __init__(
        self,
        flush: Callable[[], None],
        sync: Callable[[], None],
        begin_sync: Callable[[], Future[None] | None] = lambda: None,
        borrowed: ThreadPoolExecutor | None = None,
    ) -> None:
        self._flush, self._sync, self._begin_sync = flush, sync, begin_sync
        self._threads, self._is_own = borrowed or ThreadPoolExecutor(1, "conjure-sync"), borrowed is None
        self._waiting: list[asyncio.Future[None]] = []
        self._under_way = False

    def alone(self) -> asyncio.Future[None]:
        """For any loop."""
        return asyncio.wrap_future(self._begin_sync() or self._threads.submit(self._sync))

    def shared(self) -> asyncio.Future[None]:
        """For the session's loop. One trip to the disk serves all who asked before it began."""
        loop = asyncio.get_running_loop()
        self._waiting.append(synced := loop.create_future())
        if not self._under_way:
            self._under_way = True
            loop.call_soon(self._begin)
        return synced

    def close(self) -> None:
        if self._is_own:
            self._threads.shutdown()

    def _begin(self) -> None:
        served, self._waiting = [synced for synced in self._waiting if not synced.cancelled()], []
        self._under_way = bool(served)
        if served:
            with suppress(ConjureError):  # the sync meets the same error, and passes it on
                self._flush()  # here, since on its thread it would contend with this one
            self.alone().add_done_callback(partial(self._end, served))

    def _end(self, served: list[asyncio.Future[None]], trip: asyncio.Future[None]) -> None:
        error = trip.exception()
        for synced in served:
            if synced.cancelled():
                continue
            if error:
                synced.set_exception(error)
            else:
                synced.set_result(None)
        self._begin()
