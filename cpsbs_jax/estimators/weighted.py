"""Estimates of E[f(y)] = Σ p(y)·f(y), (10), from weighted sequences."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from cpsbs_jax.estimators.intervals.error_bars import error_bar


def weighted_estimate(log_weight: Any, values: Any, normalized: bool = False) -> Any:
    """Σ weight·f of (11), for log_weight [..., K] and values [..., K] or [..., K, D].

    Values in empty slots are ignored. `normalized` divides by Σ weight, which is biased.
    NumPy arguments keep their precision; JAX ones can be traced. A dict of values, or
    any other pytree, gives the same tree of estimates.

    Example:
        >>> weighted_estimate(beams.log_weight, {"length": beams.length, "log_p": beams.log_prob})
    """
    if log_weight is None:
        raise ValueError("a search has no weights, so it gives no estimate; use a sampler")
    if not _is_array(values):
        estimate = functools.partial(weighted_estimate, log_weight, normalized=normalized)
        return jax.tree.map(estimate, values, is_leaf=_is_array)
    xp: Any = jnp if isinstance(log_weight, Array) or isinstance(values, Array) else np
    log_weight, values = xp.asarray(log_weight), xp.asarray(values)
    if values.shape[: log_weight.ndim] != log_weight.shape:
        raise ValueError(f"values {values.shape} do not go with weights {log_weight.shape}")
    axis = log_weight.ndim - 1
    log_weight = log_weight.reshape(log_weight.shape + (1,) * (values.ndim - log_weight.ndim))
    if normalized:
        log_weight = log_weight - log_weight.max(axis, keepdims=True)
    weight = xp.exp(log_weight)
    total = (weight * xp.where(log_weight == -xp.inf, 0, values)).sum(axis)
    return total / weight.sum(axis) if normalized else total


def _is_array(values: object) -> bool:
    """A list counts as one, and so does a tuple of numbers."""
    if type(values) is tuple:
        return all(np.ndim(own) == 0 for own in jax.tree.leaves(values))
    return isinstance(values, list) or jax.tree_util.all_leaves([values])


def effective_sample_size(log_weight: np.ndarray) -> float:
    """Kish's (Σw)² / Σw², over all the weights."""
    weight = np.exp(log_weight - log_weight.max())
    return float(weight.sum() ** 2 / (weight**2).sum())


def weights_are_uneven(log_weight: np.ndarray) -> bool:
    """Whether weights [repeats, K] are too heavy-tailed for their error bar to be trusted.

    One large weight in every repeat is how a peaked model should look. The signs of trouble are a
    few repeats that outweigh the rest, or a total that misses its expectation of 1: by far, or by
    more than its own error bar allows, which shows that the repeats lack the rare large weights.
    """
    repeats = len(log_weight)
    total, error, _ = error_bar(np.exp(log_weight).sum(axis=1))
    allowed = np.inf if error is None else scipy.special.stdtrit(repeats - 1, 0.9995) * error
    missed = abs(total - 1) > np.clip(allowed, 1e-3, 0.2)
    return bool(missed or effective_sample_size(log_weight) < repeats / 2)


def weights_are_unusable(log_weight: np.ndarray) -> bool:
    """Whether the mean total of weights [repeats, K], which should be 1, is off a hundredfold."""
    log_total = scipy.special.logsumexp(log_weight) - np.log(len(log_weight))
    return bool(abs(log_total) > np.log(100))
