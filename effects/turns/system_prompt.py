"""What an agent is told about itself. It names no address, so the workers of one map share it, and it is
fixed at the agent's first call, so that later requests extend that one."""

from datetime import UTC, datetime

from conjure.effects.turns.instructions import can_use_any, opening_instructions
from conjure.effects.turns.jobs import shown_body
from conjure.kernel.events import FolderListed
from conjure.kernel.ids import USE, toolkit_of
from conjure.kernel.rules import authority
from conjure.kernel.state import Agent, State
from conjure.support.values import as_text

_MAILING = frozenset(("Spawn", "Send", "Recv", "WaitFor"))
_READING = ("Read", "Grep", "Bash", "Glob")


def day_of(ts: int) -> str:
    return datetime.fromtimestamp(ts // 1_000_000, UTC).date().isoformat()


def reading_tool(d: State, agent: Agent) -> str | None:
    """The best tool that it has to look into its folder. Without one it is not told what is there."""
    return next((tool for tool in _READING if can_use_any(d, agent, tool)), None)


def system_prompt(d: State, agent: Agent, window: int) -> str:
    prompts, tools, profile = d.settings.prompts, agent.authority.tools, agent.profile
    opening = [prompts["date"].format(date=day_of(profile.ts))]
    if folder := _folder_of(d, agent):
        opening += [] if profile.scope else [prompts["acting"]]
        opening += [] if _opens_conversation(agent, folder) else [_described(d, agent, folder)]
    parts = [" ".join(opening)]
    parts += [prompts["tree"]] if _MAILING.intersection(tools) else []
    spawning = {"Spawn", "Call", *d.settings.members.get("combinator", ())}
    parts += [prompts["spec"]] if spawning.intersection(tools) else []
    parts += [prompts["worker"]] if _is_given_json(d, agent) else []
    if "missing" in prompts and (missing := _missing_toolkits(d, agent)):
        parts.append(prompts["missing"].format(toolkits=", ".join(missing)))
    parts += filter(None, [opening_instructions(d, agent, window)])
    parts.append(profile.role_prompt)
    if profile.output_schema is not None:
        parts.append(f"{prompts['schema']}\n{as_text(profile.output_schema)}")
    return "\n\n".join(parts)


def _missing_toolkits(d: State, agent: Agent) -> list[str]:
    names = dict.fromkeys(map(toolkit_of, authority.selectors(agent, USE)))
    return [name for name in names if (listing := d.toolkits.get(name)) and listing.error]


def _is_given_json(d: State, agent: Agent) -> bool:
    inbox = d.mailboxes[agent.id].inbox
    return bool(agent.profile.scope and inbox) and isinstance(shown_body(d, d.messages[inbox[0]]), dict)


def folder_note(d: State, agent: Agent) -> str | None:
    folder = _folder_of(d, agent)
    return f"[{_described(d, agent, folder)}]" if folder and _opens_conversation(agent, folder) else None


def _opens_conversation(agent: Agent, folder: FolderListed) -> bool:
    """A small model acts on a message, and overlooks the system prompt. A worker should act on its job."""
    return bool(folder.entries) and not agent.profile.scope


def _described(d: State, agent: Agent, folder: FolderListed) -> str:
    prompts, entries = d.settings.prompts, [*folder.entries, *([] if folder.complete else ["and more"])]
    parts = [prompts["folder"].format(name=folder.name)]
    if folder.entries:
        parts.append(prompts["files"].format(entries=", ".join(entries), tool=reading_tool(d, agent)))
        parts += [prompts["helpers"]] if can_use_any(d, agent, "AgentMap") else []
        parts += [prompts["commands"]] if can_use_any(d, agent, "Bash") else []
    return " ".join(parts)


def _folder_of(d: State, agent: Agent) -> FolderListed | None:
    if agent.profile.engine != "api" or not reading_tool(d, agent):
        return None  # an outside engine looks for itself
    return d.conversations[agent.id].folder or d.folders.get(agent.authority.folder)
