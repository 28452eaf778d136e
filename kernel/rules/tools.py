"""Every tool call is checked here, and gets exactly one result."""

from collections.abc import Iterable
from typing import get_args

from conjure.kernel import commands as cmd
from conjure.kernel import events as ev
from conjure.kernel.draft import Draft
from conjure.kernel.folding.tools import coverage
from conjure.kernel.ids import ROOT, USER, owner_of, parent_of
from conjure.kernel.models import Effect, FileVersion, ToolSchema
from conjure.kernel.rules import authority, mail, money, turns, waits
from conjure.kernel.rules.transaction import Transaction, failed, pending, refuse, rule, stale
from conjure.kernel.spelling import did_you_mean
from conjure.kernel.state import Agent, ToolCall
from conjure.kernel.values import clip

# What an agent or program may have done on its behalf. The rest is for the user and the host.
ACTIONS = (
    *(cmd.Spawn, cmd.Send, cmd.Call, cmd.Recv, cmd.WaitFor, cmd.Introduce, cmd.Revoke, cmd.GrantToolkits),
    *(cmd.RequestToolkits, cmd.Terminate, cmd.Interrupt, cmd.Wake, cmd.Peek, cmd.ListInbox, cmd.SetBudget),
    *(cmd.Note, cmd.RequestTool, cmd.StartProgram),
)
# The earlier calls of a reply that a call waits for, by their effects. Reads run together, as do sends.
_WAITS_FOR: dict[Effect | None, tuple[Effect, ...]] = {
    "changes": ("changes", "reads", "sends"),
    "reads": ("changes", "sends"),
    "sends": ("changes",),
}
UNCONFINED = (
    "Bash is not confined here, so this command can reach all your files and the network. "
    "On Linux, install bubblewrap. To accept the risk, set runtime.unconfined_shell."
)


def check_action(action: cmd.Command, by: str) -> None:
    if not isinstance(action, cmd.Command):
        refuse(
            "bad_call",
            f"A program must yield commands, not {type(action).__name__}. Is a `yield from` missing?",
        )
    if not isinstance(action, ACTIONS) or action.by != by:
        refuse("no_capability", f"{by} can act only in its own name, and cannot {action.wire}.")


def schema_of(d: Draft, name: str) -> ToolSchema | None:
    listing = d.toolkits.get(authority.toolkit_of(name)) if "__" in name else None
    return next(
        (tool for tool in (listing.tools if listing else d.settings.tools) if tool.name == name), None
    )


def clearance(d: Draft, agent: Agent, tool: str, call: ToolCall | None = None) -> str:
    """`allow`, `ask` or `deny` for this call, or without one for any call of the tool."""
    if not authority.can_use(d, agent, tool):
        return "deny"
    schema = schema_of(d, tool) if "__" in tool else None
    level = authority.permission(agent.authority, tool, schema.own_name if schema else None)
    if level != "deny" and tool == "Bash" and not d.settings.shell_confined:
        return "ask"  # for every command, whatever was approved before
    if level != "ask":
        return level
    asked = call or ToolCall("", agent.id, tool, {})
    scopes = (_scope(d, asked, verdict) for verdict in ("everyone", "agent", *(["session"] if call else [])))
    is_waived = d.settings.auto_approve or any(coverage(asked, *scope) in d.standing for scope in scopes)
    return "allow" if is_waived else "ask"


def _scope(d: Draft, call: ToolCall, verdict: str) -> tuple[str | None, str | None]:
    """The agent and the argument to which an answer is tied."""
    if verdict == "session":
        return owner_of(call.by), (schema := schema_of(d, call.name)) and schema.subject or ""
    return owner_of(call.by) if verdict == "agent" else None, None


def _denial(d: Draft, agent: Agent, tool: str) -> str:
    if authority.can_use(d, agent, tool):
        return f"{agent.id} is denied {tool}. Do without it, or say in your answer that you need it."
    return f"{agent.id} holds no tool called {clip(tool, 80)}.{did_you_mean(tool, agent.authority.tools)}"


