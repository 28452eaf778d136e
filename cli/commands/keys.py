"""`conjure config`: the user's saved keys. No command prints one."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from conjure.cli.common.options import JsonFlag
from conjure.cli.common.output import note, say, say_json, say_table, warn
from conjure.interpreters.config.presets import PRESETS
from conjure.interpreters.config.secrets import read_env_file, save_variable, user_env_file
from conjure.support.errors import ConfigError

MAX_VALUE_CHARS = 16_384

app = typer.Typer()
Name = Annotated[
    str, typer.Argument(metavar="NAME", help="A variable, such as ANTHROPIC_API_KEY, or a provider.")
]


@app.command("set")
def set_variable(
    name: Name,
    value: Annotated[
        str | None,
        typer.Argument(metavar="VALUE", help="Leave it out to keep it from your shell's history."),
    ] = None,
) -> None:
    """Save a variable in ~/.config/conjure/.env. Without VALUE, it is asked for or read from stdin."""
    if value is None and "=" in name:
        name, _, value = name.partition("=")
    name = _variable(name)
    if value is None:
        value = (
            typer.prompt(name, hide_input=True, err=True)
            if sys.stdin.isatty()
            else sys.stdin.read(MAX_VALUE_CHARS + 1)
        )
    value = value.strip()
    if not value:
        raise ConfigError(f"No value was given, so {name} was not saved. Type it when asked, or pipe it in.")
    if len(value) > MAX_VALUE_CHARS or not value.isprintable():
        raise ConfigError(
            f"The value of {name} must be one line of text, of at most {MAX_VALUE_CHARS:,} characters."
        )
    save_variable(name, value)
    say(f"Saved {name} in {user_env_file()}.")
    for source, values in _sources().items():
        if values.get(name):
            if values[name] != value:
                warn(f"{name} is also set in {source}, which takes precedence.")
            break


@app.command("unset")
def unset_variable(name: Name) -> None:
    """Remove a saved variable."""
    name = _variable(name)
    if name not in read_env_file(user_env_file()):
        raise ConfigError(f"{name} is not saved in {user_env_file()}. See what is with: conjure config list")
    save_variable(name, None)
    say(f"Removed {name} from {user_env_file()}.")


@app.command("list")
def list_variables(as_json: JsonFlag = False) -> None:
    """Show which variables are set and where each comes from, without their values."""
    sources = _sources()
    names = {preset.key_env for preset in PRESETS.values() if preset.key_env}
    names |= {name for values in list(sources.values())[1:] for name in values}
    found = {
        name: [source for source, values in sources.items() if values.get(name)] for name in sorted(names)
    }
    rows = [(name, places[0]) for name, places in found.items() if places]
    if as_json:
        say_json([{"name": name, "source": source} for name, source in rows])
    elif rows:
        say_table(("Variable", "From"), rows)
    else:
        note("No keys are set. Save one with: conjure config set ANTHROPIC_API_KEY")


def _sources() -> dict[str, dict[str, str]]:
    saved = user_env_file()
    return {
        "the environment": dict(os.environ),
        "./.env": read_env_file(Path(".env")),
        str(saved): read_env_file(saved),
    }


def _variable(name: str) -> str:
    if (preset := PRESETS.get(name.lower())) and preset.key_env:
        return preset.key_env
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,99}", name):
        # The name is not repeated: it may be the key itself.
        raise ConfigError("Give a variable's name first, as in: conjure config set ANTHROPIC_API_KEY")
    return name
