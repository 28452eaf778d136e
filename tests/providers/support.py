"""Drives `Endpoints` as the runtime does, against a server of the test's own."""

import asyncio
import socket
from contextlib import contextmanager

from conjure import Runtime
from conjure.effects.turns.request import AssistantMessage, ModelRequest, ToolResult, UserMessage
from conjure.interpreters.config.model import LlmConfig
from conjure.interpreters.models.endpoints import Endpoints
from conjure.interpreters.records.verify import verify
from conjure.kernel.models import ModelInfo, ToolSchema

WIRES = ["anthropic", "openai", "openai_compatible"]
HOSTED = [*WIRES, "google", "groq", "ollama", "openrouter", "deepseek", "fireworks"]
ADD = ToolSchema("add", "Adds.", {"type": "object", "properties": {"a": {"type": "integer"}}})


class Client:
    def __init__(self, runner, entry, env=None):
        self.runner, self.deltas = runner, []
        self.endpoints = Endpoints({"default": LlmConfig(**entry)}, env or {})
        self.model = ModelInfo(f"default/{entry['model']}", "default", entry["model"], entry["provider"])

    def request(self, *messages, system="Be brief.", tools=(ADD,), **fields):
        history = tuple(UserMessage(one) if isinstance(one, str) else one for one in messages or ["hi"])
        return ModelRequest(self.model, system, history, tools, **fields)

    async def attempt(self, request, number=1):
        async with self.endpoints.slot(request.model, number):
            return await self.endpoints.complete(request, self.deltas.append)

    def ask(self, *messages, **fields):
        return self.runner.run(self.attempt(self.request(*messages, **fields)))


@contextmanager
def client_of(entry, env=None):
    with asyncio.Runner() as runner:
        client = Client(runner, entry, env)
        try:
            yield client
        finally:
            runner.run(client.endpoints.aclose())


@contextmanager
def closed_port():
    """An address that refuses connections. It stays bound, so that no other test can be given it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def step(reply, result="done"):
    results = tuple(ToolResult(use.id, use.name, result) for use in reply.tool_uses)
    return AssistantMessage(reply.text, reply.tool_uses, results, reply.raw)


def start(llms, root=None, **options):
    """A runtime whose log is in the current folder. `llms` is a mapping of entries, or one entry."""
    config = {
        "llms": {"default": llms} if "provider" in llms else llms,
        "root": {"role_prompt": "You are the boss.", **(root or {})},
        "runtime": {"store_dir": "store", "durability": "os", "max_turns": 5000},
        **options.pop("sections", {}),
    }
    return Runtime.from_config(config, **options)


def ask(rt, body="Go."):
    return rt.ask("root", body, timeout_s=120)


def logged(rt, kind):
    return [event for event in rt.events() if isinstance(event, kind)]


def assert_verifies(rt):
    outcome = verify(rt.session_dir)
    assert outcome.ok, str(outcome.divergence)
