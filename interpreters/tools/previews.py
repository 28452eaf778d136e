"""Exactly what a call that waits for approval will do. The tools' own code works it out."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from attrs import evolve, frozen

from conjure.effects.arguments import accepted_arguments
from conjure.interpreters.config.masking import Secrets
from conjure.interpreters.tools.base import CallContext
from conjure.interpreters.tools.files import Change, Files
from conjure.interpreters.tools.protection.policy import Protection
from conjure.interpreters.tools.text import with_lf
from conjure.interpreters.tools.workspace import MAX_FILE_BYTES, Workspace
from conjure.kernel.ids import USER
from conjure.kernel.rules.authority import clearance
from conjure.kernel.state import Agent, Approval, State, ToolCall
from conjure.projections.text import count
from conjure.support.approval_text import hunks, visible
from conjure.support.errors import ConjureError, RefusedError
from conjure.support.values import digest

MAX_DIFF_CHARS = 2_000_000
_TEXTS = {"Write": ("path", "content"), "Edit": ("path", "old_string", "new_string")}
_NO_NEWLINE = "\n\\ No newline at end of file"


@frozen
class Preview:
    """`str()` gives all of it. Its texts hold no secret and no control character."""

    summary: str  # one line: what happens, and where
    text: str  # a unified diff, a command or the arguments
    is_diff: bool = False
    path: str | None = None  # of a Write or an Edit, from the top of the workspace
    fails: bool = False  # `summary` says why, and `text` is only what was asked for

    @property
    def digest(self) -> str:
        """If it differs by the time of the answer, the user has not seen what they would allow."""
        return digest(str(self).encode())[:12]

    def check_is(self, seen: "Preview | str") -> None:
        """`seen` is what the user was shown, or its digest."""
        if self.digest != (seen if isinstance(seen, str) else seen.digest):
            raise RefusedError("Not allowed: the file has changed since that was shown.", code="changed")

    def __str__(self) -> str:
        return "\n".join(filter(None, (self.summary, self.text)))


class Folders(Protocol):
    """The part of a session's setup that says where its agents work, and what is secret."""

    secrets: Secrets
    own_secrets: dict[str, frozenset[str]]
    copied_from: Path | None
    dry_run: bool

    def top_of(self, copy: str) -> Path: ...

    def original_of(self, copy: str) -> Path | None: ...

    def workspace_of(self, agent: Agent) -> Path: ...


