"""Tool calls that the kernel has permitted, and the toolkits behind them."""

import asyncio
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any

from attrs import evolve

from conjure.effects.arguments import accepted_arguments
from conjure.effects.turns.build_request import output_limit
from conjure.effects.turns.system_prompt import reading_tool
from conjure.interpreters.executors.org_tools import ORG_HANDLERS
from conjure.interpreters.session.host import Core, Job
from conjure.interpreters.store import folders
from conjure.interpreters.tools import import_guard
from conjure.interpreters.tools.toolbox import Toolbox, ToolContext, ToolOutput
from conjure.kernel import commands as cmd
from conjure.kernel.ids import USER, owner_of
from conjure.kernel.rules import authority
from conjure.kernel.rules.tools import clearance
from conjure.kernel.state import Agent, ToolCall
from conjure.kernel.values import copy_of

Handler = Callable[[Core, ToolCall, ToolContext], Awaitable[ToolOutput]]
# Built-in tools that touch the outside world and are not the toolbox's.
HANDLERS: dict[str, Handler] = {**ORG_HANDLERS}
REPLACED = "replaced"  # below the session's folder
AT_ONCE = 64
MAX_LISTING_TRIES = 5


class ToolCalls:
    def __init__(self, core: Core) -> None:
        self.core, setup = core, core.setup
        self.toolbox = Toolbox(
            setup.config,
            setup.env,
            store_dir=setup.store_dir,
            functions=setup.functions,
            importer=setup.importer,
        )
        self.permitted: dict[str, Callable[[], None]] = {}  # outside engines that wait to run their own tool
        self.own_secrets: dict[str, frozenset[str]] = {}  # by call: those that its model wrote in it
        self._sealed = import_guard.seal(setup.workspace)
        self._places = asyncio.Semaphore(AT_ONCE)
        self._listings: dict[str, asyncio.Task[None]] = {}
        self._failed_listings: Counter[str] = Counter()
        self._holders: dict[str, set[str]] = {}

    def workspace(self, agent: Agent) -> Path:
        """The part below the root's folder is not resolved: the tools refuse one that passes a symlink."""
        return self.core.setup.workspace / agent.authority.workspace

    def context(self, agent: Agent) -> ToolContext:
        d, setup = self.core.d, self.core.setup
        return ToolContext(
            agent.id,
            self.workspace(agent),
            clearance(d, agent, "Network") == "allow",
            output_limit(d, agent),
            setup.workspace,
            setup.secrets,
            seen=agent.files,
            can_read=clearance(d, agent, "Read") != "deny",
        )

    def start(self, call: ToolCall, job: Job) -> None:
        d = self.core.d
        if call.foreign:
            return self.permitted.pop(call.id, lambda: None)()
        agent = d.agents[owner_of(call.by)]
        later = [d.tools[key] for key in agent.turn.tools] if agent.turn and call.name == "Read" else []
        context = evolve(
            self.context(agent),
            own_secrets=self.own_secrets.pop(call.id, frozenset()),
            written_next={
                os.path.normpath(str(one.args.get("path"))) for one in later if one.name == "Write"
            },
            was_approved=clearance(d, agent, call.name) != "allow",
            backups=self.core.setup.scratch / REPLACED / str(d.seq) if call.name == "Write" else None,
        )
        args = accepted_arguments(d, call)
        if "__" in call.name:
            self._holders.setdefault(authority.toolkit_of(call.name), set()).add(agent.id)
        return self.core.launch(self._run, call, copy_of(args), context, job=job)

    async def _run(self, call: ToolCall, args: dict[str, Any], context: ToolContext) -> None:
        core = self.core
        async with self._places:
            await core.durable()
            if handler := HANDLERS.get(call.name):
                output = await handler(core, call, context)
            elif core.setup.dry_run:
                output = ToolOutput(f"{call.name} was not run, as this is a dry run.", False)
            elif (ray := core.workers.ray) and ray.runs(call.name):
                core.submit(await ray.run_tool(call, args, context))
                return
            else:
                output = await self.toolbox.run(call.name, args, context)
        if output.warning:
            core.submit(cmd.Note(USER, "warning", output.warning))
        core.submit(cmd.FinishTool(call.id, output.text, output.is_error, output.file))

    async def list_folder(self, agent: Agent) -> None:
        """Puts what an agent's folder holds in the log, before its first request is built."""
        if reading_tool(agent):
            folder = self.workspace(agent)
            found = await asyncio.to_thread(self.toolbox.overview, folder, self.core.setup.workspace)
            if found:
                self.core.submit(cmd.ListFolder(agent.authority.workspace, *found))

    async def list_for(self, agent: Agent) -> None:
        """Puts the schemas of an agent's toolkits in the log, before its request is built from them."""
        catalog = "ToolCatalog" in agent.authority.tools
        # To give part of a bundle, the kernel must know which tools are in it.
        given = [
            selector for selector in authority.selectors(agent, authority.GIVE) if catalog or "/" in selector
        ]
        names = set(map(authority.toolkit_of, (*authority.selectors(agent, authority.USE), *given)))
        for name in () if self.core.setup.dry_run else sorted(names):
            with self.core.lock:
                self._holders.setdefault(name, set()).add(agent.id)
            if name not in self._listings:
                self._listings[name] = asyncio.create_task(self._list(name, self.workspace(agent)))
            await asyncio.shield(self._listings[name])

    async def _list(self, name: str, workspace: Path) -> None:
        core, listing = self.core, await self.toolbox.list_toolkit(name, workspace)
        if listing.error and name not in self._holders:  # its last holder went, and took the server along
            del self._listings[name]
            return
        if listing.error:
            self._failed_listings[name] += 1
            if self._failed_listings[name] < MAX_LISTING_TRIES:  # a holder's next step tries again
                del self._listings[name]
            if (known := core.d.toolkits.get(name)) and known.error == listing.error:
                return
        outcome = core.submit(cmd.ListToolkit(name, listing.tools, listing.version, listing.error))
        if problem := listing.error or outcome.get("error"):
            core.submit(cmd.Note(USER, "warning", f"The toolkit {name} is not available: {problem}"))
        elif folder := core.setup.session_dir:
            folders.update_manifest(
                folder, toolkits=folders.read_manifest(folder).get("toolkits", {}) | {name: listing.version}
            )

    def let_go(self, addresses: Iterable[str]) -> None:
        """Stops the servers that have lost their last holder."""
        for address in addresses if self._holders else ():
            agent = self.core.d.agents[address]
            kept = () if agent.ended else map(authority.toolkit_of, authority.selectors(agent, authority.USE))
            for name in set(self._holders) - set(kept):
                self._holders[name].discard(address)
                if not self._holders[name]:
                    del self._holders[name]
                    self.core.launch(self.toolbox.release, name)

    async def aclose(self) -> None:
        for task in (tasks := list(self._listings.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.toolbox.aclose()
        import_guard.unseal(self._sealed)
