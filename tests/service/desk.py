"""A help desk, whose model does what each message says: `TOOL {"argument": ...}`, or else it echoes."""

import asyncio
import functools
import json
import os
import time

from conjure import StepInterrupted, ToolContext, durable, tool
from conjure.interpreters.store import locations, snapshots
from conjure.interpreters.store.folders import existing
from conjure.interpreters.store.reader import JournalReader
from conjure.kernel.status import session_status
from conjure.testing.server import call

PATIENCE = 90


def respond(request):
    name, _, args = request.last_user.rpartition("\n")[2].partition(" ")
    if request.results:
        return f"{name}: {request.results[0].text}"
    return call(name, **json.loads(args)) if args.startswith("{") else f"echo {name} {args}".strip()


def use(name, **args):
    return f"{name} {json.dumps(args)}"


def config_for(llm, **root):
    root = {
        "role_prompt": "Help.",
        "tools": ["Read", "Write", "WaitFor", "Bash"],
        "toolkits": ["desk"],
        "permissions": {"desk__refund": "ask", "desk__charge": "allow", "Write": "allow", "Bash": "allow"},
        **root,
    }
    return {"llms": {"default": llm}, "root": root}


def note(ledger, text):
    """One write, so that several processes can share the file."""
    descriptor = os.open(ledger, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, f"{text}\n".encode())
    os.close(descriptor)
    return text


def noted(ledger):
    return ledger.read_text().splitlines() if ledger.exists() else []


@tool
async def charge(ctx: ToolContext, job: str, takes_s: float = 0) -> str:
    """Takes money."""
    note(ctx.deps, f"charge {ctx.session_id} {job}")
    await asyncio.sleep(takes_s)
    return f"charged {job}"


@tool
def refund(ctx: ToolContext, job: str) -> str:
    """Gives it back."""
    note(ctx.deps, f"refund {ctx.session_id} {job}")
    return f"refunded {job}"


TOOLKITS = {"desk": [charge, refund]}


@durable
async def remind(ctx, job, after_s):
    for stage in ("promise", "reminder"):
        try:
            await ctx.step(note, str(ctx.deps), f"{stage} {ctx.session_id} {job}")
        except StepInterrupted:
            ctx.log(f"{stage} {job} was cut off")
        await ctx.sleep(after_s * (stage == "promise"))
    return job


@durable
async def confirm(ctx, order):
    return order, await ctx.ask_user("Sure?"), await ctx.agent("thanks")


@durable
async def impatient(ctx):
    try:
        return await asyncio.wait_for(ctx.ask_user("Sure?"), 1)
    except TimeoutError:
        return "too late"


@durable
async def careless(ctx):
    note(ctx.deps, "entered")
    (job := asyncio.ensure_future(ctx.sleep(600))).cancel()
    await job


def in_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


async def until(condition):
    give_up = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        await asyncio.sleep(0.01)
    return found


def folder_of(store, name):
    """As another process would see it, without opening it."""
    return locations.root_of(store) / "sessions" / name


def is_open(store, name):
    return locations.is_being_written(folder_of(store, name))


def events_of(store, name, kind=object):
    return [event for event in JournalReader(folder_of(store, name)).events() if isinstance(event, kind)]


def state_of(store, name):
    return snapshots.live(locations.store_at(folder_of(store, name)))[0].state


def status_of(store, name):
    return existing(store, name) and session_status(state_of(store, name))[0]
