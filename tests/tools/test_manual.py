"""The examples of docs/tools.md, through the command line."""

import json
import re
import sys
from pathlib import Path

import pytest

from conjure.interpreters.config.load import load_config
from tests.cli.shell import conjure
from tests.tools.sessions import order, results

MANUAL = (Path(__file__).parents[2] / "docs" / "tools.md").read_text()
YAML, PYTHON = (re.findall(rf"```{language}\n(.*?)```", MANUAL, re.S) for language in ("yaml", "python"))


def write_config(sessions, text):
    llms = json.dumps({"default": sessions.server.llm()})
    (sessions.folder / "conjure.yaml").write_text(f"llms: {llms}\n{text}")


@pytest.mark.slow
def test_the_first_example_runs_waits_for_approval_and_verifies(sessions, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_config(sessions, YAML[0])
    (tmp_path / "shop_tools.py").write_text(PYTHON[0])
    task = order(
        ("shop__with_tax", {"price": 8}),
        ("Write", {"path": "notes", "content": "draft"}),
        ("Edit", {"path": "notes", "old_string": "draft", "new_string": "final"}),
        ("Edit", {"path": "notes", "old_string": "final", "new_string": "worse"}),
    )
    assert "+final" in conjure("run", "--task", task, code=4).stderr
    conjure("approve", "latest")
    assert (tmp_path / "work" / "notes").read_text() == "draft"
    conjure("resume", "latest", code=4)
    conjure("deny", "latest", "--reason", "It was fine.")
    price, _, _, refused = results(json.loads(conjure("resume", "latest", "--json").stdout)["result"])
    assert price == "10.0" and "It was fine." in refused
    assert (tmp_path / "work" / "notes").read_text() == "final"
    conjure("replay", "latest", "--verify")


def test_the_other_examples_load(sessions):
    write_config(sessions, "".join(YAML[1:]))
    config = load_config(sessions.folder / "conjure.yaml", {})
    assert config.toolbase.loadout == "paper"
