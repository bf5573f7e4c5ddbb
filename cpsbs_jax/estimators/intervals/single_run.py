"""An error bar from inside a few wide `pivotal` runs, with no need for many repeats.

A run's weights sum to 1. A sequence whose weight w is its probability p was never at risk of being
dropped. The others are its draws: they stand for the mass r = w − p that was not found, and only
they carry error.
"""

import statistics
from typing import NamedTuple

import numpy as np
import scipy

from cpsbs_jax.estimators.intervals.bounds import Range
from cpsbs_jax.estimators.intervals.error_bars import ROUNDING

# From this many runs on, their own spread is a better measure than the spread of their draws.
ENOUGH_RUNS = 12
# Where this share of the draws agree, the others say little about how far a rare one can lie.
_MOSTLY = 0.75
# A few neighbours can agree by luck, so the overall variance counts as this many more draws.
_DOUBTED_DRAWS = 12
# n values of kurtosis κ give a variance 2n/(κ − 1) degrees of freedom. This allows for κ = 7.
_DRAWS_PER_FREEDOM, _LEAST_FREEDOM = 3, 4
NORMAL_QUANTILE = statistics.NormalDist().inv_cdf(0.975)
# One time in 40, all of the draws miss a kind of output that holds this many draws' weight.
MISSED_DRAWS = float(np.log(40))


class Draws(NamedTuple):
    """The weights of R runs."""

    weight: np.ndarray  # [R, K]
    unseen: np.ndarray  # [R, K]: r
    # [R, K]: each sequence's place in the order of their tokens, if the draws are stratified by it.
    rank: np.ndarray | None = None

    @classmethod
    def of(
        cls, log_prob: np.ndarray, log_weight: np.ndarray, rank: np.ndarray | None = None
    ) -> "Draws":
        weight = np.exp(log_weight)
        unseen = weight - np.exp(log_prob)
        return cls(weight, np.where(unseen > ROUNDING * weight, unseen, 0), rank)

    @property
    def drawn(self) -> np.ndarray:
        return self.unseen > 0

    @property
    def unseen_mass(self) -> float:
        return float(self.unseen.sum() / len(self.unseen))

    @property
    def typical_weight(self) -> float:
        """What one draw counts for in the mean over the runs."""
        total = self.unseen.sum() * len(self.unseen)
        return float((self.weight * self.unseen).sum() / total) if total else 0.0


class Spread(NamedTuple):
    """Of one number: how far its 95% interval reaches each way."""

    variance: float
    below: float
    above: float
    needs_range: bool = False  # the draws alone did not settle it


def single_run_interval(
    draws: Draws,
    values: np.ndarray,
    corrected: np.ndarray,
    within: Range,
    has_long_tails: bool = False,
) -> Spread:
    """The error of the mean over runs of Σ weight·corrected.

    Args:
        draws: R runs.
        values: f [R, K].
        corrected: f less any control variates [R, K].
        within: How far f may reach, for when the draws agree.
        has_long_tails: Whether a few values may lie far from the rest, as those of outputs that
            end early do. The draws then show their variance less well than normal ones would.
    """
    drawn, runs = draws.drawn, len(draws.weight)
    if not drawn.any():
        return Spread(0.0, 0.0, 0.0)
    room, picked = room_of(draws, values, within), corrected[drawn]
    if len(picked) == 1:
        below, above = draws.unseen_mass * room
        return Spread(_of_one_draw(draws, corrected, (below + above) / 2), below, above, True)

    variance, freedom = variance_of(draws, corrected), len(picked) - 1.0
    # Two values are a 0/1 metric's, whose tails the score interval allows for.
    if has_long_tails and len(np.unique(values[drawn])) > 2:
        freedom = max(freedom / _DRAWS_PER_FREEDOM, min(freedom, _LEAST_FREEDOM))
    if runs >= ENOUGH_RUNS:
        variance, freedom = (draws.weight * corrected).sum(axis=1).var(ddof=1) / runs, runs - 1
    if all_agree(picked):
        variance = 0.0
    is_unsettled = mostly_agree(values[drawn])
    lean = np.maximum(lean_of(draws, corrected), room if is_unsettled else 0)
    student = scipy.special.stdtrit(freedom, 0.975) * np.sqrt(variance)
    below, above = score_reach(student, draws.typical_weight * lean, draws.unseen_mass * room)
    return Spread(float(variance), float(below), float(above), is_unsettled)


