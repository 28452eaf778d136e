"""Text files as people keep them. Decoding and encoding again always gives the same bytes.

Bytes that cannot be read are never guessed at. They stand in the text as a mark, `⟦not UTF-8: e9⟧`, which
a model can copy and the log can hold, and which is stored as those bytes again.
"""

import codecs
import re
from bisect import bisect_left

from attrs import frozen

from conjure.interpreters.tools.base import ToolError

BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_MARK = re.compile(r"⟦not UTF-8: ((?:[0-9a-f]{2})++)⟧")
# A mark that the file itself spells out has its bracket marked, so that it is stored as it was.
_STRAY = re.compile(r"[\udc80-\udcff]+|⟦(?=not UTF-8: )")
_FOREIGN = re.compile(r"(?:[^\0-\x7f][@-~]?)+")  # in Shift-JIS and GBK, a second byte may look like ASCII
# Western text has an accent here and there. Other scripts come in runs, or use bytes that it has no use for.
_NOT_WESTERN = re.compile(
    rb"[\x80-\x9f\xa1-\xff]{3,}|(?<![A-Za-z])[\xc0-\xff]{2}(?![A-Za-z])|[\x81-\x83].?"
    rb"|(?<=[A-Za-z])[\xa3\xa5\xb1\xb3\xb9\xbf](?=[a-z])"
)
# Characters that are surely UTF-8. Some are so by chance: beside a stray byte, or as in Windows' „groß“.
_SURELY_UTF8 = re.compile(
    r"(?<=[A-Za-z])[\xa0-\u017f\u1e00-\u27ff]|(?<![A-Za-z\udc80-\udcff])[^\0-\x7f\udc80-\udcff](?![\udc80-\udcff])"
)
_ALL = re.compile(".*", re.DOTALL)
UNKNOWN = "an unknown encoding"


@frozen
class TextFile:
    text: str
    encoding: str = "utf-8"
    bom: bytes = b""
    has_marks: bool = False

    def encode(self, text: str) -> bytes:
        if not self.has_marks:
            return self.bom + text.encode(self.encoding)
        parts = _MARK.split(text)
        if self.encoding == UNKNOWN and len(parts) > 1 and not all(part.isascii() for part in parts):
            raise ToolError(
                "Not written: the file is not UTF-8, so to add more than ASCII would mix two encodings. "
                "Convert it first, as with iconv, or ask the user to save it as UTF-8."
            )
        return self.bom + b"".join(
            bytes.fromhex(part) if index % 2 else part.encode() for index, part in enumerate(parts)
        )


def decode(data: bytes) -> TextFile | None:
    """None for a binary file."""
    bom, encoding = next(((bom, name) for bom, name in BOMS if data.startswith(bom)), (b"", "utf-8"))
    try:
        text = data[len(bom) :].decode(encoding)
    except UnicodeDecodeError:
        if b"\0" in data:
            return None
        return _not_all_utf8(data[len(bom) :], bom) if encoding == "utf-8" else _unknown(data)
    return None if "\0" in text else TextFile(text, encoding, bom)


def _not_all_utf8(data: bytes, bom: bytes) -> TextFile:
    text = data.decode(errors="surrogateescape")
    rest, sure = _SURELY_UTF8.subn(" ", text)
    strays = len(text) - len(data.decode(errors="ignore"))
    is_western = sum(map(len, _NOT_WESTERN.findall(rest.encode(errors="surrogateescape")))) * 5 <= strays
    if bom or sure >= strays or (sure and is_western):
        return TextFile(_STRAY.sub(_mark, text), "utf-8", bom, has_marks=True)
    if is_western and "\ufffd" not in (western := data.decode("cp1252", "replace")):
        return TextFile(western, "cp1252")
    return _unknown(data)


def _unknown(data: bytes) -> TextFile:
    return TextFile(_FOREIGN.sub(_mark, data.decode("ascii", "surrogateescape")), UNKNOWN, has_marks=True)


def _mark(found: re.Match[str]) -> str:
    return f"⟦not UTF-8: {found[0].encode(errors='surrogateescape').hex()}⟧"


def with_lf(text: str) -> str:
    return text.replace("\r\n", "\n")


def newline_at(text: str, position: int = 0) -> str:
    """How the line at `position` ends, or else the one before it."""
    end = text.find("\n", position)
    end = end if end >= 0 else text.rfind("\n")
    return "\r\n" if end > 0 and text[end - 1] == "\r" else "\n"


def occurrences(text: str, wanted: str) -> list[re.Match[str]]:
    """Where `wanted` occurs, whichever line ends either side uses. Part of a mark does not count."""
    plain, wanted = with_lf(text), with_lf(wanted)
    shortened = [found.start() - count for count, found in enumerate(re.finditer("\r\n", text))]
    marks = [edge for mark in _MARK.finditer(plain) for edge in (mark.start(), mark.end() - 1)]
    matches: list[re.Match[str]] = []
    for found in re.finditer(re.escape(wanted), plain):  # only a literal is searched for in linear time
        if not any(bisect_left(marks, edge) % 2 for edge in found.span()):
            start, end = (edge + bisect_left(shortened, edge) for edge in found.span())
            matches += filter(None, [_ALL.match(text, start, end)])
    return matches


def replace(text: str, found: list[re.Match[str]], new: str) -> str:
    pieces, position, line_end, newline = [], 0, -1, "\n"
    for match in found:
        if match.start() > line_end:  # once a line, however many matches it holds
            line_end, newline = (
                text.find("\n", match.start()) % (len(text) + 1),
                newline_at(text, match.start()),
            )
        pieces += [text[position : match.start()], _restyled(match[0], new, newline)]
        position = match.end()
    return "".join([*pieces, text[position:]])


def _restyled(old: str, new: str, newline: str) -> str:
    """A line that was there before keeps its own ending, even in a file that mixes them."""
    parts = re.split(r"(\r?\n)", old)
    endings: dict[str, list[str]] = {}
    for line, ending in reversed(list(zip(parts[::2], parts[1::2], strict=False))):
        endings.setdefault(line, []).append(ending)
    *lines, last = with_lf(new).split("\n")
    return "".join(line + (endings.get(line) or [newline]).pop() for line in lines) + last
