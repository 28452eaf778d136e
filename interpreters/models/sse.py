"""Server-sent events, as JSON objects.

The SDKs' own decoders drop frames that lack an `event:` line and build a pydantic model for each token.
With their accumulators, a call costs several times the CPU: see benchmarks/streams.py.
"""

from collections.abc import Iterator
from typing import Any

from conjure.interpreters.models.reading import parse

DONE: dict[str, Any] = {"type": "[DONE]"}
MAX_LINES = 2000  # of one event
MAX_REREAD_BYTES = 1024 * 1024  # past this, an event of many lines is parsed only at its end
MAX_BYTES = 256 * 1024 * 1024


class Decoder:
    def __init__(self) -> None:
        self.events = 0
        self.other = bytearray()  # whatever is not an event, such as a whole JSON or HTML body
        self._line = bytearray()
        self._data = bytearray()
        self._size = self._pieces = self._reread = 0

    def feed(self, chunk: bytes) -> Iterator[dict[str, Any]]:
        self._size += len(chunk)
        if self._size > MAX_BYTES:
            raise ValueError("the stream is endless")
        *lines, rest = chunk.split(b"\n")
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        for line in lines:
            line = line.removeprefix(b"\xef\xbb\xbf").strip()
            if (event := self._read(line)) and event.get("type") != "ping":
                self.events += 1
                yield event
        self._line += rest

    def _read(self, line: bytes) -> dict[str, Any] | None:
        if line.startswith(b"data:"):
            self._reread += len(self._data)
            self._data += line[5:].strip()
            if self._reread <= MAX_REREAD_BYTES:
                try:  # at once, since some servers leave out the blank line
                    return self._event()
                except ValueError:
                    pass
            self._pieces += 1
            if self._pieces > MAX_LINES:
                raise ValueError("an event is not JSON")
            return None
        if not line and self._data:
            try:
                return self._event()
            except ValueError:
                raise ValueError("an event is not JSON") from None  # to skip it would lose part of the reply
        if line and not line.startswith((b":", b"event:", b"id:", b"retry:")):
            self.other += line
        return None

    def _event(self) -> dict[str, Any] | None:
        event = DONE if self._data == b"[DONE]" else parse(bytes(self._data))
        self._data, self._pieces, self._reread = bytearray(), 0, 0
        return event if isinstance(event, dict) else None
