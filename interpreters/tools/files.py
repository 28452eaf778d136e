"""Read, Write and Edit. They block, so the toolbox runs them off the loop."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from conjure.effects.file_tools import page
from conjure.interpreters.tools.base import ToolError
from conjure.interpreters.tools.text import TextFile, decode, newline_at, occurrences, replace, with_lf
from conjure.interpreters.tools.workspace import Workspace

# One reply may hold several edits of one file, and they run at once.
_CHANGING = threading.Lock()


def read(workspace: Workspace, args: Mapping[str, Any], max_chars: int) -> str:
    return page(with_lf(_text_of(workspace, workspace.resolve(args["path"])).text), args, max_chars)


def write(workspace: Workspace, args: Mapping[str, Any]) -> str:
    path, content = workspace.resolve(args["path"], write=True), args["content"]
    data = content.encode()
    with _CHANGING:
        # Read hides the encoding and the line ends, so a rewrite keeps them where it can.
        with suppress(OSError, ToolError, UnicodeEncodeError):
            old = _text_of(workspace, path)
            crlf = newline_at(old.text) == "\r\n"
            data = old.encode(with_lf(content).replace("\n", "\r\n") if crlf else content)
        workspace.write(path, data)
    return f"Wrote {len(data)} bytes to {workspace.show(path)}."


def edit(workspace: Workspace, args: Mapping[str, Any]) -> str:
    path = workspace.resolve(args["path"], write=True)
    name = workspace.show(path)
    if not args["old_string"]:
        raise ToolError("old_string is empty. Give the text to replace, or use Write.")
    with _CHANGING:
        file = _text_of(workspace, path)
        found = occurrences(file.text, args["old_string"])
        if not found:
            raise ToolError(f"old_string is not in {name}. Read the file and copy the text exactly.")
        if len(found) > 1 and not args.get("replace_all"):
            raise ToolError(
                f"old_string occurs {len(found)} times in {name}. Add the text around it, or set replace_all."
            )
        try:
            data = file.encode(replace(file.text, found, args["new_string"]))
        except UnicodeEncodeError as error:
            character = error.object[error.start]
            raise ToolError(f"{name} is in {file.encoding}, which has no {character!r}.") from None
        workspace.write(path, data)
    return f"Replaced {len(found)} occurrence{'s' * (len(found) > 1)} in {name}."


def _text_of(workspace: Workspace, path: Path) -> TextFile:
    data = workspace.read(path)
    if (file := decode(data)) is None:
        raise ToolError(f"{workspace.show(path)} is a binary file of {len(data)} bytes.")
    return file
