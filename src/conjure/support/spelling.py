"""What a mistyped name was probably meant to be."""

from collections.abc import Callable, Iterable
from difflib import SequenceMatcher, get_close_matches
from heapq import nlargest

MAX_COMPARED = 50  # a full comparison can take milliseconds, and a server may list thousands of names


def nearest(word: str, known: Iterable[str], fold: Callable[[str], str] = str.lower) -> str | None:
    names = {fold(name): name for name in sorted(known)}
    matcher = SequenceMatcher(b=(word := fold(word)[:100]))

    def shared_letters(name: str) -> float:
        matcher.set_seq1(name[:300])
        return matcher.quick_ratio()

    close = get_close_matches(word, nlargest(MAX_COMPARED, names, shared_letters), n=1)
    return names[close[0]] if close else None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a refusal, or nothing."""
    meant = nearest(word, known)
    return f" Did you mean {meant}?" if meant else ""
