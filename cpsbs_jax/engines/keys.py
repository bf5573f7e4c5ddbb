"""The random keys of runs. Every back end uses these, so all give the same samples."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def run_keys(seed: ArrayLike, lines: ArrayLike | list[int], repeats: int) -> Array:
    """The keys that the text-level calls use.

    Args:
        seed: The `seed` option.
        lines: [B] line numbers, counted from 1.
        repeats: R, the runs of each line.

    Returns:
        Keys [B, R], as `decode` takes them.
    """
    return keys_from(seed, 0, jnp.asarray(lines), jnp.zeros_like(jnp.asarray(lines)), repeats)


def keys_from(seed: ArrayLike, stream: ArrayLike, lines: Array, first: Array, runs: int) -> Array:
    """Keys [B, runs] for lines [B], from their runs number first [B]. Streams are independent."""

    def for_line(line: Array, first: Array) -> Array:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), stream), line)
        return jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(runs))

    return jax.vmap(for_line)(lines, first)
