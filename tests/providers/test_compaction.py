"""Long conversations in a small window. The server rejects overflows and unpaired calls."""

import re
import shutil

import pytest

from conjure import Runtime, tool
from conjure.kernel import commands as cmd
from conjure.kernel.events import CallFailed, Compacted
from conjure.kernel.models import Fault
from conjure.testing.server import ModelServer, call, calls, hang
from tests.config.place import place
from tests.kernel.table import Table
from tests.providers.support import ask, assert_verifies, logged, start

__all__ = ["place"]


@tool
def fetch(size: int) -> str:
    """Returns that many characters."""
    return "start " + "word " * (size // 5) + "end"


KIT = {"kit": [fetch]}


def summarising(request):
    return request.system.startswith("Summarise")


def remember(request):
    """Knows the password only as long as the request holds it somewhere."""
    known = "swordfish" if any("swordfish" in message.text for message in request.messages) else "lost"
    if summarising(request) or request.turn_steps or "fetch" not in request.last_user:
        return f"The password is {known}." if summarising(request) else known.upper()
    return calls(call("kit__fetch", size=600), call("kit__fetch", size=300))


# The full thousand take too long for the default suite.
@pytest.mark.slow
@pytest.mark.parametrize("count", [120, pytest.param(1000, marks=pytest.mark.real)])
def test_many_turns_in_8k_across_a_crash(count):
    def turns(rt, numbers):
        for n in numbers:
            assert (
                ask(rt, f"Turn {n}: {'fetch' if n % 20 == 0 else 'chat'}. {'padding ' * 25}") == "SWORDFISH"
            )

    with ModelServer(remember, context_window=8192) as server:
        with start(server.llm(), {"toolkits": ["kit"]}, toolkits=KIT) as rt:
            ask(rt, "The password is swordfish.")
            turns(rt, range(count // 2))
            # The copy is what a SIGKILL in the middle of a compaction would leave.
            server.respond = lambda request: hang() if summarising(request) else remember(request)
            rt.send("root", "padding " * 2000)
            server.wait_for(lambda: summarising(server.requests[-1]))
            shutil.copytree(rt.session_dir, crashed := rt.session_dir.with_name("crashed"))
        server.respond = remember
        with Runtime.resume(crashed, toolkits=KIT) as rt:
            assert rt.wait_settled(timeout_s=120) == "done"
            turns(rt, range(count // 2, count))
    assert server.rejected == []
    assert count // 100 < len(logged(rt, Compacted)) < count // 10
    assert rt.total_cost() >= server.cost
    assert_verifies(rt)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("provider", "believed"), [("anthropic", None), ("openai", 100_000), ("ollama", None)]
)
def test_an_overflow_error_compacts_when_the_window_is_not_known(provider, believed):
    with (
        ModelServer(remember, context_window=2000) as server,
        start(
            server.llm(provider, context_window=believed), {"toolkits": ["kit"], "tools": []}, toolkits=KIT
        ) as rt,
    ):
        ask(rt, "The password is swordfish.")
        assert [ask(rt, "fetch") for _ in range(15)] == ["SWORDFISH"] * 15
    assert {event.fault.kind for event in logged(rt, CallFailed)} == {"overflow"}
    assert logged(rt, Compacted)
    assert rt.total_cost() == server.cost
    assert_verifies(rt)


def test_two_megabytes_become_an_excerpt_and_a_handle():
    def respond(request):
        if not request.steps:
            return call("kit__fetch", size=2_000_000)
        if request.steps == 1:
            handle = re.search(r'handle="(.+?)"', request.results[0].text)[1]
            return call("ReadOutput", handle=handle, offset=1_999_990)
        return request.results[0].text

    with (
        ModelServer(respond, context_window=8192) as server,
        start(server.llm(), {"toolkits": ["kit"]}, toolkits=KIT) as rt,
    ):
        assert "word end" in ask(rt)
    assert server.requests[1].results[0].text.startswith("start word")
    assert server.rejected == []


def test_a_text_that_overflows_made_shorter_does_not_grow_back():
    t = Table(role_prompt="model", tools=["Read"])
    t.do(cmd.Send("@user", "root", "word " * 40_000))
    for _ in range(2):
        began = t.begin_call("root")
        t.do(cmd.FailCall(began.call, began.attempt, Fault("overflow", "too long")))
    t.says("root", "ok")
    accepted = t.planner.last_request.messages
    t.do(cmd.Send("@user", "root", "more"))
    t.says("root", "ok")
    assert "characters left out" in accepted[0].text
    assert t.planner.last_request.messages[0] == accepted[0]
    t.check()
