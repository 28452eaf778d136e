"""`conjure web` and `conjure quit`."""

import os
import shlex
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from conjure.cli.common import options as opt
from conjure.cli.common.output import note, say
from conjure.cli.common.sessions import (
    as_argument,
    find_config,
    names_session,
    resolve_session,
    store_dir,
)
from conjure.cli.server import daemon
from conjure.cli.server.client import Client
from conjure.cli.server.serving import Server, check_port, serve, serve_replay, signals_interrupt
from conjure.interpreters.store.locations import list_sessions, shown
from conjure.kernel.ids import ROOT, USER
from conjure.kernel.models import dollars
from conjure.support.errors import ConfigError, ConjureError

if TYPE_CHECKING:
    from conjure import Runtime
    from conjure.cli.common.launch import Flags

PortOption = Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="By default, a free one.")]


def web(
    config: opt.ConfigArg = None,
    port: PortOption = 0,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the address.")] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Keep running in the background.")] = False,
    attach: Annotated[bool, typer.Option("--attach", help="Print a running session's address.")] = False,
    replay: Annotated[
        str | None, typer.Option(metavar="S", help="Open a session, archive or benchmark, read-only.")
    ] = None,
    task: opt.TaskOption = None,
    session: opt.NameOption = None,
    budget: opt.BudgetOption = None,
    model: opt.ModelOption = None,
    deliberation: opt.DeliberationOption = None,
    dry_run: opt.DryRunFlag = False,
    auto_approve: opt.AutoApproveFlag = False,
    store: opt.StoreOption = None,
) -> None:
    """The address holds the session's token. Naming an existing --session continues it."""
    shaping = {"--task": task, "--budget": budget, "--model": model, "--deliberation": deliberation}
    switches = {"--dry-run": dry_run, "--auto-approve": auto_approve}
    given = [flag for flag, value in (shaping | switches).items() if value not in (None, False)]
    given += ["--replay" if attach else "--session"] * bool(replay and (attach or session))
    if given and (attach or replay):
        raise ConfigError(f"{given[0]} cannot be used with {'--attach' if attach else '--replay'}.")
    if config and names_session(config, store):
        name = shlex.quote(str(config))
        raise ConfigError(f"{config} is a session, not a config. To look at it: conjure web --replay {name}")
    if config and not store:
        store = find_config(config).store_dir

    if attach:
        return _announce(_running(session, store)[0].url, no_browser)
    if detach:
        values = shaping | {"--port": port, "--replay": replay, "--session": session, "--store": store}
        args = [f"{flag}={value}" for flag, value in values.items() if value is not None]
        args += [*(flag for flag, on in switches.items() if on), *(["--", str(config)] if config else [])]
        client = daemon.detach(["web", "--no-browser", *args], stdin=sys.stdin.read() if task == "-" else "")
        where = f" --store {shlex.quote(shown(store))}" if store and store != store_dir(None) else ""
        note(f"It runs in the background. Stop it with: conjure quit {shlex.quote(client.name)}{where}")
        return _announce(client.url, no_browser)

    with signals_interrupt(), ExitStack() as stack:
        if replay:
            server = _replay(stack, replay, store, port)
        else:
            from conjure.cli.common.launch import Flags

            check_port(port)
            flags = Flags(
                session=session,
                budget=budget,
                model=model,
                deliberation=deliberation,
                dry_run=dry_run,
                auto_approve=auto_approve,
                store=store,
            )
            runtime = stack.enter_context(open_session(config, flags, task))
            server = stack.enter_context(serve(runtime, port))
            stack.callback(runtime.shutdown)  # before the server, so that clients hear how it ended
            if (account := runtime.live_state.accounts.get(ROOT)) and account.budget is not None:
                note(f"The budget is {dollars(account.budget)}.")
        note(f"Serving {server.name}. Ctrl-C stops it.")
        _announce(server.url, no_browser)
        server.wait()
    return None


