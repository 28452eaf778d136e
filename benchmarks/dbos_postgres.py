"""DBOS on PostgreSQL. A request is one workflow with one step, which keeps no conversation."""

from contextlib import asynccontextmanager

from dbos import DBOS
from openai import AsyncOpenAI

POOL = 20  # its default
clients = []


@DBOS.step()
async def answer(text):
    if not clients:
        return text
    stream = await clients[0].chat.completions.create(
        model="echo", messages=[{"role": "user", "content": text}], stream=True
    )
    return "".join([chunk.choices[0].delta.content or "" async for chunk in stream if chunk.choices])


@DBOS.workflow()
async def request(text):
    return await answer(text)


@asynccontextmanager
async def asking(store, model):
    if model:
        clients.append(AsyncOpenAI(base_url=model, api_key="none"))
    DBOS(
        config={"name": "bench", "system_database_url": store, "sys_db_pool_size": POOL, "log_level": "ERROR"}
    )
    DBOS.launch()
    try:
        yield lambda name, text: request(text)
    finally:
        DBOS.destroy()
