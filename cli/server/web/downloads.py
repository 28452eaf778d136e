"""Files to save, and the thumbnails of those in the log. No browser is ever asked to open one as a page."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from starlette.responses import Response

from conjure.cli.server.web import previews
from conjure.cli.server.web.query import Query, view
from conjure.interpreters.store.attachments import StoredFiles
from conjure.interpreters.store.locations import store_at
from conjure.interpreters.system import images, pdf
from conjure.interpreters.tools.text import decode
from conjure.kernel.content import TEXT, Content
from conjure.projections.attached import Attached, key_of
from conjure.support.errors import ConfigError

MAX_BYTES = 200_000_000
MAX_LISTED = 24  # of one message or result
MAX_PICTURE_PX, MAX_PICTURE_BYTES = 2400, 8_000_000


def listed(files: Sequence[Content]) -> dict[str, Any]:
    """What a page needs to show them."""
    rows = [
        {
            "key": key_of(file),
            # Of a PDF that held a secret, only the masked text was kept.
            "name": file.name if file.hash or file.media_type == TEXT else f"{file.name}.txt",
            "size": file.size,
            "width": file.width,
            "height": file.height,
        }
        for file in files[:MAX_LISTED]
    ]
    return {"files": rows, "more_files": len(files) - len(rows)}


@view
def stored(q: Query) -> Callable[[], Response]:
    """A file that this session's log names. With `px`, an image as a picture of at most that size."""
    file = q.record.projection(Attached).by_key.get(q.text("key"))
    if file is None:
        raise ConfigError("This session's log has no such file.")
    px = q.number("px", 0, high=MAX_PICTURE_PX)

    def respond() -> Response:
        store = StoredFiles(store_at(q.server.session_dir))
        data = store.data(file) if file.hash else (file.text or "").encode(errors="replace")
        if not px:
            return _attachment(data)
        try:
            images.measured(data)  # an export's log may claim anything of it
        except ValueError as problem:
            raise ConfigError(f"{file.name} {problem}") from None
        return previews.image_response(images.fitted(data, max(px, 64), MAX_PICTURE_BYTES)[1])

    return respond


def of_workspace(q: Query, data: bytes, name: str) -> Response:
    """Byte for byte or not at all, since a masked copy would pass for the file."""
    texts = [decoded.text if (decoded := decode(data)) else data.decode(errors="replace")]
    if pdf.is_pdf(data):
        with suppress(ValueError):
            texts.append(pdf.text_of(data))
    if any(previews.masked(q, text) != text for text in texts):
        raise ConfigError(f"{name} holds a secret, so it is not served. Take it from the workspace's folder.")
    return _attachment(data)


def _attachment(data: bytes) -> Response:
    return Response(
        data, media_type="application/octet-stream", headers={"Content-Disposition": "attachment"}
    )
