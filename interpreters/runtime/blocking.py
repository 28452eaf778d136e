"""The blocking face."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from conjure.interpreters.runtime.base import BaseRuntime
from conjure.interpreters.session import blocking_calls
from conjure.interpreters.session.blocking_calls import run_blocking
from conjure.kernel import commands as cmd
from conjure.kernel.events import Verdict
from conjure.kernel.ids import ROOT, USER
from conjure.kernel.spec import AgentSpec
from conjure.kernel.state import Approval, Question
from conjure.kernel.status import SessionStatus

if TYPE_CHECKING:
    from conjure.interpreters.runtime.durable.context import Context
    from conjure.interpreters.tools.previews import Preview

P = ParamSpec("P")
T = TypeVar("T")


class Runtime(BaseRuntime):
    """One session. Its methods act as the user, may be called from any thread, and raise `ConjureError`."""

    def root(self, spec: AgentSpec) -> str:
        """Starts the top agent and returns its address."""
        return run_blocking(self._root(spec))

    def spawn(self, parent: str, spec: AgentSpec) -> str:
        """Starts a child in `parent`'s name, under `parent`'s limits."""
        return str(self._do(cmd.Spawn(parent, spec), "address"))

    def send(self, to: str, body: Any, *, context: Any = None, queue: bool = False) -> str:
        """Returns the message's id. The reply arrives in the inbox of `USER`.

        A model at work reads it at its next step. With `queue` or a `context`, it gets a turn of its own.
        """
        return str(self._do(cmd.Send(USER, to, body, context=context, queue=queue), "msg_id"))

    def ask(self, to: str, body: Any, *, timeout_s: float | None = None, context: Any = None) -> Any:
        """Returns the body of the reply. `context` is JSON for the tools that serve this request."""
        return run_blocking(blocking_calls.ask(self.connection, to, body, timeout_s, context))

    def run(
        self,
        function: "Callable[Concatenate[Context[Any], P], Coroutine[Any, Any, T]]",
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Runs a `@durable` function, or goes on with it, and returns its result."""
        from conjure.interpreters.runtime.durable import terminal
        from conjure.interpreters.system import keyboard

        ask = partial(terminal.ask_at_terminal, self.host) if keyboard.can_ask() else None
        return terminal.run_to_end(self._functions.run(function, args, kwargs, ask))

    def answer(self, question: Question | str, text: str) -> None:
        """Answers one of `questions()`."""
        self._do(self._answering(question, text))

    def terminate(self, address: str) -> None:
        """Ends an agent and everything below it."""
        self._do(cmd.Terminate(USER, address))

    def interrupt(self, address: str) -> None:
        """Ends an agent's current turn, and what it asked of its descendants. They all live on."""
        self._do(cmd.Interrupt(USER, address))

    def pause(self) -> None:
        """Stops the whole tree between steps, until `unpause` or a resume. What has begun runs to its end."""
        self._do(cmd.Pause())

    def unpause(self) -> None:
        """Goes on after `pause`, a limit, a provider's fault or a login. A budget needs `set_budget`."""
        self._do(cmd.Unpause())

    def approve(
        self,
        call: Approval | str,
        verdict: Verdict = "once",
        reason: str = "",
        *,
        seen: "Preview | str | None" = None,
    ) -> None:
        """Answers one of `approvals()` with `once`, `session` or `deny`.

        With `seen`, a `preview` or its `digest`, it refuses a call that would now do something else.
        """
        self._do(self._approving(call, verdict, reason, seen))

    def set_budget(self, usd: float | None, address: str = ROOT, *, add: bool = False) -> None:
        """Sets a ceiling, or with `add` raises it; None lifts it. Agents that it had paused go on."""
        self._do(cmd.SetBudget(USER, address, usd, add))

    def wait_quiet(self, *, timeout_s: float | None = None) -> bool:
        """Returns once no agent has anything to do. Raises `Paused` if only the user can move things on."""
        return run_blocking(self._quiet(timeout_s))

    def wait_settled(self, *, timeout_s: float | None = None) -> SessionStatus:
        """Like `wait_quiet`, but returns the status, whichever it is."""
        return run_blocking(self._settle(timeout_s))

    def shutdown(self) -> None:
        """Stops all work and frees the log. What was unfinished can be resumed."""
        if self._connection:
            self._shut_down()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _do(self, command: cmd.Command, key: str | None = None) -> Any:
        return run_blocking(blocking_calls.do(self.connection, command, key))
