"""`conjure run` with no task: the session in a daemon, and its windows in tmux."""

import sys
from importlib.util import find_spec
from pathlib import Path

import typer
from attrs import evolve

from conjure.cli.commands import locating
from conjure.cli.commands.locating import command_for
from conjure.cli.common.launch import Flags, runnable_config
from conjure.cli.common.output import is_terminal, note
from conjure.cli.common.sessions import resolve_session, store_dir
from conjure.cli.server import daemon
from conjure.cli.server.address import address_file
from conjure.cli.server.client import Client
from conjure.cli.terminal import tmux
from conjure.interpreters.store.locations import shown
from conjure.interpreters.system.installation import missing_extra
from conjure.support.errors import ConfigError, ConjureError


def cockpit(path: Path | None, flags: Flags, *, attach: bool, web: bool) -> None:
    flags = locating.at_home(path, flags)
    if attach:
        locating.refuse_settings(flags, "--attach returns to a session that is running")
    elif not locating.folder_of(flags):
        runnable_config(path)
    client = _to_attach(flags) if attach else locating.running(flags)
    needs = _missing()
    if not (is_terminal(sys.stdin) and is_terminal(sys.stdout)):
        raise ConfigError(
            "Say what to do, as in: conjure run --task 'Summarise README.md'\n"
            + "\n".join(["The cockpit needs a terminal. `conjure repl` also reads from a pipe.", *needs])
        )
    if needs:
        return _offer_repl(path, evolve(flags, session=client.name) if client else flags, needs)
    joined, client = client, client or _start(path, flags)
    windows = tmux.Tmux(client)
    try:
        windows.start(web=web)
    except ConjureError:
        if not joined:
            client.quit()
        raise
    if web:
        from conjure.cli.commands.web import web as open_in_browser

        open_in_browser(attach=True, session=client.name, store=flags.store)
    code = windows.attach()
    if locating.goes_on(client):
        note(f"{client.name} is still running.")
        note(f"  Return to it: {command_for('run --attach --session', client)}")
        note(f"  Stop it:      {command_for('quit', client)}")
        raise typer.Exit(1 if code else 0)
    client.wait_gone()
    if address_file(client.session_dir).exists() and not daemon.find(client.session_dir):
        log = client.session_dir / daemon.LOG_NAME
        again = command_for("run --session", client)
        raise ConjureError(f"The process that ran {client.name} died. See {log}\nContinue with: {again}")
    return note(locating.stopped_note(client, "run --session"))


def _start(path: Path | None, flags: Flags) -> Client:
    args = ["web", "--no-browser", f"--store={flags.store}", *locating.settings(flags)]
    args += [f"--session={flags.session}"] if flags.session else []
    return daemon.detach([*args, *(["--", str(path)] if path else [])])


def _to_attach(flags: Flags) -> Client:
    """The one named, or else the newest."""
    clients = daemon.live_sessions(store_dir(flags.store))
    if flags.session is None and not clients:
        raise ConjureError(
            f"Nothing is running from {shown(store_dir(flags.store))}. Start a session with: conjure run"
        )
    if flags.session is None:
        return clients[0]
    folder = resolve_session(flags.session, flags.store)
    if client := daemon.find(folder):
        return client
    raise ConjureError(f"{folder.name} is not running. To continue it, leave out --attach.")


def _missing() -> list[str]:
    needs, found = [], tmux.version()
    if found is None or found < tmux.OLDEST:
        oldest = ".".join(map(str, tmux.OLDEST))
        needs.append(f"The cockpit needs tmux {oldest} or later: apt install tmux, or brew install tmux")
    if find_spec("textual") is None:
        needs.append(str(missing_extra("ui", "The cockpit")))
    return needs


def _offer_repl(path: Path | None, flags: Flags, needs: list[str]) -> None:
    from conjure.cli.commands.repl import talk

    for need in needs:
        note(need, "yellow")
    if not typer.confirm("Use the REPL, which needs nothing more?", default=True, err=True):
        raise typer.Exit(2)
    talk(path, flags)
