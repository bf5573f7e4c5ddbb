"""An error bar from inside a few wide `pivotal` runs, with no need for many repeats.

A run's weights sum to 1. A sequence whose weight w is its probability p was never at risk of being
dropped. The others are its draws: they stand for the mass r = w − p that was not found, and only
they carry error.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from cpsbs_jax.estimators.intervals.bounds import Range
from cpsbs_jax.estimators.intervals.error_bars import ROUNDING

# From this many runs on, their own spread is a better measure than the spread of their draws.
_ENOUGH_RUNS = 12
# Where this share of the draws agree, the others say little about how far a rare one can lie.
_MOSTLY = 0.75
NORMAL_QUANTILE = float(special.ndtri(0.975))


class Draws(NamedTuple):
    """The weights of R runs, each with its sequences in the order of their tokens."""

    weight: np.ndarray  # [R, K]
    unseen: np.ndarray  # [R, K]: r

    @classmethod
    def of(cls, log_prob: np.ndarray, log_weight: np.ndarray) -> "Draws":
        weight = np.exp(log_weight)
        unseen = weight - np.exp(log_prob)
        return cls(weight, np.where(unseen > ROUNDING * weight, unseen, 0))

    @property
    def drawn(self) -> np.ndarray:
        return self.unseen > 0

    @property
    def unseen_mass(self) -> float:
        return float(self.unseen.sum() / len(self.unseen))


class Spread(NamedTuple):
    """Of one number: how far its 95% interval reaches each way."""

    variance: float
    below: float
    above: float
    needs_range: bool = False  # the draws alone did not settle it


def single_run_interval(
    draws: Draws, values: np.ndarray, corrected: np.ndarray, within: Range
) -> Spread:
    """The error of the mean over runs of Σ weight·corrected.

    The interval is a score interval: if the truth lay δ further out on the side to which the draws
    are skewed, the variance would be larger by δ·growth. For a 0/1 metric that is Wilson's, and for
    a symmetric one Student's.

    Args:
        draws: R runs.
        values: f [R, K].
        corrected: f less any control variates [R, K].
        within: The range of f, for when the draws agree.
    """
    drawn, runs = draws.drawn, len(draws.weight)
    unseen, mass = draws.unseen[drawn], draws.unseen_mass
    if not drawn.any():
        return Spread(0.0, 0.0, 0.0)
    plain, own = values[drawn], corrected[drawn]
    typical = np.average(plain, weights=unseen)
    room = np.maximum([typical - within[0], within[1] - typical], 0)
    if len(own) == 1:
        below, above = mass * room
        return Spread(((below + above) / 2) ** 2, below, above, needs_range=True)

    leverage = draws.weight[drawn] * unseen / runs**2
    gaps = own - np.average(own, weights=unseen)
    variance, freedom = _variance(leverage, gaps), len(own) - 1
    if runs >= _ENOUGH_RUNS:
        variance, freedom = (draws.weight * corrected).sum(axis=1).var(ddof=1) / runs, runs - 1
    if np.ptp(own) <= ROUNDING * np.abs(own).max():
        variance, lean = 0.0, 0.0
    else:
        lean = (leverage @ gaps**3) / (leverage @ gaps**2)
    mostly_agree = np.unique(plain, return_counts=True)[1].max() >= _MOSTLY * len(plain)
    reach = np.maximum([-lean, lean], room if mostly_agree else 0)
    growth = reach * leverage.sum() / mass
    # Each side solves δ² = t²·(variance + δ·growth).
    t = special.stdtrit(freedom, 0.975)
    half = t * t * growth / 2
    below, above = half + np.hypot(half, t * np.sqrt(variance))
    return Spread(float(variance), float(below), float(above), bool(mostly_agree))


def _variance(leverage: np.ndarray, gaps: np.ndarray) -> float:
    """n/(n − 1)·Σ w·r·(f − μ)², for `leverage` w·r and `gaps` f − μ."""
    return float(leverage @ gaps**2) * len(gaps) / (len(gaps) - 1)


def assumed_range(values: np.ndarray) -> Range:
    """A stand-in for a range that is not known: 0 to 1 if all values [n] fit there."""
    low, high = float(values.min()), float(values.max())
    if low >= 0 and high <= 1:
        return 0.0, 1.0
    margin = (high - low) / 2 or max(abs(high), 1.0)
    return (max(low - margin, 0.0) if low >= 0 else low - margin), high + margin
