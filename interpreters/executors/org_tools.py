"""The two org tools that touch the disk. Both are safe to run again after a crash."""

import asyncio
import os
import threading
from itertools import count

from conjure.effects.programs.org.chart import ARTIFACTS, SUPERSEDED, org_of
from conjure.effects.work import RunTool
from conjure.interpreters.session.host import SessionHost
from conjure.interpreters.tools.base import ToolError, ToolOutput
from conjure.interpreters.tools.protection.policy import Protection
from conjure.interpreters.tools.workspace import Workspace
from conjure.interpreters.trees.lasting import send_files
from conjure.kernel import commands as cmd
from conjure.kernel.ids import is_collector
from conjure.support.errors import ConjureError
from conjure.support.values import as_text

_WRITING = threading.Lock()


def _role(effect: RunTool) -> str:
    return effect.agent.profile.label or effect.agent.id


async def write_artifact(host: SessionHost, effect: RunTool, protection: Protection) -> ToolOutput:
    """Artifacts stay with their session, so that neither a rerun nor a dry run can replace another's."""
    name, data = effect.args["name"], as_text(effect.args["content"]).encode()
    try:
        await asyncio.to_thread(_write_version, host, effect, protection, data)
    except (ToolError, OSError) as error:
        return ToolOutput(str(getattr(error, "strerror", error)), True)
    return ToolOutput(f"Wrote {len(data)} bytes to {name}.")


def _write_version(host: SessionHost, effect: RunTool, protection: Protection, data: bytes) -> None:
    """The newest takes the name, and the version before it becomes, say, plan.v1.md."""
    call, folder = effect.call, Workspace(host.setup.scratch / ARTIFACTS, protection)
    path = folder.root / (name := effect.args["name"])
    with _WRITING:  # the notes too, which must be in the order of the writes
        if os.path.lexists(path) and (old := folder.read(path)) != data:
            names = (path.with_name(f"{path.stem}.v{number}{path.suffix}") for number in count(1))
            folder.write(kept := next(one for one in names if not os.path.lexists(one)), old)
            host.submit(cmd.Note(call.by, SUPERSEDED, {"name": name, "kept_as": folder.show(kept)}))
        folder.write(path, data)
        send_files(host.store, host.setup.scratch)
        if not is_collector(call.by):
            host.submit(cmd.Note(call.by, "artifact", {"name": name, "role": _role(effect)}))


async def remember(host: SessionHost, effect: RunTool, protection: Protection) -> ToolOutput:
    from conjure.interpreters.store.org_records import Records

    call, role, store, note = effect.call, _role(effect), host.setup.records_dir, effect.args["note"].strip()
    with host.reading() as d:
        org = org_of(d, effect.agent)
    if org is None or store is None or host.setup.dry_run:
        return ToolOutput("Not kept: this run has no store, or is a dry run.", True)

    def keep() -> None:  # the thread goes on if the role ends, so the log is told from there
        Records(store).remember(org["name"], role, note, host.setup.name)
        send_files(host.store, host.setup.scratch)
        host.submit(cmd.Note(call.by, "remembered", note))

    try:
        await asyncio.to_thread(keep)
    except ConjureError as error:
        return ToolOutput(str(error).replace(str(store), "<store>"), True)
    return ToolOutput("Remembered.")


ORG_HANDLERS = {"Submit": write_artifact, "Remember": remember}