class Previews:
    """It reads files, so it blocks. It changes none."""

    def __init__(self, setup: Folders, protection: Protection, files: Files, unknown: str = "") -> None:
        self._setup, self._protection, self._files = setup, protection, files
        self._unknown = unknown  # why the files cannot be looked at

    def of(self, state: State, approval: Approval | str) -> Preview:
        key = approval if isinstance(approval, str) else approval.call
        if key not in state.approvals:
            raise RefusedError(f"{key} is not waiting for approval.", code="no_approval")
        waiting, call = state.approvals[key], state.tools[key]
        place = state.agents[call.within or waiting.agent]
        if call.name in _TEXTS and (not call.foreign or _is_comparable(state, call, place)):
            preview = self._of_change(state, waiting, place)
        else:
            folder = os.path.normpath(place.authority.workspace)
            where = "the top of the workspace" if folder == "." else f"the folder {_quoted(folder)}"
            preview = Preview(f"In {where}{self._whose(place)}.", waiting.text)
        summary = visible(self._masked(preview.summary)).replace("\n", "\\n")
        return evolve(preview, summary=summary, text=visible(self._masked(preview.text)))

    def _of_change(self, state: State, approval: Approval, place: Agent) -> Preview:
        setup, agent, copy = self._setup, state.agents[approval.agent], place.authority.copy
        call, top = state.tools[approval.call], setup.top_of(copy)
        args = call.args if call.foreign else accepted_arguments(state, call)
        name = os.path.normpath(os.path.join(place.authority.workspace, str(args.get("path"))))
        asked = Preview("", approval.text, True, name)
        absent = "its copy is not on the disk" * (copy != USER and not top.is_dir())
        if why := self._unknown or "this is a dry run" * setup.dry_run or absent:
            return evolve(asked, summary=f"Not compared with {_quoted(name)} as it is now: {why}.")
        if earlier := _changed_first_by(state, call, agent):
            return evolve(
                asked, summary=f"Not compared with {_quoted(name)}: {earlier} runs first, and may change it."
            )
        ctx = CallContext(
            agent.id,
            setup.workspace_of(place),
            top=top,
            secrets=setup.secrets,
            own_secrets=setup.own_secrets.get(approval.call, frozenset()),
            seen=agent.files,
            can_read=not call.foreign and clearance(state, agent, "Read") != "deny",
            was_approved=True,
        )
        plan = self._files.plan_write if approval.tool == "Write" else self._files.plan_edit
        try:
            original = setup.original_of(copy)
            workspace = Workspace(ctx.workspace, self._protection, top, original, makes_root=False)
            change, size = plan(workspace, args, ctx), None
            with suppress(FileNotFoundError):
                workspace.require_writable(change.path, status := change.path.lstat())
                size = status.st_size
        except FileNotFoundError:
            problem = f"There is no file {_quoted(name)}."
        except OSError as error:
            problem = f"{_quoted(name)}: {error.strerror}."
        except ConjureError as error:
            problem = str(error)
        else:
            if call.foreign and change.old:  # what its engine has read is not in our record
                change = evolve(change, is_unread=False)
            return self._shown(change, size, evolve(asked, path=str(change.path.relative_to(top))), place)
        if call.foreign:  # its engine's own tool may be more lenient
            return evolve(asked, summary=f"Not compared with {_quoted(name)} as it is now. {problem}")
        return evolve(asked, summary=f"This will fail and change nothing. {problem}", fails=True)

    def _shown(self, change: Change, size: int | None, asked: Preview, place: Agent) -> Preview:
        """`size` is that of the file now, if there is one."""
        name = _quoted(asked.path or "")
        where = f"{name}{self._whose(place)}"
        times = count(change.occurrences, "occurrence") if change.occurrences else "all that it holds"
        if size and (size > MAX_FILE_BYTES or len(change.old) > MAX_DIFF_CHARS):
            summary = f"Changes {where}, too large to compare ({size:,} bytes), and replaces {times}."
            return evolve(asked, summary=summary)
        old, new = self._masked(change.old), self._masked(change.new)
        if all(text.count("\n") == text.count("\r\n") for text in (old, new)):
            old, new = with_lf(old), with_lf(new)  # line ends show only where they are mixed or change
        body = list(hunks(_lines(old), _lines(new)))
        added, removed = (count(sum(line[0] == sign for line in body), "line") for sign in "+-")
        if size is None:
            summary = f"Creates {where}, a new file of {added}."
        elif change.is_unread and not change.old:
            summary = f"Replaces {where}, a binary file of {size:,} bytes, with {added} of text."
        elif not body:
            summary = f"Leaves the text of {where} as it is."
        else:
            summary = f"Changes {where}: {removed} removed, {added} added"
            summary += f", in {times}." if change.occurrences > 1 else "."
            summary += " The agent has not read what it replaces." * change.is_unread
        names = [f"--- {'/dev/null' if size is None else name}", f"+++ {name}"] if body else []
        return evolve(asked, summary=summary, text="\n".join([*names, *body]))

    def _whose(self, place: Agent) -> str:
        if (copy := place.authority.copy) != USER:
            return f" (in the isolated copy of {copy})"
        return " (in this fork's copy)" if self._setup.copied_from else ""

    def _masked(self, text: str) -> str:
        return self._setup.secrets.mask(text, even_guessed=True)


def _changed_first_by(state: State, call: ToolCall, agent: Agent) -> str | None:
    """An unfinished call before this one, after which the file as it is now would mislead."""
    order = (
        state.programs[call.by].tools if call.by in state.programs else agent.turn.tools if agent.turn else ()
    )
    path = os.path.normpath(str(call.args.get("path")))
    for other in (state.tools[key] for key in order[: order.index(call.id)] if not call.foreign):
        is_same = other.name in _TEXTS and os.path.normpath(str(other.args.get("path"))) == path
        if is_same or other.name in ("Bash", "Merge"):
            return f"the {other.name} of {other.id}"
    return None


def _is_comparable(state: State, call: ToolCall, agent: Agent) -> bool:
    """Whether an outside engine's own tool takes what ours does, and works on files that we have."""
    is_remote = any(model.own_files for model in state.settings.models if model.id == agent.profile.model)
    return not is_remote and all(isinstance(call.args.get(name), str) for name in _TEXTS[call.name])


def _lines(text: str) -> list[str]:
    *whole, rest = text.split("\n")
    return [*whole, rest + _NO_NEWLINE] if rest else whole


def _quoted(name: str) -> str:
    return name if name.isprintable() else json.dumps(name)
