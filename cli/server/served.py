"""What the HTTP side knows of the session that it serves."""

import threading
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from conjure.cli.server.address import Address

if TYPE_CHECKING:
    from conjure import Runtime


class Served(Protocol):
    name: str
    session_dir: Path
    runtime: "Runtime | None"  # a replay has none
    address: Address
    quitting: threading.Event

    def close(self) -> None: ...

    def replay_of(self, session_dir: Path) -> "Served":
        """Another server, which no file announces."""
