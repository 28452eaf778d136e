"""`conjure copy` and `conjure delete`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from conjure.cli.common import options as o
from conjure.cli.common.output import note, say
from conjure.cli.common.sessions import as_argument, resolve_session, store_dir
from conjure.interpreters.config.spelling import suggest
from conjure.interpreters.records import transfer
from conjure.interpreters.store import folders, locations
from conjure.projections.text import some
from conjure.support.errors import ConfigError


def copy(
    session: o.SessionArg,
    to: Annotated[
        Path,
        typer.Option("--to", metavar="STORE", parser=o.store_root, help="A folder or a postgresql:// URL."),
    ],
    name: Annotated[str | None, typer.Option("--session", metavar="NAME", help="A new name.")] = None,
    store: o.StoreOption = None,
) -> None:
    """The log is the same, and the source is untouched. It must not be running."""
    source = resolve_session(session, store)
    target = folders.free_folder(to, name or source.name)
    left_out = transfer.copy_session(source, target)
    say(f"Copied {source.name} to {locations.shown(target.parents[1])}.")
    if left_out:
        listed = some(left_out, 20)
        note(f"A database holds only the files that are recorded, which leaves out: {listed}", "yellow")
    note(f"See it with: conjure tree {as_argument(target)}")


def delete(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The session's whole name.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    store: o.StoreOption = None,
) -> None:
    """Its log, attachments and own workspace go for good. A folder of yours that it worked in stays."""
    root = store_dir(store)
    known = {folder.name: folder for folder in locations.list_sessions(root)}
    if name not in known:
        raise ConfigError(f"There is no session {name!r} in {locations.shown(root)}. {suggest(name, known)}")
    if not (yes or sys.stdin.isatty()):
        raise ConfigError(f"Nothing was deleted. To delete {name} for good, add --yes.")
    if not (yes or typer.confirm(f"Delete {name} for good?", err=True)):
        raise typer.Exit(1)
    transfer.delete_session(known[name])
    say(f"Deleted {name}.")
