"""`export`."""

import shlex
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from conjure.cli.common.options import JsonFlag, SessionArg, StoreOption
from conjure.cli.common.output import is_terminal, note, say, say_json
from conjure.cli.common.sessions import resolve_session
from conjure.interpreters.archive.export import DEFAULT_MAX_FILE_MB, export_session
from conjure.interpreters.archive.opening import SUFFIXES
from conjure.projections.readme import changes


def export(
    session: SessionArg,
    archive: Annotated[bool, typer.Option("--archive", help="Write a .tar.gz rather than a folder.")] = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="PATH", help="By default, NAME-export or NAME.tar.gz here."),
    ] = None,
    no_workspaces: Annotated[
        bool, typer.Option("--no-workspaces", help="Leave out the working files and their history.")
    ] = False,
    max_file_mb: Annotated[
        float, typer.Option(metavar="MB", min=0, help="Leave out larger working files.")
    ] = DEFAULT_MAX_FILE_MB,
    no_scrub: Annotated[
        bool, typer.Option("--no-scrub", help="Keep secrets, local paths and your user name.")
    ] = False,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Secrets, local paths and your user name are scrubbed, and .env and key files are left out.
    Every reading command opens the result. An earlier export at PATH is replaced."""
    folder = resolve_session(session, store)
    archive = archive or (output is not None and output.name.endswith(SUFFIXES))
    target = output or Path(f"{folder.name}{SUFFIXES[0] if archive else '-export'}")
    if archive and target.is_dir():
        target /= folder.name + SUFFIXES[0]
    progress = _Progress()
    try:
        about = export_session(
            folder,
            target,
            archive=archive,
            with_workspaces=not no_workspaces,
            max_file_mb=max_file_mb,
            scrub=not no_scrub,
            progress=progress.show,
        )["archive"]
    finally:
        progress.clear()
    if as_json:
        say_json({"session": folder.name, "path": str(target.expanduser().resolve()), **about})
        return
    note(" ".join(changes(about)))
    note(f"Look it over before you share it: conjure trail {shlex.quote(str(target))}")
    say(str(target))


class _Progress:
    """Silent at first. Then one line that is redrawn on a terminal, or a line now and then in a pipe."""

    def __init__(self) -> None:
        self._terminal = is_terminal(sys.stderr)
        self._due = time.monotonic() + 1
        self._stage = ""

    def show(self, stage: str, done: float) -> None:
        if (now := time.monotonic()) < self._due and self._stage in ("", stage):
            return
        self._stage, self._due = stage, now + (0.2 if self._terminal else 5)
        text = f"{stage}: {min(done, 1):.0%}" if done else stage
        print(f"\r\x1b[K{text}" if self._terminal else f"{text}\n", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._terminal and self._stage:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
