"""The gap between two systems on one input, from outputs that were scored under both.

Let p and q be the chances that a and b give an output, f its grade, and h = (p − q)/(p + q). For
any baseline c, the balance heuristic of multiple importance sampling gives

    a − b = E_p[h·(f − c)] + E_q[h·(f − c)].

A baseline must have the same mean in both sums, and must not depend on the sum that it is in. Each
side can estimate Σ f·2pq/(p + q) alone, so each takes that from the other's samples. For
independent y from a and y' from b, this comes to

    a − b = E[(f(y) − f(y'))·(1 − u(y)·u(y'))],   u(y) = 1 − h(y),   u(y') = 1 + h(y').

The *overlap* u is 1 for equal systems, so that every term is 0. It is 0 for an output that the
other system cannot give, which leaves the plain difference.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from cpsbs_jax.estimators.intervals import single_run
from cpsbs_jax.estimators.intervals.bounds import Range, sure_bounds
from cpsbs_jax.estimators.intervals.finding import components
from cpsbs_jax.estimators.intervals.mean import Values
from cpsbs_jax.estimators.intervals.pooling import Term
from cpsbs_jax.estimators.intervals.runs import WeightedRuns
from cpsbs_jax.estimators.intervals.single_run import ENOUGH_RUNS, MISSED_DRAWS, Draws


class Scored(NamedTuple):
    """One side's runs on one input. They are independent of the other side's."""

    runs: WeightedRuns
    # [R, K]: an output's log-probability under this system, less that under the other. It is +inf
    # where the other could not give it.
    log_ratio: np.ndarray
    # How far scoring a given output strays from the log-probability with which it was drawn.
    mismatch: float = 0.0


def gap(
    a: Scored, b: Scored, a_values: Values, b_values: Values, within: Range
) -> tuple[Term, np.ndarray]:
    """a − b, and (a + b)/2.

    Args:
        a: The runs [R, K] of one system.
        b: Those of the other.
        a_values: f on a's slots [R, K, ...].
        b_values: The same function on b's.
        within: How far f may reach on an output that neither side found.
    """
    ours, theirs = _Side.of(a), _Side.of(b)
    f, g = _with_dead_end(a_values, a, within), _with_dead_end(b_values, b, within)
    a_mean, b_mean = ours.mean(f.taken), theirs.mean(g.taken)
    a_effects = ours.effects(f.taken, theirs, g.taken)
    b_effects = theirs.effects(g.taken, ours, f.taken)
    estimate = ours.mean(a_effects)

    # Each system would go on from a cut output in its own way, so that doubt does not cancel.
    a_doubt, a_variance = ours.with_doubt(a_effects, f)
    b_doubt, b_variance = theirs.with_doubt(b_effects, g)
    # To first order, rounding adds at most half of each side's covariance of f with its mismatch.
    deviation = np.maximum(ours.deviation(f.taken), theirs.deviation(g.taken))
    rounding = deviation * (a.mismatch + b.mismatch) / 2
    bracket = estimate + a_doubt - b_doubt[::-1] + np.array([-rounding, rounding])

    # Both samples may have missed a kind of output that only one side gives. It would stand where
    # the other side has a typical one.
    low, high = within
    a_room = np.maximum([b_mean - low, high - b_mean], 0)
    b_room = np.maximum([high - a_mean, a_mean - low], 0)
    excess = np.maximum(ours.missed_mass * a_room, theirs.missed_mass * b_room) ** 2
    freedom, bounds = min(ours.freedom, theirs.freedom), None
    if a_values.within and b_values.within:
        bounds = (
            _sure_bounds(a.runs, a_values, within) - _sure_bounds(b.runs, b_values, within)[::-1]
        )
    term = Term(estimate, a_variance + b_variance, freedom, excess, bracket, bounds)
    return term, (a_mean + b_mean) / 2


def total_variation(a: Scored, b: Scored) -> Term:
    """½·Σ|p − q| = ½(E_p|h| + E_q|h|). No metric within [0, 1] has a larger gap."""
    sides = _Side.of(a), _Side.of(b)
    terms = [np.abs(np.tanh(side.log_ratio / 2)) / 2 for side in sides]
    return _sum_over_both(sides, terms, 0.5, rounding=(a.mismatch + b.mismatch) / 4)


def kl_divergence(a: Scored, b: Scored) -> Term | None:
    """KL(p‖q) = Σ p·log(p/q) − p + q, in nats. None if b cannot give one of a's outputs."""
    if np.isposinf(a.log_ratio[a.runs.valid]).any() or a.runs.mean_lost_mass:
        return None
    sides = _Side.of(a), _Side.of(b)
    terms = [_kl_term(sides[0].log_ratio), _kl_term(-sides[1].log_ratio)]
    largest = max(1.0, *(term.max() for term in terms))
    size = float(sum(side.mean(term) for side, term in zip(sides, terms, strict=True)))
    # An error of ε in a log-ratio r moves its term, which is about r²/4, by r·ε/2 + ε²/4.
    mismatch = max(a.mismatch, b.mismatch)
    rounding = np.sqrt(2 * size) * mismatch + mismatch**2 / 2
    return _sum_over_both(sides, terms, largest, rounding)


def _kl_term(log_ratio: np.ndarray) -> np.ndarray:
    """(p·log(p/q) − p + q)/(p + q), which is never negative."""
    finite = np.where(np.isfinite(log_ratio), log_ratio, 0)
    return np.maximum(scipy.special.expit(log_ratio) * finite - np.tanh(log_ratio / 2), 0)


