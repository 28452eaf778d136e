"""Who holds what. Authority comes from the parent, only ever narrows, and flows only down the tree."""

from collections.abc import Iterable, Iterator

from conjure.kernel import commands as cmd
from conjure.kernel import events as ev
from conjure.kernel.draft import Draft
from conjure.kernel.ids import USER, are_kin, is_below, is_collector, is_within, owner_of, parent_of
from conjure.kernel.models import ToolSchema, is_allowed
from conjure.kernel.rules.transaction import Transaction, refuse, rule
from conjure.kernel.spec import (
    ASK_BY_DEFAULT,
    BUILT_IN_TOOLS,
    PERMISSIONS,
    TOOL_GROUPS,
)
from conjure.kernel.spelling import did_you_mean
from conjure.kernel.state import Agent
from conjure.kernel.values import clip

USE, GIVE = "toolkit:", "grant:"
PAGER = "ReadOutput"  # reads only what the agent was already sent in part, so everyone holds it


def actor(d: Draft, by: str) -> Agent | None:
    """The live agent in whose name `by` acts, or None for the user."""
    if by == USER:
        return None
    agent = d.agents.get(owner_of(by))
    if agent is None or agent.ended or (by != agent.id and by not in d.programs):
        refuse("ended", f"{clip(by, 80)} has ended or never existed, so nothing can be done in its name.")
    return agent


def descendants(d: Draft, top: Agent) -> Iterator[Agent]:
    """The live ones, parents first."""
    for number in range(1, top.children + 1):
        child = d.agents[f"{top.id}/{number}"]
        if not child.ended:
            yield child
            yield from descendants(d, child)


# Addresses


def current_request(d: Draft, agent: Agent) -> str | None:
    if agent.turn and agent.turn.caller in agent.serving:
        return agent.turn.caller
    return agent.serving[-1] if agent.serving else None


def resolve(d: Draft, by: str, name: str) -> str:
    """An id for `self`, `parent`, `caller` or a child's or sibling's label. It grants nothing."""
    owner = owner_of(by)
    if name == "self":
        return owner
    if name == "parent":
        return parent_of(owner)
    if name == "caller" and (agent := d.agents.get(owner)):
        asked = current_request(d, agent) or (agent.turn and (agent.turn.caller or agent.turn.mail[-1]))
        return d.messages[asked].from_ if asked else parent_of(owner)
    if name in d.mailboxes:
        return name
    if by == USER:
        matches = [d.labels[key] for key in d.labels.ids() if key.partition(" ")[2] == name]
        return matches[0] if len(matches) == 1 else name
    sibling = d.labels.get(f"{parent_of(owner)} {name}")
    return d.labels.get(f"{owner} {name}") or (sibling if sibling and holds(d, by, sibling) else name)


def holds(d: Draft, by: str, address: str) -> bool:
    if address not in d.mailboxes:
        return False
    owner = owner_of(by)
    if by == USER or are_kin(owner, address) or address in d.agents[owner].held:
        return True
    return by != owner and address in d.agents and d.agents[address].profile.scope == by


def is_live(d: Draft, address: str) -> bool:
    return address == USER or (
        address in d.programs if is_collector(address) else not d.agents[address].ended
    )


def unreachable(d: Draft, by: str, name: str) -> str:
    """It reads the same whether or not the address exists."""
    name, agent = clip(name, 80), d.agents.get(owner_of(by))
    if agent is None:
        return f"There is no agent {name}. `conjure tree` lists the agents."
    children = (f"{agent.id}/{number}" for number in range(agent.children, max(agent.children - 50, 0), -1))
    granted = sorted(key for key in agent.held if not key.startswith((USE, GIVE)))
    parent = parent_of(agent.id)
    known = ", ".join([key for key in (parent, *granted, *children) if is_live(d, key)][:8])
    advice = "" if parent == USER else f" Ask {parent} for an introduction."
    return f"{agent.id} cannot reach {name}: it was never given that address. It can reach {known}.{advice}"


def descendant(d: Draft, by: str, name: str, verb: str, *, or_self: bool = False, live: bool = True) -> Agent:
    actor(d, by)
    address, owner = resolve(d, by, name), owner_of(by)
    agent = d.agents.get(address)
    if agent is None or not (is_below(address, owner) or (or_self and address == owner)):
        if by == USER:
            refuse("no_capability", unreachable(d, by, name))
        refuse(
            "no_capability", f"{owner} cannot {verb} {clip(name, 80)}: that is not one of its descendants."
        )
    if live and agent.ended:
        refuse("ended", f"{owner} cannot {verb} {address}: it has ended.")
    return agent


def grant_address(tx: Transaction, by: str, holder: str, name: str) -> None:
    d, address = tx.d, resolve(tx.d, by, name)
    if not holds(d, by, address):
        refuse("no_capability", unreachable(d, by, name))
    if not is_live(d, address):
        refuse("ended", f"{address} has ended, so nobody can be introduced to it.")
    if not are_kin(holder, address):
        _grant(tx, holder, address, owner_of(by))


def _grant(tx: Transaction, holder: str, capability: str, granter: str) -> None:
    if granter not in tx.d.agents[holder].held.get(capability, ()):
        tx.emit(ev.Granted(holder, capability, granter))


@rule(cmd.Introduce)
def introduce(tx: Transaction, c: cmd.Introduce) -> None:
    grant_address(tx, c.by, descendant(tx.d, c.by, c.child, "introduce").id, c.capability)


