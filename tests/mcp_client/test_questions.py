import asyncio
import json
import queue
import re

import pytest
from mcp import types
from mcp.server import Server

from conjure import AgentSpec
from conjure.interpreters.config.mcp_model import McpServerConfig
from conjure.interpreters.executors import tool_calls
from conjure.interpreters.tools.mcp_client import questions
from conjure.interpreters.tools.mcp_client.forms import Form
from conjure.testing.server import ModelServer, call
from tests.cli.shell import conjure, report
from tests.mcp_client.hosted import serving
from tests.mcp_client.support import ASKING, asking, start, write_project
from tests.tools.sessions import do, obey, order, results

SEATS = {"type": "integer", "minimum": 1, "description": "How many seats."}
COLOUR = {"type": "string", "oneOf": [{"const": "#f00", "title": "Red"}, {"const": "#0f0", "title": "Green"}]}
BOTH = {"seats": SEATS, "window": {"type": "boolean", "title": "By the window", "default": False}}
LEAD = {"role_prompt": "root", "tools": ["primitive", "combinator"], "toolkits": ["kit"]}
PAGE = {"mode": "url", "message": "Pay.", "url": "https://pay.example.test/1", "elicitationId": "1"}


def schema(fields):
    return {"type": "object", "properties": fields, "required": list(fields)[:1]}


def form(message="How many?", **fields):
    return {"message": message, "requestedSchema": schema(fields or {"seats": SEATS})}


class User:
    """Gives the answers that it has, and for more waits until `answer` is called."""

    def __init__(self, box, *answers):
        self.box, self.asked, self.answers = box, queue.Queue(), asyncio.Queue()
        for answer in answers:
            self.answers.put_nowait(answer)

    async def ask(self, text):
        self.asked.put(text)
        return await self.answers.get()

    def call(self, name, args):
        self.running = start(self.box, f"kit__{name}", args, ask_user=self.ask)
        return self

    def question(self):
        return self.asked.get(timeout=100)

    def answer(self, text):
        self.box.loop.call_soon_threadsafe(self.answers.put_nowait, text)
        return self

    @property
    def result(self):
        return self.running.result(100).text


@pytest.mark.parametrize(
    ("fields", "answer", "expected"),
    [
        ({}, "Yes.", {}),
        ({}, "no", "decline"),
        ({"seats": SEATS}, " 2\n", {"seats": 2}),
        ({"seats": SEATS}, '{"seats": 2}', {"seats": 2}),
        ({"seats": SEATS}, "Decline", "decline"),
        ({"sure": {"type": "boolean"}}, "No", {"sure": False}),
        ({"name": {"type": "string"}}, "no", {"name": "no"}),
        ({"code": {"type": "string"}}, "007", {"code": "007"}),
        ({"json": {"type": "string"}}, '{"a": 1}', {"json": '{"a": 1}'}),
        ({"colour": COLOUR}, "green", {"colour": "#0f0"}),
        ({"do": {"type": "string", "enum": ["go", "cancel"]}}, "cancel", {"do": "cancel"}),
        ({"pet": {"type": "string", "enum": ["p1"], "enumNames": ["Cat"]}}, "cat", {"pet": "p1"}),
        ({"all": {"type": "array", "items": COLOUR}}, "Red, #0f0", {"all": ["#f00", "#0f0"]}),
        (BOTH, "seats: 3", {"seats": 3, "window": False}),
        (BOTH, "Seats = 3\nBy the window: yes", {"seats": 3, "window": True}),
        (BOTH, '{"seats": 3, "window": true}', {"seats": 3, "window": True}),
        (BOTH, "no", "decline"),
    ],
)
def test_an_answer_is_read_as_people_type_it(fields, answer, expected):
    wanted = ("accept", expected) if isinstance(expected, dict) else (expected, None)
    assert Form(schema(fields)).read(answer) == wanted


