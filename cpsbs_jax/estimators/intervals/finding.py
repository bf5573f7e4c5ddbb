"""An estimate with all that qualifies it, and the steps that every kind of interval ends with."""

from typing import NamedTuple

import numpy as np

from cpsbs_jax.estimators.intervals.bounds import Pair, Range
from cpsbs_jax.estimators.intervals.error_bars import ROUNDING, ErrorBar
from cpsbs_jax.estimators.intervals.single_run import NORMAL_QUANTILE, Spread


class Finding(NamedTuple):
    """Each array has the shape of one value of the metric. An end that is not known is ±inf."""

    bar: ErrorBar
    values: np.ndarray  # [R, ...], whose mean is the estimate
    bounds: Pair | None = None
    # From inside wide runs. It is 0 where all draws agree, though the interval is not a point.
    variance: np.ndarray | None = None
    assumes_range: bool = False
    # Where more than chance is in doubt: the least and the most that the estimate could have been.
    bracket: Pair | None = None
    bias: np.ndarray | None = None  # of a ratio, as the jackknife estimates it
    interval_of_draws: Pair | None = None  # see `Chance`

    @property
    def half_width(self) -> np.ndarray:
        """The longer side of the interval; NaN where there is none."""
        low, high = self.bar.interval or (np.nan, np.nan)
        return np.maximum(high - self.bar.estimate, self.bar.estimate - low)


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
