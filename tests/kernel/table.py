"""The kernel and planner with no runtime: the test plays every agent, model and clock."""

import os
from pathlib import Path

import orjson

from conjure.effects.admission import admitted
from conjure.effects.planner import Planner
from conjure.effects.tools.catalog import BUILT_IN
from conjure.effects.turns.prompts import PROMPTS
from conjure.effects.work import CountTokens
from conjure.interpreters.records.verify import verify
from conjure.interpreters.store.memory import MemoryStore
from conjure.interpreters.store.reader import JournalReader
from conjure.interpreters.store.recorder import Recorder
from conjure.kernel import commands as cmd
from conjure.kernel import fold
from conjure.kernel.codec import to_json
from conjure.kernel.ids import ROOT, USER
from conjure.kernel.models import NANO, ModelInfo, Rates, Reply, ToolUse, Usage
from conjure.kernel.spec import AgentSpec, Limits, Settings
from conjure.kernel.status import session_status
from conjure.testing import check_invariants

RATES = (Rates(3 * NANO, 15 * NANO, 300_000_000, 3_750_000_000),)
CODEX = {"outside": True, "needs_shell": True, "keeps_children": True}
MODELS = (
    ModelInfo("default/m", "default", "m", "fake", rates=RATES, max_tokens=1000, max_retries=1),
    ModelInfo("free/m", "free", "m", "fake", rates=(Rates(0, 0, 0, 0),)),
    ModelInfo("unpriced/m", "unpriced", "m", "fake"),
    ModelInfo("codex/m", "codex", "m", "fake", "codex", RATES, max_tokens=1000, **CODEX),
)
NOISE = ("seq", "ts", "digest", "extends", "gist", "size", "hold", "authority", "args")


def written(record, left_out=()):
    fields = {name: value for name, value in to_json(record).items() if name not in left_out}
    return " ".join([record.wire, *(f"{k}={orjson.dumps(v).decode()}" for k, v in fields.items())])


class Table:
    def __init__(self, *, limits=None, settings=None, **root):
        self.store, self.now, self.lines, self.awaiting = MemoryStore(), 0, [], {}
        self.reopen()
        base = {"models": MODELS, "behaviors": ("py",), "prompts": PROMPTS, "tools": BUILT_IN}
        self.do(cmd.Configure(Settings(limits or Limits(), **base | (settings or {}))))
        self.do(cmd.Spawn(USER, AgentSpec(**{"role_prompt": "py"} | root)))
        self.lines.clear()

    def reopen(self):
        self.store.close()
        self.planner = Planner(prepares_calls=True)
        self.recorder = Recorder(self.store, self.planner)
        self.machine, self.d = self.recorder.machine, self.recorder.machine.view

    def go_on(self):
        """Outside work waits for the test."""
        for key, outcome in self.recorder.ready(self.now).outcomes:
            self.awaiting.pop(key, []).append(outcome)
        self.lines += [f"  {written(event, NOISE)}" for event in self.recorder.flush()]

    def do(self, command):
        self.lines.append(written(command))
        outcome = self.machine.submit(admitted(command, self.d.settings.limits), self.now)
        self.go_on()
        check_invariants(self.d)
        return outcome

    def later(self, command):
        """A list that will hold the command's final outcome."""
        self.lines.append(written(command))
        outcome = self.machine.submit(command, self.now)
        outcomes = self.awaiting.setdefault(outcome["pending"], []) if "pending" in outcome else [outcome]
        self.go_on()
        return outcomes

    def spawn(self, parent=ROOT, role_prompt="py", **spec):
        return self.do(cmd.Spawn(parent, AgentSpec(role_prompt, **spec)))["address"]

    def end_turn(self, agent, answer=None):
        return self.do(cmd.EndTurn(agent, self.d.agents[agent].turns, answer))

    def begin_call(self, agent):
        """Returns the call in flight, or None if the kernel would not start it."""
        if (work := self.d.work.get(agent)) and work.kind == "step":
            while isinstance(effect := self.machine.proceed(agent, work, self.now), CountTokens):
                self.machine.submit(
                    cmd.CountPrompt(agent, effect.command.digest, effect.command.size), self.now
                )
            self.go_on()
        turn = self.d.agents[agent].turn
        return self.d.calls[turn.call] if turn and turn.call else None

    def says(self, agent, text="", *uses, usage=Usage(10, 10), stop=None):  # noqa: B008
        call = self.begin_call(agent)
        tools = tuple(ToolUse(f"t{call.seq}_{n}", name, args) for n, (name, args) in enumerate(uses))
        self.do(
            cmd.FinishCall(
                call.call, call.attempt, Reply(text, tools, stop or ("tools" if uses else "end"), usage)
            )
        )

    def pass_time(self, seconds):
        self.now += round(seconds * 1e6)
        for key in sorted(self.d.timers):
            self.do(cmd.Expire(key))

    def inbox(self, address):
        return [(m.kind, m.body) for m in map(self.d.messages.get, self.d.mailboxes[address].inbox)]

    def results(self, agent=ROOT):
        return [call.outcome for call in self.d.tools.values() if call.by == agent]

    @property
    def live(self):
        return [address for address, agent in self.d.agents.items() if not agent.ended]

    @property
    def status(self):
        return session_status(self.d)[0]

    def check(self):
        assert fold(JournalReader(self.store).events()) == self.machine.state
        report = verify(self.store)
        assert report.ok, str(report.divergence)

    def matches_transcript(self, name):
        """REWRITE_TRANSCRIPTS=1 writes the file instead, for review as a diff."""
        path, text = Path(__file__).with_name("transcripts") / f"{name}.txt", "\n".join(self.lines) + "\n"
        if os.environ.get("REWRITE_TRANSCRIPTS"):
            path.write_text(text)
        assert text == path.read_text()
