"""From the errors of the inputs so far to the effort that the others need.

An input's *effort* is one over the weight of one of its draws. It is the number of independent
samples that it would get, if none of its sequences were likely enough to be kept for sure.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cpsbs_jax.estimators.intervals.bounds import Range
from cpsbs_jax.estimators.intervals.pooling import Term
from cpsbs_jax.estimators.intervals.single_run import MISSED_DRAWS, NORMAL_QUANTILE

LEAST_EFFORT, _PILOT_EFFORT = 4, 8.0
# A pilot with less weight saves nothing, and on a peaked input its error would outweigh the rest.
_LEAST_STAKE = 0.1
_STEP = 2 ** (1 / 8)  # between the efforts that are tried
# The inputs to come are planned for this many standard errors more than their expected variance.
# Until the last group it is less, as later groups can make up for bad luck.
_CAUTION, _EARLY_CAUTION, _LEAST_VARIATION = 2.5, 1.0, 0.35
# After bad luck, the inputs to come keep this much of their share. More effort would be wasted.
_LEAST_SHARE = 0.5
# A rare outcome adds both variance and excess when it shows. This leaves some room for that.
_ROOM = 1.5


class FirstRound(NamedTuple):
    """The first pilot of an input, and the weight that it has in that input's estimate."""

    effort: float
    stake: float

    def rest_of(self, whole: float) -> float:
        """The effort e of the round that follows, from stake²/effort + (1 − stake)²/e = 1/whole."""
        left = max(1 / whole - self.stake**2 / self.effort, 1 / (4 * whole))
        return (1 - self.stake) ** 2 / left


def enough_effort(within: Range | None, inputs: int, goal: float) -> float:
    """The most plain samples that an input could need: a metric's range bounds its variance."""
    if within is None or not inputs:
        return np.inf
    span = (within[1] - within[0]) / goal
    return ((NORMAL_QUANTILE * span / 2) ** 2 + MISSED_DRAWS * span) / inputs


def first_round(enough: float) -> FirstRound:
    effort = float(np.clip(enough / 12, LEAST_EFFORT, _PILOT_EFFORT))
    # The best stake is the pilot's share of all the effort, which is mostly well under `enough`.
    stake = min(1.75 * effort / enough, 0.5)
    return FirstRound(effort, stake if stake >= _LEAST_STAKE else 0.0)


class Observed(NamedTuple):
    """One input's error. For a vector, each figure is that of its worst component."""

    line: int
    effort: float
    variance: float
    excess: float  # see `Term`
    doubt: float  # what no effort would take away, such as a cut output's unknown value

    @classmethod
    def of(cls, line: int, effort: float, term: Term) -> "Observed":
        doubt = np.nan_to_num(np.abs(term.bracket - term.estimate), posinf=0)  # nothing closes it
        figures = np.nan_to_num([np.max(figure) for figure in (term.variance, term.excess, doubt)])
        return cls(line, effort, *figures.tolist())


class Forecast:
    """The corpus interval's reach at the end, if the `left` inputs get a given effort.

    `done` are the inputs that count. Those `ahead` are pilot runs on inputs that are still to come.
    No input needs more effort than `enough`, unless some values are in doubt.
    """

    def __init__(
        self, done: Sequence[Observed], ahead: Sequence[Observed], left: int, enough: float
    ):
        self._enough = enough
        self._left, self._inputs = left, len(done) + left
        self._guides = [guide for guide in (done, ahead) if guide]
        self._variance = sum(seen.variance for seen in done)
        self._excess = max((seen.excess for seen in done), default=0.0)
        doubts = [seen.doubt for seen in (*done, *ahead)] or [0.0]
        self._doubt = sum(seen.doubt for seen in done) + left * float(np.mean(doubts))

    def reach(self, effort: float) -> float:
        variance, excess = self._to_come(effort, 0.0)
        square = NORMAL_QUANTILE**2 * (self._variance + variance) + max(self._excess, excess)
        return (square**0.5 + self._doubt) / self._inputs

    def effort_for(self, goal: float, most: float, is_last: bool = True) -> float:
        """The least effort, up to `most`, with which the reach should be within `goal`."""
        most = most if self._doubt else min(most, max(self._enough, LEAST_EFFORT))
        allowed = max(goal * self._inputs - self._doubt, goal * self._inputs / 2) ** 2
        unspent = allowed - NORMAL_QUANTILE**2 * self._variance - self._excess
        unspent = max(unspent, _LEAST_SHARE * allowed * self._left / self._inputs)
        effort = float(LEAST_EFFORT)
        while effort < most:
            variance, excess = self._to_come(effort, _CAUTION if is_last else _EARLY_CAUTION)
            if NORMAL_QUANTILE**2 * variance + max(_ROOM * excess - self._excess, 0) <= unspent:
                break
            effort *= _STEP
        return min(effort, most)

    def _to_come(self, effort: float, caution: float) -> tuple[float, float]:
        """The total variance of the inputs that are left, and their largest excess."""
        if not self._left or not self._guides:
            return 0.0, 0.0
        # The file may be sorted by difficulty, so the guide that asks for more is followed.
        variances, excesses = zip(
            *(self._by(guide, effort, caution) for guide in self._guides), strict=True
        )
        return max(variances), max(excesses)

    def _by(self, guide: Sequence[Observed], effort: float, caution: float) -> tuple[float, float]:
        _, efforts, variances, excesses, _ = np.array(guide).T
        # Variance falls at least as 1/effort, and seldom faster than its square. Take the worse.
        ratio = efforts / effort
        variances, excess = variances * np.maximum(ratio, ratio**2), (excesses * ratio**2).max()
        # Half a draw's worth of an outcome that no input has shown yet.
        mean = variances.mean() + excess / (2 * MISSED_DRAWS**2 * len(guide))
        variation = max(variances.std() / mean if mean else 0, _LEAST_VARIATION)
        return self._left * mean * (1 + caution * variation / self._left**0.5), excess


def shares(variances: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Each input's effort over the common one, from a pilot's variances [n] and costs [n].

    The best effort goes with √(variance / cost). A pilot can miss a rare outcome, so part of the
    mean variance counts for every input. The shares give the variance that equal ones would.
    """
    if not variances.any():
        return np.ones(len(variances))
    guessed = variances + variances.mean() / 4
    best = np.sqrt(guessed / np.maximum(costs, costs.mean()))
    return best * (guessed / best).sum() / guessed.sum()