@rule(cmd.Act)
def act(tx: Transaction, c: cmd.Act) -> ev.Outcome:
    agent = tx.d.agents.get(c.agent)
    if agent is None or agent.ended or c.turn not in (0, agent.turn and agent.turn.number):
        refuse("ended", f"That turn of {c.agent} is over, so it can do nothing more.")
    check_action(c.action, c.agent)
    if c.tool and clearance(tx.d, agent, c.tool) != "allow":
        refuse("denied", _denial(tx.d, agent, c.tool))
    tx.in_turn = c.turn > 0
    return tx.attempt(c.action, c.agent)


@rule(cmd.RequestTool)
def request_tool(tx: Transaction, c: cmd.RequestTool) -> ev.Outcome:
    if program := tx.d.programs.get(c.by):
        key = f"{c.by}.{program.requested}"
    else:
        _, turn = turns.turn_of(tx.d, c.by)
        key = f"{c.by}@{turn.number}.0.{turn.requested}"
    if tx.slot not in (None, c.by):
        refuse("bad_call", "One tool call cannot make another.")
    tx.emit(ev.ToolRequested(key, c.by, c.name, c.args, c.foreign))
    return pending(key)


@rule(cmd.UseTool)
def use_tool(tx: Transaction, c: cmd.UseTool) -> None:
    d = tx.d
    if (work := d.work.get(c.call)) is None or work.kind != "use":
        stale(f"The tool call {c.call}")
    call = d.tools[c.call]
    agent = d.agents[owner_of(call.by)]
    level = clearance(d, agent, call.name, call)
    if (call.name, call.status) == ("Bash", "new") and level != "deny" and not d.settings.shell_confined:
        tx.emit(ev.Noted(call.by, "warning", UNCONFINED))
    if level == "deny":
        deny(tx, call)
    elif c.outcome and not c.outcome["ok"]:  # nobody is asked to approve a call that cannot run
        deliver(tx, c.call, c.outcome)
    elif level == "ask" and call.status != "approved":
        tx.emit(ev.ApprovalRequested(c.call))
    elif behind := _in_the_way(d, call):
        tx.emit(ev.ToolQueued(c.call, behind))
    elif c.action:
        check_action(c.action, call.by)
        tx.slot, tx.in_turn = c.call, True
        if "pending" not in (outcome := tx.attempt(c.action, call.by)):
            deliver(tx, c.call, outcome)
        elif agent.turn and agent.turn.call:
            money.recheck_queues(tx, agent.id)
    elif c.outcome:
        deliver(tx, c.call, c.outcome)
    else:
        tx.emit(ev.ToolStarted(c.call))


def deny(tx: Transaction, call: ToolCall) -> None:
    why = _denial(tx.d, tx.d.agents[owner_of(call.by)], call.name)
    tx.emit(ev.Refused(call.by, "use_tool", "denied", why))
    deliver(tx, call.id, failed("denied", why))


def _in_the_way(d: Draft, call: ToolCall) -> str | None:
    """The latest unfinished call of the same reply that must end before this one begins."""
    turn = agent.turn if (agent := d.agents.get(call.by)) else None
    if turn is None or turn.tools[0] == call.id or not (waits_for := _WAITS_FOR.get(_effect(d, call))):
        return None
    earlier = (d.tools[key] for key in reversed(turn.tools[: turn.tools.index(call.id)]))
    return next((c.id for c in earlier if _effect(d, c) in waits_for), None)


def _effect(d: Draft, call: ToolCall) -> Effect | None:
    """An outside engine keeps its own tools in order."""
    schema = None if call.foreign else schema_of(d, call.name)
    return schema.effect if schema else None


@rule(cmd.FinishTool)
def finish_tool(tx: Transaction, c: cmd.FinishTool) -> None:
    if (call := tx.d.tools.get(c.call)) is None or call.status != "running":
        stale(f"The tool call {c.call}")
    deliver(tx, c.call, failed("tool_error", c.text) if c.is_error else {"ok": True, "text": c.text}, c.file)


def deliver(tx: Transaction, slot: str | None, outcome: ev.Outcome, file: FileVersion | None = None) -> None:
    """Gives an outcome to the tool call or pure program that awaits it."""
    d = tx.d
    if slot and (call := d.tools.get(slot)):
        if call.status == "done":
            return
        tx.emit(ev.ToolFinished(slot, outcome, file))
        slot = call.by
    if slot and (program := d.programs.get(slot)) and program.profile.kind == "pure":
        tx.emit(ev.Stepped(slot, outcome))


