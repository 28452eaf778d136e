"""One turn of an outside engine. Whatever it does through conjure passes the kernel like any other call."""

import asyncio
import re
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from conjure.effects.outcomes import outcome_text
from conjure.effects.turns.build_request import excerpt, output_limit
from conjure.effects.turns.request import ModelRequest
from conjure.interpreters.config.model import Config
from conjure.interpreters.engines.common import digest
from conjure.interpreters.engines.contract import OutsideTurn, Permit
from conjure.interpreters.engines.pool import OutsideEngines
from conjure.interpreters.engines.prompt import outside_prompt
from conjure.interpreters.executors.model_calls import DeltaStream, report
from conjure.interpreters.session.host import Core
from conjure.kernel import commands as cmd
from conjure.kernel.errors import RefusedError
from conjure.kernel.events import CallStarted, Outcome
from conjure.kernel.models import Fault, ModelInfo
from conjure.kernel.records import replace
from conjure.kernel.rules.tools import clearance
from conjure.kernel.spec import TOOL_GROUPS, Limits
from conjure.kernel.values import admit, repair

NATIVE = (*TOOL_GROUPS["filesystem"], "Network")
OVER = "This turn is over."


class OutsideTurns:
    def __init__(self, core: Core) -> None:
        self.core = core
        self.engines = OutsideEngines(
            core.setup.config or Config(), core.setup.env, core.setup.scratch / "engines"
        )
        self._ended: set[str] = set()  # whose conversations are yet to be closed

    async def run(self, call: CallStarted, request: ModelRequest) -> None:
        core = self.core
        await self.engines.stop(call.agent)  # an interrupted turn may still be saving its memo
        host, turn = self._prepare(call, request, fresh=False)
        result = await self.engines.run_turn(turn, host)
        if result.lost and turn.memo:
            notice = f"{call.agent} starts a new conversation on {request.model.engine}, which lost the last."
            core.submit(
                cmd.Note(call.agent, "warning", f"{notice} It is given its earlier mail and answers.")
            )
            host, turn = self._prepare(call, request, fresh=True)
            result = await self.engines.run_turn(turn, host)
        host.stream.flush()
        host.save(result.memo)
        outcome = result.outcome
        if isinstance(outcome, Fault):
            outcome = replace(outcome, message=host.relative(outcome.message))
        else:
            outcome = replace(outcome, text=host.relative(outcome.text))
        report(core, call, outcome, result.usage, result.cost_nano, result.capped)

    def _prepare(
        self, call: CallStarted, request: ModelRequest, *, fresh: bool
    ) -> tuple["_Host", OutsideTurn]:
        core = self.core
        with core.lock:
            agent = core.d.agents[call.agent]
            levels = {name: clearance(core.d, agent, name) for name in NATIVE}
            memo = {} if fresh else self._memo(call.agent, request.model)
            prompt = outside_prompt(core.d, call, request, remembers=bool(memo))
        host = _Host(core, call, core.workers.tools.workspace(agent), self._owner(request.model))
        return host, OutsideTurn(
            agent.id,
            request.model,
            request.system,
            prompt,
            host.workspace,
            tuple(tool for tool in request.tools if tool.name not in NATIVE),
            {name: level for name, level in levels.items() if level != "deny"},
            request.output_schema,
            call.hold if call.capped else None,
            memo,
            core.workers.tools.toolbox.protection,
            core.setup.workspace,
        )

    def _owner(self, model: ModelInfo) -> str:
        """A fork must not go on with its source's conversation, nor a managed session with a new model."""
        return digest([self.core.setup.name, model.id if model.engine == "managed" else model.engine])

    def _memo(self, address: str, model: ModelInfo) -> dict[str, Any]:
        memo = dict(self.core.d.conversations[address].memo)
        return memo if memo.pop("owner", None) == self._owner(model) else {}

    def end(self, address: str) -> None:
        """An agent was terminated. Called under the lock."""
        self._ended.add(address)
        self.core.launch(self._close, address)

    async def _close(self, address: str) -> None:
        await self.engines.stop(address)
        with self.core.lock:
            model = self.core.d.models.get(self.core.d.agents[address].profile.model or "")
            memo = self._memo(address, model) if model else {}
        if model and memo:
            await self.engines.end(model.engine, address, memo)
        self._ended.discard(address)

    async def aclose(self) -> None:
        """Conversations stay open for a resume, unless the log is in memory and so cannot have one."""
        with self.core.lock:
            talks = self.core.d.conversations
            if self.core.setup.session_dir is None:
                self._ended.update(
                    key for key in talks.ids() if talks[key].memo and not self.core.d.agents[key].ended
                )
        await asyncio.gather(*map(self._close, self._ended))
        await self.engines.aclose()


