import pytest

from conjure import USER, Runtime
from conjure.interpreters.records.fork import fork
from conjure.testing.server import ModelServer, call
from tests.simulation.kills import appender, kill_and_resume


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_a_killed_fan_out_resumes_and_repeats_nothing_finished(seed):
    assert kill_and_resume(seed)[0] > 5


@pytest.mark.slow
def test_a_stop_after_each_write_in_turn_never_appends_twice_and_reports_doubt(tmp_path):
    def respond(req):
        return req.results[0].text if req.results else call("file__append", line="once")

    lines = tmp_path / "lines"
    with ModelServer(respond) as server:
        config = {"llms": {"default": server.llm()}, "root": {"role_prompt": "boss", "toolkits": ["file"]}}
        with Runtime.from_config(config, store_dir=tmp_path / "store", toolkits=appender(tmp_path)) as whole:
            whole.ask("root", "go")
        first = {event.wire: event.seq for event in reversed(whole.events())}
        for at in range(first["turn_started"] - 1, whole.state.seq):
            lines.write_text("once\n" if at >= first["tool_started"] else "")  # the worst that could be true
            with Runtime.resume(fork(whole.session_dir, at), toolkits=appender(tmp_path)) as rt:
                rt.wait_quiet(timeout_s=120)
            in_doubt = first["tool_started"] <= at < first["tool_finished"]
            assert lines.read_text() == "once\n"
            assert ("may have taken effect" in rt.read_inbox(USER)[-1].body) == in_doubt
