import pytest

from conjure.testing.server import ModelServer, call, http_error, say
from tests.cli.shell import conjure, report, write_config
from tests.providers.support import WIRES

ROOT = {"role_prompt": "x"}


def able(request):
    if request.results:
        return f"It is {request.results[0].text}."
    if request.tools:
        return call("check__door_code", room="51").thinking("17 times 3 is 51.")
    if "colours" in request.last_user:
        return say({"colours": ["red", "yellow", "blue"]})
    return "ready" if "ready" in request.last_user else "one, two, " * 200


@pytest.mark.slow
def test_each_model_is_tried_for_no_more_than_was_shown():
    with ModelServer(able) as server:
        write_config(llms={name: server.llm(name) for name in WIRES}, root=ROOT)
        assert conjure("check").stdout and not server.requests
        shown = conjure("check", "--live")
    assert "3 models. This costs at most $0.26" in shown.stderr and server.cost < 0.26
    assert shown.stdout.count("| ok |") == 15 and shown.stdout.count("thinking was accepted back") == 3
    assert server.rejected == [] and "anthropic 2." in shown.stdout


@pytest.mark.parametrize(
    ("fault", "failed"),
    [
        (lambda request: request.tools and "I have no tools.", ["tool call", "second step"]),
        (lambda request: request.results and http_error(400, "Bad thought."), ["second step"]),
        (lambda request: "colours" in request.system and "Red.", ["structured output"]),
        (lambda request: "Count" in request.last_user and say("one " * 99).stopping("stop"), ["cut-off"]),
    ],
)
def test_each_check_can_fail(fault, failed):
    with ModelServer(lambda request: fault(request) or able(request)) as server:
        write_config(llms={"default": server.llm()}, root=ROOT)
        found = report("check", "--live", code=1)
    assert [one["check"] for one in found["live"] if not one["ok"]] == failed
    assert not found["ok"] and found["cost_usd"] == pytest.approx(server.cost)


def test_a_wrong_key_is_tried_once_and_is_not_in_the_table(monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-the-wrong-key")
    with ModelServer(key="another") as server:
        write_config(llms={"default": server.llm(api_key_env="MY_KEY")}, root=ROOT)
        shown = conjure("check", "--live", code=1)
    assert "Check the key in MY_KEY" in shown.stdout and "sk-the-wrong-key" not in shown.output
    assert len(server.rejected) == 1 and shown.stdout.count("not tried") == 4


def test_a_stand_in_is_not_called_a_working_model():
    write_config(llms={"default": {"provider": "offline"}}, root=ROOT)
    assert "no real one" in conjure("check", "--live", code=2).stderr
