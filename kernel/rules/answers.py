"""What counts as an answer, whether it is a step, a summary, a verdict, a vote or structured output.

| A reply that is          | Is                                                  | And then fails as |
|--------------------------|-----------------------------------------------------|-------------------|
| cut, in plain text       | continued                                           | `max_tokens`      |
| cut, in any other way    | asked for again                                     | `max_tokens`      |
| withdrawn or unreadable  | asked for again, with what was wrong                | `malformed`       |
| empty, when one is due   | asked for again                                     | `empty`           |
| outside its schema       | asked for again, with what was wrong                | `schema`          |
| refused or filtered      | given to the fallback, if its vendor advises that   | `refusal`         |
"""

import re
from collections.abc import Sequence
from functools import reduce
from typing import Any

from conjure.kernel import events as ev
from conjure.kernel.json_text import conform
from conjure.kernel.models import Reply
from conjure.kernel.state import Agent, Conversation, Correction, MailItem, ModelReply, Turn
from conjure.kernel.values import clip

MAX_REPAIRS = 2  # tries after the first
ANCHOR_CHARS = 60
_FLAWS: dict[str, ev.Flaw] = {
    "length": "max_tokens",
    "invalid": "malformed",
    "refusal": "refusal",
    "declined": "refusal",
}


def flaw_of(call: ev.CallStarted, reply: Reply, cut: str) -> ev.Flaw | None:
    """A step may end with no text, since the agent may be waiting for others. `judge_final` sees to that."""
    if _loses(cut, reply):
        return "max_tokens"
    if reply.stop == "length" and call.lowered:
        return "budget"
    return _FLAWS.get(reply.stop) or (None if call.purpose == "step" or reply.text.strip() else "empty")


def is_last_try(turn: Turn, flaw: ev.Flaw | None) -> bool:
    return flaw == "refusal" or (flaw not in (None, "budget") and turn.flaws >= MAX_REPAIRS)


def is_kept(agent: Agent, call: ev.CallStarted, reply: Reply, cut: str) -> bool:
    """Whether a flawed reply joins the conversation: only what can be built on does."""
    if reply.stop != "length" or call.purpose != "step" or _loses(cut, reply):
        return False
    if reply.tool_uses:  # the whole calls run, and the result of the cut one says what happened
        return not call.lowered
    can_go_on = call.shared or not call.lowered
    return can_go_on and bool(reply.text.strip()) and agent.profile.output_schema is None


def correction(flaw: ev.Flaw, reply: Reply, cut: str, *, kept: bool) -> str | None:
    """What the model is told before its next step."""
    if flaw == "malformed":
        return f"[Your last reply could not be used. {clip(reply.detail, 1000)} Try again.]"
    if kept and reply.tool_uses and not reply.tool_uses[-1].problem:
        return "[Your reply was cut off at the output limit, after the calls above. Go on from there.]"
    if _loses(cut, reply) or (kept and not reply.tool_uses):
        anchor = _anchor(_add(cut, reply) if kept else cut)
        where = (
            f"starting with these last words again:]\n{anchor}" if anchor else "from its very next letter.]"
        )
        return f"[Your reply was cut off at the output limit. Write only the rest of it, {where}"
    if kept or flaw != "max_tokens":
        return None
    if reply.text.strip():
        return "[Your reply was cut off at the output limit, and is lost. Give it again, whole and shorter.]"
    return "[Your last reply reached the output limit before it had any text. Think less, and write sooner.]"


def failure(flaw: ev.Flaw, call: ev.CallStarted, reply: Reply) -> str:
    if flaw == "refusal":
        return clip(f"{call.model} declined to answer. {reply.detail or reply.text}".strip(), 600)
    what = {"step": "reply", "compact": "summary"}.get(call.purpose, "verdict")
    tries = f"in {MAX_REPAIRS + 1} tries"
    if flaw == "max_tokens":
        return (
            f"{call.model} did not finish its {what} within max_tokens ({call.max_tokens:,}), {tries}. "
            "Raise max_tokens (up to a quarter of context_window), lower effort, or ask for less at once."
        )
    return clip(f"{call.model} gave no usable {what}, {tries}. {reply.detail or 'It was empty.'}", 600)


def judge_final(agent: Agent, answer: Any) -> tuple[Any, str | None, str]:
    """The value of an answer that is due. If it has none: a code, and what is wrong with it."""
    if agent.profile.model and (answer is None or (isinstance(answer, str) and not answer.strip())):
        return None, "empty", "is empty."
    value, problem = conform(answer, agent.profile.output_schema)
    return (None, "schema", f"does not fit its output_schema: {problem}") if problem else (value, None, "")


def final_correction(code: str, problem: str) -> str:
    if code == "empty":
        return "[You ended with no text, and only your final text is passed on. Give your whole answer now.]"
    return f"That answer {problem}\nAnswer again, with the JSON alone."


def _anchor(text: str) -> str:
    """Its last words, if they can be told from the rest. Models do not begin a reply with the space that
    would join it to the last, so they are asked to repeat these."""
    tail = text[-ANCHOR_CHARS:]
    words = (re.sub(r"^\S*\s", "", tail).strip() if len(text) > ANCHOR_CHARS else "") or tail.strip()
    return words if text.find(words) == text.rfind(words) else ""


def _continued(cut: str, more: str) -> str | None:
    """A cut text and its continuation as one. None if it repeats the opening, and then skips or rewords."""
    anchor, opening = _anchor(cut), cut.strip()[:ANCHOR_CHARS]
    found = more.find(anchor) if anchor else -1
    if more.lstrip().startswith(opening) and cut.find(opening) == cut.rfind(opening):
        if more.lstrip().startswith(cut.strip()):
            return more
        return cut[: cut.rindex(anchor)] + more[found:] if found >= 0 else None
    if 0 <= found <= (ANCHOR_CHARS if len(anchor) >= 20 else 1):
        return cut[: cut.rindex(anchor)] + more[found:]
    return cut + more


def _loses(cut: str, reply: Reply) -> bool:
    is_text = reply.stop in ("end", "length") and not reply.tool_uses
    return bool(cut) and is_text and _continued(cut, reply.text) is None


def _add(cut: str, reply: Reply) -> str:
    return (cut and _continued(cut, reply.text)) or reply.text


def text_of(replies: Sequence[Reply]) -> str:
    """The last reply's text, joined to those before it that were cut off."""
    if not replies[-1].text.strip():
        return replies[-1].text
    first = len(replies) - 1
    while first and _is_cut_text(replies[first - 1]):
        first -= 1
    pieces = replies[first:]
    # Where a template opens the reasoning, what was cut before any closing tag was reasoning.
    closed = next((index for index, reply in enumerate(pieces) if reply.closed_thought), 0)
    return reduce(_add, pieces[closed:], "")


def _is_cut_text(reply: Reply) -> bool:
    return reply.stop == "length" and not reply.tool_uses


def cut_text(talk: Conversation) -> str:
    """The text that the agent's next reply is to go on with, if any."""
    replies: list[Reply] = []
    for index in range(len(talk.items) - 1, -1, -1):
        item = talk.items[index]
        if isinstance(item, ModelReply) and _is_cut_text(item.reply):
            replies.insert(0, item.reply)
        elif isinstance(item, MailItem | ModelReply) or (isinstance(item, Correction) and item.rejects):
            break
    return text_of(replies) if replies else ""
