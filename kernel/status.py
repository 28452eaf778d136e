"""What a session, or one agent in it, is doing now."""

from typing import Literal

from conjure.kernel.ids import ROOT, USER, owner_of
from conjure.kernel.state import Agent, Approval, Question, State
from conjure.support.wording import say

SessionStatus = Literal["running", "done", "failed", "paused", "waiting"]
AgentStatus = Literal[
    "idle", "working", "waiting", "asking", "paused", "suspended", "interrupted", "failed", "ended"
]
PAUSED_BY_A_STOP = ("halt", "approval")  # an outside engine was waiting when its process ended


def session_status(s: State, *, counts_sleeps: bool = True) -> tuple[SessionStatus, str | None]:
    """The status and its reason. Anything but `running` holds until the user acts."""
    questions = open_questions(s) if s.questions else ()
    if s.approvals or s.pauses or questions or s.is_paused:
        counts_sleeps = counts_sleeps and not s.is_paused
        if any(_is_moving(s, key) for key in s.work if counts_sleeps or s.work[key].kind != "timer"):
            return "running", None
        if s.approvals:
            call = s.tools[approvals(s)[0].call]
            return "waiting", say("approval.waiting", by=call.by, tool=call.name, call=call.id)
        if questions:
            return "waiting", say(
                "question.waiting", agent=owner_of(questions[0].asker), text=questions[0].text
            )
        if s.is_paused:
            return "paused", say("paused.by_user")
        pause = min(s.pauses.values(), key=lambda pause: pause.seq)
        if pause.reason in ("approval", "login"):
            return "waiting", pause.message
        return "failed" if pause.reason == "provider" else "paused", pause.message
    if s.work or any(program.profile.kind != "function" for program in s.programs.values()):
        return "running", None
    if name := stopped_function(s):
        return "paused", say("paused.function", given=name)
    root = s.agents.get(ROOT)
    if root and root.interrupted and not root.ended:
        return "paused", say("paused.interrupted")
    return ("failed", root.failure) if root and root.failure else ("done", None)


def needs_recovery(s: State) -> bool:
    """Whether a process that takes the session up must `Resume` it. If not, it only sets the timers again."""
    return (
        any(work.kind != "timer" for work in s.work.values())
        or any(wait.slot is None for wait in s.waits.values())
        or any(program.profile.kind == "hosted" for program in s.programs.values())
        or any(pause.reason in PAUSED_BY_A_STOP for pause in s.pauses.values())
    )


def is_at_rest(s: State) -> bool:
    """Whether it waits only for the user or the clock, so that a stop would cut nothing off."""
    return all(program.profile.kind != "hosted" for program in s.programs.values()) and all(
        work.kind == "timer" or (work.kind == "script" and not _is_moving(s, key))
        for key, work in s.work.items()
    )


def next_deadline(s: State) -> int | None:
    return min((work.mark for work in s.work.values() if work.kind == "timer"), default=None)


def approvals(s: State) -> list[Approval]:
    """The calls that wait for the user, oldest first."""
    return sorted(s.approvals.values(), key=lambda approval: approval.seq)


def open_questions(s: State) -> list[Question]:
    """Oldest first."""
    asked = (question for question in s.questions.values() if question.call or _is_current(s, question.asker))
    return sorted(asked, key=lambda question: (question.ts, len(question.id), question.id))


def stopped_function(s: State) -> str | None:
    """In a session that is not running: the durable function that only its caller can take on."""
    profiles = (s.programs[key].profile for key in sorted(s.programs) if _is_current(s, key))
    return next((profile.name for profile in profiles if profile.kind == "function"), None)


def _is_current(s: State, program: str) -> bool:
    """A durable function that was stopped no longer counts once another program has begun."""
    if program not in s.programs or s.programs[program].profile.kind != "function":
        return True
    return (
        program in s.work or program == f"{owner_of(program)}#{s.agents[owner_of(program)].programs_started}"
    )


def agent_status(s: State, agent: Agent) -> AgentStatus:
    if agent.ended:
        return "failed" if agent.failure else "ended"
    if pause := s.pauses.get(agent.id):
        return "interrupted" if pause.reason == "interrupted" else "paused"
    if agent.suspended:
        return "suspended"
    if s.questions and agent.id not in s.work and agent.id in (owner_of(q.asker) for q in open_questions(s)):
        return "asking"
    if s.is_paused and agent.id not in s.work and (agent.turn or s.mailboxes[agent.id].has_unread):
        return "paused"
    if agent.turn:
        if s.approvals and any(key in s.approvals for key in agent.turn.tools):
            return "asking"
        return "waiting" if is_blocked(s, agent) else "working"
    if agent.id in s.work:
        return "working"
    if agent.interrupted:
        return "interrupted"
    return "failed" if agent.failure else "waiting" if agent.serving or agent.programs else "idle"


def is_blocked(s: State, agent: Agent) -> bool:
    turn = agent.turn
    if turn is None or turn.inner:
        return False
    return (
        turn.queued
        or bool(s.mailboxes[agent.id].waits)
        or any(s.programs[key].profile.in_turn for key in agent.programs)
        or any(key in s.approvals or s.tools[key].awaits or s.tools[key].behind == USER for key in turn.tools)
    )


def _is_moving(s: State, key: str) -> bool:
    work = s.work[key]
    if work.kind == "timer":
        wait = s.waits.get(work.subject)
        return wait is not None and wait.count == 0  # a sleep ends by itself; a deadline is a last resort
    if work.kind == "tool":
        return not s.tools[key].awaits
    if work.kind == "script":
        return bool(s.programs[key].steps) or not any(s.waits[wait].count for wait in s.mailboxes[key].waits)
    return work.kind not in ("behavior", "call") or not is_blocked(s, s.agents[key])
