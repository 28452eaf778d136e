"""Finding the config, the store and the session that a command line means."""

import os
import shlex
from contextlib import suppress
from pathlib import Path

from conjure.cli.common.output import note
from conjure.interpreters.config.load import DEFAULT_NAMES, default_path, load_config
from conjure.interpreters.config.model import Config
from conjure.interpreters.config.spelling import suggest
from conjure.interpreters.store.files import JOURNAL
from conjure.interpreters.store.folders import existing
from conjure.interpreters.store.locations import database_at, list_sessions, root_of, shown
from conjure.support.errors import ConfigError


def find_config(path: Path | None) -> Config:
    """The file given, else conjure.yaml here, else the defaults."""
    if path and path.suffix in (".py", ".js"):
        script = shlex.quote(str(path))
        raise ConfigError(f"{path} is a script, not a config. Use: conjure workflow run {script}")
    return load_config(path or default_path() or {})


def config_above() -> Path | None:
    """A config in a folder above this one. It is only pointed out, since a config can start programs."""
    files = (folder / name for folder in Path.cwd().parents for name in DEFAULT_NAMES)
    return next(filter(os.path.isfile, files), None)


def no_sessions(store: Path) -> str:
    above = (folder for folder in Path.cwd().parents if os.path.isdir(folder / ".conjure/store/sessions"))
    if store == Config().store_dir and (folder := next(above, None)):
        return f"There are no sessions in {store}. {folder} has some: run this from there."
    return f"There are no sessions in {shown(store)}. Start one with `conjure demo`, or give --store."


def store_dir(store: Path | None) -> Path:
    if store is not None:
        return store.expanduser().resolve()
    try:
        return find_config(None).store_dir
    except ConfigError:
        # A config that is being edited should not stand between a user and the records in the usual place.
        if Config().store_dir.is_dir():
            return Config().store_dir
        raise


def records_in(store: Path | None) -> Path:
    """The store that holds roles' notes, certificates and benchmarks."""
    if database_at(root := store_dir(store)):
        raise ConfigError("Notes, certificates and benchmarks are kept in a folder. Give one with --store.")
    return root


def resolve_session(name: str, store: Path | None = None) -> Path:
    """The folder that holds the journal of session `name`."""
    if "://" in name:
        raise ConfigError(
            "That is a URL, and not a session. Give a database with --store, and a session's name."
        )
    path = Path(os.path.expanduser(name))
    if os.sep in name and (folder := _session_at(path)):
        return folder
    root = store_dir(store)
    if database_at(root) and (folder := existing(root, name)):
        return folder  # without listing what may be millions
    folders = {folder.name: folder for folder in list_sessions(root)}
    if name == "latest" and folders:
        return next(iter(folders.values()))
    if folder := folders.get(name) or _session_at(path):
        return folder
    matches = [known for known in folders if name and known.startswith(name)]
    if len(matches) == 1:
        return folders[matches[0]]
    if matches:
        more = ", ..." if len(matches) > 5 else ""
        raise ConfigError(
            f"{name!r} starts several sessions: {', '.join(matches[:5])}{more}. Give more of the name."
        )
    if os.path.exists(path):
        raise ConfigError(f"{name} is not a session: it holds no {JOURNAL}, and is no .tar.gz.")
    if not folders:
        raise ConfigError(no_sessions(root))
    raise ConfigError(f"There is no session {name!r} in {shown(root)}. {suggest(name, folders)}")


def names_session(path: Path, store: Path | None) -> bool:
    """Whether what was given as a config is a session."""
    if path.exists():
        return path.name.endswith(".tar.gz") or (path / JOURNAL).is_file()
    return str(path) in ("latest", *(folder.name for folder in list_sessions(store_dir(store))))


def _session_at(path: Path) -> Path | None:
    """The session that a path on disk stands for, if any."""
    from conjure.interpreters.archive.opening import about_export, check_whole, is_archive, open_archive
    from conjure.projections.readme import omissions_notice

    if is_archive(path):
        folder = open_archive(path)
    elif os.path.isfile((path := path.parent if path.name == JOURNAL else path) / JOURNAL):
        check_whole(path, str(path))
        folder = path.resolve()
    else:
        return None
    if notice := omissions_notice(about_export(folder)):
        note(notice, "yellow")
    return folder


def as_argument(folder: Path) -> str:
    """The session as it should be typed in a command that is run from here."""
    store = os.environ.get("CONJURE_STORE")
    with suppress(ConfigError):
        if folder.parent == store_dir(root_of(store) if store else None) / "sessions":
            return shlex.quote(folder.name)
    if database_at(root := folder.parent.parent):
        return f"{shlex.quote(folder.name)} {store_flag(root)}"
    return shlex.quote(short_path(folder))


def store_flag(root: Path) -> str:
    return f"--store {shlex.quote(shown(root) if database_at(root) else short_path(root))}"


def short_path(path: Path) -> str:
    return f"./{path.relative_to(Path.cwd())}" if path.is_relative_to(Path.cwd()) else str(path)
