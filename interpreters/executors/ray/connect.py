"""Joins a Ray cluster, or starts one on this machine. A process has one, which its sessions share."""

import importlib.util
import logging
import os
import re
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import Any

from conjure.interpreters.config.model import Config
from conjure.interpreters.system.installation import missing_extra
from conjure.support.errors import ConfigError

KNOCK_S = 30.0
_lock = threading.Lock()
_joined: str | None = None  # stays None if the user's own program called ray.init


def connect(config: Config) -> None:
    global _joined
    address = config.runtime.ray_address or os.environ.get("RAY_ADDRESS") or "local"
    where = ("runtime", "ray_address" if config.runtime.ray_address else "executor")
    with _lock:
        if (ray := sys.modules.get("ray")) and ray.is_initialized():
            if _joined not in (None, address):
                raise config.error(
                    where, f"this process already uses Ray at {_joined}, and can use only one."
                )
            return
        try:
            _knock(address)
            _init(address)
        except ConfigError:
            raise
        except Exception as error:
            cause = (str(error).strip() or type(error).__name__).splitlines()[0][:300]
            if address == "local":
                raise config.error(where, f"Ray did not start: {cause}") from None
            remedy = "Start it with `ray start --head`, or name no address to run Ray on this machine."
            raise config.error(
                where, f"cannot join the Ray cluster at {address} ({cause}). {remedy}"
            ) from None
        _joined = address


def _init(address: str) -> None:
    if importlib.util.find_spec("ray") is None:
        raise missing_extra("ray", "runtime.executor: ray")
    if address == "local":  # Ray reads these as it is imported
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback only, on Linux too
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    options = {"include_dashboard": False} if address == "local" else {}
    on_terminate = signal.getsignal(signal.SIGTERM)
    # Ray has no option to keep its report of a lost worker off stdout, which is for results.
    ray._private.worker.print_to_stdstream = _log_notice
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
    finally:
        with suppress(ValueError, TypeError):  # off the main thread, Ray has not replaced it
            signal.signal(signal.SIGTERM, on_terminate)


def _log_notice(data: dict[str, Any], *args: object, **kwargs: object) -> None:
    logging.getLogger("conjure").info("Ray: %s", "\n".join(data["lines"]))


def _knock(address: str) -> None:
    """Ray itself would retry a wrong address for many minutes."""
    if found := re.fullmatch(r"(?:ray://)?\[?([^/]+?)\]?:(\d+)", address):
        socket.create_connection((found[1], int(found[2])), KNOCK_S).close()
    elif address not in ("local", "auto"):
        raise ValueError("it must be HOST:PORT or auto")
