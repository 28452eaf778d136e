"""Birth, inspection and the end. An agent outlives its replies until someone terminates it."""

from collections.abc import Mapping
from typing import Any

from conjure.kernel import commands as cmd
from conjure.kernel import events as ev
from conjure.kernel.draft import Draft
from conjure.kernel.ids import ROOT, USER, is_collector, is_within, lineage, owner_of
from conjure.kernel.model_settings import settings_problem
from conjure.kernel.models import NANO, OUTSIDE_ENGINES
from conjure.kernel.rules import (
    authority,
    inheritance,
    mail,
    money,
    pauses,
    placement,
    programs,
    turns,
    waits,
)
from conjure.kernel.rules.transaction import Transaction, refuse, rule
from conjure.kernel.spec import AgentSpec
from conjure.kernel.state import Agent
from conjure.kernel.status import agent_status
from conjure.kernel.values import as_text, clip, schema_problem

MAX_CEILINGS = 5  # of a script, which do not count as depth
MAX_LABEL = 200


@rule(cmd.Spawn)
def spawn(tx: Transaction, c: cmd.Spawn) -> ev.Outcome:
    if spent := _pause_spent_script(tx, c.by):
        return spent
    address = create(tx, c.by, c.spec, c.under)
    if c.spec.initial_message is None:
        return {"ok": True, "address": address}
    request = mail.ask(tx, c.by, address, c.spec.initial_message)
    return {"ok": True, "address": address, "msg_id": request}


def create(tx: Transaction, by: str, spec: AgentSpec, under: str | None = None) -> str:
    d = tx.d
    parent = authority.actor(d, by)
    if under:
        parent = authority.descendant(d, by, under, "spawn under")
        if parent.profile.scope != by or not _is_ceiling(d, parent.id):
            refuse("no_capability", f"{under} is not a ceiling that {by} made.")
    if parent is None and ROOT in d.agents:
        refuse("bad_spec", "This session already has a root. Spawn under it, or start another session.")
    address = f"{parent.id}/{parent.children + 1}" if parent else ROOT
    _check_room(d, by, address, spec)
    _check_spec(d, by, spec)
    inheritance.check_permission_keys(d, spec)
    engine, model = placement.place(d, parent, spec)
    granted = inheritance.narrow(parent, spec, model_worker=is_collector(by) and model is not None)
    _check_settings(spec.settings, engine)
    tx.emit(
        ev.Spawned(
            address,
            spec.role_prompt,
            engine,
            model.id if model else None,
            spec.label,
            None if parent and granted == parent.authority else granted,
            spec.output_schema,
            spec.oneshot,
            by if is_collector(by) else None,
            spec.phase or (parent.profile.phase if parent else None),
            spec.routing,
            dict(spec.settings) if spec.settings else None,
        )
    )
    if spec.budget is not None:
        tx.emit(ev.BudgetSet(address, money.checked_nano(spec.budget), owner_of(by)))
    if model:
        placement.check_model(d, address, granted, model)
    for name in spec.capabilities or ():
        authority.grant_address(tx, by, address, name)
    for selector in spec.toolkits or ():
        if under:
            authority.check_toolkit(d, under, selector)
        authority.grant_toolkit(tx, by, address, selector)
    for selector in spec.grants or ():
        if not authority.is_built_in(selector):
            authority.grant_toolkit(tx, by, address, selector, authority.GIVE)
    return address


def _pause_spent_script(tx: Transaction, by: str) -> ev.Outcome | None:
    """The user's own script pauses at its cap, once its agents are done. An agent's is refused, and fails."""
    d, most = tx.d, tx.d.settings.limits.max_workflow_calls
    script = d.programs.get(by)
    if not script or (script.profile.kind, script.profile.slot) != ("script", USER):
        return None
    if script.calls < most or programs.at_work(d, by):
        return None
    error = f"The workflow reached max_workflow_calls ({most}). A resume allows as many again."
    if ROOT not in d.pauses:
        pauses.pause(tx, ROOT, "max_workflow_calls", error)
    return {"ok": False, "code": "paused", "error": error}


def _is_ceiling(d: Draft, address: str) -> bool:
    profile = d.agents[address].profile
    scope = d.programs.get(profile.scope or "")
    return profile.engine == "program" and scope is not None and scope.profile.kind == "script"


def _check_room(d: Draft, by: str, address: str, spec: AgentSpec) -> None:
    limits, program, owner = d.settings.limits, d.programs.get(by), owner_of(by)
    script = program if program and program.profile.kind == "script" else None
    if (depth := address.count("/")) > limits.max_depth:
        ceilings = sum(_is_ceiling(d, above) for above in lineage(address)[1:])
        if depth - min(ceilings, MAX_CEILINGS) > limits.max_depth:
            refuse(
                "max_depth",
                f"{owner} cannot spawn past max_depth ({limits.max_depth}). Do the work directly.",
            )
    # A program with nobody at work may always start someone, and keep one other waiting.
    # So nested programs cannot deadlock.
    entitled = program and (
        not programs.at_work(d, by) if script else not program.asking and program.live < 2
    )
    if d.alive >= limits.max_agents and not entitled:
        alive = f"max_agents ({limits.max_agents}) are alive"
        refuse("max_agents", f"{owner} cannot spawn: {alive}. Terminate some that are done.")
    if script and spec.engine != "program":
        if script.calls >= (most := limits.max_workflow_calls):
            refuse("max_workflow_calls", f"The workflow reached max_workflow_calls ({most}).")
        _check_concurrency(d, by)


