"""Ctrl-C while modules load."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from threading import current_thread, main_thread


@contextmanager
def interrupt_ends_process() -> Iterator[None]:
    """During imports, KeyboardInterrupt can be swallowed or crash an extension, and nothing is open yet."""
    handler = signal.getsignal(signal.SIGINT)
    usual = current_thread() is main_thread() and handler is signal.default_int_handler
    if usual:
        signal.signal(signal.SIGINT, lambda *_: os._exit(128 + signal.SIGINT))
    try:
        yield
    finally:
        if usual:
            signal.signal(signal.SIGINT, handler)
