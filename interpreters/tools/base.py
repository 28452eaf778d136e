"""What every kind of tool shares."""

import os
from collections.abc import Awaitable, Callable, Container, Mapping
from pathlib import Path
from typing import Any, Protocol

from attrs import Factory, frozen

from conjure.interpreters.config.masking import Secrets
from conjure.interpreters.system.files import File
from conjure.kernel.events import Outcome
from conjure.kernel.models import FileVersion, ToolSchema
from conjure.support.errors import ConjureError

MAX_OUTPUT = 8 * 1024 * 1024
INHERITED = ("HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TMPDIR", "TZ", "USER")


@frozen
class CallContext:
    """`workspace` is absolute and may not pass through a symlink, which an agent could have planted."""

    agent: str
    workspace: Path
    network: bool = False
    max_chars: int = 40_000
    top: Path | None = None  # the root agent's workspace, or an isolated copy of it
    secrets: Secrets = Factory(Secrets)
    own_secrets: frozenset[str] = frozenset()  # those that the model itself wrote in this call
    seen: Mapping[str, str] = Factory(dict)  # by path, the digests of the files as the agent knows them
    written_next: Container[str] = ()  # by the same reply, so with text that was settled before this call
    can_read: bool = True
    for_program: bool = False  # which has no window, and takes a result as `value`
    needs_whole: bool = False  # a script would take part of a result for all of it
    has_skills: bool = False
    was_approved: bool = False  # by a user who saw the arguments
    backups: Path | None = None  # where a file goes that this call replaces unread or unrecorded
    is_unrecorded: bool = False  # undo could not bring back the file that this call names
    original: Path | None = None  # the user's folder, if `top` is a copy of it
    connect: Callable[[str, int], Outcome] | None = None  # asks the kernel for a domain, if some are allowed
    domains: tuple[str, ...] = ()  # the patterns that allow them
    write_note: Path | None = None  # where a command's writes can be listed
    ask_user: Callable[[str], Awaitable[str]] | None = None  # a logged question, and the user's answer


@frozen
class ToolOutput:
    text: str
    is_error: bool = False
    file: FileVersion | None = None
    warning: str = ""  # for the user
    value: Any = None  # the same as data, for a program
    files: tuple[File, ...] = ()
    needs_login: bool = False  # the server did not run it, and `text` says how to log in
    cut: str = ""  # if part of it was dropped, why, and what to do


@frozen
class Listing:
    tools: tuple[ToolSchema, ...] = ()
    version: str = ""
    error: str | None = None
    needs_login: bool = False  # `error` says how


class ToolError(ConjureError):
    """Becomes the tool's result, so the message is written for the model."""

    code = "tool"


def own_name(toolkit: str, name: str, alias: str) -> str | None:
    return None if alias == f"{toolkit}__{name}" else f"{toolkit}__{name}"


def placeholder_error(placeholder: str, why: str) -> ToolError:
    return ToolError(
        f"Nothing was done: {placeholder} only stands in for a secret, {why}. Edit and Write keep a secret "
        "in the file where it is. Elsewhere, have the code read it from its variable, or ask the user."
    )


class Toolkit(Protocol):
    async def listing(self) -> Listing: ...

    async def call(self, name: str, args: Mapping[str, Any]) -> ToolOutput: ...

    async def aclose(self) -> None: ...


def inherited_env(env: Mapping[str, str]) -> dict[str, str]:
    """What a child process may see of our environment. An allow list: keys go by too many names."""
    ours = {"PATH": os.defpath, **os.environ, **env}
    return {name: ours[name] for name in INHERITED if name in ours}


def first_error(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def explain(error: BaseException) -> str:
    error = first_error(error)
    if isinstance(error, ConjureError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")
