"""A folder in which to build something that must then appear whole, by one rename."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PREFIX = ".conjure-partial-"


@contextmanager
def staging(destination: Path, sessions: Path | None) -> Iterator[Path]:
    """It lies on the file system of the folder `destination`, and if possible where the user never looks.

    What a killed process left in the same place is removed first.
    """
    device = destination.stat().st_dev
    places = (
        place for place in (sessions, Path(tempfile.gettempdir())) if place and os.access(place, os.W_OK)
    )
    parent = next((place for place in places if place.stat().st_dev == device), destination)
    for leftover in parent.glob(f"{PREFIX}*/lock"):
        with suppress(OSError), leftover.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(leftover.parent)
    with (
        tempfile.TemporaryDirectory(prefix=PREFIX, dir=parent) as scratch,
        Path(scratch, "new").open("wb") as held,
    ):
        fcntl.flock(held, fcntl.LOCK_EX)
        os.rename(held.name, Path(scratch, "lock"))  # it is never seen unlocked
        yield Path(scratch)
