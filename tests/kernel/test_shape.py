"""The kernel can be read in the order that it states, and knows no tool, engine or org by name."""

import ast
import re
from pathlib import Path

import pytest

from conjure import kernel
from conjure.effects.tools.catalog import DECLARED
from conjure.interpreters.config.engines import OUTSIDE_ENGINES
from conjure.kernel import rules

KERNEL = Path(kernel.__file__).parent


def imported(path, package):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and f"{node.module}.".startswith(f"{package}."):
            below = node.module.removeprefix(package).split(".")[1:]
            yield from below[:1] or [name.name for name in node.names]


@pytest.mark.parametrize("package", [kernel, rules], ids=["kernel", "rules"])
def test_each_module_uses_only_those_listed_before_it(package):
    folder = Path(package.__file__).parent
    headings = re.findall(r"(?m)^- (.*?):", package.__doc__)
    order = re.findall(r"`(\w+)`", " ".join(headings))
    assert sorted(order) == sorted(path.stem for path in folder.iterdir() if not path.name.startswith("_"))
    for place, name in enumerate(order):
        for path in (*folder.glob(f"{name}.py"), *folder.glob(f"{name}/*.py")):
            assert set(imported(path, package.__name__)) <= set(order[: place + 1]), path


def test_it_names_no_tool_engine_or_org():
    names = {*DECLARED, *OUTSIDE_ENGINES, "org", "workflow"}
    for path in KERNEL.rglob("*.py"):
        texts = {
            node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)
        }
        assert not texts & names, path
