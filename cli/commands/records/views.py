"""`sessions`, `tree` and `inbox`."""

import sys
from collections import deque
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from conjure.cli.common.options import JsonFlag, SessionArg, StoreOption
from conjure.cli.common.output import console, is_terminal, note, say, say_json, say_table
from conjure.cli.common.reading import Log, UntilOption, say_lines
from conjure.cli.common.sessions import no_sessions, resolve_session, store_dir
from conjure.cli.terminal.tree_view import render_tree
from conjure.interpreters.store.locations import extents, in_database
from conjure.interpreters.store.protocol import Extent
from conjure.interpreters.store.reader import JournalReader
from conjure.kernel.ids import ROOT, USER, owner_of
from conjure.projections.delivery import Deliveries
from conjure.projections.inbox import find_address, inbox_rows
from conjure.projections.summary import first_task, summary, total_cost_text
from conjure.projections.text import body_text, count, iso_time, one_line, plain
from conjure.projections.tree import outline, tree_rows
from conjure.support.errors import JournalError

SESSIONS_SHOWN = 20
TREE_LINES = 60
AllFlag = Annotated[bool, typer.Option("--all", "-a", help="Leave none out.")]


def sessions(everything: AllFlag = False, store: StoreOption = None, as_json: JsonFlag = False) -> None:
    """The last one written comes first. --json lists all."""
    folders = list(extents(root := store_dir(store)).items())
    rows = [_session_row(*pair) for pair in (folders if everything or as_json else folders[:SESSIONS_SHOWN])]
    if as_json:
        say_json(rows)
    elif not rows:
        note(no_sessions(root))
    else:
        say_table(
            ("SESSION", "STATUS", "UPDATED", "AGENTS", "COST", "TASK"),
            (
                (
                    row["session"],
                    row["status"],
                    f"{datetime.fromisoformat(row['updated']).astimezone():%Y-%m-%d %H:%M}",
                    row.get("agents", ""),
                    row.get("cost", ""),
                    one_line(row["reason"] if row["status"] == "damaged" else row["task"] or "", 60),
                )
                for row in rows
            ),
        )
        if len(rows) < len(folders):
            note(f"{len(folders) - len(rows):,} older ones are left out. --all shows them.")


def _session_row(folder: Path, extent: Extent) -> dict[str, Any]:
    updated = datetime.fromtimestamp(extent.written / 1e6, UTC).isoformat(timespec="seconds")
    log, path = Log(folder), None if in_database(folder) else str(folder)
    row = {"session": folder.name, "path": path, "updated": updated, "live": log.live}
    try:
        state, task = log.outline().view, first_task(JournalReader(folder).events())
    except JournalError as error:
        return row | {"status": "damaged", "reason": str(error).removeprefix(f"{log.reader.store.name}, ")}
    row |= summary(state, folder.name, live=log.live)
    del row["result"]
    return row | {
        "cost": total_cost_text(state),
        "events": state.seq,
        "task": task,
    }


def tree(
    session: SessionArg,
    top: Annotated[str, typer.Argument(metavar="AGENT", help="Show only this agent's subtree.")] = ROOT,
    everything: AllFlag = False,
    until: UntilOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Each cost covers the agent's subtree. On a terminal, a large tree keeps its busiest agents."""
    log = Log(resolve_session(session, store), until)
    state = log.outline().view
    top = top if top == ROOT else find_address(state, top)
    top = ROOT if top == USER else owner_of(top)
    earlier = until is not None and log.reader.count > state.seq
    totals = summary(state, log.folder.name, live=log.live or earlier)
    if as_json:
        say_json(tree_rows(state, top))
        return
    say(
        f"{log.folder.name}: {totals['status']}, {count(totals['agents'], 'agent')}, {total_cost_text(state)}"
    )
    if totals["reason"]:
        say(one_line(totals["reason"], 400))
    if not is_terminal(sys.stdout):
        say_lines(line.rstrip() for line in render_tree(outline(state, top=top)).plain.splitlines())
        return
    console().print(
        render_tree(outline(state, None if everything else TREE_LINES, top)),
        no_wrap=True,
        overflow="ellipsis",
    )
    if totals["agents"] > TREE_LINES and top == ROOT and not everything:
        note("--all shows every agent.")


def inbox(
    session: SessionArg,
    address: Annotated[str, typer.Argument(metavar="ADDRESS", help="An id, a label or @user.")],
    last: Annotated[int | None, typer.Option(metavar="N", min=1, help="Only the newest N.")] = None,
    until: UntilOption = None,
    store: StoreOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Oldest first. Reading consumes nothing."""
    log, deliveries = Log(resolve_session(session, store), until), Deliveries()
    address = find_address(state := log.state(), address)
    rows = inbox_rows(state, address, last) if address in state.mailboxes else []
    if any(row["from"] == USER for row in rows):
        deque(map(deliveries.add, Log(log.folder, state.seq - 1).events()), maxlen=0)
    rows = [row | {"delivery": one.state if (one := deliveries.of(row["msg_id"])) else None} for row in rows]
    if as_json:
        say_json(rows)
        return
    if not rows:
        note(f"{address} has no mail.")
    for before, row in zip([None, *rows], rows, strict=False):
        label = "" if row["from_name"] == row["from"] else f" ({row['from_name']})"
        marks = [f"in reply to {row['in_reply_to']}"] if row["in_reply_to"] else []
        is_unread = not row["read"] and address in state.agents
        marks += [row["delivery"]] if row["delivery"] else ["unread"] if is_unread else []
        marks += ["not answered"] if row["open"] or row["msg_id"] in state.questions else []
        heading = ", ".join(
            [f"{row['tag'] or row['kind']} {row['msg_id']} from {row['from']}{label}", *marks]
        )
        say(f"{iso_time(row['ts'])[11:19]}  {one_line(heading, 400)}", "bold")
        is_shared = before and all(row[key] == before[key] for key in ("kind", "from", "ts", "body"))
        text = "(the same answer)" if is_shared and row["kind"] == "reply" else plain(body_text(row["body"]))
        say_lines(f"    {line}".rstrip() for line in text.split("\n"))
