import runpy
import sys
from pathlib import Path

import pytest

from conjure.testing.server import ModelServer
from tests.cli.shell import conjure, write_config

EXAMPLE = Path(__file__).parents[2] / "examples/evals.py"


@pytest.mark.slow
def test_pydantic_evals_scores_a_tree(monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "conjure.yaml"])
    with ModelServer(lambda request: "Paris" if "France" in request.last_user else "Sydney") as server:
        write_config(llms={"default": server.llm()})
        cases = runpy.run_path(str(EXAMPLE), run_name="__main__")["report"].cases
    verdicts = {case.name: case.assertions["Contains"].value for case in cases}
    assert verdicts == {"France": True, "Australia": False} and len(server.requests) == 4
    assert sum(case.metrics["cost_usd"] for case in cases) == pytest.approx(server.cost)
    conjure("replay", cases[0].attributes["session"], "--verify")
