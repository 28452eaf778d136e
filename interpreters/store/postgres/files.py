"""The files of a session's folder that the database holds too, so that another machine can go on with it."""

import os
import stat
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from conjure.interpreters.store.postgres.store import PostgresStore
from conjure.support.errors import JournalError

PIECE = 4 << 20
MOST_TRIES = 20
_KIND = "file"
_HELD = "(SELECT id FROM conjure_sessions WHERE id = %(id)s AND epoch = %(epoch)s)"

# A file is stored under "PATH SIZE MTIME", with its first piece last. So a version appears only when it is
# whole, and the one before goes only after that.
Versions = dict[str, str]  # by path
_busy = [threading.Lock() for _ in range(64)]


def lasting_files(folder: Path, places: tuple[str, ...]) -> Iterator[Path]:
    """Agents can write in some of these places, so no link is followed."""
    for place in places:
        for path in folder.glob(place):
            with suppress(FileNotFoundError):
                is_plain = stat.S_ISREG(path.lstat().st_mode) and path.resolve() == path
                if is_plain and path.relative_to(folder).as_posix().isprintable():
                    yield path


def _version(folder: Path, path: Path) -> str:
    found = path.lstat()
    return f"{path.relative_to(folder).as_posix()} {found.st_size} {found.st_mtime_ns}"


def send(store: PostgresStore, folder: Path, places: tuple[str, ...]) -> None:
    """Makes the database's files the same as the owner's. Packs may be joined meanwhile."""
    run, fence = store.database.run, {"id": store.lease.id, "epoch": store.lease.epoch}
    with _busy[hash(folder) % len(_busy)]:
        stored, here = set(store.part_names(_KIND)), None
        for _ in range(MOST_TRIES):
            with suppress(FileNotFoundError):
                before, here = here, {_version(folder, path): path for path in lasting_files(folder, places)}
                if here == before and here.keys() <= stored:  # one look alone can miss both old and new
                    break
                for version in sorted(here.keys() - stored, reverse=True):  # a pack before its index
                    _upload(store, here[version], fence | {"name": version})
                    stored.add(version)
        else:
            return  # they keep changing, so nothing is known to be spare
        if spare := list(stored - here.keys()):
            where = f"session = {_HELD} AND kind = '{_KIND}' AND name = ANY(%(names)s)"
            run(f"DELETE FROM conjure_parts WHERE {where}", fence | {"names": spare})


def _upload(store: PostgresStore, path: Path, values: dict[str, object]) -> None:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        for piece in reversed(range(os.fstat(file.fileno()).st_size // PIECE + 1)):
            store.database.run(
                f"INSERT INTO conjure_parts SELECT id, '{_KIND}', %(name)s, %(piece)s, %(data)b "
                f"FROM {_HELD} held ON CONFLICT DO NOTHING",
                values | {"piece": piece, "data": os.pread(file.fileno(), PIECE, piece * PIECE)},
            )


def fetch(store: PostgresStore, folder: Path, below: str = "") -> None:
    """Brings in those whose path begins so, unless they are here. Their owner may be replacing them."""
    with _busy[hash(folder) % len(_busy)]:
        for _ in range(MOST_TRIES):
            versions = sorted(store.part_names(_KIND), key=lambda name: int(name.rpartition(" ")[2]))
            latest = {name.rsplit(" ", 2)[0]: name for name in versions if name.startswith(below)}
            wanted = [path for path in sorted(latest, reverse=True) if _is_whole(path, latest)]
            if all(_download(store, folder, path, latest[path]) for path in wanted):
                return
    raise JournalError(f"The files of {store.name} are damaged, or do not stop changing.", code="damaged")


def _is_whole(path: str, stored: Versions) -> bool:
    """A pack is of no use without its index, which a kill may have kept from following it."""
    return not (path.startswith("trees/") and path.endswith(".pack")) or f"{path[:-4]}idx" in stored


def _download(store: PostgresStore, folder: Path, name: str, version: str) -> bool:
    path, (size, mtime_ns) = folder / name, map(int, version.rsplit(" ", 2)[1:])
    if path.resolve() != path or not path.is_relative_to(folder):
        return True  # it leads out of the folder
    if path.is_file() and _version(folder, path) == version:
        return True
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = folder / "arriving"
    with draft.open("wb") as file:
        for piece in range(size // PIECE + 1):
            for (data,) in store.database.run(
                "SELECT data FROM conjure_parts "
                f"WHERE (session, kind, name, piece) = (%(id)s, '{_KIND}', %(name)s, %(piece)s)",
                {"id": store.id, "name": version, "piece": piece},
            ):
                file.write(data)
        is_complete = file.tell() == size
    if is_complete:
        os.utime(draft, ns=(mtime_ns, mtime_ns))
        draft.replace(path)
    draft.unlink(missing_ok=True)
    return is_complete
