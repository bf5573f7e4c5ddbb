"""One input's runs, as far as an estimate needs them: their sequences' weights and chances."""

from typing import NamedTuple

import numpy as np
import scipy

from cpsbs_jax.estimators.intervals.bounds import SLACK, Pair, Range, found_mass, sure_bounds
from cpsbs_jax.estimators.intervals.error_bars import ROUNDING
from cpsbs_jax.estimators.intervals.single_run import Draws
from cpsbs_jax.types import ErrorBars


class WeightedRuns(NamedTuple):
    """The sequences [R, K] of R independent runs. An empty slot has the log-probability −inf.

    Where a probability is not known exactly, `log_prob` has the least that it can be.
    """

    log_prob: np.ndarray
    log_weight: np.ndarray
    identity: np.ndarray  # equal for equal sequences
    log_ceiling: np.ndarray | None = None  # [R]: under a constraint, bounds on its log-probability
    rank: np.ndarray | None = None  # see `Draws`
    by_chance: np.ndarray | None = None  # the part of each weight at risk, if that is not w − p
    lost_mass: np.ndarray | None = None  # [R]: of prefixes after which no token was possible
    error_bars: ErrorBars = ErrorBars.FROM_REPEATS  # what the sampler offers

    @property
    def valid(self) -> np.ndarray:
        return self.log_weight > -np.inf

    @property
    def mean_lost_mass(self) -> float:
        return 0.0 if self.lost_mass is None else float(self.lost_mass.mean())

    @property
    def shares(self) -> np.ndarray:
        """What each slot [R, K] counts for in a mean."""
        if self.constrained:
            return scipy.special.softmax(self.log_weight)
        return np.exp(self.log_weight) / len(self.log_weight)

    @property
    def has_own_error_bar(self) -> bool:
        """Whether the draws inside one run measure its error, with no need for repeats."""
        offered = ErrorBars.FROM_INDEPENDENT_DRAWS, ErrorBars.FROM_DISTINCT_DRAWS
        return self.error_bars in offered and not self.constrained

    @property
    def draws(self) -> Draws:
        if self.error_bars is ErrorBars.FROM_INDEPENDENT_DRAWS:  # none of them was sure
            return Draws(np.exp(self.log_weight), np.exp(self.log_weight))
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
        return float(scipy.special.logsumexp(self.log_weight) - np.log(len(self.log_weight)))

    @property
    def sure_mass(self) -> np.ndarray:
        """Each distinct sequence's sure share [R, K] of all that count."""
        return found_mass(self.log_prob - self.log_total, self.identity)

    @property
    def unseen_mass(self) -> float | None:
        """The share of what counts that no run found; None where there is no telling."""
        is_known = self.log_total < np.inf and (self.log_prob > -np.inf).any()
        return float(max(1 - self.sure_mass.sum(), 0)) if is_known else None

    @property
    def is_whole(self) -> bool:
        """Whether the runs found every sequence that counts."""
        return bool(self.sure_mass.sum() > 1 - 1.5 * SLACK)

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
        runs = (ids[kept] for ids, kept in zip(self.identity, held, strict=True))
        is_light = self.log_weight[held] < self.log_prob[held] - 1e-3
        return not is_light.any() and all(len(set(ids.tolist())) == len(ids) for ids in runs)

    @property
    def is_exhaustive(self) -> bool:
        """Whether every run holds all the probability, to rounding, and each sequence once."""
        return bool((np.exp(self.log_prob).sum(axis=1) > 1 - ROUNDING).all()) and self.is_distinct

    def with_sure_weights(self) -> "WeightedRuns":
        """Each sequence weighs its probability. The weights only share out the unseen mass."""
        sure = self.sure_mass / max(self.sure_mass.sum(), 1)
        weight = sure + max(1 - sure.sum(), 0) * scipy.special.softmax(self.log_weight)
        with np.errstate(divide="ignore"):
            log_weight = np.log(len(weight) * weight)
        return self._replace(log_weight=log_weight, error_bars=ErrorBars.ONLY_BOUNDS)

    def as_one_run(self, stake: float, first_rank: int) -> "WeightedRuns":
        """All slots side by side [1, R·K], whose weights sum to `stake` times the runs' mean.

        Runs that have their own error bar can then stand beside others of another width.
        """
        runs, width = self.log_weight.shape
        ranks = np.zeros((runs, width), int) if self.rank is None else self.rank
        by_slot = {
            "log_prob": self.log_prob,
            "log_weight": self.log_weight + np.log(stake / runs),
            "identity": self.identity,
            "rank": first_rank + width * np.arange(runs)[:, None] + ranks,
            "by_chance": self.draws.unseen * stake / runs,
        }
        return self._replace(
            **{name: figures.reshape(1, -1) for name, figures in by_slot.items()},  # type: ignore[arg-type]
            lost_mass=np.array([stake * self.mean_lost_mass]),
        )

    def bounds(self, values: np.ndarray, within: Range | None) -> Pair | None:
        return within and sure_bounds(self.sure_mass, values, within)
