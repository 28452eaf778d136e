"""A model request is a view of the log. Each extends the last unchanged, so providers can cache it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from conjure.effects.declarations import PAGER
from conjure.effects.outcomes import body_parts, outcome_parts, plain_text
from conjure.effects.turns.fingerprint import with_valid_thinking
from conjure.effects.turns.instructions import later_instructions
from conjure.effects.turns.jobs import shown_body
from conjure.effects.turns.request import (
    AssistantMessage,
    Message,
    ModelRequest,
    Shown,
    ToolResult,
    UserMessage,
    file_tokens,
)
from conjure.effects.turns.showing import Display, Fit, within_sight
from conjure.effects.turns.system_prompt import day_of, folder_note, system_prompt
from conjure.kernel.content import Content
from conjure.kernel.ids import GIVE, USE, USER
from conjure.kernel.models import ModelInfo, ToolSchema
from conjure.kernel.rules import authority
from conjure.kernel.state import Agent, Correction, Envelope, GrantChange, MailItem, ModelReply, State
from conjure.support.model_settings import overridden, thinking_tokens
from conjure.support.records import replace
from conjure.support.values import as_text, clip

SMALLEST_EXCERPT = 300
DAY = 86_400 * 1_000_000
ASSUMED_WINDOW = 128_000


def window_of(d: State, address: str, model: ModelInfo | None) -> int:
    """The catalog's, or an assumed one, unless the server has shown that it is smaller."""
    stated, talk = (model and model.context_window) or ASSUMED_WINDOW, d.conversations.get(address)
    return min(stated, talk.windows.get(model.id, stated)) if talk and model else stated


def output_limit(d: State, agent: Agent) -> int:
    """Characters of one output that this agent's model sees."""
    window = window_of(d, agent.id, d.models.get(agent.profile.model or ""))
    return _excerpt_limit(d, window, 1)


