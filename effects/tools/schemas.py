"""What models are told of conjure's own tools. Every word is paid for on every call, so there are few.

No argument is called `reasoning`, `thinking` or `trace`: a vendor may refuse a request that asks for those.
"""

from conjure.effects.parameters import Schema, amount, count, flag, mapping, text, texts, tool, value
from conjure.effects.tools.files import FILE_TOOLS
from conjure.kernel.models import ToolSchema
from conjure.kernel.rules.authority import PAGER

_TIMEOUT = amount("Seconds, such as 3600")
_AT_ONCE = count("Most helpers at once")
_ROUNDS = count("Most rounds")
_DESCENDANT = text("Its id or label")
_TASK = value("The task, in full")
_WHY = text("One sentence for whoever reads the record")
_ITEMS: Schema = {"type": "array", "items": {}, "description": "One for each helper"}
_TOOLKITS = texts("Each toolkit, toolkit/bundle or toolkit__tool")

SPEC_FIELDS: dict[str, Schema] = {
    "role_prompt": text("Its instructions"),
    "initial_message": value("Its first task"),
    "label": text("A name to address it by"),
    "model": text("A model's id"),
    "llm": text("An endpoint's name"),
    "engine": text("api, claude_agent, codex or managed"),
    "sandbox_dir": text("A subfolder to confine it to"),
    "phase": text("A heading for cost reports"),
    "tools": texts("Those of your tools that it holds"),
    "toolkits": _TOOLKITS,
    "grants": texts("Tools that it may give but not use"),
    "capabilities": texts("Addresses that it may write to"),
    "models": texts("Patterns of models it may use"),
    "permissions": mapping("allow, ask or deny, by tool", additionalProperties={"type": "string"}),
    "budget": amount("USD for it and its helpers"),
    "output_schema": mapping("A JSON Schema for its answers"),
    "routing": mapping("Model ids under cheap, strong and escalation"),
    "oneshot": flag("End it after one reply"),
    "settings": mapping("Such as effort or temperature"),
}


def _spec(description: str, role: str | None = None) -> Schema:
    prompt = text(role) if role else {"type": "string"}
    return mapping(description, properties={"role_prompt": prompt}, required=["role_prompt"])


def _specs(description: str) -> Schema:
    one = _spec(description)
    return {"type": "array", "description": one.pop("description"), "items": one, "minItems": 1}


def _combinator(name: str, description: str, required: str, **properties: Schema) -> ToolSchema:
    return tool(
        name,
        description,
        required,
        idempotent=False,
        effect="sends",
        subject=None,
        **properties,
        timeout_s=_TIMEOUT,
    )


_PER_ITEM = _spec("Each helper", "Its instructions; {item} stands for its item")

PRIMITIVES = (
    tool(
        "Spawn",
        "Start a child agent and go on. With an initial_message, its reply comes later as mail.",
        "role_prompt",
        idempotent=False,
        effect="sends",
        subject=None,
        **SPEC_FIELDS,
    ),
    tool(
        "Send",
        "Send mail without waiting. Sending to caller, or with in_reply_to, answers that request.",
        "to body",
        to=text("An id, a child's label, parent, caller or @user"),
        body=value("The message"),
        ask=flag("Whether a reply must come"),
        thread_id=text("A thread to put it in"),
        in_reply_to=text("The id of the message that it answers"),
    ),
    tool("Recv", "Take your unread mail without waiting."),
    tool(
        "WaitFor",
        "Wait for mail.",
        from_=text("Only from this agent"),
        thread_id=text("Only in this thread"),
        count=count("How many messages"),
        timeout_s=_TIMEOUT,
    ),
    tool(
        "Call",
        "Ask one helper agent and get its answer. Not for what you can answer yourself.",
        "body",
        spec=_spec("Starts a new helper", "Its instructions"),
        body=_TASK,
        to=text("Or an earlier helper's id"),
        timeout_s=_TIMEOUT,
    ),
    tool(
        "Introduce",
        "Let a descendant write to an address that you hold.",
        "child capability",
        child=_DESCENDANT,
        capability=text("The address"),
    ),
    tool(
        "Revoke",
        "Take back something that you gave.",
        "child capability",
        child=_DESCENDANT,
        capability=text("The address or toolkit"),
    ),
    tool("Terminate", "End a descendant and all below it.", "address", address=_DESCENDANT),
    tool("Peek", "See a descendant's status, cost and last answer.", "address", address=_DESCENDANT),
    tool("ListInbox", "List your recent mail without marking it read."),
    tool(
        "TopUp",
        "Raise a descendant's budget, out of your own.",
        "address usd",
        address=_DESCENDANT,
        usd=amount("How much to add"),
    ),
)

