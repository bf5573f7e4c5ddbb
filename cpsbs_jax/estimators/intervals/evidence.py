"""From one line's runs and a metric's values on them to an estimate with all that qualifies it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from cpsbs_jax.estimators.intervals import single_run
from cpsbs_jax.estimators.intervals.bounds import SLACK, Range, found_mass, sure_bounds
from cpsbs_jax.estimators.intervals.error_bars import ROUNDING, ErrorBar, error_bar
from cpsbs_jax.estimators.intervals.single_run import NORMAL_QUANTILE, Draws, Spread
from cpsbs_jax.estimators.weighted import weighted_estimate
from cpsbs_jax.types import ErrorBars

Pair = tuple[np.ndarray, np.ndarray]

# Draws that end with less than this share of what they may stand for say nothing of the error.
_DIED_OUT = 0.05


class Evidence(NamedTuple):
    """The sequences [R, K] of R independent runs. An empty slot has the log-probability −inf."""

    log_prob: np.ndarray
    log_weight: np.ndarray
    identity: np.ndarray  # equal for equal sequences
    log_ceiling: np.ndarray | None = None  # [R]: under a constraint, bounds on its log-probability

    @property
    def draws(self) -> Draws:
        return Draws.of(self.log_prob, self.log_weight)

    @property
    def constrained(self) -> bool:
        return self.log_ceiling is not None

    @property
    def log_total(self) -> float:
        """A sure upper bound on the log-probability of all sequences that count."""
        return 0.0 if self.log_ceiling is None else float(self.log_ceiling.min())

    @property
    def log_mean_total(self) -> float:
        """log Ẑ, where Ẑ is the mean over runs of Σ weight."""
        return float(special.logsumexp(self.log_weight) - np.log(len(self.log_weight)))

    @property
    def found(self) -> np.ndarray:
        """Each distinct sequence's sure share [R, K] of all that count."""
        return found_mass(self.log_prob - self.log_total, self.identity)

    @property
    def is_whole(self) -> bool:
        """Whether the runs found every sequence that counts."""
        return bool(self.found.sum() > 1 - 1.5 * SLACK)

    def with_sure_weights(self) -> "Evidence":
        """Each sequence weighs its probability. The weights only share out the unseen mass."""
        found = self.found / max(self.found.sum(), 1)
        weight = found + max(1 - found.sum(), 0) * special.softmax(self.log_weight)
        with np.errstate(divide="ignore"):
            return self._replace(log_weight=np.log(len(weight) * weight))

    def bounds(self, values: np.ndarray, within: Range | None) -> Pair | None:
        return within and sure_bounds(self.found, values, within)


class Finding(NamedTuple):
    """Each array has the shape of one value of the metric."""

    bar: ErrorBar
    values: np.ndarray  # [R, ...], whose mean is the estimate
    bounds: Pair | None = None
    # From inside wide runs. It is 0 where all draws agree, though the interval is not a point.
    variance: np.ndarray | None = None
    assumes_range: bool = False
    # Where more than chance is in doubt: the least and the most that the estimate could have been.
    bracket: Pair | None = None


def from_single_runs(
    evidence: Evidence,
    values: np.ndarray,
    within: Range | None,
    corrected: np.ndarray | None = None,
    draws: Draws | None = None,
) -> Finding:
    """E[f] from runs whose weights sum to 1.

    Args:
        evidence: R runs.
        values: f [R, K, ...], zero in empty slots.
        within: The range of f, if it is known.
        corrected: f less control variates [R, K, ...].
        draws: For a method other than `pivotal`.
    """
    draws = evidence.draws if draws is None else draws
    corrected = values if corrected is None else corrected
    by_run = np.einsum("rk,rk...->r...", draws.weight, corrected)
    spreads = [
        single_run.single_run_interval(
            draws, own, less, within or single_run.assumed_range(own[draws.weight > 0])
        )
        for own, less in zip(_components(values), _components(corrected), strict=True)
    ]
    return _finding(by_run, spreads, evidence.bounds(values, within), within)


def from_repeats(evidence: Evidence, values: np.ndarray, within: Range | None) -> Finding:
    """E[f] with Student's interval over the runs, for any sampler."""
    by_run = weighted_estimate(evidence.log_weight, values)
    return Finding(error_bar(by_run), by_run, evidence.bounds(values, within))