@rule(cmd.Revoke)
def revoke(tx: Transaction, c: cmd.Revoke) -> None:
    d, owner = tx.d, owner_of(c.by)
    holder = descendant(d, c.by, c.child, "revoke from")
    names = (resolve(d, c.by, c.capability), USE + c.capability, GIVE + c.capability)
    grants = [(name, by) for name in names for by in holder.held.get(name, ()) if is_within(by, owner)]
    if not grants:
        refuse(
            "not_granted", f"{holder.id} has no grant of {clip(c.capability, 80)} that {owner} could revoke."
        )
    for name, granter in grants:
        tx.emit(ev.Revoked(holder.id, name, granter))
    revoke_unbacked(tx, holder)


def revoke_unbacked(tx: Transaction, top: Agent) -> None:
    """Ends each grant below `top` whose granter no longer has what it gave."""
    d = tx.d
    for agent in descendants(d, top):  # parents first, so that each granter is already up to date
        for name, granters in sorted(agent.held.items()):
            for granter in granters:
                if not _can_give(d, granter, name):
                    tx.emit(ev.Revoked(agent.id, name, granter))


def _can_give(d: Draft, granter: str, capability: str) -> bool:
    if capability.startswith((USE, GIVE)):
        return can_give_toolkit(d, granter, capability.partition(":")[2])
    return holds(d, granter, capability)


# Toolkits


def toolkit_of(selector: str) -> str:
    return selector.partition("/")[0].partition("__")[0]


def selectors(agent: Agent, *kinds: str) -> list[str]:
    return sorted({key.partition(":")[2] for key in agent.held if key.startswith(kinds)})


def selected_tools(d: Draft, selector: str) -> list[ToolSchema]:
    listing, bundle = d.toolkits.get(toolkit_of(selector)), selector.partition("/")[2]
    tools = listing.tools if listing else ()
    if bundle:
        return [tool for tool in tools if bundle in tool.bundles]
    return [tool for tool in tools if "__" not in selector or selector in (tool.name, tool.own_name)]


def unmatched(d: Draft, names: Iterable[str]) -> str | None:
    """What is wrong with the first selector or permission that names nothing in its listed toolkit."""
    for name in names:
        listing = d.toolkits.get(toolkit := toolkit_of(name))
        if name != toolkit and listing and not listing.error and not selected_tools(d, name):
            known = [tool.own_name or tool.name for tool in listing.tools]
            known += [f"{toolkit}/{bundle}" for tool in listing.tools for bundle in tool.bundles]
            hint = did_you_mean(name, known) or f" It has: {clip(', '.join(dict.fromkeys(known)), 300)}."
            return f"{clip(name, 80)} matches no tool of the toolkit {toolkit}.{hint}"
    return None


def misnamed(d: Draft, agent: Agent) -> str | None:
    """A slip in a name would leave allowed what its writer meant to deny, so the agent may not act."""
    held = selectors(agent, USE)
    toolkits = set(map(toolkit_of, held))
    return unmatched(d, [*(key for key in agent.authority.permissions if toolkit_of(key) in toolkits), *held])


def covers(d: Draft, held: Iterable[str], wanted: str) -> bool:
    toolkit = toolkit_of(wanted)
    mine = [selector for selector in held if toolkit_of(selector) == toolkit]
    if wanted in mine or toolkit in mine:
        return True
    needed = {tool.name for tool in selected_tools(d, wanted)} if wanted != toolkit else set()
    return bool(needed) and needed <= {tool.name for selector in mine for tool in selected_tools(d, selector)}


def givable_toolkits(d: Draft, granter: str) -> list[str]:
    return list(d.settings.toolkits) if granter == USER else selectors(d.agents[granter], USE, GIVE)


def can_give_toolkit(d: Draft, granter: str, selector: str) -> bool:
    return covers(d, givable_toolkits(d, granter), selector)


def check_toolkit(d: Draft, granter: str, selector: str) -> None:
    if "/" in selector and "__" in selector:
        refuse(
            "bad_spec",
            f"{clip(selector, 80)} mixes two forms. Write toolkit, toolkit/bundle or toolkit__tool.",
        )
    if not can_give_toolkit(d, granter, selector):
        have = givable_toolkits(d, granter)
        remedy = "Add it to the config." if granter == USER else "It can ask for more with RequestToolkits."
        offer = ", ".join(have) or "none"
        refuse(
            "no_capability",
            f"{granter} cannot grant the toolkit {clip(selector, 80)}. It has: {offer}. {remedy}",
        )


def grant_toolkit(tx: Transaction, by: str, holder: str, selector: str, kind: str = USE) -> None:
    check_toolkit(tx.d, owner_of(by), selector)
    _grant(tx, holder, kind + selector, owner_of(by))


@rule(cmd.GrantToolkits)
def grant_toolkits(tx: Transaction, c: cmd.GrantToolkits) -> None:
    holder = descendant(tx.d, c.by, c.child, "grant toolkits to")
    for selector in c.toolkits:
        grant_toolkit(tx, c.by, holder.id, selector)


# Tools, permissions and models


def can_use(d: Draft, agent: Agent, tool: str) -> bool:
    if tool in BUILT_IN_TOOLS or "__" not in tool:
        return tool in agent.authority.tools or tool == PAGER
    return covers(d, selectors(agent, USE), tool)


def permission(authority: ev.Authority, tool: str, own_name: str | None = None) -> str:
    """If both of a tool's names have an entry, the stricter one holds."""
    given = authority.permissions
    if own_name and own_name in given:
        return min(given[own_name], given.get(tool, "allow"), key=PERMISSIONS.index)
    return given.get(tool) or given.get(toolkit_of(tool)) or ("ask" if tool in ASK_BY_DEFAULT else "allow")


def may_run(authority: ev.Authority, d: Draft, model: str) -> bool:
    lists = (d.settings.allow, *authority.models)
    return all(is_allowed(model, patterns) for patterns in lists)


def is_built_in(name: str) -> bool:
    return name in BUILT_IN_TOOLS or name in TOOL_GROUPS
