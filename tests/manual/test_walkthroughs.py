import os

import pytest

from conjure.testing.server import ModelServer
from tests.config.place import place  # noqa: F401
from tests.manual import models, walkthrough
from tests.project.generated import DOCS
from tests.real import program

PAGES = [DOCS / "tutorial.md", DOCS / "permissions.md", *sorted(DOCS.glob("guides/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_prints_what_it_shows(page, monkeypatch, capfd):
    monkeypatch.setenv("PATH", os.defpath)
    if page.stem == "code":
        program("bwrap")
    with ModelServer(getattr(models, page.stem, [])) as server:
        assert walkthrough.follow(page, server.llm(), monkeypatch, capfd) > 3


def test_only_what_is_marked_may_differ():
    printed = "one\nit cost $0.25 in all\nthree"
    assert walkthrough.shows(["one", "...", "it ... $0.10 in all"], printed)
    assert not any(walkthrough.shows(shown, printed) for shown in (["three", "one"], ["on"], ["it cost"]))
