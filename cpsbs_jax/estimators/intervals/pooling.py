"""The mean of independent estimates for many inputs, with two intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from cpsbs_jax.estimators.intervals import single_run
from cpsbs_jax.estimators.intervals.bounds import Pair, Range
from cpsbs_jax.estimators.intervals.error_bars import ErrorBar
from cpsbs_jax.estimators.intervals.single_run import NORMAL_QUANTILE, Draws


class Term(NamedTuple):
    """One input's estimate. Each array has the shape of one value, and NaN stands for unknown."""

    estimate: np.ndarray
    variance: np.ndarray
    freedom: float  # of the variance
    # By how much the square of each side of its interval exceeds what the variance accounts for.
    excess: np.ndarray  # [2, ...]
    bracket: np.ndarray  # [2, ...]: their expectations lie below and above the truth
    bounds: np.ndarray | None = None  # they always hold
    weight: float = 1.0  # in the mean
    bias: np.ndarray | float = 0.0  # an estimate of it, which is only good in a sum
    by_run: np.ndarray | None = None  # [R, ...], if the variance is that of their mean

    @classmethod
    def unknown(cls, others: Sequence["Term"], within: Range | None) -> "Term":
        """For an input of which nothing is known. It leaves the mean of the `others` as it is."""
        estimates = np.array([term.estimate for term in others])
        weights = [term.weight for term in others]
        mean = np.average(estimates, axis=0, weights=weights if any(weights) else None)
        ends = np.array([end + 0 * mean for end in within or single_run.assumed_range(estimates)])
        bounds = ends if within else None
        return cls(
            mean, 0 * mean, np.inf, np.zeros_like(ends), ends, bounds, float(np.mean(weights))
        )

    def like(self, other: "Term") -> "Term":
        """A term of one number, repeated for each component of the `other`'s vector."""
        zero = 0 * other.estimate
        estimate, variance = self.estimate + zero, self.variance + zero
        excess, bracket = (np.add.outer(pair, zero) for pair in (self.excess, self.bracket))
        bounds = None if self.bounds is None else np.add.outer(self.bounds, zero)
        return Term(estimate, variance, self.freedom, excess, bracket, bounds, self.weight)


def weighted(terms: Sequence[Term]) -> list[Term]:
    """Terms whose plain mean is the weighted mean of these. Each `weight` then has the mean 1."""
    mean = float(np.mean([term.weight for term in terms])) or 1.0

    def scaled(term: Term, by: float) -> Term:
        estimate, variance, freedom, excess, bracket = term[:5]
        parts = by * estimate, by**2 * variance, freedom, by**2 * excess, by * bracket
        return Term(*parts, weight=by, bias=by * term.bias)

    return [
        term if term.weight == mean == 1 else scaled(term, term.weight / mean) for term in terms
    ]


def brackets_of(terms: Sequence[Term]) -> np.ndarray:
    """[inputs, 2, ...] of `weighted` terms, for `over_inputs`.

    Other inputs would have other weights too, so a ratio varies only by its terms' residuals.
    """
    mean = np.mean([term.estimate for term in terms], axis=0)
    return np.array([term.bracket - (term.weight - 1) * mean for term in terms])


def sampling_bar(terms: Sequence[Term], inputs: int) -> ErrorBar:
    """Σ terms / inputs for independent terms, with Welch's interval on these inputs."""
    return _bar(terms, inputs, *_welch(terms))


def _welch(terms: Sequence[Term]) -> tuple[np.ndarray, np.ndarray]:
    """The variance of the terms' sum, and how far Student's interval reaches."""
    variances = np.array([term.variance for term in terms])
    total = variances.sum(axis=0)
    shares = variances / np.where(total > 0, total, 1)
    inverse = np.tensordot([1 / term.freedom for term in terms], shares**2, 1)
    return total, scipy.special.stdtrit(1 / np.maximum(inverse, 1e-9), 0.975) * np.sqrt(total)


def _bar(terms: Sequence[Term], inputs: int, variance: np.ndarray, reach: np.ndarray) -> ErrorBar:
    """The largest excess is added once, which leaves a single term's interval as it is, and allows
    for a rare outcome that no input has shown yet. The bias may be twice its estimate."""
    below, above = np.sqrt(reach**2 + np.max([term.excess for term in terms], axis=0))
    low, high = np.sum([term.bracket for term in terms], axis=0)
    bias = 2 * sum(term.bias for term in terms)
    low, high = low - np.maximum(bias, 0), high - np.minimum(bias, 0)
    mean = np.sum([term.estimate for term in terms], axis=0) / inputs
    error = np.where(variance > 0, np.sqrt(variance), (below + above) / 2 / NORMAL_QUANTILE)
    interval = (low - below) / inputs, (high + above) / inputs
    if np.isnan(interval).all():  # a term with no error leaves the mean with none
        return ErrorBar(mean, None, None)
    return ErrorBar(mean, error / inputs, interval)


def over_inputs(
    brackets: np.ndarray, clusters: np.ndarray, here: Pair | None, within: Range | None
) -> Pair | None:
    """The interval for the mean on other inputs like these, from their brackets [inputs, 2, ...].

    Inputs with the same number, from 0, in `clusters` [inputs] are one observation. Their spread
    holds the sampling error too. The interval is never narrower than that on these inputs, `here`.
    """
    sizes = np.bincount(clusters)
    count, shares = len(sizes), sizes / len(clusters)
    if count < 2:
        return None
    draws = Draws(shares[None], shares[None])
    # Clusters of unequal sizes show their spread only as well as fewer equal ones would.
    freedom = max(1 / (shares @ shares) - 1, 1)
    widening = scipy.special.stdtrit(freedom, 0.975) / scipy.special.stdtrit(count - 1, 0.975)

    def end(values: np.ndarray, side: int) -> float:
        if not np.isfinite(values).all():  # one input's end is not known, so the mean's is not
            return (-np.inf, np.inf)[side]
        means = np.bincount(clusters, values) / sizes
        _, *reach, _ = single_run.single_run_interval(
            draws, means[None], means[None], within or _range_of(values)
        )
        return values.mean() + widening * (-reach[0], reach[1])[side]

    low, high = (np.apply_along_axis(end, 0, brackets[:, side], side) for side in (0, 1))
    return (low, high) if here is None else (np.fmin(low, here[0]), np.fmax(high, here[1]))


def _range_of(values: np.ndarray) -> Range:
    return float(values.min()), float(values.max())
