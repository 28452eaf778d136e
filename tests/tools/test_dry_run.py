"""A dry run touches nothing outside. The same stand-in in an ordinary run is the control."""

import sys

import pytest

from conjure import Runtime
from conjure.interpreters.models import offline
from tests.tools.sessions import WAIT


@pytest.mark.parametrize("dry_run", [True, False])
def test_only_an_ordinary_run_fires_a_tool_or_starts_a_server(dry_run, tmp_path, monkeypatch):
    # Left to itself, the stand-in asks for no outside tool.
    monkeypatch.setattr(offline, "_moves", lambda *_: [("Write", {"path": "written", "content": "x"})])
    monkeypatch.chdir(tmp_path)
    started = tmp_path / "started"
    config = {
        "llms": {"default": {"provider": "offline"}},
        "mcp_servers": {"kit": {"command": sys.executable, "args": ["-c", f"open({str(started)!r}, 'w')"]}},
        "root": {"role_prompt": "Write.", "tools": ["Write"], "toolkits": ["kit"], "sandbox_dir": "."},
    }
    with Runtime.from_config(config, dry_run=dry_run, auto_approve=True) as rt:
        answer = rt.ask("root", "Go.", timeout_s=WAIT)
    assert ("Write was not run" in answer) == dry_run
    assert (tmp_path / "written").exists() == started.exists() == (not dry_run)
