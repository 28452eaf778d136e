"""Every `llms:` entry of a session, behind one door. It makes one attempt per call; the kernel retries."""

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path
from typing import Protocol

from conjure.effects.turns.request import ModelRequest
from conjure.interpreters.config.model import LlmConfig
from conjure.interpreters.models.local import Local
from conjure.interpreters.models.offline import Offline
from conjure.interpreters.models.rate_limit import Gate
from conjure.interpreters.models.remote import Remote
from conjure.interpreters.models.watch import OnProgress
from conjure.interpreters.models.wire_settings import not_taken
from conjure.kernel.models import Fault, ModelInfo, Reply
from conjure.support.errors import ConjureError


class Provider(Protocol):
    async def complete(
        self, request: ModelRequest, on_delta: Callable[[str], None], on_progress: OnProgress
    ) -> Reply | Fault: ...

    async def count(self, request: ModelRequest) -> int | None: ...

    async def aclose(self) -> None: ...


class Endpoints:
    """Used on one event loop. `folder` is where the path of a local model starts."""

    def __init__(
        self, llms: Mapping[str, LlmConfig], env: Mapping[str, str], folder: Path | None = None
    ) -> None:
        self._llms, self._env, self._folder = llms, env, folder or Path()
        self._gates: dict[str, Gate] = {}
        self._providers: dict[str, Provider] = {}
        self._offline = Offline()

    def slot(self, model: ModelInfo, attempt: int) -> AbstractAsyncContextManager[None]:
        """Waits out the backoff for this attempt (the first has none), a free place and any cool-down."""
        return self._gate(model.llm).enter(attempt)

    async def complete(
        self,
        request: ModelRequest,
        on_delta: Callable[[str], None],
        on_progress: OnProgress = lambda usage: None,
    ) -> Reply | Fault:
        """Raises only when cancelled, which closes the request."""
        for setting, advice in not_taken(request.model, request.settings):
            return Fault("setup", f"{request.model.id} does not take the setting {setting}. {advice}")
        try:
            return await self._provider(request.model).complete(request, on_delta, on_progress)
        except ConjureError as error:
            return Fault("setup", str(error))
        except Exception as error:
            return Fault("rejected", f"The request could not be sent to llms.{request.model.llm}: {error!r}")

    async def count(self, request: ModelRequest) -> int | None:
        """The prompt's tokens, if its vendor will say."""
        with suppress(ConjureError):
            return await self._provider(request.model).count(request)
        return None

    async def aclose(self) -> None:
        while self._providers:
            await self._providers.popitem()[1].aclose()

    def _gate(self, name: str) -> Gate:
        if name not in self._gates:
            llm = self._llms.get(name) or LlmConfig("offline")
            # A local server works on one request at a time, and one that queued there would look silent.
            self._gates[name] = Gate(1 if llm.provider == "local" else llm.max_concurrency)
        return self._gates[name]

    def _provider(self, model: ModelInfo) -> Provider:
        name, llm = model.llm, self._llms.get(model.llm)
        if model.provider == "offline" or (llm and llm.provider == "offline"):
            return self._offline
        if llm is None:
            raise ConjureError(f"This agent runs on {model.id}, but the config has no llms.{name}. Add it.")
        if name not in self._providers:
            if llm.provider == "local":
                self._providers[name] = Local(name, llm, self._env, self._gate(name), self._folder)
            else:
                self._providers[name] = Remote(name, llm, self._env, self._gate(name))
        return self._providers[name]
