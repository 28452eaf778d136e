"""The private file that says where a session is served.

Its server holds a lock on it. The lock dies with the process, so a stale file is never believed, and a token
is never sent to whatever has since taken the port.
"""

import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from attrs import asdict, frozen

from conjure.interpreters.store.locations import database_at

HOST = "127.0.0.1"
FILE_NAME = "control.json"


@frozen
class Address:
    port: int
    token: str
    pid: int
    started: float

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}/?token={self.token}"


def addresses_in(store: Path) -> Path:
    """Each process has a root of its own for a database, and they must find each other's."""
    return store.parent / "served" if database_at(store) else store


def address_file(folder: Path) -> Path:
    return addresses_in(folder.parent.parent) / folder.parent.name / folder.name / FILE_NAME


@contextmanager
def published(folder: Path, address: Address) -> Iterator[None]:
    (path := address_file(folder)).parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(
        "w", dir=path.parent, prefix=".control", delete=False
    ) as file:  # mode 600
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            json.dump(asdict(address), file)
            file.flush()
            os.replace(file.name, path)
            yield
        finally:
            for name in (file.name, path):
                with suppress(OSError):
                    if os.path.samestat(os.stat(name), os.fstat(file.fileno())):  # not a successor's
                        os.unlink(name)


def read_address(folder: Path) -> Address | None:
    """None unless a living process serves the folder."""
    with suppress(OSError, ValueError, TypeError), open(address_file(folder), "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return Address(**json.load(file))
    return None
