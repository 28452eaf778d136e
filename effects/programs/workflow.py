"""How a script's executions are written in the log, and read back for resume, verify and display.

| Note           | Says |
|----------------|------|
| `script.edit`  | The user gave an open program another script |
| `script.begin` | An execution began, of the script last given |
| `script.step`  | The answer that it got next, the funds that it read and the requests that it made |
| `script.agent` | The agent that serves a request, be it new or continued |
| `script.scope` | The passive agent that is the ceiling of a scope |

A result is stored once, as its agent's reply. A step only names that agent.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import orjson
from attrs import Factory, define

from conjure.effects.programs.workflow_requests import TOP, BoundError, Script, ScriptRequest, ScriptStep
from conjure.kernel.events import Event, Noted, ProgramEnded, ProgramStarted, Sent
from conjure.kernel.ids import is_collector

EDIT, BEGIN, STEP, AGENT, SCOPE = (f"script.{kind}" for kind in ("edit", "begin", "step", "agent", "scope"))

Entry = dict[str, Any]  # a request as the log holds it


def digest(value: Any) -> str:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()[:24]


def script_to_args(script: Script) -> dict[str, Any]:
    return {"script": script.source, "name": script.name, "args": script.args}


def script_from_args(args: dict[str, Any]) -> Script:
    default = "script.js" if args.get("language") == "javascript" else "script.py"
    return Script(args["script"], args.get("name") or default, args.get("args"))


class Transcriber:
    """Writes one execution's steps as notes. `content` gives what decides an agent call's result."""

    def __init__(self, content: Callable[[ScriptRequest], Any]) -> None:
        self._content = content
        self._seen: Counter[str] = Counter()
        self._phases: dict[str, str | None] = {TOP: None}
        self._scope_keys = {TOP: ""}

    def step(self, step: ScriptStep) -> dict[str, Any]:
        note: dict[str, Any] = {"requests": [self._entry(request) for request in step.requests]}
        if step.reads:
            note["reads"] = {scope: dict(step.reads[scope]) for scope in sorted(step.reads)}
        if step.error:
            error = step.error
            note["error"] = {
                "problem": error.problem,
                "line": error.line,
                "bound": isinstance(error, BoundError),
            }
        elif step.done:
            note["result"] = digest(step.result)
        return note

    def _entry(self, request: ScriptRequest) -> Entry:
        scope, data = request.scope, request.data
        if request.op == "phase":
            self._phases[scope] = data["title"]
        entry: Entry = {"op": request.op, "id": request.id, "scope": scope, "phase": self._phases[scope]}
        if request.op == "agent":
            entry["key"] = self._key(self._content(request))
            entry["asked"] = digest(data)
            entry |= {name: data[name] for name in ("label", "phase") if name in data}
        else:
            entry |= data
        if request.op == "workflow":
            inner = inner_scope(entry)
            entry["key"] = self._scope_keys[inner] = self._key([self._scope_keys[scope], data["name"]])
            self._phases[inner] = data["name"]
        return {name: value for name, value in entry.items() if value is not None}

    def _key(self, content: Any) -> str:
        """Content and occurrence. The order of calls follows that of results, so it is no part of a key."""
        stem = digest(content)
        self._seen[stem] += 1
        return f"{stem}.{self._seen[stem]}"


def inner_scope(opening: Entry) -> str:
    return f"{opening['scope']}/{opening['id']}"


@define
class Execution:
    """One run of a script, from its first line."""

    program: str
    script: Script
    seq: int
    allowed: dict[str, Any]
    steps: list[dict[str, Any]] = Factory(list)
    step_seqs: list[int] = Factory(list)
    entries: dict[int, Entry] = Factory(dict)  # the requests that wait, by id
    agents: list[tuple[int, str]] = Factory(list)  # request id, the agent that served it
    ceilings: list[tuple[str, str]] = Factory(list)  # a scope's key, its agent
    ended: ProgramEnded | None = None


@define
class History:
    """Every execution in a log, and what its agents answered."""

    executions: list[Execution] = Factory(list)
    scripts: dict[str, Script] = Factory(dict)  # by program
    replies: dict[str, Sent] = Factory(dict)  # by agent: its reply or its failure
    _latest: dict[str, Execution] = Factory(dict)

    def feed(self, events: Iterable[Event]) -> "History":
        for event in events:
            match event:
                case Sent(kind="reply" | "failure") if event.to in self.scripts:
                    self.replies.setdefault(event.from_, event)
                case ProgramStarted(kind="script"):
                    self.scripts[event.program] = script_from_args(event.args)
                case ProgramEnded() if event.program in self._latest:
                    self._latest[event.program].ended = event
                case Noted() if is_collector(event.by) and event.by in self.scripts:
                    self._note(event)
        return self

    def _note(self, note: Noted) -> None:
        if note.kind == EDIT:
            self.scripts[note.by] = script_from_args(note.data)
        elif note.kind == BEGIN:
            self._latest[note.by] = Execution(note.by, self.scripts[note.by], note.seq, note.data)
            self.executions.append(self._latest[note.by])
        elif note.kind == STEP:
            execution = self._latest[note.by]
            execution.steps.append(note.data)
            execution.step_seqs.append(note.seq)
            execution.entries |= {entry["id"]: entry for entry in note.data["requests"] if "id" in entry}
        elif note.kind == AGENT:
            self._latest[note.by].agents.append((note.data["id"], note.data["agent"]))
        elif note.kind == SCOPE:
            self._latest[note.by].ceilings.append((note.data["key"], note.data["agent"]))
