"""Does what a page says, in order. A block that begins with `# NAME` is a file, and a `console` block is run.

Each line that the page shows must be printed, in that order. `...` stands for any text, and times and amounts
of money may differ.
"""

import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

from conjure.cli.commands.main import app

_BLOCK = re.compile(r"(?ms)^```(\w+)\n(.*?)^```$")
_VARYING = re.compile(r"\$\d+\.\d+|\d\d:\d\d:\d\d(\.\d+)?|\d{4}-\d\d-\d\d( \d\d:\d\d)?|\b\d+\.\d s\b")


def follow(page, llm, monkeypatch, capfd):
    """Returns how many commands it ran."""
    write("conjure.yaml", "", llm)
    commands = 0
    for language, body in _BLOCK.findall(page.read_text()):
        if named := re.match(r"# ([\w.]+\.(?:py|yaml))\n", body):
            write(named[1], body, llm)
        for step in re.split(r"(?m)^\$ ", body)[1:] if language == "console" else ():
            command, *shown = step.splitlines()
            printed = run(command, monkeypatch, capfd)
            assert shows(shown, printed), f"$ {command}\n{printed}"
            commands += 1
    return commands


def write(name, text, llm):
    """The pages name no model, so that a reader's key decides."""
    Path(name).write_text(text + f"llms: {{default: {json.dumps(llm)}}}\n" * name.endswith(".yaml"))


def run(command, monkeypatch, capfd):
    program, *args = shlex.split(command)
    if program == "conjure":
        result = CliRunner().invoke(app, args, catch_exceptions=False)
        assert result.exit_code == (3 if "Paused" in result.output else 0), result.output
        return result.output
    if program == "python":
        monkeypatch.setattr(sys, "argv", args)
        runpy.run_path(args[0], run_name="__main__")
    else:
        subprocess.run(command, shell=True, check=True)
    return capfd.readouterr().out.lstrip("\ufeff")


def shows(shown, printed):
    remaining = iter(map(_steady, printed.splitlines()))
    patterns = (".*".join(map(re.escape, _steady(line).split("..."))) for line in shown if line.strip(". "))
    return all(any(re.fullmatch(pattern, line) for line in remaining) for pattern in patterns)


def _steady(line):
    return " ".join(_VARYING.sub("#", line).split())
