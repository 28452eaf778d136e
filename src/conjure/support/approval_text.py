"""A tool call as a person who must approve it sees it."""

import difflib
import json
from collections.abc import Mapping
from typing import Any

MAX_DIFF_LINES = 2000  # difflib is quadratic; longer texts are shown whole, as removed and added


def describe(name: str, args: Mapping[str, Any]) -> str:
    """What an approval shows: the command, a diff, or the arguments. Nothing is cut or hidden."""
    path = str(args.get("path", "")).replace("\n", "\\n")
    if name == "Bash":
        shown = str(args.get("command", ""))
    elif name == "Write":
        shown = _diff(f"{path} (whatever it holds is replaced)", path, "", str(args.get("content", "")))
    elif name == "Edit":
        after = f"{path} (every occurrence)" if args.get("replace_all") else path
        shown = _diff(path, after, str(args.get("old_string", "")), str(args.get("new_string", "")))
    else:
        shown = f"{name} {json.dumps(args, ensure_ascii=False, sort_keys=True)}"
    # An escape sequence or a carriage return could paint over part of what is being approved.
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in shown)


def _diff(before: str, after: str, old: str, new: str) -> str:
    removed, added = (side.split("\n") if side else [] for side in (old, new))
    if not old and new.endswith("\n"):
        added.pop()
    if len(removed) + len(added) > MAX_DIFF_LINES:
        body = [f"@@ -1,{len(removed)} +1,{len(added)} @@"]
        body += [f"-{line}" for line in removed] + [f"+{line}" for line in added]
    else:
        body = list(difflib.unified_diff(removed, added, lineterm=""))[2:]
    return "\n".join([f"--- {before}", f"+++ {after}", *body])
