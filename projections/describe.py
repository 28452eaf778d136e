"""One safe line for each event. It needs no state, so a log of any length streams."""

import re
from typing import Any

from conjure.kernel import events as ev
from conjure.kernel.ids import USER, owner_of, parent_of
from conjure.kernel.models import dollars
from conjure.projections.costs import calls_in, cost_text
from conjure.projections.text import count, one_line, some

# What a person watching a run wants to see; the rest is book-keeping.
NOTABLE = frozenset(
    {
        *("resumed", "refused", "noted", "spawned", "amended", "granted", "revoked", "terminated", "sent"),
        *("call_finished", "call_failed", "routed", "compacted", "budget_set", "paused", "unpaused"),
        *("approval_requested", "approval_answered", "program_started", "program_ended", "withheld"),
    }
)

_AGENT_IN_ID = re.compile(r"@user|[^@#:~]*")
_SUBJECTS = ("agent", "by", "from_", "holder", "mailbox", "owner", "call", "program", "wait", "request")
_VERBS = {
    "note": "told",
    "request": "asked",
    "question": "asked",
    "reply": "replied to",
    "failure": "reported a failure to",
    "paused": "reported a pause to",
}
_FLAWS = {
    "max_tokens": "was cut off at max_tokens",
    "budget": "was cut short by its budget",
    "malformed": "could not be used",
    "empty": "was empty",
    "refusal": "was a refusal",
}
VERDICTS = {
    "once": "allowed once",
    "session": "allowed for the session",
    "agent": "allowed for the session, with any arguments",
    "everyone": "allowed for the session, for every agent and with any arguments",
    "deny": "denied",
}


def agent_in(identifier: str) -> str:
    """The agent that a call, message, wait or collector belongs to."""
    found = _AGENT_IN_ID.match(identifier)
    return found[0] if found else identifier


def agents_of(event: ev.Event) -> tuple[str, ...]:
    """Whom an event concerns, its actor first. Empty for the session's own events."""
    match event:
        case ev.Sent():
            return owner_of(event.from_), owner_of(event.to)
        case ev.Spawned():
            return event.agent, parent_of(event.agent)
        case ev.Granted() | ev.Revoked():
            return event.holder, owner_of(event.granter)
        case ev.Terminated():
            return *event.agents, owner_of(event.by)
        case ev.Suspended():
            return event.agents
        case ev.Dequeued():
            return (event.ceiling,)
    for name in _SUBJECTS:
        if subject := getattr(event, name, None):
            return (agent_in(subject),)
    return ()


def event_row(event: ev.Event, width: int = 100) -> dict[str, Any]:
    agent = next(iter(agents_of(event)), None)
    return {
        "seq": event.seq,
        "ts": event.ts,
        "type": event.wire,
        "agent": agent,
        "text": describe(event, width),
    }


def describe(event: ev.Event, width: int = 100) -> str:
    """`width` bounds each quoted body, so the line as a whole may be somewhat longer."""
    text = _session(event, width) or _mail(event, width) or _turn(event, width) or _tool(event, width)
    return one_line(text or event.wire, width + 200)


def _session(e: ev.Event, width: int) -> str | None:
    match e:
        case ev.SessionStarted():
            return f"The session began (format {e.format}, rules {e.rules})"
        case ev.Configured():
            return (
                f"Settings: {count(len(e.settings.models), 'model')}, {count(len(e.settings.tools), 'tool')}"
            )
        case ev.Resumed():
            return f"The session resumed after {e.downtime / 1e6:,.1f} s"
        case ev.Pruned():
            return "What was finished left the live state"
        case ev.Refused():
            return f"{e.by} was refused {e.action} ({e.code}): {one_line(e.message, width)}"
        case ev.Noted():
            return f"{e.by} noted {e.kind}" + ("" if e.data is None else f": {one_line(e.data, width)}")
        case ev.Spawned():
            label = f" ({e.label})" if e.label else ""
            role = one_line(e.role_prompt, width)
            return f"{parent_of(e.agent)} spawned {e.agent}{label} on {e.model or e.engine}: {role}"
        case ev.Amended():
            changes = [e.model and f"the model {e.model}", e.role_prompt and "a new prompt"]
            others = {
                "new model settings": e.settings,
                "a new schema": e.output_schema,
                "new routing": e.routing,
            }
            changes += [name for name, value in others.items() if value is not None]
            return f"{e.agent} was given {' and '.join(filter(None, changes))}"
        case ev.Reauthorized():
            levels = [f"{name}: {level}" for name, level in e.authority.permissions.items()]
            held = count(len(e.authority.tools), "built-in tool")
            return f"{e.agent} now has {', '.join([held, *levels])}"
        case ev.Granted():
            return f"{e.granter} granted {e.capability} to {e.holder}"
        case ev.Revoked():
            return f"{e.holder} lost {e.capability}, which {e.granter} had granted"
        case ev.Suspended():
            return f"{'Suspended' if e.on else 'Woke'} {some(e.agents)}"
        case ev.Terminated():
            return f"{e.by} ended {some(e.agents)}"
        case ev.BudgetSet():
            return (
                f"{e.by} set the budget of {e.agent} to {'none' if e.budget is None else dollars(e.budget)}"
            )
        case ev.Queued():
            return f"{e.agent} waits for other calls' holds under {e.ceiling}"
        case ev.Dequeued():
            return f"{count(e.count, 'agent')} under {e.ceiling} may try again"
        case ev.PauseBegan():
            return f"{e.agent} paused ({e.reason}): {one_line(e.message, 2 * width)}"
        case ev.PauseEnded():
            return f"{e.agent} may go on"
    return None


