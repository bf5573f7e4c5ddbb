"""From one line's runs and a metric's values on them to an estimate with all that qualifies it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from cpsbs_jax.estimators.intervals import single_run
from cpsbs_jax.estimators.intervals.bounds import SLACK, Range, found_mass, sure_bounds
from cpsbs_jax.estimators.intervals.error_bars import ROUNDING, ErrorBar
from cpsbs_jax.estimators.intervals.single_run import NORMAL_QUANTILE, Draws, Spread
from cpsbs_jax.estimators.weighted import weighted_estimate
from cpsbs_jax.types import ErrorBars

Pair = tuple[np.ndarray, np.ndarray]


class Evidence(NamedTuple):
    """The sequences [R, K] of R independent runs. An empty slot has the log-probability −inf.

    Where a probability is not known exactly, `log_prob` has the least that it can be.
    """

    log_prob: np.ndarray
    log_weight: np.ndarray
    identity: np.ndarray  # equal for equal sequences
    log_ceiling: np.ndarray | None = None  # [R]: under a constraint, bounds on its log-probability
    rank: np.ndarray | None = None  # see `Draws`
    by_chance: np.ndarray | None = None  # the part of each weight at risk, if that is not w − p

    @property
    def draws(self) -> Draws:
        draws = Draws.of(self.log_prob, self.log_weight, self.rank)
        if self.by_chance is None:
            return draws
        return draws._replace(unseen=self.by_chance * (self.by_chance > ROUNDING * draws.weight))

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
    def unseen_mass(self) -> float | None:
        """The share of what counts that no run found; None where there is no telling."""
        is_known = self.log_total < np.inf and (self.log_prob > -np.inf).any()
        return float(max(1 - self.found.sum(), 0)) if is_known else None

    @property
    def is_whole(self) -> bool:
        """Whether the runs found every sequence that counts."""
        return bool(self.found.sum() > 1 - 1.5 * SLACK)

    @property
    def is_exact(self) -> bool:
        """Whether each run alone holds all that counts, with probabilities for its weights."""
        chance, weight = np.exp(np.array([self.log_prob, self.log_weight]) - self.log_total)
        is_complete = (chance.sum(axis=1) > 1 - SLACK / 2).all()
        is_certain = (np.abs(weight - chance).sum(axis=1) < SLACK / 2).all()
        return bool(is_complete and is_certain) and self.is_distinct

    @property
    def is_distinct(self) -> bool:
        """Whether no run holds a sequence twice, or gives one less weight than its probability."""
        held = self.log_prob > -np.inf
        runs = (own[kept] for own, kept in zip(self.identity, held, strict=True))
        is_light = self.log_weight[held] < self.log_prob[held] - 1e-3
        return not is_light.any() and all(len(set(own.tolist())) == len(own) for own in runs)

    @property
    def is_exhaustive(self) -> bool:
        """Whether every run holds all the probability, to rounding, and each sequence once."""
        return bool((np.exp(self.log_prob).sum(axis=1) > 1 - ROUNDING).all()) and self.is_distinct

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
    bias: np.ndarray | None = None  # of a ratio, as the jackknife estimates it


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
            draws, own, less, single_run.likely_range(own[draws.weight > 0], within)
        )
        for own, less in zip(components(values), components(corrected), strict=True)
    ]
    return finding_of(by_run, spreads, evidence.bounds(values, within), within)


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


def with_lost_mass(found: Finding, evidence: Evidence, lost: np.ndarray, within: Range) -> Finding:
    """With room for the runs' `lost` mass [R], which the estimate counts as 0, at any value."""
    if not lost.any():
        return found
    mass, mean = float(lost.mean()), found.bar.estimate
    # It is an estimate too, made of draws.
    most = min(mass + NORMAL_QUANTILE * np.sqrt(mass * evidence.draws.typical_weight), 1.0)
    reach = min(within[0], 0), max(within[1], 0)

    def widened(pair: Pair, by: float) -> Pair:
        return pair[0] + by * reach[0], pair[1] + by * reach[1]

    interval = found.bar.interval and inside(widened(found.bar.interval, most), reach)
    bracket = widened(found.bracket or (mean, mean), mass)
    return found._replace(bar=found.bar._replace(interval=interval), bracket=bracket)


def draws_of(evidence: Evidence, offered: ErrorBars) -> Draws | None:
    """For a sampler whose single run gives an error bar."""
    if offered is ErrorBars.FROM_INDEPENDENT_DRAWS:
        return Draws(np.exp(evidence.log_weight), np.exp(evidence.log_weight))
    return evidence.draws if offered is ErrorBars.FROM_DISTINCT_DRAWS else None


def components(values: np.ndarray) -> np.ndarray:
    """[R, K, ...] as [D, R, K]."""
    return np.moveaxis(values.reshape(*values.shape[:2], -1), 2, 0)


def finding_of(
    by_run: np.ndarray, spreads: list[Spread], bounds: Pair | None, within: Range | None
) -> Finding:
    """From each component's spread. The interval holds the estimate, and the bounds hold both."""
    mean = by_run.mean(axis=0)
    variance, below, above, needs_range = (
        np.reshape(column, mean.shape) for column in zip(*spreads, strict=True)
    )
    # An unbiased estimate may lie outside the bounds, and the truth is then nearer to them.
    centre = mean if bounds is None else np.clip(mean, *bounds)
    rounding = 10 * ROUNDING * (np.abs(mean) + (within[1] - within[0] if within else 0))
    low = np.minimum(mean - below, centre - below / 2) - rounding
    high = np.maximum(mean + above, centre + above / 2) + rounding
    bounds = bounds and holding(bounds, np.clip(mean, *within) if within else mean)
    low, high = inside((low, high), bounds)
    error = np.where(variance > 0, np.sqrt(variance), (high - low) / 2 / NORMAL_QUANTILE)
    assumes = within is None and bool(needs_range.any())
    return Finding(ErrorBar(mean, error, (low, high)), by_run, bounds, variance, assumes)


def holding(pair: Pair, value: np.ndarray) -> Pair:
    """The pair, widened until it holds `value`."""
    return np.minimum(pair[0], value), np.maximum(pair[1], value)


def inside(interval: Pair, bounds: Pair | Range | None) -> Pair:
    low, high = interval if bounds is None else np.clip(interval, *bounds)
    return low, high
