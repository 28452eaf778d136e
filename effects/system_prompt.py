"""What an agent is told about itself. It names no address, so the workers of one map share it, and it is
fixed at the agent's first call, so that later requests extend that one."""

from datetime import UTC, datetime

from conjure.kernel.draft import Draft
from conjure.kernel.rules import authority
from conjure.kernel.spec import TOOL_GROUPS
from conjure.kernel.state import Agent
from conjure.kernel.values import as_text

_MAILING = frozenset(("Spawn", "Send", "Recv", "WaitFor"))
_SPAWNING = frozenset(("Spawn", "Call", *TOOL_GROUPS["combinator"]))
_READING = ("Read", "Grep", "Bash", "Glob")


def day_of(ts: int) -> str:
    return datetime.fromtimestamp(ts // 1_000_000, UTC).date().isoformat()


def reading_tool(agent: Agent) -> str | None:
    """The best tool that it has to look into its folder. Without one it is not told what is there."""
    held = agent.authority
    return next((t for t in _READING if t in held.tools and authority.permission(held, t) != "deny"), None)


def system_prompt(d: Draft, agent: Agent) -> str:
    prompts, tools, profile = d.settings.prompts, agent.authority.tools, agent.profile
    parts = [" ".join([prompts["date"].format(date=day_of(profile.ts)), *_about_folder(d, agent)])]
    parts += [prompts["tree"]] if _MAILING.intersection(tools) else []
    parts += [prompts["spec"]] if _SPAWNING.intersection(tools) else []
    parts += [prompts["worker"]] if _is_given_json(d, agent) else []
    parts.append(profile.role_prompt)
    if profile.output_schema is not None:
        parts.append(f"{prompts['schema']}\n{as_text(profile.output_schema)}")
    return "\n\n".join(parts)


def _is_given_json(d: Draft, agent: Agent) -> bool:
    inbox = d.mailboxes[agent.id].inbox
    return bool(agent.profile.scope and inbox) and isinstance(d.messages[inbox[0]].body, dict)


def _about_folder(d: Draft, agent: Agent) -> list[str]:
    if agent.profile.engine != "api" or not (tool := reading_tool(agent)):
        return []  # an outside engine looks for itself
    if not (folder := d.conversations[agent.id].folder or d.folders.get(agent.authority.workspace)):
        return []
    prompts, entries = d.settings.prompts, [*folder.entries, *([] if folder.complete else ["and more"])]
    about = prompts["folder"].format(name=folder.name, entries=", ".join(entries) or "nothing yet")
    return [f"{about}.", *([prompts["files"].format(tool=tool)] if entries and tool != "Glob" else [])]
