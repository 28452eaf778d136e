"""A durable function as the task of a pydantic-evals dataset. Each case reports its cost and session.

pip install pydantic-evals
python examples/evals.py [CONFIG]
"""

import sys

from pydantic_evals import Case, Dataset, increment_eval_metric, set_eval_attribute
from pydantic_evals.evaluators import Contains

from conjure import aio, durable

STAND_IN = {"llms": {"default": {"provider": "offline"}}}

dataset = Dataset(
    name="capitals",
    cases=[
        Case(name=country, inputs=f"What is the capital of {country}?", evaluators=[Contains(capital)])
        for country, capital in {"France": "Paris", "Australia": "Canberra"}.items()
    ],
)


@durable
async def answer_and_check(ctx, question):
    draft = await ctx.agent(question, tools=[])
    return await ctx.agent(f"{question}\nA draft says: {draft}\nGive the right answer.", tools=[])


async def task(question: str) -> str:
    async with aio.Runtime.from_config(sys.argv[1] if len(sys.argv) > 1 else STAND_IN) as rt:
        answer = await rt.run(answer_and_check, question)
        increment_eval_metric("cost_usd", rt.total_cost())
        set_eval_attribute("session", rt.session_id)  # for `conjure web --replay`
        return answer


if __name__ == "__main__":
    report = dataset.evaluate_sync(task, max_concurrency=4)
    report.print(include_output=True)
