"""Work on only the live part of a fixed-shape batch, a chunk at a time, inside `jit`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from cpsbs_jax.types import PyTree


def take(tree: PyTree, index: object) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def zeros(shapes: PyTree, *leading: int) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.zeros((*leading, *leaf.shape), leaf.dtype), shapes)


def size_in_bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def for_live(
    visit: Callable[[Array, Array, PyTree], PyTree], carry: PyTree, live: Array, chunk: int
) -> PyTree:
    """carry = visit(index, wanted, carry), over chunks of the indices at which live [n] holds.

    The last chunk is filled up with a live index for which `wanted` is False.
    """
    chunk = min(max(chunk, 1), live.size)
    queue, count = jnp.argsort(~live).astype(jnp.int32), live.sum(dtype=jnp.int32)

    def visit_chunk(number: Array, carry: PyTree) -> PyTree:
        places = number * chunk + jnp.arange(chunk)
        return visit(queue[jnp.minimum(places, count - 1)], places < count, carry)

    return lax.fori_loop(0, -(-count // chunk), visit_chunk, carry)


def update_live(
    update: Callable[[Array, PyTree], PyTree], tree: PyTree, live: Array, chunk: int
) -> PyTree:
    """Replaces tree[i] by update(i, tree[i]) where live [n] holds, vmapped over chunks of i."""

    def in_chunks(index: Array, wanted: Array, tree: PyTree) -> PyTree:
        results = jax.vmap(update)(index, take(tree, index))
        index = jnp.where(wanted, index, live.size)
        return jax.tree.map(lambda old, new: old.at[index].set(new, mode="drop"), tree, results)

    return for_live(in_chunks, tree, live, chunk)


def update_at_once(
    update: Callable[[Array, PyTree], PyTree], tree: PyTree, live: Array, stand_in: Array
) -> PyTree:
    """`update_live` with no loop. `update` must work at the index `stand_in`, live or not."""
    # The others repeat the stand-in's work, as `update` may not end soon on what they hold.
    index = jnp.where(live, jnp.arange(live.size), stand_in).astype(jnp.int32)
    results = jax.vmap(update)(index, take(tree, index))
    return jax.tree.map(lambda new, old: jax.vmap(jnp.where)(live, new, old), results, tree)
