"""A replica in a process of its own. It takes one line of JSON on each connection, and answers with one."""

import asyncio
import json
import sys

from conjure import ConjureError
from conjure.aio import Sessions
from tests.service import desk


async def perform(rt, do, text=None):
    if do == "ask":
        return await rt.ask("root", text)
    if do == "send":
        return await rt.send("root", text, queue=True)
    if do == "start":
        return await rt.start(desk.remind, text, after_s=1)
    if do == "approvals":
        return [approval.call for approval in rt.approvals()]
    if do == "approve":
        return await rt.approve(text)
    async with rt.files() as folder:
        return {path.name: path.read_text() for path in folder.iterdir()}


async def serve(llm, store, ledger, lease_s):
    async def answer(reader, writer):
        request = json.loads(await reader.readline())
        try:
            async with sessions.open(request.pop("session")) as rt:
                reply = {"result": await perform(rt, **request)}
        except ConjureError as error:
            reply = {"error": error.code, "message": str(error)}
        writer.write(json.dumps(reply).encode() + b"\n")
        writer.close()

    options = {"toolkits": desk.TOOLKITS, "deps": ledger, "lease_s": lease_s, "idle_s": 4, "max_open": 64}
    async with Sessions(desk.config_for(llm), store=store, **options) as sessions:
        server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=1024)
        print(server.sockets[0].getsockname()[1], flush=True)
        await asyncio.to_thread(sys.stdin.read)  # it ends with whoever started it


if __name__ == "__main__":
    asyncio.run(serve(**json.loads(sys.stdin.readline())))