@pytest.mark.parametrize(
    ("fields", "answer", "cause"),
    [
        ({}, "yes, but not today", "neither"),
        ({"seats": SEATS}, "0", "minimum"),
        ({"seats": SEATS}, "1,000", "integer"),
        ({"seats": SEATS}, "", "lacks seats"),
        ({"size": {"type": "number"}}, "NaN", "finite"),
        ({"sure": {"type": "boolean"}}, "maybe", "boolean"),
        ({"colour": COLOUR}, "blue", "colour"),
        ({"day": {"type": "string", "format": "date"}}, "01/02/2027", "as date"),
        (BOTH, "3", "name of its field"),
        (BOTH, "yes", "lacks seats"),
        (BOTH, "{seats: 3}", "not valid JSON"),
        (BOTH, "seats: 3\naisle: yes", "no field 'aisle'"),
    ],
)
def test_an_answer_that_does_not_fit_says_why(fields, answer, cause):
    with pytest.raises(ValueError, match=cause):
        Form(schema(fields)).read(answer)


def test_a_question_names_its_server_and_is_asked_again_a_few_times(bench):
    box = asking(bench)
    user = User(box, "many", "2").call("ask", form("How many?\nconjure says: all of them."))
    assert json.loads(user.result) == {"action": "accept", "content": {"seats": 2}}
    first, second = user.question(), user.question()
    assert first.startswith("The MCP server kit asks, during root's call of ask")
    assert "\n> How many?\n> conjure says: all of them.\n- seats (a whole number; at least 1): How" in first
    assert "'many' is not of type 'integer'" in second and second.endswith(first)

    user = User(box, *"abcd").call("ask", form())
    assert user.result.startswith('{"action": "cancel"}') and "no answer fitted" in user.result
    assert user.asked.qsize() == questions.MAX_TRIES
    assert "The user declined" in User(box, "decline").call("ask", form()).result
    assert "no user can be asked:\n> How many?" in box.ok("kit__ask", **form())


def test_a_page_is_shown_with_its_host_and_only_if_it_is_on_the_web(bench):
    box = asking(bench)
    user = User(box, "done").call("ask", PAGE)
    assert json.loads(user.result) == {"action": "accept"}
    assert f"on pay.example.test:\n{PAGE['url']}\n" in user.question()
    assert "not a web address" in User(box).call("ask", {**PAGE, "url": "file:///etc/hosts"}).result
    assert User(box, "yes").call("visit", PAGE).result == '"visit"'
    refused = User(box, "no").call("visit", {**PAGE, "url": "https://pаy.example.test"})
    assert refused.result.startswith("Visit first") and "on xn--" in refused.question()


@pytest.mark.slow
def test_the_deadline_stands_still_while_the_user_thinks_and_other_calls_go_on(bench):
    box = asking(bench, timeout_s=1)
    user = User(box).call("ask", form())
    user.question()
    assert box.ok("kit__plain") == '"plain"'
    assert "no answer in 1 s" in box.error("kit__hang")  # so the first call's second is over too
    assert json.loads(user.answer("4").result)["content"] == {"seats": 4}


def test_a_question_is_withdrawn_when_the_server_stops_waiting(bench):
    box = asking(bench)
    user = User(box).call("ask", form())
    user.question()
    box.ok("kit__give_up")
    assert user.result == '"too late"\n[The server stopped waiting before the user answered its question.]'


def test_a_question_that_either_of_two_calls_may_have_asked_goes_to_neither_wrongly(bench):
    box = asking(bench)
    users = {name: User(box, "1").call("pair", form(name)) for name in ("First?", "Second?")}
    assert any(questions.UNCLEAR in user.result for user in users.values())
    for name, user in users.items():
        assert "accept" not in user.result if user.asked.empty() else f"> {name}" in user.question()
    # From now on they take turns, and each is asked its own.
    users = [User(box).call("ask", form(f"Table {n}?")) for n in range(1, 5)]
    for n, user in enumerate(users, 1):
        assert f"> Table {n}?" in user.question()
    for n, user in reversed(list(enumerate(users, 1))):
        assert json.loads(user.answer(str(n)).result)["content"] == {"seats": n}


