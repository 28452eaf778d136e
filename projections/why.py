"""The chain of grants by which an agent can reach an address or use a tool, or why it cannot."""

from collections.abc import Iterable
from typing import Any

from conjure.effects.tools.catalog import BUILT_IN_TOOLS
from conjure.kernel import events as ev
from conjure.kernel.ids import USER, is_collector, lineage, owner_of, parent_of
from conjure.projections.describe import describe
from conjure.projections.holdings import (
    FOLLOWS,
    GIVE,
    HELD_BY_ALL,
    USE,
    Holdings,
    patterns_of,
    permission,
    toolkit_of,
)
from conjure.projections.inbox import find_labelled
from conjure.support.errors import ConfigError
from conjure.support.spelling import nearest

Link = dict[str, Any]
Finding = tuple[bool, str, list[Link]]


def why(events: Iterable[ev.Event], source: str, target: str) -> dict[str, Any]:
    """As things stand after `events`. An agent that has ended is judged by what it held at its end."""
    held, standing = Holdings(), dict[str, list[ev.ApprovalAnswered]]()
    answered: dict[tuple[str, str], int] = {}
    asking: dict[str, str] = {}
    for event in events:
        held.add(event)
        if isinstance(event, ev.Sent) and (event.on_right or event.kind == "reply"):
            answered[event.from_, event.to] = event.seq
        asking |= tools_asked(event)
        if isinstance(event, ev.ApprovalAnswered) and event.verdict not in ("once", "deny"):
            standing.setdefault(asking[event.call], []).append(event)
        if isinstance(event, ev.ApprovalLapsed):
            standing = {
                tool: [a for a in answers if a.call != event.call] for tool, answers in standing.items()
            }
        if isinstance(event, ev.ToolFinished):
            asking.pop(event.call, None)
    labels = {address: holder.birth.label for address, holder in held.agents.items()}
    agent = find_labelled(labels, source)
    kind, target = _target(held, labels, target)
    chain: list[Link]
    if agent == USER:
        allowed, reason, chain = True, "All authority starts with the user.", []
    elif kind == "address":
        allowed, reason, chain = _address(held, agent, target, answered.get((agent, target)))
    else:
        allowed, reason, chain = _tool(held, agent, target, standing.get(target.partition("(")[0], []))
    for address in dict.fromkeys((agent, target)):
        if (holder := held.agents.get(address)) and holder.end:
            reason += f" {address} ended at event {holder.end.seq}."
    return {"from": agent, "to": target, "kind": kind, "allowed": allowed, "reason": reason, "chain": chain}


def tools_asked(event: ev.Event) -> dict[str, str]:
    if isinstance(event, ev.CallFinished):
        return {f"{event.call}.{index}": use.name for index, use in enumerate(event.reply.tool_uses)}
    return {event.call: event.name} if isinstance(event, ev.ToolRequested) else {}


def _target(held: Holdings, labels: dict[str, str | None], typed: str) -> tuple[str, str]:
    tools = {*BUILT_IN_TOOLS, HELD_BY_ALL}
    toolkits = {*held.listings, *map(toolkit_of, held.settings.toolkits)}
    name = typed.removeprefix("tool:")
    if name.startswith(("Bash(", "Network(")) and name.endswith(")"):
        return "tool", name
    if (name in tools or toolkit_of(name) in toolkits) and typed not in labels.values():
        return "tool", name
    if is_collector(typed) and owner_of(typed) in labels:
        return "address", typed
    try:
        return "address", find_labelled(labels, typed)
    except ConfigError as error:
        meant = nearest(name, tools | toolkits)
        hint = f"Did you mean the tool {meant}?" if meant else "TO can also be a tool or a toolkit."
        raise ConfigError(f"{error} {hint}") from None


def _address(held: Holdings, agent: str, address: str, last_answer: int | None) -> Finding:
    grants = held.address_chain(agent, address)
    if grants is not None:
        links = [*_kinship(held, grants[0].granter if grants else agent, address), *map(_link, grants)]
        return True, f"{agent} holds the address {address}.", links
    lost = held.agents[agent].lost.get(address)
    reason = f"{agent} was never given the address {address}."
    if lost:
        reason = f"{agent} held the address {address} until event {lost.seq}."
    asked = any((r.asker, r.agent) == (address, agent) for r in held.requests.values())
    if asked or held.rights[agent, address] > 0:
        reason += f" It may only reply to what {address} sent it."
    elif last_answer is not None:
        reason += f" What it sent at event {last_answer} was a reply, which needs no grant."
    able = next((a for a in lineage(agent)[1:] if held.address_chain(a, address) is not None), USER)
    return False, f"{reason} The nearest that could introduce it is {able}.", [_link(lost)] if lost else []


def _kinship(held: Holdings, holder: str, address: str) -> list[Link]:
    """Where a chain starts: how its first holder has the address with no grant."""
    if holder == USER:
        return [{"seq": None, "text": f"{USER} holds every address"}]
    birth = held.agents[holder].birth
    if address == holder:
        return [{"seq": birth.seq, "text": f"{holder} was born with its own address"}]
    if address == parent_of(holder):
        return [{"seq": birth.seq, "text": f"{holder} was born with the address of its parent, {address}"}]
    if is_collector(address):
        return [{"seq": None, "text": f"{address} is the collector of a program that {holder} started"}]
    return [{"seq": held.agents[address].birth.seq, "text": f"{holder} spawned {address}, and so holds it"}]


