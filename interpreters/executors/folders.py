"""Puts what an agent is told of its folder in the log, before its request is built."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

from conjure.effects.turns.instructions import CUT, MAX_BYTES
from conjure.interpreters.session.host import SessionHost
from conjure.interpreters.tools.instructions import NOT_TEXT, Instructions
from conjure.kernel import commands as cmd
from conjure.kernel.ids import USER
from conjure.kernel.state import Agent

if TYPE_CHECKING:  # it is slow to import, and an agent without tools needs none of this
    from conjure.interpreters.tools.toolbox import Toolbox


async def list_folder(host: SessionHost, toolbox: "Toolbox", agent: Agent) -> None:
    setup, key = host.setup, agent.authority.folder

    def look() -> cmd.ListFolder | None:
        found = toolbox.overview(setup.workspace_of(agent), setup.top_of(agent.authority.copy))
        # A workspace of the session's own may lie in a repository, but is no part of it.
        is_users = not setup.workspace.is_relative_to(setup.scratch)
        return found and cmd.ListFolder(
            key, *found, _reader(host, toolbox, agent).opening(with_repository=is_users)
        )

    if listing := await asyncio.to_thread(look):
        with host.reading() as d:
            _submit(host, listing, d.folders[key].instructions if key in d.folders else {})


async def list_subfolders(host: SessionHost, toolbox: "Toolbox", agent: Agent, files: Sequence[str]) -> None:
    with host.reading() as d:
        talk = d.conversations.get(agent.id)
    earlier = (talk.folder, *(listed for _, listed in talk.subfolders)) if talk else ()
    known = {path: text for listed in earlier if listed for path, text in listed.instructions.items()}
    if found := await asyncio.to_thread(_reader(host, toolbox, agent).below, files, known):
        _submit(host, cmd.ListFolder(agent.authority.folder, "", (), instructions=found, agent=agent.id), {})


def _reader(host: SessionHost, toolbox: "Toolbox", agent: Agent) -> Instructions:
    setup, held = host.setup, agent.authority
    return Instructions(
        setup.workspace, setup.top_of(held.copy), held.workspace, toolbox.protection, setup.clean
    )


def _submit(host: SessionHost, listing: cmd.ListFolder, before: dict[str, str]) -> None:
    host.submit(listing)
    for path, text in listing.instructions.items():
        if text != before.get(path) and text.endswith((CUT, NOT_TEXT)):
            cut = f"is cut: an agent is given {MAX_BYTES >> 10} KiB of instructions. Shorten it."
            problem = "is left out, as it is not text. Save it as UTF-8." if text == NOT_TEXT else cut
            host.submit(cmd.Note(USER, "warning", f"{path} {problem}"))
