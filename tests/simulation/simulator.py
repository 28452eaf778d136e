"""The real kernel, programs, journal and loop, on a fake clock, disk and model. A seed decides it all."""

import errno
import random
from collections import Counter
from unittest.mock import patch

from attrs import evolve

from conjure.effects import work as effects
from conjure.effects.planner import Planner
from conjure.effects.tools.catalog import BUILT_IN
from conjure.effects.turns.prompts import PROMPTS
from conjure.interpreters.records.verify import verify
from conjure.interpreters.store import snapshots
from conjure.interpreters.store.memory import MemoryStore
from conjure.interpreters.store.reader import JournalReader
from conjure.interpreters.store.recorder import Recorder
from conjure.kernel import commands as cmd
from conjure.kernel import events as ev
from conjure.kernel.draft import SCALARS, TABLES
from conjure.kernel.folding import pruning
from conjure.kernel.ids import ROOT, USER, lineage
from conjure.kernel.machine import Fold
from conjure.kernel.models import NANO, Fault, ModelInfo, Rates, Reply, Usage, price
from conjure.kernel.spec import AgentSpec, Limits, Settings
from conjure.kernel.status import session_status
from conjure.projections.costs import costs
from conjure.projections.tree import tree_rows
from conjure.support.errors import JournalError
from conjure.testing import check_invariants
from tests.simulation import model
from tests.simulation.vendor import Vendor

