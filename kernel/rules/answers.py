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
from typing import Any

from conjure.kernel import events as ev
from conjure.kernel.json_text import conform
from conjure.kernel.models import Reply
from conjure.kernel.state import Agent, Turn
from conjure.kernel.values import clip

MAX_REPAIRS = 2  # tries after the first
ANCHOR_CHARS = 60
_FLAWS: dict[str, ev.Flaw] = {
    "length": "max_tokens",
    "invalid": "malformed",
    "refusal": "refusal",
    "declined": "refusal",
}


def flaw_of(call: ev.CallStarted, reply: Reply) -> ev.Flaw | None:
    """A step may end with no text, since the agent may be waiting for others. `judge_final` sees to that."""
    if reply.stop == "length" and call.lowered:
        return "budget"
    return _FLAWS.get(reply.stop) or (None if call.purpose == "step" or reply.text.strip() else "empty")


def is_last_try(turn: Turn, flaw: ev.Flaw | None) -> bool:
    return flaw == "refusal" or (flaw not in (None, "budget") and turn.flaws >= MAX_REPAIRS)


def is_kept(agent: Agent, call: ev.CallStarted, reply: Reply) -> bool:
    """Whether a flawed reply joins the conversation: only what can be built on does."""
    if reply.stop != "length" or call.purpose != "step":
        return False
    if reply.tool_uses:  # the whole calls run, and the result of the cut one says what happened
        return not call.lowered
    can_go_on = call.shared or not call.lowered
    return can_go_on and bool(reply.text.strip()) and agent.profile.output_schema is None


def correction(flaw: ev.Flaw, reply: Reply, *, kept: bool) -> str | None:
    """What the model is told before its next step."""
    if flaw == "malformed":
        return f"[Your last reply could not be used. {clip(reply.detail, 1000)} Try again.]"
    if kept and not reply.tool_uses:
        anchor = _anchor(reply.text)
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
            "Raise max_tokens, lower effort, or ask for less at once."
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


def continued(cut: str, more: str) -> str:
    """A cut text and its continuation as one."""
    anchor, opening = _anchor(cut), cut.strip()[:ANCHOR_CHARS]
    if more.lstrip().startswith(opening) and cut.find(opening) == cut.rfind(opening):
        return more  # it began again
    if anchor and 0 <= (found := more.find(anchor)) <= (ANCHOR_CHARS if len(anchor) >= 20 else 1):
        return cut[: cut.rindex(anchor)] + more[found:]
    return cut + more
