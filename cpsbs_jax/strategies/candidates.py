"""The K·V candidates of a step as one flat vector, and the way back from it to a Choice."""

import jax.numpy as jnp
from jax import Array

from cpsbs_jax.cps.draw import EMPTY, FAILED
from cpsbs_jax.types import Choice


def flatten(per_parent: Array, log_probs: Array) -> Array:
    """per_parent [K] + log_probs [K, V], as [K·V]."""
    return (per_parent[:, None] + log_probs).ravel()


def pick(per_parent: Array, log_probs: Array, index: Array) -> Array:
    """flatten(per_parent, log_probs)[index], without making the whole vector."""
    parent, token = jnp.divmod(jnp.maximum(index, 0), log_probs.shape[1])
    return per_parent[parent] + log_probs[parent, token]


def choose(index: Array, log_probs: Array, log_weight: Array | None = None) -> Choice:
    """The Choice of candidates `index` [K], which may hold EMPTY and FAILED."""
    parent, token = jnp.divmod(jnp.maximum(index, 0), log_probs.shape[1])
    if log_weight is not None:
        log_weight = jnp.where(index == FAILED, jnp.nan, log_weight)
    return Choice(parent, token, index != EMPTY, log_weight)


def possible(scores: Array, index: Array) -> Array:
    """`index`, with EMPTY wherever its score is −inf."""
    return jnp.where(scores > -jnp.inf, index, EMPTY)