def from_bounds(evidence: Evidence, values: np.ndarray, within: Range | None) -> Finding:
    """E[f] from evidence `with_sure_weights`. Its interval is the bounds, if f has a range."""
    by_run = weighted_estimate(evidence.log_weight, values)
    mean, bounds = by_run.mean(axis=0), evidence.bounds(values, within)
    if bounds is None:
        return Finding(ErrorBar(mean, None, None), by_run)
    bar = ErrorBar(np.clip(mean, *bounds), (bounds[1] - bounds[0]) / 2 / NORMAL_QUANTILE, bounds)
    return Finding(bar, by_run, bounds, np.zeros_like(mean), bracket=bounds)


def with_doubt(
    find: Callable[[np.ndarray], Finding],
    values: np.ndarray,
    in_doubt: np.ndarray,
    within: tuple[ArrayLike, ArrayLike],
) -> Finding:
    """`find(values)`, with room for the slots `in_doubt` [R, K] to have any value `within`."""
    found = find(values)
    if not in_doubt.any():
        return found
    in_doubt = in_doubt.reshape(in_doubt.shape + (1,) * (values.ndim - 2))
    low, high = (find(np.where(in_doubt, end, values)) for end in within)

    def reach(own: Pair | None, lower: Pair | None, upper: Pair | None) -> Pair:
        """The widest of three pairs. One that is missing counts as its estimate."""
        sides = zip((own, lower, upper), (found, low, high), strict=True)
        ends = [end for pair, each in sides for end in pair or [each.bar.estimate]]
        return np.fmin.reduce(ends), np.fmax.reduce(ends)

    interval = reach(found.bar.interval, low.bar.interval, high.bar.interval)
    return found._replace(
        bar=found.bar._replace(interval=found.bar.interval and interval),
        bounds=found.bounds and reach(found.bounds, low.bounds, high.bounds),
        bracket=reach(found.bracket, low.bracket, high.bracket),
    )


def draws_of(evidence: Evidence, offered: ErrorBars) -> Draws | None:
    """For a sampler whose single run gives an error bar."""
    if offered is ErrorBars.FROM_INDEPENDENT_DRAWS:
        return Draws(np.exp(evidence.log_weight), np.exp(evidence.log_weight))
    return evidence.draws if offered is ErrorBars.FROM_DISTINCT_DRAWS else None


def given_constraint(
    evidence: Evidence, values: np.ndarray, within: Range | None, plus_log_total: bool = False
) -> Finding:
    """E[f | constraint] as Σ weight·f / Σ weight over all runs, which is consistent and biased.

    Its variance is the jackknife's, over the runs. There must be a survivor.
    With `plus_log_total`, log Ẑ is added with its own error, which turns −log p into the entropy.
    """
    weight = np.exp(evidence.log_weight - evidence.log_weight.max())
    share, runs = weight / weight.sum(), len(weight)
    values = values + evidence.log_mean_total if plus_log_total else values
    mean = np.tensordot(share, values, 2)
    by_run = mean + runs * np.einsum("rk,rk...->r...", share, values - mean)
    if plus_log_total:
        by_run += runs * share.sum(axis=1) - 1
    bounds = evidence.bounds(values, within)
    if runs < 2 and evidence.is_whole:
        return _finding(by_run, [Spread(0.0, 0.0, 0.0)] * mean.size, bounds, within)
    if runs < 2:
        return Finding(ErrorBar(mean, None, None), by_run, bounds)
    overlooked = _overlooked(evidence)
    # Only the weight that is not a sequence's own probability can be misplaced.
    held = share > 0
    at_risk = -np.expm1(np.minimum(evidence.log_prob[held] - evidence.log_weight[held], 0))
    leverage = float(share[held] ** 2 @ at_risk)
    # A heavy run draws the mean toward itself, so its distance from the mean understates its error.
    stretch = (1 - 1 / runs) / np.maximum(1 - share.sum(axis=1), 1 / runs)
    spreads = []
    for own, run_values in zip(_components(values), by_run.reshape(runs, -1).T, strict=True):
        seen, centre = own[held], run_values.mean()
        low, high = within or single_run.assumed_range(seen)
        variance = (stretch * (run_values - centre)).var(ddof=1) / runs
        agree = np.ptp(seen) <= ROUNDING * np.abs(seen).max() and not plus_log_total
        # A typical draw's weight on a value not yet seen would shift the mean by this much.
        ends = (low, high) if agree else (seen.min(), seen.max())
        growth = leverage * np.maximum([centre - ends[0], ends[1] - centre], 0)
        reach = special.stdtrit(runs - 1, 0.975) * np.sqrt(variance)
        shift = overlooked / (1 + overlooked) * np.array([centre - low, high - centre])
        below, above = np.maximum(reach, np.maximum(NORMAL_QUANTILE**2 * growth, shift))
        spreads.append(Spread(0.0 if agree else variance, below, above, bool(agree)))
    return _finding(by_run, spreads, bounds, within)


