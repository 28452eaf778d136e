"""Agents whose turns are the user's own Python."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol, overload

from conjure.kernel.spec import AgentSpec
from conjure.kernel.state import Envelope

Behavior = Callable[["ScriptedEngine", str, list[Envelope]], Any]
EngineFactory = Callable[[str, AgentSpec], "ScriptedEngine | None"]


class Token(Protocol):
    """The right to act as one agent, which the `*_impl` functions take."""

    agent: str

    @property
    def cancelled(self) -> bool: ...


class ScriptedEngine:
    """Runs one agent's turns: `behavior(engine, prompt, envelopes)`, plain or async.

    What that returns is the reply. Given a list instead, it answers each turn with the next item.
    """

    token: Token
    addr: str

    def __init__(self, behavior: Behavior | Iterable[Any]) -> None:
        self.behavior: Behavior = behavior if callable(behavior) else _recite(behavior)
        self.state: dict[str, Any] = {}  # scratch; it is not logged, so a resume starts with an empty one

    @property
    def cancelled(self) -> bool:
        """Whether this turn is over. A thread cannot be stopped, so long work should ask."""
        return self.token.cancelled


def _recite(replies: Iterable[Any]) -> Behavior:
    left = list(replies)[::-1]

    def behavior(engine: ScriptedEngine, prompt: str, envelopes: list[Envelope]) -> Any:
        if not left:
            raise LookupError("its script has no more replies")
        return left.pop()

    return behavior


class BehaviorRegistry:
    """Finds an agent's behaviour by the longest registered prefix of its `role_prompt`."""

    def __init__(self) -> None:
        self._behaviors: dict[str, Behavior] = {}

    @overload
    def register(self, prefix: str) -> Callable[[Behavior], Behavior]: ...

    @overload
    def register(self, prefix: str, behavior: Behavior) -> Behavior: ...

    def register(self, prefix: str, behavior: Behavior | None = None) -> Any:
        """Without a behaviour, it is a decorator."""
        if behavior is None:
            return lambda function: self.register(prefix, function)
        self._behaviors[prefix] = behavior
        return behavior

    def factory(self) -> EngineFactory:
        """For `Runtime(engine_factory=...)`."""
        return _Factory(self._behaviors)


class _Factory:
    def __init__(self, behaviors: dict[str, Behavior]) -> None:
        self.prefixes = behaviors  # logged, so that the kernel can tell which agents are scripted

    def __call__(self, address: str, spec: AgentSpec) -> ScriptedEngine | None:
        matches = [prefix for prefix in self.prefixes if spec.role_prompt.startswith(prefix)]
        return ScriptedEngine(self.prefixes[max(matches, key=len)]) if matches else None
