"""Grids of cells, and groups of rows."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from cpsbs_jax.estimators import error_bar
from experiments.folder import Row

RESAMPLES = 500


def grid(**axes: Iterable[Any]) -> list[Row]:
    """Every combination, with the last axis changing fastest."""
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def where(rows: Iterable[Row], **wanted: Any) -> list[Row]:
    return [row for row in rows if all(row.get(name) == value for name, value in wanted.items())]


def distinct(rows: Iterable[Row], name: str) -> list[Any]:
    return list(dict.fromkeys(row[name] for row in rows))


def mean_band(name: str, values: ArrayLike | Sequence[float]) -> Row:
    """The mean of independent values [n], with its 95% interval as `name`_low and `name`_high."""
    mean, _, interval = error_bar(np.asarray(values), exact=True)
    low, high = interval or (np.nan, np.nan)
    return {name: float(mean), f"{name}_low": float(low), f"{name}_high": float(high)}


def bootstrap_band(name: str, value: float, resampled: ArrayLike) -> Row:
    low, high = np.percentile(np.asarray(resampled), [2.5, 97.5])
    return {name: float(value), f"{name}_low": float(low), f"{name}_high": float(high)}


def resamples(count: int) -> np.ndarray:
    """Bootstrap indices [RESAMPLES, count], the same on every call."""
    return np.random.default_rng(0).integers(count, size=(RESAMPLES, count))
