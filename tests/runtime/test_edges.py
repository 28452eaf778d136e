"""Ctrl-C, odd return values and races, on a live runtime."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest

from conjure import ConjureError, Runtime, agent_map, tool
from conjure.testing import assert_replays
from conjure.testing.server import ModelServer, call
from tests.runtime.support import PATIENCE, live, on_item, until, worker


def after_next_write(rt, happen):
    store = rt.host.store

    def append(*lines):
        del store.append
        store.append(*lines)
        happen()

    store.append = append


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_during_a_write_leaves_a_session_that_goes_on(start, ctrl_c):
    rt = start(worker=on_item(len))

    def spec(item):
        after_next_write(rt, ctrl_c)
        rt.send("root", "a write on this thread")
        return worker()

    with pytest.raises(KeyboardInterrupt):
        agent_map(rt, "root", spec, ["a"])
    assert live(rt) == ["root"] and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert agent_map(rt, "root", worker, ["bc"], timeout_s=PATIENCE) == [2]


def test_an_exit_during_a_write_leaves_a_whole_log(start):
    def leave():
        raise SystemExit

    rt = start()
    after_next_write(rt, leave)
    with pytest.raises(SystemExit):
        rt.send("root", "never acknowledged")
    rt.shutdown()
    assert [mail.body for mail in Runtime.replay(rt.session_dir).read_inbox("root")] == ["never acknowledged"]


def test_a_reply_that_cannot_be_dumped_fails_its_turn(start):
    class Holder(pydantic.BaseModel):
        thing: object

    rt = start(root=lambda *_: Holder(thing=threading.Lock()))
    with pytest.raises(ConjureError, match="Holder"):
        rt.ask("root", "go", timeout_s=PATIENCE)


@pytest.mark.parametrize("value", [7, "seven", False])
def test_a_root_model_is_sent_as_its_value(start, value):
    rt = start(root=lambda *_: pydantic.RootModel(value))
    assert rt.ask("root", "go", timeout_s=PATIENCE) == value


def test_a_tool_that_changes_its_arguments_does_not_change_the_log(tmp_path):
    @tool
    def smallest(rows: list) -> int:
        """The smallest number in the first row."""
        rows[0].sort()
        return rows[0][0]

    def model(req):
        return "done" if req.steps else call("kit__smallest", rows=[[3, 1, 2]])

    with ModelServer(model) as server:
        config = {"llms": {"default": server.llm()}, "root": {"role_prompt": "x", "toolkits": ["kit"]}}
        with Runtime.from_config(config, store_dir=tmp_path, toolkits={"kit": [smallest]}) as rt:
            assert rt.ask("root", "go", timeout_s=PATIENCE) == "done"
    assert [(c.args, c.outcome["text"]) for c in rt.state.tools.values()] == [({"rows": [[3, 1, 2]]}, "1")]
    assert_replays(rt.session_dir)


def test_an_ask_that_waits_for_an_approval_says_so(caplog):
    with ModelServer(lambda req: "done" if req.steps else call("Write", path="a", content="b")) as server:
        config = {"llms": {"default": server.llm()}, "root": {"role_prompt": "x", "tools": ["Write"]}}
        with ThreadPoolExecutor() as pool, Runtime.from_config(config) as rt:
            answer = pool.submit(rt.ask, "root", "go")
            until(lambda: "root needs approval to use Write. Call approve('root@1.1.0')" in caplog.text)
            rt.approve("root@1.1.0")
            assert answer.result(PATIENCE) == "done"
