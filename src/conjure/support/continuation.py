"""Joins a text that was cut off to the continuation that a model wrote for it."""

import re

ANCHOR_CHARS = 60


def anchor_of(text: str) -> str:
    """Its last words, if they can be told from the rest. Models do not begin a reply with the space that
    would join it to the last, so they are asked to repeat these."""
    tail = text[-ANCHOR_CHARS:]
    words = (re.sub(r"^\S*\s", "", tail).strip() if len(text) > ANCHOR_CHARS else "") or tail.strip()
    return words if text.find(words) == text.rfind(words) else ""


def continued(cut: str, more: str) -> str | None:
    """Both as one. None if `more` repeats the opening, and then skips or rewords."""
    anchor, opening = anchor_of(cut), cut.strip()[:ANCHOR_CHARS]
    found = more.find(anchor) if anchor else -1
    if more.lstrip().startswith(opening) and cut.find(opening) == cut.rfind(opening):
        if more.lstrip().startswith(cut.strip()):
            return more
        return cut[: cut.rindex(anchor)] + more[found:] if found >= 0 else None
    if 0 <= found <= (ANCHOR_CHARS if len(anchor) >= 20 else 1):
        return cut[: cut.rindex(anchor)] + more[found:]
    return cut + more
