"""From a tool call to what it asks of the kernel."""

from collections.abc import Callable
from typing import Any

from conjure.effects.arguments import arguments
from conjure.effects.outcomes import outcome_text
from conjure.effects.programs.org.tools import ORG_PLANS
from conjure.effects.specs import spec_from_json
from conjure.effects.tools.schemas import COMBINATORS
from conjure.effects.turns.build_request import output_limit
from conjure.effects.turns.router import earlier_result
from conjure.kernel import commands as cmd
from conjure.kernel.draft import Draft
from conjure.kernel.errors import RefusedError
from conjure.kernel.events import Outcome
from conjure.kernel.ids import USER, owner_of
from conjure.kernel.models import NANO
from conjure.kernel.records import replace
from conjure.kernel.rules import authority
from conjure.kernel.rules.agents import reads_as_address
from conjure.kernel.rules.transaction import failed
from conjure.kernel.state import ToolCall
from conjure.kernel.values import as_text, clip

Args = dict[str, Any]
Plan = Callable[[Draft, str, Args], cmd.Command | Outcome | None]  # None leaves it to the host


def _call(d: Draft, by: str, args: Args) -> cmd.Command:
    spec = spec_from_json(args["spec"]) if "spec" in args else None
    to = args.get("to")
    if spec and to and not (reads_as_address(to) or authority.holds(d, by, authority.resolve(d, by, to))):
        spec, to = replace(spec, label=spec.label or to), None  # it is naming the helper that it starts
    return cmd.Call(by, args["body"], to, spec, args.get("timeout_s"))


def _combinator(name: str) -> Plan:
    def plan(d: Draft, by: str, args: Args) -> cmd.Command:
        own = {key: value for key, value in args.items() if key != "timeout_s"}
        return cmd.StartProgram(by, name, own, timeout_s=args.get("timeout_s"))

    return plan


def _tool_catalog(d: Draft, by: str, args: Args) -> Outcome:
    agent = d.agents[owner_of(by)]
    toolkits = [
        {
            "toolkit": selector,
            "can_use": authority.covers(d, authority.selectors(agent, authority.USE), selector),
            "tools": {
                tool.name: clip(tool.description, 100) for tool in authority.selected_tools(d, selector)
            },
            "problem": listing.error if (listing := d.toolkits.get(authority.toolkit_of(selector))) else None,
        }
        for selector in authority.givable_toolkits(d, agent.id)
    ]
    own = {name: authority.permission(agent.authority, name) for name in agent.authority.tools}
    missing = [name for name in d.settings.toolkits if not authority.can_give_toolkit(d, agent.id, name)]
    return {
        "ok": True,
        "tools": own,
        "grant_only": list(agent.authority.grants),
        "toolkits": toolkits,
        "on_request": missing,
    }


def _model_catalog(d: Draft, by: str, args: Args) -> Outcome:
    held = d.agents[owner_of(by)].authority
    rows = [
        {
            "id": m.id,
            "engine": m.engine,
            "price": {"input": m.rates[0].input / NANO, "output": m.rates[0].output / NANO}
            if m.rates
            else "unpriced",
            "context_window": m.context_window,
            "note": m.note,
        }
        for m in d.settings.models
        if authority.may_run(held, d, m.id)
    ]
    return {"ok": True, "models": rows}


def _read_output(d: Draft, by: str, args: Args) -> Outcome:
    call, message = d.tools.get(args["handle"]), d.messages.get(args["handle"])
    if call and call.by == by and call.outcome:
        text = outcome_text(d, call.outcome)
    elif message and message.to == by:
        text = as_text(message.body)
    elif args["handle"] == USER and by in d.conversations:
        kept = (d.messages[key] for key in d.conversations[by].kept)
        text = "\n\n".join(as_text(one.body) for one in kept if one.from_ == USER)
    else:
        return failed("bad_args", f"{by} has no output with the handle {clip(args['handle'], 80)}.")
    agent, start = d.agents[owner_of(by)], args.get("offset", 0)
    end = start + max(output_limit(d, agent) - 100, 100)
    more = f"\n[Go on at offset={end}, of {len(text)}.]" if end < len(text) else ""
    return {"ok": True, "text": text[start:end] + more}


PLANS: dict[str, Plan] = {
    "Spawn": lambda d, by, a: cmd.Spawn(by, spec_from_json(a)),
    "Send": lambda d, by, a: cmd.Send(by, **a),
    "Recv": lambda d, by, a: cmd.Recv(by),
    "WaitFor": lambda d, by, a: cmd.WaitFor(by, **a),
    "Call": _call,
    "Introduce": lambda d, by, a: cmd.Introduce(by, **a),
    "Revoke": lambda d, by, a: cmd.Revoke(by, **a),
    "Terminate": lambda d, by, a: cmd.Terminate(by, **a),
    "Peek": lambda d, by, a: cmd.Peek(by, **a),
    "ListInbox": lambda d, by, a: cmd.ListInbox(by),
    "TopUp": lambda d, by, a: cmd.SetBudget(by, **a, add=True),
    "GrantToolkits": lambda d, by, a: cmd.GrantToolkits(by, a["child"], tuple(a["toolkits"])),
    "RequestToolkits": lambda d, by, a: cmd.RequestToolkits(by, tuple(a["toolkits"]), a["reason"]),
    "RunWorkflow": lambda d, by, a: cmd.StartProgram(by, "RunWorkflow", a, "script"),
    "ToolCatalog": _tool_catalog,
    "ModelCatalog": _model_catalog,
    authority.PAGER: _read_output,
    **ORG_PLANS,
    **{tool.name: _combinator(tool.name) for tool in COMBINATORS},
}


def plan_tool(d: Draft, call: ToolCall) -> cmd.UseTool:
    """A tool with no plan is one that touches the outside world."""
    try:
        args = arguments(d, call)
        if earlier := earlier_result(d, call):
            return cmd.UseTool(call.id, None, earlier)
        if call.foreign or call.name not in PLANS:
            return cmd.UseTool(call.id)
        planned = PLANS[call.name](d, call.by, args)
    except RefusedError as refusal:
        planned = failed(refusal.code, str(refusal))
    return (
        cmd.UseTool(call.id, planned)
        if isinstance(planned, cmd.Command)
        else cmd.UseTool(call.id, None, planned)
    )
