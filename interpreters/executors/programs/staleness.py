"""Which of a script's earlier agents saw a file that has changed since.

Changes by that step or by later ones do not count, or a resume would repeat every edit.
"""

import asyncio
import os
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attrs import evolve, frozen

from conjure.effects.arguments import accepted_arguments
from conjure.interpreters.session.host import SessionHost
from conjure.interpreters.store.reader import JournalReader
from conjure.interpreters.tools.base import CallContext, ToolOutput
from conjure.kernel import events as ev
from conjure.kernel.ids import lineage, owner_of
from conjure.kernel.machine import Fold
from conjure.projections.describe import agent_in
from conjure.support.values import as_text

if TYPE_CHECKING:
    from conjure.interpreters.executors.tool_calls import ToolCalls

SEARCHES = ("Glob", "Grep")
MISSING = "does not exist"
FILE_CLOCK_LAG_US = 20_000  # file systems stamp a change with the time of the last tick
_WORD = re.compile(r"""[^\s'"`;&|<>()=]+""")


@frozen
class Look:
    """A finished call that showed an agent files. An outside engine's has no `text` that we could repeat."""

    agent: str
    name: str
    args: dict[str, Any]
    ts: int
    is_ok: bool = True
    text: str | None = None
    digest: str | None = None


class Staleness:
    def __init__(self, host: SessionHost, tools: Callable[[], "ToolCalls"]) -> None:
        self._host, self._tools, self._reader = host, tools, JournalReader(host.store)
        self._past = Fold(keeps_past=True)
        self._looks: dict[str, list[Look]] = defaultdict(list)  # by worker, with those of its subtree
        self._writing: list[tuple[int, int, str]] = []  # when the session may have changed files, and who
        self._began: dict[str, int] = {}
        self._seq = self._last = 0
        self._outputs: dict[str, ToolOutput] = {}

    async def changed_file(self, worker: str, preceding: Container[str]) -> str | None:
        """One that makes this worker's answer out of date. The script has had the results of `preceding`."""
        host = self._host
        if self._seq < host.seq:
            host.flush()
            await asyncio.to_thread(self._catch_up)
        for look in self._looks[worker]:
            context = self._tools().context(self._past.view, self._past.view.agents[look.agent])
            for name in await self._differing(look, context):
                if not self._is_by_a_later_step(context.workspace / name, look, preceding):
                    return os.path.relpath(context.workspace / name, host.setup.workspace)
        return None

    def _catch_up(self) -> None:
        began, known = self._began, len(self._writing)
        for event in self._reader.feed(self._past):
            match event:
                case ev.ToolStarted() | ev.CallStarted(outside=True):
                    began[event.call] = event.ts
                case ev.ToolFinished() if event.call in began:
                    self._finished(event)
                case ev.CallFinished() | ev.CallFailed() if event.call in began:
                    self._wrote(event.call, event.ts)
                case ev.Noted(kind="observed_tool"):
                    self._saw(Look(event.by, event.data["name"], event.data["args"], event.ts))
                case ev.Resumed():  # what was running stopped with its process
                    for key in list(began):
                        self._wrote(key, self._last)
            self._seq, self._last = event.seq + 1, event.ts
        if len(self._writing) > known:
            self._outputs.clear()

    def _finished(self, event: ev.ToolFinished) -> None:
        call = self._past.view.tools[event.call]
        args = accepted_arguments(self._past.view, call)
        text, digest = (
            None if call.foreign else event.outcome.get("text", event.outcome.get("error")),
            event.file.digest if event.file else None,
        )
        self._saw(Look(owner_of(call.by), call.name, args, event.ts, event.outcome["ok"], text, digest))
        if call.name in ("Read", *SEARCHES):
            del self._began[event.call]
        else:
            self._wrote(event.call, event.ts)

    def _saw(self, look: Look) -> None:
        for address in lineage(look.agent):
            self._looks[address].append(look)

    def _wrote(self, call: str, until: int) -> None:
        self._writing.append((self._began.pop(call) - FILE_CLOCK_LAG_US, until, agent_in(call)))

    async def _differing(self, look: Look, context: CallContext) -> list[str]:
        if look.name in SEARCHES and look.is_ok and look.text is not None:
            lines = set(look.text.split("\n")) ^ set((await self._repeat(look, context)).text.split("\n"))
            found = sorted(line for line in lines if not line.startswith("[") and line != "No matches.")
            names = [re.split(r":\d+:", line)[0] for line in found]
        elif look.name == "Read" and look.digest:
            file = (await self._repeat(look, context)).file
            names = [] if file and file.digest == look.digest else [look.args["path"]]
        else:
            names = await asyncio.to_thread(list, _newer_files(look, context.workspace))
        return names

    async def _repeat(self, look: Look, context: CallContext) -> ToolOutput:
        key = as_text([str(context.workspace), look.name, look.args])
        if key not in self._outputs:
            output = await self._tools().toolbox.run(look.name, look.args, evolve(context, seen={}))
            self._outputs[key] = evolve(
                output, text="" if output.file else self._host.setup.clean(output.text)
            )
        return self._outputs[key]

    def _is_by_a_later_step(self, path: Path, look: Look, preceding: Container[str]) -> bool:
        """Or by any on which this one does not build. A file that has gone is dated by its folder."""
        at = _modified(next(place for place in (path, *path.parents) if os.path.exists(place))) or 0
        writers = [(agent, end) for start, end, agent in self._writing if start <= at <= end]
        return bool(writers) and not any(
            end > look.ts and any(address in preceding for address in lineage(agent))
            for agent, end in writers
        )


def _newer_files(look: Look, workspace: Path) -> Iterator[str]:
    """With no version in the log, a file's time must tell. Of a command, only the files that it names."""
    if look.name == "Bash":
        names = dict.fromkeys(_WORD.findall(str(look.args.get("command"))))
    else:
        names = {str(look.args.get("path")): None} if look.name == "Read" else {}
    for name in names:
        path = Path(os.path.normpath(workspace / name))
        if path.is_relative_to(workspace):
            came_or_went = (
                look.name == "Read"
                and look.is_ok != os.path.exists(path)
                and (look.is_ok or MISSING in (look.text or ""))
            )
            if came_or_went or (os.path.isfile(path) and (_modified(path) or 0) > look.ts):
                yield name


def _modified(path: Path) -> int | None:
    with suppress(OSError, ValueError):
        return path.stat().st_mtime_ns // 1000
    return None
