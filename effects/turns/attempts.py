"""What an agent has said and done in the turn that it is taking."""

from conjure.kernel.rules.answers import text_of
from conjure.kernel.state import Agent, Correction, MailItem, ModelReply, State, ToolCall


def turn_start(d: State, agent: Agent) -> int:
    """The index of the mail that began the latest turn."""
    talk = d.conversations[agent.id]
    return talk.dropped + next(
        n for n in reversed(range(len(talk.items))) if isinstance(talk.items[n], MailItem)
    )


def attempts(d: State, agent: Agent) -> list[list[ModelReply]]:
    """The turn's replies, split wherever the agent was corrected."""
    found: list[list[ModelReply]] = [[]]
    for item in d.conversations[agent.id].between(turn_start(d, agent)):
        if isinstance(item, Correction) and item.rejects:
            found.append([])
        elif isinstance(item, ModelReply):
            found[-1].append(item)
    return found


def latest_attempt(d: State, agent: Agent) -> list[ModelReply]:
    return attempts(d, agent)[-1]


def calls_of(d: State, agent: Agent, said: ModelReply) -> list[ToolCall]:
    """An outside engine makes its calls before it replies, so all of its turn's count."""
    if agent.profile.engine != "api" and agent.turn:
        return [d.tools[f"{agent.id}@{agent.turn.number}.0.{n}"] for n in range(agent.turn.requested)]
    return [d.tools[key] for key in said.tool_calls]


def final_text(d: State, agent: Agent) -> str:
    return text_of([said.reply for said in latest_attempt(d, agent)])
