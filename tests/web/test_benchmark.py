"""A benchmark's page, and the way from it to a trial's replay."""

from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest
from lxml import html

from conjure.cli.server.serving import serve_replay
from conjure.testing.server import ModelServer
from tests.benchmark.bench import doubler, write_arm, write_tasks
from tests.cli.shell import conjure, report
from tests.web.test_browser import browser, expect  # noqa: F401 (fixtures)

MARKUP = '<script>alert(1)</script><img src="x">'


@pytest.fixture
def folder(place):
    with ModelServer(lambda request: doubler(request).text + MARKUP) as server:
        write_arm("<b>quick", server)
        write_arm("careful", server, "Careful. " * 50)
        write_tasks(*({"task": f"Double {n} {MARKUP}", "expect": 2 * n} for n in (1, 2)))
        return Path(report("benchmark", "tasks.jsonl", "<b>quick.yaml", "careful.yaml")["store"])


def test_the_saved_page_plots_accuracy_against_cost_and_keeps_text_as_text(folder):
    page = html.parse(folder / "report.html").getroot()
    assert not page.xpath("//script|//img|//b|//link") and MARKUP in page.text_content()
    points = {arm.findtext("text"): arm.find("circle").attrib for arm in page.find_class("arm")}
    quick, careful = (
        {key: float(points[name][key]) for key in ("cx", "cy")} for name in ("<b>quick", "careful")
    )
    assert careful["cx"] > quick["cx"] and careful["cy"] < quick["cy"]
    assert [cell.text for cell in page.xpath("//summary")] == ["failed", "passed", "passed", "passed"]


@pytest.mark.slow
def test_a_link_needs_the_token_and_a_trial_that_exists(folder, tmp_path):
    with serve_replay(folder, tmp_path / "viewers/home") as server:
        origin, _, token = server.url.partition("/?")
        link = html.parse(urlopen(server.url)).xpath("//a/@href")[0]
        assert urlopen(origin + link).url == urlopen(origin + link).url != origin + link
        for path, status in ((link.partition("?")[0], 401), (f"/trials/..?{token}", 404)):
            with pytest.raises(HTTPError) as refusal:
                urlopen(origin + path)
            assert refusal.value.code == status


@pytest.mark.real
def test_a_trial_s_link_opens_its_replay_in_a_browser(folder, browser, expect):  # noqa: F811
    url = conjure("web", "--replay", folder, "--detach", "--no-browser").stdout.strip()
    try:
        with browser.new_context() as context:
            page, faults = context.new_page(), []
            page.on("console", lambda line: line.type == "error" and faults.append(line.text))
            page.goto(url)
            with context.expect_page() as opened:
                page.get_by_role("link", name="failed").click()
            expect(opened.value.get_by_text("It is 999.").first).to_be_visible()
            assert not faults
    finally:
        conjure("quit", "--all")
