"""Sending, and the one reply rule.

A request is closed by a send to its asker that answers it, or else by the agent's final text, once the
requests that the agent opened while serving it are closed.
"""

from collections.abc import Iterator
from typing import Any

from conjure.kernel import commands as cmd
from conjure.kernel import events as ev
from conjure.kernel.draft import Draft
from conjure.kernel.ids import USER, is_collector, owner_of
from conjure.kernel.records import span
from conjure.kernel.rules import agents, answers, authority, pauses, waits
from conjure.kernel.rules.transaction import Transaction, refuse, rule
from conjure.kernel.state import Agent, Envelope
from conjure.kernel.values import admit, clip

PAGE = 64  # the most messages that a model is shown at once


def unread(d: Draft, mailbox: str) -> Iterator[Envelope]:
    box = d.mailboxes[mailbox]
    inbox, taken = box.inbox, box.taken or ()
    for index in range(box.cursor, len(inbox)):
        if inbox[index] not in taken:
            yield d.messages[inbox[index]]


def next_mail(d: Draft, mailbox: str, most: int | None) -> list[Envelope]:
    """The unread mail, stopping before a second request."""
    taken: list[Envelope] = []
    asked = False
    for message in unread(d, mailbox):
        if len(taken) == most or (asked and message.msg_id in d.requests):
            break
        asked = asked or message.msg_id in d.requests
        taken.append(message)
    return taken


def requests_to(d: Draft, address: str) -> list[str]:
    return [*d.agents[address].serving, *(m.msg_id for m in unread(d, address) if m.msg_id in d.requests)]


def post(tx: Transaction, sender: str, to: str, kind: ev.MailKind, body: Any, **more: Any) -> str:
    d = tx.d
    key = f"{sender}:{d.mailboxes[sender].sent + 1}"
    if (earlier := more.get("in_reply_to")) and not more.get("thread_id"):
        more["thread_id"] = d.messages[earlier].thread_id
    tx.emit(ev.Sent(key, sender, to, kind, body, **more))
    if d.mailboxes[to].waits:
        tx.later(waits.wake, to)
    return key


@rule(cmd.Send)
def send(tx: Transaction, c: cmd.Send) -> ev.Outcome:
    d = tx.d
    agent = authority.actor(d, c.by)
    to = authority.resolve(d, c.by, c.to)
    more: dict[str, Any] = {"thread_id": c.thread_id, "tag": c.tag, "reasoning": c.reasoning}
    earlier = d.messages.get(c.in_reply_to) if c.in_reply_to else None
    if c.in_reply_to and not (earlier and earlier.to == c.by and earlier.from_ == to):
        refuse(
            "bad_reply", f"{c.by} has no message {clip(c.in_reply_to, 80)} from {clip(c.to, 80)} to reply to."
        )
    if c.ask or agent is None:
        return {"ok": True, "msg_id": ask(tx, c.by, c.to, c.body, in_reply_to=c.in_reply_to, **more)}
    admit(c.body, d.settings.limits)
    held = authority.holds(d, c.by, to)
    if request := _answered_by(d, agent, c, to, held):
        body, code, problem = answers.judge_final(agent, c.body)
        if code:
            refuse(code, f"{agent.id}'s reply {problem}")
        return {"ok": True, "msg_id": reply(tx, request, body, **more)}
    if not held and f"{c.by} {to}" not in d.rights:
        refuse("no_capability", authority.unreachable(d, c.by, c.to))
    _check_listening(d, to)
    return {
        "ok": True,
        "msg_id": post(tx, c.by, to, "note", c.body, in_reply_to=c.in_reply_to, on_right=not held, **more),
    }


def _answered_by(d: Draft, agent: Agent, c: cmd.Send, to: str, held: bool) -> str | None:
    if c.in_reply_to:
        return c.in_reply_to if c.in_reply_to in d.requests else None
    if c.aside or c.by != agent.id or (held and c.to != "caller" and not is_collector(to)):
        return None
    candidates = (authority.current_request(d, agent), *agent.serving)
    return next((key for key in candidates if key and d.requests[key].asker == to), None)


def _check_listening(d: Draft, to: str) -> None:
    if not authority.is_live(d, to):
        refuse("ended", f"{to} has ended and takes no more mail.")
    if (agent := d.agents.get(to)) and agent.profile.engine == "program":
        refuse("no_mail", f"{to} is a program and reads no mail. Write to one of the agents under it.")