def of_constraint(evidence: Evidence) -> Finding:
    """The constraint's probability, as the mean over runs of Σ weight.

    Rare large weights skew it to the right, so the interval reaches up by Student's factor on a
    logarithmic scale.
    """
    by_run = np.exp(evidence.log_weight).sum(axis=1)
    runs, mean = len(by_run), by_run.mean()
    found = found_mass(evidence.log_prob, evidence.identity).sum()
    ceiling = max(np.exp(evidence.log_total), found, np.finfo(float).tiny)
    bounds = np.asarray(found), np.asarray(ceiling)
    if runs < 2 and evidence.is_whole:
        return _finding(by_run, [Spread(0.0, 0.0, 0.0)], bounds, None)
    if runs < 2:
        return Finding(ErrorBar(mean, None, None), by_run, bounds)
    if mean == 0:
        return Finding(ErrorBar(mean, bounds[1] / 4, bounds), by_run, bounds)
    # Relative to the mean, as the square of a tiny probability would underflow.
    relative = (by_run / mean).std(ddof=1) / np.sqrt(runs)
    reach = special.stdtrit(runs - 1, 0.975) * relative + ROUNDING * (1 - np.log(mean))
    low, high = mean * (1 - reach), mean * max(np.exp(reach), 1 + _overlooked(evidence))
    if relative <= ROUNDING:
        low, high = bounds  # runs that agree are no proof that nothing is missing
    bar = ErrorBar(mean, mean * relative, _inside((np.asarray(low), np.asarray(high)), bounds))
    return Finding(bar, by_run, bounds)


def _overlooked(evidence: Evidence) -> float:
    """Over Ẑ: what may have been missed if the draws all but died out, and otherwise 0.

    Then the runs agree only because they keep the same likely sequences. n draws from the dropped
    mass can all miss a part of about z²/n of it. For a rare constraint that is far above Ẑ and says
    nothing, so it counts up to Ẑ.
    """
    if evidence.log_total == np.inf:
        return 0.0
    log_mean = evidence.log_mean_total
    draws = Draws.of(evidence.log_prob - log_mean, evidence.log_weight - log_mean)
    dropped = max(1 - evidence.found.sum(), ROUNDING)
    log_missed = np.log(NORMAL_QUANTILE**2 / draws.weight.size * dropped) + evidence.log_total
    missed = float(np.exp(min(log_missed - log_mean, 0)))
    return missed if draws.unseen_mass < _DIED_OUT * missed else 0.0


def _components(values: np.ndarray) -> np.ndarray:
    """[R, K, ...] as [D, R, K]."""
    return np.moveaxis(values.reshape(*values.shape[:2], -1), 2, 0)


def _finding(
    by_run: np.ndarray, spreads: list[Spread], bounds: Pair | None, within: Range | None
) -> Finding:
    mean = by_run.mean(axis=0)
    variance, below, above, needs_range = (
        np.reshape(column, mean.shape) for column in zip(*spreads, strict=True)
    )
    # An unbiased estimate may lie outside the bounds, and the truth is then nearer to them.
    centre = mean if bounds is None else np.clip(mean, *bounds)
    rounding = 10 * ROUNDING * (np.abs(mean) + (within[1] - within[0] if within else 0))
    low = np.minimum(mean - below, centre - below / 2) - rounding
    high = np.maximum(mean + above, centre + above / 2) + rounding
    low, high = _inside((low, high), bounds)
    error = np.where(variance > 0, np.sqrt(variance), (high - low) / 2 / NORMAL_QUANTILE)
    assumes = within is None and bool(needs_range.any())
    return Finding(ErrorBar(mean, error, (low, high)), by_run, bounds, variance, assumes)


def _inside(interval: Pair, bounds: Pair | None) -> Pair:
    low, high = interval if bounds is None else np.clip(interval, *bounds)
    return low, high
