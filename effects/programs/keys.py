"""A program's request is known by its content, and by how many such came before it. Never by its position."""

import hashlib
from collections import Counter
from typing import Any

import orjson


def digest(value: Any) -> str:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()[:24]


class Keys:
    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()

    def next(self, content: Any) -> str:
        stem = digest(content)
        self._seen[stem] += 1
        return f"{stem}.{self._seen[stem]}"