def ask(tx: Transaction, by: str, name: str, body: Any, *, apart: bool = False, **more: Any) -> str:
    """Opens a request, which takes a held address."""
    d = tx.d
    agent, to = authority.actor(d, by), authority.resolve(d, by, name)
    if not authority.holds(d, by, to):
        refuse("no_capability", authority.unreachable(d, by, name))
    _check_listening(d, to)
    admit(body, d.settings.limits)
    if to not in d.agents:
        if agent is None:
            refuse("no_mail", f"{to} is not an agent.")
        refuse(
            "no_mail",
            f"{to} cannot be awaited. Send a plain note, or ask in your answer.",
        )
    cause = authority.current_request(d, agent) if agent and not apart else None
    key = post(tx, by, to, "request", body, cause=cause, **more)
    if cause:
        _detach_loops(tx, key)
    if d.pauses:
        if by == USER:
            pauses.lift_limits(tx)
        if to in d.pauses:
            pauses.tell(tx, d.pauses[to], [key])
    return key


def _detach_loops(tx: Transaction, newest: str) -> None:
    """If this request leads back to someone waiting further up its chain, they get their reply first."""
    d, target = tx.d, tx.d.messages[newest].to
    link = newest
    while (cause := d.messages[link].cause) and cause in d.requests:
        if owner_of(d.requests[cause].asker) == target:
            detach(tx, link)
        link = cause


def detach(tx: Transaction, key: str) -> None:
    if (request := tx.d.requests.get(key)) and request.blocks:
        tx.emit(ev.RequestDetached(key))
        tx.later(answer_if_idle, request.asker)


def reply(tx: Transaction, key: str, body: Any, kind: ev.MailKind = "reply", **more: Any) -> str | None:
    request, sent = tx.d.requests[key], None
    if authority.is_live(tx.d, request.asker):
        sent = post(tx, request.agent, request.asker, kind, body, in_reply_to=key, **more)
    else:
        tx.emit(ev.RequestDropped(key))
    if tx.d.agents[request.agent].profile.oneshot:
        tx.later(agents.retire, request.agent)
    return sent


def fail(tx: Transaction, key: str, code: str, error: str, *, unless_asked_by: str | None = None) -> None:
    """Closes a request with its cause. An asker that brought this about is not woken to hear of it."""
    d, asker = tx.d, tx.d.requests[key].asker
    awaited = any(d.waits[wait].request == key for wait in d.mailboxes[asker].waits)
    if asker == unless_asked_by and not awaited:
        tx.emit(ev.RequestDropped(key))
        tx.later(answer_if_idle, asker)
    else:
        reply(tx, key, {"code": code, "error": error}, "failure")


def due(d: Draft, agent: Agent) -> list[str]:
    """The requests that this agent's final text would answer now."""
    return [key for key in agent.serving if not _is_held_up(d, agent.id, key)]


def _is_held_up(d: Draft, address: str, key: str) -> bool:
    box = d.mailboxes[address]
    if box.asked and any(d.requests[own].blocks and d.messages[own].cause == key for own in box.asked):
        return True
    return box.has_unread and any(
        m.kind in ("reply", "failure", "paused") and m.in_reply_to and d.messages[m.in_reply_to].cause == key
        for m in unread(d, address)
    )


def answer_if_idle(tx: Transaction, address: str) -> None:
    agent = tx.d.agents.get(address)
    if agent is None or agent.ended or agent.turn:
        return
    for key in due(tx.d, agent):
        body, code, problem = answers.judge_final(agent, agent.answer)
        if code:
            fail(tx, key, code, f"{address}'s answer {problem}")
        else:
            reply(tx, key, body)


@rule(cmd.Recv)
def recv(tx: Transaction, c: cmd.Recv) -> ev.Outcome:
    authority.actor(tx.d, c.by)
    return read(tx, c.by, next_mail(tx.d, c.by, PAGE))


def read(tx: Transaction, mailbox: str, messages: list[Envelope]) -> ev.Outcome:
    keys = [message.msg_id for message in messages]
    if keys:
        tx.emit(ev.MailRead(mailbox, tuple(keys)))
    return {"ok": True, "mail": keys}


@rule(cmd.ListInbox)
def list_inbox(tx: Transaction, c: cmd.ListInbox) -> ev.Outcome:
    authority.actor(tx.d, c.by)
    inbox = tx.d.mailboxes[c.by].inbox
    waiting = [message.msg_id for message in unread(tx.d, c.by)]
    return {"ok": True, "total": len(inbox), "unread": waiting[:PAGE], "mail": span(inbox, -PAGE)}
