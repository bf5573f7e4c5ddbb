"""Whether b is worse than a by more than a margin, and what would settle that if it is in doubt."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cpsbs_jax.estimators.intervals.bounds import Range
from cpsbs_jax.estimators.intervals.gaps import RISK, MeanGap

PASS, FAIL, UNDECIDED = "pass", "fail", "undecided"
# A forecast looks no further than so many times the budget, or the rows.
_MOST_BUDGET, _MOST_ROWS = 256.0, 10_000.0
_FORECAST_PRECISION = 1.02


class Margin(NamedTuple):
    size: float  # in the metric's own units
    lower_is_better: bool = False
    on_these_inputs: bool = False

    def verdict(self, interval: np.ndarray) -> str:
        """From an interval [2] on a − b. An end that is not known decides nothing."""
        least, most = -interval[::-1] if self.lower_is_better else interval
        return PASS if most < self.size else FAIL if least > self.size else UNDECIDED

    def verdict_on(self, gap: MeanGap, budget: float = 1.0) -> str:
        """By the interval that decides. A `budget` other than 1 makes it a forecast."""
        interval = gap.interval if self.on_these_inputs else gap.interval_over_inputs
        return self.verdict(interval(budget))


class Remedy(NamedTuple):
    """Either would settle a verdict, if the gap stayed as it is. None if no amount would."""

    budget: int | None  # so many times as much
    rows: int | None  # so many in all


def remedy(gap: MeanGap, margin: Margin) -> Remedy:
    """What would settle an undecided verdict."""
    budget = _least(lambda times: margin.verdict_on(gap, times) != UNDECIDED, _MOST_BUDGET)
    rows = None
    if not margin.on_these_inputs:
        rows = _least(
            lambda times: margin.verdict(gap.interval_over_inputs(rows=times)) != UNDECIDED,
            _MOST_ROWS,
        )
    return Remedy(
        math.ceil(budget) if budget else None, math.ceil(rows * len(gap.clusters)) if rows else None
    )


def clusters_to_pass(margin: float, within: Range, risk: float = RISK) -> float:
    """How many equal clusters a pass on other inputs takes, if the systems agree on all of them.

    That is log(2/risk) / −log(1 − margin/range), or about 3.7·range/margin. With fewer, no budget
    gives a pass unless b is the better one. It is infinite for a margin of 0.

    Args:
        margin: Its size.
        within: The metric's range.
        risk: As for `MeanGap`.
    """
    share = margin / (within[1] - within[0])
    if share <= 0:
        return math.inf
    return 2 if share >= 1 else max(math.ceil(math.log(risk / 2) / math.log1p(-share)), 2)


def _least(settles: Callable[[float], bool], most: float) -> float | None:
    """About the least factor above 1 that `settles`, by bisection."""
    if not settles(most):
        return None
    too_few, enough = 1.0, most
    while enough > too_few * _FORECAST_PRECISION:
        middle = math.sqrt(too_few * enough)
        too_few, enough = (too_few, middle) if settles(middle) else (middle, enough)
    return enough
