"""Yes or no, read strictly: "Okay, this is wrong" must never pass for a yes."""

import re
from typing import Any

from conjure.support.json_text import object_in
from conjure.support.values import as_text

_WORDS = {"yes": True, "true": True, "no": False, "false": False}
_ALONE = re.compile(r"\W*(yes|no|true|false)\W*", re.IGNORECASE)
# A reason may follow a no. One that follows a yes could take it back, so it must stand apart.
_LEADING = re.compile(
    r"\W*(?:(no|false)[*_`\"']*\s*[.,:;!\n—–-]|(yes|true)[*_`\"']*[.!]?[ \t]*\n)", re.IGNORECASE
)
# The marks before the word stop at the next sentence or line, or a long run of them would be quadratic.
_SECOND_THOUGHT = re.compile(
    r"(?:^|[.!?] )(?:(?![.!?] )[^\w\n])*+"
    r"(?:wait|actually|correction|hold on|on second thought|(?:yes|no)[*_]*(?:[.,:;!]|$))"
    r'|"(?:ok|keep|verdict|answer|same)"\s*:',
    re.IGNORECASE | re.MULTILINE,
)
# Asked for the verdict first, a small model passes nearly everything.
_WORK = "Work through the task yourself, step by step, and compare."
WORK_THEN_JUDGE = f'{_WORK} Then end with this JSON: {{"ok": true or false, "notes": "what to change"}}'
REVIEW = {  # the same as an output_schema, whose replies `verdict` and `notes_of` can read
    "type": "object",
    "properties": {
        "work": {"type": "string", "description": _WORK},
        "ok": {"type": "boolean"},
        "notes": {"type": "string"},
    },
    "required": ["work", "ok"],
}
_KEYS = ("ok", "keep", "verdict", "answer", "same")


def verdict(reply: Any) -> bool | None:
    """None means unclear."""
    if isinstance(reply, bool):
        return reply
    if isinstance(reply, str):
        match = _ALONE.fullmatch(reply) or _LEADING.match(reply)
        if match and not _SECOND_THOUGHT.search(reply[match.end() :]):
            return _WORDS[match[match.lastindex or 1].lower()]
        reply = object_in(reply)
    given = (
        [reply[key] for key in _KEYS if key in reply]
        if isinstance(reply, dict)
        else [getattr(reply, "ok", None)]
    )
    return verdict(given[0]) if given and isinstance(given[0], bool | str) else None


def notes_of(review: Any) -> str:
    """A critic's advice: its `notes`, or else all that it said."""
    value = object_in(review)
    notes = value.get("notes", "") if isinstance(value, dict) else getattr(value, "notes", review)
    return "" if notes is None or isinstance(notes, bool) else as_text(notes)
