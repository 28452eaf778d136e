"""Where sessions are kept. Each is known by its folder, `ROOT/sessions/NAME`.

A database has a root too, on each machine that uses it, for what only a disk can hold: workspaces, and the
record of them that git reads. This module alone knows which roots stand for a database.
"""

import atexit
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from conjure.interpreters.store import files
from conjure.interpreters.store.postgres.url import DatabaseUrl, parse
from conjure.interpreters.store.protocol import Extent, Store
from conjure.interpreters.system.installation import missing_extra

if TYPE_CHECKING:
    from conjure.interpreters.store.postgres.database import Database
    from conjure.interpreters.store.postgres.store import PostgresStore

Where = str | os.PathLike[str]  # a folder, or a database's URL
_databases: dict[Path, "Database"] = {}
_kept_open: dict[DatabaseUrl, Path] = {}
_connecting = threading.Lock()


def root_of(store: Where) -> Path:
    """A database stays connected until this process ends."""
    if (url := parse(os.fspath(store))) is None:
        return Path(store).expanduser().resolve()
    with _connecting:
        if url not in _kept_open:
            _kept_open[url] = connect(url)
        return _kept_open[url]


def connect(url: DatabaseUrl, **options: float) -> Path:
    """A root of the caller's own, as another process would have."""
    try:
        from conjure.interpreters.store.postgres.database import Database
    except ImportError:
        raise missing_extra("postgres", "A store in PostgreSQL") from None
    database = Database(url, **options)
    _databases[database.root] = database
    return database.root


def disconnect(root: Path) -> None:
    for url in [url for url in list(_kept_open) if _kept_open[url] == root]:
        del _kept_open[url]
    if database := _databases.pop(root, None):
        database.close()


@atexit.register
def disconnect_all() -> None:
    for root in list(_databases):
        disconnect(root)


def database_at(root: Path) -> "Database | None":
    return _databases.get(root)


def shown(root: Path) -> str:
    """As a user would name the store, less any password."""
    return database.url.shown if (database := database_at(root)) else str(root)


def passwords() -> list[str]:
    return [password for database in list(_databases.values()) for password in database.url.passwords]


def in_database(folder: Path) -> "PostgresStore | None":
    if not _databases or folder.parent.name != "sessions" or not (database := database_at(folder.parents[1])):
        return None
    from conjure.interpreters.store.postgres.store import PostgresStore

    return PostgresStore(database, folder.name)


def store_at(folder: Path) -> Store:
    return in_database(folder) or files.FileStore(folder)


def is_being_written(folder: Path) -> bool:
    return store_at(folder).is_being_written()


def is_live(folder: Path) -> bool:
    """Whether it goes on with nobody resuming it."""
    return (store := store_at(folder)).is_being_written() or store.is_due()


def extents(root: Path) -> dict[Path, Extent]:
    """A store's sessions, the one last written first."""
    if database := database_at(root):
        found = {root / "sessions" / name: extent for name, extent in database.extents().items()}
    else:
        folders = (journal.parent for journal in (root / "sessions").glob(f"*/{files.JOURNAL}"))
        found = {folder: extent for folder in folders if (extent := files.FileStore(folder).extent())}
    return dict(sorted(found.items(), key=lambda pair: (pair[1].written, pair[0]), reverse=True))


def list_sessions(root: Path) -> list[Path]:
    return list(extents(root))


def due_sessions(root: Path, service: str, most: int) -> list[str]:
    """The names of those that a service should open now."""
    if database := database_at(root):
        return database.due(service, most)
    with suppress(FileNotFoundError):
        return files.due_sessions(root, service, most)
    return []
