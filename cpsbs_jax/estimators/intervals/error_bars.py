"""Standard errors and 95% intervals from independent repeats."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.typing import ArrayLike

# A weighted sum of float32 log-probabilities is good to about this share of its size.
ROUNDING = 2e-6
# What that share of the probability can add to a metric of up to 100, if no run holds it.
_UNSEEN = 100 * ROUNDING


class ErrorBar(NamedTuple):
    """Each array has the shape of one value. `interval` is None where the data give none."""

    estimate: np.ndarray
    std_error: np.ndarray | None
    interval: tuple[np.ndarray, np.ndarray] | None


def error_bar(values: ArrayLike, exact: bool = False) -> ErrorBar:
    """The mean of values [repeats, ...], with Student's interval widened by float32 rounding.

    One repeat gives no interval. Nor do repeats that all agree, unless the caller knows them to
    be `exact`: ten equal draws do not show that the eleventh would be the same. Each
    component of a vector is treated alone, and one with no interval has NaN there. Under
    `jit` the figures are JAX's, and an interval that is missing is always NaN.
    """
    if isinstance(values, jax.core.Tracer):
        return _traced(values, exact)
    values = np.asarray(values, np.float64)
    mean = values.mean(axis=0)
    if len(values) < 2:
        return ErrorBar(mean, None, None)
    # Without squaring, as a heavy-tailed estimate's square can overflow.
    error = np.hypot.reduce(values - mean, axis=0) / np.sqrt(len(values) * (len(values) - 1))
    if exact:
        half = _UNSEEN + ROUNDING * np.abs(mean)
        spread = _interval(mean, error, len(values) - 1)
        low, high = np.where(varies(values), spread, (mean - half, mean + half))
        return ErrorBar(mean, error, (low, high))
    return ErrorBar(mean, error, _only(varies(values), _interval(mean, error, len(values) - 1)))


def _traced(values: jax.Array, exact: bool) -> ErrorBar:
    mean: Any = values.mean(axis=0)
    if len(values) < 2:
        return ErrorBar(mean, None, None)
    error: Any = values.std(axis=0, ddof=1) / len(values) ** 0.5
    differ = jnp.ptp(values, axis=0) > ROUNDING * jnp.abs(values).max(axis=0)
    half = float(scipy.special.stdtrit(len(values) - 1, 0.975)) * error
    half = jnp.where(differ, half, _UNSEEN if exact else jnp.nan) + ROUNDING * jnp.abs(mean)
    return ErrorBar(mean, error, (mean - half, mean + half))


def varies(values: np.ndarray) -> np.ndarray:
    """For each component of values [repeats, ...], whether they differ by more than rounding."""
    return np.ptp(values, axis=0) > ROUNDING * np.abs(values).max(axis=0)


def _only(
    known: np.ndarray, interval: tuple[np.ndarray, np.ndarray]
) -> tuple[np.ndarray, np.ndarray] | None:
    low, high = np.where(known, interval, np.nan)
    return (low, high) if known.any() else None


def _interval(
    mean: np.ndarray, error: np.ndarray, freedom: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    half = scipy.special.stdtrit(freedom, 0.975) * error + ROUNDING * np.abs(mean)
    return mean - half, mean + half
