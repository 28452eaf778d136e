"""A project's AGENTS.md and CLAUDE.md, as an agent is shown them. Their text comes from the log."""

import posixpath
from collections.abc import Mapping

from conjure.kernel.rules import authority
from conjure.kernel.state import Agent, ModelReply, State

NAMES = ("AGENTS.md", "CLAUDE.md")
MAX_BYTES = 32 * 1024  # for the agent's folder and those above it, and as much again for all below
MAX_SUBFOLDERS = 64
CUT = "\n[Cut here for length. The file has the rest.]"
_READING = ("Read", "Grep", "Bash")
_BY_PATH = ("Read", "Write", "Edit")


def works_on_files(d: State, agent: Agent) -> bool:
    model = d.models.get(agent.profile.model or "")
    return not (model and model.own_files) and can_use_any(d, agent, *_READING, *_BY_PATH, "Glob")


def can_use_any(d: State, agent: Agent, *tools: str) -> bool:
    held = agent.authority
    return any(tool in held.tools and not authority.is_denied(d, held, tool) for tool in tools)


def files_just_used(d: State, agent: Agent) -> tuple[str, ...]:
    """Those below the agent's folder that its latest reply read or changed, as it named them."""
    talk = d.conversations[agent.id]
    items = (talk.items[index] for index in reversed(range(len(talk.items))))
    last = next((item for item in items if isinstance(item, ModelReply)), None)
    if last is None or len(talk.subfolders) >= MAX_SUBFOLDERS:
        return ()
    uses = ((use, d.tools.get(f"{last.call}.{index}")) for index, use in enumerate(last.reply.tool_uses))
    done = (use for use, call in uses if use.name in _BY_PATH and call and (call.outcome or {}).get("ok"))
    return tuple(path for use in done if "/" in (path := str(use.args.get("path"))))


def fitted(files: Mapping[str, str], room: int) -> dict[str, str]:
    """Within `room` bytes. The longest are cut first, so that one long file cannot crowd out the others."""
    kept, by_size = {}, sorted(files, key=lambda path: (len(files[path].encode()), path))
    for index, path in enumerate(by_size):
        data, share = files[path].removesuffix(CUT).encode(), max(room, 0) // (len(files) - index)
        kept[path] = files[path] if len(data) <= share else data[:share].decode(errors="ignore") + CUT
        room -= min(len(data), share)
    return kept


def opening_instructions(d: State, agent: Agent, window: int) -> str | None:
    """For the system prompt. They stay as they were at the agent's first call."""
    folder = d.conversations[agent.id].folder or d.folders.get(agent.authority.folder)
    if not (folder and folder.instructions and works_on_files(d, agent)):
        return None
    text = _shown(d, agent, fitted(folder.instructions, _room(window)))
    return text if agent.profile.engine == "api" else f"{text}\n\n{d.settings.prompts['subfolders']}"


def later_instructions(d: State, agent: Agent, window: int) -> list[tuple[int, str]]:
    """Those of subfolders, each with the number of items that came before it."""
    room, notes = _room(window), []
    for position, listed in d.conversations[agent.id].subfolders:
        files = fitted(listed.instructions, room)
        room -= sum(len(text.encode()) for text in files.values())
        notes.append((position, _shown(d, agent, files)))
    return notes


def _room(window: int) -> int:
    """No summary can shorten them, so they get about an eighth of a small window."""
    return min(MAX_BYTES, window // 2)


def _shown(d: State, agent: Agent, files: Mapping[str, str]) -> str:
    own = sorted((path for path in files if posixpath.basename(path) in NAMES), key=_outermost_first)
    # An import would let an agent that can only write have any file read to its child.
    imported = sorted(files.keys() - own) if can_use_any(d, agent, *_READING) else []
    prompts = d.settings.prompts
    texts = (prompts["instruction_file"].format(path=path, text=files[path]) for path in (*own, *imported))
    return "\n\n".join([prompts["instructions"], *texts])


def _outermost_first(path: str) -> tuple[int, str]:
    parts = path.split("/")
    return len(parts) - 2 * parts.count(".."), path