def quit_(
    session: Annotated[str | None, typer.Argument(metavar="S", help="Needed if several are running.")] = None,
    every: Annotated[bool, typer.Option("--all", help="Stop all that run from this store.")] = False,
    store: opt.StoreOption = None,
) -> None:
    clients = _running(session, store)
    if len(clients) > 1 and not every and not session:
        names = ", ".join(client.name for client in clients)
        raise ConfigError(f"Several are running: {names}. Name one, or give --all.")
    for client in clients:
        client.quit()
        if not client.wait_gone():
            raise ConjureError(f"{client.name} was closed, but its process ({client.pid}) is still there.")
        say(f"Stopped {client.name}.")


def _running(name: str | None, store: Path | None) -> list[Client]:
    """What is served from the store, or the one that `name` means. The newest comes first."""
    root = store_dir(store)
    clients = daemon.live_sessions(root, replays=True)
    if name:
        named = [client for client in clients if client.name == name]
        if not named:
            folder = resolve_session(name, store)
            found = daemon.find(folder)
            named = [found] if found else [client for client in clients if client.name == _viewer(folder)]
        if not named:
            raise ConjureError(f"{name} is not running. Open it with: conjure web --replay {name}")
        return named
    if not clients:
        raise ConjureError(
            f"Nothing is running from {shown(root)}. Start something with: conjure web --detach"
        )
    return clients


def _viewer(folder: Path) -> str:
    return f"{folder.name}.replay"


def _replay(stack: ExitStack, typed: str, store: Path | None, port: int) -> Server:
    from conjure.interpreters.benchmarks.folder import is_benchmark, read_report
    from conjure.interpreters.store.reader import JournalReader

    if is_benchmark(folder := Path(os.path.expanduser(typed)).resolve()):
        read_report(folder)
    elif next(JournalReader(folder := resolve_session(typed, store)).events(), None) is None:
        raise ConfigError(f"The log of {typed} is empty: the session stopped before it began.")
    home = stack.enter_context(daemon.viewer_home(store_dir(store), _viewer(folder)))
    return stack.enter_context(serve_replay(folder, home, port))


def open_session(path: Path | None, flags: "Flags", task: str | None) -> "Runtime":
    """A new session, or the one of that name."""
    from conjure import Runtime
    from conjure.cli.common import launch
    from conjure.cli.terminal.confirmation import confirm_wider
    from conjure.interpreters.runtime.overrides import parse_budget
    from conjure.interpreters.store.folders import read_manifest
    from conjure.kernel.commands import SetBudget

    text = None if task is None else launch.read_task(task, find_config(path).runtime.limits)
    known = [folder for folder in list_sessions(store_dir(flags.store)) if folder.name == flags.session]
    if not known:
        runtime = launch.start(launch.runnable_config(path), flags)
    elif daemon.find(known[0]):
        raise ConfigError(
            f"It is already running. See: conjure web --attach --session {as_argument(known[0])}"
        )
    elif flags.model or flags.deliberation or (flags.dry_run and not read_manifest(known[0]).get("dry_run")):
        raise ConfigError(
            f"{flags.session} already exists, and goes on as it was set up. Choose another name."
        )
    else:
        first = [] if flags.budget is None else [SetBudget(USER, ROOT, parse_budget(flags.budget))]
        runtime = Runtime.resume(
            known[0], config=path, auto_approve=flags.auto_approve, first=first, confirm=confirm_wider
        )
    with ExitStack() as unless_it_starts:
        unless_it_starts.push(runtime)
        launch.say_how_engines_are_bounded(runtime)
        if text:
            launch.give_task(runtime, text)
        unless_it_starts.pop_all()
    return runtime


def _announce(url: str, no_browser: bool) -> None:
    say(url)
    # With no display, Python would start a text browser in this terminal.
    has_display = sys.platform == "darwin" or any(
        map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))
    )
    if has_display and not no_browser:
        import webbrowser

        opener = threading.Thread(target=webbrowser.open, args=[url], daemon=True)  # some block until closed
        opener.start()
        opener.join(3)
