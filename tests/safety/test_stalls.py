"""Nothing that a model or a server sends can stall a session. A stall shows here as a timeout."""

import json
import re
import sys
import threading
from contextlib import contextmanager, suppress
from html import escape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from conjure import Runtime
from conjure.cli.server.web import markup
from conjure.effects.arguments import checked_args
from conjure.effects.verdicts import verdict
from conjure.interpreters.archive.scrub import Scrubber
from conjure.interpreters.config.model import McpServerConfig
from conjure.interpreters.models import sse, tool_schemas
from conjure.interpreters.models.chat import ChatReader
from conjure.interpreters.models.faults import Failure
from conjure.interpreters.models.messages import MessagesReader
from conjure.interpreters.models.plain_text import written_calls
from conjure.interpreters.models.sample_json import instance
from conjure.interpreters.tools import text as texts
from conjure.interpreters.tools.schemas import TOO_COMPLEX, adapt
from conjure.kernel import commands as cmd
from conjure.kernel.models import ModelInfo, ToolSchema
from conjure.support.errors import RefusedError
from conjure.support.json_text import Inexact, conform, exact_json
from conjure.support.patterns import Patterns
from conjure.support.spelling import nearest
from conjure.support.steps import Steps
from conjure.support.values import mismatch, schema_problem
from conjure.testing import assert_replays
from conjure.testing.server import ModelServer, call
from tests.kernel.conftest import table  # noqa: F401 (a fixture)
from tests.providers.support import client_of
from tests.safety import flooding_mcp
from tests.tools.conftest import bench, work  # noqa: F401 (fixtures)

pytestmark = pytest.mark.timeout(90)