class _Host:
    def __init__(self, core: Core, call: CallStarted, workspace: Path, owner: str) -> None:
        self.core, self.call, self.workspace, self.owner = core, call, workspace, owner
        self.stream = DeltaStream(core, call)
        self._names = {str(core.setup.scratch): "<session>", str(workspace): "."}
        either = "|".join(map(re.escape, sorted(self._names, key=len, reverse=True)))
        self._paths = re.compile(rf"({either})(?![\w-])(/(?=[\w.]))?")

    def relative(self, value: Any) -> Any:
        """Our own paths are logged relative."""
        try:
            return admit(value, Limits(), lambda text: repair(self._paths.sub(self._shorten, text)))
        except RefusedError as refusal:
            return str(refusal) if isinstance(value, str) else {"unrecorded": str(refusal)}

    def _shorten(self, found: re.Match[str]) -> str:
        name = self._names[found[1]]
        return "" if found[2] and name == "." else name + (found[2] or "")

    def _is_current(self) -> bool:
        return self.core.d.calls.get(self.call.call) is self.call

    async def call_tool(self, name: str, args: dict[str, Any]) -> tuple[str, bool]:
        core = self.core
        with core.lock:
            if not self._is_current():
                return OVER, True
            finished: Future[Outcome] = core.promise()
            begun = core.submit(
                cmd.RequestTool(self.call.agent, name, args), lambda outcome: core.keep(finished, outcome)
            )
        outcome = await asyncio.wrap_future(finished)
        await core.durable()
        with core.lock:
            limit = output_limit(core.d, core.d.agents[self.call.agent])
            return excerpt(
                core.d, outcome_text(core.d, outcome), begun.get("pending", ""), limit
            ), not outcome["ok"]

    async def permit(self, name: str, args: dict[str, Any]) -> Permit:
        core = self.core
        with core.lock:
            if not self._is_current():
                return Permit("", False, OVER)
            decided: Future[Outcome] = core.promise()
            request = cmd.RequestTool(self.call.agent, name, self.relative(args), foreign=True)
            key = core.submit(request, lambda outcome: core.keep(decided, outcome), drain=False).get(
                "pending", ""
            )
            core.workers.tools.permitted[key] = lambda: core.keep(decided, {"ok": True})
            core.proceed()
        try:
            outcome = await asyncio.wrap_future(decided)
        finally:
            core.workers.tools.permitted.pop(key, None)
        await core.durable()
        return Permit(key, outcome["ok"], outcome.get("error", ""))

    def finish_tool(self, call: str, text: str, is_error: bool) -> None:
        if not self.core.closed:
            self.core.submit(cmd.FinishTool(call, self.relative(text), is_error))

    def observe(self, name: str, args: dict[str, Any], text: str, is_error: bool) -> None:
        if not self.core.closed:
            seen = {
                "name": name,
                "args": self.relative(args),
                "text": self.relative(text),
                "is_error": is_error,
            }
            self.core.submit(cmd.Note(self.call.agent, "observed_tool", seen))

    def delta(self, text: str) -> None:
        self.stream.write(text)

    def save(self, memo: dict[str, Any]) -> None:
        if not self.core.closed:
            self.core.submit(cmd.SaveMemo(self.call.agent, memo and {**memo, "owner": self.owner}))
