"""Read, Write and Edit. They block, so the toolbox runs them off the loop.

They work on a file's text as the model sees it, with secrets masked, and store it with those put back.
"""

import os
import re
import threading
from codecs import BOM_UTF8
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from attrs import evolve, frozen

from conjure.effects.tools.files import lines_of, page
from conjure.interpreters.config.masking import PLACEHOLDER, Secrets
from conjure.interpreters.system.files import File, is_image_or_pdf
from conjure.interpreters.tools.base import CallContext, ToolError, ToolOutput, placeholder_error
from conjure.interpreters.tools.text import TextFile, decode, newline_at, occurrences, replace, with_lf
from conjure.interpreters.tools.workspace import Workspace
from conjure.kernel.content import PAGE_BREAK
from conjure.kernel.models import FileVersion
from conjure.support.values import digest

# Held from the check of a file's version to its replacement.
_CHANGING = threading.Lock()


@frozen
class Change:
    """What a Write or an Edit is about to do. An approval's preview shows the same one."""

    path: Path
    old: str  # empty if the file is new, binary or huge
    new: str
    data: bytes
    occurrences: int = 0
    is_unread: bool = False  # it replaces what the agent has not read


class Files:
    def __init__(self) -> None:
        self._writers: dict[FileVersion, str] = {}  # who wrote each, which the log may not hold yet

    def read(self, workspace: Workspace, args: Mapping[str, Any], ctx: CallContext) -> ToolOutput:
        path = workspace.resolve(args["path"])
        if is_image_or_pdf(data := workspace.read(path)):
            media = _read_media(File(data=data, name=workspace.show(path)), args, ctx)
            return evolve(media, file=FileVersion(_from_top(path, ctx), digest(data)))
        file = _text_of(workspace, path, data)
        text, version = with_lf(ctx.secrets.mask(file.text)), _version(path, file.text, ctx)
        shown = lines_of(text, args) if ctx.for_program else page(text, args, ctx.max_chars)
        # Neither shows the agent another's change in time for a Write.
        is_glance = (
            bool(args.get("limit") or args.get("offset")) and shown != text and version.path in ctx.seen
        )
        is_late = os.path.normpath(args["path"]) in ctx.written_next
        is_known = ctx.seen.get(version.path) == version.digest or not (is_glance or is_late)
        known = version if is_known else None
        if ctx.for_program:
            return ToolOutput(f"Read {len(shown):,} characters.", file=known, value=shown)
        return ToolOutput(shown, file=known)

    def write(self, workspace: Workspace, args: Mapping[str, Any], ctx: CallContext) -> ToolOutput:
        with _CHANGING:
            change = self.plan_write(workspace, args, ctx)
            warning = self._back_up(workspace, change, ctx)
            version = self._make(workspace, change, ctx)
        unread = " It replaced text that you had not read." if warning and change.is_unread else ""
        done = f"Wrote {len(change.data)} bytes to {workspace.show(change.path)}.{unread}"
        return ToolOutput(done, file=version, warning=warning)

    def edit(self, workspace: Workspace, args: Mapping[str, Any], ctx: CallContext) -> ToolOutput:
        with _CHANGING:
            change = self.plan_edit(workspace, args, ctx)
            warning = self._back_up(workspace, change, ctx)
            version = self._make(workspace, change, ctx)
        # An edit keeps others' changes, but does not show them.
        was_current = ctx.seen.get(version.path) == version_digest(change.old, ctx.secrets)
        found = change.occurrences
        done = f"Replaced {found} occurrence{'s' * (found > 1)} in {workspace.show(change.path)}."
        return ToolOutput(done, file=version if was_current else None, warning=warning)

    def plan_write(self, workspace: Workspace, args: Mapping[str, Any], ctx: CallContext) -> Change:
        path, content = _target(workspace, args["path"], ctx), args["content"]
        name, old, exists = workspace.show(path), TextFile(""), path.is_file()
        with suppress(FileNotFoundError, ToolError):  # new, binary or huge
            old = _text_of(workspace, path)
        if content.startswith("\ufeff"):  # it belongs to the encoding, and a file takes only one
            old, content = old if old.bom else TextFile(old.text, bom=BOM_UTF8), content[1:]
        # Read hides the encoding and the line ends, so a rewrite keeps them where it can.
        text = with_lf(content).replace("\n", "\r\n") if newline_at(old.text) == "\r\n" else content
        text = _with_secrets(text, old.text, name, ctx)
        is_replaced = exists and path.stat().st_size > 0 and text != (old.text or None)
        is_unread = is_replaced and self._is_unread(name, _version(path, old.text, ctx), old.text, ctx)
        return Change(path, old.text, text, _encoded(old, text, name), is_unread=is_unread)

    def plan_edit(self, workspace: Workspace, args: Mapping[str, Any], ctx: CallContext) -> Change:
        path = _target(workspace, args["path"], ctx)
        name = workspace.show(path)
        if not args["old_string"]:
            raise ToolError("old_string is empty. Give the text to replace, or use Write.")
        file = _text_of(workspace, path)
        masked = ctx.secrets.mask(file.text)
        found = occurrences(masked, args["old_string"])
        found = found if masked == file.text else _clear_of_placeholders(found, masked)
        if not found:
            raise ToolError(f"old_string is not in {name}. Read the file and copy the text exactly.")
        if len(found) > 1 and not args.get("replace_all"):
            advice = "Add the text around it, or set replace_all."
            raise ToolError(f"old_string occurs {len(found)} times in {name}. {advice}")
        text = _with_secrets(replace(masked, found, args["new_string"]), file.text, name, ctx)
        return Change(path, file.text, text, _encoded(file, text, name), len(found))

    def _make(self, workspace: Workspace, change: Change, ctx: CallContext) -> FileVersion:
        workspace.write(change.path, change.data)
        self._writers[version := _version(change.path, change.new, ctx)] = ctx.agent
        return version

    def _is_unread(self, name: str, current: FileVersion, old: str, ctx: CallContext) -> bool:
        """Refuses a Write that would undo a change."""
        seen, writer = ctx.seen.get(current.path), self._writers.get(current, ctx.agent)
        if seen == current.digest:
            return False
        if ctx.can_read and old and (seen or writer != ctx.agent):
            change = "has changed since you last read or wrote it" if seen else "was written by another agent"
            raise ToolError(f"Not written: {name} {change}. Read it, then write it with both changes.")
        return True

    def _back_up(self, workspace: Workspace, change: Change, ctx: CallContext) -> str:
        """Copies what nobody has read, or what undo could not bring back. The warning says where."""
        path, name = change.path, workspace.show(change.path)
        is_users = ctx.is_unrecorded and change.old not in ("", change.new)
        is_users = is_users and _version(path, change.old, ctx) not in self._writers
        if ctx.backups is None or not (change.is_unread or is_users):
            return ""
        ctx.backups.mkdir(mode=0o700, parents=True, exist_ok=True)
        (ctx.backups / path.name).write_bytes(workspace.read(path))
        (ctx.backups / path.name).chmod(path.stat().st_mode & 0o777)
        what = f"replaced {name} unread" if change.is_unread else f"changed {name}, which undo does not cover"
        copy = f"{ctx.backups.parent.name}/{ctx.backups.name}/{path.name}"
        return f"{ctx.agent} {what}. The session's folder has the old one, as {copy}."


