"""Who holds what, worked out from the events alone.

This shares no code with the kernel's rules or its fold, on purpose: it is the second opinion that `audit` and
`why` rest on. A grant counts only while the chain behind it stands, whether or not the log revoked it.
"""

from collections import Counter
from fnmatch import fnmatchcase

from attrs import Factory, define, frozen

from conjure.effects.tools.catalog import ASK_BY_DEFAULT
from conjure.kernel import events as ev
from conjure.kernel.ids import USER, are_kin, is_below, owner_of, parent_of
from conjure.kernel.spec import PERMISSIONS, Settings
from conjure.support.shell_commands import read_command
from conjure.support.urls import domain_of, host_and_port

USE, GIVE = "toolkit:", "grant:"
HELD_BY_ALL = "ReadOutput"
FOLLOWS = {"Changes": "Read", "Merge": "Write"}


@define
class Holder:
    birth: ev.Spawned
    authority: ev.Authority
    grants: dict[str, dict[str, ev.Granted]] = Factory(dict)  # by capability, then granter
    lost: dict[str, ev.Revoked] = Factory(dict)
    children: int = 0
    end: ev.Terminated | None = None
    changed: ev.Reauthorized | None = None


@frozen
class OpenRequest:
    asker: str
    agent: str


class Holdings:
    def __init__(self) -> None:
        self.settings = Settings()
        self.agents: dict[str, Holder] = {}
        self.collectors: set[str] = set()
        self.requests: dict[str, OpenRequest] = {}
        self.rights: Counter[tuple[str, str]] = Counter()  # (holder, sender): notes that it may answer
        self.listings: dict[str, ev.ToolkitListed] = {}

    def add(self, e: ev.Event) -> None:
        match e:
            case ev.Sent(kind="request" | "question"):
                self.requests[e.id] = OpenRequest(e.from_, e.to)
            case ev.Sent(kind="note", on_right=True):
                self.rights[e.from_, e.to] -= 1
            case ev.Sent(kind="note"):
                self.rights[e.to, e.from_] += 1
            case ev.Sent(kind="reply" | "failure"):
                self.requests.pop(e.in_reply_to or "", None)
            case ev.RequestDropped():
                self.requests.pop(e.request, None)
            case ev.Spawned():
                parent = self.agents.get(parent_of(e.agent))
                self.agents[e.agent] = Holder(
                    e, e.authority or (parent.authority if parent else ev.Authority())
                )
                if parent:
                    parent.children += 1
            case ev.Reauthorized():
                self.agents[e.agent].authority, self.agents[e.agent].changed = e.authority, e
            case ev.Terminated():
                for address in e.agents:
                    self.agents[address].end = e
            case ev.Granted():
                self.agents[e.holder].grants.setdefault(e.capability, {})[e.granter] = e
            case ev.Revoked():
                holder = self.agents[e.holder]
                del holder.grants[e.capability][e.granter]
                holder.lost[e.capability] = e
            case ev.ProgramStarted():
                self.collectors.add(e.program)
            case ev.ProgramEnded():
                self.collectors.remove(e.program)
            case ev.ToolkitListed():
                self.listings[e.toolkit] = e
            case ev.Configured():
                self.settings = e.settings

    def is_live(self, address: str) -> bool:
        holder = self.agents.get(address)
        return holder.end is None if holder else address == USER or address in self.collectors

    def address_chain(self, by: str, address: str) -> list[ev.Granted] | None:
        """The grants through which `by` holds an address, oldest first. Empty if the tree gives it."""
        owner = owner_of(by)
        if by == USER or are_kin(owner, address) or self.scope_of(address) == by:
            return []
        for grant in self.agents[owner].grants.get(address, {}).values():
            if (chain := self.backing(grant)) is not None:
                return [*chain, grant]
        return None

    def toolkit_chain(self, holder: str, wanted: str, kinds: tuple[str, ...]) -> list[ev.Granted] | None:
        """The grants through which `holder` has a tool, a bundle or a toolkit, oldest first."""
        chains = {}
        for capability, grants in self.agents[holder].grants.items():
            selector = capability.partition(":")[2]
            if capability.startswith(kinds) and toolkit_of(selector) == toolkit_of(wanted):
                for grant in grants.values():
                    if (chain := self.backing(grant)) is not None:
                        chains[selector] = [*chain, grant]
        needed = self.covering(list(chains), wanted)
        return list(dict.fromkeys(link for selector in needed for link in chains[selector])) or None

    def backing(self, grant: ev.Granted) -> list[ev.Granted] | None:
        """The chain by which the granter has what it gave."""
        granter, capability = grant.granter, grant.capability
        if granter == USER:
            return []
        if not is_below(grant.holder, granter):
            return None
        if capability.startswith((USE, GIVE)):
            return self.toolkit_chain(granter, capability.partition(":")[2], (USE, GIVE))
        if owner_of(self.scope_of(capability) or "") == granter:  # a worker of one of its own programs
            return []
        return self.address_chain(granter, capability)

    def covering(self, held: list[str], wanted: str) -> list[str]:
        """Those of the held selectors that add up to the wanted one, or none if they do not."""
        toolkit = toolkit_of(wanted)
        if whole := [selector for selector in held if selector in (wanted, toolkit)]:
            return whole[:1]
        needed = self._selected(wanted) if wanted != toolkit else set()
        useful = [selector for selector in held if self._selected(selector) & needed]
        return useful if needed <= {name for selector in useful for name in self._selected(selector)} else []

    def _selected(self, selector: str) -> set[str]:
        listing, bundle = self.listings.get(toolkit_of(selector)), selector.partition("/")[2]
        tools = listing.tools if listing else ()
        return {
            tool.name for tool in tools if selector in (tool.name, tool.own_name) or bundle in tool.bundles
        }

    def scope_of(self, address: str) -> str | None:
        holder = self.agents.get(address)
        return holder.birth.scope if holder else None

    def has_tool(self, agent: str, tool: str) -> bool:
        if "__" in tool:
            return self.toolkit_chain(agent, tool, (USE,)) is not None
        return tool == HELD_BY_ALL or FOLLOWS.get(tool, tool) in self.agents[agent].authority.tools

    def level(self, by: str, tool: str, command: object = None) -> str:
        """`allow`, `ask` or `deny`, before any approval. For a fetch, `command` is its URL."""
        agent = owner_of(by)
        held = self.agents[agent].authority
        if tool in FOLLOWS and by != agent:  # a program, for what its workers wrote
            writing = {"Write", "Edit", "Bash"}.intersection(held.tools + held.grants)
            levels = [permission(held, name) for name in writing] + ["ask"] * bool(writing)
            return "allow" if tool == "Changes" else max(levels, key=PERMISSIONS.index, default="deny")
        if not self.has_tool(agent, tool):
            return "deny"
        level = self.permission(agent, tool)
        if tool == "WebFetch" and level != "deny" and domain_of(command):
            call = f"Network({':'.join(map(str, host_and_port(command)))})"
            levels = [said for key, said in patterns_of(held, "Network").items() if _covers(key, call)]
            if (
                "Network" in held.tools
                and tool not in held.permissions
                and permission(held, "Network") == "allow"
            ):
                level = "allow"
            return min(levels, key=PERMISSIONS.index, default="deny" if held.listed_domains_only else level)
        if tool == "Bash" and isinstance(command, str) and patterns_of(held, tool):
            line = read_command(command)
            limits = {key: limit for key, limit in patterns_of(held, tool).items() if limit != "allow"}
            levels = [permission(held, f"Bash({part})") for part in line.parts] or [level]
            levels += [limits[key] for key in limits for run in line.wrapped if _covers(key, f"Bash({run})")]
            levels += [level, *(["ask"] if limits else [])] if line.is_opaque else []
            levels += ["ask" for key in limits for text in line.beginnings if _could_become(key, text)]
            level = min(levels, key=PERMISSIONS.index)
        return "ask" if (tool, level, self.settings.shell_confined) == ("Bash", "allow", False) else level

    def permission(self, agent: str, tool: str) -> str:
        """The stricter of what is set under the tool's alias and under its own name."""
        authority, listing = self.agents[agent].authority, self.listings.get(toolkit_of(tool))
        names = next(((t.name, t.own_name) for t in listing.tools if t.name == tool), ()) if listing else ()
        levels = [level for name, level in authority.permissions.items() if name in names]
        return min(levels, key=PERMISSIONS.index, default=permission(authority, tool))

    def may_run(self, agent: str, model: str) -> bool:
        policies = (self.settings.allow, *self.agents[agent].authority.models)
        return all(any(fnmatchcase(model, pattern) for pattern in policy) for policy in policies)


