"""`conjure repl`."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import typer

from conjure.cli.commands.locating import at_home, command_for, folder_of, goes_on, running, stopped_note
from conjure.cli.commands.web import open_session
from conjure.cli.common import options as o
from conjure.cli.common.launch import Flags
from conjure.cli.common.output import is_terminal, note
from conjure.cli.server.client import Client
from conjure.cli.server.serving import serve, signals_interrupt
from conjure.cli.terminal.run_view import View
from conjure.interpreters.store.reader import JournalReader
from conjure.kernel.ids import ROOT
from conjure.projections.summary import EXIT_CODES
from conjure.support.errors import SessionClosed


def repl(
    path: o.ConfigArg = None,
    session: o.NameOption = None,
    budget: o.BudgetOption = None,
    model: o.ModelOption = None,
    deliberation: o.DeliberationOption = None,
    dry_run: o.DryRunFlag = False,
    auto_approve: o.AutoApproveFlag = False,
    store: o.StoreOption = None,
) -> None:
    """Type :help for its commands. Naming an existing --session continues it, or joins it if it is running.

    Through a pipe, it waits for each answer before it reads the next line.
    """
    flags = Flags(
        session=session,
        budget=budget,
        model=model,
        deliberation=deliberation,
        dry_run=dry_run,
        auto_approve=auto_approve,
        store=store,
    )
    talk(path, flags)


def talk(path: Path | None, flags: Flags) -> NoReturn:
    flags = at_home(path, flags)
    code = EXIT_CODES["interrupted"]
    with signals_interrupt(), ExitStack() as stack:
        before = _seen_before(flags)
        if client := running(flags):
            note(f"Joined {client.name}. It goes on running when you leave, unless you :quit.", "dim")
        else:
            client = stack.enter_context(_hosting(path, flags))
        with suppress(KeyboardInterrupt):
            code = _converse(client, before)
    with suppress(OSError):  # the terminal may have gone
        if goes_on(client):
            note(f"{client.name} is still running. Stop it with: {command_for('quit', client)}")
        else:
            note(stopped_note(client, "repl --session"))
    raise typer.Exit(code)


@contextmanager
def _hosting(path: Path | None, flags: Flags) -> Iterator[Client]:
    """Runs the session in this process, behind the same API as a daemon's."""
    with open_session(path, flags, None) as runtime, serve(runtime) as server:

        def end_streams_once_stopped() -> None:
            while not (server.quitting.wait(0.5) or runtime.host.closed):
                pass
            runtime.shutdown()  # before the server, so that clients hear how it ended
            server.close()

        ending = threading.Thread(target=end_streams_once_stopped, daemon=True)
        ending.start()
        try:
            note(View().opening(runtime.live_state, server.name), "dim")
            yield server.client()
        finally:
            server.quitting.set()
            ending.join()
    if (fault := runtime.host.closed) and not isinstance(fault, SessionClosed):
        raise fault


def _seen_before(flags: Flags) -> int:
    """How many events a session had before this command took it up."""
    folder = folder_of(flags)
    return sum(1 for _ in JournalReader(folder).lines()) if folder else 0


def _converse(client: Client, before: int) -> int:
    if not (is_terminal(sys.stdin) and is_terminal(sys.stdout)):
        from conjure.cli.terminal.piped import converse

        return converse(client, before)
    from conjure.cli.terminal.dialogue import Dialogue
    from conjure.cli.terminal.prompt import Prompt

    with Dialogue(client, ROOT) as dialogue:
        Prompt(dialogue).run()
    if dialogue.mirror.error:
        raise dialogue.mirror.error
    return 0