def version_digest(text: str, secrets: Secrets) -> str:
    """Of the masked text, since the log must give no way to test guesses at a password."""
    return digest(secrets.mask(text, even_guessed=True).encode(errors="surrogatepass"))


def _version(path: Path, text: str, ctx: CallContext) -> FileVersion:
    return FileVersion(_from_top(path, ctx), version_digest(text, ctx.secrets))


def _from_top(path: Path, ctx: CallContext) -> str:
    return os.path.relpath(path, ctx.top or ctx.workspace)


def _target(workspace: Workspace, written: str, ctx: CallContext) -> Path:
    path = workspace.resolve(written, write=True)
    if ctx.was_approved and path != workspace.named(written):
        raise ToolError(
            f"The user approved {written}, but it leads to {workspace.show(path)}. Name that path."
        )
    return path


def _with_secrets(text: str, old: str, name: str, ctx: CallContext) -> str:
    """Only those that the file holds: anywhere else, a command could read one out in another encoding."""
    restored = ctx.secrets.unmask(text, ctx.secrets.within(old) | ctx.own_secrets)
    if stray := ctx.secrets.stray(restored, old):
        raise placeholder_error(stray, f"which {name} does not hold")
    return restored


def _encoded(file: TextFile, text: str, name: str) -> bytes:
    try:
        return file.encode(text)
    except UnicodeEncodeError as error:
        problem = f"{name} is in {file.encoding}, which has no {error.object[error.start]!r}"
        raise ToolError(f"{problem}. Do without that character, or convert the file first.") from None


def _clear_of_placeholders(found: list[re.Match[str]], text: str) -> list[re.Match[str]]:
    """Changing part of one would lose its secret."""
    inside = {at for one in PLACEHOLDER.finditer(text) for at in range(one.start() + 1, one.end())}
    return [match for match in found if match.start() not in inside and match.end() not in inside]


def _read_media(file: File, args: Mapping[str, Any], ctx: CallContext) -> ToolOutput:
    """In a PDF, `offset` and `limit` count pages."""
    if file.text is None:
        return ToolOutput("", files=(file,))
    first, count = max(int(args.get("offset") or 1), 1), args.get("limit")
    file = file.with_pages(first, count) if args.get("offset") or count else file
    pages = (file.text or "").split(PAGE_BREAK)[first - 1 :][:count]
    return ToolOutput("", files=(file,), value=PAGE_BREAK.join(pages) if ctx.for_program else None)


def _text_of(workspace: Workspace, path: Path, data: bytes | None = None) -> TextFile:
    data = workspace.read(path) if data is None else data
    if (file := decode(data)) is None:
        raise ToolError(f"{workspace.show(path)} is a binary file of {len(data)} bytes.")
    return file
