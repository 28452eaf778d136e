"""A model call's request, derived again by the planner and checked against the digest in the log."""

import difflib
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from attrs import evolve, frozen

from conjure.effects.planner import Planner
from conjure.effects.turns.fingerprint import wire_form
from conjure.effects.turns.outside_prompt import outside_prompt
from conjure.effects.turns.prompts import PROMPTS
from conjure.effects.turns.request import Message, ModelRequest, Shown, UserMessage
from conjure.interpreters.config import presets
from conjure.interpreters.executors.attachments import Attachments
from conjure.interpreters.store.attachments import StoredFiles
from conjure.interpreters.store.folders import read_manifest
from conjure.interpreters.store.locations import store_at
from conjure.interpreters.store.reader import JournalReader
from conjure.kernel import events as ev
from conjure.kernel.machine import Fold
from conjure.kernel.state import State
from conjure.projections.calls import Call, Calls
from conjure.projections.text import count, some
from conjure.support.errors import ConfigError
from conjure.support.model_settings import merged

Json = dict[str, Any]

_MATCHES = "Exact: it was derived from the log, and matches the digest that was recorded when it was sent."
_OUTSIDE = (
    "This is what conjure handed to the engine. The engine adds its own instructions and tools, keeps the "
    "earlier conversation, and writes the requests of its own model calls, whose text is not in the log."
)


@frozen
class Derived:
    request: ModelRequest | None
    is_exact: bool
    verdict: str
    prompt: str | None = None  # the one text that an outside engine is given


def derive(d: State, call: Call, *, is_scrubbed: bool = False) -> Derived:
    """`d` is the state just before the call. Pruned or not, it gives the same request."""
    start, planner = call.start, Planner()
    if start.within:
        return Derived(
            None, False, f"The engine wrote this request, within {start.within}. The log has its cost only."
        )
    if d.rules == 1:
        why = "this part of the log is in format 1, whose requests were built by other rules"
    elif d.rules != ev.RULES_VERSION:
        why = f"it was made under rules {d.rules}, and this conjure has rules {ev.RULES_VERSION}"
    elif is_scrubbed:
        why = "this export was scrubbed, which changed text that the model was sent"
    else:
        why = "the log does not lead to it. `conjure replay --verify` shows where they part"
    if d.rules != ev.RULES_VERSION:  # its log lacks the prompts that were added since
        d = evolve(d, settings=evolve(d.settings, prompts={**PROMPTS, **d.settings.prompts}))
    try:
        command = planner.call(d, d.agents[start.agent], start.model, start.purpose, start.upto)
        assert planner.last_request is not None
        request = evolve(planner.last_request, max_tokens=start.max_tokens)
        remembers = bool(d.conversations[start.agent].memo) and not call.is_fresh
        prompt = outside_prompt(d, start, request, remembers=remembers) if start.outside else None
    except (LookupError, AssertionError, AttributeError, TypeError, ValueError):
        return Derived(None, False, f"The request cannot be derived: {why}.")
    if command.digest == start.digest:
        return Derived(request, True, _MATCHES, prompt)
    verdict = f"Not exact: {why}. What is shown does not match the recorded digest, so it is only close."
    return Derived(request, False, verdict, prompt)


