"""Tool calls that the kernel has permitted, and the toolkits behind them."""

import asyncio
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from attrs import evolve

from conjure.effects.outcomes import error_of
from conjure.effects.turns.build_request import output_limit
from conjure.effects.work import RunTool
from conjure.interpreters.executors import isolation_tools
from conjure.interpreters.executors.files import FAILURES, ONE_PATH, Files
from conjure.interpreters.executors.org_tools import ORG_HANDLERS
from conjure.interpreters.session.host import SessionHost
from conjure.interpreters.session.jobs import Job
from conjure.interpreters.system.processes import run_to_end
from conjure.interpreters.tools import import_guard
from conjure.interpreters.tools.functions import ToolContext, current_call
from conjure.interpreters.tools.toolbox import CallContext, Toolbox, ToolOutput
from conjure.interpreters.trees.git import explained
from conjure.kernel import commands as cmd
from conjure.kernel.events import Outcome
from conjure.kernel.ids import GIVE, USE, USER, is_collector, toolkit_of
from conjure.kernel.rules import authority
from conjure.kernel.rules.authority import clearance
from conjure.kernel.rules.patterns import patterns_of
from conjure.kernel.state import Agent, State, ToolCall, context_of
from conjure.support.values import as_text, copy_of

REPLACED = "replaced"  # below the session's folder
AT_ONCE = 64
MAX_LISTING_TRIES = 5


class RemoteTools(Protocol):
    def runs(self, tool: str) -> bool: ...

    async def run_tool(
        self, call: ToolCall, args: Mapping[str, Any], context: CallContext
    ) -> cmd.Command: ...


