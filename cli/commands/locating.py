"""Which session the flags mean, and how to name it in the command that we suggest next."""

import shlex
from pathlib import Path

from attrs import evolve

from conjure.cli.common.launch import Flags
from conjure.cli.common.sessions import as_argument, find_config, store_dir, store_flag
from conjure.cli.server import daemon
from conjure.cli.server.client import Client
from conjure.interpreters.store.locations import is_being_written, list_sessions
from conjure.support.errors import ConfigError


def at_home(path: Path | None, flags: Flags) -> Flags:
    """With the store filled in, since a config that is named may keep its sessions elsewhere."""
    if flags.store is None and path is not None and path.exists():
        return evolve(flags, store=find_config(path).store_dir)
    return evolve(flags, store=store_dir(flags.store))


def folder_of(flags: Flags) -> Path | None:
    return next((path for path in list_sessions(store_dir(flags.store)) if path.name == flags.session), None)


def running(flags: Flags) -> Client | None:
    """The session that --session names, if some process is serving it."""
    client = daemon.find(folder) if (folder := folder_of(flags)) else None
    if client:
        refuse_settings(flags, f"{client.name} is already running")
    return client


def goes_on(client: Client) -> bool:
    """A session that is stopping closes its log a moment before it gives up its address."""
    return client.alive() and is_being_written(client.session_dir)


def settings(flags: Flags) -> list[str]:
    """The flags that shape a session, as they are typed."""
    values = {"--budget": flags.budget, "--model": flags.model, "--deliberation": flags.deliberation}
    switches = {"--dry-run": flags.dry_run, "--auto-approve": flags.auto_approve}
    given = [f"{flag}={value}" for flag, value in values.items() if value is not None]
    return given + [flag for flag, on in switches.items() if on]


def refuse_settings(flags: Flags, why: str) -> None:
    for flag in settings(flags)[:1]:
        raise ConfigError(f"{why}, so {flag.partition('=')[0]} would change nothing. Leave it out.")


def command_for(words: str, client: Client) -> str:
    name = shlex.quote(client.name)
    elsewhere = as_argument(client.session_dir) != name
    store = f" {store_flag(client.session_dir.parents[1])}" if elsewhere else ""
    return f"conjure {words} {name}{store}"


def stopped_note(client: Client, words: str) -> str:
    return f"Stopped {client.name}. Continue it with: {command_for(words, client)}"
