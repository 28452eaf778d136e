"""The example under uvicorn, with a real HTTP client. On a database, each request goes to another replica."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx2
import pytest

from conjure.testing.server import call
from tests.cli.shell import write_config

EXAMPLES = Path(__file__).parents[2] / "examples"


@contextmanager
def replica(**env):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        words = [
            "--app-dir",
            EXAMPLES,
            "service:app",
            "--fd",
            str(listener.fileno()),
            "--log-level",
            "warning",
        ]
        command, url = (
            [sys.executable, "-m", "uvicorn", *words],
            f"http://127.0.0.1:{listener.getsockname()[1]}",
        )
        server = subprocess.Popen(command, env=os.environ | env, pass_fds=[listener.fileno()])
    with server, httpx2.Client(base_url=f"{url}/customers", timeout=120, trust_env=False) as client:
        try:
            yield client
        finally:
            server.terminate()


@pytest.mark.slow
def test_an_answer_streams_and_a_refund_waits_for_its_approval(store, model):
    model.respond = lambda request: (
        request.results[0].text if request.results else call("shop__refund", order=7)
    )
    root = {"role_prompt": "Help.", "toolkits": ["shop"], "permissions": {"shop__refund": "ask"}}
    write_config(llms={"default": model.llm()}, root=root)
    with ExitStack() as stack:
        replicas = range(2 if store.startswith("postgresql") else 1)
        clients = [
            stack.enter_context(replica(CONJURE_STORE=store, CONJURE_CONFIG="conjure.yaml")) for _ in replicas
        ]
        assert clients[-1].get("/ann/approvals").status_code == 404
        with clients[0].stream("POST", "/ann/messages", json={"text": "Refund order 7."}) as response:
            lines = map(json.loads, response.iter_lines())
            asked = next(lines)["approval"]
            waiting = {"call": asked, "tool": "shop__refund", "args": {"order": 7}}
            assert clients[-1].get("/ann/approvals").json() == [waiting]
            assert clients[-1].post(f"/ann/approvals/{asked}", json={"allow": True}).status_code == 200
            *pieces, last = lines
        assert "".join(piece["text"] for piece in pieces) == last["reply"] == "Order 7 of ann is refunded."
        assert clients[-1].post(f"/ann/approvals/{asked}", json={"allow": True}).status_code == 400


@pytest.mark.slow
def test_it_runs_as_it_is_with_no_key_and_no_server(place):
    with replica() as client:
        assert "reply" in json.loads(
            client.post("/ann/messages", json={"text": "Hello"}).text.splitlines()[-1]
        )
    assert (place / ".conjure/store/sessions/ann/journal.jsonl").is_file()
