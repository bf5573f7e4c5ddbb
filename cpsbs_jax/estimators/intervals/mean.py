"""One input's mean of a metric, with its 95% interval. Every command makes it here.

The runs decide which kind of interval they allow. It is then widened for any values in doubt.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cpsbs_jax.estimators.intervals import constrained, repeats, single_run
from cpsbs_jax.estimators.intervals.bounds import SLACK, Pair, Range
from cpsbs_jax.estimators.intervals.error_bars import ROUNDING, ErrorBar
from cpsbs_jax.estimators.intervals.finding import Finding, components, finding_of, inside
from cpsbs_jax.estimators.intervals.runs import WeightedRuns
from cpsbs_jax.estimators.intervals.single_run import NORMAL_QUANTILE
from cpsbs_jax.estimators.weighted import weighted_estimate
from cpsbs_jax.types import ErrorBars


class Values(NamedTuple):
    """A metric on the slots [R, K, ...] of some runs. It is zero in an empty slot."""

    taken: np.ndarray  # what the estimate takes each value to be
    # What each could really be, as for an output that was cut. An end that is not known is ±inf.
    least: np.ndarray
    most: np.ndarray
    within: Range | None  # the metric's range, if it is known
    control: np.ndarray | float = 0.0  # has the mean zero, and is taken off to lower the variance
    # [R]: of the outputs that a run did not find, the most probability with a value above 0.
    unfound: np.ndarray | float = np.inf

    @classmethod
    def known(cls, values: np.ndarray, within: Range | None) -> "Values":
        return cls(values, values, values, within)

    def doubting(
        self, slots: np.ndarray, least: np.ndarray | float, most: np.ndarray | float
    ) -> "Values":
        """The same, where these slots [R, K] could be anything from `least` to `most`."""
        slots = slots.reshape(slots.shape + (1,) * (self.taken.ndim - slots.ndim))
        return self._replace(
            least=np.where(slots, np.minimum(self.least, least), self.least),
            most=np.where(slots, np.maximum(self.most, most), self.most),
        )

    @property
    def is_in_doubt(self) -> bool:
        return bool((self.least != self.most).any())


def estimate_mean(
    runs: WeightedRuns,
    values: Values,
    by_run: Callable[[np.ndarray], np.ndarray] | None = None,
    plus_log_total: bool = False,
) -> Finding:
    """E[f] = Σ p(y)·f(y), as the mean over the runs of Σ weight·f.

    Args:
        runs: R runs [R, K], of which at least one holds a sequence.
        values: f [R, K, ...].
        by_run: For another estimator than Σ weight·f: each run's estimate [R, ...] from f.
        plus_log_total: Under a constraint, adds log Ẑ, which turns −log p into the entropy.
    """

    def as_if(exact: np.ndarray) -> Finding:
        if runs.constrained:
            return constrained.given_constraint(runs, exact, values.within, plus_log_total)
        if runs.error_bars is ErrorBars.ONLY_BOUNDS:
            return _from_bounds(runs, exact, values.within)
        if runs.has_own_error_bar and by_run is None:
            return _from_draws(runs, exact, values.within, values.control)
        return repeats.from_repeats(runs, exact, values.within, by_run and by_run(exact))

    finding = _with_doubt(as_if, values) if values.is_in_doubt else as_if(values.taken)
    if not runs.mean_lost_mass:
        return _under_ceiling(finding, runs, values)
    within = values.within or single_run.assumed_range(values.taken[runs.valid])
    return _with_lost_mass(finding, runs, within)


def _from_draws(
    runs: WeightedRuns, values: np.ndarray, within: Range | None, control: np.ndarray | float
) -> Finding:
    """For a sampler whose draws measure their own error."""
    draws, corrected, spreads = runs.draws, values - control, []
    for plain, less_control in zip(components(values), components(corrected), strict=True):
        reach = single_run.likely_range(plain[draws.weight > 0], within)
        spreads.append(
            single_run.single_run_interval(draws, plain, less_control, reach, has_long_tails=True)
        )
    by_run = np.einsum("rk,rk...->r...", draws.weight, corrected)
    return finding_of(by_run, spreads, runs.bounds(values, within), within)


def _from_bounds(runs: WeightedRuns, values: np.ndarray, within: Range | None) -> Finding:
    """For runs `with_sure_weights`. The interval is the bounds, if f has a range."""
    by_run = weighted_estimate(runs.log_weight, values)
    mean, bounds = by_run.mean(axis=0), runs.bounds(values, within)
    if bounds is None:
        return Finding(ErrorBar(mean, None, None), by_run)
    bar = ErrorBar(np.clip(mean, *bounds), (bounds[1] - bounds[0]) / 2 / NORMAL_QUANTILE, bounds)
    return Finding(bar, by_run, bounds, np.zeros_like(mean), bracket=bounds)


def _with_doubt(as_if: Callable[[np.ndarray], Finding], values: Values) -> Finding:
    """The finding as the values stand, widened to hold those at their least and at their most."""
    ends = values.least, values.most
    finite_ends = (np.where(np.isfinite(end), end, values.taken) for end in ends)
    finding, *extremes = map(as_if, (values.taken, *finite_ends))
    is_open_below, is_open_above = (np.isinf(end).any(axis=(0, 1)) for end in ends)

    def widest(pair_of: Callable[[Finding], Pair | None]) -> Pair:
        """A pair that is missing counts as its estimate."""
        every = [end for f in (finding, *extremes) for end in pair_of(f) or [f.bar.estimate]]
        low, high = np.fmin.reduce(every), np.fmax.reduce(every)
        return np.where(is_open_below, -np.inf, low), np.where(is_open_above, np.inf, high)

    interval = finding.bar.interval and widest(lambda each: each.bar.interval)
    return finding._replace(
        bar=finding.bar._replace(interval=interval),
        bounds=finding.bounds and widest(lambda each: each.bounds),
        bracket=widest(lambda each: each.bracket),
    )


def _under_ceiling(finding: Finding, runs: WeightedRuns, values: Values) -> Finding:
    """For f in [0, 1]: E[f] ≤ Σ p·f over what was found, plus the `unfound` probability."""
    interval = finding.bar.interval
    if interval is None or np.isinf(values.unfound).any():
        return finding
    found = (runs.sure_mass * values.most).sum()
    # The sure mass is a little short of each probability, and the ceiling must be a little over.
    ceiling = (found + np.min(values.unfound)) * (1 + 3 * SLACK) + 10 * ROUNDING
    high = np.maximum(ceiling, finding.bar.estimate)
    if high >= interval[1]:
        return finding
    bar = finding.bar._replace(interval=(interval[0], high))
    return finding._replace(bar=bar, interval_of_draws=interval)


def _with_lost_mass(finding: Finding, runs: WeightedRuns, within: Range) -> Finding:
    """With room for the mass of dead ends, which the estimate counts as 0, at any value."""
    mass, mean = runs.mean_lost_mass, finding.bar.estimate
    # It is an estimate too, made of draws.
    most = min(mass + NORMAL_QUANTILE * np.sqrt(mass * runs.draws.typical_weight), 1.0)
    reach = min(within[0], 0), max(within[1], 0)

    def widened(pair: Pair, by: float) -> Pair:
        return pair[0] + by * reach[0], pair[1] + by * reach[1]

    interval = finding.bar.interval
    if interval is not None:
        wider = widened(interval, most)
        low, high = np.where(np.isfinite(wider), inside(wider, reach), wider)
        interval = low, high
    bracket = widened(finding.bracket or (mean, mean), mass)
    return finding._replace(bar=finding.bar._replace(interval=interval), bracket=bracket)
