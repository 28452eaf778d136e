"""The pages' own JavaScript and CSS are type-checked, linted and formatted."""

import subprocess
from pathlib import Path

import pytest

from tests.real import npm_bin

WEB = Path(__file__).resolve().parents[2] / "cli" / "assets"


@pytest.fixture
def place():
    """npm needs the real environment, which the other tests here go without."""


@pytest.mark.real
@pytest.mark.parametrize(
    ("package", "version", "command"),
    [
        ("typescript", "7.1.2", ["tsc", "--checkJs", "--project", "."]),
        ("@biomejs/biome", "2.6.11", ["biome", "ci", "--error-on-warnings", "--colors=off", "."]),
    ],
    ids=["types", "lint"],
)
def test_the_pages_pass(package, version, command):
    program = npm_bin(package, version) / command[0]
    done = subprocess.run([program, *command[1:]], cwd=WEB, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_only_one_function_turns_strings_into_elements():
    sinks = ("innerHTML", "outerHTML", "insertAdjacentHTML", "document.write")
    found = [path.name for path in WEB.glob("static/*.js") for sink in sinks if sink in path.read_text()]
    assert found == ["dom.js"]