def cancel(tx: Transaction, calls: Iterable[str], why: str) -> None:
    for key in calls:
        if tx.d.tools[key].status == "running":
            deliver(tx, key, failed("interrupted", f"Interrupted; it may have taken effect. {why}"))
        else:
            deliver(tx, key, failed("not_started", f"Not started. {why}"))


@rule(cmd.Answer)
def answer(tx: Transaction, c: cmd.Answer) -> None:
    d = tx.d
    if c.call not in d.approvals:
        waiting = ", ".join(d.approvals.ids()[:8]) or "none"
        refuse("no_approval", f"{clip(c.call, 80)} is not waiting for approval. Waiting now: {waiting}.")
    if c.verdict not in get_args(ev.Verdict):
        refuse("bad_call", f"The answer must be one of: {', '.join(get_args(ev.Verdict))}.")
    tx.emit(ev.ApprovalAnswered(c.call, c.verdict, c.reason, *_scope(d, d.tools[c.call], c.verdict)))
    if c.verdict == "deny":
        deliver(tx, c.call, failed("denied", f"The user denied this call. {c.reason}".strip()))
    elif c.verdict != "once":
        release_cleared(tx, "")


def release_cleared(tx: Transaction, reason: str) -> None:
    """Answers the waiting calls that would no longer have to ask. A request for toolkits always has to."""
    d = tx.d
    for key in d.approvals.ids():
        call = d.tools[key]
        level = clearance(d, d.agents[owner_of(call.by)], call.name, call)
        if call.name != "RequestToolkits" and level == "allow":
            tx.emit(ev.ApprovalAnswered(key, "once", reason))


@rule(cmd.RequestToolkits)
def request_toolkits(tx: Transaction, c: cmd.RequestToolkits) -> ev.Outcome | None:
    """The parent decides, and may pass the request up in turn. The root's goes to the user."""
    if c.by != ROOT:
        return _ask_parent(tx, c)
    for selector in c.toolkits:
        authority.check_toolkit(tx.d, USER, selector)
    if tx.slot is None or tx.slot not in tx.d.tools:
        refuse("bad_call", "Only a tool call can be put to the user.")
    if tx.d.tools[tx.slot].status != "approved":
        tx.emit(ev.ApprovalRequested(tx.slot))
        return pending(tx.slot)
    for selector in c.toolkits:
        authority.grant_toolkit(tx, USER, ROOT, selector)
    return None


def _ask_parent(tx: Transaction, c: cmd.RequestToolkits) -> ev.Outcome:
    d, parent = tx.d, parent_of(c.by)
    if any(d.programs[key].profile.in_turn for key in d.agents[parent].programs):
        busy = f"{parent} is waiting and cannot decide now"
        refuse("wait_cycle", f"{busy}. Say in your answer which toolkits you need.")
    how = "Grant them with GrantToolkits, ask upward with RequestToolkits, or decline. Then answer."
    body = {"toolkits_requested": list(c.toolkits), "reason": c.reason, "how": how}
    request = mail.ask(tx, c.by, parent, body)
    # A parent that is calling this agent gets the question from that call. Its own request stays open.
    for wait in [d.waits[key] for key in d.mailboxes[parent].waits]:
        if wait.request and wait.target == c.by:
            read = [] if request in d.agents[parent].serving else [d.messages[request]]
            error = f"{c.by} has a request to make first. Its reply will come as mail."
            outcome = failed("asked", error, address=c.by, mail=mail.read(tx, parent, read)["mail"])
            tx.emit(ev.WaitEnded(wait.wait, outcome))
            deliver(tx, wait.slot, outcome)
    return waits.await_reply(tx, request, None)


@rule(cmd.ListToolkit)
def list_toolkit(tx: Transaction, c: cmd.ListToolkit) -> None:
    was = tx.d.toolkits.get(c.toolkit)
    if was is None or (was.tools, was.version, was.error) != (c.tools, c.version, c.error):
        tx.emit(ev.ToolkitListed(c.toolkit, c.tools, c.version, c.error))


@rule(cmd.ListFolder)
def list_folder(tx: Transaction, c: cmd.ListFolder) -> None:
    was = tx.d.folders.get(c.workspace)
    if was is None or (was.name, was.entries, was.complete) != (c.name, c.entries, c.complete):
        tx.emit(ev.FolderListed(c.workspace, c.name, c.entries, c.complete))