def toolkit_of(selector: str) -> str:
    return selector.split("/")[0].split("__")[0]


def permission(authority: ev.Authority, tool: str) -> str:
    given, (name, _, subject) = authority.permissions, tool.partition("(")
    if name == "Bash" and subject.endswith(":*)") and " " not in subject:
        tool = f"{tool[:-3]} *)"
    if subject:
        matching = (level for key, level in given.items() if _covers(key, tool))
        return min(matching, key=PERMISSIONS.index, default=permission(authority, name))
    if tool in FOLLOWS:
        level = permission(authority, FOLLOWS[tool])
        return level if level == "deny" else given.get(tool, level)
    for key in (tool, toolkit_of(tool)):
        if key in authority.permissions:
            return authority.permissions[key]
    return "ask" if tool in ASK_BY_DEFAULT else "allow"


def patterns_of(authority: ev.Authority, tool: str) -> dict[str, str]:
    return {key: level for key, level in authority.permissions.items() if key.startswith(f"{tool}(")}


def _could_become(key: str, beginning: str) -> bool:
    """Whether a command that goes on from `beginning` in an unknown way could match a pattern for Bash."""
    pattern = key.removeprefix("Bash(")[:-1]
    forms = [f"{pattern[:-2]} *", *[pattern] * (" " in pattern)] if pattern.endswith(":*") else [pattern]
    for form in forms:
        fixed = f"{form} ".split("*")[0]
        if fixed[: len(beginning)] == beginning or ("*" in form and beginning[: len(fixed)] == fixed):
            return True
    return False


def _covers(key: str, call: str) -> bool:
    pattern = key.replace("[", "[[]").replace("?", "[?]")
    if key.startswith("Network("):
        host = f"{call.rpartition(':')[0]})" if call.rpartition(":")[2][:-1].isdigit() else call
        return fnmatchcase(call, pattern) or fnmatchcase(host, pattern)
    forms = [pattern] * (" " in key or not key.endswith(":*)"))
    forms += [f"{pattern[:-3]} *)", f"{pattern[:-3]})"] if key.endswith((" *)", ":*)")) else []
    return any(fnmatchcase(call, form) for form in forms)
