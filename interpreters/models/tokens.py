"""Bounds on the tokens in a text, for servers that cannot be asked."""

import re
from itertools import chain

from conjure.effects.turns.request import AssistantMessage, ModelRequest
from conjure.kernel.models import Usage

_WORD = re.compile(rb" ?[A-Z]?[a-z]+")
_ANY_WORD = re.compile(r"[^\W_]+")
SMALLEST_WINDOW = 2048


def most_tokens(data: bytes) -> int:
    """A token a byte, except in words, where even random letters take under two tokens for three."""
    words = _WORD.findall(data)
    in_words = sum(map(len, words))
    return len(data) - in_words + sum((2 * len(word.lstrip()) + 2) // 3 for word in words)


def window_if_dropped(request: ModelRequest, usage: Usage, size: int) -> int | None:
    """The server's real window, if it counted far fewer tokens than it was sent. No token spans two words."""
    if usage.cache_read or not 0 < usage.prompt < size // 5:  # some gateways leave out what was cached
        return None
    results = (r.content for m in request.messages if isinstance(m, AssistantMessage) for r in m.results)
    texts = chain([request.system], (message.text for message in request.messages), results)
    words = sum(len(_ANY_WORD.findall(text)) for text in texts)
    window = 1 << (usage.prompt - 1).bit_length()
    is_full = window >= SMALLEST_WINDOW and window - usage.prompt <= 1 and size > 10 * window
    if not (is_full or words > usage.prompt * 5 // 4 + 1000):
        return None
    # If whole messages were dropped, the little that was read says nothing of the window.
    return window if window >= SMALLEST_WINDOW else max(words // 2, SMALLEST_WINDOW)
