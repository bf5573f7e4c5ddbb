"""The random keys of runs. Every engine uses these, so all give the same samples."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


class Stream(enum.IntEnum):
    """Each has random numbers of its own. Stored jobs go on from them, so none may move."""

    MAIN = 0
    HINDSIGHT = 1  # the runs that weigh those of MAIN again
    FREQUENCY = 2
    PILOT = 8  # runs that only measure how much work is needed
    PILOT_HINDSIGHT = 9
    PILOT_FREQUENCY = 10
    SHARING_PILOT = 9  # under corpus_error, which has no hindsight
    TRAINING = 16
    VARIANT = 24  # the second system of `versus`, whose runs must be independent of the first's


class Seeds(NamedTuple):
    """With an example's line and a run's number, they fix the run's key."""

    seed: int
    stream: Stream = Stream.MAIN


def run_keys(seed: ArrayLike, lines: ArrayLike | list[int], repeats: int) -> Array:
    """The keys that the text-level calls use.

    Args:
        seed: The `seed` option.
        lines: [B] line numbers, counted from 1.
        repeats: R, the runs of each line.

    Returns:
        Keys [B, R], as `decode` takes them.
    """
    lines = jnp.asarray(lines)
    return keys_from(seed, int(Stream.MAIN), lines, jnp.zeros_like(lines), repeats)


def keys_from(seed: ArrayLike, stream: ArrayLike, lines: Array, first: Array, runs: int) -> Array:
    """Keys [B, runs] for lines [B], from their runs number first [B]."""

    def for_line(line: Array, first: Array) -> Array:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), stream), line)
        return jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(runs))

    return jax.vmap(for_line)(lines, first)
