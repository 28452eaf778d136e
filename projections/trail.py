"""Every message between agents, with its type and reasoning. Each rendering streams."""

from collections.abc import Iterable, Iterator
from typing import Any

from conjure.effects.programs.org.org_context import JUDGE
from conjure.effects.programs.org.tools import parts_of
from conjure.kernel import events as ev
from conjure.kernel.ids import owner_of
from conjure.projections.text import (
    body_text,
    iso_time,
    markdown_block,
    markdown_code,
    mermaid_text,
    one_line,
    plain,
)

Row = dict[str, Any]


class Trail:
    """Remembers labels as events go by, and gives a row for each message."""

    def __init__(self) -> None:
        self._labels: dict[str, str] = {}

    def add(self, event: ev.Event) -> Row | None:
        if isinstance(event, ev.Spawned) and (event.label or event.role_prompt.startswith(JUDGE)):
            self._labels[event.agent] = event.label or "judge"
        if not isinstance(event, ev.Sent):
            return None
        sender, recipient = owner_of(event.from_), owner_of(event.to)
        return {
            "ts": iso_time(event.ts),
            "from": self._labels.get(sender, sender),
            "to": self._labels.get(recipient, recipient),
            "type": event.tag or event.kind,
            "content": event.body,
            "reasoning": event.reasoning,
            "seq": event.seq,
            "msg_id": event.id,
            "kind": event.kind,
            "in_reply_to": event.in_reply_to,
            "from_address": sender,
            "to_address": recipient,
        }


def trail(events: Iterable[ev.Event]) -> Iterator[Row]:
    return filter(None, map(Trail().add, events))


def _content(row: Row) -> Any:
    """A submission's named parts are texts, which JSON would put on one line each."""
    parts = parts_of(row["content"]) if row["type"] == "output" else []
    if not any(name for name, _ in parts):
        return row["content"]
    return "\n\n".join(f"# {name}\n\n{part}" if name else part for name, part in parts)


def trail_text(rows: Iterable[Row], data_lines: int | None = None) -> Iterator[str]:
    """Bodies are indented, so that none can pass for another message's heading.

    A body that is data, not text, is cut after `data_lines`: a list takes a line for each item.
    """
    for row in rows:
        sender, recipient, kind = (one_line(row[key]) for key in ("from", "to", "type"))
        yield f"{row['ts'][11:19]}  {sender} -> {recipient}  [{kind}]"
        body = body_text(content := _content(row))
        if data_lines and not isinstance(content, str) and body.count("\n") > data_lines:
            *kept, rest = body.split("\n", data_lines)
            body = "\n".join([*kept, f"… {len(rest.splitlines()):,} more lines, which --all shows"])
        reasoning = f"\nReasoning: {row['reasoning']}" if row["reasoning"] else ""
        for line in plain(body + reasoning).split("\n"):
            yield f"    {line}".rstrip()


def trail_markdown(rows: Iterable[Row]) -> Iterator[str]:
    yield "# Trail"
    for number, row in enumerate(rows, 1):
        sender, recipient, kind = (markdown_code(row[key]) for key in ("from", "to", "type"))
        yield f"\n## {number}. {sender} to {recipient}: {kind}\n\n{row['ts']}\n"
        yield markdown_block(body_text(_content(row)))
        if row["reasoning"]:
            yield f"\nReasoning:\n\n{markdown_block(row['reasoning'])}"


def trail_mermaid(rows: Iterable[Row]) -> Iterator[str]:
    yield "sequenceDiagram"
    aliases: dict[str, str] = {}
    for row in rows:
        for side in ("from", "to"):
            if (address := row[f"{side}_address"]) not in aliases:
                aliases[address] = f"a{len(aliases)}"
                yield f"    participant {aliases[address]} as {mermaid_text(row[side], 40) or address}"
        arrow = {"reply": "-->>", "failure": "--x", "paused": "--x"}.get(row["kind"], "->>")
        text = f"{mermaid_text(row['type'], 20)} - {mermaid_text(row['content'])}"
        yield f"    {aliases[row['from_address']]}{arrow}{aliases[row['to_address']]}: {text}"
