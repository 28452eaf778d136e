"""`provider: local` with a real model. It is tiny, so prompts are short and only structure is checked."""

import json
import os
import random
import shutil
import string
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jsonschema
import pytest

from conjure.interpreters.models.tokens import most_tokens
from conjure.kernel.models import Reply, ToolSchema
from tests.providers.local_model import gguf_path
from tests.providers.support import client_of, step
from tests.real import CACHE

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]
ONE_THREAD = {"LLAMA_ARG_THREADS": "1"}  # more are slower on a busy machine
WEATHER = ToolSchema(
    "get_weather",
    "Get the current weather in a city.",
    {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "additionalProperties": False,
    },
)


@pytest.fixture(scope="module")
def model():
    with client_of(
        {"provider": "local", "model": str(gguf_path()), "context_window": 2048}, ONE_THREAD
    ) as client:
        yield client


def ask(model, *messages, **fields):
    """Retries as the kernel would."""
    for _ in range(4):
        model.deltas.clear()
        outcome = model.ask(*messages, system="You are a helpful assistant.", **{"max_tokens": 60, **fields})
        if isinstance(outcome, Reply) or outcome.kind != "transient":
            break
    return outcome


def test_it_streams(model):
    reply = ask(model, "Count from one to ten.", tools=(), max_tokens=20)
    assert len(model.deltas) > 1
    assert "".join(model.deltas) == reply.text
    assert reply.usage.prompt > 0 and 0 < reply.usage.output <= 20


def test_calls_in_quick_succession_need_no_retry(model):
    ask(model, "Hello", tools=(), max_tokens=1)
    assert all(isinstance(model.ask("Hello", tools=(), max_tokens=1), Reply) for _ in range(8))


def test_it_calls_a_tool_and_takes_the_result(model):
    task = "Call get_weather for the city Paris."
    reply = ask(model, task, tools=(WEATHER,))
    use = reply.tool_uses[0]
    assert (use.name, use.problem) == ("get_weather", None)
    jsonschema.validate(use.args, WEATHER.parameters)
    assert (
        ask(model, task, step(reply, "Sunny"), tools=(WEATHER,), max_tokens=8).usage.prompt
        > reply.usage.prompt
    )


def test_it_returns_structured_output(model):
    schema = {
        "type": "object",
        "properties": {"colour": {"enum": ["red", "green", "blue"]}},
        "required": ["colour"],
        "additionalProperties": False,
    }
    reply = ask(model, "What colour is grass? Answer in JSON.", tools=(), output_schema=schema)
    jsonschema.validate(json.loads(reply.text), schema)


def test_its_overflow_is_recognised(model):
    assert ask(model, "word " * 3000, tools=()).kind == "overflow"


def test_a_file_that_is_no_model_names_the_setting(model, tmp_path):
    (tmp_path / "bad.gguf").write_text("not a model")
    with client_of({"provider": "local", "model": str(tmp_path / "bad.gguf")}) as client:
        fault = client.ask()
    assert fault.kind == "setup"
    assert "llms.default.model" in fault.message


class Hub(BaseHTTPRequestHandler):
    """Just enough of a model hub to hand out one file."""

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("content-length", str(gguf_path().stat().st_size))
        self.send_header("etag", '"' + "e" * 64 + '"')
        self.send_header("x-repo-commit", "c" * 40)
        self.end_headers()

    def do_GET(self):
        if "/resolve/" in self.path:
            self.do_HEAD()
            with gguf_path().open("rb") as file:
                shutil.copyfileobj(file, self.wfile)
            return
        self.send_response(200)
        self.end_headers()
        files = [
            {"type": "file", "path": name, "size": 1, "oid": "0"} for name in ("README.md", "tiny-Q8_0.gguf")
        ]
        self.wfile.write(json.dumps(files).encode())

    def log_message(self, *args):
        pass


def test_a_hub_name_is_downloaded_once(model, tmp_path, capfd):
    def answers(env):
        with client_of(
            {"provider": "local", "model": "someone/tiny-GGUF", "context_window": 512}, env
        ) as client:
            outcome = ask(client, "Hello", tools=(), max_tokens=1)
        assert isinstance(outcome, Reply), outcome

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        env = ONE_THREAD | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            answers(env)
        finally:
            hub.shutdown()
    assert "Downloading someone/tiny-GGUF/tiny-Q8_0.gguf" in capfd.readouterr().err
    answers(env)  # with the hub gone
    shutil.rmtree(tmp_path / "hub")


TOOLS = '''
from pathlib import Path
from conjure import tool

@tool
def weather(city: str) -> str:
    """Get the current weather in a city."""
    Path(__file__).with_name("called").write_text(city)
    return "Sunny"

@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b
'''


def test_a_headless_run_makes_a_real_tool_call_and_its_log_verifies(model, tmp_path):
    def conjure(*args):
        env = {"HOME": str(tmp_path), "PATH": os.defpath, **ONE_THREAD}
        command = [sys.executable, "-m", "conjure.cli", *args]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=800)

    (tmp_path / "tiny.gguf").symlink_to(gguf_path())
    (tmp_path / "outdoors.py").write_text(TOOLS)
    config = {
        "llms": {
            "default": {"provider": "local", "model": "tiny.gguf", "context_window": 4096, "max_tokens": 60}
        },
        "python_tools": {"get": ["outdoors"]},
        "runtime": {"max_steps": 3},
        "root": {"role_prompt": "You are a helpful assistant.", "tools": [], "toolkits": ["get"]},
    }
    (tmp_path / "conjure.yaml").write_text(json.dumps(config))
    run = conjure("run", "--task", "Call get__weather for the city Paris.", "--json")
    report = json.loads(run.stdout)
    # A model this small may go on calling tools until max_steps pauses it.
    assert (run.returncode, report["status"]) in [(0, "done"), (3, "paused")], run.stderr
    assert (tmp_path / "called").exists(), run.stderr
    assert report["tokens"] and report["cost_usd"] == 0
    verified = conjure("replay", "latest", "--verify")
    assert verified.returncode == 0, verified.stdout + verified.stderr


def test_the_bound_on_tokens_holds_for_a_real_tokenizer():
    from tokenizers import Tokenizer

    gguf_path()
    tokenizer = Tokenizer.from_file(str(next(CACHE.glob("hub/*360M*/snapshots/*/tokenizer.json")))).compile()
    alphabets = [
        string.ascii_lowercase,
        string.ascii_letters,
        string.hexdigits,
        string.printable,
        "ab c",
        "漢字é😀 x",
    ]
    noise = ("".join(random.Random(1).choices(alphabet, k=5000)) for alphabet in alphabets)
    for text in (Path(__file__).read_text(), (CACHE.parent / "DESIGN.md").read_text(), *noise):
        assert len(tokenizer.encode(text).ids) <= most_tokens(text.encode()), text[:40]
