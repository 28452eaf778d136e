"""`why` and `audit`."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from conjure.cli.common.options import JsonFlag, SessionArg, StoreOption
from conjure.cli.common.output import say, say_json
from conjure.cli.common.reading import Log, UntilOption
from conjure.cli.common.sessions import resolve_session
from conjure.kernel.events import Event
from conjure.projections import audit as audits
from conjure.projections import why as whys
from conjure.projections.text import count, one_line
from conjure.support.errors import JournalError

ENTRIES_SHOWN = 20


def why(
    session: SessionArg,
    source: Annotated[str, typer.Argument(metavar="FROM", help="An agent's id or label.")],
    target: Annotated[str, typer.Argument(metavar="TO", help="An address, a label, a tool or a toolkit.")],
    until: UntilOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """It answers for the end of the log, or for event N with --until."""
    log = Log(resolve_session(session, store), until)
    with log.naming_damage():
        answer = whys.why(log.events(), source, target)
    if as_json:
        say_json(answer)
        return
    say(f"{'Yes' if answer['allowed'] else 'No'}. {one_line(answer['reason'], 1000)}", "bold")
    for link in answer["chain"]:
        when = "" if link["seq"] is None else f"event {link['seq']}: "
        say(f"  {when}{one_line(link['text'], 400)}")


def audit(
    session: SessionArg,
    everything: Annotated[
        bool, typer.Option("--all", "-a", help="List up to 1,000 of each kind, not 20.")
    ] = False,
    until: UntilOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Checks the hash chain, then each send, spawn, grant, tool use and charge against the authority held at
    that moment. Exits with 1 on damage or a violation."""
    log = Log(resolve_session(session, store), until)
    damage: list[str] = []

    def readable() -> Iterator[Event]:
        try:
            for line in log.lines():
                event = log.reader.decode(line)
                if act := audits.act_in(line):
                    yield act
                yield event
        except JournalError as error:
            damage.append(str(error))

    report = audits.audit(readable())
    chain = {"ok": not damage, "head": log.reader.head, "error": damage[0] if damage else None}
    report = {"session": log.folder.name, **report, "ok": report["ok"] and not damage, "chain": chain}
    if as_json:
        say_json(report)
    else:
        _say_report(report, audits.MAX_LISTED if everything else ENTRIES_SHOWN)
    if not report["ok"]:
        raise typer.Exit(1)


def _say_report(report: dict[str, Any], most: int) -> None:
    chain, counts = report["chain"], report["counts"]
    if chain["ok"]:
        say(
            f"The chain is whole: {count(report['events'], 'event')}, ending at {chain['head'] or 'nothing'}."
        )
    else:
        say(f"The chain is broken. {chain['error']}", "red")
    checked = ", ".join(
        count(number, name.replace("_", " ")[:-1]) for name, number in report["checked"].items()
    )
    say(f"Rechecked {checked}.")
    for section, title in audits.SECTIONS.items():
        if not counts[section]:
            continue
        say(f"\n{title}: {counts[section]:,}", "red" if section == "violations" else "bold")
        for entry in report[section][:most]:
            say(f"  event {entry['seq']}: {one_line(entry['text'], 600)}")
            if "event" in entry:
                say(f"    line {entry['seq'] + 1}: {entry['event']}", "dim")
        if counts[section] > most:
            say(f"  and {counts[section] - most:,} more")
    if none := [title.lower() for section, title in audits.SECTIONS.items() if not counts[section]]:
        say(f"\nNone found: {', '.join(none)}.")
    say("The audit passed." if report["ok"] else "The audit failed.", "green" if report["ok"] else "red")
