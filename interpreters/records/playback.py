"""Verify for scripts: each recorded execution runs again in its sandbox, on the answers that it had."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from attrs import Factory, define

from conjure.effects.programs.workflow import BEGIN, Execution, History, Transcriber, digest, inner_scope
from conjure.effects.programs.workflow_calls import Caller
from conjure.effects.programs.workflow_requests import (
    Funds,
    ScriptAnswer,
    ScriptError,
    ScriptRequest,
    ScriptStep,
)
from conjure.interpreters.sandboxes.driver import drive
from conjure.kernel.events import Event, Noted, ProgramEnded, Sent
from conjure.kernel.ids import USER
from conjure.kernel.machine import Fold
from conjure.kernel.state import State
from conjure.support.errors import ConfigError

_DERIVED = ("requests", "reads", "result", "error")


class Diverged(Exception):
    def __init__(self, seq: int, what: str, recorded: Any, derived: Any) -> None:
        super().__init__(what)
        self.seq, self.what, self.recorded, self.derived = seq, what, recorded, derived


class _Exhausted(Exception):
    """The recorded execution went no further."""


@define
class Playback:
    executions: int = 0
    diverged: Diverged | None = None
    notes: list[str] = Factory(list)
    unchecked: list[str] = Factory(list)


def verify_scripts(events: Iterable[Event], *, scrubbed: bool = False) -> Playback:
    """Scrubbing changes the text that a script saw, so in an export a difference is only noted."""
    past, history, began = Fold(keeps_past=True), History(), {}
    reported: dict[int, Sent] = {}
    for event in events:
        past.add(event)
        history.feed((event,))
        if isinstance(event, Noted) and event.kind == BEGIN:
            began[event.seq] = past.state
        elif isinstance(event, Sent) and (event.to, event.kind) == (USER, "reply"):
            reported[event.seq] = event
    report, keys = Playback(), dict[str, Any]()
    for execution in history.executions:
        keys |= {agent: execution.entries.get(request, {}).get("key") for request, agent in execution.agents}
        caller = Caller(began[execution.seq], execution.program, execution.allowed)
        host = _RecordedHost(execution, history, caller, past.view, keys)
        try:
            with ThreadPoolExecutor(1) as thread:  # the caller may be on an event loop already
                thread.submit(asyncio.run, host.play()).result()
            _check_report(execution, reported)
            report.executions += 1
        except ConfigError as error:
            report.unchecked.append(f"{execution.script.name} was not run again. {error}")
        except Diverged as diverged:
            if not scrubbed:
                report.diverged = diverged
                break
            report.notes.append(
                f"{execution.script.name} differs from line {diverged.seq + 1} on, as scrubbing can cause. "
                "From there its steps were taken as recorded."
            )
    return report


def _check_report(execution: Execution, reported: dict[int, Sent]) -> None:
    end: ProgramEnded | None = execution.ended
    if end and not end.code and (sent := reported.get(end.seq + 1)):
        returned = execution.steps[-1].get("result") if execution.steps else None
        if digest(sent.body) != returned:
            raise Diverged(
                sent.seq, f"this is not what {execution.script.name} returned", sent.body, returned
            )


class _RecordedHost:
    def __init__(
        self, execution: Execution, history: History, caller: Caller, end: State, keys: dict[str, Any]
    ) -> None:
        self._execution, self._replies, self._caller = execution, history.replies, caller
        self._end, self._keys = end, keys
        self._transcriber = Transcriber(caller.content)
        self._agents = dict(execution.agents)
        self._index = 0
        # Whether time or memory runs out depends on the machine, so that last step is taken as recorded.
        self._steps = [step for step in execution.steps if not step.get("error", {}).get("bound")]

    async def play(self) -> None:
        if self._steps:
            try:
                with suppress(_Exhausted, ScriptError):
                    await drive(self._execution.script, self)
            except (LookupError, TypeError) as error:  # a forged step can name anything
                raise self._diverged("cannot take this step", self._steps[self._index], repr(error)) from None
        if self._index < len(self._steps):
            raise self._diverged("ends before this step", self._steps[self._index], None)

    def funds(self) -> Funds:
        funds: Funds = self._steps[self._index].get("reads", {})
        return funds

    def record(self, answer: ScriptAnswer, step: ScriptStep) -> None:
        note = self._steps[self._index]
        recorded, derived = {key: note[key] for key in _DERIVED if key in note}, self._transcriber.step(step)
        if derived != recorded:
            raise self._diverged("does otherwise when it runs again", recorded, derived)
        for request in step.requests:
            if request.id in self._agents:
                self._check_agent(request, self._agents[request.id])
        self._index += 1

    async def next_answer(self) -> ScriptAnswer:
        if self._index == len(self._steps):
            raise _Exhausted
        note = self._steps[self._index]
        entry = self._execution.entries[note["answer"]]
        if entry["op"] == "workflow":
            return ScriptAnswer(entry["id"], inner_scope(entry))
        if self._keys.get(note["agent"]) != entry["key"]:
            raise self._diverged(
                "was given another call's result", self._keys.get(note["agent"]), entry["key"]
            )
        reply = None if "failure" in note else self._replies.get(note["agent"])
        return ScriptAnswer(entry["id"], reply and reply.body)

    def _check_agent(self, request: ScriptRequest, address: str) -> None:
        d, spec = self._end, self._caller.spec(request)
        recorded = [d.messages[d.mailboxes[address].inbox[0]].body, d.agents[address].profile.output_schema]
        if recorded != (derived := [spec.initial_message, spec.output_schema]):
            raise self._diverged(f"asks {address} something else", recorded, derived)

    def _diverged(self, what: str, recorded: Any, derived: Any) -> Diverged:
        seq = self._execution.step_seqs[self._index]
        return Diverged(seq, f"{self._execution.script.name} {what}", recorded, derived)
