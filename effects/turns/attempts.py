"""What an agent has said and done in the turn that it is taking."""

from conjure.kernel.draft import Draft
from conjure.kernel.rules.answers import text_of
from conjure.kernel.state import Agent, Correction, MailItem, ModelReply, ToolCall


def turn_start(d: Draft, agent: Agent) -> int:
    """The index of the mail that began the latest turn."""
    items = d.conversations[agent.id].items
    return next(index for index in range(len(items) - 1, -1, -1) if isinstance(items[index], MailItem))


def attempts(d: Draft, agent: Agent) -> list[list[ModelReply]]:
    """The turn's replies, split wherever the agent was corrected."""
    items = d.conversations[agent.id].items
    found: list[list[ModelReply]] = [[]]
    for index in range(turn_start(d, agent), len(items)):
        if isinstance(item := items[index], Correction) and item.rejects:
            found.append([])
        elif isinstance(item, ModelReply):
            found[-1].append(item)
    return found


def latest_attempt(d: Draft, agent: Agent) -> list[ModelReply]:
    return attempts(d, agent)[-1]


def calls_of(d: Draft, agent: Agent, said: ModelReply) -> list[ToolCall]:
    """An outside engine makes its calls before it replies, so all of its turn's count."""
    if agent.profile.engine != "api" and agent.turn:
        return [d.tools[f"{agent.id}@{agent.turn.number}.0.{n}"] for n in range(agent.turn.requested)]
    return [d.tools[f"{said.call}.{n}"] for n in range(len(said.reply.tool_uses))]


def final_text(d: Draft, agent: Agent) -> str:
    return text_of([said.reply for said in latest_attempt(d, agent)])