def score_reach(student: float, growth: np.ndarray, most: np.ndarray) -> np.ndarray:
    """How far [2] a score interval reaches below and above.

    If the truth lay δ further out on a side to which the draws are skewed, the variance would be
    larger by δ·growth·(1 − δ/most). For a 0/1 metric this is close to Wilson's interval, and with
    no growth it is Student's.
    """
    pull = MISSED_DRAWS * growth
    bend = 1 + pull / np.maximum(np.maximum(most, growth), np.finfo(float).tiny)
    return np.maximum((pull / 2 + np.hypot(pull / 2, np.sqrt(bend) * student)) / bend, student)


def room_of(draws: Draws, values: np.ndarray, within: Range) -> np.ndarray:
    """How far [2] a value can lie below and above that of a typical draw."""
    typical = np.average(values[draws.drawn], weights=draws.unseen[draws.drawn])
    return np.maximum([typical - within[0], within[1] - typical], 0)


def lean_of(draws: Draws, values: np.ndarray) -> np.ndarray:
    """How far [2] the draws' skew reaches below and above. One of the two is 0."""
    drawn = draws.drawn
    if all_agree(values[drawn]):
        return np.zeros(2)
    leverage = (draws.weight * draws.unseen)[drawn]
    gaps = values[drawn] - np.average(values[drawn], weights=draws.unseen[drawn])
    lean = (leverage @ gaps**3) / max(leverage @ gaps**2, np.finfo(float).tiny)
    return np.maximum([-lean, lean], 0)


def all_agree(values: np.ndarray) -> bool:
    return bool(np.ptp(values) <= ROUNDING * np.abs(values).max())


def mostly_agree(values: np.ndarray) -> bool:
    return bool(np.unique(values, return_counts=True)[1].max() >= _MOSTLY * len(values))


def variance_of(draws: Draws, values: np.ndarray) -> float:
    """Σ w·r·s², where s² is the variance among the sequences that a draw stands for.

    Stratified draws compete only with their neighbours in the order of their tokens, so half the
    squared difference between neighbours measures s². Otherwise the distance from the mean does.
    """
    drawn = draws.drawn
    leverage, picked = (draws.weight * draws.unseen)[drawn] / len(drawn) ** 2, values[drawn]
    overall = float(leverage @ _squared_deviations(picked, draws.unseen[drawn]))
    if draws.rank is None or drawn.sum(axis=1).min() < 2:
        return overall
    run = np.nonzero(drawn)[0]
    order = np.lexsort((draws.rank[drawn], run))
    between = (leverage[order][1:] + leverage[order][:-1]) / 2
    squares = (between * np.diff(picked[order]) ** 2 / 2)[np.diff(run[order]) == 0]
    trust = len(picked) / (len(picked) + _DOUBTED_DRAWS)
    return trust * float(squares.mean() * len(picked)) + (1 - trust) * overall


def _squared_deviations(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """From the weighted mean, scaled so that each [n] has the expectation s².

    A heavy draw pulls the mean to itself, and so would hide its own deviation. With equal weights
    the scale is the usual n/(n − 1).
    """
    shares = weights / weights.sum()
    left = (1 - shares) ** 2 + (shares @ shares - shares**2)
    return (values - shares @ values) ** 2 / np.maximum(left, ROUNDING**2)


def _of_one_draw(draws: Draws, values: np.ndarray, reach: float) -> float:
    """A lone draw's variance, from how far it lies from the sure sequences, if there are any."""
    drawn = draws.drawn
    sure = (draws.weight > 0) & ~drawn
    if not sure.any():
        return reach**2
    gap = values[drawn][0] - np.average(values[sure], weights=draws.weight[sure])
    # Its own probability can be half of its weight, and then w·r is half of what is at stake.
    return float(2 * draws.typical_weight * draws.unseen_mass * gap**2)


def assumed_range(values: np.ndarray) -> Range:
    """A stand-in for a range that is not known: 0 to 1 if all values [n] fit there."""
    low, high = float(values.min()), float(values.max())
    if low >= 0 and high <= 1:
        return 0.0, 1.0
    margin = (high - low) / 2 or max(abs(high), 1.0)
    return (max(low - margin, 0.0) if low >= 0 else low - margin), high + margin


def likely_range(values: np.ndarray, within: Range | None) -> Range:
    """How far an unseen value may lie. Values [n] that differ show the scale of a difference.

    One more word moves BLEU by a few points, and not to the end of its range.
    """
    if within is None:
        return assumed_range(values)
    low, high = float(values.min()), float(values.max())
    if all_agree(values):
        return within
    return max(2 * low - high, within[0]), min(2 * high - low, within[1])
