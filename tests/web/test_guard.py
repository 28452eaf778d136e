"""Who may use the server, what it accepts, and that agents' text stays text."""

from html.parser import HTMLParser

import pytest

from conjure.cli.server.serving import serve
from conjure.cli.server.web import markup
from conjure.cli.server.web.app import VIEWS
from conjure.cli.server.web.steering import COMMANDS, MAX_REQUEST_BYTES
from tests.web.sessions import PNG, UNRULY, fetch, scripted


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted(store=tmp_path_factory.mktemp("store")) as rt, serve(rt) as server:
        rt.workspace.mkdir(parents=True)
        yield server


def test_every_route_needs_the_token(server):
    before = server.runtime.state
    pages = ["/", "/static/wrong/main.js", "/api/stream", "/api/ticks", *(f"/api/{name}" for name in VIEWS)]
    for query in ("", "?token=", "?token=wrong", "?token=%C3%A9"):
        assert {fetch(server, path + query, token=False)[0] for path in pages} == {401}
    assert {fetch(server, f"/api/{name}", method="POST", token=False)[0] for name in COMMANDS} == {401}
    assert server.runtime.state == before
    assert b"conjure web --attach" in fetch(server, "/", token=False)[2]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),  # as through ssh -L
        ({"Host": "[::1]:9000"}, 200),
        ({"Host": "example.test"}, 403),
        ({"Host": "localhost.example.test"}, 403),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9001"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin(server, headers, status):
    found, sent, _ = fetch(server, "/api/overview", **headers)
    assert found == status
    assert sent["Content-Security-Policy"].startswith("default-src 'none'")
    assert "unsafe" not in sent["Content-Security-Policy"]


def test_the_page_names_files_that_are_served(server):
    status, _, page = fetch(server, f"/?token={server.address.token}", token=False)
    links = [
        attrs.get("href") or attrs["src"] for tag, attrs in tags(page.decode()) if tag in ("link", "script")
    ]
    assert status == 200 and len(links) > 2
    assert {fetch(server, link, token=False)[0] for link in links} == {200}
    assert fetch(server, f"/static/{server.address.token}/app.py")[0] == 404


@pytest.mark.parametrize(
    ("command", "body", "said"),
    [
        ("send", b"{", b"not valid JSON"),
        ("send", [], b"with to, body"),
        ("send", {"to": "root"}, b"with to, body"),
        ("send", {"to": 1, "body": ""}, b"to must be text"),
        ("budget", {"usd": True}, b"a number or null"),
        ("budget", {"usd": -1}, b"budget"),
        ("explode", {}, b"The commands are"),
    ],
)
def test_a_bad_command_is_explained(server, command, body, said):
    status, _, answer = fetch(server, f"/api/{command}", method="POST", body=body)
    assert 400 <= status < 500 and said in answer


def test_a_large_body_is_refused_before_it_is_sent(server):
    assert fetch(server, "/api/send", method="POST", Content_Length=MAX_REQUEST_BYTES + 1)[0] == 413


def tags(html):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attrs: found.append((tag, dict(attrs)))
    parser.feed(html)
    return found


@pytest.mark.parametrize("text", [UNRULY, UNRULY * 1000, {"key": UNRULY}], ids=["markdown", "long", "json"])
def test_markup_loads_and_runs_nothing(text):
    found = tags(markup.body(text))
    assert not {tag for tag, _ in found} & {"img", "script", "iframe", "svg", "b"}
    assert {name for _, attrs in found for name in attrs} <= {"class", "href", "title", "target", "rel"}
    assert {attrs["href"] for tag, attrs in found if tag == "a"} <= {"https://example.test/docs"}


def test_markdown_is_rendered_and_code_is_highlighted():
    html = markup.body("**bold** [docs](https://example.test/docs)\n\n```python\ndef f(): ...\n```")
    assert "<strong>bold</strong>" in html and '<span class="t-k">def</span>' in html
    assert 'rel="noopener noreferrer"' in html


def test_files_reach_no_further_than_an_agent_does(server, tmp_path):
    client, folder = server.client(), server.runtime.workspace
    (tmp_path / "outside.txt").write_text("canary")
    (folder / "link.txt").symlink_to(tmp_path / "outside.txt")
    (folder / ".env").write_text("KEY=canary")
    (folder / "page.svg").write_text("<svg onload='alert(1)'/>")
    (folder / "dot.png").write_bytes(PNG)
    (folder / "data.bin").write_bytes(bytes(range(256)))
    assert [row["name"] for row in client.get("files")["entries"]] == [
        "data.bin",
        "dot.png",
        "link.txt",
        "page.svg",
    ]
    for path in ("link.txt", ".env", "../../control.json", str(tmp_path / "outside.txt"), "data.bin", "gone"):
        assert client.get("file", path=f"root/{path}")["kind"] == "none"
    assert client.get("files", path="root/../..")["entries"] == []

    assert "svg" not in [tag for tag, _ in tags(client.get("file", path="root/page.svg")["html"])]
    assert fetch(server, "/api/image?path=root/page.svg")[0] == 400
    _, headers, image = fetch(server, "/api/image?path=root/dot.png")
    assert (headers["Content-Type"], image) == ("image/png", PNG)
