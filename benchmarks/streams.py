"""CPU for one streamed call: our readers against the SDKs' accumulators, on the same bytes from memory.

python -m benchmarks.streams
"""

import asyncio
import time

import anthropic
import httpx2
import openai
import orjson

from conjure.effects.turns.request import ModelRequest, UserMessage
from conjure.interpreters.config.model import LlmConfig
from conjure.interpreters.models.rate_limit import Gate
from conjure.interpreters.models.remote import Remote
from conjure.kernel.models import ModelInfo

WORD = "word "
ASKED = [{"role": "user", "content": "Go."}]


def messages(chunks):
    usage = {"input_tokens": 5, "output_tokens": chunks}
    message = {"id": "1", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *[{"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": WORD}}]
        * chunks,
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]


def responses(chunks):
    part = {"type": "output_text", "text": "", "annotations": []}
    item = {"id": "i", "type": "message", "role": "assistant", "content": []}
    done = item | {"content": [part | {"text": WORD * chunks}]}
    at = {"item_id": "i", "output_index": 0, "content_index": 0, "sequence_number": 0}
    return [
        {"type": "response.created", "response": {"id": "1", "output": []}},
        {"type": "response.output_item.added", "item": item, **at},
        {"type": "response.content_part.added", "part": part, **at},
        *[{"type": "response.output_text.delta", "delta": WORD, "logprobs": [], **at}] * chunks,
        {"type": "response.output_item.done", "item": done, **at},
        {"type": "response.completed", "response": {"id": "1", "output": [done]}, **at},
    ]


def chat(chunks):
    common = {"id": "1", "object": "chat.completion.chunk", "created": 0, "model": "m"}
    return [
        *[common | {"choices": [{"index": 0, "delta": {"content": WORD}}]}] * chunks,
        common | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
    ]


async def sdk_messages(client):
    async with client.messages.stream(model="m", max_tokens=4000, messages=ASKED) as stream:
        return "".join([text async for text in stream.text_stream])


async def sdk_responses(client):
    async with client.responses.stream(model="m", input=ASKED) as stream:
        return "".join([event.delta async for event in stream if event.type == "response.output_text.delta"])


async def sdk_chat(client):
    async with client.chat.completions.stream(model="m", messages=ASKED) as stream:
        return "".join([event.delta async for event in stream if event.type == "content.delta"])


def client_for(sdk, events):
    """Each event is a chunk of its own, as when a model writes slower than we read."""
    frames = [
        (f"event: {event['type']}\n".encode() if "type" in event else b"")
        + b"data: %b\n\n" % orjson.dumps(event)
        for event in events
    ]

    async def body():
        for frame in frames:
            yield frame

    def answer(request):
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=body())

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(answer), trust_env=False)
    return sdk(base_url="http://127.0.0.1", api_key="none", http_client=http)


async def least_ms(call, client, chunks):
    times = []
    for _ in range(200 if chunks < 100 else 8):
        began = time.process_time()
        assert await call(client) == WORD * chunks
        times.append(time.process_time() - began)
    return min(times) * 1000


async def compare(provider, sdk, events, theirs):
    remote = Remote("default", LlmConfig(provider), {}, Gate(1))
    request = ModelRequest(
        ModelInfo("default/m", "default", "m", provider), "", (UserMessage("Go."),), max_tokens=4000
    )

    async def ours(client):
        remote._clients[""] = client
        return (await remote.complete(request, lambda text: None, lambda usage: None)).text

    for chunks in (4, 1000):
        client = client_for(sdk, events(chunks))
        our_ms, their_ms = [await least_ms(call, client, chunks) for call in (ours, theirs)]
        print(f"{events.__name__:10} {chunks:5} chunks: ours {our_ms:6.2f} ms, the SDK's {their_ms:7.2f} ms")


if __name__ == "__main__":
    asyncio.run(compare("anthropic", anthropic.AsyncAnthropic, messages, sdk_messages))
    asyncio.run(compare("openai", openai.AsyncOpenAI, responses, sdk_responses))
    asyncio.run(compare("openai_compatible", openai.AsyncOpenAI, chat, sdk_chat))
