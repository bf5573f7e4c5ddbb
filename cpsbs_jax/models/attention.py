"""Attention as a softmax that goes on from earlier keys, so that keys can stay in pieces."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cpsbs_jax.common.hardware import tuning

_FEW_KEYS = 8


class Memory(NamedTuple):
    """What can be attended to."""

    keys: Array
    values: Array


class Partial(NamedTuple):
    """Attention over some of the keys, for queries [n, heads]."""

    peak: Array  # the largest score
    total: Array  # Σ exp(score − peak)
    values: Array  # Σ exp(score − peak)·value, [n, heads, d]

    def result(self) -> Array:
        return self.values / self.total[..., None]


def attend(
    queries: Array, memory: Memory, bias: Array, precision: str, before: Partial | None = None
) -> tuple[Partial, Array]:
    """Queries [n, heads, d] on memory by head, with a bias that broadcasts to [n, heads, s].

    The bias is −inf at hidden keys, and leaves at least one. The result includes the attention
    `before`, over other keys. Also returns exp(score − peak).
    """
    n, heads, size = queries.shape

    def product(grouped: Array, stored: Array, kv_axis: int) -> Array:
        axes = ((3,), (1,)), ((kv_axis,), (0,))
        return lax.dot_general(grouped.astype(stored.dtype), stored, axes, precision, jnp.float32)

    grouped = queries.reshape(n, len(memory.keys), -1, size)
    scores = product(grouped, memory.keys, kv_axis=1)
    scores = scores.swapaxes(0, 1).reshape(n, heads, -1) + bias
    peak = lax.stop_gradient(scores.max(axis=-1))
    if before is not None:
        peak = jnp.maximum(peak, before.peak)
    shares = jnp.exp(scores - peak[..., None])
    grouped = shares.reshape(*grouped.shape[:3], -1).swapaxes(0, 1)
    keys = memory.values.shape[1]
    if n == 1 and keys <= _FEW_KEYS and tuning().piecewise:
        # As a plain sum it is one pass, where a CPU would copy the values twice for a product.
        values = sum(grouped[..., i, None] * memory.values[:, i, None, None] for i in range(keys))
    else:
        values = product(grouped, memory.values, kv_axis=0)
    values = jnp.swapaxes(values, 0, 1).reshape(n, heads, size)
    total = shares.sum(axis=-1)
    if before is not None:
        kept = jnp.exp(before.peak - peak)
        total, values = total + kept * before.total, values + kept[..., None] * before.values
    return Partial(peak, total, values), shares


def by_head(memory: Memory) -> Memory:
    """Keys and values [s, kv_heads, d] as [kv_heads, d, s] and [kv_heads, s, d], for `attend`."""
    return Memory(memory.keys.transpose(1, 2, 0), memory.values.swapaxes(0, 1))


def overwrite(memory: Memory, part: Memory, first: Array) -> Memory:
    """A memory by head, with `part` in place of its positions from `first` on."""
    return Memory(
        lax.dynamic_update_slice_in_dim(memory.keys, part.keys, first, axis=2),
        lax.dynamic_update_slice_in_dim(memory.values, part.values, first, axis=1),
    )


def relative_bucket(offset: Array, buckets: int, reach: int, both_ways: bool) -> Array:
    """T5's bucket for offset = key position − query position: exact nearby, then logarithmic."""
    side = buckets // 2 if both_ways else buckets
    exact = side // 2
    distance = np.arange(reach + 1)
    growth = np.log(np.maximum(distance, 1) / exact) / np.log(reach / exact)
    far = np.minimum(exact + (growth * (side - exact) + 1e-6).astype(int), side - 1)
    table = jnp.asarray(np.where(distance < exact, distance, far))
    if both_ways:
        return table[jnp.minimum(jnp.abs(offset), reach)] + side * (offset > 0)
    return table[jnp.clip(-offset, 0, reach)]