class Inspection:
    """One call. `state_before` gives the state before an event."""

    def __init__(self, folder: Path, calls: Calls, seq: int, state_before: Callable[[int], State]) -> None:
        self._folder, self._calls, self.call = folder, calls, _find(calls, seq)
        self._earlier = calls.last_like(self.call.start.agent, self.call.start.purpose, seq)
        about = read_manifest(folder).get("archive")
        self.is_export, is_scrubbed = (
            about is not None,
            isinstance(about, dict) and bool(about.get("scrubbed")),
        )
        self._before = self._earlier and derive(
            state_before(self._earlier.seq), self._earlier, is_scrubbed=is_scrubbed
        )
        self.state = state_before(seq)
        self.derived = derive(self.state, self.call, is_scrubbed=is_scrubbed)

    @classmethod
    def read(cls, folder: Path, seq: int) -> "Inspection":
        """Reads no further than the call's end, and keeps only the states that it needs."""
        reader, calls, fold, states = JournalReader(folder), Calls(), Fold(), dict[int, State]()
        wanted: Call | None = None
        for event in reader.events():
            try:
                calls.add(event)
            except LookupError as error:
                raise reader.does_not_follow(event.seq, error) from None
            if event.seq >= seq and calls.all and calls.all[-1].seq >= seq:
                wanted = wanted or calls.all[-1]
                if wanted.end or wanted.seq != seq:
                    break
        start = _find(calls, seq).start
        earlier = calls.last_like(start.agent, start.purpose, seq)
        for event in JournalReader(folder).feed(fold, seq - 1):
            if event.seq + 1 in (seq, earlier and earlier.seq):
                states[event.seq + 1] = fold.state
        return cls(folder, calls, seq, states.__getitem__)

    def report(self) -> Json:
        call, derived = self.call, self.derived
        return {
            **call.row(),
            "exact": derived.is_exact,
            "verdict": derived.verdict,
            "digest": call.start.digest,
            "notes": list(self._notes()),
            "request": _described(derived),
            "changes": self._changes(),
            "reply": _reply(call.end),
        }

    def attachments(self) -> Attachments:
        return Attachments(StoredFiles(store_at(self._folder)))

    def wire_name(self) -> str | None:
        model = self.derived.request and self.derived.request.model
        if not model or model.outside or model.provider == "offline":
            return None
        return presets.wire_of(model.provider, model.model)

    def wire_body(self) -> Json:
        """As the vendor's format has it, with its files."""
        from conjure.interpreters.models import wire_settings
        from conjure.interpreters.models.remote import WIRES

        if (name := self.wire_name()) is None or self.derived.request is None:
            why = "conjure sent no HTTP request for it" if self.derived.request else "it cannot be derived"
            raise ConfigError(f"The call at event {self.call.seq} has no wire body: {why}.")
        request = self.attachments().loaded(self.derived.request)
        body: Json = merged(WIRES[name].write(request, frozenset()), wire_settings.fields_for(request))
        return body

    def wire_notes(self) -> list[str]:
        """What an endpoint refused is learned by the process, and the log has only the words for it."""
        model = self.call.start.model
        ends = (call.end for call in self._calls.before(self.call.seq) if call.start.model == model)
        faults = (end.fault.message for end in ends if isinstance(end, ev.CallFailed))
        learned = dict.fromkeys(text for text in faults if text.endswith("so it is no longer sent."))
        return [f"The wire body may differ in this, which an earlier call found: {text}" for text in learned]

    def _notes(self) -> Iterator[str]:
        start = self.call.start
        if start.outside:
            yield _OUTSIDE
        if start.metering:
            yield "The cost of each of those calls is logged by itself, and is not counted here."
        if start.lowered:
            why = "to leave room in the budget for other agents" if start.shared else "to fit the budget"
            yield f"max_tokens was lowered to {start.max_tokens:,}, {why}."
        yield from self.wire_notes()

    def _changes(self) -> Json | None:
        """Since the agent's last call of the same kind. `first_new` counts the messages that are as then."""
        if self.call.start.within or not (self._earlier and self._before):
            return None
        old, new = _described(self._before), _described(self.derived)
        if old is None or new is None:
            said = ["The two requests cannot be compared."]
            return {"since": self._earlier.seq, "lines": said, "system_diff": "", "first_new": 0}
        same = 0 if self.call.start.outside else _shared_start(self._before, self.derived)
        lines = list(_differences(old, new))
        if gone := 0 if self.call.start.outside else len(old["messages"]) - same:
            cause = ", after a compaction" if self.call.start.first > self._earlier.start.first else ""
            lines.append(f"{count(gone, 'message')} changed or left out, from number {same + 1} on{cause}.")
        if added := len(new["messages"]) - same:
            lines.append(f"{count(added, 'message')} {'from there on' if gone else 'added'}.")
        if not self._before.is_exact:
            lines.append("The earlier request could not be derived exactly.")
        diff = difflib.unified_diff(old["system"].splitlines(), new["system"].splitlines(), lineterm="", n=1)
        return {
            "since": self._earlier.seq,
            "lines": lines or ["Nothing: it is the same request again."],
            "system_diff": "\n".join(list(diff)[2:]),
            "first_new": same,
        }


