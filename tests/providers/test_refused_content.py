"""One message that a provider refuses must not end the conversation."""

import json

import pytest

from conjure import AgentFailed, tool
from conjure.kernel.events import Compacted, Withheld
from conjure.testing.server import ModelServer, call, http_error, refusal, say
from tests.providers.support import ask, assert_verifies, logged, start

REJECTED = http_error(400, "Input may be unsafe.")


def sent(request):
    return json.dumps(request.body)


@pytest.mark.parametrize(
    ("provider", "refused"),
    [
        ("anthropic", REJECTED),
        ("anthropic", refusal("other", "No.")),
        ("openai", REJECTED),
        ("openai", say("No.").stopping("content_filter")),
    ],
)
def test_later_messages_are_answered_without_the_refused_ones(provider, refused):
    def respond(request):
        return refused if "POISON" in sent(request) else "ok"

    with ModelServer(respond) as server, start(server.llm(provider)) as rt:
        assert ask(rt, "First.") == "ok"
        for text in ("POISON", "More POISON"):
            with pytest.raises(AgentFailed):
                ask(rt, text)
        assert ask(rt, "Harmless.") == "ok"
        before = len(server.requests)
        assert ask(rt, "Last.") == "ok" and len(server.requests) == before + 1
    last = sent(server.requests[-1])
    assert "First." in last and "Harmless." in last and last.count("The provider refused") == 2
    assert server.rejected == []
    assert_verifies(rt)


def test_a_refused_tool_result_is_left_out_of_the_next_turn_but_fails_its_own():
    @tool
    def page() -> str:
        """Returns a page."""
        return "POISON"

    def respond(request):
        if "POISON" in sent(request):
            return REJECTED
        return "ok" if "Again." in sent(request) else call("web__page")

    root = {"toolkits": ["web"]}
    with ModelServer(respond) as server, start(server.llm(), root, toolkits={"web": [page]}) as rt:
        with pytest.raises(AgentFailed, match="unsafe"):
            ask(rt, "Read it.")
        assert not logged(rt, Withheld) and ask(rt, "Again.") == "ok"
    assert "This call succeeded." in sent(server.requests[-1])
    assert "Read it." in sent(server.requests[-1]) and server.rejected == []
    assert_verifies(rt)


def test_a_message_is_not_lost_to_a_rejection_that_had_another_cause():
    answers = iter([*[http_error(400, "Bad field")] * 3, "ok"])
    with ModelServer(lambda request: next(answers)) as server, start(server.llm()) as rt:
        for text in ("The task.", "Try again."):
            with pytest.raises(AgentFailed, match="Bad field"):
                ask(rt, text)
        assert ask(rt, "It is mended.") == "ok"
    assert ["The task." in sent(one) for one in server.requests] == [True, True, False, True]
    assert_verifies(rt)


def test_a_refused_message_does_not_come_back_with_a_summary():
    def respond(request):
        return REJECTED if "POISON" in sent(request) else "word " * 150

    with ModelServer(respond) as server, start(server.llm(context_window=2_000)) as rt:
        with pytest.raises(AgentFailed):
            ask(rt, "POISON")
        for number in range(15):
            ask(rt, f"Question {number}.")
    assert logged(rt, Compacted) and sum("POISON" in sent(one) for one in server.requests) == 2
    assert_verifies(rt)
