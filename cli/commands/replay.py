"""`conjure replay` and `conjure diff`: reading recorded runs. Neither calls a model or runs a tool."""

import difflib
import sys
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from conjure.cli.common import options as o
from conjure.cli.common.output import console, fail, is_terminal, note, say, say_json, say_table, warn
from conjure.cli.common.sessions import resolve_session
from conjure.cli.server.daemon import find
from conjure.cli.terminal.tree_view import render_tree
from conjure.interpreters.config.load import load_config
from conjure.interpreters.records.verify import verify
from conjure.interpreters.store.reader import JournalReader
from conjure.projections import diff as comparing
from conjure.projections.summary import summary, total_cost_text
from conjure.projections.text import body_text, count, one_line
from conjure.projections.tree import outline
from conjure.support.errors import ConfigError

NOT_VERIFIED = 6
MAX_SHOWN = 40  # agents, or lines of a result's diff


def replay(
    session: o.SessionArg,
    check: Annotated[
        bool, typer.Option("--verify", help="Derive every decision and model request again.")
    ] = False,
    config: Annotated[
        Path | None,
        typer.Option(
            "--config", metavar="CONFIG", help="Verify, and show the first request that this file alters."
        ),
    ] = None,
    until: Annotated[
        int | None, typer.Option("--until", metavar="N", min=0, help="Stop after event N.")
    ] = None,
    store: o.StoreOption = None,
    as_json: o.JsonFlag = False,
) -> None:
    """Exits 1 if the log is damaged or diverges, 6 if it could not be verified, and otherwise 0."""
    folder = resolve_session(session, store)
    verifying = check or config is not None
    if verifying and until is not None:
        raise ConfigError("--verify checks the whole log. Use it without --until.")
    unchecked = _verify(folder, config) if verifying else []
    reader = JournalReader(folder)
    state = reader.fold(until=until).state
    if until is not None and until >= state.seq:
        raise ConfigError(f"{folder.name} has events 0 to {state.seq - 1}, so it has no event {until}.")
    if reader.notice and not verifying:
        warn(reader.notice)
    report = summary(state, folder.name, live=until is not None or find(folder) is not None)
    if as_json:
        say_json(report | ({"not_verified": unchecked} if unchecked else {}))
    elif not verifying:
        say(
            f"{folder.name}: {report['status']} after {count(state.seq, 'event')}, {total_cost_text(state)}",
            "bold",
        )
        tree = render_tree(outline(state, MAX_SHOWN))
        console().print(tree, no_wrap=True, overflow="ellipsis") if is_terminal(sys.stdout) else say(
            tree.plain
        )
        for text in (report["reason"], report["result"]):
            if text is not None:
                say(f"\n{body_text(text)}")
    elif not unchecked:
        say(f"{folder.name} verifies.", "green")
    if unchecked:
        note(f"{folder.name} is not verified. {' '.join(unchecked)}", "yellow")
        raise typer.Exit(NOT_VERIFIED)


def _verify(folder: Path, path: Path | None) -> list[str]:
    """Returns what could not be checked."""
    config = load_config(path) if path else None
    found = verify(folder)
    for remark in found.notes:
        note(remark)
    if found.divergence:
        fail(f"{folder.name} diverges at {found.divergence}")
        raise typer.Exit(1)
    derived = f"{count(found.decisions, 'decision')} and {count(found.requests, 'model request')}"
    derived += f", with {count(found.scripts, 'script run')}," if found.scripts else ""
    note(f"Checked the chain over {count(found.events, 'event')}, and derived {derived} again.")
    if config:
        from conjure.interpreters.records.regression import first_altered_request

        if altered := first_altered_request(folder, config):
            fail(f"Under {path}, {folder.name} would differ at {altered}")
            raise typer.Exit(1)
        note(f"{path} alters no request.")
    return found.unchecked


def diff(
    first: Annotated[str, typer.Argument(metavar="S1", help="A session.")],
    second: Annotated[str, typer.Argument(metavar="S2", help="The one to compare it with.")],
    store: o.StoreOption = None,
    as_json: o.JsonFlag = False,
) -> None:
    """Runs are compared agent by agent, so timing and retries make no difference."""
    folders = [resolve_session(name, store) for name in (first, second)]
    names = [folder.name for folder in folders]
    found = comparing.diff(names, [list(JournalReader(folder).events()) for folder in folders])
    if as_json:
        say_json(found)
        return
    say("The runs did the same things." if found["same"] else "The runs part here:", "bold")
    for name, event in zip(names, found["parting"] or (), strict=False):
        say(f"  {name}, event {event['seq']}: {event['text']}" if event else f"  {name} did nothing more.")
    say()
    totals = [
        (run["status"], f"{run['agents']:,}", f"{run['tokens']['total']:,}", run["cost"])
        for run in found["runs"]
    ]
    rows = list(zip(("Status", "Agents", "Tokens", "Cost"), *totals, strict=True))
    rows += [(_title(agent), *map(_side, agent["sides"])) for agent in found["agents"][:MAX_SHOWN]]
    say_table(("", *names), rows)
    if len(found["agents"]) > MAX_SHOWN:
        say(f"{len(found['agents']) - MAX_SHOWN:,} more agents differ. --json lists them all.")
    _say_results(names, [run["result"] for run in found["runs"]])


def _title(agent: dict[str, Any]) -> str:
    names = dict.fromkeys([agent["address"], *(side["name"] for side in agent["sides"] if side)])
    return one_line(" ".join(names), 60)


def _side(agent: dict[str, Any] | None) -> str:
    if agent is None:
        return "absent"
    return ", ".join(
        filter(None, (agent["status"], count(agent["turns"], "turn"), agent["cost"], agent["model"]))
    )


def _say_results(names: list[str], results: list[Any]) -> None:
    say("\nThe results are the same." if results[0] == results[1] else "\nThe results differ:", "bold")
    before, after = ([] if result is None else body_text(result).split("\n")[:5000] for result in results)
    lines = difflib.unified_diff(before, after, names[0], names[1], lineterm="")
    for line in islice(lines, MAX_SHOWN):
        say(line, {"+": "green", "-": "red"}.get(line[:1]))
    if next(lines, None) is not None:
        say("… --json holds both results whole.")
