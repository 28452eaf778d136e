"""The agent types and saved workflows that a script of Claude Code's may name.

They are read once, with the script, and logged with it, so a resume and a verify see the same ones.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from conjure.effects.programs import claude_code
from conjure.effects.programs.workflow_requests import Script
from conjure.interpreters.config import front_matter
from conjure.interpreters.system.text import MAX_FILE_BYTES, read_text
from conjure.support.errors import ConfigError
from conjure.support.model_settings import MODEL_SETTINGS
from conjure.support.values import as_text

MAX_FILES = 500  # of each folder
MAX_CHARS = 8_000_000
_PATH = re.compile(r"""["'`]([^"'`\n\0]{1,500}\.m?js)["'`]""")
_UNDERSTOOD = {"name", "description", "color", "tools", "disallowedTools", "model", "effort", "isolation"}


def saved_for(script: Script) -> dict[str, Any]:
    """The project's come first. Of the user's personal ones, only those that are named go into the log."""
    if script.language != "javascript" or not script.path:
        return {}
    here, mention = Path(script.path).parent, f"{script.source} {as_text(script.args)}"
    personal = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")
    above = [up for up in (here, *here.parents) if up.name == ".claude"][:1]
    homes = [*dict.fromkeys(one for one in (*above, Path.cwd() / ".claude") if one != personal), personal]
    workflows: list[dict[str, Any]] = []
    if script.is_claude_codes and re.search(r"\bworkflow\s*\(", script.source):
        for folder in dict.fromkeys((here, *(home / "workflows" for home in homes))):
            is_open = folder == here or not folder.is_relative_to(personal)
            workflows += [
                one for one in _workflows(_files(folder, "*.*js")) if is_open or one["name"] in mention
            ]
        named = {Path(one) for one in _PATH.findall(mention)[:MAX_FILES] if os.path.isfile(one)}
        known = {path for one in workflows for path in one["paths"]}
        workflows += _workflows(sorted(one for one in named if os.path.abspath(one) not in known))
    mention += "".join(one["source"] for one in workflows)
    agents: dict[str, Any] = {}
    for home in reversed(homes) if "agentType" in mention else ():
        agents |= {
            name: kind for name, kind in _agents(home / "agents") if home != personal or name in mention
        }
    saved = {key: found for key, found in (("agents", agents), ("workflows", workflows)) if found}
    if len(as_text(saved)) > MAX_CHARS:
        raise ConfigError(f"The agents and workflows in {homes[0]} hold over {MAX_CHARS:,} characters.")
    return saved


def _files(folder: Path, pattern: str) -> list[Path]:
    if len(paths := sorted(folder.glob(pattern))) > MAX_FILES and ".claude" in folder.parts:
        raise ConfigError(f"{folder} has over {MAX_FILES} files, which is the most that conjure reads.")
    return [path for path in paths[:MAX_FILES] if path.is_file()]


def _texts(paths: list[Path]) -> Iterator[tuple[Path, str]]:
    for path in paths:
        if path.stat().st_size <= MAX_FILE_BYTES:  # a bundle, which is no workflow
            yield path, read_text(path, errors="replace")


def _workflows(files: list[Path]) -> Iterator[dict[str, Any]]:
    for path, source in _texts(files):
        if claude_code.is_its_script(source):
            paths = [os.path.relpath(path), os.path.abspath(path)]
            yield {"name": claude_code.name_of(source) or path.stem, "paths": paths, "source": source}


def _agents(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for path, text in _texts(_files(folder, "**/*.md")):
        with suppress(ConfigError):  # notes that begin with a rule
            if parts := front_matter.split(text):
                yield front_matter.as_line(parts[0].get("name", "")) or path.stem, _agent(*parts)


def _agent(entries: dict[str, str], prompt: str) -> dict[str, Any]:
    model, effort, isolation = (
        front_matter.as_line(entries.get(key, "")) for key in ("model", "effort", "isolation")
    )
    tools, without = (front_matter.as_words(entries.get(key, "")) for key in ("tools", "disallowedTools"))
    kind = {
        "prompt": prompt.strip(),
        "model": model,
        "effort": effort if effort in MODEL_SETTINGS["effort"]["enum"] else None,
        "workspace": "isolated" if isolation else None,
        "without": claude_code.tool_names(without),
        "ignored": sorted(entries.keys() - _UNDERSTOOD),
    }
    is_narrowed = tools != "*" and (tools or "[" in entries.get("tools", ""))
    narrowed = {"tools": claude_code.tool_names(tools)} if is_narrowed else {}
    return {key: value for key, value in kind.items() if value} | narrowed
