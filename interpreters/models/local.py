"""`provider: local`: a GGUF model served by a child process, which starts with the first call."""

import asyncio
import os
import secrets
import sys
from asyncio.subprocess import Process
from collections import deque
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path

from attrs import evolve

from conjure.effects.turns.request import ModelRequest
from conjure.interpreters.config import presets
from conjure.interpreters.config.model import LlmConfig
from conjure.interpreters.models import local_server
from conjure.interpreters.models.rate_limit import Gate
from conjure.interpreters.models.remote import Remote
from conjure.interpreters.models.watch import OnProgress
from conjure.interpreters.system.installation import missing_extra
from conjure.interpreters.system.processes import start_process, stop_process
from conjure.kernel.models import Fault, Reply
from conjure.support.errors import ConfigError

SILENCE_TIMEOUT_S = 1800.0  # a long prompt on a CPU
LOAD_TIMEOUT_S = 600.0


def check_extra() -> None:
    if not (find_spec("xllamacpp") and find_spec("huggingface_hub")):
        raise missing_extra("local", "provider: local")


class Local:
    def __init__(self, name: str, llm: LlmConfig, env: Mapping[str, str], gate: Gate, folder: Path) -> None:
        self.name, self.llm, self.env, self.gate, self.folder = name, llm, env, gate, folder
        self._starting = asyncio.Lock()
        self._process: Process | None = None
        self._remote: Remote | None = None
        self._drain: asyncio.Task[None] | None = None

    async def complete(
        self, request: ModelRequest, on_delta: Callable[[str], None], on_progress: OnProgress
    ) -> Reply | Fault:
        async with self._starting:
            if self._remote is None or (self._drain and self._drain.done()):  # a dead server is started again
                await self.aclose()
                self._remote = await self._start()
        return await self._remote.complete(request, on_delta, on_progress)

    async def count(self, request: ModelRequest) -> int | None:
        return None

    async def aclose(self) -> None:
        remote, process, drain = self._remote, self._process, self._drain
        self._remote = self._process = self._drain = None
        if drain:
            drain.cancel()
        if process:
            await stop_process(process)
        if remote:
            await remote.aclose()

    def _source(self) -> str:
        model = self.llm.model or presets.PRESETS["local"].default_model or ""
        path = self.folder / Path(model).expanduser()
        if path.is_file():
            return str(path.resolve())
        if local_server.HUB_NAME.fullmatch(model):
            return model
        raise ConfigError(
            f"llms.{self.name}.model is '{model}', and there is no such file. Give the path of a GGUF file, "
            "or a Hugging Face name: OWNER/REPO, OWNER/REPO:QUANT or OWNER/REPO/FILE.gguf."
        )

    async def _start(self) -> Remote:
        source, key = self._source(), secrets.token_hex(16)
        check_extra()
        window = self.llm.context_window or presets.LOCAL_WINDOW
        self._process = await start_process(
            [sys.executable, "-P", local_server.__file__, source, str(window)],
            env={**os.environ, **self.env, local_server.KEY_VARIABLE: key},
            stderr=None,  # the download's progress bar
        )
        assert self._process.stdout
        url = await self._await_address(self._process.stdout)
        self._drain = asyncio.create_task(_discard(self._process.stdout))
        served = evolve(
            self.llm,
            base_url=f"{url}/v1",
            api_key_env="KEY",
            timeout_s=self.llm.timeout_s or SILENCE_TIMEOUT_S,
        )
        return Remote(self.name, served, {"KEY": key}, self.gate)

    async def _await_address(self, output: asyncio.StreamReader) -> str:
        recent: deque[str] = deque(maxlen=3)
        try:
            async with asyncio.timeout(None) as deadline:  # the download has the hub client's own timeouts
                while line := await output.readline():
                    text = line.decode(errors="replace").strip()
                    if text.startswith(local_server.READY):
                        return text.removeprefix(local_server.READY)
                    if text == local_server.LOADING:
                        deadline.reschedule(asyncio.get_running_loop().time() + LOAD_TIMEOUT_S)
                    elif text:
                        recent.append(text[:300])
        except TimeoutError:
            recent.append(f"It was not ready after {LOAD_TIMEOUT_S:g} s.")
        await self.aclose()
        raise ConfigError(f"The local model did not start: {' '.join(recent)} Check llms.{self.name}.model.")


async def _discard(output: asyncio.StreamReader) -> None:
    while await output.read(65536):
        pass
