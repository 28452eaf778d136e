"""Whole sessions, whose model does what its mail says."""

import json

import pytest

from conjure import Runtime
from conjure.interpreters.records.verify import verify
from conjure.testing.server import ModelServer, calls

WAIT = 100


def obey(request):
    """Makes the calls of the latest `order`, then answers with their results."""
    orders = [(n, m.text) for n, m in enumerate(request.messages) if m.role == "user" and "DO " in m.text]
    start, text = orders[-1] if orders else (0, request.system)  # a combinator's worker has it as its role
    steps = json.JSONDecoder().raw_decode(text.rpartition("[Now:]")[2].partition("DO ")[2])[0]
    later = request.messages[start:]
    if (taken := sum(message.role == "assistant" for message in later)) < len(steps):
        return calls(*map(tuple, steps[taken]))
    return "RESULTS " + json.dumps([message.text for message in later if message.role == "tool"])


def order(*steps):
    """A step is (tool, arguments), or a list of those to call at once."""
    return "DO " + json.dumps([step if isinstance(step, list) else [step] for step in steps])


def results(answer):
    return json.loads(answer.removeprefix("RESULTS "))


class Sessions:
    def __init__(self, server, folder):
        self.server, self.folder, self.opened = server, folder, []

    def config(self, root, llm=(), **config):
        return {
            "llms": {"default": self.server.llm(**dict(llm))},
            "root": {"role_prompt": "root", "tools": ["primitive", "filesystem", "toolkit"], **root},
            **config,
        }

    def open(self, root=(), *, toolkits=None, auto_approve=False, store=".conjure/store", **config):
        options = {"toolkits": toolkits, "auto_approve": auto_approve, "durability": "os"}
        return self._keep(Runtime.from_config(self.config(dict(root), **config), store_dir=store, **options))

    def restart(self, rt, **options):
        rt.shutdown()
        self.opened.remove(rt)
        return self._keep(Runtime.resume(rt.session_dir, **options))

    def _keep(self, rt):
        self.opened.append(rt)
        return rt


def do(rt, *steps, to="root"):
    return results(rt.ask(to, order(*steps), timeout_s=WAIT))


def asked(rt, *steps, to="root"):
    """Sends the steps, and returns the calls that then wait for approval."""
    rt.send(to, order(*steps))
    return waiting(rt)


def waiting(rt):
    assert rt.wait_settled(timeout_s=WAIT) == "waiting"
    return sorted(rt.state.approvals)


def last_results(rt):
    rt.wait_quiet(timeout_s=WAIT)
    return results(rt.read_inbox("@user")[-1].body)


def logged(rt, wire):
    return [event for event in rt.events() if event.wire == wire]


@pytest.fixture
def sessions(tmp_path, monkeypatch):
    """Afterwards, with every server gone, each session must fold to its live state and verify."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "xdg"))
    with ModelServer(obey) as server:
        made = Sessions(server, tmp_path)
        try:
            yield made
        finally:
            for rt in made.opened:
                rt.shutdown()
    for rt in made.opened:
        assert Runtime.replay(rt.session_dir).state == rt.state
        assert (checked := verify(rt.session_dir)).ok, str(checked.divergence)
