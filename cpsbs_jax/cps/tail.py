"""The many small weights, which enter the table through their power sums alone."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cpsbs_jax.common.arrays import blocks, finite_or_zero

# After tilting, tail weights are at most 1/7, and (1/7)⁸ is below float32's resolution.
TERMS = 8
_LANES = 16


def head_size(k: int, n: int) -> int:
    """H: enough of the largest weights that every other item has π ≤ 1/8."""
    return max(k, min(n, max(8 * k, 64)))


class Tail(NamedTuple):
    """Weights w = mass·exp(log_scale) [N], zero at the head's places."""

    mass: Array
    log_scale: Array
    total: Array  # Σ mass
    power_sums: Array  # [TERMS]: P_j = Σ (w / Σw)^j

    @property
    def log_sum(self) -> Array:
        """log Σw, or −inf for an empty tail."""
        empty = self.total == 0
        return jnp.where(empty, -jnp.inf, self.log_scale + jnp.log(jnp.where(empty, 1, self.total)))


def split_off(log_weights: Array, head_index: Array, ceiling: Array) -> tuple[Array, Array]:
    """The masses [N] outside `head_index` [H], over their bound exp(ceiling), and that log."""
    log_scale = lax.stop_gradient(finite_or_zero(ceiling))
    return jnp.exp(jnp.minimum(log_weights - log_scale, 1.0)).at[head_index].set(0.0), log_scale


def summarise(mass: Array, log_scale: Array) -> Tail:
    """The tail with weights mass·exp(log_scale), for masses [N] in [0, 1], the largest near 1."""
    # Adding lanes elementwise first makes one vectorised pass of the eight sums.
    lanes = blocks(mass, -(-mass.size // _LANES), 0.0)
    sums = jnp.stack([sum(lane**j for lane in lanes) for j in range(1, TERMS + 1)]).sum(axis=1)
    inverse = 1 / jnp.where(sums[0] > 0, sums[0], 1)
    return Tail(mass, log_scale, sums[0], sums * inverse ** jnp.arange(1, TERMS + 1))


def distinct_chances(power_sums: Array, k: int) -> Array:
    """g [k+1]: the chance that j draws from the tail differ, by Newton's identities.

    g_0 = 1 and g_j = Σ_i (−1)^(i−1)·(j−1)!/(j−i)!·P_i·g_(j−i).
    """
    factors = np.arange(1, k + 1)[:, None] - np.arange(TERMS, dtype=float)
    factors[:, 0] = -1
    signed_falling = jnp.asarray(np.cumprod(-factors, axis=1), jnp.float32)

    def extend(recent: Array, coefficients: Array) -> tuple[Array, Array]:
        chance = (coefficients * power_sums * recent).sum()
        # On a peaked tail the series diverges, but only at counts that the head makes negligible.
        chance = lax.stop_gradient(jnp.clip(chance, 0, 1)) + (chance - lax.stop_gradient(chance))
        return jnp.concatenate([chance[None], recent[:-1]]), chance

    recent = jnp.zeros(TERMS, jnp.float32).at[0].set(1.0)
    return jnp.concatenate([recent[:1], lax.scan(extend, recent, signed_falling)[1]])


def polynomial(log_sum: Array, distinct: Array) -> tuple[Array, Array]:
    """The tail's row of the table, e_j = s^j·g_j/j! [k+1], over its peak, and the peak's log."""
    counts = jnp.arange(1, distinct.size, dtype=distinct.dtype)
    ratios = jnp.maximum(log_sum, -1e4) - jnp.log(counts)
    # Summing outwards from the peak keeps the logarithms small where the mass is.
    rising, falling = jnp.where(ratios > 0, ratios, 0), jnp.where(ratios > 0, 0, ratios)
    below = jnp.pad(lax.cumsum(rising, reverse=True), (0, 1))
    return jnp.exp(jnp.pad(jnp.cumsum(falling), (1, 0)) - below) * distinct, below[0]