COMBINATORS = (
    _combinator(
        "AgentMap",
        "Start helper agents, one for each item, and get all their answers.",
        "spec items",
        spec=_PER_ITEM,
        items=_ITEMS,
        max_concurrency=_AT_ONCE,
    ),
    _combinator(
        "AgentFold",
        "Pass a running result through one helper for each item, in turn.",
        "spec items init",
        spec=_PER_ITEM,
        items=_ITEMS,
        init=value("The result to start from"),
    ),
    _combinator(
        "AgentFilter",
        "Keep the items whose helper answers yes.",
        "spec items",
        spec=_PER_ITEM,
        items=_ITEMS,
        max_concurrency=_AT_ONCE,
    ),
    _combinator(
        "AgentRace",
        "Give several helpers the same task. The first answer wins and the rest are ended.",
        "specs body",
        specs=_specs("The racers"),
        body=_TASK,
    ),
    _combinator(
        "AgentEnsemble",
        "Give several helpers the same task, then have another combine their answers.",
        "specs body aggregator_spec",
        specs=_specs("Those who answer"),
        body=_TASK,
        aggregator_spec=_spec("The one who combines"),
        quorum=count("How many answers are enough"),
    ),
    _combinator(
        "AgentCritic",
        "One helper drafts and revises until another accepts the work.",
        "generator_spec critic_spec body",
        generator_spec=_spec("The writer"),
        critic_spec=_spec("The critic"),
        body=_TASK,
        max_iters=_ROUNDS,
    ),
    _combinator(
        "AgentSupervisor",
        "AgentMap that restarts failed helpers and reports those that still fail.",
        "spec items",
        spec=_PER_ITEM,
        items=_ITEMS,
        max_restarts=count("For each item", 0),
    ),
    _combinator(
        "AgentFixedPoint",
        "Have helpers rework a value until it stops changing.",
        "spec seed",
        spec=_spec("Each round's helper"),
        seed=value("The first value"),
        judge_spec=_spec("Says whether two values mean the same"),
        max_iters=_ROUNDS,
    ),
)

CATALOGS = (
    tool("ToolCatalog", "List the tools and toolkits that you can use or grant."),
    tool(
        "GrantToolkits",
        "Give a descendant toolkits.",
        "child toolkits",
        child=_DESCENDANT,
        toolkits=_TOOLKITS,
    ),
    tool(
        "RequestToolkits",
        "Ask your parent for toolkits, and wait for the decision.",
        "toolkits reason",
        toolkits=_TOOLKITS,
        reason=text("What you need them for"),
    ),
    tool(
        "ModelCatalog",
        "List the models that your children can run on, with prices in USD per million tokens.",
    ),
    tool(
        PAGER,
        "Only for a result that says that characters were left out.",
        "handle",
        handle=text("As that result gave it"),
        offset=count("Likewise", 0),
    ),
)

RUN_WORKFLOW = tool(
    "RunWorkflow",
    "Run a Python script that drives many agents, and get what it returns (JSON). Use top-level await and "
    "return. It has: args; await agent(prompt, schema=, model=, label=, tools=) -> text, a value that fits "
    "the JSON Schema, or None on failure; await parallel([lambda x=x: agent(x), ...]); await "
    "pipeline(items, *stages), where a stage takes (previous, item, index); await workflow(name, body, "
    "budget=), where body(scope) uses scope.agent; phase(title); log(text); finding(title, **fields); "
    "budget.remaining(). It has no files, network, yield, del, async with, or asyncio locks and queues. "
    "After a failure, run it again mended: calls that had finished cost nothing.",
    "script",
    script=text("Its source"),
    args=value("What it gets as args"),
    language=text("python by default") | {"enum": ["python", "javascript"]},
)

ORG = (
    tool(
        "Delegate",
        "Give a task to a role that reports to you. Its result comes as mail after you end your turn.",
        "to task why",
        to=text("The role's name"),
        task=text("The task, in full"),
        why=_WHY,
    ),
    tool(
        "Handoff",
        "Pass work to a peer. Its result comes as mail after you end your turn.",
        "to content why",
        to=text("The peer's name"),
        content=text("The work so far, and what is left to do"),
        why=_WHY,
    ),
    tool(
        "Escalate",
        "Put a question or obstacle to a role above you, and wait for the answer.",
        "content why",
        content=text("The question or obstacle"),
        why=_WHY,
        to=text("The role's name; your manager by default"),
    ),
    tool(
        "Submit",
        "Hand in finished work to whoever asked, which ends your turn. For several files, make several calls "
        "in one reply.",
        "content",
        idempotent=True,
        effect="changes",
        content=value("The work itself, in full"),
        name=text("A file name to save it under, such as plan.md"),
        why=_WHY,
    ),
    tool(
        "Vote",
        "Approve or object to the proposal that you were asked about, which ends your turn.",
        "approve reason",
        approve=flag("true to approve it as it stands"),
        reason=text("If you object, what must change"),
    ),
    tool(
        "Remember",
        "Keep a note for your future runs. Do it before you Submit.",
        "note",
        idempotent=True,
        note=text("A sentence or two"),
    ),
)

BUILT_IN: tuple[ToolSchema, ...] = (*FILE_TOOLS, *PRIMITIVES, *COMBINATORS, RUN_WORKFLOW, *ORG, *CATALOGS)
