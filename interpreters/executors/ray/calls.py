"""A model call on a worker. What it learns about the endpoint goes back, so that all workers share it."""

from collections.abc import Callable, Mapping

from conjure.effects.turns.request import ModelRequest
from conjure.interpreters.config import presets
from conjure.interpreters.config.model import LlmConfig
from conjure.interpreters.models.rate_limit import Gate
from conjure.interpreters.models.remote import Lessons, Remote
from conjure.interpreters.models.watch import OnProgress
from conjure.kernel.models import Fault, Reply

Setback = tuple[float | None, bool]  # the arguments of `Gate.failed`


class _Recorder(Gate):
    """The gate that counts is the writer's, so that a limit or a cool-down holds for the whole cluster."""

    def __init__(self) -> None:
        super().__init__(1)
        self.setbacks: list[Setback] = []

    def failed(self, wait_s: float | None = None, *, overloaded: bool = False) -> None:
        self.setbacks.append((wait_s, overloaded))


class Caller(Remote):
    def __init__(self, name: str, llm: LlmConfig, env: Mapping[str, str]) -> None:
        self._recorder = _Recorder()
        super().__init__(name, llm, env, self._recorder)

    async def attempt(
        self, request: ModelRequest, known: Lessons, on_delta: Callable[[str], None], on_progress: OnProgress
    ) -> tuple[Reply | Fault, Lessons, list[Setback]]:
        self.lessons |= known
        outcome = await self.complete(request, on_delta, on_progress)
        setbacks, self._recorder.setbacks = self._recorder.setbacks, []
        return outcome, self.lessons, setbacks


def variables_for(llm: LlmConfig, env: Mapping[str, str]) -> dict[str, str]:
    """All that a worker is told of our environment: what this one endpoint's entry names."""
    preset = presets.PRESETS[llm.provider]
    named = (presets.key_variable(llm), preset.url_env, *preset.more_env)
    written = " ".join([llm.base_url or "", *llm.headers.values()])
    return {
        name: value
        for name, value in env.items()
        if name in named or f"${{{name}}}" in written or f"${{{name}:-" in written
    }
