"""The two org tools that touch the disk. Both are safe to run again after a crash."""

import asyncio
import os
import threading
from itertools import count
from typing import Any

from conjure.effects.programs.org.chart import ARTIFACTS, SUPERSEDED, org_of
from conjure.interpreters.session.host import Core
from conjure.interpreters.tools.base import ToolContext, ToolError, ToolOutput
from conjure.interpreters.tools.workspace import Workspace
from conjure.kernel import commands as cmd
from conjure.kernel.errors import ConjureError
from conjure.kernel.ids import is_collector
from conjure.kernel.state import ToolCall
from conjure.kernel.values import as_text

_WRITING = threading.Lock()


def _role(core: Core, call: ToolCall) -> tuple[dict[str, Any] | None, str]:
    with core.lock:
        agent = core.d.agents[call.by]
        return org_of(core.d, agent), agent.profile.label or agent.id


async def write_artifact(core: Core, call: ToolCall, context: ToolContext) -> ToolOutput:
    """Artifacts stay with their session, so that neither a rerun nor a dry run can replace another's."""
    name, data = call.args["name"], as_text(call.args["content"]).encode()
    try:
        await asyncio.to_thread(_write_version, core, call, data)
    except (ToolError, OSError) as error:
        return ToolOutput(str(getattr(error, "strerror", error)), True)
    return ToolOutput(f"Wrote {len(data)} bytes to {name}.")


def _write_version(core: Core, call: ToolCall, data: bytes) -> None:
    """The newest takes the name, and the version before it becomes, say, plan.v1.md."""
    folder = Workspace(core.setup.scratch / ARTIFACTS, core.workers.tools.toolbox.protection)
    path = folder.root / (name := call.args["name"])
    with _WRITING:  # the notes too, which must be in the order of the writes
        if os.path.lexists(path) and (old := folder.read(path)) != data:
            names = (path.with_name(f"{path.stem}.v{number}{path.suffix}") for number in count(1))
            folder.write(kept := next(one for one in names if not os.path.lexists(one)), old)
            core.submit(cmd.Note(call.by, SUPERSEDED, {"name": name, "kept_as": folder.show(kept)}))
        folder.write(path, data)
        if not is_collector(call.by):
            core.submit(cmd.Note(call.by, "artifact", {"name": name, "role": _role(core, call)[1]}))


async def remember(core: Core, call: ToolCall, context: ToolContext) -> ToolOutput:
    from conjure.interpreters.store.org_records import Records

    (org, role), store, note = _role(core, call), core.setup.store_dir, call.args["note"].strip()
    if org is None or store is None or core.setup.dry_run:
        return ToolOutput("Not kept: this run has no store, or is a dry run.", True)

    def keep() -> None:  # the thread goes on if the role ends, so the log is told from there
        Records(store).remember(org["name"], role, note, core.setup.name)
        core.submit(cmd.Note(call.by, "remembered", note))

    try:
        await asyncio.to_thread(keep)
    except ConjureError as error:
        return ToolOutput(str(error).replace(str(store), "<store>"), True)
    return ToolOutput("Remembered.")


ORG_HANDLERS = {"Submit": write_artifact, "Remember": remember}
