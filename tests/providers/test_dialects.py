"""The ways in which servers bend the formats."""

import json

import pytest

from conjure.effects.turns.request import ModelRequest
from conjure.interpreters.config.model import LlmConfig
from conjure.interpreters.models.faults import Failure, classify, retry_after
from conjure.interpreters.models.sse import Decoder
from conjure.interpreters.models.tool_schemas import parameters
from conjure.kernel.models import ModelInfo, ToolSchema, Usage
from conjure.testing.server import http_error, raw_frames, raw_items, say
from tests.providers.support import WIRES, client_of, step

MODEL = ModelInfo("default/m", "default", "m", "openai")
DONE = "data: [DONE]\n\n"


@pytest.fixture
def provider():
    return "openai_compatible"


def chunk(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


def piece(arguments, name=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


ONE, TWO = '{"a": 1}', '{"a": 2}'
TWO_CALLS = {
    "index 0 with ids": [piece(ONE, "add", index=0, id="x"), piece(TWO, "add", index=0, id="y")],
    "index 0 without ids": [piece(ONE, "add", index=0), piece("", "add", index=0), piece(TWO, index=0)],
    "no index": [piece('{"a"', "add", id="x"), piece(": 1}"), piece(TWO, "add", id="y")],
    "one id for both": [piece(ONE, "add", index=0, id="x"), piece(TWO, "add", index=1, id="x")],
    "interleaved": [piece("", "add", index=0), piece(TWO, "add", index=1), piece(ONE, index=0)],
    "interleaved by id": [
        piece("", "add", index=0, id="x"),
        piece(TWO, "add", index=0, id="y"),
        piece(ONE, index=0, id="x"),
    ],
    "name on every piece": [
        piece('{"a"', "add", index=0, id="x"),
        piece(": 1}", "add", index=0, id="x"),
        piece(TWO, "add", index=1),
    ],
    "a new id on every piece": [
        piece('{"a"', "add", index=0, id="x"),
        piece(": 1}", index=0, id="z"),
        piece(TWO, "add", index=1),
    ],
    "objects as arguments": [piece({"a": 1}, "add", index=0), piece({"a": 2}, "add", index=1)],
    "a placeholder first": [piece("{}", "add", index=0), piece(ONE, index=0), piece(TWO, "add", index=1)],
}


@pytest.mark.parametrize("pieces", TWO_CALLS.values(), ids=TWO_CALLS)
def test_parallel_calls_stay_apart_with_ids_that_repeat_on_replay(server, client, pieces):
    server.respond = lambda request: raw_frames(*pieces, chunk("stop"), DONE)
    reply = client.ask()
    assert (reply.stop, [use.args for use in reply.tool_uses]) == ("tools", [{"a": 1}, {"a": 2}])
    assert client.ask() == reply
    later = client.ask("hi", step(reply))
    assert len({use.id for use in reply.tool_uses + later.tool_uses} - {""}) == 4


HELLO = {
    "no [DONE]": [chunk("stop", content="hello")],
    "CRLF, comments, no space": [
        ": wait\r\n\r\n",
        f"data:{json.dumps(chunk('stop', content='hello'))}\r\n\r\n",
    ],
    "no blank lines": [f"data: {json.dumps(chunk('stop', content='hello'))}\n", "data: [DONE]"],
    "data over several lines": [
        'data: {"choices":\n',
        'data: [{"delta": {"content": "hello"}, "finish_reason": "stop"}]}\n\n',
    ],
    "null fields": [
        {"choices": None},
        {"choices": [{"delta": None}]},
        chunk("stop", content="hello", tool_calls=None),
    ],
    "content in parts": [chunk("stop", content=[{"type": "text", "text": "hello"}])],
    "not streamed": [
        json.dumps({"choices": [{"message": {"content": "hello"}, "finish_reason": "stop"}]}, indent=1)
    ],
    "thinking in the text": [chunk(content="<think>hm</th"), chunk("stop", content="ink>\n\nhello")],
    "zeros for usage": [
        chunk("stop", content="hello"),
        {"usage": {"prompt_tokens": 0, "completion_tokens": 0}},
    ],
}


@pytest.mark.parametrize("frames", HELLO.values(), ids=HELLO)
def test_a_reply_is_read_however_it_is_framed(server, client, frames):
    server.respond = lambda request: raw_frames(*frames)
    reply = client.ask()
    assert (reply.text, reply.stop, reply.usage) == ("hello", "end", None)


def test_the_decoder_does_not_care_where_chunks_end():
    stream = 'event: x\r\ndata: {"a": "é"}\r\n\r\ndata: {"b": 2}\n\n'.encode()
    decoder = Decoder()
    assert [event for byte in stream for event in decoder.feed(bytes([byte]))] == [{"a": "é"}, {"b": 2}]


def test_a_character_split_between_deltas_is_joined(server, client):
    server.respond = lambda request: raw_frames(
        chunk(content="\ud83d"), chunk("stop", content="\ude00 \ud83d")
    )
    assert client.ask().text == "😀 \ufffd"
    assert "".join(client.deltas).encode()


@pytest.mark.parametrize(
    ("event", "usage"),
    [
        (
            {"usage": {"prompt_tokens": 10, "completion_tokens": 2, "prompt_cache_hit_tokens": 6}},
            Usage(4, 2, 6),
        ),
        ({"x_groq": {"usage": {"prompt_tokens": 10, "completion_tokens": 2}}}, Usage(10, 2)),
        ({"usage": {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 50}}, Usage(10, 40)),
    ],
)
def test_usage_is_found_where_each_vendor_puts_it(server, client, event, usage):
    server.respond = lambda request: raw_frames(chunk("stop", content="hi"), event, DONE)
    assert client.ask().usage == usage


def test_reasoning_and_thought_signatures_are_sent_back(server, client):
    signature = {"google": {"thought_signature": "abc"}}
    thinking = [chunk(reasoning_content="Let me "), chunk(reasoning_content="add.")]
    server.respond = lambda request: raw_frames(*thinking, piece(ONE, "add", extra_content=signature), DONE)
    client.ask("hi", step(client.ask()))
    sent = server.requests[1].body["messages"][2]
    assert (sent["reasoning_content"], sent["tool_calls"][0]["extra_content"]) == ("Let me add.", signature)


@pytest.mark.parametrize(
    ("field", "complaint"),
    [
        ("stream_options", "Unrecognized request argument supplied: stream_options"),
        ("response_format", "This response_format type is unavailable now"),
        ("max_tokens", "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."),
    ],
)
def test_an_optional_field_that_is_refused_is_not_sent_again(server, client, field, complaint):
    server.respond = lambda request: http_error(400, complaint) if field in request.body else "ok"
    fields = {"tools": (), "output_schema": {"type": "object"}, "max_tokens": 99}
    assert client.ask(**fields).kind == "transient"
    assert client.ask(**fields).text == "ok"
    assert server.requests[-1].max_tokens == 99


@pytest.mark.parametrize("provider", WIRES)
@pytest.mark.parametrize(
    ("frames", "kind"),
    [
        (["<html>Sign in</html>"], "setup"),
        ([], "transient"),
        ([DONE], "transient"),
        (["data: {broken\n\n", DONE], "transient"),
        ([{"type": "content_block_delta", "choices": [7]}], "transient"),
        ([{"type": "error", "error": {"code": 400, "message": "maximum context length is 8"}}], "overflow"),
    ],
)
def test_nonsense_under_status_200_is_a_fault(server, client, frames, kind):
    server.respond = lambda request: raw_frames(*frames)
    assert client.ask().kind == kind


def test_a_base_url_without_v1_names_the_setting(server):
    with client_of(server.llm(base_url=server.url)) as client:
        assert "llms.default.base_url (most end in /v1)" in client.ask().message


@pytest.mark.parametrize("provider", ["anthropic"])
def test_a_paused_turn_is_sent_back_as_the_last_message(server, client):
    server.respond = lambda request: "ok" if request.steps else say("wait").stopping("pause_turn")
    reply = client.ask()
    assert reply.stop == "pause"
    assert client.ask("hi", step(reply)).text == "ok"


@pytest.mark.parametrize("provider", ["openai"])
def test_a_messages_phase_is_sent_back(server, client):
    item = {
        "type": "message",
        "role": "assistant",
        "phase": "commentary",
        "content": [{"type": "output_text", "text": "x"}],
    }
    server.respond = lambda request: raw_items(item)
    client.ask("hi", step(client.ask()), "more")
    assert server.requests[1].body["input"][1] == item


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (400, [{"error": {"message": "API key not valid. Please pass a valid API key."}}], "setup"),
        (400, {"message": "Your credit balance is too low"}, "quota"),
        (402, "Insufficient Balance", "quota"),
        (400, {"message": "x is not a valid model ID"}, "setup"),
        (400, {"message": "max_tokens: 99999 > 8192, which is the maximum allowed"}, "setup"),
        (400, {"message": "input length and `max_tokens` exceed context limit"}, "overflow"),
        (400, {"message": "the request exceeds the available context size"}, "overflow"),
        (429, {"message": "Too many tokens, please wait"}, "rate_limit"),
        (502, "<html>Bad gateway</html>", "transient"),
        (422, {"detail": [{"loc": ["body"]}]}, "rejected"),
    ],
)
def test_errors_are_classified_by_what_they_say(status, body, kind):
    request = ModelRequest(MODEL, "", ())
    assert classify(Failure.read(status, body), "default", LlmConfig("openai"), request, 100).kind == kind


def test_retry_after_is_read_in_every_form():
    assert retry_after({"retry-after": "2"}) == 2
    assert retry_after({"retry-after-ms": "250", "retry-after": "1"}) == 0.25
    assert retry_after({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}) == 0
    assert retry_after({"retry-after": "Fri, 01 Jan 2999 00:00:00 GMT"}) > 1e9
    assert [retry_after({"retry-after": text}) for text in ("", "soon", "nan", "-1")] == [None] * 4


def on_the_wire(schema):
    return parameters(ToolSchema("kit__tool", "", schema), MODEL)


def test_alternatives_at_a_schemas_root_require_only_what_they_share():
    by_id = {"properties": {"kind": {"const": "id"}, "id": {}}, "required": ["kind", "id"]}
    by_name = {"properties": {"kind": {"const": "name"}}, "required": ["kind"]}
    assert on_the_wire({"oneOf": [by_id, by_name]}) == {
        "type": "object",
        "properties": {"kind": {"anyOf": [{"const": "id"}, {"const": "name"}]}, "id": {}},
        "required": ["kind"],
    }
    assert on_the_wire({"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/a"}}})["properties"] == {}
