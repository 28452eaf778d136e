"""Grants flow only down the tree, and each lasts only while its granter has what it gave."""

from conjure.kernel import commands as cmd
from conjure.kernel import events as ev
from conjure.kernel.ids import GIVE, USE, USER, are_kin, is_within, owner_of
from conjure.kernel.rules import addresses, authority
from conjure.kernel.rules.transaction import Transaction, refuse, rule
from conjure.kernel.state import Agent, State


@rule(cmd.Introduce)
def introduce(tx: Transaction, c: cmd.Introduce) -> None:
    grant_address(tx, c.by, addresses.descendant(tx.d, c.by, c.child, "introduce").id, c.capability)


def grant_address(tx: Transaction, by: str, holder: str, name: str) -> None:
    d, address = tx.d, addresses.resolve(tx.d, by, name)
    if not addresses.holds(d, by, address):
        raise addresses.unreachable(d, by, name)
    if not addresses.is_live(d, address):
        refuse("ended.introduce", address=address)
    if not are_kin(holder, address):
        _grant(tx, holder, address, owner_of(by))


@rule(cmd.GrantToolkits)
def grant_toolkits(tx: Transaction, c: cmd.GrantToolkits) -> None:
    holder = addresses.descendant(tx.d, c.by, c.child, "grant toolkits to")
    for selector in c.toolkits:
        grant_toolkit(tx, c.by, holder.id, selector)


def grant_toolkit(tx: Transaction, by: str, holder: str, selector: str, kind: str = USE) -> None:
    check_toolkit(tx.d, owner_of(by), selector)
    _grant(tx, holder, kind + selector, owner_of(by))


def check_toolkit(d: State, granter: str, selector: str) -> None:
    if "/" in selector and "__" in selector:
        refuse("bad_spec.selector", given=selector)
    if not authority.can_give_toolkit(d, granter, selector):
        held = ", ".join(authority.givable_toolkits(d, granter)) or "none"
        key = "no_capability.users_toolkit" if granter == USER else "no_capability.toolkit"
        refuse(key, agent=granter, given=selector, held=held)


def _grant(tx: Transaction, holder: str, capability: str, granter: str) -> None:
    if granter not in tx.d.agents[holder].held.get(capability, ()):
        tx.emit(ev.Granted(holder, capability, granter))


@rule(cmd.Revoke)
def revoke(tx: Transaction, c: cmd.Revoke) -> None:
    d, owner = tx.d, owner_of(c.by)
    holder = addresses.descendant(d, c.by, c.child, "revoke from")
    names = (addresses.resolve(d, c.by, c.capability), USE + c.capability, GIVE + c.capability)
    grants = [(name, by) for name in names for by in holder.held.get(name, ()) if is_within(by, owner)]
    if not grants:
        refuse("not_granted", holder=holder.id, given=c.capability, agent=owner)
    for name, granter in grants:
        tx.emit(ev.Revoked(holder.id, name, granter))
    revoke_unbacked(tx, holder)


def revoke_unbacked(tx: Transaction, top: Agent) -> None:
    """Ends each grant below `top` whose granter no longer has what it gave."""
    for agent in addresses.descendants(tx.d, top):  # parents first, so that each granter is up to date
        for name, granters in sorted(agent.held.items()):
            for granter in granters:
                if not _can_give(tx.d, granter, name):
                    tx.emit(ev.Revoked(agent.id, name, granter))


def _can_give(d: State, granter: str, capability: str) -> bool:
    if capability.startswith((USE, GIVE)):
        return authority.can_give_toolkit(d, granter, capability.partition(":")[2])
    return addresses.holds(d, granter, capability)
