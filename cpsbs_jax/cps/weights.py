"""The public functions of one weight vector."""

import functools
import numbers

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from cpsbs_jax.cps import design as designs
from cpsbs_jax.cps import precise
from cpsbs_jax.cps.draw import FAILED, draw
from cpsbs_jax.cps.table import log_table

MAX_K = 1024
NO_SAMPLE = 2**31 - 1

jit_with_static_k = functools.partial(jax.jit, static_argnames="k")


def checked(values: ArrayLike, k: int) -> Array:
    """`values` as a vector of float32, or of float64 if they are, once they and k make sense."""
    vector = jnp.asarray(values)
    vector = vector if vector.dtype == jnp.float64 else vector.astype(jnp.float32)
    if vector.ndim != 1 or vector.size == 0:
        raise ValueError(f"expected a non-empty vector, got shape {vector.shape}; vmap a batch")
    if not isinstance(k, numbers.Integral) or not 0 <= k <= MAX_K:
        raise ValueError(f"k must be a static integer from 0 to {MAX_K}, got {k!r}")
    return vector


def weight_table(log_weights: ArrayLike, k: int) -> Array:
    """log W(n,j) [N+1, k+1], the literal table of (8).

    Its rounding grows with N. The other functions here use a form that is exact at any N.
    """
    return log_table(checked(log_weights, k), k)


def log_partition(log_weights: ArrayLike, k: int) -> Array:
    """log Z of (7), the sum of ∏w over all sets of k; −inf if fewer are possible."""
    return _log_partition(checked(log_weights, k), k)


def inclusion_probs(log_weights: ArrayLike, k: int) -> Array:
    """π [N] of (16), ∂log Z/∂log w. With k or fewer possible items, each has π = 1."""
    return jnp.exp(log_inclusion_probs(log_weights, k))


def log_inclusion_probs(log_weights: ArrayLike, k: int) -> Array:
    """log π [N], right also where π underflows."""
    return _log_inclusion(checked(log_weights, k), k)


def sample(key: Array, log_weights: ArrayLike, k: int) -> Array:
    """k distinct indices, a set with probability ∏w / Z; −1 fills in when fewer are possible.

    A NaN weight raises ValueError. Under a transformation it makes every index `NO_SAMPLE`, which
    is past the end of any array, so that `jnp.take` gives NaN.

    Example:
        >>> experts = cps.sample(jax.random.key(0), router_logits, k=2)
    """
    return or_raise(_sample(key, checked(log_weights, k), k), "the log-weights hold a NaN")


def or_raise(index: Array, cause: str) -> Array:
    if not isinstance(index, jax.core.Tracer) and (index == NO_SAMPLE).any():
        raise ValueError(f"no set could be drawn: {cause}")
    return index


def set_log_prob(log_weights: ArrayLike, indices: ArrayLike) -> Array:
    """log(∏w / Z) of (3) and (7) for `indices` [k] as `sample` returns them, in any order."""
    index = jnp.asarray(indices)
    return _set_log_prob(checked(log_weights, index.size), jnp.sort(index))


@jax.jit
def _set_log_prob(log_weights: Array, index: Array) -> Array:
    if index.size == 0:
        return jnp.zeros((), log_weights.dtype)
    if log_weights.dtype == jnp.float64:
        return _spread_nan(log_weights, precise.set_log_prob(log_weights, index))
    # On the tilted coins no term is large, whatever the weights' common offset.
    design = designs.build(log_weights, index.size)
    taken = index >= 0
    members = design.tilted(log_weights).at[index].get(mode="fill", fill_value=-jnp.inf)
    matches = (index[:, None] == design.head_index) & (design.head_log_odds > -jnp.inf)
    signs = jnp.where(matches.any(axis=0), 1, -1)
    in_tail = taken & ~matches.any(axis=1)
    log_prob = jax.nn.log_sigmoid(signs * design.head_log_odds).sum() - design.log_chance
    log_prob += jnp.where(in_tail, members, 0).sum()
    is_set = (taken.sum() == design.set_size) & ~(taken[1:] & (jnp.diff(index) == 0)).any()
    return _spread_nan(log_weights, jnp.where(is_set, jnp.minimum(log_prob, 0), -jnp.inf))


@jit_with_static_k
def _log_partition(log_weights: Array, k: int) -> Array:
    if k == 0:
        return jnp.zeros((), log_weights.dtype)
    if log_weights.dtype == jnp.float64:
        capped = jnp.minimum(log_weights, designs.HUGE)
        return _spread_nan(log_weights, precise.log_partition(capped, k))
    return _spread_nan(log_weights, designs.build(log_weights, k).log_partition)


@jit_with_static_k
def _log_inclusion(log_weights: Array, k: int) -> Array:
    if k == 0:
        return jnp.full_like(log_weights, -jnp.inf)
    if log_weights.dtype == jnp.float64:
        return _spread_nan(log_weights, precise.log_inclusion(log_weights, k))
    design = designs.build(log_weights, k)
    size = min(log_weights.size, design.head_index.size)
    log_inclusion = designs.tail_log_inclusion(design, design.tilted(log_weights))
    log_inclusion = log_inclusion.at[design.head_index[:size]].set(design.head_log_inclusion[:size])
    return _spread_nan(log_weights, log_inclusion)


@jit_with_static_k
def _sample(key: Array, log_weights: Array, k: int) -> Array:
    if k == 0:
        return jnp.zeros(0, jnp.int32)
    if log_weights.dtype == jnp.float64:
        log_weights = precise.centred(log_weights, k).astype(jnp.float32)
    index = draw(key, designs.build(log_weights, k))
    return jnp.where(jnp.isnan(log_weights).any() | (index == FAILED), NO_SAMPLE, index)


def _spread_nan(log_weights: Array, result: Array) -> Array:
    return jnp.where(jnp.isnan(log_weights).any(), jnp.nan, result)
