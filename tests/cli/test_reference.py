import re
from pathlib import Path

from conjure.interpreters.config import schema
from conjure.interpreters.config.load import load_config
from tests.cli.reference import DOCS

MANUAL = (DOCS / "configuration.md").read_text("utf-8")


def keys(section):
    for key, child in section.get("properties", {}).items():
        yield key
        yield from keys(child)
    for inner in (section.get("additionalProperties"), section.get("items")):
        yield from keys(inner) if isinstance(inner, dict) else ()


def test_the_manual_names_every_key():
    assert [key for key in keys(schema.published()) if f"`{key}`" not in MANUAL] == []


def test_the_manual_s_examples_load():
    examples = re.findall(r"(?s)```yaml\n(.*?)```", MANUAL)
    assert examples
    for example in examples:
        Path("conjure.yaml").write_text(example)
        config = load_config("conjure.yaml")
        assert config.root or config.org
