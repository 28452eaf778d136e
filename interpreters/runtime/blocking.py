"""The blocking face."""

from typing import Any, Self

from conjure.interpreters.runtime.base import BaseRuntime
from conjure.interpreters.session import blocking_calls
from conjure.interpreters.session.blocking_calls import run_blocking
from conjure.kernel import commands as cmd
from conjure.kernel.events import Verdict
from conjure.kernel.ids import ROOT, USER
from conjure.kernel.spec import AgentSpec
from conjure.kernel.status import SessionStatus


class Runtime(BaseRuntime):
    """One session. Its methods act as the user, may be called from any thread, and raise `ConjureError`."""

    def root(self, spec: AgentSpec) -> str:
        """Starts the top agent and returns its address."""
        return run_blocking(self._root(spec))

    def spawn(self, parent: str, spec: AgentSpec) -> str:
        """Starts a child in `parent`'s name, under `parent`'s limits."""
        return str(self._do(cmd.Spawn(parent, spec), "address"))

    def send(self, to: str, body: Any) -> str:
        """Returns the message's id. The reply arrives in the inbox of `USER`."""
        return str(self._do(cmd.Send(USER, to, body), "msg_id"))

    def ask(self, to: str, body: Any, *, timeout_s: float | None = None) -> Any:
        """Sends, and returns the body of the reply."""
        return run_blocking(blocking_calls.ask(self.connection, to, body, timeout_s))

    def terminate(self, address: str) -> None:
        """Ends an agent and everything below it."""
        self._do(cmd.Terminate(USER, address))

    def interrupt(self, address: str) -> None:
        """Ends an agent's current turn. The agent lives on."""
        self._do(cmd.Interrupt(USER, address))

    def approve(self, call: str, verdict: Verdict = "once", reason: str = "") -> None:
        """Answers one of `state.approvals` with `once`, `session` or `deny`."""
        self._do(cmd.Answer(call, verdict, reason))

    def set_budget(self, usd: float | None, address: str = ROOT) -> None:
        """Sets a new ceiling, or with None lifts it. Agents that it had paused go on."""
        self._do(cmd.SetBudget(USER, address, usd))

    def wait_quiet(self, *, timeout_s: float | None = None) -> bool:
        """Returns once no agent has anything to do. Raises `Paused` if only the user can move things on."""
        return run_blocking(self._quiet(timeout_s))

    def wait_settled(self, *, timeout_s: float | None = None) -> SessionStatus:
        """Like `wait_quiet`, but returns the status, whichever it is."""
        return run_blocking(self._settle(timeout_s))

    def shutdown(self) -> None:
        """Stops all work and frees the log. What was unfinished can be resumed."""
        if self._connection:
            self.host.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _do(self, command: cmd.Command, key: str | None = None) -> Any:
        return run_blocking(blocking_calls.do(self.connection, command, key))
