"""Who can reach whom: its kin, and those that it was introduced to."""

from collections.abc import Iterator

from conjure.kernel.ids import GIVE, ROOT, USE, USER, are_kin, is_below, is_collector, owner_of, parent_of
from conjure.kernel.rules.transaction import refuse
from conjure.kernel.state import Agent, State
from conjure.support.errors import RefusedError
from conjure.support.wording import say


def actor(d: State, by: str) -> Agent | None:
    """The live agent in whose name `by` acts, or None for the user."""
    if by == USER:
        return None
    agent = d.agents.get(owner_of(by))
    if agent is None or agent.ended or (by != agent.id and by not in d.programs):
        refuse("ended.actor", given=by)
    return agent


def descendants(d: State, top: Agent) -> Iterator[Agent]:
    """The live ones, parents first."""
    for number in range(1, top.children + 1):
        if (child := d.agents.get(f"{top.id}/{number}")) and not child.ended:
            yield child
            yield from descendants(d, child)


def subtree(d: State, top: Agent) -> tuple[str, ...]:
    return (top.id, *(agent.id for agent in descendants(d, top)))


def exists(d: State, address: str) -> bool:
    """Whether it was ever born. Ids are counted, so that can be told of one that has left the state."""
    if address in d.mailboxes:
        return True
    above, mark, number = address.rpartition("#" if is_collector(address) else "/")
    if not (d.pruned and number.isascii() and number.isdigit() and number[0] != "0" and len(address) < 200):
        return False
    if (parent := d.agents.get(above)) is None:
        return not is_collector(above) and exists(d, above)
    return int(number) <= (parent.children if mark == "/" else parent.programs_started)


def is_live(d: State, address: str) -> bool:
    agent = d.agents.get(address)
    return not agent.ended if agent else address == USER or address in d.programs


def current_request(d: State, agent: Agent) -> str | None:
    if agent.turn and agent.turn.caller in agent.serving:
        return agent.turn.caller
    return agent.serving[-1] if agent.serving else None


def reads_as_address(label: str) -> bool:
    return label in ("self", "parent", "caller", ROOT) or label.startswith(("@", f"{ROOT}/", f"{ROOT}#"))


def resolve(d: State, by: str, name: str) -> str:
    """An id for `self`, `parent`, `caller` or a child's or sibling's label. It grants nothing."""
    if name in d.mailboxes:
        return name
    owner = owner_of(by)
    if name == "self":
        return owner
    if name == "parent":
        return parent_of(owner)
    if name == "caller" and (agent := d.agents.get(owner)):
        asked = current_request(d, agent) or (agent.turn and (agent.turn.caller or agent.turn.mail[-1]))
        return d.messages[asked].from_ if asked else parent_of(owner)
    if by == USER:
        matches = [d.labels[key] for key in d.labels if key.partition(" ")[2] == name]
        return matches[0] if len(matches) == 1 else name
    sibling = d.labels.get(f"{parent_of(owner)} {name}")
    return d.labels.get(f"{owner} {name}") or (sibling if sibling and holds(d, by, sibling) else name)


def holds(d: State, by: str, address: str) -> bool:
    if not exists(d, address):
        return False
    owner = owner_of(by)
    if by == USER or are_kin(owner, address) or address in d.agents[owner].held:
        return True
    return by != owner and address in d.agents and d.agents[address].profile.scope == by


def unreachable(d: State, by: str, name: str) -> RefusedError:
    """It reads the same whether or not the address exists."""
    if (agent := d.agents.get(owner_of(by))) is None:
        return RefusedError(say("no_capability.no_agent", given=name), code="no_capability")
    children = (f"{agent.id}/{number}" for number in range(agent.children, max(agent.children - 50, 0), -1))
    granted = sorted(key for key in agent.held if not key.startswith((USE, GIVE)))
    parent = parent_of(agent.id)
    known = ", ".join([key for key in (parent, *granted, *children) if is_live(d, key)][:8])
    key = "no_capability.unreachable_by_root" if parent == USER else "no_capability.unreachable"
    return RefusedError(
        say(key, agent=agent.id, given=name, known=known, parent=parent), code="no_capability"
    )


def below(d: State, by: str, name: str, verb: str, *, or_self: bool = False) -> str:
    """The address of a descendant, which may have ended."""
    actor(d, by)
    address, owner = resolve(d, by, name), owner_of(by)
    is_own = is_below(address, owner) or (or_self and address == owner)
    if not is_own or is_collector(address) or not exists(d, address):
        if by == USER:
            raise unreachable(d, by, name)
        refuse("no_capability.descendant", agent=owner, verb=verb, given=name)
    return address


def descendant(d: State, by: str, name: str, verb: str) -> Agent:
    if not is_live(d, address := below(d, by, name, verb)):
        refuse("ended.target", agent=owner_of(by), verb=verb, address=address)
    return d.agents[address]


def isolated_below(d: State, by: str, name: str) -> Agent:
    """A descendant with a copy of its own. It may have ended, since its files are in the record."""
    if (agent := d.agents.get(address := below(d, by, name, "reach the files of"))) is None:
        refuse("ended.long_ago", address=address)
    if agent.authority.copy != address:
        refuse("bad_call.shared", address=address)
    return agent
