"""Content by reference. A large value leaves its line, and is stored once however many lines hold it."""

import re
from collections.abc import Callable, Iterator
from hashlib import sha256
from typing import Any

import orjson

from conjure.kernel.codec import Json

SPILL_FROM = 64 * 1024  # bytes of a line
LARGE_TEXT = 16 * 1024  # characters
MOST_TEXTS = 32  # of one line. Each is a file, and a list of many is better stored whole
TEXT, JSON = "text/plain", "application/json"
_HASH = re.compile(r"[0-9a-f]{64}")
Path = tuple[str | int, ...]


def spilled(line: Json, put: Callable[[str, bytes], None]) -> Json:
    """The line with null for each large value, and `refs` to say where each is kept."""
    line = orjson.loads(orjson.dumps(line))
    refs: list[Json] = []

    def spill(path: Path, value: Any) -> None:
        data = value.encode() if isinstance(value, str) else orjson.dumps(value)
        put(key := sha256(data).hexdigest(), data)
        _holder(line, path)[path[-1]] = None
        kind = TEXT if isinstance(value, str) else JSON
        refs.insert(0, {"at": path, "hash": key, "media_type": kind, "size": len(data)})

    texts = [(path, text) for path, text in _large_texts(line, ()) if len(orjson.dumps(path)) < 500]
    for path, text in texts if len(texts) <= MOST_TEXTS else ():
        spill(path, text)
    while len(orjson.dumps({**line, "refs": refs})) > SPILL_FROM:
        largest = max(line, key=lambda name: len(orjson.dumps(line[name])))
        spill((largest,), line[largest])
    return {**line, "refs": refs}


def restore(line: Json, read: Callable[[str], bytes]) -> None:
    """Puts each value back in its place."""
    for ref in line.pop("refs"):
        data = read(ref["hash"])
        _holder(line, ref["at"])[ref["at"][-1]] = (
            data.decode() if ref["media_type"] == TEXT else orjson.loads(data)
        )


def intact_blob(key: str, read: Callable[[str], bytes]) -> bytes | None:
    """A blob's bytes, unless they were changed."""
    data = read(key) if _HASH.fullmatch(key) else None
    return data if data is not None and sha256(data).hexdigest() == key else None


def _holder(line: Json, path: Path) -> Any:
    holder: Any = line
    for step in path[:-1]:
        holder = holder[step]
    return holder


def _large_texts(value: Any, path: Path) -> Iterator[tuple[Path, str]]:
    if isinstance(value, str) and len(value) >= LARGE_TEXT:
        yield path, value
    elif isinstance(value, dict | list):
        for step, member in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(member, str | dict | list):
                yield from _large_texts(member, (*path, step))
