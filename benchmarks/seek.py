"""How long the scrubber takes to reach any event of a long session, against folding the whole log.

    python benchmarks/seek.py [EVENTS]

Exits with 1 if the slowest seek takes more than a tenth of a full fold.
"""

import gc
import random
import statistics
import sys
import time

from attrs import evolve

from conjure.embedding import standard_settings
from conjure.kernel import commands as cmd
from conjure.kernel.decision import fold
from conjure.kernel.ids import ROOT, USER
from conjure.kernel.machine import Fold
from conjure.kernel.models import ModelInfo, Rates, Reply, ToolUse, Usage
from conjure.kernel.spec import AgentSpec
from conjure.projections.history import CHECKPOINT_EVERY, History

AGENTS = 1000


def session(length):
    """A log that the real kernel decided: agents take turns of two model calls and a tool call."""
    past, events = Fold(), []

    def do(command):
        caused, outcome = past.attempt(command, 1000 * len(events))
        past.extend(caused)
        assert outcome["ok"], outcome
        events.extend(caused)
        return outcome

    def step(agent, reply):
        upto = len(past.view.conversations[agent].items)
        do(cmd.CallModel(agent, "llm/model", upto, "digest", size=4000, max_tokens=1000))
        call = past.view.agents[agent].turn.call
        do(cmd.FinishCall(call, 1, reply))
        return call

    model = ModelInfo("llm/model", "llm", "model", "openai", rates=(Rates(10**9, 10**9, 10**9, 10**9),))
    do(cmd.Configure(evolve(standard_settings(), models=(model,))))
    do(cmd.Spawn(USER, AgentSpec("Lead.")))
    workers = [do(cmd.Spawn(ROOT, AgentSpec("Work.")))["address"] for _ in range(AGENTS - 1)]
    while len(events) < length:
        agent = workers[past.view.epoch % len(workers)]
        do(cmd.Send(USER, agent, f"Task {len(events)}"))
        do(cmd.StartTurn(agent))
        call = step(agent, Reply("", (ToolUse("1", "ListInbox", {}),), "tools", Usage(900, 40)))
        do(cmd.UseTool(f"{call}.0", outcome={"ok": True, "text": "Nothing new."}))
        step(agent, Reply("Done.", usage=Usage(1000, 10)))
        do(cmd.EndTurn(agent, past.view.agents[agent].turns, "Done."))
    return events[:length]


def timed(work):
    began = time.process_time()  # so that other programs on the machine do not count
    result = work()
    return time.process_time() - began, result


def main(length=100_000):
    events = session(length)
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)  # as the command line does
    full = min(timed(lambda: fold(events))[0] for _ in range(3))
    opening, history = timed(lambda: History(events))
    # The event before each checkpoint is the dearest to reach. Going backwards, no seek helps the next.
    dearest = range(CHECKPOINT_EVERY - 1, length, CHECKPOINT_EVERY)
    anywhere = random.Random(0).sample(range(length), 200)
    seeks = {at: timed(lambda at=at: history.state_at(at))[0] for at in sorted({*dearest, *anywhere})[::-1]}
    assert history.state_at(anywhere[0]) == fold(events[: anywhere[0]])

    median, slowest = statistics.median(seeks[at] for at in anywhere), max(seeks.values())
    print(f"{length:,} events, {AGENTS:,} agents, {len(seeks)} seeks")
    for name, seconds in [
        ("full fold", full),
        ("opening", opening),
        ("median seek", median),
        ("slowest seek", slowest),
    ]:
        print(f"{name:<13}{1000 * seconds:>9,.1f} ms {seconds / full:>8.1%}")
    return int(slowest > full / 10)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:2])))