def _check_concurrency(d: Draft, script: str) -> None:
    if programs.at_work(d, script) >= (most := d.settings.limits.max_workflow_concurrency):
        refuse("max_workflow_concurrency", f"max_workflow_concurrency ({most}) agents are at work.")


def reads_as_address(label: str) -> bool:
    return label in ("self", "parent", "caller", ROOT) or label.startswith(("@", f"{ROOT}/", f"{ROOT}#"))


def live_twin(d: Draft, by: str, label: str) -> str | None:
    twin = d.labels.get(f"{by} {label}")
    return twin if twin and not d.agents[twin].ended else None


def _check_spec(d: Draft, by: str, spec: AgentSpec) -> None:
    if not spec.role_prompt.strip():
        refuse("bad_spec", "role_prompt is empty. Say what the agent is for.")
    if (label := spec.label) is not None:
        if not 0 < len(label) <= MAX_LABEL or reads_as_address(label):
            refuse(
                "bad_spec",
                f"The label {clip(label, 80)!r} is empty, too long or looks like an address. Choose another.",
            )
        if twin := live_twin(d, by, label):
            refuse(
                "bad_spec",
                f"{by} already has a live child labelled {label} ({twin}). Choose another.",
            )
    _check_schema(spec.output_schema)


def _check_schema(schema: Any) -> None:
    if schema is not None and (problem := schema_problem(schema)):
        refuse("bad_spec", f"output_schema is not a JSON Schema: {problem}")


def _check_settings(settings: Mapping[str, Any] | None, engine: str) -> None:
    if settings and engine in OUTSIDE_ENGINES:
        refuse("bad_spec", f"The {engine} engine takes no model settings. Use its options under engines.")
    if settings and (problem := settings_problem(settings)):
        refuse("bad_spec", f"In settings, {problem}")


@rule(cmd.Terminate)
def terminate(tx: Transaction, c: cmd.Terminate) -> ev.Outcome:
    agent = authority.descendant(tx.d, c.by, c.address, "terminate", live=False)
    return {"ok": True, "terminated": list(end(tx, agent.id, c.by))}


def end(tx: Transaction, top: str, by: str) -> tuple[str, ...]:
    """Ends an agent with its subtree. Whoever awaits one of them hears at once, unless it asked for this."""
    d = tx.d
    if d.agents[top].ended:
        return ()
    for agent in (d.agents[top], *authority.descendants(d, d.agents[top])):
        if agent.turn or agent.programs or d.mailboxes[agent.id].waits:
            turns.abort(tx, agent.id, "ended", f"{agent.id} was terminated.", everything=True)
    # Closing programs has already ended their workers.
    doomed = (d.agents[top], *authority.descendants(d, d.agents[top]))
    for agent in doomed:
        error = f"{agent.id} was terminated by {owner_of(by)} before it replied."
        for request in mail.requests_to(d, agent.id):
            if is_within(owner_of(d.requests[request].asker), top):
                tx.emit(ev.RequestDropped(request))
            else:
                mail.fail(tx, request, "terminated", error, unless_asked_by=by)
        if agent.id in d.watchers:
            tx.later(waits.release_watchers, agent.id, "terminated", error)
    addresses = tuple([agent.id for agent in doomed])
    if d.pauses:
        pauses.lift(tx, [address for address in addresses if address in d.pauses])
    tx.emit(ev.Terminated(addresses, by))
    return addresses


def retire(tx: Transaction, address: str) -> None:
    end(tx, address, address)


@rule(cmd.Wake)
def wake(tx: Transaction, c: cmd.Wake) -> None:
    agent = authority.descendant(tx.d, c.by, c.address, "wake")
    if agent.suspended:
        if agent.profile.engine == "program":  # the workers under a ceiling are claimed one by one
            return tx.emit(ev.Suspended((agent.id,), on=False))
        if c.by in tx.d.programs:
            _check_concurrency(tx.d, c.by)
        tx.emit(ev.Suspended(subtree(tx.d, agent), on=False))
    return None


def subtree(d: Draft, top: Agent) -> tuple[str, ...]:
    return (top.id, *(agent.id for agent in authority.descendants(d, top)))


@rule(cmd.Amend)
def amend(tx: Transaction, c: cmd.Amend) -> None:
    d = tx.d
    agent = authority.descendant(d, USER, c.address, "amend")
    model = placement.find_model(d, c.model, None, agent.profile.engine) if c.model else None
    if model:
        placement.check_model(d, agent.id, agent.authority, model)
    _check_settings(c.settings, agent.profile.engine)
    _check_schema(c.output_schema)
    tx.emit(
        ev.Amended(
            agent.id, model.id if model else None, c.role_prompt, c.settings, c.output_schema, c.routing
        )
    )
    pauses.lift(tx, [agent.id] if agent.id in d.pauses else [])


@rule(cmd.Peek)
def peek(tx: Transaction, c: cmd.Peek) -> ev.Outcome:
    d = tx.d
    agent = authority.descendant(d, c.by, c.address, "inspect", or_self=True, live=False)
    account, pause = d.accounts.get(agent.id), d.pauses.get(agent.id)
    return {
        "ok": True,
        "address": agent.id,
        "label": agent.profile.label,
        "status": agent_status(d, agent),
        "problem": pause.message if pause else agent.failure,
        "model": agent.profile.model,
        "turns": agent.turns,
        "unread": sum(1 for _ in mail.unread(d, agent.id)),
        "cost_usd": account.total / NANO if account else 0,
        "last_answer": None if agent.answer is None else clip(as_text(agent.answer), 1000),
        "descendants": list(subtree(d, agent)[1:51]),
    }
