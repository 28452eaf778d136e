"""What Read, Glob and Grep showed of each file, in a form that a later call can be compared with."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from attrs import evolve

from conjure.interpreters.tools.base import CallContext, ToolOutput
from conjure.interpreters.tools.toolbox import Toolbox
from conjure.support.values import digest

LOOKING = ("Read", "Glob", "Grep")
Seen = dict[str, str]  # a digest for each path, which counts from the top of the workspace


def seen_in(name: str, output: ToolOutput, folder: str) -> Seen | None:
    """None if the output does not tell. `folder` is the agent's."""
    if output.is_error:
        return {}
    if name == "Read":
        return {output.file.path: output.file.digest} if output.file else None
    lines = defaultdict[str, str](str)
    for line in output.text.split("\n"):
        if not (line == "No matches." or line.startswith(("[These are", "[Skipped ", "[Stopped "))):
            lines[posixpath.normpath(posixpath.join(folder, re.split(r":\d+:", line)[0]))] += line
    return {path: digest(text.encode()) for path, text in lines.items()}


async def look(
    toolbox: Toolbox, clean: Callable[[str], str], name: str, args: Mapping[str, Any], context: CallContext
) -> Seen | None:
    """What the call shows now, unless it fails. An outside engine's arguments are near enough to ours."""
    names = ("path",) if name == "Read" else ("path", "pattern", "glob", "ignore_case")
    ours = {"ignore_case": args.get("-i", False)} | {key: args[key] for key in names if key in args}
    output = await toolbox.run(name, ours, evolve(context, seen={}))
    folder = posixpath.relpath(context.workspace, context.top)
    return None if output.is_error else seen_in(name, evolve(output, text=clean(output.text)), folder)
