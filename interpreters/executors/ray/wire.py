"""What passes between the writer and a worker: two ordered streams of messages, sent in batches.

The writer starts a job with `turn`, `tool` or `model`, and may `cancel` it. It has a worker `keep` or
`forget` the user's code, and sends the `result` of each request.
A worker sends a job's `delta` and `result`, and the requests `act`, `submit` and `sync`.
"""

import asyncio
import io
import pickle
from pathlib import Path
from typing import Any

from attrs import frozen
from ray import cloudpickle

from conjure.interpreters.session.blocking_calls import Connection, Face
from conjure.interpreters.tools.base import explain
from conjure.support.errors import ConjureError

BATCH_BYTES = 16 * 1024 * 1024
# Kind, number and payload. Each payload is pickled by itself, so that a bad one fails only its own job.
Message = tuple[str, int, bytes]

relays: list[Connection] = []  # a worker's own. Ray gives each actor a process


@frozen
class Raised:
    """A `result` that is an error."""

    error: ConjureError


class Outbox:
    """Belongs to one event loop. It holds no more than the jobs in flight have to say."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._filled = asyncio.Event()

    def put(self, message: Message) -> None:
        self._messages.append(message)
        self._filled.set()

    async def take(self) -> list[Message]:
        await self._filled.wait()
        count = size = 0
        while count < len(self._messages) and size < BATCH_BYTES:
            size += len(self._messages[count][2])
            count += 1
        batch, self._messages = self._messages[:count], self._messages[count:]
        if not self._messages:
            self._filled.clear()
        return batch


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Face):  # behaviours close over their runtime, to run combinators
            return _runtime, (type(value), value.session_id, value.session_dir)
        return super().reducer_override(value)


def _runtime(face: type[Face], name: str, folder: Path | None) -> Face:
    return face.relayed(relays[-1], name, folder)


def pack(value: Any, what: str = "A value") -> bytes:
    try:
        _Pickler(file := io.BytesIO()).dump(value)
    except Exception as error:
        raise ConjureError(
            f"{what} cannot travel between processes, as it must on Ray ({explain(error):.200}). "
            "Make locks, files and clients where they are used, and send plain values.",
            code="bad_body",
        ) from None
    return file.getvalue()


def unpack(payload: bytes) -> Any:
    """Raises the error if that is what was sent."""
    try:
        value = pickle.loads(payload)
    except Exception as error:
        raise ConjureError(
            f"What was sent over Ray cannot be loaded ({explain(error):.200}). "
            "Every node needs the modules that your behaviours and tools import.",
            code="bad_body",
        ) from None
    if isinstance(value, Raised):
        raise value.error
    return value


def pack_error(error: BaseException) -> bytes:
    if isinstance(error, ConjureError):
        return pack(Raised(type(error)(str(error), code=error.code)))
    return pack(Raised(ConjureError(explain(error))))