def _mail(e: ev.Event, width: int) -> str | None:
    match e:
        case ev.Sent():
            tag = f" ({e.tag})" if e.tag else ""
            return f"{e.from_} {_VERBS[e.kind]} {e.to}{tag}: {one_line(e.body, width)}"
        case ev.MailRead():
            return f"{e.mailbox} read {some(e.mail)}"
        case ev.RequestDetached():
            return f"The asker of {e.request} no longer waits for it"
        case ev.RequestDropped():
            return f"The request {e.request} closed without a reply"
        case ev.WaitOpened():
            if e.request:
                return f"{e.mailbox} waits for the reply to {e.request}"
            sender = f" from {e.from_}" if e.from_ else ""
            return (
                f"{e.mailbox} waits for {count(e.count, 'message')}{sender}"
                if e.count
                else f"{e.mailbox} sleeps"
            )
        case ev.WaitEnded():
            return f"The wait {e.wait} ended: {_outcome(e.outcome, width)}"
        case ev.TimerSet():
            if e.deadline is None:
                return f"The deadline of {e.timer} stands still, with {e.left / 1e6:,.1f} s left"
            return f"{e.timer} has {(e.deadline - e.ts) / 1e6:,.1f} s"
    return None


def _turn(e: ev.Event, width: int) -> str | None:
    match e:
        case ev.TurnStarted():
            return f"{e.agent} began a turn with {count(len(e.mail), 'message')}"
        case ev.TurnEnded():
            if e.error:
                return f"{e.agent} failed ({e.code}): {one_line(e.error, width)}"
            return f"{e.agent} ended its turn" + (
                "" if e.answer is None else f": {one_line(e.answer, width)}"
            )
        case ev.CallStarted() if e.metering:
            return f"{e.agent} handed its turn to {e.model}"
        case ev.CallStarted():
            purpose = "" if e.purpose == "step" else f" ({e.purpose})"
            attempt = f", attempt {e.attempt}" if e.attempt > 1 else ""
            hold = f", holding {dollars(e.hold)}" if e.hold else ""
            return f"{e.agent} called {e.model}{purpose}{attempt}{hold}"
        case ev.PromptCounted():
            return f"{e.agent}'s next prompt has at most {count(e.tokens, 'token')}"
        case ev.CallProgressed():
            return f"{e.call} is charged for {count(e.usage.output, 'output token')} if it is cut off"
        case ev.CallFinished():
            cost = cost_text(e.charge, e.estimated, e.unpriced)
            if e.discarded or e.flaw:
                detail = f": {one_line(e.reply.detail, width)}" if e.reply.detail else ""
                return f"{e.agent}'s reply {_FLAWS[e.flaw or 'budget']}{detail} ({cost})"
            if e.nesting == "inner":
                tokens = f" of {count(e.reply.usage.output, 'token')}" if e.reply.usage else ""
                return f"{e.agent}'s engine got a reply{tokens} ({cost})"
            if not calls_in(e):
                return (
                    f"{e.agent} said: {one_line(e.reply.text, width)}"
                    if e.reply.text
                    else f"{e.agent}'s engine stopped"
                )
            uses = "; ".join(f"{use.name} {one_line(use.args, width)}" for use in e.reply.tool_uses[:5])
            return f"{e.agent} {'uses' if uses else 'said:'} {one_line(uses or e.reply.text, width)} ({cost})"
        case ev.CallFailed():
            cost = f" ({cost_text(e.charge, e.estimated, e.unpriced)})" if e.charge or e.unpriced else ""
            return f"{e.agent} got no reply ({e.fault.kind}): {one_line(e.fault.message, width)}{cost}"
        case ev.Corrected():
            return f"{e.agent} was corrected: {one_line(e.text, width)}"
        case ev.Routed():
            return f"{e.agent} was routed to {e.model}: {one_line(e.reason, width)}"
        case ev.Compacted():
            return f"{e.agent} replaced its first {count(e.upto, 'item')} with a summary"
        case ev.Withheld() if e.keys:
            return f"{e.agent} goes on without what its provider refused: {some(e.keys)}"
        case ev.Withheld():
            return f"{e.agent} was refused without that too, so it is sent again"
        case ev.MemoSaved():
            return f"{e.agent} saved its engine's place"
    return None


