"""The tools of a role. Each ends in ordinary mail, whose tag is its type in the trail.

Submit and Vote take effect when the role's turn ends, which they bring about. So the other calls of the
same reply finish first, the router can check the work, and no model is paid to say that it is done.
"""

import unicodedata
from collections.abc import Callable
from typing import Any

from conjure.effects.arguments import accepted_arguments
from conjure.effects.programs.org.chart import Chart, org_of
from conjure.effects.turns.attempts import calls_of, final_text, latest_attempt
from conjure.kernel import commands as cmd
from conjure.kernel.draft import Draft
from conjure.kernel.events import Outcome
from conjure.kernel.ids import ROOT, USER, is_collector, owner_of
from conjure.kernel.rules import authority, mail
from conjure.kernel.rules.transaction import refuse
from conjure.kernel.state import Agent, Envelope
from conjure.kernel.values import as_text, clip

Args = dict[str, Any]
HAND_INS = ("Submit", "Vote")
BALLOT = "proposal"  # the tag of a request for a vote
MAX_NOTE_CHARS = 1000


def _role(d: Draft, by: str) -> tuple[Agent, str, Chart]:
    agent = d.agents[owner_of(by)]
    if (org := org_of(d, agent)) is None:
        refuse("no_org", f"{by} holds no role in an org, so it cannot use this tool. Answer in plain text.")
    return agent, agent.profile.label or "", Chart.of(org)


def _folded(name: str) -> str:
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())


def _colleague(d: Draft, role: str, written: str, among: list[str], verb: str) -> str:
    addresses = {name: d.labels[f"{ROOT} {name}"] for name in among}
    for name, address in addresses.items():
        if written == address or _folded(written) == _folded(name):
            return address
    options = f"It can {verb}: {', '.join(among)}." if among else f"It has nobody to {verb}."
    refuse("no_capability", f"{role} cannot {verb} {clip(written, 80)}. {options}")


def _delegate(d: Draft, by: str, args: Args) -> cmd.Command:
    _, role, chart = _role(d, by)
    to = _colleague(d, role, args["to"], chart.reports(role), "delegate to")
    return cmd.Send(by, to, args["task"], ask=True, tag="delegation", reasoning=args["why"])


def _handoff(d: Draft, by: str, args: Args) -> cmd.Command:
    _, role, chart = _role(d, by)
    to = _colleague(d, role, args["to"], chart.peers(role), "hand off to")
    return cmd.Send(by, to, args["content"], ask=True, tag="handoff", reasoning=args["why"])


def _escalate(d: Draft, by: str, args: Args) -> cmd.Command:
    """It waits, so that the role goes on with the answer while its own task is still open.

    As part of the chain of delegations it would count as a loop, and the managers between would have to
    answer before they had its result.
    """
    _, role, chart = _role(d, by)
    to = _colleague(d, role, args.get("to") or chart.managers[role] or "", chart.above(role), "escalate to")
    return cmd.Call(by, args["content"], to, apart=True, tag="escalation", reasoning=args["why"])


def _task(d: Draft, agent: Agent) -> Envelope | None:
    """The request that a submission would answer. A word from the user does not replace the task."""
    keys = (authority.current_request(d, agent), *reversed(agent.serving))
    asked = [d.messages[key] for key in keys if key]
    return next((m for m in asked if m.from_ != USER), asked[0] if asked else None)


def _ballot(d: Draft, agent: Agent) -> Envelope | None:
    return next((m for key in agent.serving if (m := d.messages[key]).tag == BALLOT), None)


def _check_name(name: str) -> None:
    parts = name.split("/")
    if not name.isprintable() or len(name.encode()) > 200 or any(not p or p[0] == "." for p in parts):
        refuse("bad_args", f"{clip(name, 80)!r} cannot name an artifact. Use a file name such as plan.md.")


