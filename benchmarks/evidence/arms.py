"""The arms that are durable functions."""

import re
from collections import Counter

from conjure import AgentSpec, Context, durable

SOLVER = "Work in a few short lines, with no prose. End with the answer."
CRITIC = "Check each step of the work against the task. Be brief."
RECHECK = "Check each step again, and mend any mistake. End with the answer."
READER = "Answer from the text alone. If it does not say, reply: none"
VOTERS = 3
PIECE_CHARS = 1400


def _solver() -> AgentSpec:
    return AgentSpec(SOLVER, tools=[])


def _last_number(text: str) -> str:
    return ["", *re.findall(r"-?\d+", text.replace(",", ""))][-1]


async def _alone(ctx: Context, task: str, checks: int) -> object:
    solver = await ctx.spawn(_solver())
    return [await ctx.ask(solver, message) for message in (task, *[RECHECK] * checks)][-1]


@durable
async def recheck(ctx: Context, task: str) -> object:
    """One agent that spends about what the vote does."""
    return await _alone(ctx, task, checks=1)


@durable
async def recheck_twice(ctx: Context, task: str) -> object:
    """One agent that spends about what the critic does."""
    return await _alone(ctx, task, checks=2)


@durable
async def vote(ctx: Context, task: str) -> str:
    """The commonest answer, or else the first."""
    answers = await ctx.map(lambda item: _solver(), [task] * VOTERS, on_error="collect")
    votes = Counter(_last_number(answer) for answer in answers if isinstance(answer, str))
    return votes.most_common(1)[0][0]


@durable
async def critic(ctx: Context, task: str) -> object:
    draft, _, _ = await ctx.critic(_solver(), AgentSpec(CRITIC, tools=[]), task, max_iters=2)
    return draft


@durable
async def whole(ctx: Context, task: str) -> object:
    """It is shown what fits, and can page through the rest."""
    return await ctx.ask(await ctx.spawn(AgentSpec(READER, tools=[])), task)


@durable
async def map_reduce(ctx: Context, task: str) -> object:
    text, _, question = task.rpartition("\n")
    pieces = re.findall(rf".{{1,{PIECE_CHARS}}}(?:\. |$)", text)
    asked = question.partition("?")[0]
    quoter = AgentSpec(f"Copy the one sentence of the text that best answers: {asked}?", tools=[])
    quotes = await ctx.map(lambda piece: quoter, pieces, on_error="collect")
    found = "\n".join(quote for quote in quotes if isinstance(quote, str))
    return await ctx.ask(await ctx.spawn(AgentSpec(READER, tools=[])), f"{found}\n{question}")
