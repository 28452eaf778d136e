"""An engine is one module and one line, and knowing of it costs no SDK."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import conjure
from conjure.interpreters.config.engines import OUTSIDE_ENGINES

GUIDE = Path(__file__).parents[2] / "CONTRIBUTING.md"
ASK = """
from conjure import Runtime
with Runtime.from_config("conjure.yaml") as rt:
    print(rt.ask("root", "Is anyone there?", timeout_s=60))
"""
LIST_IMPORTS = """
import atexit, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
from conjure.cli.commands.main import main
main()
"""


def python(folder, *args, **env):
    return subprocess.run(
        [sys.executable, *args], cwd=folder, env=os.environ | env, capture_output=True, text=True, timeout=120
    )


@pytest.mark.slow
def test_a_new_engine_is_one_module_and_one_line(tmp_path):
    """The guide's example, in a copy of the package, so that nothing else is changed."""
    package = shutil.copytree(Path(conjure.__file__).parent, tmp_path / "copy" / "conjure")
    module = re.search(r"(?s)## Adding an engine.*?```python\n(.*?)```", GUIDE.read_text())[1]
    (package / "interpreters" / "engines" / "echo.py").write_text(module)
    names = package / "interpreters" / "config" / "engines.py"
    names.write_text(names.read_text().replace("OUTSIDE_ENGINES = (", 'OUTSIDE_ENGINES = ("echo", '))
    root = {"role_prompt": "x", "engine": "echo", "budget": 1}
    (tmp_path / "conjure.yaml").write_text(json.dumps({"engines": {"echo": {"timeout_s": 30}}, "root": root}))
    env = {"PYTHONPATH": str(package.parent)}

    asked = python(tmp_path, "-c", ASK, **env, ECHO_KEY="not-a-real-key")
    assert "Is anyone there?" in asked.stdout, asked.stderr
    assert "echo/claude-haiku-5-5" in python(tmp_path, "-m", "conjure.cli", "models", **env).stdout
    assert "needs a key in ECHO_KEY" in python(tmp_path, "-m", "conjure.cli", "check", **env).stderr


@pytest.mark.slow
def test_checking_and_listing_import_no_sdk(tmp_path):
    engines = {name: {"api_key_env": "MY_KEY"} for name in OUTSIDE_ENGINES}  # so no CLI is asked for a login
    config = {"engines": engines, "root": {"role_prompt": "x", "engine": "managed"}}
    (tmp_path / "conjure.yaml").write_text(json.dumps(config))
    for command in ("check", "models"):
        loaded = set(python(tmp_path, "-c", LIST_IMPORTS, command, MY_KEY="not-a-real-key").stderr.split())
        assert {f"conjure.interpreters.engines.{name}" for name in OUTSIDE_ENGINES} <= loaded
        assert not loaded & {"claude_agent_sdk", "anthropic", "openai", "mcp"}
