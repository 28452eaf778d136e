"""Confidence intervals in which a task is the unit: more tries of one task are not more tasks."""

from collections.abc import Sequence
from statistics import fmean, pvariance, stdev

from scipy import stats

CONFIDENCE = 0.95
Interval = tuple[float, float]


def pass_rate_interval(rates: Sequence[float], trials: int) -> Interval:
    """Clopper and Pearson's, on as many trials as the tasks' `rates` are worth (Korn and Graubard, 1998)."""
    tasks, rate, tail = len(rates), fmean(rates), (1 - CONFIDENCE) / 2
    worth = float(tasks)
    if 1 < tasks < trials and 0 < rate < 1:
        spread = pvariance(rates) / (tasks - 1)
        worth = min(rate * (1 - rate) / spread, trials) if spread else trials
        worth = max(tasks, worth * (stats.t.ppf(tail, trials - 1) / stats.t.ppf(tail, tasks - 1)) ** 2)
    passes = rate * worth
    return (
        float(stats.beta.ppf(tail, passes, worth - passes + 1)) if rate > 0 else 0.0,
        float(stats.beta.ppf(1 - tail, passes + 1, worth - passes)) if rate < 1 else 1.0,
    )


def rate_difference_interval(differences: Sequence[float], comparisons: int = 1) -> Interval:
    """Student's, with a win added for each side (Bonett and Price, 2012), so a few tasks prove nothing."""
    low, high = mean_interval([*differences, 1, -1], comparisons) or (-1, 1)
    return max(low, -1.0), min(high, 1.0)


def mean_interval(values: Sequence[float], comparisons: int = 1) -> Interval | None:
    """Widened by Bonferroni's rule, so that all of the `comparisons` hold at once."""
    if len(values) < 2:
        return None
    reach = stats.t.ppf(1 - (1 - CONFIDENCE) / 2 / comparisons, len(values) - 1)
    mean, error = fmean(values), float(reach * stdev(values) / len(values) ** 0.5)
    return mean - error, mean + error
