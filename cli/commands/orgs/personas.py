"""`conjure personas`."""

from pathlib import Path
from typing import Annotated

import attrs
import typer

from conjure.cli.common import options as o
from conjure.cli.common.output import note, say, say_json, say_table
from conjure.interpreters.config import personas as library
from conjure.interpreters.config.spelling import spelt, suggest
from conjure.projections.text import count, one_line
from conjure.support.errors import ConfigError

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def personas(context: typer.Context, as_json: o.JsonFlag = False) -> None:
    if context.invoked_subcommand is None:
        list_all(as_json)


@app.command("list")
def list_all(as_json: o.JsonFlag = False) -> None:
    """List the personas."""
    found = [persona for _, persona in sorted(library.library(Path.cwd()).items())]
    if as_json:
        say_json([attrs.asdict(persona) for persona in found])
    else:
        say_table(("Name", "From", "Starts"), ((p.name, p.source, one_line(p.text, 70)) for p in found))
        note("Use one in an org as `persona: NAME`. Add yours with: conjure personas add FOLDER_OR_GIT_URL")


@app.command()
def show(name: Annotated[str, typer.Argument(metavar="NAME")]) -> None:
    """Print one persona."""
    known = library.library(Path.cwd())
    if (found := spelt(name, known)) is None:
        raise ConfigError(f"There is no persona {name!r}. {suggest(name, known)}")
    say(known[found].text)


@app.command()
def add(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A folder or a git URL.")],
    force: Annotated[bool, typer.Option("--force", help="Replace yours of the same names.")] = False,
) -> None:
    """Copy in each .md or .txt file as a persona."""
    names = library.add(source, force=force)
    say(f"Added {count(len(names), 'persona')} to {library.user_folder()}: {', '.join(names)}")
