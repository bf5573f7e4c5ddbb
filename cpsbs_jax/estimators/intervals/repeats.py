"""An error bar from independent runs of any sampler, widened where their spread is no guide."""

from typing import NamedTuple

import numpy as np
import scipy

from cpsbs_jax.estimators import weighted
from cpsbs_jax.estimators.intervals import single_run
from cpsbs_jax.estimators.intervals.bounds import Range
from cpsbs_jax.estimators.intervals.error_bars import ROUNDING, ErrorBar, error_bar
from cpsbs_jax.estimators.intervals.finding import Finding, components, holding, inside
from cpsbs_jax.estimators.intervals.runs import WeightedRuns
from cpsbs_jax.estimators.intervals.single_run import Draws, Spread

# With this much of the weight missing, the values seen say nothing of an unknown range.
_MOSTLY_MISSING = 0.5


class _Doubts(NamedTuple):
    """What the weights alone say against the runs' spread."""

    draws: Draws
    unseen_mass: float  # of the sequences that no run found
    missing: float  # how far the weights' mean total is from 1
    is_uneven: bool


def from_repeats(
    sampled: WeightedRuns,
    values: np.ndarray,
    within: Range | None,
    by_run: np.ndarray | None = None,
) -> Finding:
    """E[f] with Student's interval over the runs.

    Args:
        sampled: R runs, with the estimator's own weights.
        values: f [R, K, ...], zero in empty slots.
        within: The range of f, if it is known.
        by_run: Each run's estimate [R, ...], if that is not Σ weight·f.
    """
    by_run = weighted.weighted_estimate(sampled.log_weight, values) if by_run is None else by_run
    assert by_run is not None
    bar, bounds = error_bar(by_run, sampled.is_exhaustive), sampled.bounds(values, within)
    if len(by_run) < 2 or sampled.is_exhaustive:
        return Finding(bar, by_run, bounds)
    doubts = _doubts(sampled)
    if within is None and doubts.is_uneven and doubts.missing > _MOSTLY_MISSING:
        return Finding(bar._replace(interval=None), by_run)
    runs_by_component = by_run.reshape(len(by_run), -1).T
    spreads = [
        _spread(doubts, component, its_runs, within)
        for component, its_runs in zip(components(values), runs_by_component, strict=True)
    ]
    mean = bar.estimate
    variance, below, above, needs_range = (
        np.reshape(column, mean.shape) for column in zip(*spreads, strict=True)
    )
    interval = inside((mean - below, mean + above), bounds)
    if bounds is not None:
        # An interval that misses the sure bounds is wrong, and they take its place.
        is_refuted = doubts.is_uneven | (interval[0] >= interval[1])
        low, high = np.where(is_refuted, bounds, interval)
        interval = inside(holding((low, high), mean), within)
    assumes = within is None and bool(needs_range.any())
    return Finding(ErrorBar(mean, np.sqrt(variance), interval), by_run, bounds, None, assumes)


def _doubts(sampled: WeightedRuns) -> _Doubts:
    # A sampler that can draw a sequence twice is sure of none.
    weight = np.exp(np.minimum(sampled.log_weight, 0))
    draws = Draws.of(sampled.log_prob, np.minimum(sampled.log_weight, 0))
    if not sampled.is_distinct or not draws.drawn.any():
        draws = Draws(weight, weight)
    missing = min(abs(np.expm1(min(sampled.log_mean_total, 1))), 1)
    uneven = weighted.weights_are_uneven(sampled.log_weight)
    return _Doubts(draws, 1 - sampled.sure_mass.sum(), missing if missing > 1e-3 else 0.0, uneven)


def _spread(
    doubts: _Doubts, values: np.ndarray, by_run: np.ndarray, within: Range | None
) -> Spread:
    draws, runs, mean = doubts.draws, len(by_run), by_run.mean()
    if not draws.drawn.any():  # every weight has underflowed
        return Spread(0.0, np.inf, np.inf)
    seen = values[draws.weight > 0]
    error = np.hypot.reduce(by_run - mean) / np.sqrt(runs * (runs - 1))
    agree = single_run.all_agree(by_run)
    is_unsettled = agree or single_run.mostly_agree(values[draws.drawn])
    low, high = single_run.likely_range(seen, within)
    room = single_run.room_of(draws, values, (low, high))
    growth = min(draws.typical_weight, doubts.unseen_mass) * room * is_unsettled
    student = scipy.special.stdtrit(runs - 1, 0.975) * error
    reach = single_run.score_reach(student, growth, doubts.unseen_mass * room)
    if doubts.missing:
        # Rare heavy runs hold the weight that is missing, and it may lie on any value.
        centre = np.average(values, weights=draws.weight)
        ends = centre + doubts.missing * (np.array([low, high]) - centre)
        beyond = np.array([mean - ends[0], ends[1] - mean])
        reach = np.hypot(reach, np.maximum(beyond, 0))
    below, above = reach + ROUNDING * abs(mean)
    # Runs that agree count as if half a draw had shown the furthest value.
    variance = growth.max() ** 2 / 2 if agree else min(error, 1e150) ** 2
    return Spread(variance, below, above, is_unsettled)
