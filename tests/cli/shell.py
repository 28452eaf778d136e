"""Runs the command line in this process, as a pipe would see it."""

import json
from pathlib import Path

from typer.testing import CliRunner

from conjure.cli.commands.main import app


def conjure(*args, code=0, input=None):
    result = CliRunner().invoke(app, list(map(str, args)), input=input, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def report(*args, code=0):
    return json.loads(conjure(*args, "--json", code=code).stdout)


def write_config(path="conjure.yaml", **sections):
    Path(path).write_text(json.dumps(sections, indent=1))
