"""Results go to stdout and everything else to stderr. Text never acts on the terminal."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TextIO

from conjure.projections.text import plain

if TYPE_CHECKING:
    from rich.console import Console

_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def say(text: str = "", style: str | None = None) -> None:
    """A result."""
    _write(sys.stdout, text, style)


def note(text: str = "", style: str | None = None) -> None:
    """Progress or advice."""
    _write(sys.stderr, text, style)


def warn(text: str) -> None:
    note(f"Warning: {text}", "yellow")


def fail(text: str) -> None:
    from conjure.interpreters.store.postgres.url import without_passwords

    note(f"Error: {without_passwords(text)}", "red")


def say_json(value: Any) -> None:
    """One line, so that it also serves for JSON Lines."""
    print(json.dumps(value), flush=True)


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that are never wrapped or cut, so that grep and copying work."""
    from rich.cells import cell_len

    lines = [[plain(" ".join(str(cell).split("\n"))) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for n, line in enumerate(lines):
        cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        say("  ".join(cells).rstrip(), None if n else "bold")


def console(*, stderr: bool = False) -> "Console":
    """A rich console that reads no markup. Pass text through `plain` first."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def _write(stream: TextIO, text: str, style: str | None) -> None:
    encoding = stream.encoding or "utf-8"
    text = plain(text).encode(encoding, "backslashreplace").decode(encoding)
    if style and is_terminal(stream) and not os.environ.get("NO_COLOR"):
        text = f"\x1b[{_STYLES[style]}m{text}\x1b[0m"
    print(text, file=stream, flush=True)
