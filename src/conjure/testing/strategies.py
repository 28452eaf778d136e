"""Hypothesis strategies for what agents may try, whether or not it is permitted."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

from conjure.interpreters.system.installation import missing_extra
from conjure.kernel import commands as cmd
from conjure.kernel.ids import USER, is_below
from conjure.kernel.spec import PERMISSIONS, AgentSpec
from conjure.kernel.state import State

try:
    from hypothesis import strategies as st
except ModuleNotFoundError:
    raise missing_extra("testing", "This part of conjure.testing") from None

T = TypeVar("T")
_TOOLS = ("Send", "Spawn", "Read", "Write", "Bash")
_FOLDERS = ("a", "a/b", "..", "a/../..", "/etc", ".")


@cache
def bodies() -> st.SearchStrategy[Any]:
    """JSON values."""
    numbers = st.integers(-(2**63), 2**63) | st.floats(allow_nan=False, allow_infinity=False)
    leaves = st.none() | st.booleans() | numbers | st.text(max_size=30)
    return leaves | st.lists(leaves, max_size=2) | st.dictionaries(st.text(max_size=4), leaves, max_size=2)


def _pick(draw: st.DrawFn, values: Sequence[T]) -> T:
    """Cheaper than building a new strategy for each state."""
    return values[draw(st.integers(0, len(values) - 1))]


def _spec(draw: st.DrawFn, addresses: Sequence[str], toolkits: Sequence[str]) -> AgentSpec:
    def some(values: Sequence[str]) -> tuple[str, ...]:
        return tuple(_pick(draw, values) for _ in range(_pick(draw, (1, 2, 0)) if values else 0))

    fields: dict[str, Callable[[], Any]] = {
        "capabilities": lambda: some(addresses),
        "initial_message": lambda: draw(bodies()),
        "tools": lambda: some(_TOOLS),
        "toolkits": lambda: some(toolkits),
        "grants": lambda: some((*_TOOLS, *toolkits)),
        "permissions": lambda: {tool: _pick(draw, PERMISSIONS) for tool in some(_TOOLS)},
        "sandbox_dir": lambda: _pick(draw, _FOLDERS),
        "oneshot": lambda: True,
    }
    return AgentSpec("agent", engine="scripted", **{name: fields[name]() for name in some(list(fields))})


@st.composite
def specs(draw: st.DrawFn, addresses: Sequence[str] = (), toolkits: Sequence[str] = ()) -> AgentSpec:
    """Specs of scripted agents. Each sets few fields, so that many are permitted."""
    return _spec(draw, addresses, toolkits)


@st.composite
def commands(draw: st.DrawFn, state: State, by: Sequence[str] | None = None) -> cmd.Command:
    """A command from one of `by`, or from any live agent, aimed at addresses that it may or may not hold."""
    live = sorted(address for address, agent in state.agents.items() if not agent.ended)
    actor = _pick(draw, by or live or [USER])
    addresses = (*live, *sorted(state.agents), USER, "root/99")
    below = [address for address in live if is_below(address, actor)]
    toolkits = [name + suffix for name in state.settings.toolkits for suffix in ("", "__read")]

    def anyone() -> str:
        return _pick(draw, addresses)

    def child() -> str:
        return _pick(draw, below) if below and draw(st.integers(0, 3)) < 3 else anyone()

    def revoke() -> cmd.Command:
        holder = state.agents.get(address := child())
        held = sorted(key.rpartition(":")[2] for key in holder.held) if holder else []
        return cmd.Revoke(actor, address, _pick(draw, held or addresses))

    makers: list[Callable[[], cmd.Command]] = [
        *[lambda: cmd.Send(actor, anyone(), draw(bodies()), draw(st.booleans()))] * 3,
        *[lambda: cmd.Introduce(actor, child(), anyone())] * 3,
        *[lambda: cmd.Spawn(actor, _spec(draw, addresses, toolkits))] * 2,
        *[revoke] * 2,
        lambda: cmd.Call(actor, draw(bodies()), anyone()),
        lambda: cmd.GrantToolkits(actor, child(), (_pick(draw, toolkits or ["none"]),)),
        lambda: _pick(draw, (cmd.Interrupt, cmd.Terminate))(actor, child()),
        lambda: cmd.Recv(actor),
    ]
    return _pick(draw, makers)()
