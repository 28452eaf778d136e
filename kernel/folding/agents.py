"""Folds the events of the session, of agents' lives and of grants."""

from typing import Any

import attrs

from conjure.kernel import events as ev
from conjure.kernel.draft import Draft
from conjure.kernel.folding.index import folds, reindex, store, timer_work, without
from conjure.kernel.ids import USER, parent_of
from conjure.kernel.spec import PASSIVE
from conjure.kernel.state import Agent, Conversation, Files, GrantChange, Mailbox, Work
from conjure.support.records import appended, replace

EMPTY_MAILBOX = Mailbox()


@folds(ev.SessionStarted)
def _session_started(d: Draft, e: ev.SessionStarted) -> None:
    d.rules = e.rules
    d.mailboxes.put(USER, EMPTY_MAILBOX)


@folds(ev.Configured)
def _configured(d: Draft, e: ev.Configured) -> None:
    d.settings = e.settings


@folds(ev.Resumed)
def _resumed(d: Draft, e: ev.Resumed) -> None:
    d.rules = e.rules
    for key in list(d.timers):
        timer = d.timers[key]
        if timer.deadline is not None:
            d.timers.put(key, attrs.evolve(timer, deadline=timer.deadline + e.downtime))
            d.work.put(timer_work(key), Work("timer", key, timer.deadline + e.downtime))
    for key in list(d.programs):
        d.programs.put(key, replace(d.programs[key], floor=len(d.programs[key].workers), calls=0))
        if d.programs[key].profile.kind == "function":  # it waits for the user to run it
            d.work.put(key, None)
    for key in list(d.conversations):
        talk, turn = d.conversations[key], d.agents[key].turn
        if talk.windows or talk.squeeze:  # the server may have been given more since
            squeeze = talk.squeeze if turn and turn.overflows else 0
            d.conversations.put(key, replace(talk, windows={}, squeeze=squeeze))


@folds(ev.Refused)
def _refused(d: Draft, e: ev.Refused) -> None:
    """It is there for audits."""


@folds(ev.Noted)
def _noted(d: Draft, e: ev.Noted) -> None:
    """It is there for projections."""


@folds(ev.Spawned)
def _spawned(d: Draft, e: ev.Spawned) -> None:
    above = parent_of(e.agent)
    authority = e.authority
    if parent := d.agents.get(above):
        d.agents.put(above, replace(parent, children=parent.children + 1))
        authority = authority or parent.authority
    d.agents.put(e.agent, Agent(e.agent, e, authority or ev.Authority()))
    d.mailboxes.put(e.agent, EMPTY_MAILBOX)
    d.alive += 1
    if authority and authority.copy == e.agent:
        d.files.put(e.agent, Files())
        reindex(d, d.agents[e.agent])
    twin = d.agents.get(d.labels.get(f"{above} {e.label}", "")) if e.label and e.scope else None
    if e.label and (twin is None or twin.ended or twin.profile.scope):  # a child keeps its name
        d.labels.put(f"{above} {e.label}", e.agent)
    if e.scope:
        program = d.programs[e.scope]
        workers, calls = appended(program.workers, e.agent), program.calls + (e.engine != PASSIVE)
        counts = {"spawned": program.spawned + 1, "live": program.live + 1}
        d.programs.put(e.scope, replace(program, workers=workers, calls=calls, **counts))


@folds(ev.Amended)
def _amended(d: Draft, e: ev.Amended) -> None:
    agent = d.agents[e.agent]
    was = agent.profile
    profile = attrs.evolve(was, model=e.model or was.model, role_prompt=e.role_prompt or was.role_prompt)
    given = {"settings": e.settings, "output_schema": e.output_schema, "routing": e.routing}
    changes: dict[str, Any] = {name: value or None for name, value in given.items() if value is not None}
    changes |= {} if e.routing is None else {"routing": e.routing}  # an empty one shows that it had one
    changes |= {} if e.output_schema is None else {"output_type": e.output_type}
    profile = attrs.evolve(profile, **changes)
    store(d, replace(agent, profile=profile, turn=agent.turn and replace(agent.turn, routes=())))


@folds(ev.Reauthorized)
def _reauthorized(d: Draft, e: ev.Reauthorized) -> None:
    d.agents.put(e.agent, replace(d.agents[e.agent], authority=e.authority))


@folds(ev.Granted)
def _granted(d: Draft, e: ev.Granted) -> None:
    agent = d.agents[e.holder]
    granters = (*agent.held.get(e.capability, ()), e.granter)
    d.agents.put(e.holder, replace(agent, held=agent.held.set(e.capability, granters)))
    if len(granters) == 1:
        _tell(d, agent, GrantChange(e.capability, True))


@folds(ev.Revoked)
def _revoked(d: Draft, e: ev.Revoked) -> None:
    agent = d.agents[e.holder]
    granters = without(agent.held.get(e.capability, ()), e.granter)
    held = agent.held.set(e.capability, granters) if granters else agent.held.discard(e.capability)
    d.agents.put(e.holder, replace(agent, held=held))
    if not granters:
        _tell(d, agent, GrantChange(e.capability, False))


def _tell(d: Draft, agent: Agent, news: GrantChange) -> None:
    if agent.profile.model:
        talk = d.conversations.get(agent.id) or Conversation()
        d.conversations.put(agent.id, replace(talk, items=appended(talk.items, news)))


@folds(ev.Suspended)
def _suspended(d: Draft, e: ev.Suspended) -> None:
    for address in e.agents:
        store(d, replace(d.agents[address], suspended=e.on))


@folds(ev.Terminated)
def _terminated(d: Draft, e: ev.Terminated) -> None:
    for address in e.agents:
        agent = d.agents[address]
        store(d, replace(agent, ended=True, turn=None))
        d.alive -= 1
        if (scope := agent.profile.scope) and (program := d.programs.get(scope)):
            d.programs.put(scope, replace(program, live=program.live - 1))
