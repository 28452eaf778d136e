"""Checkpoints around the calls that may change files, and the life of isolated copies.

A folder's lock is held for a checkpoint, not for a command, so commands run side by side. The lock is fair,
which is what puts the making of a copy before its parent's later changes.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from attrs import Factory, define

from conjure.effects.work import RunTool
from conjure.interpreters.session.host import SessionHost
from conjure.interpreters.session.setup import COPIES
from conjure.interpreters.system.processes import run_to_end
from conjure.interpreters.tools.protection.disk import children
from conjure.interpreters.tools.protection.policy import Protection
from conjure.interpreters.trees import lasting, reading
from conjure.interpreters.trees.git import FilesError, explained
from conjure.interpreters.trees.objects import EMPTY, Trees
from conjure.interpreters.trees.tracking import BEAT_S, SPARE, Tracker
from conjure.kernel import commands as cmd
from conjure.kernel.ids import ROOT, USER, parent_of
from conjure.kernel.rules.authority import schema_of
from conjure.kernel.state import Agent
from conjure.support.errors import SessionClosed

T = TypeVar("T")
FAILURES = (FilesError, OSError)
ONE_PATH = ("Write", "Edit")
COPIED_AT_ONCE = 2
PATIENCE = 20  # a checkpoint that failed is not tried again for this many times as long as it took
UNRECORDED = "Changes to the files of {} are not being recorded, so undo, changes and fork will miss them. {}"


@define
class Folder:
    tracker: Tracker
    source: str  # the copy that it is made from
    lock: asyncio.Lock = Factory(asyncio.Lock)
    running: dict[str, str | None] = Factory(dict)  # calls, each with its one path if it has but one
    users: int = 0
    is_open: bool = False
    looked_at: int = -1  # when the latest whole checkpoint began
    retry_at: float = 0


class Files:
    """Belongs to the session's loop."""

    def __init__(self, host: SessionHost, protection: Protection) -> None:
        self.host, self._protection = host, protection
        self._folders: dict[str, Folder] = {}
        self._clock, self._copying = count(), asyncio.Semaphore(COPIED_AT_ONCE)
        self._ended: set[str] = set()  # copies that are yet to be removed
        self._has_warned = False

    @cached_property
    def trees(self) -> Trees:
        return Trees(self.host.setup.scratch, fsync=self.host.fsync)

    def tree(self, copy: str) -> str | None:
        with self.host.reading() as d:
            return known.tree if (known := d.files.get(copy)) else None

    def record(self, command: cmd.RecordFiles) -> None:
        lasting.send_files(self.host.store, self.host.setup.scratch)
        self.host.report(command)
        lasting.note_tree(self.host.setup.scratch, command.copy, command.tree)

    def _folder(self, copy: str) -> Folder:
        if copy not in self._folders:
            setup = self.host.setup
            with self.host.reading() as d:
                parent = None if copy == USER else d.agents.get(parent_of(copy))
            tracker = Tracker(self.trees, self, self._protection, copy, setup.top_of(copy), setup.original)
            self._folders[copy] = Folder(tracker, parent.authority.copy if parent else USER)
        return self._folders[copy]

    async def run(self, work: Callable[..., T], *args: Any) -> T:
        """On a thread, and to its end, since the lock must be held for as long."""

        def with_trees() -> T:
            with self.trees:  # so that an idle session keeps no process
                return work(*args)

        done = asyncio.ensure_future(asyncio.to_thread(with_trees))
        await run_to_end(asyncio.gather(done, return_exceptions=True))  # no failure may hide a cancellation
        if self.trees.wants_packing:
            self.host.loop.launch(asyncio.to_thread, self.trees.repack)
        return done.result()

    # Having a folder

    @asynccontextmanager
    async def _claimed(self, copy: str) -> AsyncIterator[Folder]:
        (folder := self._folder(copy)).users += 1
        try:
            yield folder
        finally:
            folder.users -= 1
            if not folder.users:
                self.retire_soon([copy] if copy != USER and self._has_ended(copy) else [])

    @asynccontextmanager
    async def holding(self, copy: str) -> AsyncIterator[Folder]:
        """The folder, whole and with its lock."""
        async with self._claimed(copy) as folder, folder.lock:
            await self._open(folder)
            yield folder

    @asynccontextmanager
    async def using(self, copy: str) -> AsyncIterator[Folder]:
        """The folder is whole, and stays for the block. Raises one of FAILURES if a copy cannot be made."""
        async with self._claimed(copy) as folder:
            if not (self._is_open(folder) or self.host.setup.dry_run):
                async with folder.lock:
                    await self._open(folder)
            yield folder

    async def prepare(self, copy: str) -> None:
        """Has the folder whole, if it can be. Whoever then uses it learns if not."""
        with suppress(*FAILURES):
            async with self.using(copy):
                pass

    def _is_open(self, folder: Folder) -> bool:
        return folder.is_open and (folder.tracker.copy == USER or folder.tracker.top.is_dir())

    async def _open(self, folder: Folder) -> None:
        tracker = folder.tracker
        if self._is_open(folder):
            return
        if (tree := self.tree(tracker.copy)) is None and tracker.copy != USER:
            asked = next(self._clock)
            async with self.holding(folder.source) as source:
                tree = await self.look(source, asked=asked)
            await self._make(folder, tree)
        elif tree and tracker.copy != USER and not await self.run(tracker.is_whole):
            await self._make(folder, tree)
        elif tracker.is_cut_short:
            await self._try(folder, partial(self.run, tracker.recover))
        folder.is_open = True

    async def _make(self, folder: Folder, tree: str) -> None:
        is_there = folder.source != USER and self.host.setup.top_of(folder.source).is_dir()
        async with self._claimed(folder.source if is_there else USER) as source, self._copying:
            await self.run(folder.tracker.make, tree, source.tracker)

    async def copy(self, copy: str) -> None:
        """The effect CopyFiles."""
        try:
            if self.host.setup.dry_run:
                return self.record(cmd.RecordFiles(copy, EMPTY, "copied"))
            async with self.using(copy):
                pass
        except FAILURES as error:
            self.host.submit(cmd.FailCopy(copy, explained(error)))

    # Checkpoints

    async def look(self, folder: Folder, only: str | None = None, asked: int | None = None) -> str:
        """With the lock held. One that began after this was `asked` for will do, so many share it."""
        if asked is not None and folder.looked_at > asked and (tree := self.tree(folder.tracker.copy)):
            return tree
        began = next(self._clock)
        tree = await self.run(folder.tracker.look, list(folder.running), only)
        folder.looked_at, folder.retry_at = folder.looked_at if only else began, 0
        return tree

    async def checkpoint(self, copy: str = USER) -> str:
        """Records the files as they are now, and returns their tree. Raises one of FAILURES if it cannot."""
        if self.host.setup.dry_run:
            return EMPTY
        asked = next(self._clock)
        async with self._claimed(copy) as folder, folder.lock:  # it may be on its way out
            if copy != USER and not folder.tracker.top.is_dir() and (tree := self.tree(copy)):
                return tree
            await self._open(folder)
            return await self.look(folder, asked=asked)

    async def around(self, stack: AsyncExitStack, effect: RunTool) -> Path | None:
        """Enters what a tool call needs: its folder, and checkpoints. Returns the call's `write_note`."""
        call, copy, setup = effect.call, effect.place.authority.copy, self.host.setup
        await stack.enter_async_context(self.using(copy))
        with self.host.reading() as d:
            if (schema := schema_of(d, call.name)) is None or schema.effect != "changes":
                return None
        if call.name in ONE_PATH:
            if path := self.path_in(effect.place, effect.args["path"]):
                await stack.enter_async_context(self.changing(copy, call.id, path))
            return None
        # A toolkit knows of no copy, so it may well write in the user's folder.
        for one in dict.fromkeys((copy, USER) if "__" in call.name else (copy,)):
            if "__" not in call.name or setup.top_of(one).is_dir():
                await stack.enter_async_context(self.changing(one, call.id))
        return self.write_note(copy, call.id)

    async def is_unrecorded(self, effect: RunTool) -> bool:
        """Whether a call within `around` names a file of the user's folder that the record lacks."""
        if effect.place.authority.copy != USER or not (
            path := self.path_in(effect.place, effect.args["path"])
        ):
            return False
        if effect.call.id in self._folder(USER).running and (tree := self.tree(USER)):
            with suppress(*FAILURES):
                entry = await self.run(reading.entry_at, self.trees, tree, path)
                return not (entry and entry.is_file)
        return True

    def path_in(self, place: Agent, name: str) -> str | None:
        """None if the tool will refuse it. In a copy, a path in the user's folder means the copy's."""
        setup = self.host.setup
        top, path = setup.top_of(place.authority.copy), setup.workspace_of(place) / name
        is_in_original = path.is_relative_to(setup.original) and not path.is_relative_to(top)
        with suppress(ValueError, OSError):
            path = top / path.relative_to(setup.original) if is_in_original else path
            path = Path(os.path.realpath(path)).relative_to(top)
            return str(path) if path.parts else None
        return None

    def write_note(self, copy: str, call: str) -> Path | None:
        """Where a running call may list what it writes. A copy needs none, since the user works elsewhere."""
        folder = self._folder(copy)
        return folder.tracker.write_note(call) if copy == USER and call in folder.running else None

    @asynccontextmanager
    async def changing(self, copy: str, call: str, path: str | None = None) -> AsyncIterator[None]:
        """Around a call that may change files. One with a `path` changes only that, and keeps the lock."""
        async with self.using(copy) as folder:
            if path is not None:
                async with folder.lock, self._running(folder, call, path):
                    yield
            else:
                async with self._running(folder, call, None):
                    yield

    @asynccontextmanager
    async def _running(self, folder: Folder, call: str, path: str | None) -> AsyncIterator[None]:
        tracker = folder.tracker

        async def begin(asked: int) -> None:
            await self.look(folder, path, asked)
            folder.running[call] = path
            tracker.note_running(folder.running)

        async def end(asked: int) -> None:
            if call in folder.running:
                await (self.run(tracker.look, [call], path) if path else self.look(folder, None, asked))
                del folder.running[call]
                tracker.note_running(folder.running)

        async def step(work: Callable[[int], Any]) -> None:
            asked = next(self._clock)
            async with folder.lock if path is None else nullcontext():
                await self._try(folder, partial(work, asked))

        beating = asyncio.create_task(_beat(tracker))
        try:
            await step(begin)
            yield
        finally:
            try:
                await run_to_end(step(end))
            finally:
                beating.cancel()

    async def _try(self, folder: Folder, work: Callable[[], Any]) -> None:
        """The agents' work goes on, even if it cannot be recorded."""
        if (began := time.monotonic()) < folder.retry_at:
            return
        try:
            await work()
        except FAILURES as error:
            folder.tracker.abandon()
            folder.running.clear()
            folder.retry_at = time.monotonic() + PATIENCE * (time.monotonic() - began)
            if not (self._has_warned or self.host.closed):
                self._has_warned, copy = True, folder.tracker.copy
                why = UNRECORDED.format("the workspace" if copy == USER else copy, explained(error))
                self.host.submit(cmd.Note(USER, "warning", why))

    # Copies go when their agents do

    def _has_ended(self, copy: str) -> bool:
        with self.host.reading() as d:
            return (agent := d.agents.get(copy)) is None or agent.ended

    def retire_soon(self, copies: Iterable[str]) -> None:
        """From any thread."""
        for copy in copies:
            self._ended.add(copy)
            self.host.loop.launch(self._retire, copy)

    async def _retire(self, copy: str) -> None:
        """If the last checkpoint fails, the folder stays."""
        async with (folder := self._folder(copy)).lock:
            if folder.users or self._folders.get(copy) is not folder:  # the last user comes back here
                return
            self._ended.discard(copy)
            was_open, folder.is_open = folder.is_open, False
            await self._try(folder, partial(self.run, folder.tracker.retire, was_open))
            if not folder.users:
                del self._folders[copy]

    async def tidy(self) -> None:
        """Deals with what the last process left behind."""
        names = (path.name.removeprefix(SPARE) for path in children(self.host.setup.scratch / COPIES))
        copies = (name.replace("-", "/") for name in names if name.partition("-")[0] == ROOT)
        self.retire_soon(filter(self._has_ended, copies))
        await self.prepare(USER)

    async def aclose(self) -> None:
        for copy in list(self._ended):
            await self._retire(copy)
        if "trees" in vars(self):
            await asyncio.to_thread(self.trees.repack)
            if isinstance(self.host.closed, SessionClosed):  # so that a database has the joined packs too
                await asyncio.to_thread(lasting.send_files, self.host.store, self.host.setup.scratch)


async def _beat(tracker: Tracker) -> None:
    while True:
        await asyncio.sleep(BEAT_S)
        tracker.beat()
