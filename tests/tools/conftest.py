import asyncio
import os
import threading

import pytest

from conjure.interpreters.config.model import Config
from conjure.interpreters.tools.toolbox import CallContext, Toolbox
from tests.tools.sessions import sessions  # noqa: F401 (a fixture)


class Bench:
    """A toolbox on a loop of its own, as the runtime holds it."""

    def __init__(self, workspace, store, env, functions, config):
        self.workspace = workspace
        self.toolbox = Toolbox(config, env, store_dir=store, functions=functions)
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()

    def wait(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(200)

    def start(self, name, /, *, workspace=None, network=False, max_chars=40_000, **args):
        context = CallContext("root", workspace or self.workspace, network, max_chars)
        return asyncio.run_coroutine_threadsafe(self.toolbox.run(name, args, context), self.loop)

    def ok(self, name, /, **args):
        output = self.start(name, **args).result(200)
        assert not output.is_error, output.text
        return output.text

    def error(self, name, /, **args):
        output = self.start(name, **args).result(200)
        assert output.is_error, output.text
        return output.text

    def listing(self, toolkit):
        return self.wait(self.toolbox.list_toolkit(toolkit, self.workspace))

    def tools(self, toolkit):
        listing = self.listing(toolkit)
        assert listing.error is None, listing.error
        return {item.name: item for item in listing.tools}

    async def finish(self):
        await self.toolbox.aclose()
        if cancelled := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(cancelled, timeout=60)

    def close(self):
        self.wait(self.finish())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()


@pytest.fixture
def work(tmp_path):
    """Under a dot-folder, which must make no difference."""
    folder = tmp_path / ".hidden" / "work"
    folder.mkdir(parents=True)
    return folder


@pytest.fixture
def bench(work, tmp_path):
    made = []

    def make(*, env=(), functions=(), **config):
        environment = {"PATH": os.environ["PATH"], **dict(env)}
        store = work / ".conjure" / "store"
        made.append(Bench(work, store, environment, dict(functions), Config(folder=tmp_path, **config)))
        return made[-1]

    yield make
    for item in made:
        item.close()


@pytest.fixture
def box(bench):
    return bench()


@pytest.fixture
def journal(work):
    """A log in a store that lies inside the workspace."""
    path = work / ".conjure" / "store" / "sessions" / "s" / "journal.jsonl"
    path.parent.mkdir(parents=True)
    path.write_text("private")
    return path