def _find(calls: Calls, seq: int) -> Call:
    if call := calls.starting_at(seq):
        return call
    near = [f"event {one.seq} ({one.start.agent}, {one.kind})" for one in calls.around(seq) if one]
    if not near:
        raise ConfigError("This session has made no model call.")
    lead = "The nearest start at" if len(near) > 1 else "The nearest starts at"
    raise ConfigError(f"No model call starts at event {seq}. {lead} {' and '.join(near)}.")


def _described(derived: Derived) -> Json | None:
    if (request := derived.request) is None:
        return None
    messages, tools = [*map(_message, request.messages)], request.tools
    if derived.prompt is not None:
        from conjure.interpreters.executors.engine_turns import NATIVE  # it loads every tool

        files = [file for message in messages for file in message["files"]]
        messages = [{"role": "user", "text": derived.prompt, "files": files}]
        tools = tuple(tool for tool in tools if tool.name not in NATIVE)
    settings = {"model": request.model.id, "max_tokens": request.max_tokens, **request.settings}
    return {
        "settings": settings | ({"web_search": True} if request.search else {}),
        "system": request.system,
        "tools": [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in tools],
        "output_schema": request.output_schema,
        "messages": messages,
    }


def _message(message: Message) -> Json:
    if isinstance(message, UserMessage):
        return {"role": "user", "text": message.text, "files": _files(message.files)}
    uses = [
        {"id": use.id, "name": use.name, "args": use.args}
        | {"result": result.content, "is_error": result.is_error, "files": _files(result.files)}
        for use, result in zip(message.tool_uses, message.results, strict=True)
    ]
    return {"role": "assistant", "text": message.text, "files": [], "tool_uses": uses, "raw": message.raw}


def _files(files: Iterable[Shown]) -> list[Json]:
    return [
        {"handle": one.handle, "name": one.content.name, "media_type": one.content.media_type}
        | {"pages": [one.first_page, one.last_page] if one.first_page else None, "most_tokens": one.tokens}
        for one in files
    ]


def _reply(end: ev.CallFinished | ev.CallFailed | None) -> Json | None:
    if end is None:
        return None
    if isinstance(end, ev.CallFailed):
        return {
            "seq": end.seq,
            "text": "",
            "tool_uses": [],
            "stop": end.fault.kind,
            "error": end.fault.message,
        }
    uses = [{"id": use.id, "name": use.name, "args": use.args} for use in end.reply.tool_uses]
    error = f"It was not taken as an answer ({end.flaw}). {end.reply.detail}".strip() if end.flaw else None
    return {"seq": end.seq, "text": end.reply.text, "tool_uses": uses, "stop": end.reply.stop, "error": error}


def _shared_start(old: Derived, new: Derived) -> int:
    assert old.request and new.request
    pairs = list(zip(old.request.messages, new.request.messages, strict=False))
    return next((n for n, (a, b) in enumerate(pairs) if wire_form(a) != wire_form(b)), len(pairs))


def _differences(old: Json, new: Json) -> Iterator[str]:
    for name in dict.fromkeys([*old["settings"], *new["settings"]]):
        sides = [
            json.dumps(one["settings"][name]) if name in one["settings"] else "unset" for one in (old, new)
        ]
        if sides[0] != sides[1]:
            yield f"{name} went from {sides[0]} to {sides[1]}."
    if old["system"] != new["system"]:
        yield "The system prompt changed."
    had, has = ({tool["name"]: tool for tool in one["tools"]} for one in (old, new))
    for what, names in (
        ("added", [name for name in has if name not in had]),
        ("removed", [name for name in had if name not in has]),
        ("changed", [name for name in has if had.get(name, has[name]) != has[name]]),
    ):
        if names:
            yield f"Tools {what}: {some(names, 20)}."
    if old["output_schema"] != new["output_schema"]:
        yield "The output schema changed."
