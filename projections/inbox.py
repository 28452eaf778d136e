"""Inboxes, and the addresses that people type for them."""

from typing import Any

from conjure.kernel.ids import USER, owner_of, tree_order
from conjure.kernel.state import State
from conjure.projections.text import one_line, some
from conjure.support.errors import ConfigError


def inbox_rows(state: State, address: str, last: int | None = None) -> list[dict[str, Any]]:
    """Oldest first. `open` marks a request that has no reply yet. The user's mail is never marked read."""
    box = state.mailboxes[address]
    size = len(box.inbox)
    rows = []
    for position in range(0 if last is None else max(0, size - last), size):
        mail = state.messages[box.inbox[position]]
        rows.append(
            {
                "msg_id": mail.msg_id,
                "from": mail.from_,
                "from_name": name_of(state, mail.from_),
                "to": mail.to,
                "kind": mail.kind,
                "tag": mail.tag,
                "thread_id": mail.thread_id,
                "in_reply_to": mail.in_reply_to,
                "body": mail.body,
                "reasoning": mail.reasoning,
                "ts": mail.ts,
                "read": position < box.cursor or mail.msg_id in box.taken,
                "open": mail.msg_id in state.requests,
            }
        )
    return rows


def name_of(state: State, address: str) -> str:
    """An agent's label if it has one. A collector goes by its owner's."""
    agent = state.agents.get(owner_of(address))
    return (agent.profile.label if agent else None) or address


def find_address(state: State, typed: str) -> str:
    """The mailbox that an id, a label or `user` means."""
    if typed in state.mailboxes:
        return typed
    return find_labelled({a: state.agents[a].profile.label for a in state.agents}, typed)


def find_labelled(labels: dict[str, str | None], typed: str) -> str:
    """The same, given only each agent's label."""
    if typed in labels or typed == USER:
        return typed
    order = sorted(labels, key=tree_order)
    matches = [a for a in order if labels[a] == typed]
    matches = matches or [a for a in order if (labels[a] or "").casefold() == typed.casefold() != ""]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ConfigError(f"Several agents are labelled {typed!r}: {some(matches, 8)}. Give an id.")
    if typed == "user":
        return USER
    known = [f"{a} ({one_line(labels[a], 30)})" if labels[a] else a for a in order]
    raise ConfigError(f"There is no agent {typed!r} in this session. It has {some([USER, *known], 8)}.")
