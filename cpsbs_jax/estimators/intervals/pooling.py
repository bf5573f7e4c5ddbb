"""The mean of independent estimates for many inputs, with two intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from cpsbs_jax.estimators.intervals import single_run
from cpsbs_jax.estimators.intervals.bounds import Range
from cpsbs_jax.estimators.intervals.error_bars import ErrorBar
from cpsbs_jax.estimators.intervals.single_run import NORMAL_QUANTILE, Draws

Interval = tuple[np.ndarray, np.ndarray]


class Term(NamedTuple):
    """One input's estimate. Each array has the shape of one value, and NaN stands for unknown."""

    estimate: np.ndarray
    variance: np.ndarray
    freedom: float  # of the variance
    # By how much the square of each side of its interval exceeds what the variance accounts for.
    excess: np.ndarray  # [2, ...]
    bracket: np.ndarray  # [2, ...]: their expectations lie below and above the truth
    bounds: list | None = None  # they always hold
    weight: float = 1.0  # in the mean

    def __neg__(self) -> "Term":
        return self._replace(
            estimate=-self.estimate, excess=self.excess[::-1], bracket=-self.bracket[::-1]
        )


def weighted(terms: Sequence[Term]) -> list[Term]:
    """Terms whose plain mean is the weighted mean of these. Each `weight` then has the mean 1."""
    mean = float(np.mean([term.weight for term in terms])) or 1.0

    def scaled(term: Term, by: float) -> Term:
        estimate, variance, freedom, excess, bracket = term[:5]
        return Term(
            by * estimate, by**2 * variance, freedom, by**2 * excess, by * bracket, None, by
        )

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
    """Σ terms / inputs, with its interval on these inputs.

    It is Welch's. A skewed term widens it: the largest excess is added once, which leaves a single
    term's interval as it is, and allows for a rare outcome that no input has shown yet.
    """
    variances = np.array([term.variance for term in terms])
    total = variances.sum(axis=0)
    shares = variances / np.where(total > 0, total, 1)
    inverse = np.tensordot([1 / term.freedom for term in terms], shares**2, 1)
    t = special.stdtrit(1 / np.maximum(inverse, 1e-9), 0.975)
    below, above = np.sqrt(t**2 * total + np.max([term.excess for term in terms], axis=0))
    low, high = np.sum([term.bracket for term in terms], axis=0)
    mean = np.sum([term.estimate for term in terms], axis=0) / inputs
    error = np.where(total > 0, np.sqrt(total), (below + above) / 2 / NORMAL_QUANTILE) / inputs
    interval = (low - below) / inputs, (high + above) / inputs
    # A term with no error leaves the mean with none.
    return (
        ErrorBar(mean, None, None) if np.isnan(interval).all() else ErrorBar(mean, error, interval)
    )


def over_inputs(
    brackets: np.ndarray, own: Interval | None, within: Range | None
) -> Interval | None:
    """The interval for the mean on other inputs like these, from their brackets [inputs, 2, ...].

    Their spread holds the sampling error too. It is never narrower than `own`, on these inputs.
    """
    count = len(brackets)
    if count < 2:
        return None
    draws = Draws(*np.full((2, 1, count), 1 / count))

    def end(values: np.ndarray, side: int) -> float:
        _, *reach, _ = single_run.single_run_interval(
            draws, values[None], values[None], within or _range_of(values)
        )
        return values.mean() + (-reach[0], reach[1])[side]

    low, high = (np.apply_along_axis(end, 0, brackets[:, side], side) for side in (0, 1))
    return (low, high) if own is None else (np.fmin(low, own[0]), np.fmax(high, own[1]))


def _range_of(values: np.ndarray) -> Range:
    return float(values.min()), float(values.max())
