"""The design's figures in float64, from the literal table. Its rounding is harmless there."""

import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.common.arrays import finite_or_zero
from cpsbs_jax.cps.table import log_add, log_table

# Log-odds this far above the k-th largest are those of a sure item.
_SURE = 1e3


def centred(log_weights: Array, k: int) -> Array:
    """The same design, with log-weights that a large offset does not round."""
    possible = (log_weights > -jnp.inf).sum()
    kth = jnp.sort(log_weights)[-jnp.clip(possible, 1, k)]
    return jnp.minimum(log_weights - lax.stop_gradient(finite_or_zero(kth)), _SURE)


def log_partition(log_weights: Array, k: int) -> Array:
    return log_table(log_weights, k)[-1, k]


def log_inclusion(log_weights: Array, k: int) -> Array:
    """log π_n = log w_n·Σ_j W(those before n, j)·W(those after n, k − 1 − j) / Z."""
    log_odds = centred(log_weights, k)
    before, after = log_table(log_odds, k), log_table(log_odds[::-1], k)[::-1]
    pairs = before[:-1, :k] + after[1:, :k][:, ::-1]
    others = lax.scan(lambda total, pair: (log_add(total, pair), None), pairs[:, 0], pairs.T[1:])[0]
    takes_all = (log_odds > -jnp.inf).sum() <= k
    log_chance = jnp.where(takes_all, 0, log_odds + others - finite_or_zero(before[-1, k]))
    return jnp.where(log_odds > -jnp.inf, jnp.minimum(log_chance, 0), -jnp.inf)


def set_log_prob(log_weights: Array, index: Array) -> Array:
    """Of sorted indices, with −1 where fewer items are possible."""
    log_odds, taken = centred(log_weights, index.size), index >= 0
    size = jnp.minimum((log_odds > -jnp.inf).sum(), index.size)
    members = jnp.where(taken, log_odds.at[index].get(mode="fill", fill_value=-jnp.inf), 0).sum()
    is_set = (taken.sum() == size) & ~(taken[1:] & (jnp.diff(index) == 0)).any()
    log_z = log_table(log_odds, index.size)[-1, size]
    return jnp.where(is_set, jnp.minimum(members - log_z, 0), -jnp.inf)
