"""Steering through the control API, and what its views then say."""

import json

import pytest

from conjure import USER, AgentSpec, ConfigError, File, RefusedError
from conjure.cli.server.serving import serve
from conjure.cli.server.web import markup
from conjure.testing.server import call, calls, hang
from tests.inputs.samples import document, picture
from tests.web.sessions import PATIENCE, fetch, model_backed, scripted, until


def test_an_answer_goes_to_the_question_that_it_names_and_only_once():
    asks = calls(call("Call", to=USER, body="Colour?"), call("Call", to=USER, body="Size?"))
    with model_backed([asks, "Noted."]) as (rt, server):
        client = server.client()
        other = rt.spawn("root", AgentSpec("Idle."))
        client.send("root", "Order.")
        until(lambda: len(rt.questions()) == 2)
        first, second = rt.questions()
        with pytest.raises(ConfigError, match="is root's"):
            client.send(other, "Large", in_reply_to=second.id)
        client.send("root", "Large", in_reply_to=second.id)
        with pytest.raises(RefusedError, match="has been answered"):
            client.send("root", "Small", in_reply_to=second.id)
        assert rt.questions() == [first]


def test_pause_queue_and_top_up():
    with model_backed([hang()], budget=1) as (rt, server):
        client = server.client()
        client.send("root", "Go.")
        until(lambda: rt.state.calls)
        sent = [client.send("root", "Later.", queue=queue) for queue in (True, False)]
        assert [rt.state.messages[key].steers for key in sent] == [False, True]
        client.pause()
        assert [stop["action"] for stop in client.get("overview")["stops"]] == ["unpause"]
        client.unpause()
        client.set_budget(0.25, add=True)
        for usd in (None, 0, -1):
            with pytest.raises(ConfigError, match="above zero"):
                client.set_budget(usd, add=True)
        overview = client.get("overview")
        assert (overview["stops"], overview["budget"]) == ([], 1.25)


def test_only_files_that_the_log_names_are_served_and_never_as_a_page():
    page, drawing = b"<script>alert(1)</script>", picture(kind="tiff")
    with scripted() as rt, serve(rt) as server:
        files = [File(data=page, name="a.html"), File(data=drawing, name="b.tif")]
        rt.ask("root", ["Look.", *files], timeout_s=PATIENCE)
        rt.ask("root", "x" * 300_000, timeout_s=PATIENCE)  # a blob, but no file
        text, image = (file["key"] for file in server.client().get("chat", html=1)["entries"][0]["files"])
        for key, data in ((text, page), (image, drawing)):
            _, headers, body = fetch(server, f"/api/stored?key={key}")
            assert (headers["Content-Type"], body) == ("application/octet-stream", data)
            assert headers["Content-Disposition"] == "attachment"
        assert fetch(server, f"/api/stored?key={image}&px=200")[1]["Content-Type"] == "image/png"
        assert fetch(server, f"/api/stored?key={text}&px=200")[0] == 400
        others = {path.name for path in (rt.session_dir / "blobs").iterdir()} - {image}
        assert others and {fetch(server, f"/api/stored?key={key}")[0] for key in (*others, "../x")} == {400}


@pytest.mark.slow
def test_a_download_is_exact_and_holds_no_secret(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", secret := "sk-canary-0123456789abcdef")
    files = {
        "latin.csv": b"caf\xe9\r\n",
        ".env": b"A=1",
        "key.txt": secret.encode("utf-16"),
        "key.bin": b"\0\xff" + secret.encode(),
        "key.pdf": document(secret),
    }
    with model_backed([]) as (rt, server):
        rt.workspace.mkdir(parents=True, exist_ok=True)
        for name, data in files.items():
            (rt.workspace / name).write_bytes(data)
        answers = {name: fetch(server, f"/api/download?path=root/{name}") for name in (*files, "absent")}
    assert answers.pop("latin.csv")[2] == files["latin.csv"]
    assert all(status >= 400 for status, _, _ in answers.values())
    assert all("holds a secret" in json.loads(answers[name][2])["error"] for name in files if "key" in name)


def test_a_diffs_lines_are_numbered_as_in_the_file():
    html = markup.numbered_diff("--- a\n+++ a\n@@ -7,3 +9,2 @@\n same\n--- <b>\n-gone\n+new")
    assert [part.split('"')[0] for part in html.split('data-line="')[1:]] == ["", "9", "8", "9", "10"]
    assert "--- &lt;b&gt;" in html
