"""The intervals, against published values, exact tests and worlds whose true rates are known."""

import random

import pytest
from scipy import stats

from conjure.projections.benchmarks.intervals import pass_rate_interval, rate_difference_interval
from conjure.projections.benchmarks.report import report_of


@pytest.mark.parametrize("passes, tasks", [(0, 1), (1, 1), (0, 20), (7, 20), (20, 20), (81, 263)])
def test_one_trial_of_each_task_gives_the_exact_binomial_interval(passes, tasks):
    exact = stats.binomtest(passes, tasks).proportion_ci()
    assert pass_rate_interval([1] * passes + [0] * (tasks - passes), tasks) == pytest.approx(tuple(exact))


def test_repeats_that_always_agree_add_nothing():
    rates = [1] * 6 + [0] * 4
    assert pass_rate_interval(rates, 1000) == pytest.approx(pass_rate_interval(rates, 10))


def test_a_difference_is_clear_only_about_where_the_exact_sign_test_is():
    for wins in range(30):
        for losses in range(wins + 1):
            low, _ = rate_difference_interval([1] * wins + [-1] * losses + [0] * (60 - wins - losses))
            p = stats.binomtest(wins, wins + losses).pvalue if wins else 1
            assert p < 0.08 if low > 0 else p > 0.025, (wins, losses)


@pytest.mark.parametrize("tasks, repeats", [(5, 1), (5, 20), (30, 1), (30, 5)])
@pytest.mark.parametrize("shape", [(0.2, 0.2), (2, 2), (4, 0.5)])
def test_the_intervals_cover_the_truth(tasks, repeats, shape):
    """Each task has a chance of its own, and the second arm's is a fifth lower."""
    dice, truth, worlds = random.Random(0), shape[0] / sum(shape), 300
    rates = gaps = 0
    for _ in range(worlds):
        chances = [dice.betavariate(*shape) for _ in range(tasks)]
        a, b = (
            [sum(dice.random() < p * f for _ in range(repeats)) / repeats for p in chances] for f in (1, 0.8)
        )
        low, high = pass_rate_interval(a, tasks * repeats)
        rates += low <= truth <= high
        low, high = rate_difference_interval([x - y for x, y in zip(a, b, strict=True)])
        gaps += low <= truth * 0.2 <= high
    assert min(rates, gaps) >= 0.93 * worlds


def facts(outcomes, keys=None):
    """`outcomes` has each arm's verdicts, task by task."""
    row = {"repeat": 1, "status": "done", "stand_in": False, "cost_usd": 1, "estimated_usd": 0, "seconds": 1}
    runs = [
        row | {"arm": arm, "task": n, "passed": bool(passed), "tokens": {"total": 9}}
        for arm, verdicts in outcomes.items()
        for n, passed in enumerate(verdicts, 1)
    ]
    keys = keys or range(max(map(len, outcomes.values())))
    return {"arms": list(outcomes), "runs": runs, "dry_run": False, "tasks": [{"key": key} for key in keys]}


@pytest.mark.slow
def test_many_equal_arms_seldom_give_a_winner():
    dice = random.Random(0)
    worlds = ({name: [dice.random() < 0.5 for _ in range(30)] for name in "abcde"} for _ in range(60))
    assert sum(any(d["better"] for d in report_of(facts(one))["differences"]) for one in worlds) <= 5


def test_a_task_that_is_written_many_times_is_still_one():
    outcomes = {"a": [0] * 20, "b": [1] * 20}
    assert report_of(facts(outcomes))["differences"][0]["better"] == "b"
    assert report_of(facts(outcomes, ["same"] * 20))["differences"][0]["better"] is None


def test_a_task_that_not_every_arm_has_had_does_not_count():
    arms = report_of(facts({"a": [0, 1], "b": [0]}))["arms"]
    assert (arms["a"]["trials"], arms["a"]["pass_rate"]) == (1, 0)