class ToolCalls:
    def __init__(self, host: SessionHost, remote: RemoteTools | None) -> None:
        self.host, self._remote, setup = host, remote, host.setup
        self.toolbox = Toolbox(
            setup.config,
            setup.env,
            store_dir=setup.store_dir,
            functions={**setup.functions, "": list(setup.durable_functions)},  # no toolkit, but protected
            importer=setup.importer,
            secrets=setup.secrets,
            shared=setup.shared.servers if setup.shared else {},
        )
        self.files = Files(host, self.toolbox.protection)
        self._sealed = import_guard.seal(setup.workspace)
        self._places = asyncio.Semaphore(AT_ONCE)
        self._listings: dict[str, asyncio.Task[None]] = {}
        self._failed_listings: Counter[str] = Counter()
        self._holders: dict[str, set[str]] = {}

    def context(self, d: State, agent: Agent, place: Agent | None = None) -> CallContext:
        setup, copy = self.host.setup, (place or agent).authority.copy
        return CallContext(
            agent.id,
            setup.workspace_of(place or agent),
            clearance(d, agent, "Network") == "allow",
            output_limit(d, agent),
            setup.top_of(copy),
            setup.secrets,
            seen=agent.files,
            can_read=clearance(d, agent, "Read") != "deny",
            has_skills=clearance(d, agent, "LoadSkill") == "allow",
            original=setup.original_of(copy),
        )

    def start(self, effect: RunTool, job: Job) -> None:
        call, agent, setup = effect.call, effect.agent, self.host.setup
        if call.foreign:  # its outside engine has only been waiting for leave to run it
            return self.host.resolve(call.id, {"ok": True})
        domains = domains_of(agent) if call.name == "Bash" else None
        with self.host.reading() as d:
            is_fetch = authority.has_trait(d, call.name, "fetches")
            later = [d.tools[key] for key in agent.turn.tools] if agent.turn and call.name == "Read" else []
            context = evolve(
                self.context(d, agent, effect.place),
                connect=partial(self._connect, call) if domains is not None or is_fetch else None,
                domains=domains or (),
                for_program=is_collector(call.by),
                needs_whole=call.by in d.programs and d.programs[call.by].profile.kind == "script",
                own_secrets=setup.own_secrets.pop(call.id, frozenset()),
                written_next={
                    os.path.normpath(str(one.args.get("path"))) for one in later if one.name == "Write"
                },
                was_approved=clearance(d, agent, call.name, call) != "allow",
                backups=setup.scratch / REPLACED / str(d.seq) if call.name in ONE_PATH else None,
            )
            request = copy_of(context_of(d, agent))
        caller = ToolContext(setup.deps, agent.id, setup.name, f"{setup.name}:{call.id}", request)
        if "__" in call.name:
            self._holders.setdefault(toolkit_of(call.name), set()).add(agent.id)
        return self.host.loop.launch(self._run, effect, context, caller, job=job)

    def _connect(self, call: ToolCall, host: str, port: int) -> Outcome:
        return self.host.submit(cmd.Connect(call.by, call.id, host, port))

    async def _ask_user(self, call: ToolCall, unused: list[tuple[str, Any]], text: str) -> str:
        """A call that runs again is given the answers that it had been waiting for."""
        if known := next((pair for pair in unused if pair[0] == self.host.setup.clean(text)), None):
            unused.remove(known)
            return as_text(known[1])
        self._places.release()  # or enough questions would keep every other call from running
        try:
            outcome = await asyncio.wrap_future(self.host.request(cmd.AskUser(call.by, text, call.id))[1])
        finally:
            await run_to_end(self._places.acquire())
        if not outcome["ok"]:
            raise error_of(outcome)
        await self.host.durable()
        return as_text(outcome["result"])

    async def _run(self, effect: RunTool, context: CallContext, caller: ToolContext) -> None:
        host, call = self.host, effect.call
        current_call.set((caller, host.setup.app_loop))
        async with self._places:
            await host.durable()
            if handler := ORG_HANDLERS.get(call.name):
                output = await handler(host, effect, self.toolbox.protection)
            elif host.setup.dry_run:
                output = ToolOutput(f"{call.name} was not run, as this is a dry run.", False)
            elif call.name in ("Changes", "Merge"):
                output = await isolation_tools.run(self.files, effect, context)
            elif isinstance(done := await self._run_recorded(effect, context), ToolOutput):
                output = done
            else:
                host.submit(done)
                return
        if output.needs_login:
            host.submit(cmd.NeedLogin(call.id, output.text))
            return
        if output.warning:
            host.submit(cmd.Note(USER, "warning", output.warning))
        done = cmd.FinishTool(
            call.id, output.text, output.is_error, output.file, output.value, output.files or None
        )
        admitted = await asyncio.to_thread(host.admit, done) if output.files else host.admit(done)
        if isinstance(admitted, cmd.Reject):  # its caller must still hear
            admitted = cmd.FinishTool(
                call.id, f"It ran, but its result cannot be kept: {admitted.message}", True
            )
        host.decide(admitted)

    async def _run_recorded(self, effect: RunTool, context: CallContext) -> ToolOutput | cmd.Command:
        call = effect.call
        async with AsyncExitStack() as stack:
            try:
                write_note = await self.files.around(stack, effect)
            except FAILURES as error:
                return ToolOutput(f"Not run, since your files cannot be had. {explained(error)}", True)
            if call.name in ONE_PATH:
                context = evolve(context, is_unrecorded=await self.files.is_unrecorded(effect))
            await self.host.durable()  # its checkpoint may have waited long enough for a lease to end
            is_local = context.connect or self.host.setup.deps is not None
            if self._remote and self._remote.runs(call.name) and not is_local:
                return await self._remote.run_tool(call, effect.args, context)
            ask_user = partial(self._ask_user, call, list(call.answers))
            context = evolve(context, write_note=write_note, ask_user=ask_user)
            running = self.toolbox.run(call.name, effect.args, context)
            if call.name not in ONE_PATH:
                return await running
            # Its thread would outlive a cancellation, and write after the checkpoint.
            await run_to_end(task := asyncio.ensure_future(running))
            return task.result()

    async def list_for(self, agent: Agent) -> None:
        """Puts the schemas of an agent's toolkits in the log, before its request is built from them."""
        catalog = "ToolCatalog" in agent.authority.tools
        # To give part of a bundle, the kernel must know which tools are in it.
        given = [selector for selector in authority.selectors(agent, GIVE) if catalog or "/" in selector]
        names = set(map(toolkit_of, (*authority.selectors(agent, USE), *given)))
        for name in () if self.host.setup.dry_run else sorted(names):
            with self.host.reading():  # `let_go` runs on any thread
                self._holders.setdefault(name, set()).add(agent.id)
            if name not in self._listings:
                self._listings[name] = asyncio.create_task(
                    self._list(name, self.host.setup.workspace_of(agent))
                )
            await asyncio.shield(self._listings[name])

    async def _list(self, name: str, workspace: Path) -> None:
        host, listing = self.host, await self.toolbox.list_toolkit(name, workspace)
        if listing.error and name not in self._holders:  # its last holder went, and took the server along
            del self._listings[name]
            return
        if listing.needs_login:  # the kernel has its holders wait, and their next step tries again
            del self._listings[name]
            host.submit(cmd.ListToolkit(name, (), "", listing.error, needs_login=True))
            return
        if listing.error:
            self._failed_listings[name] += 1
            if self._failed_listings[name] < MAX_LISTING_TRIES:  # a holder's next step tries again
                del self._listings[name]
            with host.reading() as d:
                if (known := d.toolkits.get(name)) and known.error == listing.error:
                    return
        outcome = host.submit(cmd.ListToolkit(name, listing.tools, listing.version, listing.error))
        if problem := listing.error or outcome.get("error"):
            host.submit(cmd.Note(USER, "warning", f"The toolkit {name} is not available: {problem}"))
        else:
            versions = host.store.manifest().get("toolkits", {})
            host.store.update_manifest(toolkits=versions | {name: listing.version})

    def let_go(self, d: State, addresses: Iterable[str]) -> None:
        """Stops the servers that have lost their last holder."""
        for address in addresses if self._holders else ():
            agent = d.agents[address]
            kept = () if agent.ended else map(toolkit_of, authority.selectors(agent, USE))
            for name in set(self._holders) - set(kept):
                self._holders[name].discard(address)
                if not self._holders[name]:
                    del self._holders[name]
                    self.host.loop.launch(self.toolbox.release, name)

    async def aclose(self) -> None:
        for task in (tasks := list(self._listings.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(self.toolbox.aclose(), self.files.aclose())
        import_guard.unseal(self._sealed)


def domains_of(agent: Agent) -> tuple[str, ...] | None:
    """The patterns that allow a domain. None unless it holds Network by patterns."""
    some = patterns_of(agent.authority.permissions, "Network") if "Network" in agent.authority.tools else {}
    return tuple(pattern for pattern, level in some.items() if level == "allow") if some else None
