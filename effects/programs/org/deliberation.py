"""The built-in ways for an org to decide. They use nothing that a user's own could not."""

from conjure.effects.programs.org.chart import PREFIX
from conjure.effects.programs.org.org_context import Org, Submission, as_program, rejection
from conjure.effects.programs.scope import Steps
from conjure.support.errors import AgentFailed
from conjure.support.values import clip


def hierarchy(org: Org) -> Steps[Submission]:
    """Delegations are requests, so the kernel's reply rule is what brings the results up."""
    return (yield from org.valid_work(org.top, org.goal, reasoning="The top role's submission ends the run."))


def consensus(org: Org) -> Steps[Submission]:
    text, tag, why = org.goal, "goal", "The top role proposes, and all others must approve."
    for _ in range(org.max_rounds):
        proposal = yield from org.valid_work(org.top, text, tag, why)
        dissent = [vote for vote in (yield from org.poll(proposal)) if not vote.approve]
        if not dissent:
            return proposal
        objections = "\n".join(f"- {vote.role}: {vote.reason}" for vote in dissent)
        text = f"The proposal was not approved.\n{objections}\nRevise it, and Submit the whole of it again."
        tag, why = "revision", f"Not approved by {', '.join(vote.role for vote in dissent)}."
    last = "; ".join(f"{vote.role}: {clip(vote.reason, 300)}" for vote in dissent)
    message = f"There was no consensus within max_rounds ({org.max_rounds}). Dissent: {last}"
    raise AgentFailed(message, code="no_consensus", partial=proposal.text)


def first_valid(org: Org) -> Steps[Submission]:
    tries = dict.fromkeys(org.roles, org.max_rounds)
    faults: dict[str, str] = {}
    for role in org.roles:
        yield from org.ask(role, org.goal, reasoning="All work at once, and the first valid submission wins.")
    while tries:
        entry = yield from org.submission(*tries)
        if (fault := entry.error or (yield from org.fault(entry))) is None:
            return entry
        faults[entry.role] = fault
        tries[entry.role] -= 1
        if entry.error or not tries[entry.role]:
            del tries[entry.role]
            yield from org.warn(f"{entry.role} is out: {clip(fault, 300)}")
        else:
            yield from org.ask(entry.role, *rejection(fault))
    last = "; ".join(f"{role}: {clip(fault, 300)}" for role, fault in faults.items())
    raise AgentFailed(f"No submission was valid. {last}", code="no_valid_submission")


ORG_PROGRAMS = {
    f"{PREFIX}hierarchy": as_program(hierarchy),
    f"{PREFIX}consensus": as_program(consensus),
    f"{PREFIX}first-valid": as_program(first_valid),
}
