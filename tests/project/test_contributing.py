"""CONTRIBUTING.md's examples, in a copy of the package, so that nothing else is changed."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import conjure
from conjure.testing.server import ModelServer, call

GUIDE = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text()
ASK = """
import json, sys
from conjure import Runtime
from conjure.testing import assert_replays
config = {"llms": {"default": json.loads(sys.argv[1])}, "root": {"role_prompt": "boss"}}
with Runtime.from_config(config, store_dir=sys.argv[2]) as rt:
    print(rt.ask("root", "Go.", timeout_s=60))
assert_replays(rt.session_dir)
"""


def example(heading):
    return re.search(rf"(?s)## {heading}\n.*?```python\n(.*?)```", GUIDE)[1]


@pytest.fixture
def effects(tmp_path):
    return shutil.copytree(conjure.__path__[0], tmp_path / "copy" / "conjure") / "effects"


def result_of(effects, use):
    def respond(request):
        if not request.system.endswith("boss"):
            return f"again({request.last_user.partition(chr(10))[2]})"
        return request.results[0].text if request.results else use

    with ModelServer(respond) as server:
        argv = [sys.executable, "-c", ASK, json.dumps(server.llm()), effects.parents[2] / "store"]
        return json.loads(
            subprocess.check_output(argv, env=os.environ | {"PYTHONPATH": str(effects.parents[1])})
        )


@pytest.mark.slow
def test_a_new_tool_is_one_declaration(effects):
    with open(effects / "tools/primitives.py", "a") as module:
        module.write("from conjure.kernel.events import Outcome\n" + example("Adding a built-in tool"))
    assert result_of(effects, call("CountChildren")) == {"ok": True, "count": 0}


@pytest.mark.slow
def test_a_new_combinator_is_one_module_and_one_line(effects):
    (effects / "programs/combinators/twice.py").write_text(example("Adding a combinator"))
    catalog = effects / "tools/catalog.py"
    catalog.write_text(catalog.read_text().replace("MODULES = (", 'MODULES = ("programs.combinators.twice",'))
    use = call("AgentTwice", spec={"role_prompt": "helper"}, body="x")
    assert result_of(effects, use) == {"ok": True, "result": "again(again(x))"}
