"""Passes over long float32 vectors that several layers need, written to be exact and cheap."""

import jax
import jax.numpy as jnp
from jax import Array, lax

BLOCK = 128


def blocks(x: Array, size: int, fill: float) -> Array:
    """Cuts the last axis into blocks: [..., N] -> [..., ceil(N / size), size]."""
    padding = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % size)]
    return jnp.pad(x, padding, constant_values=fill).reshape(*x.shape[:-1], -1, size)


def largest(x: Array, count: int) -> tuple[Array, Array]:
    """The `count` largest of x [N], descending, and their indices. Past N the values are −inf."""
    if x.size < count:
        values, index = largest(jnp.pad(x, (0, count - x.size), constant_values=-jnp.inf), count)
        return values, jnp.minimum(index, x.size - 1)
    if x.size < 4 * count * BLOCK:
        # Without barriers, slicing the result makes the CPU compiler sort all of x. One barrier
        # around both results crashes it when there are several devices.
        values, index = lax.top_k(x, count)
        return lax.optimization_barrier(values), lax.optimization_barrier(index)
    # The winners lie in the `count` blocks with the largest maxima.
    rows = blocks(x, BLOCK, -jnp.inf)
    best = jnp.sort(largest(rows.max(axis=1), count)[1])
    values, place = largest(rows[best].ravel(), count)
    return values, best[place // BLOCK] * BLOCK + place % BLOCK


def finite_or_zero(x: Array) -> Array:
    """x as a shift for logarithms: subtracting −inf from −inf would give NaN."""
    return jnp.where(jnp.isinf(x), 0.0, x)


def uniform(key: Array, shape: tuple[int, ...] = ()) -> Array:
    """Uniforms in (0, 1) that resolve 2⁻³² near zero, where `jax.random.uniform` resolves 2⁻²³."""
    return to_uniform(jax.random.bits(key, shape, jnp.uint32))


def to_uniform(bits: Array) -> Array:
    return jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)


def takes_first(u: Array, first: Array, second: Array, counts_as_smaller: float = 1.0) -> Array:
    """True with probability first / (first + second), for a uniform u; False if both are zero.

    The smaller share is the one compared with u, as that is where a float has its precision. The
    first is taken for the smaller up to `counts_as_smaller` times the second.
    """
    point = u * (first + second)
    return jnp.where(first <= counts_as_smaller * second, point < first, point >= second)


def nucleus_floor(mass: Array, share: Array | float) -> Array:
    """The largest value such that the entries of mass [N] at or above it hold `share` of all."""
    spare = (1 - share) * mass.sum()

    # Non-negative floats order as their bits do, so 31 passes find it without a sort.
    def try_bit(i: Array, bits: Array) -> Array:
        raised = bits | (1 << (30 - i))
        floor = lax.bitcast_convert_type(raised, jnp.float32)
        fits = (jnp.where(mass < floor, mass, 0).sum() <= spare) & (floor <= mass.max())
        return jnp.where(fits & (spare > 0), raised, bits)

    return lax.bitcast_convert_type(lax.fori_loop(0, 31, try_bit, jnp.int32(0)), jnp.float32)