RATES = (Rates(3 * NANO, 15 * NANO, 3 * NANO // 10, 4 * NANO),)
MODELS = (
    ModelInfo(
        "default/model",
        "default",
        "model",
        "fake",
        rates=RATES,
        max_tokens=1000,
        max_retries=1,
        fallback="small/model",
    ),
    ModelInfo("small/model", "small", "model", "fake", rates=RATES, context_window=4000, max_retries=1),
    ModelInfo(
        "outside/agent", "outside", "agent", "fake", "claude_agent", RATES, max_tokens=1000, outside=True
    ),
)
MODELS += (evolve(MODELS[-1], id="carried/agent", llm="carried", engine="codex", metering="gateway"),)
TOOLS = ("primitive", "combinator", "Read", "Write")
STORMY_STEPS, CALM_STEPS = 70, 500


class FakeDisk(MemoryStore):
    def __init__(self, rng):
        super().__init__()
        self.rng, self.safe, self.full = rng, 0, False

    def append(self, expected, lines):
        super().append(expected, lines)
        if self.full:
            self.tear(expected, len(self.lines) - 1)
            raise OSError(errno.ENOSPC, "No space left on device")

    def sync(self):
        self.safe = len(self.lines)

    def tear(self, least, most):
        kept = self.rng.randint(least, most)
        self.lines[kept:] = [line[: self.rng.randrange(1, len(line))] for line in self.lines[kept : kept + 1]]

    def lose_power(self):
        """Any part of what was not synced may be lost, even half a line."""
        whole = sum(line.endswith(b"\n") for line in self.lines)
        del self.lines[whole:]
        self.tear(min(self.safe, whole), whole)
        self.full = False
        self.close()

    def harm_a_snapshot(self):
        name = self.rng.choice(sorted(self.snapshots))
        data, other = self.snapshots.pop(name), self.snapshots.get(max(self.snapshots, default=""), b"")
        at = self.rng.randrange(len(data) + 1)
        if harmed := self.rng.choice([None, data[:at], data[:at] + b"7" + data[at + 1 :], other]):
            self.snapshots[name] = harmed


def same_state(one, other):
    return all(getattr(one, name) == getattr(other, name) for name in (*SCALARS, *TABLES))


class Simulation:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.disk, self.time, self.calm = FakeDisk(rng), 1_000_000, False
        self.acknowledged, self.writes, self.billed, self.seen = [], Counter(), Counter(), Counter()
        self.vendor, self.requests = Vendor(), {}
        self.prunes = rng.choice([0, 0.05, 0.3])
        self.open()
        limits = Limits(
            max_depth=3,
            max_agents=rng.choice([3, 6, 50]),
            max_steps=rng.choice([4, 50]),
            max_turns=rng.choice([3, 200]),
        )
        self.user(
            cmd.Configure(
                Settings(limits, MODELS, auto_approve=rng.random() < 0.5, prompts=PROMPTS, tools=BUILT_IN)
            )
        )
        self.user(
            cmd.Spawn(
                USER,
                AgentSpec(
                    "root",
                    tools=TOOLS,
                    model=rng.choice([None] * 5 + ["outside/agent", "carried/agent"]),
                    budget=rng.choice([None, 0.1, 0.3, 1.0]),
                ),
            )
        )
        self.user(cmd.Send(USER, ROOT, "begin"))

    def open(self):
        self.seen["opened from a snapshot"] += bool(snapshots.latest(self.disk)[0].seq)
        self.planner = Planner(prepares_calls=True)
        self.recorder = Recorder(self.disk, self.planner)
        self.machine, self.d = self.recorder.machine, self.recorder.machine.view
        self.jobs, self.sent, self.streams, self.bills, self.inner = {}, {}, {}, {}, {}
        self.follower = JournalReader(self.disk)
        self.replayed, self.past = self.follower.fold(Fold()), JournalReader(self.disk).fold()
        assert same_state(self.d, self.replayed.view), "the state from a snapshot is not that of a whole fold"

    # The host

    def hand_over(self, *, moves=True):
        batches, cancel, start, _ = self.recorder.ready(self.time if moves else None)
        for key in cancel:
            del self.jobs[key]
            self.sent.pop(key, None)
        self.jobs |= {effect.key: effect for effect in start}
        for batch in batches:
            self.check_against_the_unpruned(batch)
            self.publish(batch.events)

    def check_against_the_unpruned(self, batch):
        """Only a refusal may tell that something has left the state."""
        if self.d.pruned:
            events, _ = self.past.attempt(batch.command, batch.events[0].ts)
            is_refused = any(isinstance(event, ev.Refused) for event in batch.events)
            assert is_refused or events == batch.events, "pruning changed a decision"
            if isinstance(batch.command, cmd.CallModel):
                work = self.past.view.work[batch.command.agent]
                assert Planner().command(self.past.view, work) == batch.command, "pruning changed a request"
        self.past.extend(batch.events)

    def prune(self):
        events = self.recorder.prune(self.time)
        self.past.add(events[-1])
        self.seen.update({"pruned": 1, "agent retired": len(self.machine.retired)})

    def sync(self):
        self.recorder.flush()
        self.recorder.journal.sync()

    def publish(self, events):
        for event in events:
            self.seen[getattr(event, "reason", None) or event.wire] += 1
            self.vendor.observe(event)
            if isinstance(event, ev.CallFinished | ev.CallFailed):
                self.check_estimate(event, self.bills.pop(event.call, None))
            if isinstance(event, ev.Sent) and event.kind == "reply":
                assert event.body not in (None, "", "cut off", "withdrawn"), "that was no answer"
            if isinstance(event, ev.CallStarted):
                self.check_request(event)
                for account in (self.d.accounts[address] for address in lineage(event.agent)):
                    assert account.budget is None or account.total + account.held <= account.budget

    def check_request(self, call):
        if call.within:
            self.seen["engine's call"] += 1
            return
        self.requests[call.call] = request = self.planner.last_request
        if call.purpose == "step" and not call.outside:
            replies = [
                item.reply for item in self.d.conversations[call.agent].items if hasattr(item, "reply")
            ]
            shown = replies and (replies[-1].text or replies[-1].tool_uses)
            self.vendor.check(call.agent, request, replies[-1].raw if shown else None)

    def check_estimate(self, event, bill):
        if event.estimated and bill:
            self.seen["estimate"] += 1
            assert event.charge <= 2.1 * price(RATES, bill) + price(RATES, Usage(output=20)), (
                "it was overcharged"
            )

    def submit(self, command):
        outcome = self.machine.submit(command, self.time)
        if isinstance(command, cmd.FinishCall | cmd.FailCall):
            assert outcome["ok"], "the end of a call in flight was refused"
        self.hand_over()
        return outcome

    def halt(self):
        self.machine.submit(cmd.Halt(), self.time)
        self.hand_over(moves=False)
        self.recorder.flush()

    def user(self, command):
        outcome = self.submit(command)
        self.sync()
        if "msg_id" in outcome:
            self.acknowledged.append(self.d.messages[outcome["msg_id"]])

    def work_on(self, key):
        """An effect takes two goes, one to begin and one to end, so that a crash can come between them."""
        effect, d, rng = self.jobs[key], self.d, self.rng
        call = effect.call if isinstance(effect, effects.MakeCall) else None
        if isinstance(effect, effects.PrepareCall):
            while isinstance(step := self.machine.proceed(key, effect.work, self.time), effects.CountTokens):
                self.submit(cmd.CountPrompt(key, step.command.digest, step.command.size))
            self.jobs[key] = step or effect
            self.hand_over()
        elif isinstance(effect, effects.StartTimer):
            self.time = max(self.time, effect.deadline)
            self.submit(cmd.Expire(effect.timer))
        elif isinstance(effect, effects.CopyFiles):
            is_made = self.calm or rng.random() < 0.9
            self.submit(cmd.RecordFiles(key, "base", "copied") if is_made else cmd.FailCopy(key, "no room"))
        elif key not in self.sent:
            self.sync()
            self.sent[key] = self.begin_call(call) if call else self.begin_tool(effect.call)
        elif call and call.metering and (d.agents[key].turn.inner or rng.random() < 0.5):
            self.carry(call, d.agents[key].turn)
        elif call and call.outside and not self.calm and rng.random() < 0.4:
            if not d.agents[key].turn.tools:
                self.submit(cmd.RequestTool(key, *model.tool_use(rng, d.agents[key])))
        elif call and call.call in self.streams:
            self.stream(call, self.sent[key])
        elif isinstance(self.sent[key], cmd.AskUser):
            self.submit(self.sent.pop(key))
        elif not call or not d.agents[key].turn.tools:
            self.submit(self.sent[key])

    def carry(self, outer, turn):
        """As the gateway: asks for a hold, sends the call, or streams its reply."""
        if inner := self.d.calls.get(turn.inner):
            if self.inner.get(outer.agent, (None,))[0] is not inner:
                self.sync()
                self.inner[outer.agent] = inner, self.begin_call(inner)
            elif inner.call in self.streams:
                self.stream(*self.inner[outer.agent])
            else:
                self.submit(self.inner[outer.agent][1])
        elif not turn.tools:
            size = self.rng.randint(2000, 20_000)
            asked = cmd.CallForEngine(outer.agent, outer.call, outer.model, f"{self.time}", size, 1000)
            if self.submit(asked).get("stop") and outer.call in self.d.calls:  # a pause may end its program
                self.submit(cmd.FinishCall(outer.call, outer.attempt, Reply(), capped=True))

    def stream(self, call, ending):
        """The server stops with its client, so output is billed as it is sent."""
        total, bill = self.streams[call.call], self.bills[call.call]
        sent = total if self.calm else min(total, bill.output + self.rng.randint(1, 4 * total))
        self.submit(cmd.ReportProgress(call.call, call.attempt, Usage(output=sent)))
        self.sync()  # a real power cut may lose the last report
        self.bills[call.call] = Usage(bill.input, sent)
        self.billed.update(dict.fromkeys(lineage(call.agent), price(RATES, Usage(output=sent - bill.output))))
        if sent == total:
            del self.streams[call.call]
            self.submit(ending)

    def begin_call(self, call):
        finished = (
            item.call for item in self.past.view.conversations[call.agent].items if hasattr(item, "call")
        )
        assert call.call not in finished, f"{call.call} ran again although its result was in the log"
        self.streams.pop(call.call, None)
        rng, reply = self.rng, model.reply(self.rng, self.d.agents[call.agent], call, self.calm)
        luck = 1 if self.calm else rng.random()
        if luck < 0.1:
            kind = rng.choice(
                ["transient", "setup", "rejected", "quota", "stale_thinking", *["rate_limit", "overflow"] * 3]
            )
            return cmd.FailCall(call.call, call.attempt, Fault(kind, "refused"))
        if call.metering:  # it may end with a call in flight, or while it waits for a hold
            return cmd.FinishCall(call.call, call.attempt, evolve(reply, usage=None))
        cost = price(RATES, reply.usage)
        if call.outside:
            cost = min(cost, call.hold)  # this outside engine keeps to its cap
        else:
            self.streams[call.call], self.bills[call.call] = reply.usage.output, Usage(reply.usage.input)
            cost = price(RATES, self.bills[call.call])
            reply = (
                evolve(reply, raw=self.vendor.sign(self.requests[call.call]))
                if luck < 0.8 and not call.within
                else reply
            )
        self.billed.update(dict.fromkeys(lineage(call.agent), cost))
        if luck < 0.15:
            return cmd.FailCall(call.call, call.attempt, Fault("transient", "cut", billable=True))
        reply = evolve(reply, usage=None) if luck < 0.2 else reply
        return cmd.FinishCall(
            call.call, call.attempt, reply, cost if call.outside else None, call.capped and luck < 0.3
        )

    def begin_tool(self, call):
        assert call.outcome is None
        agent = self.d.agents.get(call.by)
        if turn := agent and agent.turn:
            before = [self.d.tools[key] for key in turn.tools[: turn.tools.index(call.id)]]
            in_the_way = [
                other for other in before if "Write" in (call.name, other.name) and not other.foreign
            ]
            assert call.foreign or not in_the_way, f"{call.id} began out of order"
        if not (self.calm or call.foreign) and self.rng.random() < 0.3:  # before it has done anything
            return self.rng.choice(
                [cmd.NeedLogin(call.id, "Log in."), cmd.AskUser(call.by, "Sure?", call.id)]
            )
        if call.name == "Write":
            self.writes[call.id] += 1
            assert self.writes[call.id] == 1, f"{call.id} took effect twice"
            self.submit(cmd.RecordFiles(agent.authority.copy, call.id, "changed", (call.id,), ("a",)))
        if call.name == "Changes":
            return cmd.FinishTool(call.id, "a diff", value={"files": self.rng.choice([[], ["a"]])})
        return cmd.FinishTool(call.id, "x" * self.rng.choice([2, 2, 50_000]), self.rng.random() < 0.2)

    # The user, and the weather

    def attend(self):
        d = self.d
        if not self.calm and self.rng.random() < 0.2:  # a headless run exits here, and is resumed
            self.halt()
            self.sync()
            self.restart()
        elif d.approvals:
            self.user(
                cmd.Answer(
                    self.rng.choice(sorted(d.approvals)),
                    self.rng.choice(["once", "once", "session", "agent", "deny"]),
                )
            )
        elif d.questions:
            question = d.questions[self.rng.choice(sorted(d.questions))]
            self.user(cmd.Send(USER, question.asker, "an answer", in_reply_to=question.id))
        elif d.is_paused:
            self.user(cmd.Unpause())
        elif d.pauses:
            pause = d.pauses[self.rng.choice(sorted(d.pauses))]
            if pause.reason == "budget":
                self.user(cmd.SetBudget(USER, pause.ceiling, 5 if self.calm else 0.1, add=True))
            else:
                self.sync()
                self.restart()
        elif not self.calm:
            self.user(cmd.Send(USER, ROOT, f"more {self.time}"))

    def steer(self):
        anyone, luck = self.rng.choice(sorted(self.d.agents)), self.rng.random()
        if luck < 0.6:
            self.user(cmd.Send(USER, anyone, f"a correction {self.time}"))
        else:
            self.user(
                cmd.Pause() if luck < 0.85 else cmd.Interrupt(USER, ROOT, dict.fromkeys(self.d.calls, "half"))
            )

    def restart(self):
        self.seen["crash"] += 1
        self.disk.lose_power()
        while self.disk.snapshots and self.rng.random() < 0.4:
            self.seen["snapshot harmed"] += 1
            self.disk.harm_a_snapshot()
        self.time += self.rng.choice([1, 10**9])
        self.open()
        for message in self.acknowledged:
            assert self.past.view.messages.get(message.msg_id) == message, (
                f"{message.msg_id} was acknowledged and lost"
            )
        by_a_service = not self.calm and self.rng.random() < 0.3
        self.user(cmd.Resume(unattended_for=self.rng.choice([0, 10**6, 10**12]) if by_a_service else None))
        if not self.calm and self.rng.random() < 0.3:  # the config was edited meanwhile
            tools = [*TOOLS[:2], *self.rng.sample(TOOLS[2:], self.rng.randint(1, 2))]
            levels = {self.rng.choice(TOOLS[2:]): self.rng.choice(["allow", "ask", "deny"])}
            self.user(cmd.Reauthorize(ROOT, AgentSpec("root", tools=tools, permissions=levels)))

    def step(self):
        rng, self.time = self.rng, self.time + self.rng.randint(0, 2000)
        luck, status = 1 if self.calm else rng.random(), session_status(self.d)[0]
        try:
            if luck < 0.03:
                if luck < 0.01:
                    self.halt()
                self.restart()
            elif luck < 0.04:
                self.disk.full = True
            elif luck < 0.07:
                self.user(
                    rng.choice([cmd.Interrupt, cmd.Terminate])(
                        USER, rng.choice(sorted(self.past.view.agents)[1:] or ["nobody"])
                    )
                )
            elif luck < 0.085:
                self.steer()
            elif luck < 0.1 or status != "running":
                self.attend()
            else:
                assert self.jobs, "the session says that it is running, but nothing is owed"
                timers = sorted(
                    (job.deadline, key) for key, job in self.jobs.items() if hasattr(job, "timer")
                )
                ready = sorted(self.jobs.keys() - {key for _, key in timers})
                ready = [key for key in ready if not self.is_blocked(key)]
                assert ready or timers, f"everything waits for something else: {self.jobs}"
                self.work_on(rng.choice(ready) if ready and (luck > 0.13 or not timers) else timers[0][1])
            if rng.random() < self.prunes:
                self.prune()
            elif rng.random() < 0.8:
                self.recorder.flush()
        except JournalError as error:
            assert error.code == "disk"
            self.restart()
        self.check()

    def is_blocked(self, key):
        if key in self.d.tools:
            return self.d.tools[key].awaits
        turn = isinstance(self.jobs[key], effects.MakeCall) and self.d.agents[key].turn
        return turn and turn.tools and not turn.inner

    def check(self):
        if self.recorder.is_flushed:
            assert same_state(self.d, self.follower.fold(self.replayed).view), (
                "live and replayed state differ"
            )
        check_invariants(self.d)
        for address, billed in self.billed.items():
            account = self.past.view.accounts[address]
            assert billed <= account.total + account.held, f"{address} was billed more than the log knows of"
            assert account.budget is None or billed <= account.budget, f"{address} overspent"

    def run(self):
        with patch.multiple(pruning, RECENT_MAIL=2, RECENT_CHILDREN=1):  # so that short runs lose much
            return self.run_with_little_kept()

    def run_with_little_kept(self):
        self.check()
        for _ in range(STORMY_STEPS):
            self.step()
        self.calm, self.disk.full, d = True, False, self.d
        for _ in range(CALM_STEPS):
            if not (
                (d := self.d).work or d.pauses or d.approvals or d.programs or d.questions or d.is_paused
            ):
                break
            self.step()
        assert not (d.work or d.pauses or d.requests or d.waits or d.programs or d.calls), "it did not settle"
        assert all(call.status == "done" for call in d.tools.values())
        self.sync()
        self.check()
        outline, rest = snapshots.outline(self.disk)
        outline.extend(rest.events())
        assert tree_rows(outline.view) == tree_rows(self.past.view), "the outline has another tree"
        assert outline.ledger.report() == costs(JournalReader(self.disk).events()), (
            "the outline has other costs"
        )
        report = verify(self.disk)
        assert report.ok, str(report.divergence)
        return self.seen + self.vendor.seen