WORDS = r"^(?!\s)(\w+\s?)+$"
NEARLY_WORDS = "a" * 60 + "!"
EMAIL = (  # zod's
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
COSTLY = "too costly to check"


def doubling(keyword, leaf, levels=30):
    """Each level refers twice to the next."""
    parts = {f"d{n}": {keyword: [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(levels)}
    return {"$defs": {**parts, f"d{levels}": leaf}, "$ref": "#/$defs/d0"}


def nested(key, levels, inner):
    for _ in range(levels):
        inner = {key: inner}
    return inner


UNIONS = doubling("anyOf", {"type": "integer"})
REFUSED = {
    "pattern": ({"pattern": WORDS}, NEARLY_WORDS, "does not match"),
    "long word": ({"pattern": WORDS}, "a" * 20_000 + "!", COSTLY),
    "scan in each try": ({"pattern": "(?=.*x)y"}, "a" * 200_000, COSTLY),
    "back-references": ({"pattern": r"^(a*)*(a*)*\1\2b"}, "a" * 300, COSTLY),
    "counted repeats": ({"pattern": "^((a{1,99}){1,99}){1,99}$"}, "a" * 999 + "!", COSTLY),
    "wide classes": ({"pattern": "(?i)" + "[\x01-\uffff]" * 9000}, "a", COSTLY),
    "many patterns": ({"anyOf": [{"pattern": rf"\w{{15}}{n}"} for n in range(20_000)]}, "a", COSTLY),
    "additionalProperties": (
        {"patternProperties": {WORDS: True}, "additionalProperties": False},
        {NEARLY_WORDS: 1},
        "does not match any of the regexes",
    ),
    "unevaluatedProperties": (
        {"patternProperties": {WORDS: True}, "unevaluatedProperties": False},
        {NEARLY_WORDS: 1},
        "Unevaluated properties",
    ),
    "propertyNames": ({"propertyNames": {"pattern": WORDS}}, {NEARLY_WORDS: 1}, "does not match"),
    "another draft": ({"items": {"$schema": DRAFT_7, "pattern": WORDS}}, [NEARLY_WORDS], "does not match"),
    "unions of another draft": (doubling("anyOf", False) | {"$schema": DRAFT_7}, 1, COSTLY),
    "anyOf": (UNIONS, "a", COSTLY),
    "oneOf": (doubling("oneOf", False), "a", COSTLY),
    "allOf that would pass": (doubling("allOf", True), "a", COSTLY),
    "not": ({"$defs": UNIONS["$defs"], "not": {"$ref": "#/$defs/d0"}}, "a", COSTLY),
    "if": ({"$defs": UNIONS["$defs"], "if": {"$ref": "#/$defs/d0"}}, "a", COSTLY),
    "unevaluatedItems": (doubling("anyOf", True) | {"unevaluatedItems": False}, [1], COSTLY),
    "cycle": ({"$ref": "#"}, 1, "refers to itself"),
    "cycle under not": ({"not": {"$ref": "#"}}, 1, "refers to itself"),
    "cycle in unevaluated": ({"unevaluatedProperties": False, "$ref": "#"}, {}, "refers to itself"),
    "uniqueItems": ({"uniqueItems": True}, [{"n": n % 50_000} for n in range(50_001)], "$: [{'n': 0}"),
    "vast messages": (UNIONS, ["a" * 50] * 10_000, COSTLY),
    "vast tree of errors": ({"items": {"anyOf": [False] * 2000}}, [1] * 5000, "$[0]: 1 is not valid"),
    "required": ({"items": {"required": list(map(str, range(9999)))}}, [{}] * 9999, "'0' is a required"),
    "a reference to nothing": ({"$ref": "#/$defs/gone"}, 1, "leads nowhere"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REFUSED)
def test_a_check_ends_with_a_named_failure(name):
    schema, value, expected = REFUSED[name]
    problem = mismatch(value, schema)
    assert expected in problem and len(problem) <= 300


@pytest.mark.slow
@pytest.mark.parametrize("name", ["long word", "anyOf", "cycle"])
def test_the_kernel_refuses_such_a_reply_and_verify_agrees(table, name):  # noqa: F811
    schema, value, expected = REFUSED[name]
    t = table()
    child = t.spawn(initial_message="go", output_schema=schema)
    outcome = t.do(cmd.Send(child, "caller", value))
    assert not outcome["ok"] and expected in str(outcome)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pattern", "anyOf"])
def test_a_model_that_wrote_such_a_schema_is_told_why_its_helper_failed(tmp_path, name):
    schema, value, expected = REFUSED[name]

    def model(request):
        if request.system.rpartition("\n")[2] != "boss":
            return json.dumps(value)
        if request.results:
            return json.dumps(request.results[0].json)
        return call("Call", spec={"role_prompt": "helper", "output_schema": schema}, body="Go.")

    with ModelServer(model) as server:
        config = {"llms": {"default": server.llm("openai_compatible")}, "root": {"role_prompt": "boss"}}
        with Runtime.from_config(config, store_dir=tmp_path) as rt:
            assert expected in rt.ask("root", "Go.", timeout_s=80)
    assert_replays(rt.session_dir)


@pytest.mark.slow
def test_arguments_that_could_not_be_checked_are_refused():
    schema = {"$defs": UNIONS["$defs"], "properties": {"a": {"$ref": "#/$defs/d0"}}}
    with pytest.raises(RefusedError, match=COSTLY):
        checked_args({"a": "x"}, schema, "tool")


def test_what_a_check_spends_does_not_depend_on_what_is_cached():
    def spent():
        patterns = Patterns(steps := Steps(10**6))
        assert patterns.search("^unseen(?!x)", "unseen") and patterns.search("^unseen$", "unseen")
        return steps.left

    assert spent() == spent()


def test_a_schema_is_itself_checked_within_a_bound():
    assert schema_problem({"pattern": "(?i)" + "[\x01-\uffff]" * 9000}) is None
    assert "too large" in schema_problem({"pattern": f"{'a' * 900_000}b|{'a' * 900_000}c"})
    assert "too deeply" in schema_problem(nested("items", 140, {}))
    assert "$.type: " in schema_problem({"type": [{"n": n} for n in range(50_000)]})
    assert "not a 'regex'" in schema_problem({"patternProperties": {"(?<=a+)b": {}}})


@pytest.mark.slow
def test_large_honest_values_pass():
    person = {
        "properties": {"email": {"pattern": EMAIL}, "city": {"enum": [f"city {n}" for n in range(3000)]}},
        "unevaluatedProperties": False,
    }
    people = [{"email": f"first.last{n}@mail.example.org", "city": "city 2999"} for n in range(20_000)]
    assert mismatch(people, {"items": person, "uniqueItems": True}) is None
    assert "$[1].email" in mismatch([people[0], {"email": "a..b@example.org"}], {"items": person})
    kinds = [{"properties": {"kind": {"const": n}, "text": {"type": "string"}}} for n in range(30)]
    assert mismatch([{"kind": 29, "text": "Some words."}] * 3000, {"items": {"oneOf": kinds}}) is None
    assert mismatch("QUJD" * 2_000_000, {"pattern": "^(?:[A-Za-z0-9+/]{4})*$"}) is None
    assert mismatch("word " * 1_000_000, {"pattern": r"^(?!\s*$).+$"}) is None
    assert mismatch("word " * 20_000, {"pattern": WORDS}) is None
    assert schema_problem({"properties": {f"p{n}": person | {"properties": {}} for n in range(3000)}}) is None


def test_a_deep_value_of_a_recursive_union_passes():
    kinds = [{"properties": {"op": {"const": op}, "of": {"$ref": "#"}}} for op in "+-*/"]
    value = {}
    for _ in range(95):
        value = {"op": "/", "of": value}
    assert mismatch(value, {"anyOf": kinds}) is None


KEYS = st.sampled_from(["a", "b", "ab"])
VALUES = st.recursive(
    st.sampled_from([None, True, False, 0, 2, 2.0, 2.5, "a", "2"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner),
    max_leaves=5,
)


def _schemas(inner):
    ones = "not if then else items contains additionalProperties unevaluatedProperties unevaluatedItems"
    keywords = [
        (st.sampled_from(ones.split()), inner),
        (
            st.sampled_from(["allOf", "anyOf", "oneOf", "prefixItems"]),
            st.lists(inner, min_size=1, max_size=2),
        ),
        (
            st.sampled_from(["properties", "patternProperties", "dependentSchemas"]),
            st.dictionaries(KEYS, inner),
        ),
        (st.just("type"), st.sampled_from(["object", "array", "integer"])),
        (st.just("enum"), st.lists(VALUES, max_size=2)),
        (st.just("const"), VALUES),
    ]
    return st.lists(st.one_of(st.tuples(*pair) for pair in keywords), max_size=3).map(dict)


@pytest.mark.slow
@settings(max_examples=300, deadline=None)
@given(_schemas(st.recursive(st.booleans(), _schemas, max_leaves=5)), VALUES)
def test_the_check_agrees_with_jsonschema(schema, value):
    assert (mismatch(value, schema) is None) == Draft202012Validator(schema).is_valid(value)


FORMS = (
    "{}{} (?:{}|{}) ({}){} (?={}){} (?!{}){} (?<={}){} (?<!{}){} (?i:{}){} (?:{})*{} (?:{})+?{} ({}){{2,3}}{}"
)
PATTERNS = st.recursive(
    st.sampled_from(["a", "b", ".", "[^a]", r"\b", "^", "$", r"\1", "a*", "b+?", "a{2}", "a*+", "(?>a|ab)"]),
    lambda inner: st.builds(str.format, st.sampled_from(FORMS.split()), inner, inner),
    max_leaves=6,
)


@pytest.mark.slow
@settings(max_examples=500, deadline=None)
@given(PATTERNS, st.text("abA ", max_size=6))
def test_the_matcher_agrees_with_python(pattern, text):
    try:
        expected = bool(re.search(pattern := f"(?=){pattern}", text))
    except re.error:
        assume(False)
    assert Patterns(Steps(10**6)).search(pattern, text) == expected


@pytest.mark.slow
def test_a_servers_schema_is_flattened_within_a_bound():
    own = {"type": "object", "properties": {"a": {"type": "integer"}}}
    assert adapt(flooding_mcp.BOMB) == own | {"description": TOO_COMPLEX}
    assert adapt(nested("items", 2000, {}))["description"] == TOO_COMPLEX
    tool = ToolSchema("kit__tool", "", {"$defs": {"d": {"anyOf": [{"$ref": "#/$defs/d"}] * 500}}} | own)
    tool.parameters["$ref"] = "#/$defs/d"
    shown = tool_schemas.parameters(tool, ModelInfo("default/m", "default", "m", "openai"))
    assert shown["properties"] == own["properties"] and "$ref" not in shown
    honest = {"oneOf": [{"properties": {"kind": {"const": n}, f"p{n}": {}}} for n in range(500)]}
    assert len(adapt(honest)["properties"]) == 501


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [{"$ref": "#"}] * 50},
        {"type": "array", "minItems": 9999, "items": {"$ref": "#"}},
        {"type": "object", "required": list("abcdefghij"), "additionalProperties": {"$ref": "#"}},
    ],
)
def test_the_offline_stand_in_builds_no_vast_value(schema):
    assert instance(schema, "text") == "text"


@pytest.mark.slow
def test_json_is_looked_for_in_linear_time():
    assert "not valid JSON" in conform('``` "a' * 200_000, {"type": "object"})[1]
    assert conform('```\n"draft"\n```\n```\n"say "hi""\n```', {"enum": ["draft"]})[1]
    with pytest.raises(Inexact):
        exact_json("1e99999999999999999999")
    padding = " " * 4_000_000
    assert len(written_calls(padding + '{"name":"T"}' * 60_000, ["T"])[1]) == 60_000


@pytest.mark.parametrize("marks", ["\n", ". ", "-\n"])
def test_a_verdict_is_read_in_linear_time(marks):
    assert verdict(f"No. It fails{marks * 300_000}here") is False
    assert verdict(f"No. It fails{marks * 300_000}**Wait**, it passes") is None


def test_an_errors_code_is_read_in_linear_time():
    assert Failure.read(400, {"code": "a" * 1_000_000}).as_reply() is None


@pytest.mark.slow
def test_a_name_is_found_among_many_that_are_slow_to_compare():
    names = [f"{'ab' * 45}{n}" for n in range(40_000)]
    assert nearest("aabb" * 25, [*names, "aabb" * 24]) == "aabb" * 24


@pytest.mark.slow
def test_the_scrubber_takes_linear_time():
    scrubber, token = Scrubber([], {}), f"eyJ{'a' * 12}.eyJ{'b' * 12}.c"
    for noise in ("eyJ-" * 300_000, "-----BEGIN " + "PRIVATE KEY" * 100_000):
        assert scrubber.text(f"{noise} id-{token}") == f"{noise} id-[secret]"
    assert len(scrubber.value({f"sk-{n:020}": n for n in range(30_000)})) == 30_000


@pytest.mark.slow
def test_an_edit_takes_linear_time():
    assert not texts.occurrences("\n" * 3_000_000, "\n" * 100_000 + "x")
    line = ("a" + "." * 49) * 300_000
    assert texts.replace(line, texts.occurrences(line, "a"), "b") == line.replace("a", "b")


@pytest.mark.slow
def test_a_stream_is_read_in_linear_time():
    def chat(pieces):
        reader = ChatReader(lambda _: None)
        for piece in pieces:
            reader.feed({"choices": [{"delta": {"tool_calls": [piece]}}]})
        return reader.content()[1]

    pieces = ['{"a": "\\"', *["{}" * 20] * 100_000, '"}', "{}"]
    first, second = chat({"function": {"name": "T", "arguments": piece}} for piece in pieces)
    assert (first.arguments, second.arguments) == ("".join(pieces[:-1]), "{}")
    named = [{"id": str(n), "function": {"name": "T"}} for n in range(80_000)]
    assert (
        chat([*named, *[{"id": "0", "function": {"arguments": "1"}}] * 80_000])[0].arguments == "1" * 80_000
    )

    reader = MessagesReader(lambda _: None)
    reader.feed({"type": "content_block_start", "content_block": {"type": "text", "text": ""}})
    for _ in range(400_000):
        reader.feed({"type": "content_block_delta", "delta": {"type": "citations_delta", "citation": {}}})
    assert len(reader.blocks[0]["citations"]) == 400_000

    lines = b'data: {"a": [\n' + (b"data: " + b"1," * 2000 + b"\n") * 1900 + b"data: 1]}\n\n"
    (event,) = sse.Decoder().feed(lines)
    assert len(event["a"]) == 3_800_001


@pytest.mark.slow
@pytest.mark.parametrize(
    ("language", "text"), [("js", '"\\' * 24_000), ("md", "\n" * 49_000)], ids=["js", "md"]
)
def test_code_that_is_slow_to_colour_is_shown_plain(language, text):
    assert markup.code(text, language) == f"<pre><code>{escape(text)}</code></pre>"
    assert '<span class="t-k">def</span>' in markup.code(f"def {language}(): ...", "python")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tool", "timeout_s", "expected"),
    [
        ("line", 60, "more than"),
        ("pings", 60, "read no answer"),
        ("blanks", 1, "no answer in 1 s"),
        ("notices", 1, "no answer in 1 s"),
    ],
)
def test_an_mcp_server_that_never_stops_writing_is_stopped(bench, tool, timeout_s, expected):  # noqa: F811
    server = McpServerConfig(sys.executable, ("-S", flooding_mcp.__file__), timeout_s=timeout_s)
    assert expected in bench(mcp_servers={"kit": server}).error(f"kit__{tool}")


@pytest.mark.slow
def test_an_mcp_server_that_reads_the_answers_may_ask_without_limit(bench):  # noqa: F811
    server = McpServerConfig(sys.executable, ("-S", flooding_mcp.__file__, "--polite"))
    assert bench(mcp_servers={"kit": server}).error("kit__pings") == "Not here"


@contextmanager
def endless_server(status, kind="application/json", piece=b"x" * 2**20):
    """It greets and lists as an MCP server. Any other answer has 200 pieces, and must not all be read."""
    finished = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            is_endless = request.get("method") == "tools/call" or "jsonrpc" not in request
            is_asked = "id" in request and "method" in request
            self.send_response(status if is_endless else 200 if is_asked else 202)
            self.send_header("content-type", kind if is_endless else "application/json")
            self.end_headers()
            if is_endless:
                with suppress(OSError):
                    for _ in range(200):
                        self.wfile.write(piece)
                    finished.append(request)
            elif is_asked:
                answer = {"jsonrpc": "2.0", "id": request["id"], **flooding_mcp.answer(request)}
                self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
    assert not finished


@pytest.mark.slow
@pytest.mark.parametrize("status", [200, 500])
def test_an_mcp_result_over_http_is_bounded(bench, status):  # noqa: F811
    with endless_server(status) as url:
        assert "more than" in bench(mcp_servers={"kit": McpServerConfig(url=url)}).error("kit__line")


@pytest.mark.slow
def test_an_mcp_servers_requests_over_http_are_bounded(bench):  # noqa: F811
    pings = "".join(f"data: {line}\n\n" for line in flooding_mcp.FLOODS["pings"].splitlines())
    with endless_server(200, "text/event-stream", pings.encode()) as url:
        server = McpServerConfig(url=url, timeout_s=30)
        assert "read no answer" in bench(mcp_servers={"kit": server}).error("kit__pings")


@pytest.mark.slow
@pytest.mark.parametrize("provider", ["anthropic", "openai_compatible"])
def test_a_providers_error_body_is_bounded(provider):
    with endless_server(500) as url:
        entry = {"provider": provider, "model": "m", "base_url": url, "api_key_env": "KEY"}
        with client_of(entry, {"KEY": "a-test-key"}) as client:
            assert "answered 500" in client.ask().message


ENDLESS_LISTING = """
import json, sys
for request in map(json.loads, sys.stdin):
    tools = [{"name": f"t{n}", "inputSchema": {"type": "object"}} for n in range(int(sys.argv[1]))]
    about = {"name": "a", "version": ""}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": about}
    result = {"initialize": hello, "tools/list": {"tools": tools, "nextCursor": "1"}}.get(request["method"])
    body = {"result": result} if result else {"error": {"code": -32601, "message": "Not here"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}), flush=True)
"""


@pytest.mark.parametrize(("page", "expected"), [(1, "did not end in 100 pages"), (5001, "over 5,000 tools")])
def test_an_endless_listing_is_an_error_and_not_a_shorter_list(bench, page, expected):  # noqa: F811
    server = McpServerConfig(sys.executable, ("-S", "-c", ENDLESS_LISTING, str(page)))
    assert expected in bench(mcp_servers={"kit": server}).listing("kit").error


def test_a_glob_of_many_stars_is_one_walk(bench, work):  # noqa: F811
    (folder := work.joinpath(*"abcdefghij")).mkdir(parents=True)
    (folder / "x").touch()
    assert bench().ok("Glob", pattern="**/" * 600 + "x") == "a/b/c/d/e/f/g/h/i/j/x"
    assert "Shorten it" in bench().error("Glob", pattern="**/" * 2000)