def _excerpt_limit(d: State, window: int, sharing: int) -> int:
    """Outputs that come together share a quarter of the window."""
    return min(d.settings.limits.tool_output_max_chars, max(window // sharing, SMALLEST_EXCERPT))


def output_cap(model: ModelInfo, window: int, wanted: int | None = None) -> int:
    return max(min(wanted or model.max_tokens, window // 4), 1)


def excerpt(d: State, text: str, handle: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    head, tail = limit * 2 // 3, limit // 6
    notice = d.settings.prompts["excerpt"].format(
        omitted=len(text) - head - tail, handle=f'"{handle}"', offset=head
    )
    return f"{text[:head]}\n{notice}\n{text[len(text) - tail :]}"


def offered_tools(d: State, agent: Agent, *, pager: bool) -> tuple[ToolSchema, ...]:
    """An agent with any tool has the pager from the start, since adding it later would change the prefix."""
    held = {*agent.authority.tools, PAGER}
    if not held.isdisjoint(("Spawn", "Call")):  # only then can it have an isolated helper
        held |= {tool.name for tool in d.settings.tools if tool.follows in held}
    tools = {
        tool.name: _for_holder(tool, held)
        for tool in d.settings.tools
        if tool.name in held and "not_called" not in tool.traits
    }
    for selector in authority.selectors(agent, USE):
        tools |= {tool.name: tool for tool in authority.selected_tools(d, selector)}
    offered = [tool for tool in tools.values() if not authority.is_denied(d, agent.authority, tool.name)]
    return tuple(offered) if pager or any(tool.name != PAGER for tool in offered) else ()


def _for_holder(tool: ToolSchema, held: set[str]) -> ToolSchema:
    if not (useless := [name for name, needed in tool.needs.items() if needed not in held]):
        return tool
    return replace(tool, parameters=_without(tool.parameters, useless))


def _without(schema: dict[str, Any], names: list[str], prefix: str = "") -> dict[str, Any]:
    if "properties" not in schema:
        return schema
    kept = (pair for pair in schema["properties"].items() if prefix + pair[0] not in names)
    return schema | {"properties": {name: _without(field, names, f"{prefix}{name}.") for name, field in kept}}


class Transcript:
    """Renders an agent's conversation for one model. `squeeze` halves the excerpts after each overflow."""

    def __init__(self, d: State, address: str, model: ModelInfo, squeeze: int = 0) -> None:
        self.d, self.address, self.model, self.squeeze = d, address, model, squeeze
        self.talk, self.window = d.conversations[address], window_of(d, address, model)
        self.needs_pager = False
        self.unseen: list[str] = []  # of the requests

    def messages(self, first: int, upto: int, notes: Sequence[tuple[int, str]] = ()) -> list[Message]:
        """Each note follows that many items. One whose place was compacted comes first."""
        day = self.d.agents[self.address].profile.ts // DAY
        found: list[Message] = [UserMessage(text) for position, text in notes if position <= first]
        for index, item in enumerate(self.talk.between(first, upto), first):
            if isinstance(item, MailItem) and (ts := self.d.messages[item.mail[-1]].ts) // DAY != day:
                day = ts // DAY
                found.append(UserMessage(f"[{self.d.settings.prompts['date'].format(date=day_of(ts))}]"))
            if message := self.message(item, thinking=index >= self.talk.thinking_from):
                found.append(message)
            if notes:
                found += [UserMessage(text) for position, text in notes if position == index + 1]
        return found

    def compacted(self) -> list[Message]:
        """What stands for the compacted items: their summary, and what the agent was asked, as it was asked.

        If all of that does not fit, the first message and the latest are shown, and the pager has the rest.
        """
        if not self.talk.summary or self.model.outside:
            return []
        prompts, mail = self.d.settings.prompts, [self.d.messages[key] for key in self.talk.kept]
        room, shown, left_out = (self.window * 3 // 4) >> self.squeeze, dict[int, str](), []
        display, seen = self._display(8), dict[int, tuple[Shown, ...]]()
        for index in (0, *range(len(mail) - 1, 0, -1)) if mail else ():
            m = mail[index]
            text, files = self._unless_withheld(m.msg_id, *body_parts(m.body))
            if m.from_ == USER and index and room < min(len(text), SMALLEST_EXCERPT):
                room, self.needs_pager = 0, True
                left_out.append(index)
            else:
                most = max(room if index or len(mail) == 1 else room * 2 // 3, SMALLEST_EXCERPT)
                shown[index] = self._header(m) + self._excerpt(text, m.msg_id, most)
                if files:
                    brief = partial(self._fit, among=2 * len(mail))
                    shown[index], images = self._with_files(display, m.msg_id, shown[index], files, brief)
                    seen[index] = images
                room -= len(shown[index]) + 2
        if left_out:
            shown[left_out[-1]] = prompts["more_kept"].format(count=len(left_out))
        kept = "\n\n".join([prompts["kept"], *(shown[index] for index in sorted(shown))])
        return [
            *(
                [UserMessage(kept, files=tuple(one for index in sorted(seen) for one in seen[index]))]
                if shown
                else []
            ),
            UserMessage(f"{prompts['summary']}\n{self.talk.summary}"),
        ]

    def message(
        self, item: MailItem | Correction | GrantChange | ModelReply, *, thinking: bool = True
    ) -> Message | None:
        if isinstance(item, MailItem):
            display = self._display(2)
            mail = [self._mail(self.d.messages[key], len(item.mail), display) for key in item.mail]
            lead = f"{self.d.settings.prompts['steered']}\n" if item.joined else ""
            return UserMessage(
                lead + "\n\n".join(m[0] for m in mail), files=tuple(one for m in mail for one in m[1])
            )
        if isinstance(item, Correction):
            return self._late_results(item) if item.calls else UserMessage(item.text)
        if isinstance(item, GrantChange):
            return self._grant(item)
        reply = item.reply
        if self.model.outside or not (reply.text.strip() or reply.tool_uses):
            return None  # the engine has its own copy; and providers reject an empty message
        results, display, sharing = [], self._display(3), len(reply.tool_uses)
        for key, use in zip(item.tool_calls, reply.tool_uses, strict=True):
            text, is_error, shown = self._result(key, display, sharing)
            results.append(ToolResult(use.id, use.name, text, is_error, files=shown))
        self.needs_pager |= bool(results)  # vendors reject calls in a request that has no tools
        raw = reply.raw if thinking and item.model == self.model.id else None  # it is signed for one model
        return AssistantMessage(reply.text, reply.tool_uses, tuple(results), raw, item.digest)

    def _result(self, key: str, display: Display, sharing: int) -> tuple[str, bool, tuple[Shown, ...]]:
        outcome = self.d.tools[key].outcome
        assert outcome is not None, "a request is built only once every call has its result"
        text, files = self._unless_withheld(key, *outcome_parts(self.d, outcome))
        if key in self.talk.withheld and outcome["ok"]:  # it may be a payment, beside what was refused
            text = f"{self.d.settings.prompts['succeeded']} {text}"
        fit = partial(self._fit, among=sharing)
        text, shown = self._with_files(display, key, fit(text, key, 1), files, fit)
        return text, not outcome["ok"], shown

    def _unless_withheld(self, key: str, text: str, files: list[Content]) -> tuple[str, list[Content]]:
        return (self.d.settings.prompts["withheld"], []) if key in self.talk.withheld else (text, files)

    def _late_results(self, item: Correction) -> UserMessage:
        display, prompts = self._display(3), self.d.settings.prompts
        parts, files = [item.text], list[Shown]()
        for key in item.calls:
            text, _, shown = self._result(key, display, len(item.calls))
            call = self.d.tools[key]
            head = prompts["late_result"].format(tool=call.name, args=clip(as_text(call.args), 200))
            parts.append(f"{head}\n{text}")
            files += shown
        return UserMessage("\n\n".join(parts), files=tuple(files))

    def _display(self, part: int) -> Display:
        """Files that come together share that part of the window."""
        return Display(self.d.settings.prompts, self.model.sight, (self.window // part) >> self.squeeze)

    def _with_files(
        self, display: Display, source: str, text: str, files: list[Content], fit: Fit
    ) -> tuple[str, tuple[Shown, ...]]:
        if not files:
            return text, ()
        notes, shown = display.show(source, files, fit)
        self.needs_pager |= display.needs_pager
        return f"{text}\n{notes}".lstrip("\n"), shown

    def _fit(self, text: str, handle: str, sharing: int, among: int = 1) -> str:
        limit = _excerpt_limit(self.d, self.window, sharing * among)
        return self._excerpt(text, handle, max(limit >> self.squeeze, 1))

    def _fit_task(self, text: str, handle: str, sharing: int) -> str:
        """It is cut only if it cannot fit."""
        is_assumed = self.model.context_window is None and self.window == ASSUMED_WINDOW
        if not self.squeeze and (is_assumed or len(text) * sharing <= self.window * 2):
            return text if text.strip() else "(an empty message)"
        return self._fit(text, handle, sharing)

    def _excerpt(self, text: str, handle: str, limit: int) -> str:
        self.needs_pager |= len(text) > limit
        return excerpt(self.d, text, handle, limit)

    def _name(self, address: str) -> str:
        label = agent.profile.label if (agent := self.d.agents.get(address)) else None
        return f"{address} ({label})" if label else address

    def _mail(self, m: Envelope, sharing: int, display: Display) -> tuple[str, tuple[Shown, ...]]:
        text, files = (
            (m.body["error"], []) if m.kind in ("failure", "paused") else body_parts(shown_body(self.d, m))
        )
        text, files = self._unless_withheld(m.msg_id, text, files)
        fit: Fit = (
            self._fit_task if m.from_ == USER or m.kind == "request" else partial(self._fit, among=sharing)
        )
        fitted, known = fit(text, m.msg_id, 1), len(display.unseen)
        shown = self._with_files(display, m.msg_id, self._header(m) + fitted, files, fit)
        if m.kind == "request":
            self.unseen += [
                *(["all of its text"] if text.strip() and fitted != text else []),
                *display.unseen[known:],
            ]
        return shown

    def _header(self, m: Envelope) -> str:
        if m.from_ == USER:
            asked = self.d.messages.get(m.in_reply_to or "") if m.kind == "reply" else None
            return f"[The answer to your question: {clip(plain_text(asked.body), 300)}]\n" if asked else ""
        about = f", in reply to {m.in_reply_to}" if m.in_reply_to else ""
        if not m.in_reply_to and m.thread_id != m.msg_id:
            about = f", in thread {m.thread_id}"
        return f"[{m.tag or m.kind} {m.msg_id} from {self._name(m.from_)} to you, {m.to}{about}]\n"

    def _grant(self, item: GrantChange) -> Message | None:
        if item.capability.startswith(GIVE):
            return None
        toolkit = item.capability.removeprefix(USE)
        what = (
            f"use the toolkit {toolkit}" if toolkit != item.capability else f"write to {self._name(toolkit)}"
        )
        return UserMessage(f"[You can {'now' if item.held else 'no longer'} {what}.]")


def step_request(d: State, agent: Agent, model: ModelInfo, upto: int) -> ModelRequest:
    transcript = Transcript(d, agent.id, model, d.conversations[agent.id].squeeze)
    opening = [UserMessage(note)] if (note := folder_note(d, agent)) else []
    notes = [] if model.outside else later_instructions(d, agent, transcript.window)
    messages = (*opening, *transcript.compacted(), *transcript.messages(transcript.talk.first, upto, notes))
    if model.sight and file_tokens(messages):
        fitting = tuple(within_sight(messages, model.sight, d.settings.prompts))
        messages, transcript.needs_pager = fitting, transcript.needs_pager or fitting != messages
    tools = offered_tools(d, agent, pager=transcript.needs_pager or model.outside)
    settings = overridden(model.settings, agent.profile.settings)
    cap = output_cap(model, transcript.window, settings.pop("max_tokens", None))
    system, schema = system_prompt(d, agent, transcript.window), agent.profile.output_schema
    request = ModelRequest(
        model,
        system,
        messages,
        tools,
        cap,
        schema,
        settings,
        agent.profile.searches,
        tuple(transcript.unseen),
    )
    return with_valid_thinking(request)


def side_request(
    d: State, agent: Agent, model: ModelInfo, system: str, text: str, cap: int, files: tuple[Shown, ...] = ()
) -> ModelRequest:
    """A call about the conversation, under the same settings as the conversation itself."""
    settings = overridden(model.settings, agent.profile.settings)
    steps_cap = output_cap(model, window_of(d, agent.id, model), settings.pop("max_tokens", None))
    cap = max(cap, min(cap + thinking_tokens(settings), steps_cap))
    return ModelRequest(model, system, (UserMessage(text, files=files),), (), cap, None, settings)


def as_prose(messages: tuple[Message, ...] | list[Message]) -> str:
    """A conversation as one text, for a summary, a judge or a diff."""
    lines = []
    for message in messages:
        if isinstance(message, UserMessage):
            lines.append(f"IN: {message.text}")
            continue
        lines += [f"AGENT: {message.text}"] if message.text else []
        for use, result in zip(message.tool_uses, message.results, strict=True):
            lines += [f"CALL: {use.name} {as_text(use.args)}", f"RESULT: {result.content}"]
    return "\n".join(lines)
