"""`conjure memory`."""

from pathlib import Path
from typing import Annotated

import typer

from conjure.cli.common import options as o
from conjure.cli.common.output import note, say, say_json, say_table
from conjure.cli.common.sessions import records_in
from conjure.interpreters.config.spelling import spelt, suggest
from conjure.interpreters.store.org_records import Records, Row
from conjure.projections.text import count, iso_time
from conjure.support.errors import ConfigError

app = typer.Typer(rich_markup_mode=None)
OrgOption = Annotated[str | None, typer.Option("--org", metavar="NAME", help="Only this org's notes.")]
RoleOption = Annotated[str | None, typer.Option("--role", metavar="ROLE", help="Only this role's notes.")]


@app.callback(invoke_without_command=True)
def memory(
    context: typer.Context,
    org: OrgOption = None,
    role: RoleOption = None,
    store: o.StoreOption = None,
    as_json: o.JsonFlag = False,
) -> None:
    if context.invoked_subcommand is None:
        show(org, role, store, as_json)
    elif org or role or context.get_parameter_source("store").name == "COMMANDLINE":  # type: ignore[union-attr]
        raise ConfigError(f"Put the options after `{context.invoked_subcommand}`.")


@app.command("list")
def show(
    org: OrgOption = None, role: RoleOption = None, store: o.StoreOption = None, as_json: o.JsonFlag = False
) -> None:
    """List the notes."""
    notes = [row | {"ts": iso_time(row["ts"])} for row in _chosen(store, org, role)]
    if as_json:
        say_json(notes)
    elif notes:
        rows = ((n["id"], n["org"], n["role"], n["ts"][:10], n["note"]) for n in notes)
        say_table(("Id", "Org", "Role", "Date", "Note"), rows)
    else:
        note("There are no notes. A role with `memory: persistent` keeps them by calling Remember.")


@app.command()
def forget(
    ids: Annotated[list[int] | None, typer.Argument(metavar="ID", help="As the list shows them.")] = None,
    org: OrgOption = None,
    role: RoleOption = None,
    everything: Annotated[bool, typer.Option("--all", help="Every note in the store.")] = False,
    store: o.StoreOption = None,
) -> None:
    """Remove notes. The logs of past runs keep what they recalled."""
    if not (ids or org or role or everything):
        raise ConfigError("Say what to forget: ids from `conjure memory`, --role, --org or --all.")
    notes = _chosen(store, org, role)
    if role and not (org or ids or everything) and len(orgs := {row["org"] for row in notes}) > 1:
        raise ConfigError(f"Several orgs have a {role}: {', '.join(sorted(orgs))}. Add --org.")
    known = [row["id"] for row in notes]
    if unknown := [key for key in ids or () if key not in known]:
        raise ConfigError(f"There is no note {unknown[0]}, so nothing was forgotten. See: conjure memory")
    if doomed := sorted(set(ids or known)):
        Records(records_in(store)).forget(doomed)
    say(f"Forgot {count(len(doomed), 'note')}.")


def _chosen(store: Path | None, org: str | None, role: str | None) -> list[Row]:
    notes = Records(records_in(store)).notes()
    for key, written in (("org", org), ("role", role)):
        names = sorted({row[key] for row in notes})
        if written and notes:
            if (name := spelt(written, names)) is None:
                raise ConfigError(f"No {key} called {written!r} has notes. {suggest(written, names)}")
            notes = [row for row in notes if row[key] == name]
    return notes
