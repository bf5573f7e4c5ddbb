"""The mean over rows of a gap between two systems, with its two intervals at any level."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import scipy

from cpsbs_jax.estimators.intervals.bounds import Range
from cpsbs_jax.estimators.intervals.pooling import Term
from cpsbs_jax.estimators.intervals.single_run import MISSED_DRAWS, assumed_range, mostly_agree
from cpsbs_jax.estimators.intervals.unseen_rows import reach_above

# The chance that an interval misses. Divide it among all the intervals that must hold at once.
RISK = 0.05
_OUTWARD = np.array([-1.0, 1.0])  # from an estimate to its low end, and to its high one
_MOST_FREEDOM = 1e9


class Scale(NamedTuple):
    """How large one row's gap can be."""

    span: Range
    is_assumed: bool = False  # it then sizes the allowances, and limits no interval

    @classmethod
    def of(cls, within: Range | None, values: np.ndarray) -> Self:
        """From the metric's range, or if that is not known from both sides' values."""
        low, high = within or assumed_range(values.ravel())
        return cls((low - high, high - low), within is None)

    def limited(self, ends: np.ndarray) -> np.ndarray:
        return ends if self.is_assumed else np.clip(ends, *self.span)


@dataclasses.dataclass(frozen=True)
class Gaps:
    """The `Term`s of N rows, stacked. A value of the metric has the shape [...]."""

    estimate: np.ndarray  # [N, ...]
    variance: np.ndarray  # [N, ...]; NaN for a row that has no interval of its own
    freedom: np.ndarray  # [N, ...]
    bias: np.ndarray  # [N, ...]
    excess: np.ndarray  # [N, 2, ...], as it is for a 95% interval
    bracket: np.ndarray  # [N, 2, ...]
    bounds: np.ndarray  # [N, 2, ...]; infinite where there are none
    weight: np.ndarray  # [N]
    # The variances are only upper limits, and the spread between the rows is another.
    is_upper_limit: bool = False

    @classmethod
    def of(cls, terms: Sequence[Term]) -> Self:
        """From independent terms, each of which is one row's gap."""
        estimate = np.array([term.estimate for term in terms], float)
        zero = np.zeros(estimate.shape[1:])
        unbounded = np.array([zero - np.inf, zero + np.inf])
        return cls(
            estimate,
            np.array([term.variance for term in terms], float),
            np.add.outer([term.freedom for term in terms], zero),
            np.array([term.bias + zero for term in terms]),
            np.array([term.excess for term in terms], float),
            np.array([term.bracket for term in terms], float),
            np.array([unbounded if term.bounds is None else term.bounds for term in terms]),
            np.array([term.weight for term in terms], float),
        )

    @classmethod
    def between(
        cls, a: Sequence[Term], b: Sequence[Term], shares_keys: bool, within: Range | None = None
    ) -> Self:
        """a − b, from each side's own terms for the same rows.

        Runs that share their keys err together, or against each other. The variance is then that
        of the repeats' differences, or else that at the worst correlation. Repeats that
        mostly agree do not show how far the two can part, so the metric's range, `within`, does.
        """
        ours, theirs = cls.of(a), cls.of(b)
        excess = np.maximum(ours.excess, theirs.excess[:, ::-1])
        if shares_keys:
            variance = (np.sqrt(ours.variance) + np.sqrt(theirs.variance)) ** 2
            freedom = np.minimum(ours.freedom, theirs.freedom)
            for row, (one, other) in enumerate(zip(a, b, strict=True)):
                runs = one.by_run, other.by_run
                if runs[0] is not None and runs[1] is not None and len(runs[0]) == len(runs[1]):
                    apart, count = runs[0] - runs[1], len(runs[0])
                    variance[row], freedom[row] = apart.var(axis=0, ddof=1) / count, count - 1
                    if mostly_agree(apart.ravel()):
                        widest = Scale.of(within, np.array(runs)).span[1]
                        missed = min(MISSED_DRAWS / count, 1) * widest
                        excess[row] = np.maximum(excess[row], missed**2)
        else:
            both = np.array([ours.variance, theirs.variance])
            variance, freedom = _welch(both, np.array([ours.freedom, theirs.freedom]))
        return cls(
            ours.estimate - theirs.estimate,
            variance,
            freedom,
            ours.bias - theirs.bias,
            excess,
            ours.bracket - theirs.bracket[:, ::-1],
            ours.bounds - theirs.bounds[:, ::-1],
            ours.weight,
            shares_keys,
        )

    @functools.cached_property
    def shares(self) -> np.ndarray:
        """Each row's part [N] in the mean."""
        weight = self.weight if self.weight.any() else np.ones(len(self.weight))
        return weight / weight.sum()

    def components(self) -> list[Self]:
        """The gaps of each number of a vector metric. A plain metric has one."""
        rows = len(self.weight)
        singles = {n: getattr(self, n).reshape(rows, -1) for n in _SINGLES}
        pairs = {n: getattr(self, n).reshape(rows, 2, -1) for n in _PAIRS}
        return [
            dataclasses.replace(
                self, **{name: array[..., part] for name, array in (singles | pairs).items()}
            )
            for part in range(self.estimate[0].size)
        ]

    def each_interval(self, scale: Scale) -> np.ndarray:
        """Each row's own 95% interval [N, 2], for a plain metric. It is NaN where there is none."""
        student = _student(self.freedom, RISK) * np.sqrt(self.variance)
        reach = np.sqrt(student[:, None] ** 2 + self.excess)
        ends = _with_bias(self.bracket, self.bias[:, None]) + _OUTWARD * reach
        return scale.limited(_inside(ends, self.bounds, self.estimate))


