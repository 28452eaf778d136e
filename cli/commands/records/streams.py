"""`log`, `trail` and `trace`, which never hold the log in memory."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import StrEnum
from typing import Annotated

import typer

from conjure.cli.common.options import JsonFlag, SessionArg, StoreOption
from conjure.cli.common.output import note, say, say_json
from conjure.cli.common.reading import FollowFlag, Log, UntilOption, say_json_lines, say_lines
from conjure.cli.common.sessions import resolve_session
from conjure.interpreters.config.spelling import suggest
from conjure.kernel import events as ev
from conjure.kernel.codec import encode_event
from conjure.kernel.ids import USER
from conjure.projections import trail as trails
from conjure.projections.describe import agents_of, describe
from conjure.projections.inbox import find_labelled
from conjure.projections.text import count, iso_time
from conjure.support.errors import ConfigError

DATA_LINES = 8
AgentOption = Annotated[
    list[str] | None,
    typer.Option("--agent", metavar="AGENT", help="Only what concerns this id or label. Repeatable."),
]


class Concerning:
    """Tells whether an event concerns one of the named agents. A label counts from its agent's birth."""

    def __init__(self, names: list[str] | None) -> None:
        self._names = names or []
        self._folded = {name.casefold() for name in self._names}
        self._wanted = {USER if name == "user" else name for name in self._names}
        self._labels: dict[str, str | None] = {}

    def __call__(self, event: ev.Event) -> bool:
        if not self._names:
            return True
        if isinstance(event, ev.Spawned):
            self._labels[event.agent] = event.label
            if event.label and event.label.casefold() in self._folded:
                self._wanted.add(event.agent)
        return not self._wanted.isdisjoint(agents_of(event))

    def check_names(self) -> None:
        labels = {label.casefold() for label in self._labels.values() if label}
        for name in self._names:
            if name.casefold() not in labels:
                find_labelled(self._labels, name)


def log(
    session: SessionArg,
    agents: AgentOption = None,
    types: Annotated[
        list[str] | None,
        typer.Option("--type", metavar="TYPE", help="Only these events, such as sent,refused."),
    ] = None,
    follow: FollowFlag = False,
    until: UntilOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Each line starts with the event's number and time (UTC). --json prints whole events, a line each."""
    wanted = {_event_type(name) for given in types or () for name in given.split(",")} or set(ev.EVENTS)
    concerning = Concerning(agents)
    for events in Log(resolve_session(session, store), until).rounds(follow):
        shown = (event for event in events if concerning(event) and event.wire in wanted)
        if as_json:
            say_json_lines(map(encode_event, shown))
        else:
            say_lines(f"{e.seq:>5}  {iso_time(e.ts)[11:23]}  {e.wire:<18}  {describe(e)}" for e in shown)
    concerning.check_names()


def _event_type(typed: str) -> str:
    name = typed.strip().lower().replace("-", "_")
    if name not in ev.EVENTS:
        raise ConfigError(f"There is no event type {typed!r}. {suggest(name, ev.EVENTS)}")
    return name


class Format(StrEnum):
    text = "text"
    jsonl = "jsonl"
    json = "json"
    markdown = "markdown"
    mermaid = "mermaid"


def trail(
    session: SessionArg,
    form: Annotated[
        Format, typer.Option("--format", case_sensitive=False, help="json and jsonl both give JSON Lines.")
    ] = Format.text,
    agents: AgentOption = None,
    everything: Annotated[bool, typer.Option("--all", "-a", help="Do not cut long JSON bodies.")] = False,
    until: UntilOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Agents go by their labels, so in an org by their roles."""
    concerning = Concerning(agents)
    rows = _rows(Log(resolve_session(session, store), until).events(), concerning)
    if as_json or form in (Format.json, Format.jsonl):
        say_json_lines(rows)
    elif form is Format.text:
        say_lines(trails.trail_text(rows, None if everything else DATA_LINES))
    else:
        say_lines((trails.trail_markdown if form is Format.markdown else trails.trail_mermaid)(rows))
    concerning.check_names()


def _rows(events: Iterable[ev.Event], concerning: Concerning) -> Iterator[trails.Row]:
    seen = trails.Trail()
    for event in events:
        row = seen.add(event)
        if concerning(event) and row:
            yield row


def trace(
    session: SessionArg,
    endpoint: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="The collector. By default, what OTEL_EXPORTER_OTLP_ENDPOINT says, or localhost:4318.",
        ),
    ] = None,
    content: Annotated[
        bool, typer.Option("--content", help="Also send prompts, replies and tool calls, scrubbed.")
    ] = False,
    follow: FollowFlag = False,
    until: UntilOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Spans for agents, turns, model calls and tools go out over OTLP/HTTP. It needs the otel extra."""
    from conjure.interpreters.archive.origin import Origin
    from conjure.interpreters.archive.otel import Tracer

    source = Log(resolve_session(session, store), until)
    tracer = Tracer(
        source.folder.name, Origin.of(source.folder).scrubber(), endpoint=endpoint, content=content
    )
    if follow and source.live:
        note("Sending spans as they end. Ctrl-C sends the open ones and stops.")
    with source.naming_damage(), suppress(*[KeyboardInterrupt] * follow):
        for events in source.rounds(follow):
            for event in events:
                tracer.add(event)
            tracer.flush()
    tracer.close()
    if as_json:
        say_json({"session": source.folder.name, "spans": tracer.sent, "trace_id": f"{tracer.trace_id:032x}"})
    else:
        say(f"Sent {count(tracer.sent, 'span')} as the trace {tracer.trace_id:032x}.")