def _tool(e: ev.Event, width: int) -> str | None:
    match e:
        case ev.ToolRequested():
            return f"{e.by} uses {e.name} {one_line(e.args, width)}"
        case ev.ToolQueued():
            return f"The tool call {e.call} waits for {e.behind}"
        case ev.ToolStarted():
            return f"The tool call {e.call} began" + (f", attempt {e.attempt}" if e.attempt > 1 else "")
        case ev.MailJoined():
            return f"{e.agent} read {', '.join(e.mail)} in the middle of its turn"
        case ev.Interrupted():
            return f"The user interrupted {e.agent}" + (f", at: {one_line(e.text, width)}" if e.text else "")
        case ev.TreePaused():
            return "The user paused the tree" if e.on else "The user let the tree go on"
        case ev.ToolAsked():
            return f"The tool call {e.call} waits for an answer to {e.question}"
        case ev.ToolParked():
            return f"The tool call {e.call} was stopped, and runs again once the user has acted"
        case ev.ToolFinished():
            return f"The tool call {e.call} ended: {_outcome(e.outcome, width)}"
        case ev.ApprovalRequested():
            return f"The tool call {e.call} needs approval"
        case ev.ApprovalAnswered():
            reason = f": {one_line(e.reason, width)}" if e.reason else ""
            return f"The tool call {e.call} was {VERDICTS[e.verdict]}{reason}"
        case ev.ApprovalLapsed():
            return f"The approval of {e.call} no longer holds"
        case ev.ToolkitListed():
            if e.error:
                return f"The toolkit {e.toolkit} failed: {one_line(e.error, width)}"
            return f"The toolkit {e.toolkit} serves {count(len(e.tools), 'tool')}"
        case ev.FolderListed(agent=str()):
            return f"{e.agent} was given {one_line(', '.join(e.instructions), width)}"
        case ev.FolderListed():
            given = f". Its agents are given {', '.join(e.instructions)}" if e.instructions else ""
            return f"The folder {e.name} holds {one_line((', '.join(e.entries) or 'nothing') + given, width)}"
        case ev.FilesRecorded():
            return _files(e, width)
        case ev.Connected():
            return f"{agent_in(e.call)} connected to {one_line(e.host, width)}:{e.port}"
        case ev.ProgramStarted():
            return f"{owner_of(e.program)} started {e.name} as {e.program}"
        case ev.Stepped():
            return f"{e.program} took a step: {_outcome(e.outcome, width)}"
        case ev.ProgramAsked():
            return f"{e.program} waits for an answer"
        case ev.ProgramEdited():
            return f"{e.program} was given another script"
        case ev.ExecutionBegan():
            return f"{e.program} runs from its first line"
        case ev.ExecutionStepped():
            got = "went on" if e.step.answer is None else f"got the answer to request {e.step.answer}"
            asked = ", ".join(request.op for request in e.step.requests)
            return f"{e.program} {got}" + (f", and asked: {one_line(asked, width)}" if asked else "")
        case ev.ExecutionStopped():
            return f"{e.program} was stopped"
        case ev.RequestServed():
            return f"Request {e.request} of {e.program} went to {e.agent or e.ticket or 'a step'}"
        case ev.StepFinished():
            return f"A step of {e.program} finished: {_outcome(e.outcome, width)}"
        case ev.CeilingNamed():
            return f"{e.agent} holds the budget of a part of {e.program}"
        case ev.ProgramExpired():
            return f"{e.program} ran out of time"
        case ev.ProgramEnded():
            return (
                f"{e.program} failed ({e.code}): {one_line(e.error, width)}"
                if e.code
                else f"{e.program} finished"
            )
    return None


def _files(e: ev.FilesRecorded, width: int) -> str:
    where = "the workspace" if e.copy == USER else f"the copy of {e.copy}"
    paths = one_line(", ".join(e.paths), width)
    who = " or ".join(dict.fromkeys(map(agent_in, e.calls)))
    return {
        "found": f"The user changed {paths} in {where}" if paths else f"The files of {where} were recorded",
        "changed": f"{who} changed {paths or 'what is left out'} in {where}",
        "copied": f"{e.copy} got its own copy of the files",
        "merged": f"{who} merged {paths or 'nothing'} from {e.source} into {where}",
        "undone": f"The user undid the changes to {paths}",
        "applied": f"The user applied the changes to {paths}",
    }[e.cause]


def _outcome(outcome: ev.Outcome, width: int) -> str:
    if not outcome.get("ok"):
        return f"{outcome.get('code')}, {one_line(outcome.get('error'), width)}"
    rest = {key: value for key, value in outcome.items() if key != "ok"}
    return f"ok, {one_line(rest.get('text', rest), width)}" if rest else "ok"
