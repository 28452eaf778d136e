from collections import Counter

import pytest

from conjure.effects.turns import build_request
from conjure.kernel.folding import pruning
from conjure.kernel.rules import answers, charges, money, session
from conjure.projections.index import Index
from conjure.support.records import replace
from tests.simulation.simulator import Simulation


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(25, 200, 25))])
def test_the_promises_hold_and_the_run_settles(first):
    seen = sum((Simulation(seed).run() for seed in range(first, first + 25)), Counter())
    # Or the seeds would pass by doing nothing.
    assert {"crash", "budget", "queued", "approval_answered", "program_ended", "tool_started"} <= set(seen)
    assert {"thinking", "estimate", "compacted", "corrected", "engine's call"} <= set(seen)
    assert {"mail_joined", "interrupted", "tree_paused", "tool_asked", "tool_parked"} <= set(seen)
    assert {"pruned", "opened from a snapshot", "snapshot harmed", "agent retired"} <= set(seen)


def test_a_seed_always_gives_the_same_log():
    one, two = Simulation(7), Simulation(7)
    one.run(), two.run()
    assert one.disk.lines == two.disk.lines


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "name", "broken", "complaint"),
    [
        (session, "_is_idempotent", lambda d, name: True, "took effect twice"),
        (money, "_worst_case", lambda d, c, model: (1, 1), "billed more|overspent"),
        (charges, "ahead_of", lambda d, call, seen: None, "billed more"),
        (charges, "LEAST_LEAD", 1000, "overcharged"),
        (build_request, "with_valid_thinking", lambda request: request, "bound to another conversation"),
        (
            build_request,
            "system_prompt",
            lambda d, agent, window: f"Step {agent.turn.step}",
            "does not extend",
        ),
        (answers, "flaw_of", lambda call, reply, cut: None, "no answer"),
        (pruning, "_without_compacted", lambda talk: replace(talk, summary=""), "pruning changed"),
        (Index, "take", lambda self, fold: {"since": 0, "agents": [], "charges": []}, "outline"),
    ],
)
def test_it_notices_a_broken_promise(monkeypatch, module, name, broken, complaint):
    monkeypatch.setattr(module, name, broken)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(300):
            Simulation(seed).run()