class _Side(NamedTuple):
    """`Scored`, with one more slot in each run if any met a dead end."""

    draws: Draws
    log_ratio: np.ndarray  # 0 in an empty slot
    is_by_runs: bool  # whether its error is measured by the spread between its runs

    @classmethod
    def of(cls, scored: Scored) -> "_Side":
        runs, draws = scored.runs, scored.runs.draws
        log_ratio = np.where(runs.valid, scored.log_ratio, 0)
        if runs.lost_mass is not None and runs.mean_lost_mass:
            draws = Draws(*(np.c_[table, runs.lost_mass] for table in (draws.weight, draws.unseen)))
            log_ratio = np.c_[log_ratio, np.full(len(log_ratio), np.inf)]
        return cls(draws, log_ratio, not runs.has_own_error_bar or len(log_ratio) >= ENOUGH_RUNS)

    @property
    def freedom(self) -> float:
        return len(self.log_ratio) - 1 if self.is_by_runs else np.inf

    @property
    def missed_mass(self) -> float:
        """What a kind of output can hold, if no draw has shown it."""
        # Weights that do not sum to 1 show that the runs are off by at least so much.
        lacking = abs(1 - float(self.mean(np.ones_like(self.log_ratio))))
        return max(MISSED_DRAWS * self.draws.typical_weight, lacking)

    def overlap(self, values: np.ndarray) -> np.ndarray:
        """u, shaped to multiply values [R, K, ...]."""
        overlap = 2 * scipy.special.expit(-self.log_ratio)
        return overlap.reshape(overlap.shape + (1,) * (values.ndim - 2))

    def mean(self, values: np.ndarray) -> np.ndarray:
        return np.tensordot(self.draws.weight, values, 2) / len(values)

    def deviation(self, values: np.ndarray) -> np.ndarray:
        return np.sqrt(self.mean((values - self.mean(values)) ** 2))

    def effects(self, values: np.ndarray, other: "_Side", its_values: np.ndarray) -> np.ndarray:
        """For each of its slots, the mean of (f − f')·(1 − u·u') over the other side's."""
        ones, its_overlap = np.ones_like(its_values), other.overlap(its_values)
        plain = values * other.mean(ones) - other.mean(its_values)
        shared = values * other.mean(its_overlap * ones) - other.mean(its_overlap * its_values)
        return plain - self.overlap(values) * shared

    def variance(self, terms: np.ndarray) -> np.ndarray:
        """Of the `mean` of terms [R, K, ...]."""
        if self.is_by_runs:
            by_run = np.einsum("rk,rk...->r...", self.draws.weight, terms)
            return by_run.var(axis=0, ddof=1) / len(by_run)
        return np.reshape(list(map(self._among_draws, components(terms))), terms.shape[2:])

    def _among_draws(self, terms: np.ndarray) -> float:
        if self.draws.drawn.sum() > 1:
            # A prefix that was drawn early can leave several outputs, which then err together. So
            # all of a drawn output's weight counts as at risk, as it would with replacement.
            at_risk = np.where(self.draws.drawn, self.draws.weight, 0)
            return single_run.variance_of(self.draws._replace(unseen=at_risk), terms)
        seen = terms.min(), terms.max()
        return single_run.single_run_interval(self.draws, terms, terms, seen).variance

    def with_doubt(self, effects: np.ndarray, values: Values) -> tuple[np.ndarray, np.ndarray]:
        """How far [2, ...] the values in doubt could move its mean, and the largest variance."""
        moves = [values.least - values.taken, values.most - values.taken]
        finite = [np.where(np.isfinite(move), move, 0) for move in moves]
        is_open = [np.isinf(move).any(axis=(0, 1)) for move in moves]
        below = np.where(is_open[0], -np.inf, self.mean(finite[0]))
        above = np.where(is_open[1], np.inf, self.mean(finite[1]))
        cases = [effects, *(effects + move for move in finite if move.any())]
        return np.array([below, above]), np.max([self.variance(case) for case in cases], axis=0)


def _with_dead_end(values: Values, scored: Scored, within: Range) -> Values:
    """A dead end counts as 0, as it does in a mean, and could be anything."""
    if not scored.runs.mean_lost_mass:
        return values
    slot = np.zeros_like(values.taken[:, :1])
    tables = values.taken, values.least, values.most
    ends = 0, min(within[0], 0), max(within[1], 0)
    taken, least, most = (
        np.concatenate([table, slot + end], axis=1) for table, end in zip(tables, ends, strict=True)
    )
    return Values(taken, least, most, values.within)


def _sure_bounds(runs: WeightedRuns, values: Values, within: Range) -> np.ndarray:
    """[2, ...], on one side's mean. They keep the allowance within the mass that was not found."""
    mass = runs.sure_mass
    low, high = (
        sure_bounds(mass, values.least, within)[0],
        sure_bounds(mass, values.most, within)[1],
    )
    return np.array([low, high])


def _sum_over_both(
    sides: Sequence[_Side], terms: Sequence[np.ndarray], largest: float, rounding: float
) -> Term:
    """Of terms from 0 up, where one that was missed may be as large as `largest`."""
    both = list(zip(sides, terms, strict=True))
    means = [side.mean(term) for side, term in both]
    estimate = np.sum(means, axis=0)
    rooms = [
        side.missed_mass * np.array([mean, largest])
        for side, mean in zip(sides, means, strict=True)
    ]
    return Term(
        estimate,
        variance=np.sum([side.variance(term) for side, term in both], axis=0),
        freedom=min(side.freedom for side in sides),
        excess=np.max(rooms, axis=0) ** 2,
        bracket=estimate + np.array([-rounding, rounding]),
    )
