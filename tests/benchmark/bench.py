"""Arms and a scripted model to benchmark."""

import json
import re
from pathlib import Path

from conjure.testing.server import say
from tests.cli.shell import write_config

SCRIPT = 'return await agent("Careful. " + args, tools=[])\n'
FUNCTION = """from conjure import durable


@durable
async def twice(ctx, task):
    await ctx.agent("Think. " + task)
    return await ctx.agent("Careful. " + task)
"""


def doubler(request):
    """Right when it is told to be careful, and otherwise only on even numbers."""
    if "You grade" in request.system:
        return json.dumps({"work": "", "ok": "It is 2." in request.last_user, "notes": "Not two."})
    number = int(re.search(r"Double (\d+)", request.last_user)[1])
    is_right = "Careful" in request.system + request.last_user or number % 2 == 0
    return say(f"It is {number * 2 if is_right else 999}.")


def write_arm(name, server, prompt="Answer.", *, llm=None, runtime=None, **root):
    llms, runtime = {"default": server.llm(**llm or {})}, {"durability": "os", **(runtime or {})}
    write_config(
        f"{name}.yaml", llms=llms, runtime=runtime, root={"role_prompt": prompt, "tools": [], **root}
    )


def write_tasks(*tasks, count=0):
    tasks = tasks or [{"task": f"Double {n}", "expect": n * 2} for n in range(1, count + 1)]
    Path("tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))


def passed(outcome):
    return {name: arm["passed"] for name, arm in outcome["arms"].items()}


def sessions(outcome):
    return Path(outcome["store"]) / "sessions"