_SINGLES, _PAIRS = ("estimate", "variance", "freedom", "bias"), ("excess", "bracket", "bounds")


@dataclasses.dataclass(frozen=True)
class MeanGap:
    """The mean gap of one number. An interval is [2]: an end that is not known is infinite, and
    both are NaN where the data give no interval.

    Attributes:
        gaps: Those of the rows that were reached, for a plain metric or one of `components`.
        clusters: [N], whole numbers. Rows with the same one are one observation.
        scale: How large a gap can be.
        risk: The chance that an interval misses: `RISK`, divided by the runs and the looks.
        unreached: How many more rows the table has. The others must have been taken at random.
    """

    gaps: Gaps
    clusters: np.ndarray
    scale: Scale
    risk: float = RISK
    unreached: int = 0

    @property
    def estimate(self) -> float:
        return float(self.gaps.shares @ self.gaps.estimate)

    def interval(self, budget: float = 1.0) -> np.ndarray:
        """On these inputs. A `budget` other than 1 forecasts it for so many times the work."""
        reach = self._sampling_reach(budget)
        if not self.unreached:
            return self._ends(self._bounded(reach))
        # The rows that were reached are drawn without replacement from the table's.
        reached = len(self.clusters) / (len(self.clusters) + self.unreached)
        between = self._reach_of_rows(budget, 1.0)
        return self._ends(np.sqrt(reached * reach**2 + (1 - reached) * between**2))

    def interval_over_inputs(self, budget: float = 1.0, rows: float = 1.0) -> np.ndarray:
        """On others like them. `budget` and `rows` forecast it for so many times as much of each.

        It is never narrower than the interval on these inputs. One cluster gives none.
        """
        if np.ptp(self.clusters) == 0 and rows == 1:
            return np.full(2, np.nan)
        sampling = self._bounded(self._sampling_reach(budget * rows))
        return self._ends(np.fmax(self._reach_of_rows(budget, rows), sampling))

    @functools.cached_property
    def _bracket(self) -> np.ndarray:
        """[2]: the least and the most that the estimate could have been, by more than chance."""
        counted = self.gaps.shares > 0
        bracket = self.gaps.shares[counted] @ self.gaps.bracket[counted]
        return _with_bias(bracket, self.gaps.shares @ self.gaps.bias)

    def _ends(self, reach: np.ndarray) -> np.ndarray:
        return self.scale.limited(self._bracket + _OUTWARD * reach)

    def _bounded(self, reach: np.ndarray) -> np.ndarray:
        """The reach [2], cut back to the bounds that always hold."""
        counted = self.gaps.shares > 0
        bounds = self.gaps.shares[counted] @ self.gaps.bounds[counted]
        with np.errstate(invalid="ignore"):  # an open end has no room to measure
            room = np.maximum(_OUTWARD * (bounds - self._bracket), 0)
        return np.where(room < reach, room, reach)

    def _sampling_reach(self, budget: float) -> np.ndarray:
        """[2]: Welch's. The largest excess is added once, for an output that no row has shown."""
        gaps, shares = self.gaps, self.gaps.shares
        variance, freedom = _welch(shares**2 * gaps.variance, gaps.freedom)
        student, rows = _student(freedom, self.risk) * np.sqrt(variance), len(shares)
        if gaps.is_upper_limit and rows > 1:
            spread = np.sqrt(rows * np.var(shares * gaps.estimate, ddof=1))
            student = np.minimum(student, _student(np.array(rows - 1), self.risk) * spread)
        allowance = np.sqrt(np.max(shares[:, None] ** 2 * gaps.excess, axis=0))
        allowance *= np.log(2 / self.risk) / MISSED_DRAWS
        return np.hypot(student / np.sqrt(budget), allowance / budget)

    def _reach_of_rows(self, budget: float, rows: float) -> np.ndarray:
        """[2]: from the spread between the clusters, which holds the sampling error too."""
        counted = self.gaps.shares > 0
        shares = self.gaps.shares[counted]
        cluster = np.unique(self.clusters[counted], return_inverse=True)[1]
        sizes = np.bincount(cluster, shares)
        noise = np.nansum(shares**2 * self.gaps.variance[counted])
        reach = np.full(2, np.inf)
        for side, sign in enumerate(_OUTWARD):
            values = sign * self.gaps.bracket[counted, side]
            if not np.isfinite(values).all():  # one row's end is not known, so the mean's is not
                continue
            means, mean = np.bincount(cluster, shares * values) / sizes, shares @ values
            spread = sizes**2 @ (means - mean) ** 2
            removed = min(noise / spread, 1) * (1 - 1 / budget) if spread else 0.0
            means = mean + np.sqrt(1 - removed) * (means - mean)
            most = sign * self.scale.span[side]
            reach[side] = reach_above(means, sizes, most, self.risk / 2, rows)
        return reach


def _welch(variances: np.ndarray, freedoms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The variance of a sum along the first axis, and its degrees of freedom."""
    total = variances.sum(axis=0)
    parts = variances / np.where(total > 0, total, 1)
    return total, 1 / np.fmax((parts**2 / freedoms).sum(axis=0), 1 / _MOST_FREEDOM)


def _student(freedom: np.ndarray, risk: float) -> np.ndarray:
    return scipy.special.stdtrit(np.minimum(freedom, _MOST_FREEDOM), 1 - risk / 2)


def _with_bias(bracket: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """A bracket [..., 2], widened for a bias that may be twice its estimate."""
    return bracket + _OUTWARD * np.maximum(-2 * _OUTWARD * bias, 0)


def _inside(ends: np.ndarray, bounds: np.ndarray, estimate: np.ndarray) -> np.ndarray:
    """Intervals [N, 2] within their bounds, which are first widened to hold the estimates."""
    low, high = np.minimum(bounds[:, 0], estimate), np.maximum(bounds[:, 1], estimate)
    return np.clip(ends, low[:, None], high[:, None])
