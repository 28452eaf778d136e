"""A result that another thread will give."""

from concurrent.futures import Future
from typing import Any


def promise() -> Future[Any]:
    """Many may wait for one, so none of them can cancel it."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future
