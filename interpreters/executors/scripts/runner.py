"""One execution of a script in a live session. It acts only through its program's collector."""

import asyncio
import heapq
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from attrs import evolve

from conjure.effects.programs.workflow import AGENT, BEGIN, STEP, Entry, History, Transcriber
from conjure.effects.programs.workflow_calls import Caller, Earlier, allowance
from conjure.effects.programs.workflow_requests import (
    Funds,
    ScriptAnswer,
    ScriptError,
    ScriptRequest,
    ScriptStep,
)
from conjure.interpreters.config.model import WorkflowConfig
from conjure.interpreters.executors.scripts.scopes import Scopes
from conjure.interpreters.executors.scripts.staleness import Staleness
from conjure.interpreters.sandboxes.driver import drive
from conjure.interpreters.session.host import SessionHost
from conjure.interpreters.store.reader import JournalReader
from conjure.kernel import commands as cmd
from conjure.kernel.events import Outcome, failed
from conjure.kernel.ids import USER, is_below, owner_of, parent_of
from conjure.kernel.rules import addresses
from conjure.kernel.state import Envelope, State
from conjure.support.errors import ConfigError, RefusedError
from conjure.support.values import clip, copy_of

if TYPE_CHECKING:
    from conjure.interpreters.executors.tool_calls import ToolCalls

_NO_ROOM = ("max_agents", "max_workflow_concurrency", "max_workflow_calls")


async def run_script(host: SessionHost, tools: Callable[[], "ToolCalls"], program: str) -> None:
    host.flush()
    history = await asyncio.to_thread(History().feed, JournalReader(host.store).events())
    script = history.scripts[program]
    try:
        with host.reading() as d:
            if program not in d.programs:
                return
            execution = Execution(host, d, program, history, Staleness(host, tools))
        outcome = execution.outcome(await drive(script, execution))
    except ScriptError as error:
        outcome = failed(error.code, script.explain(error))
    except (ConfigError, RefusedError) as error:
        outcome = failed(error.code, f"{script.name}: {error}")
    except OSError as error:
        outcome = failed("sandbox", f"{script.name}: its sandbox could not start: {error}")
    with host.reading() as d:
        if program in d.programs and not (ended := host.submit(cmd.EndProgram(program, outcome)))["ok"]:
            host.submit(cmd.EndProgram(program, failed(ended["code"], f"{script.name}: {ended['error']}")))


