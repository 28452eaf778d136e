"""The primitives as a behaviour calls them, as flows."""

from collections.abc import Callable, Mapping
from typing import Any

from conjure.effects.specs import spec_from_json
from conjure.interpreters.session.blocking_calls import Flow, TurnToken
from conjure.interpreters.session.scripted import Token
from conjure.kernel import commands as cmd
from conjure.kernel.events import Outcome, failed
from conjure.kernel.spec import AgentSpec
from conjure.support.errors import ConjureError

SpecLike = AgentSpec | Mapping[str, Any]


def _use(token: Token, tool: str, command: Callable[[str], cmd.Command]) -> Flow[Outcome]:
    if not isinstance(token, TurnToken):
        return failed("bad_token", "That is not an agent's token. Pass token=engine.token.")
    try:
        return (yield from token.connection.act(command(token.agent), token, tool))
    except ConjureError as error:
        if error.code == "blocking_on_loop":
            raise
        return failed(error.code, str(error))


def _spec(spec: SpecLike) -> AgentSpec:
    if not isinstance(spec, Mapping):
        return spec
    try:
        return AgentSpec(**spec)
    except TypeError:
        return spec_from_json(dict(spec))  # it says which field is wrong


def spawn_impl(*, token: Token, spec: SpecLike | None = None, **fields: Any) -> Flow[Outcome]:
    """Takes the fields of an AgentSpec, or a whole `spec`. Gives `address`."""
    return _use(token, "Spawn", lambda by: cmd.Spawn(by, _spec(fields if spec is None else spec)))


def send_impl(
    *,
    token: Token,
    to: str,
    body: Any,
    ask: bool = False,
    thread_id: str | None = None,
    in_reply_to: str | None = None,
) -> Flow[Outcome]:
    """Gives `msg_id`."""
    return _use(token, "Send", lambda by: cmd.Send(by, to, body, ask, thread_id, in_reply_to))


def recv_impl(*, token: Token) -> Flow[Outcome]:
    """Takes the unread mail without waiting. Gives `messages`, a list of Envelopes."""
    return _use(token, "Recv", cmd.Recv)


def wait_for_impl(
    *,
    token: Token,
    from_: str | None = None,
    thread_id: str | None = None,
    count: int = 1,
    timeout_s: float | None = None,
) -> Flow[Outcome]:
    """Gives `messages` once `count` have come."""
    return _use(token, "WaitFor", lambda by: cmd.WaitFor(by, from_, thread_id, count, timeout_s))


def call_impl(
    *,
    token: Token,
    body: Any,
    to: str | None = None,
    spec: SpecLike | None = None,
    timeout_s: float | None = None,
) -> Flow[Outcome]:
    """Asks `to`, or a new child made from `spec`. Gives `result` and `address`."""
    return _use(
        token, "Call", lambda by: cmd.Call(by, body, to, None if spec is None else _spec(spec), timeout_s)
    )


def introduce_impl(*, token: Token, child: str, capability: str) -> Flow[Outcome]:
    """Gives a descendant an address that this agent holds."""
    return _use(token, "Introduce", lambda by: cmd.Introduce(by, child, capability))


def revoke_impl(*, token: Token, child: str, capability: str) -> Flow[Outcome]:
    """Takes a grant back, with all that was passed on from it."""
    return _use(token, "Revoke", lambda by: cmd.Revoke(by, child, capability))


def terminate_impl(*, token: Token, address: str) -> Flow[Outcome]:
    """Gives `terminated`, the agents that ended."""
    return _use(token, "Terminate", lambda by: cmd.Terminate(by, address))


def peek_impl(*, token: Token, address: str) -> Flow[Outcome]:
    """Gives a descendant's `status`, `cost_usd`, `last_answer` and more."""
    return _use(token, "Peek", lambda by: cmd.Peek(by, address))


def list_inbox_impl(*, token: Token) -> Flow[Outcome]:
    """Gives the latest `messages`, the ids of the `unread` ones and the `total`. Nothing is marked read."""
    return _use(token, "ListInbox", cmd.ListInbox)


def top_up_impl(*, token: Token, address: str, usd: float) -> Flow[Outcome]:
    """Raises a descendant's budget. It still spends under this agent's own."""
    return _use(token, "TopUp", lambda by: cmd.SetBudget(by, address, usd, add=True))
