"""The other side of each row, in its library's usual style. Each imports only that library."""

import asyncio
import gc
import subprocess
import sys
from dataclasses import dataclass
from itertools import islice
from typing import TypedDict

from benchmarks.long_sessions import long_log
from benchmarks.meter import check, question
from benchmarks.model_server import model_server


@dataclass
class Number:
    value: int


def spawn(meter, size):
    from autogen_core import AgentId, MessageContext, RoutedAgent, SingleThreadedAgentRuntime, message_handler

    class Square(RoutedAgent):
        @message_handler
        async def square(self, message: Number, ctx: MessageContext) -> Number:
            return Number(message.value**2)

    async def run():
        runtime = SingleThreadedAgentRuntime()
        await Square.register(runtime, "square", lambda: Square("Squares a number."))
        runtime.start()
        asked = [runtime.send_message(Number(n), AgentId("square", str(n))) for n in range(size)]
        replies = await asyncio.gather(*asked)
        await runtime.stop_when_idle()
        await runtime.close()
        return replies

    with meter.timing():
        replies = asyncio.run(run())
    check([reply.value for reply in replies], [number**2 for number in range(size)])


def messages(meter, size):
    """The state holds only the latest message, which is LangGraph's cheapest way."""
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.graph import END, START, StateGraph

    class Rally(TypedDict):
        ball: int

    def player(state):
        return {"ball": state["ball"] + 1}

    with meter.timing(), SqliteSaver.from_conn_string(str(meter.folder / "graph.db")) as saver:
        graph = StateGraph(Rally).add_node("ping", player).add_node("pong", player).add_edge(START, "ping")
        graph.add_conditional_edges("ping", lambda state: "pong" if state["ball"] < size else END)
        graph.add_conditional_edges("pong", lambda state: "ping" if state["ball"] < size else END)
        config = {"configurable": {"thread_id": "1"}, "recursion_limit": size + 1}
        final = graph.compile(checkpointer=saver).invoke({"ball": 0}, config, durability="sync")
    check(final, {"ball": size})


def turns(meter, size):
    """Only the bytes are compared, so the model is a plain function."""
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.graph import START, MessagesState, StateGraph

    def model(state):
        return {"messages": [("ai", f"The number is {state['messages'][-1].content.split()[0][2:]}")]}

    with meter.timing(), SqliteSaver.from_conn_string(str(meter.folder / "graph.db")) as saver:
        graph = StateGraph(MessagesState).add_node(model).add_edge(START, "model").compile(checkpointer=saver)
        config = {"configurable": {"thread_id": "1"}}
        for number in range(size):
            state = graph.invoke({"messages": [("user", question(number))]}, config, durability="sync")
            check(state["messages"][-1].content, f"The number is {number}")
    meter.figures["stored"] = meter.stored()


def fold(meter, size):
    """Parsing alone: the lines are read beforehand, and what is parsed is dropped."""
    from orjson import loads

    with open(long_log(size) / "journal.jsonl", "rb") as file:
        wanted = islice(file, size)
        while lines := list(islice(wanted, 50_000)):
            with meter.timing():
                for line in lines:
                    event = loads(line)
    check(event["seq"], size - 1)


def whole_fold(meter, size):
    """What opening a session would cost with nothing but its log."""
    from orjson import loads

    from conjure.kernel import decode_event, fold

    folder = long_log(size)
    gc.set_threshold(50_000)  # as the command line does
    with open(folder / "journal.jsonl", "rb") as file, meter.timing():
        state = fold(decode_event(loads(line)) for line in file)
    check(state.seq >= size, True)


def models(meter, size):
    import openai

    async def call(client, places, number):
        messages = [
            {"role": "system", "content": "Name the number."},
            {"role": "user", "content": f"N={number}"},
        ]
        async with places:
            stream = await client.chat.completions.create(
                model="echo",
                messages=messages,
                max_tokens=256,
                stream=True,
                stream_options={"include_usage": True},
            )
            return "".join([chunk.choices[0].delta.content or "" async for chunk in stream if chunk.choices])

    async def run(url):
        places, direct = asyncio.Semaphore(16), openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=url, api_key="none", http_client=direct) as client:
            return await asyncio.gather(*(call(client, places, number) for number in range(size)))

    with model_server() as url, meter.timing():
        answers = asyncio.run(run(url))
    check(answers, [f"The number is {number}" for number in range(size)])


def start(meter, size):
    with meter.timing():
        subprocess.run([sys.executable, "-c", "import langgraph.graph"], check=True)