class Execution:
    """It reads `d`, the live state, only inside `host.reading()`."""

    def __init__(
        self, host: SessionHost, d: State, program: str, history: History, staleness: Staleness
    ) -> None:
        self._host, self._d, self._program = host, d, program
        policy = host.setup.config.workflow if host.setup.config else WorkflowConfig()
        allowed = allowance(d, owner_of(program), policy.tools, policy.toolkits, policy.permissions)
        self._earlier = Earlier(history, program, of_user=d.programs[program].profile.slot == USER)
        self._caller = Caller(host.logged_state() or d, program, allowed)
        self._transcriber = Transcriber(self._caller.content)
        self._scopes = Scopes(host, d, program, allowed, self._earlier)
        self._path = deque(self._earlier.path)
        self._asked: deque[tuple[ScriptRequest, Entry]] = deque()
        self._staleness = staleness
        self._stale: dict[str, str] = {}  # earlier agent -> a file that has changed since it saw it
        self._answered: set[str] = set()  # the agents whose results the script has had
        self._queue: deque[tuple[ScriptRequest, Entry]] = deque()
        self._serving: dict[str, int] = {}  # agent -> request
        self._ready: dict[int, tuple[Any, dict[str, Any]]] = {}  # request -> its value and its source
        self._order: list[tuple[int, int]] = []  # a heap: results go out in the log's order
        self._source: dict[str, Any] = {}
        self._calls = 0
        self._failures: list[str] = []
        self._scopes.must(cmd.Note(program, BEGIN, allowed))

    def outcome(self, result: Any) -> Outcome:
        """A result to which no agent contributed is not one."""
        if not self._failures:
            return {"ok": True, "result": result, "failures": 0}
        count = f"{len(self._failures)} of {self._calls} agent calls failed"
        why = f"{count}. The first: {clip(self._failures[0], 500)}"
        if len(self._failures) == self._calls:
            return failed("failed", why, partial=result, failures=self._calls)
        return {"ok": True, "result": result, "caveat": why, "failures": len(self._failures)}

    def funds(self) -> Funds:
        with self._host.reading():
            funds = dict(self._scopes.funds())
        for scope, then in self._path[0].get("reads", {}).items() if self._path else ():
            if scope in funds:
                funds[scope] = {**then, "total": funds[scope]["total"]}
        return funds

    def record(self, answer: ScriptAnswer, step: ScriptStep) -> None:
        note = self._source | self._transcriber.step(step)
        if self._path and self._path.popleft()["requests"] != note["requests"]:
            self._path.clear()
        with self._host.reading():
            self._scopes.must(cmd.Note(self._program, STEP, note))
        for request, entry in zip(step.requests, note["requests"], strict=True):
            if request.op == "workflow":
                self._offer(entry["id"], 0, self._scopes.open(entry))
            elif request.op == "agent":
                self._calls += 1
                self._asked.append((request, entry))

    async def _reuse_or_queue(self, request: ScriptRequest, entry: Entry) -> None:
        reply = self._earlier.results.get(key := entry["key"])
        agent = reply.from_ if reply else self._earlier.agents.get(key)
        is_checked = agent is not None and not self._host.setup.dry_run
        if agent and is_checked and (file := await self._staleness.changed_file(agent, self._answered)):
            if file not in self._stale.values():
                self._host.submit(
                    cmd.Note(USER, "warning", f"{file} has changed, so calls that saw it run again.")
                )
            self._stale[agent], reply = file, None
        if reply:
            self._offer(entry["id"], reply.seq, reply.body, agent=reply.from_)
        else:
            self._queue.append((request, entry))

    async def next_answer(self) -> ScriptAnswer:
        while self._asked:
            await self._reuse_or_queue(*self._asked.popleft())
        while True:
            with self._host.reading():
                self._start_queued()
                if self._ready:
                    break
                _, mail = self._host.request(cmd.WaitFor(self._program))
            outcome = await asyncio.wrap_future(mail)
            if not outcome["ok"]:
                raise RefusedError(outcome["error"], code=outcome["code"])
            with self._host.reading():
                for message in outcome["messages"]:
                    self._hear(message)
        if self._path and (self._path[0]["answer"] not in self._ready or "failure" in self._path[0]):
            self._path.clear()
        request = self._path[0]["answer"] if self._path else None
        while request not in self._ready:
            request = heapq.heappop(self._order)[1]
        value, self._source = self._ready.pop(request)
        self._answered.add(self._source.get("agent", ""))
        return ScriptAnswer(request, copy_of(value))

    def _offer(self, request: int, rank: int, value: Any, **source: Any) -> None:
        self._ready[request] = value, {"answer": request, **source}
        heapq.heappush(self._order, (rank, request))

    def _hear(self, message: Envelope) -> None:
        agent = message.from_
        if agent not in self._serving or message.kind not in ("reply", "failure", "paused"):
            return
        if message.kind == "reply":
            return self._offer(self._serving.pop(agent), self._d.seq, message.body, agent=agent)
        if addresses.is_live(self._d, agent):  # paused by a limit below the script's, which nobody will lift
            self._scopes.must(cmd.Terminate(self._program, agent))
        self._failures.append(cause := message.body["error"])
        return self._offer(self._serving.pop(agent), self._d.seq, None, agent=agent, failure=cause)

    def _start_queued(self) -> None:
        """The kernel keeps the caps. Counting here only spares the log a refusal for each queued call."""
        while self._queue and len(self._serving) < self._d.settings.limits.max_workflow_concurrency:
            request, entry = self._queue[0]
            try:
                agent = self._start(request, entry)
            except RefusedError as refusal:
                if refusal.code == "max_agents" and self._make_room(request.scope):
                    continue
                if refusal.code == "paused" or (refusal.code in _NO_ROOM and self._serving):
                    return
                raise ScriptError(self._advice(refusal), request.line) from None
            self._queue.popleft()
            self._serving[agent] = entry["id"]
            self._scopes.must(cmd.Note(self._program, AGENT, {"id": entry["id"], "agent": agent}))

    def _start(self, request: ScriptRequest, entry: Entry) -> str:
        spec = self._caller.spec(request)
        if not self._d.settings.models and self._host.setup.engine_factory is None:
            from conjure.interpreters.config.detect import NO_MODEL

            raise ScriptError(NO_MODEL, request.line)
        parent = self._scopes.agent_of(request.scope)
        half_done = self._d.agents.get(self._earlier.agents.get(entry["key"], ""))
        if half_done and not half_done.ended:
            pause = self._d.pauses.get(half_done.id)
            stuck = pause and is_below(pause.ceiling, owner_of(self._program))
            if parent_of(half_done.id) == parent and not stuck and half_done.id not in self._stale:
                self._scopes.must(cmd.Wake(self._program, half_done.id))
                return half_done.id
            self._scopes.must(cmd.Terminate(self._program, half_done.id))
        label = self._scopes.free_label(entry.get("label"))
        return self._scopes.spawn(evolve(spec, label=label, phase=entry.get("phase")), parent)

    def _make_room(self, scope: str) -> bool:
        workers = self._d.programs[self._program].workers
        live = (self._d.agents[address] for address in workers if not self._d.agents[address].ended)
        return self._scopes.end_idle([agent.id for agent in live if agent.profile.engine != "program"], scope)

    @staticmethod
    def _advice(refusal: RefusedError) -> str:
        if refusal.code == "no_capability":
            return f"{refusal} A script's agents get at most what `workflow:` in the config allows."
        return str(refusal)
