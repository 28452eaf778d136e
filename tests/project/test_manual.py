import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

from conjure.cli.commands.main import COMMANDS
from tests.cli.shell import write_config
from tests.config.place import place  # noqa: F401
from tests.project.generated import DOCS, SNAPSHOT, pages, public_api

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])
# The other pages' examples need servers, and are run beside those features' tests.
RUNNABLE = (
    "README.md",
    "docs/library.md",
    "docs/durable.md",
    "docs/inputs.md",
    "docs/services.md",
    "docs/testing.md",
    "docs/embedding.md",
)
EXAMPLES = {
    f"{page}-{number}": code
    for page in RUNNABLE
    for number, code in enumerate(re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text()))
}


def test_the_references_are_current():
    assert [name for name, text in pages().items() if (DOCS / name).read_text() != text] == [], (
        "run `make docs`"
    )


@pytest.mark.slow
def test_nothing_public_was_removed_and_all_that_is_public_is_listed():
    released, now = set(SNAPSHOT.read_text().splitlines()), public_api()
    assert sorted(released - now) == [], "programs may rely on these"
    assert sorted(now - released) == [], "if these are meant to be public, run `make docs`"


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, place, monkeypatch, capsys):  # noqa: F811
    write_config(llms={"default": {"provider": "offline"}})
    monkeypatch.setitem(sys.modules, "example", module := ModuleType("example"))
    exec(compile(EXAMPLES[name], name, "exec"), vars(module))
    assert "assert" in EXAMPLES[name] or capsys.readouterr().out.strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_commands_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)(?:#([^)]*))?\)", re.sub(r"`[^`\n]*`", "", text)
    ):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]
    assert set(re.findall(r"`conjure ([a-z]+)", text)) <= set(COMMANDS)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in DOCS.rglob("*.md") if str(page.relative_to(ROOT)) not in readme] == []
