"""Work on only the live part of a fixed-shape batch, a chunk at a time, inside `jit`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def take(tree: Any, index: Array | int) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def zeros(shapes: Any, *leading: int) -> Any:
    return jax.tree.map(lambda leaf: jnp.zeros((*leading, *leaf.shape), leaf.dtype), shapes)


def update_live(update: Callable[[Array, Any], Any], tree: Any, live: Array, chunk: int) -> Any:
    """Replaces tree[i] by update(i, tree[i]) where live [n] holds, vmapped over chunks of i."""
    count = live.size
    chunk = min(max(chunk, 1), count)
    queue = jnp.pad(jnp.argsort(~live), (0, chunk))
    live_count = live.sum()

    def update_chunk(number: Array, tree: Any) -> Any:
        places = number * chunk + jnp.arange(chunk)
        index = queue[jnp.minimum(places, live_count - 1)]
        results = jax.vmap(update)(index, take(tree, index))
        index = jnp.where(places < live_count, index, count)
        return jax.tree.map(lambda old, new: old.at[index].set(new, mode="drop"), tree, results)

    return lax.fori_loop(0, -(-live_count // chunk), update_chunk, tree)