def _submit(d: Draft, by: str, args: Args) -> Outcome | None:
    """None has the host write the file. What goes to the coordinator is written once it is accepted."""
    if name := args.get("name"):
        _check_name(name)
    if by.startswith(f"{ROOT}#"):
        return None
    agent, role, _ = _role(d, by)
    if (task := _task(d, agent)) is None:
        refuse("bad_call", f"Nobody is waiting for work from {role}. End your turn.")
    if task.tag == BALLOT:
        refuse("bad_call", f"{role} was asked to vote. Call Vote, with any changes in its reason.")
    if args["content"] is None or not as_text(args["content"]).strip():
        refuse("bad_args", "content is empty. Submit the work itself.")
    return None if name and not is_collector(task.from_) else {"ok": True, "text": "Submitted."}


def _vote(d: Draft, by: str, args: Args) -> Outcome:
    agent, role, _ = _role(d, by)
    if _ballot(d, agent) is None:
        refuse("bad_call", f"No proposal is before {role}. Hand in your work with Submit.")
    return {"ok": True, "text": "Voted."}


def _remember(d: Draft, by: str, args: Args) -> None:
    _role(d, by)
    if not 0 < len(args["note"].strip()) <= MAX_NOTE_CHARS:
        refuse("bad_args", f"A note has 1 to {MAX_NOTE_CHARS:,} characters. Keep only what will matter.")


ORG_PLANS: dict[str, Callable[[Draft, str, Args], cmd.Command | Outcome | None]] = {
    "Delegate": _delegate,
    "Handoff": _handoff,
    "Escalate": _escalate,
    "Submit": _submit,
    "Vote": _vote,
    "Remember": _remember,
}


def hand_in(d: Draft, agent: Agent) -> cmd.EndTurn | None:
    """The end of a role's turn, if it has submitted, voted or finished a colleague's task in plain text."""
    turn = agent.turn
    if turn is None or "Submit" not in agent.authority.tools:
        return None
    steps = latest_attempt(d, agent)
    calls = [[call for call in calls_of(d, agent, said) if call.name in HAND_INS] for said in steps]
    good = [call for step in calls for call in step if call.outcome and call.outcome["ok"]]
    is_whole = bool(steps) and steps[-1].reply.stop != "length"  # else more parts may be coming
    if not (turn.final or (is_whole and calls[-1] and all(call in good for call in calls[-1]))):
        return None
    votes = [accepted_arguments(d, call) for call in good if call.name == "Vote"]
    if votes and (ballot := _ballot(d, agent)):
        return cmd.EndTurn(agent.id, turn.number, votes[-1], ballot.msg_id, "vote", votes[-1]["reason"])
    task = _task(d, agent)
    given = [accepted_arguments(d, call) for call in good if call.name == "Submit"]
    if task and given:
        by_name = {args.get("name") or None: as_text(args["content"]) for args in given}
        if None in by_name:
            unnamed = dict.fromkeys(as_text(args["content"]) for args in given if not args.get("name"))
            by_name[None] = "\n\n".join(unnamed)
        parts = [{"name": name, "content": text} if name else text for name, text in by_name.items()]
        why = given[-1].get("why") or steps[-1].reply.text.strip() or None
        body = parts if len(parts) > 1 else parts[0]
        return cmd.EndTurn(agent.id, turn.number, body, task.msg_id, "output", why)
    if turn.final and task and task.tag in ("delegation", "handoff") and task.msg_id in mail.due(d, agent):
        return cmd.EndTurn(agent.id, turn.number, final_text(d, agent), task.msg_id, "output")
    return None


def parts_of(body: Any) -> list[tuple[str | None, str]]:
    """The names and texts in a submission's body."""
    return [
        (part["name"], as_text(part["content"]))
        if isinstance(part, dict) and part.keys() == {"name", "content"}
        else (None, "" if part is None else as_text(part))
        for part in (body if isinstance(body, list) and body else [body])
    ]


def text_of(body: Any) -> str:
    parts = parts_of(body)
    return "\n\n".join(f"# {name}\n\n{text}" if name and len(parts) > 1 else text for name, text in parts)