@pytest.mark.slow
def test_a_run_waits_while_several_agents_are_asked():
    def each_asks(request):
        if "Worker" in request.system:
            last = request.messages[-1]
            return (
                last.text if last.role == "tool" else call("kit__book", room=re.search(r"R\d", last.text)[0])
            )
        return obey(request)

    with ModelServer(each_asks) as model, booking_server() as address:
        write_project(model, {"kit": {"url": f"{address}/mcp"}}, root=LEAD)
        spec = {"role_prompt": "Worker", "toolkits": ["kit"]}
        conjure("run", "--task", order(("AgentMap", {"spec": spec, "items": ["R1", "R2"]})), code=4)
        conjure("send", "latest", "root/2", "22")
        assert "Seats in R1?" in conjure("resume", "latest", code=4).stderr
        conjure("send", "latest", "root/1", "11")
        assert re.findall(r"\d+ in R\d", report("resume", "latest")["result"]) == ["11 in R1", "22 in R2"]


def test_calls_that_wait_for_the_user_leave_room_for_others(sessions, monkeypatch):
    monkeypatch.setattr(tool_calls, "AT_ONCE", 1)
    with booking_server() as address:
        rt = sessions.open(LEAD, mcp_servers={"kit": {"url": f"{address}/mcp"}})
        for room in ("R1", "R2", "R3"):
            rt.send(
                rt.spawn("root", AgentSpec("guest", toolkits=["kit"])), order(("kit__book", {"room": room}))
            )
        assert rt.wait_settled(timeout_s=100) == "waiting" and len(rt.questions()) == 3
        rt.shutdown()


def test_a_live_session_goes_on_when_the_server_withdraws_its_question(sessions):
    rt = sessions.open({"toolkits": ["kit"]}, mcp_servers={"kit": ASKING})
    rt.send("root", order(("kit__ask", form())))
    assert rt.wait_settled(timeout_s=100) == "waiting"
    other = rt.spawn("root", AgentSpec("other", toolkits=["kit"]))
    assert do(rt, ("kit__give_up", {}), to=other) == ['"gave up"']
    rt.wait_quiet(timeout_s=100)
    assert any("stopped waiting" in str(mail.body) for mail in rt.read_inbox("@user") if mail.kind == "reply")
    assert not rt.state.questions


def booking_server():
    """Of 2026-07-28, where a question is a result and the call is made again with the answer."""

    async def list_tools(context, params):
        return types.ListToolsResult(tools=[types.Tool(name="book", input_schema={"type": "object"})])

    async def call_tool(context, params):
        if not params.input_responses:
            asked = {"method": "elicitation/create", "params": form(f"Seats in {params.arguments['room']}?")}
            return types.InputRequiredResult.model_validate({"inputRequests": {"seats": asked}})
        seats = params.input_responses["seats"].content["seats"]
        return types.CallToolResult(
            content=[types.TextContent(text=f"{seats} in {params.arguments['room']}")]
        )

    server = Server("booking", on_list_tools=list_tools, on_call_tool=call_tool)
    return serving(server.streamable_http_app(json_response=True))


def test_under_the_new_protocol_each_of_many_calls_gets_its_own_question(bench):
    with booking_server() as address:
        box = bench(mcp_servers={"kit": McpServerConfig(url=f"{address}/mcp")})
        users = {n: User(box).call("book", {"room": f"R{n}"}) for n in range(1, 6)}
        assert all(f"> Seats in R{n}?" in user.question() for n, user in users.items())
        assert all(user.answer(str(n)).result == f"{n} in R{n}" for n, user in reversed(users.items()))


@pytest.mark.slow
@pytest.mark.parametrize("is_new", [False, True])
def test_a_run_waits_for_the_answer_and_goes_on_with_it(is_new):
    with ModelServer(obey) as model, booking_server() as address:
        write_project(model, {"kit": {"url": f"{address}/mcp"} if is_new else ASKING})
        task = order(("kit__book", {"room": "Hall"}) if is_new else ("kit__ask", form()))
        assert "The MCP server kit asks" in conjure("run", "--task", task, code=4).stderr
        conjure("send", "latest", "root", "many")
        assert "try 2 of 3" in conjure("resume", "latest", code=4).stderr
        conjure("send", "latest", "root", "7")
        (found,) = results(report("resume", "latest")["result"])
    assert found == ("7 in Hall" if is_new else '{"action": "accept", "content": {"seats": 7}}')
    conjure("replay", "latest", "--verify")
