"""The SDKs read some HTTP bodies whole, and a server may send one that never ends."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any


def cut_body(response: Any, most: int, on_cut: Callable[[], None] = lambda: None) -> None:
    """Makes an unread httpx response end after `most` bytes, counted once they are decompressed."""
    whole = response.aiter_bytes

    async def chunks(chunk_size: int | None = None) -> AsyncIterator[bytes]:
        room = most
        async with aclosing(whole(chunk_size)) as source:
            async for chunk in source:
                yield chunk[:room]
                if (room := room - len(chunk)) < 0:
                    on_cut()
                    await response.aclose()
                    return

    response.aiter_bytes = chunks
