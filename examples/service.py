"""A help desk with a session for each customer. A refund waits for an approval.

    pip install fastapi
    uvicorn --app-dir examples service:app --timeout-graceful-shutdown 10

CONJURE_STORE names a database, which any number of these can share. CONJURE_CONFIG names a config with a real
model. It has no login: put your own in front of it, and take the customer's name from that.
"""

import json
import os
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, FastAPI
from fastapi.responses import JSONResponse, StreamingResponse

from conjure import ConjureError, Delta, ToolContext, tool
from conjure.aio import Sessions

STAND_IN = {
    "llms": {"default": {"provider": "offline"}},
    "root": {
        "role_prompt": "You are a shop's help desk. Refund an order if the customer asks.",
        "tools": [],
        "toolkits": ["shop"],
        "permissions": {"shop__refund": "ask"},
        "budget": 1.00,  # for each customer
    },
}


@tool
def refund(ctx: ToolContext, order: int) -> str:
    """Refunds one of this customer's orders."""
    return f"Order {order} of {ctx.session_id} is refunded."


sessions = Sessions(
    os.environ.get("CONJURE_CONFIG", STAND_IN),
    store=os.environ.get("CONJURE_STORE"),
    toolkits={"shop": [refund]},
)


@asynccontextmanager
async def lifespan(app):
    async with sessions:
        yield


app = FastAPI(lifespan=lifespan)


@app.exception_handler(ConjureError)
async def refused(request, error):
    status = {"no_session": 404, "unavailable": 503, "no_room": 503, "unconfirmed": 504}.get(error.code, 400)
    return JSONResponse({"code": error.code}, status)  # its text is for you, and may name the database


@app.post("/customers/{name}/messages")
async def write(name: str, text: Annotated[str, Body(embed=True)]):
    """Streams the answer, as lines of JSON. The work goes on if the client leaves."""
    async with sessions.open(name) as rt:
        after = rt.live_state.seq
        message = await rt.send("root", text, queue=True)
    return StreamingResponse(answer_to(name, message, after), media_type="application/x-ndjson")


async def answer_to(name, message, after):
    async with sessions.open(name, create=False) as rt:
        async for item in rt.stream(after=after):
            if isinstance(item, Delta):
                yield json.dumps({"text": item.text}) + "\n"
            elif item.wire == "approval_requested":
                yield json.dumps({"approval": item.call}) + "\n"
            elif item.wire == "sent" and item.in_reply_to == message:
                yield json.dumps({item.kind: item.body}) + "\n"  # a reply, a failure or a pause
                return


@app.get("/customers/{name}/approvals")
async def waiting(name: str):
    async with sessions.open(name, create=False) as rt:
        return [{"call": one.call, "tool": one.tool, "args": one.args} for one in rt.approvals()]


@app.post("/customers/{name}/approvals/{call:path}")
async def answer(name: str, call: str, allow: Annotated[bool, Body(embed=True)]):
    async with sessions.open(name, create=False) as rt:
        await rt.approve(call, "once" if allow else "deny")