def _tool(held: Holdings, agent: str, target: str, standing: list[ev.ApprovalAnswered]) -> Finding:
    """`target` may name one command or domain, as in `Bash(git push)`."""
    tool, bracket, subject = (target[:-1] if target.endswith(")") else target).partition("(")
    allowed, reason, chain = _whole_tool(held, agent, tool, standing)
    some = patterns_of(held.agents[agent].authority, tool)
    if not (some and held.has_tool(agent, tool)):
        return allowed, reason, chain
    for key, level in some.items():
        origin = [a for a in lineage(agent) if held.agents[a].authority.permissions.get(key) == level][-1]
        holder = held.agents[origin]
        event, by = (holder.changed, USER) if holder.changed else (holder.birth, parent_of(origin))
        chain.append({"seq": event.seq, "text": f"{by} set {key} to {level} for {origin}"})
    chain.sort(key=lambda link: link["seq"])
    if not bracket:
        opened = {"allow", *(["ask"] if tool == "Bash" else [])}.intersection(some.values())
        rules = ", ".join(f"{key}: {level}" for key, level in some.items())
        return allowed or bool(opened), f"{agent} has {rules}. For all else: {reason}", chain
    level = (
        held.level(agent, tool, subject)
        if tool == "Bash"
        else held.permission(agent, f"{tool}({subject.lower()})")
    )
    if level == "ask" and tool == "Bash":
        return True, f"{agent} may use {target} with the user's approval.", chain
    return level == "allow", f"{agent} may {'' if level == 'allow' else 'not '}use {target}.", chain


def _whole_tool(held: Holdings, agent: str, tool: str, standing: list[ev.ApprovalAnswered]) -> Finding:
    built_in = tool in BUILT_IN_TOOLS or tool == HELD_BY_ALL
    has, reason, chain = (_built_in if built_in else _outside)(held, agent, FOLLOWS.get(tool, tool))
    if not has:
        return False, reason, chain
    level = held.permission(agent, tool)
    above = None
    for address in reversed(lineage(agent)):
        holder = held.agents[address]
        if (own := held.permission(address, tool)) != (above or permission(ev.Authority(), tool)):
            event, by = (holder.changed, USER) if holder.changed else (holder.birth, parent_of(address))
            chain.append({"seq": event.seq, "text": f"{by} set {tool} to {own} for {address}"})
        above = own
    chain.sort(key=lambda link: link["seq"])
    if level == "deny":
        return False, f"{agent} holds {tool}, but its permission is deny.", chain
    if level == "allow" and (tool != "Bash" or held.settings.shell_confined):
        return True, f"{agent} may use {tool}.", chain
    lasting = [answer for answer in standing if answer.agent in (None, agent)]
    if whole := next((answer for answer in lasting if answer.subject is None), None):
        allowed = f"the user allowed it for the session at event {whole.seq}"
        return True, f"{agent} may use {tool}: {allowed}.", chain
    if held.settings.auto_approve:
        return True, f"{agent} may use {tool}: it would ask, but the session approves everything.", chain
    events = ", ".join(str(answer.seq) for answer in lasting)
    again = f" It may repeat what the user allowed for the session at event {events}." if lasting else ""
    return True, f"{agent} may use {tool} each time that the user approves.{again}", chain


def _built_in(held: Holdings, agent: str, tool: str) -> Finding:
    if tool == HELD_BY_ALL:
        return True, "", []
    chain: list[Link] = []
    for address in reversed(lineage(agent)):
        holder, giver = held.agents[address], parent_of(address)
        if tool not in holder.authority.tools + holder.authority.grants:
            return False, f"{agent} does not hold {tool}: {giver} did not give it to {address}.", chain
        only = "" if tool in holder.authority.tools else ", to pass on but not to use"
        chain.append({"seq": holder.birth.seq, "text": f"{giver} spawned {address} with {tool}{only}"})
    return held.has_tool(agent, tool), f"{agent} may pass {tool} on, but not use it.", chain


def _outside(held: Holdings, agent: str, tool: str) -> Finding:
    if grants := held.toolkit_chain(agent, tool, (USE,)):
        return True, "", [_link(grant) for grant in grants]
    if grants := held.toolkit_chain(agent, tool, (GIVE,)):
        return False, f"{agent} may pass {tool} on, but not use it.", [_link(grant) for grant in grants]
    for capability, lost in held.agents[agent].lost.items():
        if capability.startswith(USE) and held.covering([capability.removeprefix(USE)], tool):
            return False, f"{agent} held {tool} until event {lost.seq}.", [_link(lost)]
    able = next((a for a in lineage(agent)[1:] if held.toolkit_chain(a, tool, (USE, GIVE))), USER)
    return False, f"{agent} was never granted {tool}. The nearest that could grant it is {able}.", []


def _link(event: ev.Granted | ev.Revoked) -> Link:
    return {"seq": event.seq, "text": describe(event), "granter": event.granter, "holder": event.holder}
