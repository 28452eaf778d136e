"""Which of a script's earlier agents saw a file that has since been changed from outside the session.

The session's own changes do not count, or a resume would repeat every step that edited what it had read.
"""

import asyncio
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from attrs import evolve, frozen

from conjure.effects.arguments import accepted_arguments
from conjure.interpreters.runtime.core import Core
from conjure.interpreters.tools.base import ToolContext
from conjure.kernel import events as ev
from conjure.kernel.ids import lineage, owner_of
from conjure.kernel.values import as_text

SEARCHES = ("Glob", "Grep")
FILE_CLOCK_LAG_US = 20_000  # file systems stamp a change with the time of the last tick
_WORD = re.compile(r"""[^\s'"`;&|<>()=]+""")


@frozen
class Look:
    """A finished call that showed an agent files. An outside engine's has no `text` that we could repeat."""

    name: str
    args: dict[str, Any]
    ts: int
    is_ok: bool = True
    text: str | None = None
    digest: str | None = None


async def changed_files(core: Core, events: Iterable[ev.Event], workers: set[str]) -> dict[str, str]:
    """For each of `workers` that is out of date, one file that makes it so."""
    checker, changed = _Checker(core), dict[str, str]()
    await asyncio.to_thread(checker.feed, events)
    for agent, looks in checker.looks.items():
        worker = next((address for address in lineage(agent) if address in workers), None)
        with core.lock:
            context = core.workers.tools.context(core.d.agents[agent])
        for look in looks:
            if worker and worker not in changed and (path := await checker.changed(look, context)):
                changed[worker] = os.path.relpath(path, core.setup.workspace)
    return changed


class _Checker:
    def __init__(self, core: Core) -> None:
        self._core = core
        self.looks: dict[str, list[Look]] = defaultdict(list)
        self._writing: list[tuple[int, int]] = []  # when the session itself may have changed files
        self._outputs: dict[str, Any] = {}

    def feed(self, events: Iterable[ev.Event]) -> None:
        d, began, last = self._core.d, dict[str, int](), 0
        for event in events:
            ended: Iterable[str] = ()
            match event:
                case ev.ToolStarted() | ev.CallStarted(outside=True):
                    began[event.call] = event.ts
                case ev.ToolFinished() if event.call in began:
                    with self._core.lock:
                        call = d.tools[event.call]
                        args = accepted_arguments(d, call)
                    text = None if call.foreign else event.outcome.get("text")
                    look = Look(
                        call.name,
                        args,
                        event.ts,
                        event.outcome["ok"],
                        text,
                        event.file.digest if event.file else None,
                    )
                    self.looks[owner_of(call.by)].append(look)
                    ended = (
                        () if call.name in ("Read", *SEARCHES) and began.pop(event.call) else (event.call,)
                    )
                case ev.CallFinished() | ev.CallFailed() if event.call in began:
                    ended = (event.call,)
                case ev.Noted(kind="observed_tool"):
                    self.looks[event.by].append(Look(event.data["name"], event.data["args"], event.ts))
                case ev.Resumed():  # what was running stopped with its process
                    self._writing += [(began.pop(key), last) for key in list(began)]
            self._writing += [(began.pop(key), event.ts) for key in ended]
            last = event.ts

    async def changed(self, look: Look, context: ToolContext) -> Path | None:
        if look.name in SEARCHES and look.text is not None:
            lines = set(look.text.split("\n")) ^ set((await self._repeat(look, context)).text.split("\n"))
            found = sorted(line for line in lines if not line.startswith("[") and line != "No matches.")
            names = [re.split(r":\d+:", line)[0] for line in found]
        elif look.name == "Read" and look.digest:
            file = (await self._repeat(look, context)).file
            names = [] if file and file.digest == look.digest else [look.args["path"]]
        else:
            names = await asyncio.to_thread(list, _newer_files(look, context.workspace))
        paths = (context.workspace / name for name in names)
        return next((path for path in paths if not self._is_own_change(path)), None)

    async def _repeat(self, look: Look, context: ToolContext) -> Any:
        key = as_text([str(context.workspace), look.name, look.args])
        if key not in self._outputs:
            output = await self._core.workers.tools.toolbox.run(look.name, look.args, context)
            self._outputs[key] = evolve(
                output, text="" if output.file else self._core.setup.clean(output.text)
            )
        return self._outputs[key]

    def _is_own_change(self, path: Path) -> bool:
        """A file that has gone changed its folder."""
        at = _modified(next(place for place in (path, *path.parents) if os.path.exists(place))) or 0
        return any(start - FILE_CLOCK_LAG_US <= at <= end for start, end in self._writing)


def _newer_files(look: Look, workspace: Path) -> Iterator[str]:
    """With no version in the log, a file's time must tell. Of a command, only the files that it names."""
    if look.name == "Bash":
        names = dict.fromkeys(_WORD.findall(str(look.args.get("command"))))
    else:
        names = {str(look.args.get("path")): None} if look.name == "Read" else {}
    for name in names:
        path = Path(os.path.normpath(workspace / name))
        if path.is_relative_to(workspace):
            is_gone = look.name == "Read" and look.is_ok and not os.path.exists(path)
            if is_gone or (os.path.isfile(path) and (_modified(path) or 0) > look.ts):
                yield name


def _modified(path: Path) -> int | None:
    with suppress(OSError, ValueError):
        return path.stat().st_mtime_ns // 1000
    return None
